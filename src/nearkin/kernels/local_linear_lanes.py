"""The local linear fits of `local_linear` for few features, with one query in each SIMD lane.

A small system is too short to fill vectors, and its solution is a chain of dependent steps. Lanes
do not interact, so a query's result does not depend on the other queries.
"""

from itertools import product

import numpy as np

from nearkin.jit.compiler import compile_microkernel
from nearkin.jit.simd import (
    F64,
    I64,
    Lanes,
    Pointer,
    State,
    concatenate,
    emit_for,
    emit_while,
    make_constant,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    sqrt,
    where,
)
from nearkin.jit.structs import Struct, float64_field, int64_field, pointer_field
from nearkin.kernels.launch import run_microkernel
from nearkin.kernels.voting import NeighborWeights
from nearkin.utils.arrays import Floats, allocate_aligned

MAX_LANE_FEATURES = 18  # a multiple of _TILE_SIZE; with more, one query at a time is as fast
MIN_VARIANCE = 1e-290  # below this, the inverse of the penalty could overflow
MIN_RELATIVE_VARIANCE = 1e-12  # relative to the query's squared distance from the centroid

_LANE_COUNT = 4
_TILE_SIZE = 3  # a square tile of sums and its operands fit in 16 registers


class _Batch(Struct):
    query_count: Lanes = int64_field()
    feature_count: Lanes = int64_field()
    ridge: Lanes = float64_field()
    rows: Pointer = pointer_field(F64)
    queries: Pointer = pointer_field(F64)
    ids: Pointer = pointer_field(I64)
    weights: Pointer = pointer_field(F64)
    offsets: Pointer = pointer_field(I64)
    counts: Pointer = pointer_field(I64)
    scratch: Pointer = pointer_field(F64)


class _LaneArray:
    """An array whose elements have a value for each lane."""

    def __init__(self, start: Pointer) -> None:
        self.start = start

    def __add__(self, offset: Lanes | int) -> _LaneArray:
        return _LaneArray(self.start + offset * _LANE_COUNT)

    def __getitem__(self, index: Lanes | int) -> Lanes:
        return self.start.load(index * _LANE_COUNT, _LANE_COUNT)

    def __setitem__(self, index: Lanes | int, value: Lanes) -> None:
        self.start.store(index * _LANE_COUNT, value)


def _make_zeros() -> Lanes:
    return make_constant([0] * _LANE_COUNT, F64)


class _QueryGroup:
    """Emits the steps of the fits of the queries from `first_query`. The last one pads a group."""

    def __init__(self, batch: _Batch, first_query: Lanes) -> None:
        self.batch = batch
        self.feature_count = batch.feature_count
        indices = [
            minimum(first_query + lane, batch.query_count - 1) for lane in range(_LANE_COUNT)
        ]
        self.queries = [batch.queries + index * self.feature_count for index in indices]
        self.starts = [batch.offsets.load(index) for index in indices]
        self.counts = [batch.counts.load(index) for index in indices]
        self.voter_count = reduce_lanes(maximum, concatenate(self.counts))
        self.stride = self.voter_count | 1  # a power of two would map all features to one cache set
        self.weights = _LaneArray(batch.scratch)
        self.root_weights = self.weights + self.voter_count
        self.row_addresses = (self.root_weights + self.voter_count).start.view(I64)
        # By feature and voter: the voter minus the weighted centroid, times its root weight.
        self.design = self.weights + 3 * self.voter_count
        # The query minus the centroid, and later the solution.
        self.vector = _LaneArray(Pointer.allocate_on_stack(F64, MAX_LANE_FEATURES * _LANE_COUNT))
        self.gram = _LaneArray(Pointer.allocate_on_stack(F64, MAX_LANE_FEATURES**2 * _LANE_COUNT))

    def load_voters(self) -> None:
        """Pad shorter lists with the query itself, at weight 0, and normalize the weights."""
        batch = self.batch
        rows = batch.rows

        def load_lane(lane: int) -> None:
            ids = batch.ids + self.starts[lane]
            weights = batch.weights + self.starts[lane]

            def store_voter(voter: Lanes, row: Pointer, weight: Lanes) -> None:
                self.row_addresses.store(voter * _LANE_COUNT + lane, row.address)
                self.weights.start.store(voter * _LANE_COUNT + lane, weight)

            def copy_voter(voter: Lanes) -> None:
                store_voter(voter, rows + ids.load(voter) * self.feature_count, weights.load(voter))

            def pad_voter(voter: Lanes) -> None:
                store_voter(voter, self.queries[lane], make_constant(0, F64))

            emit_for(0, self.counts[lane], 1, [], copy_voter)
            emit_for(self.counts[lane], self.voter_count, 1, [], pad_voter)

        for lane in range(_LANE_COUNT):
            load_lane(lane)
        (total,) = emit_for(
            0,
            self.voter_count,
            1,
            [_make_zeros()],
            lambda voter, total: [total + self.weights[voter]],
        )

        def normalize_weight(voter: Lanes) -> None:
            self.weights[voter] = weight = self.weights[voter] / total
            self.root_weights[voter] = sqrt(weight)

        emit_for(0, self.voter_count, 1, [], normalize_weight)

    def center_tile(self, first_feature: Lanes) -> None:
        """Fill a tile of `design` and of `vector`. The last feature pads it."""
        tile = [first_feature + index for index in range(_TILE_SIZE)]
        features = [minimum(feature, self.feature_count - 1) for feature in tile]
        columns = [self.design + feature * self.stride for feature in tile]
        origins = [concatenate([row.load(feature) for row in self.queries]) for feature in features]

        def gather_voter(voter: Lanes, *centroid: Lanes) -> State:
            addresses = self.row_addresses + voter * _LANE_COUNT
            rows = [Pointer(addresses.load(lane), F64) for lane in range(_LANE_COUNT)]
            sums = []
            for feature, column, origin, total in zip(
                features, columns, origins, centroid, strict=True
            ):
                # Working relative to the query makes equal values cancel exactly.
                column[voter] = difference = (
                    concatenate([row.load(feature) for row in rows]) - origin
                )
                sums.append(multiply_add(difference, self.weights[voter], total))
            return sums

        centroid = emit_for(0, self.voter_count, 1, [_make_zeros()] * _TILE_SIZE, gather_voter)

        def scale_voter(voter: Lanes) -> None:
            root_weight = self.root_weights[voter]
            for column, center in zip(columns, centroid, strict=True):
                column[voter] = (column[voter] - center) * root_weight

        emit_for(0, self.voter_count, 1, [], scale_voter)
        for feature, center in zip(tile, centroid, strict=True):
            self.vector[feature] = -center

    def fill_gram_tile(self, top: Lanes, left: Lanes) -> None:
        pairs = list(product(range(_TILE_SIZE), repeat=2))

        def add_voter(voter: Lanes, *sums: Lanes) -> State:
            top_values, left_values = (
                [self.design[(first + index) * self.stride + voter] for index in range(_TILE_SIZE)]
                for first in (top, left)
            )
            return [
                multiply_add(top_values[row], left_values[column], total)
                for (row, column), total in zip(pairs, sums, strict=True)
            ]

        sums = emit_for(0, self.voter_count, 1, [_make_zeros()] * len(pairs), add_voter)
        for (row, column), total in zip(pairs, sums, strict=True):
            self.gram[(top + row) * MAX_LANE_FEATURES + left + column] = total

    def solve_system(self, penalty: Lanes) -> None:
        """Solve `(gram + penalty I) x = vector` in place, by elimination in the upper triangle."""
        size = self.feature_count
        vector = self.vector

        def eliminate(pivot: Lanes) -> None:
            pivot_row = self.gram + pivot * MAX_LANE_FEATURES
            pivot_row[pivot] = inverse = 1 / (maximum(pivot_row[pivot], 0) + penalty)

            def update_row(index: Lanes) -> None:
                row = self.gram + index * MAX_LANE_FEATURES
                factor = -pivot_row[index] * inverse
                vector[index] = multiply_add(factor, vector[pivot], vector[index])

                def update_entry(column: Lanes) -> None:
                    row[column] = multiply_add(factor, pivot_row[column], row[column])

                emit_for(index, size, 1, [], update_entry)

            emit_for(pivot + 1, size, 1, [], update_row)

        def substitute(pivot: Lanes) -> State:
            vector[pivot] = value = vector[pivot] * self.gram[pivot * (MAX_LANE_FEATURES + 1)]

            def update_entry(index: Lanes) -> None:
                coefficient = self.gram[index * MAX_LANE_FEATURES + pivot]
                vector[index] = multiply_add(coefficient, -value, vector[index])

            emit_for(0, pivot, 1, [], update_entry)
            return [pivot - 1]

        emit_for(0, size, 1, [], eliminate)
        emit_while([size - 1], lambda pivot: pivot >= 0, substitute)

    def store_weights(self, has_slope: Lanes) -> None:
        def correct_weight(voter: Lanes) -> None:
            def add_feature(feature: Lanes, total: Lanes) -> State:
                value = self.design[feature * self.stride + voter]
                return [multiply_add(value, self.vector[feature], total)]

            (correction,) = emit_for(0, self.feature_count, 1, [_make_zeros()], add_feature)
            self.weights[voter] += where(has_slope, correction * self.root_weights[voter], 0)

        def store_lane(lane: int) -> None:
            output = self.batch.weights + self.starts[lane]

            def store_weight(voter: Lanes) -> None:
                output.store(voter, self.weights.start.load(voter * _LANE_COUNT + lane))

            emit_for(0, self.counts[lane], 1, [], store_weight)

        emit_for(0, self.voter_count, 1, [], correct_weight)
        for lane in range(_LANE_COUNT):
            store_lane(lane)


def _fit_queries(address: Lanes) -> None:
    batch = _Batch(address)

    def fit_group(first_query: Lanes) -> None:
        group = _QueryGroup(batch, first_query)
        size = group.feature_count

        def fill_gram_rows(top: Lanes) -> None:
            emit_for(top, size, _TILE_SIZE, [], lambda left: group.fill_gram_tile(top, left))

        def add_squares(feature: Lanes, variance: Lanes, squared_offset: Lanes) -> State:
            variance += group.gram[feature * (MAX_LANE_FEATURES + 1)]
            return variance, squared_offset + group.vector[feature] ** 2

        group.load_voters()
        emit_for(0, size, _TILE_SIZE, [], group.center_tile)
        emit_for(0, size, _TILE_SIZE, [], fill_gram_rows)
        variance, squared_offset = emit_for(0, size, 1, [_make_zeros()] * 2, add_squares)
        min_variance = maximum(MIN_RELATIVE_VARIANCE * squared_offset, MIN_VARIANCE)
        group.solve_system(batch.ridge * variance / size.astype(F64))
        group.store_weights((min_variance < variance) & (variance < np.inf))

    emit_for(0, batch.query_count, _LANE_COUNT, [], fit_group)


def fit_in_lanes(voters: NeighborWeights, rows: Floats, queries: Floats, ridge: float) -> None:
    """Do what `apply_local_linear_weights` does, for up to `MAX_LANE_FEATURES` features."""
    feature_count = rows.shape[1]
    scratch_shape = (3 + feature_count + _TILE_SIZE, int(voters.counts.max()) + 1, _LANE_COUNT)
    batch = _Batch.pack(
        query_count=len(voters.counts),
        feature_count=feature_count,
        ridge=ridge,
        rows=rows,
        queries=queries,
        ids=np.ascontiguousarray(voters.ids, np.int64),
        weights=voters.weights,
        offsets=np.ascontiguousarray(voters.offsets, np.int64),
        counts=np.ascontiguousarray(voters.counts, np.int64),
        scratch=allocate_aligned(scratch_shape, np.float64),
    )
    run_microkernel(compile_microkernel(("local_linear", "lanes"), _fit_queries), batch.address)
