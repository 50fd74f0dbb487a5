"""Euclidean distance after standardizing the features, or after whitening them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nearkin.kernels.linear_algebra import PackedMatrix
from nearkin.metrics.base import (
    compute_feature_min_max,
    split_into_chunks,
    validate_feature_parameter,
)
from nearkin.metrics.minkowski import Euclidean
from nearkin.utils.arrays import Array, Floats


def _compute_scaled_covariance(rows: Array, diagonal_only: bool) -> tuple[Floats, Floats]:
    """Return each feature's range, and the sample covariance of the rows divided by the ranges."""
    minima, maxima = compute_feature_min_max(rows)
    ranges = np.where(maxima > minima, maxima - minima, 1)
    row_slices = split_into_chunks(rows)

    def load_scaled(row_slice: slice) -> Floats:
        return (rows[row_slice] - minima) / ranges

    def compute_scatter(row_slice: slice) -> Floats:
        centered = load_scaled(row_slice) - mean
        return (centered * centered).sum(axis=0) if diagonal_only else centered.T @ centered

    mean = sum(load_scaled(row_slice).sum(axis=0) for row_slice in row_slices) / len(rows)
    scatter: Any = sum(map(compute_scatter, row_slices))
    return ranges, scatter / max(len(rows) - 1, 1)


@dataclass(frozen=True, eq=False)
class StandardizedEuclidean(Euclidean):
    """`scales` holds the inverse standard deviations."""

    supports_sparse = False

    @property
    def name(self) -> str:
        return "seuclidean"


def create_standardized_euclidean(rows: Array, V: ArrayLike | None = None) -> StandardizedEuclidean:
    """Use the variances `V` or, by default, those of `rows`, ignoring constant features."""
    if V is None:
        ranges, scaled_variances = _compute_scaled_covariance(rows, diagonal_only=True)
        deviations = ranges * np.sqrt(scaled_variances)
    else:
        deviations = np.sqrt(validate_feature_parameter(V, "V", rows.shape[1]))
        if not deviations.all():
            raise ValueError(
                f"V is 0 for feature {deviations.argmin()}; variances must be positive."
            )
    return StandardizedEuclidean(scales=1 / np.where(deviations > 0, deviations, np.inf))


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map `(row - center) @ matrix`."""

    center: Floats
    matrix: PackedMatrix


@dataclass(frozen=True, eq=False, kw_only=True)
class Mahalanobis(Euclidean):
    """See Mahalanobis, "On the Generalised Distance in Statistics" (1936)."""

    whitening: Whitening
    supports_sparse = False

    def transform_rows(self, rows: Array) -> Floats:
        matrix = self.whitening.matrix
        whitened = np.empty((len(rows), matrix.column_count))
        for row_slice in split_into_chunks(rows):
            whitened[row_slice] = matrix.apply(rows[row_slice] - self.whitening.center)
        return whitened


class _Eigendecomposition(NamedTuple):
    """A matrix as `D U diag(eigenvalues) U' D`, where D is diagonal."""

    diagonal: Floats
    eigenvalues: Floats  # the non-zero ones
    eigenvectors: Floats
    null_vectors: Floats


def _decompose_matrix(values: ArrayLike, name: str, feature_count: int) -> _Eigendecomposition:
    """Validate the positive semi-definite parameter `name`, and decompose it."""
    matrix = np.array(values, np.float64, ndmin=2)
    if matrix.shape != (feature_count, feature_count) or not np.isfinite(matrix).all():
        raise ValueError(
            f"{name} must be a finite {feature_count} x {feature_count} matrix; "
            f"got shape {matrix.shape}."
        )
    # With a unit diagonal, a feature of small scale is not mistaken for a null direction.
    diagonal = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1))
    eigenvalues, vectors = np.linalg.eigh((matrix + matrix.T) / 2 / diagonal / diagonal[:, None])
    if eigenvalues[0] < -1e-6 * abs(eigenvalues[-1]):
        raise ValueError(f"{name} must be positive semi-definite, but has a negative eigenvalue.")
    is_nonzero = eigenvalues > eigenvalues[-1] * feature_count * 2.0**-48
    return _Eigendecomposition(
        diagonal, eigenvalues[is_nonzero], vectors[:, is_nonzero], vectors[:, ~is_nonzero]
    )


def create_mahalanobis(
    rows: Array, V: ArrayLike | None = None, VI: ArrayLike | None = None
) -> Mahalanobis:
    """Use the inverse covariance `VI`, the covariance `V` or, by default, that of `rows`.

    A singular covariance gives its pseudo-inverse, which ignores directions without variance.
    """
    feature_count = rows.shape[1]
    if VI is not None:
        diagonal, eigenvalues, eigenvectors, _ = _decompose_matrix(VI, "VI", feature_count)
        matrix = eigenvectors * np.sqrt(eigenvalues) * diagonal[:, None]
    else:
        ranges = np.ones(feature_count)
        if V is None:
            ranges, V = _compute_scaled_covariance(rows, diagonal_only=False)
        diagonal, eigenvalues, eigenvectors, null_vectors = _decompose_matrix(V, "V", feature_count)
        feature_scales = (diagonal * ranges)[:, None]
        matrix = eigenvectors / np.sqrt(eigenvalues) / feature_scales
        null_basis = np.linalg.qr(null_vectors / feature_scales).Q
        matrix -= null_basis @ (null_basis.T @ matrix)
    if not matrix.size:
        matrix = np.zeros((feature_count, 1))
    center = np.median(rows[:: 1 + len(rows) // 64].astype(np.float64), axis=0)
    return Mahalanobis(whitening=Whitening(center, PackedMatrix(matrix)))
