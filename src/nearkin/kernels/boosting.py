"""Newton boosting of oblivious trees, for the squared error or the log loss, without the GIL."""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import fastmath_inline_function, inline_function, kernel
from nearkin.kernels.oblivious_trees import TreeScratch, fit_leaf_values, grow_tree
from nearkin.utils.arrays import Array, Bools, Floats, Ints

_LEARNING_RATE = 0.12
_MAX_LOGIT = np.float32(15)  # keeps products of probabilities from becoming subnormal
_ONE = np.float32(1)


class BoostingState(NamedTuple):
    """Matrices are float32, with a row for each output and a column for each row of the table."""

    class_count: int
    """0 for regression. Two classes have one output."""
    bins: Array
    bin_counts: Ints
    targets: Array
    scores: Array
    residuals: Array
    hessians: Array
    """Has columns only for the training rows, which come first. All ones for regression."""
    row_values: Array
    """Scratch space with two rows."""
    gains: Floats


class TreeBatch(NamedTuple):
    """Arrays with a row for each tree: its random choices, and then the outputs."""

    candidate_features: Ints
    merge_offsets: Ints
    class_masks: Bools
    """With more than two classes, splits are chosen to separate these from the others."""
    features: Ints
    split_bins: Ints
    leaf_values: Array
    validation_losses: Floats


@inline_function
def _approximate_exp(exponent: np.float32) -> np.float32:
    """Return exp within a relative 1e-4, by a Taylor polynomial and squaring, which vectorize."""
    x = min(max(exponent, -_MAX_LOGIT), _MAX_LOGIT) * np.float32(1 / 64)
    value = _ONE
    for degree in range(5, 0, -1):
        value = _ONE + value * x * np.float32(1 / degree)
    for _ in range(6):
        value *= value
    return value


@inline_function
def _fill_softmax(scores: Array, maxima: Array, totals: Array, probabilities: Array) -> None:
    row_count = len(totals)
    for row in range(row_count):
        maxima[row] = scores[0, row]
        totals[row] = 0
    for output in range(1, len(scores)):
        for row in range(row_count):
            maxima[row] = scores[output, row] if scores[output, row] > maxima[row] else maxima[row]
    for output in range(len(scores)):
        for row in range(row_count):
            probabilities[output, row] = _approximate_exp(scores[output, row] - maxima[row])
            totals[row] += probabilities[output, row]
    for output in range(len(scores)):
        for row in range(row_count):
            probabilities[output, row] /= totals[row]


@fastmath_inline_function
def _sum_squares(values: Array) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index] * values[index]
    return total


@inline_function
def _update_derivatives(state: BoostingState) -> float:
    """Fill `residuals` and `hessians` from `scores`, and return the validation squared error."""
    predictions = state.residuals if state.class_count else state.scores
    training_count = state.hessians.shape[1]
    if state.class_count > 2:
        _fill_softmax(state.scores, state.row_values[0], state.row_values[1], predictions)
    elif state.class_count:
        for row in range(predictions.shape[1]):
            predictions[0, row] = _ONE / (_ONE + _approximate_exp(-state.scores[0, row]))
    loss = 0.0
    for output in range(len(predictions)):
        for row in range(training_count if state.class_count else 0):
            state.hessians[output, row] = predictions[output, row] * (
                _ONE - predictions[output, row]
            )
        residuals = state.residuals[output]
        targets = state.targets[output]
        if state.class_count:  # in place, since a loop over aliased arrays does not vectorize
            for row in range(len(residuals)):
                residuals[row] = targets[row] - residuals[row]
        else:
            for row in range(len(residuals)):
                residuals[row] = targets[row] - predictions[output, row]
        loss += _sum_squares(residuals[training_count:])
    return loss


@inline_function
def _merge_classes(
    state: BoostingState, class_mask: Bools, gradients: Array, hessians: Array
) -> None:
    """Fill the derivatives of the binary problem of the classes in `class_mask`."""
    for row in range(len(gradients)):
        gradients[row] = hessians[row] = 0
    for output in range(len(class_mask)):
        for row in range(len(gradients) if class_mask[output] else 0):
            gradients[row] += state.residuals[output, row]
            hessians[row] += state.targets[output, row]
    for row in range(len(gradients)):
        probability = hessians[row] - gradients[row]
        hessians[row] = abs(probability * (_ONE - probability))


@kernel
def add_trees(state: BoostingState, scratch: TreeScratch, trees: TreeBatch) -> None:
    """Grow each of `trees` in turn, and add it to `state.scores`."""
    training_count = state.hessians.shape[1]
    _update_derivatives(state)
    for tree in range(len(trees.features)):
        gradients = state.residuals[0][:training_count]
        hessians = state.hessians[0]
        if state.class_count > 2:
            gradients = state.row_values[0][:training_count]
            hessians = state.row_values[1][:training_count]
            _merge_classes(state, trees.class_masks[tree], gradients, hessians)
        grow_tree(
            state.bins,
            state.bin_counts,
            trees.candidate_features[tree],
            gradients,
            hessians,
            trees.merge_offsets[tree],
            scratch,
            trees.features[tree],
            trees.split_bins[tree],
            state.gains,
        )
        leaf_values = trees.leaf_values[tree]
        fit_leaf_values(
            state.residuals, state.hessians, _LEARNING_RATE, scratch, leaf_values, state.scores
        )
        trees.validation_losses[tree] = _update_derivatives(state)
