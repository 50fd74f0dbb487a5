import numpy as np
import pytest
from scipy.special import expit, softmax

from nearkin.auto.embedding import Examples
from nearkin.auto.embedding_trees import _Booster


@pytest.mark.parametrize("class_count", [0, 2, 5])
def test_derivatives_and_validation_loss_follow_scores(rng, class_count):
    vectors = rng.random((301, 4), np.float32)
    targets = (vectors[:, 0] * class_count).astype(np.int64) if class_count else vectors[:, 0]
    booster = _Booster(Examples(vectors, targets, class_count, np.arange(301), 200), seed=0)
    losses = booster.add_trees(30).validation_losses
    state = booster.state
    expected = state.scores
    if class_count:
        expected = softmax(state.scores, axis=0) if class_count > 2 else expit(state.scores)
        np.testing.assert_allclose(state.hessians, (expected * (1 - expected))[:, :200], atol=1e-4)
    np.testing.assert_allclose(state.residuals, state.targets - expected, atol=1e-4)
    assert losses[-1] == pytest.approx(np.square(state.residuals[:, 200:]).sum(), rel=1e-4)
    assert losses[-1] < losses[0] / 3
