"""The float32 filter of a flat scan; see `kernels.float_scan`."""

import numpy as np

from nearkin.indexes.queries import Queries
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.compiler import has_host_feature
from nearkin.jit.simd import F32
from nearkin.kernels import float_scan, sparse_float_scan
from nearkin.kernels.result_handler import ResultHandler
from nearkin.kernels.tree_build import compile_column_microkernels
from nearkin.utils.arrays import Floats, SparseRows, divide_round_up


def _estimate_center(vectors: VectorStore) -> Floats:
    """Return each feature's median over three rows. Rounding errors grow with distance from it."""
    first, middle, last = vectors.get_points(slice(None, None, (vectors.row_count - 1) // 2))[:3]
    return np.minimum(np.maximum(first, middle), np.maximum(np.minimum(first, middle), last))


def _create_refiner(vectors: VectorStore, summand_count: int) -> float_scan.Refiner:
    return float_scan.Refiner(
        not vectors.lower_bound,
        float_scan.compute_relative_error(summand_count),
        compile_column_microkernels(F32).find_in_range,
        vectors.distance_computer.compile_distance_microkernel(gather=True),
    )


class FloatScanner:
    """Scans at least five dense rows under a metric for which `is_dot_product_metric` holds."""

    def __init__(self, vectors: VectorStore) -> None:
        self._vectors = vectors
        lower_bound = vectors.lower_bound
        self._center = _estimate_center(vectors) if lower_bound else np.zeros(vectors.feature_count)
        self._axis_scales = None
        if lower_bound and lower_bound.norm.scales is not None:
            self._axis_scales = vectors.get_axis_scales()
        addresses = (
            0 if array is None else array.ctypes.data
            for array in (vectors.row_scales, self._center, self._axis_scales)
        )
        has_axis_scales = self._axis_scales is not None
        panel_size = 32 if has_host_feature("avx512f") else 16
        self._filter = float_scan.FloatFilter(
            np.array([vectors.rows.ctypes.data, *vectors.rows.shape, *addresses], np.int64),
            panel_size,
            float_scan.compile_pack_microkernel(
                vectors.rows.dtype, panel_size, vectors.row_scales is not None, has_axis_scales
            ),
            float_scan.compile_encode_microkernel(has_axis_scales),
            float_scan.compile_multiply_microkernel(panel_size),
        )
        self._refiner = _create_refiner(vectors, vectors.feature_count)

    def scan(self, queries: Queries, start: int, stop: int, result_handler: ResultHandler) -> None:
        """Add every row of `start:stop` that may be a neighbor to `result_handler`."""
        tile_size = float_scan.TILE_QUERIES
        group_count = divide_round_up(queries.count, float_scan.MAX_GROUP_QUERIES)
        group_size = tile_size * divide_round_up(queries.count, tile_size * group_count)
        chunk_size = min(
            self._vectors.feature_count + float_scan.MIN_FEATURES, float_scan.MAX_CHUNK_FEATURES
        )
        float_scan.scan_float32(
            self._filter,
            self._refiner,
            self._vectors.kernel_view,
            queries.records,
            start,
            stop,
            np.empty(16 + (self._filter.panel_size + group_size) * chunk_size, np.float32),
            np.empty((group_size + tile_size, float_scan.PRODUCT_STRIDE), np.float32),
            result_handler,
        )


class SparseFloatScanner:
    """Scans sparse rows under such a metric, if it has no weights."""

    def __init__(self, vectors: VectorStore) -> None:
        self._vectors = vectors
        rows: SparseRows = vectors.rows
        self._arrays = (
            rows.data,
            rows.indices.astype(np.int32, copy=False),
            rows.indptr.astype(np.int64, copy=False),
            vectors.row_scales,
        )
        addresses = [0 if array is None else array.ctypes.data for array in self._arrays]
        self._layout = np.array(addresses, np.int64)
        self._microkernel = sparse_float_scan.compile_multiply_microkernel(
            rows.dtype, vectors.row_scales is not None
        )
        self._refiner = _create_refiner(vectors, summand_count=0)

    def scan(self, queries: Queries, start: int, stop: int, result_handler: ResultHandler) -> None:
        """Add every row of `start:stop` that may be a neighbor to `result_handler`."""
        rows: SparseRows = queries.rows
        sparse_float_scan.scan_sparse_rows(
            self._microkernel,
            self._layout,
            self._refiner,
            self._vectors.kernel_view,
            queries.records,
            (rows.indptr.astype(np.int64), queries.columns, rows.data),
            start,
            stop,
            np.zeros(self._vectors.feature_count),
            result_handler,
        )
