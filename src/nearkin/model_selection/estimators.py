"""`KNeighborsClassifierCV` and `KNeighborsRegressorCV`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer
from sklearn.utils import Tags

from nearkin.estimators.classification import KNeighborsClassifier
from nearkin.estimators.inspection import copy_estimator, include_classes
from nearkin.estimators.parameters import (
    Algorithm,
    MetricLike,
    TiedRows,
    Weights,
    store_parameters,
)
from nearkin.estimators.regression import KNeighborsRegressor
from nearkin.estimators.stateful import FittedAttribute
from nearkin.estimators.targets import encode_targets, validate_targets
from nearkin.model_selection.base import KNeighborsCV
from nearkin.model_selection.scaling import Scaling
from nearkin.model_selection.scorers import (
    REGRESSION_SCORERS,
    Scorer,
    create_classification_scorers,
)
from nearkin.prediction.weights import Aggregate, TieRule
from nearkin.utils.arrays import Array, Floats, MatrixLike
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.sample_weights import ClassWeight
from nearkin.utils.state import set_module

_DEFAULT_KS = tuple(range(1, 31))


@set_module("nearkin")
class KNeighborsClassifierCV(ClassifierMixin, KNeighborsCV):
    """Select k, kernel, metric and scaling by cross-validation, with the scores of `GridSearchCV`.

    One search for each metric, scaling and fold serves every k and kernel.

    Parameters
    ----------
    n_neighbors : int or list of int, default=(1, ..., 30)
    weights : str, callable or a list of them, default=("uniform", "distance")
    metric : str, callable or a list of them, default=("euclidean", "manhattan")
    scaling : None, "standard", "minmax", "robust", "rank" or a list of them, default=(None,)
        Fitted inside each fold; once for leave-one-out.
    cv : int, splitter, iterable of (train, test), or "loo", default=5
    rule : {"best", "one_se"}, default="best"
        Select the best mean score (on a tie the smaller k, then the first listed), or the largest k
        whose score is within one standard error of it.
    scoring : str or scorer, optional
        Accuracy by default.
    algorithm, p, metric_params, n_jobs, bandwidth, class_weight, tied_votes, tied_rows, \
random_state, recall, device
        Passed to `KNeighborsClassifier` unchanged.

    Attributes
    ----------
    best_estimator_, best_index_, best_params_, best_score_, cv_results_, n_splits_, classes_
        As in `GridSearchCV`. `best_score_` determined the selection, so it is optimistic.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from nearkin import KNeighborsClassifierCV
    >>> model = KNeighborsClassifierCV([1, 5, 9], scaling=[None, "standard"])
    >>> model.fit(*load_wine(return_X_y=True)).best_params_["scaling"]
    'standard'
    """

    _MODEL_CLASS = KNeighborsClassifier
    class_weight: ClassWeight

    def __init__(
        self,
        n_neighbors: int | Iterable[int] = _DEFAULT_KS,
        *,
        weights: Weights | Iterable[Weights] = ("uniform", "distance"),
        metric: MetricLike | Iterable[MetricLike] = ("euclidean", "manhattan"),
        scaling: Scaling | Iterable[Scaling] = (None,),
        cv: object = 5,
        rule: Literal["best", "one_se"] = "best",
        scoring: str | Callable[..., float] | None = None,
        algorithm: Algorithm = "auto",
        p: float | None = 2,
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

    @FittedAttribute
    def classes_(self) -> Array | list[Array]:
        """The sorted classes; a list with an array for each output if there are several."""
        return self._get_fitted_state().model.classes_

    def predict_proba(self, X: MatrixLike) -> Floats | list[Floats]:
        """Estimate class probabilities with the selected model.

        Parameters
        ----------
        X : array-like, sparse matrix or DiskRows of shape (n_queries, n_features)

        Returns
        -------
        probabilities : array of shape (n_queries, n_classes), or a list of n_outputs such arrays

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifierCV([1], cv=2).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.predict_proba([[2]])
        array([[1., 0.]])
        """
        state = self._get_fitted_state()
        return self._apply_to_scaled(state, state.model.predict_proba, X)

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
        X, y, classes, sample_weight
            As for `KNeighborsClassifier.partial_fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifierCV([1], cv=2).fit([[0], [1], [8], [9]], list("aabb"))
        >>> model.partial_fit([[20]], ["c"]).classes_.tolist()
        ['a', 'b', 'c']
        """
        with get_writer_lock(self):
            if (state := self._state) is None:
                state = self._tune(X, y, sample_weight)
                model = state.model
                if classes is not None:
                    include_classes(model, classes)
            else:
                model = copy_estimator(state.model)
                rows = state.scale_rows(self._validate_rows(state, X))
                assert isinstance(model, KNeighborsClassifier)
                model.partial_fit(rows, y, classes, sample_weight)
            self._state = replace(state, model=model)
        return self

    def _validate_targets(self, y: ArrayLike, row_count: int) -> Array:
        labels = validate_targets(self, y, row_count)
        if labels.shape[1:] != (1,):
            return labels
        encode_targets(labels)  # warns of the column vector, as the model would
        return labels.ravel()

    def _select_scorer(self, y: Array) -> tuple[Scorer, Array]:
        classes, codes, _ = encode_targets(y)[0]
        scoring = "accuracy" if self.scoring is None else self.scoring
        # A dict of class weights is keyed by the labels, so it cannot be used with their codes.
        accepts_codes = y.ndim == 1 and not isinstance(self.class_weight, dict | list)
        fast_scorers = create_classification_scorers(len(classes))
        if accepts_codes and isinstance(scoring, str) and scoring in fast_scorers:
            has_positive_class = len(classes) == 2 and (scoring == "roc_auc" or classes[1] == 1)
            if has_positive_class or not fast_scorers[scoring].is_binary:
                return fast_scorers[scoring], codes
        return get_scorer(scoring), y

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@set_module("nearkin")
class KNeighborsRegressorCV(RegressorMixin, KNeighborsCV):
    """Select k, kernel, metric and scaling for `KNeighborsRegressor` by cross-validation.

    Parameters
    ----------
    n_neighbors, weights, metric, scaling, cv, rule
        As for `KNeighborsClassifierCV`. So are the attributes, except `classes_`.
    scoring : str or scorer, optional
        R² by default.
    algorithm, p, metric_params, n_jobs, bandwidth, tied_rows, aggregate, ridge, recall, device
        Passed to `KNeighborsRegressor` unchanged.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from nearkin import KNeighborsRegressorCV
    >>> model = KNeighborsRegressorCV([1, 15], cv="loo").fit(*load_diabetes(return_X_y=True))
    >>> model.best_params_["n_neighbors"]
    15
    """

    _MODEL_CLASS = KNeighborsRegressor

    def __init__(
        self,
        n_neighbors: int | Iterable[int] = _DEFAULT_KS,
        *,
        weights: Weights | Iterable[Weights] = ("uniform", "distance"),
        metric: MetricLike | Iterable[MetricLike] = ("euclidean", "manhattan"),
        scaling: Scaling | Iterable[Scaling] = (None,),
        cv: object = 5,
        rule: Literal["best", "one_se"] = "best",
        scoring: str | Callable[..., float] | None = None,
        algorithm: Algorithm = "auto",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        tied_rows: TiedRows = "lowest",
        aggregate: Aggregate = "mean",
        ridge: float = 1e-3,
        recall: float | None = None,
        device: str = "cpu",
    ) -> None:
        store_parameters(self, locals())

    def partial_fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Call `fit` if the estimator is not fitted, and otherwise `add`.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsRegressorCV([1], cv=2).fit([[0], [1], [8], [9]], [0, 1, 8, 9])
        >>> model.partial_fit([[20]], [7]).predict([[19]])
        array([7.])
        """
        with get_writer_lock(self):
            if self._state is None:
                return self.fit(X, y, sample_weight)
            self.add(X, y, sample_weight)
        return self

    def _validate_targets(self, y: ArrayLike, row_count: int) -> Array:
        return validate_targets(self, y, row_count, np.float64)

    def _select_scorer(self, y: Array) -> tuple[Scorer, Array]:
        scoring = "r2" if self.scoring is None else self.scoring
        if y.ndim == 1 and isinstance(scoring, str) and scoring in REGRESSION_SCORERS:
            return REGRESSION_SCORERS[scoring], y.astype(np.float64)
        return get_scorer(scoring), y.astype(np.float64)
