"""Validation curves over k, and histograms of distances."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from nearkin.plot import style
from nearkin.tables.formatting import format_count
from nearkin.theory import BiasVariance, Concentration
from nearkin.utils.arrays import Floats
from nearkin.utils.validation import check_parameter

_MAX_MARKERS = 40  # longer curves are drawn without markers
_MAX_LINEAR_K_RATIO = 30  # a wider range of k gets a log scale, which keeps small k legible


def _check_curve_values(name: str, values: ArrayLike, k_count: int) -> Floats:
    array = np.asarray(values, np.float64)
    if array.shape != (k_count,):
        raise ValueError(
            f"{name} must have one value for each of {k_count} k; got shape {array.shape}."
        )
    return array


def _format_k_axis(ax: Axes) -> None:
    min_k, max_k = ax.dataLim.intervalx
    if max_k > _MAX_LINEAR_K_RATIO * min_k:
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_xlabel("Neighbours, k")
    ax.grid(axis="y", color=style.LIGHT_GRAY)
    ax.set_axisbelow(True)


def error_against_k(
    k: ArrayLike,
    errors: ArrayLike,
    standard_errors: ArrayLike | None = None,
    *,
    label: str | None = None,
    chosen: int | None = None,
    ax: Axes | None = None,
    **line: Any,
) -> Axes:
    """Plot a validation curve: the error as a function of k.

    Call it again with the same Axes and another `label` to compare curves.

    Parameters
    ----------
    k, errors : array-like of shape (n_k,)
    standard_errors : array-like of shape (n_k,), optional
        Drawn as a band of one standard error around the curve.
    label : str, optional
        The curve's legend entry.
    chosen : int, optional
        A value of `k` to circle.
    ax : matplotlib.axes.Axes, optional
    **line
        Properties of the line, such as `color` and `linestyle`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = error_against_k([1, 5, 25], [0.22, 0.17, 0.19], chosen=5)
    """
    k_values = np.asarray(k, np.float64)
    is_valid = k_values.ndim == 1 and len(k_values) > 0
    is_valid = is_valid and bool((np.isfinite(k_values) & (k_values >= 1)).all())
    check_parameter(is_valid, "k", k, "a list of numbers of 1 or more")
    order = np.argsort(k_values)
    k_values = k_values[order]
    error_values = _check_curve_values("errors", errors, len(order))[order]
    check_parameter(chosen is None or chosen in k_values, "chosen", chosen, "one of k")
    if standard_errors is not None:
        margins = _check_curve_values("standard_errors", standard_errors, len(order))[order]
        check_parameter(not (margins < 0).any(), "standard_errors", standard_errors, "non-negative")

    ax = style.prepare_axes(ax)
    previous_curves = [artist for artist in ax.lines if artist.get_gid() == "curve"]
    defaults: dict[str, Any] = {
        "marker": "o" if len(k_values) <= _MAX_MARKERS else "",
        "markersize": 3.5,
        "color": style.get_colors(len(previous_curves) + 1)[-1],
    }
    (curve,) = ax.plot(k_values, error_values, **defaults | line)
    curve.set_gid("curve")
    color = curve.get_color()
    if standard_errors is not None:
        ax.fill_between(
            k_values, error_values - margins, error_values + margins, color=color, alpha=0.18, lw=0
        )
    if chosen is not None:
        point = chosen, error_values[k_values == chosen][0]
        ax.scatter(*point, s=110, facecolors="none", edgecolors=color, linewidths=1.5, zorder=3)
        ax.annotate(
            f"k = {chosen}",
            point,
            (0, 12),
            textcoords="offset points",
            ha="center",
            fontsize="small",
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1},
        )
    if label is not None:
        curve.set_label(str(label))
        # get_legend_handles_labels omits labels that start with an underscore.
        handles, _ = ax.get_legend_handles_labels()
        labeled_curves = [
            artist for artist in previous_curves if not str(artist.get_label()).startswith("_child")
        ]
        style.add_legend(ax, list(dict.fromkeys([*handles, *labeled_curves, curve])))
    _format_k_axis(ax)
    ax.set_ylabel("Error")
    return ax


def bias_variance(parts: BiasVariance, *, ax: Axes | None = None) -> Axes:
    """Plot the squared bias, the variance and their sum against k, and circle the best k.

    Parameters
    ----------
    parts : BiasVariance
        The result of `theory.bias_variance`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> X, _ = nk.datasets.noisy_sine()
    >>> ax = bias_variance(nk.theory.bias_variance(np.sin, X, X, range(1, 30), noise=0.3))
    """
    check_parameter(
        isinstance(parts, BiasVariance), "parts", parts, "a result of theory.bias_variance"
    )
    ax = error_against_k(parts.k, parts.squared_bias, label="Squared bias", marker="", ax=ax)
    error_against_k(parts.k, parts.variance, label="Variance", marker="", ax=ax)
    error_against_k(
        parts.k,
        parts.error,
        label="Total",
        chosen=parts.best_k,
        ax=ax,
        color=style.BLACK,
        marker="",
        linestyle="--",
    )
    ax.set_ylabel("Expected squared error")
    ax.set_ylim(bottom=0)
    style.add_legend(ax, loc="upper center")
    return ax


def concentration(
    measured: Concentration | Sequence[Concentration], *, ax: Axes | None = None
) -> Axes:
    """Plot histograms of distances, each relative to its query's mean distance.

    Parameters
    ----------
    measured : Concentration or sequence of Concentration
        Results of `theory.concentration`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> ax = concentration(nk.theory.concentration(nk.datasets.uniform_cube(200, 10)))
    """
    results = list(measured) if isinstance(measured, Sequence) else [measured]
    is_valid = bool(results) and all(isinstance(result, Concentration) for result in results)
    check_parameter(is_valid, "measured", measured, "one or more results of theory.concentration")
    ax = style.prepare_axes(ax)
    for result, color in zip(results, style.get_colors(len(results)), strict=True):
        means = result.distances.mean(axis=1, keepdims=True)
        ratios = np.ones_like(result.distances)
        np.divide(result.distances, means, out=ratios, where=means > 0)
        counts, bin_edges = np.histogram(ratios, 50, (ratios.min(), np.quantile(ratios, 0.9999)))
        heights = counts / counts.max()
        label = f"{format_count(result.n_features, 'feature')}: spread {result.spread:.3f}"
        ax.stairs(heights, bin_edges, fill=True, color=color, alpha=0.15)
        ax.stairs(heights, bin_edges, color=color, lw=1.5, label=label)
    legend_height = 0.1 * (len(results) + 1)
    ax.set(xlabel="Distance / the query's mean distance", ylabel="Rows, scaled to the peak")
    ax.set(xlim=(0, None), ylim=(0, 1 + legend_height), yticks=[0, 0.5, 1])
    style.add_legend(ax, loc="upper right")
    return ax
