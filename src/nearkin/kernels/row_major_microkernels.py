"""Microkernels that read rows of bytes in place, for too few queries to amortize a transposition.

Their code block has one step, which is the address of the block's first row and the size of a row.
"""

import operator
from dataclasses import dataclass
from functools import reduce

from nearkin.jit.simd import (
    F32,
    I16,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    concatenate,
    count_bits,
    emit_for,
    make_constant,
    sum_lanes,
)
from nearkin.kernels.dot_microkernels import WordDot
from nearkin.kernels.integer_simd import (
    VECTOR_BYTES,
    multiply_add_byte_pairs,
    multiply_add_word_pairs,
)
from nearkin.kernels.microkernel import BlockOperands, MicroKernel
from nearkin.kernels.quantized_scan import FILTER_MARGIN
from nearkin.utils.arrays import divide_round_up

_CACHE_LINE_BYTES = 64
_GROUP_SIZE = 8  # rows in one iteration
_MIN_VECTOR_WORDS = 16  # scalar population counts are faster for fewer


@dataclass(frozen=True)
class RowMajorKernel(MicroKernel):
    """A query's codes are in feature order, padded with zeros to whole vectors."""

    @property
    def query_group_size(self) -> int:
        return 1

    @property
    def bytes_per_step(self) -> int:
        return 16

    def count_steps(self, feature_count: int) -> int:
        return 1


def _load_block_entry(operands: BlockOperands) -> tuple[Pointer, Lanes, Pointer]:
    """Return the block's rows, the size of a row, and the next block's rows."""
    entry = operands.block.view(I64)
    return Pointer(entry.load(0), U8), entry.load(1), Pointer(entry.load(2), U8)


@dataclass(frozen=True)
class RowMajorBitCount(RowMajorKernel):
    """The number of differing bits, in rows of `row_bytes` bytes."""

    row_bytes: int
    block_size = 64

    def _count_differing_bits(self, row: Pointer, query: Pointer) -> Lanes:
        whole_count = self.row_bytes // 8
        vector_stop = whole_count & -4 if whole_count >= _MIN_VECTOR_WORDS else 0
        counts = []
        if vector_stop:
            vectors = (row.load(word, 4) ^ query.load(word, 4) for word in range(0, vector_stop, 4))
            counts.append(sum_lanes(reduce(operator.add, map(count_bits, vectors))))
        for word in range(vector_stop, divide_round_up(self.row_bytes, 8)):
            differences = row.load(word) ^ query.load(word)
            if word == whole_count:
                differences &= 2 ** (8 * (self.row_bytes % 8)) - 1
            counts.append(count_bits(differences))
        return reduce(operator.add, counts)

    def compute_totals(self, operands: BlockOperands) -> State:
        rows, _, next_rows = _load_block_entry(operands)
        (query,) = operands.query_codes
        totals = Pointer.allocate_on_stack(I32, self.block_size)
        group_size = 1 if self.row_bytes >= _CACHE_LINE_BYTES else _GROUP_SIZE

        def count_group(first_row: Lanes) -> None:
            offset = first_row * self.row_bytes
            for start in range(0, group_size * self.row_bytes, _CACHE_LINE_BYTES):
                (next_rows + offset + start).prefetch()
            for index in range(group_size):
                row = (rows + offset + index * self.row_bytes).view(I64)
                count = self._count_differing_bits(row, query.view(I64))
                totals.store(first_row + index, count.astype(I32))

        emit_for(0, self.block_size, group_size, [], count_group)
        return [totals.load(0, self.block_size)]

    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        return totals


@dataclass(frozen=True)
class RowMajorDot(RowMajorKernel, WordDot):
    """Products of int8 rows plus 128 with codes of up to 64, which a correction word follows."""

    term_scale: float
    """The `total_scale` of the microkernel whose row terms this one reads."""
    block_size = 32

    def compute_totals(self, operands: BlockOperands) -> State:
        rows, row_bytes, next_rows = _load_block_entry(operands)
        (query,) = operands.query_codes
        totals = Pointer.allocate_on_stack(I32, self.block_size)
        ones = make_constant([1] * (VECTOR_BYTES // 2), I16)

        def multiply_group(first_row: Lanes) -> None:
            def add_vector(start: Lanes, *sums: Lanes) -> State:
                query_codes = query.load(start, VECTOR_BYTES)
                updated_sums = []
                for index, total in enumerate(sums):
                    offset = (first_row + index) * row_bytes + start
                    (next_rows + offset).prefetch()
                    codes = rows.load(offset, VECTOR_BYTES) ^ 128
                    pairs = multiply_add_byte_pairs(codes, query_codes)
                    products = multiply_add_word_pairs(pairs, ones)
                    updated_sums.append(total + products[:8] + products[8:])
                return updated_sums

            zeros = [make_constant([0] * 8, I32)] * _GROUP_SIZE
            sums = emit_for(0, row_bytes, VECTOR_BYTES, zeros, add_vector)
            while len(sums) > 1:
                pairs = [concatenate(sums[start : start + 2]) for start in range(0, len(sums), 2)]
                sums = [pair[::2] + pair[1::2] for pair in pairs]
            totals.store(first_row, sums[0])

        emit_for(0, self.block_size, _GROUP_SIZE, [], multiply_group)
        correction = (query + ((row_bytes + VECTOR_BYTES - 1) & -VECTOR_BYTES)).view(I32).load()
        margin = operands.filter_params[0].load(FILTER_MARGIN).astype(I32)
        return [totals.load(0, self.block_size) + (correction + margin)]

    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        scaled_totals = totals.astype(F32) * (1 / self.term_scale)
        return super().approximate_distances(scaled_totals, row_terms, filter_params)
