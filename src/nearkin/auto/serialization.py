"""Convert an automatic model to and from its state. The keys are part of the model file format."""

from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nearkin.auto.calibration import Calibration, ProbabilityCalibration, ValueCalibration
from nearkin.auto.class_map import ClassMap, is_valid_class_weight
from nearkin.auto.dataset import Dataset, FeatureLayout
from nearkin.auto.embedding import Embedding
from nearkin.auto.embedding_network import NetworkEmbedding
from nearkin.auto.embedding_trees import TreeEmbedding
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.evaluation import HeldOutPredictions
from nearkin.auto.members import EnsembleMember
from nearkin.auto.selection import METRICS, TuningConfig
from nearkin.auto.text_model import TextModel
from nearkin.auto.training_store import TrainingStore
from nearkin.auto.transforms import SCALING_METHODS, FeatureTransform, Scaler
from nearkin.prediction.weights import WEIGHT_KERNELS, VoteParams
from nearkin.tables.columns import ColumnName
from nearkin.tables.encoding import NUMBER, ColumnEncoder, EncodedRows, FeatureEncoder
from nearkin.tables.text_column import TextColumn
from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.state import FINITE_RANGE, StateDict, check_state, get_checked_array
from nearkin.utils.validation import is_integer

_EMBEDDING_CLASSES: dict[str, type[Embedding]] = {
    "network": NetworkEmbedding,
    "trees": TreeEmbedding,
}
_MAX_CODE_COUNT = 2**24  # includes the codes of removed classes


class ModelComponents(NamedTuple):
    """The persistent fields of an `AutoModel`."""

    ensemble: Ensemble
    encoder: FeatureEncoder | None
    roles: dict[ColumnName, str]
    labels: ClassMap | None
    tuning: TuningConfig
    held_out: HeldOutPredictions | None = None


def _serialize_rows(store: TrainingStore) -> StateDict:
    dataset = store.to_dataset()
    return {
        "ids": store.ids[store.live_mask],
        "features": dataset.rows.features,
        "unknown": dataset.rows.unknown,
        "levels": dataset.rows.levels,
        "texts": [column.get_state() for column in dataset.rows.texts],
        "targets": dataset.targets,
        "groups": dataset.groups,
        "times": dataset.times,
    }


def _serialize_classes(labels: ClassMap, ensemble: Ensemble) -> StateDict:
    return {
        "labels": labels.classes,
        "codes": labels.codes,
        "code_count": ensemble.store.class_count,
        "tuned_code_count": ensemble.tuned_class_count,
        "class_weight": labels.class_weight,
    }


def _serialize_scaler(scaler: Scaler) -> StateDict:
    return {
        "centre": scaler.center,
        "scale": scaler.scale,
        "knots": scaler.knots,
        "ranks": scaler.ranks,
    }


def _serialize_member(member: EnsembleMember) -> StateDict:
    transform = member.transform
    return {
        "view": transform.name,
        "metric": transform.metric,
        "scaling": transform.scaling if transform.scaler else None,
        "level_coordinates": list(transform.level_embeddings),
        # One key for both, so that a version without embeddings rejects the file.
        "transform": transform.embedding.get_state()
        if transform.embedding
        else transform.coefficients,
        "ngrams": transform.has_ngrams,
        "unusual_distance": member.outlier_distance,
        "votes": [
            {"k": vote.k, "kernel": vote.kernel, "ridge": vote.ridge, "share": weight}
            for vote, weight in member.vote_weights.items()
        ],
    }


def _serialize_calibration(calibration: Calibration) -> StateDict:
    if isinstance(calibration, ValueCalibration):
        return {"interval_bin_count": calibration.interval_bin_count}
    return {
        "vote_exponent": calibration.vote_exponent,
        "prior_exponent": calibration.prior_exponent,
        "prior_strength": calibration.prior_strength,
    }


def _serialize_held_out(held_out: HeldOutPredictions) -> StateDict:
    return {
        "ids": held_out.ids,
        "truth": held_out.targets,
        "answers": held_out.estimates,
        "spreads": held_out.spreads,
    }


def serialize_components(components: ModelComponents) -> StateDict:
    ensemble, encoder, roles, labels, tuning, held_out = components
    calibration = ensemble.calibration
    return {
        "roles": dict(roles),
        "fields": [column.get_state() for column in encoder.column_encoders] if encoder else None,
        "rows": _serialize_rows(ensemble.store),
        "next_id": ensemble.store.next_id,
        "classes": _serialize_classes(labels, ensemble) if labels else None,
        "scaling": _serialize_scaler(ensemble.scaler) if ensemble.scaler else None,
        "text_models": [model.get_state() for model in ensemble.text_models],
        "members": [_serialize_member(member) for member in ensemble.members],
        "relevance": ensemble.feature_importance,
        "calibration": _serialize_calibration(calibration) if calibration else None,
        "tuning": {
            "n_neighbors": tuning.n_neighbors,
            "metric": tuning.metric,
            "time_budget": tuning.time_budget,
        },
        "held_out": _serialize_held_out(held_out) if held_out else None,
    }


def _read_floats(state: StateDict, key: str, *shape: int | None) -> Floats:
    """Return a copy of a finite array."""
    return np.array(get_checked_array(state, key, np.float64, shape, FINITE_RANGE))


def _read_integers(state: StateDict, key: str, length: int | None, stop: int) -> Ints:
    """Return a copy of a vector with values in `range(stop)`."""
    return np.array(get_checked_array(state, key, np.int64, (length,), (0, stop - 1)))


def _read_sparse_matrix(state: StateDict, key: str, row_count: int) -> sparse.csr_array:
    matrix = sparse.csr_array(state[key], dtype=np.float64, copy=True)
    matrix.check_format()
    check_state(matrix.shape[0] == row_count, f"{key} has the wrong shape")
    check_state(np.isfinite(matrix.data).all(), f"{key} is not finite")
    return matrix


def _read_targets(state: StateDict, key: str, row_count: int, labels: ClassMap | None) -> Array:
    if not labels:
        return _read_floats(state, key, row_count)
    codes = _read_integers(state, key, row_count, _MAX_CODE_COUNT)
    check_state(np.isin(codes, labels.codes).all(), f"{key} has a code that belongs to no class")
    return codes


def _read_class_map(state: StateDict) -> ClassMap:
    code_count = state["code_count"]
    tuned_code_count = state["tuned_code_count"]
    check_state(
        is_integer(code_count)
        and is_integer(tuned_code_count)
        and 0 < tuned_code_count <= code_count <= _MAX_CODE_COUNT,
        "code_count or tuned_code_count is invalid",
    )
    classes = np.array(state["labels"])
    codes = _read_integers(state, "codes", None, code_count)
    check_state(classes.shape == np.unique(codes).shape == codes.shape, "classes and codes differ")
    check_state((classes[:-1] < classes[1:]).all(), "the classes are not sorted")
    class_weight = state["class_weight"]
    check_state(is_valid_class_weight(class_weight), "class_weight is invalid")
    return ClassMap(classes, codes, class_weight)


def _read_encoder(state: StateDict, roles: dict[ColumnName, str]) -> FeatureEncoder | None:
    if state["fields"] is None:
        return None
    column_encoders = [ColumnEncoder.from_state(column) for column in state["fields"]]
    names = {name for column in column_encoders for name in column.names}
    check_state(names and names <= set(roles), "a column has no role")
    return FeatureEncoder(column_encoders, list(roles))


def _read_encoded_rows(
    state: StateDict, row_count: int, encoder: FeatureEncoder | None
) -> EncodedRows:
    column_count = len(encoder.column_encoders) if encoder else 1
    level_counts = [len(column.levels) for column in encoder.category_encoders] if encoder else []
    unknown = get_checked_array(state, "unknown", np.bool_, (row_count, column_count))
    levels_shape = (row_count, len(level_counts))
    levels = get_checked_array(state, "levels", np.int64, levels_shape, (-2, np.inf))
    check_state((levels < level_counts).all(), "a level has no name")
    if encoder:
        shape = (row_count, len(encoder.get_feature_layout()[0]))
        features = get_checked_array(state, "features", np.float64, shape, FINITE_RANGE)
        texts = tuple(
            TextColumn.from_state(column, index, row_count)
            for column, index in zip(
                state.get("texts", []), encoder.text_column_indices, strict=True
            )
        )
        return EncodedRows(features, encoder.select_fitted_codes(levels), unknown, levels, texts)
    check_state(sparse.issparse(state["features"]), "dense features have no columns")
    matrix = _read_sparse_matrix(state, "features", row_count)
    return EncodedRows(matrix, levels, unknown, levels)


def _read_store(
    state: StateDict, encoder: FeatureEncoder | None, labels: ClassMap | None
) -> TrainingStore:
    next_id = state["next_id"]
    check_state(is_integer(next_id) and next_id < 2**62, "next_id is invalid")
    rows = state["rows"]
    ids = _read_integers(rows, "ids", None, next_id)
    row_count = len(ids)
    check_state(row_count >= 2 and np.diff(np.sort(ids)).all(), "the ids are not distinct")
    groups, times = (
        None if rows[key] is None else _read_integers(rows, key, row_count, next_id)
        for key in ("groups", "times")
    )
    dataset = Dataset(
        rows=_read_encoded_rows(rows, row_count, encoder),
        layout=FeatureLayout.from_encoder(encoder),
        targets=_read_targets(rows, "targets", row_count, labels),
        class_count=state["classes"]["code_count"] if labels else 0,
        weights=np.ones(row_count),
        groups=groups,
        times=times,
    )
    return TrainingStore.from_dataset(dataset, ids, next_id)


def _read_scaler(state: StateDict, kinds: Ints) -> Scaler:
    numeric_indices = np.flatnonzero(kinds == NUMBER)
    center = _read_floats(state, "centre", len(kinds))
    scale = np.array(get_checked_array(state, "scale", np.float64, (len(kinds),), (5e-324, np.inf)))
    knots = _read_floats(state, "knots", len(numeric_indices), None)
    check_state(knots.shape[1] and (knots[:, :-1] <= knots[:, 1:]).all(), "knots is not sorted")
    return Scaler(numeric_indices, center, scale, knots, _read_floats(state, "ranks", *knots.shape))


def _read_transform(
    state: StateDict,
    scaler: Scaler | None,
    store: TrainingStore,
    text_models: tuple[TextModel, ...],
) -> FeatureTransform:
    check_state(state["metric"] in set(METRICS) - {"haversine"}, "a member has an unknown metric")
    transform = FeatureTransform(str(state["view"]), state["metric"])
    dimension_count = store.feature_count
    if scaler:
        scaling = state["scaling"]
        check_state(scaling in SCALING_METHODS, "a member has an unknown scaling")
        embeddings = tuple(
            _read_floats({"level_coordinates": array}, "level_coordinates", level_count + 2, None)
            for array, level_count in zip(
                state["level_coordinates"], store.layout.level_counts, strict=True
            )
        )
        transform = replace(transform, scaler=scaler, scaling=scaling, level_embeddings=embeddings)
        dimension_count = len(scaler.get_source_features(scaling))
        dimension_count += sum(embedding.shape[1] for embedding in embeddings)
    if text_models:
        transform = replace(transform, text_models=text_models, has_ngrams=bool(state["ngrams"]))
        dimension_count += sum(model.score_count for model in text_models)
    if state["transform"] is None:
        return transform
    if scaler and not state.get("ngrams") and isinstance(state["transform"], dict):
        kind = state["transform"]["kind"]
        check_state(kind in _EMBEDDING_CLASSES, "a member has an unknown kind of embedding")
        embedding = _EMBEDDING_CLASSES[kind].from_state(state["transform"], dimension_count)
        return replace(transform, embedding=embedding)
    if scaler and not transform.has_ngrams and np.ndim(state["transform"]) == 2:
        coefficients = _read_floats(state, "transform", dimension_count, None)
        check_state(coefficients.size, "a projection has no columns")
    else:
        coefficients = _read_floats(state, "transform", dimension_count)
        check_state(coefficients.any(), "a member's column weights are all zero")
    return replace(transform, coefficients=coefficients)


def _read_member(
    state: StateDict,
    scaler: Scaler | None,
    store: TrainingStore,
    text_models: tuple[TextModel, ...],
) -> EnsembleMember:
    allows_linear = scaler is not None and not store.class_count and not state.get("ngrams")
    vote_weights = {}
    for vote in state["votes"]:
        k = vote["k"]
        ridge = float(vote["ridge"])
        check_state(is_integer(k) and 0 < k < 2**31, "a vote has an invalid k")
        check_state(vote["kernel"] in WEIGHT_KERNELS, "a vote has an unknown kernel")
        is_linear = allows_linear and 0 < ridge < np.inf
        check_state(is_linear or ridge == 0, "a vote has an invalid ridge")
        check_state(vote["share"] > 0, "a vote's share is not positive")
        params = VoteParams(k, vote["kernel"], aggregate="linear" if ridge else "mean", ridge=ridge)
        vote_weights[params] = float(vote["share"])
    check_state(vote_weights, "a member has no votes")
    transform = _read_transform(state, scaler, store, text_models)
    return EnsembleMember(transform, vote_weights, float(state["unusual_distance"]))


def _read_calibration(state: StateDict, labels: ClassMap | None) -> Calibration:
    if not labels:
        bin_count = state["interval_bin_count"]
        check_state(is_integer(bin_count) and bin_count > 0, "interval_bin_count is invalid")
        return ValueCalibration(bin_count)
    calibration = ProbabilityCalibration(
        float(state["vote_exponent"]),
        float(state["prior_exponent"]),
        float(state["prior_strength"]),
    )
    check_state(calibration.is_valid(), "the calibration is out of range")
    return calibration


def _read_held_out(
    state: StateDict, store: TrainingStore, labels: ClassMap | None
) -> HeldOutPredictions:
    ids = _read_integers(state, "ids", None, store.next_id)
    check_state(len(ids), "held_out has no rows")
    if labels and sparse.issparse(state["answers"]):
        estimates = _read_sparse_matrix(state, "answers", len(ids))
        check_state(estimates.shape[1] == store.class_count, "answers has the wrong shape")
    else:
        estimates = _read_floats(state, "answers", len(ids), store.class_count or 1)
    return HeldOutPredictions(
        ids,
        _read_targets(state, "truth", len(ids), labels),
        estimates,
        _read_floats(state, "spreads", len(ids)),
    )


def _read_tuning(state: StateDict) -> TuningConfig:
    k = state["n_neighbors"]
    check_state(k is None or (is_integer(k) and k > 0), "n_neighbors is invalid")
    check_state(state["metric"] in (None, *METRICS), "the fixed metric is unknown")
    check_state(isinstance(state["time_budget"], Real | None), "time_budget is not a number")
    return TuningConfig(k, state["metric"], state["time_budget"])


def deserialize_components(state: StateDict) -> ModelComponents:
    """Invert `serialize_components`, checking everything that a kernel would trust."""
    roles = dict(state["roles"])
    encoder = _read_encoder(state, roles)
    labels = None if state["classes"] is None else _read_class_map(state["classes"])
    store = _read_store(state, encoder, labels)
    scaler = _read_scaler(state["scaling"], store.layout.kinds) if encoder else None
    text_models = tuple(
        TextModel.from_state(model, column.column_index)
        for model, column in zip(state.get("text_models", []), store.texts, strict=True)
    )
    members = [_read_member(member, scaler, store, text_models) for member in state["members"]]
    total_weight = sum(member.weight for member in members)
    check_state(np.isclose(total_weight, 1), "the votes' shares do not sum to 1")
    importance = get_checked_array(state, "relevance", np.float64, store.unknown.shape[1:], (0, 1))
    ensemble = Ensemble.create(store, scaler, members, np.array(importance))
    if labels:
        ensemble = replace(ensemble, tuned_class_count=state["classes"]["tuned_code_count"])
    if state.get("calibration"):
        ensemble = replace(ensemble, calibration=_read_calibration(state["calibration"], labels))
    held_out = _read_held_out(state["held_out"], store, labels) if state["held_out"] else None
    return ModelComponents(
        ensemble, encoder, roles, labels, _read_tuning(state["tuning"]), held_out
    )
