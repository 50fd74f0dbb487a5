"""The memory that this process can still allocate, and memory budgets."""

import functools
import re
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from nearkin.utils.validation import check_parameter, is_integer

MIN_DEFAULT_BUDGET_BYTES = 2**24
_MAX_DEFAULT_BUDGET_BYTES = 2**31
_MIN_BUDGET_BYTES = 2**16
_BYTES_PER_UNIT = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupLayout(NamedTuple):
    """The file names of one version of Linux's memory controller."""

    directory: str
    limit_file: str
    usage_file: str
    cache_keys: tuple[str, ...]
    """The entries of memory.stat for the page cache, which counts as usage but is reclaimable."""


_CGROUP_V1 = _CgroupLayout(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupLayout("", "memory.max", "memory.current", ("active_file", "inactive_file"))


@functools.cache
def _find_memory_cgroups(membership_path: Path, root: Path) -> list[tuple[Path, _CgroupLayout]]:
    """Return this process's memory cgroup and its ancestors, each of which can set a limit."""
    cgroups = []
    lines = membership_path.read_text().splitlines() if membership_path.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            layout = _CGROUP_V1 if controllers else _CGROUP_V2
            # In a container the mount can start at any ancestor, and then only the root exists.
            relative_path = Path(path.lstrip("/"))
            for ancestor in (relative_path, *relative_path.parents):
                directory = root / layout.directory / ancestor
                if (directory / layout.limit_file).exists():
                    cgroups.append((directory, layout))
    return cgroups


def _read_cgroup_headroom(directory: Path, layout: _CgroupLayout) -> int | None:
    """Return the bytes left under a cgroup's limit, or None if it has no readable limit."""
    try:
        limit = (directory / layout.limit_file).read_text().strip()
        if limit == "max":
            return None
        usage = int((directory / layout.usage_file).read_text())
        stats_path = directory / "memory.stat"
        stats_lines = stats_path.read_text().splitlines() if stats_path.exists() else []
    except OSError:
        return None
    stats = dict(line.split() for line in stats_lines)
    return int(limit) - usage + sum(int(stats.get(key, 0)) for key in layout.cache_keys)


def get_available_memory() -> int:
    """Return the bytes that this process can allocate, within its resource and cgroup limits."""
    headrooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        used_bytes_by_resource = {psutil.RLIMIT_DATA: usage.data, psutil.RLIMIT_AS: usage.vms}
        for resource, used_bytes in used_bytes_by_resource.items():
            limit, _ = process.rlimit(resource)
            if limit != psutil.RLIM_INFINITY:
                headrooms.append(limit - used_bytes)
        for directory, layout in _find_memory_cgroups(_CGROUP_MEMBERSHIP_PATH, _CGROUP_ROOT):
            if (headroom := _read_cgroup_headroom(directory, layout)) is not None:
                headrooms.append(headroom)
    return max(int(min(headrooms)), 0)


def parse_memory_budget(memory: float | str | None) -> int:
    """Return bytes, from a number or text such as "500 MB". None is a quarter of what is free."""
    if memory is None:
        budget = min(get_available_memory() // 4, _MAX_DEFAULT_BUDGET_BYTES)
        return max(budget, MIN_DEFAULT_BUDGET_BYTES)
    byte_count = 0.0
    if isinstance(memory, str):
        if match := re.fullmatch(r"(\d+\.?\d*) *([a-z]+)", memory.strip().lower()):
            byte_count = float(match[1]) * _BYTES_PER_UNIT.get(match[2], 0)
    elif is_integer(memory) or isinstance(memory, float):
        byte_count = memory
    check_parameter(
        _MIN_BUDGET_BYTES <= byte_count < 2**62,
        "memory",
        memory,
        f"a number of bytes, {_MIN_BUDGET_BYTES} or more, or text such as '500 MB'",
    )
    return int(byte_count)
