"""Encode rows as residuals from a centroid, and write them into `fast_scan` blocks."""

import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel, get_address, kernel
from nearkin.jit.simd import (
    F32,
    I32,
    I64,
    U8,
    U16,
    Lanes,
    Pointer,
    State,
    concatenate,
    count_trailing_zeros,
    emit_for,
    emit_if,
    make_constant,
    maximum,
    minimum,
    reduce_lanes,
    sqrt,
    sum_lanes,
    where,
)
from nearkin.jit.structs import Struct, StructBuffer, float32_field, pointer_field, struct_field
from nearkin.kernels.ann.fast_scan import (
    BIASES_OFFSET,
    BLOCK_SIZE,
    CODEWORD_COUNT,
    GAINS_OFFSET,
    NIBBLES_OFFSET,
    load_codebook,
)
from nearkin.kernels.ann.quantized import (
    FLOAT_LANE_COUNT,
    SQUARED_NORM,
    QuantizedTable,
)
from nearkin.utils.arrays import Array, Ints

_ANISOTROPIC_PASS_COUNT = 2


class ResidualEncoder(Struct):
    rows: QuantizedTable = struct_field(QuantizedTable)
    centroids: QuantizedTable = struct_field(QuantizedTable)
    codebook: Pointer = pointer_field(F32)  # for residuals with a mean square of 1
    anisotropy: Lanes = float32_field()
    centroid: Pointer = pointer_field(F32)
    residual: Pointer = pointer_field(F32)
    codeword_indices: Pointer = pointer_field(I32)

    @classmethod
    def allocate(
        cls, rows: StructBuffer, centroids: StructBuffer, codebook: Array, anisotropy: float = 0.0
    ) -> StructBuffer:
        dimension = rows.values["dimension"]
        return cls.pack(
            rows=rows,
            centroids=centroids,
            codebook=codebook,
            anisotropy=anisotropy,
            centroid=np.zeros(dimension, np.float32),
            residual=np.zeros(dimension, np.float32),
            codeword_indices=np.zeros(dimension, np.int32),
        )


def _encode_signs(encoder: ResidualEncoder, nibbles: Pointer, squared_norm: Lanes) -> State:
    """Write sign bits. Return the gain and dot(codewords, centroid).

    The gain leaves no error along the residual, as in Gao and Long, "RaBitQ", SIGMOD 2024.
    """
    residual = encoder.residual
    centroid = encoder.centroid

    def encode_vector(start: Lanes, magnitudes: Lanes, products: Lanes) -> State:
        values = residual.load(start, FLOAT_LANE_COUNT)
        centroid_values = centroid.load(start, FLOAT_LANE_COUNT)
        is_positive = values > 0.0
        bits = is_positive.to_bitmask()
        for byte in range(2):
            nibbles.store(((start >> 3) + byte) * BLOCK_SIZE, (bits >> 8 * byte).astype(U8))
        signed_values = where(is_positive, centroid_values, -centroid_values)
        return magnitudes + abs(values), products + signed_values

    zeros = [make_constant([0] * FLOAT_LANE_COUNT, F32)] * 2
    dimension = encoder.rows.dimension
    magnitudes, products = emit_for(0, dimension, FLOAT_LANE_COUNT, zeros, encode_vector)
    return squared_norm / maximum(sum_lanes(magnitudes), 1e-30), sum_lanes(products)


def _encode_subvectors(
    encoder: ResidualEncoder, nibbles: Pointer, squared_norm: Lanes, subvector_size: int
) -> State:
    """Write product codes. Return the gain and dot(codewords, centroid).

    Error parallel to the residual is weighted by `anisotropy`, since the queries that matter lie in
    that direction: Guo et al., "Accelerating large-scale inference with anisotropic vector
    quantization", ICML 2020.
    """
    dimension = encoder.rows.dimension
    residual = encoder.residual
    centroid = encoder.centroid
    codeword_indices = encoder.codeword_indices
    nibble_count = dimension >> subvector_size.bit_length() - 1
    gain = maximum(sqrt(squared_norm / dimension.astype(F32)), 1e-30)
    inverse_gain = 1 / gain
    parallel_weight = (encoder.anisotropy - 1) / dimension.astype(F32)
    codewords = encoder.codebook
    codebook = load_codebook(codewords, subvector_size)
    parallel_buffer = Pointer.allocate_on_stack(F32, CODEWORD_COUNT)

    def compute_errors(nibble: Lanes) -> State:
        """Return each codeword's squared error and parallel error. The latter is also buffered."""
        start = nibble * subvector_size
        values = [residual.load(start + i) * inverse_gain for i in range(subvector_size)]
        errors = [value - row for value, row in zip(values, codebook, strict=True)]
        squares = [error * error for error in errors]
        projections = [error * value for error, value in zip(errors, values, strict=True)]
        parallel_errors = sum(projections[1:], projections[0])
        parallel_buffer.store(0, parallel_errors)
        return sum(squares[1:], squares[0]), parallel_errors

    def select_codeword(nibble: Lanes, losses: Lanes) -> Lanes:
        """Store the codeword with the least loss, and return its parallel error."""
        minimum_mask = (losses == reduce_lanes(minimum, losses)).to_bitmask()
        codeword = count_trailing_zeros(minimum_mask | 1 << CODEWORD_COUNT - 1)
        codeword_indices.store(nibble, codeword.astype(I32))
        return parallel_buffer.load(codeword)

    def select_nearest(nibble: Lanes, parallel_sum: Lanes) -> State:
        squared_errors, _ = compute_errors(nibble)
        return [parallel_sum + select_codeword(nibble, squared_errors)]

    def refine_selection(nibble: Lanes, parallel_sum: Lanes) -> State:
        squared_errors, parallel_errors = compute_errors(nibble)
        other_sum = parallel_sum - parallel_buffer.load(codeword_indices.load(nibble))
        losses = squared_errors + (parallel_errors + other_sum) ** 2 * parallel_weight
        return [other_sum + select_codeword(nibble, losses)]

    def refine_all(_: Lanes, parallel_sum: Lanes) -> State:
        return emit_for(0, nibble_count, 1, [parallel_sum], refine_selection)

    def write_byte(byte: Lanes, products: Lanes) -> State:
        pair = codeword_indices.load(2 * byte, 2)
        nibbles.store(byte * BLOCK_SIZE, (pair[0] | pair[1] << 4).astype(U8))
        decoded = [
            codewords.load(pair[half] + i * CODEWORD_COUNT)
            for half in range(2)
            for i in range(subvector_size)
        ]
        centroid_values = centroid.load(len(decoded) * byte, len(decoded))
        return [products + concatenate(decoded) * centroid_values]

    parallel_sum = emit_for(0, nibble_count, 1, [make_constant(0, F32)], select_nearest)
    pass_count = where(parallel_weight > 0.0, make_constant(_ANISOTROPIC_PASS_COUNT, I64), 0)
    emit_for(0, pass_count, 1, parallel_sum, refine_all)
    zeros = make_constant([0] * 2 * subvector_size, F32)
    (products,) = emit_for(0, nibble_count >> 1, 1, [zeros], write_byte)
    return gain, sum_lanes(products)


def compile_encode_residual(subvector_size: int | None) -> int:
    """Compile `encode(encoder, centroid_index, row_index, block, slot)`.

    A negative `row_index` writes padding. Each nibble encodes `subvector_size` coordinates with the
    encoder's codebook or, if that is None, four signs.
    """

    def encode_residual(
        address: Lanes, centroid_index: Lanes, row_index: Lanes, block_address: Lanes, slot: Lanes
    ) -> None:
        encoder = ResidualEncoder(address)
        block = Pointer(block_address, U8)
        centroid = encoder.centroid
        residual = encoder.residual
        rows = encoder.rows
        row = maximum(row_index, 0)
        decode_centroid = encoder.centroids.create_decoder(centroid_index)
        decode_row = rows.create_decoder(row)
        origin_indices = (
            rows.get_origin_index(row),
            encoder.centroids.get_origin_index(centroid_index),
        )
        row_origin, centroid_origin = map(rows.get_origin, origin_indices)

        def compute_residual(has_same_origin: bool) -> State:
            """Return its squared norm, |row|^2 - |centroid|^2 and dot(residual, centroid)."""

            def subtract_centroid(start: Lanes, squares: Lanes, products: Lanes) -> State:
                centroid_values = decode_centroid(start)
                differences = decode_row(start) - centroid_values
                if not has_same_origin:
                    origin_values = row_origin.load(start, FLOAT_LANE_COUNT)
                    differences += origin_values - centroid_origin.load(start, FLOAT_LANE_COUNT)
                centroid.store(start, centroid_values)
                residual.store(start, differences)
                return squares + differences * differences, products + differences * centroid_values

            zeros = [make_constant([0] * FLOAT_LANE_COUNT, F32)] * 2
            sums = emit_for(0, rows.dimension, FLOAT_LANE_COUNT, zeros, subtract_centroid)
            squared_norm, product = map(sum_lanes, sums)
            if not has_same_origin:  # the bias uses only the difference of the last two
                return squared_norm, squared_norm, make_constant(0, F32)
            centroid_norm = encoder.centroids.get_terms(centroid_index).load(SQUARED_NORM)
            return squared_norm, rows.get_terms(row).load(SQUARED_NORM) - centroid_norm, product

        squared_norm, norm_difference, true_product = emit_if(
            origin_indices[0] == origin_indices[1],
            lambda: compute_residual(has_same_origin=True),
            lambda: compute_residual(has_same_origin=False),
        )
        nibbles = block + NIBBLES_OFFSET + slot
        if subvector_size is None:
            gain, coded_product = _encode_signs(encoder, nibbles, squared_norm)
        else:
            gain, coded_product = _encode_subvectors(encoder, nibbles, squared_norm, subvector_size)
        bfloat16_gain = gain.view(I32) + 0x8000 & -0x10000
        product_error = bfloat16_gain.view(F32) * coded_product - true_product
        bias = norm_difference + 2 * product_error
        (block + GAINS_OFFSET).view(U16).store(slot, (bfloat16_gain >> 16).astype(U16))
        (block + BIASES_OFFSET).view(F32).store(slot, where(row_index < 0, np.inf, bias))

    return compile_microkernel(("encode residual", subvector_size), encode_residual)


@kernel
def encode_graph_neighbors(
    encode: int,
    prefetch: int,
    encoder: int,
    table: int,
    edges: Array,
    first_vertex: int,
    block_offset: int,
) -> None:
    """Fill each vertex's block, which lies `block_offset` bytes after its row of `edges`."""
    for row in range(len(edges)):
        address = get_address(edges, row)
        degree = 0
        for slot in range(BLOCK_SIZE):
            degree += edges[row, slot] >= 0
        call_microkernel(prefetch, table, address, degree)
        for slot in range(BLOCK_SIZE):
            call_microkernel(
                encode, encoder, first_vertex + row, edges[row, slot], address + block_offset, slot
            )


@kernel
def encode_list_rows(
    encode: int, encoder: int, list_ids: Array, slots: Ints, blocks: Array
) -> None:
    """Write each of the encoder's rows to its slot in `blocks`."""
    for row in range(len(slots)):
        block = get_address(blocks, slots[row] // BLOCK_SIZE)
        call_microkernel(encode, encoder, list_ids[row], row, block, slots[row] % BLOCK_SIZE)
