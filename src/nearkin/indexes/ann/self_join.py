"""The search of stored rows for their own neighbors, at a requested recall.

It needs no index. Exact neighbors of a sample show how many probes `PartitionedJoin` needs, before
it runs, and afterwards whether it delivered.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from nearkin.indexes.ann.config import ANNConfig
from nearkin.indexes.ann.partitioned_join import CODEC_COMPILERS, PartitionedJoin
from nearkin.indexes.clustering import (
    MAX_SCANNED_ROWS,
    Clusters,
    LocalSpace,
    cluster_rows,
    refine_clusters,
)
from nearkin.indexes.execution.batched_search import BatchedSearch
from nearkin.indexes.execution.results import get_result_capacity
from nearkin.indexes.params import ALLOW_ALL, IndexConfig, SearchParams
from nearkin.indexes.queries import Queries
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.clustering import CHUNK_ROWS, compute_centroid_distances
from nearkin.kernels.sorting import NO_ID
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Floats, Ints, is_ascending
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range, split_range_evenly

_MIN_ROW_COUNT = 8192
_MIN_FEATURE_COUNT = 5  # a tree is faster for fewer
_MIN_ROWS_PER_NEIGHBOR = 64
_MIN_ALLOWED_FRACTION = 1 / 16
_MAX_ROW_COUNT = 2**31 - 2**10
_SCRATCH_RATIO = 2.5  # the peak memory, relative to the result
_BATCH_VALUES = 2**22
_EXACT_CONFIG = IndexConfig("auto", 40)

_CLUSTER_SIZE_FACTOR = 0.6  # times the square root of the row count
_REFINEMENT_COUNT = 2
_EXTRA_REFINEMENT_COUNT = 4  # saves about a fifth of the probes, and costs as much as eight
_MIN_PROBES_TO_REFINE = 40
_MIN_SHORTLIST_SIZE = 32
_SHORTLIST_LOSS_FRACTION = 0.1  # of the neighbors that may be missed
_MAX_PROBE_COUNT = 256
_MAX_ATTEMPTS = 3
_MAX_PROBED_FRACTION = 0.25  # beyond which exact search is as fast

_MIN_SAMPLE_SIZE = 500
_SAMPLE_MISS_COUNT = 12  # expected at the target recall
_MAX_SAMPLED_RANKS = 25
_PLANNED_STANDARD_ERRORS = 2.0
_VERIFIED_STANDARD_ERRORS = 0.5


def _get_sample_size(recall: float, k: int) -> int:
    # A row's misses are correlated, so its neighbors count as fewer independent trials.
    trial_count = math.sqrt(min(k, _MAX_SAMPLED_RANKS))
    return max(_MIN_SAMPLE_SIZE, math.ceil(_SAMPLE_MISS_COUNT / (1 - recall) / trial_count))


def _bound_recall(recalls: Floats, standard_errors: float) -> float:
    """Return a lower confidence bound on the mean of all queries' recalls."""
    return float(recalls.mean() - standard_errors * recalls.std() / math.sqrt(len(recalls)))


def _can_join(store: SegmentStore, search: BatchedSearch, recall: float) -> bool:
    """Return whether a search of stored rows has a kind and a size that the join serves."""
    params = search.params
    lower_bound = store.factory.metric.lower_bound
    if params.k is None or len(params.radii) or len(params.only_groups):
        return False
    if recall == 1 or store.disk_segment is not None:
        return False
    if lower_bound is None or lower_bound.norm.p not in CODEC_COMPILERS:
        return False
    row_count = len(store.live_ids)
    allowed_count = np.count_nonzero(params.id_mask) if len(params.id_mask) else row_count
    peak_size = _SCRATCH_RATIO * row_count * params.k
    return bool(
        max(_MIN_ROW_COUNT, _MIN_ROWS_PER_NEIGHBOR * params.k) <= allowed_count
        and row_count <= min(_MAX_ROW_COUNT, allowed_count / _MIN_ALLOWED_FRACTION)
        and store.feature_count >= _MIN_FEATURE_COUNT
        and search.query_count >= max(row_count / 4, 4 * _get_sample_size(recall, params.k))
        and peak_size <= get_result_capacity(peak_size)
    )


def _get_live_vectors(store: SegmentStore, ids: Ints) -> VectorStore:
    """Return the live rows in id order, whatever earlier searches have done to the segments."""
    if store.single_segment is not None:
        vectors = store.single_segment.vectors
        if not len(vectors.duplicate_offsets) and is_ascending(vectors.ids):
            return vectors
    return VectorStore.from_rows(store.factory.metric, store.get_transformed_rows(ids), ids)


def _get_max_probe_count(join: PartitionedJoin) -> float:
    return min(_MAX_PROBE_COUNT, _MAX_PROBED_FRACTION * join.cluster_count)


class _JoinPlan(NamedTuple):
    join: PartitionedJoin
    query_slots: Ints
    probe_count: int


class _CalibratedJoin:
    """Joins the live rows of a store."""

    def __init__(
        self, store: SegmentStore, query_ids: Ints, params: SearchParams, n_jobs: int | None
    ) -> None:
        self._store = store
        self._query_ids = query_ids
        self._n_jobs = n_jobs
        ids = store.live_ids.to_array()
        self._vectors = _get_live_vectors(store, ids)
        if len(params.id_mask) and params.id_mask[ids].all():  # it hides only removed rows
            params = params._replace(id_mask=ALLOW_ALL)
        if not (len(params.id_mask) or len(params.groups)):  # which can tell duplicates apart
            self._vectors = self._vectors.deduplicate_rows()
        self._params = params

    def create_exact_segment(self) -> Segment:
        return Segment(self._vectors, _EXACT_CONFIG, self._n_jobs)

    def _search_exactly(self, segment: Segment, query_indices: Ints) -> Neighbors:
        rows = self._store.get_transformed_rows(self._query_ids[query_indices])
        queries = Queries.from_rows(self._vectors.metric, rows)
        params = self._params.select_queries(query_indices)
        return segment.search(queries, params, len(query_indices), self._n_jobs)

    def _get_slots_by_id(self, clusters: Clusters) -> Ints:
        vectors = self._vectors
        id_count = self._store.live_ids.id_count
        slots = np.empty(vectors.row_count, np.int64)
        slots[clusters.positions] = np.arange(vectors.row_count)
        if vectors.row_count == id_count and not len(vectors.duplicate_offsets):
            return slots
        slots_by_id = np.empty(id_count, np.int64)
        slots_by_id[vectors.ids] = slots[vectors.get_id_positions()]
        return slots_by_id

    def _plan_join(self, sample: Ints, neighbor_ids: Ints, recall: float, seed: int) -> _JoinPlan:
        """Return a plan under which the queries `sample` find enough of their `neighbor_ids`."""
        row_count = self._vectors.row_count
        space = LocalSpace(self._vectors, get_thread_count(self._n_jobs))
        size = max(_CLUSTER_SIZE_FACTOR * math.sqrt(row_count), 2 * self._params.result_count)
        size = min(size, CHUNK_ROWS / 2, row_count / _MIN_SHORTLIST_SIZE)
        clusters = cluster_rows(space, int(size), seed, _REFINEMENT_COUNT)
        plan = self._calibrate(space, clusters, sample, neighbor_ids, recall)
        if not _MIN_PROBES_TO_REFINE <= plan.probe_count <= _get_max_probe_count(plan.join):
            return plan
        rng = np.random.default_rng(seed)
        clusters = refine_clusters(space, clusters, int(size), rng, _EXTRA_REFINEMENT_COUNT)
        return self._calibrate(space, clusters, sample, neighbor_ids, recall)

    def _calibrate(
        self, space: LocalSpace, clusters: Clusters, sample: Ints, neighbor_ids: Ints, recall: float
    ) -> _JoinPlan:
        slots_by_id = self._get_slots_by_id(clusters)
        query_slots = slots_by_id.take(self._query_ids)
        slots = query_slots[sample]
        neighbor_slots = slots_by_id[neighbor_ids]
        shortlist_size = _select_shortlist_size(space, clusters, slots, neighbor_slots, recall)
        join = PartitionedJoin(space, clusters, shortlist_size)
        required_counts = join.count_required_probes(slots, neighbor_slots)
        return _JoinPlan(join, query_slots, _select_probe_count(required_counts, recall))

    def find_neighbors(self, recall: float, seed: int) -> Neighbors | None:
        """Return the neighbors of all queries, or None if exact search is as fast."""
        if self._vectors.row_count < _MIN_ROW_COUNT:
            return None
        k = self._params.result_count
        rng = np.random.default_rng(seed)
        sample = rng.choice(len(self._query_ids), _get_sample_size(recall, k), replace=False)
        expected = self._search_exactly(self.create_exact_segment(), sample)
        if len(expected.ids) < k * len(sample):  # the filters leave some query few rows
            return None
        expected_distances, expected_ids = expected.table(k)
        if k > 1 and not len(self._params.excluded_groups):
            recall = 1 - (1 - recall) * (k - 1) / k  # a row that finds itself earns no credit
        if k > _MAX_SAMPLED_RANKS:
            expected_ids = rng.permuted(expected_ids, axis=1)[:, :_MAX_SAMPLED_RANKS]
        join, query_slots, probe_count = self._plan_join(sample, expected_ids, recall, seed)
        for _ in range(_MAX_ATTEMPTS):
            if probe_count > _get_max_probe_count(join):
                break
            neighbors, is_complete = join.find_neighbors(query_slots, self._params, probe_count)
            if not is_complete:
                self._complete_short_lists(neighbors)
            distances = neighbors.distances.reshape(-1, k)[sample]
            recalls = (distances <= expected_distances[:, -1:]).mean(axis=1)
            if _bound_recall(recalls, _VERIFIED_STANDARD_ERRORS) >= recall:
                return neighbors if is_complete else neighbors.filter(neighbors.ids != NO_ID)
            del neighbors
            probe_count *= 2
        return None

    def _complete_short_lists(self, neighbors: Neighbors) -> None:
        """Search exactly for the queries that have met fewer than k rows."""
        k = self._params.result_count
        query_indices = np.flatnonzero(neighbors.ids[k - 1 :: k] == NO_ID)
        segment = self.create_exact_segment()
        batch_size = 1 + _BATCH_VALUES // (self._vectors.feature_count + k)
        for batch in split_range_evenly(len(query_indices), batch_size):
            exact = self._search_exactly(segment, query_indices[batch])
            entries = exact.repeat_per_neighbor(k * query_indices[batch]) + exact.get_ranks()
            neighbors.distances[entries] = exact.distances
            neighbors.ids[entries] = exact.ids


def _select_shortlist_size(
    space: LocalSpace, clusters: Clusters, slots: Ints, neighbor_slots: Ints, recall: float
) -> int:
    """Return how many clusters, around a row's own, hold nearly all the sample's neighbors."""
    labels = np.searchsorted(clusters.offsets, slots, side="right") - 1
    neighbor_labels = np.searchsorted(clusters.offsets, neighbor_slots, side="right") - 1
    cluster_count = len(clusters.centroids)

    def rank_task(task: slice) -> Ints:
        distances = np.empty((task.stop - task.start, cluster_count))
        compute_centroid_distances(clusters.centroids, labels[task], distances)
        limits = np.take_along_axis(distances, neighbor_labels[task], axis=1)
        return np.count_nonzero(distances[:, None] <= limits[:, :, None], axis=2)

    ranks = np.concatenate(run_tasks(rank_task, split_range(len(slots), 32), space.thread_count))
    size = np.quantile(ranks, 1 - _SHORTLIST_LOSS_FRACTION * (1 - recall), method="higher")
    return int(min(max(size, _MIN_SHORTLIST_SIZE), cluster_count - 1, MAX_SCANNED_ROWS))


def _select_probe_count(required_counts: Ints, recall: float) -> int:
    """Return the fewest probes that give `recall`, from each sample neighbor's required count."""

    def bound_recall(probe_count: int) -> float:
        recalls = (required_counts <= probe_count).mean(axis=1)
        return _bound_recall(recalls, _PLANNED_STANDARD_ERRORS)

    return bisect.bisect_left(range(required_counts.max()), recall, lo=1, key=bound_recall)


@dataclass
class SelfJoinSearch(BatchedSearch):
    """Joins all queries at the first batch. Searches within a radius go to the segments."""

    join: Callable[[SelfJoinSearch, SearchParams], Neighbors | None] | None = None
    """Returns None if the segments should answer, which it may replace."""
    joined: Neighbors | None = None

    def _get_joined(self) -> Neighbors | None:
        if self.join is not None:
            k = self.params.result_count + self.keep_ties  # one more neighbor reveals a tie
            self.joined = self.join(self, self.params._replace(k=k))
            self.join = None
        return self.joined

    def find_neighbors(self) -> Neighbors:
        joined = None if self.keep_ties else self._get_joined()
        return super().find_neighbors() if joined is None else joined

    def _search_batch(self, query_slice: slice) -> Neighbors:
        if (joined := self._get_joined()) is None:
            return super()._search_batch(query_slice)
        return joined.slice_queries(query_slice.start, query_slice.stop)

    def _search_segments(
        self, queries: Queries, params: SearchParams, remaining_query_count: int
    ) -> Neighbors:
        if params.k is None or (joined := self._get_joined()) is None:
            return super()._search_segments(queries, params, remaining_query_count)
        start = self.query_count - remaining_query_count
        return joined.slice_queries(start, start + queries.count)


def select_self_join(
    store: SegmentStore, search: BatchedSearch, query_ids: Ints, config: ANNConfig, is_lazy: bool
) -> BatchedSearch:
    """Return `search`, whose queries are the stored rows `query_ids`, or a join in its place.

    Where a join does not pay, a lazy index searches exactly, since a graph would not pay either.
    """
    recall = config.effective_recall
    if config.search_width is not None or not config.rerank or not _can_join(store, search, recall):
        return search

    def join(search: SelfJoinSearch, params: SearchParams) -> Neighbors | None:
        calibrated = _CalibratedJoin(store, query_ids, params, search.n_jobs)
        neighbors = calibrated.find_neighbors(recall, config.seed)
        if neighbors is None and is_lazy:
            search.segments = [calibrated.create_exact_segment()]
        return neighbors

    values = {field.name: getattr(search, field.name) for field in fields(search)}
    return SelfJoinSearch(**values, join=join)
