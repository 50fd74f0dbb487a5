"""Fit plus predict through the classifier and the regressor, on several kinds of X and y."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn import neighbors

import nearkin
from benchmarks.cases import generate_gaussian
from benchmarks.report import format_seconds, format_speedup, format_table
from benchmarks.timing import time_interleaved

CLASSIFIER = "KNeighborsClassifier"
REGRESSOR = "KNeighborsRegressor"


def _generate_workloads():
    """Yield each table row's name, estimator, method, X, y, queries and parameters."""
    rng = np.random.default_rng(0)
    X, queries = generate_gaussian(20_000, 23, 2000)
    many_classes = rng.integers(1000, size=len(X))
    few_classes = rng.integers(3, size=len(X))
    frames = [pd.DataFrame(values).add_prefix("x") for values in (X, queries)]
    yield "1,000 classes, probabilities", CLASSIFIER, "predict_proba", X, many_classes, queries, {}
    yield (
        "1,000 classes named by text",
        CLASSIFIER,
        "predict",
        X,
        many_classes.astype(str),
        queries,
        {},
    )
    outputs = rng.integers(2, size=(len(X), 50))
    yield "50 outputs", CLASSIFIER, "predict", X, outputs, queries, {}
    yield "pandas frames", CLASSIFIER, "predict", frames[0], pd.Series(few_classes), frames[1], {}
    yield "20 queries, float labels", CLASSIFIER, "predict", X, few_classes * 1.0, queries[:20], {}
    yield (
        "150 x 4, 50 queries",
        CLASSIFIER,
        "predict",
        X[:150, :4],
        few_classes[:150],
        queries[:50, :4],
        {},
    )
    large_k_params = {"n_neighbors": 1000, "weights": "distance"}
    yield (
        "Regression, k = 1,000, weights 1/d",
        REGRESSOR,
        "predict",
        X,
        X[:, 0],
        queries,
        large_k_params,
    )
    rows_1d, queries_1d = generate_gaussian(50_000, 1, 1_000_000)
    yield (
        "50,000 x 1, a million queries",
        REGRESSOR,
        "predict",
        rows_1d,
        rows_1d[:, 0],
        queries_1d,
        {},
    )


def _fit_and_predict(estimator_class, n_jobs, method, X, y, queries, parameters):
    return getattr(estimator_class(n_jobs=n_jobs, **parameters).fit(X, y), method)(queries)


def benchmark_predict():
    from sklearnex import neighbors as intelex

    # scikit-learn's trees need n_jobs for large jobs, and are slowed by it on small ones.
    contenders = [(nearkin, None), (neighbors, None), (neighbors, -1), (intelex, -1)]
    table_rows = []
    peers = ("sklearn", "sklearn", "intelex")
    for name, estimator, *workload in _generate_workloads():
        runs = [
            partial(_fit_and_predict, getattr(library, estimator), n_jobs, *workload)
            for library, n_jobs in contenders
        ]
        with warnings.catch_warnings(action="ignore"):
            expected = runs[1]()
            compare = np.isclose if expected.dtype.kind == "f" else np.equal
            assert compare(runs[0](), expected).mean() > 0.99, name
            our_seconds, *peer_timings = time_interleaved(*runs, repeats=3, pause=0.12)
        peer_seconds, peer = min(zip(peer_timings, peers, strict=True))
        table_rows.append(
            [
                name,
                format_seconds(our_seconds),
                f"{format_seconds(peer_seconds)} {peer}",
                format_speedup(peer_seconds / our_seconds, 1),
            ]
        )
    return format_table(
        [
            "20,000 x 23, 2,000 queries, or as stated",
            "nearkin",
            "Fastest peer",
            "Ratio (target 1x)",
        ],
        table_rows,
    )
