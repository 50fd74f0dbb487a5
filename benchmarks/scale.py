"""Updates, model files and out-of-core search."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import joblib
import numpy as np

import nearkin
from benchmarks.report import format_seconds, format_speedup, format_table
from benchmarks.timing import time_interleaved


def _generate_labeled_rows(row_count, feature_count):
    rng = np.random.default_rng(0)
    return rng.standard_normal((row_count, feature_count), np.float32), rng.integers(
        10, size=row_count
    )


def _measure_mean_seconds(update, batches):
    """Use the mean, not the median, so that the occasional merge counts."""
    start = time.perf_counter()
    for batch in batches:
        update(batch)
    return (time.perf_counter() - start) / len(batches)


def benchmark_updates(row_count=1_000_000):
    table_rows = []
    for feature_count, algorithm in [(3, "auto"), (3, "kd_tree"), (16, "auto"), (128, "auto")]:
        X, y = _generate_labeled_rows(row_count, feature_count)
        model = nearkin.KNeighborsClassifier(algorithm=algorithm)
        (refit_seconds,) = time_interleaved(partial(model.fit, X, y))
        batches = (
            np.random.default_rng(1).permutation(row_count)[: row_count // 50].reshape(-1, 100)
        )
        added = [(X[batch], y[batch]) for batch in batches]
        add_seconds = _measure_mean_seconds(lambda batch, model=model: model.add(*batch), added)
        remove_seconds = _measure_mean_seconds(model.remove, batches)
        name = f"{row_count:,} x {feature_count}, {algorithm}"
        table_rows.append(
            [
                name,
                *map(format_seconds, (refit_seconds, add_seconds, remove_seconds)),
                format_speedup(refit_seconds / add_seconds, 50),
            ]
        )
    return format_table(
        ["Classifier", "Refit", "Add 100", "Remove 100", "Refit / add (target 50x)"], table_rows
    )


def benchmark_model_file(row_count=1_000_000):
    table_rows = []
    for feature_count in (16, 128):
        model = nearkin.KNeighborsClassifier().fit(
            *_generate_labeled_rows(row_count, feature_count)
        )
        with tempfile.TemporaryDirectory() as directory:
            model_path = Path(directory, "model.nearkin")
            joblib_path = Path(directory, "model.joblib")
            times = time_interleaved(
                partial(nearkin.save, model, model_path),
                partial(nearkin.load, model_path),
                partial(nearkin.load, model_path, mmap=True),
                partial(joblib.dump, model, joblib_path),
                partial(joblib.load, joblib_path),
                repeats=3,
            )
            size = f"{model_path.stat().st_size / 1e6:.0f}"
        table_rows.append([f"{row_count:,} x {feature_count}", size, *map(format_seconds, times)])
    header = ["Classifier", "MB", "save", "load", "load, mapped", "joblib.dump", "joblib.load"]
    return format_table(header, table_rows)


_PREDICT = """
import json, resource, sys, time, zlib
source, limit, query_count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if limit:
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
import numpy as np
import nearkin as nk
X = nk.DiskRows(source) if limit else np.load(source)
y = np.arange(len(X)) % 10
queries = np.random.default_rng(1).standard_normal((query_count, X.shape[1]), np.float32)
nk.KNeighborsClassifier(10).fit(X[:20_000], y[:20_000]).predict(queries[:500])
start = time.perf_counter()
predictions = nk.KNeighborsClassifier(10).fit(X, y).predict(queries)
print(json.dumps([time.perf_counter() - start, zlib.crc32(predictions)]))
"""


def _write_rows(directory, row_count, feature_count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    shape = (row_count, feature_count)
    rows = np.lib.format.open_memmap(directory / "rows.npy", "w+", np.float32, shape)
    (directory / "parquet").mkdir()
    for file_index, part in enumerate(np.array_split(rows, 8)):
        rng.standard_normal(dtype=np.float32, out=part)
        vectors = pa.FixedSizeListArray.from_arrays(part.ravel(), feature_count)
        pq.write_table(
            pa.table({"vector": vectors}), directory / f"parquet/part.{file_index}.parquet"
        )
    rows.flush()


def benchmark_out_of_core(limit=2**30, size_ratio=4, feature_count=256, query_counts=(100, 5000)):
    """Fit and predict in a process whose private memory is limited (Linux), against no limit."""

    def measure_predict(source, memory_limit, query_count):
        command = [sys.executable, "-c", _PREDICT, source, str(memory_limit), str(query_count)]
        times, checksums = zip(
            *(json.loads(subprocess.check_output(command)) for _ in range(3)), strict=True
        )
        return statistics.median(times), set(checksums)

    row_count = int(size_ratio * limit / 4 / feature_count)
    table_rows = []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _write_rows(directory, row_count, feature_count)
        for query_count in query_counts:
            in_memory, expected = measure_predict(directory / "rows.npy", 0, query_count)
            for file_format, source in ((".npy", "rows.npy"), ("Parquet", "parquet")):
                streamed, checksums = measure_predict(directory / source, limit, query_count)
                assert checksums == expected, "the predictions differ"
                speed = format_speedup(in_memory / streamed, 0.7)
                table_rows.append(
                    [
                        file_format,
                        f"{query_count:,}",
                        *map(format_seconds, (in_memory, streamed)),
                        speed,
                    ]
                )
    description = (
        f"{row_count:,} x {feature_count} float32, {size_ratio}x the limit of {limit / 2**30:g} GiB"
    )
    return format_table(
        [description, "Queries", "In memory", "Streamed", "Speed (target 0.70x)"], table_rows
    )
