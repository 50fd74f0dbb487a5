"""The filter of `float_scan` for sparse rows, which needs no inverted index to be built.

A product with a dense copy of the query has no branches, unlike the merge in an exact distance.
"""

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    monomorphic_kernel,
)
from nearkin.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    Dtype,
    Lanes,
    Pointer,
    State,
    emit_for,
    make_constant,
)
from nearkin.kernels.block_order import find_block_stride_inline
from nearkin.kernels.float_scan import CHUNK_ROWS, Refiner, convert_row_norms, filter_and_refine
from nearkin.kernels.result_handler import ResultHandler, VectorView
from nearkin.utils.arrays import Array, Floats, Ints

MAX_FEATURES = 2**24

# Indices into a layout, which holds addresses.
_LAYOUT_SIZE = 4
_VALUES, _COLUMNS, _ROW_OFFSETS, _ROW_SCALES = range(_LAYOUT_SIZE)


def compile_multiply_microkernel(dtype: Dtype, has_row_scales: bool) -> int:
    """Compile `multiply_rows`, which sums in float64, and stores products and squared norms."""

    def multiply_rows(
        layout_address: Lanes,
        dense_query: Lanes,
        first_row: Lanes,
        row_count: Lanes,
        products: Lanes,
        squared_norms: Lanes,
    ) -> None:
        layout = Pointer(layout_address, I64).load(0, _LAYOUT_SIZE)

        def multiply_row(offset: Lanes) -> None:
            row = first_row + offset
            row_scale = Pointer(layout[_ROW_SCALES], F64).load(row) if has_row_scales else 1

            def add_entry(entry: Lanes, product: Lanes, squared_norm: Lanes) -> State:
                value = Pointer(layout[_VALUES], dtype).load(entry).astype(F64) * row_scale
                column = Pointer(layout[_COLUMNS], I32).load(entry)
                query_value = Pointer(dense_query, F64).load(column)
                return product + value * query_value, squared_norm + value * value

            entries = Pointer(layout[_ROW_OFFSETS], I64).load(row, 2)
            zeros = [make_constant(0, F64)] * 2
            totals = emit_for(entries[0], entries[1], 1, zeros, add_entry)
            for output, total in zip((products, squared_norms), totals, strict=True):
                Pointer(output, F32).store(offset, total.astype(F32))

        emit_for(0, row_count, 1, [], multiply_row)

    return compile_microkernel(("multiply_sparse_rows", dtype, has_row_scales), multiply_rows)


@monomorphic_kernel
def scan_sparse_rows(
    multiply_microkernel: int,
    layout: Ints,
    refiner: Refiner,
    vectors: VectorView,
    queries: Floats,
    query_matrix: tuple[Ints, Array, Floats],
    start: int,
    stop: int,
    dense_query: Floats,
    handler: ResultHandler,
) -> None:
    """Add the rows of `start:stop` that pass the filter as candidates for every query.

    Parameters
    ----------
    queries : array of shape (query_count, SPARSE_RECORD_SIZE)
    query_matrix : tuple of arrays
        The same queries in CSR format: offsets, int32 columns and values.
    dense_query : zeroed float64 array of shape (feature_count,)
    """
    offsets, columns, values = query_matrix
    products = allocate_stack_array(CHUNK_ROWS, np.float32)
    row_terms = allocate_stack_array(CHUNK_ROWS, np.float32)
    chunk_count = (stop - start + CHUNK_ROWS - 1) // CHUNK_ROWS
    stride = find_block_stride_inline(chunk_count)
    for query_index in range(len(queries)):
        squared_norm = 0.0
        for entry in range(offsets[query_index], offsets[query_index + 1]):
            dense_query[columns[entry]] = values[entry]
            squared_norm += values[entry] ** 2
        for step in range(chunk_count):
            first_row = start + step * stride % chunk_count * CHUNK_ROWS
            row_count = min(CHUNK_ROWS, stop - first_row)
            call_microkernel(
                multiply_microkernel, layout, dense_query, first_row, row_count, products, row_terms
            )
            convert_row_norms(refiner, row_terms[:row_count])
            filter_and_refine(
                refiner,
                vectors,
                get_address(queries, query_index),
                query_index,
                squared_norm,
                products[:row_count],
                row_terms,
                first_row,
                handler,
            )
        for entry in range(offsets[query_index], offsets[query_index + 1]):
            dense_query[columns[entry]] = 0
