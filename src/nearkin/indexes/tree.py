"""What `KDTree` and `BallTree` have beyond a search: kernel densities and pair counts."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from nearkin.indexes.base import Index, MetricLike
from nearkin.indexes.density import DensityEstimator, DensityParams
from nearkin.indexes.disk import as_row_source
from nearkin.indexes.params import SearchParams
from nearkin.indexes.queries import create_query_getter, expand_single_query
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.kernels.density import DENSITY_KERNELS, DensityKernel
from nearkin.utils.arrays import Floats, Ints, MatrixLike
from nearkin.utils.parallel import split_range
from nearkin.utils.sample_weights import validate_row_weights
from nearkin.utils.state import MAX_FLOAT, StateDict, get_checked_array
from nearkin.utils.time_units import convert_time_unit
from nearkin.utils.validation import (
    check_choice,
    check_non_negative,
    check_parameter,
)

_BATCH_VALUES = 2**21

_density_estimators: weakref.WeakKeyDictionary[SegmentStore, DensityEstimator] = (
    weakref.WeakKeyDictionary()
)
"""Built on first use. The indexes that share a store are snapshots, and have the same weights."""


def check_bandwidth(name: str, bandwidth: Any, expected: str = "a positive number") -> None:
    is_valid = isinstance(bandwidth, Real) and 1e-300 < float(bandwidth) < np.inf
    check_parameter(is_valid, name, bandwidth, expected)


class TreeIndex(Index):
    """The base of the trees. Its constructor also takes scikit-learn's `sample_weight`."""

    _STATE_ATTRIBUTES: ClassVar[tuple[str, ...]] = (*Index._STATE_ATTRIBUTES, "_weights")

    _weights: Floats | None
    """By id. Rows with later ids have weight 1."""

    def __init__(
        self,
        X: MatrixLike,
        leaf_size: int = 40,
        metric: MetricLike = "minkowski",
        sample_weight: ArrayLike | None = None,
        *,
        n_jobs: int | None = None,
        metric_params: Mapping[str, Any] | None = None,
        **more_params: Any,
    ) -> None:
        super().__init__(
            X, leaf_size, metric, n_jobs=n_jobs, metric_params=metric_params, **more_params
        )
        self._weights = None
        if sample_weight is not None:
            self._weights = validate_row_weights(len(self), sample_weight)

    def _get_weights_by_id(self, store: SegmentStore) -> Floats:
        weights = np.ones(store.live_ids.id_count)
        if self._weights is not None:
            weights[: len(self._weights)] = self._weights
        return weights

    def _get_live_weights(self, store: SegmentStore) -> Floats | None:
        if self._weights is None:
            return None
        return self._get_weights_by_id(store)[store.live_ids.to_array()]

    @property
    def sample_weight(self) -> Floats | None:
        """The rows' weights in `kernel_density`, in the order of `ids`; None if none were given."""
        return self._get_live_weights(self._store)

    @property
    def sum_weight(self) -> float:
        """The total weight of the rows."""
        if self._weights is None:
            return float(len(self))
        return self._get_density_estimator(self._store).sum_weight

    def kernel_density(
        self,
        X: MatrixLike,
        h: float,
        kernel: DensityKernel = "gaussian",
        atol: float = 0,
        rtol: float = 1e-8,
        breadth_first: bool = True,
        return_log: bool = False,
    ) -> Floats:
        """Sum a normalized kernel over the rows, weighted by `sample_weight`, at each query.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features) or (n_features,)
        h : float
            The bandwidth.
        kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}
        atol, rtol : float
            The error is at most `atol + rtol * density`, besides rounding.
        breadth_first : bool, default=True
            Accepted as in scikit-learn. It has no effect.
        return_log : bool, default=False
            Whether to return the logarithm, which does not underflow far from the rows.

        Returns
        -------
        densities : ndarray of shape (n_queries,), or a float for a one-dimensional X
            Divided by `sum_weight`, they are probability densities.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KDTree([[0.0], [1.0], [5.0]]).kernel_density([[0.0], [3.0]], 2, "tophat")
        array([0.5, 0. ])
        """
        check_bandwidth("h", h)
        check_choice("kernel", kernel, DENSITY_KERNELS)
        check_non_negative("atol", atol)
        check_non_negative("rtol", rtol)
        params = DensityParams(kernel, float(h), float(atol), float(rtol))
        matrix = expand_single_query(X)
        log_densities = self._compute_log_densities(X if matrix is None else matrix, params)
        densities = log_densities if return_log else np.exp(log_densities)
        return densities if matrix is None else densities[0]

    def _get_density_estimator(self, store: SegmentStore) -> DensityEstimator:
        estimator = _density_estimators.get(store)
        if estimator is None:
            estimator = DensityEstimator(store, self._get_weights_by_id(store))
            _density_estimators[store] = estimator
        return estimator

    def _compute_log_densities(self, X: MatrixLike, params: DensityParams) -> Floats:
        store = self._store
        store.check_file_unchanged()
        if store.disk_segment is not None:
            raise TypeError("A kernel density needs the stored rows in memory, not DiskRows.")
        estimator = self._get_density_estimator(store)
        rows = self._check_feature_count(as_row_source(convert_time_unit(X, self.time_dtype)))
        get_queries = create_query_getter(rows, self.convert_queries)
        log_densities = np.empty(rows.shape[0])
        for batch in split_range(rows.shape[0], 1 + _BATCH_VALUES // (store.feature_count + 8)):
            queries = get_queries(batch)
            log_densities[batch] = estimator.compute_log_densities(queries, params, self.n_jobs)
        return log_densities

    def two_point_correlation(self, X: MatrixLike, r: ArrayLike, dualtree: bool = False) -> Ints:
        """Count the pairs of a query and a stored row at each distance or less.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
        r : float or array-like of shape (n_radii,)
        dualtree : bool, default=False
            Accepted as in scikit-learn. It has no effect.

        Returns
        -------
        counts : ndarray of shape (n_radii,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KDTree([[0.0], [1.0], [5.0]]).two_point_correlation([[0.0], [4.0]], [1, 3])
        array([3, 4])
        """
        radii = np.atleast_1d(np.asarray(r, np.float64))
        is_valid = radii.ndim == 1 and not np.isnan(radii).any()
        check_parameter(is_valid, "r", r, "a number or a 1-dimensional array of numbers")
        index = self.snapshot()
        searches = (
            index.create_search(X, SearchParams(radii=radius), {}, self.n_jobs) for radius in radii
        )
        return np.array([index._count_neighbors(search).sum() for search in searches], np.int64)

    def _get_state(self, store: SegmentStore) -> StateDict:
        state = super()._get_state(store)
        weights = self._get_live_weights(store)
        return state if weights is None else state | {"sample_weight": weights}

    def _restore_state(self, state: StateDict) -> None:
        super()._restore_state(state)
        self._weights = None
        if "sample_weight" in state:
            self._weights = np.zeros(self.id_count)
            self._weights[self.ids] = get_checked_array(
                state, "sample_weight", np.float64, (len(self),), within=(0, MAX_FLOAT)
            )
