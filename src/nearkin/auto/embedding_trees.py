"""An embedding by the scores of gradient-boosted trees, which follow sharp thresholds.

The trees are oblivious, as in Prokhorenkova et al., "CatBoost" (2018). For more than two classes,
splits are chosen on a random projection of the gradients, as in Iosipoi and Vakhrushev,
"SketchBoost" (2022).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin.auto.embedding import Embedding, Examples, read_parameters
from nearkin.kernels.boosting import BoostingState, TreeBatch, add_trees
from nearkin.kernels.oblivious_trees import (
    DEPTH,
    LEAF_COUNT,
    MAX_BIN_COUNT,
    TreeScratch,
    add_tree_scores,
)
from nearkin.utils.arrays import Array, Floats, Ints, divide_round_up
from nearkin.utils.state import StateDict, check_state, get_checked_array

_MAX_TREE_COUNT = 400
_MAX_TREES_WITHOUT_IMPROVEMENT = 25
_FEATURES_PER_CANDIDATE = 4
_CANDIDATE_COUNT_RANGE = (3, 24)
_THRESHOLD_RESOLUTION = 2.0**-10  # so that a threshold is not a copy of a row's value
_RETAINED_FEATURE_COUNT = 4
_RETAINED_FEATURE_NORM = 0.4  # relative to the standard deviation of the scores
_SAMPLE_SIZE = 2000


def _compute_thresholds(values: Array) -> Array:
    """Return the boundaries of quantile bins: at least one, and fewer than `MAX_BIN_COUNT`."""
    positions = np.linspace(0, len(values) - 1, MAX_BIN_COUNT).astype(np.int64)
    quantiles = np.unique(np.sort(values)[positions])
    midpoints = (quantiles[1:] + quantiles[:-1]) / 2 if len(quantiles) > 1 else quantiles + 1
    return np.unique(np.round(midpoints / _THRESHOLD_RESOLUTION) * _THRESHOLD_RESOLUTION)


class _Booster:
    """Bins the features, and draws the random choices of each tree."""

    def __init__(self, examples: Examples, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        class_count = examples.class_count
        training_count = examples.training_count
        columns = np.ascontiguousarray(examples.vectors.T)
        thresholds = [_compute_thresholds(column[:training_count]) for column in columns]
        self.thresholds = np.zeros((len(columns), MAX_BIN_COUNT))
        for row, values in zip(self.thresholds, thresholds, strict=True):
            row[: len(values)] = values
        candidate_count = divide_round_up(len(columns), _FEATURES_PER_CANDIDATE)
        self._candidate_count = int(np.clip(candidate_count, *_CANDIDATE_COUNT_RANGE))

        targets = examples.targets[None]
        if class_count > 2:
            targets = targets == np.arange(class_count)[:, None]
        targets = targets.astype(np.float32, order="C")
        initial_scores = targets[:, :training_count].mean(axis=1, keepdims=True)
        if class_count:
            odds = initial_scores + 1e-4
            initial_scores = np.log(odds if class_count > 2 else odds / (1.0002 - odds))
        row_count = len(examples.targets)
        self.state = BoostingState(
            int(class_count),
            bins=np.array(list(map(np.searchsorted, thresholds, columns, strict=True)), np.uint8),
            bin_counts=np.array([len(values) + 1 for values in thresholds]),
            targets=targets,
            scores=np.repeat(initial_scores, row_count, axis=1),
            residuals=np.empty_like(targets),
            hessians=np.ones((len(targets), training_count), np.float32),
            row_values=np.empty((2, row_count), np.float32),
            gains=np.zeros(len(columns)),
        )
        self._scratch = TreeScratch.allocate(row_count)

    def add_trees(self, count: int) -> TreeBatch:
        output_count = len(self.state.scores)
        feature_orders = self._rng.random((count, DEPTH, len(self.state.bins))).argsort()
        trees = TreeBatch(
            np.ascontiguousarray(feature_orders[..., : self._candidate_count]),
            merge_offsets=self._rng.integers(MAX_BIN_COUNT, size=count),
            class_masks=self._rng.random((count, output_count)).argsort() < output_count // 2,
            features=np.zeros((count, DEPTH), np.int64),
            split_bins=np.zeros((count, DEPTH), np.int64),
            leaf_values=np.empty((count, output_count, LEAF_COUNT), np.float32),
            validation_losses=np.empty(count),
        )
        add_trees(self.state, self._scratch, trees)
        return trees


@dataclass(frozen=True, eq=False)
class TreeEmbedding(Embedding):
    """The trees' total score for each output, followed by the most important input features.

    Among rows with similar scores, those features make the nearest ones resemble the query.
    """

    features: Ints
    """Shape (tree_count, DEPTH)."""
    thresholds: Array
    """Shape (tree_count, DEPTH)."""
    leaf_values: Array
    """Shape (tree_count, output_count, LEAF_COUNT)."""
    feature_weights: Array
    """For each input feature; 0 omits it from the output."""
    step_count: int = 0

    @classmethod
    def train(cls, examples: Examples, seed: int, step_count: int | None = None) -> Self:
        booster = _Booster(examples, seed)
        batches = []
        losses: list[float] = []
        best_count = 0
        max_count = step_count or _MAX_TREE_COUNT
        while (stop := min(best_count + _MAX_TREES_WITHOUT_IMPROVEMENT, max_count)) > len(losses):
            batches.append(booster.add_trees(stop - len(losses)))
            losses += batches[-1].validation_losses.tolist()
            best_count = len(losses) if step_count else int(np.argmin(losses)) + 1
        trees = TreeBatch(
            *(np.concatenate(parts)[:best_count] for parts in zip(*batches, strict=True))
        )
        features = trees.features
        thresholds = booster.thresholds[features, trees.split_bins].astype(np.float32)
        leaf_values = trees.leaf_values
        if examples.class_count > 2:  # a shift of all logits changes no probability
            leaf_values -= leaf_values.mean(axis=1, keepdims=True)

        gains = booster.state.gains + 1e-12
        gains[np.argsort(-gains, kind="stable")[_RETAINED_FEATURE_COUNT:]] = 0
        weights = (_RETAINED_FEATURE_NORM * np.sqrt(gains / gains.sum())).astype(np.float32)
        embedding = cls(features, thresholds, leaf_values, weights, best_count)
        sample = examples.vectors[: min(examples.training_count, _SAMPLE_SIZE)]
        deviation = np.sqrt(embedding._compute_scores(sample).var(axis=1).sum())
        return replace(embedding, leaf_values=leaf_values / max(float(deviation), 1e-3))

    def _compute_scores(self, vectors: Array) -> Array:
        scores = np.zeros((self.leaf_values.shape[1], len(vectors)), np.float32)
        add_tree_scores(
            np.array(vectors.T, np.float32, order="C"),
            self.features,
            self.thresholds,
            self.leaf_values,
            np.empty(len(vectors), np.uint8),
            scores,
        )
        return scores

    def _apply_to_batch(self, vectors: Floats) -> Array:
        retained = np.flatnonzero(self.feature_weights)
        weighted = vectors[:, retained] * self.feature_weights[retained]
        return np.column_stack([self._compute_scores(vectors).T, weighted])

    def get_state(self) -> StateDict:
        return {
            "kind": "trees",
            "features": self.features,
            "thresholds": self.thresholds,
            "leaf_values": self.leaf_values,
            "feature_weights": self.feature_weights,
        }

    @classmethod
    def from_state(cls, state: StateDict, feature_count: int) -> Self:
        feature_range = (0, feature_count - 1)
        features = get_checked_array(state, "features", np.int64, (None, DEPTH), feature_range)
        leaf_values = read_parameters(state, "leaf_values", len(features), None, LEAF_COUNT)
        check_state(leaf_values.size, "leaf_values is empty")
        return cls(
            np.array(features, order="C"),
            read_parameters(state, "thresholds", *features.shape),
            leaf_values,
            read_parameters(state, "feature_weights", feature_count),
        )
