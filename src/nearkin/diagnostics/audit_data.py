"""The input of an audit, in one form for every kind of model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin.auto.leakage import Leak
from nearkin.metrics import Metric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import EMPTY_FLOATS, Array, Bools, Floats, Ints, Rows

MAX_SAMPLE_VECTORS = 1000

_MIN_ROW_COUNT = 3
_LISTED_NEIGHBOR_COUNT = 5


class ColumnStats(NamedTuple):
    """Each field but `leaks` has one entry per column."""

    names: list[str]
    feature_importance: Floats
    is_informative: Bools
    """Whether the column alone predicts the target better than chance."""
    distance_fractions: Floats
    leaks: list[Leak]


NO_COLUMN_STATS = ColumnStats([], np.empty(0), np.empty(0, np.bool_), np.empty(0), [])


class LeaveOneOutPredictions(NamedTuple):
    """Each training row, as predicted from the other rows. Fields of the other task are empty."""

    predictions: Array
    """Class indices or target values."""
    neighbor_indices: Ints
    """The result of `list_neighbor_indices`."""
    label_probabilities: Floats = EMPTY_FLOATS
    """Classification: the probability of the row's own class."""
    max_probabilities: Floats = EMPTY_FLOATS
    spreads: Floats = EMPTY_FLOATS
    """Regression: the mean absolute deviation of the neighbors' targets."""

    @classmethod
    def from_probabilities(
        cls, probabilities: Floats, y: Ints, neighbor_indices: Ints
    ) -> LeaveOneOutPredictions:
        """A tie goes to the row's own class."""
        label_probabilities = probabilities[np.arange(len(y)), y]
        max_probabilities = probabilities.max(axis=1)
        is_confirmed = label_probabilities == max_probabilities
        predictions = np.where(is_confirmed, y, probabilities.argmax(axis=1))
        return cls(predictions, neighbor_indices, label_probabilities, max_probabilities)

    @classmethod
    def concatenate(cls, batches: Sequence[LeaveOneOutPredictions]) -> LeaveOneOutPredictions:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


@dataclass(frozen=True, kw_only=True)
class AuditData:
    """A row's index is its position in `ids`."""

    ids: Ints
    classes: Array | None
    y: Array
    """Indices into `classes`, or target values."""
    row_hashes: Array
    leave_one_out: LeaveOneOutPredictions
    k: int | None
    """The model's number of neighbors; None for a radius search."""
    validation_indices: Ints
    validation_neighbors: Neighbors
    """For each of `validation_indices`, a long list of the nearest other rows, by index."""
    sample_vectors: Rows
    """A sample of the rows, as the input of `metric`."""
    metric: Metric | str
    columns: ColumnStats
    is_tuned: bool
    """Whether the model chose its own scaling and feature weights."""

    def decode_targets(self, y: Array) -> Array:
        return y if self.classes is None else self.classes[y]


def check_row_count(row_count: int) -> None:
    if row_count < _MIN_ROW_COUNT:
        raise ValueError(
            f"An audit needs at least {_MIN_ROW_COUNT} rows, but the model has {row_count}."
        )


def list_neighbor_indices(neighbors: Neighbors, index_by_id: Ints | None = None) -> Ints:
    """Return the indices of each query's five nearest rows, padded with -1."""
    nearest = neighbors.head(_LISTED_NEIGHBOR_COUNT)
    indices = np.full((len(nearest), _LISTED_NEIGHBOR_COUNT), -1)
    query_indices = nearest.repeat_per_neighbor(np.arange(len(nearest)))
    values = nearest.ids if index_by_id is None else index_by_id[nearest.ids]
    indices[query_indices, nearest.get_ranks()] = values
    return indices
