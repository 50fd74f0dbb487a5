"""The base class of metrics, and helpers for their parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nearkin.kernels.distance import DistanceKernel
from nearkin.utils.arrays import Array, Floats, Rows
from nearkin.utils.introspection import hide_members
from nearkin.utils.parallel import split_range

if TYPE_CHECKING:
    from nearkin.metrics.minkowski import Minkowski

_CHUNK_VALUE_COUNT = 2**18


class LowerBoundNorm(NamedTuple):
    """A norm that never exceeds a metric, so that KD-trees and quantized scans can prune with it.

    It applies to the difference of two rows after `transform_rows` and their row scales.
    """

    norm: Minkowski
    squared_norm_divisor: float = 0.0
    """If not 0, the lower bound is `norm ** 2 / squared_norm_divisor`."""


@hide_members("bind_parameters", "check_array_fields", "compile_specialized", "packed_parameters")
@dataclass(frozen=True, eq=False)
class Metric(DistanceKernel):
    """Base class of distance metrics.

    A subclass is a dataclass with `frozen=True, eq=False`, and needs only `measure(pair)`. That
    method runs once, at compile time, on symbolic values: use arithmetic, `abs`, comparisons and
    `where`, `minimum`, `maximum` and `sqrt` from `nearkin.metrics`, but no `if`. `Pair` provides
    the reductions over features. Fields that hold a float, or an array of shape (n_features,), are
    run-time parameters. Any other attribute is a constant, for each value of which it compiles.

    The other members are optional. Pass an instance as `metric` to an index or an estimator.

    Attributes
    ----------
    triangle : bool, default=False
        Whether the triangle inequality holds, which a ball tree needs.
    supports_sparse : bool, default=False
        Whether every term is 0 for a feature that is 0 in both rows, which sparse input needs.
    allows_nan : bool, default=False
        Whether rows may contain NaN.
    self_nearest : bool, default=True
        Whether no row is nearer to a row than that row itself.
    holds_gil : bool, default=False
        Whether `measure` calls Python code, which limits a search to one thread.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from nearkin import BruteForce
    >>> from nearkin.metrics import Metric, minimum
    >>> @dataclass(frozen=True, eq=False)
    ... class TruncatedManhattan(Metric):
    ...     cap: float
    ...     def measure(self, pair):
    ...         return pair.sum(lambda a, b: minimum(abs(a - b), self.cap))
    >>> index = BruteForce([[0, 0], [1, 50]], metric=TruncatedManhattan(2.0))
    >>> index.query([[1, 9]], k=2)[0].tolist()
    [[2.0, 3.0]]
    """

    triangle: ClassVar[bool] = False
    supports_sparse: ClassVar[bool] = False
    allows_nan: ClassVar[bool] = False
    self_nearest: ClassVar[bool] = True
    holds_gil: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The name in messages and reprs."""
        return type(self).__name__.lower()

    @property
    def lower_bound(self) -> LowerBoundNorm | None:
        """A norm that bounds the metric from below, if there is one."""
        return None

    def compute_tolerance(self, feature_count: int) -> float:
        """Return a bound on the relative rounding error of a distance."""
        return (feature_count + 16) * 2.0**-50

    def validate_rows(self, rows: Rows, first_row: int) -> None:
        """Raise ValueError if stored rows or queries are outside the metric's domain.

        `first_row` is the index of `rows[0]` in the user's input, for messages.
        """

    def transform_rows(self, rows: Rows) -> Rows:
        """Return stored rows or queries in the form that `measure` reads, leaving `rows` intact."""
        return rows

    def compute_row_scales(self, rows: Rows) -> Floats | None:
        """Return a multiplier for each transformed row, or None.

        Queries reach `measure` multiplied by theirs. Stored rows do not; see `Pair.row_scales`.
        """
        return None

    def raise_pending_error(self, distances: Floats) -> None:
        """Raise an error that compiled code could not raise while it computed `distances`."""


def split_into_chunks(rows: Array) -> list[slice]:
    """Return slices of dense `rows` that each fit in memory, since `rows` may be on disk."""
    return split_range(rows.shape[0], 1 + _CHUNK_VALUE_COUNT // rows.shape[1])


def compute_feature_min_max(rows: Array) -> tuple[Floats, Floats]:
    """Return each feature's minimum and maximum, ignoring NaN."""
    minima, maxima = np.full((2, rows.shape[1]), np.nan)
    for row_slice in split_into_chunks(rows):
        chunk = rows[row_slice]
        minima = np.fmin(minima, np.fmin.reduce(chunk))
        maxima = np.fmax(maxima, np.fmax.reduce(chunk))
    return minima, maxima


def validate_feature_parameter(values: ArrayLike, name: str, feature_count: int) -> Floats:
    """Convert the parameter `name` to one finite, non-negative float per feature."""
    array = np.array(values, np.float64)
    if array.shape != (feature_count,):
        raise ValueError(
            f"{name} must have one value for each of {feature_count} features; "
            f"got shape {array.shape}."
        )
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be finite and non-negative; got {array}.")
    return array
