"""The command line against its targets: whole processes, with a warm cache."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import nearkin
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import time_interleaved

_NEARKIN = (sys.executable, "-m", "nearkin.cli")

_PEER_FIT = """
import sys, joblib, pandas as pd
from sklearn import neighbors
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
table, target, path = sys.argv[1:]
frame = pd.read_csv(table)
numbers = make_column_selector(dtype_include="number")
columns = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
    (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["region", "plan"]),
)
knn = neighbors.KNeighborsClassifier if target == "outcome" else neighbors.KNeighborsRegressor
model = make_pipeline(columns, knn(15, weights="distance", n_jobs=-1))
joblib.dump(model.fit(frame.drop(columns=["id", target]), frame[target]), path)
"""

_PEER_PREDICT = """
import sys, joblib, pandas as pd
path, table, output = sys.argv[1:]
model, frame = joblib.load(path), pd.read_csv(table)
if hasattr(model, "predict_proba"):
    predictions = pd.DataFrame(model.predict_proba(frame), columns=model.classes_)
    predictions.insert(0, "prediction", model.classes_[predictions.to_numpy().argmax(axis=1)])
else:
    predictions = pd.DataFrame({"prediction": model.predict(frame)})
predictions.insert(0, "id", frame["id"])
predictions.to_csv(output, index=False)
"""

_PEER_NEIGHBORS = """
import sys, numpy as np, pandas as pd
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
table, output = sys.argv[1:]
frame = pd.read_csv(table)
ids = frame.pop("id").to_numpy()
if "lat" in frame:  # points on a sphere, which is several times as fast as metric="haversine"
    lat, lon = np.radians(frame[["lat", "lon"]].to_numpy().T)
    points = np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
else:
    numbers = frame.select_dtypes("number")
    scaled = StandardScaler().fit_transform(numbers.fillna(numbers.median()))
    missing = frame[["income"]].isna()
    points = np.hstack([scaled, missing, pd.get_dummies(frame[["region", "plan"]], dtype=float)])
distances, indices = NearestNeighbors(n_neighbors=5, n_jobs=-1).fit(points).kneighbors()
if "lat" in frame:
    distances = 2 * 6371.0088 * np.arcsin(distances / 2)
pairs = {"id": ids.repeat(5), "rank": np.tile(np.arange(1, 6), len(ids))}
pairs |= {"neighbor": ids[indices.ravel()], "distance": distances.ravel()}
pd.DataFrame(pairs).to_csv(output, index=False)
"""

# A child's peak RSS starts at its parent's, so a small intermediate process launches it.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def generate_customers(row_count, seed, target=None):
    """Generate an id, six measurements with a few missing values, two categories and a target."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((6, row_count))
    region = rng.integers(4, size=row_count)
    plan = rng.integers(3, size=row_count)
    signal = values[0] * values[1] + np.sin(2 * values[2]) + 0.7 * values[3] + 0.5 * plan
    signal += 0.3 * rng.standard_normal(row_count)
    measurements = (
        values * [[12], [300], [2], [40], [5], [1]] + [[45], [2000], [9], [0], [30], [0]]
    ).round(2)
    measurements[1, rng.random(row_count) < 0.03] = np.nan
    frame = pl.DataFrame(
        measurements, ["age", "income", "visits", "balance", "tenure", "score"], orient="col"
    )
    frame = frame.fill_nan(None).with_columns(
        id=pl.format("C{}-{}", pl.lit(seed), pl.int_range(row_count)),
        region=pl.Series(["north", "south", "east", "west"]).gather(region),
        plan=pl.Series(["basic", "plus", "premium"]).gather(plan),
    )
    if target == "outcome":
        classes = pl.Series(["leaves", "stays", "upgrades"])
        return frame.with_columns(outcome=classes.gather(np.digitize(signal, [0, 1])))
    return frame.with_columns(spend=(500 + 100 * signal).round(2)) if target else frame


def _run_command(*command):
    # Installed programs have their bytecode, whatever this shell's settings are.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, env=env).stdout


def _fit_models(directory, training_count, target):
    """Train both programs, and return the command that makes each predict."""
    training_path = Path(directory, "train.csv")
    our_model = Path(directory, "model.nearkin")
    peer_model = Path(directory, "model.joblib")
    generate_customers(training_count, 0, target).write_csv(training_path)
    _run_command(*_NEARKIN, "fit", training_path, "--target", target, "-o", our_model)
    _run_command(sys.executable, "-c", _PEER_FIT, training_path, target, peer_model)
    output = Path(directory, "predictions.csv")
    return (
        lambda path: (*_NEARKIN, "predict", our_model, path, "-o", output),
        lambda path: (sys.executable, "-c", _PEER_PREDICT, peer_model, path, output),
    )


def _write_queries(directory, row_count):
    path = Path(directory, f"{row_count}.csv")
    generate_customers(row_count, 1).write_csv(path)
    return path


def _format_duration(duration, limit):
    return highlight_miss(format_seconds(duration), duration <= limit)


def benchmark_latency(training_count=1500):
    (duration,) = time_interleaved(functools.partial(_run_command, *_NEARKIN, "--help"), repeats=9)
    table_rows = [["`nearkin --help`", _format_duration(duration, 0.3), format_seconds(0.3)]]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.csv")
        model = Path(directory, "model.nearkin")
        for target, task in (("outcome", "3 classes"), ("spend", "regression")):
            generate_customers(training_count, 0, target).write_csv(path)
            command = (*_NEARKIN, "fit", path, "--target", target, "-o", model)
            (duration,) = time_interleaved(functools.partial(_run_command, *command), repeats=3)
            name = f"`fit` with its held-out score, {training_count:,} rows, {task}"
            table_rows.append([name, _format_duration(duration, 6), format_seconds(6)])
    return format_table(["Command", "Time", "Target"], table_rows)


def benchmark_predict(large_query_count=1_000_000, training_counts=(1500, 3000, 20_000)):
    table_rows = []
    with tempfile.TemporaryDirectory() as directory:
        files = [
            (row_count, _write_queries(directory, row_count))
            for row_count in (100, large_query_count)
        ]
        for training_count in training_counts:
            for target, task in (("outcome", "3 classes"), ("spend", "regression")):
                commands = _fit_models(directory, training_count, target)
                for (row_count, path), target_ratio, repeats in zip(
                    files, (1, 3), (5, 1), strict=True
                ):
                    runs = [functools.partial(_run_command, *command(path)) for command in commands]
                    our_seconds, peer_seconds = time_interleaved(*runs, repeats=repeats)
                    times = [
                        format_seconds(our_seconds),
                        format_seconds(peer_seconds),
                        f"{target_ratio}x",
                        format_speedup(peer_seconds / our_seconds, target_ratio),
                    ]
                    table_rows.append([f"{training_count:,}, {task}", f"{row_count:,}", *times])
    header = ["Training rows", "Rows predicted", "nearkin", "pandas and scikit-learn"]
    return format_table([*header, "Target", "Ratio"], table_rows)


def benchmark_predict_memory(row_counts=(250_000, 1_000_000, 4_000_000)):
    unit = 1e6 if sys.platform == "darwin" else 1e6 / 1024  # ru_maxrss units per megabyte
    table_rows = []
    with tempfile.TemporaryDirectory() as directory:
        commands = _fit_models(directory, 1500, "outcome")
        for row_count in row_counts:
            path = _write_queries(directory, row_count)
            peaks = [
                int(_run_command(sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *command(path)))
                for command in commands
            ]
            table_rows.append([f"{row_count:,}", *(f"{peak / unit:.0f}" for peak in peaks)])
    return format_table(
        ["Rows predicted", "nearkin, peak MB", "pandas and scikit-learn"], table_rows
    )


def _generate_geo_points(row_count):
    rng = np.random.default_rng(0)
    centers = rng.uniform([-50, -170], [60, 170], (500, 2))[rng.integers(500, size=row_count)]
    degrees = (centers + rng.normal(0, 0.5, centers.shape)).round(5)
    return pl.DataFrame(degrees, ["lat", "lon"], orient="row").with_row_index("id")


def benchmark_neighbors(mixed_row_counts=(1000, 50_000), geo_point_count=200_000):
    """Each row's five nearest others, from one CSV file to another."""
    cases = [
        (f"{row_count:,} rows of numbers and categories", generate_customers(row_count, 0))
        for row_count in mixed_row_counts
    ]
    table_rows = []
    with tempfile.TemporaryDirectory() as directory:
        path, *outputs = (Path(directory, f"{name}.csv") for name in ("table", "ours", "theirs"))
        commands = (
            (*_NEARKIN, "neighbors", path, "--id", "id", "-o", outputs[0]),
            (sys.executable, "-c", _PEER_NEIGHBORS, path, outputs[1]),
        )
        for name, frame in [
            *cases,
            (f"{geo_point_count:,} places", _generate_geo_points(geo_point_count)),
        ]:
            frame.write_csv(path)
            runs = [functools.partial(_run_command, *command) for command in commands]
            our_seconds, peer_seconds = time_interleaved(*runs, repeats=3)
            our_neighbors, peer_neighbors = (pl.read_csv(output)["neighbor"] for output in outputs)
            assert (our_neighbors == peer_neighbors).mean() > 0.99, (
                "the two programs return different neighbors"
            )
            table_rows.append(
                [
                    name,
                    format_seconds(our_seconds),
                    format_seconds(peer_seconds),
                    format_speedup(peer_seconds / our_seconds, 2),
                ]
            )
    return format_table(["Table", "nearkin", "pandas and scikit-learn", "Ratio"], table_rows)


def benchmark_table_add(training_count=1_000_000):
    """In memory. Each side ends with a prediction, so that no work is deferred."""
    stored = generate_customers(training_count, 0, "outcome")
    query = generate_customers(1, 1)
    start = time.perf_counter()
    model = nearkin.TableModel.fit(stored, "outcome")
    model.predict(query)
    refit_seconds = time.perf_counter() - start
    batches = iter([generate_customers(100, seed, "outcome") for seed in range(2, 12)])
    (duration,) = time_interleaved(
        lambda: (model.add(next(batches)), model.predict(query)), repeats=9
    )
    name = f"`TableModel.add`, 100 rows to {training_count:,}"
    row = [
        name,
        format_seconds(duration),
        format_seconds(refit_seconds),
        "50x",
        format_speedup(refit_seconds / duration, 50),
    ]
    return format_table(["Work", "Adding", "Fitting afresh", "Target", "Ratio"], [row])
