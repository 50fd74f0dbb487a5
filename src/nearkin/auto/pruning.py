"""Erase from the encoder and the transforms the values that only removed rows had."""

from dataclasses import replace
from functools import partial

import numpy as np

from nearkin.auto.ensemble import Ensemble
from nearkin.auto.training_store import TrainingStore
from nearkin.auto.transforms import FeatureTransform
from nearkin.tables.encoding import INDICATOR, EncodedRows, FeatureEncoder, compute_median
from nearkin.utils.arrays import Ints
from nearkin.utils.parallel import split_range

_SCAN_BATCH_SIZE = 4096


def prune_levels(ensemble: Ensemble, encoder: FeatureEncoder) -> tuple[Ensemble, FeatureEncoder]:
    """Erase the names and embeddings of the category levels that no live row has."""
    column_encoders = list(encoder.column_encoders)
    level_sizes = iter(ensemble.store.level_sizes)
    embedding_index = 0
    for column_index, column in enumerate(column_encoders):
        if column.role != "category":
            continue
        sizes = next(level_sizes)
        is_unused = np.ones(len(column.levels), np.bool_)
        is_unused[: len(sizes)] = sizes == 0
        if np.count_nonzero(is_unused) > column.levels.count(None):
            column_encoders[column_index] = column.drop_levels(is_unused)
            if column.is_high_cardinality:
                clear_levels = partial(
                    FeatureTransform.clear_levels,
                    embedding_index=embedding_index,
                    level_mask=is_unused[: column.fitted_level_count],
                )
                ensemble = ensemble.map_transforms(clear_levels)
        embedding_index += column.is_high_cardinality
    return ensemble, replace(encoder, column_encoders=column_encoders)


def prune_terms(ensemble: Ensemble) -> Ensemble:
    """Erase the terms and the scores of the texts that no live row has."""
    store = ensemble.store
    return ensemble.with_text_models(
        model.restrict_to_texts(column, store.live_mask)
        for model, column in zip(ensemble.text_models, store.texts, strict=True)
    )


def _has_live_value(
    store: TrainingStore, column_index: int, feature_index: int, value: float
) -> bool:
    """Whether a live row has this feature value without imputation. Stops at the first match."""
    values = store.rows.features[:, feature_index]
    is_missing = store.unknown[:, column_index]
    return any(
        ((values[batch] == value) & store.live_mask[batch] & ~is_missing[batch]).any()
        for batch in split_range(len(values), _SCAN_BATCH_SIZE)
    )


def _refit_fill(
    ensemble: Ensemble, encoder: FeatureEncoder, column_index: int, feature_indices: Ints
) -> tuple[Ensemble, FeatureEncoder]:
    store = ensemble.store
    scaler = ensemble.scaler
    assert scaler
    is_known = store.live_mask & ~store.unknown[:, column_index]
    is_cleared = np.zeros(len(scaler.scale), np.bool_)
    if is_known.any():
        fill = compute_median(
            store.rows.features[np.ix_(np.flatnonzero(is_known), feature_indices)]
        )
        # The center of a constant feature is its value.
        is_cleared[feature_indices] = np.isinf(scaler.scale[feature_indices])
    else:
        fill = np.zeros(len(feature_indices))
        is_cleared[feature_indices] = True
    column_encoders = list(encoder.column_encoders)
    column_encoders[column_index] = replace(column_encoders[column_index], fill=fill)
    ensemble = ensemble.with_features(
        store.with_fill(column_index, feature_indices, fill), scaler.clear_features(is_cleared)
    )
    return ensemble, replace(encoder, column_encoders=column_encoders)


def prune_fills(
    ensemble: Ensemble, encoder: FeatureEncoder, removed_rows: EncodedRows | None = None
) -> tuple[Ensemble, FeatureEncoder]:
    """Replace each imputation value that is a copy of a value that only removed rows had.

    A column with no value left loses all its statistics, which may come from very few rows.
    """
    store = ensemble.store
    kinds, source_columns, _ = store.layout
    value_indices = np.flatnonzero(kinds != INDICATOR)
    column_indices, first_positions = np.unique(source_columns[value_indices], return_index=True)
    for column_index, first_feature in zip(
        column_indices.tolist(), value_indices[first_positions].tolist(), strict=True
    ):
        fill = encoder.column_encoders[column_index].fill
        if store.unknown_counts[column_index] == store.live_count:
            is_stale = bool(fill.any())
        elif removed_rows is not None:
            is_known = ~removed_rows.unknown[:, column_index]
            was_removed = fill[0] in removed_rows.features[is_known, first_feature]
            is_stale = was_removed and not _has_live_value(
                store, column_index, first_feature, fill[0]
            )
        else:
            is_stale = False
        if is_stale:
            feature_indices = first_feature + np.arange(len(fill))
            ensemble, encoder = _refit_fill(ensemble, encoder, column_index, feature_indices)
    return ensemble, encoder
