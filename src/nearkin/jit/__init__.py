"""Just-in-time compilation: decorators, the kernel cache, SIMD values and structs.

Every use of Numba's private API is in `compiler`, `cross_compiler` and `cache`.
"""

from pathlib import Path

from nearkin.jit.sources import SourceSnapshot

SOURCE_SNAPSHOT = SourceSnapshot(
    Path(__file__).parent.parent, ("jit/*.py", "kernels/**/*.py", "metrics/*.py")
)
"""The sources of all compiled code, read before Python imports any of their modules."""
