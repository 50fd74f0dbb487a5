"""Classification by a weighted vote of the neighbors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike
from sklearn import neighbors as sklearn_neighbors
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from nearkin.estimators.base import FittedState
from nearkin.estimators.parameters import (
    Algorithm,
    ExactAlgorithm,
    MetricLike,
    TiedRows,
    Weights,
    is_sharing_ties,
    store_parameters,
    validate_bandwidth,
    validate_kernel,
)
from nearkin.estimators.search import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.estimators.stateful import FittedAttribute
from nearkin.estimators.supervised import SupervisedBase, hide_sample_weight
from nearkin.estimators.targets import encode_targets, validate_classes, validate_targets
from nearkin.indexes import Index
from nearkin.indexes.filters import Filters
from nearkin.prediction.aggregation import TIE_RULES
from nearkin.prediction.predict import (
    NoNeighborsError,
    predict_labels,
    predict_probabilities,
    reject_empty_queries,
)
from nearkin.prediction.targets import LabelStore
from nearkin.prediction.weights import TieRule, VoteParams
from nearkin.utils.arrays import Array, Floats, Ints, MatrixLike
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.sample_weights import ClassWeight, check_class_weight
from nearkin.utils.state import StateDict, set_module
from nearkin.utils.validation import check_choice, check_parameter, check_seed, warn_caller


class NeighborsClassifier(ClassifierMixin, SupervisedBase[LabelStore]):
    """The base of the classifiers. A search mixin determines which neighbors vote."""

    class_weight: ClassWeight
    tied_votes: TieRule
    random_state: int | None

    @FittedAttribute
    def classes_(self) -> Array | list[Array]:
        """The sorted classes; a list with an array for each output if there are several."""
        classes = [labels.classes for labels in self._get_fitted_state().targets.outputs]
        return classes if len(classes) > 1 else classes[0]

    @FittedAttribute
    def outputs_2d_(self) -> bool:
        """Whether y has several outputs."""
        return len(self._get_fitted_state().targets.outputs) > 1

    def predict(self, X: MatrixLike | None, **filters: Unpack[Filters]) -> Array:
        """Predict the label with the most weight among each query's neighbors.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            None gives the leave-one-out predictions for the training rows.
        **filters
            As for `NearestNeighbors.kneighbors`.

        Returns
        -------
        labels : array of shape (n_queries,) or (n_queries, n_outputs)

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> KNeighborsClassifier(3).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[0.4], [2.6]])
        array([0, 1])
        """
        state = self._get_fitted_state()
        queries = self._validate_queries(state, X)
        params = self._create_vote_params(state.schema.feature_count)
        # `predict_labels` runs the search, one batch at a time, which bounds the memory.
        search = self._create_voter_search(state, queries, params, filters)
        on_empty = partial(self._label_empty_queries, state.targets)
        return predict_labels(search, params, state.targets, on_empty)

    def predict_proba(
        self, X: MatrixLike | None, **filters: Unpack[Filters]
    ) -> Floats | list[Floats]:
        """Estimate class probabilities as each class's fraction of the neighbors' weight.

        Parameters
        ----------
        X, **filters
            As for `predict`.

        Returns
        -------
        probabilities : array of shape (n_queries, n_classes), or a list of n_outputs such arrays
            The columns are in the order of `classes_`.

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> KNeighborsClassifier(4).fit([[0], [1], [2], [3]], [0, 0, 0, 1]).predict_proba([[1]])
        array([[0.75, 0.25]])
        """
        state = self._get_fitted_state()
        queries = self._validate_queries(state, X)
        params = self._create_vote_params(state.schema.feature_count)
        search = self._create_voter_search(state, queries, params, filters)
        on_empty = partial(self._label_empty_queries, state.targets)
        return predict_probabilities(search, params, state.targets, on_empty)

    @hide_sample_weight
    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Index a copy of the training rows, and store their labels.

        Parameters
        ----------
        X : array-like, sparse matrix or DiskRows of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
            Multiplies each row's vote. A row of weight 0 is never a neighbor.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> KNeighborsClassifier(1).fit([[0], [1]], ["b", "a"]).classes_.tolist()
        ['a', 'b']
        """
        self._fit_labels(X, y, sample_weight)
        return self

    def add(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Ints:
        """Add training rows, which may have new classes. Concurrent queries see all or none.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        ids : int64 array of shape (n_samples,)

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> KNeighborsClassifier(1).fit([[0], [1]], ["a", "b"]).add([[5]], ["c"])
        array([2])
        """
        return self._add_labels(X, y, sample_weight)

    def partial_fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Call `fit` if the estimator is not fitted, and otherwise `add`.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.
        classes : array-like of shape (n_classes,), or one for each output, optional
            Classes to include in `classes_` even if no row has them yet.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> KNeighborsClassifier(1).partial_fit([[0]], [7], classes=[5, 7]).classes_
        array([5, 7])
        """
        with get_writer_lock(self):
            if self._state is None:
                self._fit_labels(X, y, sample_weight, classes)
            else:
                self._add_labels(X, y, sample_weight, classes)
        return self

    def _fit_labels(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        classes: ArrayLike | None = None,
    ) -> None:
        state = self._fit_index(X)
        outputs = encode_targets(validate_targets(self, y, len(state.index)))
        if classes is not None:
            classes_by_output = validate_classes(classes, len(outputs))
            outputs = [
                labels.include_classes(output_classes)
                for labels, output_classes in zip(outputs, classes_by_output, strict=True)
            ]
        targets = LabelStore.create(outputs, sample_weight, self.class_weight)
        self._publish(replace(state, targets=targets))

    def _add_labels(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        classes: ArrayLike | None = None,
    ) -> Ints:
        with get_writer_lock(self):
            state = self._get_fitted_state()
            rows = self._validate_rows(state, X)
            outputs = encode_targets(validate_targets(self, y, rows.shape[0]), is_complete=False)
            targets = state.targets
            if classes is not None:
                targets = targets.include_classes(validate_classes(classes, len(targets.outputs)))
            return self._add_rows(state, rows, targets.add(outputs, sample_weight))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_class_weight(self.class_weight)

    def _validate_tie_rule(self) -> tuple[TieRule, int]:
        """Return the rule for classes with equal votes, and its seed."""
        check_choice("tied_votes", self.tied_votes, TIE_RULES)
        check_seed(self.random_state)
        return self.tied_votes, int(self.random_state or 0)

    def _label_empty_queries(self, targets: LabelStore, query_indices: Ints) -> Sequence[object]:
        """Return a label for each output, for queries that have no neighbors."""
        reject_empty_queries(query_indices)

    def _deserialize_targets(self, saved: StateDict, index: Index) -> LabelStore:
        return LabelStore.from_state(saved, index.ids, index.id_count)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


# imbalanced-learn checks `isinstance` against scikit-learn's class.
@sklearn_neighbors.KNeighborsClassifier.register
@set_module("nearkin")
class KNeighborsClassifier(KNeighborsMixin, NeighborsClassifier):
    """Classify by a weighted vote of the k nearest training rows.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : str or callable, default="uniform"
        "uniform", "distance" (1/d), "distance_squared", "triangular", "epanechnikov", "tricube",
        "gaussian", "rank", "optimal" (Samworth, 2012), or a function from an array of distances to
        weights of the same shape.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree", "hnsw", "ivfpq", "lsh"}, default="auto"
        The first four are exact, and give identical results. The last three are approximate.
    leaf_size : int, default=30
        The maximum number of rows in a leaf of the tree that `algorithm` names.
    p : float, default=2
        The exponent of the Minkowski metric; any p > 0.
    metric : str, callable or nearkin.metrics.Metric, default="minkowski"
    metric_params : dict, optional
    n_jobs : int, optional
        The number of threads. None, like -1, uses all available cores.
    bandwidth : float, optional
        A fixed bandwidth for the triangular, Epanechnikov, tricube and Gaussian kernels. By default
        it is the distance to neighbor k + 1.
    class_weight : dict, list of dicts or "balanced", optional
        Multiplies the votes of each class.
    tied_votes : {"lowest", "nearest", "reduce", "random"}, default="lowest"
        Among classes with equal votes, predict the lowest label, the class of the nearest row, the
        class that leads as k is reduced, or a random one.
    tied_rows : {"lowest", "share"}, default="lowest"
        Among rows tied at the k-th distance, the lowest ids vote, or all share the remaining votes.
    random_state : int, optional
        The seed for `tied_votes="random"`.
    recall : float in (0, 1], optional
        The fraction of the true neighbors to find. It lets "auto" search approximately where that
        is faster. The approximate algorithms use 0.95 by default.
    device : {"cpu", "cuda", "cuda:N"}, default="cpu"
        Where to search. A GPU requires PyTorch, and gives the same results.

    Attributes
    ----------
    classes_ : array of shape (n_classes,), or a list with one for each output
    outputs_2d_ : bool
    index_ : nearkin.indexes.Index
    effective_metric_ : str or callable
    effective_metric_params_ : dict
    n_features_in_ : int
    feature_names_in_ : array of shape (n_features_in_,)
        Only if X had string column names.
    n_samples_fit_ : int

    Examples
    --------
    >>> from nearkin import KNeighborsClassifier
    >>> model = KNeighborsClassifier(n_neighbors=3).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> model.predict([[1.1]])
    array([0])
    """

    tied_rows: TiedRows

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricLike = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        class_weight: ClassWeight = None,
        tied_votes: TieRule = "lowest",
        tied_rows: TiedRows = "lowest",
        random_state: int | None = None,
        recall: float | None = None,
        device: str = "cpu",
    ) -> None:
        store_parameters(self, locals())

    def _create_vote_params(self, feature_count: int) -> VoteParams:
        tie_rule, seed = self._validate_tie_rule()
        return VoteParams(
            self.n_neighbors,
            validate_kernel(self.weights, self.metric),
            validate_bandwidth(self.bandwidth),
            is_sharing_ties(self.tied_rows),
            feature_count,
            tie_rule,
            seed,
        )


def _resolve_outlier_labels(outlier_label: Any, targets: LabelStore) -> Sequence[Any] | None:
    """Return the `outlier_label` parameter as a label for each output."""
    if outlier_label is None:
        return None
    if isinstance(outlier_label, str) and outlier_label == "most_frequent":
        return [labels.classes[labels.counts.argmax()] for labels in targets.outputs]
    output_count = len(targets.outputs)
    outlier_labels: Any = (
        [outlier_label] * output_count if np.isscalar(outlier_label) else outlier_label
    )
    is_sized = hasattr(outlier_labels, "__len__")
    check_parameter(is_sized, "outlier_label", outlier_label, "a label, a list of labels or None")
    if len(outlier_labels) != output_count:
        raise ValueError(
            f"The length of outlier_label {outlier_label} is not the number of outputs, "
            f"{output_count}."
        )
    for (classes, _, _), label in zip(targets.outputs, outlier_labels, strict=True):
        if np.ndim(label):
            raise TypeError(
                f"The outlier_label of classes {classes} must be a scalar, not {label}."
            )
        if np.append(classes, label).dtype != classes.dtype:
            raise TypeError(
                f"The dtype of outlier_label {label!r} is inconsistent with classes {classes} in y."
            )
    return outlier_labels


@set_module("nearkin")
class RadiusNeighborsClassifier(RadiusNeighborsMixin, NeighborsClassifier):
    """Classify by a weighted vote of the training rows at distance `radius` or less.

    Parameters
    ----------
    radius : float, default=1.0
        Also the kernel's bandwidth, unless `bandwidth` is given.
    outlier_label : label, list with a label for each output, or "most_frequent", optional
        The prediction for queries without neighbors. By default they raise a ValueError.
    weights, algorithm, leaf_size, p, metric, metric_params, n_jobs, bandwidth, class_weight, \
tied_votes, random_state
        As for `KNeighborsClassifier`, without the rank kernels and the approximate algorithms.

    Attributes
    ----------
    outlier_label_ : list with a label for each output, or None
        The other attributes are those of `KNeighborsClassifier`.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(radius=1, outlier_label="most_frequent")
    >>> model.fit([[0], [1], [5]], [0, 0, 1]).predict([[4.5], [99]])
    array([1, 0])
    """

    outlier_label: object

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: ExactAlgorithm = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricLike = "minkowski",
        outlier_label: object = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        class_weight: ClassWeight = None,
        tied_votes: TieRule = "lowest",
        random_state: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    @FittedAttribute
    def outlier_label_(self) -> Sequence[object] | None:
        """For each output, the label of a query without neighbors."""
        return _resolve_outlier_labels(self.outlier_label, self._get_fitted_state().targets)

    def _create_vote_params(self, feature_count: int) -> VoteParams:
        kernel, bandwidth = self._validate_radius_kernel(self.radius)
        tie_rule, seed = self._validate_tie_rule()
        return VoteParams(0, kernel, bandwidth, tie_rule=tie_rule, seed=seed)

    def _publish(self, state: FittedState[LabelStore]) -> None:
        _resolve_outlier_labels(self.outlier_label, state.targets)  # rejects an invalid label
        super()._publish(state)

    def _label_empty_queries(self, targets: LabelStore, query_indices: Ints) -> Sequence[object]:
        outlier_labels = _resolve_outlier_labels(self.outlier_label, targets)
        if outlier_labels is None:
            raise NoNeighborsError(
                query_indices, "Use a larger radius, or give them a class with outlier_label."
            )
        for labels, outlier_label in zip(targets.outputs, outlier_labels, strict=True):
            if outlier_label not in labels.classes:
                warn_caller(
                    f"Outlier label {outlier_label} is not in training classes, "
                    "so outliers get probability 0 for every class."
                )
        return outlier_labels
