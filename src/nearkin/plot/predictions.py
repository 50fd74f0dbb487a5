"""A fitted model's predictions over one or two features."""

from collections.abc import Callable
from typing import Any, Protocol

import narwhals.stable.v2 as nw
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from nearkin.plot import style
from nearkin.utils.arrays import Array, Floats
from nearkin.utils.validation import check_parameter, check_positive_int

_MAX_RESOLUTION = 2000
_MAX_LEGEND_ENTRIES = 12


class _SupportsPredict(Protocol):
    def predict(self, X: Any, /) -> ArrayLike: ...


def _predict_grid(model: _SupportsPredict, grid: Floats, X: Any) -> Array:
    """Predict at `grid`, converted to the type of X because a model checks feature names."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    queries: Any = grid
    if isinstance(frame, nw.DataFrame):
        columns = dict(zip(frame.columns, grid.T, strict=True))
        queries = nw.from_dict(columns, backend=frame.implementation).to_native()
    predictions = np.asarray(model.predict(queries))
    if predictions.size != len(grid):
        raise ValueError(f"model must predict one value per row; got shape {predictions.shape}.")
    return predictions.ravel()


def _check_targets(y: ArrayLike, row_count: int) -> Array:
    targets = np.asarray(y)
    if targets.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"y must have one value for each of {row_count} rows; got shape {targets.shape}."
        )
    return targets.ravel()


def _get_feature_names(X: Any, feature_count: int) -> list[str]:
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return list(map(str, frame.columns))
    return [f"Feature {index}" for index in range(feature_count)]


def decision_regions(
    model: _SupportsPredict,
    X: ArrayLike,
    y: ArrayLike,
    *,
    truth: _SupportsPredict | None = None,
    resolution: int = 300,
    ax: Axes | None = None,
) -> Axes:
    """Plot a classifier's decision regions over two features, with the rows on top.

    Parameters
    ----------
    model : fitted classifier
    X : array-like of shape (n_rows, 2)
    y : array-like of shape (n_rows,)
    truth : fitted classifier, optional
        Its decision boundary is dashed. A `datasets.GaussianMixture` gives the Bayes boundary.
    resolution : int, default=300
        The number of grid points along each axis, from 2 to 2,000.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, _, _ = nk.datasets.bean_pods()
    >>> ax = decision_regions(nk.KNeighborsClassifier(3).fit(X, y), X, y)
    """
    points = style.check_points(X, 2, "decision_regions")
    labels = _check_targets(y, len(points))
    resolution = check_positive_int("resolution", resolution)
    check_parameter(
        2 <= resolution <= _MAX_RESOLUTION, "resolution", resolution, f"from 2 to {_MAX_RESOLUTION}"
    )
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise ValueError("y must hold class labels, but it has fractional or missing values.")
    view_limits = style.compute_view_limits(points)
    x_values, y_values = np.linspace(view_limits[0], view_limits[1], resolution).T
    grid = np.column_stack([axis.ravel() for axis in np.meshgrid(x_values, y_values)])
    predictions = _predict_grid(model, grid, X)
    classes = np.union1d(np.unique(labels), np.unique(predictions))
    class_indices = np.searchsorted(classes, predictions).reshape(resolution, resolution)

    ax = style.prepare_axes(ax, (5.6, 5))
    ax.pcolormesh(
        x_values,
        y_values,
        class_indices,
        cmap=ListedColormap(style.get_colors(len(classes))),
        vmin=-0.5,
        vmax=len(classes) - 0.5,
        alpha=0.22,
        rasterized=True,
    )
    handles = style.scatter_classes(ax, points, labels, classes)
    if len(handles) > _MAX_LEGEND_ENTRIES:
        handles = []
    if truth is not None:
        true_labels = _predict_grid(truth, grid, X).reshape(resolution, resolution)
        for label in np.unique(true_labels)[1:]:  # the other classes cover the first's boundary
            mask = (true_labels == label).astype(np.float64)
            ax.contour(
                x_values, y_values, mask, [0.5], colors=style.BLACK, linewidths=1, linestyles="--"
            )
        handles.append(Line2D([], [], color=style.BLACK, lw=1, ls="--", label="True boundary"))
    if handles:
        style.add_legend(ax, handles, loc="upper left")
    x_name, y_name = _get_feature_names(X, 2)
    ax.set_xlabel(x_name, **style.LITERAL_TEXT)
    ax.set_ylabel(y_name, **style.LITERAL_TEXT)
    ax.set(xlim=view_limits[:, 0], ylim=view_limits[:, 1])
    return ax


def regression_fit(
    model: _SupportsPredict,
    X: ArrayLike,
    y: ArrayLike,
    *,
    truth: Callable[[Floats], ArrayLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a regressor's predictions over one feature, with the rows.

    Parameters
    ----------
    model : fitted regressor
    X : array-like of shape (n_rows, 1)
    y : array-like of shape (n_rows,)
    truth : callable, optional
        The true function, drawn dashed.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y = nk.datasets.noisy_sine()
    >>> ax = regression_fit(nk.KNeighborsRegressor().fit(X, y), X, y, truth=np.sin)
    """
    points = style.check_points(X, 1, "regression_fit")
    targets = _check_targets(y, len(points)).astype(np.float64)
    lower, upper = style.compute_view_limits(points, margin=0.02)
    grid = np.linspace(lower, upper, 1000)
    predictions = _predict_grid(model, grid, X)

    ax = style.prepare_axes(ax)
    area = style.compute_marker_area(len(points))
    ax.scatter(points[:, 0], targets, s=area, c=style.GRAY, alpha=0.6, lw=0, label="Training rows")
    if truth is not None:
        true_values = np.ravel(truth(grid))
        ax.plot(grid, true_values, color=style.BLACK, lw=1, ls="--", label="True function")
    ax.plot(grid, predictions, color=style.BLUE, lw=1.8, label="Prediction")
    ax.set_xlabel(_get_feature_names(X, 1)[0], **style.LITERAL_TEXT)
    ax.set_ylabel("Target")
    style.add_legend(ax)
    return ax
