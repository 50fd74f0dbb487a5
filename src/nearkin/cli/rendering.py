"""Model summaries and audits as text for a terminal."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nearkin.cli.console import (
    format_message,
    format_value,
    print_grid,
    print_json,
    print_line,
)
from nearkin.diagnostics.formatting import format_distance
from nearkin.tables.formatting import format_count, format_list, format_percent

type JsonObject = dict[str, Any]

_MAX_PRINTED_IDS = 6
_MAX_PRINTED_CLASSES = 30
_MAX_PRINTED_CONFLICTS = 10
_ROLE_LABELS = {"ignore": "ignored", "show": "shown only"}
_SPLIT_SUFFIXES = {
    "random": "",
    "groups": ", predicted from other groups",
    "time": ", predicted from earlier rows",
    "groups and time": ", predicted from earlier rows of other groups",
}


def _print_class_scores(classes: dict[str, JsonObject]) -> None:
    rows = [
        [
            name,
            f"{scores['rows']:,}",
            format_percent(scores["recall"]),
            format_percent(scores["precision"]),
        ]
        for name, scores in classes.items()
    ]
    header = ["class", "rows", "recall", "precision"]
    print_grid(header, rows[:_MAX_PRINTED_CLASSES], right_aligned=(1, 2, 3))
    if len(rows) > _MAX_PRINTED_CLASSES:
        print_line(f"  and {len(rows) - _MAX_PRINTED_CLASSES:,} more classes, which --json lists")


def _print_classification_scores(scores: JsonObject) -> None:
    print_line(
        f"Baseline, always predicting the majority class: {format_value(scores['baseline'])}"
    )
    print_line(
        f"Log loss: {format_value(scores['log_loss'])}; baseline, predicting the class "
        f"frequencies: {format_value(scores['baseline_log_loss'])}"
    )
    if scores["roc_auc"] is not None:
        positive_class = scores["positive_class"]
        subject = "macro average" if positive_class is None else f"class {positive_class}"
        print_line(
            f"ROC AUC: {format_value(scores['roc_auc'])}; average precision: "
            f"{format_value(scores['average_precision'])} ({subject})"
        )
    for name, probability in scores.get("threshold", {}).items():
        print_line(f"Predicting {name} from a probability of {probability:g}")
    _print_class_scores(scores["classes"])


def _print_regression_scores(scores: JsonObject) -> None:
    print_line(f"Baseline, always predicting the mean: {format_value(scores['baseline'])}")
    print_line(
        f"Mean absolute error: {format_value(scores['mean_absolute_error'])}; "
        f"R2: {format_value(scores['r2'])}"
    )
    if scores["median_absolute_percentage_error"] is not None:
        print_line(
            "Absolute percentage error, for targets other than 0: "
            f"median {format_percent(scores['median_absolute_percentage_error'])}, "
            f"mean {format_percent(scores['mean_absolute_percentage_error'])}"
        )
    if "covered" in scores:
        print_line(
            f"Inside their {100 * scores['coverage']:g}% interval: "
            f"{format_percent(scores['covered'])} of rows"
        )


def print_scores(scores: JsonObject) -> None:
    """Print the result of `TableModel.score`, or the cross-validated scores."""
    value = (
        f"{format_value(scores['score'])} "
        f"(standard error {format_value(scores['standard_error'], 2)})"
    )
    if "split" in scores:
        print_line(
            f"Cross-validated {scores['measure']}: {value} on {scores['rows']:,} held-out "
            f"rows{_SPLIT_SUFFIXES[scores['split']]}"
        )
    else:
        print_line(f"{scores['measure'].capitalize()}: {value} on {format_count(scores['rows'])}")
    is_classification = "classes" in scores
    if is_classification:
        _print_classification_scores(scores)
    else:
        _print_regression_scores(scores)
    measure = "log loss" if is_classification else "squared error"
    if scores["beats_baseline"]:
        print_line(f"By {measure}, the model is clearly better than the baseline.")
    else:
        print_line(
            f"By {measure}, the model is not clearly better than the baseline. "
            "'nearkin audit' may say why."
        )


def _print_identical_rows(summary: JsonObject) -> None:
    if duplicate_count := summary["duplicates"]:
        print_line(
            f"Duplicate rows: {duplicate_count:,}. Identical rows share a fold, and do not vote "
            "for each other in tuning or scoring."
        )
    if repeat_count := summary["repeated_rows"] - duplicate_count:
        print_line(
            f"Rows with features identical to another's, but scored as distinct cases: "
            f"{repeat_count:,}"
        )


def _print_columns(summary: JsonObject) -> None:
    names_by_role = defaultdict(list)
    for name, role in summary["roles"].items():
        if name in summary["excluded"]:
            role = _ROLE_LABELS.get(role, f"{role} (excluded)")
        names_by_role[role].append(name)
    for role, names in names_by_role.items():
        print_line(f"  {role}: {', '.join(names)}")
    if text_names := names_by_role.get("text"):
        print_line(
            f"  The model file stores the text of {', '.join(text_names)}; --ignore leaves a "
            "column out."
        )
    print_line(f"  Row id: {summary['id'] or 'row number, starting at 1'}")
    for explanation in summary["excluded"].values():
        print_line(f"  {explanation}")


def print_summary(summary: JsonObject, as_json: bool) -> None:
    """Print the result of `TableModel.info`."""
    excluded = {name: format_message(message) for name, message in summary["excluded"].items()}
    summary = summary | {"excluded": excluded}
    if as_json:
        print_json(summary)
        return
    details = [summary["task"]]
    if summary["classes"]:
        details.append(f"{len(summary['classes']):,} classes")
    if summary["balanced"]:
        details.append("balanced")
    row_count = format_count(summary["rows"])
    print_line(f"Predicting {summary['target']} ({', '.join(details)}) from {row_count}")
    _print_columns(summary)
    print_line("Model")
    for vote in summary["votes"]:
        weights = "local linear fit" if vote["ridge"] else f"{vote['kernel']} weights"
        distance = format_distance(vote["metric"], vote["view"])
        print_line(f"  {vote['share']:4.0%}  k = {vote['k']}, {weights}, {distance}")
    _print_identical_rows(summary)
    print_scores(summary["held_out"])
    if summary["added"] or summary["removed"]:
        print_line(
            f"Since tuning and scoring: {format_count(summary['added'])} added, "
            f"{summary['removed']:,} removed"
        )


def print_added_rows(ids: list[str], previous_summary: JsonObject, summary: JsonObject) -> None:
    is_id_range = summary["id"] is None and len(ids) > 1
    id_list = f"ids {ids[0]} to {ids[-1]}" if is_id_range else format_list(ids, _MAX_PRINTED_IDS)
    text = f"Added {format_count(len(ids))} ({id_list})"
    if replaced_count := summary["removed"] - previous_summary["removed"]:
        text += f", replacing {replaced_count:,}"
    print_line(f"{text}. The model now has {summary['rows']:,}.")
    new_classes = [
        name for name in summary["classes"] or () if name not in previous_summary["classes"]
    ]
    if new_classes:
        print_line(f"New classes: {format_list(new_classes, _MAX_PRINTED_CLASSES)}")


def _format_labeled_ids(ids: Sequence[str], labels: Sequence[str | float]) -> str:
    pairs = zip(ids, labels, strict=True)
    return format_list([f"{id} ({format_value(label)})" for id, label in pairs], _MAX_PRINTED_IDS)


def print_audit(audit: JsonObject) -> None:
    """Print the result of `TableAudit.to_dict`."""
    heading = "Highest scores" if audit["flagged"] else "Highest scores, all within normal error"
    print_line(f"Likely label errors: {audit['flagged']:,} of {audit['rows']:,}. {heading}:")
    rows = [
        [
            suspect["id"],
            format_value(suspect["label"]),
            format_value(suspect["suggested"]),
            f"{suspect['score']:.2f} {'*' if suspect['flagged'] else ' '}",
            _format_labeled_ids(suspect["neighbors"], suspect["neighbor_labels"]),
        ]
        for suspect in audit["suspects"]
    ]
    print_grid(["id", "label", "suggested", "score", "nearest rows"], rows)
    if audit["flagged"]:
        print_line("  * likely label error")

    conflicts = audit["conflicts"]
    print_line()
    print_line(f"Sets of duplicate rows with conflicting labels: {len(conflicts):,}")
    for conflict in conflicts[:_MAX_PRINTED_CONFLICTS]:
        print_line(f"  {_format_labeled_ids(conflict['ids'], conflict['labels'])}")
    if len(conflicts) > _MAX_PRINTED_CONFLICTS:
        print_line(f"  and {len(conflicts) - _MAX_PRINTED_CONFLICTS:,} more, which --json lists")

    print_line()
    print_line("Does k-NN suit this table?")
    print_grid(
        [],
        [
            ["Warning" if advice["warning"] else "Fine", advice["text"]]
            for advice in audit["advice"]
        ],
    )
