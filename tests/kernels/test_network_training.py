import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nearkin.auto.embedding import Examples
from nearkin.auto.embedding_network import _BATCH_SIZE, _Trainer
from nearkin.kernels.network_training import PROBABILITY_OFFSET


@pytest.mark.parametrize("class_count", [0, 3])
def test_gradient_matches_finite_differences(rng, class_count):
    vectors = rng.standard_normal((_BATCH_SIZE, 5)).astype(np.float32)
    targets = np.digitize(vectors[:, 0], [-0.5, 0.5]) if class_count else vectors[:, 0]
    groups = np.arange(_BATCH_SIZE) // 2
    trainer = _Trainer(Examples(vectors, targets, class_count, groups, _BATCH_SIZE), seed=0)
    trainer.run_steps(3)
    parameters = trainer._state.parameters.astype(np.float64)
    trainer.run_steps(1)
    inputs = vectors - vectors.mean(axis=0, dtype=np.float64)

    def compute_loss(parameters):
        skip, hidden, biases, output = trainer._view_layers(parameters)
        points = inputs @ skip + np.maximum(inputs @ hidden + biases, 0) @ output
        weights = np.exp(-cdist(points, points)) * (groups[:, None] != groups)
        weights /= weights.sum(axis=1, keepdims=True)
        if not class_count:
            return np.mean((weights @ targets - targets) ** 2)
        probabilities = (weights * (targets[:, None] == targets)).sum(axis=1)
        return -np.log(probabilities + PROBABILITY_OFFSET).mean()

    for layer_index in range(4):
        step = np.zeros_like(parameters)
        layer = trainer._view_layers(step)[layer_index]
        layer[:] = 1e-6 * rng.standard_normal(layer.shape)
        expected = (compute_loss(parameters + step) - compute_loss(parameters - step)) / 2
        assert trainer._state.gradient @ step == pytest.approx(expected, rel=0.01)
