"""A neural embedding, trained so that a softmax vote among the embedded rows predicts the target.

This is nonlinear neighborhood components analysis on random batches, as in Ye et al., "Revisiting
Nearest Neighbor for Tabular Data" (ModernNCA, 2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from nearkin.auto.embedding import Embedding, Examples, compute_refit_step_count, read_parameters
from nearkin.jit.blas import Blas
from nearkin.kernels.linear_algebra import PackedMatrix
from nearkin.kernels.network_training import (
    PROBABILITY_OFFSET,
    BatchScratch,
    Layers,
    OptimizerState,
    TrainingRows,
    run_training_steps,
)
from nearkin.kernels.softmax_vote import SoftmaxVote, allocate_vote_buffers
from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.state import StateDict, check_state

_HIDDEN_SIZE = 128
_OUTPUT_SIZE = 8
_MULTICLASS_OUTPUT_SIZE = 16  # for more classes than `_OUTPUT_SIZE`
_BATCH_SIZE = 384
_ROWS_PER_STEP = 16
_STEP_LIMIT_RANGE = (300, 600)
_VALIDATION_INTERVAL = 25
_MAX_STEPS_WITHOUT_IMPROVEMENT = 100
_MAX_VALIDATION_QUERIES = 768
_VALIDATION_VOTER_COUNT = 1536
_MIN_NETWORK_COUNT = 2
_PCA_SAMPLE_SIZE = 2000
_RETAINED_VARIANCE = 0.995


def _apply_layers(layers: Layers, inputs: Array) -> Array:
    activations = inputs @ layers.hidden_weights
    activations += layers.hidden_biases
    np.maximum(activations, 0, out=activations)
    return inputs @ layers.skip_weights + activations @ layers.output_weights


class _Trainer:
    """Trains one network, whose result is the moving average of its parameters."""

    def __init__(self, examples: Examples, seed: int) -> None:
        self._examples = examples
        self._rng = np.random.default_rng(seed)
        training_vectors = examples.vectors[: examples.training_count]
        self._center = training_vectors.mean(axis=0)
        # The weights of a feature that is constant in training would keep their random values.
        self._is_varying = np.ptp(training_vectors, axis=0) > 0
        is_classification = bool(examples.class_count)
        self._rows = TrainingRows(
            np.ascontiguousarray((examples.vectors - self._center) * self._is_varying, np.float32),
            examples.targets.astype(np.float32),
            np.array(examples.groups, np.int64),
            is_classification,
        )
        self._pending_rows = np.empty(0, np.int64)

        feature_count = len(self._center)
        is_multiclass = examples.class_count > _OUTPUT_SIZE
        output_size = _MULTICLASS_OUTPUT_SIZE if is_multiclass else _OUTPUT_SIZE
        self._shapes: list[tuple[int, ...]] = [
            (feature_count, output_size),
            (feature_count, _HIDDEN_SIZE),
            (_HIDDEN_SIZE,),
            (_HIDDEN_SIZE, output_size),
        ]
        input_scale = 1 / np.sqrt(max(training_vectors.var(axis=0).sum(), 1))
        deviations = (0.1 * input_scale, input_scale, 0.3, 0.01)
        initial_layers = [
            self._rng.normal(0, deviation, shape).ravel()
            for deviation, shape in zip(deviations, self._shapes, strict=True)
        ]
        self._layer_offsets = np.cumsum([layer.size for layer in initial_layers[:-1]])
        parameters = np.concatenate(initial_layers, dtype=np.float32)
        zeros = np.zeros((3, len(parameters)), np.float32)
        self._state = OptimizerState(parameters, zeros[0], zeros[1], zeros[2], parameters.copy())
        self._layers = self._view_layers(parameters)
        self._gradients = self._view_layers(self._state.gradient)
        self._scratch = BatchScratch.allocate(_BATCH_SIZE, self._layers)
        self._vote, self._vote_owner = allocate_vote_buffers(_BATCH_SIZE, is_classification)
        self._blas = Blas.load()
        self.step_count = 0

    def _view_layers(self, parameters: Array) -> Layers:
        parts = np.split(parameters, self._layer_offsets)
        return Layers(*map(np.reshape, parts, self._shapes, strict=True))

    def _sample_batch(self) -> Ints:
        """Return distinct rows, unless there are fewer than `_BATCH_SIZE`."""
        if len(self._pending_rows) < _BATCH_SIZE:
            rows = self._rng.permutation(self._examples.training_count)
            self._pending_rows = np.resize(rows, max(len(rows), _BATCH_SIZE))
        batch = self._pending_rows[:_BATCH_SIZE]
        self._pending_rows = self._pending_rows[_BATCH_SIZE:]
        return batch

    def run_steps(self, count: int) -> None:
        batches = np.array([self._sample_batch() for _ in range(count)])
        run_training_steps(
            self._blas,
            self._layers,
            self._gradients,
            self._state,
            self._rows,
            batches,
            self.step_count + 1,
            self._scratch,
            self._vote,
        )
        self.step_count += count

    def compute_validation_loss(self) -> float:
        examples = self._examples
        query_count = min(examples.validation_count, _MAX_VALIDATION_QUERIES)
        queries = examples.training_count + np.arange(query_count)
        voters = np.arange(min(examples.training_count, _VALIDATION_VOTER_COUNT))
        row_indices = np.concatenate([queries, voters])
        points = _apply_layers(
            self._view_layers(self._state.average), self._rows.inputs[row_indices]
        )
        # The queries form one group, so only training rows vote.
        groups = (row_indices < examples.training_count).astype(np.int64)
        targets = self._rows.targets[row_indices]
        vote = SoftmaxVote(points, targets, groups, self._rows.is_classification, is_squared=False)
        estimates = vote.compute_estimates(slice(0, query_count)).estimates
        if examples.class_count:
            return float(-np.log(estimates + PROBABILITY_OFFSET).sum())
        return float(((estimates - targets[:query_count]) ** 2).sum())

    def export_layers(self) -> Layers:
        """Return a copy of the averaged layers, for inputs that are not centered."""
        layers = self._view_layers(self._state.average.copy())
        layers.skip_weights[~self._is_varying] = 0
        layers.hidden_weights[~self._is_varying] = 0
        layers.hidden_biases[:] -= self._center @ layers.hidden_weights
        return layers


def _concatenate_networks(networks: Sequence[Layers], sample: Array) -> Layers:
    """Return one network for the principal components of all outputs on `sample`.

    The outputs are highly correlated, and fewer dimensions make each search faster.
    """
    skip_weights, hidden_weights, hidden_biases, output_weights = zip(*networks, strict=True)
    layers = Layers(
        np.hstack(skip_weights),
        np.hstack(hidden_weights),
        np.hstack(hidden_biases),
        block_diag(*output_weights),
    )
    points = _apply_layers(layers, sample)
    _, singular_values, axes = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    cumulative_variances = np.cumsum(singular_values**2)
    last_axis = np.searchsorted(cumulative_variances, _RETAINED_VARIANCE * cumulative_variances[-1])
    projection = axes[: last_axis + 1].T
    return layers._replace(
        skip_weights=layers.skip_weights @ projection,
        output_weights=layers.output_weights @ projection,
    )


@dataclass(frozen=True, eq=False)
class NetworkEmbedding(Embedding):
    """A network with one hidden layer and a skip connection."""

    layers: Layers
    step_count: int = 0

    @classmethod
    def train(cls, examples: Examples, seed: int, step_count: int | None = None) -> Self:
        trainer = _Trainer(examples, seed)
        if step_count is not None:
            while trainer.step_count < step_count:  # short calls let Python handle Ctrl-C
                trainer.run_steps(min(step_count - trainer.step_count, _VALIDATION_INTERVAL))
            return cls(trainer.export_layers(), step_count)
        best = cls(trainer.export_layers())
        best_loss = np.inf
        step_limit = int(np.clip(examples.training_count // _ROWS_PER_STEP, *_STEP_LIMIT_RANGE))
        for step in range(_VALIDATION_INTERVAL, step_limit + 1, _VALIDATION_INTERVAL):
            trainer.run_steps(_VALIDATION_INTERVAL)
            if (loss := trainer.compute_validation_loss()) < best_loss:
                best_loss = loss
                best = cls(trainer.export_layers(), step)
            elif step - best.step_count >= _MAX_STEPS_WITHOUT_IMPROVEMENT:
                break
        return best

    @classmethod
    def train_final(cls, examples: Examples, folds: Sequence[Self], has_same_inputs: bool) -> Self:
        """Concatenate several networks, which is more accurate than one that has seen all rows."""
        networks = [fold.layers for fold in folds] if has_same_inputs else []
        for index in range(len(networks), _MIN_NETWORK_COUNT):
            network = cls.train(examples, len(folds) + index, compute_refit_step_count(folds))
            networks.append(network.layers)
        return cls(_concatenate_networks(networks, examples.vectors[:_PCA_SAMPLE_SIZE]))

    @cached_property
    def _packed_weights(self) -> tuple[PackedMatrix, PackedMatrix, PackedMatrix]:
        skip_weights, hidden_weights, _, output_weights = self.layers
        return (
            PackedMatrix(skip_weights),
            PackedMatrix(hidden_weights),
            PackedMatrix(output_weights),
        )

    def _apply_to_batch(self, vectors: Floats) -> Array:
        # Unlike `_apply_layers`, this rounds a row the same way in any batch.
        skip_weights, hidden_weights, output_weights = self._packed_weights
        inputs = vectors.astype(np.float32)
        activations = hidden_weights.apply(inputs)
        activations += self.layers.hidden_biases
        np.maximum(activations, 0, out=activations)
        return skip_weights.apply(inputs) + output_weights.apply(activations)

    def compute_displacements(self, query: Floats, features: Ints, values: Floats) -> Array:
        # The cost for each row does not depend on the number of other features.
        skip_weights, hidden_weights, hidden_biases, output_weights = self.layers
        differences = (values - query[:, features]).astype(np.float32)
        query_sums = query.astype(np.float32) @ hidden_weights + hidden_biases
        sums = query_sums + differences @ hidden_weights[features]
        activation_changes = np.maximum(sums, 0) - np.maximum(query_sums, 0)
        return differences @ skip_weights[features] + activation_changes @ output_weights

    def get_state(self) -> StateDict:
        return {
            "kind": "network",
            "skip_weights": self.layers.skip_weights,
            "hidden_weights": self.layers.hidden_weights,
            "hidden_biases": self.layers.hidden_biases,
            "output_weights": self.layers.output_weights,
        }

    @classmethod
    def from_state(cls, state: StateDict, feature_count: int) -> Self:
        output_weights = read_parameters(state, "output_weights", None, None)
        check_state(output_weights.size, "output_weights is empty")
        hidden_size, output_size = output_weights.shape
        layers = Layers(
            read_parameters(state, "skip_weights", feature_count, output_size),
            read_parameters(state, "hidden_weights", feature_count, hidden_size),
            read_parameters(state, "hidden_biases", hidden_size),
            output_weights,
        )
        return cls(layers)
