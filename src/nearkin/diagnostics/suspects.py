"""Label noise detection: rows whose labels the other rows contradict."""

from dataclasses import dataclass

import numpy as np

from nearkin.diagnostics.audit_data import AuditData, LeaveOneOutPredictions
from nearkin.utils.arrays import Array, Bools, Floats, Ints

_CONFIDENCE_THRESHOLD_RANGE = (0.7, 0.9)
_MAX_LIKELIHOOD_RATIO = 0.5  # of a flagged label to the suggested one
_MIN_MEDIAN_PROBABILITY = 0.5
_MAX_TYPO_CLASS_SIZE = 2
_MAX_ROBUST_Z_SCORE = 5.0
_NORMAL_ERROR_QUANTILES = {0.5: 0.6745, 0.85: 1.4395}  # of the absolute value
_MIN_MODE_FRACTION = 0.2
_MIN_REFERENCE_ROW_COUNT = 10
_MIN_ERROR_SCALE = 0.1  # so that tiny errors of a nearly exact fit are not flagged


@dataclass(frozen=True, eq=False)
class Suspects:
    """Every training row: flagged rows first, and then by descending score.

    Attributes
    ----------
    ids, labels : ndarray of shape (n_rows,)
    suggested : ndarray of shape (n_rows,)
        The label or target value that the other rows predict.
    scores : ndarray of shape (n_rows,)
        From 0 to 1: the probability of the other classes or, for regression, a scaled error.
    flagged : ndarray of shape (n_rows,), dtype bool
        Whether the evidence is strong enough to check the row.
    neighbors : ndarray of shape (n_rows, 5)
        The ids of the nearest rows, padded with -1.
    neighbor_labels : ndarray of shape (n_rows, 5)
    """

    ids: Ints
    labels: Array
    suggested: Array
    scores: Floats
    flagged: Bools
    neighbors: Ints
    neighbor_labels: Array


@dataclass(frozen=True, eq=False)
class Conflict:
    """Rows that are identical to the model, but have different labels.

    Attributes
    ----------
    ids, labels : ndarray of shape (n_rows,)
    """

    ids: Ints
    labels: Array


def _score_labels(leave_one_out: LeaveOneOutPredictions, y: Ints) -> tuple[Floats, Bools]:
    """Flag a row if another class's probability reaches that class's mean on its own rows.

    The other rows outvote a correct label of a rare class as a rule. The label must therefore also
    lose with equal class priors, and belong to a class that the vote usually recognizes.
    """
    probabilities = leave_one_out.label_probabilities
    class_sizes = np.bincount(y)
    thresholds = np.clip(np.bincount(y, probabilities) / class_sizes, *_CONFIDENCE_THRESHOLD_RANGE)
    predictions = leave_one_out.predictions
    is_flagged = (predictions != y) & (leave_one_out.max_probabilities >= thresholds[predictions])
    max_likelihoods = leave_one_out.max_probabilities / class_sizes[predictions]
    is_flagged &= probabilities / class_sizes[y] <= _MAX_LIKELIHOOD_RATIO * max_likelihoods
    is_recognized = 2 * np.bincount(y, probabilities >= _MIN_MEDIAN_PROBABILITY) >= class_sizes
    is_flagged &= (is_recognized | (class_sizes <= _MAX_TYPO_CLASS_SIZE))[y]
    return np.clip(1 - probabilities, 0, 1), is_flagged


def _select_reference_rows(y: Floats) -> Bools:
    """Return the rows that set the error scale. Those of a mostly zero target's mode would not."""
    values, counts = np.unique_counts(y)
    other_count = len(y) - counts.max()
    if counts.max() >= _MIN_MODE_FRACTION * len(y) and other_count >= _MIN_REFERENCE_ROW_COUNT:
        return y != values[counts.argmax()]
    return np.ones(len(y), np.bool_)


def _score_values(leave_one_out: LeaveOneOutPredictions, y: Floats) -> tuple[Floats, Bools]:
    """Scale errors by the neighbors' spread, which discounts the neighbors of a wrong target."""
    spreads = leave_one_out.spreads
    is_reference = _select_reference_rows(y)
    typical_spread = np.median(spreads[is_reference]) or spreads.mean() or 1
    errors = np.abs(leave_one_out.predictions - y) / (spreads + typical_spread)
    # The upper quantile keeps the ordinary tail of a skewed target from being flagged.
    error_scale = max(
        _MIN_ERROR_SCALE,
        *(
            np.quantile(errors[is_reference], level, method="lower") / normal_quantile
            for level, normal_quantile in _NORMAL_ERROR_QUANTILES.items()
        ),
    )
    errors /= _MAX_ROBUST_Z_SCORE * error_scale
    return errors / (1 + errors), errors > 1


def rank_suspects(data: AuditData) -> Suspects:
    score_rows = _score_values if data.classes is None else _score_labels
    scores, is_flagged = score_rows(data.leave_one_out, data.y)
    order = np.lexsort((data.ids, -scores, ~is_flagged))
    neighbor_indices = data.leave_one_out.neighbor_indices[order]
    return Suspects(
        ids=data.ids[order],
        labels=data.decode_targets(data.y[order]),
        suggested=data.decode_targets(data.leave_one_out.predictions[order]),
        scores=scores[order],
        flagged=is_flagged[order],
        neighbors=np.where(neighbor_indices >= 0, data.ids[neighbor_indices], -1),
        neighbor_labels=data.decode_targets(data.y[neighbor_indices]),
    )


def find_conflicts(data: AuditData) -> list[Conflict]:
    """Return the groups of duplicate rows with different targets, the largest first."""
    order = np.lexsort((data.ids, data.row_hashes))
    hashes = data.row_hashes[order]
    ids = data.ids[order]
    y = data.y[order]
    starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
    stops = np.append(starts[1:], len(y))
    is_conflict = np.minimum.reduceat(y, starts) < np.maximum.reduceat(y, starts)
    conflicts = [
        Conflict(ids[start:stop], data.decode_targets(y[start:stop]))
        for start, stop in zip(starts[is_conflict], stops[is_conflict], strict=True)
    ]
    return sorted(conflicts, key=lambda conflict: (-len(conflict.ids), conflict.ids[0]))
