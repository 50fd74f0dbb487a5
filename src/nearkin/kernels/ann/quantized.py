"""Vectors quantized to one byte per coordinate, and the distances between them.

Each vector has a code and two float32 terms: its quantization step and its squared norm. The norm
includes the residual norm, the part on the axes that PCA dropped. All sums are exact or have a
fixed order, so every machine computes the same distances.

The error of a code is proportional to its norm, so rows in dense regions are encoded relative to a
nearby origin. The low bits of a step are the index of that origin. Integer dot products give the
distances between vectors with the same origin, and slower float arithmetic gives the others.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel, kernel
from nearkin.jit.simd import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    call_llvm_function,
    concatenate,
    emit_for,
    emit_if,
    has_target_feature,
    make_constant,
    maximum,
    minimum,
    reduce_lanes,
    round_to_int32,
    sum_lanes,
    where,
)
from nearkin.jit.structs import Struct, StructBuffer, float32_field, int64_field, pointer_field
from nearkin.kernels.ann.prefetch_queue import PrefetchQueue
from nearkin.kernels.integer_simd import (
    VECTOR_BYTES,
    multiply_add_byte_pairs,
    multiply_add_word_pairs,
)
from nearkin.utils.arrays import Array

MAX_CODE = 90
"""Stored codes are shifted up by this much. Two products of 180 x 90 still fit 16 bits."""
SCALE, SQUARED_NORM = range(2)
"""The columns of the terms."""
GROUP_SIZE = 8
"""Distances are computed this many at a time, so their arrays need as much padding."""
FLOAT_LANE_COUNT = 16


class QuantizedTable(Struct):
    """Stored vectors, with unsigned codes."""

    codes: Pointer = pointer_field(U8)
    terms: Pointer = pointer_field(U8)
    dimension: Lanes = int64_field()  # a multiple of VECTOR_BYTES
    code_stride: Lanes = int64_field()
    term_stride: Lanes = int64_field()
    origins: Pointer = pointer_field(F32)  # the first is 0, and their count is a power of two
    origin_mask: Lanes = int64_field()

    @classmethod
    def from_arrays(cls, codes: Array, terms: Array, origins: Array) -> StructBuffer:
        return cls.pack(
            codes=codes,
            terms=terms,
            dimension=codes.shape[1],
            code_stride=codes.strides[0],
            term_stride=terms.strides[0],
            origins=origins,
            origin_mask=len(origins) - 1,
        )

    def get_code(self, index: Lanes) -> Pointer:
        return self.codes + index * self.code_stride

    def get_terms(self, index: Lanes) -> Pointer:
        return (self.terms + index * self.term_stride).view(F32)

    def get_origin_index(self, index: Lanes) -> Lanes:
        return self.get_terms(index).view(I32).load(SCALE).astype(I64) & self.origin_mask

    def get_origin(self, origin_index: Lanes) -> Pointer:
        return self.origins + origin_index * self.dimension

    def create_decoder(self, index: Lanes) -> Callable[[Lanes], Lanes]:
        """Return a function from a start coordinate to a row's offsets from its origin."""
        code = self.get_code(index)
        scale = self.get_terms(index).load(SCALE)

        def decode_vector(start: Lanes) -> Lanes:
            return (code.load(start, FLOAT_LANE_COUNT).astype(I32) - MAX_CODE).astype(F32) * scale

        return decode_vector


class QuantizedQuery(Struct):
    """The vector that stored ones are compared with. Its code is signed."""

    code: Pointer = pointer_field(I8)
    scale: Lanes = float32_field()
    squared_norm: Lanes = float32_field()
    shift_product: Lanes = int64_field()  # what the shift of stored codes adds to a dot product
    origin_index: Lanes = int64_field()
    values: Pointer = pointer_field(F32)  # the coordinates before quantization
    offsets: Pointer = pointer_field(F32)  # `values` minus the origin, after `move_to_origin`


def allocate_query_buffers(dimension: int) -> dict[str, Array]:
    return {
        "code": np.zeros(dimension, np.int8),
        "values": np.zeros(dimension, np.float32),
        "offsets": np.zeros(dimension, np.float32),
    }


def allocate_query(dimension: int) -> StructBuffer:
    return QuantizedQuery.pack(**allocate_query_buffers(dimension))


def _add_products(sums: Lanes, unsigned: Lanes, signed: Lanes) -> Lanes:
    if has_target_feature("avx512vnni"):
        operands = sums, unsigned.view(I32), signed.view(I32)
        return call_llvm_function("llvm.x86.avx512.vpdpbusd.512", I32, len(sums), *operands)
    pair_sums = multiply_add_byte_pairs(unsigned, signed)
    products = multiply_add_word_pairs(pair_sums, make_constant([1] * 32, I16))
    return sums + (products if len(sums) == len(products) else products[:8] + products[8:])


def _compute_dot_products(
    query_code: Pointer, codes: Sequence[Pointer], dimension: Lanes, queue: PrefetchQueue | None
) -> Lanes:
    def add_vector(start: Lanes, *accumulators: Lanes) -> State:
        if queue is not None:
            queue.prefetch_lines(len(codes) // 2)
        signed = query_code.load(start, VECTOR_BYTES)
        return [
            _add_products(accumulator, code.load(start, VECTOR_BYTES), signed)
            for accumulator, code in zip(accumulators, codes, strict=True)
        ]

    register_lanes = 16 if has_target_feature("avx512bw") else 8
    zeros = make_constant([0] * register_lanes, I32)
    sums = emit_for(0, dimension, VECTOR_BYTES, [zeros] * len(codes), add_vector)
    while len(sums[0]) * len(sums) > len(codes):
        pairs = [concatenate(sums[start : start + 2]) for start in range(0, len(sums), 2)]
        sums = [pair[::2] + pair[1::2] for pair in pairs]
    return sums[0]


def _create_partial_distance(
    table: QuantizedTable, query: QuantizedQuery, queue: PrefetchQueue | None = None
) -> Callable[[State], Lanes]:
    """Return a function from 1 or `GROUP_SIZE` indices to distances minus the query's norm."""
    # Fields are loaded here, outside the caller's loop.
    codes = table.codes
    terms = table.terms
    dimension = table.dimension
    code_stride = table.code_stride
    term_stride = table.term_stride
    query_code = query.code
    query_factor = query.scale * -2.0
    shift_product = query.shift_product.astype(I32)

    def compute_partial_distances(indices: State) -> Lanes:
        row_codes = [codes + index * code_stride for index in indices]
        products = _compute_dot_products(query_code, row_codes, dimension, queue) - shift_product
        row_terms = concatenate([(terms + i * term_stride).view(F32).load(0, 2) for i in indices])
        factors = row_terms[SCALE::2] * query_factor
        return row_terms[SQUARED_NORM::2] + factors * products.astype(F32)

    return compute_partial_distances


def _sum_squares(dimension: Lanes, compute_vector: Callable[[Lanes], Lanes]) -> Lanes:
    def add_squares(start: Lanes, sums: Lanes) -> State:
        return [sums + compute_vector(start) ** 2]

    zeros = make_constant([0] * FLOAT_LANE_COUNT, F32)
    return sum_lanes(emit_for(0, dimension, FLOAT_LANE_COUNT, [zeros], add_squares)[0])


def _subtract_origin(query: QuantizedQuery, origin: Pointer, start: Lanes) -> Lanes:
    return query.values.load(start, FLOAT_LANE_COUNT) - origin.load(start, FLOAT_LANE_COUNT)


def _compute_float_distance(table: QuantizedTable, query: QuantizedQuery, index: Lanes) -> Lanes:
    origin = table.get_origin(table.get_origin_index(index))
    decode_vector = table.create_decoder(index)
    return _sum_squares(
        table.dimension, lambda start: _subtract_origin(query, origin, start) - decode_vector(start)
    )


def compute_distances(
    table: QuantizedTable,
    query: QuantizedQuery,
    load_index: Callable[[Lanes], Lanes],
    count: Lanes,
    output: Pointer,
    add_query_norm: bool = True,
    queue: PrefetchQueue | None = None,
) -> None:
    """Set `output[i]` to the distance from `query` to vector `load_index(i)`, for i < `count`."""
    compute_partial_distances = _create_partial_distance(table, query, queue)
    query_norm = query.squared_norm if add_query_norm else 0.0

    def compute_group(start: Lanes) -> None:
        indices = [load_index(minimum(start + lane, count - 1)) for lane in range(GROUP_SIZE)]
        output.store(start, compute_partial_distances(indices) + query_norm)

    def correct_distance(slot: Lanes) -> None:
        index = load_index(slot)
        emit_if(
            table.get_origin_index(index) != query.origin_index,
            lambda: output.store(slot, _compute_float_distance(table, query, index)),
        )

    emit_for(0, count, GROUP_SIZE, [], compute_group)
    emit_for(0, where(table.origin_mask != 0, count, 0), 1, [], correct_distance)


def quantize_values(query: QuantizedQuery, values: Pointer, dimension: Lanes) -> None:
    """Quantize float32 `values` into `query`, relative to the origin 0."""
    zeros = make_constant([0] * FLOAT_LANE_COUNT, F32)
    code = query.code

    def update_maxima(start: Lanes, maxima: Lanes) -> State:
        return [maximum(abs(values.load(start, FLOAT_LANE_COUNT)), maxima)]

    (maxima,) = emit_for(0, dimension, FLOAT_LANE_COUNT, [zeros], update_maxima)
    max_magnitude = maximum(reduce_lanes(maximum, maxima), 1e-20)
    inverse_scale = MAX_CODE / max_magnitude

    def round_vector(start: Lanes, sums: Lanes, squares: Lanes) -> State:
        rounded = round_to_int32(values.load(start, FLOAT_LANE_COUNT) * inverse_scale)
        code.store(start, rounded.astype(I8))
        return sums + rounded, squares + rounded * rounded

    sums, squares = emit_for(0, dimension, FLOAT_LANE_COUNT, [zeros.view(I32)] * 2, round_vector)
    scale = max_magnitude / MAX_CODE
    query.scale = scale
    query.squared_norm = sum_lanes(squares).astype(F32) * scale * scale
    query.shift_product = sum_lanes(sums) * MAX_CODE
    query.origin_index = make_constant(0, I64)


def move_to_origin(query: QuantizedQuery, table: QuantizedTable, origin_index: Lanes) -> None:
    """Quantize `query` again, relative to one of the table's origins."""
    origin = table.get_origin(origin_index)
    offsets = query.offsets

    def store_offsets(start: Lanes) -> None:
        offsets.store(start, _subtract_origin(query, origin, start))

    emit_for(0, table.dimension, FLOAT_LANE_COUNT, [], store_offsets)
    quantize_values(query, offsets, table.dimension)
    scale = (
        query.scale.view(I32) & ~table.origin_mask.astype(I32) | origin_index.astype(I32)
    ).view(F32)
    query.squared_norm *= (scale / query.scale) ** 2
    query.scale = scale
    query.origin_index = origin_index


def find_nearest_origin(query: QuantizedQuery, table: QuantizedTable) -> Lanes:
    def update_nearest(origin_index: Lanes, min_distance: Lanes, nearest: Lanes) -> State:
        origin = table.get_origin(origin_index)
        distance = _sum_squares(table.dimension, lambda i: _subtract_origin(query, origin, i))
        return minimum(distance, min_distance), where(
            distance < min_distance, origin_index, nearest
        )

    initial = make_constant(np.inf, F32), make_constant(0, I64)
    return emit_for(0, table.origin_mask + 1, 1, initial, update_nearest)[1]


def store_vector(query: QuantizedQuery, table: QuantizedTable, index: Lanes) -> None:
    """Copy `query` to row `index` of `table`."""
    source = query.code
    target = table.get_code(index)

    def shift_vector(start: Lanes) -> None:
        target.store(start, source.load(start, VECTOR_BYTES) + MAX_CODE)

    emit_for(0, table.dimension, VECTOR_BYTES, [], shift_vector)
    table.get_terms(index).store(0, concatenate([query.scale, query.squared_norm]))


def load_vector(table: QuantizedTable, index: Lanes, query: QuantizedQuery) -> None:
    """Copy row `index` of `table` to `query`."""
    source = table.get_code(index)
    target = query.code

    def unshift_vector(start: Lanes, sums: Lanes) -> State:
        signed = source.load(start, VECTOR_BYTES).view(I8) - MAX_CODE
        target.store(start, signed)
        return [_add_products(sums, make_constant([MAX_CODE] * VECTOR_BYTES, U8), signed)]

    zeros = make_constant([0] * 16, I32)
    (sums,) = emit_for(0, table.dimension, VECTOR_BYTES, [zeros], unshift_vector)
    terms = table.get_terms(index)
    query.scale = terms.load(SCALE)
    query.squared_norm = terms.load(SQUARED_NORM)
    query.shift_product = sum_lanes(sums)
    query.origin_index = table.get_origin_index(index)
    origin = table.get_origin(query.origin_index)
    decode_vector = table.create_decoder(index)

    def store_values(start: Lanes) -> None:
        query.values.store(start, origin.load(start, FLOAT_LANE_COUNT) + decode_vector(start))

    emit_for(
        0, where(table.origin_mask != 0, table.dimension, 0), FLOAT_LANE_COUNT, [], store_values
    )


def prefetch_vectors(table: QuantizedTable, indices: Pointer, count: Lanes) -> None:
    """Prefetch the rows of `table` at `count` int32 `indices`."""
    codes = table.codes
    terms = table.terms
    dimension = table.dimension
    code_stride = table.code_stride
    term_stride = table.term_stride

    def prefetch_vector(slot: Lanes) -> None:
        index = indices.load(slot).astype(I64)
        (codes + index * code_stride).prefetch_bytes(dimension)
        (terms + index * term_stride).prefetch()

    emit_for(0, count, 1, [], prefetch_vector)


def compile_prefetch() -> int:
    """Compile `prefetch(table, indices, count)`."""

    def prefetch_listed(table: Lanes, indices: Lanes, count: Lanes) -> None:
        prefetch_vectors(QuantizedTable(table), Pointer(indices, I32), count)

    return compile_microkernel("prefetch quantized vectors", prefetch_listed)


def _compile_find_nearest() -> int:
    def find_nearest_centroid(
        table: Lanes, index: Lanes, centroids: Lanes, centroid_count: Lanes, query: Lanes
    ) -> Lanes:
        row = QuantizedQuery(query)
        centroid_table = QuantizedTable(centroids)
        load_vector(QuantizedTable(table), index, row)
        compute_partial_distances = _create_partial_distance(centroid_table, row)

        def compute_same_origin(group: State) -> Lanes:
            def mask_other_origins() -> State:
                origins = concatenate(
                    [centroid_table.get_origin_index(i).astype(I32) for i in group]
                )
                return [where(origins == row.origin_index.astype(I32), distances, np.inf)]

            distances = compute_partial_distances(group)
            has_origins = centroid_table.origin_mask != 0
            return emit_if(has_origins, mask_other_origins, lambda: [distances])[0]

        def update_minima(start: Lanes, minima: Lanes, argmins: Lanes) -> State:
            group = [minimum(start + lane, centroid_count - 1) for lane in range(GROUP_SIZE)]
            distances = compute_same_origin(group)
            indices = make_constant(range(GROUP_SIZE), I32) + start.astype(I32)
            return minimum(distances, minima), where(distances < minima, indices, argmins)

        def update_nearest(centroid: Lanes, min_distance: Lanes, nearest: Lanes) -> State:
            distance = _compute_float_distance(centroid_table, row, centroid)
            return minimum(distance, min_distance), where(
                distance < min_distance, centroid, nearest
            )

        initial = make_constant([np.inf] * GROUP_SIZE, F32), make_constant([0] * GROUP_SIZE, I32)
        minima, argmins = emit_for(0, centroid_count, GROUP_SIZE, initial, update_minima)
        min_distance = reduce_lanes(minimum, minima)
        nearest = reduce_lanes(minimum, where(minima == min_distance, argmins, 2**31 - 1))
        other_count = where(min_distance == np.inf, centroid_count, 0)
        return emit_for(0, other_count, 1, [min_distance, nearest.astype(I64)], update_nearest)[1]

    return compile_microkernel("find nearest centroid", find_nearest_centroid)


@kernel
def _assign_rows(
    find_nearest: int,
    table: int,
    start: int,
    centroids: int,
    centroid_count: int,
    query: int,
    output: Array,
) -> None:
    for row in range(len(output)):
        output[row] = call_microkernel(
            find_nearest, table, start + row, centroids, centroid_count, query
        )


def find_nearest_centroids(table: StructBuffer, row_slice: slice, centroids: StructBuffer) -> Array:
    """Return the index of the nearest centroid for each row of `table` in `row_slice`.

    Only centroids with a row's origin are considered, if there are any.
    """
    centroid_count, dimension = centroids.values["codes"].shape
    output = np.empty(row_slice.stop - row_slice.start, np.int32)
    query = allocate_query(dimension)
    _assign_rows(
        _compile_find_nearest(),
        table.address,
        row_slice.start,
        centroids.address,
        centroid_count,
        query.address,
        output,
    )
    return output
