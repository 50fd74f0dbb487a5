"""Audit a model's training rows: probable label errors, and whether k-NN suits the data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin.diagnostics.advice import Advice, Advisor, Curve
from nearkin.diagnostics.formatting import format_value
from nearkin.diagnostics.model_adapter import adapt_model
from nearkin.diagnostics.suspects import Conflict, Suspects, find_conflicts, rank_suspects
from nearkin.utils.arrays import Floats

_MAX_PRINTED_SUSPECTS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The result of `audit`. Errors are error rates or, for regression, root mean squared errors.

    Attributes
    ----------
    suspects : Suspects
    conflicts : list of Conflict
        Groups of identical rows with different labels, the largest first.
    advice : list of Advice
    curve : Curve
    k : int or None
        The model's k; that of an ensemble's main vote. None for a radius search.
    best_error : (float, float)
        The Cover and Hart (1967) bounds on the Bayes error. They hold only for unlimited rows, so
        another model can beat the lower one.
    columns : list of str
        Empty for sparse rows, as are the next two attributes.
    relevance : ndarray of shape (n_columns,)
        Univariate feature importance, summing to 1.
    distance_shares : ndarray of shape (n_columns,)
        Each column's fraction of the mean distance between two rows.
    """

    suspects: Suspects
    conflicts: list[Conflict]
    advice: list[Advice]
    curve: Curve
    k: int | None
    best_error: tuple[float, float]
    columns: list[str]
    relevance: Floats
    distance_shares: Floats

    @property
    def nearest_neighbor_error(self) -> float:
        """The leave-one-out error of 1-NN."""
        return float(self.curve.errors[0])

    def __repr__(self) -> str:
        suspects = self.suspects
        lines = [f"{suspects.flagged.sum():,} of {len(suspects.ids):,} labels look wrong."]
        lines += [
            f"  row {suspects.ids[index]}: {format_value(suspects.labels[index])}, "
            f"where its neighbours suggest {format_value(suspects.suggested[index])}"
            for index in np.flatnonzero(suspects.flagged)[:_MAX_PRINTED_SUSPECTS]
        ]
        lines.append(f"Sets of identical rows with different labels: {len(self.conflicts):,}.")
        lines += [f"Warning: {item.text}" if item.warning else item.text for item in self.advice]
        return "\n".join(lines)


def audit(model: Any) -> Audit:
    """Check each training row of a fitted model against its leave-one-out prediction.

    Parameters
    ----------
    model : fitted estimator
        Any model that `explain` accepts, with one target and at least 3 rows.

    Returns
    -------
    Audit

    Examples
    --------
    >>> import nearkin as nk
    >>> X = np.arange(100.0)[:, None]
    >>> y = np.where(X[:, 0] < 50, "low", "high")
    >>> y[10] = "high"
    >>> suspects = nk.audit(nk.KNeighborsClassifier().fit(X, y)).suspects
    >>> suspects.ids[suspects.flagged]
    array([10])
    """
    adapter, _ = adapt_model(model)
    data = adapter.collect_audit_data()
    advisor = Advisor(data)
    return Audit(
        suspects=rank_suspects(data),
        conflicts=find_conflicts(data),
        advice=advisor.run_checks(),
        curve=advisor.curve,
        k=data.k,
        best_error=advisor.estimate_bayes_error(),
        columns=data.columns.names,
        relevance=data.columns.feature_importance,
        distance_shares=data.columns.distance_fractions,
    )
