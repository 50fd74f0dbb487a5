"""The `ModelAdapter` of the k-neighbors and radius estimators."""

from typing import Any

import numpy as np
from scipy import sparse

from nearkin.auto.dataset import Dataset, FeatureLayout
from nearkin.auto.ensemble import SPREAD_NEIGHBOR_COUNT
from nearkin.auto.leakage import find_leaks
from nearkin.auto.members import compute_estimates
from nearkin.auto.ordering import hash_rows
from nearkin.auto.selection import EnsembleSelector
from nearkin.diagnostics.attribution import (
    BACKGROUND_ROW_COUNT,
    DistanceAttributor,
    find_nonzero_features,
)
from nearkin.diagnostics.audit_data import (
    MAX_SAMPLE_VECTORS,
    NO_COLUMN_STATS,
    AuditData,
    ColumnStats,
    LeaveOneOutPredictions,
    check_row_count,
    list_neighbor_indices,
)
from nearkin.diagnostics.explanation import Explanation
from nearkin.diagnostics.formatting import get_feature_names
from nearkin.diagnostics.sampling import sample_indices
from nearkin.estimators.inspection import ModelView
from nearkin.estimators.supervised import SupervisedBase
from nearkin.indexes.execution.batched_search import CachedSearch
from nearkin.indexes.params import SearchParams
from nearkin.indexes.precomputed import PrecomputedIndex
from nearkin.neighbors import Neighbors
from nearkin.prediction.aggregation import compute_mean_absolute_deviation
from nearkin.prediction.targets import LabelStore
from nearkin.prediction.weights import (
    NeighborWeights,
    VoteParams,
    compute_neighbor_weights,
    normalize_weights,
)
from nearkin.tables.encoding import NUMBER, EncodedRows
from nearkin.utils.arrays import Array, Floats, Ints, Rows
from nearkin.utils.parallel import split_range
from nearkin.utils.validation import check_parameter

_MAX_AUDIT_K = 15  # a rank-weighted vote; the model's own k may be too small to rank rows by
_VALIDATION_K = 64
_MAX_VALIDATION_ROWS = 5000
_MAX_BATCH_VALUES = 2**22


class EstimatorAdapter:
    def __init__(self, estimator: SupervisedBase[Any], feature_names: Array | None) -> None:
        self._view = ModelView(estimator)
        self._index = self._view.index
        self._feature_names = feature_names
        self._attributor = DistanceAttributor(self._index.metric)
        self._is_precomputed = isinstance(self._index, PrecomputedIndex)

    def _get_rows(self, ids: Ints) -> Rows:
        return self._index.rows_of(ids).astype(np.float64)

    def _get_targets(self, ids: Ints) -> Array:
        """Return a vector, or a matrix if there are several outputs."""
        targets = self._view.targets.get_targets(ids)
        return targets[:, 0] if targets.shape[1] == 1 else targets

    # Explanations

    def explain_queries(self, X: Any) -> list[Explanation]:
        return self._explain(self._view.validate_queries(X), None)

    def explain_training_rows(self, ids: Ints) -> list[Explanation]:
        expected = "None for precomputed distances; pass X"
        check_parameter(not self._is_precomputed, "ids", ids, expected)
        return self._explain(self._get_rows(ids), ids)

    def _find_voters(self, queries: Rows, query_ids: Ints | None) -> tuple[Neighbors, Floats, Ints]:
        """Run the model's search. Return its neighbors, their weights, and each voter count."""
        batches = []

        def record_batch(query_slice: slice, neighbors: Neighbors, voters: NeighborWeights) -> None:
            batches.append((neighbors, normalize_weights(neighbors, voters), voters.counts))

        search = self._view.create_voter_search(queries, query_ids)
        self._view.visit_votes(queries, record_batch, search)
        neighbors, weights, voter_counts = zip(*batches, strict=True)
        return (
            Neighbors.concatenate(neighbors),
            np.concatenate(weights),
            np.concatenate(voter_counts),
        )

    def _attribute_distances(
        self, query: Rows, ids: Ints, distances: Floats, background: Rows | None
    ) -> tuple[list[str], Floats, Floats]:
        """Return an explanation's `columns`, `contributions` and `typical`."""
        if background is not None and len(ids):
            sparse_query = sparse.csr_array(query, dtype=np.float64)
            query = sparse_query if self._index.is_sparse else sparse_query.toarray()
            rows = self._get_rows(ids)
            features = find_nonzero_features(query, rows)
            listed_features = np.arange(self._index.n_features) if features is None else features
            if self._attributor.can_attribute(len(listed_features)):
                return (
                    get_feature_names(self._feature_names, listed_features),
                    self._attributor.attribute_distances(query, rows, distances, features),
                    self._attributor.compute_mean_contributions(query, background, features),
                )
        return [], np.empty((len(ids), 0)), np.empty(0)

    def _explain(self, queries: Rows, query_ids: Ints | None) -> list[Explanation]:
        neighbors, weights, voter_counts = self._find_voters(queries, query_ids)
        predictions = self._view.predict(queries, CachedSearch(neighbors))
        classes: Any = None
        probabilities: Any = [None] * len(neighbors)
        if isinstance(targets := self._view.targets, LabelStore):
            classes = [labels.classes for labels in targets.outputs]
            probabilities = self._view.predict_proba(queries, CachedSearch(neighbors))
            if len(classes) == 1:
                (classes,) = classes
            else:
                probabilities = list(map(list, zip(*probabilities, strict=True)))
        background = None
        if not self._is_precomputed:
            background = self._get_rows(sample_indices(self._index.ids, BACKGROUND_ROW_COUNT))

        explanations = []
        for query_index, voter_count in enumerate(voter_counts):
            start = neighbors.offsets[query_index]
            order = np.argsort(-np.abs(weights[start : start + voter_count]), kind="stable")
            entries = start + order
            ids = neighbors.ids[entries]
            distances = neighbors.distances[entries]
            columns, contributions, typical = self._attribute_distances(
                queries[query_index : query_index + 1], ids, distances, background
            )
            explanations.append(
                Explanation(
                    prediction=predictions[query_index],
                    ids=ids,
                    distances=distances,
                    weights=weights[entries],
                    targets=self._get_targets(ids),
                    columns=columns,
                    contributions=contributions,
                    typical=typical,
                    classes=classes,
                    probabilities=probabilities[query_index],
                )
            )
        return explanations

    # Audits

    def _find_other_rows(self, query_ids: Ints, k: int, index_by_id: Ints) -> Neighbors:
        """Return the nearest other rows of positive weight, identified by `index_by_id`."""
        params = SearchParams(k, id_mask=self._view.targets.fixed_weights.positive_mask)
        search = self._index.create_search(
            None, params, {}, self._view.estimator.n_jobs, query_ids=query_ids
        )
        neighbors = search.find_neighbors()
        if not neighbors.counts.all():
            raise ValueError(
                f"Row {query_ids[neighbors.counts == 0][0]} shares no column with any other, so "
                "it cannot be audited. Remove it."
            )
        return Neighbors(neighbors.distances, index_by_id[neighbors.ids], neighbors.offsets)

    def _compute_column_stats(self, ids: Ints, y: Array, class_count: int) -> ColumnStats:
        feature_count = self._index.n_features
        if self._index.is_sparse or not self._attributor.can_attribute(feature_count):
            return NO_COLUMN_STATS
        rows = np.asarray(self._get_rows(ids))
        background = rows[sample_indices(np.arange(len(rows)), BACKGROUND_ROW_COUNT)]
        is_missing = np.isnan(rows)
        means = np.nansum(rows, axis=0) / np.maximum((~is_missing).sum(axis=0), 1)
        no_levels = np.empty((len(rows), 0), np.int64)
        encoded = EncodedRows(np.where(is_missing, means, rows), no_levels, is_missing, no_levels)
        layout = FeatureLayout(np.full(feature_count, NUMBER), np.arange(feature_count), [])
        dataset = Dataset(encoded, layout, y, class_count, np.ones(len(y)))
        return ColumnStats(
            get_feature_names(self._feature_names, np.arange(feature_count)),
            *EnsembleSelector(dataset).compute_feature_importance(),
            self._attributor.compute_distance_fractions(background),
            find_leaks(dataset),
        )

    def collect_audit_data(self) -> AuditData:
        index = self._index
        if self._is_precomputed:
            raise ValueError("An audit needs the rows themselves, not metric='precomputed'.")
        ids = index.live_ids.filter(self._view.targets.get_voter_ids())
        check_row_count(len(ids))
        y = self._get_targets(ids)
        if y.ndim > 1:
            raise ValueError("An audit takes one target for each row, but this model has several.")
        classes = None
        if isinstance(self._view.targets, LabelStore):
            classes, y = np.unique(y, return_inverse=True)
        class_count = 0 if classes is None else len(classes)
        index_by_id = np.full(index.id_count, -1)
        index_by_id[ids] = np.arange(len(ids))

        params = VoteParams(min(_MAX_AUDIT_K, max(len(ids) // 10, 2)), "rank")
        values_per_row = 64 + class_count + (0 if index.is_sparse else index.n_features)
        batches = []
        row_hashes = []
        for row_slice in split_range(len(ids), 1 + _MAX_BATCH_VALUES // values_per_row):
            neighbors = self._find_other_rows(ids[row_slice], SPREAD_NEIGHBOR_COUNT, index_by_id)
            voters = compute_neighbor_weights(neighbors, params)
            estimates = compute_estimates(voters, y, class_count)
            nearest = list_neighbor_indices(neighbors)
            if class_count:
                batch = LeaveOneOutPredictions.from_probabilities(estimates, y[row_slice], nearest)
            else:
                spreads = compute_mean_absolute_deviation(neighbors, y, SPREAD_NEIGHBOR_COUNT)
                batch = LeaveOneOutPredictions(estimates[:, 0], nearest, spreads=spreads)
            batches.append(batch)
            row_hashes.append(hash_rows([index.rows_of(ids[row_slice])], 0))

        k = self._view.create_vote_params().k
        validation_indices = sample_indices(np.arange(len(ids)), _MAX_VALIDATION_ROWS)
        validation_ids = ids[validation_indices]
        return AuditData(
            ids=ids,
            classes=classes,
            y=y,
            row_hashes=np.concatenate(row_hashes),
            leave_one_out=LeaveOneOutPredictions.concatenate(batches),
            k=k or None,
            validation_indices=validation_indices,
            validation_neighbors=self._find_other_rows(
                validation_ids, max(_VALIDATION_K, k) + 1, index_by_id
            ),
            sample_vectors=self._get_rows(sample_indices(ids, MAX_SAMPLE_VECTORS)),
            metric=index.metric,
            columns=self._compute_column_stats(validation_ids, y[validation_indices], class_count),
            is_tuned=False,
        )
