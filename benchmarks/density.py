"""Kernel density estimation against scikit-learn, fit included."""

import numpy as np
from sklearn import neighbors

import nearkin
from benchmarks.report import format_seconds, format_speedup, format_table
from benchmarks.timing import time_call

ROW_COUNT = 20_000
PEER_QUERY_COUNT = 1000  # scikit-learn's time is linear in the queries, and scaled up to ROW_COUNT
TARGET = 10
CASES = [
    (3, {"bandwidth": 1.0}),
    (3, {"bandwidth": 0.25}),
    (3, {"bandwidth": 0.25, "rtol": 1e-4}),
    (3, {"bandwidth": 0.25, "atol": 1e-4}),
    (3, {"bandwidth": 0.25, "kernel": "exponential"}),
    (3, {"bandwidth": 0.25, "kernel": "epanechnikov"}),
    (3, {"bandwidth": 1.0, "kernel": "tophat"}),
    (20, {"bandwidth": 1.0}),
    (20, {"bandwidth": 0.5, "rtol": 1e-4}),
    (20, {"bandwidth": 4.0, "kernel": "epanechnikov"}),
]


def _time_case(feature_count, parameters):
    """Return the seconds of nearkin and of scikit-learn, after checking that they agree."""
    X, queries = np.random.default_rng(0).normal(size=(2, ROW_COUNT, feature_count))
    model = nearkin.KernelDensity(**parameters)
    model.fit(X).score_samples(queries[:PEER_QUERY_COUNT])  # compiles the kernels
    seconds, actual = time_call(lambda: model.fit(X).score_samples(queries))
    fit_seconds, peer = time_call(lambda: neighbors.KernelDensity(**parameters).fit(X))
    query_seconds, expected = time_call(lambda: peer.score_samples(queries[:PEER_QUERY_COUNT]))
    expected = np.exp(expected)
    np.testing.assert_allclose(
        np.exp(actual[:PEER_QUERY_COUNT]),
        expected,
        rtol=2 * model.rtol + 1e-9,
        atol=2 * model.atol + 1e-6 * expected.max(),  # scikit-learn's rounding error
    )
    return seconds, fit_seconds + query_seconds * ROW_COUNT / PEER_QUERY_COUNT


def benchmark_kernel_density():
    table_rows = []
    for feature_count, parameters in CASES:
        seconds, peer_seconds = _time_case(feature_count, parameters)
        table_rows.append(
            [
                f"{ROW_COUNT:,} x {feature_count}",
                ", ".join(f"`{name}={value!r}`" for name, value in parameters.items()),
                format_seconds(seconds),
                format_seconds(peer_seconds),
                format_speedup(peer_seconds / seconds, TARGET),
            ]
        )
    return format_table(["Rows", "Parameters", "nearkin", "scikit-learn", "Speed-up"], table_rows)
