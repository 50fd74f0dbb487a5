"""The two representations of a text column: TF-IDF vectors, and the scores of a linear model.

The scores are a target encoding. A linear model nearly memorizes its training texts, so each of
those gets the scores of a model that was fitted without it (cross-fitting). They then resemble the
scores of new texts, and a row's vector does not depend on its own target.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from nearkin.auto.dataset import Dataset
from nearkin.kernels.dual_descent import run_dual_descent
from nearkin.tables.encoding import EncodedRows
from nearkin.tables.ngrams import HASH_SIZE, TERM_COUNT, TermWeights, flag_empty_rows
from nearkin.tables.text_column import TextColumn
from nearkin.utils.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    SparseRows,
    compute_offsets,
    is_ascending,
)
from nearkin.utils.state import StateDict, check_state, get_checked_array

NGRAM_VECTOR_SIZE = TERM_COUNT + 1
MAX_SCORE_COUNT = 128
"""With more classes, several share one score."""

_MAX_COEFFICIENT_COUNT = 2**23
_FOLD_COUNT = 5
_EPOCH_COUNT = 5
_PENALTIES = (0.5, 4.0)
_PERFECT_SCORE_DEVIATION = 3.0  # a standardized number has 1
_MIN_KNOWN_TRIGRAM_FRACTION = 0.1


def count_scores(class_count: int) -> int:
    """Return the number of scores for each text column."""
    return 1 if class_count <= 2 else min(class_count, MAX_SCORE_COUNT)


def _create_targets(dataset: Dataset) -> Array:
    """Return centered targets. Class codes are pseudo-random, so the modulo hashes them."""
    if dataset.class_count <= 2:
        return np.ascontiguousarray(dataset.response, np.float32)
    score_count = count_scores(dataset.class_count)
    targets = np.eye(score_count, dtype=np.float32)[dataset.targets % score_count]
    return targets - targets.mean(axis=0)


def _index_terms(terms: Ints) -> Array:
    """Return each term's position in `terms`, or `len(terms)` if it is absent."""
    positions = np.full(TERM_COUNT, len(terms), np.int32)
    positions[terms] = np.arange(len(terms))
    return positions


def _select_terms(vectors: SparseRows, positions: Array, term_count: int) -> SparseRows:
    """Return the columns that `_index_terms` has numbered."""
    is_selected = (columns := positions[vectors.indices]) < term_count
    offsets = compute_offsets(is_selected)[vectors.indptr]
    shape = (vectors.shape[0], term_count)
    return sparse.csr_array((vectors.data[is_selected], columns[is_selected], offsets), shape)


def _fit_coefficients(
    vectors: SparseRows, targets: Array, row_mask: Bools, penalty: float, is_hinge: bool
) -> Array:
    """Fit ridge regression, or a linear SVM for each class, to the rows in `row_mask`."""
    rng = np.random.default_rng(0)
    epochs = [rng.permutation(np.flatnonzero(row_mask)) for _ in range(_EPOCH_COUNT)]
    coefficients = np.zeros((vectors.shape[1], targets.shape[1]), np.float32)
    run_dual_descent(
        vectors.indptr.astype(np.int64),
        vectors.indices.astype(np.uint32),
        vectors.data,
        targets,
        np.concatenate(epochs),
        np.float32(penalty),
        is_hinge,
        np.zeros_like(targets),
        coefficients,
        np.empty(targets.shape[1], np.float32),
    )
    return coefficients


def _compute_correlation(scores: Array, targets: Array) -> float:
    """Return the correlation over all outputs, or 0 if it is negative or undefined."""
    if not len(scores):
        return 0.0
    scores = scores - scores.mean(axis=0, dtype=np.float64)
    targets = targets - targets.mean(axis=0, dtype=np.float64)
    norm_product = np.sqrt((scores**2).sum() * (targets**2).sum())
    return max(float((scores * targets).sum() / norm_product), 0.0) if norm_product else 0.0


def _cross_fit(
    vectors: SparseRows, targets: Array, folds: Ints, is_hinge: bool
) -> tuple[Array, Array]:
    """Return the coefficients from all rows, and each row's scores from the other folds."""

    def score_fold(fold: int, penalty: float) -> Array:
        coefficients = _fit_coefficients(vectors, targets, folds != fold, penalty, is_hinge)
        return vectors[folds == fold] @ coefficients

    first_fold, *other_folds = np.unique(folds).tolist()
    in_first_fold = folds == first_fold
    trials = {penalty: score_fold(first_fold, penalty) for penalty in _PENALTIES}
    penalty = max(trials, key=lambda key: _compute_correlation(trials[key], targets[in_first_fold]))
    scores = np.empty_like(targets)
    scores[in_first_fold] = trials[penalty]
    for fold in other_folds:
        scores[folds == fold] = score_fold(fold, penalty)
    all_rows = np.ones(len(folds), np.bool_)
    return _fit_coefficients(vectors, targets, all_rows, penalty, is_hinge), scores


def _read_sorted_keys(state: StateDict, key: str, stop: int) -> Ints:
    keys = np.array(get_checked_array(state, key, np.int64, (None,), (0, stop - 1)))
    check_state(is_ascending(keys), f"{key} is not sorted")
    return keys


@dataclass(frozen=True, eq=False)
class TextModel:
    """What the training rows taught about one text column."""

    column_index: int
    term_weights: TermWeights
    """Its terms are those of the stored texts."""
    scored_terms: Ints
    coefficients: Array
    """Shape (n_scored_terms, n_scores)."""
    training_hashes: Ints
    """The sorted hashes of the distinct training texts."""
    training_scores: Array
    """Shape (n_training_hashes, n_scores): the cross-fitted scores."""

    @classmethod
    def fit(cls, column: TextColumn, dataset: Dataset) -> Self:
        counts = column.get_counts()
        term_weights = TermWeights.fit(counts)
        targets = _create_targets(dataset)
        by_frequency = np.argsort(term_weights.weights[:-1], kind="stable")
        max_term_count = _MAX_COEFFICIENT_COUNT // targets.shape[1]
        terms = np.sort(term_weights.terms[by_frequency[:max_term_count]])
        vectors = _select_terms(term_weights.apply(counts), _index_terms(terms), len(terms))

        hashes, first_rows, text_indices = np.unique(
            column.hashes, return_index=True, return_inverse=True
        )
        folds = dataset.assign_folds(_FOLD_COUNT)[first_rows][text_indices]
        coefficients, scores = _cross_fit(vectors, targets, folds, bool(dataset.class_count))
        # Scores that predict nothing shrink to 0, so that they do not disturb the other columns.
        deviation = np.sqrt(scores.var(axis=0, dtype=np.float64).sum()) or 1
        scale = float(_PERFECT_SCORE_DEVIATION * _compute_correlation(scores, targets) / deviation)
        coefficients *= scale
        scores *= scale
        return cls(
            column.column_index, term_weights, terms, coefficients, hashes, scores[first_rows]
        )

    def get_state(self) -> StateDict:
        return {
            "terms": self.term_weights.terms,
            "term_weights": self.term_weights.weights,
            "scored_terms": self.scored_terms,
            "coefficients": self.coefficients,
            "training_hashes": self.training_hashes,
            "training_scores": self.training_scores,
        }

    @classmethod
    def from_state(cls, state: StateDict, column_index: int) -> Self:
        terms = _read_sorted_keys(state, "terms", TERM_COUNT)
        weights = get_checked_array(state, "term_weights", np.float64, (len(terms) + 1,), (1, 100))
        scored_terms = _read_sorted_keys(state, "scored_terms", TERM_COUNT)
        hashes = _read_sorted_keys(state, "training_hashes", 2**63)
        shape: tuple[int, int | None] = (len(scored_terms), None)
        coefficients = get_checked_array(state, "coefficients", np.float32, shape, (-1e30, 1e30))
        shape = (len(hashes), coefficients.shape[1])
        scores = get_checked_array(state, "training_scores", np.float32, shape, (-1e30, 1e30))
        term_weights = TermWeights(terms, np.array(weights), TERM_COUNT)
        return cls(
            column_index,
            term_weights,
            scored_terms,
            np.array(coefficients),
            hashes,
            np.array(scores),
        )

    @property
    def score_count(self) -> int:
        return self.coefficients.shape[1]

    @cached_property
    def _coefficient_positions(self) -> Array:
        return _index_terms(self.scored_terms)

    def compute_scores(self, column: TextColumn) -> Floats:
        """Return an array of shape (n_rows, n_scores)."""
        scores = np.empty((len(column), self.score_count))
        is_training_text = np.isin(column.hashes, self.training_hashes)
        positions = np.searchsorted(self.training_hashes, column.hashes[is_training_text])
        scores[is_training_text] = self.training_scores[positions]
        if len(new_indices := np.flatnonzero(~is_training_text)):
            new_texts = column.take(new_indices) if is_training_text.any() else column
            vectors = self.term_weights.apply(new_texts.get_counts())
            vectors = _select_terms(vectors, self._coefficient_positions, len(self.scored_terms))
            scores[new_indices] = vectors @ self.coefficients
        return scores

    def compute_ngram_vectors(self, column: TextColumn) -> SparseRows:
        """Return unit vectors of length `NGRAM_VECTOR_SIZE`."""
        return flag_empty_rows(self.term_weights.apply(column.get_counts()))

    def find_unseen_texts(self, column: TextColumn) -> Bools:
        """Return which texts share almost no trigram with the stored ones."""
        counts = column.get_counts()
        is_trigram = counts.indices >= HASH_SIZE
        is_known = is_trigram & self.term_weights.find_known_terms(counts.indices)
        trigram_counts = np.diff(compute_offsets(is_trigram)[counts.indptr])
        known_counts = np.diff(compute_offsets(is_known)[counts.indptr])
        return known_counts < _MIN_KNOWN_TRIGRAM_FRACTION * trigram_counts

    def with_texts(self, added: TextColumn) -> Self:
        """Return a copy that knows the terms of `added`. No text's vector changes."""
        return replace(self, term_weights=self.term_weights.with_terms(added.get_counts().indices))

    def restrict_to_texts(self, stored: TextColumn, live_mask: Bools) -> Self:
        """Return a copy without the terms and texts that no live row has."""
        counts = stored.get_counts()
        is_live_term = np.zeros(TERM_COUNT, np.bool_)
        is_live_term[counts.indices[np.repeat(live_mask, np.diff(counts.indptr))]] = True
        is_scored = is_live_term[self.scored_terms]
        is_live_text = np.isin(self.training_hashes, stored.hashes[live_mask])
        return type(self)(
            self.column_index,
            self.term_weights.select_terms(is_live_term),
            self.scored_terms[is_scored],
            self.coefficients[is_scored],
            self.training_hashes[is_live_text],
            self.training_scores[is_live_text],
        )


def append_ngram_vectors(
    vectors: Floats, models: Sequence[TextModel], rows: EncodedRows
) -> SparseRows:
    blocks = map(TextModel.compute_ngram_vectors, models, rows.texts, strict=True)
    return sparse.hstack([sparse.csr_array(vectors), *blocks], "csr")


def find_unknown_cells(models: Sequence[TextModel], rows: EncodedRows) -> Bools:
    """Return `rows.unknown`, in which an unseen text counts as missing, like an unseen level."""
    unknown = rows.unknown.copy() if models else rows.unknown
    for model, column in zip(models, rows.texts, strict=True):
        unknown[:, model.column_index] |= model.find_unseen_texts(column)
    return unknown
