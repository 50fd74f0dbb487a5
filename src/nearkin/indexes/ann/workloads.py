"""Calibration queries of several kinds, with their exact neighbors.

Held-out rows alone are too easy: their near-duplicates lead a search straight to the answer, and
none of them lies between clusters or off the data.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin.indexes.ann.generator import CandidateGenerator
from nearkin.indexes.execution.batched_search import Searchable
from nearkin.indexes.params import SearchParams
from nearkin.indexes.queries import Queries
from nearkin.kernels.ann.search import MAX_HIDDEN_COUNT
from nearkin.kernels.sorting import NO_ID
from nearkin.utils.arrays import Array, Floats, Ints

_HELD_OUT_COUNT = 800
_MIDPOINT_COUNT = 800
_PERTURBED_COUNT = 300
_SHUFFLED_COUNT = 300
# A small segment gets a fraction of these counts, so that calibration costs about as much as its
# structure. The wider confidence bounds make its searches a little slower.
_FULL_SAMPLE_ROW_COUNT = 60_000
_MIN_SAMPLE_FRACTION = 0.4
_ISOLATED_FRACTION = 0.25
_PERTURBATION_RANGE = 0.2, 0.8  # times the difference of two random rows
_MIN_GAP_RATIO = 1.5  # of the squared distances outside and inside a group of near-duplicates
_MIN_GROUPED_FRACTION = 0.25  # below it, most held-out rows already act as new items


@dataclass(frozen=True)
class Workload:
    """Queries of one kind. The arrays have one row per query."""

    queries: Floats
    hidden_positions: Array
    """The stored rows that the query must not see, padded with -1."""
    true_distances: Floats
    """Padded with infinity."""
    true_ids: Ints

    def __len__(self) -> int:
        return len(self.queries)

    def select_queries(self, selection: slice | Ints) -> Self:
        return type(self)(
            self.queries[selection],
            self.hidden_positions[selection],
            self.true_distances[selection],
            self.true_ids[selection],
        )

    def compute_recalls(self, distances: Floats | None, ids: Ints) -> Floats:
        """Return each query's recall. With exact `distances`, a tie with the k-th is correct."""
        k = ids.shape[1]
        if distances is not None:
            is_correct = distances <= self.true_distances[:, k - 1 : k]
        else:
            query_keys = np.arange(len(ids))[:, None] << 40
            is_correct = np.isin(query_keys | ids, query_keys | self.true_ids[:, :k])
        recalls: Floats = is_correct.mean(axis=1)
        return recalls


def _find_first_duplicates(next_duplicate: Array, row_count: int) -> Ints:
    """Return, for each row, the position of the first with the same quantized vector."""
    first_positions = np.arange(row_count)
    sources = np.flatnonzero(next_duplicate >= 0)
    first_positions[next_duplicate[sources]] = sources
    while not np.array_equal(earlier := first_positions[first_positions], first_positions):
        first_positions = earlier
    return first_positions


class WorkloadFactory:
    def __init__(
        self, generator: CandidateGenerator, exact: Searchable, k: int, n_jobs: int | None
    ) -> None:
        """Workloads get `k` exact neighbors per query."""
        self._generator = generator
        self._vectors = generator.vectors
        self._exact = exact
        self._k = k
        self._n_jobs = n_jobs
        self._rng = np.random.default_rng(0)
        vectors = generator.vectors
        self._sample_fraction = np.clip(
            vectors.row_count / _FULL_SAMPLE_ROW_COUNT, _MIN_SAMPLE_FRACTION, 1
        )
        first_duplicates = _find_first_duplicates(generator.next_duplicate, vectors.row_count)
        self._position_by_id = np.zeros(vectors.ids.max() + 1, np.int64)
        self._position_by_id[vectors.ids] = first_duplicates[vectors.get_id_positions()]

    def scale_count(self, query_count: int) -> int:
        """Return the sample size for this segment, given the one for a large segment."""
        return round(query_count * self._sample_fraction)

    def _search_exactly(self, queries: Floats, params: SearchParams) -> tuple[Floats, Ints]:
        k = params.result_count
        params = params._replace(k=min(k, len(self._vectors.ids)))
        neighbors = self._exact.search(Queries(queries), params, len(queries), self._n_jobs)
        is_present = np.arange(k) < neighbors.counts[:, None]
        distances = np.full(is_present.shape, np.inf)
        ids = np.full(is_present.shape, NO_ID)
        distances[is_present] = neighbors.distances
        ids[is_present] = neighbors.ids
        return distances, ids

    def _search_other_rows(self, positions: Ints, k: int) -> tuple[Floats, Ints]:
        params = SearchParams(k, groups=self._position_by_id, excluded_groups=positions)
        return self._search_exactly(self._vectors.get_points(positions), params)

    def from_queries(self, queries: Floats) -> Workload:
        no_hidden = np.empty((len(queries), 0), np.int32)
        return Workload(queries, no_hidden, *self._search_exactly(queries, SearchParams(self._k)))

    def create_held_out(self) -> Workload:
        """Stored rows, each hidden from its own search."""
        candidates = self._generator.get_holdout_positions()
        positions = self._rng.permutation(candidates)[: self.scale_count(_HELD_OUT_COUNT)]
        truth = self._search_other_rows(positions, self._k)
        hidden = positions[:, None].astype(np.int32)
        return Workload(self._vectors.get_points(positions), hidden, *truth)

    def compute_squared_distances(self, workload: Workload) -> Floats:
        """Return the true distances as positive squared lengths, whatever the metric."""
        with np.errstate(all="ignore"):
            squared = self._generator.encoder.convert_from_metric(
                self._vectors.metric, workload.true_distances, workload.queries
            )
        return np.clip(np.nan_to_num(squared), 1e-30, 1e30)

    def hide_near_duplicates(self, held_out: Workload) -> Workload | None:
        """Also hide the neighbors before each query's widest distance gap, so it acts as new.

        Return None if few queries have such a gap.
        """
        squared = self.compute_squared_distances(held_out)[:, :MAX_HIDDEN_COUNT]
        if squared.shape[1] < 2:
            return None
        # The floor keeps an exact duplicate from masking the gap after the whole group.
        squared = np.maximum(squared, 1e-3 * squared[:, -1:])
        ratios = squared[:, 1:] / squared[:, :-1]
        ratios[np.isinf(held_out.true_distances[:, 1 : squared.shape[1]])] = 1
        group_sizes = np.where(ratios.max(axis=1) >= _MIN_GAP_RATIO, ratios.argmax(axis=1) + 1, 0)
        if np.mean(group_sizes > 0) < _MIN_GROUPED_FRACTION:
            return None
        positions = held_out.hidden_positions[:, 0].astype(np.int64)
        max_size = int(group_sizes.max())
        distances, ids = self._search_other_rows(positions, self._k + max_size)
        is_member = np.arange(max_size) < group_sizes[:, None]
        member_ids = np.where(is_member, ids[:, :max_size], 0)
        members = np.where(is_member, self._position_by_id[member_ids], -1)
        remaining_ranks = group_sizes[:, None] + np.arange(self._k)
        return Workload(
            held_out.queries,
            np.column_stack([positions, members]).astype(np.int32),
            np.take_along_axis(distances, remaining_ranks, axis=1),
            np.take_along_axis(ids, remaining_ranks, axis=1),
        )

    def select_isolated(self, workload: Workload) -> Workload:
        """The queries that are farthest from their 10th neighbor, in their original order."""
        distances = self.compute_squared_distances(workload)[:, 9]
        count = math.ceil(_ISOLATED_FRACTION * len(workload))
        return workload.select_queries(np.sort(np.argsort(distances, kind="stable")[-count:]))

    def _sample_points(self, count: int) -> Floats:
        positions = self._rng.integers(self._vectors.row_count, size=self.scale_count(count))
        return self._vectors.get_points(positions)

    def _to_queries(self, points: Floats) -> Floats:
        return Queries.from_rows(self._vectors.metric, np.nan_to_num(points)).rows

    def _from_points(self, points: Floats) -> Workload:
        return self.from_queries(self._to_queries(points))

    def create_midpoints(self) -> Workload:
        """Means of two random rows. They lie between clusters, with neighbors on both sides."""
        first, second = (self._sample_points(_MIDPOINT_COUNT) for _ in range(2))
        return self._from_points(first / 2 + second / 2)

    def create_new_midpoints(self) -> Workload:
        """Midpoints that must not see their two rows, which imitates the means of new rows.

        They have one true neighbor each.
        """
        id_positions = self._rng.integers(
            len(self._vectors.ids), size=(self.scale_count(_MIDPOINT_COUNT), 2)
        )
        hidden = self._position_by_id[self._vectors.ids[id_positions]]
        first, second = map(self._vectors.get_points, hidden.T)
        queries = self._to_queries(first / 2 + second / 2)
        distances, ids = self._search_exactly(queries, SearchParams(3))
        is_hidden = (self._position_by_id[ids][:, :, None] == hidden[:, None]).any(axis=2)
        # Duplicates of the two rows may fill the whole list.
        usable = np.flatnonzero(~is_hidden.all(axis=1))
        ranks = is_hidden.argmin(axis=1, keepdims=True)
        workload = Workload(
            queries,
            hidden.astype(np.int32),
            np.take_along_axis(distances, ranks, axis=1),
            np.take_along_axis(ids, ranks, axis=1),
        )
        return workload.select_queries(usable)

    def create_perturbed(self) -> Workload:
        """Rows that are moved off the data, along the directions in which the data vary."""
        origins, heads, tails = (self._sample_points(_PERTURBED_COUNT) for _ in range(3))
        scales = self._rng.uniform(*_PERTURBATION_RANGE, (len(origins), 1))
        with np.errstate(over="ignore"):
            return self._from_points(origins + scales * (heads - tails))

    def create_shuffled(self, scale: float) -> Workload:
        """Rows whose features are shuffled independently, which takes them far off the data.

        Their offsets from the center are multiplied by `scale`, which is at most 1.
        """
        shuffled = self._rng.permuted(self._sample_points(_SHUFFLED_COUNT), axis=0)
        return self._from_points(scale * shuffled + (1 - scale) * self._generator.encoder.center)
