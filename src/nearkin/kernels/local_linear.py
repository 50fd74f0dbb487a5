"""Local linear regression: a weighted ridge regression on each query's voters.

See Cleveland and Devlin (1988), "Locally weighted regression".
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    kernel,
)
from nearkin.jit.simd import (
    F64,
    I64,
    Lanes,
    Pointer,
    State,
    concatenate,
    emit_for,
    emit_if,
    make_constant,
    minimum,
    multiply_add,
    sum_lanes,
    where,
)
from nearkin.kernels.cholesky import (
    BLOCK_SIZE,
    Cholesky,
    make_zero_block,
    round_up_to_block,
    round_up_to_block_inline,
)
from nearkin.kernels.local_linear_lanes import (
    MAX_LANE_FEATURES,
    MIN_RELATIVE_VARIANCE,
    MIN_VARIANCE,
    fit_in_lanes,
)
from nearkin.kernels.voting import NeighborWeights
from nearkin.utils.arrays import Floats, Ints

# The int64 fields of the `layout` argument.
_ROWS, _VALUE_COUNT, _FEATURE_COUNT, _DESIGN, _QUERY_OFFSET, _ROOT_WEIGHTS, _SQUARED_NORMS = range(
    7
)

_MIN_RIDGE = 1e-10


class _Scratch(NamedTuple):
    design: Floats  # each voter minus the weighted centroid, times its root weight
    query_offset: Floats  # the query minus the centroid
    root_weights: Floats  # the square roots of the normalized weights
    squared_norms: Floats  # of `design` and of `query_offset`
    corrections: Floats  # by voter: the change in its weight, divided by its root weight
    transposed_design: Floats  # flat
    cholesky_factor: Floats  # flat


class _Microkernels(NamedTuple):
    center_voters: int
    multiply_design: int
    cholesky: Cholesky


def _load_block(values: Pointer, start: Lanes, end: Lanes) -> Lanes:
    """Load a block. Memory from `end` on is not read, and those lanes are arbitrary."""
    return emit_if(
        start + BLOCK_SIZE <= end,
        lambda: [values.load(start, BLOCK_SIZE)],
        lambda: [
            concatenate([values.load(minimum(start + lane, end - 1)) for lane in range(BLOCK_SIZE)])
        ],
    )[0]


def _center_voters(
    layout: Lanes, query: Lanes, ids: Lanes, weights: Lanes, voter_count: Lanes
) -> None:
    """Fill `design`, `query_offset` and `squared_norms` of `_Scratch`."""
    fields = Pointer(layout, I64)
    feature_count = fields.load(_FEATURE_COUNT)
    value_count = fields.load(_VALUE_COUNT)
    rows, design, query_offset, root_weights, squared_norms = (
        Pointer(fields.load(field), F64)
        for field in (_ROWS, _DESIGN, _QUERY_OFFSET, _ROOT_WEIGHTS, _SQUARED_NORMS)
    )
    stride = round_up_to_block(feature_count)

    def center_block(left: Lanes, design_squares: Lanes, offset_squares: Lanes) -> State:
        is_feature = make_constant(range(BLOCK_SIZE), I64) + left < feature_count
        design_block = design + left
        origin = _load_block(Pointer(query, F64), left, feature_count)

        def gather_voter(voter: Lanes, centroid: Lanes) -> State:
            start = Pointer(ids, I64).load(voter) * feature_count + left
            # Working relative to the query makes equal values cancel exactly.
            difference = where(is_feature, _load_block(rows, start, value_count) - origin, 0)
            design_block.store(voter * stride, difference)
            return [centroid + difference * Pointer(weights, F64).load(voter)]

        (centroid,) = emit_for(0, voter_count, 1, [make_zero_block()], gather_voter)
        query_offset.store(left, -centroid)

        def scale_voter(voter: Lanes, squares: Lanes) -> State:
            centered = design_block.load(voter * stride, BLOCK_SIZE) - centroid
            row = centered * root_weights.load(voter)
            design_block.store(voter * stride, row)
            return [squares + row * row]

        (design_squares,) = emit_for(0, voter_count, 1, [design_squares], scale_voter)
        return [design_squares, offset_squares + centroid * centroid]

    sums = emit_for(0, stride, BLOCK_SIZE, [make_zero_block()] * 2, center_block)
    squared_norms.store(0, concatenate(list(map(sum_lanes, sums))))


def _multiply_design(
    design: Lanes, voter_count: Lanes, stride: Lanes, vector: Lanes, product: Lanes
) -> None:
    """Compute `product = design @ vector`."""

    def multiply_row(voter: Lanes) -> None:
        row = Pointer(design, F64) + voter * stride

        def accumulate(left: Lanes, partial_sums: Lanes) -> State:
            row_block = row.load(left, BLOCK_SIZE)
            vector_block = Pointer(vector, F64).load(left, BLOCK_SIZE)
            return [multiply_add(row_block, vector_block, partial_sums)]

        (sums,) = emit_for(0, stride, BLOCK_SIZE, [make_zero_block()], accumulate)
        Pointer(product, F64).store(voter, sum_lanes(sums))

    emit_for(0, voter_count, 1, [], multiply_row)


@inline_function
def _solve_corrections(
    code: _Microkernels, scratch: _Scratch, voter_count: int, feature_count: int, penalty: float
) -> None:
    """Solve the primal system (by feature) or the dual one (by voter), whichever is smaller."""
    design = scratch.design
    offset = scratch.query_offset
    corrections = scratch.corrections
    factor = scratch.cholesky_factor
    stride = len(offset)
    is_primal = feature_count < voter_count
    size = stride if is_primal else round_up_to_block_inline(voter_count)
    unknowns = offset if is_primal else corrections
    if is_primal:
        call_microkernel(code.cholesky.factor_gram, design, voter_count, size, penalty, factor)
    else:
        transposed = scratch.transposed_design
        for feature in range(feature_count):
            for voter in range(size):
                value = design[voter, feature] if voter < voter_count else 0.0
                transposed[feature * size + voter] = value
        for voter in range(voter_count, size):
            corrections[voter] = 0.0
        call_microkernel(code.multiply_design, design, voter_count, stride, offset, corrections)
        call_microkernel(
            code.cholesky.factor_gram, transposed, feature_count, size, penalty, factor
        )
    call_microkernel(code.cholesky.solve_lower, factor, size, unknowns)
    call_microkernel(code.cholesky.solve_upper, factor, size, unknowns)
    if is_primal:
        call_microkernel(code.multiply_design, design, voter_count, stride, offset, corrections)


@kernel
def _fit_queries(
    code: _Microkernels,
    layout: Ints,
    scratch: _Scratch,
    voters: NeighborWeights,
    queries: Floats,
    ridge: float,
) -> None:
    feature_count = queries.shape[1]
    root_weights = scratch.root_weights
    for query in range(len(voters.counts)):
        start = voters.offsets[query]
        voter_count = voters.counts[query]
        weights = voters.weights[start : start + voter_count]
        total_weight = 0.0
        for voter in range(voter_count):
            total_weight += weights[voter]
        for voter in range(voter_count):
            weights[voter] /= total_weight
            root_weights[voter] = np.sqrt(weights[voter])
        ids = get_address(voters.ids, start)
        query_address = get_address(queries, query)
        call_microkernel(code.center_voters, layout, query_address, ids, weights, voter_count)
        variance = scratch.squared_norms[0]
        min_variance = max(MIN_RELATIVE_VARIANCE * scratch.squared_norms[1], MIN_VARIANCE)
        if not min_variance < variance < np.inf:
            continue  # the voters coincide, so there is no slope to fit
        penalty = ridge * variance / feature_count
        _solve_corrections(code, scratch, voter_count, feature_count, penalty)
        for voter in range(voter_count):
            weights[voter] += root_weights[voter] * scratch.corrections[voter]


def apply_local_linear_weights(
    voters: NeighborWeights, rows: Floats, queries: Floats, ridge: float
) -> None:
    """Change the weights in place, so that a weighted mean evaluates a local ridge regression.

    That is possible because the fit is linear in the targets. `rows` is indexed by `voters.ids`.
    The penalty is `ridge` times the voters' mean variance. The new weights sum to 1, and may be
    negative.
    """
    rows = np.ascontiguousarray(rows, np.float64)
    queries = np.ascontiguousarray(queries, np.float64)
    ridge = max(float(ridge), _MIN_RIDGE)
    feature_count = rows.shape[1]
    if feature_count <= MAX_LANE_FEATURES:
        fit_in_lanes(voters, rows, queries, ridge)
        return
    max_voter_count = round_up_to_block(int(voters.counts.max()))
    stride = round_up_to_block(feature_count)
    system_size = min(max_voter_count, stride)
    scratch = _Scratch(
        design=np.empty((max_voter_count, stride)),
        query_offset=np.empty(stride),
        root_weights=np.empty(max_voter_count),
        squared_norms=np.empty(2),
        corrections=np.empty(max_voter_count),
        transposed_design=np.empty(feature_count * system_size),
        cholesky_factor=np.empty(system_size**2),
    )
    scratch_addresses = [array.ctypes.data for array in scratch[:4]]
    layout = np.array([rows.ctypes.data, rows.size, feature_count, *scratch_addresses], np.int64)
    code = _Microkernels(
        compile_microkernel(("local_linear", "center_voters"), _center_voters),
        compile_microkernel(("local_linear", "multiply_design"), _multiply_design),
        Cholesky.compile(),
    )
    _fit_queries(code, layout, scratch, voters, queries, ridge)
