"""Find the donors of one column's missing cells, by the other columns that predict it."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from nearkin.auto.training_fold import compute_explained_squares
from nearkin.cleaning.columns import EncodedTable, select_typical_rows
from nearkin.indexes import Index
from nearkin.indexes.params import SearchParams
from nearkin.indexes.store.vector_store import find_first_equal_rows
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Array, Bools, Floats, Ints

_SAMPLE_SIZE = 2000
_MAX_BIN_COUNT = 8
_MIN_ROWS_PER_BIN = 10
_MIN_EXPLAINED_SQUARES = 0.1  # so that without evidence, all features weigh the same
_MAX_FEATURES = 64
_WEIGHT_EXPONENT = 0.5
_SCRATCH_BYTES_PER_DONOR = 64
_MIN_PATTERN_ROWS = 256  # amortizes an index

type DonorConsumer = Callable[[Ints, Ints], None]
"""Receives rows that lack a value, and their donors of shape (receiver_count, k), nearest first."""


def _assign_bins(features: Floats, sample_rows: Ints) -> Array:
    """Return each value's quantile bin, from 0 to `_MAX_BIN_COUNT`."""
    sample = np.sort(features[sample_rows], axis=0)
    bin_count = max(2, min(_MAX_BIN_COUNT, len(sample) // _MIN_ROWS_PER_BIN))
    # The minimum is an edge too, so that a rare indicator is split.
    bins = (features > sample[0]).astype(np.int8)
    for edge in sample[np.arange(1, bin_count) * len(sample) // bin_count]:
        bins += features >= edge
    return bins


def _compute_relevance(bins: Array, response: Floats) -> Floats:
    """Return the variance of `response` that each feature's `bins` explain beyond chance."""
    row_count = len(bins)
    response = response - response.mean(axis=0)
    response /= np.sqrt((response**2).sum() / row_count) or 1
    explained_squares = compute_explained_squares(bins, _MAX_BIN_COUNT + 1, response)
    return np.maximum(explained_squares, _MIN_EXPLAINED_SQUARES) / row_count


def _group_by_pattern(is_missing: Bools) -> Iterator[tuple[Ints, Bools | None]]:
    """Yield the rows of each frequent pattern of missing features, then all others with None."""
    first_rows = find_first_equal_rows(np.packbits(is_missing, axis=1).copy(order="C"))
    pattern_sizes = np.bincount(first_rows)
    for first_row in np.flatnonzero(pattern_sizes >= _MIN_PATTERN_ROWS):
        yield np.flatnonzero(first_rows == first_row), is_missing[first_row]
    if len(other_rows := np.flatnonzero(pattern_sizes[first_rows] < _MIN_PATTERN_ROWS)):
        yield other_rows, None


class TableDonorSearch:
    """Searches a table's complete and incomplete rows alike.

    A column that the receiver lacks is left out of its distances. One that a donor lacks adds the
    expected squared difference, so that a row with few values is not near every other.
    """

    def __init__(self, encoded: EncodedTable, k: int) -> None:
        self._encoded = encoded
        self._points = encoded.points
        self._sources = encoded.feature_sources
        self._is_missing = np.column_stack([np.isnan(keys) for keys in encoded.keys])
        self._k = k
        # Ties go to the first donors, which in a sorted table would be its extreme rows.
        self._row_order = np.random.default_rng(0).permutation(len(encoded.points))

    @functools.cached_property
    def _bins(self) -> Array:
        return _assign_bins(self._points, self._row_order[:_SAMPLE_SIZE])

    def find_fill_values(self, column: int) -> tuple[Ints, Floats]:
        """Summarize the donors for the encoder `column`, which has some values but not all.

        Returns each row's most typical donor, or the row itself if it has a value; and each
        receiver's mean of its donors' keys. A row without other values has all rows as donors.
        """
        keys = self._encoded.keys[column]
        role = self._encoded.encoders[column].role
        source_rows = np.arange(len(keys))
        means = np.empty(len(keys))

        def aggregate_donors(receivers: Ints, donors: Ints) -> None:
            source_rows[receivers] = select_typical_rows(keys[donors], donors, role)
            means[receivers] = (keys[donors] / donors.shape[1]).sum(axis=1)

        is_missing = self._is_missing[:, column]
        if len(empty_rows := self._search_donors(column, aggregate_donors)):
            aggregate_donors(empty_rows, np.flatnonzero(~is_missing)[None])
        return source_rows, means[is_missing]

    def _select_features(self, column: int, donors: Ints) -> tuple[Ints, Floats]:
        """Return the most relevant features of the other columns, and their weights."""
        sample_rows = donors[:_SAMPLE_SIZE]
        is_response = self._sources == column
        response = self._points[np.ix_(sample_rows, is_response)]
        features = np.flatnonzero(~is_response)
        relevance = _compute_relevance(self._bins[sample_rows], response)[features]
        selection = np.argsort(-relevance, stable=True)[:_MAX_FEATURES]
        return features[selection], relevance[selection] ** _WEIGHT_EXPONENT

    def _search_donors(self, column: int, consume: DonorConsumer) -> Ints:
        """Pass on the donors for `column`, and return the receivers that have no other value."""
        receivers = np.flatnonzero(self._is_missing[:, column])
        donors = self._row_order[~self._is_missing[self._row_order, column]]
        features, weights = self._select_features(column, donors)
        points = self._points[:, features]
        is_missing = self._is_missing[:, self._sources[features]]
        weights *= points.std(axis=0) > 0
        missing_terms = np.sqrt(is_missing @ (points.var(axis=0) * weights**2))
        missing_terms[receivers] = 0
        points = np.column_stack([points * weights, missing_terms])
        k = min(self._k, len(donors))

        def consume_batch(rows: Ints, query_slice: slice, neighbors: Neighbors) -> None:
            consume(rows[query_slice], donors[neighbors.table(k)[1]])

        is_empty = is_missing[receivers].all(axis=1)
        if is_empty.all():
            return receivers
        searched_rows = receivers[~is_empty]
        for positions, pattern in _group_by_pattern(is_missing[searched_rows]):
            rows = searched_rows[positions]
            queries = points[rows]
            if pattern is None:
                queries[:, :-1][is_missing[rows]] = np.nan
                index = Index(points[donors], metric="nan_euclidean")
            else:  # the same ranking, by a metric that trees and quantized scans support
                is_kept = np.append(~pattern, True)
                queries = queries[:, is_kept]
                index = Index(points[np.ix_(donors, is_kept)], metric="euclidean")
            search = index.create_search(queries, SearchParams(k), {}, None)
            consume_rows = functools.partial(consume_batch, rows)
            search.for_each_batch(consume_rows, _SCRATCH_BYTES_PER_DONOR * k)
        return receivers[is_empty]
