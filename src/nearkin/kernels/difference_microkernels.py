"""Microkernels for differences of codes: Manhattan, Chebyshev and Hamming distances."""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Protocol

from nearkin.jit.simd import (
    F32,
    I32,
    I64,
    U8,
    U16,
    Lanes,
    Pointer,
    State,
    count_bits,
    emit_for,
    maximum,
    minimum,
)
from nearkin.kernels.integer_simd import emit_x86_instruction, sum_adjacent_lanes
from nearkin.kernels.microkernel import BlockOperands, MicroKernel
from nearkin.kernels.quantized_scan import FILTER_WEIGHT


class CountFormula(Protocol):
    """A distance that is a function of bit counts; see `nearkin.metrics.boolean`."""

    @staticmethod
    def from_counts(
        both: Lanes, query_only: Lanes, row_only: Lanes, feature_count: Lanes
    ) -> Lanes: ...


def _compute_absolute_difference(left: Lanes, right: Lanes) -> Lanes:
    return maximum(left, right) - minimum(left, right)


def sum_byte_differences(left: Lanes, right: Lanes) -> Lanes:
    """Add each eight adjacent absolute differences of unsigned bytes in 64 bits (`psadbw`)."""

    def emit_portable() -> Lanes:
        differences = _compute_absolute_difference(left, right).astype(U16)
        return sum_adjacent_lanes(differences, 8).astype(I64)

    return emit_x86_instruction("psad.bw", I64, emit_portable, left, right)


@dataclass(frozen=True)
class ByteSum(MicroKernel):
    """Manhattan distance, eight features per step. The first row term is the row's rounding."""

    block_size = 8
    features_per_step = 8
    query_bytes_per_step = 8

    def compute_totals(self, operands: BlockOperands) -> State:
        def add_step(total: Lanes, rows: Lanes, query: Lanes) -> Lanes:
            return total + sum_byte_differences(rows, query)

        totals = operands.accumulate(operands.create_zero_totals(I64), add_step)
        return [total.astype(I32) for total in totals]

    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        return totals.astype(F32) - row_terms[0]


@dataclass(frozen=True)
class ByteMax(MicroKernel):
    """Chebyshev distance, one feature per step."""

    block_size = 64
    features_per_step = 1
    query_group_size = 4

    def compute_totals(self, operands: BlockOperands) -> State:
        def add_step(total: Lanes, rows: Lanes, query: Lanes) -> Lanes:
            return maximum(total, _compute_absolute_difference(rows, query))

        return operands.accumulate(operands.create_zero_totals(U8), add_step)

    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        return totals


@dataclass(frozen=True)
class BitCount(MicroKernel):
    """The number of differing bits, 32 per step, for CPUs with a vector population count.

    With a `formula`, the approximate distance is `formula.from_counts(...)`. The row terms are then
    the row's population count and the feature count, and the query's weight is its population
    count.
    """

    formula: type[CountFormula] | None
    block_size = 32
    features_per_step = 32
    vectors_per_step = 2

    def compute_totals(self, operands: BlockOperands) -> State:
        def add_step(total: Lanes, rows: Lanes, query: Lanes) -> Lanes:
            return total + count_bits(rows.view(I32) ^ query.view(I32))

        return operands.accumulate(operands.create_zero_totals(I32), add_step)

    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        if self.formula is None:
            return totals
        row_bits, feature_count = row_terms
        query_bits = filter_params.load(FILTER_WEIGHT)
        both = (row_bits + query_bits - totals.astype(F32)) * 0.5
        return self.formula.from_counts(both, query_bits - both, row_bits - both, feature_count)


@dataclass(frozen=True)
class NibbleCount(BitCount):
    """The number of differing bits, four per step, from the query's table of sixteen counts.

    See Muła, Kurz and Lemire, "Faster Population Counts Using AVX2 Instructions" (2018).
    """

    is_chunked: bool
    block_size = 64
    features_per_step = 4
    vectors_per_step = 1
    query_bytes_per_step = 16
    query_group_size = 4
    steps_per_chunk: ClassVar[int] = 62  # a chunk's count must fit a byte

    def compute_totals(self, operands: BlockOperands) -> State:
        def add_step(total: Lanes, nibbles: Lanes, table: Lanes) -> Lanes:
            def emit_portable() -> Lanes:
                # The query has a bit set if setting it in a row lowers the count.
                bits = ((table[1 << bit] < table[0]).astype(U8) << bit for bit in range(4))
                return count_bits(nibbles ^ reduce(operator.or_, bits))

            return total + emit_x86_instruction("pshuf.b", U8, emit_portable, table, nibbles)

        def add_chunk(start: Lanes, *totals: Lanes) -> State:
            zeros = operands.create_zero_totals(U8)
            chunk_totals = operands.accumulate(zeros, add_step, start, self.steps_per_chunk)
            return [
                total + chunk_total.astype(U16)
                for total, chunk_total in zip(totals, chunk_totals, strict=True)
            ]

        if not self.is_chunked:
            return operands.accumulate(operands.create_zero_totals(U8), add_step)
        zeros = operands.create_zero_totals(U16)
        return emit_for(0, operands.step_count, self.steps_per_chunk, zeros, add_chunk)
