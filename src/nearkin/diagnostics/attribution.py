"""Attribute distances to the columns that cause them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nearkin.auto.embedding import Embedding
from nearkin.indexes import Index
from nearkin.metrics import Metric
from nearkin.metrics.minkowski import Minkowski
from nearkin.utils.arrays import Floats, Ints, Rows

BACKGROUND_ROW_COUNT = 48
"""The size of the sample of training rows that represents an average row."""
BACKGROUND_QUERY_COUNT = 16
"""How many rows of that sample serve as queries to estimate a mean pairwise distance."""

_MAX_PERTURBED_FEATURES = 512
_INTERACTION_WEIGHT = 1e-12
_ANGULAR_METRICS = ("cosine", "correlation")


def _normalize_rows(rows: Rows, center: bool) -> Rows:
    if not isinstance(rows, np.ndarray):
        norms = np.sqrt(rows.power(2).sum(axis=1))[:, None]
        return (rows / np.where(norms > 0, norms, 1)).tocsr()
    if center:
        rows = rows - rows.mean(axis=1, keepdims=True)
    norms = np.hypot.reduce(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def find_nonzero_features(query: Rows, rows: Rows) -> Ints | None:
    """Return the features that are nonzero in any of these sparse rows; None for dense rows."""
    if isinstance(query, np.ndarray) or isinstance(rows, np.ndarray):
        return None
    return np.union1d(query.indices, rows.indices)


@dataclass(frozen=True)
class DistanceAttributor:
    """A metric on features that are each derived from one table column.

    In its methods, `query` has one row, and `features` restricts sparse rows to those features.
    """

    metric: Metric
    membership: sparse.csr_array | None = None
    """Of shape (n_features, n_columns), with 1 at each feature's column. None is the identity."""
    projection: Floats | Embedding | None = None
    """A matrix or nonlinear map that is applied before the metric, which is then Euclidean."""

    @property
    def _is_additive(self) -> bool:
        """Whether the distance is a function of a sum with one term per feature."""
        metric = self.metric
        return isinstance(metric, Minkowski) or metric.name in (*_ANGULAR_METRICS, "sqeuclidean")

    def can_attribute(self, feature_count: int) -> bool:
        return self._is_additive or feature_count <= _MAX_PERTURBED_FEATURES

    def compute_distances(self, query: Rows, rows: Rows) -> Floats:
        """Return the distance to each row; NaN where the metric is undefined."""
        if isinstance(self.projection, Embedding):
            points = self.projection.apply(np.vstack([np.asarray(query), np.asarray(rows)]))
            return np.linalg.norm(points[1:] - points[0], axis=1)
        if self.projection is not None:
            return np.hypot.reduce((rows - query) @ self.projection, axis=1, initial=0)
        neighbors = Index(rows, metric=self.metric, n_jobs=1).search(query, rows.shape[0])
        distances = np.full(rows.shape[0], np.nan)
        distances[neighbors.ids] = neighbors.distances
        return distances

    def _compute_perturbation_terms(self, query: Floats, rows: Floats) -> Floats:
        """Return how far the query moves when one feature takes its value from each row."""
        is_replaced = np.eye(query.shape[1], dtype=np.bool_)
        perturbed = np.where(is_replaced, rows[:, None], query)
        distances = self.compute_distances(query, np.vstack([query, *perturbed]))
        return np.nan_to_num(np.abs(distances[1:] - distances[0])).reshape(rows.shape)

    def _embed_columns(self, query: Floats, rows: Floats) -> Floats:
        """Return the squared displacement of the embedded query when one column is a row's."""
        assert self.membership is not None
        assert isinstance(self.projection, Embedding)
        # This term takes over where columns move the embedding only in combination.
        terms = _INTERACTION_WEIGHT * (rows - query) ** 2 @ self.membership
        for column, mask in enumerate(self.membership.toarray().T):
            row_indices = np.flatnonzero(terms[:, column])
            features = np.flatnonzero(mask)
            values = rows[np.ix_(row_indices, features)]
            displacements = self.projection.compute_displacements(query, features, values)
            terms[row_indices, column] += (displacements**2).sum(axis=1)
        return terms

    def _project_columns(self, differences: Floats) -> Floats:
        """Return the squared displacement that each column alone causes after the projection."""
        assert self.membership is not None
        assert isinstance(self.projection, np.ndarray)
        return np.column_stack(
            [
                ((differences[:, mask] @ self.projection[mask]) ** 2).sum(axis=1)
                for mask in self.membership.toarray().T > 0
            ]
        )

    def _sum_sparse_differences(self, query: Rows, rows: Rows, exponent: float) -> Floats:
        """Return each column's sum of absolute differences to the power `exponent`."""
        differences = sparse.csr_array(rows - query[np.zeros(rows.shape[0], np.int64)])
        return (abs(differences).power(exponent) @ self.membership).toarray()

    def compute_column_differences(self, query: Rows, rows: Rows) -> Floats:
        """Return how far each column alone separates `query` from each of `rows`."""
        assert self.membership is not None
        if not isinstance(rows, np.ndarray):
            return np.sqrt(self._sum_sparse_differences(query, rows, 2.0))
        if isinstance(self.projection, Embedding):
            return np.sqrt(self._embed_columns(np.asarray(query), np.asarray(rows)))
        differences = np.asarray(rows - query)
        scale = np.abs(differences).max(initial=0) or 1  # so that the squares cannot overflow
        differences /= scale
        if self.projection is not None:
            return scale * np.sqrt(self._project_columns(differences))
        return scale * np.sqrt(differences**2 @ self.membership)

    def _compute_terms(self, query: Rows, rows: Rows, features: Ints | None) -> Floats:
        """Return non-negative scores of shape (n_rows, n_columns), up to a factor per row."""
        metric = self.metric
        if metric.name in _ANGULAR_METRICS:
            query = _normalize_rows(query, center=metric.name == "correlation")
            rows = _normalize_rows(rows, center=metric.name == "correlation")
        if self.membership is not None and not isinstance(rows, np.ndarray):
            exponent = metric.p if isinstance(metric, Minkowski) else 2.0
            return self._sum_sparse_differences(query, rows, exponent)
        dense_query: Floats = (
            query if isinstance(query, np.ndarray) else query[:, features].toarray()
        )
        dense_rows: Floats = rows if isinstance(rows, np.ndarray) else rows[:, features].toarray()
        if not dense_rows.size:
            return dense_rows
        if isinstance(self.projection, Embedding):
            return self._embed_columns(dense_query, dense_rows)
        if not self._is_additive:
            return self._compute_perturbation_terms(dense_query, dense_rows)
        differences = dense_rows - dense_query
        exponent = 2.0
        if isinstance(metric, Minkowski):
            exponent = metric.p
            if metric.scales is not None:
                differences *= metric.scales if features is None else metric.scales[features]
        # Scaling each row to a maximum of 1 prevents overflow in the powers.
        differences /= np.maximum(np.abs(differences).max(axis=1, keepdims=True), 1e-300)
        if self.projection is not None:
            return self._project_columns(differences)
        terms = np.abs(differences) ** exponent
        return terms if self.membership is None else terms @ self.membership

    def attribute_distances(
        self, query: Rows, rows: Rows, distances: Floats, features: Ints | None
    ) -> Floats:
        """Return contributions of shape (n_rows, n_columns), whose rows sum to `distances`."""
        terms = self._compute_terms(query, rows, features)
        totals = terms.sum(axis=1, keepdims=True)
        return terms / np.where(totals > 0, totals, 1) * np.nan_to_num(distances)[:, None]

    def compute_mean_contributions(
        self, query: Rows, background: Rows, features: Ints | None
    ) -> Floats:
        """Return each column's mean contribution to the distances to the `background` rows."""
        distances = np.abs(self.compute_distances(query, background))
        return self.attribute_distances(query, background, distances, features).mean(axis=0)

    def compute_distance_fractions(self, background: Rows) -> Floats:
        """Return each column's fraction of the mean distance between `background` rows."""
        contributions = np.sum(
            [
                self.compute_mean_contributions(background[[index]], background, None)
                for index in range(min(background.shape[0], BACKGROUND_QUERY_COUNT))
            ],
            axis=0,
        )
        return contributions / (contributions.sum() or 1)
