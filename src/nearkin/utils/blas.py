"""Limit BLAS to one thread during a fit that runs its own tasks in parallel."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_get_controller = functools.cache(ThreadpoolController)
_lock = threading.RLock()  # reentrant, so a thread that Ctrl-C left holding it can fit again
_process_limit = contextlib.ExitStack()
_active_fit_count = 0


def _set_limit() -> contextlib.AbstractContextManager[object]:
    return _get_controller().limit(limits=1, user_api="blas")


@contextlib.contextmanager
def _set_limit_from_dedicated_thread() -> Iterator[None]:
    """Only the thread that set OpenBLAS's limit can restore it, and its fit may not end last."""
    is_set = threading.Event()
    should_restore = threading.Event()

    def hold_limit() -> None:
        try:
            with _set_limit():
                is_set.set()
                should_restore.wait()
        finally:
            is_set.set()

    # Not a ThreadPoolExecutor, which rejects work once the main thread has returned.
    thread = threading.Thread(target=hold_limit, daemon=True)
    thread.start()
    try:
        is_set.wait()
        yield
    finally:
        should_restore.set()
        thread.join()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Hold BLAS to one thread from the start of the first active fit to the end of the last."""
    global _active_fit_count
    with _lock:
        if not _active_fit_count:
            _process_limit.enter_context(_set_limit_from_dedicated_thread())
        _active_fit_count += 1
    try:
        with _set_limit():  # for libraries whose limit is thread-local
            yield
    finally:
        with _lock:
            _active_fit_count -= 1
            if not _active_fit_count:
                _process_limit.close()
