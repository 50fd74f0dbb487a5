"""The result of `explain` for one query."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from nearkin.diagnostics.formatting import format_value
from nearkin.utils.arrays import Array, Bools, Floats, Ints

_MIN_NOTABLE_FRACTION = 0.1
_MAX_PRINTED_NEIGHBORS = 5
_MAX_NEAR_RATIO = 0.25
_MIN_FAR_RATIO = 0.6
_MAX_MARKED_COLUMNS = 6


class _ColumnRanking(NamedTuple):
    order: Ints
    """For each neighbor, the columns by descending score."""
    notable_counts: Ints


def _rank_columns(scores: Floats, min_fraction: float = _MIN_NOTABLE_FRACTION) -> _ColumnRanking:
    thresholds = min_fraction * scores.max(axis=1, initial=0, keepdims=True)
    notable_counts = (scores > thresholds).sum(axis=1)
    return _ColumnRanking(np.argsort(-scores, axis=1, kind="stable"), notable_counts)


def _select_largest(scores: Floats) -> Bools:
    """Return a mask of the few largest `scores`, without those far below the maximum."""
    is_largest = np.argsort(np.argsort(-scores, kind="stable")) < _MAX_MARKED_COLUMNS
    return is_largest & (scores > _MIN_NOTABLE_FRACTION * scores.max())


class ColumnDifferences(NamedTuple):
    """How far each column alone separates the query from other rows.

    An entry depends only on its own cell, so neighbors with equal values get equal rankings.
    """

    neighbors: Floats
    """Of shape (n_neighbors, n_columns)."""
    typical: Floats
    """The mean over a sample of the training rows."""

    def rank_near_columns(self) -> _ColumnRanking:
        is_near = (self.neighbors <= _MAX_NEAR_RATIO * self.typical) & _select_largest(self.typical)
        return _rank_columns(np.where(is_near, self.typical - self.neighbors, 0), 0)

    def rank_far_columns(self) -> _ColumnRanking:
        is_far = self.neighbors > _MIN_FAR_RATIO * self.typical
        is_far &= self.neighbors > 2 * _MIN_NOTABLE_FRACTION * self.typical.max()
        is_far &= _select_largest(self.neighbors.max(axis=0, initial=0))
        return _rank_columns(np.where(is_far, self.neighbors, 0), 0)


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """A prediction and the neighbors behind it, by descending absolute weight.

    `weights` and `prior_weight` sum to 1. A class's probability is the total weight of its rows,
    and a predicted value is the weighted sum of `targets`, each plus `prior_weight * prior`.

    Attributes
    ----------
    prediction : label or float
    ids, distances : ndarray of shape (n_neighbors,)
    weights : ndarray of shape (n_neighbors,)
        A local linear fit makes some negative. With `aggregate="median"`, the prediction is the
        weighted median.
    targets : ndarray of shape (n_neighbors,) or (n_neighbors, n_outputs)
        Each neighbor's label or target value.
    columns : list of str
    contributions : ndarray of shape (n_neighbors, n_columns)
        Each column's contribution to each distance.
    typical : ndarray of shape (n_columns,)
        Each column's contribution to the distance to an average training row.
    classes, probabilities : ndarray of shape (n_classes,), or None
        None for regression; lists of arrays for several outputs.
    prior_weight : float
        The weight that an automatic model gives to `prior`: to calibrate its probabilities, to
        keep a prediction from being negative, or because the query has missing values.
    prior : ndarray of shape (n_classes,) or (1,)
        The class frequencies, or the mean target. If calibration gives it under 5% and no value is
        missing, it covers only the classes other than the predicted one.
    unit : {"", "km", "typical"}
        The unit of the distances. It is empty for the metric's own. In "typical" units, the mean
        distance between two training rows is 1.
    kilometres : dict of str to ndarray of shape (n_neighbors,)
        For each latitude and longitude pair, the great-circle distances.
    unusual : bool or None
        Whether the query is unlike the training rows. None unless the model is automatic.
    shared_words : list of list of str, or None
        For each neighbor, up to eight words that its text shares with the query's, in lowercase and
        rarest first. None unless the model has a text column.
    linear_adjustment : float
        What an automatic regressor's local linear fits add to the distance-weighted mean of
        `targets`. `weights` includes it.
    """

    prediction: Any
    ids: Ints
    distances: Floats
    weights: Floats
    targets: Array
    columns: list[str]
    contributions: Floats
    typical: Floats
    classes: Any = None
    probabilities: Any = None
    prior_weight: float = 0.0
    prior: Floats = field(default_factory=lambda: np.zeros(1))
    unit: Literal["", "km", "typical"] = ""
    kilometres: dict[str, Floats] = field(default_factory=dict)
    unusual: bool | None = None
    shared_words: list[list[str]] | None = None
    linear_adjustment: float = 0.0
    _differences: ColumnDifferences | None = None

    @cached_property
    def _is_far(self) -> Bools:
        """Whether a column's fraction of a distance is both large and above its typical one."""
        totals = self.contributions.sum(axis=1, keepdims=True)
        is_above_typical = self.contributions * self.typical.sum() > 1.001 * self.typical * totals
        return is_above_typical & (self.contributions > _MIN_NOTABLE_FRACTION * totals)

    @cached_property
    def _near_ranking(self) -> _ColumnRanking:
        if self._differences:
            return self._differences.rank_near_columns()
        return _rank_columns(np.where(self._is_far, 0, self.typical - self.contributions))

    @cached_property
    def _far_ranking(self) -> _ColumnRanking:
        if self._differences:
            return self._differences.rank_far_columns()
        return _rank_columns(np.where(self._is_far, self.contributions, 0))

    def _get_top_columns(self, ranking: _ColumnRanking, neighbor: int, count: int) -> list[str]:
        notable_columns = ranking.order[neighbor, : ranking.notable_counts[neighbor]]
        return [self.columns[index] for index in notable_columns[:count].tolist()]

    def near(self, neighbor: int, count: int = 3) -> list[str]:
        """Return the columns that do most to make a neighbor nearer than an average row.

        Parameters
        ----------
        neighbor : int
            A position in `ids`.
        count : int, default=3
            The maximum number of columns.

        Returns
        -------
        list of str
        """
        return self._get_top_columns(self._near_ranking, neighbor, count)

    def far(self, neighbor: int, count: int = 3) -> list[str]:
        """Return the columns that contribute disproportionately to a neighbor's distance.

        Parameters
        ----------
        neighbor : int
            A position in `ids`.
        count : int, default=3
            The maximum number of columns.

        Returns
        -------
        list of str
        """
        return self._get_top_columns(self._far_ranking, neighbor, count)

    def _format_neighbor(self, neighbor: int) -> str:
        unit = " km" if self.unit == "km" else ""
        line = (
            f"{self.weights[neighbor]:7.1%}  row {self.ids[neighbor]}: "
            f"{format_value(self.targets[neighbor])}, at {self.distances[neighbor]:.3g}{unit}"
        )
        for relation, columns in (("near", self.near(neighbor)), ("far", self.far(neighbor))):
            if columns:
                line += f"; {relation} in {', '.join(map(format_value, columns))}"
        if self.shared_words and (words := self.shared_words[neighbor]):
            line += f"; shared words: {', '.join(map(format_value, words))}"
        return line

    def __repr__(self) -> str:
        note = " (an unusual row)" if self.unusual else ""
        lines = [f"Prediction: {format_value(self.prediction)}{note}"]
        lines += map(self._format_neighbor, range(min(len(self.ids), _MAX_PRINTED_NEIGHBORS)))
        omitted_weights = self.weights[_MAX_PRINTED_NEIGHBORS:]
        if len(omitted_weights):
            lines.append(f"{omitted_weights.sum():7.1%}  {len(omitted_weights)} more")
        if self.prior_weight:
            lines.append(f"{self.prior_weight:7.1%}  the prior (base rate)")
        return "\n".join(lines)
