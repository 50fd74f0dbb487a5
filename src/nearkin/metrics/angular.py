"""Angular metrics and the inner product."""

from dataclasses import dataclass

import numpy as np

from nearkin.jit.simd import Lanes, arctan2, minimum, sqrt, where
from nearkin.kernels.distance import DistanceComputer
from nearkin.kernels.pairs import Pair
from nearkin.metrics.base import LowerBoundNorm, Metric
from nearkin.metrics.minkowski import Euclidean
from nearkin.utils.arrays import Array, Floats, Rows


def compute_euclidean_norms(rows: Rows) -> Floats:
    """Return each row's Euclidean norm, without intermediate overflow."""
    return DistanceComputer(Euclidean(), rows).compute_norms()


@dataclass(frozen=True, eq=False)
class Cosine(Metric):
    """One minus the cosine similarity. A row of zeros is at distance 1 from every row."""

    supports_sparse = True

    @property
    def lower_bound(self) -> LowerBoundNorm:
        return LowerBoundNorm(Euclidean(), squared_norm_divisor=2.0)

    def compute_row_scales(self, rows: Rows) -> Floats:
        norms = compute_euclidean_norms(rows)
        is_out_of_range = ((norms < 1e-308) & (norms > 0)) | (norms == np.inf)
        if is_out_of_range.any():
            raise ValueError(
                f"A row has the norm {norms[is_out_of_range][0]:.3g}, whose inverse is outside the "
                f"range of float64. Rescale the row; metric {self.name!r} uses only its direction."
            )
        return np.divide(1, norms, out=norms, where=norms > 0)

    def measure(self, pair: Pair) -> Lanes:
        def compute_terms(a: Lanes, b: Lanes, row_scale: Lanes) -> tuple[Lanes, Lanes]:
            return a * (b * row_scale), (a - b * row_scale) ** 2

        # 1 - dot is exact for orthogonal rows. For nearly parallel rows it suffers cancellation,
        # and the chord does not.
        dot, squared_chord = pair.sum(compute_terms, pair.row_scales)
        return where(dot > 0.5, squared_chord * 0.5, minimum(1 - dot, 2))


@dataclass(frozen=True, eq=False)
class Correlation(Cosine):
    """The cosine distance of centered rows. A constant row is at distance 1 from every row."""

    supports_sparse = False

    def transform_rows(self, rows: Array) -> Floats:
        # Subtracting the first value makes a constant row exactly 0, and removes a large offset.
        centered = np.subtract(rows, rows[:, :1], dtype=np.float64, order="C")
        centered -= centered.mean(axis=1, keepdims=True)
        return centered


@dataclass(frozen=True, eq=False)
class InnerProduct(Metric):
    """The negated dot product, so that the largest product is nearest."""

    supports_sparse = True
    self_nearest = False

    @property
    def name(self) -> str:
        return "inner_product"

    def measure(self, pair: Pair) -> Lanes:
        return -pair.sum(lambda a, b: a * b)


@dataclass(frozen=True, eq=False)
class Haversine(Metric):
    """The great-circle angle between points given as (latitude, longitude) in radians."""

    triangle = True
    is_expensive = True

    @property
    def lower_bound(self) -> LowerBoundNorm:
        return LowerBoundNorm(Euclidean())  # a chord is never longer than its arc

    def compute_tolerance(self, feature_count: int) -> float:
        return 1e-12

    def validate_rows(self, rows: Array, first_row: int) -> None:
        if rows.shape[1] != 2:
            raise ValueError(
                f"Haversine needs 2 columns, latitude and longitude; X has {rows.shape[1]}."
            )
        for column, (name, limit) in enumerate([("latitude", np.pi / 2), ("longitude", 2 * np.pi)]):
            is_out_of_range = np.abs(rows[:, column], dtype=np.float64) > limit * (1 + 1e-6)
            if is_out_of_range.any():
                row = is_out_of_range.argmax()
                raise ValueError(
                    f"Row {first_row + row} has {name} {float(rows[row, column]):g}, "
                    "which is out of range. Haversine takes latitude, then longitude, in radians: "
                    "convert degrees with numpy.radians."
                )

    def transform_rows(self, rows: Array) -> Floats:
        """Return unit vectors in three dimensions."""
        latitude, longitude = np.array(rows.T, np.float64, order="C")
        cos_latitude = np.cos(latitude)
        return np.column_stack(
            [cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)]
        )

    def measure(self, pair: Pair) -> Lanes:
        # Unlike an arcsine, this is accurate for both near and antipodal points (Kahan's formula).
        squared_difference, squared_sum = pair.sum(lambda a, b: ((a - b) ** 2, (a + b) ** 2))
        return 2 * arctan2(sqrt(squared_difference), sqrt(squared_sum))

    def may_be_within(self, pair: Pair, threshold: Lanes) -> Lanes:
        return Euclidean().may_be_within(pair, threshold * (1 + 1e-12))
