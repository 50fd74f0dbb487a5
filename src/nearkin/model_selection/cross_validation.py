"""Scores of every candidate in a grid, from one search for each fold, scaling and metric."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.model_selection import LeaveOneOut, check_cv

from nearkin.estimators.index_selection import APPROXIMATE_INDEXES
from nearkin.estimators.parameters import MetricLike, Weights
from nearkin.model_selection.cached import CachedNeighbors, KNeighborsModel
from nearkin.model_selection.results import CVResults, build_results, summarize_times
from nearkin.model_selection.scaling import Scaling, create_scaler, widen_compact_rows
from nearkin.model_selection.scorers import FastScorer, Scorer
from nearkin.utils.arrays import Array, Floats, Ints, Rows
from nearkin.utils.parallel import get_thread_count, run_tasks
from nearkin.utils.validation import check_parameter

type Split = tuple[Ints, Ints] | None
"""The indices of the training rows and of the test rows; None for leave-one-out."""

_POOLED_BLOCK_COUNT = 10
_MAX_CONCURRENT_FOLD_VALUES = 2**21  # larger data runs one fold at a time, on all threads
_MANHATTAN_NAMES = ("manhattan", "cityblock", "l1")


class Grid(NamedTuple):
    """The values to try. The fields are in the order in which `GridSearchCV` varies them."""

    metric: Sequence[MetricLike]
    n_neighbors: Sequence[int]
    scaling: Sequence[Scaling]
    weights: Sequence[Weights]

    def list_candidates(self) -> list[dict[str, Any]]:
        return [dict(zip(self._fields, values, strict=True)) for values in itertools.product(*self)]


class ModelFactory(NamedTuple):
    """Creates estimators with the parameters that the grid does not vary."""

    model_class: type[KNeighborsModel]
    parameters: dict[str, Any]

    def create_model(self, metric: MetricLike, **vote_parameters: Any) -> KNeighborsModel:
        model = self.model_class(**self.parameters, metric=metric, **vote_parameters)
        # The default grid has Manhattan distance, which only exact search on the CPU supports.
        if isinstance(metric, str) and metric in _MANHATTAN_NAMES:
            model.recall = None
            model.device = "cpu"
            if model.algorithm in tuple(APPROXIMATE_INDEXES):
                model.algorithm = "auto"
        return model


class _FoldScores(NamedTuple):
    scores: Floats
    """By metric, k, kernel, and then test row or block."""
    fit_seconds: float
    score_seconds: float


class _TestFold(NamedTuple):
    scorer: Scorer
    y_train: Array
    y_test: Array
    test_weights: Floats | None
    blocks: list[slice]
    """The subsets of the test rows that get a score."""
    is_per_sample: bool
    """Whether each test row gets a score instead."""

    def score_kernel(self, neighbors: CachedNeighbors, ks: Ints, kernel: Weights) -> Floats:
        """Return, for each k, a score for each block or test row."""
        scorer = self.scorer
        if not isinstance(scorer, FastScorer):
            return np.array([self._call_scorer(neighbors, k, kernel) for k in ks.tolist()])
        responses = self._compute_responses(scorer, neighbors, ks, kernel)
        weights = np.ones(len(self.y_test)) if self.test_weights is None else self.test_weights
        if self.is_per_sample:
            return scorer.score(self.y_test, responses) * (weights / weights.mean())
        return np.column_stack(
            [
                scorer(self.y_test[block], responses[:, block], weights[block])
                for block in self.blocks
            ]
        )

    def _compute_responses(
        self, scorer: FastScorer, neighbors: CachedNeighbors, ks: Ints, kernel: Weights
    ) -> Array:
        compute_response, compute_cumulative = scorer.response
        if compute_cumulative is not None and len(ks) > 1:
            neighbors.set_vote(int(ks.max()), kernel)
            if (votes := neighbors.get_cumulative_votes(self.y_train)) is not None:
                responses = compute_cumulative(votes, self.y_test)[ks - 1]
                if np.isfinite(responses).all():
                    return responses
        responses_by_k = []
        for k in ks.tolist():
            neighbors.set_vote(k, kernel)
            responses_by_k.append(compute_response(neighbors, self.y_test))
        return np.array(responses_by_k)

    def _call_scorer(self, neighbors: CachedNeighbors, k: int, kernel: Weights) -> list[Any]:
        neighbors.set_vote(k, kernel)
        scorer: Any = self.scorer
        scores = []
        predictors = neighbors.create_scorer_inputs(self.blocks)
        for block, predictor in zip(self.blocks, predictors, strict=True):
            keywords = {}
            if self.test_weights is not None:
                keywords["sample_weight"] = self.test_weights[block]
            scores.append(scorer(predictor, predictor.queries, self.y_test[block], **keywords))
        return scores


@dataclass(frozen=True)
class CrossValidation:
    """The data, the grid and the scorer of one cross-validation.

    Under leave-one-out, a score that is a mean over rows is reported for each row. Any other score
    needs many rows, so it is computed on all predictions together and, for its standard error, on
    ten interleaved blocks of them.
    """

    factory: ModelFactory
    grid: Grid
    rows: Rows
    y: Array
    sample_weight: Floats | None
    scorer: Scorer

    @property
    def _has_per_sample_scorer(self) -> bool:
        return isinstance(self.scorer, FastScorer) and self.scorer.is_per_sample

    def run(self, cv: object, groups: ArrayLike | None) -> tuple[CVResults, Floats]:
        """Return `cv_results_`, and the standard error of each mean score."""
        splits = self._list_splits(cv, groups)
        fold_scores = self._score_folds(splits)
        candidates = self.grid.list_candidates()
        # From (scaling, split, metric, k, kernel, score) to a row for each candidate.
        scores = np.array([fold.scores for fold in fold_scores])
        scores = scores.reshape(-1, len(splits), *scores.shape[1:])
        scores = scores.transpose(2, 3, 0, 4, 1, 5).reshape(len(candidates), -1)
        samples = scores
        if splits[0] is None and not self._has_per_sample_scorer:
            samples = scores[:, 1:]
            scores = scores[:, :1]
        standard_errors = samples.std(axis=1) / np.sqrt(max(samples.shape[1] - 1, 1))
        # Candidates share searches, so each is charged an equal part of its fold's time.
        seconds = np.array([(fold.fit_seconds, fold.score_seconds) for fold in fold_scores])
        times = summarize_times(seconds * len(self.grid.scaling) / len(candidates))
        return build_results(candidates, scores, times), np.nan_to_num(standard_errors)

    def _list_splits(self, cv: object, groups: ArrayLike | None) -> list[Split]:
        if isinstance(cv, LeaveOneOut) or (isinstance(cv, str) and cv == "loo"):
            row_count = len(self.y)
            expected = "at least 2 rows, to leave one out"
            check_parameter(row_count > 1, "X", f"n_samples={row_count}", expected)
            return [None]
        is_classifier = issubclass(self.factory.model_class, ClassifierMixin)
        return list(check_cv(cv, self.y, classifier=is_classifier).split(self.rows, self.y, groups))

    def _score_folds(self, splits: list[Split]) -> list[_FoldScores]:
        tasks = list(itertools.product(self.grid.scaling, splits))
        is_small = self.rows.size < _MAX_CONCURRENT_FOLD_VALUES
        if not (is_small and len(tasks) > 1 and isinstance(self.scorer, FastScorer)):
            return [self._score_fold(*task) for task in tasks]
        parameters = self.factory.parameters
        serial = replace(self, factory=self.factory._replace(parameters=parameters | {"n_jobs": 1}))
        thread_count = get_thread_count(parameters["n_jobs"])
        return run_tasks(lambda task: serial._score_fold(*task), tasks, thread_count)

    def _score_fold(self, scaling: Scaling, split: Split) -> _FoldScores:
        """Score every metric, k and kernel. A k above the training row count scores NaN."""
        start_time = time.perf_counter()
        is_leave_one_out = split is None
        train, test = (slice(None), slice(None)) if split is None else split
        train_rows = self.rows[train]
        test_rows = train_rows if is_leave_one_out else self.rows[test]
        if (scaler := create_scaler(scaling, train_rows)) is not None:
            train_rows = scaler.fit_transform(widen_compact_rows(train_rows))
            test_rows = (
                train_rows if is_leave_one_out else scaler.transform(widen_compact_rows(test_rows))
            )
        blocks = [slice(None)]
        if is_leave_one_out:
            block_count = min(_POOLED_BLOCK_COUNT, len(self.y) // 2)
            blocks += [slice(first, None, block_count) for first in range(block_count)]
        weights = self.sample_weight
        fold = _TestFold(
            self.scorer,
            self.y[train],
            self.y[test],
            None if weights is None else weights[test],
            blocks,
            is_per_sample=is_leave_one_out and self._has_per_sample_scorer,
        )

        grid = self.grid
        ks = np.array(grid.n_neighbors)
        is_feasible = ks <= train_rows.shape[0] - int(is_leave_one_out)
        score_count = len(fold.y_test) if fold.is_per_sample else len(blocks)
        scores = np.full((len(grid.metric), len(ks), len(grid.weights), score_count), np.nan)
        score_seconds = 0.0
        for metric, metric_scores in zip(grid.metric, scores, strict=True):
            model = self.factory.create_model(metric)
            model.fit(train_rows, fold.y_train, None if weights is None else weights[train])
            if not is_feasible.any():
                continue
            neighbors = CachedNeighbors(model, test_rows, int(ks.max()), is_leave_one_out)
            score_start_time = time.perf_counter()
            for kernel_index, kernel in enumerate(grid.weights):
                kernel_scores = fold.score_kernel(neighbors, ks[is_feasible], kernel)
                metric_scores[is_feasible, kernel_index] = kernel_scores
            score_seconds += time.perf_counter() - score_start_time
        return _FoldScores(scores, time.perf_counter() - start_time - score_seconds, score_seconds)
