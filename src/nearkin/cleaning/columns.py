"""Read a table, choose the columns that compare its rows, and encode them as points."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from nearkin.join.columns import find_distinct_categories
from nearkin.join.featurizers import MixedFeaturizer
from nearkin.join.inputs import NoteCallback
from nearkin.tables.columns import Column, ColumnName, ColumnSource
from nearkin.tables.encoding import ColumnEncoder
from nearkin.tables.errors import TableError
from nearkin.tables.names import match_names
from nearkin.tables.options import ReadOptions, as_name_tuple
from nearkin.tables.reading import TableReader, TypedTable
from nearkin.tables.roles import USED_ROLES, drop_resolved_notes, infer_roles
from nearkin.tables.sources import Source
from nearkin.utils.arrays import Array, Bools, Floats, Ints
from nearkin.utils.validation import check_choice


class ComparedTable(NamedTuple):
    """A table, with the role of each column that is not ignored."""

    table: TypedTable
    names: list[str]
    """All the columns but unnamed empty ones, ignored ones included."""
    roles: dict[str, str]
    columns: dict[str, Column]
    """The columns that compare rows."""

    @classmethod
    def read(
        cls,
        source: Source,
        ignore: Sequence[str],
        roles: Mapping[str, str],
        read_options: ReadOptions,
        notify: NoteCallback,
        id: str | None = None,
    ) -> Self:
        """Read `source`. Ignored columns are not parsed, so none of their cells is an error."""
        for role in roles.values():
            check_choice("role", role, (*USED_ROLES, "ignore"))
        reader = TableReader(
            source, [*as_name_tuple(id), *ignore, *roles], read_options, is_whole=True
        )
        id_names = match_names(as_name_tuple(id), reader.column_names).values()
        given_roles = dict.fromkeys(id_names, "ignore")
        given_roles |= {reader.find_column(name): role for name, role in roles.items()}
        given_roles |= dict.fromkeys(map(reader.find_column, ignore), "ignore")
        names = [name for name in reader.column_names if given_roles.get(name) != "ignore"]
        if not names:
            raise TableError(f"{reader.source_name} has no column left to compare rows by.")
        labels = [name for name in names if given_roles.get(name) == "category"]
        table = reader.infer_columns(names, labels)
        for note in drop_resolved_notes(table.notes, given_roles):
            notify(note)

        known_roles: dict[ColumnName, str] = {
            name: given_roles.get(name, "ignore")
            for name, kind in table.schema.kinds.items()
            if name in given_roles or kind == "other"
        }
        all_roles, columns = infer_roles(ColumnSource(table), known_roles)
        all_roles |= dict.fromkeys(find_distinct_categories(columns, all_roles, given_roles), "id")
        return cls(
            table,
            reader.column_names,
            {name: all_roles[name] for name in names},
            {name: columns[name] for name in names if all_roles[name] in USED_ROLES},
        )


def _compute_keys(encoder: ColumnEncoder, columns: Mapping[str, Column]) -> Floats:
    """A pair of coordinates has the first one as its key, unless either is missing."""
    first, last = (columns[str(encoder.names[index])] for index in (0, -1))
    if encoder.role not in ("category", "ordinal"):
        return np.where(np.isnan(last.to_numbers()), np.nan, first.to_numbers())
    codes = encoder.compute_codes(first.values)
    return np.where(codes < 0, np.nan, codes)


class EncodedTable(NamedTuple):
    """A table's rows as standardized points, in which a missing value is its column's usual one."""

    points: Floats
    is_comparable: Bools
    """Whether each row has any value."""
    encoders: list[ColumnEncoder]
    feature_sources: Ints
    """For each feature, the index of its encoder."""
    keys: list[Floats]
    """For each encoder, each row's number or level code, or NaN if it is missing."""

    @classmethod
    def fit(cls, compared: ComparedTable, roles: Mapping[str, str]) -> Self:
        table = compared.table
        featurizer = MixedFeaturizer.fit(table, roles, "euclidean", scale=True)
        assert isinstance(featurizer, MixedFeaturizer)
        points, is_comparable = featurizer.transform(table)
        kinds, sources = featurizer.encoder.get_feature_layout()
        sizes = [1] * len(kinds) + [embedding.shape[1] for embedding in featurizer.embeddings]
        encoders = featurizer.encoder.column_encoders
        keys = [_compute_keys(encoder, compared.columns) for encoder in encoders]
        return cls(np.asarray(points), is_comparable, encoders, np.repeat(sources, sizes), keys)


def select_typical_rows(keys: Floats, rows: Ints, role: str) -> Ints:
    """Return one entry of each list in `rows`: that of the median key, or of a category's mode.

    `keys` has the shape of `rows`, with NaN for the entries to skip. Of equally frequent levels,
    the first in the list is selected.
    """
    positions: Array
    is_skipped = np.isnan(keys)
    list_indices = np.arange(len(rows))
    if role == "category":
        codes = np.where(is_skipped, -1, keys).astype(np.int64) + 1
        pairs = list_indices[:, None] * (codes.max(initial=0) + 1) + codes
        _, pair_indices, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        positions = np.where(is_skipped, 0, counts[pair_indices]).argmax(axis=1)
    else:
        middle = np.maximum(np.count_nonzero(~is_skipped, axis=1) - 1, 0) // 2
        positions = np.argsort(keys, axis=1, stable=True)[list_indices, middle]
    return rows[list_indices, positions]
