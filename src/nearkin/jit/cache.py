"""The disk cache of compiled code.

Numba's cache misses changes to a callee in another file, can confuse entries when two processes
compile at once, and fails on a corrupt file or a read-only file system. Here each entry is one
checksummed `*.kernel` file, keyed on all compiled sources, and any failure is a cache miss.

A wheel adds read-only entries for each CPU tier, in `precompiled/`.
"""

import contextlib
import functools
import logging
import pickle
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import llvmlite
import numba
from numba import _dynfunc
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from nearkin.jit import SOURCE_SNAPSHOT
from nearkin.jit.sources import compute_digest
from nearkin.jit.tiers import CpuTier, parse_features, select_tier
from nearkin.utils.filesystem import write_atomically

_logger = logging.getLogger("nearkin.compiling")
_PRECOMPILED_DIRECTORY = Path(__file__).parent / "precompiled"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
# For these, Numba generates the same calls of the C API, so one wheel serves them all.
_COMPATIBLE_PYTHON_VERSIONS = ((3, 14), (3, 15))


@functools.cache
def find_writable_directory() -> Path | None:
    """Return Numba's choice: NUMBA_CACHE_DIR, `__pycache__` or the user's cache directory."""
    try:
        return Path(caching.CompileResultCacheImpl(compute_digest).locator.get_cache_path())
    except RuntimeError:  # none is writable
        return None


def _is_writable(directory: Path) -> bool:
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


@functools.cache
def _find_read_directories() -> list[Path]:
    """Return the writable directory, if any, then those that Numba skips as read-only."""
    locator_classes = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
    if numba.config.CACHE_DIR:
        locator_classes.insert(0, caching.UserProvidedCacheLocator)
    locators = (locator_class(compute_digest, __file__) for locator_class in locator_classes)
    directories = (Path(locator.get_cache_path()) for locator in locators)
    read_only = [directory for directory in directories if not _is_writable(directory)]
    writable = find_writable_directory()
    return read_only if writable is None else [writable, *read_only]


def find_cached_entry(file_name: str) -> Path | None:
    """Return the path of an entry that this installation has written, if there is one."""
    paths = (directory / file_name for directory in _find_read_directories())
    return next(filter(Path.exists, paths), None)


def encode_entry(compiled: CompileResult) -> bytes:
    """Return the content of a cache file. The gzip format includes a checksum."""
    # The annotated source is large, and names the directory of the build.
    content = serialize.dumps(compiled._replace(type_annotation="")._reduce())
    return zlib.compress(content, wbits=_GZIP_FORMAT)


def _read_entry(path: Path) -> bytes | None:
    """Return the decompressed content of an entry, or None if it is missing or corrupt."""
    try:
        return zlib.decompress(path.read_bytes(), wbits=_GZIP_FORMAT)
    except OSError, zlib.error:
        return None


@functools.cache
def _remove_outdated_entries(directory: Path) -> None:
    for path in directory.glob("*.kernel"):
        if not path.name.startswith(SOURCE_SNAPSHOT.digest):
            with contextlib.suppress(OSError):
                path.unlink()


@functools.cache
def get_host_features() -> frozenset[str]:
    """Return the LLVM features of the CPU, or those that Numba's settings substitute."""
    return parse_features(cpu_target.target_context.codegen().magic_tuple()[2])


@functools.cache
def _select_precompiled_tier(is_microkernel: bool) -> CpuTier | None:
    """Return the tier whose precompiled entries this process may load.

    A kernel has the same data layouts on every CPU, so any tier that the host can execute serves.
    A microkernel's layouts and speed depend on the features that it tests, so those must match.
    """
    if numba.config.CPU_NAME is not None or numba.config.CPU_FEATURES is not None:
        return None
    tier = select_tier(get_host_features())
    if tier and is_microkernel and not tier.has_same_microkernels(get_host_features()):
        return None
    return tier


def _describe_python_abi() -> tuple[object, ...]:
    """Return what compiled code assumes of the interpreter."""
    version = sys.version_info[:2]
    return (
        _COMPATIBLE_PYTHON_VERSIONS if version in _COMPATIBLE_PYTHON_VERSIONS else version,
        sys.implementation.name,
        getattr(sys, "abiflags", ""),
        sorted(_dynfunc._impl_info.items()),
    )


class KernelCache(caching.NullCache):
    """Numba's cache interface for the function `name` of the module `module_name`.

    Once the sources have changed on disk, the process neither reads nor writes entries.
    """

    lock_directory: ClassVar[Path | None] = None
    """If set, processes with the same value take turns to compile each kernel."""

    def __init__(self, module_name: str, name: str, is_microkernel: bool = False) -> None:
        self._module_name = module_name
        self._name = name
        self._is_microkernel = is_microkernel

    def get_file_name(self, signature: Any, tier: CpuTier | None = None) -> str:
        """Return the name of the entry for `tier` or, by default, for Numba's target CPU."""
        triple, *cpu = cpu_target.target_context.codegen().magic_tuple()
        key = (
            numba.__version__,
            llvmlite.__version__,
            _describe_python_abi(),
            triple,
            cpu if tier is None else [tier.cpu_name, tier.format_features()],
            bool(numba.config.BOUNDSCHECK),
            numba.config.USING_SVML,
            self._module_name,
            str(signature),
        )
        return f"{SOURCE_SNAPSHOT.digest}-{self._name}-{compute_digest(repr(key).encode())}.kernel"

    def lock_entry(self, signature: Any) -> contextlib.AbstractContextManager[object]:
        """Return the inter-process lock of an entry, which is a no-op without `lock_directory`."""
        if self.lock_directory is None:
            return contextlib.nullcontext()
        from filelock import FileLock  # slow to import

        return FileLock(self.lock_directory / f"{self.get_file_name(signature)}.lock")

    def _iterate_paths(self, signature: Any) -> Iterator[Path]:
        file_name = self.get_file_name(signature)
        yield from (directory / file_name for directory in _find_read_directories())
        if tier := _select_precompiled_tier(self._is_microkernel):
            yield _PRECOMPILED_DIRECTORY / tier.name / self.get_file_name(signature, tier)

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        if SOURCE_SNAPSHOT.is_current():
            for path in self._iterate_paths(signature):
                if content := _read_entry(path):
                    return CompileResult._rebuild(context, *pickle.loads(content))
        _logger.info("Compiling %s", self._name)
        return None

    def save_overload(self, signature: Any, compiled: CompileResult) -> None:
        directory = find_writable_directory()
        if directory is None or not SOURCE_SNAPSHOT.is_current():
            return
        content = encode_entry(compiled)
        with contextlib.suppress(OSError):  # a full disk only slows the next start-up
            _remove_outdated_entries(directory)
            with write_atomically(directory / self.get_file_name(signature)) as temporary_path:
                temporary_path.write_bytes(content)
