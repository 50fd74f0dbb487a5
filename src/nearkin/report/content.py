"""The report's content, as plain values for the template."""

from collections import Counter
from typing import Any

import numpy as np

from nearkin.auto.model import AutoModel
from nearkin.auto.scores import HeldOutScores
from nearkin.diagnostics.audit import Audit
from nearkin.diagnostics.explain import explain
from nearkin.diagnostics.formatting import format_value
from nearkin.report.rows import DisplayRows
from nearkin.utils.arrays import Array

type Context = dict[str, Any]

_MAX_ERRORS = 5
_MAX_NEIGHBORS = 4
_MAX_SUSPECTS = 15
_MAX_CONFLICTS = 10
_MAX_CONFLICT_LABELS = 4
_MAX_MATRIX_CLASSES = 12
_MAX_LISTED_CLASSES = 30
_MAX_LISTED_COLUMNS = 20


def build_class_tables(scores: HeldOutScores) -> Context:
    """Return the confusion matrix of the most frequent classes, and those of lowest recall."""
    assert scores.classes is not None
    classes = scores.classes
    matrix_classes = classes[
        np.sort(np.argsort(-scores.support, kind="stable")[:_MAX_MATRIX_CLASSES])
    ]
    matrix = []
    for true_class in matrix_classes:
        predictions = scores.predictions[scores.truth == true_class]
        counts = [np.count_nonzero(predictions == label) for label in matrix_classes]
        matrix.append((true_class, [(count, count / max(len(predictions), 1)) for count in counts]))
    listed_indices = np.sort(np.argsort(scores.recall, kind="stable")[:_MAX_LISTED_CLASSES])
    listed = [
        (classes[index], scores.support[index], scores.recall[index], scores.precision[index])
        for index in listed_indices
    ]
    return {"count": len(classes), "matrix": matrix, "listed": listed}


def list_top_columns(audit: Audit) -> list[tuple[str, float, float]]:
    """Return each listed column's name, feature importance and fraction of the distance."""
    order = np.argsort(-(audit.relevance + audit.distance_shares))[:_MAX_LISTED_COLUMNS]
    order = order[np.argsort(-audit.relevance[order], kind="stable")]
    return [
        (audit.columns[index], audit.relevance[index], audit.distance_shares[index])
        for index in order
    ]


def list_worst_errors(model: AutoModel, scores: HeldOutScores, rows: DisplayRows) -> list[Context]:
    incorrect = np.flatnonzero(scores.truth != scores.predictions)
    worst = incorrect[np.argsort(-scores.errors[incorrect], kind="stable")[:_MAX_ERRORS]]
    return [
        {
            "row": rows[scores.ids[index]],
            "truth": scores.truth[index],
            "prediction": scores.predictions[index],
            "has_shared_words": any((explanation.shared_words or ())[:_MAX_NEIGHBORS]),
            "neighbors": [
                {
                    "row": rows[row_id],
                    "target": explanation.targets[rank],
                    "weight": explanation.weights[rank],
                    "shared_words": explanation.shared_words[rank]
                    if explanation.shared_words
                    else [],
                    "is_far": rows.get_column_mask(explanation.far(rank, len(explanation.columns))),
                }
                for rank, row_id in enumerate(explanation.ids[:_MAX_NEIGHBORS])
            ],
        }
        for index, explanation in zip(worst, explain(model, ids=scores.ids[worst]), strict=True)
    ]


def _summarize_targets(targets: Array, is_classification: bool) -> str:
    if not is_classification:
        return f"{format_value(targets.min())} to {format_value(targets.max())}"
    counts = Counter(targets).most_common()
    return ", ".join(f"{format_value(label)} ({count})" for label, count in counts)


def list_suspects(audit: Audit, rows: DisplayRows, is_classification: bool) -> list[Context]:
    suspects = audit.suspects
    return [
        {
            "row": rows[suspects.ids[index]],
            "label": suspects.labels[index],
            "suggested": suspects.suggested[index],
            "score": suspects.scores[index],
            "nearest": _summarize_targets(
                suspects.neighbor_labels[index][suspects.neighbors[index] >= 0], is_classification
            ),
        }
        for index in np.flatnonzero(suspects.flagged)[:_MAX_SUSPECTS]
    ]


def list_conflicts(audit: Audit, rows: DisplayRows) -> list[Context]:
    """Return each conflict's size, and one example row for each of its most frequent labels."""
    conflicts = []
    for conflict in audit.conflicts[:_MAX_CONFLICTS]:
        labels, first_indices, counts = np.unique(
            conflict.labels, return_index=True, return_counts=True
        )
        examples = [
            (labels[index], rows[conflict.ids[first_indices[index]]].name, counts[index] - 1)
            for index in np.argsort(-counts, kind="stable")[:_MAX_CONFLICT_LABELS]
        ]
        conflicts.append({"size": len(conflict.ids), "examples": examples})
    return conflicts
