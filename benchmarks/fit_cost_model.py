"""Fit the exact searchers' cost coefficients to this machine.

    python -m benchmarks.fit_cost_model [--rows N ...] [--features N ...] [--k N ...] [--repeats N]

It times each searcher on a grid of shapes, on one thread, and prints the fitted coefficients beside
the current ones in `nearkin.indexes.planner.cost_model`. It changes no file. Run it on an idle
machine.

Each cost formula is linear in one group of coefficients. So evaluating it with one coefficient at 1
and the others at 0 gives a column of the design matrix, and no formula is repeated here. The fit
minimizes the relative error by non-negative least squares. Cache sizes, priors and the costs of
planning itself are not fitted.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.dot_product import plan_quantized_scans, select_dot_microkernel
from nearkin.indexes.searchers.flat_scan import FlatScan, should_filter, should_transpose
from nearkin.indexes.searchers.inverted import InvertedIndex
from nearkin.indexes.searchers.trees import TreeSearcher
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.dot_microkernels import WordDot
from nearkin.metrics.minkowski import Euclidean

METRIC = Euclidean()
SMALL_BATCH_SIZE = 8  # too few queries to transpose the rows
BATCH_SIZE = 80
LEAF_SIZE = 64
SPARSE_COLUMN_COUNT = 2000
RNG = np.random.default_rng(0)


class Coefficient(NamedTuple):
    """A constant of `cost_model`, or the entry `key` of one of its tables."""

    name: str
    key: type | None = None

    def __str__(self):
        return self.name if self.key is None else f"{self.name}[{self.key.__name__}]"

    def get_value(self):
        value = getattr(cost_model, self.name)
        return value if self.key is None else value[self.key]

    def set_value(self, value):
        if self.key is None:
            setattr(cost_model, self.name, value)
        else:
            getattr(cost_model, self.name)[self.key] = value


class Measurement(NamedTuple):
    nanoseconds: float
    predict: Callable[[], float]
    """Evaluates the cost model with its coefficients at the time of the call."""


def assign_coefficients(coefficients, values):
    for coefficient, value in zip(coefficients, values, strict=True):
        coefficient.set_value(float(value))


def predict_costs(measurements):
    return np.array([measurement.predict() for measurement in measurements])


def fit_coefficients(coefficients, measurements):
    """Return the fitted values, with NaN for a coefficient that no measurement depends on."""
    current_values = [coefficient.get_value() for coefficient in coefficients]
    predictions = []
    for values in (np.zeros(len(coefficients)), *np.eye(len(coefficients))):
        assign_coefficients(coefficients, values)
        predictions.append(predict_costs(measurements))
    assign_coefficients(coefficients, current_values)
    intercepts, *columns = predictions
    observed = np.array([measurement.nanoseconds for measurement in measurements])
    design = (np.array(columns) - intercepts).T / observed[:, None]
    column_norms = np.linalg.norm(design, axis=0)
    is_used = column_norms > 0
    solution, _ = nnls(design[:, is_used] / column_norms[is_used], 1 - intercepts / observed)
    fitted_values = np.full(len(coefficients), np.nan)
    fitted_values[is_used] = solution / column_norms[is_used]
    return fitted_values


def measure_nanoseconds(function, repeat_count):
    """Return the minimum CPU time of `function()`, after a call that compiles it."""
    function()
    durations = []
    for _ in range(repeat_count):
        start = time.thread_time_ns()
        function()
        durations.append(time.thread_time_ns() - start)
    return min(durations)


def generate_dense_rows(row_count, feature_count):
    return RNG.standard_normal((row_count, feature_count), np.float32)


def generate_sparse_rows(row_count, mean_nonzero_count):
    density = min(mean_nonzero_count / SPARSE_COLUMN_COUNT, 1)
    return sparse.random_array(
        (row_count, SPARSE_COLUMN_COUNT), density=density, format="csr", rng=RNG
    )


def generate_cases(options, generate_rows):
    """Yield a vector store and a batch of queries for each shape of the grid."""
    for row_count, feature_count in itertools.product(options.rows, options.features):
        rows = generate_rows(row_count, feature_count)
        queries = Queries.from_rows(METRIC, generate_rows(BATCH_SIZE, feature_count))
        yield VectorStore.from_rows(METRIC, rows, np.arange(row_count)), queries


def time_queries(searcher, queries, k, options):
    """Return the nanoseconds and the search statistics of the average query."""

    def search():
        handler = create_result_handler(SearchParams(k), queries.count)
        searcher.search(queries, (0, 1), handler)
        return handler.search_stats

    return measure_nanoseconds(search, options.repeats) / queries.count, search() / queries.count


class UnfilteredScan(FlatScan):
    def search(self, queries, partition, result_handler):
        self.scan(queries.records, 0, self.vectors.row_count, result_handler)


def measure_float_scans(options, generate_rows):
    for vectors, queries in generate_cases(options, generate_rows):
        for k, batch_size in itertools.product(options.k, [SMALL_BATCH_SIZE, BATCH_SIZE]):
            if should_filter(vectors, k, batch_size):
                batch = queries.take(np.arange(batch_size))
                nanoseconds, _ = time_queries(FlatScan(vectors), batch, k, options)
                predict = partial(FlatScan.estimate_query_cost, vectors, k, batch_size)
                yield Measurement(nanoseconds, predict)


def estimate_unfiltered_cost(vectors, k, batch_size):
    arguments = vectors.row_count, vectors.row_cost, k
    if should_transpose(vectors, batch_size):
        return cost_model.estimate_transposed_scan_cost(*arguments, batch_size)
    return cost_model.estimate_flat_scan_cost(*arguments)


def measure_flat_scans(options, generate_rows, batch_sizes, is_transposed):
    for vectors, queries in generate_cases(options, generate_rows):
        for k, batch_size in itertools.product(options.k, batch_sizes):
            if should_transpose(vectors, batch_size) == is_transposed:
                batch = queries.take(np.arange(batch_size))
                nanoseconds, _ = time_queries(UnfilteredScan(vectors), batch, k, options)
                predict = partial(estimate_unfiltered_cost, vectors, k, batch_size)
                yield Measurement(nanoseconds, predict)


def measure_queries(options, generate_rows, builders):
    for vectors, queries in generate_cases(options, generate_rows):
        for build in builders:
            searcher = build(vectors)
            for k in options.k:
                nanoseconds, search_stats = time_queries(searcher, queries, k, options)
                yield Measurement(nanoseconds, partial(searcher.compute_query_cost, search_stats))


def measure_builds(options, generate_rows, build, estimate_cost):
    for vectors, _ in generate_cases(options, generate_rows):
        nanoseconds = measure_nanoseconds(partial(build, vectors), options.repeats)
        yield Measurement(nanoseconds, partial(estimate_cost, vectors))


def build_quantized_scan(name, vectors):
    (candidate,) = (plan for plan in plan_quantized_scans(vectors, 1) if plan.name == name)
    return candidate.build(1)


def list_groups(options):
    """Return (title, coefficients, measurements) for each formula, in the order of dependency."""

    def get_constants(names):
        return [Coefficient(name) for name in names.split()]

    build_sq8 = partial(build_quantized_scan, "sq8")
    build_sq16 = partial(build_quantized_scan, "sq16")
    build_tree = partial(TreeSearcher, leaf_size=LEAF_SIZE, ball=False, thread_count=1)
    microkernel_classes = (type(select_dot_microkernel(1, code_bits=8)), WordDot)
    return [
        (
            "Flat scan",
            [
                Coefficient("METRIC_FEATURE_NS", Euclidean),
                *get_constants("DENSE_ROW_NS FLAT_QUERY_NS FLAT_NEIGHBOR_NS"),
            ],
            measure_flat_scans(options, generate_dense_rows, [SMALL_BATCH_SIZE], False),
        ),
        (
            "Transposed flat scan",
            get_constants("TRANSPOSED_DISTANCE_RATIO TRANSPOSITION_RATIO TRANSPOSED_NEIGHBOR_NS"),
            measure_flat_scans(options, generate_dense_rows, [16, BATCH_SIZE], True),
        ),
        (
            "Sparse flat scan",
            get_constants("SPARSE_ROW_NS SPARSE_NONZERO_NS"),
            measure_flat_scans(options, generate_sparse_rows, [SMALL_BATCH_SIZE], False),
        ),
        (
            "Filtered flat scan",
            get_constants("FLOAT_SCAN_ROW_NS FLOAT_SCAN_VALUE_NS FLOAT_PACK_VALUE_NS")
            + get_constants("FLOAT_REFINE_ROW_NS"),
            measure_float_scans(options, generate_dense_rows),
        ),
        (
            "Filtered sparse flat scan",
            get_constants("SPARSE_FLOAT_SCAN_ROW_NS SPARSE_FLOAT_SCAN_NONZERO_NS"),
            measure_float_scans(options, generate_sparse_rows),
        ),
        (
            "Quantized scan: query",
            [
                *(Coefficient("MICROKERNEL_STEP_NS", key) for key in microkernel_classes),
                *get_constants("QUANTIZED_QUERY_NS QUANTIZED_ROW_NS CANDIDATE_NS"),
                *get_constants("CANDIDATE_BLOCK_NS REFINE_ROW_NS FETCH_ROW_NS FETCH_BYTE_NS"),
            ],
            measure_queries(options, generate_dense_rows, [build_sq8, build_sq16]),
        ),
        (
            "Quantized scan: build",
            get_constants("QUANTIZED_BUILD_NS QUANTIZED_BUILD_ROW_NS QUANTIZED_BUILD_VALUE_NS"),
            measure_builds(
                options,
                generate_dense_rows,
                build_sq8,
                lambda vectors: cost_model.estimate_quantized_build_cost(*vectors.rows.shape),
            ),
        ),
        (
            "KD-tree: query",
            get_constants("TREE_NODE_NS TREE_NODE_FEATURE_NS TREE_DISTANCE_RATIO"),
            measure_queries(options, generate_dense_rows, [build_tree]),
        ),
        (
            "KD-tree: build",
            [
                *get_constants("TREE_BUILD_NS TREE_BUILD_ROW_NS TREE_BUILD_VALUE_NS"),
                *get_constants("TREE_BUILD_LEVEL_ROW_NS TREE_BUILD_LEVEL_VALUE_NS"),
            ],
            measure_builds(
                options,
                generate_dense_rows,
                build_tree,
                lambda vectors: cost_model.estimate_tree_build_cost(*vectors.rows.shape),
            ),
        ),
        (
            "Inverted index: query",
            get_constants("INVERTED_QUERY_NS INVERTED_POSTING_NS INVERTED_REFINE_ROW_NS"),
            measure_queries(options, generate_sparse_rows, [InvertedIndex]),
        ),
        (
            "Inverted index: build",
            get_constants("INVERTED_BUILD_NS INVERTED_BUILD_NONZERO_NS"),
            measure_builds(
                options,
                generate_sparse_rows,
                InvertedIndex,
                lambda vectors: cost_model.estimate_inverted_build_cost(vectors.rows.nnz),
            ),
        ),
    ]


def compute_median_error(measurements):
    observed = np.array([measurement.nanoseconds for measurement in measurements])
    return np.median(np.abs(predict_costs(measurements) / observed - 1))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 4000, 30_000, 100_000])
    parser.add_argument(
        "--features",
        type=int,
        nargs="+",
        default=[4, 12, 32, 128],
        help="dense feature counts, and non-zeros per sparse row",
    )
    parser.add_argument("--k", type=int, nargs="+", default=[1, 10, 50])
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def main():
    for title, coefficients, measurements in list_groups(parse_options()):
        measurements = list(measurements)
        print(f"\n{title} ({len(measurements)} measurements)")
        if len(measurements) < len(coefficients):
            print(f"  Not fitted: the grid must give at least {len(coefficients)} measurements.")
            continue
        current_values = [coefficient.get_value() for coefficient in coefficients]
        current_error = compute_median_error(measurements)
        fitted_values = fit_coefficients(coefficients, measurements)
        # Later groups are fitted given these values.
        assign_coefficients(
            coefficients, np.where(np.isnan(fitted_values), current_values, fitted_values)
        )
        print(f"  {'':34}{'current':>10}{'fitted':>10}")
        for row in zip(map(str, coefficients), current_values, fitted_values, strict=True):
            print("  {:34}{:10.3g}{:10.3g}".format(*row))
        fitted_error = compute_median_error(measurements)
        print(f"  {'median relative error':34}{current_error:10.0%}{fitted_error:10.0%}")


if __name__ == "__main__":
    main()
