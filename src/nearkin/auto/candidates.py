"""The feature transforms that tuning evaluates."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from scipy import sparse

from nearkin.auto.dataset import Dataset
from nearkin.auto.embedding import Embedding
from nearkin.auto.embedding_network import NetworkEmbedding
from nearkin.auto.embedding_trees import TreeEmbedding
from nearkin.auto.metric_learning import (
    compute_idf,
    compute_relevance_idf,
    compute_relevance_weights,
    compute_screened_weights,
    fit_additive_model,
    fit_gradient_outer_product,
    fit_lda,
    learn_nca_weights,
)
from nearkin.auto.text_model import MAX_SCORE_COUNT
from nearkin.auto.training_fold import TrainingFold, count_vector_columns
from nearkin.auto.transforms import FeatureTransform, ScalingMethod
from nearkin.utils.arrays import Floats

_MIN_EMBEDDING_ROWS = 1600
_MAX_NETWORK_CLASSES = 100  # a training batch needs several rows of a class
_MAX_TREE_CLASSES = 32  # each class has its own leaf values
_MAX_PROJECTION_FEATURES = 1000
_MAX_SPLINE_FEATURES = 120
_MIN_SCREENED_FEATURES = 400
_MAX_NGRAM_ENTRIES = 4_000_000  # with common terms, a query takes time proportional to this
_MAX_NGRAM_COLUMN_WEIGHT = 0.3  # beside TF-IDF vectors of norm 1
_MAX_TARGET_ENCODED_COLUMNS = 200
_REDUNDANT_NAMES = (
    "standard, learnt weights",
    "linear fit",
    "standard by relevance",
    "raw directions",
)


class Candidate(NamedTuple):
    """A recipe for a feature transform."""

    name: str
    """Appears in `describe()` and in model files."""
    metric: str
    scaling: ScalingMethod
    learn_coefficients: Callable[[TrainingFold], Floats] | None = None
    has_ngrams: bool = False
    embedding_class: type[Embedding] | None = None
    """If given, the selector trains an embedding of the vectors that `fit`'s transform returns."""

    def fit(self, fold: TrainingFold) -> FeatureTransform:
        coefficients = self.learn_coefficients(fold) if self.learn_coefficients else None
        transform = fold.create_transform(self.name, self.metric, self.scaling, coefficients)
        return replace(transform, has_ngrams=self.has_ngrams)


def list_candidates(dataset: Dataset, metric: str | None) -> list[Candidate]:
    """Return the candidates, most often useful first. A fixed `metric` rules out projections."""
    candidates = _list_column_candidates(dataset, metric)
    return _adapt_to_text(candidates, dataset, metric) if dataset.rows.texts else candidates


def _compute_ngram_column_weights(fold: TrainingFold) -> Floats:
    return _MAX_NGRAM_COLUMN_WEIGHT * compute_relevance_weights(fold)


def _adapt_to_text(
    candidates: list[Candidate], dataset: Dataset, metric: str | None
) -> list[Candidate]:
    """Add the candidate that compares n-grams, and drop those that only scale other columns."""
    first, *others = candidates
    if len(dataset.rows.texts) == dataset.rows.unknown.shape[1]:
        others = [item for item in others if item.name in ("linear fit", "standard directions")]
    entry_count = sum(column.get_counts().nnz for column in dataset.rows.texts)
    is_too_slow = entry_count > _MAX_NGRAM_ENTRIES and dataset.class_count <= MAX_SCORE_COUNT
    if is_too_slow or metric == "chebyshev":
        return [first, *others]
    ngrams = Candidate(
        "n-grams", metric or "euclidean", "standard", _compute_ngram_column_weights, has_ngrams=True
    )
    return [first, ngrams, *others]


def _list_column_candidates(dataset: Dataset, metric: str | None) -> list[Candidate]:
    is_sparse = sparse.issparse(dataset.rows.features)
    if metric is None:
        if is_sparse:
            return _list_sparse_candidates()
        return _drop_redundant_candidates(_list_dense_candidates(dataset), dataset)
    if metric == "haversine":  # chord length ranks rows as arc length does
        return [Candidate("raw", "euclidean", "raw")]
    if is_sparse:
        return [
            Candidate("raw", metric, "raw"),
            Candidate("rare columns first", metric, "raw", compute_idf),
            Candidate("by relevance", metric, "raw", compute_relevance_weights),
        ]
    return [
        Candidate("standard", metric, "standard"),
        _create_nca_candidate(metric, "standard"),
        _create_nca_candidate(metric, "rank"),
        Candidate("standard by relevance", metric, "standard", compute_relevance_weights),
        Candidate("raw", metric, "raw"),
    ]


def _create_nca_candidate(metric: str, scaling: ScalingMethod) -> Candidate:
    learn = partial(learn_nca_weights, scaling=scaling, power=1 if metric == "manhattan" else 2)
    return Candidate(f"{scaling}, learnt weights", metric, scaling, learn)


def _list_sparse_candidates() -> list[Candidate]:
    return [
        Candidate("cosine", "cosine", "raw"),
        Candidate("cosine, rare columns first", "cosine", "raw", compute_idf),
        Candidate("cosine by relevance", "cosine", "raw", compute_relevance_idf),
        Candidate("Euclidean", "euclidean", "raw"),
        Candidate("Euclidean by relevance", "euclidean", "raw", compute_relevance_weights),
    ]


def _drop_redundant_candidates(candidates: list[Candidate], dataset: Dataset) -> list[Candidate]:
    """Drop the candidates that add little to both embeddings and the additive fit."""
    names = {candidate.name for candidate in candidates}
    if dataset.rows.texts or not names >= {"neural embedding", "boosted trees", "additive fit"}:
        return candidates
    return [candidate for candidate in candidates if candidate.name not in _REDUNDANT_NAMES]


def _list_embedding_candidates(dataset: Dataset) -> list[Candidate]:
    if (
        len(dataset) < _MIN_EMBEDDING_ROWS
        or count_vector_columns(dataset) > _MAX_PROJECTION_FEATURES
    ):
        return []
    network = Candidate(
        "neural embedding", "euclidean", "rank_and_standard", embedding_class=NetworkEmbedding
    )
    trees = Candidate("boosted trees", "euclidean", "rank", embedding_class=TreeEmbedding)
    if dataset.class_count <= _MAX_TREE_CLASSES:
        return [network, trees]
    return [network] if dataset.class_count <= _MAX_NETWORK_CLASSES else []


def _list_dense_candidates(dataset: Dataset) -> list[Candidate]:
    feature_count = count_vector_columns(dataset)
    fit_projection = fit_lda if dataset.class_count else fit_additive_model
    candidates = [
        Candidate("standard", "euclidean", "standard"),
        *_list_embedding_candidates(dataset),
        _create_nca_candidate("euclidean", "standard"),
    ]
    screened = Candidate("significant columns", "euclidean", "standard", compute_screened_weights)
    if len(dataset.layout.level_counts) > _MAX_TARGET_ENCODED_COLUMNS:
        return [*candidates, screened]  # the others are slow here, and cannot discard the noise
    candidates.append(_create_nca_candidate("manhattan", "rank"))
    if feature_count <= _MAX_PROJECTION_FEATURES:
        fit_linear = partial(fit_projection, scaling="standard")
        candidates += [
            Candidate("local gradients", "euclidean", "standard", fit_gradient_outer_product),
            Candidate("linear fit", "euclidean", "standard", fit_linear),
        ]
    if feature_count >= _MIN_SCREENED_FEATURES:
        candidates.append(screened)
    if len(dataset.layout.kinds) <= _MAX_SPLINE_FEATURES:
        fit_spline = partial(fit_projection, scaling="spline")
        candidates.append(Candidate("additive fit", "euclidean", "spline", fit_spline))
    return [
        *candidates,
        Candidate("standard by relevance", "manhattan", "standard", compute_relevance_weights),
        Candidate("raw", "euclidean", "raw"),
        Candidate("raw directions", "cosine", "raw"),
        Candidate("standard directions", "cosine", "standard"),
    ]
