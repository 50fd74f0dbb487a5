"""Compile a metric's formula into microkernels that compute distances and test tree nodes."""

import copy
import dataclasses
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from types import UnionType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    kernel,
)
from nearkin.jit.simd import (
    F64,
    I32,
    I64,
    Dtype,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
    emit_for,
    emit_if,
    has_target_feature,
    make_constant,
    maximum,
    minimum,
    where,
)
from nearkin.kernels.pairs import (
    LANE_COUNT,
    SPARSE_RECORD_SIZE,
    Pair,
    SparsePair,
    SparseVector,
    UnrolledPair,
    create_dense_pair,
    create_row_loader,
)
from nearkin.utils.arrays import Floats, Ints, Rows

BLOCK_ROWS = 64
"""The maximum number of rows in one call of a distance microkernel, which returns a 64-bit mask."""

# Indices into `DistanceComputer.layout`.
_LAYOUT_SIZE = 7
_VALUES, _ROW_COUNT, _FEATURE_COUNT, _ROW_SCALES, _PARAMETERS, _COLUMNS, _ROW_OFFSETS = range(7)

_MAX_PREFETCH_BYTES = 256


_CACHED_PROPERTIES = ("_specialization_key", "packed_parameters")


def _create_constant_key(value: object) -> Hashable:
    """Return a key that is equal for two values only if they compile to the same code."""
    match value:
        case np.ndarray() if not value.dtype.hasobject:
            return value.dtype, value.shape, value.tobytes()
        case list() | tuple():
            return type(value), *map(_create_constant_key, value)
        case dict():
            return type(value), *map(_create_constant_key, value.items())
    try:
        hash(value)
    except TypeError:
        return object()  # equal to no other key
    return type(value), value


@dataclasses.dataclass(frozen=True, eq=False)
class DistanceKernel(ABC):
    """The compiled part of a metric.

    Dataclass fields that hold a float, or an array with one value per feature, are read at run
    time, so new values need no compilation. Every other attribute is a compile-time constant. The
    formula of a built-in metric must read no constant but an int or a str.
    """

    is_expensive: ClassVar[bool] = False
    """Whether `may_be_within` is so much cheaper than `measure` that it should filter rows."""
    is_reduction: ClassVar[bool] = True
    """Whether `measure` reads the rows only through `pair.sum` and `pair.max`."""
    max_unrolled_features: ClassVar[int] = LANE_COUNT
    """Each feature count up to this has specialized microkernels, which are compiled separately."""

    @abstractmethod
    def measure(self, pair: Pair) -> Lanes:
        """Return the distance from the query to each row of `pair`; NaN for a non-neighbor.

        It runs once, at compile time, on symbolic values. `Metric` has an example.

        Parameters
        ----------
        pair : Pair

        Returns
        -------
        distances : Lanes
            One float64 lane for each row.
        """

    def may_be_within(self, pair: Pair, threshold: Lanes) -> Lanes:
        """Return True at least for the rows whose distance is at most `threshold`."""
        return self.measure(pair) <= threshold

    def _get_fields(self, value_type: type | UnionType) -> dict[str, Any]:
        """Return the dataclass fields of this type. Of arrays, only vectors count."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: value
            for name, value in values.items()
            if isinstance(value, value_type)
            and not (isinstance(value, np.ndarray) and value.ndim != 1)
        }

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("nearkin.metrics.")

    @functools.cached_property
    def _specialization_key(self) -> Hashable:
        """Everything that the compiled code depends on."""
        parameter_names = tuple(self._get_fields(float)), tuple(self._get_fields(np.ndarray))
        if self._is_built_in:
            return type(self), parameter_names, tuple(self._get_fields(int | str).items())
        # With `slots=True`, fields are not in `vars`.
        constants = vars(self) | self._get_fields(object)
        for name in itertools.chain(*parameter_names, _CACHED_PROPERTIES):
            constants.pop(name, None)
        return type(self), parameter_names, _create_constant_key(constants)

    def check_array_fields(self, feature_count: int) -> None:
        """Reject an array field that a microkernel would read out of bounds."""
        if self._is_built_in:  # their factories validate them
            return
        for name, values in self._get_fields(np.ndarray).items():
            if len(values) != feature_count:
                raise ValueError(
                    f"{type(self).__name__}.{name} must have one value for each of "
                    f"{feature_count} features; got {len(values)}."
                )

    @functools.cached_property
    def packed_parameters(self) -> Floats:
        """The run-time fields: the floats, then the arrays."""
        scalars = list(self._get_fields(float).values())
        return np.concatenate([scalars, *self._get_fields(np.ndarray).values()], dtype=np.float64)

    def bind_parameters(self, parameters: Pointer, feature_count: Lanes) -> Self:
        """Return a copy whose run-time fields load from the packed `parameters`."""
        bound = copy.copy(self)
        scalars = self._get_fields(float)
        for index, name in enumerate(scalars):
            object.__setattr__(bound, name, parameters.load(index))
        for index, name in enumerate(self._get_fields(np.ndarray)):
            object.__setattr__(bound, name, parameters + len(scalars) + feature_count * index)
        return bound

    def compile_specialized(self, key: Hashable, body: Callable[..., Lanes | None]) -> int:
        """Compile a microkernel that depends on this formula; see `compile_microkernel`."""
        # The disk cache cannot detect a change to a metric that is defined elsewhere.
        return compile_microkernel((self._specialization_key, key), body, persist=self._is_built_in)


def emit_distance_block(
    compute_distances: Callable[[Lanes], Lanes],
    row_count: Lanes,
    stride: int,
    threshold: Lanes,
    output: Lanes,
) -> Lanes:
    """Store a block's distances at `output`, and return the mask of those within `threshold`.

    `compute_distances(offset)` gives the distances of `stride` rows. `threshold` holds the bits of
    a float64.
    """

    def add_rows(offset: Lanes, mask: Lanes) -> State:
        distances = compute_distances(offset)
        Pointer(output, F64).store(offset, distances)
        return [mask | ((distances <= threshold.view(F64)).to_bitmask() << offset)]

    (mask,) = emit_for(0, row_count, stride, [make_constant(0, I64)], add_rows)
    return where(row_count < BLOCK_ROWS, mask & ((make_constant(1, I64) << row_count) - 1), mask)


class RowFormat(NamedTuple):
    """The properties of stored rows that a microkernel is specialized for."""

    dtype: Dtype
    static_feature_count: int  # 0 if the feature count is read at run time
    is_sparse: bool
    has_row_scales: bool


class DistanceComputer:
    """A distance formula bound to stored rows.

    Parameters
    ----------
    formula : DistanceKernel
    rows : C-contiguous array or CSR matrix of shape (row_count, feature_count)
        As returned by `Metric.transform_rows`.
    row_scales : float64 array of shape (row_count,), optional
        As returned by `Metric.compute_row_scales`.

    Attributes
    ----------
    layout : int64 array
        The first argument of every microkernel. Its addresses are valid while this object lives.
    """

    def __init__(
        self, formula: DistanceKernel, rows: Rows, row_scales: Floats | None = None
    ) -> None:
        row_count, feature_count = rows.shape
        formula.check_array_fields(feature_count)
        self._formula = formula
        self._arrays: dict[int, Any] = {_PARAMETERS: formula.packed_parameters}
        if isinstance(rows, np.ndarray):
            is_unrolled = feature_count <= formula.max_unrolled_features
            self._arrays[_VALUES] = rows
        else:
            is_unrolled = False
            self._arrays[_VALUES] = rows.data
            self._arrays[_COLUMNS] = rows.indices.astype(np.int32, copy=False)
            self._arrays[_ROW_OFFSETS] = rows.indptr.astype(np.int64, copy=False)
        if row_scales is not None:
            self._arrays[_ROW_SCALES] = row_scales
        self._format = RowFormat(
            rows.dtype,
            feature_count if is_unrolled else 0,
            _COLUMNS in self._arrays,
            row_scales is not None,
        )
        words = [0] * _LAYOUT_SIZE
        words[_ROW_COUNT] = row_count
        words[_FEATURE_COUNT] = feature_count
        for index, array in self._arrays.items():
            words[index] = array.ctypes.data if array.size else 0
        self.layout = np.array(words, np.int64)

    def compile_distance_microkernel(self, gather: bool) -> int:
        """Compile `measure_rows(layout, query, rows, count, threshold, output) -> mask`.

        It computes the distances of `count` rows: consecutive rows from index `rows` or, with
        `gather`, the int32 row indices at address `rows`. For each row within `threshold`, bit i
        of the mask is set and `output[i]` is its distance.
        """

        def measure_rows(
            layout: Lanes, query: Lanes, rows: Lanes, count: Lanes, threshold: Lanes, output: Lanes
        ) -> Lanes:
            reader = _RowReader(self._formula, self._format, layout)
            transpose = not gather and reader.can_transpose
            if transpose:
                stride = reader.transposed_row_count
            else:
                stride = 1 if self._format.is_sparse else LANE_COUNT

            def compute_distances(start: Lanes) -> Lanes:
                # Lanes past the end repeat the last row.
                offsets = [minimum(start + lane, count - 1) for lane in range(stride)]
                if gather:
                    indices = [Pointer(rows, I32).load(offset).astype(I64) for offset in offsets]
                else:
                    indices = [rows + offset for offset in offsets]
                pair = reader.create_pair(Pointer(query, F64), indices, transpose)
                return reader.compute_distances(pair, threshold.view(F64), stride)

            def prefetch_row(offset: Lanes) -> None:
                reader.prefetch_row(Pointer(rows, I32).load(offset))

            if gather:
                emit_for(0, count, 1, [], prefetch_row)
            return emit_distance_block(compute_distances, count, stride, threshold, output)

        key = ("measure_rows", self._format, gather)
        return self._formula.compile_specialized(key, measure_rows)

    def compile_node_microkernel(self, is_ball: bool) -> int:
        """Compile `intersects_node(layout, query, node, pruning_radius) -> bool`.

        A box is stored as its lower corner, then its upper corner; a ball as its center, then its
        radius.
        """
        static_feature_count = self._format.static_feature_count
        node_format = RowFormat(F64, static_feature_count, is_sparse=False, has_row_scales=False)

        def intersects_node(
            layout: Lanes, query: Lanes, node: Lanes, pruning_radius: Lanes
        ) -> Lanes:
            reader = _RowReader(self._formula, node_format, layout)
            query_values = Pointer(query, F64)
            lower_or_center = Pointer(node, F64)
            threshold = pruning_radius.view(F64)
            upper_or_radius = lower_or_center + reader.feature_count

            def load_nearest_box_point(feature: Lanes | int, count: int) -> Lanes:
                values = query_values.load(feature, count)
                clamped = maximum(values, lower_or_center.load(feature, count))
                return minimum(clamped, upper_or_radius.load(feature, count))

            row = create_row_loader(lower_or_center) if is_ball else load_nearest_box_point
            pair = create_dense_pair(
                query_values, [row], reader.feature_count, static_feature_count
            )
            pair.values = lower_or_center
            pair.row_indices = [make_constant(0, I64)]
            if is_ball:
                threshold += upper_or_radius.load()
            return reader.formula.may_be_within(pair, threshold)

        key = ("intersects_node", node_format, is_ball)
        return self._formula.compile_specialized(key, intersects_node)

    def compute_norms(self) -> Floats:
        """Return the distance of every row from the origin."""
        size = SPARSE_RECORD_SIZE if self._format.is_sparse else self.layout[_FEATURE_COUNT]
        return self.compute_distances(np.zeros(size))

    def compute_distances(self, query: Floats) -> Floats:
        """Return the distance of every row from one query record."""
        distances = np.empty(self.layout[_ROW_COUNT])
        microkernel = self.compile_distance_microkernel(gather=False)
        _measure_all_rows(microkernel, self.layout, query, distances)
        return distances


class _RowReader:
    """Emits the code that reads a `DistanceComputer`'s rows inside a microkernel."""

    def __init__(self, formula: DistanceKernel, row_format: RowFormat, layout: Lanes) -> None:
        self._format = row_format
        self._layout = Pointer(layout, I64).load(0, _LAYOUT_SIZE)
        if row_format.static_feature_count:
            self.feature_count = make_constant(row_format.static_feature_count, I64)
        else:
            self.feature_count = self._layout[_FEATURE_COUNT]
        self._values = Pointer(self._layout[_VALUES], row_format.dtype)
        parameters = Pointer(self._layout[_PARAMETERS], F64)
        self.formula = formula.bind_parameters(parameters, self.feature_count)
        # Consecutive rows with few features are transposed in registers, by shuffles.
        has_avx512 = has_target_feature("avx512f")
        max_feature_count = 8 if has_avx512 else LANE_COUNT - 1
        self.transposed_row_count = 8 if has_avx512 else LANE_COUNT
        self.can_transpose = 0 < row_format.static_feature_count <= max_feature_count

    def prefetch_row(self, row_index: Lanes) -> None:
        """Prefetch the start of a row. The hardware prefetcher loads the rest."""
        start = row_index.astype(I64) * self.feature_count
        if self._format.is_sparse:
            start = Pointer(self._layout[_ROW_OFFSETS], I64).load(row_index)
            (Pointer(self._layout[_COLUMNS], I32) + start).prefetch()
        if self._format.has_row_scales:
            (Pointer(self._layout[_ROW_SCALES], F64) + row_index).prefetch()
        size = 64 if self._format.is_sparse else self.feature_count * self._format.dtype.itemsize
        row = self._values + start
        row.prefetch_bytes(minimum(make_constant(_MAX_PREFETCH_BYTES, I64), size) + 63)

    def create_pair(self, query: Pointer, row_indices: State, transpose: bool) -> Pair:
        if self._format.is_sparse:
            pair = self._create_sparse_pair(query, row_indices[0])
        else:
            pair = self._create_dense_pair(query, row_indices, transpose)
        pair.query = query
        pair.row_indices = row_indices
        pair.values = self._values
        if self._format.has_row_scales:
            row_scales = Pointer(self._layout[_ROW_SCALES], F64)
            pair.row_scales = concatenate([row_scales.load(index) for index in row_indices])
        return pair

    def _create_sparse_pair(self, query: Pointer, row_index: Lanes) -> Pair:
        offsets = Pointer(self._layout[_ROW_OFFSETS], I64).load(row_index, 2)
        columns = Pointer(self._layout[_COLUMNS], I32) + offsets[0]
        row = SparseVector(columns, self._values + offsets[0], offsets[1] - offsets[0])
        return SparsePair(query, row, self.feature_count)

    def _create_dense_pair(self, query: Pointer, row_indices: State, transpose: bool) -> Pair:
        static_count = self._format.static_feature_count
        rows = [
            create_row_loader(self._values + index * self.feature_count) for index in row_indices
        ]
        if not transpose:
            return create_dense_pair(query, rows, self.feature_count, static_count)
        features = range(static_count)
        value_count = len(rows) * static_count
        # One load covers all the rows, unless it would read past the end of the array.
        columns = emit_if(
            row_indices[0] + len(rows) <= self._layout[_ROW_COUNT],
            lambda: [rows[0](0, value_count)[feature::static_count] for feature in features],
            lambda: [concatenate([load(feature, 1) for load in rows]) for feature in features],
        )
        return UnrolledPair(query, columns)

    def compute_distances(self, pair: Pair, threshold: Lanes, row_count: int) -> Lanes:
        """Return the distances, or possibly NaN if no row is within `threshold`."""
        if not self.formula.is_expensive:
            return self.formula.measure(pair)
        return emit_if(
            self.formula.may_be_within(pair, threshold).any(),
            lambda: [self.formula.measure(pair)],
            lambda: [broadcast(make_constant(np.nan, F64), row_count)],
        )[0]


@kernel
def _measure_all_rows(microkernel: int, layout: Ints, query: Floats, distances: Floats) -> None:
    block = allocate_stack_array(BLOCK_ROWS, np.float64)
    for start in range(0, len(distances), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(distances) - start)
        call_microkernel(microkernel, layout, get_address(query, 0), start, count, np.inf, block)
        for offset in range(count):
            distances[start + offset] = block[offset]
