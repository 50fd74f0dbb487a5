"""The base class of scans whose codes are the stored bytes.

A batch transposes them into code blocks (`kernels.block_loading`). One or two queries read them as
they are (`kernels.row_major_microkernels`).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition
from nearkin.indexes.searchers.quantized_scan import BlockScan
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels import block_loading
from nearkin.kernels.block_loading import HEADER_SIZE, TILE_BYTES, compile_loading_scan
from nearkin.kernels.integer_simd import VECTOR_BYTES
from nearkin.kernels.microkernel import MicroKernel
from nearkin.kernels.quantized_scan import ScanParams
from nearkin.kernels.result_handler import ResultHandler
from nearkin.kernels.row_major_microkernels import RowMajorKernel
from nearkin.utils.arrays import Array, Floats, Ints, allocate_aligned

_L1_CACHE_BYTES = 2**13  # of blocks that a single query reads once
_MAX_ROW_MAJOR_QUERIES = 2
_MAX_BLOCK_SIZE = 64  # a multiple of every microkernel's

type QueryEncoder = Callable[[Floats, Array, Floats], None]
"""See `BlockScan.encode_queries`."""


class _PaddedRows:
    """Blocks are read whole, in whole vectors, so the last ones are read from a padded copy."""

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self.address: int = rows.ctypes.data
        block_bytes = _MAX_BLOCK_SIZE * rows.shape[1]
        self.tail_start = max(rows.size - VECTOR_BYTES, 0) // block_bytes * _MAX_BLOCK_SIZE
        self._tail = np.pad(rows[self.tail_start :].ravel(), (0, block_bytes + VECTOR_BYTES))
        self.tail_origin: int = self._tail.ctypes.data - self.tail_start * rows.shape[1]
        """Where the first row would be, if the copy had all rows."""

    def get_block_addresses(self, first_rows: Ints) -> Ints:
        """Return the address of each block, and a further one for the last block to prefetch."""
        first_rows = np.append(first_rows, 0)
        origins = np.where(first_rows < self.tail_start, self.address, self.tail_origin)
        return origins + first_rows * self._rows.shape[1]


class _RowMajorScan(BlockScan):
    """Shares the rows and the row terms of an `InPlaceScan`."""

    def __init__(
        self, scan: InPlaceScan, microkernel: RowMajorKernel, encoder: QueryEncoder
    ) -> None:
        row_bytes = scan.vectors.feature_count
        super().__init__(scan.vectors, microkernel, row_bytes)
        self.distance_scale = scan.distance_scale
        self.query_code_size = row_bytes + -row_bytes % VECTOR_BYTES + 4
        self._encoder = encoder
        self._padded_rows = scan.padded_rows
        self._row_terms = scan.row_terms
        addresses = self._padded_rows.get_block_addresses(self._first_rows)
        self._blocks = np.column_stack([addresses, np.full_like(addresses, row_bytes)])
        self._layout = self._create_layout(self._blocks.ctypes.data, self._row_terms.ctypes.data)

    def encode_queries(self, queries: Floats, codes: Array, coefficients: Floats) -> None:
        self._encoder(queries, codes, coefficients)


class InPlaceScan(BlockScan):
    """Keeps no codes, only two float32 terms for each row, which are zero by default.

    Parameters
    ----------
    positions : int32 array, optional
        The order of the rows, which `row_offsets` splits into runs; see `BlockScan`.
    """

    _row_major_scan: _RowMajorScan | None = None

    def __init__(
        self,
        vectors: VectorStore,
        microkernel: MicroKernel,
        encoded_feature_count: int,
        row_offsets: Ints | None = None,
        positions: Array | None = None,
    ) -> None:
        super().__init__(vectors, microkernel, encoded_feature_count, row_offsets)
        self.padded_rows = _PaddedRows(vectors.rows)
        if positions is None:
            self._row_addresses = self.padded_rows.get_block_addresses(self._first_rows)
        else:
            self.positions = np.pad(positions, (0, microkernel.block_size))
            offsets = positions.itemsize * np.append(self._first_rows, 0)
            self._row_addresses = self.positions.ctypes.data + offsets
        # The further block lets a row-major scan with larger blocks load terms that it ignores.
        self.row_terms = np.zeros(
            (len(self._first_rows) + 1, 2, microkernel.block_size), np.float32
        )
        self._layout = self._create_layout(0, self.row_terms.ctypes.data)
        self._loading_scan = compile_loading_scan(microkernel, gather=positions is not None)

    def _enable_row_major_scan(self, microkernel: RowMajorKernel, encoder: QueryEncoder) -> None:
        """Use `microkernel` for very few queries. Row terms require the same block size."""
        self._row_major_scan = _RowMajorScan(self, microkernel, encoder)

    def bind(
        self, result_handler: ResultHandler, partition: Partition = (0, 1)
    ) -> Callable[[Queries], None]:
        if self._row_major_scan and len(result_handler.thresholds) <= _MAX_ROW_MAJOR_QUERIES:
            return self._row_major_scan.bind(result_handler, partition)
        return super().bind(result_handler, partition)

    def get_scan_params(self, group_size: int) -> ScanParams:
        """Return parameters for one thread. Their layout includes the buffer of code blocks."""
        params = super().get_scan_params(group_size)
        step_bytes = self.microkernel.bytes_per_step
        block_bytes = self.step_count * step_bytes
        block_count = params.cached_block_count
        if group_size == 1:
            block_count = 1 + _L1_CACHE_BYTES // block_bytes
        buffer_bytes = block_count * block_bytes + 2 * TILE_BYTES * step_bytes
        scan_layout = slice(HEADER_SIZE, HEADER_SIZE + len(params.layout))
        buffer_start = scan_layout.stop + -scan_layout.stop % 8
        layout = allocate_aligned((buffer_start + buffer_bytes // 8,), np.int64)
        layout[:HEADER_SIZE] = 0
        layout[block_loading.BLOCK_SCAN] = params.scan_microkernel
        layout[block_loading.ROW_ADDRESSES] = self._row_addresses.ctypes.data
        layout[block_loading.ROW_BYTES] = self.vectors.feature_count
        layout[block_loading.BLOCK_BYTES] = block_bytes
        layout[block_loading.BUFFER] = layout[buffer_start:].ctypes.data
        layout[block_loading.ROWS] = self.padded_rows.address
        layout[block_loading.TAIL_START] = self.padded_rows.tail_start
        layout[block_loading.TAIL_ORIGIN] = self.padded_rows.tail_origin
        layout[scan_layout] = params.layout
        return params._replace(
            scan_microkernel=self._loading_scan, layout=layout, cached_block_count=block_count
        )
