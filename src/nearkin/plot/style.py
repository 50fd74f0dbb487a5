"""Shared by all plots: Axes creation, colors, legends, markers and view limits."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike

from nearkin.tables.formatting import format_count
from nearkin.utils.arrays import Array, Floats
from nearkin.utils.validation import as_rows

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
BLACK = "#222222"
GRAY = "#808080"
LIGHT_GRAY = "#e4e4e4"
_PALETTE = (BLUE, ORANGE, GREEN, RED, "#cc79a7", "#56b4e9", "#8c6d31", "#5e3c99")
_MARKERS = "os^DvP<>"
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties for user-supplied labels, so that "$" does not start mathtext."""


def get_colors(count: int) -> list[str]:
    """Return distinct colors. The first few are also colorblind-safe."""
    if count <= len(_PALETTE):
        return list(_PALETTE[:count])
    return [to_hex(colormaps["turbo"]((index + 0.5) / count)) for index in range(count)]


def prepare_axes(ax: Axes | None, figure_size: tuple[float, float] = (6.4, 4.4)) -> Axes:
    """Style `ax`, or a new Axes. Only a new one imports pyplot and so needs a backend."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=figure_size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: Axes, handles: Sequence[Artist] = (), **options: Any) -> None:
    """List `handles`, whose labels may start with an underscore, or else all labeled artists."""
    legend = ax.legend(
        handles=list(handles) or None,
        fontsize="small",
        edgecolor=LIGHT_GRAY,
        framealpha=0.9,
        **options,
    )
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT)


def scatter_points(ax: Axes, points: Floats, **options: Any) -> Artist:
    return ax.scatter(points[:, 0], points[:, 1], **options)


def scatter_classes(
    ax: Axes, points: Floats, labels: Array, classes: Array, **options: Any
) -> list[Artist]:
    """Draw each class with a distinct color and marker, and return the legend handles."""
    defaults = {"s": compute_marker_area(len(points)), "edgecolors": "white", "linewidths": 0.5}
    options = defaults | options
    colors = get_colors(len(classes))
    return [
        scatter_points(
            ax, points[labels == label], c=color, marker=marker, label=str(label), **options
        )
        for label, color, marker in zip(classes, colors, itertools.cycle(_MARKERS))
    ]


def compute_marker_area(point_count: int) -> float:
    area = min(max(900 / math.sqrt(point_count + 200), 3), 60)
    return area if point_count < 100 else area / 2


def check_points(X: ArrayLike, feature_count: int, plot_name: str) -> Floats:
    """Return X as a finite dense float64 array, which must have `feature_count` columns."""
    rows = as_rows(X)
    if rows.shape[1] != feature_count:
        raise ValueError(
            f"plot.{plot_name} requires exactly {format_count(feature_count, 'feature')}, "
            f"but the data has {rows.shape[1]}."
        )
    points = np.asarray(rows if isinstance(rows, np.ndarray) else rows.toarray(), np.float64)
    if not np.isfinite(points).all():
        raise ValueError(f"plot.{plot_name} cannot draw rows with missing or infinite values.")
    return points


def compute_view_limits(points: Floats, margin: float = 0.06) -> Floats:
    """Return the lower and upper corner of the padded bounding box, shape (2, n_features)."""
    lower = points.min(axis=0)
    upper = points.max(axis=0)
    padding = np.where(
        upper > lower, margin * (upper - lower), np.maximum(0.5, margin * abs(lower))
    )
    return np.array([lower - padding, upper + padding])
