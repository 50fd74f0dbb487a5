"""Build code blocks from rows of bytes during a scan, so that the rows need no second copy.

The blocks of one chunk are transposed into a buffer that stays in cache, and serve every query of
a task. That costs about as much as scanning them for four queries.
"""

from collections.abc import Callable

from nearkin.jit.compiler import compile_microkernel, emit_microkernel_call
from nearkin.jit.simd import (
    I8,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
    emit_for,
    emit_if,
    make_constant,
    minimum,
    where,
)
from nearkin.kernels.block_scan import CODE_BLOCKS
from nearkin.kernels.difference_microkernels import BitCount, NibbleCount
from nearkin.kernels.dot_microkernels import WordDot
from nearkin.kernels.microkernel import MicroKernel

TILE_BYTES = 16
"""Rows are read in pieces of this size, so a read can pass the end of a row."""

# Indices into the header of a loading scan's layout. The layout of the block scan follows it.
HEADER_SIZE = 10
BLOCK_SCAN, ROW_ADDRESSES, ROW_BYTES, BLOCK_BYTES, BUFFER = range(5)
ROWS, TAIL_START, TAIL_ORIGIN = range(5, 8)
_LOADED_START, _LOADED_STOP = range(8, HEADER_SIZE)

_CACHE_LINE_BYTES = 64
_MAX_PREFETCH_BYTES = 512


def _transpose_tiles(vectors: State, unit_bytes: int) -> State:
    """Transpose the square matrix of `unit_bytes` units in each half of the 32-byte `vectors`."""
    half_count = len(vectors) // 2

    def interleave_units(left: Lanes, right: Lanes, first_unit: int) -> Lanes:
        indices = [
            source_start + tile_start + unit * unit_bytes + byte
            for tile_start in (0, TILE_BYTES)
            for unit in range(first_unit, first_unit + half_count)
            for source_start in (0, 2 * TILE_BYTES)
            for byte in range(unit_bytes)
        ]
        return concatenate([left, right], indices)

    for _ in range(half_count.bit_length()):
        vectors = [
            interleave_units(left, right, first_unit)
            for left, right in zip(vectors[:half_count], vectors[half_count:], strict=True)
            for first_unit in (0, half_count)
        ]
    return vectors


def _locate_gathered_rows(
    header: Pointer, positions: Pointer, next_positions: Pointer, block_size: int
) -> Callable[[int], Pointer]:
    """Return a function that locates the rows at `positions`. Prefetch those that follow."""
    row_bytes = header.load(ROW_BYTES)
    block_positions = positions.load(0, block_size).astype(I64)
    is_in_tail = block_positions >= header.load(TAIL_START)
    origins = where(is_in_tail, header.load(TAIL_ORIGIN), header.load(ROWS))
    addresses = Pointer.allocate_on_stack(I64, block_size)
    addresses.store(0, origins + block_positions * row_bytes)

    def prefetch_row(lane: Lanes) -> None:
        row = Pointer(header.load(ROWS), U8) + next_positions.load(lane).astype(I64) * row_bytes
        row.prefetch_bytes(minimum(row_bytes, _MAX_PREFETCH_BYTES) + (_CACHE_LINE_BYTES - 1))

    emit_for(0, block_size, 1, [], prefetch_row)
    return lambda row: Pointer(addresses.load(row), U8)


def _load_block(
    microkernel: MicroKernel,
    locate_row: Callable[[int], Pointer],
    next_rows: Pointer | None,
    row_bytes: Lanes,
    block: Pointer,
) -> None:
    """Fill `block`, and prefetch any `next_rows`. Up to one tile may pass the block's end."""
    block_size = microkernel.block_size
    unit_bytes = microkernel.bytes_per_step // block_size
    tile_size = TILE_BYTES // unit_bytes  # in rows, and in units
    steps_per_unit = 2 if isinstance(microkernel, NibbleCount) else 1

    def load_tile(first_lane: int, offset: Lanes) -> None:
        def load_lane(lane: int) -> Lanes:
            index, part = divmod(first_lane + lane, microkernel.interleave)
            row = part * (block_size // microkernel.interleave) + index
            return locate_row(row).load(offset, TILE_BYTES)

        vectors: State = [
            concatenate([load_lane(lane), load_lane(tile_size + lane)]) for lane in range(tile_size)
        ]
        if not isinstance(microkernel, BitCount):  # from int8 to unsigned codes
            vectors = [vector ^ 128 for vector in vectors]
        if not isinstance(microkernel, WordDot):  # whose queries have zeros past the row's end
            positions = broadcast(make_constant(range(TILE_BYTES), I8), 2 * TILE_BYTES)
            is_in_row = positions < minimum(row_bytes - offset, TILE_BYTES).astype(I8)
            mask = where(is_in_row, make_constant(255, U8), 0)
            vectors = [vector & mask for vector in vectors]
        steps = _transpose_tiles(vectors, unit_bytes)
        if steps_per_unit == 2:
            steps = [nibbles for vector in steps for nibbles in (vector & 15, vector >> 4)]
        output = block + offset * (block_size * steps_per_unit) + first_lane * unit_bytes
        for step, vector in enumerate(steps):
            output.store(step * microkernel.bytes_per_step, vector)
        if next_rows is not None:
            prefetch_start = next_rows + row_bytes * first_lane + offset * (2 * tile_size)
            for start in range(0, 2 * tile_size * TILE_BYTES, _CACHE_LINE_BYTES):
                (prefetch_start + start).prefetch()

    def load_lanes(first_lane: int) -> None:
        emit_for(0, row_bytes, TILE_BYTES, [], lambda offset: load_tile(first_lane, offset))

    for first_lane in range(0, block_size, 2 * tile_size):
        load_lanes(first_lane)


def compile_loading_scan(microkernel: MicroKernel, gather: bool) -> int:
    """Compile the equivalent of `compile_block_scan`'s microkernel, for rows that are the codes.

    Codes are packed bits for `BitCount`, and otherwise int8 values plus 128. `ROW_ADDRESSES` gives
    each block's first row, and has one further entry. Each thread needs its own layout and buffer.

    With `gather`, those addresses are of each block's int32 row positions. Rows from `TAIL_START`
    on are then read relative to `TAIL_ORIGIN`, and the others relative to `ROWS`.
    """

    def load_and_scan(
        layout: Lanes, batch: Lanes, first_query: Lanes, start: Lanes, stop: Lanes
    ) -> Lanes:
        header = Pointer(layout, I64)
        scan_layout = header + HEADER_SIZE

        def load_blocks() -> None:
            row_bytes = header.load(ROW_BYTES)
            block_bytes = header.load(BLOCK_BYTES)
            row_addresses = Pointer(header.load(ROW_ADDRESSES), I64)
            code_blocks = Pointer(header.load(BUFFER) - start * block_bytes, U8)

            def load_block(block: Lanes) -> None:
                rows = Pointer(row_addresses.load(block), U8)
                next_rows = Pointer(row_addresses.load(block + 1), U8)
                output = code_blocks + block * block_bytes
                if gather:
                    positions = rows.view(I32), next_rows.view(I32)
                    locate_row = _locate_gathered_rows(header, *positions, microkernel.block_size)
                    _load_block(microkernel, locate_row, None, row_bytes, output)
                else:
                    _load_block(
                        microkernel,
                        lambda row: rows + row_bytes * row,
                        next_rows,
                        row_bytes,
                        output,
                    )

            emit_for(start, stop, 1, [], load_block)
            scan_layout.store(CODE_BLOCKS, code_blocks.address)
            header.store(_LOADED_START, start)
            header.store(_LOADED_STOP, stop)

        is_missing = (start < header.load(_LOADED_START)) | (stop > header.load(_LOADED_STOP))
        emit_if(is_missing, load_blocks)
        return emit_microkernel_call(
            header.load(BLOCK_SCAN), scan_layout.address, batch, first_query, start, stop
        )

    key = "load_and_scan", type(microkernel).__qualname__, gather
    return compile_microkernel(key, load_and_scan)
