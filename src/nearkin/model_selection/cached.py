"""Predictions for a fold's test rows from one cached search, for any smaller k and any kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.utils import Tags

from nearkin.estimators.classification import KNeighborsClassifier
from nearkin.estimators.inspection import ModelView
from nearkin.estimators.parameters import Weights
from nearkin.estimators.regression import KNeighborsRegressor
from nearkin.indexes.execution.batched_search import CachedSearch
from nearkin.indexes.params import SearchParams
from nearkin.prediction.cumulative import CumulativeVotes
from nearkin.utils.arrays import Array, Floats, MatrixLike, Rows

type KNeighborsModel = KNeighborsClassifier | KNeighborsRegressor


class CachedNeighbors:
    """A fitted estimator, and the neighbors of some queries for every k up to `max_k`."""

    def __init__(
        self, estimator: KNeighborsModel, queries: Rows, max_k: int, is_leave_one_out: bool
    ) -> None:
        """With `is_leave_one_out`, the `queries` are the training rows."""
        self.estimator = estimator
        self.queries = queries
        self._view = ModelView(estimator)
        candidate_count = len(self._view.index) - int(is_leave_one_out)
        search_k = min(max_k + 1, candidate_count)  # an adaptive bandwidth needs one more
        search = self._view.create_search(
            None if is_leave_one_out else queries, SearchParams(search_k)
        )
        search.keep_ties = self._view.create_vote_params().share_ties
        self._neighbors = search.find_neighbors()

    def set_vote(self, k: int, weights: Weights) -> None:
        self.estimator.n_neighbors = k
        self.estimator.weights = weights

    def predict(self) -> Array:
        return self._view.predict(self.queries, CachedSearch(self._neighbors))

    def predict_proba(self) -> Floats | list[Floats]:
        return self._view.predict_proba(self.queries, CachedSearch(self._neighbors))

    def get_cumulative_votes(self, y_train: Array) -> CumulativeVotes | None:
        params = self._view.create_vote_params()
        row_weights = self._view.targets.row_weights
        return CumulativeVotes.from_neighbors(self._neighbors, params, y_train, row_weights)

    def create_scorer_inputs(self, blocks: list[slice]) -> list[CachedPredictor]:
        """Return a predictor for each block of the queries, which all share one prediction."""
        predictor_class = _CachedClassifier if is_classifier(self.estimator) else _CachedRegressor
        get_response = cache(lambda method: getattr(self, method)())
        return [
            predictor_class(self.estimator, self.queries, block, get_response) for block in blocks
        ]


class CachedPredictor:
    """What a scorer receives: cached predictions for `queries`, and otherwise the estimator.

    Under leave-one-out, the cached prediction for a row is the one made without that row.
    """

    def __init__(
        self,
        estimator: KNeighborsModel,
        all_queries: Rows,
        block: slice,
        get_response: Callable[[str], Any],
    ) -> None:
        self.estimator = estimator
        self.queries = all_queries if block == slice(None) else all_queries[block]
        self._block = block
        self._get_response = get_response

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.estimator, name)

    def __sklearn_tags__(self) -> Tags:
        return self.estimator.__sklearn_tags__()

    def __sklearn_clone__(self) -> KNeighborsModel:
        return clone(self.estimator)

    def _respond(self, method: str, X: MatrixLike) -> Any:
        if X is not self.queries:
            return getattr(self.estimator, method)(X)
        response = self._get_response(method)
        if isinstance(response, list):  # probabilities of several outputs
            return [output[self._block].copy() for output in response]
        return response[self._block].copy()

    def predict(self, X: MatrixLike) -> Array:
        return self._respond("predict", X)


class _CachedClassifier(CachedPredictor, ClassifierMixin):
    def predict_proba(self, X: MatrixLike) -> Floats | list[Floats]:
        return self._respond("predict_proba", X)


class _CachedRegressor(CachedPredictor, RegressorMixin):
    pass
