"""Distances that the user supplies, as a function or as a matrix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nearkin.jit.simd import F64, I64, Lanes, call_address, concatenate, make_constant
from nearkin.kernels.callbacks import FAILED_DISTANCE, Callback, emit_python_distances, is_compiled
from nearkin.kernels.pairs import Pair
from nearkin.metrics.base import Metric
from nearkin.utils.arrays import Floats, Rows


@dataclass(frozen=True, eq=False)
class CallableMetric(Metric):
    """A Numba-compiled `function(a, b)` of two float64 rows."""

    callback: Callback
    address: Any = field(init=False)
    """The callback's address as a float, which makes it a run-time parameter."""

    triangle = True  # only matters if the user asks for a ball tree
    is_reduction = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "address", float(self.callback.address))  # exact below 2**53

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.callback,)

    @property
    def name(self) -> str:
        return getattr(self.callback.function, "__name__", "callable")

    def compute_tolerance(self, feature_count: int) -> float:
        return 1e-6  # the function may compute in float32

    def transform_rows(self, rows: Rows) -> Rows:
        return np.ascontiguousarray(rows, np.float64) if isinstance(rows, np.ndarray) else rows

    def measure(self, pair: Pair) -> Lanes:
        function = self.address.astype(I64)

        def call_function(row_index: Lanes) -> Lanes:
            row = pair.values + row_index * pair.feature_count
            return call_address(function, F64, pair.query.address, row.address, pair.feature_count)

        return concatenate([call_function(row_index) for row_index in pair.row_indices])

    def raise_pending_error(self, distances: Floats) -> None:
        self.callback.raise_pending_error()
        if (distances == FAILED_DISTANCE).any():
            raise ValueError(
                f"The metric {self.name!r} raised an error or returned NaN for a pair of rows."
            )


class InterpretedCallableMetric(CallableMetric):
    """A `function(a, b)` that the Python interpreter runs."""

    holds_gil = True

    def measure(self, pair: Pair) -> Lanes:
        rows = [pair.values + row_index * pair.feature_count for row_index in pair.row_indices]
        return emit_python_distances(self.address.astype(I64), pair.query, rows, pair.feature_count)


def wrap_callable(function: Callable[..., float], parameters: Mapping[str, Any]) -> CallableMetric:
    """Return the metric `function(a, b, **parameters)`."""
    metric_class = CallableMetric if is_compiled(function) else InterpretedCallableMetric
    return metric_class(Callback(function, parameters))


@dataclass(frozen=True, eq=False)
class Precomputed(Metric):
    """Each query is a row of distances. An absent entry of a sparse row is not a neighbor."""

    supports_sparse = True
    self_nearest = False
    is_reduction = False

    def validate_rows(self, rows: Rows, first_row: int) -> None:
        if rows.min() < 0:
            raise ValueError("Negative values in data passed as precomputed distances.")

    def measure(self, pair: Pair) -> Lanes:
        return concatenate([make_constant(np.nan, F64) for _ in pair.row_indices])
