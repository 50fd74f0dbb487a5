"""Dask against the threaded engine, and a projection to a billion rows."""

import math
from functools import partial

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

import nearkin
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import time_call, time_interleaved

K = 10
PROJECTED_ROWS = 10**9
PROJECTED_CORES = 1024
PROJECTED_QUERIES = 10**6


def _create_client(worker_count):
    return Client(
        n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )


def _generate_gaussian(row_count, feature_count, block_count, seed):
    rng = da.random.default_rng(seed)
    return rng.standard_normal(
        (row_count, feature_count),
        dtype=np.float32,
        chunks=(math.ceil(row_count / block_count), -1),
    )


def _search_with_threads(rows, queries):
    model = nearkin.NearestNeighbors(n_neighbors=K, n_jobs=2).fit(rows)
    return model.kneighbors(queries, return_distance=False)


def _search_with_dask(rows, queries):
    model = nearkin.distributed.NearestNeighbors(n_neighbors=K).fit(rows)
    return model.kneighbors(queries, return_distance=False).compute()


def _estimate_query_count(duration, rows):
    """Return a query count that takes the threaded engine somewhat over `duration` seconds."""
    query_count = 1000
    elapsed = 0
    while elapsed < duration / 4:
        query_count *= 2
        queries = _generate_gaussian(query_count, rows.shape[1], 1, seed=1).compute()
        (elapsed,) = time_interleaved(partial(_search_with_threads, rows, queries), repeats=1)
    return int(1.4 * query_count * duration / elapsed)


def benchmark_scaling(shapes=((500_000, 128), (100_000, 128)), duration=10, repeats=3):
    """Fit and search. The second shape is small enough to be broadcast."""
    table_rows = []
    for row_count, feature_count in shapes:
        rows = _generate_gaussian(row_count, feature_count, 8, seed=0)
        local_rows = rows.compute()
        queries = _generate_gaussian(
            _estimate_query_count(duration, local_rows), feature_count, 8, seed=1
        )
        threaded_search = partial(_search_with_threads, local_rows, queries.compute())
        runs = [time_call(threaded_search) for _ in range(repeats)]
        threaded_seconds = np.median([run[0] for run in runs])
        expected = runs[0][1]
        dask_seconds = []
        for worker_count in (1, 2):
            with _create_client(worker_count):
                inputs = dask.persist(rows, queries)
                wait(inputs)
                _search_with_dask(inputs[0], inputs[1][:4000])  # loads the compiled code
                runs = [time_call(partial(_search_with_dask, *inputs)) for _ in range(repeats)]
            assert np.array_equal(runs[0][1], expected)
            dask_seconds.append(np.median([run[0] for run in runs]))
        overhead = f"{dask_seconds[1] / threaded_seconds - 1:+.0%}"
        table_rows.append(
            [
                f"{row_count:,} x {feature_count}, {len(queries):,} queries",
                *map(format_seconds, (*dask_seconds, threaded_seconds)),
                format_speedup(dask_seconds[0] / dask_seconds[1], 1.7),
                highlight_miss(overhead, dask_seconds[1] < 1.25 * threaded_seconds),
            ]
        )
    header = ["Work", "1 worker", "2 workers", "2 threads, no Dask"]
    return format_table(
        [*header, "Speed-up (target 1.7x)", "Over the threads (target +25%)"], table_rows
    )


def _measure_task_overhead(client):
    """Return Dask's overhead in seconds per (shard, query batch) task."""
    model = nearkin.distributed.NearestNeighbors(n_neighbors=1).fit(np.eye(16), n_shards=16)
    queries = da.ones((64, 16), chunks=(1, 16))
    (elapsed,) = time_interleaved(lambda: model.kneighbors(queries)[1].compute(), repeats=3)
    return elapsed / (16 * 64)


def project_billion_rows(shard_values=2**26, query_count=10_000):
    """One shard of the default size is measured, on one thread. The rest is extrapolated."""
    with _create_client(1) as client:
        task_seconds = _measure_task_overhead(client)
    table_rows = []
    for feature_count in (3, 128, 768):
        rows = _generate_gaussian(shard_values // feature_count, feature_count, 1, seed=0).compute()
        queries = _generate_gaussian(
            query_count * (30 if feature_count == 3 else 1), feature_count, 1, seed=1
        ).compute()
        model = nearkin.NearestNeighbors(n_neighbors=K, n_jobs=1)
        model.fit(rows[:20_000]).kneighbors(queries[:2000])  # loads the compiled code
        total_seconds, _ = time_call(lambda: model.fit(rows).kneighbors(queries))  # noqa: B023
        (search_seconds,) = time_interleaved(partial(model.kneighbors, queries), repeats=1)
        shard_count = math.ceil(PROJECTED_ROWS / len(rows))
        queries_per_second = len(queries) / search_seconds
        batch_count = math.ceil(PROJECTED_QUERIES / min(2**25 // (4 * feature_count), 2**20 // K))
        build_seconds = max(total_seconds - search_seconds, 0)
        core_seconds = shard_count * (build_seconds + PROJECTED_QUERIES / queries_per_second)
        table_rows.append(
            [
                f"{len(rows):,} x {feature_count}",
                format_seconds(build_seconds),
                f"{queries_per_second:,.0f}",
                f"{shard_count:,}",
                f"{PROJECTED_ROWS * feature_count * 4 / 1e9:,.0f} GB",
                f"{core_seconds / 3600:,.2f}",
                format_seconds(
                    shard_count
                    * (build_seconds + PROJECTED_QUERIES / queries_per_second)
                    / PROJECTED_CORES
                ),
                format_seconds(shard_count * batch_count * task_seconds),
            ]
        )
    measured = ["Shard", "Build", "Queries a second"]
    projected = ["Shards", "Rows", "Core-hours", f"On {PROJECTED_CORES:,} cores", "Scheduling"]
    header = [*measured, *(f"{name} (projected)" for name in projected)]
    return (
        f"**A projection, not a measurement**, for {PROJECTED_QUERIES:,} exact queries "
        f"(k = {K}) on a billion float32 Gaussian rows. It leaves out reading the rows and "
        "the network. "
        f"A task took {format_seconds(task_seconds)}.\n\n{format_table(header, table_rows)}"
    )
