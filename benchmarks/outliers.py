"""Outlier factors and imputation against scikit-learn, intelex and faiss-imputer, fit included."""

import subprocess
import sys
import time
from functools import partial

import numpy as np
from sklearn import impute, neighbors

import nearkin
from benchmarks.report import format_seconds, format_speedup, format_table, highlight_miss
from benchmarks.timing import time_call, time_interleaved

OUTLIER_SHAPES = [(50_000, 27), (1_000_000, 3)]
OUTLIER_TARGET = 5
IMPUTED_SHAPE = (10_000, 27)
LARGE_ROW_COUNT = 200_000
MEMORY_LIMIT_MEGABYTES = 1000
PAUSE_SECONDS = 0.2  # lets the previous library's threads stop spinning

_LARGE_IMPUTATION_SCRIPT = """
import re, sys, time
from pathlib import Path
import nearkin
from benchmarks.outliers import generate_incomplete_rows
X = generate_incomplete_rows(*map(int, sys.argv[1:]))
start = time.perf_counter()
nearkin.KNNImputer().fit_transform(X)
peak_kibibytes = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(time.perf_counter() - start, int(peak_kibibytes) * 1024 / 1e6)
"""


def generate_incomplete_rows(row_count, feature_count):
    """Return normally distributed rows, with 10% of their values missing at random."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    X[rng.random(X.shape) < 0.1] = np.nan
    return X


def _compute_factors(library, X):
    return library.LocalOutlierFactor(n_jobs=-1).fit(X).negative_outlier_factor_


def benchmark_outlier_factor():
    from sklearnex import neighbors as intelex

    table_rows = []
    for shape in OUTLIER_SHAPES:
        X = np.random.default_rng(0).normal(size=shape)
        actual = _compute_factors(nearkin, X)
        [seconds] = time_interleaved(partial(_compute_factors, nearkin, X), repeats=3)
        peer_timings = []
        for library in (neighbors, intelex):
            _compute_factors(library, X[:1000])
            time.sleep(PAUSE_SECONDS)
            peer_seconds, expected = time_call(partial(_compute_factors, library, X))
            np.testing.assert_allclose(actual, expected, rtol=1e-6)
            peer_timings.append(peer_seconds)
        table_rows.append(
            [
                f"{shape[0]:,} x {shape[1]}",
                *map(format_seconds, [seconds, *peer_timings]),
                format_speedup(min(peer_timings) / seconds, OUTLIER_TARGET),
            ]
        )
    header = ["Rows", "nearkin", "scikit-learn", "intelex", f"Speed-up (target {OUTLIER_TARGET}x)"]
    return format_table(header, table_rows)


def benchmark_imputation():
    from faiss_imputer import FaissImputer

    X = generate_incomplete_rows(*IMPUTED_SHAPE)
    run = partial(nearkin.KNNImputer().fit_transform, X)
    peers = [
        ("scikit-learn", impute.KNNImputer(), 20, True),
        ("faiss-imputer, all rows as donors", FaissImputer(5, donor_policy="available"), 5, True),
        ("faiss-imputer, complete rows only", FaissImputer(5), 5, False),
    ]
    table_rows = []
    for name, peer, target, has_same_donors in peers:
        if has_same_donors:
            np.testing.assert_allclose(run()[:200], peer.fit(X).transform(X[:200]), atol=1e-6)
        seconds, peer_seconds = time_interleaved(
            run, partial(peer.fit_transform, X), repeats=3, pause=PAUSE_SECONDS
        )
        speedup = format_speedup(peer_seconds / seconds, target)
        table_rows.append(
            [name, *map(format_seconds, (seconds, peer_seconds)), speedup, f"{target}x"]
        )
    return format_table(["Peer", "nearkin", "Peer's time", "Speed-up", "Target"], table_rows)


def benchmark_imputation_memory():
    shape = (LARGE_ROW_COUNT, IMPUTED_SHAPE[1])
    command = [sys.executable, "-c", _LARGE_IMPUTATION_SCRIPT, *map(str, shape)]
    seconds, megabytes = map(float, subprocess.check_output(command, text=True).split())
    row = [
        f"{shape[0]:,} x {shape[1]}",
        format_seconds(seconds),
        highlight_miss(f"{megabytes:.0f}", megabytes <= MEMORY_LIMIT_MEGABYTES),
    ]
    return format_table(["Rows", "Time", "Peak MB of the process (target 1,000)"], [row])
