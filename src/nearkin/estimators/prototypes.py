"""Prototype selection: condensing and editing of a training set."""

from abc import abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import _safe_indexing as take_rows  # documented as public, despite its name

from nearkin.estimators.classification import KNeighborsClassifier
from nearkin.estimators.parameters import MetricLike, store_parameters
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.stateful import FittedAttribute, StatefulEstimator
from nearkin.estimators.targets import encode_single_output, validate_targets
from nearkin.indexes import Index
from nearkin.indexes.queries import Queries
from nearkin.kernels.distance import DistanceComputer
from nearkin.kernels.sorting import NO_ID, is_ordered_before
from nearkin.metrics import Metric
from nearkin.utils.arrays import Bools, Floats, Ints, MatrixLike, Rows
from nearkin.utils.parallel import split_range
from nearkin.utils.state import StateDict, get_checked_array, set_module
from nearkin.utils.validation import as_rows

_MIN_BLOCK_ROWS = 512
_MAX_BLOCK_COUNT = 16


class _SelectionState(NamedTuple):
    schema: FeatureSchema
    sample_indices: Ints


class PrototypeSelector(StatefulEstimator[_SelectionState]):
    """The base of the estimators that select a subset of the training rows."""

    metric: MetricLike
    metric_params: dict[str, Any] | None
    n_jobs: int | None

    @FittedAttribute
    def sample_indices_(self) -> Ints:
        """The positions of the selected rows, ascending."""
        return self._get_fitted_state().sample_indices

    @abstractmethod
    def _select_rows(self, rows: Rows, codes: Ints) -> Bools:
        """Return whether each row is selected, given its class code."""

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Select rows, and list their positions in `sample_indices_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y = [[0], [1], [2], [3], [4]], list("aabaa")
        >>> nk.EditedNearestNeighbors().fit(X, y).sample_indices_
        array([0, 1, 3, 4])
        """
        rows = as_rows(X)
        targets = validate_targets(self, y, rows.shape[0])
        codes = encode_single_output(targets, "Prototype selection").codes
        sample_indices = np.flatnonzero(self._select_rows(rows, codes))
        self._state = _SelectionState(FeatureSchema.from_input(X, rows.shape[1]), sample_indices)
        return self

    def fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Fit, and return the selected rows.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        X_selected, y_selected
            In the types and the order of X and y.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.EditedNearestNeighbors().fit_resample([[0], [1], [2], [3], [4]], list("aabaa"))
        ([[0], [1], [3], [4]], ['a', 'a', 'a', 'a'])
        """
        indices = self.fit(X, y).sample_indices_
        return take_rows(X.tocsr() if hasattr(X, "tocsr") else X, indices), take_rows(y, indices)

    def _serialize_state(self, state: _SelectionState) -> StateDict:
        return {"sample_indices": state.sample_indices}

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> _SelectionState:
        indices = get_checked_array(saved, "sample_indices", np.int64, (None,), (0, np.inf))
        return _SelectionState(schema, indices)


@set_module("nearkin")
class EditedNearestNeighbors(PrototypeSelector):
    """Drop each row that a vote of its k nearest other rows misclassifies.

    A tied vote goes to the class of the nearest row.

    Parameters
    ----------
    n_neighbors : int, default=3
    metric : str, callable or nearkin.metrics.Metric, default="euclidean"
    metric_params, n_jobs
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    sample_indices_ : int64 array of shape (n_selected,)

    References
    ----------
    Wilson (1972), "Asymptotic properties of nearest neighbor rules using edited data".

    Examples
    --------
    >>> from nearkin import EditedNearestNeighbors
    >>> EditedNearestNeighbors().fit([[0], [1], [2], [3], [4]], [0, 0, 1, 0, 0]).sample_indices_
    array([0, 1, 3, 4])
    """

    n_neighbors: int

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        metric: MetricLike = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _select_rows(self, rows: Rows, codes: Ints) -> Bools:
        classifier = KNeighborsClassifier(
            self.n_neighbors,
            metric=self.metric,
            metric_params=self.metric_params,
            n_jobs=self.n_jobs,
            tied_votes="nearest",
        )
        return classifier.fit(rows, codes).predict(None) == codes


def _select_within_block(
    metric: Metric,
    transformed_rows: Rows,
    block_ids: Ints,
    codes: Ints,
    nearest_distances: Floats,
    nearest_ids: Ints,
) -> list[int]:
    """Return the ids that Hart's rule selects from a block, given each row's nearest prototype.

    A selected row may become the nearest prototype of later rows, so both arrays are updated.
    """
    row_scales = metric.compute_row_scales(transformed_rows)
    distance_computer = DistanceComputer(metric, transformed_rows, row_scales)
    queries = Queries.from_rows(metric, transformed_rows)
    block_codes = codes[block_ids]
    is_misclassified = (nearest_ids == NO_ID) | (
        codes.take(nearest_ids, mode="clip") != block_codes
    )
    selected_ids = []
    position = 0
    while is_misclassified[position:].any():
        position += int(is_misclassified[position:].argmax())
        row_id = block_ids[position]
        selected_ids.append(row_id)
        distances = distance_computer.compute_distances(queries.records[position])
        metric.raise_pending_error(distances)
        is_closer = is_ordered_before(distances, row_id, nearest_distances, nearest_ids)
        nearest_distances[is_closer] = distances[is_closer]
        nearest_ids[is_closer] = row_id
        is_misclassified[is_closer] = block_codes[is_closer] != block_codes[position]
        position += 1
    return selected_ids


@set_module("nearkin")
class CondensedNearestNeighbors(PrototypeSelector):
    """Select few rows, from which 1-NN still classifies every training row correctly.

    Each row that the selected rows misclassify is selected too, until a whole pass selects none.

    Parameters
    ----------
    metric : str, callable or nearkin.metrics.Metric, default="euclidean"
    shuffle : bool, default=True
        Whether rows are visited in a random order or as given.
    random_state : int, default=0
    metric_params, n_jobs
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    sample_indices_ : int64 array of shape (n_selected,)

    References
    ----------
    Hart (1968), "The condensed nearest neighbor rule".

    Examples
    --------
    >>> from nearkin import CondensedNearestNeighbors
    >>> selector = CondensedNearestNeighbors(shuffle=False)
    >>> selector.fit_resample([[0], [1], [8], [9]], [0, 0, 1, 1])
    ([[0], [8]], [0, 1])
    """

    shuffle: bool
    random_state: int | None

    def __init__(
        self,
        *,
        metric: MetricLike = "euclidean",
        metric_params: dict[str, Any] | None = None,
        shuffle: bool = True,
        random_state: int | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _find_nearest_prototypes(
        self, metric: Metric, rows: Rows, prototype_ids: Ints, query_ids: Ints
    ) -> tuple[Floats, Ints]:
        """Return each query's distance and id; infinity and `NO_ID` if no distance is defined."""
        index = Index(rows[prototype_ids], metric=metric, n_jobs=self.n_jobs)
        neighbors = index.search(rows[query_ids], 1)
        distances = np.full(len(query_ids), np.inf)
        ids = np.full(len(query_ids), NO_ID)
        distances[neighbors.counts > 0] = neighbors.distances
        ids[neighbors.counts > 0] = prototype_ids[neighbors.ids]
        return distances, ids

    def _select_rows(self, rows: Rows, codes: Ints) -> Bools:
        # The index validates the rows, and fixes the metric parameters estimated from them.
        index = Index(
            rows, metric=self.metric, n_jobs=self.n_jobs, metric_params=self.metric_params
        )
        transformed_rows = index.get_transformed_rows(index.ids)
        order = np.arange(len(codes))
        if self.shuffle:
            order = np.random.default_rng(self.random_state).permutation(len(codes))
        block_size = max(_MIN_BLOCK_ROWS, len(codes) // _MAX_BLOCK_COUNT)
        is_selected = np.zeros(len(codes), np.bool_)
        is_selected[order[0]] = True
        while len(candidate_ids := order[~is_selected[order]]):
            for block in split_range(len(candidate_ids), block_size):
                block_ids = candidate_ids[block]
                nearest = self._find_nearest_prototypes(
                    index.metric, rows, np.flatnonzero(is_selected), block_ids
                )
                selected_ids = _select_within_block(
                    index.metric, transformed_rows[block_ids], block_ids, codes, *nearest
                )
                is_selected[selected_ids] = True
            if not is_selected[candidate_ids].any():
                break
        return is_selected
