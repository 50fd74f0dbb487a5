"""The thread pool and writer locks: thread budgets, forks, Ctrl-C and interpreter shutdown."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

import nearkin as nk
from nearkin.utils.parallel import get_thread_count, get_writer_lock, run_tasks
from nearkin.utils.prefetch import prefetch

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def run_script(script):
    command = [sys.executable, "-W", "error", "-c", script]
    return subprocess.check_output(command, text=True, timeout=300)


def call_in_forked_child(function):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    context.Process(target=lambda: results.put(function()), daemon=True).start()
    return results.get(timeout=120)


@pytest.fixture
def search_case(rng):
    """A fitted model, queries, and their expected distances and ids."""
    rows = rng.standard_normal((8000, 20))
    queries = rng.standard_normal((600, 20))
    return nk.NearestNeighbors().fit(rows), queries, nk.BruteForce(rows, n_jobs=2).query(queries, 5)


def test_thread_count_follows_n_jobs_and_omp_num_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    core_count = joblib.cpu_count()
    expected = {None: core_count, -1: core_count, -2: max(core_count - 1, 1), 3: 3, -999: 1}
    assert {n_jobs: get_thread_count(n_jobs) for n_jobs in expected} == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (get_thread_count(None), get_thread_count(2)) == (1, 2)
    thread_ids = run_tasks(lambda _: threading.get_ident(), range(9), get_thread_count(None))
    assert set(thread_ids) == {threading.get_ident()}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_thread_count_follows_affinity():
    script = """
import os
from nearkin.utils.parallel import get_thread_count
get_thread_count(None)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(get_thread_count(None))"""
    assert run_script(script) == "1\n"


def test_run_tasks_raises_exception_from_worker_thread():
    barrier = threading.Barrier(2, timeout=60)
    caller = threading.get_ident()

    def fail_in_worker(_):
        barrier.wait()
        if threading.get_ident() != caller:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run_tasks(fail_in_worker, range(2), 2)


def test_nested_use_of_pool_does_not_deadlock():
    def sum_prefetched(count):
        return sum(run_tasks(abs, list(prefetch(iter(range(count)))), 4))

    assert run_tasks(sum_prefetched, range(40), 64) == [sum(range(count)) for count in range(40)]


def test_pool_works_after_main_thread_returns_and_at_exit():
    script = """
import atexit, threading
import numpy as np, nearkin as nk

def search():
    from nearkin.utils.prefetch import prefetch
    rows = np.random.default_rng(0).random((4000, 16))
    ids = nk.BruteForce(rows, n_jobs=2).query(rows, 1)[1]
    print(ids.sum(), sum(prefetch(iter(range(5)))))

def search_after_main_thread():
    threading.main_thread().join()
    search()

atexit.register(search)
threading.Thread(target=search_after_main_thread).start()"""
    assert run_script(script).splitlines() == [f"{sum(range(4000))} 10"] * 2


def test_concurrent_callers_share_model(search_case):
    model, queries, (distances, ids) = search_case
    row_slices = [slice(None), *(slice(row, row + 1) for row in range(60))] * 3
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda row_slice: model.kneighbors(queries[row_slice]), row_slices)
        for row_slice, result in zip(row_slices, results, strict=True):
            np.testing.assert_array_equal(result, [distances[row_slice], ids[row_slice]])


@needs_fork
def test_forked_child_can_search(search_case):
    model, queries, expected = search_case
    model.kneighbors(queries)
    np.testing.assert_array_equal(call_in_forked_child(lambda: model.kneighbors(queries)), expected)


@needs_fork
def test_forked_child_can_update_while_parent_thread_holds_writer_lock():
    index = nk.BruteForce(np.eye(3))
    lock = get_writer_lock(index)
    with ThreadPoolExecutor(1) as holder:
        holder.submit(lock.acquire).result()
        assert not get_writer_lock(index).acquire(blocking=False)
        assert call_in_forked_child(lambda: index.add(np.eye(3)).tolist()) == [3, 4, 5]


def test_joblib_workers_share_one_thread_budget(search_case, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    model, queries, expected = search_case
    task = joblib.delayed(lambda: (model.kneighbors(queries), get_thread_count(None)))
    for result, thread_count in joblib.Parallel(2)([task(), task()]):
        np.testing.assert_array_equal(result, expected)
        assert thread_count == max(joblib.cpu_count() // 2, 1)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_interrupts_propagate_and_leave_writer_lock_available():
    script = """
import signal, sys, threading
from nearkin.utils.parallel import get_writer_lock
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda _: print("lost an interrupt")
def use_lock():
    with get_writer_lock(sys):
        pass
for attempt in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 2e-5 + attempt * 1e-7)
        for _ in range(500):
            use_lock()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
thread = threading.Thread(target=use_lock, daemon=True)
thread.start()
thread.join(30)
print(thread.is_alive())"""
    assert run_script(script) == "False\n"


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigint_stops_long_search():
    script = """
import signal, threading, numpy as np, nearkin as nk
signal.signal(signal.SIGINT, signal.default_int_handler)
rows = np.random.default_rng(0).random((600_000, 24))
model = nk.NearestNeighbors(metric="canberra").fit(rows)
expected = model.kneighbors(rows[:50])[1]
try:
    threading.Timer(0.5, print, ["searching"], {"flush": True}).start()
    model.kneighbors(rows)
except KeyboardInterrupt:
    print((model.kneighbors(rows[:50])[1] == expected).all())"""
    command = [sys.executable, "-W", "error", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=300)[0] == "True\n"
        finally:
            process.kill()
    assert process.returncode == 0
