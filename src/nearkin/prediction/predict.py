"""Labels, probabilities and values from a search, one batch of queries at a time.

`search` is a pending search of an index, or a `CachedSearch` of neighbors found earlier. Its
ids index `targets`, and it must return at least `params.search_k` neighbors where that many exist.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from nearkin.indexes.execution.batched_search import BatchSource
from nearkin.neighbors import Neighbors
from nearkin.prediction.aggregation import (
    compute_class_probabilities,
    compute_weighted_mean,
    compute_weighted_median,
    compute_weighted_mode,
)
from nearkin.prediction.targets import SAME_IDS, LabelStore, ValueStore
from nearkin.prediction.weights import (
    NeighborWeights,
    VoteParams,
    apply_local_linear_weights,
    compute_neighbor_weights,
)
from nearkin.utils.arrays import Array, Floats, Ints, Rows
from nearkin.utils.parallel import split_range

type Aggregator = Callable[[slice, Neighbors, NeighborWeights], None]
"""Receives the slice of queries in a batch, their neighbors, and the final weights."""
type OutlierHandler = Callable[[Ints], Sequence[object]]
"""Receives the indices of the queries without neighbors, and returns a label for each output."""

_MAX_GATHERED_VALUES = 2**20


class NoNeighborsError(ValueError):
    """Some queries have no neighbors, so they have no prediction."""

    def __init__(self, query_indices: Ints, advice: str) -> None:
        super().__init__(query_indices, advice)
        self.query_indices = query_indices
        self.advice = advice

    def __str__(self) -> str:
        return f"No neighbors found for test samples {self.query_indices!r}. {self.advice}"


def reject_empty_queries(query_indices: Ints) -> NoReturn:
    raise NoNeighborsError(
        query_indices, "Every training row is filtered out or shares no column with them."
    )


class FeatureSource(NamedTuple):
    """Access to the feature values that local linear fits need."""

    get_rows: Callable[[Ints], Rows]
    """Returns the training rows with these ids."""
    get_queries: Callable[[slice], Rows]

    def get_dense_rows(self, ids: Ints) -> Floats:
        return self.get_rows(ids).astype(np.float64, copy=False)

    def get_dense_queries(self, query_slice: slice) -> Floats:
        queries = self.get_queries(query_slice)
        dense_queries = queries if isinstance(queries, np.ndarray) else queries.toarray()
        return np.array(dense_queries, np.float64, order="C")


def _fit_local_models(
    voters: NeighborWeights, features: FeatureSource, query_slice: slice, ridge: float
) -> None:
    """Apply local linear weights, gathering a bounded number of training rows at a time."""
    queries = features.get_dense_queries(query_slice)
    values_per_query = 1 + len(voters.ids) * queries.shape[1] // len(queries)
    for chunk in split_range(len(queries), 1 + _MAX_GATHERED_VALUES // values_per_query):
        entries = slice(voters.offsets[chunk.start], voters.offsets[chunk.stop])
        rows = features.get_dense_rows(voters.ids[entries])
        chunk_voters = NeighborWeights(
            np.arange(len(rows)),
            voters.weights[entries],
            voters.offsets[chunk.start : chunk.stop + 1] - entries.start,
            voters.counts[chunk],
        )
        apply_local_linear_weights(chunk_voters, rows, queries[chunk], ridge)


def aggregate_batches(
    search: BatchSource,
    params: VoteParams,
    row_weights: Floats,
    aggregator: Aggregator,
    scratch_values: int = 0,
    features: FeatureSource | None = None,
) -> Ints:
    """Run `search`, and pass each batch with its final weights to `aggregator`.

    `scratch_values` is the number of 8-byte values that `aggregator` allocates for each query.
    `features` is required for the "linear" aggregate. Return the indices of the queries that have
    no voters.
    """
    empty_query_indices = []

    def consume_batch(query_slice: slice, neighbors: Neighbors) -> None:
        voters = compute_neighbor_weights(neighbors, params, row_weights)
        if params.aggregate == "linear":
            assert features is not None
            _fit_local_models(voters, features, query_slice, params.ridge)
        aggregator(query_slice, neighbors, voters)
        if np.count_nonzero(voters.counts) < len(voters.counts):
            empty_query_indices.append(query_slice.start + np.flatnonzero(voters.counts == 0))

    bytes_per_voter = 40 if callable(params.kernel) else 8
    search.keep_ties = params.share_ties
    search.for_each_batch(consume_batch, 8 * scratch_values + bytes_per_voter * params.k)
    return np.concatenate(empty_query_indices) if empty_query_indices else np.empty(0, np.int64)


def predict_labels(
    search: BatchSource,
    params: VoteParams,
    targets: LabelStore,
    on_empty: OutlierHandler = reject_empty_queries,
    tie_break_ids: Ints | None = None,
) -> Array:
    """Return each query's label, with shape (n_queries,) or (n_queries, n_outputs).

    The "random" tie rule identifies a voter by `tie_break_ids[id]`. The default gives the result
    of a new fit on the live rows.
    """
    if tie_break_ids is None:
        tie_break_ids = targets.compact_ids if params.tie_rule == "random" else SAME_IDS
    predictions = [np.empty(search.query_count, labels.classes.dtype) for labels in targets.outputs]

    def aggregate(query_slice: slice, neighbors: Neighbors, voters: NeighborWeights) -> None:
        for output, (classes, codes, _) in enumerate(targets.outputs):
            modes = compute_weighted_mode(
                neighbors, voters, codes, len(classes), params.tie_rule, params.seed, tie_break_ids
            )
            predictions[output][query_slice] = classes[modes]

    empty_query_indices = aggregate_batches(search, params, targets.row_weights, aggregate, 2)
    if len(empty_query_indices):
        for output, outlier_label in enumerate(on_empty(empty_query_indices)):
            predictions[output][empty_query_indices] = outlier_label
    return np.column_stack(predictions) if len(predictions) > 1 else predictions[0]


def predict_probabilities(
    search: BatchSource,
    params: VoteParams,
    targets: LabelStore,
    on_empty: OutlierHandler = reject_empty_queries,
) -> Floats | list[Floats]:
    """Return an array of shape (n_queries, n_classes), or a list of them for several outputs."""
    probabilities = [
        np.zeros((search.query_count, len(labels.classes))) for labels in targets.outputs
    ]

    def aggregate(query_slice: slice, neighbors: Neighbors, voters: NeighborWeights) -> None:
        for output, (classes, codes, _) in enumerate(targets.outputs):
            compute_class_probabilities(
                voters, codes, len(classes), probabilities[output][query_slice]
            )

    empty_query_indices = aggregate_batches(search, params, targets.row_weights, aggregate)
    if len(empty_query_indices):
        for output, outlier_label in enumerate(on_empty(empty_query_indices)):
            is_outlier_class = targets.outputs[output].classes == outlier_label
            probabilities[output][empty_query_indices] = is_outlier_class
    return probabilities if len(probabilities) > 1 else probabilities[0]


def get_prediction_dtype(params: VoteParams, is_float32: bool) -> type[np.floating]:
    """Return the dtype of `predict_values`, which is that of scikit-learn's regressors."""
    return np.float32 if is_float32 and params.kernel == "uniform" else np.float64


def predict_values(
    search: BatchSource,
    params: VoteParams,
    targets: ValueStore,
    on_empty: Callable[[Ints], object] = reject_empty_queries,
    features: FeatureSource | None = None,
) -> Array:
    """Return each query's value, with shape (n_queries,) or (n_queries, n_outputs).

    If `on_empty` returns, the queries without neighbors get NaN. `features` is required for the
    "linear" aggregate.
    """
    predictions = np.empty((search.query_count, targets.values.shape[1]))
    is_median = params.aggregate == "median"
    compute_average = compute_weighted_median if is_median else compute_weighted_mean

    def aggregate(query_slice: slice, neighbors: Neighbors, voters: NeighborWeights) -> None:
        predictions[query_slice] = compute_average(voters, targets.values)

    scratch_values = predictions.shape[1] + (2 * params.k if is_median else 0)
    empty_query_indices = aggregate_batches(
        search, params, targets.row_weights, aggregate, scratch_values, features
    )
    if len(empty_query_indices):
        on_empty(empty_query_indices)
    result = predictions.astype(get_prediction_dtype(params, targets.is_float32), copy=False)
    return result[:, 0] if targets.is_vector else result
