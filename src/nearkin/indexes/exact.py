"""The exact indexes with a fixed algorithm: a scan, a KD-tree or a ball tree."""

from typing import ClassVar

from scipy import sparse

from nearkin.indexes.base import Index
from nearkin.indexes.params import ExactAlgorithm
from nearkin.indexes.tree import TreeIndex
from nearkin.metrics import METRIC_NAMES, Metric
from nearkin.utils.arrays import Rows
from nearkin.utils.state import set_module


def _create_tree_error(index: Index, metric: Metric, rows: Rows) -> ValueError:
    class_name = type(index).__name__
    if sparse.issparse(rows):
        return ValueError(
            f"{class_name} cannot hold sparse rows. Use BruteForce (algorithm='brute')."
        )
    condition = " with p < 1" if metric.name == "minkowski" else ""
    alternative = "BallTree (algorithm='ball_tree') or " if metric.triangle else ""
    return ValueError(
        f"{class_name} (algorithm={index.algorithm!r}) cannot serve the metric "
        f"{metric.name!r}{condition}. Use {alternative}BruteForce (algorithm='brute')."
    )


@set_module("nearkin")
class BruteForce(Index):
    """Exact search by a SIMD scan, for every metric and for sparse rows.

    Where that is faster, quantized codes filter the rows before exact distances refine them.
    The parameters and methods are those of `nearkin.indexes.Index`.

    Examples
    --------
    >>> import nearkin as nk
    >>> index = nk.BruteForce([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> index.query([[0.0, 0.0]], k=2)
    (array([[0., 5.]]), array([[0, 1]]))
    """

    algorithm = "brute"

    def _select_algorithm(self, metric: Metric, rows: Rows) -> ExactAlgorithm:
        super()._select_algorithm(metric, rows)
        return "brute"


@set_module("nearkin")
class KDTree(TreeIndex):
    """Exact search in a KD-tree, for dense rows and metrics that a norm bounds from below.

    It is fastest with few features.
    The parameters and methods are those of `nearkin.indexes.Index`, with `kernel_density` and
    `two_point_correlation`. `sample_weight`, of shape (n_rows,), weights the rows in a density.

    References
    ----------
    Friedman, Bentley and Finkel (1977), "An Algorithm for Finding Best Matches in Logarithmic
    Expected Time".

    Examples
    --------
    >>> import nearkin as nk
    >>> index = nk.KDTree([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> index.query([[0.0, 0.0]], k=2)
    (array([[0., 5.]]), array([[0, 1]]))
    """

    algorithm = "kd_tree"
    valid_metrics: ClassVar[list[str]] = sorted(
        [
            "chebyshev",
            "cityblock",
            "correlation",
            "cosine",
            "euclidean",
            "haversine",
            "infinity",
            "l1",
            "l2",
            "mahalanobis",
            "manhattan",
            "minkowski",
            "p",
            "seuclidean",
            "sqeuclidean",
        ]
    )

    def _select_algorithm(self, metric: Metric, rows: Rows) -> ExactAlgorithm:
        if sparse.issparse(rows) or not metric.lower_bound:
            raise _create_tree_error(self, metric, rows)
        return "kd_tree"


@set_module("nearkin")
class BallTree(TreeIndex):
    """Exact search in a ball tree, for dense rows and metrics with the triangle inequality.

    It also takes a function of two rows, if that is a true metric.
    The parameters and methods are those of `KDTree`.

    References
    ----------
    Omohundro (1989), "Five Balltree Construction Algorithms".

    Examples
    --------
    >>> import nearkin as nk
    >>> index = nk.BallTree([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> index.query([[0.0, 0.0]], k=2)
    (array([[0., 5.]]), array([[0, 1]]))
    """

    algorithm = "ball_tree"
    valid_metrics: ClassVar[list[str]] = sorted(
        METRIC_NAMES - {"gower", "inner_product", "nan_euclidean", "precomputed", "yule"}
    )

    def _select_algorithm(self, metric: Metric, rows: Rows) -> ExactAlgorithm:
        if not sparse.issparse(rows):
            bound = metric.lower_bound
            has_triangle_inequality = bound.norm.p >= 1 if bound else metric.triangle
            if has_triangle_inequality:
                return "ball_tree"
            # scikit-learn accepts these two, and misses neighbors by pruning them as metrics.
            if metric.name in ("braycurtis", "dice"):
                return "brute"
        raise _create_tree_error(self, metric, rows)
