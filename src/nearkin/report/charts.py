"""Which charts the report shows for a task, with their captions."""

from typing import Any, NamedTuple

import numpy as np

from nearkin.auto.model import AutoModel
from nearkin.auto.scores import HeldOutScores, RankingCurve
from nearkin.plot import style
from nearkin.report import figures
from nearkin.report.rows import format_text

_COVERAGE = 0.9
_MAX_CURVES = 6


class Chart(NamedTuple):
    title: str
    url: str
    caption: str


def build_regression_charts(model: AutoModel, scores: HeldOutScores) -> list[Chart]:
    caption = "Each dot is a held-out row. A perfect prediction lies on the dashed line."
    charts = [Chart("Predicted against actual", figures.render_predictions(scores), caption)]
    held_out = model.get_held_out()
    intervals = model.cross_validate_intervals(_COVERAGE)
    if np.isfinite(intervals).all():
        lower, upper = intervals.T
        is_covered = (lower <= held_out.targets) & (held_out.targets <= upper)
        url = figures.render_coverage(held_out.estimates[:, 0], is_covered, _COVERAGE)
        caption = (
            f"The {_COVERAGE:.0%} intervals contain the actual value for {is_covered.mean():.0%} "
            f"of held-out rows. Their median width is {format_text(np.median(upper - lower))}."
        )
        charts.append(Chart("Interval coverage", url, caption))
    return charts


def build_classification_charts(scores: HeldOutScores) -> tuple[list[Chart], list[tuple[Any, str]]]:
    """Return the charts, and each class's color if they show several classes."""
    if np.isnan(scores.roc_auc):
        return [], []
    classes = scores.classes
    probabilities = scores.probabilities
    assert classes is not None
    assert probabilities is not None
    if scores.positive_class is None:
        indices = np.argsort(-scores.support, kind="stable")[:_MAX_CURVES]
        indices = indices[scores.support[indices] > 0]
        legend = list(zip(classes[indices], style.get_colors(len(indices)), strict=True))
        subject = "a class"
        calibration_subject = "the predicted class"
        confidences = probabilities.max(axis=1)
        outcomes = scores.predictions == scores.truth
    else:
        indices = np.flatnonzero(classes == scores.positive_class)
        legend = []
        subject = calibration_subject = f"class {format_text(scores.positive_class)}"
        confidences = probabilities[:, indices[0]]
        outcomes = scores.truth == scores.positive_class
    curves = [
        RankingCurve.from_scores(scores.truth == classes[index], probabilities[:, index])
        for index in indices
    ]
    charts = [
        Chart(
            "ROC curve",
            figures.render_roc_curves(curves),
            f"How much of {subject} each threshold finds, against how many other rows it flags. "
            "The dashed line is chance.",
        ),
        Chart(
            "Precision and recall",
            figures.render_precision_curves(curves),
            f"How many of the rows flagged as {subject} are right, as a lower threshold finds more "
            "of them.",
        ),
        Chart(
            "Calibration",
            figures.render_calibration(confidences, outcomes),
            f"Rows grouped by the probability of {calibration_subject}. Calibrated probabilities "
            "lie on the dashed line, within the bars of two standard errors.",
        ),
    ]
    return charts, legend
