"""The argument of `Metric.measure`: a query, some stored rows, and reductions over their features.

A metric is written once against `Pair`. The subclasses supply dense rows in three register
layouts, or sparse rows.

All dense layouts use one summation order, so their results are bit-identical. Fewer than four
features are added in order. Otherwise there are four partial sums. They start from the last four
features, without those that the aligned groups of four cover (`_split_features`); then they add
each aligned group; and finally they are combined pairwise (`_combine_partial_sums`).
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nearkin.jit.simd import (
    F64,
    I32,
    I64,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
    emit_for,
    emit_while,
    has_target_feature,
    make_constant,
    maximum,
    minimum,
    where,
)

LANE_COUNT = 4
SPARSE_RECORD_SIZE = 3
"""The words of a sparse query: the addresses of its columns and its values, and their count."""

type Term = Callable[..., Lanes | tuple[Lanes, ...]]
type Combine = Callable[[Lanes, Lanes], Lanes]
type RowLoader = Callable[[Lanes | int, int], Lanes]
"""Given a first feature and a count, returns those values of one row as float64."""


class Pair(ABC):
    """A query and a few stored rows. Each result has one lane per row.

    A term is a function `term(a, b, *arguments)` of the query's value `a` and the row's value `b`
    in one feature. It may return a tuple, for several reductions in one pass. Each further
    argument is a per-feature array field of the metric (the term receives that feature's entry),
    a number, or an earlier result.

    Attributes
    ----------
    feature_count : Lanes
        An int64 scalar.
    row_scales : Lanes
        The rows' values of `Metric.compute_row_scales`, if the metric defines it.
    query, values, row_indices
        Pointers to the query and to all stored values, and the indices of the rows. Only for a
        metric whose `is_reduction` is False.
    """

    feature_count: Lanes
    row_scales: Lanes
    query: Pointer
    values: Pointer
    row_indices: State

    def sum(self, term: Term, *arguments: Any) -> Any:
        """Sum `term` over all features.

        Parameters
        ----------
        term : callable
            `term(a, b, *arguments)`, of one feature's values in the query and in a row.
        *arguments : per-feature array field, Lanes or float

        Returns
        -------
        Lanes, or a tuple of them if `term` returns a tuple

        Examples
        --------
        >>> from nearkin import BruteForce
        >>> from nearkin.metrics import Metric
        >>> class Custom(Metric):
        ...     def measure(self, pair):
        ...         return pair.sum(lambda a, b: abs(a - b))
        >>> BruteForce([[0, 0]], metric=Custom()).query([[3, 4]])[0]
        array([[7.]])
        """
        return _unwrap_single(self._reduce(operator.add, term, arguments))

    def max(self, term: Term, *arguments: Any) -> Any:
        """Take the maximum of a non-negative `term` over all features.

        Parameters
        ----------
        term : callable
            `term(a, b, *arguments)`, of one feature's values in the query and in a row.
        *arguments : per-feature array field, Lanes or float

        Returns
        -------
        Lanes, or a tuple of them if `term` returns a tuple

        Examples
        --------
        >>> from nearkin import BruteForce
        >>> from nearkin.metrics import Metric
        >>> class Custom(Metric):
        ...     def measure(self, pair):
        ...         return pair.max(lambda a, b: abs(a - b))
        >>> BruteForce([[0, 0]], metric=Custom()).query([[3, 4]])[0]
        array([[4.]])
        """
        return _unwrap_single(self._reduce(maximum, term, arguments))

    @abstractmethod
    def _reduce(self, combine: Combine, term: Term, arguments: Sequence[Any]) -> State:
        """Return one reduction for each output of `term`."""


def _unwrap_single(results: State) -> Lanes | tuple[Lanes, ...]:
    return results[0] if len(results) == 1 else tuple(results)


def _split_features[Count: (int, Lanes)](feature_count: Count) -> tuple[Count, Count]:
    """Return the end of the aligned groups, and the start of the last four features."""
    return (feature_count - 1) & -LANE_COUNT, feature_count - LANE_COUNT


def _combine_partial_sums(combine: Combine, partial_sums: State) -> Lanes:
    return combine(combine(*partial_sums[:2]), combine(*partial_sums[2:]))


def _combine_each(combine: Combine, totals: State, terms: Iterable[Lanes]) -> State:
    return [combine(total, term) for total, term in zip(totals, terms, strict=True)]


def _evaluate_term(term: Term, *values: Lanes) -> list[Lanes]:
    outputs = term(*values)
    return [output.astype(F64) for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def _load_argument(argument: Any, feature: Lanes | int, count: int, row: int | None) -> Any:
    """Return a term's argument for `count` features of one `row`, or one feature of all rows."""
    if isinstance(argument, Pointer):
        return argument.load(feature, count)
    if isinstance(argument, Lanes) and row is not None and len(argument) > 1:
        return argument[row]
    if isinstance(argument, list | tuple | np.ndarray):
        raise TypeError(
            "A per-feature argument of pair.sum or pair.max must be a dataclass field that holds a "
            f"one-dimensional NumPy array; got a constant {type(argument).__name__}."
        )
    return argument


def _evaluate_column(
    term: Term, query: Pointer, column: Lanes, feature: Lanes | int, arguments: Sequence[Any]
) -> State:
    """Evaluate `term` for one `feature`, whose value in each row is in `column`."""
    loaded = (_load_argument(argument, feature, 1, None) for argument in arguments)
    return _evaluate_term(term, broadcast(query.load(feature), len(column)), column, *loaded)


def create_row_loader(row: Pointer) -> RowLoader:
    return lambda feature, count: row.load(feature, count).astype(F64)


class UnrolledPair(Pair):
    """A few features, each given as a vector with one lane per row."""

    def __init__(self, query: Pointer, columns: State) -> None:
        self.query = query
        self.feature_count = make_constant(len(columns), I64)
        self._columns = columns

    def _reduce(self, combine: Combine, term: Term, arguments: Sequence[Any]) -> State:
        def reduce_features(features: Sequence[int]) -> State:
            terms = [
                _evaluate_column(term, self.query, self._columns[feature], feature, arguments)
                for feature in features
            ]
            return [functools.reduce(combine, outputs) for outputs in zip(*terms, strict=True)]

        if len(self._columns) < LANE_COUNT:
            return reduce_features(range(len(self._columns)))
        aligned_stop, tail_start = _split_features(len(self._columns))
        partial_sums = []
        for lane in range(LANE_COUNT):
            tail = [tail_start + lane] if tail_start + lane >= aligned_stop else []
            partial_sums.append(reduce_features([*tail, *range(lane, aligned_stop, LANE_COUNT)]))
        return [_combine_partial_sums(combine, sums) for sums in zip(*partial_sums, strict=True)]


class ColumnMajorPair(Pair):
    """At least four features, each loaded as a vector with one lane per row."""

    def __init__(
        self, query: Pointer, load_column: Callable[[Lanes], Lanes], feature_count: Lanes
    ) -> None:
        self.query = query
        self.feature_count = feature_count
        self._load_column = load_column

    def _reduce(self, combine: Combine, term: Term, arguments: Sequence[Any]) -> State:
        def evaluate_group(start: Lanes) -> State:
            terms: list[Lanes] = []
            for lane in range(LANE_COUNT):
                feature = start + lane
                column = self._load_column(feature)
                terms += _evaluate_column(term, self.query, column, feature, arguments)
            return terms

        def add_group(start: Lanes, *totals: Lanes) -> State:
            return _combine_each(combine, totals, evaluate_group(start))

        aligned_stop, tail_start = _split_features(self.feature_count)
        tail_terms = evaluate_group(tail_start)
        output_count = len(tail_terms) // LANE_COUNT
        totals: State = [
            where(tail_start + index // output_count >= aligned_stop, value, 0.0)
            for index, value in enumerate(tail_terms)
        ]
        totals = emit_for(0, aligned_stop, LANE_COUNT, totals, add_group)
        return [
            _combine_partial_sums(combine, totals[output::output_count])
            for output in range(output_count)
        ]


class RowMajorPair(Pair):
    """At least four features. Each row has a vector of partial sums."""

    def __init__(self, query: Pointer, rows: Sequence[RowLoader], feature_count: Lanes) -> None:
        self.query = query
        self.feature_count = feature_count
        self._rows = rows

    def _reduce(self, combine: Combine, term: Term, arguments: Sequence[Any]) -> State:
        def evaluate_group(start: Lanes, count: int = LANE_COUNT) -> State:
            query_values = self.query.load(start, count)
            terms = []
            for row, load_row in enumerate(self._rows):
                loaded = (_load_argument(argument, start, count, row) for argument in arguments)
                terms += _evaluate_term(term, query_values, load_row(start, count), *loaded)
            return terms

        def add_group(start: Lanes, *totals: Lanes) -> State:
            return _combine_each(combine, totals, evaluate_group(start))

        aligned_stop, tail_start = _split_features(self.feature_count)
        is_tail = make_constant(range(LANE_COUNT), I64) + tail_start >= aligned_stop
        totals: State = [where(is_tail, value, 0.0) for value in evaluate_group(tail_start)]
        next_feature: Lanes | int = 0
        if has_target_feature("avx512f") and len(self._rows) > 1:
            next_feature = aligned_stop & -2 * LANE_COUNT
            totals = _add_double_groups(combine, totals, evaluate_group, next_feature)
        totals = emit_for(next_feature, aligned_stop, LANE_COUNT, totals, add_group)
        output_count = len(totals) // len(self._rows)
        return [
            _combine_partial_sum_lanes(combine, totals[output::output_count])
            for output in range(output_count)
        ]


def _add_double_groups(
    combine: Combine, totals: State, evaluate_group: Callable[[Lanes, int], State], stop: Lanes
) -> State:
    """Add the features before `stop` in 512-bit vectors, each of which holds two of `totals`."""

    def concatenate_pairs(values: State) -> State:
        return [concatenate(values[index : index + 2]) for index in range(0, len(values), 2)]

    def add_two_groups(start: Lanes, *paired_totals: Lanes) -> State:
        terms = evaluate_group(start, 2 * LANE_COUNT)
        sums: State = paired_totals
        for half in (slice(LANE_COUNT), slice(LANE_COUNT, None)):
            sums = _combine_each(combine, sums, concatenate_pairs([term[half] for term in terms]))
        return sums

    sums = emit_for(0, stop, 2 * LANE_COUNT, concatenate_pairs(totals), add_two_groups)
    return [half for vector in sums for half in (vector[:LANE_COUNT], vector[LANE_COUNT:])]


def _combine_partial_sum_lanes(combine: Combine, rows: State) -> Lanes:
    """Apply `_combine_partial_sums` to the lanes of one or four `rows`, using shuffles."""
    if len(rows) == 1:
        halves = combine(rows[0][::2], rows[0][1::2])
        return combine(halves[0], halves[1])
    sums = [
        combine(concatenate(two_rows, [0, 4, 2, 6]), concatenate(two_rows, [1, 5, 3, 7]))
        for two_rows in (rows[:2], rows[2:])
    ]
    return combine(concatenate(sums, [0, 1, 4, 5]), concatenate(sums, [2, 3, 6, 7]))


def create_dense_pair(
    query: Pointer, rows: Sequence[RowLoader], feature_count: Lanes, static_feature_count: int
) -> Pair:
    """Pair a query with `rows`. `static_feature_count` is 0 unless known at compile time."""
    if 0 < static_feature_count < LANE_COUNT:
        columns = [
            concatenate([load_row(feature, 1) for load_row in rows])
            for feature in range(static_feature_count)
        ]
        return UnrolledPair(query, columns)
    return RowMajorPair(query, rows, feature_count)


class SparseVector(NamedTuple):
    """One row of a CSR matrix, with ascending `columns`."""

    columns: Pointer
    values: Pointer
    size: Lanes


class SparsePair(Pair):
    """One sparse query and one sparse row. A term must be zero where both values are.

    Features in both vectors, in the query only and in the row only are reduced separately. If no
    feature is in both, the result therefore depends on the row only through the row's reduction,
    which `sparse_scan` relies on.
    """

    def __init__(self, query: Pointer, row: SparseVector, feature_count: Lanes) -> None:
        record = query.view(I64)
        self._query_vector = SparseVector(
            Pointer(record.load(0), I32), Pointer(record.load(1), F64), record.load(2)
        )
        self._row_vector = row
        self.feature_count = feature_count

    def _reduce(self, combine: Combine, term: Term, arguments: Sequence[Any]) -> State:
        vectors = self._query_vector, self._row_vector
        end_column = make_constant(2**31 - 1, I32)
        sentinel = Pointer.allocate_on_stack(F64, 1)

        def evaluate(column: Lanes | int, *values: Lanes) -> list[Lanes]:
            loaded = (_load_argument(argument, column, 1, 0) for argument in arguments)
            return _evaluate_term(term, *values, *loaded)

        def load_guarded(array: Pointer, index: Lanes, size: Lanes) -> Lanes:
            address = where(index < size, (array + index).address, sentinel.address)
            return Pointer(address, array.dtype).load()

        def load_column(vector: SparseVector, cursor: Lanes) -> Lanes:
            is_valid = cursor < vector.size
            return where(is_valid, load_guarded(vector.columns, cursor, vector.size), end_column)

        def merge_next(query_cursor: Lanes, row_cursor: Lanes, *totals: Lanes) -> State:
            cursors = query_cursor, row_cursor
            heads = [load_column(*pair) for pair in zip(vectors, cursors, strict=True)]
            column = minimum(*heads)
            values = []
            next_cursors = []
            for vector, cursor, head in zip(vectors, cursors, heads, strict=True):
                is_present = head == column
                value = load_guarded(vector.values, cursor, vector.size).astype(F64)
                values.append(where(is_present, value, 0.0))
                next_cursors.append(cursor + is_present.astype(I64))
            terms = evaluate(column, *values)
            in_query, in_row = (head == column for head in heads)
            cases = (in_query & in_row, ~in_row, ~in_query)
            # A generator alternates selects with additions, which LLVM compiles to fewer branches.
            addends = (where(case, value, 0.0) for case in cases for value in terms)
            return [*next_cursors, *_combine_each(combine, totals, addends)]

        def has_entries(query_cursor: Lanes, row_cursor: Lanes, *_: Lanes) -> Lanes:
            return (query_cursor < self._query_vector.size) | (row_cursor < self._row_vector.size)

        zero = make_constant(0, F64)
        sentinel.store(0, zero)
        output_count = len(evaluate(0, zero, zero))
        state = [make_constant(0, I64)] * 2 + [zero] * (3 * output_count)
        totals = emit_while(state, has_entries, merge_next)[2:]
        by_output = (totals[output::output_count] for output in range(output_count))
        return [
            combine(shared, combine(query_only, row_only))
            for shared, query_only, row_only in by_output
        ]
