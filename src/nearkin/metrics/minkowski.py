"""The Minkowski family: norms of the difference of two rows, with optional per-feature scales."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from nearkin.jit.simd import F32, F64, I32, Lanes, emit_if, maximum, minimum, sqrt, where
from nearkin.kernels.pairs import Pair
from nearkin.metrics.base import LowerBoundNorm, Metric, validate_feature_parameter
from nearkin.utils.arrays import Floats, Rows

_MAX_UNROLLED_POWER = 8


def guard_float_range(
    power_sum: Lanes, distance: Lanes, compute_rescaled: Callable[[], Lanes]
) -> Lanes:
    """Return `distance`, or `compute_rescaled()` where `power_sum` is near a float64 limit."""
    is_in_range = (power_sum > 1e-280) & (power_sum < 1e300)
    return emit_if(
        (~is_in_range).any(),
        lambda: [where(is_in_range, distance, compute_rescaled())],
        lambda: [distance],
    )[0]


def _bound_power_below(base: Lanes, exponent: Lanes) -> Lanes:
    """Return a lower bound on `base ** exponent`, using a float32's bits as its logarithm.

    See Schraudolph, "A Fast, Compact Approximation of the Exponential Function" (1999).
    """
    base = base.astype(F32)
    bits = base.view(I32)
    mantissa = (bits & 0x7FFFFF).astype(F32) * 2.0**-23
    # A quadratic term brings the linear interpolation between powers of two within 0.008 of log2.
    logarithm = (bits - 0x3F800000).astype(F32) * 2.0**-23 + mantissa * (1 - mantissa) * 0.3466
    biased_exponent = minimum(maximum((logarithm - 0.008) * exponent.astype(F32) + 127, 1), 253)
    power_bits = (biased_exponent * 2.0**23).astype(I32)
    fraction = (power_bits & 0x7FFFFF).astype(F32) * 2.0**-23
    power = (power_bits - (fraction * (1 - fraction) * (0.3466 * 2**23)).astype(I32)).view(F32)
    return where(base > 1e-37, power * 0.99, 0.0).astype(F64)


@dataclass(frozen=True, eq=False)
class Minkowski(Metric):
    """`sum(|(a - b) * scales| ** p) ** (1 / p)`."""

    p: Any
    """An int compiles to multiplications. A float is a run-time parameter and uses `pow`."""
    scales: Floats | None = None

    supports_sparse = True
    is_expensive: ClassVar[bool] = True

    @property
    def lower_bound(self) -> LowerBoundNorm:
        return LowerBoundNorm(self)

    def compute_tolerance(self, feature_count: int) -> float:
        # A p-th root amplifies the errors of its sum and of 1 / p.
        amplification = 1024 / min(self.p, 1) if self.is_expensive else 1
        return super().compute_tolerance(feature_count) * amplification

    def reduce_differences(
        self, reduce: Callable[..., Lanes], term: Callable[..., Lanes], *arguments: Any
    ) -> Lanes:
        """Apply `reduce` (`pair.sum` or `pair.max`) to `term((a - b) * scale, *arguments)`."""
        if self.scales is None:
            return reduce(lambda a, b, *values: term(a - b, *values), *arguments)
        return reduce(
            lambda a, b, scale, *values: term((a - b) * scale, *values), self.scales, *arguments
        )

    def measure(self, pair: Pair) -> Lanes:
        def compute_rescaled() -> Lanes:
            unit = minimum(maximum(self.reduce_differences(pair.max, abs), 5e-324), 1e308)
            power_sum = self.reduce_differences(
                pair.sum, lambda difference, unit: (abs(difference) / unit) ** self.p, unit
            )
            return unit * power_sum ** (1 / self.p)

        power_sum = self.reduce_differences(pair.sum, lambda difference: abs(difference) ** self.p)
        return guard_float_range(power_sum, power_sum ** (1 / self.p), compute_rescaled)

    def may_be_within(self, pair: Pair, threshold: Lanes) -> Lanes:
        if not self.is_expensive:
            return super().may_be_within(pair, threshold)

        def compute_term(difference: Lanes, inverse_threshold: Lanes) -> Lanes:
            ratio = abs(difference) * inverse_threshold
            return ratio**self.p if isinstance(self.p, int) else _bound_power_below(ratio, self.p)

        inverse_threshold = (1 - 1e-9) / maximum(threshold, 1e-300)
        return ~(self.reduce_differences(pair.sum, compute_term, inverse_threshold) > 1 + 1e-9)


@dataclass(frozen=True, eq=False)
class Euclidean(Minkowski):
    p: Any = 2
    is_expensive = False
    max_unrolled_features = 8

    def sum_squares(self, pair: Pair) -> Lanes:
        return self.reduce_differences(pair.sum, lambda difference: difference * difference)

    def measure(self, pair: Pair) -> Lanes:
        def compute_rescaled() -> Lanes:
            scale = where(total < 1, 2.0**600, 2.0**-600)  # a power of two preserves ties
            scaled_total = self.reduce_differences(
                pair.sum, lambda difference, scale: (difference * scale) ** 2, scale
            )
            return sqrt(scaled_total) / scale

        total = self.sum_squares(pair)
        return guard_float_range(total, sqrt(total), compute_rescaled)

    def may_be_within(self, pair: Pair, threshold: Lanes) -> Lanes:
        return self.sum_squares(pair) <= threshold * threshold + 1e-300


@dataclass(frozen=True, eq=False)
class Manhattan(Minkowski):
    p: Any = 1
    is_expensive = False
    max_unrolled_features = 8

    def measure(self, pair: Pair) -> Lanes:
        return self.reduce_differences(pair.sum, abs)


@dataclass(frozen=True, eq=False)
class Chebyshev(Minkowski):
    p: Any = np.inf
    is_expensive = False

    def measure(self, pair: Pair) -> Lanes:
        return self.reduce_differences(pair.max, abs)


@dataclass(frozen=True, eq=False)
class SquaredEuclidean(Metric):
    supports_sparse = True

    @property
    def name(self) -> str:
        return "sqeuclidean"

    @property
    def lower_bound(self) -> LowerBoundNorm:
        return LowerBoundNorm(Euclidean(), squared_norm_divisor=1.0)

    def measure(self, pair: Pair) -> Lanes:
        return Euclidean().sum_squares(pair)


_SPECIALIZATIONS: dict[float, type[Euclidean | Manhattan | Chebyshev]] = {
    1: Manhattan,
    2: Euclidean,
    np.inf: Chebyshev,
}


def create_minkowski(rows: Rows, p: float = 2, w: ArrayLike | None = None) -> Minkowski:
    """Return the fastest implementation of `sum(w * |a - b| ** p) ** (1 / p)`."""
    if isinstance(p, bool) or not isinstance(p, Real) or not p > 0:
        raise ValueError(f"p must be a number greater than 0; got {p!r}.")
    scales = None
    if w is not None:
        weights = validate_feature_parameter(w, "w", rows.shape[1])
        with np.errstate(over="ignore"):
            roots = np.where(weights > 0, weights ** (1 / p), 0)
        scales = validate_feature_parameter(roots, "w ** (1 / p)", rows.shape[1])
    if p in _SPECIALIZATIONS:
        return _SPECIALIZATIONS[p](scales=scales)
    is_unrolled = p <= _MAX_UNROLLED_POWER and p == int(p)
    return Minkowski(int(p) if is_unrolled else float(p), scales)
