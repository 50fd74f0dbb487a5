"""`Neighbors`: the result of a search, and all that prediction and diagnostics consume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nearkin.kernels.sorting import sort_runs
from nearkin.utils.arrays import Array, Bools, Floats, Ints, compute_offsets
from nearkin.utils.introspection import hide_members
from nearkin.utils.parallel import copy_in_parallel
from nearkin.utils.state import set_module


@set_module("nearkin")
@hide_members(
    "allocate",
    "concatenate",
    "filter",
    "from_table",
    "get_kth_distances",
    "get_ranks",
    "head_with_ties",
    "insert_lists",
    "repeat_per_neighbor",
    "slice_queries",
    "split",
    "write_batch",
)
@dataclass(slots=True)
class Neighbors:
    """The neighbors of several queries, in CSR layout. Each list is ordered by (distance, id).

    Attributes
    ----------
    distances : ndarray of float64 of shape (n_neighbors,)
    ids : ndarray of int64 of shape (n_neighbors,)
    offsets : ndarray of int64 of shape (n_queries + 1,)
        The neighbors of query i are at `offsets[i]:offsets[i + 1]`, so counts may differ.

    Examples
    --------
    >>> import nearkin as nk
    >>> neighbors = nk.BruteForce([[0.0], [1.0], [5.0]]).search([[0.0], [4.0]], radius=1)
    >>> neighbors.ids, neighbors.offsets
    (array([0, 1, 2]), array([0, 2, 3]))
    """

    distances: Floats
    ids: Ints
    offsets: Ints

    @staticmethod
    def allocate(offsets: Ints, capacity: int | None = None) -> Neighbors:
        """Return uninitialized lists with `capacity` entries, by default `offsets[-1]`."""
        size = offsets[-1] if capacity is None else capacity
        return Neighbors(np.empty(size), np.empty(size, np.int64), offsets)

    @staticmethod
    def from_table(distances: Floats, ids: Ints) -> Neighbors:
        """Wrap two arrays of shape (n_queries, k). This is the inverse of `table`."""
        return Neighbors(distances.ravel(), ids.ravel(), np.arange(0, ids.size + 1, ids.shape[1]))

    @staticmethod
    def concatenate(batches: Sequence[Neighbors]) -> Neighbors:
        """Join the results for consecutive batches of queries."""
        return Neighbors(
            np.concatenate([batch.distances for batch in batches]),
            np.concatenate([batch.ids for batch in batches]),
            compute_offsets(np.concatenate([batch.counts for batch in batches])),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def counts(self) -> Ints:
        """The number of neighbors of each query, with shape (n_queries,)."""
        return self.offsets[1:] - self.offsets[:-1]

    def table(self, k: int) -> tuple[Floats, Ints]:
        """Return the lists as matrices, without a copy.

        Parameters
        ----------
        k : int
            The number of neighbors, which every query must have.

        Returns
        -------
        distances, ids : ndarray of shape (n_queries, k)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.BruteForce([[0.0], [1.0], [5.0]]).search([[4.0]], k=2).table(2)
        (array([[1., 3.]]), array([[2, 1]]))
        """
        if len(self.ids) != k * len(self):
            query = np.flatnonzero(self.counts != k)[0]
            raise ValueError(
                f"{k} neighbors per sample are required, but query {query} has only "
                f"{self.counts[query]}. The other rows are filtered out or have no distance to it."
            )
        return self.distances.reshape(-1, k), self.ids.reshape(-1, k)

    def head(self, k: int) -> Neighbors:
        """Keep the first k neighbors of each query.

        Parameters
        ----------
        k : int

        Returns
        -------
        neighbors : Neighbors
            Equal to the result of an exact search for k.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.BruteForce([[0.0], [1.0], [5.0]]).search([[4.0]], k=3).head(1).ids
        array([2])
        """
        return self.filter(self.get_ranks() < k)

    @staticmethod
    def merge(parts: Sequence[Neighbors], k: int | None = None) -> Neighbors:
        """Combine the results of the same queries on disjoint sets of rows.

        Parameters
        ----------
        parts : sequence of Neighbors
        k : int, optional
            The number of neighbors to keep for each query. With None or 0, all are kept.

        Returns
        -------
        neighbors : Neighbors

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.BruteForce([[0.0], [1.0], [5.0]])
        >>> first = index.search([[4.0]], k=2, mask=[True, True, False])
        >>> second = index.search([[4.0]], k=2, mask=[False, False, True])
        >>> nk.Neighbors.merge([first, second], k=2).ids
        array([2, 1])
        """
        if len(parts) == 1:
            return parts[0]
        merged = Neighbors.allocate(np.sum([part.offsets for part in parts], axis=0))
        write_offsets = merged.offsets[:-1].copy()
        for part in parts:
            positions = part.repeat_per_neighbor(write_offsets) + part.get_ranks()
            merged.distances[positions] = part.distances
            merged.ids[positions] = part.ids
            write_offsets += part.counts
        sort_runs(merged.distances, merged.ids, merged.offsets, merged.counts)
        return merged.head(k) if k else merged

    def head_with_ties(self, k: int) -> Neighbors:
        """Return the first k neighbors of each query, and all others at the k-th distance."""
        return self.filter(self.distances <= self.repeat_per_neighbor(self.get_kth_distances(k)))

    def repeat_per_neighbor(self, query_values: Array) -> Array:
        """Expand values of shape (n_queries, ...) to shape (n_neighbors, ...)."""
        return np.repeat(query_values, self.counts, axis=0)

    def get_ranks(self) -> Ints:
        """Return each neighbor's index in its list, with shape (n_neighbors,)."""
        return np.arange(len(self.ids)) - self.repeat_per_neighbor(self.offsets[:-1])

    def get_kth_distances(self, k: int) -> Floats:
        """Return each query's k-th distance, or infinity if it has fewer than k neighbors."""
        distances = np.full(len(self), np.inf)
        has_k = self.counts >= k
        distances[has_k] = self.distances[self.offsets[:-1][has_k] + k - 1]
        return distances

    def filter(self, mask: Bools) -> Neighbors:
        """Return the neighbors for which `mask`, of shape (n_neighbors,), is True."""
        return Neighbors(self.distances[mask], self.ids[mask], compute_offsets(mask)[self.offsets])

    def split(self, values: Array) -> Array:
        """Split values of shape (n_neighbors,) into an object array with a view for each query."""
        offsets = self.offsets.tolist()
        views = map(values.__getitem__, map(slice, offsets, offsets[1:], strict=False))
        return np.fromiter(views, dtype=object, count=len(self))

    def slice_queries(self, start: int, stop: int) -> Neighbors:
        """Return a view of the lists of the queries `start:stop`."""
        entries = slice(self.offsets[start], self.offsets[stop])
        offsets = self.offsets[start : stop + 1] - entries.start
        return Neighbors(self.distances[entries], self.ids[entries], offsets)

    def insert_lists(self, lists: Neighbors, counts: Ints) -> Neighbors:
        """Return a copy in which `lists`, in order, replace the empty lists where `counts` > 0."""
        combined = Neighbors.allocate(compute_offsets(self.counts + counts))
        is_inserted = combined.repeat_per_neighbor(counts > 0)
        for source, mask in ((self, ~is_inserted), (lists, is_inserted)):
            combined.distances[mask] = source.distances
            combined.ids[mask] = source.ids
        return combined

    def write_batch(self, query_slice: slice, batch: Neighbors, thread_count: int = 1) -> None:
        """Append the next queries' lists. The arrays resize in place, so must have no views."""
        start = self.offsets[query_slice.start]
        self.offsets[query_slice.start : query_slice.stop + 1] = batch.offsets + start
        stop = self.offsets[query_slice.stop]
        for target, values in ((self.distances, batch.distances), (self.ids, batch.ids)):
            if stop > len(target) or query_slice.stop == len(self):
                target.resize(stop, refcheck=False)
            copy_in_parallel(values, target[start:stop], thread_count)
