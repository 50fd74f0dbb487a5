"""The objective of neighborhood components analysis: a softmax vote, and its gradient.

Each query gives every point outside its group a weight proportional to exp(-distance). Its
*estimate* is the weighted fraction of points with its label, or their weighted mean target. A
learner maps the estimates to a loss, and backpropagates the loss's derivatives to the points.

See Goldberger et al., "Neighbourhood Components Analysis" (2004).
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin.jit import simd
from nearkin.jit.compiler import compile_microkernel
from nearkin.jit.simd import F32, F64, I32, Dtype, Lanes, Pointer, State, emit_for
from nearkin.jit.structs import Struct, StructBuffer, int64_field, pointer_field
from nearkin.kernels.launch import run_microkernel
from nearkin.utils.arrays import Array, Ints

_VECTOR_BYTES = 64
_MIN_SQUARED_DISTANCE = 1e-4  # bounds the derivative of the square root
_MIN_EXPONENTS = {F32: -30.0, F64: -100.0}  # smaller ones give 0, as subnormal products are slow


class _VoteBatch(Struct):
    """The float pointers have the dtype of the points."""

    point_count: Lanes = int64_field()
    first_query: Lanes = int64_field()
    query_count: Lanes = int64_field()
    squared_norms: Pointer = pointer_field(F64)
    targets: Pointer = pointer_field(F64)
    groups: Pointer = pointer_field(I32)
    pairs: Pointer = pointer_field(F64)
    """A row for each query. Holds -2 times the dot products on entry, and derivatives on exit."""
    weights: Pointer = pointer_field(F64)
    """Scratch space for one row."""
    estimates: Pointer = pointer_field(F64)


def _compile_vote_microkernel(dtype: Dtype, is_squared: bool, is_classification: bool) -> int:
    lane_count = _VECTOR_BYTES // dtype.itemsize

    def vote(address: Lanes) -> None:
        batch = _VoteBatch(address)
        point_count = batch.point_count
        squared_norms = batch.squared_norms.view(dtype)
        targets = batch.targets.view(dtype)
        groups = batch.groups
        weights = batch.weights.view(dtype)
        zeros = simd.make_constant([0] * lane_count, dtype)

        def process_query(index: Lanes) -> None:
            row = batch.pairs.view(dtype) + index * point_count
            query = batch.first_query + index
            query_norm = squared_norms.load(query)
            query_target = targets.load(query)
            query_group = groups.load(query)

            def load_values(offset: Lanes) -> Lanes:
                values = targets.load(offset, lane_count)
                return (values == query_target).astype(dtype) if is_classification else values

            def store_distances(offset: Lanes, minima: Lanes) -> State:
                norm_sums = squared_norms.load(offset, lane_count) + query_norm
                distances = row.load(offset, lane_count) + norm_sums
                if not is_squared:
                    distances = simd.sqrt(simd.maximum(distances, _MIN_SQUARED_DISTANCE))
                is_excluded = groups.load(offset, lane_count) == query_group
                distances = simd.where(is_excluded, math.inf, distances)
                row.store(offset, distances)
                return [simd.minimum(distances, minima)]

            (minima,) = emit_for(0, point_count, lane_count, [zeros + math.inf], store_distances)
            min_distance = simd.reduce_lanes(simd.minimum, minima)

            def store_weights(offset: Lanes, weight_sums: Lanes, value_sums: Lanes) -> State:
                exponents = min_distance - row.load(offset, lane_count)
                exponentials = simd.exp(exponents, _MIN_EXPONENTS[dtype])
                weights.store(offset, exponentials)
                value_sums = simd.multiply_add(exponentials, load_values(offset), value_sums)
                return [weight_sums + exponentials, value_sums]

            sums = emit_for(0, point_count, lane_count, [zeros, zeros], store_weights)
            # The nearest point has weight 1, so the sum is smaller only if all are excluded.
            normalizer = 1 / simd.maximum(simd.sum_lanes(sums[0]), 1)
            estimate = simd.sum_lanes(sums[1]) * normalizer
            batch.estimates.view(dtype).store(index, estimate)

            def store_derivatives(offset: Lanes) -> None:
                divisors = 0.5 if is_squared else row.load(offset, lane_count)
                deviations = (load_values(offset) - estimate) * normalizer
                row.store(offset, weights.load(offset, lane_count) * deviations / divisors)

            emit_for(0, point_count, lane_count, [], store_derivatives)

        emit_for(0, batch.query_count, 1, [], process_query)

    return compile_microkernel(("softmax_vote", dtype, is_squared, is_classification), vote)


class VoteBuffers(NamedTuple):
    """The microkernel of a softmax vote among a batch, and the arrays that it reads and writes."""

    microkernel: int
    batch_address: int
    squared_norms: Array
    targets: Array
    groups: Array
    pairs: Array
    estimates: Array


def allocate_vote_buffers(
    point_count: int, is_classification: bool
) -> tuple[VoteBuffers, StructBuffer]:
    """Return float32 buffers for a vote in which every point is a query, and their owner.

    `point_count` must be a multiple of 16. Distances are not squared.
    """
    squared_norms, targets, estimates, weights = np.empty((4, point_count), np.float32)
    groups = np.empty(point_count, np.int32)
    pairs = np.empty((point_count, point_count), np.float32)
    batch = _VoteBatch.pack(
        point_count=point_count,
        query_count=point_count,
        squared_norms=squared_norms,
        targets=targets,
        groups=groups,
        pairs=pairs,
        weights=weights,
        estimates=estimates,
    )
    microkernel = _compile_vote_microkernel(F32, False, is_classification)
    buffers = VoteBuffers(
        microkernel, batch.address, squared_norms, targets, groups, pairs, estimates
    )
    return buffers, batch


class VoteResult(NamedTuple):
    queries: slice
    estimates: Array
    derivatives: Array
    """Entry (i, j) times `query_i - point_j` is the gradient of estimate i at point j."""


class SoftmaxVote:
    """Votes among fixed points, in memory proportional to the queries of one call times the points.

    Parameters
    ----------
    points : float32 or float64 array of shape (point_count, dimension_count)
    targets : array of shape (point_count,)
        Class codes or regression targets.
    groups : int array of shape (point_count,)
        A query has no voters from its group, so it never votes for itself.
    is_classification : bool
    is_squared : bool
        Whether the Euclidean distance is squared.
    """

    def __init__(
        self, points: Array, targets: Array, groups: Ints, is_classification: bool, is_squared: bool
    ) -> None:
        dtype = points.dtype
        self._point_count = point_count = len(points)
        padded_count = point_count + -point_count % (_VECTOR_BYTES // dtype.itemsize)
        self._points = np.zeros((padded_count, points.shape[1]), dtype)
        # Centering limits the cancellation in distances that come from dot products.
        np.subtract(points, points.mean(axis=0), out=self._points[:point_count])
        self._squared_norms = np.einsum("ij,ij->i", self._points, self._points)
        self._squared_norms[point_count:] = np.inf
        self._targets = np.zeros(padded_count, dtype)
        self._targets[:point_count] = targets
        self._groups = np.zeros(padded_count, np.int32)
        self._groups[:point_count] = groups
        self._microkernel = _compile_vote_microkernel(dtype, is_squared, is_classification)

    def compute_estimates(self, queries: slice) -> VoteResult:
        """Return the estimates for a slice of the points, whose bounds must be explicit."""
        pairs = (-2 * self._points[queries]) @ self._points.T
        estimates = np.empty(len(pairs), pairs.dtype)
        batch = _VoteBatch.pack(
            point_count=len(self._points),
            first_query=queries.start,
            query_count=len(pairs),
            squared_norms=self._squared_norms,
            targets=self._targets,
            groups=self._groups,
            pairs=pairs,
            weights=np.empty_like(self._targets),
            estimates=estimates,
        )
        run_microkernel(self._microkernel, batch.address)
        return VoteResult(queries, estimates, pairs[:, : self._point_count])

    def add_gradient(self, result: VoteResult, slopes: Array, gradient: Array) -> None:
        """Add the gradient of `slopes @ result.estimates` at each point to `gradient`."""
        points = self._points[: self._point_count]
        queries = points[result.queries]
        derivatives = result.derivatives
        gradient += derivatives.T @ (slopes[:, None] * queries)
        gradient -= (slopes @ derivatives)[:, None] * points
        row_sums = derivatives @ np.ones(len(points), points.dtype)
        gradient[result.queries] += slopes[:, None] * (
            derivatives @ points - row_sums[:, None] * queries
        )
