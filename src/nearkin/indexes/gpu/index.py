"""Exact search in which a GPU generates candidates, and the CPU refines them."""

import re
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from nearkin.indexes.base import Index
from nearkin.indexes.dot_products import is_dot_product_metric
from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.params import IndexConfig, SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Searcher
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.refine import Candidates, refine_candidates
from nearkin.kernels.result_handler import ResultHandler
from nearkin.metrics import Metric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Floats, Ints, Rows
from nearkin.utils.parallel import get_writer_lock, split_range
from nearkin.utils.state import StateDict
from nearkin.utils.validation import check_parameter

if TYPE_CHECKING:
    from nearkin.indexes.gpu.candidates import DeviceScan
    from nearkin.indexes.gpu.device import TorchDevice

_EXTRA_CANDIDATES = 16
_RETRY_RATIO = 8  # of the candidate counts, for queries that the first list did not verify
_MAX_BATCH_CANDIDATES = 2**21


def check_device(device: Any) -> str:
    is_valid = isinstance(device, str) and re.fullmatch(r"cpu|torch:cpu|cuda(:[0-9]+)?", device)
    check_parameter(is_valid, "device", device, "'cpu', 'cuda', 'cuda:N' or 'torch:cpu'")
    return str(device)


def _open_device(device: str) -> TorchDevice:
    from nearkin.indexes.gpu.device import TorchDevice  # PyTorch is optional, and slow to import

    return TorchDevice(device)


class _IndexedQueries(Queries):
    """Queries that keep their indices in the batch."""

    def __init__(self, rows: Floats, batch_indices: Ints) -> None:
        super().__init__(rows)
        self.batch_indices = batch_indices

    def get_range(self, start: int, stop: int) -> Queries:
        return _IndexedQueries(self.rows[start:stop], self.batch_indices[start:stop])

    def take(self, positions: Ints) -> Queries:
        return _IndexedQueries(self.rows[positions], self.batch_indices[positions])


class _RefiningSearcher(Searcher):
    """Refines the candidates of one batch, and records which queries they verify."""

    name = "device"
    is_divisible = False

    def __init__(self, vectors: VectorStore, candidates: Candidates) -> None:
        self.vectors = vectors
        self._candidates = candidates
        self._compute_distances = vectors.distance_computer.compile_distance_microkernel(
            gather=True
        )
        self.is_verified = np.zeros(len(candidates.sizes), np.bool_)

    def search(
        self, queries: Queries, partition: tuple[int, int], result_handler: ResultHandler
    ) -> None:
        assert isinstance(queries, _IndexedQueries)
        refine_candidates(
            self.vectors.kernel_view,
            self._compute_distances,
            queries.records,
            queries.batch_indices,
            self._candidates,
            result_handler,
            self.is_verified,
        )

    def compute_query_cost(self, search_stats: Floats) -> float:
        return float(
            self._candidates.positions.shape[1]
            * (cost_model.GPU_CANDIDATE_NS + self.vectors.row_cost)
        )


class DeviceSegment(Segment):
    """Searches on the CPU the queries that the device cannot verify."""

    def __init__(self, vectors: VectorStore, config: IndexConfig, device: str) -> None:
        super().__init__(vectors, config, 1)
        self._device = device
        self._original_vectors = vectors  # `self.vectors` may come to be in another order
        self._scan: DeviceScan | None = None
        self._is_initialized = False

    def _get_scan(self) -> DeviceScan | None:
        with get_writer_lock(self):
            if not self._is_initialized:
                try:
                    torch_device = _open_device(self._device)
                except (ImportError, RuntimeError) as error:
                    # Fitting found the device, so the model has moved to another machine since.
                    warnings.warn(f"Searching on the CPU instead. {error}", stacklevel=2)
                else:
                    from nearkin.indexes.gpu.candidates import DeviceScan

                    scan = DeviceScan(self._original_vectors, torch_device)
                    self._scan = scan if scan.is_usable else None
                self._is_initialized = True
        return self._scan

    def search(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Neighbors:
        candidate_count = (
            params.result_count + params.result_count // (2 if params.k else 1) + _EXTRA_CANDIDATES
        )
        return self._search(
            queries, params, [candidate_count, _RETRY_RATIO * candidate_count], n_jobs
        )

    def _search(
        self,
        queries: Queries,
        params: SearchParams,
        candidate_counts: list[int],
        n_jobs: int | None,
    ) -> Neighbors:
        """Try each candidate count in turn on the unverified queries, and then the CPU."""
        if (
            not candidate_counts
            or candidate_counts[0] >= self._original_vectors.row_count
            or not (scan := self._get_scan())
        ):
            return super().search(queries, params, queries.count, n_jobs)
        neighbors = Neighbors(
            np.empty(0), np.empty(0, np.int64), np.zeros(queries.count + 1, np.int64)
        )
        is_verified = np.empty(queries.count, np.bool_)
        for batch in split_range(queries.count, 1 + _MAX_BATCH_CANDIDATES // candidate_counts[0]):
            rows = queries.rows[batch]
            batch_params = params.select_queries(batch)
            with get_writer_lock(self):  # one batch at a time bounds the device's memory
                searcher = _RefiningSearcher(
                    self._original_vectors,
                    scan.generate_candidates(rows, batch_params, candidate_counts[0]),
                )
            indexed_queries = _IndexedQueries(rows, np.arange(len(rows)))
            search = ParallelSearch(
                searcher,
                indexed_queries,
                batch_params,
                searcher.compute_query_cost(np.empty(0)),
                n_jobs,
            )
            neighbors.write_batch(batch, search.find_neighbors())
            is_verified[batch] = searcher.is_verified
        if is_verified.all():
            return neighbors
        unverified = np.flatnonzero(~is_verified)
        retried = self._search(
            queries.take(unverified),
            params.select_queries(unverified),
            candidate_counts[1:],
            n_jobs,
        )
        sizes = np.zeros(queries.count, np.int64)
        sizes[unverified] = retried.counts
        return neighbors.filter(neighbors.repeat_per_neighbor(is_verified)).insert_lists(
            retried, sizes
        )


@dataclass(frozen=True)
class DeviceSegmentFactory(SegmentFactory):
    device: str

    def create_segment(
        self, transformed_rows: Rows, ids: Ints, n_jobs: int | None, state: StateDict | None = None
    ) -> Segment:
        vectors = VectorStore.from_rows(self.metric, transformed_rows, ids)
        return DeviceSegment(vectors, self.config, self.device)


class DeviceIndex(Index):
    """Exact search through PyTorch, for dense rows under Euclidean-like metrics or inner product.

    `device` is "cuda", "cuda:N", or "torch:cpu" for the same code without a GPU. The other
    parameters, and every answer, are those of `Index`.
    """

    algorithm = "brute"
    _STATE_ATTRIBUTES = (*Index._STATE_ATTRIBUTES, "device")

    def __init__(self, X: Any, *arguments: Any, device: str = "cuda", **keywords: Any) -> None:
        self.device = self._check_torch_device(device)
        _open_device(device)  # fails now, rather than at the first search
        super().__init__(X, *arguments, **keywords)

    @staticmethod
    def _check_torch_device(device: Any) -> str:
        check_parameter(check_device(device) != "cpu", "device", device, "a PyTorch device")
        return str(device)

    def _create_factory(self, metric: Metric, leaf_size: int, rows: Rows) -> SegmentFactory:
        is_sparse = sparse.issparse(rows)
        if is_sparse or not is_dot_product_metric(metric):
            raise ValueError(
                f"device={self.device!r} serves dense rows under 'euclidean', 'cosine', "
                "'inner_product' and their relatives, not "
                f"{'sparse rows' if is_sparse else repr(metric.name)}. Use device='cpu'."
            )
        return DeviceSegmentFactory(metric, IndexConfig("brute", leaf_size), self.device)

    def get_state(self) -> StateDict:
        return super().get_state() | {"device": self.device}

    def _restore_state(self, state: StateDict) -> None:
        self.device = self._check_torch_device(state["device"])
        super()._restore_state(state)
