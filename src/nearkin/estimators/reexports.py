"""The names of `sklearn.neighbors` that involve no search, which are scikit-learn's own objects."""

from sklearn.neighbors import (
    VALID_METRICS,
    VALID_METRICS_SPARSE,
    NearestCentroid,
    sort_graph_by_row_values,
)

__all__ = ["VALID_METRICS", "VALID_METRICS_SPARSE", "NearestCentroid", "sort_graph_by_row_values"]
