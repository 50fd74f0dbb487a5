"""Convert rows to float64. NumPy converts 16-bit floats one value at a time."""

import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel, monomorphic_kernel
from nearkin.jit.simd import F64, Dtype, Lanes, Pointer, emit_for, minimum
from nearkin.utils.arrays import COMPACT_DTYPES, Array, Floats

_LANE_COUNT = 16
_MIN_KERNEL_VALUES = 2**12  # fewer do not amortize the call


def _compile_widening(dtype: Dtype) -> int:
    def widen_values(source: Lanes, target: Lanes, count: Lanes) -> None:
        def widen_vector(offset: Lanes) -> None:
            start = minimum(offset, count - _LANE_COUNT)
            values = Pointer(source, dtype).load(start, _LANE_COUNT)
            Pointer(target, F64).store(start, values.astype(F64))

        emit_for(0, count, _LANE_COUNT, [], widen_vector)

    return compile_microkernel(("widen_values", dtype), widen_values)


@monomorphic_kernel
def _call_widening(microkernel: int, source_address: int, target_address: int, count: int) -> None:
    call_microkernel(microkernel, source_address, target_address, count)


def copy_to_float64(rows: Array) -> Floats:
    """Return a C-contiguous float64 copy of `rows`."""
    if rows.size < _MIN_KERNEL_VALUES or rows.dtype not in COMPACT_DTYPES:
        return np.array(rows, np.float64, order="C")
    source = np.ascontiguousarray(rows)
    target = np.empty(rows.shape)
    _call_widening(_compile_widening(rows.dtype), source.ctypes.data, target.ctypes.data, rows.size)
    return target
