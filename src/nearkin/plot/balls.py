"""The boundary of a ball under any metric, computed with the metric's distance kernel."""

import numpy as np
from matplotlib.axes import Axes

from nearkin.indexes.queries import Queries
from nearkin.kernels.distance import DistanceComputer
from nearkin.metrics import Metric
from nearkin.plot import style
from nearkin.utils.arrays import Floats

_RAY_COUNT = 720
_BISECTION_STEPS = 30
_RAY_LENGTH = 3.0  # in view sizes; an unbounded ball, such as the cosine wedge, is clipped there
_MAX_EQUAL_ASPECT_RATIO = 5.0  # features whose ranges are within this factor share one scale


def _has_equal_aspect(view_limits: Floats) -> bool:
    ranges = view_limits[1] - view_limits[0]
    return bool(ranges.max() < _MAX_EQUAL_ASPECT_RATIO * ranges.min())


def compute_boundary(
    metric: Metric, center: Floats, radius: float, view_limits: Floats
) -> tuple[Floats, bool]:
    """Return boundary points, found by bisection along rays, and whether the ball is bounded."""
    angles = np.linspace(0, 2 * np.pi, _RAY_COUNT + 1)
    ranges = view_limits[1] - view_limits[0]
    lengths = _RAY_LENGTH * (ranges.max() if _has_equal_aspect(view_limits) else ranges)
    rays = np.column_stack([np.cos(angles), np.sin(angles)]) * lengths
    query = Queries.from_rows(metric, metric.transform_rows(center[None])).records[0]
    ray_fractions = np.zeros(len(rays))
    step = 0.5
    for _ in range(_BISECTION_STEPS):
        rows = metric.transform_rows(center + rays * (ray_fractions + step)[:, None])
        distances = DistanceComputer(
            metric, rows, metric.compute_row_scales(rows)
        ).compute_distances(query)
        metric.raise_pending_error(distances)
        ray_fractions[distances <= radius] += step
        step /= 2
    return center + rays * ray_fractions[:, None], bool(ray_fractions.max() < 0.5)


def draw_ball(ax: Axes, metric: Metric, center: Floats, radius: float | None, rows: Floats) -> None:
    """Draw the query and the ball around it, and fit the view to them and to `rows`."""
    visible_points = np.vstack([rows, center])
    if radius is not None:
        boundary, is_bounded = compute_boundary(
            metric, center, radius, style.compute_view_limits(visible_points)
        )
        ax.fill(*boundary.T, color=style.GREEN, alpha=0.12, lw=0, zorder=1.5)
        ax.plot(*boundary.T, color=style.GREEN, lw=1.3, gid="ball")
        if is_bounded:
            visible_points = np.vstack([visible_points, boundary])
    style.scatter_points(
        ax, center[None], s=150, marker="*", c=style.BLACK, edgecolors="white", lw=0.5, zorder=5
    )
    view_limits = style.compute_view_limits(visible_points, margin=0.1)
    ax.set(xlim=view_limits[:, 0], ylim=view_limits[:, 1])
    if _has_equal_aspect(view_limits):  # so that a Euclidean ball is a circle
        ax.set_aspect("equal")
