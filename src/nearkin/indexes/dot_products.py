"""The metrics that matrix products, rotations and byte codes can stand in for."""

from nearkin.metrics import Metric
from nearkin.metrics.angular import InnerProduct


def is_dot_product_metric(metric: Metric) -> bool:
    """Whether the metric has Euclidean geometry, or is the inner product."""
    return metric.lower_bound.norm.p == 2 if metric.lower_bound else type(metric) is InnerProduct
