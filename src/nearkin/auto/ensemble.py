"""A weighted average of k-NN votes under a few feature transforms.

The tuned transforms may not separate a class or a category level that was added after tuning. A
*fallback member* therefore votes first, on standardized features. The weight that it gives to rows
of an added class, or to rows that share an added level with the query, is final. The tuned members
divide the remaining weight among the rows of the original classes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nearkin.auto.calibration import Calibration, ProbabilityCalibration
from nearkin.auto.members import (
    EnsembleMember,
    MemberIndex,
    compute_estimates,
    compute_vote_weights,
)
from nearkin.auto.text_model import TextModel, find_unknown_cells
from nearkin.auto.training_store import TrainingStore
from nearkin.auto.transforms import FeatureTransform, Scaler, ScalingMethod
from nearkin.indexes import Index
from nearkin.indexes.params import ALLOW_ALL, SearchParams
from nearkin.neighbors import Neighbors
from nearkin.prediction.aggregation import compute_mean_absolute_deviation
from nearkin.prediction.weights import (
    NeighborWeights,
    VoteParams,
    compute_neighbor_weights,
    sum_by_query,
)
from nearkin.tables.encoding import EncodedRows
from nearkin.utils.arrays import EMPTY_FLOATS, Array, Bools, Floats, Ints, Rows
from nearkin.utils.lazy import Lazy
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range
from nearkin.utils.sample_weights import UNIT_WEIGHTS

SPREAD_NEIGHBOR_COUNT = 16

_MAX_BATCH_VALUES = 2**20
_COMMON_MISSING_FRACTION = 0.2
_FALLBACK_VOTE = VoteParams(5, "distance_squared")
_OUTLIER_SAMPLE_SIZE = 500
_MIN_CALIBRATED_FRACTION = 0.01


class QueryBatch(NamedTuple):
    rows: EncodedRows
    row_indices: Ints | None
    """Given if the queries are training rows. Each then excludes itself and its split group."""
    thread_count: int
    query_slice: slice = slice(None)
    """The position of `rows` among all queries."""


class WeightedVote(NamedTuple):
    fractions: Floats
    """The vote's fraction of each query's estimate."""
    voters: NeighborWeights


class MemberOutput(NamedTuple):
    """One member's contribution to the estimates for a batch of queries."""

    member: EnsembleMember
    neighbors: Neighbors
    votes: list[WeightedVote]
    is_fallback: bool = False


class EnsembleOutput(NamedTuple):
    estimates: Floats
    """A row for each query: probabilities by class code, or one predicted value."""
    prior_weights: Floats
    """The prior's fraction of each estimate, from calibration and from missing values."""
    missing_weights: Floats
    """The fraction that missing values alone give to the prior."""
    is_outlier: Bools
    """Whether the nearest neighbor is beyond some member's `outlier_distance`."""
    spreads: Floats
    """The mean absolute deviation of the nearest rows' targets; empty unless requested."""


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Immutable. Indexes are built on first use, and updated copies derive theirs from them."""

    store: TrainingStore
    scaler: Scaler | None
    members: tuple[EnsembleMember, ...]
    feature_importance: Floats
    """By table column; sums to 1."""
    tuned_class_count: int
    """Classes with this code or a higher one were added after tuning."""
    n_jobs: int | None
    member_indexes: tuple[Lazy[MemberIndex], ...]
    fallback_index: Lazy[MemberIndex] = field(default_factory=Lazy)
    fitted_level_counts: tuple[int, ...] = ()
    """For each category, the first level that was added after tuning."""
    calibration: Calibration | None = None
    """None in models from version 0.3.0 and earlier."""

    @classmethod
    def create(
        cls,
        store: TrainingStore,
        scaler: Scaler | None,
        members: Sequence[EnsembleMember],
        feature_importance: Floats,
        n_jobs: int | None = None,
    ) -> Self:
        indexes = tuple(Lazy[MemberIndex]() for _ in members)
        return cls(
            store, scaler, tuple(members), feature_importance, store.class_count, n_jobs, indexes
        )

    # Updates

    def _map_indexes(
        self, update: Callable[[EnsembleMember, MemberIndex], MemberIndex | None]
    ) -> Self:
        def update_cache(member: EnsembleMember, cache: Lazy[MemberIndex]) -> Lazy[MemberIndex]:
            return cache.map(lambda index: update(member, index))

        caches = map(update_cache, self.members, self.member_indexes, strict=True)
        return replace(
            self,
            member_indexes=tuple(caches),
            fallback_index=update_cache(self.fallback_member, self.fallback_index),
        )

    def _drop_indexes(self) -> Self:
        return self._map_indexes(lambda member, index: None)

    def with_rows(self, rows: EncodedRows, targets: Array, ids: Ints, next_id: int) -> Self:
        ensemble = self._map_indexes(
            lambda member, index: index.with_vectors(member.transform.apply(rows))
        )
        if rows.texts:
            ensemble = ensemble.with_text_models(
                map(TextModel.with_texts, self.text_models, rows.texts, strict=True)
            )
        return replace(ensemble, store=self.store.with_rows(rows, targets, ids, next_id))

    def without_rows(self, row_indices: Ints) -> Self:
        store = self.store.without_rows(row_indices)
        if store.removed_count > store.live_count:
            return replace(self._drop_indexes(), store=store.compact())
        ensemble = self._map_indexes(lambda member, index: index.without_rows(row_indices))
        return replace(ensemble, store=store)

    def map_transforms(self, update: Callable[[FeatureTransform], FeatureTransform]) -> Self:
        """Return a copy with updated transforms, which must give each live row the same vector."""
        members = (replace(member, transform=update(member.transform)) for member in self.members)
        return replace(self, members=tuple(members))

    def with_text_models(self, text_models: Iterable[TextModel]) -> Self:
        models = tuple(text_models)
        return self.map_transforms(lambda transform: replace(transform, text_models=models))

    def with_features(self, store: TrainingStore, scaler: Scaler) -> Self:
        """Return a copy in which the stored features or their scaling differ."""
        ensemble = self._drop_indexes().map_transforms(
            lambda transform: replace(transform, scaler=scaler)
        )
        return replace(ensemble, store=store, scaler=scaler)

    def fit_outlier_distances(self) -> Self:
        """Return a copy with each `outlier_distance` estimated from a sample of training rows."""
        row_indices = self.store.live_indices[:_OUTLIER_SAMPLE_SIZE]
        batch = QueryBatch(self.store.rows.take(row_indices), row_indices, 1)

        def fit_member(position: int) -> EnsembleMember:
            member = self.members[position]
            vectors = member.transform.apply(batch.rows)
            index = self._get_index(member, self.member_indexes[position])
            nearest_distances = _get_nearest_distances(self._search(index, vectors, 1, batch))
            # With duplicate rows most of those are 0, so the sample's extent sets a minimum.
            sample = Index(vectors, metric=member.transform.metric, n_jobs=1)
            extent = sample.search(sample.data[:1], len(row_indices)).distances.mean()
            distance = max(1.5 * np.quantile(nearest_distances, 0.995), 0.25 * extent)
            return replace(member, outlier_distance=float(distance))

        members = run_tasks(fit_member, range(len(self.members)), get_thread_count(self.n_jobs))
        return replace(self, members=tuple(members))

    # Derived state

    @property
    def text_models(self) -> tuple[TextModel, ...]:
        """All transforms share them."""
        return self.members[0].transform.text_models

    @cached_property
    def fallback_member(self) -> EnsembleMember:
        transform = FeatureTransform(
            "added rows",
            "euclidean" if self.scaler else "cosine",
            self.scaler,
            "standard",
            fitted_level_counts=self.fitted_level_counts,
            text_models=self.text_models,
            has_ngrams=bool(self.text_models),
        )
        return EnsembleMember(transform, {_FALLBACK_VOTE: 1.0})

    @cached_property
    def _row_weights(self) -> Floats:
        is_unweighted = (self.store.class_weights == 1).all()
        return UNIT_WEIGHTS if is_unweighted else self.store.compute_row_weights()

    @cached_property
    def _tuned_class_mask(self) -> Bools:
        """The rows of the original classes; `ALLOW_ALL` if no live row has an added class."""
        if not self.store.class_counts[self.tuned_class_count :].any():
            return ALLOW_ALL
        return self.store.targets < self.tuned_class_count

    def _get_index(self, member: EnsembleMember, cache: Lazy[MemberIndex]) -> MemberIndex:
        return cache.get(lambda: MemberIndex.build(member, self.store, self.n_jobs))

    # Prediction

    def _search(
        self,
        member_index: MemberIndex,
        vectors: Rows,
        k: int,
        batch: QueryBatch,
        id_mask: Bools = ALLOW_ALL,
    ) -> Neighbors:
        groups = None if batch.row_indices is None else self.store.split_groups
        search = member_index.index.create_search(
            vectors,
            SearchParams(k, id_mask=id_mask),
            {} if groups is None else {"groups": groups},
            batch.thread_count,
            query_ids=batch.row_indices,
        )
        return search.find_neighbors()

    def _needs_fallback(self, rows: EncodedRows) -> bool:
        if len(self._tuned_class_mask):
            return True
        return bool(self.fitted_level_counts and (rows.levels >= self.fitted_level_counts).any())

    def _query_fallback(self, batch: QueryBatch) -> MemberOutput:
        member = self.fallback_member
        index = self._get_index(member, self.fallback_index)
        neighbors = self._search(index, member.transform.apply(batch.rows), _FALLBACK_VOTE.k, batch)
        weights = compute_neighbor_weights(neighbors, _FALLBACK_VOTE, self._row_weights).weights

        query_levels = neighbors.repeat_per_neighbor(batch.rows.levels)
        is_same_level = query_levels == self.store.levels[neighbors.ids]
        is_voter = (is_same_level & (query_levels >= self.fitted_level_counts)).any(axis=1)
        if self.tuned_class_count:
            is_voter |= self.store.targets[neighbors.ids] >= self.tuned_class_count
        fractions = sum_by_query(neighbors, weights * is_voter) / sum_by_query(neighbors, weights)

        is_voter &= weights > 0
        neighbors = neighbors.filter(is_voter)
        voters = NeighborWeights(
            neighbors.ids, weights[is_voter], neighbors.offsets, neighbors.counts
        )
        return MemberOutput(member, neighbors, [WeightedVote(fractions, voters)], is_fallback=True)

    def query_members(self, batch: QueryBatch, min_k: int = 1) -> Iterator[MemberOutput]:
        """Yield each member's output, with at least `min_k` neighbors. The fallback's is first."""
        rows = batch.rows
        tuned_fractions = np.ones(len(rows.unknown))
        if self._needs_fallback(rows):
            fallback_output = self._query_fallback(batch)
            tuned_fractions -= fallback_output.votes[0].fractions
            yield fallback_output

        scaled_features: dict[ScalingMethod, Floats] = {}
        for member, cache in zip(self.members, self.member_indexes, strict=True):
            scaling = member.transform.scaling
            if self.scaler and scaling not in scaled_features:
                scaled_features[scaling] = self.scaler.apply(rows.features, scaling)
            vectors = member.transform.apply(rows, scaled_features.get(scaling))
            index = self._get_index(member, cache)
            k = max(member.search_k, min_k)
            neighbors = self._search(index, vectors, k, batch, self._tuned_class_mask)
            linear_data = index.get_linear_data(self.store)
            votes = [
                WeightedVote(
                    weight * tuned_fractions,
                    compute_vote_weights(vote, neighbors, self._row_weights, vectors, linear_data),
                )
                for vote, weight in member.vote_weights.items()
            ]
            yield MemberOutput(member, neighbors, votes)

    def _compute_missing_weights(self, rows: EncodedRows) -> Floats:
        """Return the prior's fraction of each estimate: 1 where every value is missing."""
        unknown = find_unknown_cells(self.text_models, rows)
        if not unknown.any():
            return np.zeros(len(unknown))
        # In a column where many training rows are missing too, a missing value is informative.
        store = self.store
        common_count = _COMMON_MISSING_FRACTION * store.live_count
        rarity = np.maximum(1 - store.unknown_counts / common_count, 0)
        lost_importance = (unknown * (self.feature_importance * rarity)).sum(axis=1)
        is_empty = unknown.all(axis=1) & (store.all_unknown_count < common_count)
        return np.where(is_empty, 1, lost_importance**2)

    def _calibrate(
        self, estimates: Floats, fallback_estimates: Floats | None
    ) -> tuple[Floats, Floats]:
        """Return the calibrated sum of both kinds of votes, and the prior's weight in it."""
        calibration = self.calibration
        prior = self.store.prior
        if not isinstance(calibration, ProbabilityCalibration):
            if fallback_estimates is not None:
                estimates += fallback_estimates
            if calibration and estimates.min() < 0 and self.store.is_nonnegative:
                return calibration.apply(estimates, prior)
            return estimates, np.zeros(len(estimates))
        if fallback_estimates is None:
            return calibration.apply(estimates, prior)
        # The calibration was fitted to the tuned members, so it applies only to their fraction.
        tuned_fractions = estimates.sum(axis=1, keepdims=True)
        estimates /= np.where(tuned_fractions > 0, tuned_fractions, 1)
        estimates, prior_weights = calibration.apply(estimates, prior)
        fallback_estimates *= 1 - _MIN_CALIBRATED_FRACTION
        fractions = 1 - fallback_estimates.sum(axis=1)
        return fractions[:, None] * estimates + fallback_estimates, fractions * prior_weights

    def combine_outputs(
        self, rows: EncodedRows, outputs: Iterable[MemberOutput], with_spreads: bool = False
    ) -> EnsembleOutput:
        """Average the votes, calibrate them, and move toward the prior where values are missing."""
        store = self.store
        query_count = len(rows.unknown)
        estimates = np.zeros((query_count, store.class_count or 1))
        fallback_estimates = None
        is_outlier = np.zeros(query_count, np.bool_)
        is_mostly_tuned = np.ones(query_count, np.bool_)
        spreads = np.zeros(query_count) if with_spreads else EMPTY_FLOATS
        for member, neighbors, votes, is_fallback in outputs:
            for fractions, voters in votes:
                vote_estimates = compute_estimates(voters, store.targets, store.class_count)
                vote_estimates *= fractions[:, None]
                if is_fallback:  # a query can have no voters
                    fallback_estimates = np.nan_to_num(vote_estimates)
                else:
                    estimates += vote_estimates
            if is_fallback:
                is_mostly_tuned = votes[0].fractions < 0.5
                continue
            is_outlier |= _get_nearest_distances(neighbors) > member.outlier_distance
            if with_spreads:
                spreads += member.weight * compute_mean_absolute_deviation(
                    neighbors, store.targets, SPREAD_NEIGHBOR_COUNT
                )
        estimates, prior_weights = self._calibrate(estimates, fallback_estimates)
        missing_weights = self._compute_missing_weights(rows)
        if missing_weights.any():
            prior_terms = missing_weights[:, None] * store.prior
            estimates = (1 - missing_weights[:, None]) * estimates + prior_terms
            prior_weights = missing_weights + (1 - missing_weights) * prior_weights
        is_outlier &= is_mostly_tuned
        return EnsembleOutput(estimates, prior_weights, missing_weights, is_outlier, spreads)

    def map_batches[Result](
        self, process: Callable[[QueryBatch], Result], rows: EncodedRows, row_indices: Ints | None
    ) -> list[Result]:
        """Call `process` on batches of `rows` that need bounded memory. See `QueryBatch`."""
        self.store.check_file_unchanged()
        query_count = len(rows.unknown)
        thread_count = get_thread_count(self.n_jobs)
        max_k = max(member.search_k for member in self.members)
        features_per_query = rows.features.size // query_count
        values_per_query = 64 + 2 * max_k + self.store.class_count + features_per_query
        slices = split_range(query_count, 1 + _MAX_BATCH_VALUES // values_per_query)

        def process_slice(query_slice: slice, search_thread_count: int = 1) -> Result:
            indices = None if row_indices is None else row_indices[query_slice]
            batch_rows = rows.take(query_slice)
            return process(QueryBatch(batch_rows, indices, search_thread_count, query_slice))

        # The first batch builds the indexes. The others run in parallel, aggregation included.
        first_result = process_slice(slices[0], thread_count)
        return [first_result, *run_tasks(process_slice, slices[1:], thread_count)]

    def map_estimates[Result](
        self, reduce: Callable[[Floats], Result], rows: EncodedRows
    ) -> list[Result]:
        """Call `reduce` on each batch's estimates, so that those of all rows never coexist."""

        def process(batch: QueryBatch) -> Result:
            return reduce(self.combine_outputs(batch.rows, self.query_members(batch)).estimates)

        return self.map_batches(process, rows, None)

    def predict(
        self, rows: EncodedRows, row_indices: Ints | None = None, with_spreads: bool = False
    ) -> EnsembleOutput:
        """Search once for each member, and combine the votes."""
        min_k = SPREAD_NEIGHBOR_COUNT if with_spreads else 1

        def predict_batch(batch: QueryBatch) -> EnsembleOutput:
            return self.combine_outputs(batch.rows, self.query_members(batch, min_k), with_spreads)

        outputs = self.map_batches(predict_batch, rows, row_indices)
        return EnsembleOutput(*map(np.concatenate, zip(*outputs, strict=True)))


def _get_nearest_distances(neighbors: Neighbors) -> Floats:
    """Return each query's smallest distance, or 0 if it has no neighbors."""
    distances = np.zeros(len(neighbors))
    has_neighbors = neighbors.counts > 0
    distances[has_neighbors] = neighbors.distances[neighbors.offsets[:-1][has_neighbors]]
    return distances
