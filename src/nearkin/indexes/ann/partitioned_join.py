"""One approximate self-join of clustered rows, at a given number of probes.

Each row is compared with its own cluster and with the clusters of its nearest centroids, as in an
inverted file (Sivic and Zisserman, "Video Google", 2003). Each distance serves both of its rows, so
two rows meet if either probes the other's cluster.
"""

import functools
from collections.abc import Callable

import numpy as np

from nearkin.indexes.clustering import Clusters, LocalSpace, find_nearest_clusters
from nearkin.indexes.execution.results import create_result_handler, write_top_k
from nearkin.indexes.params import ALLOW_ALL, SearchParams
from nearkin.kernels import local_codes
from nearkin.kernels.ann import self_join as join_kernels
from nearkin.kernels.ann.local_manhattan_codes import compile_manhattan_codec
from nearkin.kernels.ann.reservoirs import LANE_COUNT, Reservoirs, create_selector
from nearkin.kernels.ann.self_join import Partition, SlotFilters
from nearkin.kernels.ann.self_join_refine import Refiner, refine_reservoirs
from nearkin.kernels.clustering import CHUNK_ROWS, group_by_label
from nearkin.kernels.local_codes import BLOCK_SIZE, LocalScan
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import EMPTY_INTS, Array, Ints, allocate_aligned, divide_round_up
from nearkin.utils.parallel import acquire_scratch, run_tasks, split_range, split_range_evenly

CODEC_COMPILERS = {1: compile_manhattan_codec, 2: local_codes.compile_euclidean_codec}
"""By the exponent of the metric's lower-bound norm."""
_MIN_SPARE_CANDIDATES = 7
_MAX_TASK_NEIGHBORS = 2**18
_MAX_INVERSION_PARTS = 8
# The work for one row, in passes over it.
_SEARCH_COST = 8
_RANKING_COST = 8


class PartitionedJoin:
    """The result does not depend on the number of threads."""

    def __init__(self, space: LocalSpace, clusters: Clusters, shortlist_size: int) -> None:
        """Each row will choose its probes among the `shortlist_size` clusters nearest its own."""
        assert space.vectors.lower_bound is not None
        self._exponent: int = space.vectors.lower_bound.norm.p
        self._compile_codec = CODEC_COMPILERS[self._exponent]
        self._space = space
        self.cluster_count = len(clusters.centroids)
        nearest = find_nearest_clusters(clusters.centroids, shortlist_size + 1, space.thread_count)
        shortlists = np.zeros((self.cluster_count, shortlist_size + LANE_COUNT), np.int32)
        shortlists[:, :shortlist_size] = nearest[:, 1:]
        self.partition = Partition(*clusters, clusters.get_labels(), shortlists, shortlist_size)

    def _allocate_shortlist_blocks(self) -> Array:
        return self._space.allocate_blocks(
            divide_round_up(self.partition.shortlist_size, BLOCK_SIZE)
        )

    def _run_cluster_tasks(self, function: Callable[[LocalScan, slice], None]) -> None:
        mean_size = len(self.partition.positions) / self.cluster_count
        self._space.run_scans(
            function, self._space.split_tasks(self.cluster_count, _SEARCH_COST * mean_size)
        )

    def count_required_probes(self, slots: Ints, neighbor_slots: Ints) -> Ints:
        """Return the fewest probes at which row `slots[i]` meets row `neighbor_slots[i, j]`.

        Where no number suffices, the entry is the number of clusters.
        """
        labels = self.partition.labels
        pairs = np.stack(np.broadcast_arrays(slots[:, None], neighbor_slots))
        sources = pairs.ravel()
        targets = labels[pairs[::-1].ravel()].astype(np.int64)
        is_other_cluster = labels[sources] != targets
        order = np.flatnonzero(is_other_cluster)[np.argsort(sources[is_other_cluster])]
        sorted_sources = sources[order]
        sorted_targets = targets[order]
        sorted_ranks = np.full(len(order), self.cluster_count)

        def rank_task(scan: LocalScan, task: slice) -> None:
            join_kernels.rank_probes(
                scan,
                self.partition,
                self._allocate_shortlist_blocks(),
                sorted_sources[task],
                sorted_targets[task],
                sorted_ranks[task],
            )

        self._space.run_scans(rank_task, self._space.split_tasks(len(order), _RANKING_COST))
        ranks = np.zeros(len(sources), np.int64)
        ranks[order] = sorted_ranks
        return ranks.reshape(pairs.shape).min(axis=0)

    def find_neighbors(
        self, query_slots: Ints, params: SearchParams, probe_count: int
    ) -> tuple[Neighbors, bool]:
        """Return k entries for each of the rows `query_slots`, and whether none is `NO_ID`."""
        filters = self._create_filters(params)
        reservoirs = self._allocate_reservoirs(params.result_count)
        probes = self._search_assigned_clusters(filters, reservoirs, probe_count)
        self._search_probed_clusters(filters, reservoirs, probes)
        del probes
        return self._refine(query_slots, params, reservoirs)

    def _create_filters(self, params: SearchParams) -> SlotFilters:
        has_groups = len(params.groups) and len(params.excluded_groups)
        if not (has_groups or len(params.id_mask)):
            return SlotFilters(ALLOW_ALL, EMPTY_INTS)
        ids = self._space.vectors.ids[self.partition.positions]
        return SlotFilters(
            params.id_mask[ids] if len(params.id_mask) else ALLOW_ALL,
            params.groups[ids] if has_groups else EMPTY_INTS,
        )

    def _allocate_reservoirs(self, k: int) -> Reservoirs:
        row_count = len(self.partition.positions)
        min_count = k + max(_MIN_SPARE_CANDIDATES, k // 5)
        shape = row_count, LANE_COUNT * divide_round_up(2 * min_count, LANE_COUNT)
        return Reservoirs(
            create_selector(),
            min_count,
            thresholds=np.zeros(row_count + BLOCK_SIZE, np.float32),
            counts=np.empty(row_count, np.int32),
            keys=allocate_aligned(shape, np.float32),
            values=allocate_aligned(shape, np.int32),
        )

    def _search_assigned_clusters(
        self, filters: SlotFilters, reservoirs: Reservoirs, probe_count: int
    ) -> Array:
        partition = self.partition
        probes = np.empty((len(partition.positions), probe_count), np.int32)
        codec = self._compile_codec(has_events=False)

        def search_task(scan: LocalScan, task: slice) -> None:
            join_kernels.search_assigned_clusters(
                scan,
                codec,
                partition,
                task.start,
                task.stop,
                filters,
                self._allocate_shortlist_blocks(),
                np.empty(CHUNK_ROWS + partition.shortlist_size, np.int32),
                reservoirs,
                probes,
            )

        self._run_cluster_tasks(search_task)
        return probes

    def _invert_probes(self, probes: Array) -> tuple[Array, Ints]:
        """Invert `probes`, in parts; see `search_probed_clusters`."""
        row_count, probe_count = probes.shape
        thread_count = min(self._space.thread_count, _MAX_INVERSION_PARTS)
        probing_slots = np.empty(probes.size, np.int32)

        def invert_part(rows: slice) -> Ints:
            slots = np.repeat(np.arange(rows.start, rows.stop, dtype=np.int32), probe_count)
            offsets = np.zeros(self.cluster_count + 3, np.int64)
            start = rows.start * probe_count
            group_by_label(slots, probes[rows].ravel(), offsets, probing_slots[start:])
            return offsets + start

        parts = split_range_evenly(row_count, divide_round_up(row_count, thread_count))
        return probing_slots, np.array(run_tasks(invert_part, parts, thread_count))

    def _search_probed_clusters(
        self, filters: SlotFilters, reservoirs: Reservoirs, probes: Array
    ) -> None:
        probing_slots, probing_offsets = self._invert_probes(probes)
        locks = np.zeros(self.cluster_count, np.int32)
        codec = self._compile_codec(has_events=True)

        def search_task(scan: LocalScan, task: slice) -> None:
            join_kernels.search_probed_clusters(
                scan,
                codec,
                self.partition,
                task.start,
                task.stop,
                filters,
                probes,
                probing_slots,
                probing_offsets,
                np.zeros((self.cluster_count + 1, CHUNK_ROWS // BLOCK_SIZE), np.uint16),
                locks,
                reservoirs,
            )

        self._run_cluster_tasks(search_task)

    def _create_refiner(self, capacity: int) -> Refiner:
        vectors = self._space.vectors
        return Refiner(
            local_codes.compile_load_query(vectors.rows.dtype),
            vectors.distance_computer.compile_distance_microkernel(gather=True),
            self._space.unit,
            key_exponent=self._exponent,
            query=np.empty(vectors.feature_count),
            keys=np.empty(capacity, np.float32),
            slots=np.empty(vectors.row_count + capacity, np.int32),
            is_listed=np.zeros(vectors.row_count, np.bool_),
        )

    def _refine(
        self, query_slots: Ints, params: SearchParams, reservoirs: Reservoirs
    ) -> tuple[Neighbors, bool]:
        k = params.result_count
        query_count = len(query_slots)
        neighbors = Neighbors.allocate(np.arange(0, query_count * k + 1, k))
        order = np.empty(query_count, np.int32)  # by cluster, so that candidates are in cache
        labels = self.partition.labels.take(query_slots)
        offsets = np.zeros(self.cluster_count + 2, np.int64)
        group_by_label(np.arange(query_count, dtype=np.int32), labels, offsets, order)
        view = self._space.vectors.kernel_view
        idle_refiners: list[Refiner] = []
        create_refiner = functools.partial(self._create_refiner, reservoirs.keys.shape[1])

        def refine_task(scan: LocalScan, task: slice) -> bool:
            indices = order[task].astype(np.int64)
            handler = create_result_handler(params.select_queries(indices), len(indices))
            slots = query_slots.take(indices)
            with acquire_scratch(idle_refiners, create_refiner) as refiner:
                refine_reservoirs(scan, refiner, view, self.partition, reservoirs, slots, handler)
            return write_top_k(handler, indices, neighbors)

        tasks = split_range(query_count, 1 + _MAX_TASK_NEIGHBORS // (k + 16))
        return neighbors, all(self._space.run_scans(refine_task, tasks))
