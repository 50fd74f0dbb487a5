"""The public approximate indexes."""

from typing import Any

from nearkin.indexes.ann.config import ANNConfig
from nearkin.indexes.ann.graph import HNSWParams
from nearkin.indexes.ann.index import ApproximateIndex
from nearkin.indexes.ann.partitioning import IVFPQParams, LSHParams
from nearkin.indexes.base import MetricLike
from nearkin.utils.arrays import MatrixLike
from nearkin.utils.state import set_module


@set_module("nearkin")
class HNSW(ApproximateIndex):
    """Approximate search in a layered proximity graph: the fastest queries.

    Parameters
    ----------
    X : array-like of shape (n_rows, n_features)
        The rows to search. They are copied, and get the ids 0 to n_rows - 1.
    metric : {"euclidean", "cosine", "correlation", "manhattan", "inner_product"}
        Or another of `valid_metrics`. By default "euclidean".
    recall : float in (0, 1], optional
        The fraction of the true neighbors to find, by default 0.95. The first search calibrates
        the index for every k.
    breadth : int, optional
        A fixed `ef_search`, in place of `recall`: the number of candidates that a search keeps.
    build_breadth : int, default=80
        `ef_construction`: the number of candidates for each row's edges. Below 10,000 rows, three
        fifths as many are used.
    lean : bool, default=False
        Whether to store 23 edges per row without their neighbor codes, instead of 32 with them.
        That takes less than half the memory, and queries are a little slower.
    random_state : int, default=0
        The same seed and rows give the same index, with any number of threads.
    **options
        `n_jobs` and the metric's parameters, as for `Index`.

    References
    ----------
    Malkov and Yashunin, "Efficient and robust approximate nearest neighbor search using
    hierarchical navigable small world graphs", TPAMI 2020.

    Gou, Gao, Xu and Long, "SymphonyQG", SIGMOD 2025.

    Examples
    --------
    >>> import numpy as np, nearkin as nk
    >>> rows = np.random.default_rng(0).normal(size=(2000, 8))
    >>> distances, ids = nk.HNSW(rows, recall=0.99).query(rows[:2], k=5)
    >>> ids[:, 0]
    array([0, 1])
    """

    algorithm = "hnsw"
    _BUILD_PARAMS_TYPE = HNSWParams
    _FOREIGN_KEYWORDS = {  # noqa: RUF012
        **dict.fromkeys(["efconstruction", "expansionadd"], "build_breadth"),
        **dict.fromkeys(["m", "connectivity"], "lean (23 edges per row instead of 32)"),
    }

    def __init__(
        self,
        X: MatrixLike,
        metric: MetricLike = "euclidean",
        *,
        recall: float | None = None,
        breadth: int | None = None,
        build_breadth: int = 80,
        lean: bool = False,
        random_state: int = 0,
        **options: Any,
    ) -> None:
        params = HNSWParams.from_arguments(build_breadth, lean)
        config = ANNConfig.from_arguments(params, recall, breadth, True, random_state)
        super().__init__(X, metric, config, options)


class LazyHNSW(HNSW):
    """`algorithm="auto"` with a recall: exact until the queries would have amortized a graph."""

    algorithm = "auto"
    _IS_LAZY = True
    _SUPPORTS_DISK_ROWS = True  # they stay exact, since a graph needs its rows in memory


@set_module("nearkin")
class IVFPQ(ApproximateIndex):
    """Approximate search in k-means inverted lists of 4-bit product codes: the least memory.

    Parameters
    ----------
    X : array-like or DiskRows of shape (n_rows, n_features)
        The rows to search. With `DiskRows`, only their codes are in memory.
    metric : {"euclidean", "cosine", "correlation", "manhattan", "inner_product"}
        Or another of `valid_metrics`. By default "euclidean".
    recall : float in (0, 1], optional
        The fraction of the true neighbors to find, by default 0.95.
    breadth : int, optional
        A fixed `n_probes`, in place of `recall`: the number of lists that a search scans.
    n_lists : int, optional
        By default, twice the square root of the number of rows.
    bits : {0.5, 1, 2, 4}, default=2
        The code size per encoded coordinate.
    anisotropy : float, default=6.0
        The weight of the quantization error parallel to a row's residual, which is the part that
        reorders near rows. 1 is plain product quantization.
    rerank : bool, default=True
        With False, no row is read: distances are estimates, and the codes limit the recall.
    random_state : int, default=0
        The same seed and rows give the same index, with any number of threads.
    **options
        `n_jobs` and the metric's parameters, as for `Index`.

    References
    ----------
    Jégou, Douze and Schmid, "Product quantization for nearest neighbor search", TPAMI 2011.

    Guo et al., "Accelerating large-scale inference with anisotropic vector quantization", ICML
    2020.

    Examples
    --------
    >>> import numpy as np, nearkin as nk
    >>> rows = np.random.default_rng(0).normal(size=(2000, 8))
    >>> nk.IVFPQ(rows).query(rows[:2], k=5)[1][:, 0]
    array([0, 1])
    """

    algorithm = "ivfpq"
    _BUILD_PARAMS_TYPE = IVFPQParams
    _FOREIGN_KEYWORDS = {  # noqa: RUF012
        **dict.fromkeys(["nlist", "numleaves", "nclusters"], "n_lists"),
        **dict.fromkeys(["m", "nbits", "pqdim", "pqbits"], "bits"),
    }
    _SUPPORTS_DISK_ROWS = True

    def __init__(
        self,
        X: MatrixLike,
        metric: MetricLike = "euclidean",
        *,
        recall: float | None = None,
        breadth: int | None = None,
        n_lists: int | None = None,
        bits: float = 2,
        anisotropy: float = 6.0,
        rerank: bool = True,
        random_state: int = 0,
        **options: Any,
    ) -> None:
        params = IVFPQParams.from_arguments(n_lists, bits, anisotropy)
        config = ANNConfig.from_arguments(params, recall, breadth, rerank, random_state)
        super().__init__(X, metric, config, options)


@set_module("nearkin")
class LSH(ApproximateIndex):
    """Approximate search by multi-probe locality-sensitive hashing, which needs no training.

    Buckets come from random hyperplanes or, for Euclidean distance, from p-stable projections.
    Within them, rows are ranked by one sign bit per feature. With a fixed `breadth` it has the
    fastest build; `IVFPQ` and `HNSW` have faster queries.

    Parameters
    ----------
    X : array-like or DiskRows of shape (n_rows, n_features)
        The rows to search. With `DiskRows`, only their codes are in memory.
    metric : {"euclidean", "cosine", "correlation", "manhattan", "inner_product"}
        Or another of `valid_metrics`. By default "euclidean".
    recall : float in (0, 1], optional
        The fraction of the true neighbors to find, by default 0.95.
    breadth : int, optional
        A fixed `n_probes`, in place of `recall`: the number of buckets that a search scans.
    n_hashes : int, optional
        The number of projections per bucket, at most 16. By default, enough for about 200 rows in
        each bucket.
    random_state : int, default=0
        The same seed and rows give the same index, with any number of threads.
    **options
        `n_jobs` and the metric's parameters, as for `Index`.

    References
    ----------
    Lv, Josephson, Wang, Charikar and Li, "Multi-probe LSH", VLDB 2007.

    Examples
    --------
    >>> import numpy as np, nearkin as nk
    >>> rows = np.random.default_rng(0).normal(size=(2000, 8))
    >>> nk.LSH(rows, "cosine").query(rows[:2], k=5)[1][:, 0]
    array([0, 1])
    """

    algorithm = "lsh"
    _BUILD_PARAMS_TYPE = LSHParams
    _FOREIGN_KEYWORDS = dict.fromkeys(["nbits", "numbits", "hashsize"], "n_hashes")
    _SUPPORTS_DISK_ROWS = True

    def __init__(
        self,
        X: MatrixLike,
        metric: MetricLike = "euclidean",
        *,
        recall: float | None = None,
        breadth: int | None = None,
        n_hashes: int | None = None,
        random_state: int = 0,
        **options: Any,
    ) -> None:
        params = LSHParams.from_arguments(n_hashes)
        config = ANNConfig.from_arguments(params, recall, breadth, True, random_state)
        super().__init__(X, metric, config, options)
