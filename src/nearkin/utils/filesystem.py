"""Atomic file replacement, and the lock that the writers of one file share."""

import contextlib
import errno
import glob
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

type FilePath = str | os.PathLike[str]

_TEMPORARY_SUFFIX = ".partial"
_MAX_PREFIX_CHARACTERS = 48  # at 4 bytes each, the name stays under the limit of 255 bytes
_ACL_ATTRIBUTE = "system.posix_acl_access"
_LOCK_PERMISSION_TIMEOUT = 1.0  # seconds


def _get_hidden_prefix(target: Path) -> str:
    """Return the prefix of the names of the lock file and temporary directories of `target`."""
    return f".{target.name[:_MAX_PREFIX_CHARACTERS]}."


def check_writable(path: FilePath) -> None:
    """Raise the error that opening `path` for writing would, without touching it."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        code = errno.EISDIR
    elif not target.parent.is_dir():
        code = errno.ENOENT
    elif not os.access(target.parent, os.W_OK) or (
        target.exists() and not os.access(target, os.W_OK)
    ):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), os.fspath(path))


def _read_acl(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _ACL_ATTRIBUTE) if hasattr(os, "getxattr") else None
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise


def _apply_access(path: Path, status: os.stat_result, acl: bytes | None) -> None:
    """Give `path` this owner, group, mode and POSIX ACL, and never more access than those."""
    if acl:
        os.setxattr(path, _ACL_ATTRIBUTE, acl)
    elif _read_acl(path):  # inherited from the directory
        os.removexattr(path, _ACL_ATTRIBUTE)
    if hasattr(os, "chown"):
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            # EPERM for another user's id, and EINVAL for one that a user namespace does not map.
            with contextlib.suppress(OSError):
                os.chown(path, *owner)
    mode = stat.S_IMODE(status.st_mode)
    if path.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # the new group gets what others had
    path.chmod(mode)


def _explain_replace_error(error: OSError, path: FilePath) -> OSError:
    if error.errno == errno.EBUSY:
        cause = "it is a mount point, such as a bind-mounted file. Mount its directory instead"
    elif isinstance(error, PermissionError) and os.name == "nt":
        cause = "it is open in another program, or loaded with mmap=True. Close it first"
    elif error.errno == errno.EINVAL:
        cause = "its ACL names a user or group that this user namespace does not map"
    else:
        cause = str(error.strerror)
    return OSError(error.errno, f"Cannot replace {os.fspath(path)!r}, which is unchanged: {cause}.")


@contextlib.contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an exception.

    It has the same file name, for writers that go by the extension. An existing file keeps its
    permissions, and a symbolic link is followed. A device or a pipe is written to directly.
    """
    path = Path(path)
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path
        return
    check_writable(path)
    target = Path(os.path.realpath(path))
    prefix = _get_hidden_prefix(target)
    # A private directory hides the file until it has its permissions.
    with tempfile.TemporaryDirectory(_TEMPORARY_SUFFIX, prefix, target.parent) as directory:
        temporary_path = Path(directory, path.name)
        temporary_path.touch()
        access_source = target if target.exists() else temporary_path
        status = access_source.stat()
        acl = _read_acl(access_source)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        try:
            _apply_access(temporary_path, status, acl)
            temporary_path.replace(target)
        except OSError as error:
            raise _explain_replace_error(error, path) from error


def remove_temporary_files(path: FilePath) -> None:
    """Delete what killed writers of `path` left behind. The caller must hold `lock_file`."""
    target = Path(os.path.realpath(path))
    pattern = f"{glob.escape(_get_hidden_prefix(target))}*{_TEMPORARY_SUFFIX}"
    for directory in target.parent.glob(pattern):
        if (directory / Path(path).name).exists():  # otherwise it is for a file with a longer name
            shutil.rmtree(directory, ignore_errors=True)


@contextlib.contextmanager
def lock_file(path: FilePath) -> Iterator[None]:
    """Hold the reentrant lock that writers of `path` share, across processes and users."""
    from filelock import FileLock  # slow to import, and readers need no lock

    check_writable(path)
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write to {os.fspath(path)!r}: it is not a regular file.")
    lock_path = target.with_name(f"{_get_hidden_prefix(target)}lock")
    lock = FileLock(lock_path, mode=0o666, is_singleton=True)
    deadline = time.monotonic() + _LOCK_PERMISSION_TIMEOUT
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(lock)
                break
            except PermissionError:
                # Another user's new lock file is not writable until its owner has set its mode.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        try:
            yield
        finally:
            # A waiter that locks a deleted file tries again. Windows deletes it on release.
            if lock.lock_counter == 1 and os.name == "posix":
                with contextlib.suppress(OSError):
                    lock_path.unlink()
