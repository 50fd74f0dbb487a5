"""Compiled code.

A *kernel* is a Numba function that holds control flow: a tree traversal, a scan, the result
handler. It is independent of metrics and storage types, so it compiles once. A *microkernel* is a
small SIMD loop, written with `nearkin.jit.simd` and specialized for one metric, storage type or
code format. Kernels call microkernels by address.

Kernels cast indices to uint64 in inner loops, which removes Numba's negative-index handling.
"""

import nearkin.jit  # noqa: F401  (takes the source snapshot before any kernel module is read)
