"""Reductions of one batch of weighted neighbors. Labels and values are arrays indexed by id."""

import numpy as np

from nearkin.kernels import voting
from nearkin.kernels.sorting import sort_runs
from nearkin.neighbors import Neighbors
from nearkin.prediction.targets import SAME_IDS
from nearkin.prediction.weights import NeighborWeights, TieRule, ZeroWeightError
from nearkin.utils.arrays import Floats, Ints

TIE_RULES = {
    "lowest": voting.LOWEST,
    "nearest": voting.NEAREST,
    "reduce": voting.REDUCE,
    "random": voting.RANDOM,
}


def compute_weighted_mode(
    neighbors: Neighbors,
    voters: NeighborWeights,
    codes: Ints,
    class_count: int,
    tie_rule: TieRule = "lowest",
    seed: int = 0,
    tie_break_ids: Ints = SAME_IDS,
) -> Ints:
    """Return each query's class code with the most weight; -1 for a query without voters.

    The "random" `tie_rule` hashes `seed` with the voters' distances and `tie_break_ids[id]`.
    """
    modes = np.empty(len(voters.counts), np.int64)
    if voting.fill_modes(
        voters,
        neighbors.distances,
        np.ascontiguousarray(codes, np.int64),
        TIE_RULES[tie_rule],
        seed % 2**63,  # the kernel takes an int64
        np.ascontiguousarray(tie_break_ids, np.int64),
        np.zeros(class_count),
        modes,
    ):
        raise ZeroWeightError
    return modes


def compute_class_probabilities(
    voters: NeighborWeights, codes: Ints, class_count: int, out: Floats | None = None
) -> Floats:
    """Return each class's fraction of the weight, with shape (n_queries, class_count).

    The row of a query without voters is 0. `out` must be zeroed and C-contiguous.
    """
    probabilities = np.zeros((len(voters.counts), class_count)) if out is None else out
    if voting.fill_probabilities(voters, np.ascontiguousarray(codes, np.int64), probabilities):
        raise ZeroWeightError
    return probabilities


def compute_weighted_mean(voters: NeighborWeights, values: Floats) -> Floats:
    """Return the mean of each column, with shape (n_queries, n_outputs); NaN without voters."""
    means = np.empty((len(voters.counts), values.shape[1]))
    voting.fill_means(voters, np.ascontiguousarray(values, np.float64), means)
    return means


def compute_weighted_median(voters: NeighborWeights, values: Floats) -> Floats:
    """Return the median of each column; the midpoint where two values split the weight evenly."""
    medians = np.empty((values.shape[1], len(voters.counts)))
    for column, column_medians in enumerate(medians):
        sorted_values = values[voters.ids, column]
        entries = np.arange(len(voters.ids))
        sort_runs(sorted_values, entries, voters.offsets, voters.counts)
        voting.fill_medians(voters, sorted_values, entries, column_medians)
    return medians.T


def compute_mean_absolute_deviation(neighbors: Neighbors, values: Floats, k: int) -> Floats:
    """Return the mean absolute deviation of the vector `values` over each first k neighbors."""
    deviations = np.empty(len(neighbors))
    values = np.require(values, np.float64, ["C", "W"])
    voting.fill_mean_deviations(neighbors.ids, neighbors.offsets, values, k, deviations)
    return deviations
