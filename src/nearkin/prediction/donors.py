"""The search for donors: the nearest rows that have a value in the column to impute."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Array, Bools, Floats, Ints

_MIN_SHARED_DONOR_FRACTION = 0.25
"""Below this fraction of donors, a column's own search is faster than lengthening a shared one."""
_DONOR_COUNT_DEVIATIONS = 3
_SCRATCH_BYTES_PER_NEIGHBOR = 64


class Donors(NamedTuple):
    """The donors of some missing cells in one column, nearest first."""

    column: int
    receivers: Ints
    """The indices of the queries."""
    distances: Floats
    """Of shape (receiver_count, k), with NaN after a receiver's last donor."""
    ids: Ints
    """Of the same shape. An entry whose distance is NaN is arbitrary."""


type DonorConsumer = Callable[[Donors], None]


def _pad_neighbors(neighbors: Neighbors, k: int) -> tuple[Floats, Ints]:
    """Return lists of up to `k` neighbors as matrices that are padded with NaN and 0."""
    if len(neighbors.ids) == k * len(neighbors):
        return neighbors.table(k)
    is_neighbor = np.arange(k) < neighbors.counts[:, None]
    distances = np.full(is_neighbor.shape, np.nan)
    distances[is_neighbor] = neighbors.distances
    ids = np.zeros(is_neighbor.shape, np.int64)
    ids[is_neighbor] = neighbors.ids
    return distances, ids


def select_donors(distances: Floats, ids: Ints, is_donor: Bools, k: int) -> tuple[Floats, Ints]:
    """Return the first `k` donors in each list of neighbors. `is_donor` is indexed by id."""
    distances = np.where(is_donor[ids], distances, np.nan)
    positions = np.argsort(np.isnan(distances), axis=1, stable=True)[:, :k]
    return np.take_along_axis(distances, positions, 1), np.take_along_axis(ids, positions, 1)


class DonorSearch(NamedTuple):
    """Finds up to `k` donors for each missing cell, in batches of bounded memory."""

    rows: Index
    is_observed: Bools
    """Of shape (column_count, row_count): whether each stored row can donate to each column."""
    k: int
    n_jobs: int | None

    def for_each_batch(self, queries: Array, is_missing: Bools, consume: DonorConsumer) -> None:
        """Pass on the donors of each cell of `is_missing`, of shape (query_count, column_count).

        One search for a few more than k neighbors serves all the missing cells of a query. Only a
        cell that gets fewer than k donors from it needs a search among its column's donors.
        """
        is_pending = is_missing.copy()
        donor_fractions = self.is_observed.mean(axis=1)
        is_shared = (donor_fractions >= _MIN_SHARED_DONOR_FRACTION) & is_missing.any(axis=0)
        if np.count_nonzero(is_shared) > 1:
            fraction = donor_fractions[is_shared].min()
            margin = _DONOR_COUNT_DEVIATIONS * math.sqrt(self.k * (1 - fraction))
            # A query may itself be a stored row, which is no donor.
            search_k = min(math.ceil((self.k + margin) / fraction) + 1, len(self.rows))
            self._search_shared(queries, is_pending, np.flatnonzero(is_shared), search_k, consume)
        for column in np.flatnonzero(is_pending.any(axis=0)).tolist():
            self._search_column(queries, np.flatnonzero(is_pending[:, column]), column, consume)

    def _count_donors(self, column: int) -> int:
        return min(self.k, int(np.count_nonzero(self.is_observed[column])))

    def _search_shared(
        self,
        queries: Array,
        is_pending: Bools,
        columns: Ints,
        search_k: int,
        consume: DonorConsumer,
    ) -> None:
        """Serve the cells of `columns` that one search can, and clear them in `is_pending`."""
        receivers = np.flatnonzero(is_pending[:, columns].any(axis=1))

        def consume_batch(query_slice: slice, neighbors: Neighbors) -> None:
            distances, ids = _pad_neighbors(neighbors, search_k)
            batch_receivers = receivers[query_slice]
            is_exhaustive = neighbors.counts < search_k
            for column in columns.tolist():
                positions = np.flatnonzero(is_pending[batch_receivers, column])
                donor_distances, donor_ids = select_donors(
                    distances[positions],
                    ids[positions],
                    self.is_observed[column],
                    self._count_donors(column),
                )
                is_complete = ~np.isnan(donor_distances[:, -1]) | is_exhaustive[positions]
                served = batch_receivers[positions[is_complete]]
                if len(served):
                    is_pending[served, column] = False
                    consume(
                        Donors(column, served, donor_distances[is_complete], donor_ids[is_complete])
                    )

        search = self.rows.create_search(
            queries[receivers], SearchParams(search_k), {}, self.n_jobs
        )
        search.for_each_batch(consume_batch, _SCRATCH_BYTES_PER_NEIGHBOR * search_k)

    def _search_column(
        self, queries: Array, receivers: Ints, column: int, consume: DonorConsumer
    ) -> None:
        k = self._count_donors(column)

        def consume_batch(query_slice: slice, neighbors: Neighbors) -> None:
            consume(Donors(column, receivers[query_slice], *_pad_neighbors(neighbors, k)))

        params = SearchParams(k, id_mask=self.is_observed[column])
        search = self.rows.create_search(queries[receivers], params, {}, self.n_jobs)
        search.for_each_batch(consume_batch, _SCRATCH_BYTES_PER_NEIGHBOR * k)
