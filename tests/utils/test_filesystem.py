import errno
import multiprocessing
import os
import stat
import struct
import sys
import tempfile
from pathlib import Path

import pytest

from nearkin.utils.filesystem import lock_file, write_atomically

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX ACLs and fork")
needs_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="changes the user")

ACCESS_ACL = "system.posix_acl_access"
OTHER_ID = 65534
NO_ID = 2**32 - 1
# user::rw-, user:65534:rw-, group::---, mask::rw-, other::---
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHI", *entry)
    for entry in [(1, 6, NO_ID), (2, 6, OTHER_ID), (4, 0, NO_ID), (16, 6, NO_ID), (32, 0, NO_ID)]
)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_text("old")
    return path


def set_acl(path, attribute):
    try:
        os.setxattr(path, attribute, ACL)
    except OSError:
        pytest.skip("the file system has no POSIX ACLs")


def replace_content(path):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")


def create_failing_function(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


def test_write_atomically_preserves_acl(path):
    set_acl(path, ACCESS_ACL)
    replace_content(path)
    assert os.getxattr(path, ACCESS_ACL) == ACL


def test_write_atomically_does_not_add_default_acl_of_directory(path):
    set_acl(path.parent, "system.posix_acl_default")
    replace_content(path)
    assert ACCESS_ACL not in os.listxattr(path)


@needs_root
def test_write_atomically_without_chown_gives_new_group_no_access(path, monkeypatch):
    os.chown(path, -1, OTHER_ID)
    path.chmod(0o660)
    monkeypatch.setattr(os, "chown", create_failing_function(errno.EINVAL))
    replace_content(path)
    assert path.read_text() == "new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_write_atomically_names_bind_mount(path, monkeypatch):
    monkeypatch.setattr(os, "replace", create_failing_function(errno.EBUSY))
    with pytest.raises(OSError, match="bind-mounted"):
        replace_content(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "old"


def append_as_other_user(path, may_start):
    os.setgid(OTHER_ID)
    os.setuid(OTHER_ID)
    may_start.wait()
    with lock_file(path):
        path.write_text(path.read_text() + " second")


@needs_root
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_lock_file_makes_other_user_wait():
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "file")).touch()
        path.chmod(0o666)
        path.parent.chmod(0o777)
        with lock_file(path):  # imports filelock, which the other user may be unable to read
            pass
        may_start = context.Event()
        child = context.Process(target=append_as_other_user, args=(path, may_start))
        child.start()
        with lock_file(path):
            may_start.set()
            child.join(1.5)
            path.write_text("first")
        child.join()
        assert path.read_text() == "first second"
