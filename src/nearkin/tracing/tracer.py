"""Run one query through a model's search and vote, and record both."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nearkin.estimators.inspection import ModelView
from nearkin.estimators.supervised import SupervisedBase
from nearkin.indexes.execution.batched_search import BatchedSearch, BatchSource, CachedSearch
from nearkin.indexes.searchers.trees import TreeSearcher
from nearkin.neighbors import Neighbors
from nearkin.prediction.targets import LabelStore
from nearkin.prediction.weights import NeighborWeights
from nearkin.tracing.record import Trace, Vote
from nearkin.tracing.search import (
    TracedModel,
    compute_all_distances,
    count_query_distances,
    describe_method,
    get_searchers,
)
from nearkin.tracing.tree_traversal import trace_traversal
from nearkin.utils.arrays import Floats, Ints, Rows
from nearkin.utils.validation import check_parameter, is_integer

_INVERSE_DISTANCE_POWERS = {"distance": 1, "distance_squared": 2}


def _wrap_single_query(query: Any) -> Any:
    """Return a single row or document as a batch of one."""
    if isinstance(query, str):
        return [query]
    if np.ndim(query) == 1 and hasattr(query, "iloc"):  # keeps a pandas row's feature names
        return query.to_frame().T.infer_objects()
    if query is None or np.ndim(query) >= 2 or np.asarray(query).dtype.kind == "U":
        return query
    return np.reshape(np.asarray(query), (1, -1))


def _find_voters(view: ModelView, query: Rows, search: BatchSource) -> tuple[Neighbors, Floats]:
    """Run `search`, and return its neighbors and the weights of those that vote."""
    batches = []

    def record_batch(query_slice: slice, neighbors: Neighbors, voters: NeighborWeights) -> None:
        batches.append((neighbors, voters.weights[: voters.counts[0]]))

    view.visit_votes(query, record_batch, search)
    ((neighbors, weights),) = batches
    params = view.create_vote_params()
    is_kernel_weight = isinstance(params.kernel, str) and params.aggregate != "linear"
    if is_kernel_weight and len(weights) and 1e-100 < neighbors.distances[0] < 1e100:
        # Inverse-distance weights are relative to the nearest row's; a trace shows them as 1 / d.
        power = _INVERSE_DISTANCE_POWERS.get(str(params.kernel), 0)
        weights = weights / neighbors.distances[0] ** power
    return neighbors, weights


def _record_vote(
    view: ModelView, query: Rows, neighbors: Neighbors, ids: Ints, weights: Floats, output: int
) -> Vote:
    """`ids` and `weights` cover every row of the trace."""
    predictions = np.ravel(view.predict(query, CachedSearch(neighbors)))
    is_valid = is_integer(output) and 0 <= output < len(predictions)
    check_parameter(is_valid, "output", output, f"from 0 to {len(predictions) - 1}")
    prediction = predictions.tolist()[output]
    targets = view.targets
    if not isinstance(targets, LabelStore):
        return Vote(targets.get_targets(ids)[:, output], weights, prediction, {}, {}, None)
    classes = targets.outputs[output].classes
    codes = targets.outputs[output].codes[ids]
    totals = np.bincount(codes, weights, len(classes))
    probabilities = np.ravel(view.predict_proba(query, CachedSearch(neighbors))[output])
    is_tied = weights.any() and np.count_nonzero(totals == totals.max()) > 1
    return Vote(
        targets=classes[codes],
        weights=weights,
        prediction=prediction,
        totals=dict(zip(classes.tolist(), totals.tolist(), strict=True)),
        shares=dict(zip(classes.tolist(), probabilities.tolist(), strict=True)),
        tie_rule=view.create_vote_params().tie_rule if is_tied else None,
    )


def trace(
    model: Any,
    query: Any,
    k: int | None = None,
    *,
    radius: float | None = None,
    names: Iterable[Any] | None = None,
    output: int = 0,
) -> Trace:
    """Run one query, and record every distance, weight, vote and tree traversal step.

    Parameters
    ----------
    model : exact index or fitted neighbor estimator
        Or a pipeline or grid search that ends in one. For `DANNClassifier`, the trace lists the
        query's neighborhood, at the adapted distances.
    query : array-like of shape (n_features,) or (1, n_features)
        Or one input of a pipeline, such as a document.
    k : int, optional
    radius : float, optional
        The search of an index (by default k = 1) or of `NearestNeighbors`. A classifier or a
        regressor is traced with its own parameters.
    names : sequence, optional
        A display name for each training row, in place of its id.
    output : int, default=0
        The column of y to trace, if there are several.

    Returns
    -------
    Trace

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, _ = nk.datasets.bean_pods()
    >>> result = nk.trace(nk.KNeighborsClassifier(3).fit(X, y), query)
    >>> result.neighbors, result.vote.totals
    (array([0, 1, 2]), {'A': 1.0, 'B': 2.0})
    """
    traced = TracedModel(model, _wrap_single_query(query))
    index = traced.index
    query_row = traced.queries
    if query_row.shape[0] != 1:
        raise ValueError(f"trace takes one query, but {query_row.shape[0]} rows were given.")
    row_names = None if names is None else list(names)
    if row_names is not None and len(row_names) != index.id_count:
        raise ValueError(f"names has {len(row_names)} entries for {index.id_count} training rows.")

    view = traced.view
    predictor = view if view and isinstance(view.estimator, SupervisedBase) else None
    is_reranked = False
    if predictor is None:
        search = traced.create_search(k, radius)
        neighbors = search.find_neighbors()
        weights = np.ones(len(neighbors.ids))
    elif k is not None or radius is not None:
        raise ValueError(
            "k and radius must be None for a classifier or regressor. Change its n_neighbors or "
            "radius with set_params, or trace its index_."
        )
    else:
        voter_search = predictor.create_voter_search(query_row)
        neighbors, weights = _find_voters(predictor, query_row, voter_search)
        if isinstance(voter_search, BatchedSearch):
            search = voter_search
        else:
            is_reranked = True
            search = traced.create_search(len(neighbors.ids), None)

    searchers = get_searchers(search)
    params = search.params
    converted_query = search.get_queries(slice(0, 1))
    all_rows = compute_all_distances(index, searchers, converted_query, params)
    distances_by_id = np.full(index.id_count, np.nan)
    distances_by_id[all_rows.ids] = all_rows.distances
    listed = neighbors if is_reranked else all_rows
    is_neighbor = np.arange(len(listed.ids)) < len(weights)
    weights = np.pad(weights, (0, len(listed.ids) - len(weights)))
    if params.k is None:
        ball_radius = float(params.radii[0])
    else:
        ball_radius = float(listed.distances[is_neighbor].max(initial=-np.inf))
    vote = None
    if predictor is not None:
        vote = _record_vote(predictor, query_row, neighbors, listed.ids, weights, output)
    return Trace(
        ids=listed.ids,
        distances=listed.distances,
        is_neighbor=is_neighbor,
        radius=None if is_reranked or ball_radius == -np.inf else ball_radius,
        vote=vote,
        method=describe_method(searchers),
        distances_computed=count_query_distances(searchers, converted_query, params),
        trees=[
            trace_traversal(searcher, converted_query, params, distances_by_id)
            for searcher in searchers
            if isinstance(searcher, TreeSearcher)
        ],
        index=index,
        query=query_row.copy(),
        names=row_names,
    )
