"""Explanations in terms of the source table: its rows, ids and cells.

The dataclasses' field names are also the keys of `nearkin explain --json`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import polars as pl

from nearkin.diagnostics.explain import explain
from nearkin.diagnostics.explanation import Explanation
from nearkin.table_model.drift import DriftMonitor
from nearkin.table_model.queries import read_queries
from nearkin.table_model.reporting import warn_about_table
from nearkin.table_model.row_ids import find_id_positions, reject_unknown_ids
from nearkin.table_model.source_rows import format_columns, format_source_cells
from nearkin.table_model.state import TableModelState
from nearkin.table_model.summary import to_json_number
from nearkin.tables.encoding import EncodedRows
from nearkin.tables.options import ReadOptions
from nearkin.tables.sources import Source
from nearkin.utils.arrays import Array, Floats, Ints

type Cells = dict[str, str | None]
type Target = str | float

_BATCH_CELLS = 2**14
_MIN_BATCH_ROWS = 8
_MAX_BATCH_ROWS = 256


@dataclass
class ExplainedNeighbor:
    """A training row that contributes to a prediction.

    Attributes
    ----------
    id : str
    target : str or float
    weight : float
    distance : float
        In the `distance_unit` of the explained row.
    kilometres : dict
        The great-circle distance for each pair of latitude and longitude columns.
    near, far : list of str
        The columns that matter to the distance, and in which the row is similar or different.
    differences : dict
        For each numeric column without a missing value, its value minus the explained row's.
    cells : dict
        The row as the source table spelled it.
    shared_words : list of str or None
        The rarest words that its text columns share with the explained row's. None without text.
    """

    id: str
    target: Target
    weight: float
    distance: float
    kilometres: dict[str, float]
    near: list[str]
    far: list[str]
    differences: dict[str, float]
    cells: Cells
    shared_words: list[str] | None


@dataclass
class Contribution:
    """The part of a prediction that comes from some neighbors, or from the prior.

    Attributes
    ----------
    count : int
        The number of neighbors.
    weight : float
        Their total weight.
    adds : dict or float
        The term in each class's probability, or in the predicted number.
    """

    count: int
    weight: float
    adds: dict[str, float] | float


@dataclass
class Interval:
    """A prediction interval.

    Attributes
    ----------
    lower, upper : float or None
        None if unbounded, because too few rows were held out.
    coverage : float
    """

    lower: float | None
    upper: float | None
    coverage: float


@dataclass
class ExplainedRow:
    """A prediction, decomposed into contributions whose weights sum to 1.

    Attributes
    ----------
    id : str
    cells : dict
        The row as its table spelled it.
    label : str, float or None
        A training row's target, which its prediction does not use. None for a new row.
    prediction : str or float
    probabilities : dict or None
        By class. None for regression.
    unusual : bool
        Whether the row is unlike the training rows.
    distance_unit : {"km", "typical"}
        With "typical", 1 is the mean distance between two training rows.
    neighbors : list of ExplainedNeighbor
        By descending weight.
    listed, others, base_rate : Contribution
        Of `neighbors`; of the neighbors beyond `top`; and of the prior, which gets weight from
        calibration and where the row has missing or unseen values.
    interval : Interval or None
        None for classification.
    neighbor_average : float or None
        For regression, the distance-weighted mean of all neighbors' targets.
    linear_adjustment : float
        What local linear fits add to that mean. The neighbors' weights include it.
    """

    id: str
    cells: Cells
    label: Target | None
    prediction: Target
    probabilities: dict[str, float] | None
    unusual: bool
    distance_unit: str
    neighbors: list[ExplainedNeighbor]
    listed: Contribution
    others: Contribution
    base_rate: Contribution
    interval: Interval | None
    neighbor_average: float | None
    linear_adjustment: float


def _get_batch_size(column_count: int) -> int:
    """Each row has dozens of neighbors with all their cells, so wide tables use small batches."""
    return min(max(_BATCH_CELLS // column_count, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def _split_batches(row_indices: Ints, column_count: int) -> Iterator[Ints]:
    batch_size = _get_batch_size(column_count)
    for start in range(0, len(row_indices), batch_size):
        yield row_indices[start : start + batch_size]


def _map_classes(classes: Array, values: Floats) -> dict[str, float]:
    return dict(zip(classes.tolist(), values.tolist(), strict=True))


def _sum_contributions(explanation: Explanation, neighbor_slice: slice) -> Contribution:
    weights = explanation.weights[neighbor_slice]
    targets = explanation.targets[neighbor_slice]
    if explanation.classes is None:
        return Contribution(len(weights), float(weights.sum()), float(weights @ targets))
    classes, codes = np.unique(targets, return_inverse=True)
    probabilities = _map_classes(classes, np.bincount(codes, weights))
    return Contribution(len(weights), float(weights.sum()), probabilities)


def _compute_neighbor_average(explanation: Explanation) -> float | None:
    if explanation.classes is not None or not len(explanation.ids):
        return None
    vote = explanation.weights @ explanation.targets / (1 - explanation.prior_weight)
    return float(vote - explanation.linear_adjustment)


class _RowExplainer:
    """Converts the automatic model's explanations to `ExplainedRow`."""

    def __init__(self, state: TableModelState, top: int | None, coverage: float) -> None:
        self._model = state.model
        self._rows = state.rows
        self._top = top
        self._coverage = coverage
        assert state.model.encoder
        encoders = state.model.encoder.column_encoders
        self._names_by_label = {
            encoder.label: list(map(str, encoder.names)) for encoder in encoders
        }
        self._number_columns = np.flatnonzero([encoder.role == "number" for encoder in encoders])
        self._number_names = [encoders[index].label for index in self._number_columns]
        layout = state.model.store.layout
        feature_sources = layout.source_columns[: len(layout.kinds)]
        self._number_features = np.searchsorted(feature_sources, self._number_columns)

    def _extract_numbers(self, rows: EncodedRows) -> Floats:
        is_missing = rows.unknown[:, self._number_columns]
        return np.where(is_missing, np.nan, rows.features[:, self._number_features])

    def _expand_labels(self, labels: list[str]) -> list[str]:
        """Return the columns behind `labels`, in which a pair of coordinates has one entry."""
        return [name for label in labels for name in self._names_by_label[label]]

    def _list_neighbors(self, explanation: Explanation, numbers: Floats) -> list[ExplainedNeighbor]:
        store = self._model.store
        model_ids = explanation.ids[: self._top]
        positions = self._rows.find_positions(model_ids)
        ids = self._rows.ids.gather(positions)
        cells = self._rows.cells[positions].to_dicts()
        neighbor_numbers = self._extract_numbers(store.rows.take(store.find_row_indices(model_ids)))
        differences = (neighbor_numbers - numbers).tolist()
        targets = explanation.targets.tolist()
        column_count = len(explanation.columns)  # a shorter list would mark equal values unequally
        return [
            ExplainedNeighbor(
                id=id,
                target=targets[index],
                weight=float(explanation.weights[index]),
                distance=float(explanation.distances[index]),
                kilometres={
                    str(name): float(distances[index])
                    for name, distances in explanation.kilometres.items()
                },
                near=self._expand_labels(explanation.near(index, column_count)),
                far=self._expand_labels(explanation.far(index, column_count)),
                differences={
                    name: difference
                    for name, difference in zip(self._number_names, differences[index], strict=True)
                    if math.isfinite(difference)
                },
                cells=cells[index],
                shared_words=explanation.shared_words[index] if explanation.shared_words else None,
            )
            for index, id in enumerate(ids)
        ]

    def _compute_intervals(
        self, queries: EncodedRows, row_indices: Ints | None
    ) -> Sequence[Interval | None]:
        if self._model.labels:
            return [None] * len(queries.unknown)
        bounds = self._model.answer_rows(queries, self._coverage, row_indices).intervals
        assert bounds is not None
        return [
            Interval(to_json_number(lower), to_json_number(upper), self._coverage)
            for lower, upper in bounds
        ]

    def convert(
        self,
        explanations: list[Explanation],
        queries: EncodedRows,
        ids: pl.Series,
        cells: pl.DataFrame,
        row_indices: Ints | None = None,
    ) -> Iterator[ExplainedRow]:
        """`row_indices` is given if the `queries` are training rows."""
        model = self._model
        labels = [None] * len(ids)
        if row_indices is not None:
            labels = model.decode_targets(model.store.targets[row_indices]).tolist()
        intervals = self._compute_intervals(queries, row_indices)
        numbers = self._extract_numbers(queries)
        for index, (explanation, row_cells) in enumerate(
            zip(explanations, cells.to_dicts(), strict=True)
        ):
            neighbors = self._list_neighbors(explanation, numbers[index])
            classes = explanation.classes
            prior_weight = float(explanation.prior_weight)
            weighted_prior = prior_weight * np.asarray(explanation.prior)
            prediction: Target
            if classes is None:
                prediction = float(explanation.prediction)
                probabilities = None
                base_rate = Contribution(0, prior_weight, weighted_prior.item())
            else:
                prediction = str(explanation.prediction)
                probabilities = _map_classes(classes, explanation.probabilities)
                base_rate = Contribution(0, prior_weight, _map_classes(classes, weighted_prior))
            yield ExplainedRow(
                id=ids[index],
                cells=row_cells,
                label=labels[index],
                prediction=prediction,
                probabilities=probabilities,
                unusual=bool(explanation.unusual),
                distance_unit=explanation.unit,
                neighbors=neighbors,
                listed=_sum_contributions(explanation, slice(len(neighbors))),
                others=_sum_contributions(explanation, slice(len(neighbors), None)),
                base_rate=base_rate,
                interval=intervals[index],
                neighbor_average=_compute_neighbor_average(explanation),
                linear_adjustment=explanation.linear_adjustment,
            )


def explain_training_rows(
    state: TableModelState, ids: Sequence[str] | None, top: int | None, coverage: float
) -> Iterator[ExplainedRow]:
    """Explain the leave-one-out predictions of the training rows `ids`, or of all."""
    rows = state.rows
    store = state.model.store
    explainer = _RowExplainer(state, top, coverage)
    positions = np.arange(len(rows)) if ids is None else find_id_positions(ids, rows.ids)
    for batch in _split_batches(positions, rows.cells.width):
        model_ids = rows.model_ids[batch]
        row_indices = store.find_row_indices(model_ids)
        yield from explainer.convert(
            explain(state.model, ids=model_ids),
            store.rows.take(row_indices),
            rows.ids.gather(batch),
            rows.cells[batch],
            row_indices,
        )


def explain_new_rows(
    state: TableModelState,
    source: Source,
    read_options: ReadOptions,
    ids: Sequence[str] | None,
    top: int | None,
    coverage: float,
) -> Iterator[ExplainedRow]:
    """Explain the predictions for the rows `ids` of a table, or for all."""
    explainer = _RowExplainer(state, top, coverage)
    monitor = DriftMonitor(state.model)
    unmatched_ids = dict.fromkeys(ids or ())
    for chunk_ids, chunk in read_queries(source, state.columns, read_options):
        chunk_ids = format_source_cells(chunk_ids).fill_null("")
        row_indices = np.arange(len(chunk)) if ids is None else np.flatnonzero(chunk_ids.is_in(ids))
        chunk_cells = format_columns(chunk, [*chunk.frame.columns, *state.columns.shown_names])
        monitor.update(chunk.frame[row_indices])
        for batch in _split_batches(row_indices, chunk_cells.width):
            table = chunk.take(batch)
            for row in explainer.convert(
                explain(state.model, table),
                state.model.encode_rows(table),
                chunk_ids.gather(batch),
                chunk_cells[batch],
            ):
                unmatched_ids.pop(row.id, None)
                yield row
    for finding in monitor.get_findings():
        warn_about_table(finding.message)
    reject_unknown_ids(list(unmatched_ids), "The table")


def _flatten_row(row: ExplainedRow) -> Iterator[dict[str, object]]:
    for rank, neighbor in enumerate(row.neighbors, 1):
        record: dict[str, object] = {
            "id": row.id,
            "prediction": row.prediction,
            "rank": rank,
            "neighbor": neighbor.id,
            "neighbor_target": neighbor.target,
            "weight": neighbor.weight,
            "distance_km" if row.distance_unit == "km" else "distance": neighbor.distance,
            **{f"km_{name}": distance for name, distance in neighbor.kilometres.items()},
            "near": ", ".join(neighbor.near),
            "far": ", ".join(neighbor.far),
            "prior_weight": row.base_rate.weight,
        }
        if neighbor.shared_words is not None:
            record["shared_words"] = ", ".join(neighbor.shared_words)
        yield record | {
            f"{name}_" if name in record else name: cell for name, cell in neighbor.cells.items()
        }


def tabulate_explanations(rows: Iterable[ExplainedRow]) -> Iterator[pl.DataFrame]:
    """Yield one table in one or more frames, with a record for each neighbor of each row."""
    remaining_rows = iter(rows)
    is_empty = True
    for first_row in remaining_rows:
        batch = [first_row, *islice(remaining_rows, _get_batch_size(len(first_row.cells)) - 1)]
        if records := [record for row in batch for record in _flatten_row(row)]:
            is_empty = False
            yield pl.from_dicts(records, infer_schema_length=None).cast({pl.Null: pl.String})
    if is_empty:
        yield pl.DataFrame(schema=dict.fromkeys(["id", "prediction", "neighbor"], pl.String))
