"""Elementwise operations on many columns at once.

Each Polars call costs tens of microseconds, which would dominate on a wide table. Short columns are
therefore concatenated, processed in one call, and sliced apart.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl

from nearkin.utils.arrays import Array, Bools

_MAX_STACK_CELLS = 1 << 20
_MIN_CHUNK_LENGTH = 1024  # shorter chunks cost more to visit than to copy


def stack_columns(columns: Sequence[pl.Series]) -> Iterator[tuple[pl.Series, list[slice]]]:
    """Yield concatenations of consecutive columns of one dtype, with each column's cell range."""
    lengths = list(map(len, columns))
    max_length = max(lengths, default=0)
    group_size = max(1, _MAX_STACK_CELLS // max(max_length, 1))
    for start in range(0, len(columns), group_size):
        group = slice(start, start + group_size)
        stack = pl.concat(columns[group], rechunk=max_length < _MIN_CHUNK_LENGTH)
        offsets = itertools.accumulate(lengths[group], initial=0)
        yield stack.alias("cell"), list(itertools.starmap(slice, itertools.pairwise(offsets)))


def create_columns(arrays: Sequence[Array]) -> list[pl.Series]:
    """Return arrays of one length and dtype as columns, with null for NaN and NaT."""
    if len(arrays) < 2 or (length := len(arrays[0])) >= _MIN_CHUNK_LENGTH:
        return [pl.Series(values, nan_to_null=True) for values in arrays]
    stack = pl.Series(np.concatenate(arrays), nan_to_null=True)
    return [stack.slice(index * length, length) for index in range(len(arrays))]


def match_cells(texts: pl.Series, pattern: str, *, literal: bool = False) -> Bools:
    """Return which cells contain a regular expression. A null cell does not."""
    return texts.str.contains(pattern, literal=literal).fill_null(False).to_numpy()


def map_cells(
    function: Callable[[pl.Series], pl.Series], columns: Sequence[pl.Series]
) -> list[pl.Series]:
    """Return the result of an elementwise function for each column."""
    results = []
    for stack, ranges in stack_columns(columns):
        mapped = function(stack)
        results += [mapped.slice(cells.start, cells.stop - cells.start) for cells in ranges]
    return results


def count_matches(pattern: str, columns: Sequence[pl.Series]) -> list[int]:
    """Return the number of cells in each column that contain a regular expression."""
    counts = []
    for stack, ranges in stack_columns(columns):
        is_match = match_cells(stack, pattern)
        counts += [int(np.count_nonzero(is_match[cells])) for cells in ranges]
    return counts
