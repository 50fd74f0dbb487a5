"""Run a `MicroKernel` over code blocks, and buffer the rows that pass the queries' filters."""

import operator
from functools import reduce

from nearkin.jit.compiler import compile_microkernel
from nearkin.jit.simd import (
    F32,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    clear_lowest_bit,
    count_trailing_zeros,
    create_low_bit_mask,
    emit_while,
    make_constant,
    minimum,
    where,
)
from nearkin.kernels.microkernel import BlockOperands, MicroKernel
from nearkin.kernels.quantized_scan import (
    BATCH_CANDIDATE_ROWS,
    BATCH_CAPACITY,
    BATCH_CODE_STRIDE,
    BATCH_CODES,
    BATCH_DISTANCES,
    BATCH_FILTER_PARAMS,
    BATCH_SIZES,
    FILTER_LIMIT,
    FILTER_PARAM_COUNT,
)

# Indices into `ScanParams.layout`. A code block holds consecutive rows, starting at its entry in
# _FIRST_ROWS, and has two float32 terms for each row.
_LAYOUT_SIZE = 5
CODE_BLOCKS, _ROW_TERMS, _FIRST_ROWS, _STEP_COUNT, _ROW_COUNT = range(_LAYOUT_SIZE)


def _reduce_to_eight_minima(distances: Lanes) -> Lanes:
    """Return eight float32 lanes that include the minimum of `distances`."""
    while len(distances) > 8:
        half = len(distances) // 2
        distances = minimum(distances[:half], distances[half:])
    return distances.astype(F32)


def _append_candidates(
    batch: Pointer, query_index: Lanes, distances: Lanes, mask: Lanes, first_row: Lanes
) -> Lanes:
    """Buffer the rows in `mask`. Return whether another block could overflow the buffer."""
    capacity = batch.load(BATCH_CAPACITY)
    sizes = Pointer(batch.load(BATCH_SIZES), I64)
    buffered_distances = Pointer(batch.load(BATCH_DISTANCES), F32) + query_index * capacity
    buffered_rows = Pointer(batch.load(BATCH_CANDIDATE_ROWS), I32) + query_index * capacity
    spilled_distances = Pointer.allocate_on_stack(F32, len(distances))
    spilled_distances.store(0, distances)

    def append_next(remaining: Lanes, size: Lanes) -> State:
        lane = count_trailing_zeros(remaining)
        buffered_distances.store(size, spilled_distances.load(lane))
        buffered_rows.store(size, (first_row + lane).astype(I32))
        return clear_lowest_bit(remaining), size + 1

    state = [mask, sizes.load(query_index)]
    _, size = emit_while(state, lambda remaining, _: remaining != 0, append_next)
    sizes.store(query_index, size)
    return size > capacity - len(distances)


def compile_block_scan(microkernel: MicroKernel, group_size: int) -> int:
    """Compile `scan_blocks(layout, batch, first_query, start, stop) -> next_block`.

    It compares `group_size` queries with the code blocks `start:stop`, and appends the rows that
    pass to the queries' candidate buffers. It returns early if another block could overflow one.
    """
    block_size = microkernel.block_size

    def scan_blocks(
        layout_address: Lanes, batch_address: Lanes, first_query: Lanes, start: Lanes, stop: Lanes
    ) -> Lanes:
        layout = Pointer(layout_address, I64).load(0, _LAYOUT_SIZE)
        batch = Pointer(batch_address, I64)
        query_indices = [first_query + slot for slot in range(group_size)]
        code_addresses = [
            batch.load(BATCH_CODES) + query_index * batch.load(BATCH_CODE_STRIDE)
            for query_index in query_indices
        ]
        # The compiler knows that no candidate buffer aliases a copy on the stack.
        param_count = group_size * FILTER_PARAM_COUNT
        group_params = Pointer.allocate_on_stack(F32, param_count)
        batch_params = Pointer(batch.load(BATCH_FILTER_PARAMS), F32)
        group_params.store(0, batch_params.load(first_query * FILTER_PARAM_COUNT, param_count))
        query_params = [group_params + slot * FILTER_PARAM_COUNT for slot in range(group_size)]

        def scan_block(block: Lanes, block_stop: Lanes) -> State:
            code_blocks = Pointer(layout[CODE_BLOCKS], U8)
            operands = BlockOperands(
                code_blocks + block * layout[_STEP_COUNT] * microkernel.bytes_per_step,
                [Pointer(address, U8) for address in code_addresses],
                query_params,
                layout[_STEP_COUNT],
                microkernel,
            )
            totals = microkernel.compute_totals(operands)
            spilled_totals = Pointer.allocate_on_stack(totals[0].dtype, group_size * block_size)
            for slot, total in enumerate(totals):
                spilled_totals.store(slot * block_size, total)

            def get_distances_and_limit(slot: Lanes | int) -> tuple[Lanes, Lanes]:
                terms = Pointer(layout[_ROW_TERMS], F32) + block * (2 * block_size)
                params = group_params + slot * FILTER_PARAM_COUNT
                row_terms = terms.load(0, block_size), terms.load(block_size, block_size)
                total = spilled_totals.load(slot * block_size, block_size)
                distances = microkernel.approximate_distances(total, row_terms, params)
                return distances, params.load(FILTER_LIMIT)

            def compute_hit_mask(slot: int) -> Lanes:
                """Return a mask whose byte `slot` is non-zero if a row passes that filter."""
                distances, limit = get_distances_and_limit(slot)
                return (_reduce_to_eight_minima(distances) <= limit).to_bitmask() << (8 * slot)

            def buffer_next_query(hit_mask: Lanes, block_stop: Lanes) -> State:
                slot = count_trailing_zeros(hit_mask) >> 3
                distances, limit = get_distances_and_limit(slot)
                first_row = Pointer(layout[_FIRST_ROWS], I64).load(block)
                distances = distances.astype(F32)
                remaining_rows = layout[_ROW_COUNT] - first_row
                mask = (distances <= limit).to_bitmask()
                mask &= create_low_bit_mask(remaining_rows, block_size)
                is_full = _append_candidates(batch, first_query + slot, distances, mask, first_row)
                hit_mask &= ~(make_constant(255, I64) << (slot * 8))
                return hit_mask, where(is_full, block, block_stop)

            hit_mask = reduce(operator.or_, map(compute_hit_mask, range(group_size)))
            next_block = block + 1
            state = [hit_mask, block_stop]
            return next_block, emit_while(state, lambda mask, _: mask != 0, buffer_next_query)[1]

        return emit_while([start, stop], operator.lt, scan_block)[0]

    return compile_microkernel((microkernel, group_size), scan_blocks)
