"""The weight of each neighbor in its query's prediction."""

import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nearkin.kernels import voting
from nearkin.kernels.local_linear import apply_local_linear_weights as apply_local_linear_weights
from nearkin.kernels.voting import NeighborWeights as NeighborWeights
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Array, Floats
from nearkin.utils.sample_weights import UNIT_WEIGHTS

type KernelName = Literal[
    "uniform",
    "distance",
    "distance_squared",
    "triangular",
    "epanechnikov",
    "tricube",
    "gaussian",
    "rank",
    "optimal",
]
type WeightFunction = Callable[[Array], ArrayLike]
type TieRule = Literal["lowest", "nearest", "reduce", "random"]
type Aggregate = Literal["mean", "median", "linear"]

_KERNEL_CODES = {
    "uniform": voting.BY_RANK,
    "distance": voting.INVERSE,
    "distance_squared": voting.INVERSE_SQUARE,
    "triangular": voting.TRIANGULAR,
    "epanechnikov": voting.EPANECHNIKOV,
    "tricube": voting.TRICUBE,
    "gaussian": voting.GAUSSIAN,
    "rank": voting.BY_RANK,
    "optimal": voting.BY_RANK,
}
WEIGHT_KERNELS = tuple(_KERNEL_CODES)
RANK_KERNELS = ("rank", "optimal")
BANDWIDTH_KERNELS = ("triangular", "epanechnikov", "tricube", "gaussian")
AGGREGATES = ("mean", "median", "linear")


class VoteParams(NamedTuple):
    """Which neighbors vote, with what weight, and how their targets are aggregated."""

    k: int
    """The number of voters; 0 lets every neighbor vote."""
    kernel: str | WeightFunction = "uniform"
    """One of `WEIGHT_KERNELS`, or a function from distances to weights."""
    bandwidth: float | None = None
    """None selects the distance of the first neighbor that does not vote."""
    share_ties: bool = False
    """Whether equally distant rows share their weight. The search must then keep ties."""
    feature_count: int = 1
    """Used by the "optimal" kernel."""
    tie_rule: TieRule = "lowest"
    """Classification: which of several classes with equal votes is predicted."""
    seed: int = 0
    """For the "random" `tie_rule`."""
    aggregate: Aggregate = "mean"
    """Regression: how the voters' values are combined."""
    ridge: float = 0.0
    """The penalty of the "linear" `aggregate`, as a fraction of the voters' mean variance."""

    @property
    def search_k(self) -> int:
        """The number of neighbors to search for: an adaptive bandwidth needs one beyond k."""
        is_adaptive = self.bandwidth is None and self.kernel in BANDWIDTH_KERNELS
        return self.k + 1 if is_adaptive else self.k


class ZeroWeightError(ValueError):
    """Every voter of some query has weight 0."""

    def __str__(self) -> str:
        return (
            "All neighbors of some sample have zero weight. Change 'weights' so that each sample "
            "gets a vote."
        )


@functools.lru_cache(maxsize=1024)
def _compute_rank_weights(kernel: str, k: int, feature_count: int) -> Floats:
    ranks = np.arange(1.0, k + 1)
    if kernel == "rank":
        return k + 1 - ranks
    # Samworth (2012), "Optimal weighted nearest neighbour classifiers".
    exponent = 2 / feature_count
    increments = ranks ** (1 + exponent) - (ranks - 1) ** (1 + exponent)
    return (1 + feature_count / 2 - feature_count / (2 * k**exponent) * increments) / k


def _resolve_infinite_weights(voters: Neighbors, weights: Floats) -> Floats:
    """Let a query's voters of infinite weight at distance 0 vote alone, as "distance" does."""
    is_exact_match = (weights == np.inf) & (voters.distances == 0)
    has_exact_match = voters.repeat_per_neighbor(voters.filter(is_exact_match).counts > 0)
    is_valid = np.isfinite(weights) | is_exact_match
    return np.where(has_exact_match & is_valid, is_exact_match, weights)


def _call_weight_function(
    function: WeightFunction, neighbors: Neighbors, k: int, weights: Floats
) -> None:
    """Fill the voters' `weights`. As in scikit-learn, ragged distances are an object array."""
    is_voter = neighbors.get_ranks() < (k or len(weights))
    voters = neighbors.filter(is_voter)
    if k and len(voters.ids) == k * len(voters):
        result = np.asarray(function(voters.distances.reshape(-1, k)), np.float64)
        has_valid_shape = result.shape == (len(voters), k)
    else:
        lists = function(voters.split(voters.distances))
        result = np.concatenate(list(lists), dtype=np.float64)  # type: ignore[arg-type]
        has_valid_shape = result.shape == voters.distances.shape
    voter_weights = result.ravel()
    if has_valid_shape and not np.isfinite(voter_weights).all():
        voter_weights = _resolve_infinite_weights(voters, voter_weights)
    if not has_valid_shape or not np.isfinite(voter_weights).all():
        raise ValueError(
            "The weights function must return a finite weight for each distance, in the same "
            "shape. Only a distance of 0 may have an infinite weight."
        )
    weights[is_voter] = voter_weights
    nonzero_counts = voters.filter(voter_weights != 0).counts
    if ((nonzero_counts == 0) & (voters.counts > 0)).any():
        raise ZeroWeightError


def compute_neighbor_weights(
    neighbors: Neighbors, params: VoteParams, row_weights: Floats = UNIT_WEIGHTS
) -> NeighborWeights:
    """Return the voters among `neighbors`, weighted by the kernel and by `row_weights` (by id).

    The lists may be longer than `params.search_k`.
    """
    kernel = params.kernel
    weights = np.empty(len(neighbors.ids))
    rank_weights = UNIT_WEIGHTS
    gaussian_scale = 1.0
    if callable(kernel):
        _call_weight_function(kernel, neighbors, params.k, weights)
    elif kernel in RANK_KERNELS:
        rank_weights = _compute_rank_weights(kernel, params.k, params.feature_count)
    elif kernel == "gaussian" and params.bandwidth is None:
        gaussian_scale = -NormalDist().inv_cdf(1 / (2 * (params.k + 1)))
    voters = NeighborWeights(
        neighbors.ids, weights, neighbors.offsets, np.empty(len(neighbors), np.int64)
    )
    voting.fill_weights(
        neighbors.distances,
        int(params.k),
        voting.GIVEN if callable(kernel) else _KERNEL_CODES[kernel],
        rank_weights,
        -1.0 if params.bandwidth is None else float(params.bandwidth),
        gaussian_scale,
        params.share_ties,
        np.ascontiguousarray(row_weights, np.float64),
        voters,
    )
    return voters


def sum_by_query(neighbors: Neighbors, values: Floats) -> Floats:
    """Return each query's sum of `values`, which has an entry for each neighbor."""
    sums = np.zeros(len(neighbors))
    has_neighbors = neighbors.counts > 0
    sums[has_neighbors] = np.add.reduceat(values, neighbors.offsets[:-1][has_neighbors])
    return sums


def normalize_weights(neighbors: Neighbors, voters: NeighborWeights) -> Floats:
    """Return each neighbor's fraction of its query's total weight; 0 if it does not vote."""
    weights = np.where(
        neighbors.get_ranks() < neighbors.repeat_per_neighbor(voters.counts), voters.weights, 0
    )
    totals = sum_by_query(neighbors, weights)
    return weights / neighbors.repeat_per_neighbor(np.where(totals == 0, 1, totals))
