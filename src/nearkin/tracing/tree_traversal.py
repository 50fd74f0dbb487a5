"""Reconstruct a tree's nodes and the steps of one traversal.

The kernel logs only (action, node) pairs, so traced and untraced searches share their code. Lower
bounds and pruning thresholds are recomputed here with the index's distance kernel.
"""

import numpy as np

from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.trees import TreeSearcher, compute_node_ranges
from nearkin.kernels.distance import DistanceComputer
from nearkin.kernels.tree_search import DESCEND, SCAN, trace_tree
from nearkin.metrics import Metric
from nearkin.tracing.record import Node, Step, TreeSearch
from nearkin.utils.arrays import EMPTY_FLOATS, EMPTY_INTS, Floats, Ints


def _collect_nodes(searcher: TreeSearcher) -> dict[int, Node]:
    """Return the tree's nodes in preorder."""
    tree = searcher.tree
    vectors = searcher.vectors
    row_ranges = compute_node_ranges(vectors.row_count, tree.leaf_size, searcher.level_count)
    id_ranges = (
        vectors.duplicate_offsets[row_ranges] if len(vectors.duplicate_offsets) else row_ranges
    ).tolist()
    row_counts = np.diff(row_ranges)[:, 0]
    # Users get copies, because kernels read the originals without bounds checks.
    ids = vectors.ids.copy()
    regions = tree.nodes.copy()
    is_ball_tree = searcher.name == "ball_tree"
    nodes = {}
    stack = [0]
    while stack:
        number = stack.pop()
        is_leaf = row_counts[number] <= tree.leaf_size
        region = regions[number]
        nodes[number] = Node(
            number,
            ids[slice(*id_ranges[number])],
            feature=None if is_leaf else int(tree.split_features[number]),
            split=None if is_leaf else float(tree.split_values[number]),
            box=None if is_ball_tree else region.reshape(2, -1),
            ball=(region[:-1], float(region[-1])) if is_ball_tree else None,
        )
        if not is_leaf:
            stack += [2 * number + 2, 2 * number + 1]
    return nodes


def _compute_lower_bounds(
    searcher: TreeSearcher, norm: Metric, node_numbers: Ints, query: Floats
) -> Floats:
    """Return a lower bound, in `norm`, on the distance from `query` to each node's rows."""
    tree = searcher.tree
    regions = tree.nodes[node_numbers]
    if searcher.name != "ball_tree":
        lower_corners, upper_corners = np.hsplit(regions, 2)
        return DistanceComputer(norm, query.clip(lower_corners, upper_corners)).compute_distances(
            query
        )
    bounds = (
        DistanceComputer(norm, regions[:, :-1].copy()).compute_distances(query) - regions[:, -1]
    )
    # A ball can extend across its parent's splitting plane, which the search also tests.
    has_parent = node_numbers > 0
    parents = (node_numbers[has_parent] - 1) // 2
    is_left_child = node_numbers[has_parent] % 2 == 1
    features = tree.split_features[parents]
    plane_offsets = (query[features] - tree.split_values[parents]) * tree.axis_scales[features]
    plane_bounds = np.where(is_left_child, plane_offsets, -plane_offsets)
    bounds[has_parent] = np.fmax(bounds[has_parent], plane_bounds)
    return np.fmax(bounds, 0)


def trace_traversal(
    searcher: TreeSearcher, query: Queries, params: SearchParams, distances_by_id: Floats
) -> TreeSearch:
    """Run one logged traversal. `distances_by_id` is NaN for rows that are filtered out."""
    vectors = searcher.vectors
    query_point = query.records[0]
    # Row 0 holds the entry count, and each node is visited at most once.
    log = np.zeros((len(searcher.tree.nodes) + 1, 2), np.int64)
    trace_tree(
        searcher.tree, vectors.kernel_view, query.records, create_result_handler(params, 1), log
    )
    actions, node_numbers = log[1 : log[0, 0] + 1].T

    norm = vectors.lower_bound.norm if vectors.lower_bound else vectors.metric
    squared_norm_divisor = vectors.lower_bound.squared_norm_divisor if vectors.lower_bound else 0.0
    bounds = _compute_lower_bounds(searcher, norm, node_numbers, query_point)
    vectors.metric.raise_pending_error(EMPTY_FLOATS)
    nodes = _collect_nodes(searcher)
    threshold = np.inf if params.k else float(params.radii[0])
    best_distances = EMPTY_FLOATS
    steps = []
    for action, number, bound in zip(actions, node_numbers.tolist(), bounds.tolist(), strict=True):
        if squared_norm_divisor:
            bound = bound * bound / squared_norm_divisor
        if action == DESCEND:
            steps.append(Step("descend", number, bound, threshold, EMPTY_INTS, EMPTY_FLOATS))
        elif action == SCAN:
            ids = nodes[number].ids
            ids = ids[~np.isnan(distances_by_id[ids])]
            ids = ids[np.lexsort((ids, distances_by_id[ids]))]
            steps.append(Step("scan", number, bound, threshold, ids, distances_by_id[ids]))
            if params.k:
                best_distances = np.sort(np.append(best_distances, distances_by_id[ids]))
                best_distances = best_distances[: params.k]
                if len(best_distances) == params.k:
                    threshold = float(best_distances[-1])
        else:
            steps.append(Step("prune", number, bound, threshold, EMPTY_INTS, EMPTY_FLOATS))
    pruning_radius = (
        float(np.sqrt(threshold * squared_norm_divisor)) if squared_norm_divisor else threshold
    )
    points = vectors.get_points(vectors.get_id_positions())
    return TreeSearch(nodes, steps, nodes[0].ids, points, query_point, norm, pruning_radius)
