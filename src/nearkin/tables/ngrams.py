"""Count the word and character n-grams of texts in any script, and weight them by TF-IDF.

A *term* is the hash of an n-gram (Weinberger et al., "Feature hashing for large scale multitask
learning", 2009), so texts that arrive after fitting need no new vocabulary. Model files hold
terms: a change to the tokenization or to the hashing needs a new format version.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from nearkin.tables.text_detection import UNSPACED_LETTER
from nearkin.utils.arrays import EMPTY_INTS, Array, Bools, Floats, Ints, SparseRows, compute_offsets

HASH_SIZE = 2**20
"""The number of terms for one kind of n-gram."""
TERM_COUNT = 2 * HASH_SIZE
"""The columns of `count_terms`: words and word pairs, and then character trigrams."""
MAX_TEXT_LENGTH = 20_000
"""Later characters of a text are ignored."""

_WORD = r"\w{1,64}|[\p{So}\p{Sc}]"  # emoji and currency signs are words
_MAX_TRIGRAM_WORDS = 200  # in a longer text, words carry the meaning
_MAX_BATCH_LENGTH = 2**20  # in characters


def normalize_texts(texts: pl.Series) -> pl.Series:
    """Fold letter case, compatibility characters and the accents of Latin and Greek letters."""
    texts = texts.fill_null("").str.head(MAX_TEXT_LENGTH)
    if texts.str.len_bytes().sum() != texts.str.len_chars().sum():
        texts = texts.str.normalize("NFKD").str.replace_all(r"([\p{Latin}\p{Greek}])\p{M}+", "$1")
        texts = texts.str.normalize("NFC")
    return texts.str.to_lowercase()


def _extract_words(texts: pl.Series, pattern: str) -> pl.Series:
    """Return a list of matches for each text. Unspaced scripts give overlapping letter pairs."""
    if not texts.str.contains(UNSPACED_LETTER).any():
        return texts.str.extract_all(pattern)
    text = pl.col("text")
    run_tails = text.str.replace_all(f"{UNSPACED_LETTER}({UNSPACED_LETTER}*)", " $1")
    words = pl.concat_list(
        text.str.replace_all(f"{UNSPACED_LETTER}{{1,2}}", " $0 ").str.extract_all(pattern),
        run_tails.str.extract_all(f"{UNSPACED_LETTER}{{2}}"),
    )
    return texts.to_frame("text").select(words).to_series()


def tokenize_texts(texts: pl.Series) -> pl.Series:
    """Return a list of words for each of the normalized `texts`."""
    return _extract_words(texts, _WORD)


def find_empty_texts(texts: pl.Series) -> Bools:
    """Return which texts are missing or have no word."""
    return ~texts.str.contains(_WORD).fill_null(False).to_numpy()


def _vectorize_words(words: pl.Series, by_trigram: bool) -> SparseRows:
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

    vectorizer = HashingVectorizer(
        analyzer="char_wb" if by_trigram else str.split,
        ngram_range=(3, 3) if by_trigram else (1, 1),
        lowercase=False,
        n_features=HASH_SIZE,
        alternate_sign=False,
        norm=None,
        dtype=np.float32,
    )
    return vectorizer.transform(words.to_list())


def hash_words(words: pl.Series) -> Array:
    """Return the term of each word."""
    return _vectorize_words(words, by_trigram=False).indices if len(words) else EMPTY_INTS


def _count_ngrams(word_lists: pl.Series, by_trigram: bool) -> SparseRows:
    """Count each list's words, or their character trigrams.

    Each distinct word is analyzed once, which is several times as fast as analyzing each text.
    """
    shape = (len(word_lists), HASH_SIZE)
    lengths = word_lists.list.len().cast(pl.Int64).to_numpy()
    if not lengths.any():
        return sparse.csr_array(shape, dtype=np.float32)
    words = word_lists.filter(lengths > 0).explode()
    vocabulary = words.unique()
    word_indices = words.cast(pl.Enum(vocabulary)).to_physical().to_numpy()
    entries = _vectorize_words(vocabulary, by_trigram)[word_indices]
    offsets = entries.indptr[compute_offsets(lengths)]
    counts = sparse.csr_array((entries.data, entries.indices, offsets), shape)
    counts.sum_duplicates()
    return counts


def _count_in_batches(count: Callable[[pl.Series], SparseRows], texts: pl.Series) -> SparseRows:
    """Call `count` on batches of `texts`, which bounds the memory for n-grams before summation."""
    lengths = np.minimum(texts.str.len_bytes().fill_null(0).to_numpy(), MAX_TEXT_LENGTH)
    batch_numbers = np.cumsum(lengths, dtype=np.int64) // _MAX_BATCH_LENGTH
    bounds = [0, *(np.flatnonzero(np.diff(batch_numbers)) + 1).tolist(), len(texts)]
    batches = [count(texts[start:stop]) for start, stop in itertools.pairwise(bounds)]
    return batches[0] if len(batches) == 1 else sparse.vstack(batches, "csr")


def _count_batch_terms(texts: pl.Series) -> SparseRows:
    words = tokenize_texts(texts)
    pairs = words.list.eval(pl.element() + "+" + pl.element().shift(-1)).list.drop_nulls()
    word_counts = _count_ngrams(words.list.concat(pairs), by_trigram=False)
    trigram_counts = _count_ngrams(words.list.head(_MAX_TRIGRAM_WORDS), by_trigram=True)
    return sparse.hstack([word_counts, trigram_counts], "csr")


def count_terms(texts: pl.Series) -> SparseRows:
    """Count the words, word pairs and character trigrams of the normalized `texts`."""
    return _count_in_batches(_count_batch_terms, texts)


def _count_batch_trigrams(texts: pl.Series) -> SparseRows:
    texts = normalize_texts(texts).str.replace_all("[,;:|]", " ").str.replace_all(r"\p{P}", "")
    return _count_ngrams(_extract_words(texts, r"\S+"), by_trigram=True)


def count_trigrams(texts: pl.Series) -> SparseRows:
    """Count character trigrams. Punctuation is dropped, so that "KX-TS208" matches "KXTS208"."""
    return _count_in_batches(_count_batch_trigrams, texts)


def _scale_to_unit_norm(rows: SparseRows) -> SparseRows:
    """Scale each non-empty row to a Euclidean norm of 1, in place."""
    entry_counts = np.diff(rows.indptr)
    is_nonempty = entry_counts > 0
    norms = np.sqrt(np.add.reduceat(np.square(rows.data), rows.indptr[:-1][is_nonempty]))
    rows.data /= np.repeat(norms, entry_counts[is_nonempty])
    return rows


@dataclass(frozen=True, eq=False)
class TermWeights:
    """The smoothed inverse document frequency of each term that the training texts have."""

    terms: Ints
    """Ascending."""
    weights: Floats
    """One for each of `terms`, and then that of any other term."""
    term_count: int

    @classmethod
    def fit(cls, counts: SparseRows, exponent: float = 1.0) -> Self:
        row_count, term_count = counts.shape
        terms, document_counts = np.unique(counts.indices, return_counts=True)
        weights = 1 + np.log((1 + row_count) / (1 + np.append(document_counts, 0)))
        return cls(terms.astype(np.int64), weights**exponent, term_count)

    @cached_property
    def _weights_by_term(self) -> Array:
        weights = np.full(self.term_count, self.weights[-1], np.float32)
        weights[self.terms] = self.weights[:-1]
        return weights

    @cached_property
    def _known_mask(self) -> Bools:
        is_known = np.zeros(self.term_count, np.bool_)
        is_known[self.terms] = True
        return is_known

    def get_weights(self, terms: Array) -> Array:
        return self._weights_by_term[terms]

    def find_known_terms(self, terms: Array) -> Bools:
        return self._known_mask[terms]

    def with_terms(self, added_terms: Array) -> Self:
        """Return a copy that lists `added_terms` too. No term's weight changes."""
        new_terms = np.unique(added_terms[~self.find_known_terms(added_terms)])
        positions = np.searchsorted(self.terms, new_terms)
        weights = np.insert(self.weights, positions, self.weights[-1])
        return type(self)(np.insert(self.terms, positions, new_terms), weights, self.term_count)

    def select_terms(self, term_mask: Bools) -> Self:
        """Return a copy that lists only the terms at which `term_mask` is true."""
        is_kept = term_mask[self.terms]
        weights = self.weights[np.append(is_kept, True)]
        return type(self)(self.terms[is_kept], weights, self.term_count)

    def apply(self, counts: SparseRows) -> SparseRows:
        """Return TF-IDF vectors with logarithmic term frequencies, of norm 1 unless empty."""
        values = (1 + np.log(counts.data)) * self.get_weights(counts.indices)
        return _scale_to_unit_norm(
            sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)
        )


def flag_empty_rows(vectors: SparseRows) -> SparseRows:
    """Append a column that is 1 in empty rows, which would otherwise be near to every text."""
    is_empty = np.diff(vectors.indptr) == 0
    return sparse.hstack([vectors, sparse.csr_array(is_empty[:, None], dtype=vectors.dtype)], "csr")
