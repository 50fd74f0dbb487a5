"""The top of the report: a verdict, what it means in practice, and the main metrics."""

from typing import Literal, NamedTuple

import numpy as np

from nearkin.auto.scores import HeldOutScores
from nearkin.diagnostics.audit import Audit
from nearkin.diagnostics.formatting import format_rounded, format_value
from nearkin.tables.formatting import format_percent

type Grade = Literal["good", "fair", "poor"]

_MIN_GRADED_ROWS = 30
_MAX_GOOD_LOSS_RATIO = 0.5
_MAX_RARE_FREQUENCY = 0.25
_TOP_FRACTION = 0.1
_MAX_ZERO_FRACTION = 0.1
_SPLIT_DESCRIPTIONS = {
    "random": "Each was predicted by a model that was tuned and fitted without it.",
    "groups": "Each was predicted by a model that was tuned and fitted without its whole group.",
    "time": "Each was predicted by a model that was tuned and fitted on earlier rows only.",
    "groups and time": "Each was predicted by a model that knew only earlier rows of other groups.",
}


class Summary(NamedTuple):
    grade: Grade
    headline: str
    lead: str
    """What the model achieves, in the target's terms."""
    statistics: list[tuple[str, str]]
    """Each metric's value and description."""
    method: str
    notes: list[str]


def _grade_model(scores: HeldOutScores, audit: Audit) -> tuple[Grade, str]:
    """Return a grade and a headline, from the log loss or RMSE relative to the baseline's."""
    if any(advice.topic == "leakage" for advice in audit.advice):
        return "poor", "A column seems to give the target away, so these scores may not hold."
    if len(scores.ids) < _MIN_GRADED_ROWS:
        return "fair", "There are too few rows to judge this model."
    if not scores.beats_baseline:
        return "poor", "This model is not clearly better than a constant prediction."
    if scores.classes is None:
        is_good = scores.score <= _MAX_GOOD_LOSS_RATIO * scores.baseline
    else:
        is_good = scores.log_loss <= _MAX_GOOD_LOSS_RATIO * scores.baseline_log_loss
    if is_good:
        return "good", "This model is much better than a constant prediction."
    return "fair", "This model is better than a constant prediction, but much error remains."


def _describe_regression(scores: HeldOutScores, target: str) -> str:
    if np.mean(scores.truth == 0) > _MAX_ZERO_FRACTION or scores.truth.min() < 0:
        return (
            f"Its predictions of {target} are off by {format_rounded(scores.mean_absolute_error)} "
            f"on average, and 9 in 10 by at most {format_rounded(np.quantile(scores.errors, 0.9))}."
        )
    error = format_percent(scores.median_absolute_percentage_error)
    return f"Half of its predictions are within {error} of the actual {target}."


def _describe_classification(scores: HeldOutScores) -> str:
    label = scores.positive_class
    is_positive = scores.truth == label
    if label is None or not 0 < is_positive.mean() <= _MAX_RARE_FREQUENCY:
        return (
            f"It predicts the right class for {format_percent(scores.score)} of rows, against "
            f"{format_percent(scores.baseline)} for always predicting the most frequent class."
        )
    probabilities = np.where(is_positive, 1 - scores.errors, scores.errors)
    top_count = max(round(_TOP_FRACTION * len(probabilities)), 1)
    cutoff = np.sort(probabilities)[-top_count]
    # Rows that tie at the cutoff count in proportion, so that their order does not matter.
    is_above = probabilities > cutoff
    tied_rate = is_positive[probabilities == cutoff].mean()
    hit_count = is_positive[is_above].sum() + (top_count - is_above.sum()) * tied_rate
    return (
        f"The {_TOP_FRACTION:.0%} of rows that it ranks highest hold "
        f"{hit_count / is_positive.sum():.0%} of all rows of class {format_value(label)}. Among "
        f"them the rate is {format_percent(hit_count / top_count)}, against "
        f"{format_percent(is_positive.mean())} overall."
    )


def _list_regression_statistics(scores: HeldOutScores) -> list[tuple[str, str]]:
    margin = format_rounded(2 * scores.standard_error)
    statistics = [
        (format_rounded(scores.mean_absolute_error), "mean absolute error"),
        (
            format_rounded(scores.score),
            f"root mean squared error, ±{margin}; baseline {format_rounded(scores.baseline)}",
        ),
        (f"{scores.r2:.2f}", "R², the fraction of variance explained"),
    ]
    if np.mean(scores.truth == 0) <= _MAX_ZERO_FRACTION and scores.truth.min() >= 0:
        mean_error = format_percent(scores.mean_absolute_percentage_error)
        median_error = format_percent(scores.median_absolute_percentage_error)
        statistics.insert(0, (median_error, f"median percentage error; mean {mean_error}"))
    return statistics


def _list_classification_statistics(scores: HeldOutScores) -> list[tuple[str, str]]:
    margin = format_percent(2 * scores.standard_error)
    statistics = [
        (f"{scores.log_loss:.3f}", f"log loss; baseline {scores.baseline_log_loss:.3f}"),
        (
            format_percent(scores.score),
            f"accuracy, ±{margin}; baseline {format_percent(scores.baseline)}",
        ),
    ]
    if np.isnan(scores.roc_auc):
        return statistics
    if scores.positive_class is None:
        chance_precision = 1 / np.count_nonzero(scores.support)
    else:
        chance_precision = np.mean(scores.truth == scores.positive_class)
    return [
        (f"{scores.roc_auc:.3f}", "ROC AUC; baseline 0.500"),
        (f"{scores.average_precision:.3f}", f"average precision; baseline {chance_precision:.3f}"),
        *statistics,
    ]


def _list_recall_notes(scores: HeldOutScores) -> list[str]:
    assert scores.classes is not None
    worst_class = int(np.nanargmin(scores.recall))
    if scores.recall[worst_class] >= 0.5 or not scores.beats_baseline:
        return []
    label = format_value(scores.classes[worst_class])
    return [
        f"Predicting the most probable class finds {scores.recall[worst_class]:.0%} of the rows of "
        f"class {label}. To find more, rank rows by its probability, or use a lower threshold."
    ]


def build_summary(
    scores: HeldOutScores, audit: Audit, target: str, duplicate_count: int
) -> Summary:
    # The verdict itself says whether there is a signal.
    notes = [advice.text for advice in audit.advice if advice.warning and advice.topic != "signal"]
    method = f"Measured on {len(scores.ids):,} rows. {_SPLIT_DESCRIPTIONS[scores.split]}"
    if duplicate_count:
        method += f" Copies of a row ({duplicate_count:,} in all) were held out together."
    if scores.classes is None:
        lead = _describe_regression(scores, format_value(target))
        statistics = _list_regression_statistics(scores)
    else:
        lead = _describe_classification(scores)
        statistics = _list_classification_statistics(scores)
        notes += _list_recall_notes(scores)
    return Summary(*_grade_model(scores, audit), lead, statistics, method, notes)
