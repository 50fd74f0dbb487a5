"""Removal of deleted rows' values from a fitted scaler.

Quantiles, medians, minima and maxima are values of single training rows; here they are all called
knots. When the last fitted row with a knot's value is removed, the knot is replaced by a nearby
value, and the indexed rows are rescaled to match. Means and variances stay as they are.
"""

import copy

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, QuantileTransformer, RobustScaler

from nearkin.indexes import Index
from nearkin.model_selection.scaling import FITTED_ATTRIBUTES, Scaler
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows
from nearkin.utils.parallel import split_range

_TOLERANCE = 1e-6  # in scaled units, which may have been rounded to float32
_CHUNK_ROWS = 4096
_GRID_STEP = 2.0**-6  # as a fraction of the feature's scale


def _get_knots(scaler: Scaler) -> Array | None:
    """Return the knots, with shape (n_knots, n_features), or None if the scaler has none."""
    if isinstance(scaler, QuantileTransformer):
        return scaler.quantiles_
    if isinstance(scaler, MinMaxScaler):
        return np.stack([scaler.data_min_, scaler.data_max_])
    if isinstance(scaler, MaxAbsScaler):
        return np.stack([-scaler.max_abs_, scaler.max_abs_])
    if isinstance(scaler, RobustScaler) and scaler.center_ is not None:
        return scaler.center_[None]
    return None


def _split_columns(rows: Rows) -> list[Array]:
    """Return each feature's stored values; as views, if `rows` is dense or in CSC format."""
    if isinstance(rows, np.ndarray):
        return list(rows.T)
    columns = rows.tocsc()
    return np.split(columns.data, columns.indptr[1:-1])


def _is_near_any(values: Array, references: Array) -> Bools:
    references = np.sort(references[~np.isnan(references)])
    starts = np.searchsorted(references, values - _TOLERANCE)
    return starts < np.searchsorted(references, values + _TOLERANCE, side="right")


def _find_orphaned_values(
    scaled_knots: Array, removed_rows: Rows, index: Index, fitted_ids: Ints
) -> dict[int, Array]:
    """Return, by feature, the removed values that are knots and that no row of `fitted_ids` has."""
    values_by_feature = {}
    for feature, column in enumerate(_split_columns(removed_rows)):
        if len(column) and (is_knot := _is_near_any(column, scaled_knots[:, feature])).any():
            values_by_feature[feature] = column[is_knot]
    for chunk in split_range(len(fitted_ids), _CHUNK_ROWS) if len(fitted_ids) else []:
        if not values_by_feature:
            break
        columns = _split_columns(index.rows_of(fitted_ids[chunk]))
        values_by_feature = {
            feature: remaining
            for feature, values in values_by_feature.items()
            if len(remaining := np.setdiff1d(values, columns[feature]))
        }
    return values_by_feature


def interpolate_knots(knots: Floats, is_orphaned: Bools) -> Floats:
    """Return sorted `knots` with each orphaned value replaced by the mean of the adjacent values.

    The first and last values are extrapolated, so the range never collapses.
    """
    # Rounding can leave copies of one value a few ulps apart.
    is_first_copy = np.append(True, ~np.isclose(knots[1:], knots[:-1], rtol=1e-13, atol=0))
    value_indices = np.cumsum(is_first_copy) - 1
    values = knots[is_first_copy]
    is_replaced = np.bincount(value_indices, is_orphaned) > 0
    if len(values) > 2:
        interior = values[:-2] / 2 + values[2:] / 2
        replacements = np.r_[2 * values[1] - values[2], interior, 2 * values[-2] - values[-3]]
    else:  # too few values to show a scale, so use unit steps from a remaining value or from 0
        replacements = np.arange(len(values), dtype=np.float64)
        replacements += (values - replacements)[~is_replaced].sum()
    return np.sort(np.where(is_replaced[value_indices], replacements[value_indices], knots))


def _compute_grid_step(scale: float) -> float:
    """Return a power of two, so that the grid does not reveal `scale`."""
    return _GRID_STEP * 2 ** np.floor(np.log2(scale))


def _round_to_cell_center(value: float, step: float) -> float:
    return (np.floor(value / step) + 0.5) * step


def _replace_knots(scaler: Scaler, feature: int, is_orphaned: Bools) -> None:
    if isinstance(scaler, QuantileTransformer):
        quantiles = scaler.quantiles_[:, feature]
        quantiles[:] = interpolate_knots(quantiles, is_orphaned)
    elif isinstance(scaler, MinMaxScaler):
        bounds = np.array([scaler.data_min_[feature], scaler.data_max_[feature]])
        step = _compute_grid_step(1 / scaler.scale_[feature])
        bounds[is_orphaned] = [_round_to_cell_center(bound, step) for bound in bounds[is_orphaned]]
        refitted = MinMaxScaler().fit(bounds[:, None])
        for name in FITTED_ATTRIBUTES[MinMaxScaler]:
            getattr(scaler, name)[feature] = getattr(refitted, name)[0]
    elif isinstance(scaler, MaxAbsScaler):
        scale = scaler.scale_[feature]
        rounded_scale = _round_to_cell_center(scale, _compute_grid_step(scale))
        scaler.max_abs_[feature] = scaler.scale_[feature] = rounded_scale
    else:
        step = _GRID_STEP * scaler.scale_[feature]
        scaler.center_[feature] = _round_to_cell_center(scaler.center_[feature], step)


def _select_feature(scaler: Scaler, feature: int) -> Scaler:
    """Return a scaler of one column."""
    selected = copy.copy(scaler)
    for name in set(FITTED_ATTRIBUTES[type(scaler)]) - {"references_"}:
        setattr(selected, name, getattr(scaler, name)[..., [feature]])
    selected.n_features_in_ = 1
    return selected


def _rescale_index(index: Index, scaler: Scaler, new_scaler: Scaler, features: list[int]) -> Index:
    """Return an index with the same ids, whose `features` are scaled by `new_scaler`."""
    state = index.get_state()
    is_changed = False
    for segment in state["segments"]:
        rows = segment["rows"].astype(np.promote_types(segment["rows"].dtype, np.float32))
        rows = rows.tocsc() if sparse.issparse(rows) else rows
        columns = _split_columns(rows)
        for feature in features:
            if not len(column := columns[feature]):
                continue
            scaled = column[:, None].astype(np.float64)
            unscaled = _select_feature(scaler, feature).inverse_transform(scaled)
            rescaled = _select_feature(new_scaler, feature).transform(unscaled)[:, 0]
            is_moved = np.abs(rescaled - column) > _TOLERANCE
            column[is_moved] = rescaled[is_moved]
            is_changed |= bool(is_moved.any())
        segment["rows"] = rows.tocsr() if sparse.issparse(rows) else rows
    return type(index).from_state(state) if is_changed else index


def redact_scaler(
    scaler: Scaler, index: Index, removed_rows: Rows, fitted_row_count: int
) -> tuple[Scaler, Index]:
    """Return a scaler without the values of `removed_rows`, and an index to match it.

    The scaler was fitted on the ids below `fitted_row_count`. `removed_rows` are some of those,
    scaled, and `index` no longer has them. The arguments are not modified.
    """
    knots = _get_knots(scaler)
    if knots is None:
        return scaler, index
    scaled_knots = scaler.transform(knots)
    ids = index.ids
    fitted_ids = ids[: np.searchsorted(ids, fitted_row_count)]
    values_by_feature = _find_orphaned_values(scaled_knots, removed_rows, index, fitted_ids)
    if not values_by_feature:
        return scaler, index
    new_scaler = copy.deepcopy(scaler)
    for feature, values in values_by_feature.items():
        _replace_knots(new_scaler, feature, _is_near_any(scaled_knots[:, feature], values))
    return new_scaler, _rescale_index(index, scaler, new_scaler, list(values_by_feature))
