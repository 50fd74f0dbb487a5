"""Cross-validate votes under each candidate transform, and select an ensemble of the best.

Each validation query is excluded from its own vote, together with its split group. A transform
that uses the targets is fitted without the query's fold, so that it cannot win by overfitting.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from nearkin.auto.calibration import Calibration, ProbabilityCalibration, ValueCalibration
from nearkin.auto.candidates import Candidate, list_candidates
from nearkin.auto.dataset import Dataset
from nearkin.auto.embedding import Embedding
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.feature_importance import compute_feature_importance
from nearkin.auto.members import (
    EnsembleMember,
    LocalLinearData,
    compute_estimates,
    compute_vote_weights,
)
from nearkin.auto.training_fold import MAX_FOLD_ROWS, TrainingFold
from nearkin.auto.training_store import TrainingStore
from nearkin.auto.transforms import FeatureTransform, Scaler, ScalingMethod
from nearkin.auto.trials import Trial, select_trials
from nearkin.indexes import Index
from nearkin.neighbors import Neighbors
from nearkin.prediction.weights import VoteParams
from nearkin.tables.encoding import EncodedRows
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows
from nearkin.utils.blas import limit_blas_threads
from nearkin.utils.parallel import get_thread_count, run_tasks
from nearkin.utils.progress import ProgressCallback
from nearkin.utils.sample_weights import UNIT_WEIGHTS

METRICS = ("euclidean", "manhattan", "chebyshev", "cosine", "haversine")

_K_GRID = (1, 2, 3, 4, 6, 8, 11, 16, 22, 31, 45, 64)
_KERNELS = ("distance_squared", "gaussian")
_WIDE_VOTE = VoteParams(79, "epanechnikov")  # for noisy targets; a larger k searches much slower
_MIN_WIDE_VOTE_ROWS = 1600
_LINEAR_VOTES = [
    VoteParams(k, "triangular", aggregate="linear", ridge=ridge)
    for k, ridge in ((16, 0.3), (31, 0.03), (64, 0.05))
]
_MAX_LINEAR_FEATURES = 100
_FOLD_COUNT = 3
_INITIAL_SEARCH_K = 23  # sufficient unless a k above the middle of the grid has the lowest loss
_MIN_QUERY_LIMIT = 200
_MAX_SCORED_CLASS_COUNT = 256
_MIN_VOTE = 1e-6  # above the rounding error of a float32 residual
_MAX_QUERY_COUNT = 5000
_MAX_ESTIMATE_VALUES = 2**19  # queries x classes
_MAX_NEIGHBOR_VALUES = 2**22  # queries x k


class TuningConfig(NamedTuple):
    """The settings that the user has fixed."""

    n_neighbors: int | None = None
    metric: str | None = None
    time_budget: float | None = None


class _ValidationSearch:
    """The validation queries of one fold, and an index of all rows under that fold's transform."""

    def __init__(
        self, vectors: Rows, metric: str, query_indices: Ints, groups: Ints, is_linear: bool
    ) -> None:
        self.queries = vectors[query_indices]
        self.linear_data = LocalLinearData.from_vectors(vectors) if is_linear else None
        self.value_count: int = vectors.size
        self._index = Index(vectors, metric=metric, n_jobs=1)
        self._groups = groups
        self._query_groups = groups[query_indices]

    def find_neighbors(self, k: int) -> Neighbors:
        return self._index.search(
            self.queries, k, groups=self._groups, query_groups=self._query_groups
        )


def _scale_features(rows: EncodedRows, scaler: Scaler | None, scaling: ScalingMethod) -> Rows:
    return rows.features if scaler is None else scaler.apply(rows.features, scaling)


class EnsembleSelector:
    """Holds the folds and scaled features that all candidates share. Threads can share it."""

    def __init__(self, dataset: Dataset, fixed_k: int | None = None, thread_count: int = 1) -> None:
        self._thread_count = thread_count
        self._dataset = dataset
        self._fixed_k = fixed_k
        self._row_weights = UNIT_WEIGHTS if (dataset.weights == 1).all() else dataset.weights
        self.scaler: Scaler | None = None
        if len(kinds := dataset.layout.kinds):
            self.scaler = Scaler.fit(dataset.rows.features[:MAX_FOLD_ROWS], kinds)
        # A bound method would put the folds in a reference cycle, which keeps their arrays alive.
        self._get_scaled_features = cache(partial(_scale_features, dataset.rows, self.scaler))

        # Class codes are in pseudo-random order, so scoring them modulo a limit is hashing.
        self._scored_dataset = dataset
        if dataset.class_count > _MAX_SCORED_CLASS_COUNT:
            self._scored_dataset = replace(
                dataset,
                targets=dataset.targets % _MAX_SCORED_CLASS_COUNT,
                class_count=_MAX_SCORED_CLASS_COUNT,
            )

        self._groups = dataset.get_exclusion_groups()
        min_voter_count = len(dataset) - int(np.bincount(self._groups).max())
        self._has_wide_vote = not fixed_k and min_voter_count >= _MIN_WIDE_VOTE_ROWS
        max_k = _WIDE_VOTE.k if self._has_wide_vote else fixed_k or _K_GRID[-1]
        self._max_search_k = min(max_k + 1, min_voter_count)
        self._search_k_history = [min(_INITIAL_SEARCH_K, self._max_search_k)]

        for column in dataset.rows.texts:
            column.get_counts()  # once for all folds
        self._fold_queries = self._sample_fold_queries()
        self._query_indices = np.concatenate(self._fold_queries)
        self._folds = [
            self._create_fold(np.flatnonzero(~np.isin(self._groups, self._groups[query_indices])))
            for query_indices in self._fold_queries
        ]
        self._full_fold = self._create_fold(np.arange(len(dataset)))
        self._fold_embeddings: dict[Candidate, list[Embedding]] = {}

        queries = self._scored_dataset.take(self._query_indices)
        self._query_targets = queries.compute_target_matrix()
        target_range = 1.0 if dataset.class_count else np.ptp(dataset.targets) or 1.0
        self._residual_scales = np.sqrt(queries.weights)[:, None] / target_range

    def _sample_fold_queries(self) -> list[Ints]:
        """Return the row indices of each validation fold's queries."""
        query_limit = min(
            _MAX_QUERY_COUNT,
            _MAX_ESTIMATE_VALUES // max(self._scored_dataset.class_count, 1),
            _MAX_NEIGHBOR_VALUES // self._max_search_k,
        )
        query_limit = max(query_limit, _MIN_QUERY_LIMIT)
        folds = self._dataset.assign_folds(_FOLD_COUNT)
        # One fold of a large table has enough queries, which saves fitting on the other folds.
        is_large = len(folds) >= 0.6 * _FOLD_COUNT * query_limit
        fold_count = 1 if is_large else min(_FOLD_COUNT, int(folds.max()) + 1)
        fold_limit = query_limit // fold_count
        return [np.flatnonzero(folds == fold)[:fold_limit] for fold in range(fold_count)]

    def _create_fold(self, row_indices: Ints) -> TrainingFold:
        row_indices = row_indices[:MAX_FOLD_ROWS]
        get_scaled_features = self._get_scaled_features
        return TrainingFold(
            self._dataset.take_fold(row_indices),
            self.scaler,
            lambda scaling: get_scaled_features(scaling)[row_indices],
        )

    def _fit_fold_transform(self, candidate: Candidate, fold_index: int) -> FeatureTransform:
        fold = self._folds[fold_index]
        transform = candidate.fit(fold)
        if not candidate.embedding_class:
            return transform
        validation = self._dataset.take(self._fold_queries[fold_index])
        examples = fold.create_examples(candidate.scaling, validation)
        return replace(transform, embedding=candidate.embedding_class.train(examples, fold_index))

    def _fit_final_transform(self, candidate: Candidate) -> FeatureTransform:
        transform = candidate.fit(self._full_fold)
        if not candidate.embedding_class:
            return transform
        examples = self._full_fold.create_examples(candidate.scaling, None)
        # Features beyond the scaled ones are fitted to the targets, and so differ between folds.
        scaled_count = self._get_scaled_features(candidate.scaling).shape[1]
        embedding = candidate.embedding_class.train_final(
            examples, self._fold_embeddings[candidate], examples.vectors.shape[1] == scaled_count
        )
        return replace(transform, embedding=embedding)

    def _create_searches(self, candidate: Candidate, allow_linear: bool) -> list[_ValidationSearch]:
        rows = self._dataset.rows

        def create_search(transform: FeatureTransform, query_indices: Ints) -> _ValidationSearch:
            vectors = transform.apply(rows, self._get_scaled_features(candidate.scaling))
            is_linear = allow_linear and vectors.shape[1] <= _MAX_LINEAR_FEATURES
            return _ValidationSearch(
                vectors, candidate.metric, query_indices, self._groups, is_linear
            )

        is_learned = candidate.learn_coefficients or candidate.embedding_class
        if not (is_learned or rows.codes.size or rows.texts):
            return [create_search(candidate.fit(self._full_fold), self._query_indices)]
        # Only embeddings take long enough to leave other threads idle.
        thread_count = self._thread_count if candidate.embedding_class else 1
        fit_transform = partial(self._fit_fold_transform, candidate)
        transforms = run_tasks(fit_transform, range(len(self._folds)), thread_count)
        self._fold_embeddings[candidate] = [item.embedding for item in transforms if item.embedding]
        return list(map(create_search, transforms, self._fold_queries, strict=True))

    def find_validation_neighbors(self, candidate: Candidate) -> tuple[Ints, Neighbors]:
        """Return the queries' row indices, and their neighbors under out-of-fold transforms."""
        k = self._max_search_k
        searches = self._create_searches(candidate, allow_linear=False)
        tables = [search.find_neighbors(k).table(k) for search in searches]
        distances, ids = map(np.concatenate, zip(*tables, strict=True))
        return self._query_indices, Neighbors.from_table(distances, ids)

    def compute_feature_importance(self) -> tuple[Floats, Bools]:
        """Return each table column's importance, and whether it exceeds chance."""
        return compute_feature_importance(self._full_fold)

    def _compute_residuals(
        self, vote: VoteParams, searches: list[_ValidationSearch], results: list[Neighbors]
    ) -> Array:
        dataset = self._scored_dataset
        estimates = []
        for search, neighbors in zip(searches, results, strict=True):
            voters = compute_vote_weights(
                vote, neighbors, self._row_weights, search.queries, search.linear_data
            )
            estimates.append(compute_estimates(voters, dataset.targets, dataset.class_count))
        residuals = (np.concatenate(estimates) - self._query_targets) * self._residual_scales
        return residuals.astype(np.float32).ravel()

    def evaluate_candidate(self, candidate: Candidate) -> list[Trial]:
        """Return the trial of the best k for each kernel, and those of the local linear fits."""
        allow_linear = (
            self.scaler is not None
            and candidate.metric != "cosine"
            and not self._dataset.class_count
            and not self._fixed_k
        )
        searches = self._create_searches(candidate, allow_linear)
        is_linear = all(search.linear_data for search in searches)
        # A search costs about O(k), so it starts with the k that the last two candidates needed,
        # and is repeated if that is too small. A vote gets the same neighbors either way.
        max_search_k = self._max_search_k
        search_k = max_search_k if is_linear or self._fixed_k else max(self._search_k_history[-2:])
        results = [search.find_neighbors(search_k) for search in searches]
        required_k = 0

        def run_trial(vote: VoteParams) -> Trial:
            nonlocal search_k, results, required_k
            required_k = max(required_k, min(vote.k + 1, max_search_k))
            if required_k > search_k:
                search_k = max_search_k
                results = [search.find_neighbors(search_k) for search in searches]
            residuals = self._compute_residuals(vote, searches, results)
            return Trial(candidate, vote, residuals, searches[0].value_count)

        k_grid = [self._fixed_k] if self._fixed_k else [k for k in _K_GRID if k <= max_search_k]
        best_index = min(len(_K_GRID) // 2, len(k_grid) - 1)
        trials = []
        for kernel in _KERNELS:
            votes = [VoteParams(k, kernel) for k in k_grid]
            best_index, best_trial = _find_local_minimum(run_trial, votes, best_index)
            trials.append(best_trial)
        if self._has_wide_vote and any(trial.vote.k == _K_GRID[-1] for trial in trials):
            trials.append(run_trial(_WIDE_VOTE))
        self._search_k_history.append(required_k)
        if is_linear:
            trials += [run_trial(vote) for vote in _LINEAR_VOTES if vote.k <= max_search_k]
        return trials

    def compute_trial_weights(self, trials: list[Trial]) -> Floats:
        if self._fixed_k:  # an average over several transforms would use more than k rows
            return np.eye(len(trials))[np.argmin([trial.loss for trial in trials])]
        deviations = self._query_targets - self._query_targets.mean(axis=0)
        return select_trials(trials, float(np.square(deviations * self._residual_scales).sum()))

    def fit_calibration(self, trials: list[Trial], weights: Floats) -> Calibration:
        """Fit the calibration to the weighted average of the trials' validation votes."""
        dataset = self._scored_dataset
        if not dataset.class_count:
            return ValueCalibration()
        residuals = np.zeros(self._query_targets.shape)
        for index in np.flatnonzero(weights):
            residuals += weights[index] * trials[index].residuals.reshape(residuals.shape)
        votes = residuals / self._residual_scales + self._query_targets
        votes[votes < _MIN_VOTE] = 0

        # No vote can find the class of a query whose split group has all rows of that class.
        codes = self._dataset.targets
        class_groups = np.empty(self._dataset.class_count, np.int64)
        class_groups[codes] = self._groups
        has_several_groups = np.bincount(codes, self._groups != class_groups[codes]) > 0
        is_used = has_several_groups[codes[self._query_indices]]
        row_indices = self._query_indices[is_used]
        class_totals = np.bincount(dataset.targets, dataset.weights, dataset.class_count)
        return ProbabilityCalibration.fit(
            votes[is_used],
            dataset.targets[row_indices],
            dataset.weights[row_indices],
            class_totals / class_totals.sum(),
            keep_majority=bool(self._fixed_k),
        )

    def fit_members(self, trials: list[Trial], weights: Floats) -> list[EnsembleMember]:
        """Refit the transforms of the trials that have weight on all rows."""
        vote_weights: dict[Candidate, dict[VoteParams, float]] = {}
        for trial, weight in zip(trials, weights, strict=True):
            if weight:
                vote_weights.setdefault(trial.candidate, {})[trial.vote] = float(weight)

        def fit_member(candidate: Candidate) -> EnsembleMember:
            return EnsembleMember(self._fit_final_transform(candidate), vote_weights[candidate])

        return run_tasks(fit_member, list(vote_weights), self._thread_count)


def _find_local_minimum(
    run_trial: Callable[[VoteParams], Trial], votes: list[VoteParams], start_index: int
) -> tuple[int, Trial]:
    """Return the index and trial of a vote whose loss is the lowest within two positions."""
    trials = {start_index: run_trial(votes[start_index])}
    while True:
        best_index = min(trials, key=lambda index: (trials[index].loss, -index))
        nearby_indices = (best_index + 1, best_index - 1, best_index + 2, best_index - 2)
        pending = [
            index for index in nearby_indices if 0 <= index < len(votes) and index not in trials
        ]
        if not pending:
            return best_index, trials[best_index]
        trials[pending[0]] = run_trial(votes[pending[0]])


def select_ensemble(
    store: TrainingStore,
    tuning: TuningConfig,
    n_jobs: int | None,
    report_progress: ProgressCallback,
) -> Ensemble:
    """Tune an ensemble on `store`. After `time_budget`, no candidate but the first is started."""
    deadline = time.monotonic() + (np.inf if tuning.time_budget is None else tuning.time_budget)
    thread_count = get_thread_count(n_jobs)
    dataset = store.to_dataset()
    with limit_blas_threads():
        selector = EnsembleSelector(dataset, tuning.n_neighbors, thread_count)
        candidates = list_candidates(dataset, tuning.metric)
        finished_candidates = []

        def evaluate(candidate: Candidate) -> list[Trial]:
            is_in_budget = candidate is candidates[0] or time.monotonic() < deadline
            trials = selector.evaluate_candidate(candidate) if is_in_budget else []
            finished_candidates.append(candidate)
            report_progress(len(finished_candidates), len(candidates))
            return trials

        trial_lists = run_tasks(evaluate, candidates, thread_count)
        trials = [trial for trial_list in trial_lists for trial in trial_list]
        weights = selector.compute_trial_weights(trials)
        members = selector.fit_members(trials, weights)
        calibration = selector.fit_calibration(trials, weights)
        feature_importance, _ = selector.compute_feature_importance()
    ensemble = Ensemble.create(store, selector.scaler, members, feature_importance, n_jobs)
    return replace(ensemble, calibration=calibration)
