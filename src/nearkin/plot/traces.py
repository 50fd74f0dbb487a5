"""Plots of a traced query's neighbors and votes."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from nearkin.indexes.precomputed import PrecomputedIndex
from nearkin.plot import balls, style
from nearkin.tables.formatting import format_count
from nearkin.tracing import Trace
from nearkin.utils.arrays import Bools, Floats, Ints
from nearkin.utils.validation import check_parameter, check_positive_int

_MAX_ANNOTATED_ROWS = 30  # more annotations would hide the points


def check_trace(trace: Trace) -> None:
    check_parameter(isinstance(trace, Trace), "trace", type(trace), "a result of nearkin.trace")


def annotate_points(ax: Axes, trace: Trace, ids: Ints, points: Floats, is_neighbor: Bools) -> None:
    """Circle the neighbors and, if there are few points, write each row's name."""
    area = 3 * style.compute_marker_area(len(points))
    style.scatter_points(
        ax, points[is_neighbor], s=area, facecolors="none", edgecolors=style.BLACK, lw=1, zorder=4
    )
    if len(ids) > _MAX_ANNOTATED_ROWS:
        return
    for row_id, point in zip(ids, points, strict=True):
        ax.annotate(
            trace.name(row_id),
            point,
            xytext=(6, 5),
            textcoords="offset points",
            fontsize="small",
            **style.LITERAL_TEXT,
        )


def _set_title(ax: Axes, trace: Trace) -> None:
    title = f"{trace.metric.capitalize()}, {format_count(len(trace.neighbors), 'neighbour')}"
    if vote := trace.vote:
        title += f": predicts {vote.prediction if vote.totals else format(vote.prediction, '.4g')}"
    ax.set_title(title, fontsize="medium", **style.LITERAL_TEXT)


def neighborhood(trace: Trace, *, ax: Axes | None = None) -> Axes:
    """Plot the rows, the query (a star), its neighbors (circled) and their enclosing ball.

    Parameters
    ----------
    trace : Trace
        The result of `nearkin.trace` on data with two features.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, _ = nk.datasets.bean_pods()
    >>> neighborhood(nk.trace(nk.KNeighborsClassifier(3).fit(X, y), query)).get_title()
    'Euclidean, 3 neighbours: predicts B'
    """
    check_trace(trace)
    index = trace.index
    if isinstance(index, PrecomputedIndex):
        raise ValueError("plot.neighborhood requires features, not metric='precomputed'.")
    if not np.isin(trace.ids, index.ids).all():
        raise ValueError("Rows have been removed since this trace was made. Trace the query again.")
    (query,) = style.check_points(trace.query, 2, "neighborhood")
    points = style.check_points(index.rows_of(trace.ids), 2, "neighborhood")

    ax = style.prepare_axes(ax, (5.4, 5))
    vote = trace.vote
    if vote and vote.totals:
        classes = np.array(list(vote.totals), object)
        style.add_legend(ax, style.scatter_classes(ax, points, vote.targets, classes, zorder=3))
    else:
        colors = vote.targets if vote else style.BLUE
        area = style.compute_marker_area(len(points))
        style.scatter_points(ax, points, s=area, c=colors, lw=0, zorder=3)
    annotate_points(ax, trace, trace.ids, points, trace.is_neighbor)
    balls.draw_ball(ax, index.metric, query, trace.radius, points)
    _set_title(ax, trace)
    return ax


def votes(trace: Trace, *, max_rows: int = 15, ax: Axes | None = None) -> Axes:
    """Plot the nearest rows' distances as bars, labeled with each neighbor's weight.

    Parameters
    ----------
    trace : Trace
        The result of `nearkin.trace`, on any number of features.
    max_rows : int, default=15
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, names = nk.datasets.bean_pods()
    >>> ax = votes(nk.trace(nk.KNeighborsClassifier(3).fit(X, y), query, names=names))
    """
    check_trace(trace)
    bar_count = min(check_positive_int("max_rows", max_rows), len(trace.ids))
    ax = style.prepare_axes(ax)
    vote = trace.vote
    bar_colors = [style.BLUE] * bar_count
    if vote and vote.totals:
        class_colors = dict(zip(vote.totals, style.get_colors(len(vote.totals)), strict=True))
        bar_colors = [class_colors[label] for label in vote.targets[:bar_count].tolist()]
        handles = [
            Patch(color=color, label=f"{label}: probability {vote.shares[label]:.3f}")
            for label, color in class_colors.items()
            if color in bar_colors
        ]
        style.add_legend(ax, handles, loc="upper left", bbox_to_anchor=(1, 1))
    bars = ax.barh(range(bar_count), trace.distances[:bar_count], color=bar_colors)
    bar_labels = [""] * bar_count
    for rank, bar in enumerate(bars):
        bar.set_alpha(1 if trace.is_neighbor[rank] else 0.25)
        if vote and trace.is_neighbor[rank]:
            target_text = "" if vote.totals else f"target {vote.targets[rank]:.4g}, "
            bar_labels[rank] = f"{target_text}weight {vote.weights[rank]:.4g}"
    ax.bar_label(bars, bar_labels, padding=4, fontsize="small")
    row_names = [trace.name(row_id) for row_id in trace.ids[:bar_count]]
    ax.set_yticks(range(bar_count), row_names, **style.LITERAL_TEXT)
    ax.yaxis.set_inverted(True)
    ax.margins(x=0.3)
    ax.set_xlabel("Distance")
    _set_title(ax, trace)
    return ax
