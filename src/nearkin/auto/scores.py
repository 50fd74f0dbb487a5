"""Metrics of the held-out predictions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin.auto.class_map import find_positive_index
from nearkin.prediction.scoring import compute_log_likelihoods, compute_r2
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows


def compute_mean_error(
    errors: Array, root: bool, cluster_ids: Ints | None = None
) -> tuple[float, float]:
    """Return the mean of `errors`, or its square root, and the standard error of that.

    The errors of rows with equal `cluster_ids` need not be independent.
    """
    mean = float(errors.mean())
    deviations = errors - mean
    if cluster_ids is not None:
        deviations = np.bincount(cluster_ids, deviations)
    standard_error = float(np.sqrt(deviations @ deviations / len(errors) / max(len(errors) - 1, 1)))
    if root:
        return mean**0.5, standard_error / (2 * mean**0.5 or 1)  # by the delta method
    return mean, standard_error


def compute_losses(predictions: Array, truth: Array, is_classification: bool) -> Array:
    """Return each row's zero-one loss or squared error."""
    return predictions != truth if is_classification else (predictions - truth) ** 2


def is_significantly_lower(
    losses: Array, reference_losses: Array, cluster_ids: Ints | None = None
) -> bool:
    """Whether the mean paired difference in loss exceeds two standard errors."""
    differences = reference_losses.astype(np.float64) - losses
    gain, standard_error = compute_mean_error(differences, root=False, cluster_ids=cluster_ids)
    return gain > 2 * standard_error


def _divide_or_nan(numerators: Array, denominators: Array) -> Floats:
    return numerators / np.where(denominators > 0, denominators, np.nan)


class RankingCurve(NamedTuple):
    """The true and false positive counts at each distinct score threshold, descending."""

    true_positives: Ints
    false_positives: Ints

    @classmethod
    def from_scores(cls, is_positive: Bools, scores: Floats) -> RankingCurve:
        order = np.argsort(-scores, kind="stable")
        last_indices = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        true_positives = np.cumsum(is_positive[order])[last_indices]
        return cls(true_positives, last_indices + 1 - true_positives)

    @property
    def recall(self) -> Floats:
        return _divide_or_nan(self.true_positives, self.true_positives[-1])

    @property
    def false_positive_rate(self) -> Floats:
        return _divide_or_nan(self.false_positives, self.false_positives[-1])

    @property
    def precision(self) -> Floats:
        return self.true_positives / (self.true_positives + self.false_positives)

    @property
    def roc_auc(self) -> float:
        rates = np.append(0, self.false_positive_rate)
        return float(np.trapezoid(np.append(0, self.recall), rates))

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)


@dataclass(frozen=True, eq=False)
class ClassProbabilities:
    """Predicted probabilities and what scoring them needs. Classes are in sorted order."""

    classes: Array
    matrix: Rows
    """Sparse for many classes; see `evaluation.compress_probabilities`."""
    true_indices: Ints
    class_counts: Ints
    """Among the training rows."""
    class_weights: Floats
    is_calibrated: bool

    @cached_property
    def true_probabilities(self) -> Floats:
        return self.matrix[np.arange(len(self.true_indices)), self.true_indices]

    @property
    def prior_probabilities(self) -> Floats:
        """The probability that the prior gives to each row's true class."""
        totals = self.class_counts * self.class_weights
        return totals[self.true_indices] / totals.sum()

    @property
    def positive_index(self) -> int | None:
        return find_positive_index(self.classes, self.class_counts)

    def compute_log_losses(self, true_probabilities: Floats) -> Floats:
        """Return each row's term of the mean log loss, under the class weights."""
        weights = self.class_weights[self.true_indices]
        return -compute_log_likelihoods(true_probabilities) * weights / weights.mean()

    def to_dense(self) -> Floats:
        if isinstance(self.matrix, np.ndarray):
            return self.matrix
        matrix = self.matrix.toarray()
        omitted_counts = matrix.shape[1] - self.matrix.count_nonzero(axis=1)
        remainders = np.maximum(1 - matrix.sum(axis=1), 0) / np.maximum(omitted_counts, 1)
        np.copyto(matrix, remainders[:, None], where=matrix == 0)
        return matrix

    @cached_property
    def curves(self) -> dict[int, RankingCurve]:
        """One-vs-rest curves by class index: of the positive class, or of each class with rows."""
        present_indices = np.unique(self.true_indices).tolist()
        if sparse.issparse(self.matrix) or len(present_indices) < 2:
            return {}
        indices = present_indices if self.positive_index is None else [self.positive_index]
        return {
            index: RankingCurve.from_scores(self.true_indices == index, self.matrix[:, index])
            for index in indices
        }


@dataclass(frozen=True, eq=False)
class HeldOutScores:
    """The result of `held_out_scores`. The metrics are properties.

    Attributes
    ----------
    ids, truth, predictions : ndarray of shape (n_held_out,)
    errors : ndarray of shape (n_held_out,)
        The probability of the wrong classes, or the absolute error.
    baseline_prediction : ndarray of shape (1,)
        The most frequent class, or the mean target.
    classes : ndarray of shape (n_classes,) or None
        None for regression.
    split : {"random", "groups", "time", "groups and time"}
        What separated each held-out row from the rows that predicted it.
    """

    ids: Ints
    truth: Array
    predictions: Array
    errors: Floats
    baseline_prediction: Array
    classes: Array | None
    split: str
    _class_probabilities: ClassProbabilities | None = field(default=None, repr=False)
    _cluster_ids: Ints | None = field(default=None, repr=False)

    @property
    def measure(self) -> str:
        """The name of the metric in `score`."""
        return "root mean squared error" if self.classes is None else "accuracy"

    def _compute_score(self, predictions: Array) -> tuple[float, float]:
        is_regression = self.classes is None
        values = (predictions - self.truth) ** 2 if is_regression else predictions == self.truth
        return compute_mean_error(values, is_regression, self._cluster_ids)

    @property
    def score(self) -> float:
        """The accuracy, or the root mean squared error."""
        return self._compute_score(self.predictions)[0]

    @property
    def standard_error(self) -> float:
        """The standard error of `score`, assuming that only copies of a row are dependent."""
        return self._compute_score(self.predictions)[1]

    @property
    def baseline(self) -> float:
        """The score of `baseline_prediction`."""
        return self._compute_score(self.baseline_prediction)[0]

    @property
    def beats_baseline(self) -> bool:
        """Whether the log loss or squared error is over two standard errors below the prior's."""
        probabilities = self._class_probabilities
        if probabilities is None:
            losses = (self.predictions - self.truth) ** 2
            baseline_losses = (self.baseline_prediction - self.truth) ** 2
        else:
            prior = probabilities.prior_probabilities
            predicted = probabilities.true_probabilities
            if not probabilities.is_calibrated:  # one probability of 0 would decide the result
                predicted = (predicted + prior) / 2
            losses = probabilities.compute_log_losses(predicted)
            baseline_losses = probabilities.compute_log_losses(prior)
        return is_significantly_lower(losses, baseline_losses, self._cluster_ids)

    @property
    def r2(self) -> float:
        if not self.truth.var():  # a weighted mean of equal targets can have a rounding error
            return float(np.isclose(self.score, 0))
        return float(compute_r2(self.truth, self.predictions))

    @property
    def mean_absolute_error(self) -> float:
        return float(self.errors.mean())

    def _average_relative_errors(self, average: Callable[[Floats], Any]) -> float:
        is_nonzero = self.truth != 0
        if not is_nonzero.any():
            return np.nan
        return float(average(self.errors[is_nonzero] / np.abs(self.truth[is_nonzero])))

    @property
    def mean_absolute_percentage_error(self) -> float:
        """As a fraction of the true value, over the rows where that is not 0."""
        return self._average_relative_errors(np.mean)

    @property
    def median_absolute_percentage_error(self) -> float:
        """As a fraction of the true value, over the rows where that is not 0."""
        return self._average_relative_errors(np.median)

    def _get_class_probabilities(self) -> ClassProbabilities:
        if self._class_probabilities is None:
            raise AttributeError("This metric is defined only for classification.")
        return self._class_probabilities

    @property
    def probabilities(self) -> Floats | None:
        """The probabilities, of shape (n_held_out, n_classes); None for regression.

        With over 100 classes, those of the true class and the 10 most probable ones are exact, and
        the other classes share the remainder equally.
        """
        return None if self._class_probabilities is None else self._class_probabilities.to_dense()

    @property
    def log_loss(self) -> float:
        """The mean log loss, weighted by the model's `class_weight`."""
        probabilities = self._get_class_probabilities()
        return float(probabilities.compute_log_losses(probabilities.true_probabilities).mean())

    @property
    def baseline_log_loss(self) -> float:
        """The log loss of predicting the class frequencies for every row."""
        probabilities = self._get_class_probabilities()
        return float(probabilities.compute_log_losses(probabilities.prior_probabilities).mean())

    @property
    def positive_class(self) -> Any:
        """Of two classes, the one that means true or else the rarer. None for more classes."""
        probabilities = self._get_class_probabilities()
        index = probabilities.positive_index
        return None if index is None else probabilities.classes.tolist()[index]

    @property
    def roc_auc(self) -> float:
        """The ROC AUC: a one-vs-rest macro average for 3 to 100 classes, and NaN for more."""
        curves = self._get_class_probabilities().curves.values()
        return float(np.mean([curve.roc_auc for curve in curves] or np.nan))

    @property
    def average_precision(self) -> float:
        """The average precision of `positive_class`, or a macro average as for `roc_auc`."""
        curves = self._get_class_probabilities().curves.values()
        return float(np.mean([curve.average_precision for curve in curves] or np.nan))

    def _count_by_class(self, labels: Array) -> Ints:
        assert self.classes is not None
        return np.bincount(np.searchsorted(self.classes, labels), minlength=len(self.classes))

    @property
    def support(self) -> Ints:
        """The number of held-out rows of each class."""
        return self._count_by_class(self.truth)

    @property
    def _correct_counts(self) -> Ints:
        return self._count_by_class(self.truth[self.truth == self.predictions])

    @property
    def recall(self) -> Floats:
        """The recall of each class; NaN for a class without held-out rows."""
        return _divide_or_nan(self._correct_counts, self.support)

    @property
    def precision(self) -> Floats:
        """The precision of each class; NaN for a class that was never predicted."""
        return _divide_or_nan(self._correct_counts, self._count_by_class(self.predictions))

    @property
    def confusion(self) -> Ints:
        """The confusion matrix, with a row for each true class."""
        assert self.classes is not None
        return np.array(
            [self._count_by_class(self.predictions[self.truth == label]) for label in self.classes]
        )
