"""Synthetic data sets with known ground truth."""

from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.validation import (
    as_rows,
    check_parameter,
    check_positive_int,
    check_values,
    is_integer,
)

__all__ = [
    "BeanPods",
    "GaussianMixture",
    "add_noise_features",
    "bean_pods",
    "noisy_sine",
    "shell",
    "uniform_cube",
]

type _Seed = int | np.random.Generator | None

# The classes alternate around a ring, so they are not linearly separable.
_DEFAULT_CENTERS = (
    ((1.5, 0.2), (-0.9, 1.3), (-0.6, -1.5)),
    ((0.7, 1.5), (-1.6, -0.2), (0.8, -1.2)),
)
_SHELL_FEATURE_COUNT = 10
_SHELL_SQUARED_RADII = np.array([22.4, 40.0])


def _check_scale(name: str, value: float) -> float:
    check_parameter(
        isinstance(value, Real) and 0 <= float(value) < np.inf, name, value, "0 or more"
    )
    return float(value)


def _check_dense_rows(X: ArrayLike) -> Floats:
    rows = as_rows(X)
    check_parameter(isinstance(rows, np.ndarray), "X", "a sparse matrix", "dense")
    check_values(rows, allow_nan=False)
    return np.asarray(rows, np.float64)


class GaussianMixture:
    """Equally probable classes, each a uniform mixture of isotropic Gaussian components.

    Parameters
    ----------
    centers : array-like of shape (n_classes, n_components, n_features)
        By default, two classes of three components that alternate around a ring in the plane.
    spread : float, default=0.55
        Each component's standard deviation along every feature.

    Examples
    --------
    >>> mixture = GaussianMixture([[[-1]], [[1]]])
    >>> mixture.predict([[-0.2], [3]])
    array([0, 1])
    >>> mixture.predict_proba([[0]])
    array([[0.5, 0.5]])
    """

    def __init__(self, centers: ArrayLike = _DEFAULT_CENTERS, spread: float = 0.55) -> None:
        self.centers = np.array(centers, np.float64)
        self.spread = _check_scale("spread", spread)
        check_parameter(self.spread > 0, "spread", spread, "above 0")
        check_parameter(
            self.centers.ndim == 3 and self.centers.size and np.isfinite(self.centers).all(),
            "centers",
            centers,
            "finite, of shape (n_classes, n_components, n_features)",
        )

    def sample(self, n_samples: int, random_state: _Seed = 0) -> tuple[Floats, Ints]:
        """Draw labeled rows.

        Parameters
        ----------
        n_samples : int
        random_state : int, numpy.random.Generator or None, default=0

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
        y : ndarray of shape (n_samples,)
            Class indices, starting at 0.

        Examples
        --------
        >>> from nearkin.datasets import GaussianMixture
        >>> X, y = GaussianMixture().sample(100)
        >>> X.shape, y.shape
        ((100, 2), (100,))
        """
        n_samples = check_positive_int("n_samples", n_samples)
        rng = np.random.default_rng(random_state)
        n_classes, n_components, n_features = self.centers.shape
        y = rng.integers(n_classes, size=n_samples)
        components = rng.integers(n_components, size=n_samples)
        noise = rng.normal(0, self.spread, (n_samples, n_features))
        return self.centers[y, components] + noise, y

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Compute the exact posterior probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)

        Returns
        -------
        ndarray of shape (n_rows, n_classes)

        Examples
        --------
        >>> from nearkin.datasets import GaussianMixture
        >>> GaussianMixture().predict_proba([[1.5, 0.2]]).round(2)
        array([[0.96, 0.04]])
        """
        rows = _check_dense_rows(X)
        n_classes, n_components, n_features = self.centers.shape
        if rows.shape[1] != n_features:
            raise ValueError(f"X has {rows.shape[1]} features, but the mixture has {n_features}.")
        squared_distances = np.column_stack(
            [((rows - center) ** 2).sum(axis=1) for center in self.centers.reshape(-1, n_features)]
        )
        responsibilities = special.softmax(squared_distances / (-2 * self.spread**2), axis=1)
        return np.minimum(responsibilities.reshape(-1, n_classes, n_components).sum(axis=2), 1)

    def predict(self, X: ArrayLike) -> Ints:
        """Predict the most probable class: the Bayes classifier.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> from nearkin.datasets import GaussianMixture
        >>> GaussianMixture().predict([[1.5, 0.2], [0.7, 1.5]])
        array([0, 1])
        """
        return self.predict_proba(X).argmax(axis=1)


def noisy_sine(
    n_samples: int = 100, noise: float = 0.3, random_state: _Seed = 0
) -> tuple[Floats, Floats]:
    """Generate a regression problem: a sine with Gaussian noise.

    Parameters
    ----------
    n_samples : int, default=100
    noise : float, default=0.3
        The standard deviation of the noise.
    random_state : int, numpy.random.Generator or None, default=0

    Returns
    -------
    X : ndarray of shape (n_samples, 1)
        Uniform from 0 to 2π.
    y : ndarray of shape (n_samples,)

    Examples
    --------
    >>> X, y = noisy_sine(20, noise=0)
    >>> np.allclose(y, np.sin(X[:, 0]))
    True
    """
    rng = np.random.default_rng(random_state)
    X = 2 * np.pi * uniform_cube(n_samples, 1, rng)
    return X, np.sin(X[:, 0]) + rng.normal(0, _check_scale("noise", noise), len(X))


def uniform_cube(n_samples: int, n_features: int, random_state: _Seed = 0) -> Floats:
    """Generate rows whose features are independent and uniform from 0 to 1.

    Parameters
    ----------
    n_samples, n_features : int
    random_state : int, numpy.random.Generator or None, default=0

    Returns
    -------
    ndarray of shape (n_samples, n_features)

    Examples
    --------
    >>> uniform_cube(100, 3).shape
    (100, 3)
    """
    shape = check_positive_int("n_samples", n_samples), check_positive_int("n_features", n_features)
    return np.random.default_rng(random_state).random(shape)


def add_noise_features(
    X: ArrayLike, n_features: int, scale: float = 2.0, random_state: _Seed = 0
) -> Floats:
    """Append uninformative features to X.

    Parameters
    ----------
    X : array-like of shape (n_rows, n_original_features)
    n_features : int
        The number of features to append.
    scale : float, default=2.0
        The new features are uniform from `-scale` to `scale`.
    random_state : int, numpy.random.Generator or None, default=0
        Use different seeds for training and test rows, or both get the same noise.

    Returns
    -------
    ndarray of shape (n_rows, n_original_features + n_features)

    Examples
    --------
    >>> add_noise_features([[1, 2]], 3).shape
    (1, 5)
    """
    check_parameter(
        is_integer(n_features) and n_features >= 0, "n_features", n_features, "a non-negative int"
    )
    rows = _check_dense_rows(X)
    scale = _check_scale("scale", scale)
    # An independent stream, since X may have been generated from the same seed.
    (rng,) = np.random.default_rng(random_state).spawn(1)
    return np.hstack([rows, rng.uniform(-scale, scale, (len(rows), n_features))])


def shell(n_per_class: int = 250, random_state: _Seed = 0) -> tuple[Floats, Ints]:
    """Generate two classes in ten dimensions, one of which almost encloses the other.

    Both classes are standard normal, but class 0 is conditioned on a squared norm from 22.4 to 40.
    Near any point, only the radial direction is informative, which suits `DANNClassifier`.

    Parameters
    ----------
    n_per_class : int, default=250
    random_state : int, numpy.random.Generator or None, default=0

    Returns
    -------
    X : ndarray of shape (2 * n_per_class, 10)
    y : ndarray of shape (2 * n_per_class,)

    References
    ----------
    Hastie, Tibshirani and Friedman, "The Elements of Statistical Learning", section 13.4.1.

    Examples
    --------
    >>> shell(2)[1]
    array([0, 0, 1, 1])
    """
    n_per_class = check_positive_int("n_per_class", n_per_class)
    rng = np.random.default_rng(random_state)
    X = rng.standard_normal((2 * n_per_class, _SHELL_FEATURE_COUNT))
    # Inverse transform sampling of the truncated chi-squared distribution.
    max_survival, min_survival = special.chdtrc(_SHELL_FEATURE_COUNT, _SHELL_SQUARED_RADII)
    survival = rng.uniform(min_survival, max_survival, n_per_class)
    radii = np.sqrt(special.chdtri(_SHELL_FEATURE_COUNT, survival))
    X[:n_per_class] *= (radii / np.linalg.norm(X[:n_per_class], axis=1))[:, None]
    return X, np.repeat([0, 1], n_per_class)


class BeanPods(NamedTuple):
    """The result of `bean_pods`.

    Attributes
    ----------
    X : ndarray of shape (8, 2)
        Length in centimeters and mass in grams.
    y : ndarray of shape (8,)
        The variety, "A" or "B".
    query : ndarray of shape (1, 2)
        The pod to classify.
    names : list of str
        A name for each row of X.
    """

    X: Floats
    y: Array
    query: Floats
    names: list[str]


def bean_pods() -> BeanPods:
    """Return eight fictional bean pods and a query, few enough to check every distance by hand.

    Returns
    -------
    BeanPods

    Examples
    --------
    >>> X, y, query, names = bean_pods()
    >>> query
    array([[4., 3.]])
    """
    lengths = [5.0, 2.0, 5.5, 4.0, 5.9, 1.0, 2.5, 8.0]
    masses = [4.0, 3.0, 1.5, 0.5, 4.9, 5.0, 6.0, 6.0]
    return BeanPods(
        X=np.column_stack([lengths, masses]),
        y=np.array(list("BABABAAB")),
        query=np.array([[4.0, 3.0]]),
        names=[f"P{number}" for number in range(1, 9)],
    )
