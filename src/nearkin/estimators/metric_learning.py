"""Neighborhood components analysis."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import minimize
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state, check_X_y
from sklearn.utils.multiclass import check_classification_targets

from nearkin.estimators.parameters import store_parameters
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.stateful import FittedAttribute, StatefulEstimator
from nearkin.kernels.softmax_vote import SoftmaxVote
from nearkin.utils.arrays import BFLOAT16, Array, Floats, Ints, MatrixLike, Rows, divide_round_up
from nearkin.utils.blas import limit_blas_threads
from nearkin.utils.parallel import get_thread_count, get_writer_lock, run_tasks, split_range
from nearkin.utils.state import FINITE_RANGE, StateDict, check_state, get_checked_array, set_module
from nearkin.utils.validation import (
    check_choice,
    check_n_jobs,
    check_non_negative,
    check_parameter,
    check_positive_int,
    is_integer,
    warn_caller,
)

_SPARSE_INITS = ("pca", "identity", "random")
_INITS = ("auto", "lda", *_SPARSE_INITS)
_MAX_BATCH_PAIRS = 2**19
_MIN_BATCH_ROWS = 32
_MAX_COORDINATE = 1e150
_MAX_TASK_COUNT = 8  # fixed, so that the order of summation does not depend on `n_jobs`


def compute_nca_objective(
    components: Floats, rows: Rows, codes: Ints, thread_count: int
) -> tuple[float, Floats]:
    """Return the expected number of correctly classified rows, and its gradient at `components`."""
    points = rows @ components.T
    row_count = len(points)
    vote = SoftmaxVote(points, codes, np.arange(row_count), is_classification=True, is_squared=True)
    batches = split_range(row_count, max(_MAX_BATCH_PAIRS // row_count, _MIN_BATCH_ROWS))

    def sum_batches(task: slice) -> tuple[float, Floats]:
        objective = 0.0
        point_gradient = np.zeros_like(points)
        for batch in batches[task]:
            result = vote.compute_estimates(batch)
            objective += result.estimates.sum()
            vote.add_gradient(result, np.ones_like(result.estimates), point_gradient)
        return objective, point_gradient.T @ rows

    tasks = split_range(len(batches), divide_round_up(len(batches), _MAX_TASK_COUNT))
    objectives, gradients = zip(*run_tasks(sum_batches, tasks, thread_count), strict=True)
    return sum(objectives), np.sum(gradients, axis=0)


@dataclass(frozen=True, eq=False)
class _NCAState:
    schema: FeatureSchema
    components: Floats
    iteration_count: int
    random_state: np.random.RandomState | None = None
    """None after loading."""


def _widen_bfloat16(X: MatrixLike) -> MatrixLike:
    """scikit-learn's validation rejects this dtype."""
    return X.astype(np.float32) if isinstance(X, np.ndarray) and X.dtype == BFLOAT16 else X


@set_module("nearkin")
class NeighborhoodComponentsAnalysis(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, StatefulEstimator[_NCAState]
):
    """Learn a linear map under which a row's neighbors tend to have its class.

    L-BFGS maximizes the leave-one-out accuracy of a classifier that copies the label of a random
    row, drawn with probability proportional to exp(-squared distance). Memory is linear in the
    number of rows, and the time of an iteration is quadratic.

    Parameters
    ----------
    n_components : int, optional
        The number of output features. The default is the number of input features.
    init : {"auto", "pca", "lda", "identity", "random"} or ndarray, default="auto"
        The initial map; an array has shape (n_components, n_features). "auto" is "lda" for fewer
        components than classes, else "pca" for fewer components than features and rows, else
        "identity". Sparse input does not support "auto" and "lda".
    warm_start : bool, default=False
        Whether `fit` starts from the fitted `components_`, if any, instead of `init`.
    max_iter : int, default=50
    tol : float, default=1e-5
        The convergence tolerance of L-BFGS.
    callback : callable, optional
        Called after each iteration with the flattened map and the iteration number.
    verbose : int, default=0
        If positive, `fit` prints its progress, and warns if it does not converge.
    random_state : int or numpy.random.RandomState, optional
        The seed of the "random" and "pca" initializations.
    n_jobs : int, optional
        The number of threads, which does not affect the result. The default is all cores.

    References
    ----------
    Goldberger, Hinton, Roweis and Salakhutdinov (2004), "Neighbourhood Components Analysis".

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> NeighborhoodComponentsAnalysis(2).fit(X, y).transform(X).shape
    (150, 2)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        init: Literal["auto", "pca", "lda", "identity", "random"] | Array = "auto",
        warm_start: bool = False,
        max_iter: int = 50,
        tol: float = 1e-5,
        callback: Callable[[Floats, int], object] | None = None,
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    @FittedAttribute
    def components_(self) -> Floats:
        """The learned map, of shape (n_components, n_features)."""
        return self._get_fitted_state().components

    @FittedAttribute
    def n_iter_(self) -> int:
        """The number of L-BFGS iterations, plus 1 for the initial evaluation."""
        return self._get_fitted_state().iteration_count

    @FittedAttribute
    def random_state_(self) -> np.random.RandomState:
        """The generator of the initialization."""
        return self._get_fitted_state().random_state or check_random_state(self.random_state)

    @FittedAttribute
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _check_parameters(self) -> None:
        if self.n_components is not None:
            check_positive_int("n_components", self.n_components)
        if not isinstance(self.init, np.ndarray):
            check_choice("init", self.init, _INITS)
        is_boolean = isinstance(self.warm_start, bool | np.bool_)
        check_parameter(is_boolean, "warm_start", self.warm_start, "a bool")
        check_positive_int("max_iter", self.max_iter)
        check_non_negative("tol", self.tol)
        is_callback = self.callback is None or callable(self.callback)
        check_parameter(is_callback, "callback", self.callback, "a callable or None")
        check_non_negative("verbose", self.verbose)
        check_n_jobs(self.n_jobs)

    def _validate_init_array(self, feature_count: int) -> Floats:
        components: Floats = check_array(self.init, dtype=np.float64, input_name="init")
        component_count = self.n_components or min(len(components), feature_count)
        if components.shape != (component_count, feature_count):
            raise ValueError(
                f"init has shape {components.shape}, but must have shape "
                f"{(component_count, feature_count)} for n_components={self.n_components} and "
                f"{feature_count} features."
            )
        return components

    def _create_initial_components(
        self, rows: Rows, codes: Ints, random_state: np.random.RandomState
    ) -> Floats:
        row_count, feature_count = rows.shape
        component_count = self.n_components or feature_count
        if component_count > feature_count:
            raise ValueError(
                f"n_components={component_count} exceeds the {feature_count} feature(s) of X."
            )
        if self.warm_start and (state := self._state):
            if state.schema.feature_count != feature_count:
                raise ValueError(
                    f"X has {feature_count} features, but warm_start=True continues a fit on "
                    f"{state.schema.feature_count} features."
                )
            return state.components
        if isinstance(self.init, np.ndarray):
            return self._validate_init_array(feature_count)
        init = self.init
        if sparse.issparse(rows) and init not in _SPARSE_INITS:
            raise ValueError(f"Sparse input needs an init in {_SPARSE_INITS}; got {init!r}.")
        if init == "lda" or (init == "auto" and component_count <= codes.max()):
            self._print_progress("Initializing with linear discriminant analysis.")
            lda = LinearDiscriminantAnalysis(n_components=component_count).fit(rows, codes)
            return lda.scalings_.T[:component_count]
        if init == "pca" or (init == "auto" and component_count < min(row_count, feature_count)):
            self._print_progress("Initializing with principal component analysis.")
            return PCA(component_count, random_state=random_state).fit(rows).components_
        if init == "random":
            return random_state.standard_normal((component_count, feature_count))
        return np.eye(component_count, feature_count)

    def _print_progress(self, message: str) -> None:
        if self.verbose:
            print(f"[{type(self).__name__}] {message}", flush=True)

    def _optimize_components(self, initial: Floats, rows: Rows, codes: Ints) -> tuple[Floats, int]:
        """Return the optimal components, and the value of `n_iter_`."""
        thread_count = get_thread_count(self.n_jobs)
        start_time = time.perf_counter()
        iteration = 1

        def compute_loss(parameters: Floats) -> tuple[float, Floats]:
            components = parameters.reshape(initial.shape)
            objective, gradient = compute_nca_objective(components, rows, codes, thread_count)
            seconds = time.perf_counter() - start_time
            self._print_progress(
                f"Iteration {iteration}: objective {objective:.6e}, {seconds:.2f} s"
            )
            return -objective, -gradient.ravel()

        def finish_iteration(parameters: Floats) -> None:
            nonlocal iteration
            if self.callback is not None:
                self.callback(parameters, iteration)
            iteration += 1

        with limit_blas_threads():
            result = minimize(
                compute_loss,
                initial.astype(np.float64).ravel(),
                method="L-BFGS-B",
                jac=True,
                tol=self.tol,
                callback=finish_iteration,
                options={"maxiter": self.max_iter},
            )
        if self.verbose and not result.success:
            message = f"[{type(self).__name__}] NCA did not converge: {result.message}"
            warn_caller(message, ConvergenceWarning)
        return result.x.reshape(initial.shape), iteration

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Learn the map.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            Class labels.

        Returns
        -------
        self

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from nearkin import NeighborhoodComponentsAnalysis
        >>> X, y = load_iris(return_X_y=True)
        >>> NeighborhoodComponentsAnalysis(2).fit(X, y).components_.shape
        (2, 4)
        """
        self._check_parameters()
        rows, labels = check_X_y(
            _widen_bfloat16(X), y, accept_sparse="csr", ensure_min_samples=2, estimator=self
        )
        check_classification_targets(labels)
        codes = np.unique(labels, return_inverse=True)[1]
        schema = FeatureSchema.from_input(X, rows.shape[1])
        random_state = check_random_state(self.random_state)
        with get_writer_lock(self):
            initial = self._create_initial_components(rows, codes, random_state)
            rows = rows.astype(np.float64, copy=False)
            if not np.abs(rows @ initial.T).max() < _MAX_COORDINATE:
                raise ValueError("The squared distances of X overflow float64. Scale X first.")
            components, iteration_count = self._optimize_components(initial, rows, codes)
            self._state = _NCAState(schema, components, iteration_count, random_state)
        return self

    def transform(self, X: MatrixLike) -> Floats:
        """Apply the learned map.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        ndarray of shape (n_queries, n_components)

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from nearkin import NeighborhoodComponentsAnalysis
        >>> X, y = load_iris(return_X_y=True)
        >>> NeighborhoodComponentsAnalysis(2).fit(X, y).transform(X[:5]).shape
        (5, 2)
        """
        state = self._get_fitted_state()
        rows = state.schema.validate_rows(self, X, None)
        return (
            check_array(_widen_bfloat16(rows), accept_sparse=True, input_name="X")
            @ state.components.T
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.sparse = isinstance(self.init, str) and self.init in _SPARSE_INITS
        return tags

    def _serialize_parameters(self, feature_count: int) -> StateDict:
        # A file holds neither code nor generators, and only `fit` uses these two.
        seed = self.random_state if is_integer(self.random_state) else None
        return super()._serialize_parameters(feature_count) | {
            "callback": None,
            "random_state": seed,
        }

    def _serialize_state(self, state: _NCAState) -> StateDict:
        return {"components": state.components, "n_iter": state.iteration_count}

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> _NCAState:
        shape = (None, schema.feature_count)
        components = get_checked_array(saved, "components", np.float64, shape, FINITE_RANGE)
        check_state(len(components), "components is empty")
        check_state(is_integer(saved["n_iter"]), "n_iter is not an integer")
        return _NCAState(schema, np.array(components), saved["n_iter"])
