"""The feature scalings that a grid can name."""

from typing import Literal

import numpy as np
from scipy import sparse
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)

from nearkin.kernels.widening import copy_to_float64
from nearkin.utils.arrays import COMPACT_DTYPES, Rows
from nearkin.utils.state import StateDict, check_state

type Scaling = Literal["none", "standard", "minmax", "robust", "rank"] | None
type Scaler = MaxAbsScaler | MinMaxScaler | QuantileTransformer | RobustScaler | StandardScaler

SCALINGS = ("none", "standard", "minmax", "robust", "rank")
FITTED_ATTRIBUTES = {
    MaxAbsScaler: ("max_abs_", "scale_"),
    MinMaxScaler: ("data_max_", "data_min_", "data_range_", "min_", "scale_"),
    QuantileTransformer: ("quantiles_", "references_"),
    RobustScaler: ("center_", "scale_"),
    StandardScaler: ("mean_", "scale_", "var_"),
}
_MAX_QUANTILES = 1000


def create_scaler(scaling: Scaling, rows: Rows) -> Scaler | None:
    """Return an unfitted scaler. Sparse rows are not centered, which would make them dense."""
    is_dense = not sparse.issparse(rows)
    match scaling:
        case "standard":
            return StandardScaler(with_mean=is_dense)
        case "minmax":
            return MinMaxScaler() if is_dense else MaxAbsScaler()
        case "robust":
            return RobustScaler(with_centering=is_dense)
        case "rank":
            quantile_count = min(_MAX_QUANTILES, rows.shape[0])
            return QuantileTransformer(n_quantiles=quantile_count, subsample=None)
    return None


def widen_compact_rows(rows: Rows) -> Rows:
    """Return a scaler's input. Scalers compute in float16 if given it, which overflows."""
    if isinstance(rows, np.ndarray) and np.dtype(rows.dtype.type) in COMPACT_DTYPES:
        return copy_to_float64(rows)
    return rows


def serialize_scaler(scaler: Scaler) -> StateDict:
    """Return the fitted attributes, under scikit-learn's public names."""
    return {name: getattr(scaler, name) for name in FITTED_ATTRIBUTES[type(scaler)]}


def deserialize_scaler(
    scaling: Scaling, state: StateDict, feature_count: int, is_sparse: bool
) -> Scaler | None:
    scaler = create_scaler(scaling, sparse.csr_array((1, 1)) if is_sparse else np.empty((1, 1)))
    if scaler is None:
        check_state(scaling in (None, "none"), "the scaling is unknown")
        return None
    shapes: dict[str, tuple[int, ...]] = {}
    if isinstance(scaler, QuantileTransformer):
        quantile_count = len(state["references_"])
        scaler.n_quantiles = scaler.n_quantiles_ = quantile_count
        shapes = {"references_": (quantile_count,), "quantiles_": (quantile_count, feature_count)}
    for name in FITTED_ATTRIBUTES[type(scaler)]:
        value = state[name]
        if not (name == "center_" and is_sparse):  # which is None
            is_valid = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size
            has_shape = is_valid and value.shape == shapes.get(name, (feature_count,))
            check_state(has_shape, f"{name} does not match the scaler")
            value = np.array(value)  # a mapped file may change, and only the index detects that
        setattr(scaler, name, value)
    scaler.n_features_in_ = feature_count
    return scaler
