"""Runs a candidate generator on queries, with reusable buffers and across threads."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.indexes.ann.generator import (
    ANNSearchParams,
    CandidateGenerator,
    RerankParams,
    StructFields,
)
from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner.cost_model import MAX_ANN_TASK_NS, MIN_TASK_NS
from nearkin.jit.simd import Dtype
from nearkin.kernels.ann import search
from nearkin.kernels.ann.encoding import EncodedQuery, compile_encode_query
from nearkin.kernels.ann.search import INTERLEAVED_QUERY_COUNT, QUERY_STATS_SIZE, SearchKernels
from nearkin.kernels.ann.sorted_list import SortedList
from nearkin.kernels.result_handler import ResultHandler
from nearkin.kernels.sorting import sort_runs
from nearkin.metrics.angular import Cosine
from nearkin.metrics.minkowski import Euclidean
from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.parallel import acquire_scratch, get_thread_count, run_tasks, split_range

MAX_CACHED_CONTEXTS = 16
_ROUNDING_ERROR = 0.035  # twice the error of a byte code, relative to its norm
_MAX_LOG_MARGIN = 5.0
_MAX_PREFETCH_BYTES = 512  # per re-ranked row; the hardware prefetcher loads the rest
_TASKS_PER_THREAD = 8
_MIN_TASK_NS = 2e6  # preparing a task holds the GIL for about 2% of this
# Calibration compiles these result layouts, so no later k has to wait for the compiler.
_HANDLER_KS = (2, 16, 32)
_MIN_RESERVOIR_K = 100

type BoundSearch = Callable[[Floats, Ints], bool]
"""Fills flat arrays with k results per query, and returns whether every query has k."""


class SearchResults(NamedTuple):
    distances: Floats
    ids: Ints
    """Of shape (query_count, k), with `NO_ID` where a query has fewer results."""
    stats: Array
    """See `STAT_*` in `kernels.ann.search`."""


def _create_handler(params: SearchParams, query_count: int) -> ResultHandler:
    k = params.result_count
    layout_k = next((size for size in _HANDLER_KS if size >= k), max(k, _MIN_RESERVOIR_K))
    return create_result_handler(params._replace(k=layout_k), query_count)._replace(k=k)


class SearchContext:
    """One thread's buffers, for one set of parameters and one type of query."""

    def __init__(
        self,
        generator: CandidateGenerator,
        params: ANNSearchParams,
        dtype: Dtype,
        is_raw: bool,
        state_count: int = INTERLEAVED_QUERY_COUNT,
    ) -> None:
        """Queries that are `is_raw` have not been normalized for the metric."""
        self._generator = generator  # keeps the addresses in the states valid
        vectors = generator.vectors
        encoder = generator.encoder
        rerank = generator.get_rerank_params(params) if params.rerank else RerankParams(params.k, 0)
        self.stop_ratios = np.array(generator.compute_stop_ratios(params), np.float32)
        row_stride = vectors.rows.strides[0]
        shared_fields: StructFields = {
            "stop_ratios": self.stop_ratios,
            "k": params.k,
            "is_adaptive": params.rule is not None,
            "rounding_margin": rerank.deviations * _ROUNDING_ERROR / math.sqrt(encoder.dimension),
            "residual_margin": rerank.deviations * encoder.residual_error,
            "centroid_margin": rerank.deviations * rerank.centroid_error,
            "sign_code_margin": rerank.deviations * rerank.sign_code_error,
            "metric_margin": math.expm1(
                min(rerank.deviations * encoder.metric_error, _MAX_LOG_MARGIN)
            ),
            "overflow_rank": rerank.capacity - 1,
            "min_margin_fraction": rerank.min_margin_fraction,
            "rows": vectors.rows,
            "row_stride": row_stride,
            "prefetch_bytes": min(row_stride + 48, _MAX_PREFETCH_BYTES) if params.rerank else 0,
            "ids": vectors.ids,
            "row_scales": vectors.ids if vectors.row_scales is None else vectors.row_scales,
        }
        queries = [EncodedQuery.allocate(encoder.kernel_params) for _ in range(state_count)]
        list_capacity = generator.get_list_capacity(params, rerank)
        common_fields = [
            shared_fields | {"query": query, "results": SortedList.allocate(list_capacity)}
            for query in queries
        ]
        self._states = generator.create_states(params, common_fields)
        addresses = np.empty((state_count, 3), np.int64)
        for row, state, query in zip(addresses, self._states, queries, strict=True):
            point_address = query.values["point"].ctypes.data if params.rerank else state.address
            row[:] = state.address, query.address, point_address
        if params.rerank:
            compute_distances = vectors.distance_computer.compile_distance_microkernel(gather=True)
        else:
            compute_distances = search.compile_copy_estimates()
        normalize = is_raw and isinstance(vectors.metric, Cosine)
        norm_kernel = Euclidean() if normalize or encoder.query_norm else None
        self._kernels = SearchKernels(
            compile_encode_query(dtype, vectors.feature_count, norm_kernel, normalize),
            *generator.compile_microkernels(params.k),
            search.compile_select_candidates(),
            compute_distances,
            params.k,
            addresses,
            np.empty((state_count, list_capacity), np.int32),
            generator.next_duplicate,
        )

    def bind_queries(
        self, rows: Array, params: SearchParams, hidden_positions: Array, stats: Array
    ) -> BoundSearch:
        """Return a search for whatever the C-ordered `rows` contain when it is called."""
        handler = _create_handler(params, len(rows))
        search_queries = functools.partial(
            search.search_queries,
            self._kernels,
            self._generator.vectors.kernel_view,
            handler,
            rows.ctypes.data,
            rows.strides[0],
            hidden_positions,
            stats,
        )
        if handler.insert_microkernel:
            return search_queries

        def search_and_sort(distances: Floats, ids: Ints) -> bool:
            is_complete = search_queries(distances, ids)
            sort_runs(distances, ids, np.arange(0, len(ids), handler.k), handler.counts)
            return is_complete

        return search_and_sort


class SingleQueryContext:
    """A search of one unfiltered query. Preparing it takes longer than running it."""

    __slots__ = ("_context", "row", "search")

    def __init__(
        self, generator: CandidateGenerator, params: ANNSearchParams, is_raw: bool
    ) -> None:
        self.row = np.zeros((1, generator.vectors.feature_count))
        self._context = SearchContext(generator, params, self.row.dtype, is_raw, state_count=1)
        stats = np.zeros((1, QUERY_STATS_SIZE), np.float32)
        no_hidden = np.empty((1, 0), np.int32)
        self.search = self._context.bind_queries(self.row, SearchParams(params.k), no_hidden, stats)


class BatchExecutor:
    def __init__(self, generator: CandidateGenerator) -> None:
        self.generator = generator
        self._idle_contexts: dict[tuple[ANNSearchParams, Dtype, bool], list[SearchContext]] = {}

    def search_rows(
        self,
        rows: Array,
        is_raw: bool,
        params: SearchParams,
        ann_params: ANNSearchParams,
        query_cost: float,
        n_jobs: int | None,
        hidden_positions: Array | None = None,
    ) -> SearchResults:
        """Search `rows`. Each query ignores the stored rows in its row of `hidden_positions`."""
        query_count = len(rows)
        distances = np.empty((query_count, params.result_count))
        ids = np.empty(distances.shape, np.int64)
        stats = np.zeros((query_count, QUERY_STATS_SIZE), np.float32)
        hidden = (
            np.empty((query_count, 0), np.int32) if hidden_positions is None else hidden_positions
        )
        if len(self._idle_contexts) > MAX_CACHED_CONTEXTS:
            self._idle_contexts = {}
        context_key = ann_params.drop_efforts(), rows.dtype, is_raw
        idle_contexts = self._idle_contexts.setdefault(context_key, [])
        stop_ratios = self.generator.compute_stop_ratios(ann_params)

        def create_context() -> SearchContext:
            return SearchContext(self.generator, ann_params, rows.dtype, is_raw)

        def search_chunk(chunk: slice) -> None:
            chunk_rows = np.ascontiguousarray(rows[chunk])
            with acquire_scratch(idle_contexts, create_context) as context:
                context.stop_ratios[:] = stop_ratios
                search_queries = context.bind_queries(
                    chunk_rows, params.select_queries(chunk), hidden[chunk], stats[chunk]
                )
                search_queries(distances[chunk].ravel(), ids[chunk].ravel())

        total_cost = query_count * query_cost
        thread_count = 1 if total_cost < 2 * MIN_TASK_NS else get_thread_count(n_jobs)
        task_count = 1 + total_cost // MAX_ANN_TASK_NS
        if thread_count > 1:
            balanced_count = max(
                min(thread_count, total_cost // MIN_TASK_NS),
                min(_TASKS_PER_THREAD * thread_count, total_cost // _MIN_TASK_NS),
            )
            task_count = max(task_count, balanced_count)
        chunks = split_range(query_count, math.ceil(query_count / task_count))
        run_tasks(search_chunk, chunks, thread_count)
        return SearchResults(distances, ids, stats)
