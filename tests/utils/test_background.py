"""`BackgroundTask`: failures, forks and the exit of the process."""

import os
import subprocess
import sys
import threading

import pytest

from nearkin.utils.background import BackgroundTask


def wait_until_finished(task):
    for _ in range(6000):
        if task.has_finished():
            return
        threading.Event().wait(0.01)
    raise TimeoutError


def test_task_runs_once_on_another_thread():
    calls = []
    task = BackgroundTask(lambda: calls.append(threading.get_ident()) or 7)
    wait_until_finished(task)
    assert (task.get_result(), task.get_result()) == (7, 7)
    assert len(calls) == 1
    assert calls != [threading.get_ident()]


def test_failed_task_warns_and_repeats_in_the_caller():
    errors = [MemoryError("second"), MemoryError("first")]

    def fail_twice():
        if errors:
            raise errors.pop()
        return 7

    task = BackgroundTask(fail_twice)
    wait_until_finished(task)
    assert not task.has_succeeded()
    with pytest.warns(RuntimeWarning, match="first"), pytest.raises(MemoryError, match="second"):
        task.get_result()
    with pytest.warns(RuntimeWarning):
        assert task.get_result() == 7


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_forked_child_restarts_unfinished_task():
    parent_id = os.getpid()
    has_started = threading.Event()
    may_finish = threading.Event()

    def get_process_id():
        if os.getpid() == parent_id:
            has_started.set()
            may_finish.wait(60)
        return os.getpid()

    task = BackgroundTask(get_process_id)
    assert has_started.wait(60)
    if not (child_id := os.fork()):
        try:
            wait_until_finished(task)
            os._exit(task.get_result() != os.getpid())
        finally:
            os._exit(2)
    may_finish.set()
    assert os.waitpid(child_id, 0)[1] == 0
    assert task.get_result() == parent_id


def test_unfinished_task_does_not_delay_exit():
    script = """
import threading
from nearkin.utils.background import BackgroundTask
has_started = threading.Event()
task = BackgroundTask(lambda: (has_started.set(), threading.Event().wait()))
has_started.wait()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
