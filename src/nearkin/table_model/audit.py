"""An audit in terms of the source table's ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from nearkin.diagnostics.audit import Audit
from nearkin.table_model.source_rows import SourceRows
from nearkin.utils.arrays import Bools
from nearkin.utils.introspection import hide_members


@hide_members("flatten_suspects")
@dataclass
class TableAudit:
    """The result of `TableModel.audit`.

    Attributes
    ----------
    suspects : polars.DataFrame of shape (n_rows, 7)
        Every training row, by descending likelihood of a label error: id, label, suggested, score
        (0 to 1), flagged, and the lists neighbors and neighbor_labels.
    conflicts : list of dict
        The "ids" and "labels" of each set of duplicate rows with different labels.
    advice : list of dict
        Each has a "topic", a "text", and whether it is a "warning".
    columns : list of dict
        Each column's "name", "relevance" (its feature importance) and "distance_share".
    """

    suspects: pl.DataFrame
    conflicts: list[dict[str, list[Any]]]
    advice: list[dict[str, Any]]
    columns: list[dict[str, Any]]

    @property
    def flagged(self) -> pl.DataFrame:
        """The `suspects` that are likely label errors."""
        return self.suspects.filter("flagged")

    def to_dict(self, top: int | None = None) -> dict[str, Any]:
        """Return the audit as JSON-compatible data, with the first `top` suspects or all."""
        return {
            "rows": len(self.suspects),
            "flagged": len(self.flagged),
            "suspects": self.suspects[:top].to_dicts(),
            "conflicts": self.conflicts,
            "advice": self.advice,
            "columns": self.columns,
        }

    def flatten_suspects(self) -> pl.DataFrame:
        """Return `suspects` with the lists joined into text, which any file format can hold."""
        lists = pl.col("neighbors", "neighbor_labels").cast(pl.List(pl.String))
        return self.suspects.with_columns(lists.list.join("; "))


def _group_by_row(values: pl.Series, is_valid: Bools) -> pl.Series:
    """Reshape the flattened `values` of a padded matrix into a list of each row's valid ones."""
    masked_values = values.set(pl.Series(~is_valid.ravel()), None)
    return masked_values.reshape(is_valid.shape).arr.to_list().list.drop_nulls()


def convert_audit(audit: Audit, rows: SourceRows) -> TableAudit:
    """Replace the automatic model's ids in `audit` by the user's."""
    suspects = audit.suspects
    is_neighbor = suspects.neighbors >= 0
    neighbor_ids = rows.get_ids(np.maximum(suspects.neighbors, 0).ravel())
    neighbor_labels = pl.Series(suspects.neighbor_labels.ravel().tolist(), strict=False)
    column_scores = zip(audit.columns, audit.relevance, audit.distance_shares, strict=True)
    return TableAudit(
        suspects=pl.DataFrame(
            {
                "id": rows.get_ids(suspects.ids),
                "label": suspects.labels.tolist(),
                "suggested": suspects.suggested.tolist(),
                "score": suspects.scores,
                "flagged": suspects.flagged,
                "neighbors": _group_by_row(neighbor_ids, is_neighbor),
                "neighbor_labels": _group_by_row(neighbor_labels, is_neighbor),
            }
        ),
        conflicts=[
            {"ids": rows.get_ids(conflict.ids).to_list(), "labels": conflict.labels.tolist()}
            for conflict in audit.conflicts
        ],
        advice=[
            {"topic": advice.topic, "warning": bool(advice.warning), "text": advice.text}
            for advice in audit.advice
        ],
        columns=[
            {"name": name, "relevance": float(importance), "distance_share": float(fraction)}
            for name, importance, fraction in column_scores
        ],
    )
