"""Runs work that no caller waits for, such as a large merge, on a daemon thread."""

import os
import weakref
from collections.abc import Callable

from nearkin.utils.parallel import ThreadPool, get_writer_lock
from nearkin.utils.validation import warn_caller

_THREAD_COUNT = 4  # so that a short task need not wait for the merges of one index

# Separate from the pool of searches, whose cancelled calls would queue behind a long task.
_pool = ThreadPool(_THREAD_COUNT)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


class BackgroundTask[Result]:
    """Computes `function()` once, off the calling thread. `function` must be safe to repeat.

    A task that is garbage-collected before it starts never runs. One that is unfinished at a fork
    starts again in the child.
    """

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function: Callable[[], Result] | None = function  # None once it has succeeded
        self._result: Result
        self._error: str | None = None
        self._submit()

    def _submit(self) -> None:
        reference = weakref.ref(self)

        def run_if_referenced() -> None:
            if (task := reference()) is not None:
                task._run_and_record_error()

        _pool.submit(run_if_referenced)
        self._process_id = os.getpid()

    def _run(self) -> None:
        with get_writer_lock(self):
            if self._function is not None:
                self._result = self._function()
                self._function = None

    def _run_and_record_error(self) -> None:
        try:
            self._run()
        except Exception as error:
            self._error = repr(error)  # a traceback would keep the task's memory allocated

    def has_succeeded(self) -> bool:
        """Return whether the result is ready."""
        return self._function is None

    def has_finished(self) -> bool:
        """Return whether the task has succeeded or failed."""
        if self._function is None or self._error is not None:
            return True
        if self._process_id != os.getpid():
            self._submit()
        return False

    def get_result(self) -> Result:
        """Wait for the result. A task that has not started, or has failed, runs on this thread."""
        if self._function is not None:
            if (error := self._error) is not None:
                message = f"A background task failed with {error}; repeating it in this call."
                warn_caller(message, RuntimeWarning)
            self._run()
        return self._result
