"""Workloads for the microkernels of each built-in metric."""

import contextlib
from typing import Any

import numpy as np
from scipy import sparse

from nearkin.indexes import BallTree, BruteForce, KDTree
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.metrics import Metric, resolve_metric
from nearkin.precompilation.workloads.data import FLOAT_DTYPES, generate_rows
from nearkin.precompilation.workloads.searches import create_vectors, run_scans, run_searchers
from nearkin.utils.arrays import NATIVE_DTYPES, Array

_ROW_COUNT = 200
_WIDE_FEATURE_COUNT = 16  # too many to unroll


def _run_trees(metric: Metric, rows: Array) -> None:
    for tree_class in (KDTree, BallTree):
        with contextlib.suppress(ValueError):  # the tree does not support the metric
            tree_class(rows, metric=metric).query(rows[:2])


def _search_with_metric(name: str, is_weighted: bool = False, **parameters: Any) -> None:
    """Search wide rows of every dtype, and float rows of each unrolled feature count."""

    def create_metric(rows: Array) -> Metric:
        weights = {"w": np.ones(rows.shape[1])} if is_weighted else {}
        return resolve_metric(name, parameters | weights, rows)

    wide_rows = generate_rows(_ROW_COUNT, _WIDE_FEATURE_COUNT)
    metric = create_metric(wide_rows)
    _run_trees(metric, wide_rows)
    for dtype in NATIVE_DTYPES:
        run_scans(create_vectors(metric, generate_rows(_ROW_COUNT, _WIDE_FEATURE_COUNT, dtype)))
    for dtype in FLOAT_DTYPES:
        if metric.supports_sparse:
            run_scans(create_vectors(metric, sparse.csr_array(wide_rows, dtype=dtype)))
    for feature_count in range(1, metric.max_unrolled_features + 1):
        rows = generate_rows(_ROW_COUNT, feature_count)
        metric = create_metric(rows)
        _run_trees(metric, rows)
        for dtype in FLOAT_DTYPES:
            run_searchers([FlatScan(create_vectors(metric, rows.astype(dtype)))])


def _search_with_metrics(*names: str) -> None:
    for name in names:
        _search_with_metric(name)


def search_with_norms() -> None:
    _search_with_metrics("euclidean", "manhattan", "chebyshev", "sqeuclidean")


def search_with_powers() -> None:
    for p in (3, 4, 1.5):  # all fractional powers share their code
        _search_with_metric("minkowski", p=p)


def search_with_scaled_norms() -> None:
    _search_with_metrics("seuclidean", "mahalanobis")
    for p in (1, 2):
        _search_with_metric("minkowski", is_weighted=True, p=p)


def search_with_angular_metrics() -> None:
    _search_with_metrics("cosine", "correlation", "inner_product")
    rows = generate_rows(_ROW_COUNT, 2)
    metric = resolve_metric("haversine", {}, rows)
    run_scans(create_vectors(metric, rows))
    _run_trees(metric, rows)


def search_with_count_metrics() -> None:
    _search_with_metrics("braycurtis", "canberra", "hamming")
    for feature_count in (8, 32, 128, 512):
        rows = generate_rows(_ROW_COUNT, feature_count, np.uint8)
        metric = resolve_metric("bit_hamming", {}, rows)
        run_scans(create_vectors(metric, rows))
        _run_trees(metric, rows)


def search_with_boolean_metrics() -> None:
    rows = generate_rows(_ROW_COUNT, 512, np.uint8)  # long rows are counted in chunks
    for name in ("dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"):
        _search_with_metric(name)
        run_scans(create_vectors(resolve_metric(name, {}, rows), rows))


def search_with_missing_values() -> None:
    _search_with_metrics("gower", "nan_euclidean")
    rows = generate_rows(10, _WIDE_FEATURE_COUNT)
    BruteForce(rows, metric=lambda a, b: 0.0).query(rows)
