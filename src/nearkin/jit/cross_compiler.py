"""Compile for a CPU tier what this process has compiled for its own CPU."""

from collections.abc import Iterable
from pathlib import Path

from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from nearkin.jit.cache import encode_entry, find_cached_entry
from nearkin.jit.compiler import Specialization
from nearkin.jit.tiers import CpuTier


class _TierCodegen(JITCPUCodegen):
    def __init__(self, tier: CpuTier) -> None:
        self._tier = tier
        super().__init__(f"nearkin.{tier.name}")

    def _get_host_cpu_name(self) -> str:
        return self._tier.cpu_name

    def _get_host_cpu_features(self) -> str:
        return self._tier.format_features()


@global_compiler_lock
def export_entries(
    specializations: Iterable[Specialization], tier: CpuTier, output_directory: Path
) -> None:
    """Write a cache entry for `tier` of each specialization that no other process has claimed.

    The process must call no kernel afterwards: Numba's compiler keeps targeting `tier`, whose
    instructions the host may lack.
    """
    cpu_target.target_context._internal_codegen = _TierCodegen(tier)
    output_directory.mkdir(parents=True, exist_ok=True)
    for specialization in specializations:
        file_name = specialization.cache.get_file_name(specialization.signature, tier)
        try:
            file = (output_directory / file_name).open("xb")
        except FileExistsError:
            continue
        with file:
            if cached_path := find_cached_entry(file_name):
                file.write(cached_path.read_bytes())
            else:
                file.write(encode_entry(specialization.compile()))
