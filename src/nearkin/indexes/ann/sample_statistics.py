"""Measures a sample of rows to decide how they are encoded.

The points are centered and scaled, so the default origin is 0.
"""

import functools
from collections.abc import Callable

import numpy as np

from nearkin.kernels.linear_algebra import PackedMatrix
from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.parallel import run_tasks, split_range

MAX_ORIGIN_COUNT = 1024
PROBE_COUNT = 128
_CHUNK_SIZE = 512
_MIN_RESOLVED_RATIO = 0.15**2  # of the squared distances to a neighbor and to the origin
_RERANKED_GROUP_SIZE = 64  # smaller groups of close rows are told apart by re-ranking
_MIN_GROUP_SAMPLE_SIZE = 4
_MIN_UNRESOLVED_PROBES = 2
_MANHATTAN_NEIGHBOR_COUNT = 30


class Sample:
    """Points in random order. Its methods give the same bits with any number of threads."""

    def __init__(self, points: Array, thread_count: int) -> None:
        self.points = points
        self._thread_count = thread_count
        self.norms = np.concatenate(
            self._map_chunks(lambda chunk: np.square(points[chunk]).sum(axis=1))
        )

    def _map_chunks(self, function: Callable[[slice], Array]) -> list[Array]:
        return run_tasks(function, split_range(len(self.points), _CHUNK_SIZE), self._thread_count)

    def find_neighbors(self, probes: slice, k: int) -> tuple[Array, Ints]:
        """Return the ascending squared distances and the indices of the k nearest points."""
        matrix = PackedMatrix(self.points[probes].T)

        def compute_distances(chunk: slice) -> Array:
            products = matrix.apply(self.points[chunk])
            return (self.norms[chunk, None] - 2 * products + self.norms[probes]).T

        distances = np.hstack(self._map_chunks(compute_distances))
        indices = np.argpartition(distances, k - 1, axis=1)[:, :k]
        order = np.argsort(np.take_along_axis(distances, indices, axis=1), axis=1)
        indices = np.take_along_axis(indices, order, axis=1)
        return np.take_along_axis(distances, indices, axis=1), indices

    def compute_scatter(self, start: int) -> Floats:
        """Return the scatter matrix of the points from `start`, with outliers damped."""
        weights = 1 / np.sqrt(self.norms + np.median(self.norms) + 1e-30)
        weights[:start] = 0

        def compute_part(rows: slice) -> Array:
            damped = self.points[rows] * weights[rows, None]
            return PackedMatrix(damped).apply(damped.T)

        # Each part's result is no larger than its points.
        parts = split_range(len(weights), max(_CHUNK_SIZE, self.points.shape[1]))
        return functools.reduce(np.add, run_tasks(compute_part, parts, self._thread_count)).astype(
            np.float64
        )


def get_group_size(sample_size: int, row_count: int) -> int:
    """Return how many close points of a sample make a dense region."""
    return max(_MIN_GROUP_SAMPLE_SIZE, _RERANKED_GROUP_SIZE * sample_size // row_count)


def has_dense_regions(group_radii: Array, norms: Array) -> bool:
    """Return whether `select_origins` may find any, given squared lengths for a few probes."""
    unresolved_count = int(np.count_nonzero(group_radii < _MIN_RESOLVED_RATIO * norms))
    return unresolved_count >= _MIN_UNRESOLVED_PROBES


def select_origins(sample: Sample, group_size: int) -> Floats:
    """Return the centers of the regions that are too dense for byte codes relative to 0."""
    points = sample.points
    origins = np.zeros((1, points.shape[1]))
    for probes in split_range(len(points), PROBE_COUNT):
        previous_count = len(origins)
        groups = sample.find_neighbors(probes, group_size)[1]
        radii = np.square(points[probes] - points[groups[:, -1]]).sum(axis=1)
        unresolved_count = 0
        for point, group, radius in zip(points[probes], groups, radii, strict=True):
            origin_distances = np.square(origins - point).sum(axis=1)
            # Identical rows need no resolution.
            is_unresolved = (radius > 0) & (radius < _MIN_RESOLVED_RATIO * origin_distances)
            unresolved_count += is_unresolved[:previous_count].all()
            if is_unresolved.all() and len(origins) < MAX_ORIGIN_COUNT:
                origins = np.vstack([origins, points[group].mean(axis=0)])
        if unresolved_count < _MIN_UNRESOLVED_PROBES:
            return origins[1:previous_count]
        if len(origins) == MAX_ORIGIN_COUNT:
            break
    return origins[1:]


def estimate_manhattan_error(sample: Sample) -> float:
    """Return the standard error of Euclidean distance as an estimate of Manhattan distance.

    It is that of the logarithm of their squares, among the neighbors of one point.
    """
    points = sample.points
    probes = slice(PROBE_COUNT)
    k = min(_MANHATTAN_NEIGHBOR_COUNT, len(points))
    variances = []
    neighbors = sample.find_neighbors(probes, k)[1]
    for point, indices in zip(points[probes], neighbors, strict=True):
        differences = np.abs(points[indices] - point)
        sums = differences.sum(axis=1, keepdims=True)
        is_distinct = sums[:, 0] > 0
        if is_distinct.any():
            ratios = np.square(differences[is_distinct] / sums[is_distinct]).sum(axis=1)
            variances.append(np.log(ratios).var())
    return float(np.sqrt(np.mean(variances))) if variances else 0.0
