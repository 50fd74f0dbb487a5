"""Kernels that weight neighbors and aggregate their labels or values.

Weights are stored parallel to the neighbors' flat arrays. Only the first `counts[query]` entries of
each list vote, so one search serves every smaller k without a copy.
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import inline_function, kernel, monomorphic_kernel
from nearkin.utils.arrays import Floats, Ints

# Weight functions.
BY_RANK, INVERSE, INVERSE_SQUARE, TRIANGULAR, EPANECHNIKOV, TRICUBE, GAUSSIAN, GIVEN = range(8)
# Rules for classes with equal votes.
LOWEST, NEAREST, REDUCE, RANDOM = range(4)

_CLIP_MARGIN = 1e-6  # gives a neighbor at exactly the bandwidth a positive weight
_TIE_TOLERANCE = 1e-12  # relative; sums that are equal in exact arithmetic differ by rounding
_MAX_FLOAT = float(np.finfo(np.float64).max)


class NeighborWeights(NamedTuple):
    """The voters of several queries: `counts[i]` entries from `offsets[i]` for query i."""

    ids: Ints
    weights: Floats
    offsets: Ints
    counts: Ints


@inline_function
def _evaluate_weight(
    function: int, distance: float, nearest_distance: float, bandwidth: float, gaussian_scale: float
) -> float:
    """Return one weight; inverse and Gaussian ones relative to the nearest, to avoid overflow."""
    if function == INVERSE or function == INVERSE_SQUARE:  # noqa: SIM109 (`in` compiles to a loop)
        ratio = 1.0 if distance == nearest_distance else nearest_distance / distance
        return ratio if function == INVERSE else ratio * ratio
    if not 0 < bandwidth < np.inf:
        return 1.0
    u = distance / bandwidth
    if function == GAUSSIAN:
        min_u = nearest_distance / bandwidth
        return 1.0 if u == min_u else np.exp((min_u - u) * (min_u + u) * gaussian_scale**2 / 2)
    u = min(max(u, _CLIP_MARGIN), 1 - _CLIP_MARGIN)
    if function == TRIANGULAR:
        return 1 - u
    return 1 - u * u if function == EPANECHNIKOV else (1 - u * u * u) ** 3


@monomorphic_kernel
def fill_weights(
    distances: Floats,
    k: int,
    function: int,
    rank_weights: Floats,
    bandwidth: float,
    gaussian_scale: float,
    share_ties: bool,
    row_weights: Floats,
    voters: NeighborWeights,
) -> None:
    """Fill `voters.weights` and `voters.counts`, for k voters a query, or all if k is 0.

    A negative `bandwidth` selects the distance of the first neighbor that does not vote. Empty
    `rank_weights` or `row_weights` are all ones. With `GIVEN`, the first k weights are already set.
    """
    weights = voters.weights
    for query in range(len(voters.counts)):
        start = np.uint64(voters.offsets[query])
        list_stop = np.uint64(voters.offsets[query + 1])
        stop = min(start + np.uint64(k), list_stop) if k else list_stop
        if function == BY_RANK:
            for entry in range(start, stop):
                weights[entry] = rank_weights[entry - start] if len(rank_weights) else 1.0
        elif function != GIVEN and start < list_stop:
            query_bandwidth = bandwidth
            if bandwidth < 0:
                query_bandwidth = distances[min(stop, list_stop - np.uint64(1))]
            nearest_distance = distances[start]
            for entry in range(start, stop):
                weights[entry] = _evaluate_weight(
                    function, distances[entry], nearest_distance, query_bandwidth, gaussian_scale
                )
        tie_start = start
        while share_ties and tie_start < stop:
            tie_stop = tie_start
            tie_weight = 0.0
            while tie_stop < list_stop and distances[tie_stop] == distances[tie_start]:
                tie_weight += weights[tie_stop] if tie_stop < stop else 0.0
                tie_stop += np.uint64(1)
            if tie_stop > tie_start + np.uint64(1):
                for entry in range(tie_start, tie_stop):
                    weights[entry] = tie_weight / (tie_stop - tie_start)
            tie_start = tie_stop
        stop = max(stop, tie_start)
        if len(row_weights):
            for entry in range(start, stop):
                weights[entry] *= row_weights[voters.ids[entry]]
        voters.counts[query] = stop - start


@monomorphic_kernel
def fill_probabilities(voters: NeighborWeights, codes: Ints, probabilities: Floats) -> bool:
    """Fill the zeroed `probabilities`. Return whether all voters of some query have weight 0."""
    has_zero_weight_query = False
    for query in range(len(voters.counts)):
        start = voters.offsets[query]
        total_weight = 0.0
        for entry in range(np.uint64(start), np.uint64(start + voters.counts[query])):
            code = np.uint64(codes[np.uint64(voters.ids[entry])])
            probabilities[query, code] += voters.weights[entry]
            total_weight += voters.weights[entry]
        if total_weight:
            for column in range(probabilities.shape[1]):
                probabilities[query, column] /= total_weight
        elif voters.counts[query]:
            has_zero_weight_query = True
    return has_zero_weight_query


@inline_function
def _mix_hash(state: np.uint64, value: int) -> np.uint64:
    state = (state + np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(31))


@inline_function
def _break_tie(
    voters: NeighborWeights,
    distance_bits: Ints,
    codes: Ints,
    tie_rule: int,
    seed: int,
    tie_break_ids: Ints,
    votes: Floats,
    query: int,
) -> int:
    """Return the mode under a `tie_rule` that needs more than the class totals in `votes`."""
    start = voters.offsets[query]
    stop = start + voters.counts[query]
    max_votes = -np.inf
    query_hash = np.uint64(seed)  # a hash of the voters, so that batching cannot change the result
    for entry in range(start, stop):
        row_id = voters.ids[entry]
        max_votes = max(max_votes, votes[codes[row_id]])
        tie_break_id = tie_break_ids[row_id] if len(tie_break_ids) else row_id
        query_hash = _mix_hash(query_hash, tie_break_id ^ distance_bits[entry])
    tie_threshold = max_votes - abs(max_votes) * _TIE_TOLERANCE
    mode = -1
    mode_hash = np.uint64(0)
    # Farthest first: reducing k eliminates each tied class at its farthest voter.
    for entry in range(stop - 1, start - 1, -1):
        code = codes[voters.ids[entry]]
        if votes[code] >= tie_threshold:
            class_hash = _mix_hash(_mix_hash(query_hash, code), 1)
            if tie_rule != RANDOM or class_hash >= mode_hash:
                mode = code
                mode_hash = class_hash
            if tie_rule == REDUCE:
                votes[code] = np.nextafter(tie_threshold, -np.inf)
    return mode


@monomorphic_kernel
def fill_modes(
    voters: NeighborWeights,
    distances: Floats,
    codes: Ints,
    tie_rule: int,
    seed: int,
    tie_break_ids: Ints,
    votes: Floats,
    modes: Ints,
) -> bool:
    """Fill `modes` with each query's weighted mode, or -1 if it has no voters.

    `votes` is zeroed scratch with an entry for each class. Return whether all voters of some query
    have weight 0.
    """
    has_zero_weight_query = False
    distance_bits = distances.view(np.int64)
    for query in range(len(modes)):
        start = np.uint64(voters.offsets[query])
        stop = start + np.uint64(voters.counts[query])
        for entry in range(start, stop):
            votes[np.uint64(codes[np.uint64(voters.ids[entry])])] += voters.weights[entry]
        mode = -1
        if tie_rule != LOWEST:
            mode = _break_tie(
                voters, distance_bits, codes, tie_rule, seed, tie_break_ids, votes, query
            )
        max_votes = -np.inf
        # Each class is read at its first voter, and cleared there for the next query.
        for entry in range(start, stop):
            code = codes[np.uint64(voters.ids[entry])]
            class_votes = votes[np.uint64(code)]
            votes[np.uint64(code)] = 0.0
            is_mode = (class_votes > max_votes) | ((class_votes == max_votes) & (code < mode))
            max_votes = max(max_votes, class_votes)
            mode = code if is_mode & (tie_rule == LOWEST) else mode
        if max_votes == 0:
            has_zero_weight_query = True
        modes[query] = mode
    return has_zero_weight_query


@kernel
def fill_cumulative_modes(codes: Ints, weights: Floats, votes: Floats, modes: Ints) -> None:
    """Fill `modes[j, query]` as `fill_modes` would for the first j + 1 voters under `LOWEST`.

    `codes` and the non-negative `weights` have a row for each query. `votes` is zeroed scratch.
    """
    for query in range(len(codes)):
        max_votes = -np.inf
        mode = -1
        for rank in range(codes.shape[1]):
            code = codes[query, rank]
            votes[code] = class_votes = votes[code] + weights[query, rank]
            is_mode = (class_votes > max_votes) | ((class_votes == max_votes) & (code < mode))
            max_votes = max(max_votes, class_votes)
            mode = code if is_mode else mode
            modes[rank, query] = mode
        for code in codes[query]:
            votes[code] = 0.0


@inline_function
def _compute_normalized_mean(
    voters: NeighborWeights, query: int, values: Floats, column: int
) -> float:
    """Return a weighted mean that cannot overflow, by first normalizing the weights."""
    start = voters.offsets[query]
    voter_count = voters.counts[query]
    mean_weight = 0.0
    for entry in range(start, start + voter_count):
        mean_weight += voters.weights[entry] / voter_count
    mean = 0.0
    for entry in range(start, start + voter_count):
        fraction = voters.weights[entry] / voter_count / mean_weight
        mean += fraction * values[voters.ids[entry], column]
    return np.sign(mean) * _MAX_FLOAT if abs(mean) == np.inf else mean  # infinite only by rounding


@monomorphic_kernel
def fill_means(voters: NeighborWeights, values: Floats, means: Floats) -> None:
    """Fill `means` with each query's weighted mean of each column; NaN if it has no voters."""
    for query in range(len(means)):
        start = voters.offsets[query]
        for column in range(values.shape[1]):
            weighted_sum = total_weight = 0.0
            for entry in range(np.uint64(start), np.uint64(start + voters.counts[query])):
                weighted_sum += voters.weights[entry] * values[np.uint64(voters.ids[entry]), column]
                total_weight += voters.weights[entry]
            mean = weighted_sum / total_weight
            if voters.counts[query] and not (abs(mean) < np.inf and total_weight < np.inf):
                mean = _compute_normalized_mean(voters, query, values, column)
            means[query, column] = mean


@kernel
def fill_medians(
    voters: NeighborWeights, sorted_values: Floats, entries: Ints, medians: Floats
) -> None:
    """Fill `medians`, given each query's values in order and the entry that each came from."""
    for query in range(len(medians)):
        start = voters.offsets[query]
        stop = start + voters.counts[query]
        half_weight = 0.0
        for position in range(start, stop):
            half_weight += voters.weights[entries[position]] / 2
        lower = upper = np.nan
        cumulative_weight = 0.0
        for position in range(start, stop):
            cumulative_weight += voters.weights[entries[position]]
            if lower != lower and cumulative_weight >= half_weight * (1 - _TIE_TOLERANCE):
                lower = sorted_values[position]
            if cumulative_weight > half_weight * (1 + _TIE_TOLERANCE):
                upper = sorted_values[position]
                break
        medians[query] = lower / 2 + upper / 2


@kernel
def fill_mean_deviations(
    ids: Ints, offsets: Ints, values: Floats, k: int, deviations: Floats
) -> None:
    """Fill `deviations` with the mean absolute deviation of each query's first k `values`."""
    for query in range(len(deviations)):
        start = offsets[query]
        count = min(offsets[query + 1] - start, k)
        entries = range(np.uint64(start), np.uint64(start + count))
        total = 0.0
        for entry in entries:
            total += values[np.uint64(ids[entry])]
        mean = total / count
        total = 0.0
        for entry in entries:
            total += abs(values[np.uint64(ids[entry])] - mean)
        deviations[query] = total / count
