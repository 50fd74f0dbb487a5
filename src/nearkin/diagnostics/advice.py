"""Checks of whether nearest neighbors suit the data."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from nearkin import theory
from nearkin.auto.scores import compute_losses, compute_mean_error, is_significantly_lower
from nearkin.diagnostics.audit_data import AuditData
from nearkin.diagnostics.formatting import format_value
from nearkin.prediction.aggregation import compute_weighted_mean, compute_weighted_mode
from nearkin.prediction.weights import VoteParams, compute_neighbor_weights, sum_by_query
from nearkin.tables.formatting import format_list
from nearkin.utils.arrays import Array, Floats, Ints

type Topic = Literal["leakage", "signal", "dominance", "irrelevance", "concentration", "ties"]

_CURVE_K_VALUES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 45, 64)
_MIN_DOMINANT_FRACTION = 0.6
_MAX_IRRELEVANT_FRACTION = 0.3
_MIN_CONTRAST = 1.0
_MAX_TIE_RATE = 0.2
_MAX_LISTED_COLUMNS = 6
_PRIOR_STRENGTHS = (1, 16)  # in votes


class Advice(NamedTuple):
    """The result of one check.

    Attributes
    ----------
    topic : {"leakage", "signal", "dominance", "irrelevance", "concentration", "ties"}
    warning : bool
    text : str
    """

    topic: Topic
    warning: bool
    text: str


class Curve(NamedTuple):
    """The leave-one-out error of a uniform vote, as a function of k.

    Attributes
    ----------
    k, errors, standard_errors : ndarray of shape (n_k,)
    """

    k: Ints
    errors: Floats
    standard_errors: Floats


def describe_leak(column_name: str, skill: float) -> str:
    return (
        f"{format_value(column_name)} alone explains {skill:.0%} of the target's variance, which "
        "suggests target leakage. If it is unknown at prediction time, leave it out."
    )


class Advisor:
    """Computes the validation curve, and the checks that depend on it."""

    def __init__(self, data: AuditData) -> None:
        self._data = data
        self._is_classification = data.classes is not None
        self._y_true = data.y[data.validation_indices]
        max_k = data.validation_neighbors.counts.max()
        k_values = sorted(k for k in {*_CURVE_K_VALUES, data.k or 1} if k <= max_k)
        self._losses_by_k = {k: self._compute_losses(self._predict(k)) for k in k_values}
        errors, standard_errors = np.array(
            [self._compute_error(losses) for losses in self._losses_by_k.values()]
        ).T
        self.curve = Curve(np.array(k_values), errors, standard_errors)

        constant = np.bincount(data.y).argmax() if self._is_classification else data.y.mean()
        self._baseline_losses = self._compute_losses(np.array([constant]))
        self._baseline_error, _ = self._compute_error(self._baseline_losses)
        self._is_accurate = errors.min() < self._baseline_error / 3

    def _predict(self, k: int) -> Array:
        data = self._data
        neighbors = data.validation_neighbors
        voters = compute_neighbor_weights(neighbors, VoteParams(k))
        if data.classes is None:
            return compute_weighted_mean(voters, data.y[:, None])[:, 0]
        return compute_weighted_mode(neighbors, voters, data.y, len(data.classes))

    def _compute_losses(self, predictions: Array) -> Array:
        return compute_losses(predictions, self._y_true, self._is_classification)

    def _compute_error(self, losses: Array) -> tuple[float, float]:
        return compute_mean_error(losses, root=not self._is_classification)

    def estimate_bayes_error(self) -> tuple[float, float]:
        """Return asymptotic bounds on the lowest possible error, from the error of 1-NN."""
        error = float(self.curve.errors[0])
        if self._data.classes is None:  # the neighbor's noise variance adds to that of the row
            lower, upper = error / math.sqrt(2), error
        else:
            lower, upper = theory.bayes_error_range(error, max(len(self._data.classes), 2))
        return min(lower, float(self.curve.errors.min())), upper

    def _compute_log_losses(self) -> tuple[Floats, Floats]:
        """Return each row's log loss under the best smoothed uniform vote, and under the prior.

        The error rate would hide the signal for a rare class, which seldom wins a vote.
        """
        y = self._data.y
        neighbors = self._data.validation_neighbors
        priors = np.bincount(y)[self._y_true] / len(y)
        is_correct = y[neighbors.ids] == neighbors.repeat_per_neighbor(self._y_true)
        ranks = neighbors.get_ranks()
        candidates = []
        for k in self.curve.k:
            correct_counts = sum_by_query(neighbors, 1.0 * (is_correct & (ranks < k)))
            voter_counts = np.minimum(neighbors.counts, k)
            candidates += [
                -np.log((correct_counts + strength * priors) / (voter_counts + strength))
                for strength in _PRIOR_STRENGTHS
            ]
        return min(candidates, key=np.mean), -np.log(priors)

    def _check_signal(self) -> Advice:
        if self._is_classification:
            losses, baseline_losses = self._compute_log_losses()
        else:
            losses = min(self._losses_by_k.values(), key=np.mean)
            baseline_losses = self._baseline_losses
        measure = "log loss" if self._is_classification else "squared error"
        if is_significantly_lower(losses, baseline_losses):
            gain = 1 - losses.mean() / baseline_losses.mean()
            text = (
                f"The nearest rows carry signal: a plain vote of them has {gain:.0%} less "
                f"{measure} than a constant prediction."
            )
            return Advice("signal", False, text)
        text = (
            f"No plain vote of the nearest rows has clearly less {measure} than a constant "
            "prediction. Add more informative columns, or more rows."
        )
        return Advice("signal", True, text)

    def _check_leakage(self) -> Iterator[Advice]:
        columns = self._data.columns
        for column_index, skill in columns.leaks[:_MAX_LISTED_COLUMNS]:
            yield Advice("leakage", True, describe_leak(columns.names[column_index], skill))

    def _check_dominance(self) -> Iterator[Advice]:
        columns = self._data.columns
        top_column = int(columns.distance_fractions.argmax())
        fraction = columns.distance_fractions[top_column]
        importance = columns.feature_importance[top_column]
        is_dominant = fraction >= max(_MIN_DOMINANT_FRACTION, 1.7 / len(columns.names))
        if is_dominant and importance < 0.8 * fraction and not self._data.is_tuned:
            text = (
                f"{format_value(columns.names[top_column])} makes up {fraction:.0%} of the "
                f"distance, but {importance:.0%} of the feature importance. Scale the columns."
            )
            yield Advice("dominance", True, text)

    def _check_irrelevance(self) -> Iterator[Advice]:
        columns = self._data.columns
        order = np.argsort(-columns.distance_fractions, kind="stable")
        irrelevant_columns = order[~columns.is_informative[order]]
        fraction = columns.distance_fractions[irrelevant_columns].sum()
        is_harmless = self._data.is_tuned and self._is_accurate
        # Without an informative column, none would remain, and the signal check has the remedy.
        if fraction > _MAX_IRRELEVANT_FRACTION and columns.is_informative.any() and not is_harmless:
            names = [format_value(columns.names[column]) for column in irrelevant_columns]
            text = (
                f"Columns with no univariate association with the target make up {fraction:.0%} of "
                f"the distance: {format_list(names, _MAX_LISTED_COLUMNS)}. Try leaving them out, "
                "unless they matter in combination."
            )
            yield Advice("irrelevance", True, text)

    def _check_concentration(self) -> Iterator[Advice]:
        data = self._data
        if self._is_accurate or not (isinstance(data.metric, str) or data.metric.self_nearest):
            return
        contrast = theory.concentration(data.sample_vectors, metric=data.metric).contrast
        if contrast < _MIN_CONTRAST:
            text = (
                f"The farthest row is typically only {1 + contrast:.1f} times as far as the "
                "nearest, so being nearest says little. Use fewer columns."
            )
            yield Advice("concentration", True, text)

    def _check_ties(self) -> Iterator[Advice]:
        k = self._data.k
        if not k:
            return
        neighbors = self._data.validation_neighbors
        kth_entries = (neighbors.offsets[:-1] + k - 1)[neighbors.counts > k]
        is_tied = neighbors.distances[kth_entries] == neighbors.distances[kth_entries + 1]
        tie_rate = np.count_nonzero(is_tied) / len(neighbors)
        if tie_rate > _MAX_TIE_RATE:
            is_tuned = self._data.is_tuned
            remedy = "Add columns that tell them apart." if is_tuned else "Set tied_rows='share'."
            text = (
                f"For {tie_rate:.0%} of rows, the last of the {k} nearest ties with the next, so "
                f"which of those rows vote is arbitrary. {remedy}"
            )
            yield Advice("ties", True, text)

    def run_checks(self) -> list[Advice]:
        """Return the warnings, and the result of the signal check even if it is none."""
        results = [*self._check_leakage(), self._check_signal()]
        if len(self._data.columns.names) > 1:
            results += [*self._check_dominance(), *self._check_irrelevance()]
        results += [*self._check_concentration(), *self._check_ties()]
        return sorted(results, key=lambda advice: not advice.warning)
