"""Predictions for every k in one pass, where a voter's weight does not depend on k.

Sums run in the same order as in `aggregation`, so the results are identical bit for bit.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nearkin.kernels.voting import fill_cumulative_modes
from nearkin.neighbors import Neighbors
from nearkin.prediction.weights import VoteParams, compute_neighbor_weights
from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.sample_weights import UNIT_WEIGHTS

_K_INDEPENDENT_KERNELS = ("uniform", "distance", "distance_squared")


class CumulativeVotes(NamedTuple):
    """The voters' targets and weights, each of shape (n_queries, max_k), nearest first.

    Results have shape (max_k, n_queries): row j is the prediction for k = j + 1.
    """

    targets: Array
    weights: Floats

    @classmethod
    def from_neighbors(
        cls, neighbors: Neighbors, params: VoteParams, y: Array, row_weights: Floats = UNIT_WEIGHTS
    ) -> CumulativeVotes | None:
        """Return the votes up to `params.k`, or None if each k needs an aggregation of its own.

        `y` is a vector of class codes or values, indexed by id.
        """
        is_cumulative = (
            params.kernel in _K_INDEPENDENT_KERNELS
            and params.tie_rule == "lowest"
            and params.aggregate == "mean"
            and not params.share_ties
        )
        counts = neighbors.counts
        if not is_cumulative or np.ptp(counts) > 0 or counts[0] < params.k:
            return None
        shape = (len(neighbors), -1)
        weights = compute_neighbor_weights(neighbors, params, row_weights).weights.reshape(shape)
        return cls(y[neighbors.ids.reshape(shape)[:, : params.k]], weights[:, : params.k].copy())

    def compute_modes(self) -> Ints:
        modes = np.empty(self.targets.shape[::-1], np.int64)
        codes = np.ascontiguousarray(self.targets, np.int64)
        fill_cumulative_modes(codes, self.weights, np.zeros(codes.max() + 1), modes)
        return modes

    def compute_means(self) -> Floats:
        """Return the weighted means, which are not finite where a sum overflows."""
        return self._average(self.targets)

    def compute_probabilities(self, codes: Ints) -> Floats:
        """Return the probability of class `codes[i]` for query i."""
        return self._average(self.targets == codes[:, None])

    def _average(self, values: Array) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            total_weights = np.cumsum(self.weights, axis=1)
            means = np.cumsum(self.weights * values, axis=1) / total_weights
        return np.where(total_weights < np.inf, means, np.nan).T
