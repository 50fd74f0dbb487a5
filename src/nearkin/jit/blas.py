"""Matrix products inside kernels, by SciPy's BLAS. Numba's `np.dot` needs its memory manager."""

from typing import NamedTuple, Self

import numpy as np
from numba.extending import get_cython_function_address

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    inline_function,
)
from nearkin.jit.simd import F32, I32, Lanes, Pointer, call_address, make_constant
from nearkin.utils.arrays import Array

_ARGUMENT_COUNT = 8
TRANSPOSED = ord("T")
UNCHANGED = ord("N")


def _call_sgemm(sgemm: Lanes, integers: Lanes, a: Lanes, b: Lanes, c: Lanes) -> None:
    flag_a, flag_b, m, n, k, stride_a, stride_b, stride_c = (
        (Pointer(integers, I32) + index).address for index in range(_ARGUMENT_COUNT)
    )
    factors = Pointer.allocate_on_stack(F32, 2)
    factors.store(0, make_constant([1, 0], F32))
    alpha = factors.address
    beta = (factors + 1).address
    call_address(
        sgemm, I32, flag_a, flag_b, m, n, k, alpha, a, stride_a, b, stride_b, beta, c, stride_c
    )


class Blas(NamedTuple):
    microkernel: int
    sgemm: int

    @classmethod
    def load(cls) -> Self:
        return cls(
            compile_microkernel("call_sgemm", _call_sgemm),
            get_cython_function_address("scipy.linalg.cython_blas", "sgemm"),
        )


@inline_function
def multiply_matrices(
    blas: Blas, left: Array, left_flag: int, right: Array, right_flag: int, product: Array
) -> None:
    """Fill `product`. Each flag is `TRANSPOSED` or `UNCHANGED`.

    All matrices are float32 and C-contiguous.
    """
    # BLAS is column-major, so it computes the transposed product, of the swapped operands.
    integers = allocate_stack_array(_ARGUMENT_COUNT, np.int32)
    integers[0] = right_flag  # the flags are characters, in the low byte
    integers[1] = left_flag
    integers[2] = product.shape[1]
    integers[3] = product.shape[0]
    integers[4] = left.shape[0] if left_flag == TRANSPOSED else left.shape[1]
    integers[5] = right.shape[1]
    integers[6] = left.shape[1]
    integers[7] = product.shape[1]
    call_microkernel(blas.microkernel, blas.sgemm, integers, right, left, product)
