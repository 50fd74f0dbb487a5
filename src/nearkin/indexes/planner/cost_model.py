"""The planner's cost coefficients, and the formulas that combine them.

A cost is an estimate in nanoseconds on one core. Costs select a searcher and size its tasks; they
never change a result. A name ends in its unit: `_NS` is nanoseconds for one of what the name
describes, `_RATIO` is dimensionless and `_BYTES` is a size.

`python -m benchmarks.fit_cost_model` fits the coefficients of the exact searchers to a machine.
"""

import math
from collections.abc import Mapping

import numpy as np

from nearkin.kernels.difference_microkernels import BitCount, ByteMax, ByteSum, NibbleCount
from nearkin.kernels.dot_microkernels import ByteDot, QuadDot, WordDot
from nearkin.kernels.microkernel import MicroKernel
from nearkin.metrics import Metric
from nearkin.metrics.angular import Cosine, InnerProduct
from nearkin.metrics.boolean import BooleanMetric
from nearkin.metrics.counts import Canberra
from nearkin.metrics.minkowski import Chebyshev, Euclidean, Manhattan, Minkowski, SquaredEuclidean
from nearkin.metrics.missing import Gower, NanEuclidean
from nearkin.metrics.user_defined import CallableMetric, InterpretedCallableMetric
from nearkin.utils.arrays import Rows

# --- One exact distance, to a row that is in cache ---

DENSE_ROW_NS = 0.6
SPARSE_ROW_NS = 10.0
SPARSE_NONZERO_NS = 8.0
METRIC_FEATURE_NS: dict[type, float] = {
    Metric: 0.2,
    InnerProduct: 0.12,
    Euclidean: 0.14,
    SquaredEuclidean: 0.14,
    Manhattan: 0.14,
    Chebyshev: 0.14,
    Cosine: 0.25,
    BooleanMetric: 0.3,
    Gower: 0.3,
    Canberra: 0.4,
    Minkowski: 0.4,
    NanEuclidean: 0.6,
    CallableMetric: 2.0,
    InterpretedCallableMetric: 500.0,
}
"""Per feature of a dense row. A metric that is not listed has its nearest base class's cost."""


def _lookup_by_class(costs: Mapping[type, float], instance: object) -> float:
    if (cost := costs.get(type(instance))) is not None:
        return cost
    return next(costs[base] for base in type(instance).__mro__ if base in costs)


def get_feature_cost(metric: Metric) -> float:
    """Return the cost that one dense feature adds to a distance under `metric`."""
    return _lookup_by_class(METRIC_FEATURE_NS, metric)


def estimate_distance_cost(metric: Metric, rows: Rows) -> float:
    """Return the cost of one distance to one of `rows`."""
    row_count, feature_count = rows.shape
    if isinstance(rows, np.ndarray):
        return float(DENSE_ROW_NS + get_feature_cost(metric) * feature_count)
    return float(SPARSE_ROW_NS + SPARSE_NONZERO_NS * rows.nnz / row_count)


# --- Flat scan ---

FLAT_QUERY_NS = 300.0
FLAT_NEIGHBOR_NS = 30.0
TRANSPOSED_NEIGHBOR_NS = 75.0
TRANSPOSED_DISTANCE_RATIO = 0.55
"""A distance in a transposed block, relative to one in row-major storage."""
TRANSPOSITION_RATIO = 5.0
"""Transposing a row, relative to one distance in row-major storage."""


def estimate_flat_scan_cost(row_count: int, distance_cost: float, k: int) -> float:
    """Return the cost of one query that scans row-major storage."""
    return row_count * distance_cost + FLAT_QUERY_NS + FLAT_NEIGHBOR_NS * k


def estimate_transposed_scan_cost(
    row_count: int, distance_cost: float, k: int, query_count: int
) -> float:
    """Return the cost of one of `query_count` queries that share transposed blocks."""
    ratio = TRANSPOSED_DISTANCE_RATIO + TRANSPOSITION_RATIO / query_count
    return row_count * distance_cost * ratio + FLAT_QUERY_NS + TRANSPOSED_NEIGHBOR_NS * k


# --- Flat scan with a float32 filter ---

FLOAT_SCAN_ROW_NS = 0.4
FLOAT_SCAN_VALUE_NS = 0.021
FLOAT_PACK_VALUE_NS = 0.35
SPARSE_FLOAT_SCAN_ROW_NS = 8.0
SPARSE_FLOAT_SCAN_NONZERO_NS = 1.5
FLOAT_REFINE_ROW_NS = 30.0


def estimate_float_scan_cost(rows: Rows, distance_cost: float, k: int, query_count: int) -> float:
    """Return the cost of one query in a batch of `query_count`."""
    row_count = rows.shape[0]
    if isinstance(rows, np.ndarray):
        value_cost = FLOAT_SCAN_VALUE_NS + FLOAT_PACK_VALUE_NS / min(query_count, 100)
        filter_cost = FLOAT_SCAN_ROW_NS * row_count + value_cost * rows.size
    else:
        filter_cost = SPARSE_FLOAT_SCAN_ROW_NS * row_count + SPARSE_FLOAT_SCAN_NONZERO_NS * rows.nnz
    refined_count = k * (1 + math.log1p(row_count / max(k, 512)))
    refine_cost = refined_count * (FLOAT_REFINE_ROW_NS + 2 * distance_cost)
    return float(FLAT_QUERY_NS + filter_cost + refine_cost)


# --- Quantized scan ---

QUANTIZED_BUILD_NS = 4e5
QUANTIZED_BUILD_ROW_NS = 45.0
QUANTIZED_BUILD_VALUE_NS = 1.9
INT8_BUILD_ROW_NS = 40.0
INT8_BUILD_VALUE_NS = 0.4
QUANTIZED_QUERY_NS = 1000.0
QUANTIZED_ROW_NS = 0.08
MICROKERNEL_STEP_NS: dict[type, float] = {
    QuadDot: 0.38,
    ByteDot: 0.47,
    WordDot: 0.47,
    ByteSum: 0.47,
    NibbleCount: 0.47,
    BitCount: 0.6,
    ByteMax: 0.75,
}
"""Per query, for one step of one code block."""
CANDIDATE_NS = 6.0
CANDIDATE_BLOCK_NS = 18.0
"""The branch misprediction for a code block that has at least one candidate."""
REFINE_ROW_NS = 8.0
FETCH_ROW_NS = 12.0
FETCH_BYTE_NS = 0.05
FETCH_CACHE_BYTES = 2**22
"""The size of the stored rows at which every refined row is a cache miss."""


def estimate_int8_build_cost(row_count: int, feature_count: int) -> float:
    """Return the cost of computing the norms of int8 rows, which need no codes."""
    return QUANTIZED_BUILD_NS + row_count * (
        INT8_BUILD_ROW_NS + INT8_BUILD_VALUE_NS * feature_count
    )


def estimate_quantized_build_cost(row_count: int, feature_count: int) -> float:
    """Return the cost of encoding all rows."""
    row_cost = QUANTIZED_BUILD_ROW_NS + QUANTIZED_BUILD_VALUE_NS * feature_count
    return QUANTIZED_BUILD_NS + row_count * row_cost


def estimate_filter_cost(microkernel: MicroKernel, step_count: int, block_count: float) -> float:
    """Return the cost of comparing a query with `block_count` code blocks."""
    step_cost = _lookup_by_class(MICROKERNEL_STEP_NS, microkernel)
    return block_count * (step_count * step_cost + microkernel.block_size * QUANTIZED_ROW_NS)


def estimate_quantized_scan_cost(
    rows: Rows,
    distance_cost: float,
    microkernel: MicroKernel,
    step_count: int,
    candidate_count: float,
    refined_count: float,
    block_count: float | None = None,
) -> float:
    """Return the cost of a query that buffers and refines these numbers of dense `rows`.

    It scans `block_count` code blocks, or by default all of them.
    """
    if block_count is None:
        block_count = rows.shape[0] / microkernel.block_size
    filter_cost = estimate_filter_cost(microkernel, step_count, block_count)
    buffer_cost = CANDIDATE_NS * candidate_count
    buffer_cost += CANDIDATE_BLOCK_NS * min(candidate_count, block_count)
    miss_rate = min(rows.nbytes / FETCH_CACHE_BYTES, 1)
    fetch_cost = (FETCH_ROW_NS + FETCH_BYTE_NS * rows.strides[0]) * miss_rate
    refine_cost = (REFINE_ROW_NS + distance_cost + fetch_cost) * refined_count
    return float(QUANTIZED_QUERY_NS + filter_cost + buffer_cost + refine_cost)


# --- Masked scan ---

MASKED_BUILD_NS = 5e5
MASKED_BUILD_VALUE_NS = 6.0
MASKED_QUERY_NS = 500.0
MASKED_ROW_NS = 0.15
MASKED_VALUE_NS = 0.035
MASKED_REFINE_ROW_NS = 40.0


def estimate_masked_build_cost(rows: Rows) -> float:
    """Return the cost of encoding dense `rows`."""
    return float(MASKED_BUILD_NS + MASKED_BUILD_VALUE_NS * rows.size)


def estimate_masked_scan_cost(rows: Rows, distance_cost: float, refined_count: float) -> float:
    """Return the cost of a query that refines `refined_count` of the dense `rows`."""
    filter_cost = MASKED_ROW_NS * rows.shape[0] + MASKED_VALUE_NS * rows.size
    refine_cost = refined_count * (MASKED_REFINE_ROW_NS + distance_cost)
    return float(MASKED_QUERY_NS + filter_cost + refine_cost)


# --- PCA scan ---

FLOAT32_MULTIPLY_ADD_NS = 0.028
PCA_FIT_NS = 5e6
PCA_FIT_PRODUCT_RATIO = 6.0
"""Fitting and evaluating the axes, relative to one projection of the sample."""
GRAM_SCHMIDT_VALUE_NS = 0.5
"""Per feature of each pair of axes."""


def estimate_projection_cost(feature_count: int, component_count: int) -> float:
    """Return the cost of projecting one vector on `component_count` axes."""
    return feature_count * component_count * FLOAT32_MULTIPLY_ADD_NS


def estimate_pca_fit_cost(sample_size: int, feature_count: int, component_count: int) -> float:
    """Return the cost of estimating `component_count` axes from `sample_size` rows."""
    projection_cost = sample_size * estimate_projection_cost(feature_count, component_count)
    gram_schmidt_cost = GRAM_SCHMIDT_VALUE_NS * feature_count * component_count**2
    return PCA_FIT_NS + PCA_FIT_PRODUCT_RATIO * projection_cost + gram_schmidt_cost


# --- Partitioned scan ---

ASSIGNMENT_ROW_NS = 30.0
ASSIGNMENT_VALUE_NS = 0.5
ASSIGNMENT_CENTROID_NS = 0.3
ROUTING_CENTROID_NS = 2.0
PARTITION_VISIT_NS = 100.0
PARTITION_VISIT_VALUE_NS = 0.6
"""Encoding a query relative to one centroid."""
PARTITION_PLANNING_NS = 4e6
PARTITION_PLANNING_ROW_RATIO = 5.0
"""Fitting and evaluating the centroids, relative to one assignment of the sample."""


def estimate_assignment_cost(centroid_count: int, feature_count: int) -> float:
    """Return the cost of finding the nearest centroid of one row."""
    load_cost = ASSIGNMENT_ROW_NS + ASSIGNMENT_VALUE_NS * feature_count
    product_cost = estimate_projection_cost(feature_count, centroid_count)
    return load_cost + product_cost + ASSIGNMENT_CENTROID_NS * centroid_count


def estimate_routing_cost(centroid_count: int, feature_count: int, visit_count: float) -> float:
    """Return what partitions add to the cost of a query that visits `visit_count` of them."""
    visit_cost = PARTITION_VISIT_NS + PARTITION_VISIT_VALUE_NS * feature_count
    assignment_cost = estimate_assignment_cost(centroid_count, feature_count)
    return 2 * assignment_cost + ROUTING_CENTROID_NS * centroid_count + visit_count * visit_cost


def estimate_partition_planning_cost(
    sample_size: int, centroid_count: int, feature_count: int
) -> float:
    """Return the cost of fitting centroids to `sample_size` rows, and of evaluating them."""
    row_cost = estimate_assignment_cost(centroid_count, feature_count)
    return PARTITION_PLANNING_NS + PARTITION_PLANNING_ROW_RATIO * sample_size * row_cost


# --- Inverted index ---

INVERTED_BUILD_NS = 1e6
INVERTED_BUILD_NONZERO_NS = 30.0
INVERTED_QUERY_NS = 1000.0
INVERTED_POSTING_NS = 1.0
INVERTED_REFINE_ROW_NS = 50.0
INVERTED_PRIOR_ROW_NS = 0.25
"""Per stored row and query, assumed until a query has been run."""
INVERTED_PRIOR_DISTANCE_RATIO = 4.0
"""Exact distances per neighbor, assumed until a query has been run."""


def estimate_inverted_build_cost(nonzero_count: int) -> float:
    """Return the cost of building the posting lists."""
    return INVERTED_BUILD_NS + INVERTED_BUILD_NONZERO_NS * nonzero_count


def estimate_inverted_prior_cost(row_count: int, distance_cost: float, k: int) -> float:
    """Return the cost of one query, without search statistics."""
    return INVERTED_PRIOR_ROW_NS * row_count + INVERTED_PRIOR_DISTANCE_RATIO * k * distance_cost


def estimate_inverted_search_cost(
    distance_cost: float, posting_count: float, refined_count: float
) -> float:
    """Return the cost of a query that reads `posting_count` entries."""
    refine_cost = refined_count * (INVERTED_REFINE_ROW_NS + distance_cost)
    return float(INVERTED_QUERY_NS + INVERTED_POSTING_NS * posting_count + refine_cost)


# --- Trees ---

TREE_BUILD_NS = 1e5
TREE_BUILD_ROW_NS = 4.0
TREE_BUILD_VALUE_NS = 1.5
TREE_BUILD_LEVEL_ROW_NS = 1.6
TREE_BUILD_LEVEL_VALUE_NS = 0.55
TREE_NODE_NS = 12.0
TREE_NODE_FEATURE_NS = 1.5
TREE_DISTANCE_RATIO = 2.0
"""A distance in a leaf, relative to one in a flat scan."""
TREE_CACHE_BYTES = 2**26
TREE_MAX_CACHE_MISS_RATIO = 0.8
"""The largest extra cost of cache misses, relative to a search in cache."""
TREE_UNIFORM_QUERY_NS = 65.0
"""A query for 10 neighbors in uniformly distributed rows, extrapolated to zero features."""
TREE_UNIFORM_FEATURE_RATIO = 2.35
"""The factor by which each feature multiplies that cost."""
TREE_SAMPLING_NS = 5e5
TREE_SAMPLING_SCAN_RATIO = 48.0
"""The queries on sample trees, relative to one flat scan of the sample."""


def estimate_tree_build_cost(row_count: int, feature_count: int) -> float:
    """Return the cost of building a KD-tree."""
    level_count = math.log2(row_count / 32 + 2)
    level_cost = TREE_BUILD_LEVEL_ROW_NS + TREE_BUILD_LEVEL_VALUE_NS * feature_count
    copy_cost = TREE_BUILD_ROW_NS + TREE_BUILD_VALUE_NS * feature_count
    return TREE_BUILD_NS + row_count * (level_count * level_cost + copy_cost)


def estimate_tree_sampling_cost(
    sample_size: int, feature_count: int, distance_cost: float
) -> float:
    """Return the cost of building and querying trees over up to `sample_size` rows."""
    build_cost = 2 * estimate_tree_build_cost(sample_size, feature_count)
    return build_cost + TREE_SAMPLING_SCAN_RATIO * sample_size * distance_cost + TREE_SAMPLING_NS


def estimate_tree_cache_factor(rows: Rows) -> float:
    """Return the factor by which cache misses slow a tree over dense `rows`."""
    return float(1 + min(rows.nbytes / TREE_CACHE_BYTES, TREE_MAX_CACHE_MISS_RATIO))


def estimate_uniform_tree_cost(feature_count: int, k: int) -> float:
    """Return the in-cache cost of a query in the worst case: uniformly distributed rows."""
    growth = TREE_UNIFORM_FEATURE_RATIO ** min(feature_count, 50)
    return float(TREE_UNIFORM_QUERY_NS * growth * ((k + 6) / 16) ** 0.7)


def estimate_tree_search_cost(
    rows: Rows, distance_cost: float, node_count: float, distance_count: float
) -> float:
    """Return the cost of a query that visits `node_count` nodes of a tree over `rows`."""
    traversal_cost = node_count * (TREE_NODE_NS + TREE_NODE_FEATURE_NS * rows.shape[1])
    leaf_cost = distance_count * TREE_DISTANCE_RATIO * distance_cost
    return float((traversal_cost + leaf_cost) * estimate_tree_cache_factor(rows))


# --- Box scan ---

BOX_BUILD_NS = 2e5
BOX_BUILD_ROW_NS = 150.0
BOX_BUILD_VALUE_NS = 9.0
BOX_PASS_NS = 200.0
BOX_ROW_NS = 0.1
BOX_VALUE_NS = 0.085
BOX_BOUND_RATIO = 2.0
"""The distance to a box, relative to the approximate distance to a row."""
BOX_REFINE_ROW_NS = 6.0
BOX_UNIFORM_FEATURE_RATIO = 1.2
"""The factor by which each feature multiplies the scanned rows, if they are uniform."""


def estimate_box_build_cost(row_count: int, feature_count: int) -> float:
    """Return the cost of ordering the rows, and of copying them to blocks."""
    return BOX_BUILD_NS + row_count * (BOX_BUILD_ROW_NS + BOX_BUILD_VALUE_NS * feature_count)


def estimate_box_scan_cost(
    rows: Rows, distance_cost: float, pass_count: float, scanned_count: float, refined_count: float
) -> float:
    """Return the cost of a query that scans and refines these numbers of dense `rows`."""
    row_cost = BOX_ROW_NS + BOX_VALUE_NS * rows.shape[1]
    pass_cost = BOX_PASS_NS + rows.shape[0] / 32 * BOX_BOUND_RATIO * row_cost
    refine_cost = refined_count * (BOX_REFINE_ROW_NS + distance_cost)
    return float(pass_count * pass_cost + scanned_count * row_cost + refine_cost)


def estimate_uniform_box_scan_cost(rows: Rows, distance_cost: float, k: int) -> float:
    """Return the cost of a query in the worst case: uniformly distributed rows."""
    row_count, feature_count = rows.shape
    scanned_count = min((2 * k + 100) * BOX_UNIFORM_FEATURE_RATIO**feature_count, row_count)
    return estimate_box_scan_cost(rows, distance_cost, 1, scanned_count, k)


# --- Planning ---

MIN_PLANNING_NS = 5e5
"""The expected work below which a segment uses its current searcher without planning."""
MIN_SAMPLING_NS = 1e7
"""The expected work below which estimates are trusted without running sample queries."""
CURRENT_SEARCHER_RATIO = 1.25
"""How much more than another searcher's estimate the current one may cost before a switch."""
REPLAN_COST_RATIO = 2.0
"""The measured cost, relative to the planned one, above which a plan is discarded."""

# --- Tasks ---

MIN_TASK_NS = 3e5
"""The work that amortizes waking a thread."""
UNCONTENDED_TASK_NS = 6e5
"""Per thread: the task length at which threads seldom wait for each other's hold on the GIL."""
MAX_TASK_NS = 1e8
"""Python handles signals only between tasks."""
MIN_PARTITIONED_QUERY_NS = 5e4
"""The query cost above which threads may split the rows instead of the queries."""
RESULT_NEIGHBOR_NS = 30.0
"""Sorting and copying one neighbor of a result."""
GPU_CANDIDATE_NS = 50.0
"""Fetching one row that a GPU has selected, before computing its distance."""
MIN_DASK_TASK_NS = 5e7
"""The flat-scan work that amortizes Dask's overhead for one task."""
DASK_QUERY_NS = 1000.0
"""Sending one query to a shard, and merging its result."""


def estimate_batch_cost(query_count: int, query_cost: float, result_count: int) -> float:
    """Return the cost of `query_count` queries that each return `result_count` neighbors."""
    return query_count * (query_cost + RESULT_NEIGHBOR_NS * result_count)


# --- Approximate search ---
# These costs decide between approximate and exact answers, so unlike the others they can change a
# result. They are therefore the same on every machine.

GRAPH_STEP_NS = 70.0
GRAPH_STEP_COORDINATE_NS = 0.8
GRAPH_STEP_CANDIDATE_NS = 0.25
GRAPH_BYTE_CODE_STEP_RATIO = 1.6
GRAPH_DESCENT_STEP_COUNT = 8
RERANK_FETCH_NS = 60.0
LIST_CENTROID_BYTE_NS = 0.015
LIST_SCAN_BYTE_NS = 0.04
LIST_INSERT_NS = 0.7
"""Per pair of results, since each insertion moves much of a sorted list."""
PORTABLE_SCAN_ROW_NS = 0.5
PORTABLE_SCAN_VALUE_NS = 0.01
PORTABLE_SCAN_NEIGHBOR_NS = 150.0
PORTABLE_SCAN_NEIGHBOR_FEATURE_NS = 1.5
GRAPH_BUILD_ROW_NS = 3e4
GRAPH_BUILD_VALUE_NS = 100.0
GRAPH_PRIOR_QUERY_NS = 1.5e4
GRAPH_PRIOR_FEATURE_NS = 30.0
GRAPH_MAX_COSTED_FEATURES = 512  # PCA usually keeps fewer
CALIBRATION_EXACT_QUERY_COUNT = 2000
NAMED_ANN_MAX_COST_RATIO = 2.0
"""Relative to batched exact search, which is several times slower for single queries."""
LAZY_ANN_MAX_COST_RATIO = 0.8
ANN_FALLBACK_RATIO = 2.0
"""The work after which one query gives up, relative to its share of a batched exact search."""
ANN_FALLBACK_NS = 1e5
"""The least work after which one query gives up, since starting an exact search costs as much."""
MAX_ANN_TASK_NS = 2e7


def estimate_graph_search_cost(
    dimension: int, uses_fast_scan: bool, distance_cost: float, k: int, width: float
) -> float:
    """Return the cost of a beam search over codes of `dimension` bytes, with re-ranking."""
    step_cost = GRAPH_STEP_NS + GRAPH_STEP_COORDINATE_NS * dimension
    if not uses_fast_scan:
        step_cost *= GRAPH_BYTE_CODE_STEP_RATIO
    step_cost += GRAPH_STEP_CANDIDATE_NS * width
    rerank_cost = 2 * k * (RERANK_FETCH_NS + distance_cost)
    return (width + GRAPH_DESCENT_STEP_COUNT) * step_cost + rerank_cost


def estimate_list_search_cost(
    centroid_bytes: int, scanned_bytes: float, distance_cost: float, k: int
) -> float:
    """Return the cost of a search of inverted lists, with re-ranking."""
    scan_cost = LIST_CENTROID_BYTE_NS * centroid_bytes + LIST_SCAN_BYTE_NS * scanned_bytes
    return scan_cost + 3 * k * (RERANK_FETCH_NS + distance_cost) + LIST_INSERT_NS * k * k


def estimate_portable_scan_cost(row_count: int, feature_count: int, k: int) -> float:
    """Return the cost of one query in a batched quantized scan, on a typical CPU."""
    row_cost = PORTABLE_SCAN_ROW_NS + PORTABLE_SCAN_VALUE_NS * feature_count
    neighbor_cost = PORTABLE_SCAN_NEIGHBOR_NS + PORTABLE_SCAN_NEIGHBOR_FEATURE_NS * feature_count
    return row_count * row_cost + k * neighbor_cost


def estimate_prior_graph_cost(feature_count: int, k: int) -> float:
    """Return the cost of a query in a graph that has not been built."""
    feature_cost = GRAPH_PRIOR_FEATURE_NS * min(feature_count, GRAPH_MAX_COSTED_FEATURES)
    return (GRAPH_PRIOR_QUERY_NS + feature_cost) * max(k / 10, 1)


def estimate_graph_build_cost(row_count: int, feature_count: int, exact_query_cost: float) -> float:
    """Return the cost of building and calibrating a graph."""
    feature_cost = GRAPH_BUILD_VALUE_NS * min(feature_count, GRAPH_MAX_COSTED_FEATURES)
    calibration_cost = CALIBRATION_EXACT_QUERY_COUNT * exact_query_cost
    return row_count * (GRAPH_BUILD_ROW_NS + feature_cost) + calibration_cost
