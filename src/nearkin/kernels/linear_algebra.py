"""Linear algebra in which each output row depends on its input row alone.

BLAS is not used: it starts threads beyond `n_jobs`, and its rounding varies with the batch size.
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    call_microkernel,
    compile_microkernel,
    fastmath_inline_function,
    get_address,
    inline_function,
    kernel,
)
from nearkin.jit.simd import (
    I64,
    Dtype,
    Lanes,
    Pointer,
    State,
    emit_for,
    make_constant,
    minimum,
    multiply_add,
)
from nearkin.utils.arrays import Array, Floats, Ints

SUMMATION_BLOCK_SIZE = 64
"""Products are summed in blocks of this size, which reduces the worst-case rounding error."""

TILE_ROWS = 6
_TILE_BYTES = 64


def _compile_tile_microkernel(dtype: Dtype) -> int:
    column_count = _TILE_BYTES // dtype.itemsize

    def multiply_tile(
        right_shape: Lanes, left: Lanes, right: Lanes, product: Lanes, row_count: Lanes
    ) -> None:
        inner_size = Pointer(right_shape, I64).load(0)
        product_stride = Pointer(right_shape, I64).load(1)
        # A tile that extends past the last row repeats that row.
        rows = [minimum(make_constant(row, I64), row_count - 1) for row in range(TILE_ROWS)]
        inputs = [Pointer(left, dtype) + row * inner_size for row in rows]
        outputs = [Pointer(product, dtype) + row * product_stride for row in rows]

        def add_outer_product(index: Lanes, *sums: Lanes) -> State:
            right_row = Pointer(right, dtype).load(index * column_count, column_count)
            return [
                multiply_add(right_row, row.load(index), total)
                for row, total in zip(inputs, sums, strict=True)
            ]

        def add_block(start: Lanes) -> None:
            zeros = [make_constant([0] * column_count, dtype)] * TILE_ROWS
            stop = minimum(start + SUMMATION_BLOCK_SIZE, inner_size)
            block_sums = emit_for(start, stop, 1, zeros, add_outer_product)
            # All loads precede all stores, because repeated rows alias.
            totals = [
                row.load(0, column_count) + block_sum
                for row, block_sum in zip(outputs, block_sums, strict=True)
            ]
            for row, total in zip(outputs, totals, strict=True):
                row.store(0, total)

        emit_for(0, inner_size, SUMMATION_BLOCK_SIZE, [], add_block)

    return compile_microkernel(("multiply_tile", dtype), multiply_tile)


class MatrixView(NamedTuple):
    """A `PackedMatrix`, in the form that kernels read."""

    microkernel: int
    shape: Ints
    """With the padding columns."""
    column_blocks: Array
    """A byte view, to serve both float types."""


@inline_function
def add_matrix_product(matrix: MatrixView, left: Array, product: Array) -> None:
    """Add `left @ matrix` to `product`, which has the padding columns."""
    for block in range(len(matrix.column_blocks)):
        for row in range(0, len(left), TILE_ROWS):
            output_address = get_address(product, row) + block * _TILE_BYTES
            call_microkernel(
                matrix.microkernel,
                matrix.shape,
                get_address(left, row),
                get_address(matrix.column_blocks, block),
                output_address,
                len(left) - row,
            )


@kernel
def _multiply_packed(matrix: MatrixView, left: Array, product: Array) -> None:
    add_matrix_product(matrix, left, product)


class PackedMatrix:
    """A float matrix, packed in column blocks to be the right operand of many products.

    The packing and the register tile follow Goto and van de Geijn, "Anatomy of High-Performance
    Matrix Multiplication" (2008).
    """

    def __init__(self, values: Array) -> None:
        row_count, self.column_count = values.shape
        block_size = _TILE_BYTES // values.itemsize
        padded = np.pad(values, ((0, 0), (0, -self.column_count % block_size)))
        column_blocks = padded.reshape(row_count, -1, block_size).swapaxes(0, 1)
        self._column_blocks = np.ascontiguousarray(column_blocks)
        self._padded_shape = np.array(padded.shape, np.int64)

    def get_kernel_view(self) -> MatrixView:
        # A read-only array would compile another specialization of a kernel.
        return MatrixView(
            _compile_tile_microkernel(self._column_blocks.dtype),
            self._padded_shape.copy(),
            np.require(self._column_blocks, requirements="W").view(np.uint8),
        )

    def apply(self, rows: Array) -> Array:
        """Return `rows @ matrix`, in the matrix's dtype."""
        dtype = self._column_blocks.dtype
        product = np.zeros((len(rows), self._padded_shape[1]), dtype)
        left = np.require(rows, dtype, ["C", "W"])
        _multiply_packed(self.get_kernel_view(), left.view(np.uint8), product.view(np.uint8))
        return product[:, : self.column_count]


@fastmath_inline_function
def compute_dot_product(left: Floats, right: Floats, length: int) -> float:
    total = 0.0
    for index in range(length):
        total += left[index] * right[index]
    return total


@kernel
def orthonormalize_rows(vectors: Floats) -> None:
    """Apply modified Gram-Schmidt to the rows in place. A linearly dependent row becomes zero."""
    for row in range(len(vectors)):
        vector = vectors[row]
        initial_squared_norm = compute_dot_product(vector, vector, len(vector))
        for previous_row in range(row):
            basis_vector = vectors[previous_row]
            projection = compute_dot_product(vector, basis_vector, len(vector))
            for index in range(len(vector)):
                vector[index] -= projection * basis_vector[index]
        squared_norm = compute_dot_product(vector, vector, len(vector))
        scale = 1 / np.sqrt(squared_norm) if squared_norm > 1e-12 * initial_squared_norm else 0.0
        for index in range(len(vector)):
            vector[index] *= scale
