"""Unsorted lists of each row's nearest candidates, by float32 keys.

A reservoir holds exactly the candidates that were offered with a key below its threshold, and more
than `min_count` were offered with a key of at most that. So its smallest `min_count` keys do not
depend on the order of the offers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel, get_address, inline_function
from nearkin.jit.shared_memory import prefetch_address
from nearkin.jit.simd import (
    F32,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    count_bits,
    emit_for,
    emit_while,
    make_constant,
    maximum,
    minimum,
    reduce_lanes,
    shuffle_lanes,
    sum_lanes,
    where,
)
from nearkin.utils.arrays import Array, Integer, create_compress_table

LANE_COUNT = 8
"""The arrays that `select_smallest` takes are padded to a multiple of this."""


class Selector(NamedTuple):
    microkernel: int
    lane_orders: Array
    """For each mask of `LANE_COUNT` bits, the lanes of its set bits first."""


class Reservoirs(NamedTuple):
    selector: Selector
    min_count: int
    thresholds: Array
    counts: Array
    keys: Array
    values: Array


def _select_smallest(
    keys_address: Lanes, values: Lanes, count: Lanes, limits: Lanes, output: Lanes, orders: Lanes
) -> Lanes:
    keys = Pointer(keys_address, F32)
    min_count = (limits >> 32).astype(I32)
    max_count = limits.astype(I32)
    last = maximum(count - 1, 0) & -LANE_COUNT
    is_valid = make_constant(range(LANE_COUNT), I32) < (count - last).astype(I32)
    keys.store(last, where(is_valid, keys.load(last, LANE_COUNT), np.inf))

    def fold_keys(initial: State, step: Callable[..., State]) -> State:
        return emit_for(
            0,
            count,
            LANE_COUNT,
            initial,
            lambda start, *state: step(keys.load(start, LANE_COUNT), *state),
        )

    infinity = make_constant([np.inf] * LANE_COUNT, F32)
    zeros = make_constant([0] * LANE_COUNT, I32)

    def add_extremes(vector: Lanes, lows: Lanes, highs: Lanes, counts: Lanes) -> State:
        is_finite = vector < np.inf
        highs = maximum(highs, where(is_finite, vector, -np.inf))
        return [minimum(lows, vector), highs, counts + is_finite.astype(I32)]

    lows, highs, counts = fold_keys([infinity, -infinity, zeros], add_extremes)
    low = reduce_lanes(minimum, lows)
    low -= abs(low) * 1e-6 + 1e-37
    finite_count = sum_lanes(counts)

    def should_bisect(low: Lanes, high: Lanes, high_count: Lanes) -> Lanes:
        middle = (low + high) * 0.5
        return (high_count > max_count + 1) & (low < middle) & (middle < high)

    def bisect(low: Lanes, high: Lanes, high_count: Lanes) -> State:
        middle = (low + high) * 0.5
        (counts,) = fold_keys(
            [zeros], lambda vector, total: [total + (vector <= middle).astype(I32)]
        )
        middle_count = sum_lanes(counts)
        is_enough = middle_count > min_count
        return [
            where(is_enough, low, middle),
            where(is_enough, middle, high),
            where(is_enough, middle_count, high_count),
        ]

    high = emit_while([low, reduce_lanes(maximum, highs), finite_count], should_bisect, bisect)[1]
    (highs,) = fold_keys(
        [-infinity], lambda vector, highs: [maximum(highs, where(vector <= high, vector, -np.inf))]
    )
    threshold = where(finite_count > min_count, reduce_lanes(maximum, highs), np.inf)

    def compress(start: Lanes, kept_count: Lanes) -> State:
        vector = keys.load(start, LANE_COUNT)
        mask = (vector < threshold).to_bitmask()
        order = Pointer(orders, U8).load(mask * LANE_COUNT, LANE_COUNT).astype(I32)
        keys.store(kept_count, shuffle_lanes(vector.view(I32), order).view(F32))
        kept_values = shuffle_lanes(Pointer(values, I32).load(start, LANE_COUNT), order)
        Pointer(output, I32).store(kept_count, kept_values)
        return [kept_count + count_bits(mask)]

    (kept_count,) = emit_for(0, count, LANE_COUNT, [make_constant(0, I64)], compress)
    return (threshold.view(I32).astype(I64) << 32) | kept_count


@functools.cache
def create_selector() -> Selector:
    lane_orders = create_compress_table(LANE_COUNT)
    return Selector(compile_microkernel("select_smallest", _select_smallest), lane_orders)


@inline_function
def select_smallest(
    selector: Selector,
    keys: Array,
    values: Array,
    count: Integer,
    min_count: int,
    max_count: int,
    output: Array,
) -> tuple[int, np.float32]:
    """Keep the entries whose keys are below a threshold; return their count and that threshold.

    At most `max_count` keys are below it, and more than `min_count` are not above it, unless it is
    infinity. The keys are compacted in place, and the int32 values into `output`, which may be
    `values`.
    """
    limits = (min_count << 32) | max_count
    result = call_microkernel(
        selector.microkernel, keys, values, count, limits, output, selector.lane_orders
    )
    return result & 0xFFFFFFFF, np.int32(result >> 32).view(np.float32)


@inline_function
def get_shrunk_count(reservoirs: Reservoirs) -> int:
    """Return the most entries that remain after shrinking. The slack saves bisection steps."""
    return reservoirs.min_count + reservoirs.min_count // 5


@inline_function
def offer_candidate(reservoirs: Reservoirs, index: Integer, key: float, value: Integer) -> None:
    row = np.uint64(index)
    count: Integer = np.int64(reservoirs.counts[row])
    reservoirs.keys[row, np.uint64(count)] = key
    reservoirs.values[row, np.uint64(count)] = value
    count += key < reservoirs.thresholds[row]
    if count == reservoirs.keys.shape[1]:
        values = reservoirs.values[row]
        count, reservoirs.thresholds[row] = select_smallest(
            reservoirs.selector,
            reservoirs.keys[row],
            values,
            count,
            reservoirs.min_count,
            get_shrunk_count(reservoirs),
            values,
        )
    reservoirs.counts[row] = count


@inline_function
def prefetch_reservoir(reservoirs: Reservoirs, index: int) -> None:
    """Prefetch the memory of the next entry."""
    count = np.int64(reservoirs.counts[index])
    prefetch_address(get_address(reservoirs.keys[index], count))
    prefetch_address(get_address(reservoirs.values[index], count))
