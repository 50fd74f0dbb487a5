"""The encoded rows and targets on which the automatic model is tuned."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nearkin.auto.duplicates import find_original_rows
from nearkin.tables.encoding import INDICATOR, EncodedRows, FeatureEncoder
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows
from nearkin.utils.lazy import Lazy

_MAX_RESPONSE_COLUMNS = 32
_TIME_PERIOD_COUNT = 20
_MIN_SPLIT_KEY_COUNT = 3


class FeatureLayout(NamedTuple):
    """How encoded features map to table columns. Every field is empty for sparse rows."""

    kinds: Ints
    """The kind of each feature; see `tables.encoding`."""
    source_columns: Ints
    """The column encoder of each feature, and then of each column of `EncodedRows.codes`."""
    level_counts: list[int]
    """The number of levels of each column of `EncodedRows.codes`."""

    @classmethod
    def from_encoder(cls, encoder: FeatureEncoder | None) -> Self:
        if encoder is None:
            return cls(np.empty(0, np.int64), np.empty(0, np.int64), [])
        kinds, source_columns = encoder.get_feature_layout()
        return cls(kinds, source_columns, encoder.coded_level_counts)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Encoded rows in shuffled order, so that any slice of them is a random sample."""

    rows: EncodedRows
    layout: FeatureLayout
    targets: Array
    """Regression targets, or class codes from 0 to `class_count - 1`."""
    class_count: int
    """0 for regression."""
    weights: Floats
    """The weight of each row's vote and error."""
    groups: Ints | None = None
    times: Ints | None = None
    """Each row's rank in time. Rows can share a rank."""
    copy_labels: Lazy[Ints] = field(default_factory=Lazy)
    """A label for each row, which its copies share."""

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: Array | slice) -> Self:
        return replace(
            self,
            rows=self.rows.take(indices),
            targets=self.targets[indices],
            weights=self.weights[indices],
            groups=None if self.groups is None else self.groups[indices],
            times=None if self.times is None else self.times[indices],
            copy_labels=Lazy(),
        )

    def take_fold(self, indices: Ints) -> Self:
        """As `take`, but rows count as copies if they do in this whole dataset."""
        return replace(self.take(indices), copy_labels=Lazy(self._get_copy_labels()[indices]))

    def extract_column_values(self) -> tuple[Rows, Bools]:
        """Return one number for each cell of the table, and which columns are categories.

        A missing number is infinite. Sparse rows are returned as they are.
        """
        rows = self.rows
        kinds, source_columns, _ = self.layout
        if not len(kinds):
            return rows.features, np.empty(0, np.bool_)
        columns, first_features = np.unique(source_columns[: len(kinds)], return_index=True)
        # In a file of version 0.3.0, a category without any level has no feature.
        is_category = np.ones(rows.unknown.shape[1], np.bool_)
        is_category[columns] = kinds[first_features] == INDICATOR
        values = np.empty(rows.unknown.shape)
        values[:, columns] = rows.features[:, first_features]
        values[rows.unknown] = np.inf
        for column in rows.texts:
            values[:, column.column_index] = column.hashes
            is_category[column.column_index] = False
        values[:, is_category] = rows.levels
        return values, is_category

    def _get_copy_labels(self) -> Ints:
        return self.copy_labels.get(
            lambda: find_original_rows(*self.extract_column_values(), self.targets)
        )

    @cached_property
    def original_rows(self) -> Ints | None:
        """The index of the first copy of each row; None if no row has a copy."""
        _, first_indices, inverse = np.unique(
            self._get_copy_labels(), return_index=True, return_inverse=True
        )
        return first_indices[inverse] if len(first_indices) < len(self) else None

    def _merge_copies(self, keys: Ints | None) -> Ints | None:
        """Give all copies of a row the lowest of their `keys`, if enough distinct keys remain."""
        if keys is None or (originals := self.original_rows) is None:
            return keys
        merged = keys.copy()
        np.minimum.at(merged, originals, keys)
        merged = merged[originals]
        return merged if len(np.unique(merged)) >= _MIN_SPLIT_KEY_COUNT else keys

    @cached_property
    def split_times(self) -> Ints | None:
        """`times`, with each copy of a row at the time of the earliest."""
        return self._merge_copies(self.times)

    @cached_property
    def given_split_groups(self) -> Ints | None:
        """Labels from `groups` if given, else from periods of `times`; None without either."""
        groups = self._merge_copies(self.groups)
        if groups is None and (times := self.split_times) is not None:
            groups = np.searchsorted(np.sort(times), times) * _TIME_PERIOD_COUNT // len(times)
        if groups is None or groups.min() == groups.max():
            return None
        return np.unique(groups, return_inverse=True)[1]

    @property
    def split_groups(self) -> Ints | None:
        """Labels of the rows that share a fold and never vote for each other during scoring."""
        return self.original_rows if self.given_split_groups is None else self.given_split_groups

    def get_exclusion_groups(self) -> Ints:
        """Return `split_groups`, or a separate group for each row if there are none."""
        return np.arange(len(self)) if self.split_groups is None else self.split_groups

    def assign_folds(self, fold_count: int) -> Ints:
        """Return each row's fold: by group or period if given, else stratified by target."""
        if self.given_split_groups is not None:
            return self.given_split_groups % fold_count
        originals, inverse = np.unique(self.get_exclusion_groups(), return_inverse=True)
        return np.argsort(np.argsort(self.targets[originals], kind="stable"))[inverse] % fold_count

    def compute_target_matrix(self) -> Floats:
        """Return one-hot classes, or the regression targets as one column."""
        if not self.class_count:
            return self.targets[:, None]
        return np.equal.outer(self.targets, np.arange(self.class_count)).astype(np.float64)

    @cached_property
    def response(self) -> Floats:
        """The targets as a few centered columns with total variance 1, for metric learning."""
        if self.class_count > _MAX_RESPONSE_COLUMNS:
            shape = (self.class_count, _MAX_RESPONSE_COLUMNS)
            columns = np.random.default_rng(0).standard_normal(shape)[self.targets]
        else:
            columns = self.compute_target_matrix()
        columns = columns - columns.mean(axis=0)
        if self.class_count == 2:
            columns = columns[:, :1]
        columns /= np.abs(columns).max() or 1  # so that the variance cannot overflow
        return columns / (np.sqrt(columns.var(axis=0).sum()) or 1)
