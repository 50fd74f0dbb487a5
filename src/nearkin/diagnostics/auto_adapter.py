"""The `ModelAdapter` of the automatic model, which merges the votes of its ensemble's members."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from nearkin.auto.candidates import list_candidates
from nearkin.auto.cross_fitting import cross_fit_embeddings
from nearkin.auto.dataset import Dataset
from nearkin.auto.ensemble import (
    SPREAD_NEIGHBOR_COUNT,
    Ensemble,
    EnsembleOutput,
    MemberOutput,
    QueryBatch,
)
from nearkin.auto.leakage import find_leaks
from nearkin.auto.members import EnsembleMember, compute_estimates
from nearkin.auto.model import AutoModel
from nearkin.auto.ordering import hash_rows
from nearkin.auto.selection import EnsembleSelector
from nearkin.auto.transforms import FeatureTransform
from nearkin.diagnostics.attribution import (
    BACKGROUND_QUERY_COUNT,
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
from nearkin.diagnostics.explanation import ColumnDifferences, Explanation
from nearkin.diagnostics.formatting import get_feature_names
from nearkin.diagnostics.sampling import sample_indices
from nearkin.diagnostics.shared_words import find_shared_words
from nearkin.metrics import resolve_metric
from nearkin.prediction.weights import compute_neighbor_weights, normalize_weights
from nearkin.tables.encoding import EARTH_RADIUS_KM, SPHERICAL, EncodedRows, FeatureEncoder
from nearkin.utils.arrays import Array, Floats, Ints, Rows

_MAX_MERGED_PRIOR_WEIGHT = 0.05


class _TransformSpace(NamedTuple):
    """The distances under one member's feature transform."""

    attributor: DistanceAttributor
    background: Rows
    mean_distance: float
    """Between two training rows: the unit in which the members' distances are averaged."""


class _Attribution(NamedTuple):
    """The fields of an `Explanation` that concern distances."""

    distances: Floats
    contributions: Floats
    typical: Floats
    columns: list[str]
    unit: Literal["km", "typical"]
    kilometers: dict[str, Floats]
    differences: ColumnDifferences | None = None


def _merge_weights(outputs: Sequence[MemberOutput], shape: tuple[int, int]) -> sparse.csr_array:
    """Return each training row's total weight in all votes, with shape (n_queries, n_rows)."""
    total = sparse.csr_array(shape)
    for output in outputs:
        neighbors = output.neighbors
        weights = sum(
            neighbors.repeat_per_neighbor(fractions) * normalize_weights(neighbors, voters)
            for fractions, voters in output.votes
        )
        total += sparse.csr_array((weights, neighbors.ids, neighbors.offsets), shape, copy=True)
    total.sort_indices()
    return total


def _compute_linear_adjustments(outputs: Sequence[MemberOutput], targets: Floats) -> Floats:
    """Return what the local linear fits add to each query's distance-weighted mean."""
    adjustments = np.zeros(len(outputs[0].neighbors))
    for output in outputs:
        for params, (fractions, voters) in zip(
            output.member.vote_weights, output.votes, strict=True
        ):
            if params.aggregate == "linear":
                kernel_voters = compute_neighbor_weights(output.neighbors, params)
                means = [
                    compute_estimates(item, targets, 0)[:, 0] for item in (voters, kernel_voters)
                ]
                adjustments += fractions * (means[0] - means[1])
    return adjustments


def _compute_kilometers(
    encoder: FeatureEncoder, query: EncodedRows, rows: EncodedRows
) -> dict[str, Floats]:
    """Return the great-circle distances for each geographic column; NaN where it is missing."""
    feature_kinds, source_columns = encoder.get_feature_layout()
    distances = {}
    for features in np.flatnonzero(feature_kinds == SPHERICAL).reshape(-1, 3):
        column = source_columns[features[0]]
        chords = np.linalg.norm(rows.features[:, features] - query.features[:, features], axis=1)
        arcs = 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(chords / 2, 1))
        is_missing = rows.unknown[:, column] | query.unknown[:, column]
        distances[encoder.column_encoders[column].label] = np.where(is_missing, np.nan, arcs)
    return distances


def _get_column_names(encoder: FeatureEncoder) -> list[str]:
    return [column.label for column in encoder.column_encoders]


def _get_main_member(ensemble: Ensemble) -> EnsembleMember:
    return max(ensemble.members, key=lambda member: member.weight)


class AutoModelAdapter:
    def __init__(self, model: AutoModel) -> None:
        self._model = model
        self._ensemble = model.ensemble
        self._store = model.store
        self._spaces: dict[int, _TransformSpace] = {}

    @cached_property
    def _background(self) -> EncodedRows:
        return self._store.rows.take(sample_indices(self._store.live_indices, BACKGROUND_ROW_COUNT))

    def _get_space(self, transform: FeatureTransform) -> _TransformSpace:
        if id(transform) not in self._spaces:
            self._spaces[id(transform)] = self._create_space(transform)
        return self._spaces[id(transform)]

    def _create_space(self, transform: FeatureTransform) -> _TransformSpace:
        membership = None
        if encoder := self._model.encoder:
            roles = [column.role for column in encoder.column_encoders]
            categories = [index for index, role in enumerate(roles) if role == "category"]
            columns = transform.get_source_columns(self._store.layout.source_columns, categories)
            membership = sparse.eye_array(len(roles)).tocsr()[columns]
        background = transform.apply_columnwise(self._background)
        metric = resolve_metric(transform.metric, {}, background)
        attributor = DistanceAttributor(metric, membership, transform.projection)
        row_count = background.shape[0]
        distance_sums = [
            attributor.compute_distances(background[[index]], background).sum()
            for index in range(min(row_count, BACKGROUND_QUERY_COUNT))
        ]
        mean_distance = float(np.mean(distance_sums)) / (row_count - 1)
        return _TransformSpace(attributor, background, mean_distance or 1.0)

    # Explanations

    def explain_queries(self, X: Any) -> list[Explanation]:
        return self._explain(self._model.encode_rows(X), None)

    def explain_training_rows(self, ids: Ints) -> list[Explanation]:
        row_indices = self._store.find_row_indices(ids)
        return self._explain(self._store.rows.take(row_indices), row_indices)

    def _explain(self, rows: EncodedRows, row_indices: Ints | None) -> list[Explanation]:
        batches = self._ensemble.map_batches(self._explain_batch, rows, row_indices)
        return [explanation for batch in batches for explanation in batch]

    @cached_property
    def _prior(self) -> Floats:
        prior = self._store.prior
        return prior[self._model.labels.codes] if self._model.labels else prior

    def _attribute_distances(
        self,
        query: EncodedRows,
        rows: EncodedRows,
        weighted_transforms: Sequence[tuple[float, FeatureTransform]],
    ) -> _Attribution:
        """Average the transforms' distances and contributions, by their weights in the estimate."""
        encoder = self._model.encoder
        kilometers = _compute_kilometers(encoder, query, rows) if encoder else {}
        features = find_nonzero_features(query.features, rows.features)
        if encoder:
            columns = _get_column_names(encoder)
            if kilometers and len(columns) == 1:
                (distances,) = kilometers.values()
                (typical,) = _compute_kilometers(encoder, query, self._background).values()
                typical = np.nan_to_num(typical).mean(keepdims=True)
                return _Attribution(
                    distances, distances[:, None], typical, columns, "km", kilometers
                )
        else:
            columns = get_feature_names(None, np.asarray(features))
        terms = []
        difference_terms = []
        for weight, transform in weighted_transforms:
            attributor, background, mean_distance = self._get_space(transform)
            scale = weight / mean_distance
            query_vector = transform.apply_columnwise(query)
            vectors = transform.apply_columnwise(rows)
            distances = scale * attributor.compute_distances(query_vector, vectors)
            contributions = attributor.attribute_distances(
                query_vector, vectors, distances, features
            )
            typical = attributor.compute_mean_contributions(query_vector, background, features)
            terms.append((distances, contributions, scale * typical))
            if encoder:
                baseline = attributor.compute_column_differences(query_vector, background)
                baseline = baseline.mean(axis=0)
                stacked = [baseline, attributor.compute_column_differences(query_vector, vectors)]
                difference_terms.append(weight / (baseline.sum() or 1) * np.vstack(stacked))
        distances, contributions, typical = (
            np.sum(arrays, axis=0) for arrays in zip(*terms, strict=True)
        )
        differences = None
        if encoder:
            total = np.sum(difference_terms, axis=0)
            differences = ColumnDifferences(total[1:], total[0])
        return _Attribution(
            distances, contributions, typical, columns, "typical", kilometers, differences
        )

    def _split_estimate(
        self, votes: Floats, row_indices: Ints, output: EnsembleOutput, query_index: int
    ) -> tuple[Floats, float, Floats]:
        """Return one query's calibrated row weights, and the weight and values of its prior."""
        store = self._store
        labels = self._model.labels
        prior_weight = float(output.prior_weights[query_index])
        if not (labels and self._ensemble.calibration):
            return votes * (1 - prior_weight), prior_weight, self._prior
        estimate = output.estimates[query_index]
        codes = store.targets[row_indices]
        class_votes = np.bincount(codes, votes, len(estimate))
        prior = store.prior
        # Slight smoothing only lends probability to the other classes. Leaving the predicted class
        # out of it keeps that class's probability equal to the weight of its rows.
        best_code = estimate.argmax()
        is_slight = (
            prior_weight < _MAX_MERGED_PRIOR_WEIGHT and not output.missing_weights[query_index]
        )
        if is_slight and class_votes[best_code] and prior[best_code] < 1:
            prior_weight *= float(1 - prior[best_code])
            prior = np.where(np.arange(len(prior)) == best_code, 0, prior / (1 - prior[best_code]))
        masses = np.maximum(estimate - prior_weight * prior, 0)
        weights = votes / np.where(class_votes > 0, class_votes, 1)[codes] * masses[codes]
        return weights, prior_weight, prior[labels.codes]

    def _explain_batch(self, batch: QueryBatch) -> list[Explanation]:
        model = self._model
        store = self._store
        outputs = list(self._ensemble.query_members(batch))
        combined = self._ensemble.combine_outputs(batch.rows, outputs)
        answers = model.build_answers(batch.rows, combined)
        merged_weights = _merge_weights(outputs, (len(batch.rows.unknown), len(store.targets)))
        member_weights = [
            (np.sum([vote.fractions for vote in output.votes], axis=0), output.member.transform)
            for output in outputs
        ]
        adjustments = _compute_linear_adjustments(outputs, store.targets)
        explanations = []
        for query_index in range(len(batch.rows.unknown)):
            entries = slice(*merged_weights.indptr[query_index : query_index + 2])
            row_indices = merged_weights.indices[entries]
            weights, prior_weight, prior = self._split_estimate(
                merged_weights.data[entries], row_indices, combined, query_index
            )
            order = np.argsort(-np.abs(weights), kind="stable")
            row_indices = row_indices[order]
            weighted_transforms = [
                (fractions[query_index], transform)
                for fractions, transform in member_weights
                if fractions[query_index]
            ]
            query = batch.rows.take(np.array([query_index]))
            neighbor_rows = store.rows.take(row_indices)
            attribution = self._attribute_distances(query, neighbor_rows, weighted_transforms)
            probabilities = answers.probabilities
            explanation = Explanation(
                prediction=answers.predictions[query_index],
                ids=store.ids[row_indices],
                distances=attribution.distances,
                weights=weights[order],
                targets=model.decode_targets(store.targets[row_indices]),
                columns=attribution.columns,
                contributions=attribution.contributions,
                typical=attribution.typical,
                classes=model.classes,
                probabilities=None if probabilities is None else probabilities[query_index],
                prior_weight=prior_weight,
                prior=prior,
                unit=attribution.unit,
                kilometres=attribution.kilometers,
                unusual=bool(answers.unusual[query_index]),
                linear_adjustment=float(adjustments[query_index]),
                _differences=attribution.differences,
                shared_words=find_shared_words(self._ensemble.text_models, query, neighbor_rows),
            )
            explanations.append(_drop_neighbors(explanation) if prior_weight == 1 else explanation)
        return explanations

    # Audits

    def _predict_leave_one_out(
        self, ensemble: Ensemble, y: Array, index_by_row: Ints, batch: QueryBatch
    ) -> LeaveOneOutPredictions:
        labels = self._model.labels
        outputs = list(ensemble.query_members(batch, SPREAD_NEIGHBOR_COUNT))
        combined = ensemble.combine_outputs(batch.rows, outputs, with_spreads=not labels)
        main_member = _get_main_member(ensemble)
        main_output = next(output for output in outputs if output.member is main_member)
        nearest = list_neighbor_indices(main_output.neighbors, index_by_row)
        if outputs[0].is_fallback:
            uses_fallback = outputs[0].votes[0].fractions >= 0.5
            fallback_nearest = list_neighbor_indices(outputs[0].neighbors, index_by_row)
            nearest[uses_fallback] = fallback_nearest[uses_fallback]
        if not labels:
            values = combined.estimates[:, 0]
            return LeaveOneOutPredictions(values, nearest, spreads=combined.spreads)
        probabilities = (combined.estimates / self._store.class_weights)[:, labels.codes]
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        batch_y = y[index_by_row[batch.row_indices]]
        return LeaveOneOutPredictions.from_probabilities(probabilities, batch_y, nearest)

    def _predict_training_rows(self, dataset: Dataset, y: Array) -> LeaveOneOutPredictions:
        index_by_row = np.cumsum(self._store.live_mask) - 1
        batches = []
        index_lists = []
        for ensemble, indices in cross_fit_embeddings(self._ensemble, dataset):
            batches += ensemble.map_batches(
                partial(self._predict_leave_one_out, ensemble, y, index_by_row),
                dataset.rows.take(indices),
                self._store.live_indices[indices],
            )
            index_lists.append(indices)
        order = np.argsort(np.concatenate(index_lists))
        fields: Sequence[Array] = LeaveOneOutPredictions.concatenate(batches)
        return LeaveOneOutPredictions(*(field[order] if len(field) else field for field in fields))

    def _compute_column_stats(self, dataset: Dataset, selector: EnsembleSelector) -> ColumnStats:
        if not self._model.encoder:
            return NO_COLUMN_STATS
        members = self._ensemble.members
        spaces = [self._get_space(member.transform) for member in members]
        distance_fractions = np.dot(
            [member.weight for member in members],
            [space.attributor.compute_distance_fractions(space.background) for space in spaces],
        )
        names = _get_column_names(self._model.encoder)
        importance, is_informative = selector.compute_feature_importance()
        leaks = find_leaks(dataset)
        return ColumnStats(names, importance, is_informative, distance_fractions, leaks)

    def collect_audit_data(self) -> AuditData:
        model = self._model
        store = self._store
        dataset = store.to_dataset()
        check_row_count(len(dataset))
        rows = dataset.rows
        y = model.labels.get_class_indices(dataset.targets) if model.labels else dataset.targets
        main_member = _get_main_member(self._ensemble)
        transform = main_member.transform

        # The main transform is fitted again without the validation rows, to avoid optimistic bias.
        selector = EnsembleSelector(dataset)
        candidates = list_candidates(dataset, model.tuning.metric)
        candidate = next(
            (item for item in candidates if item.name == transform.name), candidates[0]
        )
        columns = self._compute_column_stats(dataset, selector)
        validation_indices, validation_neighbors = selector.find_validation_neighbors(candidate)
        sample = rows.take(sample_indices(np.arange(len(dataset)), MAX_SAMPLE_VECTORS))
        return AuditData(
            ids=store.ids[store.live_mask],
            classes=model.classes,
            y=y,
            row_hashes=hash_rows([rows.features, rows.levels, rows.unknown, *rows.text_hashes], 0),
            leave_one_out=self._predict_training_rows(dataset, y),
            k=max(main_member.vote_weights, key=main_member.vote_weights.__getitem__).k,
            validation_indices=validation_indices,
            validation_neighbors=validation_neighbors,
            sample_vectors=transform.apply(sample),
            metric=transform.metric,
            columns=columns,
            is_tuned=True,
        )


def _drop_neighbors(explanation: Explanation) -> Explanation:
    """Return the explanation of a query whose values are all missing, so that no row has weight."""
    return replace(
        explanation,
        ids=explanation.ids[:0],
        distances=explanation.distances[:0],
        weights=explanation.weights[:0],
        targets=explanation.targets[:0],
        contributions=explanation.contributions[:0],
        kilometres={},
        shared_words=None if explanation.shared_words is None else [],
        linear_adjustment=0.0,
        _differences=None,
    )
