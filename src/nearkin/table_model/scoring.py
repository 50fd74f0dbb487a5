"""Evaluate a model on a labeled table."""

from dataclasses import replace
from typing import Any

import numpy as np

from nearkin.auto.ordering import hash_rows
from nearkin.table_model.drift import DriftMonitor
from nearkin.table_model.reporting import warn_about_table
from nearkin.table_model.state import TableModelState
from nearkin.table_model.summary import summarize_scores
from nearkin.table_model.targets import extract_targets
from nearkin.table_model.threshold import Threshold, ThresholdLike
from nearkin.tables.encoding import EncodedRows
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import format_count, format_list
from nearkin.tables.options import ReadOptions
from nearkin.tables.reading import read_table
from nearkin.tables.sources import Source
from nearkin.utils.arrays import Array

_MAX_LISTED_CLASSES = 6
_MIN_EXCESS_OVERLAP = 0.1


def _hash_encoded_rows(rows: EncodedRows) -> Array:
    return hash_rows([rows.features, rows.levels, *rows.text_hashes], 0)


def _warn_about_training_rows(state: TableModelState, rows: EncodedRows) -> None:
    """Warn if `rows` equal training rows more often than the training rows equal each other."""
    store = state.model.store
    stored_hashes = _hash_encoded_rows(store.rows)[store.live_mask]
    distinct_hashes, counts = np.unique_counts(stored_hashes)
    has_copies = store.original_rows is not None  # they say nothing of how often new rows repeat
    repeat_rate = 0 if has_copies else counts[counts > 1].sum() / store.live_count
    overlap = np.isin(_hash_encoded_rows(rows), distinct_hashes)
    if overlap.mean() > 1.5 * repeat_rate + _MIN_EXCESS_OVERLAP:
        warn_about_table(
            f"{overlap.sum():,} of {len(overlap):,} rows equal a training row, so the scores are "
            "optimistic. Score rows that the model does not hold."
        )


def _warn_about_unseen_classes(y: Array, classes: Array) -> None:
    known_classes = set(classes.tolist())
    unseen = [label for label in y.tolist() if label not in known_classes]
    names = format_list([repr(label) for label in dict.fromkeys(unseen)], _MAX_LISTED_CLASSES)
    if len(unseen) == len(y):
        raise TableError(f"No row has one of the model's classes; the table has {names}.")
    if unseen:
        warn_about_table(
            f"The model lacks the class of {format_count(len(unseen))}: {names}. Those rows count "
            "as errors, and are excluded from the metrics of probabilities."
        )


def score_table(
    state: TableModelState,
    source: Source,
    read_options: ReadOptions,
    coverage: float,
    threshold: ThresholdLike | None,
) -> dict[str, Any]:
    model = state.model
    columns = state.columns
    rule = None if threshold is None else Threshold.resolve(threshold, model)
    schema = columns.schema.select([*columns.feature_names, columns.target])
    table = read_table(source, schema, **read_options)
    for note in table.notes:
        warn_about_table(note)
    classes = model.classes
    known_classes = None if classes is None else classes.tolist()
    y, row_indices = extract_targets(table, columns.target, known_classes)
    if not len(row_indices):
        raise TableError(f"No row of {table.source} has a value for {columns.target!r}.")
    if classes is not None:
        _warn_about_unseen_classes(y, classes)
    table = table.take(row_indices)
    rows = model.encode_rows(table)

    if classes is None:
        answers = model.answer_rows(rows, coverage)
        scores = model.create_scores(row_indices, y, answers.predictions[:, None], "table")
        lower, upper = np.transpose(np.asarray(answers.intervals))
        details: dict[str, Any] = {
            "coverage": coverage,
            "covered": float(np.mean((lower <= y) & (y <= upper))),
        }
    else:
        scores = model.score_rows(rows, y)
        details = {}
        if rule:
            indices = np.concatenate(model.map_probabilities(rule.select_classes, rows))
            scores = replace(scores, predictions=classes[indices])
            details = {"threshold": {classes[rule.class_index]: rule.probability}}

    _warn_about_training_rows(state, rows)
    monitor = DriftMonitor(model)
    monitor.update(table.frame)
    for finding in monitor.get_findings():
        warn_about_table(finding.message)
    summary = summarize_scores(scores) | details
    del summary["split"]
    return summary
