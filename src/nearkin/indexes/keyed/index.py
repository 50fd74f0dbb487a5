"""`KeyedIndex`: the public methods, and the state that they replace atomically."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from nearkin.indexes.ann.config import check_recall
from nearkin.indexes.ann.named import HNSW
from nearkin.indexes.base import Index, MetricLike
from nearkin.indexes.filters import EncodedGroups
from nearkin.indexes.group_table import NO_GROUP
from nearkin.indexes.keyed.labels import (
    Label,
    as_distinct_keys,
    as_label,
    as_labels,
    broadcast_values,
    deserialize_labels,
    flatten_values,
    serialize_labels,
)
from nearkin.indexes.keyed.renumbering import Renumbering, advance_renumbering
from nearkin.indexes.keyed.rows import NO_KEY, GroupLabels, KeyedRows
from nearkin.indexes.keyed.warm_up import PREPARED_K, load_common_kernels, load_specialized_kernels
from nearkin.indexes.queries import expand_single_query
from nearkin.metrics import Metric, resolve_metric
from nearkin.metrics.registry import allows_nan
from nearkin.metrics.serialization import deserialize_metric, serialize_metric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import BFLOAT16, Array, Floats, Ints, MatrixLike, Rows, find_storage_dtype
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.state import Serializable, StateDict, check_state, get_checked_array, set_module
from nearkin.utils.time_units import get_time_dtype
from nearkin.utils.validation import (
    as_rows,
    check_choice,
    check_n_jobs,
    check_parameter,
    check_positive_int,
    check_values,
    is_integer,
)

type Labels = Label | Iterable[Label] | Array

_ESTIMATED_PARAMETERS = {"seuclidean": ("V",), "mahalanobis": ("V", "VI"), "gower": ("ranges",)}
"""Other indexes estimate these from their first rows, of which there may be only one here."""
_DTYPE_BY_NAME = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefdg"}
_DTYPE_BY_NAME["bfloat16"] = BFLOAT16


class _State(NamedTuple):
    rows: KeyedRows | None = None
    """None without rows, since an `Index` cannot be empty."""
    feature_count: int | None = None
    dtype: np.dtype[Any] | None = None
    """Holds every row that was given."""
    renumbering: Renumbering | None = None


def _as_matrix(X: MatrixLike, feature_count: int | None) -> tuple[Rows, bool]:
    """Return X as rows, and whether it was one-dimensional."""
    check_parameter(X is not None, "X", X, "an array of vectors")
    matrix = expand_single_query(X)
    is_single = matrix is not None
    X = X if matrix is None else matrix
    if (time_dtype := get_time_dtype(X)) is not None:  # calls could differ in their unit
        raise TypeError(f"X must hold numbers, not dates or durations; got {time_dtype}.")
    rows = as_rows(X)
    if feature_count not in (None, rows.shape[1]):
        raise ValueError(
            f"X has {rows.shape[1]} features, but the index holds vectors of {feature_count}."
        )
    return rows, is_single


def _widen_dtype(dtype: np.dtype[Any] | None, new_dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype is None:
        return np.dtype(new_dtype.type)  # in native byte order
    return dtype if np.can_cast(new_dtype, dtype) else find_storage_dtype([dtype, new_dtype])


def _check_stored(keys: list[Label], ids: list[int]) -> None:
    if NO_KEY in ids:
        raise KeyError(f"No stored vector has the key {keys[ids.index(NO_KEY)]!r}.")


def _pad_neighbors(neighbors: Neighbors, keys: Array, k: int) -> tuple[Floats, Array]:
    """Return tables of k columns, with infinity and None where a query has fewer neighbors."""
    has_neighbor = np.arange(k) < neighbors.counts[:, None]
    distance_table = np.full(has_neighbor.shape, np.inf)
    distance_table[has_neighbor] = neighbors.distances
    key_table = np.full(has_neighbor.shape, None)
    key_table[has_neighbor] = keys
    return distance_table, key_table


@set_module("nearkin")
class KeyedIndex(Serializable):
    """A vector index for a service: it starts empty, and stores vectors under the caller's keys.

    Every update is atomic, and any number of threads may query meanwhile. Large merges and graph
    builds run on a background thread.

    Parameters
    ----------
    metric : str, callable or Metric, default="euclidean"
        One of `BruteForce.valid_metrics` or, with `recall`, of `HNSW.valid_metrics`.
    recall : float in (0, 1], optional
        The fraction of the true neighbors to find, with `HNSW`. By default, search is exact.
    n_jobs : int, optional
        The number of threads for one call. By default, one for each available core.
    metric_params : dict, optional
        The metric's parameters. None is estimated from the vectors.

    Examples
    --------
    >>> import nearkin as nk
    >>> index = nk.KeyedIndex()
    >>> index.upsert(["a", "b"], [[0.0, 0.0], [3.0, 4.0]])
    >>> index.query([[3.0, 3.0]], k=1)
    (array([[1.]]), array([['b']], dtype=object))
    >>> len(index), "a" in index
    (2, True)
    """

    _STATE_ATTRIBUTES = ("_metric", "_metric_params", "_recall", "_n_jobs", "_state")

    def __init__(
        self,
        metric: MetricLike = "euclidean",
        recall: float | None = None,
        *,
        n_jobs: int | None = None,
        metric_params: Mapping[str, Any] | None = None,
    ) -> None:
        check_n_jobs(n_jobs)
        self._recall = check_recall(recall)
        self._n_jobs = n_jobs
        self._metric = metric
        self._metric_params = {
            name: copy.copy(value) if isinstance(value, np.ndarray | list) else value
            for name, value in (metric_params or {}).items()
        }
        self._state = _State()
        if isinstance(metric, str):
            check_choice("metric", metric, (Index if recall is None else HNSW).valid_metrics)
            names = _ESTIMATED_PARAMETERS.get(metric, ())
            if names and all(self._metric_params.get(name) is None for name in names):
                raise ValueError(
                    f"KeyedIndex starts empty, so metric={metric!r} needs {' or '.join(names)} "
                    "in metric_params."
                )
        load_common_kernels(metric, is_approximate=recall is not None)

    def __len__(self) -> int:
        rows = self._state.rows
        return 0 if rows is None else len(rows.index)

    def __contains__(self, key: object) -> bool:
        if not (isinstance(key, str) or is_integer(key)):
            return False
        return self._find_ids([as_label(key, "key")])[1] != [NO_KEY]

    def __iter__(self) -> Iterator[Label]:
        """Iterate over the keys that are stored now, least recently upserted first."""
        rows = self._state.rows
        return iter(() if rows is None else rows.keys[rows.index.ids].tolist())

    def __repr__(self) -> str:
        feature_count = self._state.feature_count
        shape = "empty" if feature_count is None else f"{len(self):,} x {feature_count:,}"
        metric = self._metric.name if isinstance(self._metric, Metric) else self._metric
        return f"<{type(self).__name__}: {shape}, metric={metric!r}, recall={self._recall}>"

    def _find_ids(self, keys: list[Label]) -> tuple[_State, list[int]]:
        """Return the current state, and each key's id in it or `NO_KEY`."""
        state = self._state
        ids = [NO_KEY] * len(keys) if state.rows is None else state.rows.find_ids(keys)
        if self._state is state:
            return state, ids
        with get_writer_lock(self):  # an update overlapped the lookup, and must not do so again
            return self._find_ids(keys)

    def get_vectors(self, keys: Labels) -> Rows:
        """Return a copy of the vectors that are stored under `keys`.

        Parameters
        ----------
        keys : str, int or array-like of shape (n_keys,)
            For dense vectors, an array of any shape, such as the keys from `query`.

        Returns
        -------
        vectors : ndarray or sparse array of shape (n_keys, n_features), or (n_features,)
            In the dtype of the upserted vectors or, if they had several, one that holds them all.

        Raises
        ------
        KeyError
            If one of the keys is not stored.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.KeyedIndex()
        >>> index.upsert([7, 9], [[0.0, 1.0], [2.0, 3.0]])
        >>> index.get_vectors([9])
        array([[2., 3.]])
        """
        items, shape = flatten_values(keys, "keys")
        labels = as_labels(items, "keys")
        state, ids = self._find_ids(labels)
        _check_stored(labels, ids)
        if state.rows is None:
            return np.empty((*shape, state.feature_count or 0), state.dtype)
        vectors = state.rows.index.rows_of(np.array(ids, np.int64))
        vectors = vectors.astype(state.dtype, copy=False)
        if not isinstance(vectors, np.ndarray):
            return vectors
        return vectors.reshape(*shape, vectors.shape[1])

    # --- Updates ---

    def upsert(self, keys: Labels, X: MatrixLike, groups: Labels | None = None) -> None:
        """Store vectors under `keys`, atomically. A stored key gets the new vector and group.

        Parameters
        ----------
        keys : str, int or array-like of shape (n_keys,)
            Distinct strings or integers.
        X : array-like or sparse matrix of shape (n_keys, n_features), or (n_features,)
            The vectors, which are copied. The first call sets the number of features.
        groups : str, int or array-like of shape (n_keys,), optional
            A label for each vector, or one for all. A vector without one is in no group.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.KeyedIndex()
        >>> index.upsert("a", [0.0, 1.0])
        >>> index.upsert("a", [2.0, 3.0])
        >>> len(index), index.get_vectors("a")
        (1, array([2., 3.]))
        """
        key_list = as_distinct_keys(keys)
        labels = broadcast_values(groups, "groups", len(key_list), "keys")
        labels = [None if label is None else as_label(label, "groups") for label in labels]
        if not key_list and np.shape(X)[:1] == (0,):
            return
        with get_writer_lock(self):
            state = self._state
            vectors, _ = _as_matrix(X, state.feature_count)
            vector_count, feature_count = vectors.shape
            if vector_count != len(key_list):
                raise ValueError(f"keys has {len(key_list)} entries for {vector_count} vectors.")
            if state.rows is None:
                index = self._build_index(
                    vectors, self._resolve_metric(feature_count), self._n_jobs
                )
                rows = KeyedRows.from_index(index, key_list, labels)
                load_specialized_kernels(self._metric, vectors)
            else:
                rows = state.rows.upsert(key_list, vectors, labels)
            dtype = _widen_dtype(state.dtype, vectors.dtype)
            self._publish(_State(rows, feature_count, dtype, state.renumbering), vector_count)

    def remove(self, keys: Labels) -> None:
        """Remove the vectors that are stored under `keys`, atomically.

        Parameters
        ----------
        keys : str, int or array-like of shape (n_keys,)
            Distinct, stored keys.

        Raises
        ------
        KeyError
            If one of the keys is not stored. The index is then unchanged.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.KeyedIndex()
        >>> index.upsert(["a", "b"], [[0.0], [1.0]])
        >>> index.remove(["a"])
        >>> list(index)
        ['b']
        """
        key_list = as_distinct_keys(keys, allow_set=True)
        with get_writer_lock(self):
            state, ids = self._find_ids(key_list)
            _check_stored(key_list, ids)
            if state.rows is None or len(ids) == len(self):
                self._state = _State(None, state.feature_count, state.dtype)
            else:
                self._publish(state._replace(rows=state.rows.remove(key_list)), len(ids))

    def _resolve_metric(self, feature_count: int) -> Metric:
        # A metric may keep a center of its rows, which would outlive their removal.
        origin = np.broadcast_to(0.0, (2, feature_count))
        return resolve_metric(self._metric, self._metric_params, origin)

    def _build_index(self, vectors: Rows, metric: Metric, n_jobs: int | None) -> Index:
        if self._recall is None:
            index = Index(vectors, metric=metric, n_jobs=n_jobs)
        else:
            index = HNSW(vectors, metric, recall=self._recall, n_jobs=n_jobs)
        index.prepare_search(PREPARED_K)
        return index

    def _publish(self, state: _State, changed_count: int) -> None:
        """Make `state` current, or an equal one with new ids. The caller holds the writer lock."""
        assert state.rows is not None
        build_index = functools.partial(self._build_index, metric=state.rows.index.metric, n_jobs=1)
        rows, pending = advance_renumbering(
            state.rows, state.renumbering, changed_count, build_index
        )
        rows.index.n_jobs = self._n_jobs
        self._state = _State(rows, state.feature_count, state.dtype, pending)
        rows.commit()

    # --- Searches ---

    def query(
        self, X: MatrixLike, k: int = 1, only_groups: Labels | None = None
    ) -> tuple[Floats, Array]:
        """Find the k nearest vectors to each query. Of equally near ones, the older comes first.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features) or (n_features,)
        k : int, default=1
        only_groups : str, int or array-like of shape (n_queries,), optional
            A label for each query, or one for all. A query finds only vectors of that group.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), or (k,) for a one-dimensional X
            Ascending. Where fewer than k vectors qualify, the rest are infinite.
        keys : ndarray of the same shape
            Of objects, with None where fewer than k vectors qualify. Of int64 if none is
            missing and the index has only ever held 64-bit integer keys.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.KeyedIndex()
        >>> index.upsert(["a", "b", "c"], [[0.0], [1.0], [5.0]], groups=["red", "red", "blue"])
        >>> index.query([[0.0]], k=2, only_groups=["blue"])
        (array([[ 5., inf]]), array([['c', None]], dtype=object))
        """
        state = self._state
        k = check_positive_int("k", k)
        queries, is_single = _as_matrix(X, state.feature_count)
        query_count = queries.shape[0]
        labels = None
        if only_groups is not None:
            items = broadcast_values(only_groups, "only_groups", query_count, "queries")
            labels = as_labels(items, "only_groups")
        rows = state.rows
        if rows is None:
            check_values(queries, allows_nan(self._metric))
            distances = np.full((query_count, k), np.inf)
            keys = np.full((query_count, k), None)
        else:
            if labels is None:
                neighbors = rows.index.search(queries, k)
            else:
                groups = EncodedGroups(rows.groups, rows.group_labels.find_codes(labels))
                neighbors = rows.index.search(queries, k, only_groups=groups)
            keys = rows.keys[neighbors.ids]
            if len(keys) == query_count * k:
                distances = neighbors.distances.reshape(query_count, k)
                keys = keys.reshape(query_count, k)
            else:
                distances, keys = _pad_neighbors(neighbors, keys, k)
        return (distances[0], keys[0]) if is_single else (distances, keys)

    # --- Serialization ---

    def get_state(self) -> StateDict:
        rows, feature_count, dtype, _ = self._state
        # The metric can be resolved only once the number of features is known.
        metric: MetricLike | StateDict = self._metric
        if feature_count is not None:
            metric = serialize_metric(self._resolve_metric(feature_count))
        state: StateDict = {
            "metric": metric,
            "metric_params": self._metric_params if feature_count is None else {},
            "recall": self._recall,
            "n_jobs": self._n_jobs,
            "n_features": feature_count,
            "dtype": None if dtype is None else dtype.name,
            "index": None,
        }
        if rows is None:
            return state
        ids = rows.index.ids
        live_labels = GroupLabels()  # without the groups whose vectors have all been removed
        codes = live_labels.assign_codes(rows.get_group_labels(ids))
        return state | {
            "index": rows.index,
            "keys": serialize_labels(rows.keys[ids].tolist()),
            "group_labels": serialize_labels(live_labels.labels),
            "group_codes": codes,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        keyed = object.__new__(cls)
        initialize = functools.partial(
            KeyedIndex.__init__, keyed, recall=state["recall"], n_jobs=state["n_jobs"]
        )
        if state["n_features"] is None:
            initialize(state["metric"], metric_params=state["metric_params"])
            return keyed
        feature_count = check_positive_int("n_features", state["n_features"])
        initialize(deserialize_metric(state["metric"], feature_count))
        index = state["index"]
        check_state(state["dtype"] in _DTYPE_BY_NAME, "dtype is unknown")
        rows = None if index is None else _restore_rows(state, index, feature_count)
        keyed._state = _State(rows, feature_count, _DTYPE_BY_NAME[state["dtype"]])
        return keyed


def _restore_rows(state: StateDict, index: Index, feature_count: int) -> KeyedRows:
    is_valid = type(index) in (Index, HNSW) and index.n_features == feature_count
    check_state(is_valid, "the index does not match")
    keys = deserialize_labels(state, "keys")
    check_state(len(keys) == len(index), "the keys do not match the rows")
    labels = deserialize_labels(state, "group_labels")
    code_range = NO_GROUP, len(labels) - 1
    codes: Ints = get_checked_array(state, "group_codes", np.int64, (len(keys),), code_range)
    row_labels = [None if code == NO_GROUP else labels[code] for code in codes.tolist()]
    index.prepare_search(PREPARED_K)
    load_specialized_kernels(index.metric, index.rows_of(index.ids[:1]))
    return KeyedRows.from_index(index, keys, row_labels)
