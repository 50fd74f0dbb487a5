"""A model's configuration and scores as JSON-compatible data. The keys are those of --json."""

import math
from typing import Any

from nearkin.auto.scores import HeldOutScores
from nearkin.table_model.state import TableModelState
from nearkin.table_model.targets import cast_classes


def to_json_number(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def _argsort_classes(classes: list[str]) -> list[int]:
    return cast_classes(classes).arg_sort().to_list()


def summarize_scores(scores: HeldOutScores) -> dict[str, Any]:
    summary = {
        "measure": scores.measure,
        "score": to_json_number(scores.score),
        "standard_error": to_json_number(scores.standard_error),
        "baseline": to_json_number(scores.baseline),
        "baseline_answer": scores.baseline_prediction.tolist()[0],
        "beats_baseline": bool(scores.beats_baseline),
        "rows": len(scores.ids),
        "split": scores.split,
    }
    if scores.classes is None:
        summary["r2"] = to_json_number(scores.r2)
        summary["mean_absolute_error"] = to_json_number(scores.mean_absolute_error)
        summary["mean_absolute_percentage_error"] = to_json_number(
            scores.mean_absolute_percentage_error
        )
        summary["median_absolute_percentage_error"] = to_json_number(
            scores.median_absolute_percentage_error
        )
        return summary
    summary |= {
        "log_loss": to_json_number(scores.log_loss),
        "baseline_log_loss": to_json_number(scores.baseline_log_loss),
        "roc_auc": to_json_number(scores.roc_auc),
        "average_precision": to_json_number(scores.average_precision),
        "positive_class": scores.positive_class,
    }
    names = scores.classes.tolist()
    support = scores.support
    recall = scores.recall
    precision = scores.precision
    summary["classes"] = {
        names[index]: {
            "rows": int(support[index]),
            "recall": to_json_number(recall[index]),
            "precision": to_json_number(precision[index]),
        }
        for index in _argsort_classes(names)
    }
    return summary


def summarize_model(state: TableModelState, with_scores: bool) -> dict[str, Any]:
    model = state.model
    columns = state.columns
    class_counts = None
    if model.labels:
        names = model.labels.classes.tolist()
        counts = model.store.class_counts[model.labels.codes]
        class_counts = {names[index]: int(counts[index]) for index in _argsort_classes(names)}
    evaluation = {}
    if with_scores:
        evaluation = {
            "duplicates": model.count_duplicates(),
            "repeated_rows": model.count_repeated_rows(),
            "held_out": summarize_scores(model.compute_scores()),
        }
    return {
        "target": columns.target,
        "task": "classification" if model.labels else "regression",
        "rows": len(state.rows),
        "classes": class_counts,
        "balanced": bool(model.labels and model.labels.class_weight),
        "id": columns.id or columns.index_name,
        "group": columns.group,
        "time": columns.time,
        "roles": dict(columns.roles),
        "excluded": columns.describe_exclusions(),
        "votes": model.describe(),
        **evaluation,
        "added": state.added_count,
        "removed": state.removed_count,
    }
