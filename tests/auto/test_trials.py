"""The trade between a vote's gain and its cost at prediction time."""

import numpy as np
import pytest

from nearkin.auto.candidates import Candidate
from nearkin.auto.trials import Trial, select_trials
from nearkin.prediction.weights import VoteParams


def create_trials(names, gain):
    """Return two trials of loss 1, whose average has the loss `1 - gain`."""
    return [
        Trial(
            Candidate(name, "euclidean", "raw"),
            VoteParams(16, "gaussian"),
            np.array([np.sqrt(1 - gain), sign * np.sqrt(gain)]),
            value_count=10_000,
        )
        for name, sign in zip(names, (1, -1), strict=True)
    ]


@pytest.mark.parametrize(
    ("names", "gain", "baseline_loss", "expected_count"),
    [
        pytest.param("ab", 0.02, 100, 2, id="large gain"),
        pytest.param("ab", 0.003, 100, 1, id="small gain for a second search"),
        pytest.param("aa", 0.003, 100, 2, id="small gain from the same search"),
        pytest.param("ab", 0.003, 1.2, 2, id="small gain on a noisy target"),
        pytest.param("aa", 1e-5, 1.2, 1, id="negligible gain"),
    ],
)
def test_select_trials_keeps_votes_that_gain_enough(names, gain, baseline_loss, expected_count):
    weights = select_trials(create_trials(names, gain), baseline_loss)
    assert np.count_nonzero(weights) == expected_count
    assert weights.sum() == pytest.approx(1)
