"""Compare names, titles and addresses by character trigrams, alone or beside other columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from nearkin.join.featurizers import JoinFeaturizer, MixedFeaturizer
from nearkin.tables.errors import TableError
from nearkin.tables.messages import Option
from nearkin.tables.ngrams import TermWeights, count_trigrams, flag_empty_rows
from nearkin.tables.reading import TypedTable
from nearkin.tables.text_detection import compute_text_profile
from nearkin.utils.arrays import Bools, Rows, SparseRows

_METRICS = ("cosine", "euclidean", "sqeuclidean", "manhattan")
_IDF_EXPONENT = 1.5  # rare trigrams, as in model numbers, identify a record best
_MAX_IDF_ROWS = 50_000
_MAX_CATEGORY_LEVELS = 24
_MIN_UNIQUE_FRACTION = 0.9
_OTHER_COLUMN_WEIGHT = 0.03
"""The mean distance that one other column adds between two rows. Unrelated texts are 1 apart."""


def holds_matchable_text(values: pl.Series, is_only_column: bool) -> bool:
    """Return whether a string column holds names or phrases, and not codes or a category."""
    profile = compute_text_profile(values.name, values)
    if not profile.is_language or profile.distinct_count < 2:
        return False
    distinct_fraction = profile.distinct_count / profile.present_count
    if distinct_fraction > _MIN_UNIQUE_FRACTION:
        return True
    is_varied = profile.distinct_count > _MAX_CATEGORY_LEVELS or profile.mean_word_count >= 2
    is_mostly_distinct = distinct_fraction > 0.5
    if is_only_column:
        return is_varied or is_mostly_distinct
    return is_varied and is_mostly_distinct


def _count_row_trigrams(frame: pl.DataFrame) -> SparseRows:
    """The columns form one text, so that a word matches in whichever column a list has it."""
    texts = frame.select(pl.concat_str(pl.all(), separator=" ", ignore_nulls=True)).to_series()
    return count_trigrams(texts)


@dataclass(frozen=True)
class TextFeaturizer(JoinFeaturizer):
    """TF-IDF vectors of text columns, followed by the down-weighted features of the others."""

    text_names: Sequence[str]
    term_weights: TermWeights
    other_columns: JoinFeaturizer | None

    @classmethod
    def fit(
        cls, table: TypedTable, roles: Mapping[str, str], metric: str | None, scale: bool | None
    ) -> Self:
        text_names = [name for name, role in roles.items() if role == "text"]
        if metric not in (None, *_METRICS):
            raise TableError(
                t"{Option('metric', metric)} cannot compare the text in {text_names[0]!r}; choose "
                t"from {', '.join(_METRICS)}."
            )
        sample = table.frame.select(text_names).gather_every(1 + len(table) // _MAX_IDF_ROWS)
        term_weights = TermWeights.fit(_count_row_trigrams(sample), _IDF_EXPONENT)
        other_roles = {name: role for name, role in roles.items() if role != "text"}
        if not other_roles:
            return cls(list(roles), metric or "cosine", text_names, term_weights, None)
        other_columns = MixedFeaturizer.fit(table, other_roles, "euclidean", scale)
        return cls(list(roles), metric or "sqeuclidean", text_names, term_weights, other_columns)

    def describe(self) -> str:
        description = f"the character trigrams of {', '.join(self.text_names)}"
        if self.other_columns is None:
            return f"{self.metric} distance between {description}"
        return f"{description} and, with less weight, by {', '.join(self.other_columns.names)}"

    def transform(self, table: TypedTable) -> tuple[Rows, Bools]:
        vectors = self.term_weights.apply(_count_row_trigrams(table.frame.select(self.text_names)))
        has_text = np.diff(vectors.indptr) > 0
        if self.other_columns is None:
            return vectors, has_text
        features, has_value = self.other_columns.transform(table)
        weighted = sparse.csr_array(features * np.sqrt(_OTHER_COLUMN_WEIGHT))
        # Half the squared distance between two unit vectors is their cosine distance.
        points = sparse.hstack([flag_empty_rows(vectors), weighted], "csr") * np.sqrt(0.5)
        return points, has_text | has_value
