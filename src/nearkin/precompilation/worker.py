"""The worker process of `pool`. It reads a JSON command from each line of standard input."""

import json
import sys
from pathlib import Path

from nearkin.jit.cache import KernelCache, get_host_features
from nearkin.jit.compiler import list_kernel_names, list_specializations, simulate_host_features
from nearkin.jit.cross_compiler import export_entries
from nearkin.jit.tiers import TIERS
from nearkin.precompilation.pool import REPLY_PREFIX
from nearkin.precompilation.workloads import run_workload


def _export_tiers(workload_names: list[str], output_directory: Path) -> None:
    """Write an entry for each tier of everything that the workloads use on that tier."""
    specializations_by_tier = {}
    for tier in TIERS:
        if not tier.features <= get_host_features():
            # Python code then selects that tier's microkernels, which run in their portable form.
            simulate_host_features(tier.features)
            for name in workload_names:
                run_workload(name)
        specializations_by_tier[tier] = list_specializations()
    for tier, specializations in specializations_by_tier.items():
        export_entries(specializations, tier, output_directory / tier.name)


def _serve_commands() -> None:
    workload_names = []
    for line in sys.stdin:
        match json.loads(line):
            case ["run", name]:
                run_workload(name)
                workload_names.append(name)
            case ["export", output_directory]:
                _export_tiers(workload_names, Path(output_directory))
        kernel_names = sorted(list_kernel_names(only_used=True))
        print(f"\n{REPLY_PREFIX}{json.dumps(kernel_names)}", flush=True)


if __name__ == "__main__":
    KernelCache.lock_directory = Path(sys.argv[1])
    _serve_commands()
