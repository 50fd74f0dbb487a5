"""The rows on which a feature transform is fitted, with the statistics that learners share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nearkin.auto.dataset import Dataset
from nearkin.auto.embedding import Examples
from nearkin.auto.text_model import TextModel, count_scores
from nearkin.auto.transforms import FeatureTransform, Scaler, ScalingMethod
from nearkin.indexes import Index
from nearkin.utils.arrays import Floats, Ints, SparseRows
from nearkin.utils.lazy import Lazy

MAX_FOLD_ROWS = 20_000

_MAX_EARLY_STOPPING_ROWS = 2500
_MAX_BIN_COUNT = 8
_MIN_ROWS_PER_BIN = 20
_MAX_EMBEDDING_DIMENSIONS = 4
_CROSS_FIT_FOLD_COUNT = 5
_NEIGHBORHOOD_SIZE = 32
_MIN_ANCHOR_COUNT = 50
_MAX_ANCHOR_COUNT = 1000
_MAX_DIFFERENCE_COUNT = 3_000_000  # anchors x neighbors x features


def build_membership_matrix(index_lists: Ints, column_count: int) -> sparse.csr_array:
    """Return a matrix whose row i has ones in the columns `index_lists[i]`."""
    row_count, list_length = index_lists.shape
    offsets = np.arange(row_count + 1) * list_length
    ones = np.ones(index_lists.size)
    return sparse.csr_array((ones, index_lists.ravel(), offsets), (row_count, column_count))


def compute_explained_squares(bins: Ints, bin_count: int, response: Floats) -> Floats:
    """Return the sum of squares of `response` that each column of `bins` explains beyond chance.

    This is a one-way analysis of variance. `response` has mean 0 and a total variance of 1.
    """
    column_count = bins.shape[1]
    membership = build_membership_matrix(
        bins + np.arange(column_count) * bin_count, column_count * bin_count
    )
    bin_sizes = membership.sum(axis=0).reshape(-1, bin_count)
    squared_sums = ((membership.T @ response) ** 2).sum(axis=1).reshape(-1, bin_count)
    between_squares = (squared_sums / np.maximum(bin_sizes, 1)).sum(axis=1)
    degrees_of_freedom = np.count_nonzero(bin_sizes, axis=1) - 1
    return between_squares - degrees_of_freedom


def sum_by_code(codes: Ints, code_count: int, values: Floats) -> Floats:
    """Return the sum of the rows of `values` for each code."""
    if values.shape[1] <= _MAX_EMBEDDING_DIMENSIONS:  # faster than building a sparse matrix
        return np.column_stack([np.bincount(codes, column, code_count) for column in values.T])
    return build_membership_matrix(codes[:, None], code_count).T @ values


def count_vector_columns(dataset: Dataset) -> int:
    """Return the number of standardized features and target encoding coordinates."""
    dimension_count = min(dataset.class_count, _MAX_EMBEDDING_DIMENSIONS)
    if dataset.class_count <= 2:
        dimension_count = 1
    score_count = count_scores(dataset.class_count) * len(dataset.rows.texts)
    layout = dataset.layout
    return len(layout.kinds) + dimension_count * len(layout.level_counts) + score_count


class _TargetEncoding(NamedTuple):
    embedding: Floats
    """The shrunken mean response of each level."""
    leave_one_out_values: Floats
    """For each row, that mean without the row itself."""


def _fit_target_encoding(codes: Ints, level_count: int, response: Floats) -> _TargetEncoding:
    """Empirical Bayes target encoding (Micci-Barreca, 2001)."""
    code_count = level_count + 2  # the negative codes wrap around to the last two rows
    codes = codes % code_count
    counts = np.bincount(codes, minlength=code_count)[:, None]
    sums = sum_by_code(codes, code_count, response)
    observed_count = int(np.count_nonzero(counts))
    total_squares = (response**2).sum()
    between_squares = (sums**2 / np.maximum(counts, 1)).sum()
    noise = (total_squares - between_squares) / max(len(codes) - observed_count, 1)
    signal = max(between_squares - observed_count * noise, 1e-3 * total_squares) / len(codes)
    prior_count = noise / (signal or 1) + 1e-3
    means = sums / (counts + prior_count)
    leave_one_out_means = (sums[codes] - response) / (counts[codes] - 1 + prior_count)
    scale = np.sqrt(means[codes].var(axis=0).sum()) or 1
    return _TargetEncoding(means / scale, leave_one_out_means / scale)


def _cross_fit_target_encoding(
    codes: Ints, level_count: int, response: Floats, folds: Ints
) -> Floats:
    """Return each row's encoding as fitted on the other folds.

    A nonlinear learner could recover a row's target from its leave-one-out encoding.
    """
    values = np.zeros_like(response)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        if not is_held_out.all():
            encoding = _fit_target_encoding(
                codes[~is_held_out], level_count, response[~is_held_out]
            )
            values[is_held_out] = encoding.embedding[codes[is_held_out]]
    return values


@dataclass(frozen=True, eq=False)
class TrainingFold:
    """A subset of the rows that excludes the validation queries, so that it can use its targets."""

    dataset: Dataset
    scaler: Scaler | None
    get_scaled_features: Callable[[ScalingMethod], Floats]
    _text_models: Lazy[tuple[TextModel, ...]] = field(default_factory=Lazy)

    def get_text_models(self) -> tuple[TextModel, ...]:
        texts = self.dataset.rows.texts
        return self._text_models.get(
            lambda: tuple(TextModel.fit(column, self.dataset) for column in texts)
        )

    @cached_property
    def _encoded_response(self) -> Floats:
        response = self.dataset.response
        if response.shape[1] <= _MAX_EMBEDDING_DIMENSIONS:
            return response
        eigenvectors = np.linalg.eigh(response.T @ response).eigenvectors
        return response @ eigenvectors[:, -_MAX_EMBEDDING_DIMENSIONS:]

    def _iterate_code_columns(self) -> Iterator[tuple[Ints, int]]:
        return zip(self.dataset.rows.codes.T, self.dataset.layout.level_counts, strict=True)

    @cached_property
    def _target_encodings(self) -> list[_TargetEncoding]:
        return [
            _fit_target_encoding(codes, level_count, self._encoded_response)
            for codes, level_count in self._iterate_code_columns()
        ]

    def _cross_fit_target_encodings(self) -> list[Floats]:
        folds = self.dataset.get_exclusion_groups() % _CROSS_FIT_FOLD_COUNT
        return [
            _cross_fit_target_encoding(codes, level_count, self._encoded_response, folds)
            for codes, level_count in self._iterate_code_columns()
        ]

    def get_vectors(self, scaling: ScalingMethod, is_cross_fitted: bool = False) -> Floats:
        """Return the scaled features, and then the out-of-fold target encodings and text scores."""
        scaled = self.get_scaled_features(scaling)
        if is_cross_fitted:
            encoded = self._cross_fit_target_encodings()
        else:
            encoded = [encoding.leave_one_out_values for encoding in self._target_encodings]
        texts = self.dataset.rows.texts
        encoded += map(TextModel.compute_scores, self.get_text_models(), texts, strict=True)
        return np.column_stack([scaled, *encoded]) if encoded else scaled

    def create_examples(self, scaling: ScalingMethod, validation: Dataset | None) -> Examples:
        """Return the input of an embedding's training: these rows, and then `validation`."""
        dataset = self.dataset
        vectors = self.get_vectors(scaling, is_cross_fitted=True)
        targets = dataset.targets
        if validation is not None:
            validation = validation.take(slice(_MAX_EARLY_STOPPING_ROWS))
            transform = self.create_transform("", "euclidean", scaling)
            vectors = np.vstack([vectors, np.asarray(transform.apply(validation.rows))])
            targets = np.concatenate([targets, validation.targets])
        if not dataset.class_count:
            targets = replace(dataset, targets=targets).response[:, 0]
        groups = dataset.get_exclusion_groups()
        return Examples(
            vectors.astype(np.float32), targets, dataset.class_count, groups, len(dataset)
        )

    def get_source_columns(self, scaling: ScalingMethod) -> Ints:
        """Return the column encoder behind each column of `get_vectors`."""
        transform = self.create_transform("", "euclidean", scaling)
        return transform.get_source_columns(self.dataset.layout.source_columns, [])

    def create_transform(
        self, name: str, metric: str, scaling: ScalingMethod, coefficients: Floats | None = None
    ) -> FeatureTransform:
        if self.scaler is None:
            return FeatureTransform(name, metric, coefficients=coefficients)
        embeddings = tuple(encoding.embedding for encoding in self._target_encodings)
        return FeatureTransform(
            name,
            metric,
            self.scaler,
            scaling,
            embeddings,
            coefficients,
            text_models=self.get_text_models(),
        )

    @cached_property
    def relevance(self) -> Floats:
        """The fraction of the response's variance that each vector column explains on its own."""
        response = self.dataset.response
        row_count = len(self.dataset)
        if self.scaler is None:
            features: SparseRows = self.dataset.rows.features
            squared_norms = features.power(2).sum(axis=0)
            squared_products = ((features.T @ response) ** 2).sum(axis=1)
            return squared_products / np.where(squared_norms > 0, squared_norms, 1) / row_count

        ranks = self.get_vectors("rank")
        bin_count = max(2, min(_MAX_BIN_COUNT, row_count // _MIN_ROWS_PER_BIN))
        bins = np.clip((ranks / np.sqrt(12) + 0.5) * bin_count, 0, bin_count - 1).astype(np.int64)
        return np.maximum(compute_explained_squares(bins, bin_count, response), 0.1) / row_count

    @cached_property
    def neighborhoods(self) -> Ints:
        """For each anchor (the first rows), the indices of its nearest rows in other groups."""
        vectors = self.get_vectors("standard") * self.relevance**0.25
        groups = self.dataset.get_exclusion_groups()
        k = min(_NEIGHBORHOOD_SIZE, len(vectors) - int(np.bincount(groups).max()))
        if k < 1:
            return np.zeros((0, 1), np.int64)
        anchor_count = _MAX_DIFFERENCE_COUNT // (_NEIGHBORHOOD_SIZE * vectors.shape[1])
        anchor_count = min(_MAX_ANCHOR_COUNT, max(anchor_count, _MIN_ANCHOR_COUNT))
        neighbors = Index(vectors, n_jobs=1).search(
            vectors[:anchor_count], k, groups=groups, query_groups=groups[:anchor_count]
        )
        return neighbors.table(k)[1]
