"""`AutoKNNClassifier` and `AutoKNNRegressor`: the scikit-learn interface to `AutoModel`."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from nearkin.auto import conformal, ordering, validation
from nearkin.auto.class_map import ClassMap, ClassWeight, check_class_count, is_valid_class_weight
from nearkin.auto.dataset import Dataset, FeatureLayout
from nearkin.auto.model import MIN_ROW_COUNT, Answers, AutoModel, TableLike, encode_sparse_rows
from nearkin.auto.scores import HeldOutScores
from nearkin.auto.selection import METRICS, TuningConfig, select_ensemble
from nearkin.auto.serialization import ModelComponents
from nearkin.auto.training_store import TrainingStore
from nearkin.estimators.parameters import store_parameters
from nearkin.estimators.targets import encode_targets, validate_targets
from nearkin.tables.columns import ColumnName, ColumnSource
from nearkin.tables.encoding import EncodedRows, FeatureEncoder, fit_encoder
from nearkin.tables.errors import LeakageWarning
from nearkin.tables.messages import Option
from nearkin.utils.arrays import Array, Bools, Floats, Ints
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.progress import show_progress
from nearkin.utils.sample_weights import check_summable, look_up_class_weights
from nearkin.utils.state import Serializable, StateDict, check_state, set_module
from nearkin.utils.validation import (
    check_choice,
    check_n_jobs,
    check_parameter,
    check_positive_int,
    check_seed,
)


def _warn_about_leaks(model: AutoModel) -> None:
    for message in model.describe_leaks(
        lambda names: Option("roles", dict.fromkeys(names, "ignore"))
    ):
        warnings.warn(LeakageWarning(message), stacklevel=3)


class AutoKNN(Serializable, BaseEstimator, ABC):
    """All fitted state is one `AutoModel`. Readers load it once, and writers replace it."""

    roles: Mapping[ColumnName, str] | None
    n_neighbors: int | None
    metric: str | None
    time_budget: float | None
    progress: bool
    random_state: int | None
    n_jobs: int | None

    _model: AutoModel | None = None
    _STATE_ATTRIBUTES = ("_model",)

    @abstractmethod
    def _validate_targets(self, y: Array) -> Array:
        """Check the non-missing targets `y`, and convert them to the stored dtype."""

    def _encode_targets(self, y: Array, row_hashes: Array) -> tuple[Array, Floats, ClassMap | None]:
        """Return the dataset's targets and row weights, and the class map of a classifier."""
        return y, np.ones(len(y)), None

    def _validate_tuning(self) -> TuningConfig:
        check_n_jobs(self.n_jobs)
        check_seed(self.random_state)
        budget = self.time_budget
        is_valid = budget is None or (isinstance(budget, Real) and budget >= 0)
        check_parameter(is_valid, "time_budget", budget, "seconds or None")
        k = self.n_neighbors
        return TuningConfig(
            None if k is None else check_positive_int("n_neighbors", k),
            None if self.metric is None else check_choice("metric", self.metric, METRICS),
            budget,
        )

    def _fit_encoder(
        self, X: TableLike
    ) -> tuple[dict[ColumnName, str], FeatureEncoder | None, EncodedRows]:
        is_haversine = self.metric == "haversine"
        if not sparse.issparse(X):
            return fit_encoder(ColumnSource(X), self.roles, geo_point_only=is_haversine)
        check_parameter(not self.roles, "roles", self.roles, "None for a sparse matrix")
        check_parameter(not is_haversine, "metric", self.metric, "another for a sparse matrix")
        return {}, None, encode_sparse_rows(X)

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        times: ArrayLike | None = None,
    ) -> Self:
        """Tune the model and store the training rows.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Raw columns: numbers, categories, dates, coordinates, text and vectors, with missing
            values. A sequence of strings is one column.
        y : array-like of shape (n_samples,)
            Rows with a missing target are dropped with a warning.
        groups : array-like of shape (n_samples,), optional
            Rows of one group, such as one person's, never predict each other during scoring.
        times : array-like of shape (n_samples,), optional
            Numbers, dates or ISO 8601 text. Held-out rows are predicted from earlier rows only.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.classes_.tolist()
        ['a', 'b']
        """
        model = self._create_model(X, y, groups, times)
        with get_writer_lock(self):
            self._model = model
        if model.has_column_names:
            _warn_about_leaks(model)
        return self

    def _create_model(
        self, X: TableLike, y: ArrayLike, groups: ArrayLike | None, times: ArrayLike | None
    ) -> AutoModel:
        tuning = self._validate_tuning()
        row_count = validation.count_rows(X)
        y, labeled_indices = validation.drop_missing_targets(self, y, row_count)
        if len(y) < MIN_ROW_COUNT:
            raise ValueError(
                f"Tuning needs at least {MIN_ROW_COUNT} rows with a target, but n_samples={len(y)}."
            )
        k = tuning.n_neighbors or 1
        check_parameter(k <= len(y), "n_neighbors", k, f"at most the {len(y)} rows with a target")
        roles, encoder, rows = self._fit_encoder(X)

        row_hashes = ordering.hash_rows(
            [rows.features, rows.codes, *rows.text_hashes], self.random_state or 0
        )
        row_hashes = row_hashes[labeled_indices]
        targets, weights, labels = self._encode_targets(self._validate_targets(y), row_hashes)
        order = ordering.compute_row_order(row_hashes, targets)
        ids = labeled_indices[order]
        dataset = Dataset(
            rows.take(ids),
            FeatureLayout.from_encoder(encoder),
            targets[order],
            len(labels.classes) if labels else 0,
            weights[order],
            None if groups is None else validation.compute_group_numbers(groups, row_count, ids),
            None if times is None else validation.compute_time_ranks(times, row_count, ids),
        )
        store = TrainingStore.from_dataset(dataset, ids, row_count)
        del rows, dataset  # the store has a copy

        with show_progress("Tuning", self.progress) as report_progress:
            ensemble = select_ensemble(store, tuning, self.n_jobs, report_progress)
        model = AutoModel.create(ModelComponents(ensemble, encoder, roles, labels, tuning))
        return model.fit_outlier_distances().with_options(self.n_jobs, self.progress)

    def partial_fit(self, X: TableLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Call `fit` the first time, and `add` afterward. `classes` is ignored.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.partial_fit([[20]], ["c"]).classes_.tolist()
        ['a', 'b', 'c']
        """
        with get_writer_lock(self):
            if self._model is None:
                return self.fit(X, y)
            self.add(X, y)
        return self

    def add(self, X: TableLike, y: ArrayLike) -> Ints:
        """Store more rows, without tuning again. The update is atomic.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            May contain new classes. A row with a missing target uses an id, but is not stored.

        Returns
        -------
        ids : ndarray of shape (n_stored,)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.add([[20]], ["c"])
        array([4])
        """
        with get_writer_lock(self):
            model = get_auto_model(self)
            y, labeled_indices = validation.drop_missing_targets(self, y, validation.count_rows(X))
            self._model, ids = model.with_rows(X, self._validate_targets(y), labeled_indices)
        return ids

    def remove(self, ids: int | Iterable[int]) -> None:
        """Remove rows. The update is atomic, and no id changes or is reused.

        Parameters
        ----------
        ids : int or iterable of int

        Raises
        ------
        KeyError
            If an id is not in `ids_`.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.remove([1])
        >>> model.ids_
        array([0, 2, 3])
        """
        with get_writer_lock(self):
            self._model = get_auto_model(self).without_rows(ids)

    def predict(self, X: TableLike) -> Array:
        """Predict the class or value of each query.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_queries, n_features)
            A data frame's columns are matched by name, and extra ones are ignored.

        Returns
        -------
        predictions : ndarray of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.predict([[0.2], [8.8]]).tolist()
        ['a', 'b']
        """
        return get_auto_model(self).predict(X)

    def answer(self, X: TableLike, coverage: float | None = None) -> Answers:
        """Return predictions, probabilities, intervals and novelty flags from one search.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_queries, n_features)
        coverage : float, optional
            For regression, adds the bounds of `predict_interval`.

        Returns
        -------
        answers : Answers
            With the attributes `predictions`, `probabilities`, `intervals` and `unusual`.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.answer([[0.2], [8.8]]).predictions.tolist()
        ['a', 'b']
        """
        return get_auto_model(self).answer(X, coverage)

    def unusual(self, X: TableLike) -> Bools:
        """Flag the queries that are unlike the training rows, or mostly missing (novelties).

        Returns
        -------
        is_unusual : ndarray of shape (n_queries,), dtype bool

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.unusual([[0.2], [500]])
        array([False,  True])
        """
        return self.answer(X).unusual

    def describe(self) -> list[dict[str, Any]]:
        """List the votes that the ensemble averages, largest weight first.

        Returns
        -------
        votes : list of dict
            With the keys "share" (the vote's weight), "view" (the name of its feature transform),
            "metric", "k", "kernel" and "ridge" (positive for a local linear fit).

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> len(model.describe())
        1
        """
        return get_auto_model(self).describe()

    def held_out_scores(self) -> HeldOutScores:
        """Evaluate the model by nested cross-validation.

        The first call, here or through a method that needs the result, tunes on up to five outer
        folds. The model keeps the predictions.

        Returns
        -------
        scores : HeldOutScores
            The held-out `ids`, `truth`, `predictions` and `probabilities`, and their metrics.

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[step] for step in range(40)]
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit(X, ["a"] * 20 + ["b"] * 20)
        >>> model.held_out_scores().beats_baseline
        True
        """
        return get_auto_model(self).compute_scores()

    def held_out_predictions(self) -> tuple[Ints, Array]:
        """Return the ids and predictions of `held_out_scores`.

        Returns
        -------
        ids, predictions : ndarray of shape (n_held_out,)

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[step] for step in range(40)]
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit(X, ["a"] * 20 + ["b"] * 20)
        >>> ids, predictions = model.held_out_predictions()
        >>> predictions.shape
        (40,)
        """
        scores = self.held_out_scores()
        return scores.ids, scores.predictions

    @property
    def roles_(self) -> dict[ColumnName, str]:
        return dict(get_auto_model(self).roles)

    @property
    def ignored_(self) -> dict[ColumnName, str]:
        return get_auto_model(self).ignored

    @property
    def ids_(self) -> Ints:
        return get_auto_model(self).ids

    @property
    def n_features_in_(self) -> int:
        return get_auto_model(self).column_count

    @property
    def feature_names_in_(self) -> Array:
        model = get_auto_model(self)
        if not model.has_column_names:
            raise AttributeError("feature_names_in_ is undefined: X had no column names in fit.")
        return np.array(list(model.roles), object)

    def get_state(self) -> StateDict:
        params = self.get_params() | {"roles": None if self.roles is None else dict(self.roles)}
        return {"parameters": params, **get_auto_model(self).get_state()}

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        estimator = cls(**state["parameters"])
        model = AutoModel.from_state(state)
        is_classifier = isinstance(estimator, ClassifierMixin)
        check_state(bool(model.labels) == is_classifier, "the task does not match the class")
        check_n_jobs(estimator.n_jobs)
        estimator._model = model.with_options(estimator.n_jobs, estimator.progress)
        return estimator

    def _has_state(self) -> bool:
        return self._model is not None

    def __sklearn_is_fitted__(self) -> bool:
        return self._has_state()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags


@set_module("nearkin")
class AutoKNNClassifier(ClassifierMixin, AutoKNN):
    """A self-tuning k-nearest neighbors classifier for a raw table.

    It averages votes under a few feature scalings and learned metrics, chosen by cross-validation.
    The result depends neither on the order of the training rows nor on the spelling of the labels.

    Parameters
    ----------
    roles : dict, optional
        Overrides inferred roles. Maps a column's name (or position) to a role such as "number",
        "category", "text", "date", "latitude", "longitude" or "ignore". "cased" is a
        case-sensitive category.
    n_neighbors : int, optional
        Fixes k. The model is then one vote under one feature transform.
    metric : {"euclidean", "manhattan", "chebyshev", "cosine", "haversine"}, optional
        Fixes the metric; scalings and column weights are still tuned. "haversine" uses only the
        table's latitude and longitude.
    class_weight : "balanced" or dict, optional
        Multiplies each class's votes, and its errors in tuning.
    time_budget : float, optional
        Seconds after which tuning starts no further feature transform. The result then depends on
        the machine.
    progress : bool, default=False
        Show a progress bar on standard error.
    random_state : int, optional
        Varies the folds and samples. Results are reproducible without it.
    n_jobs : int, optional
        The number of threads; None means all available.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    roles_ : dict
        The role of every column.
    ignored_ : dict
        The unused columns, each with its role: "id", "constant" or "ignore".
    ids_ : ndarray of shape (n_stored,)
        The ids of the training rows: positions in the X given to `fit`, continued by `add`.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined if X had string column names.

    Examples
    --------
    >>> import nearkin as nk
    >>> X = [[0.0], [0.2], [0.4], [5.0], [5.2], [5.4]]
    >>> model = nk.AutoKNNClassifier().fit(X, ["low"] * 3 + ["high"] * 3)
    >>> model.predict([[0.1], [5.1]]).tolist()
    ['low', 'high']
    >>> model.add([[9.0]], ["top"]).tolist()
    [6]
    """

    class_weight: ClassWeight

    def __init__(
        self,
        *,
        roles: Mapping[ColumnName, str] | None = None,
        n_neighbors: int | None = None,
        metric: str | None = None,
        class_weight: ClassWeight = None,
        time_budget: float | None = None,
        progress: bool = False,
        random_state: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _validate_targets(self, y: Array) -> Array:
        return validation.validate_class_labels(validate_targets(self, y, len(y)))

    def _encode_targets(self, y: Array, row_hashes: Array) -> tuple[Array, Floats, ClassMap | None]:
        ((classes, class_indices, _),) = encode_targets(y)
        check_class_count(len(classes))
        codes = ordering.rank_classes(row_hashes, class_indices)
        labels = ClassMap(classes, codes, self._resolve_class_weight(classes))
        targets = codes[class_indices]
        return targets, labels.compute_weights(np.bincount(targets))[targets], labels

    def _resolve_class_weight(self, classes: Array) -> ClassWeight:
        """Return `class_weight`, with a key of the label's own type for each class in a dict."""
        class_weight = self.class_weight
        expected = "'balanced', None, or positive for every class"
        check_parameter(is_valid_class_weight(class_weight), "class_weight", class_weight, expected)
        if not isinstance(class_weight, dict):
            return class_weight
        mapping = class_weight
        if all(isinstance(label, str) for label in classes):  # the key 7 matches the label "7"
            mapping = {str(key): weight for key, weight in class_weight.items()}
        weights = look_up_class_weights(mapping, classes)
        check_summable("class_weight", weights)
        pairs = zip(classes.tolist(), weights.tolist(), strict=True)
        return {label: weight for label, weight in pairs if weight != 1} | class_weight

    @property
    def classes_(self) -> Array:
        classes = get_auto_model(self).classes
        assert classes is not None
        return classes

    def predict_proba(self, X: TableLike) -> Floats:
        """Predict calibrated class probabilities.

        They tend to the class frequencies as values are missing.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            In the order of `classes_`.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.predict_proba([[0.2], [8.8]]).argmax(axis=1)
        array([0, 1])
        """
        return get_auto_model(self).predict_probabilities(X)

    def predict_set(self, X: TableLike, coverage: float = 0.9) -> Bools:
        """Predict conformal sets, which contain the true class at the rate `coverage`.

        Returns
        -------
        sets : ndarray of shape (n_queries, n_classes), dtype bool
            In the order of `classes_`. Each set contains the most probable class.

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[step] for step in range(40)]
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit(X, ["a"] * 20 + ["b"] * 20)
        >>> model.predict_set([[2]], coverage=0.8)
        array([[ True, False]])
        """
        return get_auto_model(self).predict_sets(X, coverage)

    def held_out_score(self) -> float:
        """Return the accuracy to expect on new rows; see `held_out_scores`.

        Returns
        -------
        accuracy : float

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[step] for step in range(40)]
        >>> model = nk.AutoKNNClassifier(n_neighbors=1).fit(X, ["a"] * 20 + ["b"] * 20)
        >>> model.held_out_score() > 0.8
        True
        """
        return self.held_out_scores().score


@set_module("nearkin")
class AutoKNNRegressor(RegressorMixin, AutoKNN):
    """A self-tuning k-nearest neighbors regressor for a raw table.

    It averages weighted means and local linear fits under a few feature scalings and learned
    metrics. Parameters and attributes are those of `AutoKNNClassifier`, without `class_weight` and
    `classes_`.

    Examples
    --------
    >>> import nearkin as nk
    >>> X = [[step / 10] for step in range(50)]
    >>> model = nk.AutoKNNRegressor().fit(X, [2 * x for (x,) in X])
    >>> model.predict([[2.05]]).round(1).tolist()
    [4.1]
    """

    def __init__(
        self,
        *,
        roles: Mapping[ColumnName, str] | None = None,
        n_neighbors: int | None = None,
        metric: str | None = None,
        time_budget: float | None = None,
        progress: bool = False,
        random_state: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _validate_targets(self, y: Array) -> Array:
        y = validate_targets(self, y, len(y), np.float64).astype(np.float64)
        check_summable("y", y)
        return y

    def predict_interval(self, X: TableLike, coverage: float = 0.9) -> Floats:
        """Predict conformal intervals, which contain the target at the rate `coverage`.

        Returns
        -------
        intervals : ndarray of shape (n_queries, 2)
            Lower and upper bounds; infinite if there are too few rows to guarantee `coverage`.
            No bound is negative unless a training target is.

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[step] for step in range(40)]
        >>> model = nk.AutoKNNRegressor(n_neighbors=3).fit(X, [2.0 * x for (x,) in X])
        >>> [[lower, upper]] = model.predict_interval([[10.5]]).tolist()
        >>> lower < 21 < upper
        True
        """
        conformal.check_coverage(coverage)
        return np.asarray(self.answer(X, coverage).intervals)

    def held_out_score(self) -> float:
        """Return the R² to expect on new rows; see `held_out_scores`.

        Returns
        -------
        r2 : float

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[step] for step in range(40)]
        >>> model = nk.AutoKNNRegressor(n_neighbors=3).fit(X, [2.0 * x for (x,) in X])
        >>> model.held_out_score() > 0.9
        True
        """
        return self.held_out_scores().r2


def get_auto_model(estimator: AutoKNN) -> AutoModel:
    """Return the current state of a fitted estimator. Later updates do not change it."""
    model = estimator._model
    if model is None:
        check_is_fitted(estimator)
        return get_auto_model(estimator)  # another thread has just finished `fit`
    return model.with_options(estimator.n_jobs, estimator.progress)


def fit_auto_model(
    estimator: AutoKNN,
    X: TableLike,
    y: ArrayLike,
    groups: ArrayLike | None,
    times: ArrayLike | None,
) -> AutoModel:
    """Return the state that `estimator.fit` would store, without its warnings about leakage."""
    return estimator._create_model(X, y, groups, times)


def wrap_auto_model(model: AutoModel) -> AutoKNN:
    """Return a fitted estimator whose state is `model`."""
    params = model.tuning._asdict()
    estimator: AutoKNN
    if model.labels:
        estimator = AutoKNNClassifier(**params, class_weight=model.labels.class_weight)
    else:
        estimator = AutoKNNRegressor(**params)
    estimator._model = model
    return estimator
