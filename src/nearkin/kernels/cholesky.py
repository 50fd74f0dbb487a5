"""Blocked Cholesky factorization of small Gram matrices, and triangular solves.

Matrices and vectors are float64, with each row zero-padded to a multiple of `BLOCK_SIZE`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nearkin.jit.compiler import compile_microkernel, inline_function
from nearkin.jit.simd import (
    F64,
    Lanes,
    Pointer,
    State,
    concatenate,
    emit_for,
    has_target_feature,
    make_constant,
    maximum,
    multiply_add,
    sqrt,
    sum_lanes,
    where,
)

BLOCK_SIZE = 8


def round_up_to_block(size: Any) -> Any:
    """Round an int, or `Lanes` of integers, up to a multiple of `BLOCK_SIZE`."""
    return (size + BLOCK_SIZE - 1) & -BLOCK_SIZE


round_up_to_block_inline = inline_function(round_up_to_block)


def make_zero_block() -> Lanes:
    return make_constant([0] * BLOCK_SIZE, F64)


def _compute_gram_block(
    matrix: Pointer, row_count: Lanes, size: Lanes, top: Lanes, left: Lanes
) -> list[Lanes]:
    """Return the block of `M' M` at (top, left), where M is the first `row_count` rows."""

    def compute_rows(block_rows: range) -> State:
        def accumulate(row_index: Lanes, *sums: Lanes) -> State:
            row = matrix + row_index * size
            values = row.load(left, BLOCK_SIZE)
            return [
                multiply_add(values, (row + top).load(block_row), partial_sum)
                for block_row, partial_sum in zip(block_rows, sums, strict=True)
            ]

        return emit_for(0, row_count, 1, [make_zero_block()] * len(block_rows), accumulate)

    # As many accumulators as fit in registers.
    rows_per_pass = BLOCK_SIZE if has_target_feature("avx512f") else BLOCK_SIZE // 2
    return [
        row
        for start in range(0, BLOCK_SIZE, rows_per_pass)
        for row in compute_rows(range(start, start + rows_per_pass))
    ]


def _factor_gram(
    vectors: Lanes, row_count: Lanes, size: Lanes, ridge: Lanes, factor: Lanes
) -> None:
    matrix = Pointer(vectors, F64)
    upper = Pointer(factor, F64)
    lane_indices = make_constant(range(BLOCK_SIZE), F64)

    def compute_schur_complement(top: Lanes, left: Lanes) -> list[Lanes]:
        gram_rows = _compute_gram_block(matrix, row_count, size, top, left)
        factored_rows = _compute_gram_block(upper, top, size, top, left)
        return [gram - factored for gram, factored in zip(gram_rows, factored_rows, strict=True)]

    def factor_block_row(top: Lanes) -> None:
        output_rows = [upper + (top + row) * size for row in range(BLOCK_SIZE)]
        scales = []
        block = compute_schur_complement(top, top)
        for row in range(BLOCK_SIZE):
            # The next pivot depends on this division, but not on the square root.
            pivot = maximum(block[row][row], 0) + ridge.view(F64)
            inverse = 1 / pivot
            for later in range(row + 1, BLOCK_SIZE):
                block[later] = multiply_add(-block[row][later] * inverse, block[row], block[later])
            scales.append(sqrt(inverse))
            output_rows[row].store(top, where(lane_indices == row, pivot, block[row]) * scales[row])

        def factor_off_diagonal_block(left: Lanes) -> None:
            block = compute_schur_complement(top, left)
            for row in range(BLOCK_SIZE):
                values = block[row] * scales[row]
                output_rows[row].store(left, values)
                for later in range(row + 1, BLOCK_SIZE):
                    multiplier = -output_rows[row].load(top + later)
                    block[later] = multiply_add(multiplier, values, block[later])

        emit_for(top + BLOCK_SIZE, size, BLOCK_SIZE, [], factor_off_diagonal_block)

    emit_for(0, size, BLOCK_SIZE, [], factor_block_row)


def _solve_diagonal_block(
    block: Pointer, size: Lanes, values: list[Lanes], order: Sequence[int]
) -> Lanes:
    """Substitute within the diagonal `block`, taking its unknowns in `order`."""
    for step, row in enumerate(order):
        values[row] *= 1 / block.load(size * row + row)
        for later in order[step + 1 :]:
            entry = block.load(size * min(row, later) + max(row, later))
            values[later] = multiply_add(-entry, values[row], values[later])
    return concatenate(values)


def _solve_lower(factor: Lanes, size: Lanes, vector: Lanes) -> None:
    upper = Pointer(factor, F64)
    values = Pointer(vector, F64)

    def solve_block(top: Lanes) -> None:
        def eliminate(row: Lanes, residual: Lanes) -> State:
            coefficient = -values.load(row)
            return [multiply_add(coefficient, upper.load(row * size + top, BLOCK_SIZE), residual)]

        (residual,) = emit_for(0, top, 1, [values.load(top, BLOCK_SIZE)], eliminate)
        residuals = [residual[row] for row in range(BLOCK_SIZE)]
        order = range(BLOCK_SIZE)
        values.store(top, _solve_diagonal_block(upper + top * size + top, size, residuals, order))

    emit_for(0, size, BLOCK_SIZE, [], solve_block)


def _solve_upper(factor: Lanes, size: Lanes, vector: Lanes) -> None:
    upper = Pointer(factor, F64)
    values = Pointer(vector, F64)

    def solve_block(solved_count: Lanes) -> None:
        top = size - solved_count - BLOCK_SIZE

        def accumulate(left: Lanes, *sums: Lanes) -> State:
            solved = values.load(left, BLOCK_SIZE)
            return [
                multiply_add(upper.load((top + row) * size + left, BLOCK_SIZE), solved, row_sum)
                for row, row_sum in enumerate(sums)
            ]

        zero_sums = [make_zero_block()] * BLOCK_SIZE
        sums = emit_for(top + BLOCK_SIZE, size, BLOCK_SIZE, zero_sums, accumulate)
        residuals = [values.load(top + row) - sum_lanes(lanes) for row, lanes in enumerate(sums)]
        order = range(BLOCK_SIZE)[::-1]
        values.store(top, _solve_diagonal_block(upper + top * size + top, size, residuals, order))

    emit_for(0, size, BLOCK_SIZE, [], solve_block)


class Cholesky(NamedTuple):
    """Addresses for `call_microkernel`. Each `size` is a padded column count."""

    factor_gram: int
    """`(V, row_count, size, ridge, U)` fills the upper triangle of U: `U' U = V' V + ridge I`."""
    solve_lower: int
    """`(U, size, b)` replaces b by the solution of `U' x = b`."""
    solve_upper: int
    """`(U, size, b)` replaces b by the solution of `U x = b`."""

    @classmethod
    def compile(cls) -> Cholesky:
        bodies = (_factor_gram, _solve_lower, _solve_upper)
        return cls(*(compile_microkernel(("cholesky", body.__name__), body) for body in bodies))
