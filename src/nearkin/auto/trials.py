"""Select the votes of an ensemble by their validation loss and their cost at prediction time.

Costs are fixed estimates, in about microseconds for one query, so the selection is the same on
every machine.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from nearkin.auto.candidates import Candidate
from nearkin.prediction.weights import VoteParams
from nearkin.utils.arrays import Array, Bools, Floats

_GREEDY_STEP_COUNT = 12

_SEARCH_COST = 1.0
_SEARCH_NEIGHBOR_COST = 0.02
_SEARCH_VALUE_COST = 1e-5
_MAX_SEARCH_VALUES = 600_000  # in a large table, only the relative costs matter
_MEAN_VOTER_COST = 0.004
_LINEAR_FIT_COST = 0.3
_LINEAR_VOTER_COST = 0.01

# A unit of cost must lower the loss by this fraction, times the signal-to-noise ratio. On a noisy
# target, a small fraction of the loss is a large one of what can be predicted.
_MIN_GAIN_PER_COST = 0.0015
_SIGNAL_TO_NOISE_RANGE = (0.25, 3.0)


class Trial(NamedTuple):
    """The validation result of one vote under one candidate."""

    candidate: Candidate
    vote: VoteParams
    residuals: Array
    """Weighted, and flattened over queries and classes."""
    value_count: int
    """The size of the vectors that the vote searches."""

    @property
    def loss(self) -> float:
        return float(self.residuals @ self.residuals)


def _estimate_cost(trials: Sequence[Trial]) -> float:
    """Return the cost of a prediction by all `trials`. Those of one candidate share a search."""
    search_costs: dict[str, float] = defaultdict(float)
    vote_cost = 0.0
    for candidate, vote, _, value_count in trials:
        search_cost = _SEARCH_COST + _SEARCH_NEIGHBOR_COST * vote.k
        search_cost += _SEARCH_VALUE_COST * min(value_count, _MAX_SEARCH_VALUES)
        search_costs[candidate.name] = max(search_costs[candidate.name], search_cost)
        if vote.aggregate == "linear":
            vote_cost += _LINEAR_FIT_COST + _LINEAR_VOTER_COST * vote.k
        else:
            vote_cost += _MEAN_VOTER_COST * vote.k
    return sum(search_costs.values()) + vote_cost


def _select_greedily(gram: Floats, is_allowed: Bools) -> Floats:
    """Return the trial weights of forward selection with replacement.

    `gram` holds the dot products of the trials' residuals. See Caruana et al., "Ensemble selection
    from libraries of models" (2004).
    """
    counts = np.zeros(len(gram))
    scores = np.where(is_allowed, np.diag(gram), np.inf)
    for _ in range(_GREEDY_STEP_COUNT):
        index = scores.argmin()
        counts[index] += 1
        scores += 2 * gram[index]
    return counts / _GREEDY_STEP_COUNT


def _list_reductions(names: Array, is_used: Bools) -> list[Bools]:
    """Return masks of the trials without one used candidate, or without one used trial."""
    used_names = np.unique(names[is_used])
    masks = [np.isin(names, used_names) & (names != name) for name in used_names]
    masks += [is_used & (np.arange(len(names)) != index) for index in np.flatnonzero(is_used)]
    return [mask for mask in masks if mask.any()]


def select_trials(trials: Sequence[Trial], baseline_loss: float) -> Floats:
    """Return the trials' weights, after dropping those that do not gain enough for their cost.

    `baseline_loss` is the loss of a constant prediction.
    """
    residuals = np.array([trial.residuals for trial in trials])
    gram = (residuals @ residuals.T).astype(np.float64)
    names = np.array([trial.candidate.name for trial in trials])
    weights = _select_greedily(gram, np.ones(len(trials), np.bool_))
    # The floor makes the cost decide among ensembles without any error.
    loss = max(weights @ gram @ weights, 1e-30)
    signal_to_noise = np.sqrt(max(baseline_loss / loss - 1, 0)).clip(*_SIGNAL_TO_NOISE_RANGE)
    loss_per_cost = _MIN_GAIN_PER_COST * signal_to_noise * loss

    def compute_objective(weights: Floats) -> float:
        cost = _estimate_cost(list(compress(trials, weights)))
        return float(weights @ gram @ weights + loss_per_cost * cost)

    while True:
        masks = _list_reductions(names, weights > 0)
        best = min(
            [weights, *(_select_greedily(gram, mask) for mask in masks)], key=compute_objective
        )
        if best is weights:
            return weights
        weights = best
