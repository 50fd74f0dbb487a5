"""The worker side of prediction: build target payloads, and aggregate merged neighbors.

A merged result has one payload row per neighbor. That payload serves as the target store of
`nearkin.prediction`, with the neighbors renumbered to index it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.metrics import accuracy_score

from nearkin.distributed.blocks import Block
from nearkin.distributed.shard import Payload, ShardResult, locate_errors
from nearkin.estimators.targets import encode_targets, validate_targets
from nearkin.indexes.execution.batched_search import CachedSearch
from nearkin.prediction.labels import Labels
from nearkin.prediction.predict import (
    FeatureSource,
    predict_labels,
    predict_probabilities,
    predict_values,
)
from nearkin.prediction.scoring import RegressionMoments
from nearkin.prediction.targets import FixedWeights, LabelStore, ValueStore, compute_class_factors
from nearkin.prediction.weights import VoteParams
from nearkin.utils.arrays import EMPTY_INTS, Array, Floats
from nearkin.utils.sample_weights import (
    UNIT_WEIGHTS,
    ClassWeight,
    compute_balancing_factors,
    validate_row_weights,
)


def _encode_block(y: Block) -> list[Labels]:
    return encode_targets(validate_targets(None, y, y.shape[0]), is_complete=False)


def count_classes(y: Block) -> list[Labels]:
    """Return each output's classes and class counts, without the per-row codes."""
    return [labels._replace(codes=EMPTY_INTS) for labels in _encode_block(y)]


def merge_class_counts(block_labels: Sequence[Labels]) -> Labels:
    """Combine one output's results of `count_classes`."""
    block_classes = np.concatenate([labels.classes for labels in block_labels])
    block_counts = np.concatenate([labels.counts for labels in block_labels])
    (merged,) = encode_targets(block_classes, is_complete=False)
    counts = np.bincount(merged.codes, block_counts).astype(np.int64)
    return Labels(merged.classes, EMPTY_INTS, counts)


def build_label_payload(
    global_outputs: Sequence[Labels],
    class_weight: ClassWeight,
    row_count: int,
    y: Block,
    sample_weight: Block | None = None,
) -> Payload:
    outputs = [
        labels._replace(codes=np.searchsorted(labels.classes, local.classes)[local.codes])
        for labels, local in zip(global_outputs, _encode_block(y), strict=True)
    ]
    payload: Payload = {"codes": np.column_stack([labels.codes for labels in outputs])}
    if class_weight == "balanced":
        factors_by_output = [
            compute_balancing_factors(labels.counts, float(labels.counts.sum()))[labels.codes]
            for labels in outputs
        ]
        payload["weights"] = np.prod(factors_by_output, axis=0)
    elif class_weight is not None or sample_weight is not None:
        class_factors = compute_class_factors(class_weight, outputs)
        payload["weights"] = validate_row_weights(row_count, sample_weight, class_factors)
    return payload


def _validate_values(y: Block) -> Array:
    return validate_targets(None, y, y.shape[0], dtype=[np.float64, np.float32])


def has_float32_values(y: Block) -> bool:
    return bool(_validate_values(y).dtype == np.float32)


def build_value_payload(row_count: int, y: Block, sample_weight: Block | None = None) -> Payload:
    payload = {"values": np.array(_validate_values(y).reshape(row_count, -1), np.float64)}
    if sample_weight is not None:
        payload["weights"] = validate_row_weights(row_count, sample_weight)
    return payload


def _get_fixed_weights(result: ShardResult) -> FixedWeights:
    return FixedWeights(result.payload.get("weights", UNIT_WEIGHTS))


def _create_label_store(result: ShardResult, global_outputs: Sequence[Labels]) -> LabelStore:
    outputs = tuple(
        labels._replace(codes=np.ascontiguousarray(codes))
        for labels, codes in zip(global_outputs, result.payload["codes"].T, strict=True)
    )
    return LabelStore(outputs, fixed_weights=_get_fixed_weights(result))


def predict_batch_labels(
    result: ShardResult, params: VoteParams, global_outputs: Sequence[Labels]
) -> Array:
    search = CachedSearch(result.renumber_neighbors())
    targets = _create_label_store(result, global_outputs)
    with locate_errors(result.location):
        return predict_labels(search, params, targets, tie_break_ids=result.neighbors.ids)


def predict_batch_probabilities(
    result: ShardResult, params: VoteParams, global_outputs: Sequence[Labels]
) -> Floats | list[Floats]:
    search = CachedSearch(result.renumber_neighbors())
    with locate_errors(result.location):
        return predict_probabilities(search, params, _create_label_store(result, global_outputs))


def predict_batch_values(result: ShardResult, params: VoteParams, empty_store: ValueStore) -> Array:
    search = CachedSearch(result.renumber_neighbors())
    targets = replace(
        empty_store, values=result.payload["values"], fixed_weights=_get_fixed_weights(result)
    )
    features = None
    if result.queries is not None:
        features = FeatureSource(result.payload["rows"].__getitem__, result.queries.__getitem__)
    with locate_errors(result.location):
        return predict_values(search, params, targets, features=features)


def compute_block_accuracy(
    y_pred: Array, y_true: Block, sample_weight: Block | None = None
) -> tuple[float, float] | None:
    """Return the weight of the correct predictions and the total weight; None if that is 0."""
    weights = validate_row_weights(len(y_pred), sample_weight)
    if not weights.any():
        return None
    return accuracy_score(y_true, y_pred, normalize=False, sample_weight=weights), weights.sum()


def compute_block_moments(
    y_pred: Array, y_true: Block, sample_weight: Block | None = None
) -> RegressionMoments | None:
    """Return the statistics of R² for each output; None if the total weight is 0."""
    weights = validate_row_weights(len(y_pred), sample_weight)
    if not weights.any():
        return None
    values = _validate_values(y_true).astype(np.float64).reshape(len(y_pred), -1)
    return RegressionMoments.from_predictions(values.T, y_pred.reshape(values.shape).T, weights)
