"""Selection of the index class from an estimator's `algorithm`, `recall` and `device`."""

from collections.abc import Callable
from functools import partial

from scipy import sparse

from nearkin.indexes import BallTree, BruteForce, Index, KDTree
from nearkin.indexes.ann.config import check_recall
from nearkin.indexes.ann.named import HNSW, IVFPQ, LSH, LazyHNSW
from nearkin.indexes.gpu.index import DeviceIndex, check_device
from nearkin.indexes.precomputed import PrecomputedIndex
from nearkin.utils.arrays import Rows
from nearkin.utils.validation import check_choice, check_parameter, warn_caller

_EXACT_INDEXES: dict[str, type[Index]] = {
    "auto": Index,
    "brute": BruteForce,
    "kd_tree": KDTree,
    "ball_tree": BallTree,
}
APPROXIMATE_INDEXES: dict[str, Callable[..., Index]] = {"hnsw": HNSW, "ivfpq": IVFPQ, "lsh": LSH}
_ALGORITHMS = _EXACT_INDEXES | APPROXIMATE_INDEXES


def select_index_factory(
    rows: Rows, metric: object, algorithm: str, recall: float | None, device: str
) -> Callable[..., Index]:
    """Return a callable that takes the arguments of `Index`, and builds an index of `rows`."""
    check_choice("algorithm", algorithm, _ALGORITHMS)
    check_recall(recall)
    is_scan_allowed = algorithm in ("auto", "brute")
    if device != "cpu":  # exact search, which meets any `recall`
        check_device(device)
        check_parameter(is_scan_allowed, "algorithm", algorithm, "'auto' or 'brute' on a GPU")
        return partial(DeviceIndex, device=device)
    if algorithm in APPROXIMATE_INDEXES:
        return partial(APPROXIMATE_INDEXES[algorithm], recall=recall)
    if algorithm == "auto" and recall is not None:
        return partial(LazyHNSW, recall=recall)
    if metric == "precomputed":
        expected = "'auto' or 'brute' for precomputed distances"
        check_parameter(is_scan_allowed, "algorithm", algorithm, expected)
        return PrecomputedIndex
    if sparse.issparse(rows) and callable(metric):
        return PrecomputedIndex
    if sparse.issparse(rows) and not is_scan_allowed:
        warn_caller("cannot use tree with sparse input: using brute force")
        return BruteForce
    return _EXACT_INDEXES[algorithm]
