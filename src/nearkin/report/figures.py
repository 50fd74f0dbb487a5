"""The report's charts, as SVG data URLs. They contain no user-supplied text."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nearkin import plot
from nearkin.auto.scores import HeldOutScores, RankingCurve
from nearkin.diagnostics.advice import Curve
from nearkin.diagnostics.sampling import sample_indices
from nearkin.plot import style
from nearkin.tables.formatting import format_number
from nearkin.utils.arrays import Bools, Floats

_MAX_POINTS = 1500
_MAX_CALIBRATION_BINS = 10
_MIN_CALIBRATION_BIN_SIZE = 30
_MIN_LOG_SCALE_RANGE = 30
_REFERENCE_LINE: dict[str, Any] = {"color": style.GRAY, "linewidth": 1, "linestyle": "--"}
_NUMBER_FORMATTER = ticker.FuncFormatter(lambda value, _: format_number(value))


def _render_data_url(draw: Callable[[Axes], None], width: float = 4.6) -> str:
    svg = io.BytesIO()
    # A fixed salt and no date make the output reproducible.
    with matplotlib.style.context(["default", {"svg.hashsalt": "nearkin"}]):
        figure = Figure(figsize=(width, 3.2), layout="constrained")
        draw(style.prepare_axes(figure.subplots()))
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _render_rate_chart(draw: Callable[[Axes], None], x_label: str, y_label: str) -> str:
    """Render a chart of one fraction against another."""

    def draw_with_axes(ax: Axes) -> None:
        ax.set(xlabel=x_label, ylabel=y_label, xlim=(-0.01, 1.01), ylim=(-0.01, 1.02))
        draw(ax)
        ax.locator_params(nbins=5, steps=[1, 2, 5, 10])
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{100 * value:.3g}%"))

    return _render_data_url(draw_with_axes, width=3.6)


def render_error_curve(curve: Curve, k: int | None, is_classification: bool) -> str:
    def draw_curve(ax: Axes) -> None:
        plot.error_against_k(*curve, chosen=k if k in curve.k else None, ax=ax)
        if is_classification:
            ax.set_ylabel("Error rate")
            ax.set_ylim(0, max(ax.get_ylim()[1], 0.01))
            ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        else:
            ax.set_ylabel("Root mean squared error")
            ax.yaxis.set_major_formatter(_NUMBER_FORMATTER)

    return _render_data_url(draw_curve)


def render_roc_curves(curves: Sequence[RankingCurve]) -> str:
    def draw_curves(ax: Axes) -> None:
        ax.plot([0, 1], [0, 1], **_REFERENCE_LINE)
        for curve, color in zip(curves, style.get_colors(len(curves)), strict=True):
            ax.plot(
                np.append(0, curve.false_positive_rate), np.append(0, curve.recall), color=color
            )

    return _render_rate_chart(draw_curves, "False positive rate", "Recall")


def render_precision_curves(curves: Sequence[RankingCurve]) -> str:
    def draw_curves(ax: Axes) -> None:
        for curve, color in zip(curves, style.get_colors(len(curves)), strict=True):
            precision = np.append(curve.precision[0], curve.precision)
            ax.step(np.append(0, curve.recall), precision, where="pre", color=color)
        if len(curves) == 1:
            ax.axhline(curves[0].precision[-1], **_REFERENCE_LINE)

    return _render_rate_chart(draw_curves, "Recall", "Precision")


def render_calibration(probabilities: Floats, outcomes: Bools) -> str:
    """Plot the observed rate against the mean probability, in bins of equal size."""

    def draw_bins(ax: Axes) -> None:
        bin_count = np.clip(len(outcomes) // _MIN_CALIBRATION_BIN_SIZE, 1, _MAX_CALIBRATION_BINS)
        bins = np.array_split(np.argsort(probabilities, kind="stable"), bin_count)
        predicted = np.array([probabilities[indices].mean() for indices in bins])
        observed = np.array([outcomes[indices].mean() for indices in bins])
        margins = 2 * np.sqrt(predicted * (1 - predicted) / list(map(len, bins)))
        ax.plot([0, 1], [0, 1], **_REFERENCE_LINE)
        ax.errorbar(predicted, observed, margins, fmt="o", markersize=4, color=style.BLUE, lw=1)
        limit = min(1.1 * max(predicted.max(), (observed + margins).max(), 0.01), 1.02)
        ax.set(xlim=(-0.02 * limit, limit), ylim=(-0.02 * limit, limit))

    return _render_rate_chart(draw_bins, "Predicted probability", "Observed rate")


def render_predictions(scores: HeldOutScores) -> str:
    def draw_points(ax: Axes) -> None:
        indices = sample_indices(np.arange(len(scores.ids)), _MAX_POINTS)
        values = np.array([scores.predictions[indices], scores.truth[indices]])
        limits = [values.min(), values.max()]
        ax.plot(limits, limits, **_REFERENCE_LINE)
        ax.scatter(values[0], values[1], s=10, color=style.BLUE, alpha=0.4, linewidths=0)
        ax.set(xlabel="Predicted", ylabel="Actual")
        if limits[0] > 0 and limits[1] > _MIN_LOG_SCALE_RANGE * limits[0]:
            ax.set(xscale="log", yscale="log")
        else:
            ax.locator_params(nbins=4)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(_NUMBER_FORMATTER)

    return _render_data_url(draw_points)


def render_coverage(predictions: Floats, is_covered: Bools, coverage: float) -> str:
    """Plot the intervals' coverage in each fifth of the predicted value."""

    def draw_bars(ax: Axes) -> None:
        fifths = np.array_split(is_covered[np.argsort(predictions, kind="stable")], 5)
        rates = [fifth.mean() for fifth in fifths]
        bars = ax.bar(["lowest", "2nd", "3rd", "4th", "highest"], rates, color=style.BLUE)
        ax.bar_label(bars, [f"{rate:.0%}" for rate in rates], label_type="center", color="white")
        ax.axhline(coverage, color=style.BLACK, linewidth=1, linestyle="--")
        ax.set(xlabel="Fifth of the predicted value", ylabel="Inside the interval", ylim=(0, 1))
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))

    return _render_data_url(draw_bars)
