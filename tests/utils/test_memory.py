"""Resource limits and cgroup limits reduce the available memory."""

import subprocess
import sys

import pytest

from nearkin.utils import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

CGROUP_V1_FILES = {
    "membership": "3:cpu:/other\n2:memory:/container/outside-the-mount\n",
    "memory/memory.limit_in_bytes": "9000\n",
    "memory/memory.usage_in_bytes": "5000\n",
    "memory/memory.stat": "total_rss 4000\ntotal_inactive_file 700\ntotal_active_file 300\n",
}
CGROUP_V2_FILES = {
    "membership": "0::/slice/service\n",
    "slice/service/memory.max": "max\n",
    "slice/memory.max": "9000\n",
    "slice/memory.current": "5000\n",
    "slice/memory.stat": "anon 4000\ninactive_file 700\nactive_file 300\n",
}


@pytest.mark.parametrize("files", [CGROUP_V1_FILES, CGROUP_V2_FILES], ids=["v1", "v2"])
def test_available_memory_is_cgroup_limit_less_unreclaimable_usage(monkeypatch, tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    assert memory.get_available_memory() == 5000


def test_available_memory_respects_address_space_limit():
    script = """
import resource, psutil
from nearkin.utils.memory import get_available_memory
limit = psutil.Process().memory_info().vms + 50_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(get_available_memory())"""
    assert 40e6 < int(subprocess.check_output([sys.executable, "-c", script])) < 60e6
