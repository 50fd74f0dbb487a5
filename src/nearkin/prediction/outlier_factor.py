"""Local densities and outlier factors.

See Breunig et al., "LOF: Identifying Density-Based Local Outliers" (2000).
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Floats, Ints
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range

_DISTANCE_EPSILON = 1e-10
"""scikit-learn adds this to each mean distance. Rows that are no farther apart are duplicates."""
_BYTES_PER_NEIGHBOR = 16
_NEIGHBORS_PER_TASK = 2**16


def _sum_rows(values: Floats) -> Floats:
    return np.einsum("ij->i", values)  # several times as fast as `sum` for short rows


class LocalDensities(NamedTuple):
    """By id, each stored row's distance to its k-th neighbor and its reachability density."""

    k: int
    k_distances: Floats
    densities: Floats

    def compute_densities(self, distances: Floats, ids: Ints) -> Floats:
        """Return the density of each query, from its neighbors of shape (query_count, k)."""
        reachability = self.k_distances.take(ids)
        np.maximum(reachability, distances, out=reachability)
        return 1 / (_sum_rows(reachability) / self.k + _DISTANCE_EPSILON)

    def compute_mean_densities(self, ids: Ints) -> Floats:
        """Return the mean density of each query's neighbors."""
        return _sum_rows(self.densities.take(ids)) / self.k

    def compute_factors(self, neighbors: Neighbors) -> Floats:
        """Return the outlier factors of queries that are not stored rows."""
        distances, ids = neighbors.table(self.k)
        return self.compute_mean_densities(ids) / self.compute_densities(distances, ids)


def _replace_zero_k_distances(
    index: Index, neighbor_ids: Ints, k_distances: Floats, n_jobs: int | None
) -> None:
    """Give each row whose neighbors are all duplicates a positive k-distance, in place.

    It is the distance to the k-th row that differs, times the square root of the fraction of rows
    without so many duplicates. That factor is about 1 if duplicates are rare. If they are the rule,
    it makes the few other rows outliers.
    """
    is_duplicate = k_distances <= _DISTANCE_EPSILON
    if not is_duplicate.any():
        return
    row_ids = index.ids
    duplicate_ids = row_ids[is_duplicate]
    # Ties go to the lowest id, so duplicates agree on it as their group.
    groups = np.arange(index.id_count)
    groups[duplicate_ids] = np.minimum(duplicate_ids, neighbor_ids.min(axis=1)[is_duplicate])
    _, first_positions, group_indices = np.unique(
        groups[duplicate_ids], return_index=True, return_inverse=True
    )
    params = SearchParams(neighbor_ids.shape[1], groups=groups)
    query_ids = duplicate_ids[first_positions]
    others = index.create_search(None, params, {}, n_jobs, query_ids=query_ids).find_neighbors()
    radii = np.zeros(len(others))
    has_others = others.counts > 0
    radii[has_others] = others.distances[others.offsets[1:][has_others] - 1]

    is_known = radii > _DISTANCE_EPSILON
    known_radii = np.concatenate([radii[is_known], k_distances[~is_duplicate]])
    radii[~is_known] = np.median(known_radii) if len(known_radii) else 1.0
    distinct_fraction = max(len(row_ids) - len(duplicate_ids), 1) / len(row_ids)
    k_distances[is_duplicate] = radii[group_indices] * math.sqrt(distinct_fraction)


def find_stored_neighbors(index: Index, k: int, n_jobs: int | None) -> Neighbors:
    """Return each stored row's k nearest other rows."""
    search = index.create_search(None, SearchParams(k), {}, n_jobs)
    result_bytes = _BYTES_PER_NEIGHBOR * k
    if search.query_bytes <= result_bytes:
        # The result dominates the memory, and one batch saves its copy and many cache misses.
        search.batch_bytes = max(search.batch_bytes, 3 * result_bytes * search.query_count)
    return search.find_neighbors()


def compute_outlier_factors(
    index: Index, neighbors: Neighbors, k: int, n_jobs: int | None
) -> tuple[LocalDensities, Floats]:
    """Return the densities and the factors of the stored rows, given their k nearest other rows."""
    distances, ids = neighbors.table(k)
    row_ids = index.ids
    k_distances = distances[:, -1].copy()
    _replace_zero_k_distances(index, ids, k_distances, n_jobs)
    local = LocalDensities(k, np.zeros(index.id_count), np.zeros(index.id_count))
    local.k_distances[row_ids] = k_distances
    factors = np.empty(len(row_ids))

    def fill_densities(rows: slice) -> None:
        local.densities[row_ids[rows]] = local.compute_densities(distances[rows], ids[rows])

    def fill_factors(rows: slice) -> None:
        factors[rows] = local.compute_mean_densities(ids[rows]) / local.densities[row_ids[rows]]

    tasks = split_range(len(row_ids), 1 + _NEIGHBORS_PER_TASK // k)
    run_tasks(fill_densities, tasks, get_thread_count(n_jobs))
    run_tasks(fill_factors, tasks, get_thread_count(n_jobs))
    return local, factors
