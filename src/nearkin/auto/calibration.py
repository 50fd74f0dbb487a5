"""Turn the ensemble's votes into calibrated probabilities, or into values in the target's range.

Both maps only rescale the neighbors' weights and give weight to the prior, so a prediction remains
a weighted sum of training rows and the prior.
"""

from typing import NamedTuple, Self

import numpy as np

from nearkin.utils.arrays import Floats, Ints

_VOTE_EXPONENT_RANGE = (0.3, 4.0)
_MAX_PRIOR_EXPONENT = 2.0
_PRIOR_STRENGTH_RANGE = (1e-6, 30.0)
_PENALTY = 3.0  # in units of one query's log loss


class ProbabilityCalibration(NamedTuple):
    """Temperature scaling (Guo et al., 2017) of the votes, with additive smoothing.

    A class's probability is proportional to
    `vote**vote_exponent * (prior / prior.max())**prior_exponent + prior_strength * prior`.
    """

    vote_exponent: float
    prior_exponent: float
    prior_strength: float

    @classmethod
    def fit(
        cls, votes: Floats, targets: Ints, weights: Floats, prior: Floats, *, keep_majority: bool
    ) -> Self:
        """Minimize the log loss of out-of-fold `votes`, of shape (n_queries, n_classes).

        With `keep_majority`, the prior cannot overrule a unanimous vote.
        """
        from scipy.optimize import minimize  # slow to import, and prediction does not need it

        query_count = len(targets)
        query_indices, codes = np.nonzero(votes)
        log_votes = np.log(votes[query_indices, codes])
        log_priors = np.log(prior[codes] / prior.max())
        is_true_class = codes == targets[query_indices]
        weights = weights / weights.mean() if query_count else weights

        def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
            log_exponent, prior_exponent, log_strength = parameters
            exponent = np.exp(log_exponent)
            strength = np.exp(log_strength)
            masses = np.exp(exponent * log_votes + prior_exponent * log_priors)
            totals = np.bincount(query_indices, masses, query_count) + strength
            true_masses = np.bincount(query_indices, masses * is_true_class, query_count)
            true_masses = true_masses + strength * prior[targets]
            mass_gradients = masses * (
                (weights / totals)[query_indices]
                - is_true_class * (weights / true_masses)[query_indices]
            )
            loss = weights @ np.log(totals / true_masses)
            gradient = np.array(
                [
                    exponent * (mass_gradients @ log_votes),
                    mass_gradients @ log_priors,
                    strength * (weights @ (1 / totals - prior[targets] / true_masses)),
                ]
            )
            # Pseudo-queries keep a small sample from claiming certainty, or from ignoring the
            # votes: the neighbors of one are all wrong, and those of three are all right.
            loss += 4 * np.log1p(strength) - log_strength
            gradient[2] += 4 * strength / (1 + strength) - 1
            loss += _PENALTY * (parameters[:2] @ parameters[:2])
            gradient[:2] += 2 * _PENALTY * parameters[:2]
            return loss, gradient

        min_strength, max_strength = _PRIOR_STRENGTH_RANGE
        max_prior_exponent = 0 if keep_majority else _MAX_PRIOR_EXPONENT
        bounds = [
            np.log(_VOTE_EXPONENT_RANGE),
            (-max_prior_exponent, max_prior_exponent),
            np.log([min_strength, 1 if keep_majority else max_strength]),
        ]
        result = minimize(
            compute_loss_and_gradient, [0, 0, -3], jac=True, bounds=bounds, method="L-BFGS-B"
        )
        log_exponent, prior_exponent, log_strength = result.x
        return cls(float(np.exp(log_exponent)), float(prior_exponent), float(np.exp(log_strength)))

    def is_valid(self) -> bool:
        return (
            0 < self.vote_exponent <= 2 * _VOTE_EXPONENT_RANGE[1]
            and abs(self.prior_exponent) <= _MAX_PRIOR_EXPONENT
            and 0 < self.prior_strength < np.inf
        )

    def apply(self, votes: Floats, prior: Floats) -> tuple[Floats, Floats]:
        """Return the probabilities, and the prior's weight in each row of them."""
        class_factors = np.where(prior > 0, prior / prior.max(), 1) ** self.prior_exponent
        masses = np.power(votes, self.vote_exponent, out=np.zeros_like(votes), where=votes > 0)
        masses *= class_factors
        totals = masses.sum(axis=1) + self.prior_strength
        masses += self.prior_strength * prior
        masses /= totals[:, None]
        return masses, self.prior_strength / totals


class ValueCalibration(NamedTuple):
    """Marks a regressor whose predictions and intervals follow the distribution of its targets."""

    interval_bin_count: int = 10
    """The maximum number of ranges of the predicted value that are calibrated separately."""

    def apply(self, values: Floats, prior: Floats) -> tuple[Floats, Floats]:
        """Return `values`, mixed with as much of the positive `prior` as makes them non-negative.

        The second result is the prior's weight in each.
        """
        deficits = np.maximum(-values[:, 0], 0)
        return np.maximum(values, 0), deficits / (deficits + prior)


type Calibration = ProbabilityCalibration | ValueCalibration
