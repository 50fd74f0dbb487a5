"""The base of the estimators that search an index of their training rows."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import neighbors as sklearn_neighbors
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags

from nearkin.estimators.index_selection import select_index_factory
from nearkin.estimators.parameters import (
    Algorithm,
    MetricLike,
    deserialize_parameters,
    resolve_effective_metric,
    serialize_parameters,
)
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.stateful import FittedAttribute, StatefulEstimator
from nearkin.indexes import Index
from nearkin.indexes.disk import as_row_source
from nearkin.indexes.execution.batched_search import BatchedSearch
from nearkin.indexes.filters import Filters
from nearkin.indexes.params import ALLOW_ALL, SearchParams
from nearkin.metrics.registry import allows_nan
from nearkin.prediction.targets import TargetStore
from nearkin.utils.arrays import Bools, Ints, MatrixLike, Rows
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.state import StateDict, check_state
from nearkin.utils.time_units import TimeDType, get_time_dtype
from nearkin.utils.validation import as_rows, check_n_jobs, check_parameter

_FORMATS_WITHOUT_EXPLICIT_ZEROS = ("bsr", "dia", "dok")


@dataclass(frozen=True, eq=False, slots=True)
class FittedState[Targets: TargetStore | None]:
    """Everything that fitting computes. Updates work on a snapshot of `index`."""

    index: Index
    schema: FeatureSchema
    effective_metric: MetricLike
    effective_metric_params: dict[str, Any]
    targets: Targets

    def get_id_mask(self) -> Bools:
        """Return the search filter that excludes rows of weight 0."""
        if self.targets is None:
            return ALLOW_ALL
        self.check_targets()
        return self.targets.fixed_weights.positive_mask

    def check_targets(self) -> None:
        """Reject an index that has outgrown the targets, which kernels would read out of bounds."""
        if self.targets is not None and self.targets.id_count != self.index.id_count:
            raise ValueError(
                "Rows were added to index_ without their y. Fit again, and use the estimator's add."
            )


def _extract_rows(X: MatrixLike) -> tuple[Rows, TimeDType | None]:
    """Return the rows of `X`, and the dtype of its dates if it holds any.

    As in scikit-learn, a fitted estimator or a tree can stand for its rows.
    """
    if type(X) is np.ndarray:  # the tests below take longer than copying a small array
        return as_rows(X), get_time_dtype(X)
    if isinstance(X, NeighborsBase):
        X = X.index_
    if isinstance(X, Index):
        return X.rows_of(X.ids), X.time_dtype
    if isinstance(X, sklearn_neighbors.KDTree | sklearn_neighbors.BallTree):
        return np.asarray(X.data), None
    return as_row_source(X), get_time_dtype(X)


class NeighborsBase[Targets: TargetStore | None](
    MultiOutputMixin, StatefulEstimator[FittedState[Targets]]
):
    """Builds, updates, searches and serializes the index, and any targets beside it."""

    algorithm: Algorithm
    leaf_size: int
    metric: MetricLike
    p: float | None
    metric_params: dict[str, Any] | None
    n_jobs: int | None
    recall: float | None = None
    device: str = "cpu"

    @FittedAttribute
    def index_(self) -> Index:
        """The index of the training rows. `fit`, `add` and `remove` replace it with a new one."""
        return self._get_fitted_state().index

    @FittedAttribute
    def n_samples_fit_(self) -> int:
        """The number of training rows, not counting removed ones."""
        return len(self._get_fitted_state().index)

    @FittedAttribute
    def effective_metric_(self) -> MetricLike:
        """`metric`, with a Minkowski metric under its usual name if it has one."""
        return self._get_fitted_state().effective_metric

    @FittedAttribute
    def effective_metric_params_(self) -> dict[str, Any]:
        """The keyword arguments of `effective_metric_`."""
        return self._get_fitted_state().effective_metric_params

    def _check_parameters(self) -> None:
        is_valid_p = self.p is None or (isinstance(self.p, (int, Real)) and self.p > 0)
        check_parameter(is_valid_p, "p", self.p, "a float in the range (0, inf] or None")
        is_dict = self.metric_params is None or isinstance(self.metric_params, dict)
        check_parameter(is_dict, "metric_params", self.metric_params, "a dict or None")
        check_n_jobs(self.n_jobs)

    def _check_sparse_format(self, X: Any) -> None:
        is_graph = self.metric == "precomputed" and sparse.issparse(X)
        if is_graph and X.format in _FORMATS_WITHOUT_EXPLICIT_ZEROS:
            raise TypeError(
                f"Precomputed distances in {X.format!r} format cannot tell 0 from absent. Use CSR."
            )

    def _fit_index(self, X: MatrixLike) -> FittedState[Any]:
        """Validate the parameters and `X`, and return a state without targets."""
        self._check_parameters()
        self._check_sparse_format(X)
        metric, metric_params = resolve_effective_metric(self.metric, self.p, self.metric_params)
        rows, time_dtype = _extract_rows(X)
        create_index = select_index_factory(rows, metric, self.algorithm, self.recall, self.device)
        index = create_index(
            rows,
            leaf_size=self.leaf_size,
            metric=metric,
            n_jobs=self.n_jobs,
            metric_params=metric_params,
        )
        index.time_dtype = time_dtype
        schema = FeatureSchema.from_input(X, index.n_features)
        return FittedState(index, schema, metric, metric_params, None)

    def _validate_rows(self, state: FittedState[Targets], X: MatrixLike) -> Rows:
        if type(X) is not np.ndarray:
            self._check_sparse_format(X)
        return state.schema.validate_rows(self, X, state.index.time_dtype)

    def _validate_queries(self, state: FittedState[Targets], X: MatrixLike | None) -> Rows | None:
        """Return `X` as rows. None, which stands for the training rows, passes through."""
        return None if X is None else self._validate_rows(state, X)

    def _create_search(
        self,
        state: FittedState[Targets],
        queries: Rows | None,
        params: SearchParams,
        filters: Filters,
        include_self: bool = False,
        query_ids: Ints | None = None,
    ) -> BatchedSearch:
        if len(id_mask := state.get_id_mask()):
            params = params._replace(id_mask=id_mask)
        return state.index.create_search(
            queries, params, filters, self.n_jobs, include_self, query_ids=query_ids
        )

    def _publish(self, state: FittedState[Targets]) -> None:
        """Make `state` visible to readers. A subclass may first reject it."""
        with get_writer_lock(self):
            self._state = state

    def _add_rows(self, state: FittedState[Targets], rows: Rows, targets: Targets) -> Ints:
        """Publish `state` with `rows` added and `targets`. The caller holds the writer lock."""
        state.check_targets()
        index = state.index.snapshot()
        ids = index.add(rows)
        self._publish(replace(state, index=index, targets=targets))
        return ids

    def remove(self, ids: ArrayLike) -> None:
        """Remove training rows. Other rows keep their ids, and these ids are not reused.

        Parameters
        ----------
        ids : int or array-like of shape (n_removed,)
            Positions in the X passed to `fit`, or ids returned by `add`.

        Raises
        ------
        KeyError
            If an id is unknown or already removed. The estimator is then unchanged.

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> model = NearestNeighbors(n_neighbors=1).fit([[0], [1], [2]])
        >>> model.remove([0])
        >>> model.kneighbors([[0]], return_distance=False)
        array([[1]])
        """
        with get_writer_lock(self):
            state = self._get_fitted_state()
            state.check_targets()
            index = state.index.snapshot()
            distinct_ids = index.check_removable(ids)
            index.remove(distinct_ids)
            targets: Any = None if state.targets is None else state.targets.remove(distinct_ids)
            self._publish(replace(state, index=index, targets=targets))

    def _serialize_state(self, state: FittedState[Targets]) -> StateDict:
        state.check_targets()
        index = state.index.snapshot()
        metric = {"metric": state.effective_metric, "parameters": state.effective_metric_params}
        saved = {"index": index, "effective_metric": serialize_parameters(metric, index.n_features)}
        targets: TargetStore | None = state.targets
        if targets is None:
            return saved
        if len(targets.live_ids) > len(index):  # rows were removed through `index_`
            targets = targets.remove(np.setdiff1d(targets.live_ids, index.ids))
        return saved | targets.get_state()

    @abstractmethod
    def _deserialize_targets(self, saved: StateDict, index: Index) -> Targets: ...

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> FittedState[Targets]:
        index = saved["index"]
        is_matching = isinstance(index, Index) and index.n_features == schema.feature_count
        check_state(is_matching, "the index does not match the estimator")
        metric = deserialize_parameters(saved["effective_metric"], schema.feature_count)
        targets = self._deserialize_targets(saved, index)
        return FittedState(index, schema, metric["metric"], dict(metric["parameters"]), targets)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = allows_nan(self.metric)
        return tags
