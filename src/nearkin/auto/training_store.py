"""The training rows of a model, as an immutable value whose updated copies share memory."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from nearkin.auto.dataset import Dataset, FeatureLayout
from nearkin.indexes.store.live_ids import LiveIds
from nearkin.tables.encoding import EncodedRows
from nearkin.tables.text_column import TextColumn
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows
from nearkin.utils.dynamic_array import append_rows, reserve_capacity
from nearkin.utils.file_watch import MappedFileWatch, watch_mapped_array
from nearkin.utils.lazy import Lazy
from nearkin.utils.validation import as_ids


def make_appendable(rows: Rows) -> Rows:
    """Copy `rows` with spare capacity. Sparse and memory-mapped rows are returned as they are."""
    return reserve_capacity(rows) if isinstance(rows, np.ndarray) and rows.flags.writeable else rows


def _append_block(blocks: tuple[Rows, ...], rows: Rows) -> tuple[Rows, ...]:
    """Dense rows stay in one block. Sparse blocks merge geometrically, at amortized cost."""
    if isinstance(rows, np.ndarray):
        return (append_rows(blocks[0], rows),)
    while blocks and blocks[-1].shape[0] <= 2 * rows.shape[0]:
        rows = sparse.vstack([blocks[-1], rows], "csr")
        blocks = blocks[:-1]
    return (*blocks, rows)


def _add_code_counts(counts: Ints, codes: Ints, sign: int) -> Ints:
    """Return `counts` plus `sign` times the occurrences of the non-negative `codes`."""
    updated = sign * np.bincount(codes[codes >= 0], minlength=len(counts))
    updated[: len(counts)] += counts
    return updated


@dataclass(frozen=True, eq=False)
class TrainingStore:
    """Encoded rows and targets by *row index*: the position that breaks distance ties.

    A removed row keeps its row index, with a tombstone in `live_rows`, until `compact`. Users see
    *ids*, which never change.
    """

    layout: FeatureLayout
    feature_blocks: tuple[Rows, ...]
    codes: Ints
    unknown: Bools
    levels: Ints
    texts: tuple[TextColumn, ...]
    targets: Array
    groups: Ints | None
    times: Ints | None
    ids: Ints
    next_id: int
    live_rows: LiveIds
    """The live row indices, which are the ids in each member's index."""
    file_watch: MappedFileWatch | None
    """Set while the matrices are memory-mapped from a model file."""

    # Counts over the live rows.
    class_counts: Ints
    """By class code; empty for regression."""
    level_sizes: tuple[Ints, ...]
    """For each category, the row count of each level."""
    unknown_counts: Ints
    """For each table column, the number of missing values."""
    all_unknown_count: int

    class_weights: Floats
    """By class code."""
    shuffled_count: int
    """The ids of later rows ascend, and exceed those of these first rows."""
    shuffled_id_order: Lazy[tuple[Ints, Ints]]
    """The sorted ids of the shuffled rows, and their row indices."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, ids: Ints | None = None, next_id: int = 0) -> Self:
        row_count = len(dataset)
        rows = dataset.rows
        class_weights = np.ones(dataset.class_count)
        if dataset.class_count:
            class_weights[dataset.targets] = dataset.weights
        uncounted = cls(
            layout=dataset.layout,
            feature_blocks=(make_appendable(rows.features),),
            codes=make_appendable(rows.codes),
            unknown=make_appendable(rows.unknown),
            levels=make_appendable(rows.levels),
            texts=rows.texts,
            targets=make_appendable(dataset.targets),
            groups=make_appendable(dataset.groups),
            times=make_appendable(dataset.times),
            ids=make_appendable(np.arange(row_count) if ids is None else ids),
            next_id=next_id or row_count,
            live_rows=LiveIds.from_count(row_count),
            file_watch=watch_mapped_array(rows.unknown),
            class_counts=np.zeros(dataset.class_count, np.int64),
            level_sizes=(np.zeros(0, np.int64),) * rows.levels.shape[1],
            unknown_counts=np.zeros(rows.unknown.shape[1], np.int64),
            all_unknown_count=0,
            class_weights=class_weights,
            shuffled_count=row_count,
            shuffled_id_order=Lazy(),
        )
        return uncounted._update_counts(slice(None), 1)

    def _update_counts(self, row_indices: Ints | slice, sign: int) -> Self:
        targets = self.targets[row_indices]
        unknown = self.unknown[row_indices]
        class_counts = self.class_counts
        if self.class_count:
            class_counts = _add_code_counts(class_counts, targets, sign)
        level_sizes = tuple(
            _add_code_counts(sizes, levels, sign)
            for sizes, levels in zip(self.level_sizes, self.levels[row_indices].T, strict=True)
        )
        return replace(
            self,
            class_counts=class_counts,
            level_sizes=level_sizes,
            unknown_counts=self.unknown_counts + sign * unknown.sum(axis=0),
            all_unknown_count=self.all_unknown_count + sign * int(unknown.all(axis=1).sum()),
        )

    def check_file_unchanged(self) -> None:
        if self.file_watch:
            self.file_watch.check_unchanged()

    @cached_property
    def _features(self) -> Rows:
        blocks = self.feature_blocks
        return blocks[0] if len(blocks) == 1 else sparse.vstack(blocks, "csr")

    @property
    def rows(self) -> EncodedRows:
        """Every row, including the removed ones."""
        self.check_file_unchanged()
        return EncodedRows(self._features, self.codes, self.unknown, self.levels, self.texts)

    @property
    def class_count(self) -> int:
        """The number of class codes, including unused ones; 0 for regression."""
        return len(self.class_counts)

    @property
    def feature_count(self) -> int:
        return self.feature_blocks[0].shape[1]

    @property
    def live_count(self) -> int:
        return len(self.live_rows)

    @property
    def removed_count(self) -> int:
        return self.live_rows.id_count - self.live_count

    @cached_property
    def live_mask(self) -> Bools:
        return self.live_rows.to_mask()

    @property
    def live_indices(self) -> Ints:
        return self.live_rows.to_array()

    @property
    def split_method(self) -> str:
        """What separates held-out rows from training rows."""
        if self.groups is None:
            return "random" if self.times is None else "time"
        return "groups" if self.times is None else "groups and time"

    @cached_property
    def _split_labels(self) -> list[Ints | None]:
        dataset = self.to_dataset()
        return [
            None if labels is None else self._scatter_to_live_rows(labels)
            for labels in (dataset.split_groups, dataset.original_rows)
        ]

    @property
    def split_groups(self) -> Ints | None:
        """`Dataset.split_groups` by row index."""
        return self._split_labels[0]

    @property
    def original_rows(self) -> Ints | None:
        """By row index, a label that the copies of a row share; None if no row has a copy."""
        return self._split_labels[1]

    def _scatter_to_live_rows(self, live_values: Ints) -> Ints:
        values = np.zeros(len(self.ids), np.int64)
        values[self.live_mask] = live_values
        return values

    def compute_row_weights(self) -> Floats:
        return self.class_weights[self.targets] if self.class_count else np.ones(len(self.targets))

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether no live row has a negative target."""
        return bool(self.targets.min(where=self.live_mask, initial=0) >= 0)

    @cached_property
    def prior(self) -> Floats:
        """The estimate without any feature: weighted class frequencies, or the mean target."""
        if not self.class_count:
            return self.targets[self.live_mask].mean(keepdims=True)
        totals = self.class_counts * self.class_weights
        return totals / totals.sum()

    @cached_property
    def _copy_labels(self) -> Lazy[Ints]:
        return Lazy()

    def to_dataset(self) -> Dataset:
        """Return the live rows, in the order of `live_indices`."""
        dataset = Dataset(
            self.rows,
            self.layout,
            self.targets,
            self.class_count,
            self.compute_row_weights(),
            self.groups,
            self.times,
        )
        if self.removed_count:
            dataset = dataset.take(self.live_indices)
        return replace(dataset, copy_labels=self._copy_labels)

    def sample_rows(self, max_count: int) -> tuple[EncodedRows, Array]:
        """Return up to `max_count` live rows and their targets, added rows in proportion."""
        row_count = len(self.ids)
        row_indices = np.arange(0, row_count, 1 + row_count // max_count)
        row_indices = self.live_rows.filter(row_indices)
        return self.rows.take(row_indices), self.targets[row_indices]

    def _sort_shuffled_ids(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.ids[: self.shuffled_count])
        return self.ids[order], order

    def find_row_indices(self, ids: int | Iterable[int]) -> Ints:
        """Return the row index of each id. Raises `KeyError` for an unknown or removed id."""
        ids = as_ids(ids)
        sorted_ids, order = self.shuffled_id_order.get(self._sort_shuffled_ids)
        among_shuffled = order[np.minimum(np.searchsorted(sorted_ids, ids), len(order) - 1)]
        among_added = self.shuffled_count + np.searchsorted(self.ids[self.shuffled_count :], ids)
        among_added = np.minimum(among_added, len(self.ids) - 1)
        row_indices = np.where(ids <= sorted_ids[-1], among_shuffled, among_added)
        is_absent = (self.ids[row_indices] != ids) | ~self.live_mask[row_indices]
        if is_absent.any():
            raise KeyError(f"No stored row has id {ids[is_absent][0]}.")
        return row_indices

    def with_rows(self, rows: EncodedRows, targets: Array, ids: Ints, next_id: int) -> Self:
        """Return a store with more rows, each in a new group and later than every earlier row."""
        self.check_file_unchanged()
        # Group numbers and time ranks are below `self.next_id`, so the ids serve as new ones.
        extended = replace(
            self,
            feature_blocks=_append_block(self.feature_blocks, rows.features),
            codes=append_rows(self.codes, rows.codes),
            unknown=append_rows(self.unknown, rows.unknown),
            levels=append_rows(self.levels, rows.levels),
            texts=tuple(map(TextColumn.with_rows, self.texts, rows.texts, strict=True)),
            targets=append_rows(self.targets, targets),
            groups=None if self.groups is None else append_rows(self.groups, ids),
            times=None if self.times is None else append_rows(self.times, ids),
            ids=append_rows(self.ids, ids),
            next_id=next_id,
            live_rows=self.live_rows.add(len(ids)),
            file_watch=None,  # appending copies mapped arrays
        )
        return extended._update_counts(slice(len(self.ids), None), 1)

    def without_rows(self, row_indices: Ints) -> Self:
        """Return a store with tombstones at the distinct, live `row_indices`."""
        self.check_file_unchanged()
        live_rows = self.live_rows.remove(row_indices)
        return replace(self, live_rows=live_rows)._update_counts(row_indices, -1)

    def compact(self) -> Self:
        """Return a store without tombstones, in which row indices differ."""
        return self.from_dataset(self.to_dataset(), self.ids[self.live_mask], self.next_id)

    def with_split_keys(self, groups: Ints | None, times: Ints | None) -> Self:
        """Return a store with these keys, in the order of `live_indices`. None keeps the old."""
        return replace(
            self,
            groups=self.groups if groups is None else self._scatter_to_live_rows(groups),
            times=self.times if times is None else self._scatter_to_live_rows(times),
        )

    def with_fill(self, column_index: int, feature_indices: Ints, fill: Floats) -> Self:
        """Return a store in which one column's missing values have the features `fill`."""
        features = reserve_capacity(self.rows.features)
        missing_indices = np.flatnonzero(self.unknown[:, column_index])
        features[missing_indices[:, None], feature_indices] = fill
        return replace(self, feature_blocks=(features,))
