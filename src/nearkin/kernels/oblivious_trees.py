"""Grow and evaluate oblivious decision trees, in which all nodes of a level share one split.

Bit `level` of a row's leaf index is the outcome of that level's split. Matrices have a column for
each row of the table, so that the loops over rows vectorize.
"""

from typing import NamedTuple, Self

import numpy as np

from nearkin.jit.compiler import fastmath_inline_function, inline_function, kernel
from nearkin.utils.arrays import Array, Floats, Ints

DEPTH = 6
LEAF_COUNT = 2**DEPTH
MAX_BIN_COUNT = 256

_MAX_UNMERGED_BIN_COUNT = 64
_MERGE_SHIFT = 2  # a split search merges 2**2 adjacent bins of a feature that has more
_PENALTY = np.float32(1)  # L2, on the leaf values


class TreeScratch(NamedTuple):
    leaves: Array
    """The leaf index of each row."""
    gradient_sums: Array
    hessian_sums: Array

    @classmethod
    def allocate(cls, row_count: int) -> Self:
        histograms = np.empty((2, MAX_BIN_COUNT * LEAF_COUNT), np.float32)
        return cls(np.empty(row_count, np.uint8), *histograms)


@inline_function
def _fill_zeros(values: Array, count: int) -> None:
    for index in range(count):
        values[index] = 0


@inline_function
def _apply_split(values: Array, threshold: np.number, level: int, leaves: Array) -> None:
    for row in range(len(values)):
        leaves[row] |= np.uint8(values[row] > threshold) << level


@inline_function
def _add_leaf_values(leaf_values: Array, leaves: Array, scores: Array) -> None:
    for output in range(len(scores)):
        output_values = leaf_values[output]
        output_scores = scores[output]
        for row in range(len(output_scores)):
            output_scores[row] += output_values[leaves[row]]


@fastmath_inline_function
def _compute_split_score(scratch: TreeScratch, start: int, totals_start: int, count: int) -> float:
    """Return the second-order loss reduction of a split of `count` leaves, up to a constant."""
    score = np.float32(0)
    for leaf in range(count):
        left_gradient = scratch.gradient_sums[np.uint64(start + leaf)]
        left_hessian = scratch.hessian_sums[np.uint64(start + leaf)]
        right_gradient = scratch.gradient_sums[np.uint64(totals_start + leaf)] - left_gradient
        right_hessian = scratch.hessian_sums[np.uint64(totals_start + leaf)] - left_hessian
        score += left_gradient * left_gradient / (left_hessian + _PENALTY)
        score += right_gradient * right_gradient / (right_hessian + _PENALTY)
    return float(score)


@inline_function
def grow_tree(
    bins: Array,
    bin_counts: Ints,
    candidate_features: Ints,
    gradients: Array,
    hessians: Array,
    merge_offset: int,
    scratch: TreeScratch,
    features: Ints,
    split_bins: Ints,
    gains: Floats,
) -> None:
    """Choose the split of each level greedily, and fill `scratch.leaves` for all rows.

    Parameters
    ----------
    bins : uint8 array of shape (feature_count, row_count)
    bin_counts : array of shape (feature_count,)
    candidate_features : array of shape (DEPTH, candidate_count)
        The features to try at each level. Each must have at least 2 bins.
    gradients, hessians : float32 arrays of shape (training_count,)
        Of the loss, for the leading rows. Later rows do not affect the splits.
    merge_offset : int
        Shifts the boundaries of merged bins, so that successive trees try different thresholds.
    features, split_bins : arrays of shape (DEPTH,)
        Output: a level's bit is set if that feature's bin exceeds that bin.
    gains : array of shape (feature_count,)
        Each split's gain is added to its feature's entry.
    """
    leaves, gradient_sums, hessian_sums = scratch
    _fill_zeros(leaves, len(leaves))
    previous_score = 0.0
    for level in range(DEPTH):
        leaf_count = 1 << level
        best_score = -1.0
        for feature in candidate_features[level]:
            feature_bins = bins[feature]
            shift = _MERGE_SHIFT if bin_counts[feature] > _MAX_UNMERGED_BIN_COUNT else 0
            offset = (merge_offset + level) & ((1 << shift) - 1)
            last_bin = (bin_counts[feature] - 1 + offset) >> shift
            totals_start = last_bin * leaf_count
            _fill_zeros(gradient_sums, totals_start + leaf_count)
            _fill_zeros(hessian_sums, totals_start + leaf_count)
            for row in range(len(gradients)):
                merged_bin = (np.int64(feature_bins[row]) + offset) >> shift
                cell = np.uint64((merged_bin << level) + leaves[row])
                gradient_sums[cell] += gradients[row]
                hessian_sums[cell] += hessians[row]
            for index in range(totals_start):
                gradient_sums[np.uint64(index + leaf_count)] += gradient_sums[index]
                hessian_sums[np.uint64(index + leaf_count)] += hessian_sums[index]
            for split in range(last_bin):
                score = _compute_split_score(scratch, split * leaf_count, totals_start, leaf_count)
                if score > best_score:
                    best_score = score
                    features[level] = feature
                    split_bins[level] = ((split + 1) << shift) - offset - 1
        gains[features[level]] += max(best_score - previous_score, 0.0)
        previous_score = best_score
        _apply_split(bins[features[level]], np.uint8(split_bins[level]), level, leaves)


@inline_function
def fit_leaf_values(
    residuals: Array,
    hessians: Array,
    learning_rate: float,
    scratch: TreeScratch,
    leaf_values: Array,
    scores: Array,
) -> None:
    """Take a Newton step in each leaf of `scratch.leaves`, and add it to the scores of all rows.

    Parameters
    ----------
    residuals : float32 array of shape (output_count, row_count)
    hessians : float32 array of shape (output_count, training_count)
        Only the leading `training_count` rows affect the step.
    leaf_values : float32 array of shape (output_count, LEAF_COUNT)
        Output.
    scores : float32 array of shape (output_count, row_count)
    """
    leaves, gradient_sums, hessian_sums = scratch
    for output in range(len(scores)):
        _fill_zeros(gradient_sums, LEAF_COUNT)
        _fill_zeros(hessian_sums, LEAF_COUNT)
        for row in range(hessians.shape[1]):
            gradient_sums[leaves[row]] += residuals[output, row]
            hessian_sums[leaves[row]] += hessians[output, row]
        for leaf in range(LEAF_COUNT):
            step = gradient_sums[leaf] / (hessian_sums[leaf] + _PENALTY)
            leaf_values[output, leaf] = learning_rate * step
    _add_leaf_values(leaf_values, leaves, scores)


@kernel
def add_tree_scores(
    columns: Array,
    features: Ints,
    thresholds: Array,
    leaf_values: Array,
    leaves: Array,
    scores: Array,
) -> None:
    """Add the leaf values of every tree to `scores`.

    Parameters
    ----------
    columns : float32 array of shape (feature_count, row_count)
    features : array of shape (tree_count, DEPTH)
    thresholds : float32 array of shape (tree_count, DEPTH)
    leaf_values : float32 array of shape (tree_count, output_count, LEAF_COUNT)
    leaves : uint8 array of shape (row_count,)
        Scratch space.
    scores : float32 array of shape (output_count, row_count)
    """
    for tree in range(len(features)):
        _fill_zeros(leaves, len(leaves))
        for level in range(DEPTH):
            _apply_split(columns[features[tree, level]], thresholds[tree, level], level, leaves)
        _add_leaf_values(leaf_values[tree], leaves, scores)
