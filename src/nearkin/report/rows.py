"""The training rows in their original form, for display."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike

from nearkin.auto.model import AutoModel
from nearkin.diagnostics.formatting import format_value
from nearkin.tables.formats.frames import is_missing

_MAX_COLUMNS = 8
_MAX_TEXT_LENGTH = 120


def format_text(value: Any) -> str:
    """Format a value as text of bounded length, which is empty for a missing value."""
    if np.ndim(value) == 0 and is_missing(value):
        return ""
    text = format_value(value)
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 1] + "…"


def format_cell(value: Any) -> str:
    """As `format_text`, but with nine significant digits."""
    is_number = isinstance(value, float | np.floating) and not is_missing(value)
    return format_text(f"{value:.9g}" if is_number else value)


class DisplayRow(NamedTuple):
    name: object
    cells: list[object]


class DisplayRows:
    """Maps the model's ids to rows, restricted to the columns of highest feature importance."""

    def __init__(
        self,
        model: AutoModel,
        frame: nw.DataFrame[Any],
        target: str,
        row_ids: ArrayLike | None,
        names: ArrayLike | None,
        shown_columns: list[str],
    ) -> None:
        self._frame = frame
        self._ids = np.arange(len(frame)) if row_ids is None else np.asarray(row_ids)
        self._names = self._ids if names is None else np.asarray(names, object)
        if not self._ids.shape == self._names.shape == (len(frame),):
            raise ValueError(f"row_ids and names need one entry for each of the {len(frame)} rows.")
        missing_ids = np.setdiff1d(model.ids, self._ids)
        if len(missing_ids):
            raise ValueError(f"The model has a row with id {missing_ids[0]}, but `rows` lacks it.")
        self._id_order = np.argsort(self._ids)

        encoders = model.encoder.column_encoders if model.encoder else []
        importance_order = np.argsort(-model.ensemble.feature_importance)[: len(encoders)]
        # An explanation has one label for a latitude and longitude pair.
        self._label_by_column: dict[Any, str] = {
            name: encoders[index].label
            for index in importance_order
            for name in encoders[index].names
            if name in frame.columns
        }
        if not self._label_by_column:
            self._label_by_column = {
                name: name for name in frame.columns if name != target and name not in model.roles
            }
        shown_columns = [name for name in shown_columns if name in frame.columns]
        self.columns = list(
            dict.fromkeys([*shown_columns, *list(self._label_by_column)[:_MAX_COLUMNS]])
        )

    def __getitem__(self, row_id: int) -> DisplayRow:
        position = int(self._id_order[np.searchsorted(self._ids, row_id, sorter=self._id_order)])
        cells = [self._frame.get_column(name)[position] for name in self.columns]
        return DisplayRow(self._names[position], cells)

    def get_column_mask(self, labels: list[str]) -> list[bool]:
        """Return, for each of `columns`, whether it is among an explanation's column `labels`."""
        return [self._label_by_column.get(name) in labels for name in self.columns]
