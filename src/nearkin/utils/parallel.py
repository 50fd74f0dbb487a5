"""The library's thread pool, and the lock that serializes updates.

Kernels are serial and release the GIL; this module spreads them over cores. Numba's own
`parallel=True` is not used: its threading layers either break forked children or abort under
concurrent callers. Short tasks also let Python handle Ctrl-C between them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import joblib
import numpy as np

from nearkin.utils.arrays import Array, divide_round_up

_COPY_TASK_BYTES = 2**21  # one huge page


def _take_token(tokens: list[None]) -> bool:
    """Remove a token atomically, and return whether there was one."""
    try:
        tokens.pop()
    except IndexError:
        return False
    return True


class ThreadPool:
    """Daemon threads, started on demand.

    A `ThreadPoolExecutor` rejects work once the main thread has returned, although other threads
    may go on searching.
    """

    def __init__(self, max_thread_count: int) -> None:
        self._max_thread_count = max_thread_count
        self.reset()

    def reset(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        # Lists of tokens, since Ctrl-C can leave a `Semaphore` locked.
        self._idle_tokens: list[None] = []
        self._start_tokens = [None] * self._max_thread_count

    def submit[Result](self, function: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._queue.put((future, function))
        if not _take_token(self._idle_tokens) and _take_token(self._start_tokens):
            try:
                threading.Thread(target=self._run_worker, name="nearkin", daemon=True).start()
            except RuntimeError:  # at interpreter exit, or at a resource limit
                self._start_tokens.append(None)
        return future

    def _run_worker(self) -> None:
        while True:
            self._run_call(*self._queue.get())
            self._idle_tokens.append(None)

    @staticmethod
    def _run_call(future: Future[Any], function: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


class _WriterLocks:
    """The locks that some thread holds or awaits, by the id of their owner."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.RLock()
        # Not a `WeakValueDictionary`: Python discards a Ctrl-C that arrives during its callbacks.
        self._locks: dict[int, weakref.ref[threading.RLock]] = {}

    def _find_or_create_lock(self, owner_id: int) -> threading.RLock:
        reference = self._locks.get(owner_id)
        lock = None if reference is None else reference()
        if lock is None:
            lock = threading.RLock()
            live_locks = {key: item for key, item in self._locks.items() if item() is not None}
            self._locks = live_locks | {owner_id: weakref.ref(lock)}
        return lock

    def get_lock(self, owner: object) -> threading.RLock:
        # In Python 3.14, Ctrl-C can end a `with` statement between `__enter__` and its block.
        try:
            self._guard.acquire()
            return self._find_or_create_lock(id(owner))
        finally:
            try:  # noqa: SIM105  (`suppress` runs Python code, which Ctrl-C can interrupt)
                self._guard.release()
            except RuntimeError:  # interrupted while waiting
                pass


_pool = ThreadPool(os.cpu_count() or 1)
_writer_locks = _WriterLocks()
if hasattr(os, "register_at_fork"):  # a fork copies no other thread, but does copy its held locks
    os.register_at_fork(after_in_child=_pool.reset)
    os.register_at_fork(after_in_child=_writer_locks.reset)


def get_writer_lock(owner: object) -> threading.RLock:
    """Return the reentrant lock that serializes updates of `owner`, for use in a `with` statement.

    The lock is not an attribute of `owner`, so pickles, copies and forked children never hold it.
    """
    return _writer_locks.get_lock(owner)


@contextlib.contextmanager
def acquire_scratch[Scratch](
    idle_scratch: list[Scratch], create: Callable[[], Scratch]
) -> Iterator[Scratch]:
    """Yield scratch that no other thread is using. It is reused unless an exception is raised."""
    try:
        scratch = idle_scratch.pop()
    except IndexError:
        scratch = create()
    yield scratch
    idle_scratch.append(scratch)


@functools.cache
def _count_usable_cores(affinity_size: int | None) -> int:
    """Count cores within container quotas. That reads files, so it is cached per affinity."""
    return int(joblib.cpu_count())


def get_thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None and -1 mean every available core, -2 all but one, and so on."""
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    affinity_size = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    core_count = _count_usable_cores(affinity_size)
    # joblib sets this variable in its workers, which keeps nested searches within one budget.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        core_count = min(core_count, int(limit))
    return max(1, core_count + 1 + (n_jobs or -1))


def submit_call[Result](function: Callable[[], Result]) -> Future[Result]:
    """Queue `function` for the pool.

    The pool may be busy or unable to start threads. To avoid a deadlock, wait for the future only
    after `cancel` has failed.
    """
    return _pool.submit(function)


def run_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], thread_count: int
) -> list[Result]:
    """Return `function(task)` for each task, on this thread and up to `thread_count - 1` others."""
    if thread_count == 1 or len(tasks) <= 1:
        return [function(task) for task in tasks]
    results: list[Any] = [None] * len(tasks)
    pending_tasks = deque(enumerate(tasks))

    def run_pending_tasks() -> None:
        try:
            while True:
                try:
                    task_index, task = pending_tasks.popleft()
                except IndexError:
                    return
                results[task_index] = function(task)
        finally:
            pending_tasks.clear()  # after an exception, the other threads stop too

    futures = [submit_call(run_pending_tasks) for _ in range(min(thread_count, len(tasks)) - 1)]
    try:
        run_pending_tasks()
    finally:
        started_futures = [future for future in futures if not future.cancel()]
        wait(started_futures)
    for future in started_futures:
        future.result()
    return results


def split_range(count: int, size: int) -> list[slice]:
    """Split `range(count)` into slices of `size` items. The last may be shorter."""
    if count <= size:
        return [slice(0, count)]
    return [slice(*bounds) for bounds in pairwise([*range(0, count, size), count])]


def split_range_evenly(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into the fewest slices of at most `max_size`, of about equal size."""
    if not count:
        return []
    return split_range(count, divide_round_up(count, divide_round_up(count, max_size)))


def copy_in_parallel(source: Array, target: Array, thread_count: int) -> None:
    """Copy the vector `source` to `target`. Most of the time goes to faulting in its pages."""
    value_slices = split_range(len(source), _COPY_TASK_BYTES // target.itemsize)
    run_tasks(lambda values: np.copyto(target[values], source[values]), value_slices, thread_count)
