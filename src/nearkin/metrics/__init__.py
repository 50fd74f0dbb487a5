"""Distance metrics, and their names.

To define a metric, subclass `Metric`; its docstring has an example. To make it a built-in:

1. Define it in a module of this package, and add its name to `registry`. A metric with parameters
   also needs a factory there, which validates them, such as `create_gower`.
2. Add the name that model files use, and any parameters, to `serialization`.
3. Add its formula to `tests/oracle.py`, which has every searcher tested with it, and add a row to
   `docs/metrics.md`.

If one feature costs much more or less than a few arithmetic operations, also list the metric in
`nearkin.indexes.planner.cost_model.METRIC_FEATURE_NS`.
"""

from nearkin.jit.simd import Lanes, maximum, minimum, sqrt, where
from nearkin.kernels.pairs import Pair
from nearkin.metrics.base import Metric
from nearkin.metrics.registry import METRIC_NAMES, resolve_metric

__all__ = [
    "METRIC_NAMES",
    "Lanes",
    "Metric",
    "Pair",
    "maximum",
    "minimum",
    "resolve_metric",
    "sqrt",
    "where",
]
