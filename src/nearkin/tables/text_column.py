"""The encoded form of a column with the role "text"."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from nearkin.tables.ngrams import count_terms, normalize_texts
from nearkin.utils.arrays import Array, Ints, SparseRows
from nearkin.utils.lazy import Lazy
from nearkin.utils.state import StateDict, check_state

_HASH_BYTES = 6  # so that a float64 holds a hash exactly


def _hash_texts(texts: pl.Series) -> Ints:
    digests = (hashlib.blake2b(text.encode(), digest_size=_HASH_BYTES).digest() for text in texts)
    return np.fromiter(map(int.from_bytes, digests), np.int64, len(texts))


@dataclass(frozen=True, eq=False)
class TextColumn:
    """Normalized texts. Their term counts are computed on first use, and subsets inherit them."""

    column_index: int
    """The position of the column's encoder."""
    texts: pl.Series
    hashes: Ints
    """Equal for equal texts, in every process."""
    _counts: Lazy[SparseRows] = field(default_factory=Lazy)
    _leading_counts: SparseRows | None = None
    """The counts of the first rows, if those were known before more rows were appended."""

    @classmethod
    def from_values(cls, column_index: int, values: pl.Series) -> Self:
        texts = normalize_texts(values.alias(""))
        return cls(column_index, texts, _hash_texts(texts))

    def get_state(self) -> StateDict:
        return {"texts": self.texts.to_list()}

    @classmethod
    def from_state(cls, state: StateDict, column_index: int, row_count: int) -> Self:
        strings = state["texts"]
        is_valid = len(strings) == row_count and all(isinstance(text, str) for text in strings)
        check_state(is_valid, "a text column does not have a string for each row")
        texts = pl.Series(strings, dtype=pl.String)
        return cls(column_index, texts, _hash_texts(texts))

    def __len__(self) -> int:
        return len(self.hashes)

    def _compute_counts(self) -> SparseRows:
        if (leading_counts := self._leading_counts) is None:
            return count_terms(self.texts)
        remaining_counts = count_terms(self.texts[leading_counts.shape[0] :])
        return sparse.vstack([leading_counts, remaining_counts], "csr")

    def get_counts(self) -> SparseRows:
        """Return the term counts, with shape (n_rows, TERM_COUNT)."""
        return self._counts.get(self._compute_counts)

    def take(self, row_indices: Array | slice) -> Self:
        return type(self)(
            self.column_index,
            self.texts[row_indices],
            self.hashes[row_indices],
            self._counts.map(lambda counts: counts[row_indices]),
        )

    def with_rows(self, other: TextColumn) -> Self:
        counts = self._counts.peek()
        return replace(
            self,
            texts=pl.concat([self.texts, other.texts], rechunk=True),
            hashes=np.concatenate([self.hashes, other.hashes]),
            _counts=Lazy(),
            _leading_counts=self._leading_counts if counts is None else counts,
        )
