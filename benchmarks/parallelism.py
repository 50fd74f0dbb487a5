"""Measure the serial share of a job, and project its speed-up on more threads than there are cores.

The job is told that it has many threads, so it splits its work for them, but its tasks run one
after another on the calling thread. Only that thread's CPU clock is read, so other processes do not
disturb the result. The projection ignores memory bandwidth, and contention in the operating system.

    print(profile_job(lambda n_jobs: nk.KDTree(rows, n_jobs=n_jobs)).format_phases())
"""

import contextlib
import ctypes
import functools
import heapq
import signal
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import numba
import numpy as np
from threadpoolctl import threadpool_limits

import nearkin as nk
from benchmarks import cases
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import CORE_COUNT, time_interleaved
from nearkin.utils import parallel

PROJECTED_THREAD_COUNT = 16
MAX_SERIAL_SHARE = 0.03
TARGET_SPEEDUP = 10
SAMPLING_INTERVAL_SECONDS = 2e-4
THREAD_WAKEUP_SECONDS = 1e-5  # what the caller of `run_tasks` spends on each further thread

_gil_clock = np.zeros(2, np.int64)  # the CPU clock at the last sample; nanoseconds with the GIL


@functools.cache
def _compile_gil_sampler():
    """Return a C signal handler that advances `_gil_clock` if its thread holds the GIL."""
    libc = ctypes.CDLL(None)
    read_clock = ctypes.cast(
        libc.clock_gettime, ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
    )
    holds_gil = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.CFUNCTYPE(ctypes.c_int))
    get_thread_id = ctypes.cast(libc.pthread_self, ctypes.CFUNCTYPE(ctypes.c_uint64))
    main_thread_id = get_thread_id()
    to_pointer = numba.extending.intrinsic(
        lambda _, address: (
            numba.types.voidptr(address),
            lambda context, builder, signature, arguments: builder.inttoptr(
                arguments[0], context.get_value_type(signature.return_type)
            ),
        )
    )
    timespec = (ctypes.c_int64 * 2)()
    timespec_address = ctypes.addressof(timespec)
    gil_clock_address = _gil_clock.ctypes.data
    clock_id = time.CLOCK_THREAD_CPUTIME_ID

    @numba.cfunc("void(intc)")
    def sample_gil(_signal_number):
        if get_thread_id() != main_thread_id:  # any thread can receive the signal
            return
        read_clock(clock_id, to_pointer(timespec_address))
        seconds, nanoseconds = numba.carray(to_pointer(timespec_address), 2, np.int64)
        now = seconds * 10**9 + nanoseconds
        gil_clock = numba.carray(to_pointer(gil_clock_address), 2, np.int64)
        if holds_gil():
            gil_clock[1] += now - gil_clock[0]
        gil_clock[0] = now

    sample_gil.timespec = timespec  # keeps it allocated
    return sample_gil


@contextlib.contextmanager
def _run_gil_clock():
    """Sample the main thread from C, since a Python handler runs only while it holds the GIL."""
    handler = ctypes.c_void_p(_compile_gil_sampler().address)
    _gil_clock[0] = time.thread_time_ns()
    ctypes.CDLL(None).signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, SAMPLING_INTERVAL_SECONDS, SAMPLING_INTERVAL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def _read_clocks():
    """Return the CPU seconds of this thread: all of them, and those with the GIL."""
    return np.array([time.thread_time(), _gil_clock[1] / 1e9])


def _compute_makespan(durations, thread_count):
    """Return when the last task ends, if each one goes to the first idle thread."""
    end_times = [0.0] * thread_count
    for duration in durations:
        heapq.heapreplace(end_times, end_times[0] + duration)
    return max(end_times)


@dataclass
class Phase:
    """The total of the `run_tasks` calls for one function, or of the serial work before them."""

    cpu_seconds: float = 0.0
    serial_seconds: float = 0.0
    projected_seconds: float = 0.0
    call_count: int = 0
    task_count: int = 0


@dataclass
class JobProfile:
    """Stands in for `run_tasks`, and records the phases of a job."""

    thread_count: int
    phases: dict = field(default_factory=lambda: defaultdict(Phase))
    _serial_start: float = 0.0
    _is_in_task: bool = False
    _nested_saved_seconds: float = 0.0

    def _sum(self, name):
        return sum(getattr(phase, name) for phase in self.phases.values())

    @property
    def cpu_seconds(self):
        return self._sum("cpu_seconds")

    @property
    def serial_share(self):
        """The share of CPU time outside the thread pool, or inside it with the GIL."""
        return self._sum("serial_seconds") / self.cpu_seconds

    @property
    def projected_speedup(self):
        """Counts the serial share, uneven tasks, and phases with fewer tasks than threads."""
        return self.cpu_seconds / self._sum("projected_seconds")

    def format_phases(self):
        """Return the totals and a table of the phases, in milliseconds."""
        rows = [
            [
                name,
                f"{1e3 * phase.cpu_seconds:.1f}",
                f"{1e3 * phase.serial_seconds:.1f}",
                f"{1e3 * phase.projected_seconds:.1f}",
                phase.call_count,
                phase.task_count,
            ]
            for name, phase in self.phases.items()
        ]
        table = format_table(["Phase", "CPU", "Serial", "Projected", "Calls", "Tasks"], rows)
        return (
            f"{format_seconds(self.cpu_seconds)}, {self.serial_share:.1%} serial, "
            f"{self.projected_speedup:.1f}x on {self.thread_count} threads\n{table}"
        )

    def _end_serial_phase(self, name):
        seconds = time.thread_time() - self._serial_start
        phase = self.phases[name]
        phase.cpu_seconds += seconds
        phase.serial_seconds += seconds
        phase.projected_seconds += seconds
        phase.call_count += 1

    def _run_tasks(self, function, tasks, thread_count):
        thread_count = min(thread_count, len(tasks), self.thread_count)
        if thread_count <= 1:
            return [function(task) for task in tasks]
        name = getattr(getattr(function, "func", function), "__qualname__", "?")
        name = name.replace("<locals>.", "")
        is_nested = self._is_in_task
        if not is_nested:
            self._end_serial_phase(f"(before {name})")
        saved_seconds = self._nested_saved_seconds
        self._is_in_task = True
        results = []
        timings = []
        for task in tasks:
            self._nested_saved_seconds = 0.0
            start = _read_clocks()
            results.append(function(task))
            timings.append((*(_read_clocks() - start), self._nested_saved_seconds))
        self._is_in_task = is_nested

        cpu_seconds, gil_seconds, nested_saved_seconds = np.transpose(timings)
        # The samples give the GIL's share of the phase, but are too few for one short task.
        gil_share = min(gil_seconds.sum() / cpu_seconds.sum(), 1.0)
        durations = (1 - gil_share) * cpu_seconds - nested_saved_seconds
        pool_seconds = THREAD_WAKEUP_SECONDS * (thread_count - 1)
        serial_seconds = gil_share * cpu_seconds.sum() + pool_seconds
        projected_seconds = serial_seconds + max(
            _compute_makespan(durations, thread_count),
            (1 - gil_share) * cpu_seconds.sum() / self.thread_count,
        )
        self._nested_saved_seconds = saved_seconds + cpu_seconds.sum() - projected_seconds
        if not is_nested:
            phase = self.phases[name]
            phase.cpu_seconds += cpu_seconds.sum() + pool_seconds
            phase.serial_seconds += serial_seconds
            phase.projected_seconds += projected_seconds
            phase.call_count += 1
            phase.task_count += len(tasks)
            self._serial_start = time.thread_time()
        return results


def profile_job(job, thread_count=PROJECTED_THREAD_COUNT, warm_up=None):
    """Return the `JobProfile` of `job(n_jobs)`. Call this on the main thread.

    `warm_up(n_jobs)` runs first, to import modules and load kernels. It defaults to `job`.
    """
    (warm_up or job)(thread_count)
    profile = JobProfile(thread_count)
    run_tasks = parallel.run_tasks
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("nearkin") and vars(module).get("run_tasks") is run_tasks:
                stack.enter_context(mock.patch.object(module, "run_tasks", profile._run_tasks))
        stack.enter_context(mock.patch.dict("os.environ", OMP_NUM_THREADS=str(thread_count)))
        stack.enter_context(
            mock.patch.object(parallel, "_count_usable_cores", return_value=thread_count)
        )
        stack.enter_context(threadpool_limits(1))
        stack.enter_context(_run_gil_clock())
        profile._serial_start = time.thread_time()
        job(thread_count)
        profile._end_serial_phase("(at the end)")
    return profile


def create_search_job(generate, row_count, feature_count, query_count):
    arrays = generate(row_count, feature_count, query_count)
    rows, queries = (array.astype(np.float32) for array in arrays)
    return lambda n_jobs: (
        nk.NearestNeighbors(n_neighbors=10, n_jobs=n_jobs).fit(rows).kneighbors(queries)
    )


def create_graph_build_job(row_count=100_000):
    rows = cases.generate_clustered(row_count, 64, 1)[0].astype(np.float32)
    return lambda n_jobs: nk.HNSW(rows, n_jobs=n_jobs)


def create_auto_fit_job(row_count=16_000):
    table = cases.data.load_r_table("mlbench", "LetterRecognition")[:row_count]
    X = table.iloc[:, 1:]
    y = table.iloc[:, 0]
    return lambda n_jobs: nk.AutoKNNClassifier(n_jobs=n_jobs).fit(X, y)


JOBS = {
    "Scan, 100,000 x 128, 2,000 queries": partial(
        create_search_job, cases.generate_gaussian, 100_000, 128, 2000
    ),
    "Scan, 100,000 x 128, 20,000 queries": partial(
        create_search_job, cases.generate_gaussian, 100_000, 128, 20_000
    ),
    "Tree, 1,000,000 x 3, 300,000 queries": partial(
        create_search_job, cases.generate_uniform, 1_000_000, 3, 300_000
    ),
    "Tree, 1,000,000 x 3, 1,000,000 queries": partial(
        create_search_job, cases.generate_uniform, 1_000_000, 3, 1_000_000
    ),
    "HNSW build, 100,000 x 64": create_graph_build_job,
    "Automatic model, Letters, 16,000 x 16": create_auto_fit_job,
}


def benchmark_serial_share():
    thread_count = min(CORE_COUNT, PROJECTED_THREAD_COUNT)
    header = [
        "Job",
        "CPU time",
        f"Serial share (target {MAX_SERIAL_SHARE:.0%})",
        f"Projected, {PROJECTED_THREAD_COUNT} threads",
        f"Measured, {thread_count} threads",
    ]
    rows = []
    for name, create_job in JOBS.items():
        job = create_job()
        profile = profile_job(job)
        serial_seconds, parallel_seconds = time_interleaved(
            partial(job, 1), partial(job, thread_count), repeats=1 if profile.cpu_seconds > 2 else 3
        )
        rows.append(
            [
                name,
                format_seconds(profile.cpu_seconds),
                highlight_miss(
                    f"{profile.serial_share:.1%}", profile.serial_share < MAX_SERIAL_SHARE
                ),
                format_speedup(profile.projected_speedup, TARGET_SPEEDUP),
                format_speedup(
                    serial_seconds / parallel_seconds,
                    TARGET_SPEEDUP * thread_count / PROJECTED_THREAD_COUNT,
                ),
            ]
        )
    return format_table(header, rows)
