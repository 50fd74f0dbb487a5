"""The automatic model's error and fit time against default CatBoost, and NCA against scikit-learn.

The recipe was fixed on the development tables before the held-out ones were run. Set
NEARKIN_BENCH_PMLB to a directory with `PMLB_TABLES`, each as NAME.tsv.gz with any prefix.
"""

import json
import multiprocessing
import os
import re
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets, neighbors

import nearkin
from benchmarks.accuracy import create_auto_model
from benchmarks.data import CACHE_DIRECTORY, load_r_table
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import time_call, time_interleaved

PMLB_URL = "https://github.com/EpistasisLab/pmlb"
PMLB_DIRECTORY = Path(os.environ.get("NEARKIN_BENCH_PMLB", CACHE_DIRECTORY / "pmlb"))
MAX_ROWS = 16_000
TRAINING_FRACTION = 0.75
MAX_TIME_RATIO = 0.5
NCA_SPEEDUP_TARGET = 3


class Table(NamedTuple):
    is_classification: bool
    is_held_out: bool = False
    r_package: str | None = None
    target: str = "target"


PMLB_TABLES = {
    "ann-thyroid": Table(True),
    "churn": Table(True),
    "krkopt": Table(True),
    "magic": Table(True),
    "pendigits": Table(True),
    "phoneme": Table(True),
    "197_cpu_act": Table(False),
    "201_pol": Table(False),
    "503_wind": Table(False),
    "537_houses": Table(False),
    "adult": Table(True, True),
    "coil2000": Table(True, True),
    "page-blocks": Table(True, True),
    "wine-quality-white": Table(True, True),
    "218_house_8L": Table(False, True),
}
MIXED_TABLES = {
    "ames": Table(False, False, "modeldata", "Sale_Price"),
    "credit_data": Table(True, False, "modeldata", "Status"),
    "hpc_data": Table(True, False, "modeldata", "class"),
    "wa_churn": Table(True, False, "modeldata", "churn"),
    "CPS1988": Table(False, False, "aer", "wage"),
    "CollegeDistance": Table(False, False, "aer", "score"),
    "stackoverflow": Table(False, True, "modeldata", "Salary"),
    "HealthInsurance": Table(True, True, "aer", "insurance"),
    "Chile": Table(True, True, "cardata", "vote"),
}
TABLES = PMLB_TABLES | MIXED_TABLES


class Result(NamedTuple):
    error: float
    """The RMSE, or the root of the Brier score."""
    cpu_seconds: float


def load_split(name):
    """Return the training features and targets, and then the test features and targets."""
    table = TABLES[name]
    if table.r_package:
        frame = load_r_table(table.r_package, name).rename(columns=str)
    else:
        pattern = f"*{name.replace('-', '[-_]')}.tsv.gz"
        path = next(PMLB_DIRECTORY.glob(pattern), None)
        if path is None:
            raise FileNotFoundError(
                f"{PMLB_DIRECTORY} has no {name}.tsv.gz. Download it from {PMLB_URL}, or set "
                "NEARKIN_BENCH_PMLB."
            )
        frame = pd.read_csv(path, sep="\t")
    frame = frame[frame[table.target].notna()]
    frame = frame.sample(min(len(frame), MAX_ROWS), random_state=0).reset_index(drop=True)
    y = frame.pop(table.target)
    y = y.astype(str).to_numpy(str) if table.is_classification else y.to_numpy(float)
    training_count = int(TRAINING_FRACTION * len(y))
    return frame[:training_count], y[:training_count], frame[training_count:], y[training_count:]


def evaluate_model(model, X_train, y_train, X_test, y_test):
    start = time.process_time()
    model.fit(X_train, y_train)
    cpu_seconds = time.process_time() - start
    if hasattr(model, "predict_proba"):
        residuals = model.predict_proba(X_test) - (y_test[:, None] == model.classes_)
    else:
        residuals = model.predict(X_test) - y_test
    return Result(float(np.sqrt((residuals**2).sum() / len(y_test))), cpu_seconds)


def evaluate_catboost(name):
    """Return the result of default CatBoost on one thread, which is cached for each version."""
    path = CACHE_DIRECTORY / f"catboost-{version('catboost')}" / f"{name}.json"
    if not path.exists():
        import catboost

        X_train, y_train, X_test, y_test = load_split(name)
        categories = list(X_train.select_dtypes(exclude="number"))

        def convert_columns(frame):
            text = {column: frame[column].astype(object).map(str) for column in categories}
            return frame.drop(columns=categories).astype(float).assign(**text)

        is_classification = TABLES[name].is_classification
        model = (catboost.CatBoostClassifier if is_classification else catboost.CatBoostRegressor)(
            cat_features=categories, thread_count=1, verbose=False, allow_writing_files=False
        )
        result = evaluate_model(
            model, convert_columns(X_train), y_train, convert_columns(X_test), y_test
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return Result(*json.loads(path.read_text()))


def evaluate_auto_model(name):
    model = create_auto_model(TABLES[name].is_classification).set_params(n_jobs=1)
    return evaluate_model(model, *load_split(name))


def benchmark_against_catboost(tables, max_mean_ratio, max_table_ratio=np.inf):
    X, y = generate_classes(2000)
    for is_classification in (True, False):  # compiles or loads the kernels
        create_auto_model(is_classification).fit(X, y)
    table_rows = []
    ratios = {}

    def append_mean(label, names, error_limit=np.inf, time_limit=np.inf):
        error_ratio, time_ratio = np.exp(np.log([ratios[name] for name in names]).mean(axis=0))
        error_cell = highlight_miss(f"{error_ratio:.3f}", error_ratio <= error_limit)
        time_cell = highlight_miss(f"{time_ratio:.2f}", time_ratio <= time_limit)
        table_rows.append([f"*Geometric mean, {label}*", "", "", error_cell, "", "", time_cell])

    for label, is_held_out in (("development", False), ("held out", True)):
        names = [name for name, table in tables.items() if table.is_held_out == is_held_out]
        for name in names:
            peer = evaluate_catboost(name)
            result = evaluate_auto_model(name)
            error_ratio, time_ratio = ratios[name] = np.divide(result, peer)
            table_rows.append(
                [
                    name,
                    "{:,} x {}".format(*load_split(name)[0].shape),
                    f"{float(f'{peer.error:.3g}'):,g}",
                    highlight_miss(f"{error_ratio:.3f}", error_ratio <= max_table_ratio),
                    format_seconds(peer.cpu_seconds),
                    format_seconds(result.cpu_seconds),
                    f"{time_ratio:.2f}",
                ]
            )
        append_mean(label, names)
    append_mean("all", tables, max_mean_ratio, MAX_TIME_RATIO)
    header = ["Table", "Training size", "CatBoost's error", "Error ratio"]
    return format_table([*header, "CatBoost's CPU time", "Ours", "Time ratio"], table_rows)


benchmark_pmlb = partial(benchmark_against_catboost, PMLB_TABLES, 0.94)
benchmark_mixed = partial(benchmark_against_catboost, MIXED_TABLES, 0.97, 1.05)


def generate_classes(row_count):
    return datasets.make_classification(row_count, 27, n_informative=8, n_classes=3, random_state=0)


def measure_large_nca_fit():
    """Return the seconds and the process's peak megabytes for one iteration on 100,000 rows."""
    model = nearkin.NeighborhoodComponentsAnalysis(max_iter=1)
    seconds, _ = time_call(partial(model.fit, *generate_classes(100_000)))
    peak_kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return seconds, int(peak_kibibytes) * 1024 / 1e6


def benchmark_nca():
    X, y = generate_classes(5000)
    fits = [
        partial(library.NeighborhoodComponentsAnalysis(max_iter=10).fit, X, y)
        for library in (nearkin, neighbors)
    ]
    seconds = time_interleaved(*fits, repeats=3, pause=0.2)
    speedup = format_speedup(seconds[1] / seconds[0], NCA_SPEEDUP_TARGET)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        large_seconds, megabytes = pool.apply(measure_large_nca_fit)
    memory = highlight_miss(f"{megabytes:.0f} MB", megabytes <= 1000)
    return format_table(
        ["Work", "nearkin", "scikit-learn", "Target", "Result"],
        [
            ["5,000 x 27, 10 iterations", *map(format_seconds, seconds), "3x", speedup],
            ["100,000 x 27, 1 iteration", format_seconds(large_seconds), "", "1 GB", memory],
        ],
    )
