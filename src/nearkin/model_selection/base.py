"""The base of the tuned estimators: selecting a candidate, and delegating to its model."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import MultiOutputMixin
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin

from nearkin.estimators.inspection import copy_estimator
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.stateful import FittedAttribute, StatefulEstimator
from nearkin.indexes import DiskRows
from nearkin.metrics.registry import allows_nan
from nearkin.model_selection.cached import KNeighborsModel
from nearkin.model_selection.cross_validation import CrossValidation, Grid, ModelFactory
from nearkin.model_selection.redaction import redact_scaler
from nearkin.model_selection.results import (
    CVResults,
    deserialize_results,
    get_split_scores,
    select_best_index,
    serialize_results,
)
from nearkin.model_selection.scaling import (
    SCALINGS,
    Scaler,
    create_scaler,
    deserialize_scaler,
    serialize_scaler,
    widen_compact_rows,
)
from nearkin.model_selection.scorers import Scorer
from nearkin.model_selection.splitters import deserialize_splitter, serialize_splitter
from nearkin.utils.arrays import Array, Ints, MatrixLike, Rows
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.sample_weights import check_nonzero_weights, validate_row_weights
from nearkin.utils.state import StateDict, check_state
from nearkin.utils.time_units import get_time_dtype
from nearkin.utils.validation import (
    as_ids,
    as_rows,
    check_choice,
    check_n_jobs,
    check_parameter,
    check_positive_int,
    check_values,
    is_integer,
)

_SEARCH_PARAMETERS = (*Grid._fields, "cv", "rule", "scoring")
"""All other parameters are passed to the model unchanged."""
_SCALING_BYTES_PER_VALUE = 16


@dataclass(frozen=True, eq=False)
class TunedState:
    """Everything that fitting computes. Updates work on a copy of `model`."""

    schema: FeatureSchema
    scaler: Scaler | None
    model: KNeighborsModel
    results: CVResults
    best_index: int
    fitted_row_count: int
    """The number of rows that `scaler` was fitted on. Added rows have higher ids."""

    @cached_property
    def best_estimator(self) -> Pipeline | KNeighborsModel:
        return self.model if self.scaler is None else make_pipeline(self.scaler, self.model)

    def scale_rows(self, rows: Rows) -> Rows:
        if self.scaler is None:
            return rows
        is_fitted_on_sparse = self.model.index_.is_sparse
        if isinstance(rows, np.ndarray):
            rows = sparse.csr_array(rows) if is_fitted_on_sparse else rows
        elif sparse.issparse(rows) and not is_fitted_on_sparse:
            rows = rows.toarray()
        return self.scaler.transform(widen_compact_rows(rows))


def _as_list(name: str, values: Any) -> list[Any]:
    is_single = isinstance(values, str) or not isinstance(values, Iterable)
    value_list = [values] if is_single else list(values)
    check_parameter(value_list, name, values, "a value or a non-empty list of values")
    return value_list


class KNeighborsCV(AutoRequestMixin, MultiOutputMixin, StatefulEstimator[TunedState]):
    """The base of `KNeighborsClassifierCV` and `KNeighborsRegressorCV`."""

    _MODEL_CLASS: ClassVar[type[KNeighborsModel]]
    metric: Any
    cv: object
    rule: str
    scoring: str | Callable[..., float] | None
    n_jobs: int | None

    @FittedAttribute
    def best_estimator_(self) -> Pipeline | KNeighborsModel:
        """The selected model, behind its scaler if it has one. Each update replaces it."""
        return self._get_fitted_state().best_estimator

    @FittedAttribute
    def cv_results_(self) -> CVResults:
        """The scores of every candidate, as in `GridSearchCV`."""
        return self._get_fitted_state().results

    @FittedAttribute
    def best_index_(self) -> int:
        """The position of the selected candidate in `cv_results_`."""
        return self._get_fitted_state().best_index

    @FittedAttribute
    def best_params_(self) -> dict[str, Any]:
        """The parameters of the selected candidate."""
        state = self._get_fitted_state()
        return state.results["params"][state.best_index]

    @FittedAttribute
    def best_score_(self) -> float:
        """The mean cross-validated score of the selected candidate."""
        state = self._get_fitted_state()
        return float(state.results["mean_test_score"][state.best_index])

    @FittedAttribute
    def n_splits_(self) -> int:
        """The number of scores for each candidate."""
        return len(get_split_scores(self._get_fitted_state().results))

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Score every candidate in the grid, and fit the selected one on all rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
            Weights both the votes and the scores.
        groups : array-like of shape (n_samples,), optional
            Passed to the splitter.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifierCV([1], cv=2).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.best_score_
        1.0
        """
        state = self._tune(X, y, sample_weight, groups)
        with get_writer_lock(self):
            self._state = state
        return self

    def predict(self, X: MatrixLike) -> Array:
        """Predict with the selected model.

        Parameters
        ----------
        X : array-like, sparse matrix or DiskRows of shape (n_queries, n_features)

        Returns
        -------
        predictions : array of shape (n_queries,) or (n_queries, n_outputs)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifierCV([1], cv=2).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.predict([[2], [7]]).tolist()
        ['a', 'b']
        """
        state = self._get_fitted_state()
        return self._apply_to_scaled(state, state.model.predict, X)

    def add(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Ints:
        """Add training rows. The selected parameters and the scaling do not change.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        ids : int64 array of shape (n_samples,)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifierCV([1], cv=2).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.add([[20]], ["c"])
        array([4])
        """
        with get_writer_lock(self):
            state = self._get_fitted_state()
            model = copy_estimator(state.model)
            ids = model.add(state.scale_rows(self._validate_rows(state, X)), y, sample_weight)
            self._state = replace(state, model=model)
        return ids

    def remove(self, ids: ArrayLike) -> None:
        """Remove training rows. Other rows keep their ids, and these ids are not reused.

        A quantile, median, minimum or maximum in the scaler that is the value of a removed row is
        replaced by a nearby value. The scaling is otherwise unchanged.

        Parameters
        ----------
        ids : int or array-like of shape (n_removed,)
            Positions in the X passed to `fit`, or ids returned by `add`.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifierCV([1], cv=2).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.remove([0, 1])
        >>> model.predict([[0]]).tolist()
        ['b']
        """
        with get_writer_lock(self):
            state = self._get_fitted_state()
            removed_ids = as_ids(ids)
            model = copy_estimator(state.model)
            model.remove(removed_ids)
            scaler = state.scaler
            fitted_ids = np.unique(removed_ids[removed_ids < state.fitted_row_count])
            if scaler is not None and len(fitted_ids):
                removed_rows = state.model.index_.rows_of(fitted_ids)
                scaler, index = redact_scaler(
                    scaler, model.index_, removed_rows, state.fitted_row_count
                )
                model = copy_estimator(model, index)
            self._state = replace(state, scaler=scaler, model=model)

    @abstractmethod
    def _validate_targets(self, y: ArrayLike, row_count: int) -> Array: ...

    @abstractmethod
    def _select_scorer(self, y: Array) -> tuple[Scorer, Array]:
        """Return the scorer, and `y` in the form that it takes."""

    def _validate_grid(self) -> Grid:
        grid = Grid._make(_as_list(name, getattr(self, name)) for name in Grid._fields)
        for scaling in grid.scaling:
            check_choice("scaling", scaling or "none", SCALINGS)
        has_features = "precomputed" not in grid.metric
        check_parameter(has_features, "metric", self.metric, "metrics of features")
        ks = [check_positive_int("n_neighbors", k) for k in grid.n_neighbors]
        return grid._replace(n_neighbors=ks)

    def _tune(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None = None,
    ) -> TunedState:
        grid = self._validate_grid()
        check_choice("rule", self.rule, ("best", "one_se"))
        check_n_jobs(self.n_jobs)
        rows = as_rows(X)
        row_count, feature_count = rows.shape
        check_values(rows, all(map(allows_nan, grid.metric)))
        schema = FeatureSchema.from_input(X, feature_count)
        targets = self._validate_targets(y, row_count)
        weights = None
        if sample_weight is not None:
            weights = validate_row_weights(row_count, sample_weight)
            check_nonzero_weights(weights)

        fixed_parameters = {
            name: value
            for name, value in self._get_public_parameters().items()
            if name not in _SEARCH_PARAMETERS
        }
        factory = ModelFactory(self._MODEL_CLASS, fixed_parameters)
        scorer, scorer_targets = self._select_scorer(targets)
        validation = CrossValidation(factory, grid, rows, scorer_targets, weights, scorer)
        results, standard_errors = validation.run(self.cv, groups)
        best_index = select_best_index(results, standard_errors if self.rule == "one_se" else None)

        best_parameters = dict(results["params"][best_index])
        scaler = create_scaler(best_parameters.pop("scaling"), rows)
        model = factory.create_model(**best_parameters)
        if scaler is not None:
            rows = scaler.fit_transform(widen_compact_rows(rows))
        model.fit(rows, targets, weights)
        model.index_.time_dtype = get_time_dtype(X)
        return TunedState(schema, scaler, model, results, best_index, row_count)

    def _validate_rows(self, state: TunedState, X: MatrixLike) -> Rows:
        return state.schema.validate_rows(self, X, state.model.index_.time_dtype)

    def _apply_to_scaled(
        self, state: TunedState, method: Callable[[Rows], Any], X: MatrixLike
    ) -> Any:
        """Return `method` of the scaled `X`. `DiskRows` are scaled a chunk at a time."""
        rows = self._validate_rows(state, X)
        if state.scaler is None or not isinstance(rows, DiskRows):
            return method(state.scale_rows(rows))
        chunks = rows.split_into_blocks(_SCALING_BYTES_PER_VALUE * rows.shape[1])
        results = [method(state.scale_rows(rows[chunk])) for chunk in chunks]
        if isinstance(results[0], list):  # an array for each output
            return [np.concatenate(output) for output in zip(*results, strict=True)]
        return np.concatenate(results)

    def _serialize_parameters(self, feature_count: int) -> StateDict:
        parameters = super()._serialize_parameters(feature_count)
        return parameters | {"cv": serialize_splitter(parameters["cv"])}

    @classmethod
    def _deserialize_parameters(cls, saved: StateDict, feature_count: int) -> dict[str, Any]:
        parameters = super()._deserialize_parameters(saved, feature_count)
        if "cv" in parameters:
            parameters["cv"] = deserialize_splitter(parameters["cv"])
        return parameters

    def _serialize_state(self, state: TunedState) -> StateDict:
        return {
            "model": state.model,
            "scaler": None if state.scaler is None else serialize_scaler(state.scaler),
            "results": serialize_results(state.results, state.schema.feature_count),
            "best_index": state.best_index,
            "fitted_row_count": state.fitted_row_count,
        }

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> TunedState:
        model = saved["model"]
        is_matching = (
            isinstance(model, self._MODEL_CLASS) and model.n_features_in_ == schema.feature_count
        )
        check_state(is_matching, "the selected model does not match the search")
        index = model.index_
        results = deserialize_results(saved["results"], schema.feature_count)
        best_index = saved["best_index"]
        scaling = results["params"][best_index]["scaling"]
        scaler = deserialize_scaler(scaling, saved["scaler"], schema.feature_count, index.is_sparse)
        fitted_row_count = saved.get("fitted_row_count", index.id_count)  # absent in 0.3.0
        check_state(is_integer(fitted_row_count), "fitted_row_count is not an integer")
        return TunedState(schema, scaler, model, results, best_index, fitted_row_count)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        metrics = [self.metric] if isinstance(self.metric, str) else self.metric
        is_list = isinstance(metrics, list | tuple)
        tags.input_tags.allow_nan = is_list and all(map(allows_nan, metrics))
        return tags
