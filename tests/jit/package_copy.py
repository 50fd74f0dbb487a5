"""A copy of the package with an empty cache, for tests that edit its files."""

import shutil
from pathlib import Path

import nearkin
from tests.jit.processes import run_script

KERNEL_SOURCE = """
from nearkin.jit.compiler import kernel

@kernel
def get_version():
    return {version}
"""
CALL_KERNEL = """
from nearkin.kernels.example import get_version
print(get_version(), "compiled" if get_version.stats.cache_misses else "cached")
"""


class PackageCopy:
    """A copy of the package under `root`, with an empty cache and one more kernel module."""

    def __init__(self, root):
        self.root = root
        self.directory = root / "site" / "nearkin"
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(nearkin.__file__).parent, self.directory, ignore=ignore)
        self.kernel_path = self.directory / "kernels" / "example.py"
        self.write_kernel(1)

    def write_kernel(self, version):
        self.kernel_path.write_text(KERNEL_SOURCE.format(version=version))

    def get_edit_statement(self, version):
        source = KERNEL_SOURCE.format(version=version)
        return f"import pathlib; pathlib.Path({str(self.kernel_path)!r}).write_text({source!r})\n"

    def run_script(self, script, *arguments, cache_directory="", **environment):
        return run_script(
            f"import sys; sys.dont_write_bytecode = True\n{script}",
            *arguments,
            PYTHONPATH=self.directory.parent,
            NUMBA_CACHE_DIR=cache_directory,
            XDG_CACHE_HOME=self.root / "user_cache",
            **environment,
        )
