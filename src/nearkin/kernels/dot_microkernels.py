"""Microkernels for dot products of codes: Euclidean lower bounds and inner products."""

from dataclasses import dataclass
from typing import ClassVar

from nearkin.jit.simd import (
    F32,
    I16,
    I32,
    I64,
    Lanes,
    Pointer,
    State,
    add_saturated,
    broadcast,
    concatenate,
    emit_for,
    make_constant,
    minimum,
    multiply_add,
)
from nearkin.kernels.integer_simd import (
    multiply_add_byte_pairs,
    multiply_add_byte_quads,
    multiply_add_word_pairs,
)
from nearkin.kernels.microkernel import BlockOperands, MicroKernel
from nearkin.kernels.quantized_scan import FILTER_MARGIN, FILTER_WEIGHT


@dataclass(frozen=True)
class WordDot(MicroKernel):
    """Two int16 features per step, summed in 32 bits.

    The approximate distance is `half_squared_norm * weight - scale * (dot + error_margin)`; see
    `scalar_quantizer`. The limits below keep the integer sums from saturating or overflowing.
    """

    block_size = 16
    features_per_step = 2
    max_code: ClassVar[float] = 32000.0
    zero_point: ClassVar[int] = 0
    """Added to 8-bit row codes, to make them unsigned; 0 for 16-bit codes."""
    steps_per_chunk: ClassVar[int] = 2**20
    """The number of steps that are summed in the narrowest accumulator."""
    max_chunk_norm: ClassVar[float] = 32000.0
    """Before rounding."""

    @property
    def total_scale(self) -> float:
        """The dot product that an integer total of 1 represents in `approximate_distances`."""
        return 1.0

    def compute_totals(self, operands: BlockOperands) -> State:
        def add_step(total: Lanes, rows: Lanes, query: Lanes) -> Lanes:
            return total + multiply_add_word_pairs(rows.view(I16), query.view(I16))

        margins = [params.load(FILTER_MARGIN).astype(I32) for params in operands.filter_params]
        initial = [broadcast(margin, self.block_size) for margin in margins]
        return operands.accumulate(initial, add_step)

    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        half_squared_norms, negated_scales = row_terms
        weight = filter_params.load(FILTER_WEIGHT)
        return multiply_add(half_squared_norms, weight, negated_scales * totals.astype(F32))


@dataclass(frozen=True)
class QuadDot(WordDot):
    """Four 8-bit features per step, summed in 32 bits, for CPUs with AVX-512 VNNI.

    Codes use the full range of a byte. Row codes have a zero point that makes them unsigned, and
    a correction word after the query's steps cancels it.
    """

    block_size = 32
    features_per_step = 4
    vectors_per_step = 2
    max_code = 127.0
    zero_point = 128

    def compute_totals(self, operands: BlockOperands) -> State:
        offsets = [
            codes.view(I32).load(operands.step_count) + params.load(FILTER_MARGIN).astype(I32)
            for codes, params in zip(operands.query_codes, operands.filter_params, strict=True)
        ]
        initial = [broadcast(offset, self.block_size) for offset in offsets]
        return operands.accumulate(initial, multiply_add_byte_quads)


@dataclass(frozen=True)
class ByteDot(WordDot):
    """Two 8-bit features per step, summed in 16 bits, at twice the speed of `WordDot`.

    Row codes have a zero point, because the instruction needs them unsigned. Partial sums may wrap:
    each chunk of steps starts from a correction word, stored after the query's steps, that cancels
    the zero point, and codes are scaled so that a chunk's true total fits 16 bits. Chunk totals are
    shifted right by `dropped_bits` before they are added, and the error margin covers the loss.
    """

    dropped_bits: int
    block_size = 32
    interleave = 2
    max_code = 90.0  # two products of at most 180 * 90 cannot saturate
    zero_point = 90
    steps_per_chunk = 32
    max_chunk_norm = 177.0  # rounding adds at most 4, and 181 ** 2 fits 16 bits

    @property
    def total_scale(self) -> float:
        return 2.0 ** (self.dropped_bits - 16)

    def compute_totals(self, operands: BlockOperands) -> State:
        def add_step(total: Lanes, rows: Lanes, query: Lanes) -> Lanes:
            return total + multiply_add_byte_pairs(rows, query)

        def add_chunk(start: Lanes, *totals: Lanes) -> State:
            chunk_index = start >> (self.steps_per_chunk.bit_length() - 1)
            correction_index = operands.step_count + chunk_index
            corrections = [
                operands.broadcast_step(codes, correction_index).view(I16)
                for codes in operands.query_codes
            ]
            chunk_totals = operands.accumulate(corrections, add_step, start, self.steps_per_chunk)
            return [
                total + (chunk_total >> self.dropped_bits)
                for total, chunk_total in zip(totals, chunk_totals, strict=True)
            ]

        totals = operands.create_zero_totals(I16)
        if self.dropped_bits:
            totals = emit_for(0, operands.step_count, self.steps_per_chunk, totals, add_chunk)
        else:
            totals = add_chunk(make_constant(0, I64), *totals)
        truncation_error = 2**self.dropped_bits + 1
        margins = (
            params.load(FILTER_MARGIN) * 2.0**-self.dropped_bits + truncation_error
            for params in operands.filter_params
        )
        # Saturation is safe, because the largest int16 represents a cosine above 1.
        return [
            add_saturated(total, minimum(margin, 32767).astype(I16))
            for total, margin in zip(totals, margins, strict=True)
        ]

    def approximate_distances(
        self, totals: Lanes, row_terms: State, filter_params: Pointer
    ) -> Lanes:
        # Each total becomes the high half of an int32. The low half only loosens the bound.
        pairs = totals.view(I32)
        widened = concatenate([pairs << 16, pairs])
        return super().approximate_distances(widened, row_terms, filter_params)
