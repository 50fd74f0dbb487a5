"""Time every search case side by side, each library in a process of its own."""

import multiprocessing
import os
import statistics
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks import contenders
from benchmarks.cases import CASES
from benchmarks.report import format_seconds, format_speedup, format_table

REPEATS = 3
MIN_TIMING_SECONDS = 0.1  # quicker work is repeated within one timing
MAX_REPEATED_SECONDS = 2.5  # a peer's run this long is not repeated
MAX_REPEATED_RATIO = 1.5  # a peer this much slower than another on its first run is not repeated


def limit_threads(thread_count):
    """Give processes started from now on this many cores."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(thread_count)


def _read_memory_megabytes(field):
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1]) / 1024
    return float("nan")


def _time_once(build_index, case, rows, queries, thread_count):
    start = time.perf_counter()
    query = build_index(case, rows, thread_count)
    query_start = time.perf_counter()
    if not case.one_by_one:
        result = query(queries)
        return query_start - start, time.perf_counter() - query_start, result
    for _ in range(3):
        query(queries[:1])
    query_start = time.perf_counter()
    result = [query(queries[row : row + 1]) for row in range(len(queries))]
    elapsed = time.perf_counter() - query_start
    return 0.0, elapsed, sum(result) if case.radius else np.concatenate(result)


def _run_worker(name, thread_count, pipe):
    warnings.simplefilter("ignore")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:thread_count])
    build_index = getattr(contenders, f"build_{name}")
    for case_index, rows, queries in iter(pipe.recv, None):
        case = CASES[case_index]
        # Imports and compiled code are warmed on a slice; ours, which depends on size, in full.
        warmup_row_count = None if name == "nearkin" else 2000
        warmup_queries = queries if queries is None or name == "nearkin" else queries[:20]
        _time_once(build_index, case, rows[:warmup_row_count], warmup_queries, thread_count)
        pipe.send(None)
        while pipe.recv():
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = _read_memory_megabytes("VmRSS")
            runs = []
            while sum(build + query for build, query, _ in runs) < MIN_TIMING_SECONDS:
                *times, result = _time_once(build_index, case, rows, queries, thread_count)
                runs.append((*times, _read_memory_megabytes("VmHWM") - before))
            pipe.send(
                (
                    *np.median(runs, axis=0)[:2],
                    runs[0][2],
                    result if np.isscalar(result) else result[:2000],
                )
            )
        del rows, queries


def _compute_agreement(result, peer_result):
    if np.isscalar(result):
        return min(result, peer_result) / max(result, peer_result)
    return np.isclose(result, peer_result, rtol=1e-3, atol=1e-5).mean()


def _compare_libraries(case, case_index, pipes):
    rows, queries = case.load_arrays()
    runs = {name: [] for name in ("nearkin", *case.peers)}
    for name in runs:
        pipes[name].send((case_index, rows, queries))
        pipes[name].recv()

    def get_median_seconds(name):
        return statistics.median(build + query for build, query, *_ in runs[name])

    for repeat in range(REPEATS):
        for name in runs:
            if repeat and name != "nearkin":
                best_peer_seconds = min(map(get_median_seconds, case.peers))
                limit = min(MAX_REPEATED_SECONDS, MAX_REPEATED_RATIO * best_peer_seconds)
                if get_median_seconds(name) > limit:
                    continue
            time.sleep(0.12)  # lets the previous library's threads stop spinning
            pipes[name].send(True)
            runs[name].append(pipes[name].recv())
    for name in runs:
        pipes[name].send(False)
    fastest = min(case.peers, key=get_median_seconds)
    agreement = _compute_agreement(runs["nearkin"][0][3], runs[fastest][0][3])
    if agreement < 0.99:
        raise AssertionError(f"{case.name}: only {agreement:.1%} of {fastest}'s results match ours")
    build, query, megabytes = np.median([run[:3] for run in runs["nearkin"]], axis=0)
    return {
        "fit": build,
        "query": query,
        "megabytes": megabytes,
        "peer": fastest,
        "peer_megabytes": runs[fastest][0][2],
        "seconds": {name: get_median_seconds(name) for name in runs},
        "ratio": get_median_seconds(fastest) / get_median_seconds("nearkin"),
    }


def describe_case(case):
    details = [
        case.name,
        case.metric,
        *(f"p = {value}" if name == "p" else name for name, value in case.parameters.items()),
    ]
    details += [f"r = {case.radius}" if case.radius else f"k = {case.k:,}", case.dtype or "bool"]
    if case.algorithm != "auto":
        details.append(case.algorithm)
    if case.one_by_one:
        details.append("one at a time")
    return ", ".join(detail for detail in details if detail not in ("euclidean", "k = 10"))


def run_cases(case_indices, thread_count):
    """Yield the index and the result of each case."""
    limit_threads(thread_count)
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name in {"nearkin"}.union(*(CASES[case_index].peers for case_index in case_indices)):
        pipes[name], child_pipe = context.Pipe()
        context.Process(
            target=_run_worker, args=(name, thread_count, child_pipe), daemon=True
        ).start()
        child_pipe.close()
    for case_index in case_indices:
        yield case_index, _compare_libraries(CASES[case_index], case_index, pipes)
    for pipe in pipes.values():
        pipe.send(None)


def benchmark_section(title, core_count, one_thread=True):
    """Return the table for one section of the cases."""
    case_indices = [case_index for case_index, case in enumerate(CASES) if case.section == title]
    thread_counts = sorted({core_count, 1 if one_thread else core_count}, reverse=True)
    results = {
        thread_count: dict(run_cases(case_indices, thread_count)) for thread_count in thread_counts
    }
    header = ["Work", "Fit + query", "Fastest peer", "Peak MB, ours / peer's", "Target"]
    header += [
        "1 thread" if thread_count == 1 else f"{thread_count} threads"
        for thread_count in thread_counts
    ]
    rows = []
    for case_index in case_indices:
        case = CASES[case_index]
        result = results[core_count][case_index]
        rows.append(
            [
                describe_case(case),
                f"{format_seconds(result['fit'])} + {format_seconds(result['query'])}",
                f"{format_seconds(result['seconds'][result['peer']])} {result['peer']}",
                f"{max(result['megabytes'], 0):.0f} / {max(result['peer_megabytes'], 0):.0f}",
                f"{case.target:g}x",
                *(
                    format_speedup(results[thread_count][case_index]["ratio"], case.target)
                    for thread_count in thread_counts
                ),
            ]
        )
    return format_table(header, rows)
