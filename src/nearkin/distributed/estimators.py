"""The base class of the distributed estimators, and unsupervised search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, NoReturn, Self

import dask.array as da
import numpy as np
from distributed import Client
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin.distributed.blocks import (
    Collection,
    RowBlocks,
    UnorderedRowsError,
    align_partitions,
    persist_blocks,
)
from nearkin.distributed.global_metric import resolve_global_metric
from nearkin.distributed.shard import (
    Payload,
    PayloadBuilder,
    ShardResult,
    ShardSearchParams,
    locate_errors,
)
from nearkin.distributed.sharded_index import (
    LazySearch,
    PendingShards,
    ShardedIndex,
    submit_shards,
)
from nearkin.estimators import unsupervised
from nearkin.estimators.inspection import check_parameters
from nearkin.estimators.parameters import resolve_effective_metric, validate_neighbor_count
from nearkin.utils.arrays import Array
from nearkin.utils.validation import check_parameter


def _get_current_client() -> Client:
    try:
        return Client.current()
    except ValueError:
        raise RuntimeError(
            "nearkin.distributed needs a Dask client. First run distributed.Client() for this "
            "machine's cores, or distributed.Client(address) for a cluster."
        ) from None


def drop_missing_inputs(**inputs: Collection | None) -> dict[str, Collection]:
    return {name: data for name, data in inputs.items() if data is not None}


def _build_empty_payload(row_count: int) -> Payload:
    return {}


def _create_empty_input(meta: Any, feature_count: int | None = None) -> Any:
    """Return an input without rows, whose column names and feature count can be validated."""
    if hasattr(meta, "columns"):
        return meta
    shape = meta.shape if feature_count is None else (0, feature_count)
    if len(shape) != 2 or np.isnan(shape[1]):
        raise ValueError(f"X needs two dimensions and a known column count; got shape {shape}.")
    return np.empty((0, shape[1]))


def _extract_matrix(result: ShardResult, k: int, field: Literal["distances", "ids"]) -> Array:
    with locate_errors(result.location):
        distances, ids = result.neighbors.table(k)
    return ids if field == "ids" else distances


def _extract_lists(result: ShardResult, field: Literal["distances", "ids"]) -> Array:
    neighbors = result.neighbors
    return neighbors.split(neighbors.ids if field == "ids" else neighbors.distances)


@dataclass(frozen=True)
class DistributedState[Targets]:
    """The result of `fit`."""

    index: ShardedIndex
    targets: Targets
    """What the client knows about y as a whole. The per-row values are in the shards."""
    metric: Any
    metric_params: dict[str, Any]


class DistributedEstimator[Targets](BaseEstimator):
    """Fits and searches a `ShardedIndex`, with the parameters of a single-machine estimator."""

    _LOCAL_CLASS: ClassVar[Any]
    _state: DistributedState[Targets]

    n_neighbors: int
    algorithm: str
    leaf_size: int
    n_jobs: int | None
    recall: float | None
    device: str

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def _get_fitted_state(self) -> DistributedState[Targets]:
        check_is_fitted(self)
        return self._state

    @property
    def index_(self) -> ShardedIndex:
        return self._get_fitted_state().index

    @property
    def n_samples_fit_(self) -> int:
        return len(self.index_)

    @property
    def effective_metric_(self) -> Any:
        return self._get_fitted_state().metric

    @property
    def effective_metric_params_(self) -> dict[str, Any]:
        return self._get_fitted_state().metric_params

    def _create_local_estimator(self) -> Any:
        """Return an unfitted single-machine estimator, which validates the same parameters."""
        return self._LOCAL_CLASS(**self.get_params(deep=False))

    def _get_task_thread_count(self) -> int:
        # A worker runs one task per thread, so one thread per task already uses every core.
        return max(self.n_jobs or 1, 1)

    def _scan_targets(
        self, client: Client, payload_inputs: Sequence[RowBlocks]
    ) -> tuple[Targets, PayloadBuilder]:
        """Return `DistributedState.targets`, and the function that builds a shard's payload."""
        raise NotImplementedError

    def _check_index(self, index: ShardedIndex) -> None:
        """Reject rows or a metric that the other parameters cannot work with."""

    def _fit(
        self, X: Collection, payload_inputs: dict[str, Collection], n_shards: int | None
    ) -> Self:
        local_estimator = self._create_local_estimator()
        check_parameters(local_estimator)
        metric, metric_params = resolve_effective_metric(
            local_estimator.metric, local_estimator.p, local_estimator.metric_params
        )
        if metric == "precomputed":
            raise ValueError("Precomputed distances cannot be sharded. Pass the rows as X.")
        inputs = align_partitions({"X": X} | payload_inputs)
        has_fixed_order = inputs[0].has_fixed_order
        if not (has_fixed_order or payload_inputs):
            raise UnorderedRowsError("X", "ids would be undefined")
        pending_shards, targets = self._submit_shards(inputs, metric, metric_params, n_shards)
        index = pending_shards.wait(has_fixed_order)
        self._check_index(index)
        empty_input = _create_empty_input(inputs[0].meta, index.n_features)
        validate_data(self, empty_input, skip_check_array=True)
        self._state = DistributedState(index, targets, metric, metric_params)
        return self

    def _submit_shards(
        self,
        inputs: list[RowBlocks],
        metric: Any,
        metric_params: dict[str, Any],
        n_shards: int | None,
    ) -> tuple[PendingShards, Targets]:
        # The persisted blocks are local to this call, so each is freed once its shard is built.
        client = _get_current_client()
        rows, *payload_inputs = persist_blocks(client, *inputs)
        rows.check_matrix()
        for blocks in payload_inputs:
            blocks.check_length(len(rows), "rows of X")
        targets, build_payload = self._scan_targets(client, payload_inputs)
        metric, metric_params = resolve_global_metric(client, rows, metric, metric_params)
        index_params = {
            "algorithm": self.algorithm,
            "leaf_size": self.leaf_size,
            "metric": metric,
            "p": None,  # already in metric_params
            "metric_params": metric_params,
            "n_jobs": self._get_task_thread_count(),
            "n_neighbors": self.n_neighbors,
            "recall": self.recall,
            "device": self.device,
        }
        shards = submit_shards(client, rows, payload_inputs, build_payload, index_params, n_shards)
        return shards, targets

    def _validate_queries(self, index: ShardedIndex, X: Collection | None) -> RowBlocks | range:
        """Return the blocks of X or, for X=None, the ids of all stored rows."""
        index.check_available()
        if X is None:
            return range(len(index))
        if isinstance(X, RowBlocks):  # from `score`, which has aligned them with y
            queries = X
        else:
            queries = RowBlocks.from_collection(X, "X")
            if not queries.has_fixed_order:
                raise UnorderedRowsError("X", "results could not be matched to its rows")
        validate_data(self, _create_empty_input(queries.meta), reset=False, skip_check_array=True)
        return queries

    def _validate_k(
        self, index: ShardedIndex, queries: RowBlocks | range, n_neighbors: int | None = None
    ) -> int:
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        return validate_neighbor_count(k, len(index), excludes_self=isinstance(queries, range))

    def _create_search(
        self,
        index: ShardedIndex,
        queries: RowBlocks | range,
        params: ShardSearchParams,
        filters: dict[str, Collection],
    ) -> LazySearch:
        return index.search(queries, params._replace(n_jobs=self._get_task_thread_count()), filters)

    def kneighbors(
        self,
        X: Collection | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        **filters: Collection,
    ) -> tuple[da.Array, da.Array] | da.Array:
        """Find each query's nearest training rows, lazily.

        Parameters
        ----------
        X : Dask array or frame of shape (n_queries, n_features), or None
            With None, each training row is a query and excludes itself.
        n_neighbors : int, optional
            Overrides the constructor's value.
        return_distance : bool, default=True
        **filters
            `mask`, `groups` and `query_groups`, which may be Dask arrays.

        Returns
        -------
        distances : Dask array of shape (n_queries, n_neighbors)
            Only if `return_distance` is True.
        ids : Dask array of shape (n_queries, n_neighbors)
            Both have the blocks of X. `dask.compute(distances, ids)` searches only once.
        """
        index = self.index_
        queries = self._validate_queries(index, X)
        index.check_fixed_order()
        k = self._validate_k(index, queries, n_neighbors)
        search = self._create_search(index, queries, ShardSearchParams(k), filters)
        ids = search.map_batches(_extract_matrix, k, "ids").to_array(np.empty((0, k), np.int64))
        if not return_distance:
            return ids
        return search.map_batches(_extract_matrix, k, "distances").to_array(np.empty((0, k))), ids

    def _raise_unsupported(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported on a cluster."""
        raise NotImplementedError(
            "A distributed model's rows stay on the cluster, so it cannot be saved, updated or "
            f"turned into a graph. Use nearkin.{type(self).__name__} for that."
        )

    add = partial_fit = remove = get_state = _raise_unsupported
    kneighbors_graph = radius_neighbors_graph = _raise_unsupported


class NearestNeighbors(DistributedEstimator[None]):
    """`nearkin.NearestNeighbors` on the current Dask client, with lazy results.

    The parameters are the same, except that `n_jobs` is the number of threads per task, by
    default 1.

    Examples
    --------
    >>> from distributed import Client
    >>> with Client(processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None):
    ...     model = NearestNeighbors(n_neighbors=2).fit(da.arange(100).reshape(-1, 1), n_shards=2)
    ...     model.kneighbors([[49.4]], return_distance=False).compute()
    array([[49, 50]])
    """

    _LOCAL_CLASS = unsupervised.NearestNeighbors
    __init__ = _LOCAL_CLASS.__init__

    radius: float

    def _scan_targets(
        self, client: Client, payload_inputs: Sequence[RowBlocks]
    ) -> tuple[None, PayloadBuilder]:
        return None, _build_empty_payload

    def fit(self, X: Collection, y: object = None, *, n_shards: int | None = None) -> Self:
        """Build the shards, and return once all are built.

        Parameters
        ----------
        X : Dask array or frame of shape (n_samples, n_features)
        y : ignored
        n_shards : int, optional
            By default a multiple of the number of workers, or 1 for a small model. A single shard
            is copied to every worker that has queries.

        Returns
        -------
        self
        """
        return self._fit(X, {}, n_shards)

    def radius_neighbors(
        self,
        X: Collection | None = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
        **filters: Collection,
    ) -> tuple[da.Array, da.Array] | da.Array:
        """Find the training rows at distance `radius` or less, lazily.

        Parameters
        ----------
        X, return_distance, **filters
            As for `kneighbors`.
        radius : float, optional
            One radius for all queries. Overrides the constructor's value.
        sort_results : bool, default=False
            Ignored: results are always sorted, nearest first.

        Returns
        -------
        distances : Dask object array of shape (n_queries,)
            Only if `return_distance` is True.
        ids : Dask object array of shape (n_queries,)
            Each element is one query's array.
        """
        radius = self.radius if radius is None else radius
        is_number = isinstance(radius, Real) and not math.isnan(radius)
        check_parameter(is_number, "radius", radius, "one number")
        index = self.index_
        queries = self._validate_queries(index, X)
        params = ShardSearchParams(None, float(radius))
        search = self._create_search(index, queries, params, filters)
        meta = np.empty(0, object)
        ids = search.map_batches(_extract_lists, "ids").to_array(meta)
        if not return_distance:
            return ids
        return search.map_batches(_extract_lists, "distances").to_array(meta), ids
