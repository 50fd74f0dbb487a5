"""Groups dense rows into small, compact clusters, in a few passes over them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.structs import StructBuffer
from nearkin.kernels import clustering, local_codes
from nearkin.kernels.clustering import CHUNK_ROWS
from nearkin.kernels.local_codes import GROUP_SIZE, LocalScan, LocalScanParams
from nearkin.utils.arrays import (
    Array,
    Floats,
    Ints,
    allocate_aligned,
    compute_offsets,
    divide_round_up,
)
from nearkin.utils.parallel import acquire_scratch, run_tasks, split_range

MAX_SCANNED_ROWS = 4096 + 16  # not a power of two, which would cause cache conflicts
_MAX_CHILD_COUNT = 32
_MAX_DEPTH = 10
_MAX_SIZE_RATIO = 2
_REFINEMENT_CANDIDATES = 120
_SCALE_SAMPLE_ROWS = 64
_TASKS_PER_THREAD = 4
_MIN_TASK_ROWS = 2**13
_MAX_TASK_ROWS = 2**15
_CENTROIDS_PER_TASK = 64


class Clusters(NamedTuple):
    """Cluster c has the rows `positions[offsets[c]:offsets[c + 1]]`. None is empty."""

    positions: Array
    """The int32 positions of all rows of the `VectorStore`."""
    offsets: Ints
    centroids: Floats
    """The means, in the coordinates of `LocalSpace`."""

    def get_labels(self) -> Array:
        """Return the cluster of each entry of `positions`."""
        return np.repeat(np.arange(len(self.centroids), dtype=np.int32), np.diff(self.offsets))


class LocalSpace:
    """Dense rows in the space of their lower-bound norm, scaled to a spread of about 1.

    It runs tasks that read them through a `LocalScan`.
    """

    def __init__(self, vectors: VectorStore, thread_count: int) -> None:
        self.vectors = vectors
        self.thread_count = thread_count
        alignment = local_codes.POINT_ALIGNMENT
        self.padded_count = alignment * divide_round_up(vectors.feature_count, alignment)
        axis_scales = vectors.get_axis_scales()
        with np.errstate(all="ignore"):
            sample = vectors.get_points(vectors.sample_positions(_SCALE_SAMPLE_ROWS)) * axis_scales
            median = np.sort(sample, axis=0)[len(sample) // 2]
            spreads = np.abs(sample - median).max(axis=1)
        spreads = spreads[np.isfinite(spreads) & (spreads > 1e-300)]
        self.unit = (
            2.0 ** -int(np.log2(np.sort(spreads)[len(spreads) // 2])) if len(spreads) else 1.0
        )
        """The length here of a lower-bound distance of 1."""
        self._axis_scales = axis_scales * self.unit
        self.origin = np.zeros(self.padded_count)
        """A point near most rows."""
        self.origin[: len(median)] = median * self.unit
        self._idle_scans: list[tuple[LocalScan, StructBuffer]] = []

    def allocate_points(self, count: int) -> Array:
        return np.zeros((count, self.padded_count), np.float32)

    def allocate_blocks(self, count: int) -> Array:
        block_bytes = local_codes.get_block_bytes(self.vectors.feature_count)
        return allocate_aligned((count, block_bytes), np.uint8)

    def _create_scan(self) -> tuple[LocalScan, StructBuffer]:
        vectors = self.vectors
        block_count = CHUNK_ROWS // local_codes.BLOCK_SIZE
        record_size = local_codes.QUERY_TERM_COUNT + self.padded_count // 4
        queries = np.zeros((GROUP_SIZE, record_size), np.float32)
        distances = allocate_aligned((GROUP_SIZE, MAX_SCANNED_ROWS), np.float32)
        query_events, row_events = np.empty((2, GROUP_SIZE * block_count + 1), np.int64)
        points = allocate_aligned((CHUNK_ROWS, self.padded_count), np.float32)
        points[:, vectors.feature_count :] = 0
        row_bytes = vectors.feature_count * vectors.rows.dtype.itemsize
        params = LocalScanParams.pack(
            rows=vectors.rows,
            row_scales=0 if vectors.row_scales is None else vectors.row_scales,
            axis_scales=self._axis_scales,
            feature_count=vectors.feature_count,
            row_bytes=row_bytes,
            block_bytes=local_codes.get_block_bytes(vectors.feature_count),
            padded_count=self.padded_count,
            queries=queries,
            distances=distances,
            distance_stride=MAX_SCANNED_ROWS,
            query_events=query_events,
            row_events=row_events,
        )
        scan = LocalScan(
            params.address,
            vectors.rows.ctypes.data,
            row_bytes,
            local_codes.compile_center_rows(vectors.rows.dtype),
            local_codes.compile_euclidean_codec(has_events=False),
            points=points,
            totals=np.zeros(self.padded_count),
            blocks=self.allocate_blocks(block_count),
            queries=queries,
            distances=distances,
            query_events=query_events,
            row_events=row_events,
        )
        return scan, params

    def run_scans[Task, Result](
        self, function: Callable[[LocalScan, Task], Result], tasks: Sequence[Task]
    ) -> list[Result]:
        """Return `function(scan, task)` for each task, with a scan that no other thread uses."""

        def run_task(task: Task) -> Result:
            with acquire_scratch(self._idle_scans, self._create_scan) as (scan, _):
                return function(scan, task)

        return run_tasks(run_task, tasks, self.thread_count)

    def split_tasks(self, item_count: int, rows_per_item: float) -> list[slice]:
        """Split items of work into enough slices to keep every thread busy.

        Each item takes as long as one pass over `rows_per_item` rows.
        """
        task_size = divide_round_up(item_count, _TASKS_PER_THREAD * self.thread_count)
        task_rows = min(max(task_size * rows_per_item, _MIN_TASK_ROWS), _MAX_TASK_ROWS)
        return split_range(item_count, max(1, round(task_rows / rows_per_item)))


def _split_evenly(offsets: Ints, max_size: int) -> tuple[Ints, Ints]:
    """Split each run into parts of at most `max_size`. Return their runs and their offsets."""
    sizes = np.diff(offsets)
    part_counts = (sizes + max_size - 1) // max_size
    runs = np.repeat(np.arange(len(sizes)), part_counts)
    ranks = np.arange(len(runs)) - compute_offsets(part_counts)[runs]
    starts = offsets[runs] + ranks * sizes[runs] // part_counts[runs]
    return runs, np.append(starts, offsets[-1])


def _reassign_rows(
    space: LocalSpace, clusters: Clusters, candidates: Ints, centroids: Floats
) -> Clusters:
    """Move each row of cluster c to the nearest of `centroids[candidates[c]]`, padded with -1."""
    runs, offsets = _split_evenly(clusters.offsets, CHUNK_ROWS)
    chunks = np.column_stack([runs, offsets[:-1], offsets[1:]])
    chunks = chunks[(candidates[:, 1:] >= 0).any(axis=1)[runs]]
    labels = np.repeat(candidates[:, 0].astype(np.int32), np.diff(clusters.offsets))

    def assign_chunks(scan: LocalScan, task: slice) -> None:
        local_centroids = space.allocate_points(candidates.shape[1])
        clustering.assign_rows(
            scan,
            clusters.positions,
            chunks[task],
            clusters.centroids,
            candidates,
            centroids,
            local_centroids,
            labels,
        )

    space.run_scans(assign_chunks, space.split_tasks(len(chunks), len(labels) / len(runs)))
    offsets = np.zeros(len(centroids) + 2, np.int64)
    positions = np.empty_like(clusters.positions)
    clustering.group_by_label(clusters.positions, labels, offsets, positions)
    nonempty = np.flatnonzero(np.diff(offsets[:-1]))
    return Clusters(positions, np.append(offsets[nonempty], len(labels)), centroids[nonempty])


def _split_once(
    space: LocalSpace, clusters: Clusters, child_counts: Ints, jitter: Floats
) -> Clusters:
    parents = np.flatnonzero(child_counts > 1)
    child_offsets = compute_offsets(child_counts)
    child_centroids = np.repeat(clusters.centroids, child_counts, axis=0)

    def train_parents(scan: LocalScan, task: slice) -> None:
        clustering.train_children(
            scan,
            clusters.positions,
            clusters.offsets,
            parents[task],
            child_offsets,
            jitter,
            clusters.centroids,
            child_centroids,
            space.allocate_points(_MAX_CHILD_COUNT),
        )

    space.run_scans(train_parents, space.split_tasks(len(parents), CHUNK_ROWS))
    ranks = np.arange(child_counts.max())
    candidates = np.where(ranks < child_counts[:, None], child_offsets[:-1, None] + ranks, -1)
    return _reassign_rows(space, clusters, candidates, child_centroids)


def _split_large_clusters(
    space: LocalSpace, clusters: Clusters, cluster_size: int, rng: np.random.Generator
) -> Clusters:
    max_size = _MAX_SIZE_RATIO * cluster_size
    for _ in range(_MAX_DEPTH):
        sizes = np.diff(clusters.offsets)
        if sizes.max() <= max_size:
            return clusters
        leaf_counts = np.where(sizes > max_size, sizes / cluster_size, 1)
        depths = np.maximum(np.ceil(np.log(leaf_counts) / np.log(_MAX_CHILD_COUNT)), 1)
        child_counts = np.minimum(np.ceil(leaf_counts ** (1 / depths)), _MAX_CHILD_COUNT)
        clusters = _split_once(
            space, clusters, child_counts.astype(np.int64), rng.random(CHUNK_ROWS)
        )
    runs, offsets = _split_evenly(clusters.offsets, max_size)  # of rows that are nearly identical
    return Clusters(clusters.positions, offsets, clusters.centroids[runs])


def _update_centroids(space: LocalSpace, clusters: Clusters) -> None:
    positions, offsets, centroids = clusters

    def update_task(scan: LocalScan, task: slice) -> None:
        clustering.update_centroids(scan, positions, offsets[task.start :], centroids[task])

    space.run_scans(update_task, space.split_tasks(len(centroids), len(positions) / len(centroids)))


def find_nearest_clusters(centroids: Floats, count: int, thread_count: int) -> Ints:
    """Return each cluster, then the others by the distance of their centroids, up to `count`."""
    count = min(count, len(centroids))
    nearest = np.empty((len(centroids), count), np.int64)

    def rank_clusters(task: slice) -> None:
        distances = np.empty((task.stop - task.start, len(centroids)))
        clustering.compute_centroid_distances(
            centroids, np.arange(task.start, task.stop), distances
        )
        np.fill_diagonal(distances[:, task], -1)
        selected = np.argpartition(distances, count - 1, axis=1)[:, :count]
        order = np.argsort(np.take_along_axis(distances, selected, axis=1), axis=1)
        nearest[task] = np.take_along_axis(selected, order, axis=1)

    run_tasks(rank_clusters, split_range(len(centroids), _CENTROIDS_PER_TASK), thread_count)
    return nearest


def refine_clusters(
    space: LocalSpace,
    clusters: Clusters,
    cluster_size: int,
    rng: np.random.Generator,
    refinement_count: int,
) -> Clusters:
    """Continue k-means on `clusters`; see `cluster_rows`."""
    for _ in range(refinement_count):
        centroids = clusters.centroids
        candidates = find_nearest_clusters(centroids, _REFINEMENT_CANDIDATES, space.thread_count)
        clusters = _reassign_rows(space, clusters, candidates, centroids)
        clusters = _split_large_clusters(space, clusters, cluster_size, rng)
        _update_centroids(space, clusters)
    return clusters


def cluster_rows(
    space: LocalSpace, cluster_size: int, seed: int = 0, refinement_count: int = 1
) -> Clusters:
    """Cluster the rows by hierarchical k-means. The result does not depend on the thread count.

    Parameters
    ----------
    space : LocalSpace
    cluster_size : int
        The intended number of rows in a cluster. None has more than twice as many.
    seed : int, default=0
    refinement_count : int, default=1
        The number of times that each row then moves to the nearest of the nearby centroids.
    """
    rng = np.random.default_rng(seed)
    row_count = space.vectors.row_count
    positions = np.arange(row_count, dtype=np.int32)
    clusters = Clusters(positions, np.array([0, row_count]), space.origin[None].copy())
    clusters = _split_large_clusters(space, clusters, cluster_size, rng)
    clusters = refine_clusters(space, clusters, cluster_size, rng, refinement_count)
    if not refinement_count:
        _update_centroids(space, clusters)
    return clusters
