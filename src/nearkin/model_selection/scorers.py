"""The common scorers, vectorized over k and without scikit-learn's input validation.

Each gives what scikit-learn's scorer of the same name gives. Labels are class codes from 0.
A response is the one number that a score needs for each test row; `responses` has a row for each k.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearkin.model_selection.cached import CachedNeighbors
from nearkin.prediction.cumulative import CumulativeVotes
from nearkin.prediction.scoring import (
    ClassAverage,
    ClassMetric,
    compute_class_metric,
    compute_log_likelihoods,
    compute_mean,
    compute_mean_squared_error,
    compute_r2,
    compute_roc_auc,
)
from nearkin.utils.arrays import Array, Floats, Ints


class Response(NamedTuple):
    compute: Callable[[CachedNeighbors, Array], Array]
    """From (neighbors, y_true), for the current k."""
    compute_cumulative: Callable[[CumulativeVotes, Array], Array] | None
    """From (votes, y_true), for every k."""


class FastScorer(NamedTuple):
    response: Response
    score: Callable[..., Any]
    """Of (y_true, responses, weights); or of the first two if `is_per_sample`."""
    is_per_sample: bool = False
    """Whether the score is a mean of one term for each test row."""
    is_binary: bool = False
    """Whether it requires exactly the labels 0 and 1."""

    def __call__(self, y_true: Array, responses: Array, weights: Floats) -> Floats:
        if self.is_per_sample:
            return compute_mean(self.score(y_true, responses), weights)
        return self.score(y_true, responses, weights)


def _predict(neighbors: CachedNeighbors, y_true: Array) -> Array:
    return neighbors.predict()


def _predict_proba(neighbors: CachedNeighbors, codes: Ints) -> tuple[Floats, Floats]:
    """Return all probabilities, and those of `codes`, which the fold's classes may lack."""
    classes = np.asarray(neighbors.estimator.classes_)
    probabilities = neighbors.predict_proba()
    assert isinstance(probabilities, np.ndarray)
    columns = np.minimum(np.searchsorted(classes, codes), len(classes) - 1)
    is_known = classes[columns] == codes
    return probabilities, np.where(is_known, probabilities[np.arange(len(codes)), columns], 0.0)


def _create_probability_response(select_codes: Callable[[Ints], Ints]) -> Response:
    return Response(
        lambda neighbors, y_true: _predict_proba(neighbors, select_codes(y_true))[1],
        lambda votes, y_true: votes.compute_probabilities(select_codes(y_true)),
    )


def _compute_brier_losses(neighbors: CachedNeighbors, y_true: Ints) -> Floats:
    probabilities, true_class_probabilities = _predict_proba(neighbors, y_true)
    return np.einsum("ij,ij->i", probabilities, probabilities) - 2 * true_class_probabilities + 1


_LABELS = Response(_predict, lambda votes, _: votes.compute_modes())
_VALUES = Response(_predict, lambda votes, _: votes.compute_means())
_CLASS_METRICS: tuple[ClassMetric, ...] = ("f1", "precision", "recall")
_CLASS_AVERAGES: tuple[ClassAverage, ...] = ("binary", "macro", "weighted")


def create_classification_scorers(class_count: int) -> dict[str, FastScorer]:
    brier_scale = -0.5 if class_count == 2 else -1.0
    scorers = {
        "accuracy": FastScorer(_LABELS, np.equal, is_per_sample=True),
        "balanced_accuracy": FastScorer(
            _LABELS, partial(compute_class_metric, "recall", "balanced")
        ),
        "neg_log_loss": FastScorer(
            _create_probability_response(np.asarray),
            lambda _, probabilities: compute_log_likelihoods(probabilities),
            is_per_sample=True,
        ),
        "neg_brier_score": FastScorer(
            Response(_compute_brier_losses, None),
            lambda _, losses: brier_scale * losses,
            is_per_sample=True,
        ),
        "roc_auc": FastScorer(
            _create_probability_response(np.ones_like), compute_roc_auc, is_binary=True
        ),
    }
    for metric in _CLASS_METRICS:
        for average in _CLASS_AVERAGES:
            name = metric if average == "binary" else f"{metric}_{average}"
            score = partial(compute_class_metric, metric, average)
            scorers[name] = FastScorer(_LABELS, score, is_binary=average == "binary")
    return scorers


REGRESSION_SCORERS = {
    "r2": FastScorer(_VALUES, compute_r2),
    "neg_mean_squared_error": FastScorer(
        _VALUES, lambda y_true, y_pred: -((y_true - y_pred) ** 2), is_per_sample=True
    ),
    "neg_mean_absolute_error": FastScorer(
        _VALUES, lambda y_true, y_pred: -abs(y_true - y_pred), is_per_sample=True
    ),
    "neg_root_mean_squared_error": FastScorer(
        _VALUES, lambda *arguments: -np.sqrt(compute_mean_squared_error(*arguments))
    ),
}

type Scorer = FastScorer | Callable[..., float]
