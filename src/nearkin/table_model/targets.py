"""Parse a table's target column as class labels or numbers."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from nearkin.table_model.reporting import warn_about_table
from nearkin.table_model.source_rows import format_source_cells
from nearkin.tables.errors import TableError
from nearkin.tables.messages import Message, Option
from nearkin.tables.parsing.text import is_case_significant, unify_spelling
from nearkin.tables.reading import TypedTable
from nearkin.utils.arrays import Array, Ints

type Task = Literal["classification", "regression"]
TASKS = ("classification", "regression")

_MAX_INTEGER_CLASSES = 20
_MAX_DISTINCT_LABEL_FRACTION = 0.7
_MIN_ROWS_TO_CHECK_LABELS = 20  # with fewer rows, labels may all be distinct by chance
_CLASSIFICATION = Option("task", "classification")


def infer_task(targets: pl.Series) -> Task:
    """Return "classification" for text or for a few distinct integers."""
    values = targets.drop_nulls()
    distinct_values = values.unique()
    if values.dtype.is_numeric():
        are_integers = (distinct_values % 1 == 0).all()
        is_discrete = are_integers and len(distinct_values) <= _MAX_INTEGER_CLASSES
        return "classification" if is_discrete else "regression"
    is_mostly_distinct = len(distinct_values) > _MAX_DISTINCT_LABEL_FRACTION * len(values)
    if is_mostly_distinct and len(values) >= _MIN_ROWS_TO_CHECK_LABELS:
        example = format_source_cells(values[:1])[0]
        raise TableError(
            t"The target {targets.name!r} has {len(distinct_values):,} different values in "
            t"{len(values):,} rows, such as {example!r}, and they are not "
            t"numbers. If they are classes, pass {_CLASSIFICATION}."
        )
    return "classification"


def _parse_labels(table: TypedTable, name: str, known_classes: Sequence[str]) -> pl.Series:
    labels = format_source_cells(table.frame[name])
    if known_classes:
        keeps_case = len(set(map(str.lower, known_classes))) < len(known_classes)
    else:
        keeps_case = is_case_significant(labels)
    if keeps_case or table.is_literal(name):
        return labels
    # Exporters write class 1 as 1.0 if the column has a missing value; 1.0 beside 1.1 is a name.
    if labels.str.contains(r"^-?\d+([.,]0)?$").all():
        is_known = labels.is_in(list(known_classes)).fill_null(True)
        labels = labels.zip_with(is_known, labels.str.replace(r"[.,]0$", ""))
    return unify_spelling(labels, known_classes)


def _parse_numbers(table: TypedTable, name: str) -> pl.Series:
    values = table.frame[name]
    if not values.dtype.is_numeric():
        texts = format_source_cells(values)
        values = texts.cast(pl.Float64, strict=False)
        invalid_rows = (values.is_null() & texts.is_not_null()).arg_true()
        if len(invalid_rows):
            row_index = invalid_rows[0]
            raise TableError(
                t"The target {name!r} holds {texts[row_index]!r} on {table.locate_row(row_index)}, "
                t"which is not a number. Correct it, or pass {_CLASSIFICATION}."
            )
    return values.fill_nan(None)


def extract_targets(
    table: TypedTable, name: str, known_classes: Sequence[str] | None
) -> tuple[Array, Ints]:
    """Return the targets that are not missing, and their row indices.

    `known_classes` is None for regression. A label that differs from a known class only in case or
    padding is that class.
    """
    if known_classes is None:
        targets = _parse_numbers(table, name)
    else:
        targets = _parse_labels(table, name, known_classes)
    row_indices = targets.is_not_null().arg_true().to_numpy().astype(np.int64)
    if 0 < len(row_indices) < len(targets):
        row_index = targets.is_null().arg_true()[0]
        message = Message(
            t"Rows excluded for a missing value in the target {name!r}: {targets.null_count():,}, "
            t"the first on {table.locate_row(row_index)}."
        )
        cell = format_source_cells(table.cells[name].slice(row_index, 1))[0]
        if cell and known_classes is not None:
            message = Message(
                t"{message} If {cell!r} is a class, fit with {Option('text', [name])}."
            )
        warn_about_table(message)
    return targets.drop_nulls().to_numpy(), row_indices


def cast_classes(classes: Sequence[str]) -> pl.Series:
    """Return the classes as integers or booleans if that keeps their spelling, else as text."""
    texts = pl.Series(list(classes), dtype=pl.String)
    if set(classes) <= {"true", "false"}:
        return texts == "true"
    integers = texts.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.String).equals(texts) else texts
