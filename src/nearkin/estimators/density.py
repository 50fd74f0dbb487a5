"""Kernel density estimation."""

import math
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import AutoRequestMixin

from nearkin.estimators.parameters import MetricLike, store_parameters
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.stateful import FittedAttribute, StatefulEstimator
from nearkin.indexes import BallTree, KDTree
from nearkin.indexes.tree import TreeIndex, check_bandwidth
from nearkin.kernels.density import DENSITY_KERNELS, DensityKernel
from nearkin.utils.arrays import Floats, MatrixLike
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.sample_weights import check_nonzero_weights
from nearkin.utils.state import StateDict, check_state, set_module
from nearkin.utils.time_units import get_time_dtype
from nearkin.utils.validation import (
    as_rows,
    check_choice,
    check_n_jobs,
    check_non_negative,
    check_parameter,
)

type Bandwidth = float | Literal["scott", "silverman"]

_TREE_CLASSES: dict[str, type[TreeIndex]] = {"kd_tree": KDTree, "ball_tree": BallTree}


class _DensityState(NamedTuple):
    tree: TreeIndex
    schema: FeatureSchema
    bandwidth: float


def _resolve_bandwidth(bandwidth: Bandwidth, row_count: int, feature_count: int) -> float:
    if not isinstance(bandwidth, str):
        return bandwidth
    factor = 1 if bandwidth == "scott" else (feature_count + 2) / 4
    return (row_count * factor) ** (-1 / (feature_count + 4))


@set_module("nearkin")
class KernelDensity(AutoRequestMixin, StatefulEstimator[_DensityState]):
    """Estimate a probability density as the mean of a kernel centered on each training row.

    Parameters
    ----------
    bandwidth : float, "scott" or "silverman", default=1.0
        The two rules assume features of variance 1.
    algorithm : {"auto", "kd_tree", "ball_tree"}, default="auto"
    kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}, \
default="gaussian"
    metric : str, callable or nearkin.metrics.Metric, default="euclidean"
        Any that the tree serves. The normalization is that of the Euclidean metric.
    atol, rtol : float, default=0
        The error of a density is at most `atol + rtol * density`, besides rounding. They let the
        Gaussian and exponential kernels skip more distant rows.
    breadth_first : bool, default=True
        Accepted as in scikit-learn. It has no effect.
    leaf_size : int, default=40
    metric_params : dict, optional
    n_jobs : int, optional
        The number of threads. None, like -1, uses all available cores.

    Attributes
    ----------
    tree_ : KDTree or BallTree
    bandwidth_ : float
    n_features_in_ : int
    feature_names_in_ : array of shape (n_features_in_,)
        Only if X had string column names.

    References
    ----------
    Parzen (1962), "On Estimation of a Probability Density Function and Mode".

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin import KernelDensity
    >>> model = KernelDensity(kernel="tophat").fit([[0], [1], [5], [6]])
    >>> np.exp(model.score_samples([[0.5], [3]]))
    array([0.25, 0.  ])
    """

    bandwidth: Bandwidth
    algorithm: Literal["auto", "kd_tree", "ball_tree"]
    kernel: DensityKernel
    metric: MetricLike
    atol: float
    rtol: float
    breadth_first: bool
    leaf_size: int
    metric_params: dict[str, Any] | None
    n_jobs: int | None

    def __init__(
        self,
        *,
        bandwidth: Bandwidth = 1.0,
        algorithm: Literal["auto", "kd_tree", "ball_tree"] = "auto",
        kernel: DensityKernel = "gaussian",
        metric: MetricLike = "euclidean",
        atol: float = 0,
        rtol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    @FittedAttribute
    def tree_(self) -> TreeIndex:
        """The tree of the training rows, with their weights."""
        return self._get_fitted_state().tree

    @FittedAttribute
    def bandwidth_(self) -> float:
        """`bandwidth`, as a number."""
        return self._get_fitted_state().bandwidth

    def _check_parameters(self) -> None:
        if not (isinstance(self.bandwidth, str) and self.bandwidth in ("scott", "silverman")):
            check_bandwidth(
                "bandwidth", self.bandwidth, "a positive number, 'scott' or 'silverman'"
            )
        check_choice("algorithm", self.algorithm, ["auto", *_TREE_CLASSES])
        check_choice("kernel", self.kernel, DENSITY_KERNELS)
        check_non_negative("atol", self.atol)
        check_non_negative("rtol", self.rtol)
        is_dict = isinstance(self.metric_params, dict | None)
        check_parameter(is_dict, "metric_params", self.metric_params, "a dict or None")
        check_n_jobs(self.n_jobs)

    def _select_tree_class(self) -> type[TreeIndex]:
        if self.algorithm != "auto":
            return _TREE_CLASSES[self.algorithm]
        return KDTree if self.metric in KDTree.valid_metrics else BallTree

    def fit(self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Index a copy of the training rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KernelDensity
        >>> KernelDensity(bandwidth="scott").fit([[value] for value in range(32)]).bandwidth_
        0.5
        """
        self._check_parameters()
        tree = self._select_tree_class()(
            as_rows(X),
            self.leaf_size,
            self.metric,
            sample_weight,
            n_jobs=self.n_jobs,
            metric_params=self.metric_params,
        )
        tree.time_dtype = get_time_dtype(X)
        if (weights := tree.sample_weight) is not None:
            check_nonzero_weights(weights)
        schema = FeatureSchema.from_input(X, tree.n_features)
        bandwidth = _resolve_bandwidth(self.bandwidth, len(tree), tree.n_features)
        with get_writer_lock(self):
            self._state = _DensityState(tree, schema, bandwidth)
        return self

    def score_samples(self, X: MatrixLike) -> Floats:
        """Compute the logarithm of the density at each query.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)

        Returns
        -------
        log_densities : array of shape (n_queries,)
            Minus infinity where a compact kernel reaches no training row.

        Examples
        --------
        >>> from nearkin import KernelDensity
        >>> KernelDensity().fit([[0]]).score_samples([[0], [100]]).round(1)
        array([-9.0000e-01, -5.0009e+03])
        """
        state = self._get_fitted_state()
        tree = state.tree.snapshot()
        tree.n_jobs = self.n_jobs
        queries = state.schema.validate_rows(self, X, tree.time_dtype)
        total_weight = tree.sum_weight
        log_sums = tree.kernel_density(
            queries,
            state.bandwidth,
            self.kernel,
            self.atol * total_weight,
            self.rtol,
            return_log=True,
        )
        return log_sums - math.log(total_weight)

    def score(self, X: MatrixLike, y: object = None) -> float:
        """Compute the log-likelihood of X, which is the sum of `score_samples`.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
        y : ignored

        Returns
        -------
        log_likelihood : float

        Examples
        --------
        >>> from nearkin import KernelDensity
        >>> print(KernelDensity().fit([[0]]).score([[0], [1]]).round(3))
        -2.338
        """
        return self.score_samples(X).sum()

    def sample(
        self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None
    ) -> Floats:
        """Draw rows from the density, taking the metric as Euclidean.

        Parameters
        ----------
        n_samples : int, default=1
        random_state : int or RandomState, optional
            With the Gaussian and tophat kernels, a seed gives the same rows as in scikit-learn.

        Returns
        -------
        X : array of shape (n_samples, n_features)

        Examples
        --------
        >>> from nearkin import KernelDensity
        >>> KernelDensity().fit([[0, 0], [5, 5]]).sample(3, random_state=0).shape
        (3, 2)
        """
        state = self._get_fitted_state()
        if self.kernel not in ("gaussian", "tophat"):
            raise NotImplementedError(
                f"sample needs the 'gaussian' or 'tophat' kernel; got kernel={self.kernel!r}."
            )
        tree = state.tree.snapshot()
        rng = check_random_state(random_state)
        quantiles = rng.uniform(size=n_samples)
        if (weights := tree.sample_weight) is None:
            positions = (quantiles * len(tree)).astype(np.int64)
        else:
            cumulative_weights = np.cumsum(weights)
            positions = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        offsets = rng.normal(size=(n_samples, tree.n_features))
        if self.kernel == "tophat":
            # The chi-squared CDF of the squared norm is uniform, like a ball's volume fraction.
            norms = np.linalg.norm(offsets, axis=1, keepdims=True)
            offsets *= special.chdtr(tree.n_features, norms**2) ** (1 / tree.n_features) / norms
        return tree.rows_of(tree.ids[positions]) + state.bandwidth * offsets

    def _serialize_state(self, state: _DensityState) -> StateDict:
        return {"tree": state.tree.snapshot(), "bandwidth": state.bandwidth}

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> _DensityState:
        tree = saved["tree"]
        is_matching = isinstance(tree, TreeIndex) and tree.n_features == schema.feature_count
        check_state(is_matching, "the tree does not match the estimator")
        check_bandwidth("bandwidth", saved["bandwidth"])
        return _DensityState(tree, schema, saved["bandwidth"])
