"""Weighted sums of the per-column differences between anchor rows and their neighbors.

The array of all differences would not fit in the cache, but the rows do, so each sum recomputes
the differences.
"""

from collections.abc import Callable

import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel, kernel
from nearkin.jit.simd import (
    F32,
    I64,
    Lanes,
    Pointer,
    State,
    emit_for,
    make_constant,
    multiply_add,
    sum_lanes,
)
from nearkin.utils.arrays import Array, Floats, Ints

_LANE_COUNT = 16
_UNROLL = 4  # neighbors that share each load of their anchor


class _PairLoops:
    """Emits the loops of a microkernel over anchors and over blocks of `_UNROLL` neighbors."""

    def __init__(self, sizes: Lanes, vectors: Lanes, pairs: Lanes, power: int) -> None:
        self.feature_count = Pointer(sizes, I64).load(0)
        self._neighbor_count = Pointer(sizes, I64).load(1)
        self._anchor_count = Pointer(sizes, I64).load(2)
        self._vectors = Pointer(vectors, F32)
        self._pairs = Pointer(pairs, I64)
        self._power = power

    def emit_differences(self, rows: list[Pointer], column: Lanes) -> list[Lanes]:
        anchor, *neighbors = (row.load(column, _LANE_COUNT) for row in rows)
        differences = [neighbor - anchor for neighbor in neighbors]
        return [abs(value) if self._power == 1 else value**2 for value in differences]

    def emit_anchor_loop(self, body: Callable[[Lanes], None]) -> None:
        emit_for(0, self._anchor_count, 1, [], body)

    def emit_block_loop(
        self, anchor: Lanes, state: State, body: Callable[..., State | None]
    ) -> State:
        """`body` receives the rows of the anchor and its block, and the block's pair offsets."""
        row_indices = self._pairs + anchor * (self._neighbor_count + 1)

        def emit_block(first_rank: Lanes, *state: Lanes) -> State | None:
            ranks = [first_rank + offset for offset in range(_UNROLL)]
            indices = [row_indices.load(self._neighbor_count), *map(row_indices.load, ranks)]
            rows = [self._vectors + index * self.feature_count for index in indices]
            return body(rows, [rank * self._anchor_count + anchor for rank in ranks], *state)

        return emit_for(0, self._neighbor_count, _UNROLL, state, emit_block)


def _make_zero_sums() -> State:
    return [make_constant([0] * _LANE_COUNT, F32)] * _UNROLL


def _compile_sum_by_pair(power: int) -> int:
    def emit(sizes: Lanes, vectors: Lanes, pairs: Lanes, weights: Lanes, output: Lanes) -> None:
        loops = _PairLoops(sizes, vectors, pairs, power)

        def emit_block(rows: list[Pointer], pair_offsets: list[Lanes]) -> None:
            def accumulate(column: Lanes, *sums: Lanes) -> State:
                factors = [Pointer(weights, F32).load(column, _LANE_COUNT)] * _UNROLL
                differences = loops.emit_differences(rows, column)
                return list(map(multiply_add, differences, factors, sums, strict=False))

            sums = emit_for(0, loops.feature_count, _LANE_COUNT, _make_zero_sums(), accumulate)
            for offset, lane_sums in zip(pair_offsets, sums, strict=True):
                Pointer(output, F32).store(offset, sum_lanes(lane_sums))

        def emit_anchor(anchor: Lanes) -> None:
            loops.emit_block_loop(anchor, [], emit_block)

        loops.emit_anchor_loop(emit_anchor)

    return compile_microkernel(("sum_by_pair", power), emit)


def _compile_sum_by_column(power: int) -> int:
    def emit(sizes: Lanes, vectors: Lanes, pairs: Lanes, weights: Lanes, output: Lanes) -> None:
        loops = _PairLoops(sizes, vectors, pairs, power)

        def emit_columns(anchor: Lanes, column: Lanes) -> None:
            def accumulate(rows: list[Pointer], pair_offsets: list[Lanes], *sums: Lanes) -> State:
                factors = map(Pointer(weights, F32).load, pair_offsets)
                differences = loops.emit_differences(rows, column)
                return list(map(multiply_add, differences, factors, sums, strict=False))

            first_sum, *other_sums = loops.emit_block_loop(anchor, _make_zero_sums(), accumulate)
            totals = Pointer(output, F32) + column
            totals.store(0, totals.load(0, _LANE_COUNT) + sum(other_sums, first_sum))

        def emit_anchor(anchor: Lanes) -> None:
            emit_for(
                0, loops.feature_count, _LANE_COUNT, [], lambda column: emit_columns(anchor, column)
            )

        loops.emit_anchor_loop(emit_anchor)

    return compile_microkernel(("sum_by_column", power), emit)


@kernel
def _run_microkernel(
    address: int, sizes: Ints, vectors: Array, pairs: Ints, weights: Array, output: Array
) -> None:
    call_microkernel(address, sizes, vectors, pairs, weights, output)


class PairDifferences:
    """`abs(vectors[neighbors[a, j]] - vectors[anchors[a]]) ** power` in float32, for power 1 or 2.

    An array with a value for each pair has shape (n_neighbors, n_anchors).
    """

    def __init__(self, vectors: Floats, anchors: Ints, neighbors: Ints, power: int) -> None:
        self._feature_count = vectors.shape[1]
        self._neighbor_count = neighbors.shape[1]
        self._power = power
        padded_feature_count = self._feature_count + -self._feature_count % _LANE_COUNT
        self._vectors = np.zeros((len(vectors), padded_feature_count), np.float32)
        self._vectors[:, : self._feature_count] = vectors
        # Each list is padded with its anchor, whose differences are 0, and then ends with it.
        padding = -self._neighbor_count % _UNROLL
        self._pairs = np.column_stack([neighbors, *[anchors] * (padding + 1)])
        self._pair_shape = (self._neighbor_count + padding, len(anchors))
        self._pair_count = self._pair_shape[0] * len(anchors)
        self._sizes = np.array([padded_feature_count, *self._pair_shape], np.int64)

    def _compute_sums(
        self, address: int, weights: Array, input_size: int, output_size: int
    ) -> Array:
        padded_weights = np.zeros(input_size, np.float32)
        padded_weights[: weights.size] = weights.ravel()
        sums = np.zeros(output_size, np.float32)
        _run_microkernel(address, self._sizes, self._vectors, self._pairs, padded_weights, sums)
        return sums

    def sum_by_pair(self, column_weights: Floats) -> Array:
        """Return each pair's weighted sum of differences."""
        address = _compile_sum_by_pair(self._power)
        sums = self._compute_sums(address, column_weights, self._vectors.shape[1], self._pair_count)
        return sums.reshape(self._pair_shape)[: self._neighbor_count]

    def sum_by_column(self, pair_weights: Array) -> Array:
        """Return each column's weighted sum of differences."""
        address = _compile_sum_by_column(self._power)
        sums = self._compute_sums(address, pair_weights, self._pair_count, self._vectors.shape[1])
        return sums[: self._feature_count]
