"""The interface through which other packages use the internals of an estimator."""

from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from nearkin.estimators.base import NeighborsBase
from nearkin.estimators.classification import NeighborsClassifier
from nearkin.estimators.regression import NeighborsRegressor, check_aggregate
from nearkin.estimators.supervised import SupervisedBase, create_feature_source
from nearkin.estimators.targets import validate_classes
from nearkin.indexes import Index
from nearkin.indexes.execution.batched_search import BatchedSearch, BatchSource
from nearkin.indexes.params import SearchParams
from nearkin.prediction.predict import (
    Aggregator,
    FeatureSource,
    aggregate_batches,
    predict_labels,
    predict_probabilities,
    predict_values,
)
from nearkin.prediction.targets import TargetStore
from nearkin.prediction.weights import VoteParams
from nearkin.utils.arrays import Array, Floats, Ints, MatrixLike, Rows


def check_parameters(estimator: NeighborsBase[Any]) -> None:
    """Validate the constructor parameters as `fit` does. The estimator need not be fitted."""
    estimator._check_parameters()


def create_vote_params(estimator: SupervisedBase[Any], feature_count: int) -> VoteParams:
    """Validate and return the vote parameters of an estimator that need not be fitted.

    `k` is checked against a row count separately, by `parameters.validate_neighbor_count`.
    """
    return estimator._create_vote_params(feature_count)


def copy_estimator[Estimator: NeighborsBase[Any]](
    estimator: Estimator, index: Index | None = None
) -> Estimator:
    """Return a copy that shares the fitted state and is updated independently, in constant time.

    `index` replaces the copy's index, and must have the same ids.
    """
    duplicate = object.__new__(type(estimator))
    duplicate.__dict__ = estimator.__dict__.copy()
    if index is not None:
        duplicate._state = replace(estimator._get_fitted_state(), index=index)
    return duplicate


def include_classes(classifier: NeighborsBase[Any], classes: ArrayLike) -> None:
    """Add `classes`, as `partial_fit` takes them, to a classifier that no other thread uses."""
    state = classifier._get_fitted_state()
    classes_by_output = validate_classes(classes, len(state.targets.outputs))
    classifier._publish(replace(state, targets=state.targets.include_classes(classes_by_output)))


class ModelView:
    """One fitted state of an estimator, which later updates of the estimator do not change.

    In every method, `queries` are validated rows, or None for the training rows. Methods that vote
    require a classifier or a regressor, and read its current parameters. Their optional `search`
    replaces the estimator's own, for example by a `CachedSearch`.
    """

    def __init__(self, estimator: NeighborsBase[Any]) -> None:
        self.estimator = estimator
        self._state = estimator._get_fitted_state()
        self._state.check_targets()

    @property
    def index(self) -> Index:
        return self._state.index

    @property
    def targets(self) -> TargetStore:
        """A `LabelStore` or a `ValueStore`."""
        assert self._state.targets is not None
        return self._state.targets

    def validate_queries(self, X: MatrixLike) -> Rows:
        return self.estimator._validate_rows(self._state, X)

    def create_search(self, queries: Rows | None, params: SearchParams) -> BatchedSearch:
        """Return a search of the index that skips rows of weight 0."""
        return self.estimator._create_search(self._state, queries, params, {})

    def create_vote_params(self) -> VoteParams:
        assert isinstance(self.estimator, SupervisedBase)
        return create_vote_params(self.estimator, self.index.n_features)

    def create_voter_search(
        self, queries: Rows | None, query_ids: Ints | None = None
    ) -> BatchSource:
        """Return the search that `predict` runs: a `BatchedSearch`, unless the model re-ranks.

        With `query_ids`, query i is the training row `query_ids[i]`, and is not its own neighbor.
        """
        assert isinstance(self.estimator, SupervisedBase)
        params = self.create_vote_params()
        return self.estimator._create_voter_search(self._state, queries, params, {}, query_ids)

    def visit_votes(
        self, queries: Rows | None, visitor: Aggregator, search: BatchSource | None = None
    ) -> None:
        """Pass each batch's neighbors and final weights to `visitor`."""
        params = self.create_vote_params()
        features = self._create_feature_source(queries, params)
        search = search or self.create_voter_search(queries)
        aggregate_batches(search, params, self.targets.row_weights, visitor, features=features)

    def predict(self, queries: Rows | None, search: BatchSource | None = None) -> Array:
        estimator = self.estimator
        targets = self._state.targets
        params = self.create_vote_params()
        search = search or self.create_voter_search(queries)
        if isinstance(estimator, NeighborsClassifier):
            on_empty = partial(estimator._label_empty_queries, targets)
            return predict_labels(search, params, targets, on_empty)
        assert isinstance(estimator, NeighborsRegressor)
        features = self._create_feature_source(queries, params)
        return predict_values(search, params, targets, estimator._report_empty_queries, features)

    def predict_proba(
        self, queries: Rows | None, search: BatchSource | None = None
    ) -> Floats | list[Floats]:
        assert isinstance(self.estimator, NeighborsClassifier)
        targets = self._state.targets
        search = search or self.create_voter_search(queries)
        on_empty = partial(self.estimator._label_empty_queries, targets)
        return predict_probabilities(search, self.create_vote_params(), targets, on_empty)

    def _create_feature_source(self, queries: Rows | None, params: VoteParams) -> FeatureSource:
        check_aggregate(params.aggregate, self.index.metric, self.index.is_sparse)
        return create_feature_source(self._state, queries)
