"""Precompile every CPU tier for `make wheel`: `python -m nearkin.precompilation.wheel OUTPUT`."""

import importlib
import os
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nearkin import kernels
from nearkin.jit.cache import get_host_features
from nearkin.jit.compiler import list_kernel_names
from nearkin.jit.tiers import TIERS, select_tier
from nearkin.precompilation.pool import run_workloads
from nearkin.precompilation.workloads import WORKLOADS


def list_defined_kernels() -> set[str]:
    """Import every module of `nearkin.kernels`, and return the names of their kernels."""
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return {name for name in list_kernel_names() if name.startswith("nearkin.")}


def precompile_tiers(workload_names: Sequence[str], output_directory: Path) -> set[str]:
    """Write a directory of entries for each tier, and return the names of the kernels in them."""
    # A worker can simulate only more features than it has, so none runs as the AVX-512 tier.
    worker_tier = select_tier(get_host_features() - {"avx512f"}) or TIERS[0]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")
    }
    with tempfile.TemporaryDirectory() as cache_directory:
        environment |= {
            "NUMBA_CACHE_DIR": cache_directory,
            "NUMBA_CPU_NAME": worker_tier.cpu_name,
            "NUMBA_CPU_FEATURES": worker_tier.format_features(),
        }
        return run_workloads(workload_names, None, True, environment, output_directory)


if __name__ == "__main__":
    used_kernels = precompile_tiers(list(WORKLOADS), Path(sys.argv[1]))
    if unused_kernels := sorted(list_defined_kernels() - used_kernels):
        sys.exit(f"No workload in nearkin.precompilation calls {', '.join(unused_kernels)}.")
