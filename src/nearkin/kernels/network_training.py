"""Training steps of the network in `auto.embedding_network`, without the GIL or any allocation.

The optimizer is AdamW (Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019). All
arrays are float32 and C-contiguous.
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.blas import TRANSPOSED, UNCHANGED, Blas, multiply_matrices
from nearkin.jit.compiler import call_microkernel, fastmath_inline_function, inline_function, kernel
from nearkin.kernels.softmax_vote import VoteBuffers
from nearkin.utils.arrays import Array, Ints

PROBABILITY_OFFSET = 0.01  # bounds the log loss of a mislabeled row

_LEARNING_RATE = np.float32(0.02)
_WEIGHT_DECAY = np.float32(0.25)
_FIRST_MOMENT_RATE = np.float32(0.3)
_SECOND_MOMENT_RATE = np.float32(0.02)
_MIN_AVERAGING_RATE = 0.04


class Layers(NamedTuple):
    """The map `x @ skip_weights + relu(x @ hidden_weights + hidden_biases) @ output_weights`."""

    skip_weights: Array
    hidden_weights: Array
    hidden_biases: Array
    output_weights: Array


class OptimizerState(NamedTuple):
    """Flat arrays with an entry for each parameter."""

    parameters: Array
    gradient: Array
    first_moment: Array
    second_moment: Array
    average: Array


class TrainingRows(NamedTuple):
    inputs: Array
    targets: Array
    groups: Ints
    is_classification: bool


class BatchScratch(NamedTuple):
    """Arrays with a row for each row of a batch."""

    inputs: Array
    activations: Array
    hidden_gradient: Array
    points: Array
    point_terms: Array
    point_gradient: Array
    slopes: Array
    column_sums: Array
    row_sums: Array

    @classmethod
    def allocate(cls, batch_size: int, layers: Layers) -> BatchScratch:
        feature_count, hidden_size = layers.hidden_weights.shape
        output_size = layers.output_weights.shape[1]
        row_shapes = [(feature_count,)] + 2 * [(hidden_size,)] + 3 * [(output_size,)] + 3 * [()]
        return cls(*(np.empty((batch_size, *shape), np.float32) for shape in row_shapes))


@inline_function
def _embed_batch(
    blas: Blas, layers: Layers, rows: TrainingRows, batch: Ints, scratch: BatchScratch
) -> None:
    """Fill `inputs`, `activations` and the centered `points` of `scratch`."""
    activations = scratch.activations
    points = scratch.points
    for index in range(len(batch)):
        row = rows.inputs[batch[index]]
        for feature in range(len(row)):
            scratch.inputs[index, feature] = row[feature]
    multiply_matrices(
        blas, scratch.inputs, UNCHANGED, layers.hidden_weights, UNCHANGED, activations
    )
    for index in range(len(batch)):
        for unit in range(activations.shape[1]):
            total = activations[index, unit] + layers.hidden_biases[unit]
            activations[index, unit] = total if total > 0 else np.float32(0)
    multiply_matrices(
        blas, scratch.inputs, UNCHANGED, layers.skip_weights, UNCHANGED, scratch.point_terms
    )
    multiply_matrices(blas, activations, UNCHANGED, layers.output_weights, UNCHANGED, points)
    for axis in range(points.shape[1]):
        total = np.float32(0)
        for index in range(len(batch)):
            points[index, axis] += scratch.point_terms[index, axis]
            total += points[index, axis]
        # Centering limits the cancellation in distances that come from dot products.
        mean = total / np.float32(len(batch))
        for index in range(len(batch)):
            points[index, axis] -= mean


@fastmath_inline_function
def _sum_pairs(pairs: Array, row_weights: Array, row_sums: Array, column_sums: Array) -> None:
    """Fill `row_sums`, and `column_sums` with weighted rows."""
    for column in range(len(column_sums)):
        column_sums[column] = 0
    for row in range(len(pairs)):
        weight = row_weights[row]
        total = np.float32(0)
        for column in range(len(column_sums)):
            total += pairs[row, column]
            column_sums[column] += weight * pairs[row, column]
        row_sums[row] = total


@inline_function
def _compute_point_gradient(
    blas: Blas, rows: TrainingRows, batch: Ints, scratch: BatchScratch, vote: VoteBuffers
) -> None:
    """Fill `point_gradient` for the mean log loss or squared error of votes within `batch`."""
    points = scratch.points
    terms = scratch.point_terms
    slopes = scratch.slopes
    for index in range(len(batch)):
        squared_norm = np.float32(0)
        for axis in range(points.shape[1]):
            squared_norm += points[index, axis] ** 2
            terms[index, axis] = -2 * points[index, axis]
        vote.squared_norms[index] = squared_norm
        vote.targets[index] = rows.targets[batch[index]]
        vote.groups[index] = rows.groups[batch[index]]
    multiply_matrices(blas, terms, UNCHANGED, points, TRANSPOSED, vote.pairs)
    call_microkernel(vote.microkernel, vote.batch_address)

    for index in range(len(batch)):
        if rows.is_classification:
            slopes[index] = -1 / (vote.estimates[index] + PROBABILITY_OFFSET) / len(batch)
        else:
            slopes[index] = 2 * (vote.estimates[index] - vote.targets[index]) / len(batch)
        for axis in range(points.shape[1]):
            terms[index, axis] = slopes[index] * points[index, axis]
    # As `SoftmaxVote.add_gradient`: each pair moves its voter, and its query the opposite way.
    gradient = scratch.point_gradient
    multiply_matrices(blas, vote.pairs, TRANSPOSED, terms, UNCHANGED, gradient)
    _sum_pairs(vote.pairs, slopes, scratch.row_sums, scratch.column_sums)
    multiply_matrices(blas, vote.pairs, UNCHANGED, points, UNCHANGED, terms)
    for index in range(len(batch)):
        total = scratch.column_sums[index] + slopes[index] * scratch.row_sums[index]
        for axis in range(points.shape[1]):
            gradient[index, axis] += (
                slopes[index] * terms[index, axis] - total * points[index, axis]
            )


@inline_function
def _backpropagate(blas: Blas, layers: Layers, scratch: BatchScratch, gradients: Layers) -> None:
    hidden_gradient = scratch.hidden_gradient
    multiply_matrices(
        blas, scratch.point_gradient, UNCHANGED, layers.output_weights, TRANSPOSED, hidden_gradient
    )
    for unit in range(hidden_gradient.shape[1]):
        gradients.hidden_biases[unit] = 0
    for index in range(len(hidden_gradient)):
        for unit in range(hidden_gradient.shape[1]):
            hidden_gradient[index, unit] *= np.float32(scratch.activations[index, unit] > 0)
            gradients.hidden_biases[unit] += hidden_gradient[index, unit]
    multiply_matrices(
        blas, scratch.inputs, TRANSPOSED, scratch.point_gradient, UNCHANGED, gradients.skip_weights
    )
    multiply_matrices(
        blas, scratch.inputs, TRANSPOSED, hidden_gradient, UNCHANGED, gradients.hidden_weights
    )
    multiply_matrices(
        blas,
        scratch.activations,
        TRANSPOSED,
        scratch.point_gradient,
        UNCHANGED,
        gradients.output_weights,
    )


@inline_function
def _update_parameters(state: OptimizerState, step: int) -> None:
    parameters, gradients, first_moment, second_moment, average = state
    bias_correction = np.float32(1 - (1 - _SECOND_MOMENT_RATE) ** step)
    averaging_rate = np.float32(max(_MIN_AVERAGING_RATE, 4 / (step + 3)))
    for index in range(len(parameters)):
        # The offset keeps the moments of inactive units from becoming subnormal, which is slow.
        gradient = gradients[index] + np.float32(1e-15)
        first_moment[index] += _FIRST_MOMENT_RATE * (gradient - first_moment[index])
        second_moment[index] += _SECOND_MOMENT_RATE * (gradient * gradient - second_moment[index])
        deviation = np.sqrt(second_moment[index] / bias_correction) + np.float32(1e-8)
        update = first_moment[index] / deviation + _WEIGHT_DECAY * parameters[index]
        parameters[index] -= _LEARNING_RATE * update
        average[index] += averaging_rate * (parameters[index] - average[index])


@kernel
def run_training_steps(
    blas: Blas,
    layers: Layers,
    gradients: Layers,
    state: OptimizerState,
    rows: TrainingRows,
    batches: Ints,
    first_step: int,
    scratch: BatchScratch,
    vote: VoteBuffers,
) -> None:
    """Take a step for each row of `batches`, which holds indices into `rows`.

    `layers` and `gradients` are views of the arrays in `state`. Steps count from 1.
    """
    for index in range(len(batches)):
        _embed_batch(blas, layers, rows, batches[index], scratch)
        _compute_point_gradient(blas, rows, batches[index], scratch, vote)
        _backpropagate(blas, layers, scratch, gradients)
        _update_parameters(state, first_step + index)
