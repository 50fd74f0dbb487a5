"""The members of an ensemble, and the index that each member searches."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nearkin.auto.training_store import TrainingStore
from nearkin.auto.transforms import FeatureTransform
from nearkin.indexes import Index
from nearkin.neighbors import Neighbors
from nearkin.prediction.aggregation import compute_class_probabilities, compute_weighted_mean
from nearkin.prediction.weights import (
    NeighborWeights,
    VoteParams,
    apply_local_linear_weights,
    compute_neighbor_weights,
)
from nearkin.utils.arrays import Array, Floats, Ints, Rows
from nearkin.utils.dynamic_array import append_rows, reserve_capacity
from nearkin.utils.lazy import Lazy


@dataclass(frozen=True, eq=False)
class EnsembleMember:
    """A feature transform and its votes, which share one search."""

    transform: FeatureTransform
    vote_weights: dict[VoteParams, float]
    """Each vote's fraction of the ensemble's estimate."""
    outlier_distance: float = np.inf
    """A query whose nearest neighbor is farther than this is unusual."""

    @property
    def weight(self) -> float:
        return sum(self.vote_weights.values())

    @property
    def search_k(self) -> int:
        return max(vote.search_k for vote in self.vote_weights)

    @property
    def has_linear_vote(self) -> bool:
        return any(vote.aggregate == "linear" for vote in self.vote_weights)


class LocalLinearData(NamedTuple):
    """The vectors for local linear fits, and the bounding box to which queries are clipped."""

    vectors: Floats
    lower_bounds: Floats
    upper_bounds: Floats

    @classmethod
    def from_vectors(cls, vectors: Floats, live_indices: Ints | slice = slice(None)) -> Self:
        live_vectors = vectors[live_indices]
        vectors = np.require(vectors, requirements=["C", "W"])
        return cls(vectors, live_vectors.min(axis=0), live_vectors.max(axis=0))


def compute_vote_weights(
    vote: VoteParams,
    neighbors: Neighbors,
    row_weights: Floats,
    queries: Rows,
    linear_data: LocalLinearData | None,
) -> NeighborWeights:
    """Return the weights of `neighbors`. A local linear fit does not extrapolate beyond the box."""
    voters = compute_neighbor_weights(neighbors, vote, row_weights)
    if vote.aggregate == "linear":
        assert linear_data
        clipped = np.clip(queries, linear_data.lower_bounds, linear_data.upper_bounds, order="C")
        apply_local_linear_weights(voters, linear_data.vectors, clipped, vote.ridge)
    return voters


def compute_estimates(voters: NeighborWeights, targets: Array, class_count: int) -> Floats:
    """Return a row for each query: class probabilities, or the mean target if there are none."""
    if class_count:
        return compute_class_probabilities(voters, targets, class_count)
    return compute_weighted_mean(voters, targets[:, None])


@dataclass(frozen=True, eq=False)
class MemberIndex:
    """The training rows under one member's transform. The ids of `index` are row indices."""

    index: Index
    vectors: Floats | None
    """Kept only for local linear fits."""
    linear_data: Lazy[LocalLinearData]

    @classmethod
    def build(cls, member: EnsembleMember, store: TrainingStore, n_jobs: int | None) -> Self:
        vectors = member.transform.apply(store.rows)
        index = Index(vectors, metric=member.transform.metric, n_jobs=n_jobs)
        if store.removed_count:
            index.remove(np.flatnonzero(~store.live_mask))
        return cls(index, reserve_capacity(vectors) if member.has_linear_vote else None, Lazy())

    def get_linear_data(self, store: TrainingStore) -> LocalLinearData | None:
        if (vectors := self.vectors) is None:
            return None
        return self.linear_data.get(
            lambda: LocalLinearData.from_vectors(vectors, store.live_indices)
        )

    def with_vectors(self, added_vectors: Rows) -> Self:
        index = self.index.snapshot()
        index.add(added_vectors)
        if self.vectors is None:
            return replace(self, index=index)
        vectors = append_rows(self.vectors, added_vectors)

        def extend_bounds(data: LocalLinearData) -> LocalLinearData:
            corners = np.vstack([data.lower_bounds, data.upper_bounds, added_vectors])
            return LocalLinearData(vectors, corners.min(axis=0), corners.max(axis=0))

        return type(self)(index, vectors, self.linear_data.map(extend_bounds))

    def without_rows(self, row_indices: Ints) -> Self:
        index = self.index.snapshot()
        index.remove(row_indices)
        return replace(self, index=index, linear_data=Lazy())
