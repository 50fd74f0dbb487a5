"""Filter and refine with a float32 matrix product, which needs no codes to be built.

The stored rows are centered, converted and transposed one *panel* at a time, as in Goto and van de
Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008). With q and x centered, and e a
bound on the relative error of a float32 sum of products, a row's *key* is

    (1 - e) |x|^2 / 2 - q.x  <=  |q - x|^2 / 2 - (1 - e) |q|^2 / 2    for a Euclidean lower bound,
    -e |q| |x| - q.x         <=  -q.x                                 for the inner product,

where the left sides are computed in float32 and the right sides are exact. Only the rows whose key
is within a query's threshold get an exact distance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    monomorphic_kernel,
)
from nearkin.jit.simd import (
    F32,
    F64,
    I64,
    Dtype,
    Lanes,
    Pointer,
    State,
    concatenate,
    emit_for,
    emit_if,
    make_constant,
    minimum,
    multiply_add,
    sum_lanes,
    where,
)
from nearkin.kernels.block_order import find_block_stride_inline
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import (
    STAT_DISTANCES,
    ResultHandler,
    VectorView,
    add_candidates,
    compute_pruning_radius,
    shrink_reservoir,
)
from nearkin.kernels.selection import bound_kth_smallest
from nearkin.utils.arrays import Array, Floats, Ints

MIN_FEATURES = 8
"""Rows are read in vectors of this many features."""
MAX_FEATURES = 2**20
TILE_QUERIES = 6
MAX_GROUP_QUERIES = 20 * TILE_QUERIES
"""The queries that share each panel. Their codes and products fit the L2 cache."""
MAX_CHUNK_FEATURES = 256
"""The features of one panel, which fits the L1 cache."""
CHUNK_ROWS = 512
PRODUCT_STRIDE = CHUNK_ROWS + 16
"""Not a power of two, so that the queries' products use different cache sets."""

_MAX_SQUARED_NORM = 1e36  # below it no product overflows; above it the filter passes everything
_UNDERFLOW_SLACK = 1e-30
_MIN_KEY = -1e38  # replaces NaN
_MIN_LIMIT = -1e37

# Indices into `FloatFilter.layout`.
_LAYOUT_SIZE = 6
_ROWS, _ROW_COUNT, _FEATURE_COUNT, _ROW_SCALES, _CENTER, _AXIS_SCALES = range(_LAYOUT_SIZE)
# Indices into the array that describes a chunk of features.
_CHUNK_SIZE = 4
_FEATURE_START, _FEATURE_STOP, _PANEL, _QUERY_CODES = range(_CHUNK_SIZE)


class FloatFilter(NamedTuple):
    """Stored rows, and the microkernels that filter them."""

    layout: Ints
    """The rows' address and shape, then the addresses of their scales, center and axis scales."""
    panel_size: int
    pack_microkernel: int
    encode_microkernel: int
    multiply_microkernel: int


class Refiner(NamedTuple):
    """What `filter_and_refine` needs to turn products into candidates."""

    is_inner_product: bool
    relative_error: float
    find_in_range_microkernel: int
    """See `tree_build.ColumnMicrokernels`."""
    gather_microkernel: int


def compute_relative_error(feature_count: int) -> float:
    """Return e for float32 sums over this many features, or over 0 if only results are rounded."""
    summand_count = min(feature_count, MAX_CHUNK_FEATURES) + feature_count // MAX_CHUNK_FEATURES
    return (summand_count + 24) * 2.0**-23


def _create_vector_encoder(
    layout: Lanes, feature: Lanes, has_axis_scales: bool
) -> Callable[..., Lanes]:
    """Return a function that loads, centers and scales a row's vector at `feature`, in float32.

    A row's last vector may overlap the one before it, and then has zeros in the repeated lanes.
    """
    start = minimum(feature, layout[_FEATURE_COUNT] - MIN_FEATURES)
    center = Pointer(layout[_CENTER], F64).load(start, MIN_FEATURES)
    is_new = make_constant(range(MIN_FEATURES), I64) + start >= feature

    def encode_vector(row: Pointer, row_scale: Lanes | None = None) -> Lanes:
        values = row.load(start, MIN_FEATURES)
        if row_scale is not None:
            residuals = values.astype(F64) * row_scale - center
        elif has_axis_scales or row.dtype == F64:
            residuals = values.astype(F64) - center
        else:  # the center consists of stored values, so float32 holds it exactly
            residuals = values.astype(F32) - center.astype(F32)
        if has_axis_scales:
            residuals *= Pointer(layout[_AXIS_SCALES], F64).load(start, MIN_FEATURES)
        return where(is_new, residuals.astype(F32), 0)

    return encode_vector


def _transpose_8x8(rows: State) -> State:
    """Transpose in three rounds of shuffles, of which only the last crosses 128-bit lanes."""
    pairs = [
        concatenate(rows[start : start + 2], indices)
        for start in (0, 2, 4, 6)
        for indices in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
    ]
    quads = [
        concatenate([pairs[start], pairs[start + 2]], indices)
        for start in (0, 1, 4, 5)
        for indices in ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])
    ]
    return [
        concatenate([quads[start], quads[start + 4]], indices)
        for indices in ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
        for start in range(4)
    ]


def compile_pack_microkernel(
    dtype: Dtype, panel_size: int, has_row_scales: bool, has_axis_scales: bool
) -> int:
    """Compile `pack_panel`, which fills the panel and adds to its rows' squared norms."""

    def pack_panel(
        layout_address: Lanes, chunk_address: Lanes, first_row: Lanes, squared_norms: Lanes
    ) -> None:
        layout = Pointer(layout_address, I64).load(0, _LAYOUT_SIZE)
        chunk = Pointer(chunk_address, I64).load(0, _CHUNK_SIZE)
        feature_count = layout[_FEATURE_COUNT]

        def pack_rows(offset: Lanes) -> None:
            # Lanes past the end repeat the last row.
            indices = [
                minimum(first_row + offset + lane, layout[_ROW_COUNT] - 1)
                for lane in range(MIN_FEATURES)
            ]
            rows = [Pointer(layout[_ROWS], dtype) + index * feature_count for index in indices]
            row_scales = [
                Pointer(layout[_ROW_SCALES], F64).load(index) if has_row_scales else None
                for index in indices
            ]

            def pack_square(feature: Lanes, totals: Lanes) -> State:
                for row in rows:
                    (row + feature + panel_size * feature_count).prefetch()
                encode_vector = _create_vector_encoder(layout, feature, has_axis_scales)
                columns = _transpose_8x8(list(map(encode_vector, rows, row_scales, strict=True)))
                start = (feature - chunk[_FEATURE_START]) * panel_size + offset
                squares = make_constant(0, F32)
                for index, column in enumerate(columns):
                    Pointer(chunk[_PANEL], F32).store(start + index * panel_size, column)
                    squares = multiply_add(column, column, squares)
                return [totals + squares]

            zeros = [make_constant([0] * MIN_FEATURES, F32)]
            (totals,) = emit_for(
                chunk[_FEATURE_START], chunk[_FEATURE_STOP], MIN_FEATURES, zeros, pack_square
            )
            output = Pointer(squared_norms, F32)
            output.store(offset, output.load(offset, MIN_FEATURES) + totals)

        emit_for(0, panel_size, MIN_FEATURES, [], pack_rows)

    key = ("pack_panel", dtype, panel_size, has_row_scales, has_axis_scales)
    return compile_microkernel(key, pack_panel)


def compile_encode_microkernel(has_axis_scales: bool) -> int:
    """Compile `encode_query`, which stores a query's codes and adds to its squared norm."""

    def encode_query(
        layout_address: Lanes, chunk_address: Lanes, query: Lanes, slot: Lanes, squared_norms: Lanes
    ) -> None:
        layout = Pointer(layout_address, I64).load(0, _LAYOUT_SIZE)
        chunk = Pointer(chunk_address, I64).load(0, _CHUNK_SIZE)
        start, stop = chunk[_FEATURE_START], chunk[_FEATURE_STOP]
        codes = Pointer(chunk[_QUERY_CODES], F32) + slot * (stop - start)

        def store_vector(feature: Lanes, totals: Lanes) -> State:
            values = _create_vector_encoder(layout, feature, has_axis_scales)(Pointer(query, F64))
            codes.store(feature - start, values)
            return [multiply_add(values, values, totals)]

        zeros = [make_constant([0] * MIN_FEATURES, F32)]
        (totals,) = emit_for(start, stop, MIN_FEATURES, zeros, store_vector)
        output = Pointer(squared_norms, F32)
        output.store(slot, output.load(slot) + sum_lanes(totals))

    return compile_microkernel(("encode_float_query", has_axis_scales), encode_query)


def compile_multiply_microkernel(panel_size: int) -> int:
    """Compile `multiply_panel`, which adds to the products of each query with the panel's rows."""

    def multiply_panel(chunk_address: Lanes, query_count: Lanes, products: Lanes) -> None:
        chunk = Pointer(chunk_address, I64).load(0, _CHUNK_SIZE)
        feature_count = chunk[_FEATURE_STOP] - chunk[_FEATURE_START]

        def multiply_tile(first_query: Lanes, tile_size: int) -> None:
            codes = Pointer(chunk[_QUERY_CODES], F32)
            queries = [
                codes + minimum(first_query + slot, query_count - 1) * feature_count
                for slot in range(tile_size)
            ]

            def add_outer_products(start: Lanes, *sums: Lanes) -> State:
                totals = list(sums)
                for feature in (start + offset for offset in range(4)):
                    column = Pointer(chunk[_PANEL], F32).load(feature * panel_size, panel_size)
                    totals = [
                        multiply_add(column, query.load(feature), total)
                        for query, total in zip(queries, totals, strict=True)
                    ]
                return totals

            zeros = [make_constant([0] * panel_size, F32)] * tile_size
            totals = emit_for(0, feature_count, 4, zeros, add_outer_products)
            output = Pointer(products, F32) + first_query * PRODUCT_STRIDE
            offsets = [slot * PRODUCT_STRIDE for slot in range(tile_size)]
            totals = emit_if(
                chunk[_FEATURE_START] == 0,
                lambda: totals,
                lambda: [
                    total + output.load(offset, panel_size)
                    for offset, total in zip(offsets, totals, strict=True)
                ],
            )
            for offset, total in zip(offsets, totals, strict=True):
                output.store(offset, total)

        def select_tile(first_query: Lanes) -> None:
            emit_if(
                query_count - first_query <= 4,
                lambda: multiply_tile(first_query, 4),
                lambda: multiply_tile(first_query, TILE_QUERIES),  # type: ignore[arg-type, return-value]
            )

        emit_for(0, query_count, TILE_QUERIES, [], select_tile)

    return compile_microkernel(("multiply_panel", panel_size), multiply_panel)


@inline_function
def _compute_products(
    float_filter: FloatFilter,
    queries: Floats,
    first_row: int,
    row_count: int,
    scratch: Array,
    products: Array,
    query_norms: Array,
    row_norms: Array,
) -> None:
    """Compute the products and the squared norms of the centered queries and rows."""
    for slot in range(len(queries)):
        query_norms[slot] = 0
    for offset in range(CHUNK_ROWS):
        row_norms[offset] = 0
    layout = float_filter.layout
    padded_feature_count = (queries.shape[1] + MIN_FEATURES - 1) & -MIN_FEATURES
    chunk = allocate_stack_array(_CHUNK_SIZE, np.int64)
    chunk[_PANEL] = (get_address(scratch, 0) + 63) & -64
    panel_bytes = 4 * float_filter.panel_size * min(padded_feature_count, MAX_CHUNK_FEATURES)
    chunk[_QUERY_CODES] = chunk[_PANEL] + panel_bytes
    for feature_start in range(0, padded_feature_count, MAX_CHUNK_FEATURES):
        chunk[_FEATURE_START] = feature_start
        chunk[_FEATURE_STOP] = min(feature_start + MAX_CHUNK_FEATURES, padded_feature_count)
        for slot in range(len(queries)):
            query_address = get_address(queries, slot)
            call_microkernel(
                float_filter.encode_microkernel, layout, chunk, query_address, slot, query_norms
            )
        for offset in range(0, row_count, float_filter.panel_size):
            norms_address = get_address(row_norms, offset)
            call_microkernel(
                float_filter.pack_microkernel, layout, chunk, first_row + offset, norms_address
            )
            products_address = get_address(products[0], offset)
            call_microkernel(
                float_filter.multiply_microkernel, chunk, len(queries), products_address
            )


@inline_function
def _round_limit_up(limit: float) -> float:
    """Return a value whose rounding to float32 is above `limit`; infinity for NaN."""
    if not limit < _MAX_SQUARED_NORM:
        return np.inf
    limit = max(limit, _MIN_LIMIT)
    return limit + abs(limit) * 2.0**-21 + _UNDERFLOW_SLACK


@inline_function
def convert_row_norms(refiner: Refiner, squared_norms: Array) -> None:
    """Replace the rows' squared norms by the `row_terms` of `filter_and_refine`."""
    for offset in range(len(squared_norms)):
        term = squared_norms[offset]
        if not term < np.float32(_MAX_SQUARED_NORM):
            term = np.float32(np.nan)
        if refiner.is_inner_product:
            term = np.sqrt(term + np.float32(_UNDERFLOW_SLACK))
        squared_norms[offset] = term


@inline_function
def filter_and_refine(
    refiner: Refiner,
    vectors: VectorView,
    query_address: int,
    query_index: int,
    squared_norm: float,
    products: Array,
    row_terms: Array,
    first_row: int,
    handler: ResultHandler,
) -> None:
    """Add the rows whose key is within the query's threshold as candidates, the nearest first.

    Parameters
    ----------
    squared_norm : float
        Of the centered query.
    products : float32 array
        Of the query with up to `CHUNK_ROWS` rows from `first_row`. The keys overwrite them.
    """
    weight = np.float32((1 - refiner.relative_error) / 2)
    query_bias = (1 - refiner.relative_error) / 2 * squared_norm
    if refiner.is_inner_product:
        weight = np.float32(-refiner.relative_error * np.sqrt(squared_norm + _UNDERFLOW_SLACK))
        query_bias = 0.0
    if not squared_norm < _MAX_SQUARED_NORM:
        weight = np.float32(np.nan)
    keys = products
    for offset in range(len(keys)):
        key = weight * row_terms[offset] - products[offset]
        keys[offset] = key if key > np.float32(_MIN_KEY) else np.float32(_MIN_KEY)

    rows = allocate_stack_array(CHUNK_ROWS, np.int32)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    low, high = -np.inf, np.inf
    while True:
        threshold = handler.thresholds[query_index]
        if not refiner.is_inner_product:
            threshold = compute_pruning_radius(vectors, threshold) ** 2 / 2
        limit = _round_limit_up(threshold - query_bias)
        if limit <= low:
            return
        if handler.k and limit == np.inf and low == -np.inf:
            minima = allocate_stack_array(CHUNK_ROWS, np.float32)
            high = _round_limit_up(bound_kth_smallest(keys, len(keys), handler.k, minima))
        count = call_microkernel(
            refiner.find_in_range_microkernel,
            keys,
            len(keys),
            low,
            min(limit, high),
            first_row,
            rows,
        )
        handler.search_stats[STAT_DISTANCES] += count
        for start in range(0, count, BLOCK_ROWS):
            mask = call_microkernel(
                refiner.gather_microkernel,
                vectors.layout,
                query_address,
                rows[start:],
                min(BLOCK_ROWS, count - start),
                handler.thresholds[query_index],
                distances,
            )
            if mask:
                add_candidates(handler, vectors, query_index, distances, mask, -1, rows[start:])
        if limit <= high:
            return
        shrink_reservoir(handler, query_index)
        low, high = high, np.inf


@monomorphic_kernel
def scan_float32(
    float_filter: FloatFilter,
    refiner: Refiner,
    vectors: VectorView,
    queries: Floats,
    start: int,
    stop: int,
    scratch: Array,
    products: Array,
    handler: ResultHandler,
) -> None:
    """Add the rows of `start:stop` that pass the filter as candidates for every query.

    Parameters
    ----------
    queries : float64 array of shape (query_count, feature_count)
    scratch : float32 array
        For a cache line, and for a chunk of the features of a panel and of a group of queries.
    products : float32 array of shape (group_size + TILE_QUERIES, PRODUCT_STRIDE)
    """
    query_norms = allocate_stack_array(MAX_GROUP_QUERIES, np.float32)
    row_terms = allocate_stack_array(CHUNK_ROWS, np.float32)
    group_size = len(products) - TILE_QUERIES
    chunk_count = (stop - start + CHUNK_ROWS - 1) // CHUNK_ROWS
    stride = find_block_stride_inline(chunk_count)
    for first_query in range(0, len(queries), group_size):
        group = queries[first_query : first_query + group_size]
        for step in range(chunk_count):
            first_row = start + step * stride % chunk_count * CHUNK_ROWS
            row_count = min(CHUNK_ROWS, stop - first_row)
            _compute_products(
                float_filter, group, first_row, row_count, scratch, products, query_norms, row_terms
            )
            convert_row_norms(refiner, row_terms[:row_count])
            for slot in range(len(group)):
                filter_and_refine(
                    refiner,
                    vectors,
                    get_address(group, slot),
                    first_query + slot,
                    np.float64(query_norms[slot]),
                    products[slot][:row_count],
                    row_terms,
                    first_row,
                    handler,
                )
