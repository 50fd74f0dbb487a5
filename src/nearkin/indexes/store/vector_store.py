"""Transformed rows together with their metric and ids."""

import functools
from typing import Self

import numpy as np

from nearkin.indexes.planner.cost_model import estimate_distance_cost
from nearkin.indexes.store.statistics import (
    Concentration,
    fit_center_and_unit,
    measure_concentration,
)
from nearkin.kernels import duplicates
from nearkin.kernels.counting_sort import argsort_keys
from nearkin.kernels.distance import DistanceComputer
from nearkin.kernels.group_scan import GatherView
from nearkin.kernels.result_handler import VectorView
from nearkin.kernels.widening import copy_to_float64
from nearkin.metrics import Metric
from nearkin.utils.arrays import (
    COMPACT_DTYPES,
    EMPTY_INTS,
    Array,
    Floats,
    Ints,
    Rows,
    compute_offsets,
    is_ascending,
    take_rows,
)
from nearkin.utils.parallel import run_tasks, split_range

_MAX_CODE_RATIO = 0.6  # to the size of a row
_MAX_CODE_PADDING_BYTES = 6
_MIN_CONCENTRATION_ROWS = 512
_MAX_CONCENTRATION_ROWS = 4096
_ROWS_PER_CONCENTRATION_ROW = 192
_IDS_PER_TASK = 2**18
_MIN_DUPLICATE_SAMPLE_ROWS = 32
_MAX_DUPLICATE_SAMPLE_ROWS = 512
_MAX_DUPLICATE_SAMPLE_VALUES = 2**19
_MIN_DUPLICATES_PER_ROW = 4  # the mean below which deduplication saves too little


@functools.cache
def _draw_sorted_uniform(count: int, seed: int) -> Floats:
    return np.sort(np.random.default_rng(seed).random(count))


def find_first_equal_rows(rows: Array) -> Ints:
    """Return, for each row, the position of the first row with the same bytes."""
    words = np.require(rows, requirements=["C", "W"])
    words = words.view(np.uint8 if words.strides[0] % 4 else np.uint32)
    hash_table = np.full(2 << len(rows).bit_length(), -1)
    first_positions = np.empty(len(rows), np.int64)
    duplicates.find_first_occurrences(words, hash_table, first_positions)
    return first_positions


def transform_stored_rows(metric: Metric, rows: Rows) -> Rows:
    """Apply `metric.transform_rows` to validated rows. Tree builds need a finite result."""
    if type(metric).transform_rows is Metric.transform_rows:
        return rows
    with np.errstate(over="ignore", invalid="ignore"):
        transformed = metric.transform_rows(rows)
    must_be_finite = transformed is not rows and metric.lower_bound and not metric.allows_nan
    if must_be_finite and transformed.size:
        value_range = [transformed.min(), transformed.max()]
        if not np.isfinite(value_range).all():
            raise ValueError(
                f"The rows overflow float64 under the metric {metric.name!r}. Rescale them."
            )
    return transformed


class VectorStore:
    """Immutable transformed rows, in any order, and their ids.

    Identical rows can be stored once. The row at position p then has the ascending ids
    `ids[duplicate_offsets[p]:duplicate_offsets[p + 1]]`. Otherwise `duplicate_offsets` is empty.
    """

    def __init__(
        self,
        metric: Metric,
        rows: Rows,
        ids: Ints,
        row_scales: Floats | None,
        duplicate_offsets: Ints = EMPTY_INTS,
    ) -> None:
        self.metric = metric
        self.rows = rows
        self.ids = ids
        self.row_scales = row_scales
        self.duplicate_offsets = duplicate_offsets
        self.row_count: int = rows.shape[0]
        self.feature_count: int = rows.shape[1]
        self.is_sparse = not isinstance(rows, np.ndarray)
        self.lower_bound = metric.lower_bound
        self.distance_computer = DistanceComputer(metric, rows, row_scales)

    @classmethod
    def from_rows(
        cls, metric: Metric, transformed_rows: Rows, ids: Ints, duplicate_offsets: Ints = EMPTY_INTS
    ) -> Self:
        row_scales = metric.compute_row_scales(transformed_rows)
        return cls(metric, transformed_rows, ids, row_scales, duplicate_offsets)

    @functools.cached_property
    def kernel_view(self) -> VectorView:
        return VectorView(
            self.distance_computer.compile_distance_microkernel(gather=False),
            self.distance_computer.layout,
            self.ids,
            self.duplicate_offsets,
            self.lower_bound.squared_norm_divisor if self.lower_bound else 0.0,
            self.metric.compute_tolerance(self.feature_count),
        )

    @functools.cached_property
    def gather_view(self) -> GatherView:
        computer = self.distance_computer
        microkernel = computer.compile_distance_microkernel(gather=True)
        return GatherView(microkernel, computer.layout, self.first_id, self.position_by_id)

    @property
    def row_cost(self) -> float:
        """The nanoseconds of one exact distance, to a row that is in cache."""
        return estimate_distance_cost(self.metric, self.rows)

    @property
    def max_code_bytes(self) -> float:
        """The bytes of codes that a searcher may keep for each row. Compact rows stay compact."""
        if self.rows.dtype not in COMPACT_DTYPES:
            return np.inf
        return _MAX_CODE_RATIO * self.rows.strides[0] + _MAX_CODE_PADDING_BYTES

    @functools.cached_property
    def first_id(self) -> int:
        return int(self.ids.min())

    @functools.cached_property
    def _has_consecutive_ids(self) -> bool:
        """Whether the row at position p has the id `first_id + p`."""
        if len(self.duplicate_offsets):
            return False
        return self.ids[-1] - self.ids[0] == self.row_count - 1 and is_ascending(self.ids)

    @functools.cached_property
    def position_by_id(self) -> Array:
        """Indexed by `id - first_id`."""
        positions = np.zeros(self.ids.max() + 1 - self.first_id, np.uint32)
        positions[self.ids - self.first_id] = self.get_id_positions()
        return positions

    @functools.cached_property
    def center_and_unit(self) -> tuple[Floats, float]:
        """Of dense rows; see `fit_center_and_unit`."""
        return fit_center_and_unit(self.sample_training_points(), self.get_axis_scales())

    @functools.cached_property
    def concentration(self) -> Concentration:
        """Of dense rows that have a lower bound."""
        assert self.lower_bound is not None
        sample_size = max(self.row_count // _ROWS_PER_CONCENTRATION_ROW, _MIN_CONCENTRATION_ROWS)
        points = self.get_points(self.sample_positions(min(sample_size, _MAX_CONCENTRATION_ROWS)))
        return measure_concentration(points, self.lower_bound.norm)

    def sample_training_points(self) -> Floats:
        """Return a sample of rows that is large enough to fit a quantizer's location and scale."""
        return self.get_points(self.sample_positions(min(256, 24 + 2**18 // self.feature_count)))

    def get_axis_scales(self) -> Floats:
        """Return the length, in the lower-bound norm, of one unit along each feature."""
        scales = self.lower_bound.norm.scales if self.lower_bound else None
        return np.ones(self.feature_count) if scales is None else scales.copy()

    def get_points(self, positions: slice | Ints) -> Floats:
        """Return a float64 copy of dense rows, multiplied by their row scales."""
        points = copy_to_float64(self.rows[positions])
        if self.row_scales is not None:
            points *= self.row_scales[positions, None]
        return points

    def get_id_positions(self) -> Ints:
        """Return the row position of each entry of `ids`."""
        positions = np.arange(self.row_count)
        if len(self.duplicate_offsets):
            return np.repeat(positions, np.diff(self.duplicate_offsets))
        return positions

    def get_rows(self, ids: Ints) -> Rows:
        """Return a copy of the rows with these ids."""
        if len(ids) == 1 and not self.is_sparse:  # scalar arithmetic is several times as fast
            offset = ids.item() - self.first_id
            position = offset if self._has_consecutive_ids else self.position_by_id.item(offset)
            return self.rows[position : position + 1].copy()
        offsets = ids - self.first_id
        positions = offsets if self._has_consecutive_ids else self.position_by_id[offsets]
        return take_rows(self.rows, positions)

    def sample_positions(self, count: int, seed: int = 0) -> Ints:
        """Return the ascending positions of `count` rows, or of all rows if there are fewer."""
        if 2 * count > self.row_count:
            return np.linspace(0, self.row_count - 1, min(count, self.row_count)).astype(np.int64)
        # Rounding the count up to a power of two bounds the size of the cache.
        draws = _draw_sorted_uniform(1 << (count - 1).bit_length(), seed)
        draws = draws[np.arange(count) * len(draws) // count]
        return (draws * (self.row_count - count + 1)).astype(np.int64) + np.arange(count)

    def take(self, positions: Array, rows: Rows | None = None, thread_count: int = 1) -> Self:
        """Return the rows at `positions`, in that order. Pass `rows` if already gathered."""
        if rows is None:
            rows = self.rows[positions]
        row_scales = None if self.row_scales is None else self.row_scales[positions]
        if not len(self.duplicate_offsets):
            ids = self._take_ids(positions, thread_count)
            return type(self)(self.metric, rows, ids, row_scales)
        id_counts = np.diff(self.duplicate_offsets)[positions]
        offsets = compute_offsets(id_counts)
        shifts = np.repeat(self.duplicate_offsets[positions] - offsets[:-1], id_counts)
        ids = self.ids[shifts + np.arange(offsets[-1])]
        return type(self)(self.metric, rows, ids, row_scales, offsets)

    def _take_ids(self, positions: Array, thread_count: int) -> Ints:
        if not self._has_consecutive_ids:
            return self.ids[positions]
        ids = np.empty(len(positions), np.int64)

        def offset_positions(chunk: slice) -> None:
            np.add(positions[chunk], self.ids[0], out=ids[chunk])

        run_tasks(offset_positions, split_range(len(ids), _IDS_PER_TASK), thread_count)
        return ids

    def deduplicate_rows(self) -> Self:
        """Store identical rows once if a sample has many, since no bound can prune ties."""
        if self.is_sparse or len(self.duplicate_offsets) or not self._has_many_duplicates():
            return self
        first_positions = find_first_equal_rows(self.rows)
        ids = self.ids
        if not self._has_consecutive_ids:
            id_order = np.argsort(ids, kind="stable")
            ids = ids[id_order]
            first_positions = first_positions[id_order]
        order, all_offsets = argsort_keys(first_positions, self.row_count, thread_count=1)
        distinct_positions = np.flatnonzero(np.diff(all_offsets))
        distinct = self.take(distinct_positions)
        ids = ids[order]
        offsets = np.append(all_offsets[distinct_positions], len(ids))
        return type(self)(self.metric, distinct.rows, ids, distinct.row_scales, offsets)

    def _has_many_duplicates(self) -> bool:
        sample_size = min(
            _MAX_DUPLICATE_SAMPLE_ROWS,
            _MIN_DUPLICATE_SAMPLE_ROWS + _MAX_DUPLICATE_SAMPLE_VALUES // self.feature_count,
        )
        sample = self.rows[self.sample_positions(sample_size)]
        group_sizes = np.bincount(find_first_equal_rows(sample))
        sample_duplicates_per_row = (group_sizes * (group_sizes - 1)).sum() / len(sample)
        duplicates_per_row = sample_duplicates_per_row * self.row_count / len(sample)
        return duplicates_per_row >= _MIN_DUPLICATES_PER_ROW
