"""The Manhattan counterpart of `local_codes`: one grid of byte values spans all rows of a scan.

A vector holds eight features of half a block's rows. A query is clipped to the grid, and the part
that lies outside adds the same length to each of its distances.
"""

import numpy as np

from nearkin.jit.compiler import compile_microkernel
from nearkin.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
    emit_for,
    make_constant,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    round_to_int32,
    sqrt,
    sum_lanes,
)
from nearkin.kernels.difference_microkernels import sum_byte_differences
from nearkin.kernels.integer_simd import VECTOR_BYTES
from nearkin.kernels.local_codes import (
    BLOCK_BASES,
    BLOCK_CODES,
    BLOCK_SCALES,
    BLOCK_SIZE,
    POINT_ALIGNMENT,
    QUERY_BASE,
    QUERY_TERM_COUNT,
    Codec,
    LocalScanParams,
    compile_scan,
)

_MAX_CODE = 127
_FEATURES_PER_WORD = 8
_HALF_BLOCK_SIZE = BLOCK_SIZE // 2


def _round_to_bytes(values: Lanes) -> Lanes:
    return (round_to_int32(values) + _MAX_CODE).astype(U8)


def _encode_blocks(
    address: Lanes, points: Lanes, count: Lanes, blocks: Lanes, margin: Lanes
) -> None:
    params = LocalScanParams(address)
    values = Pointer(points, F32)

    def add_magnitudes(start: Lanes, magnitudes: Lanes) -> State:
        return [maximum(magnitudes, abs(values.load(start, POINT_ALIGNMENT)))]

    initial = make_constant([1e-30] * POINT_ALIGNMENT, F32)
    value_count = count * params.padded_count
    (magnitudes,) = emit_for(0, value_count, POINT_ALIGNMENT, [initial], add_magnitudes)
    scale = reduce_lanes(maximum, magnitudes) * (1 / _MAX_CODE)
    inverse_scale = 1 / scale
    # Rounding a row and a query adds a variance of 1/6 for each feature.
    error = scale * sqrt(params.feature_count.astype(F32) * (1 / 6))

    def locate_block(row: Lanes) -> Pointer:
        return Pointer(blocks, U8) + (row >> 4) * params.block_bytes

    def clear_block(first_row: Lanes) -> None:
        block = locate_block(first_row)
        (block + BLOCK_BASES).view(F32).store(0, make_constant([np.inf] * BLOCK_SIZE, F32))
        (block + BLOCK_SCALES).view(F32).store(0, scale)

    def encode_row(row: Lanes) -> None:
        block = locate_block(row)
        lane = row & (BLOCK_SIZE - 1)
        (block + BLOCK_BASES).view(F32).store(lane, -margin.view(F64).astype(F32) * error)

        def encode_word(feature: Lanes) -> None:
            word = values.load(row * params.padded_count + feature, _FEATURES_PER_WORD)
            offset = feature * BLOCK_SIZE + lane * _FEATURES_PER_WORD
            block.store(offset + BLOCK_CODES, _round_to_bytes(word * inverse_scale))

        emit_for(0, params.feature_count, _FEATURES_PER_WORD, [], encode_word)

    emit_for(0, count, BLOCK_SIZE, [], clear_block)
    emit_for(0, count, 1, [], encode_row)


def _encode_query(address: Lanes, point: Lanes, record: Lanes, blocks: Lanes) -> None:
    terms = Pointer(record, F32)
    codes = (terms + QUERY_TERM_COUNT).view(U8)
    scale = (Pointer(blocks, U8) + BLOCK_SCALES).view(F32).load()
    limit = scale * _MAX_CODE
    inverse_scale = 1 / scale

    def encode_values(feature: Lanes, excess: Lanes) -> State:
        values = Pointer(point, F32).load(feature, POINT_ALIGNMENT)
        clipped = minimum(maximum(values, -limit), limit)
        codes.store(feature, _round_to_bytes(clipped * inverse_scale))
        return [excess + abs(values - clipped)]

    zeros = make_constant([0] * POINT_ALIGNMENT, F32)
    padded_count = LocalScanParams(address).padded_count
    (excess,) = emit_for(0, padded_count, POINT_ALIGNMENT, [zeros], encode_values)
    terms.store(QUERY_BASE, sum_lanes(excess))


def _emit_distances(block: Pointer, records: list[Pointer], step_count: Lanes) -> State:
    def sum_half(half: int) -> State:
        def add_words(step: Lanes, *totals: Lanes) -> State:
            codes = block.load((step + half) * VECTOR_BYTES + BLOCK_CODES, VECTOR_BYTES)
            words = [(record + step + QUERY_TERM_COUNT).view(I64).load() for record in records]
            return [
                total + sum_byte_differences(codes, broadcast(word, _HALF_BLOCK_SIZE).view(U8))
                for total, word in zip(totals, words, strict=True)
            ]

        zeros = make_constant([0] * _HALF_BLOCK_SIZE, I64)
        totals = emit_for(0, step_count, 2, [zeros] * len(records), add_words)
        return [total.astype(I32) for total in totals]

    bases = (block + BLOCK_BASES).view(F32).load(0, BLOCK_SIZE)
    scale = (block + BLOCK_SCALES).view(F32).load()
    return [
        multiply_add(concatenate(halves).astype(F32), scale, bases + record.load(QUERY_BASE))
        for record, *halves in zip(records, sum_half(0), sum_half(1), strict=True)
    ]


def compile_manhattan_codec(has_events: bool) -> Codec:
    return Codec(
        compile_microkernel("encode_local_manhattan_blocks", _encode_blocks),
        compile_microkernel("encode_local_manhattan_query", _encode_query),
        compile_scan("manhattan", _emit_distances, has_events),
    )
