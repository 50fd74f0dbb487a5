"""Search without targets."""

from typing import Any, Self

from sklearn import neighbors as sklearn_neighbors

from nearkin.estimators.base import NeighborsBase
from nearkin.estimators.parameters import Algorithm, MetricLike, store_parameters
from nearkin.estimators.search import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.indexes import Index
from nearkin.utils.arrays import Ints, MatrixLike
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.state import StateDict, set_module


class UnsupervisedBase(NeighborsBase[None]):
    """The base of the estimators whose state is only an index."""

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Index a copy of the training rows.

        Parameters
        ----------
        X : array-like, sparse matrix or DiskRows of shape (n_samples, n_features)
            With `metric="precomputed"`, distances of shape (n_samples, n_samples).
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> NearestNeighbors().fit([[0, 1], [2, 3]]).n_samples_fit_
        2
        """
        self._publish(self._fit_index(X))
        return self

    def add(self, X: MatrixLike) -> Ints:
        """Add training rows. Metric parameters that `fit` estimated do not change.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ids : int64 array of shape (n_samples,)

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> NearestNeighbors().fit([[0], [1]]).add([[5], [6]])
        array([2, 3])
        """
        with get_writer_lock(self):
            state = self._get_fitted_state()
            return self._add_rows(state, self._validate_rows(state, X), None)

    def partial_fit(self, X: MatrixLike, y: object = None) -> Self:
        """Call `fit` if the estimator is not fitted, and otherwise `add`.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> NearestNeighbors().partial_fit([[0]]).partial_fit([[1]]).n_samples_fit_
        2
        """
        with get_writer_lock(self):
            if self._state is None:
                return self.fit(X)
            self.add(X)
        return self

    def _deserialize_targets(self, saved: StateDict, index: Index) -> None:
        return None


# imbalanced-learn checks `isinstance` against scikit-learn's class.
@sklearn_neighbors.NearestNeighbors.register
@set_module("nearkin")
class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin, UnsupervisedBase):
    """Find the k nearest training rows, or all within a radius.

    Parameters
    ----------
    n_neighbors : int, default=5
        The default for `kneighbors`.
    radius : float, default=1.0
        The default for `radius_neighbors`, which is always exact.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, recall, device
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    index_, effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, \
n_samples_fit_
        As for `KNeighborsClassifier`.

    Examples
    --------
    >>> from nearkin import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=1).fit([[0, 0], [3, 4]])
    >>> model.kneighbors([[6, 8]])
    (array([[5.]]), array([[1]]))
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float | None = None,
        device: str = "cpu",
    ) -> None:
        store_parameters(self, locals())
