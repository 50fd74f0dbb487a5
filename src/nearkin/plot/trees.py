"""Plots of a traced KD-tree or ball tree traversal."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Patch, Polygon, Rectangle

from nearkin.plot import balls, style
from nearkin.plot.traces import annotate_points, check_trace
from nearkin.tracing import Node, Step, Trace, TreeSearch
from nearkin.utils.arrays import Floats

_MAX_TERMINAL_NODES = 32  # drawn side by side in a diagram
_MAX_LISTED_ROWS = 3  # in one node of a diagram
_ACTION_STYLES: dict[str, dict[str, Any]] = {
    "descend": {"facecolor": "white", "edgecolor": style.BLACK},
    "scan": {"facecolor": "#cfe5f3", "edgecolor": style.BLUE},
    "prune": {"facecolor": "#f1f1f1", "edgecolor": style.GRAY, "linestyle": "--"},
}


def _get_single_tree(trace: Trace) -> TreeSearch:
    check_trace(trace)
    if not trace.trees:
        raise ValueError(
            f"This search used no tree (method={trace.method!r}). Trace a KDTree or a BallTree, "
            "or an estimator with algorithm='kd_tree' or 'ball_tree'."
        )
    if len(trace.trees) > 1:
        raise ValueError(
            f"After add, this index has {len(trace.trees)} trees. Rebuild it to plot it."
        )
    return trace.trees[0]


def _set_title(ax: Axes, trace: Trace) -> None:
    method = trace.method[0].upper() + trace.method[1:]
    ax.set_title(
        f"{method}: {trace.distances_computed:,} of {len(trace.index):,} distances computed",
        fontsize="medium",
    )


def _create_cell_patch(tree: TreeSearch, node: Node, view_limits: Floats) -> Patch:
    if node.box is not None:
        lower, upper = node.box
        return Rectangle(lower, *(upper - lower))
    assert node.ball is not None
    boundary, _ = balls.compute_boundary(tree.norm, *node.ball, view_limits)
    return Polygon(boundary)


def _draw_splits(ax: Axes, tree: TreeSearch, view_limits: Floats) -> None:
    """Draw each visited node's splitting line, clipped to the node's region."""
    regions = {0: view_limits}
    for step in tree.steps:
        if step.action != "descend":
            continue
        node = tree.nodes[step.node]
        left_region, right_region, line = (regions[node.number].copy() for _ in range(3))
        left_region[1, node.feature] = node.split
        right_region[0, node.feature] = node.split
        line[:, node.feature] = node.split
        regions[2 * node.number + 1] = left_region
        regions[2 * node.number + 2] = right_region
        ax.plot(*line.T, color=style.BLACK, lw=max(1.3 - 0.25 * node.depth, 0.4), zorder=1.2)


def tree_cells(trace: Trace, *, ax: Axes | None = None) -> Axes:
    """Plot a tree over two features: its splits, the scanned and pruned nodes, and the final ball.

    Parameters
    ----------
    trace : Trace
        The result of `nearkin.trace` on a KD-tree or a ball tree.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> X, _, query, _ = nk.datasets.bean_pods()
    >>> tree_cells(nk.trace(nk.KDTree(X, leaf_size=2), query)).get_title()
    'KD-tree: 4 of 8 distances computed'
    """
    tree = _get_single_tree(trace)
    points = style.check_points(tree.points, 2, "tree_cells")
    ax = style.prepare_axes(ax, (5.8, 5))
    view_limits = style.compute_view_limits(np.vstack([points, tree.query]))
    handles: list[Artist] = []
    for action, label in (("prune", "Pruned"), ("scan", "Scanned")):
        patches = [
            _create_cell_patch(tree, tree.nodes[step.node], view_limits)
            for step in tree.steps
            if step.action == action
        ]
        action_style = _ACTION_STYLES[action]
        ax.add_collection(PatchCollection(patches, alpha=0.8, gid=action, zorder=1, **action_style))
        handles.append(Patch(label=label, **action_style))
    area = 0.6 * style.compute_marker_area(len(points))
    style.scatter_points(ax, points, s=area, c=style.BLACK, lw=0, zorder=3)
    annotate_points(ax, trace, tree.ids, points, np.isin(tree.ids, trace.neighbors))
    balls.draw_ball(ax, tree.norm, tree.query, tree.reach, points)
    _draw_splits(ax, tree, np.column_stack([ax.get_xlim(), ax.get_ylim()]))
    style.add_legend(ax, handles, loc="upper left", bbox_to_anchor=(1, 1))
    _set_title(ax, trace)
    return ax


def _format_step(trace: Trace, node: Node, step: Step) -> str:
    if node.feature is None and len(node.ids) <= _MAX_LISTED_ROWS:
        content = ", ".join(map(trace.name, sorted(node.ids)))
    elif step.action == "descend":
        content = f"feature {node.feature} at {node.split:.4g}"
    else:
        content = f"{len(node.ids):,} rows"
    comparison = f" > {step.limit:.4g}" if step.action == "prune" else ""
    return f"{step.action} node {node.number}\n{content}\nbound {step.bound:.4g}{comparison}"


def tree_diagram(trace: Trace, *, ax: Axes | None = None) -> Axes:
    """Plot the visited nodes as a diagram, numbered in traversal order, with their lower bounds.

    Parameters
    ----------
    trace : Trace
        The result of `nearkin.trace` on a tree, with at most 32 scanned and pruned nodes.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> X, _, query, names = nk.datasets.bean_pods()
    >>> ax = tree_diagram(nk.trace(nk.KDTree(X, leaf_size=2), query, names=names))
    """
    tree = _get_single_tree(trace)
    actions = {step.node: step.action for step in tree.steps}
    terminal_nodes = [number for number in tree.nodes if actions.get(number) in ("scan", "prune")]
    if len(terminal_nodes) > _MAX_TERMINAL_NODES:
        raise ValueError(
            f"The search scanned or pruned {len(terminal_nodes):,} nodes; the limit for a diagram "
            f"is {_MAX_TERMINAL_NODES}. Print the trace, or use a larger leaf_size."
        )
    x_positions = {number: float(index) for index, number in enumerate(terminal_nodes)}
    for number in sorted(actions.keys() - x_positions.keys(), reverse=True):
        x_positions[number] = (x_positions[2 * number + 1] + x_positions[2 * number + 2]) / 2
    level_count = 1 + max(tree.nodes[number].depth for number in terminal_nodes)

    ax = style.prepare_axes(ax, (max(1.6 * len(terminal_nodes), 4), 0.6 + 1.2 * level_count))
    for step_number, step in enumerate(tree.steps, 1):
        node = tree.nodes[step.node]
        ax.text(
            x_positions[node.number],
            node.depth,
            f"{step_number}. {_format_step(trace, node, step)}",
            ha="center",
            va="center",
            fontsize="small",
            bbox={"boxstyle": "round,pad=0.45", **_ACTION_STYLES[step.action]},
            **style.LITERAL_TEXT,
        )
        if node.depth > 0:
            parent = (node.number - 1) // 2
            edge_x = [x_positions[node.number], x_positions[parent]]
            ax.plot(edge_x, [node.depth, node.depth - 1], color=style.GRAY, lw=1)
    ax.set(xlim=(-0.55, len(terminal_nodes) - 0.45), ylim=(level_count - 0.55, -0.45))
    ax.set_axis_off()
    _set_title(ax, trace)
    return ax
