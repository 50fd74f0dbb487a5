"""Predict for a table of any length, a chunk at a time."""

from collections.abc import Iterator, Sequence

import polars as pl

from nearkin.auto.model import AutoModel
from nearkin.table_model.drift import DriftMonitor
from nearkin.table_model.queries import read_queries
from nearkin.table_model.reporting import warn_about_table
from nearkin.table_model.state import TableModelState
from nearkin.table_model.targets import cast_classes
from nearkin.table_model.threshold import Threshold
from nearkin.tables.options import ReadOptions
from nearkin.tables.reading import TypedTable
from nearkin.tables.sources import Source, estimate_row_count
from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.parallel import split_range
from nearkin.utils.progress import ignore_progress, show_progress

_MAX_BATCH_PROBABILITIES = 2**22


class _FramePredictor:
    """Predicts for a batch of rows, and returns the output columns as a frame."""

    def __init__(self, model: AutoModel, coverage: float, threshold: Threshold | None) -> None:
        self._threshold = threshold
        self._model = model
        self._coverage = coverage
        self._class_names = [] if model.classes is None else model.classes.tolist()
        self._classes = cast_classes(self._class_names)
        self.batch_size = 1 + _MAX_BATCH_PROBABILITIES // max(1, len(self._classes))

    def predict(self, ids: pl.Series, rows: TypedTable) -> pl.DataFrame:
        if not len(rows):  # a row of missing values gives the output schema
            return self._predict_rows(ids.clear(1), rows.frame.clear(1)).clear()
        return self._predict_rows(ids, rows)

    def _select_classes(self, probabilities: Floats) -> Ints:
        if self._threshold:
            return self._threshold.select_classes(probabilities)
        return probabilities.argmax(axis=1)

    def _predict_rows(self, ids: pl.Series, rows: TypedTable | pl.DataFrame) -> pl.DataFrame:
        output = self._model.answer(rows, self._coverage)
        columns: dict[str, pl.Series | Array] = {"prediction": output.predictions}
        if output.intervals is not None:
            columns["lower"], columns["upper"] = output.intervals.T
        if output.probabilities is not None:
            # Polars gathers labels far faster than it converts an array of Python strings.
            columns["prediction"] = self._classes.gather(self._select_classes(output.probabilities))
            for index in self._classes.arg_sort():
                columns[f"probability_{self._class_names[index]}"] = output.probabilities[:, index]
        columns["unusual"] = output.unusual
        id_name = f"{ids.name}_id" if ids.name in columns else ids.name
        return pl.DataFrame({id_name: ids} | columns)


def _insert_kept_columns(
    frame: pl.DataFrame, rows: TypedTable, keep: Sequence[str]
) -> pl.DataFrame:
    """Insert the source cells of the columns `keep` after the id, with names that are unique."""
    id_name, *output_names = frame.columns
    kept: dict[str, pl.Series] = {}
    for name in dict.fromkeys(map(rows.find_column, keep)):
        if name != id_name:
            unique_name = name
            while unique_name in output_names or unique_name in kept:
                unique_name += "_input"
            kept[unique_name] = rows.cells[name].alias(unique_name)
    return pl.DataFrame([frame[id_name], *kept.values(), *frame[output_names]])


def stream_predictions(
    state: TableModelState,
    source: Source,
    read_options: ReadOptions,
    coverage: float,
    threshold: Threshold | None,
    keep: Sequence[str],
    progress: bool,
) -> Iterator[pl.DataFrame]:
    """Yield frames of predictions in row order, and then warn of any drift."""
    predictor = _FramePredictor(state.model, coverage, threshold)
    monitor = DriftMonitor(state.model)
    completed_count = 0
    total_count = None
    with show_progress("Predicting", progress) as report_progress:
        for ids, chunk in read_queries(source, state.columns, read_options):
            if not completed_count and report_progress is not ignore_progress:
                total_count = estimate_row_count(source)
            monitor.update(chunk.frame)
            for row_slice in split_range(len(chunk), predictor.batch_size):
                rows = chunk.take(row_slice)
                frame = predictor.predict(ids[row_slice], rows)
                if keep:
                    frame = _insert_kept_columns(frame, rows, keep)
                completed_count += len(frame)
                if total_count is not None:
                    total_count = max(total_count, completed_count)
                report_progress(completed_count, total_count)
                yield frame
    for finding in monitor.get_findings():
        warn_about_table(finding.message)
