"""The discriminant adaptive metric of Hastie and Tibshirani (1996)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import call_microkernel, inline_function, kernel
from nearkin.kernels.cholesky import Cholesky, round_up_to_block, round_up_to_block_inline
from nearkin.kernels.linear_algebra import compute_dot_product
from nearkin.utils.arrays import Floats, Ints

_MIN_PENALTY = 1e-12
_MAX_RELATIVE_DISTANCE = 1 - 1e-6  # gives the farthest neighbor a positive weight


class Scratch(NamedTuple):
    """Buffers for M neighbors, D features and rank R = min(M, D), padded to a whole block.

    A class is numbered by the position of its first neighbor.
    """

    transposed_differences: Floats  # D x M, flat: neighbors minus the query, if D > M
    differences: Floats  # M x R: the same, in a basis of their span if D > M
    means: Floats  # (M + 1) x R: of each class, and last of all neighbors
    residuals: Floats  # M x R
    cholesky_factor: Floats  # R x R, flat
    neighbor_weights: Floats  # M
    class_weights: Floats  # M
    class_indices: Ints  # M
    cholesky: Cholesky

    @classmethod
    def allocate(cls, neighbor_count: int, feature_count: int) -> Scratch:
        rank = round_up_to_block(min(neighbor_count, feature_count))
        return cls(
            transposed_differences=np.zeros(feature_count * rank),
            differences=np.zeros((neighbor_count, rank)),
            means=np.zeros((neighbor_count + 1, rank)),
            residuals=np.zeros((neighbor_count, rank)),
            cholesky_factor=np.zeros(rank**2),
            neighbor_weights=np.zeros(neighbor_count),
            class_weights=np.zeros(neighbor_count),
            class_indices=np.empty(neighbor_count, np.int64),
            cholesky=Cholesky.compile(),
        )


@inline_function
def _fill_differences(rows: Floats, query: Floats, radius: float, scratch: Scratch) -> None:
    neighbor_count, feature_count = rows.shape
    differences = scratch.differences
    if feature_count <= neighbor_count:
        for row in range(neighbor_count):
            for feature in range(feature_count):
                differences[row, feature] = (rows[row, feature] - query[feature]) / radius
        return
    # With more features than neighbors, work in their span: a Cholesky factor of their Gram matrix
    # has the same inner products.
    stride = round_up_to_block_inline(neighbor_count)
    transposed = scratch.transposed_differences
    factor = scratch.cholesky_factor
    for row in range(stride):
        for feature in range(feature_count):
            difference = rows[row, feature] - query[feature] if row < neighbor_count else 0.0
            transposed[feature * stride + row] = difference / radius
    call_microkernel(
        scratch.cholesky.factor_gram, transposed, feature_count, stride, _MIN_PENALTY, factor
    )
    for row in range(neighbor_count):
        for axis in range(differences.shape[1]):
            differences[row, axis] = factor[axis * stride + row] if axis <= row else 0.0


@inline_function
def _fill_weights(distances: Floats, codes: Ints, scratch: Scratch) -> int:
    """Fill the normalized tricube weights of neighbors and classes. Return the class count."""
    weights = scratch.neighbor_weights
    radius = distances[len(distances) - 1]
    total_weight = 0.0
    for row in range(len(distances)):
        weights[row] = (1 - min(distances[row] / radius, _MAX_RELATIVE_DISTANCE) ** 3) ** 3
        total_weight += weights[row]
        scratch.class_weights[row] = 0.0
    class_count = 0
    for row in range(len(distances)):
        class_index = 0
        while codes[class_index] != codes[row]:
            class_index += 1
        scratch.class_indices[row] = class_index
        class_count += class_index == row
        weights[row] /= total_weight
        scratch.class_weights[class_index] += weights[row]
    return class_count


@inline_function
def _fill_means(neighbor_count: int, scratch: Scratch) -> None:
    differences = scratch.differences
    means = scratch.means
    rank = differences.shape[1]
    for class_index in range(neighbor_count + 1):
        for axis in range(rank):
            means[class_index, axis] = 0.0
    for row in range(neighbor_count):
        class_index = scratch.class_indices[row]
        weight = scratch.neighbor_weights[row]
        weight_in_class = weight / scratch.class_weights[class_index]
        for axis in range(rank):
            means[class_index, axis] += weight_in_class * differences[row, axis]
            means[neighbor_count, axis] += weight * differences[row, axis]


@kernel
def adapt_distances(
    rows: Floats,
    codes: Ints,
    queries: Floats,
    offsets: Ints,
    epsilon: float,
    ridge: float,
    scratch: Scratch,
    distances: Floats,
) -> None:
    """Replace each query's Euclidean `distances` by those under W^-1 B W^-1 + epsilon W^-1.

    W and B are the tricube-weighted within-class and between-class scatter of its neighbors. `rows`
    and the class `codes` have an entry for each neighbor, like `distances`.
    """
    differences = scratch.differences
    means = scratch.means
    factor = scratch.cholesky_factor
    cholesky = scratch.cholesky
    class_weights = scratch.class_weights
    feature_count = rows.shape[1]
    rank = differences.shape[1]
    for query in range(len(queries)):
        start = offsets[query]
        stop = offsets[query + 1]
        neighbor_count = stop - start
        if neighbor_count == 0 or not 0 < distances[stop - 1] < np.inf:
            continue
        class_count = _fill_weights(distances[start:stop], codes[start:stop], scratch)
        _fill_differences(rows[start:stop], queries[query], distances[stop - 1], scratch)
        _fill_means(neighbor_count, scratch)
        within_trace = 0.0
        for row in range(neighbor_count):
            residual = scratch.residuals[row]
            mean = means[scratch.class_indices[row]]
            root_weight = np.sqrt(scratch.neighbor_weights[row])
            for axis in range(rank):
                residual[axis] = (differences[row, axis] - mean[axis]) * root_weight
            within_trace += compute_dot_product(residual, residual, rank)
        # Too few neighbors for the features leave W singular, so it gets more shrinkage.
        degrees_of_freedom = max(neighbor_count - class_count, 1)
        shrinkage = ridge + max(0.0, 2 * feature_count / degrees_of_freedom - 1)
        penalty = max(shrinkage * within_trace / feature_count, _MIN_PENALTY)
        call_microkernel(
            cholesky.factor_gram, scratch.residuals, neighbor_count, rank, penalty, factor
        )

        for row in range(neighbor_count):  # whiten by W
            call_microkernel(cholesky.solve_lower, factor, rank, differences[row])
            if class_weights[row]:
                for axis in range(rank):
                    means[row, axis] -= means[neighbor_count, axis]
                call_microkernel(cholesky.solve_lower, factor, rank, means[row])
        for row in range(neighbor_count):
            difference = differences[row]
            squared_distance = epsilon * compute_dot_product(difference, difference, rank)
            for class_index in range(neighbor_count):
                if class_weights[class_index]:
                    projection = compute_dot_product(means[class_index], difference, rank)
                    squared_distance += class_weights[class_index] * projection**2
            distances[start + row] = np.sqrt(squared_distance)
