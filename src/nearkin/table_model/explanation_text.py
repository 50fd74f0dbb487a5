"""The parts of an explanation that the terminal and the HTML page share."""

import math
from collections.abc import Sequence

import numpy as np

from nearkin.table_model.explanation import ExplainedNeighbor, ExplainedRow
from nearkin.tables.formatting import format_count, format_list, format_number, format_percent

_MAX_LISTED_CLASSES = 6
_SIGNIFICANT_DIGITS = 4
_PROBABILITY_DECIMALS = 3
_MIN_LISTED_PROBABILITY = 0.0005


def format_probabilities(probabilities: dict[str, float]) -> str:
    ranked_classes = sorted(probabilities, key=lambda name: -probabilities[name])
    listed_classes = [
        name for name in ranked_classes if probabilities[name] >= _MIN_LISTED_PROBABILITY
    ]
    texts = [
        f"{name} {format_percent(probabilities[name])}"
        for name in listed_classes or ranked_classes[:1]
    ]
    return format_list(texts, _MAX_LISTED_CLASSES)


def format_interval(row: ExplainedRow) -> str:
    """Return a regression row's interval in words, with its coverage."""
    assert row.interval
    name = f"{100 * row.interval.coverage:g}% interval"
    if row.interval.lower is None or row.interval.upper is None:
        return f"too few training rows for a {name}"
    return f"{name} {format_number(row.interval.lower)} to {format_number(row.interval.upper)}"


def select_columns(
    row: ExplainedRow, neighbors: Sequence[ExplainedNeighbor], shown: Sequence[str], max_count: int
) -> list[str]:
    """Return the `shown` columns and then others. In a wide table, marked ones have priority."""
    marked_columns = {name for neighbor in neighbors for name in neighbor.near + neighbor.far}
    names = [name for name in row.cells if name not in shown]
    selected = set(sorted(names, key=lambda name: name not in marked_columns)[:max_count])
    return [*shown, *(name for name in names if name in selected)]


def _round_terms(terms: Sequence[float], total: float, decimals: int) -> list[float]:
    """Round `terms` so that they sum to the rounded `total` (the largest remainder method)."""
    scale = 10.0**decimals
    units, remainders = np.divmod(np.multiply(terms, scale), 1)
    deficit = max(round(round(total, decimals) * scale - units.sum()), 0)
    units[np.argsort(-remainders, stable=True)[:deficit]] += 1
    return (units / scale).tolist()


def _describe_value_sum(row: ExplainedRow, target: str) -> str:
    prediction = row.prediction
    average = row.neighbor_average
    assert isinstance(prediction, float)
    assert average is not None
    neighbor_count = format_count(row.listed.count + row.others.count, "comparable case")
    subject = f"The weighted average {target} of {neighbor_count}"
    adjustments = {}
    if row.linear_adjustment:
        adjustments["a local linear fit {} for how this row differs from them"] = (
            row.linear_adjustment
        )
    if row.base_rate.weight:
        cause = "moving toward the overall mean, for missing values,"
        if prediction == 0:
            cause = "the lower limit of 0"
        adjustments[cause + " {}"] = prediction - average - row.linear_adjustment
    if not adjustments:
        return f"{subject} is {format_number(prediction)}, which is the prediction."

    magnitude = math.floor(math.log10(max(abs(prediction), abs(average)) or 1))
    decimals = max(_SIGNIFICANT_DIGITS - 1 - magnitude, 0)
    first_term, *terms = _round_terms([average, *adjustments.values()], prediction, decimals)
    clauses = [f"{subject} is {first_term:,.{decimals}f}"]
    for template, term in zip(adjustments, terms, strict=True):
        verb = "subtracts" if term < 0 else "adds"
        clauses.append(template.format(f"{verb} {abs(term):,.{decimals}f}"))
    return f"{'; '.join(clauses)}; that gives {prediction:,.{decimals}f}."


def _describe_probability_sum(row: ExplainedRow, class_name: str) -> str:
    assert row.probabilities
    terms_by_source = {}
    for source, contribution in (
        (f"the {format_count(row.listed.count, 'case')} shown", row.listed),
        (f"{row.others.count:,} more", row.others),
        (
            f"the base rate, which has {format_percent(row.base_rate.weight)} of the weight",
            row.base_rate,
        ),
    ):
        assert isinstance(contribution.adds, dict)
        if contribution.weight:
            terms_by_source[source] = contribution.adds.get(class_name, 0)
    probability = row.probabilities[class_name]
    terms = _round_terms(list(terms_by_source.values()), probability, _PROBABILITY_DECIMALS)
    addends = " + ".join(
        f"{format_percent(term)} from {source}"
        for source, term in zip(terms_by_source, terms, strict=True)
    )
    return f"The {format_percent(probability)} for {class_name} is the sum of {addends}."


def describe_sum(row: ExplainedRow, target: str, positive_class: str | None = None) -> str:
    """Return one sentence on how the neighbors and the prior add up to the prediction."""
    if not row.neighbors:
        return "The row has no usable value, so the prediction is that for an average training row."
    if row.probabilities is None:
        return _describe_value_sum(row, target)
    return _describe_probability_sum(row, positive_class or str(row.prediction))
