"""KD-trees and ball trees; see `kernels.tree_build` and `kernels.tree_search`."""

import math
from typing import NamedTuple

import numpy as np

from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, PlanCandidate, Searcher
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels import tree_build, tree_search
from nearkin.kernels.counting_sort import argsort_keys
from nearkin.kernels.distance import DistanceComputer
from nearkin.kernels.result_handler import STAT_DISTANCES, STAT_NODES, ResultHandler
from nearkin.metrics import Metric
from nearkin.metrics.user_defined import InterpretedCallableMetric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import COMPACT_DTYPES, Array, Floats, Ints, divide_round_up
from nearkin.utils.parallel import run_tasks, split_range

_MAX_SUBTREE_VALUES = 2**19  # keeps a task short
_MIN_VALUES_PER_THREAD = 2**13
_MIN_CHUNKED_FEATURES = 9  # a column-major copy of fewer is no larger than the index arrays
_AXIS_SAMPLE_SIZE = 256
_MAX_RADIUS_CHUNKS = 256
_DESCENTS_PER_TASK = 2**14
_AUTO_LEAF_SIZE = 64  # smaller leaves slow the build and do not speed up queries
_MIN_IDS_PER_ROW = 4
_DEDUPLICATED_LEAF_SIZE = 16  # from that many, each row adds many candidates

# On uniformly distributed rows, a tree prunes well up to the first feature count, and hardly at all
# above the second.
_MAX_UNSAMPLED_FEATURES = 4
_MAX_UNIFORM_FEATURES = 12
_SAMPLE_QUERY_COUNT = 24
_MAX_SAMPLING_FRACTION = 1 / 15  # of the budget
_MAX_RESAMPLING_FRACTION = 1 / 40
_MIN_CONCENTRATED_FEATURES = 24
_MAX_NEAREST_TO_MEDIAN_RATIO = 0.65  # as for Gaussian rows of about 24 features


def compute_node_ranges(row_count: int, leaf_size: int, level_count: int) -> Ints:
    """Return the (start, stop) of each node's rows in the top levels; (0, 0) below a leaf."""
    levels = [np.array([[0, row_count]])]
    for _ in range(level_count - 1):
        start, stop = levels[-1].T
        middle = (start + stop) // 2
        children = np.column_stack([start, middle, middle, stop])
        children[stop - start <= leaf_size] = 0
        levels.append(children.reshape(-1, 2))
    return np.concatenate(levels)


def _get_level_slice(level: int) -> slice:
    """Return the indices of the nodes at depth `level`."""
    return slice(2**level - 1, 2 ** (level + 1) - 1)


def _split_transposition(vectors: VectorStore) -> list[slice]:
    return split_range(vectors.row_count, 64 + 2**16 // vectors.feature_count)


def _transpose_to_columns(vectors: VectorStore, thread_count: int) -> Array:
    """Return the scaled rows as a padded array with one contiguous row for each feature."""
    is_unscaled = vectors.row_scales is None
    dtype = np.float32 if is_unscaled and vectors.rows.itemsize <= 4 else np.float64
    shape = (vectors.feature_count, vectors.row_count + tree_build.COLUMN_PADDING)
    columns = np.zeros(shape, dtype)

    def transpose_rows(row_slice: slice) -> None:
        rows = vectors.rows[row_slice] if is_unscaled else vectors.get_points(row_slice)
        columns[:, row_slice] = rows.T

    run_tasks(transpose_rows, _split_transposition(vectors), thread_count)
    return np.nan_to_num(columns, copy=False) if vectors.metric.allows_nan else columns


def _transpose_to_rows(columns: Array, vectors: VectorStore, thread_count: int) -> Array:
    """Invert `_transpose_to_columns`, which is faster than gathering the rows in a new order."""
    rows = np.empty_like(vectors.rows)

    def transpose_rows(row_slice: slice) -> None:
        if vectors.feature_count > 8:
            rows[row_slice] = columns[:, row_slice].T
        else:  # NumPy's innermost loop would be over the short axis
            for feature, column in enumerate(columns):
                rows[row_slice, feature] = column[row_slice]

    run_tasks(transpose_rows, _split_transposition(vectors), thread_count)
    return rows


class _Splits(NamedTuple):
    """The outputs of `tree_build.split_nodes`."""

    row_order: Array
    boxes: Floats
    features: Array
    values: Floats

    @classmethod
    def allocate(cls, row_count: int, feature_count: int, level_count: int) -> _Splits:
        node_count = 2**level_count - 1
        return cls(
            np.arange(row_count, dtype=np.uint32),
            np.zeros((node_count, 2 * feature_count)),
            np.zeros(node_count // 2, np.uint32),
            np.zeros(node_count // 2),
        )


def _split_all_nodes(
    columns: Array, axis_scales: Floats, leaf_size: int, level_count: int, thread_count: int
) -> _Splits:
    """Build a tree over the padded `columns`, and permute them to leaf order."""
    row_count = columns.shape[1] - tree_build.COLUMN_PADDING
    node_count = 2**level_count - 1
    splits = _Splits.allocate(row_count, len(columns), level_count)
    microkernels = tree_build.compile_column_microkernels(columns.dtype)

    # Above `subtree_level` a task is one node. At that level it is a whole subtree.
    useful_thread_count = min(thread_count, columns.size // _MIN_VALUES_PER_THREAD)
    subtree_count = max(columns.size // _MAX_SUBTREE_VALUES, useful_thread_count, 1)
    subtree_level = min((subtree_count - 1).bit_length(), level_count - 1)
    row_ranges = compute_node_ranges(row_count, leaf_size, subtree_level + 1).tolist()

    def split_node(node: int) -> None:
        start, stop = row_ranges[node]
        level = (node + 1).bit_length() - 1
        if start < stop:
            tree_build.split_nodes(
                microkernels,
                columns,
                splits.row_order,
                axis_scales,
                leaf_size,
                (node, start, stop),
                1 if level < subtree_level else level_count,
                splits.boxes,
                splits.features,
                splits.values,
                np.empty(stop - start + 2),
            )

    for level in range(subtree_level + 1):
        run_tasks(split_node, range(node_count)[_get_level_slice(level)], thread_count)
    return splits


def _partition_rows(vectors: VectorStore, axis_scales: Floats, positions: Array) -> int:
    """Partition `positions` at the median of a sample's widest feature, and return the feature."""
    sample = vectors.get_points(positions[:: 1 + len(positions) // _AXIS_SAMPLE_SIZE])
    feature = int((np.ptp(sample, axis=0) * axis_scales).argmax())
    values = vectors.rows[positions, feature].astype(np.float64)
    if vectors.row_scales is not None:
        values *= vectors.row_scales[positions]
    positions[:] = positions[values.argpartition(len(positions) // 2)]
    return feature


def _split_nodes_in_chunks(
    vectors: VectorStore, axis_scales: Floats, leaf_size: int, level_count: int, thread_count: int
) -> _Splits:
    """Build a tree over compact rows, with one subtree's columns in floating point at a time."""
    feature_count = vectors.feature_count
    splits = _Splits.allocate(vectors.row_count, feature_count, level_count)
    # Nodes above the last two levels are all internal.
    subtree_level = min((vectors.rows.size // _MAX_SUBTREE_VALUES).bit_length(), level_count - 2)
    row_ranges = compute_node_ranges(vectors.row_count, leaf_size, subtree_level + 1).tolist()
    nodes = range(len(row_ranges))

    def split_node(node: int) -> None:
        positions = splits.row_order[slice(*row_ranges[node])]
        splits.features[node] = _partition_rows(vectors, axis_scales, positions)

    def split_subtree(node: int) -> None:
        positions = splits.row_order[slice(*row_ranges[node])]
        columns = _transpose_to_columns(vectors.take(positions), thread_count=1)
        tree_build.split_nodes(
            tree_build.compile_column_microkernels(columns.dtype),
            columns,
            positions,
            axis_scales,
            leaf_size,
            (node, 0, len(positions)),
            level_count,
            splits.boxes,
            splits.features,
            splits.values,
            np.empty(len(positions) + 2),
        )

    for level in range(subtree_level):
        run_tasks(split_node, nodes[_get_level_slice(level)], thread_count)
    run_tasks(split_subtree, nodes[_get_level_slice(subtree_level)], thread_count)
    for node in reversed(range(2**subtree_level - 1)):
        child_boxes = splits.boxes[2 * node + 1 : 2 * node + 3]
        splits.boxes[node, :feature_count] = child_boxes[:, :feature_count].min(axis=0)
        splits.boxes[node, feature_count:] = child_boxes[:, feature_count:].max(axis=0)
        splits.values[node] = child_boxes[1, splits.features[node]]
    return splits


def _compute_scaled_radii(
    vectors: VectorStore, norm: Metric, row_ranges: Ints, balls: Floats, thread_count: int
) -> None:
    """Set the radii of `balls`, applying the row scales to one chunk of rows at a time."""

    def measure_chunk(chunk: slice) -> tuple[Ints, Floats]:
        nodes = np.flatnonzero((row_ranges[:, 0] < chunk.stop) & (row_ranges[:, 1] > chunk.start))
        chunk_ranges = row_ranges[nodes].clip(chunk.start, chunk.stop) - chunk.start
        chunk_balls = balls[nodes]
        computer = DistanceComputer(norm, vectors.get_points(chunk))
        microkernel = computer.compile_distance_microkernel(gather=False)
        tree_build.compute_ball_radii(microkernel, computer.layout, chunk_ranges, chunk_balls)
        return nodes, chunk_balls[:, -1].copy()

    chunk_count = min(1 + 4 * vectors.rows.size // _MAX_SUBTREE_VALUES, _MAX_RADIUS_CHUNKS)
    chunks = split_range(vectors.row_count, divide_round_up(vectors.row_count, chunk_count))
    balls[:, -1] = 0
    for nodes, radii in run_tasks(measure_chunk, chunks, thread_count):
        balls[nodes, -1] = np.maximum(balls[nodes, -1], radii)


def _bound_radii(metric: Metric, balls: Floats, descendants: Floats) -> None:
    """Set the radii of one level's `balls` to enclose those of a deeper, complete level."""
    for ball, subtree in zip(balls, np.split(descendants, len(balls)), strict=True):
        distances = DistanceComputer(metric, subtree[:, :-1].copy()).compute_distances(ball)
        metric.raise_pending_error(distances)
        ball[-1] = (distances + subtree[:, -1]).max()


class TreeSearcher(Searcher):
    """A KD-tree or, with `ball`, a ball tree. `vectors` holds the rows in leaf order."""

    is_divisible = False

    def __init__(self, vectors: VectorStore, leaf_size: int, ball: bool, thread_count: int) -> None:
        self.name = "ball_tree" if ball else "kd_tree"
        self.level_count = 1 + (divide_round_up(vectors.row_count, leaf_size) - 1).bit_length()
        axis_scales = vectors.get_axis_scales()
        split_arguments = axis_scales, leaf_size, self.level_count, thread_count
        sorted_rows = None
        if (
            vectors.rows.dtype in COMPACT_DTYPES
            and vectors.feature_count >= _MIN_CHUNKED_FEATURES
            and vectors.rows.size > _MAX_SUBTREE_VALUES
            and self.level_count > 2
            and not vectors.metric.allows_nan
        ):
            splits = _split_nodes_in_chunks(vectors, *split_arguments)
        else:
            columns = _transpose_to_columns(vectors, thread_count)
            splits = _split_all_nodes(columns, *split_arguments)
            if vectors.row_scales is None and not vectors.metric.allows_nan:  # values are unchanged
                sorted_rows = _transpose_to_rows(columns, vectors, thread_count)
        self.vectors = vectors.take(splits.row_order, sorted_rows, thread_count)

        nodes = splits.boxes
        if ball:
            nodes = self._compute_balls(splits.boxes, leaf_size, thread_count)
            nodes[:, -1] *= 1 + 2 * self.vectors.kernel_view.tolerance
        node_metric = vectors.lower_bound.norm if vectors.lower_bound else vectors.metric
        self._node_computer = DistanceComputer(node_metric, np.empty((0, vectors.feature_count)))
        self.tree = tree_search.Tree(
            self._node_computer.compile_node_microkernel(ball),
            self._node_computer.layout,
            nodes,
            splits.features,
            splits.values,
            axis_scales if vectors.lower_bound else np.zeros(vectors.feature_count),
            vectors.row_count,
            leaf_size,
        )

    def _compute_balls(self, boxes: Floats, leaf_size: int, thread_count: int) -> Floats:
        """Return each node's center, followed by its radius."""
        vectors = self.vectors
        row_ranges = compute_node_ranges(vectors.row_count, leaf_size, self.level_count)
        balls = np.empty((len(boxes), vectors.feature_count + 1))
        if vectors.lower_bound:
            lower_corners, upper_corners = np.hsplit(boxes, 2)
            balls[:, :-1] = lower_corners / 2 + upper_corners / 2
            norm = vectors.lower_bound.norm
            if vectors.row_scales is not None:
                _compute_scaled_radii(vectors, norm, row_ranges, balls, thread_count)
                return balls
            computer = DistanceComputer(norm, vectors.rows)
        else:  # the metric may be undefined between rows, so each center is a row
            balls[:, :-1] = vectors.rows[row_ranges.sum(axis=1) // 2]
            computer = vectors.distance_computer
        microkernel = computer.compile_distance_microkernel(gather=False)

        def compute_radii(level: int) -> None:
            nodes = _get_level_slice(level)
            tree_build.compute_ball_radii(
                microkernel, computer.layout, row_ranges[nodes], balls[nodes]
            )

        # An exact radius costs a call for each row, which is slow for a Python function.
        is_interpreted = isinstance(vectors.metric, InterpretedCallableMetric)
        bounded_level_count = (self.level_count - 1) // 2 if is_interpreted else 0
        run_tasks(compute_radii, range(bounded_level_count, self.level_count), thread_count)
        for level in range(bounded_level_count):
            descendants = balls[_get_level_slice(self.level_count - 2)]
            _bound_radii(vectors.metric, balls[_get_level_slice(level)], descendants)
        vectors.metric.raise_pending_error(balls[:, -1])
        return balls

    def order_queries(self, queries: Queries, thread_count: int) -> Ints:
        """Counting-sort the queries by their node, for cache locality in the search."""
        # Nodes above the last two levels are all internal. More nodes than queries would not help.
        depth = min(self.level_count - 3, queries.count.bit_length() - 3)
        if depth < 4:
            return super().order_queries(queries, thread_count)
        nodes = np.empty(queries.count, np.uint32)

        def find_nodes(query_slice: slice) -> None:
            records = queries.records[query_slice]
            tree_search.find_query_nodes(self.tree, records, depth, nodes[query_slice])

        run_tasks(find_nodes, split_range(queries.count, _DESCENTS_PER_TASK), thread_count)
        return argsort_keys(nodes, 2**depth, thread_count)[0]

    def search(self, queries: Queries, partition: Partition, result_handler: ResultHandler) -> None:
        view = self.vectors.kernel_view
        tree_search.search_tree(self.tree, view, queries.records, result_handler, None)

    def compute_query_cost(self, search_stats: Floats) -> float:
        return cost_model.estimate_tree_search_cost(
            self.vectors.rows,
            self.vectors.row_cost,
            search_stats[STAT_NODES],
            search_stats[STAT_DISTANCES],
        )


def _measure_sample_cost(
    vectors: VectorStore, sample_size: int, k: int, thread_count: int
) -> tuple[float, Neighbors]:
    """Return the cost of a query on a tree over `sample_size` of the rows, and the neighbors."""
    sample = vectors.take(vectors.sample_positions(sample_size))
    searcher = TreeSearcher(sample, _AUTO_LEAF_SIZE, False, thread_count)
    queries = Queries(vectors.get_points(vectors.sample_positions(_SAMPLE_QUERY_COUNT, seed=1)))
    params = SearchParams(min(k + 1, sample_size))  # a query may be in the sample
    search = ParallelSearch(searcher, queries, params, query_cost=1, n_jobs=1)
    neighbors = search.find_neighbors()
    return search.measure_query_cost(), neighbors


def _has_high_local_dimension(neighbors: Neighbors) -> bool:
    """Return whether the nearest rows are too alike in distance for a tree to separate them.

    See Levina and Bickel, "Maximum Likelihood Estimation of Intrinsic Dimension" (2004).
    """
    farthest = neighbors.repeat_per_neighbor(neighbors.distances[neighbors.offsets[1:] - 1])
    is_inner = (neighbors.distances > 0) & (neighbors.distances < farthest) & (farthest < np.inf)
    log_ratios = np.log(farthest[is_inner]) - np.log(neighbors.distances[is_inner])
    return bool(len(log_ratios) > _MIN_CONCENTRATED_FEATURES * log_ratios.sum())


def _are_distances_concentrated(vectors: VectorStore) -> bool:
    """Return whether no tree can prune most queries. This is much cheaper than sample trees."""
    if vectors.feature_count < _MIN_CONCENTRATED_FEATURES:
        return False
    return bool((vectors.concentration.median_ratios > _MAX_NEAREST_TO_MEDIAN_RATIO).mean() > 2 / 3)


def _choose_sample_size(vectors: VectorStore, k: int, budget: float) -> int | None:
    """Return the row count of the larger sample tree, or None if `budget` does not amortize it."""
    row_count = vectors.row_count
    sizes = [min(max(row_count // 24, 8 * k, min(row_count // 4, 2048)), 2**15, row_count)]
    if row_count <= 2**13:
        sizes.insert(0, row_count)  # needs no extrapolation
    for size in sizes:
        cost = cost_model.estimate_tree_sampling_cost(size, vectors.feature_count, vectors.row_cost)
        if cost < budget * _MAX_SAMPLING_FRACTION:
            return size
    return None


def _extrapolate_query_cost(
    vectors: VectorStore, sample_size: int, k: int, budget: float, thread_count: int
) -> float:
    """Fit a power law to the query costs of two sample trees, and evaluate it for all rows."""
    smaller_cost, _ = _measure_sample_cost(vectors, 1 + sample_size // 8, k, thread_count)
    cost, neighbors = _measure_sample_cost(vectors, sample_size, k, thread_count)
    exponent = math.log(cost / smaller_cost, 8)
    # Trees with few leaves overestimate the exponent, and so the cost by up to a factor of 2.
    larger_size = 4 * sample_size
    larger_build_cost = cost_model.estimate_tree_build_cost(larger_size, vectors.feature_count)
    if (
        exponent < 0.9
        and larger_size <= min(vectors.row_count // 2, 2**14)
        and larger_build_cost < budget * _MAX_RESAMPLING_FRACTION
    ):
        smaller_cost = cost
        sample_size = larger_size
        cost, neighbors = _measure_sample_cost(vectors, sample_size, k, thread_count)
        exponent = math.log(cost / smaller_cost, 4)
    # The tree may separate clusters, and yet scan the query's whole cluster.
    is_wide = vectors.feature_count >= _MIN_CONCENTRATED_FEATURES
    min_exponent = 0.75 if is_wide and _has_high_local_dimension(neighbors) else 0.1
    exponent = min(max(exponent, min_exponent), 1.0)
    exponent *= 0.5 + 0.45 * exponent  # it decreases as the tree grows
    return cost * (vectors.row_count / sample_size) ** exponent


def plan_kd_tree(
    vectors: VectorStore, k: int, budget: float, thread_count: int
) -> PlanCandidate | None:
    """Return a KD-tree's candidate, with a query cost that is estimated from sample trees.

    Returns None if the tree cannot cost less than `budget`, the nanoseconds of the best other plan.
    """
    build_cost = cost_model.estimate_tree_build_cost(vectors.row_count, vectors.feature_count)
    if vectors.is_sparse or not vectors.lower_bound or build_cost > budget:
        return None
    query_cost = cost_model.estimate_uniform_tree_cost(vectors.feature_count, k)
    if vectors.feature_count > _MAX_UNSAMPLED_FEATURES:
        if sample_size := _choose_sample_size(vectors, k, budget):
            if _are_distances_concentrated(vectors):
                return None
            sampled_cost = _extrapolate_query_cost(vectors, sample_size, k, budget, thread_count)
            query_cost = min(query_cost, sampled_cost)
        elif vectors.feature_count > _MAX_UNIFORM_FEATURES:
            return None
    # A leaf and its share of the internal nodes take 32 bytes a feature, and can be half full.
    has_large_boxes = 64 * vectors.feature_count / _AUTO_LEAF_SIZE > vectors.max_code_bytes
    leaf_size = 2 * _AUTO_LEAF_SIZE if has_large_boxes else _AUTO_LEAF_SIZE
    if len(vectors.ids) >= _MIN_IDS_PER_ROW * vectors.row_count:
        leaf_size = _DEDUPLICATED_LEAF_SIZE
    return PlanCandidate(
        "kd_tree",
        build_cost,
        query_cost * cost_model.estimate_tree_cache_factor(vectors.rows),
        lambda thread_count: TreeSearcher(vectors, leaf_size, False, thread_count),
    )
