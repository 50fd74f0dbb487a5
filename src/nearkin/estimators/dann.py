"""Discriminant adaptive nearest neighbor classification."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from nearkin.estimators.base import FittedState
from nearkin.estimators.classification import NeighborsClassifier
from nearkin.estimators.parameters import Weights, store_parameters, validate_kernel
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.search import KNeighborsMixin
from nearkin.estimators.supervised import create_feature_source
from nearkin.indexes import Index
from nearkin.indexes.execution.batched_search import BatchConsumer, BatchSource
from nearkin.indexes.filters import Filters
from nearkin.indexes.params import SearchParams
from nearkin.kernels.adaptive import Scratch, adapt_distances
from nearkin.kernels.sorting import sort_runs
from nearkin.metrics.minkowski import Euclidean
from nearkin.neighbors import Neighbors
from nearkin.prediction.predict import FeatureSource
from nearkin.prediction.targets import LabelStore
from nearkin.prediction.weights import TieRule, VoteParams
from nearkin.utils.arrays import Ints, MatrixLike, Rows
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range
from nearkin.utils.sample_weights import ClassWeight
from nearkin.utils.state import StateDict, check_state, set_module
from nearkin.utils.validation import (
    as_rows,
    check_non_negative,
    check_parameter,
    check_positive_int,
)

_MAX_TASK_ROWS = 2**13
_MAX_TASK_VALUES = 2**19


@dataclass
class _RerankedSearch:
    """A Euclidean search whose results are reordered under each query's adapted metric."""

    search: BatchSource
    query_count: int
    features: FeatureSource
    codes: Ints
    neighborhood_size: int
    epsilon: float
    ridge: float
    thread_count: int
    keep_ties: bool = False

    def for_each_batch(self, consume: BatchConsumer, extra_bytes: float = 0) -> None:
        def rerank_and_consume(query_slice: slice, neighbors: Neighbors) -> None:
            self._rerank(query_slice, neighbors)
            consume(query_slice, neighbors)

        self.search.for_each_batch(rerank_and_consume, 2 * extra_bytes)

    def _rerank(self, query_slice: slice, neighbors: Neighbors) -> None:
        queries = self.features.get_dense_queries(query_slice)
        feature_count = queries.shape[1]

        def rerank_chunk(chunk: slice) -> None:
            candidates = neighbors.slice_queries(chunk.start, chunk.stop)
            adapt_distances(
                np.ascontiguousarray(self.features.get_dense_rows(candidates.ids)),
                self.codes[candidates.ids],
                queries[chunk],
                candidates.offsets,
                self.epsilon,
                self.ridge,
                Scratch.allocate(self.neighborhood_size, feature_count),
                candidates.distances,
            )
            sort_runs(candidates.distances, candidates.ids, candidates.offsets, candidates.counts)

        rows_per_task = min(_MAX_TASK_ROWS, _MAX_TASK_VALUES // feature_count)
        chunks = split_range(len(neighbors), 1 + rows_per_task // self.neighborhood_size)
        run_tasks(rerank_chunk, chunks, self.thread_count)


@set_module("nearkin")
class DANNClassifier(KNeighborsMixin, NeighborsClassifier):
    """Classify by the k nearest rows under a metric fitted around each query.

    The query's `neighborhood_size` Euclidean neighbors give tricube-weighted within-class and
    between-class scatter matrices W and B. They are re-ranked under W^-1 B W^-1 + epsilon W^-1,
    which shrinks the neighborhood across the class boundary, and the nearest k vote. `kneighbors`
    is the Euclidean search.

    Parameters
    ----------
    n_neighbors : int, default=5
    neighborhood_size : int, default=50
    epsilon : float, default=1.0
        Larger values keep the neighborhood closer to a sphere.
    ridge : float, default=1e-3
        Added to the diagonal of W, as a fraction of its mean. More is added if there are over half
        as many features as neighbors, since W is then singular or nearly so.
    weights, class_weight, tied_votes, random_state, n_jobs
        As for `KNeighborsClassifier`. The attributes are also the same.

    References
    ----------
    Hastie and Tibshirani (1996), "Discriminant adaptive nearest neighbor classification".

    Examples
    --------
    >>> from nearkin import DANNClassifier
    >>> X = [[0, 0], [0, 5], [0, 9], [1, 2], [1, 7], [1, 11]]
    >>> DANNClassifier(1).fit(X, [0, 0, 0, 1, 1, 1]).predict([[0.1, 2]])
    array([0])
    """

    algorithm = "auto"
    leaf_size = 30
    metric = "euclidean"
    p = 2
    metric_params = None
    neighborhood_size: int
    epsilon: float
    ridge: float

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        neighborhood_size: int = 50,
        epsilon: float = 1.0,
        ridge: float = 1e-3,
        weights: Weights = "uniform",
        class_weight: ClassWeight = None,
        tied_votes: TieRule = "lowest",
        random_state: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:  # type: ignore[override]
        """Index a copy of the training rows, and store their labels.

        Parameters
        ----------
        X : dense array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y = nk.datasets.shell(50)
        >>> nk.DANNClassifier().fit(X, y).classes_
        array([0, 1])
        """
        return super().fit(X, y)

    def _fit_index(self, X: MatrixLike) -> FittedState[Any]:
        if not isinstance(as_rows(X), np.ndarray):
            raise TypeError("DANNClassifier does not take sparse input. Use X.toarray().")
        return super()._fit_index(X)

    def _publish(self, state: FittedState[LabelStore]) -> None:
        if len(state.targets.outputs) > 1:
            raise ValueError(
                "DANNClassifier takes one label for each row, but y has several columns."
            )
        super()._publish(state)

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> FittedState[Any]:
        state = super()._deserialize_state(saved, schema)
        index = state.index
        is_euclidean = type(index) is Index and type(index.metric) is Euclidean
        check_state(is_euclidean and not index.is_sparse, "the index is not dense and Euclidean")
        check_state(len(state.targets.outputs) == 1, "there are several outputs")
        return state

    def _create_vote_params(self, feature_count: int) -> VoteParams:
        size = check_positive_int("neighborhood_size", self.neighborhood_size)
        check_parameter(size >= self.n_neighbors, "neighborhood_size", size, "at least n_neighbors")
        check_non_negative("epsilon", self.epsilon)
        check_non_negative("ridge", self.ridge)
        tie_rule, seed = self._validate_tie_rule()
        return VoteParams(
            self.n_neighbors,
            validate_kernel(self.weights, self.metric),
            feature_count=feature_count,
            tie_rule=tie_rule,
            seed=seed,
        )

    def _create_voter_search(
        self,
        state: FittedState[Any],
        queries: Rows | None,
        params: VoteParams,
        filters: Filters,
        query_ids: Ints | None = None,
    ) -> BatchSource:
        size = self._validate_search_k(state, queries, params, int(self.neighborhood_size))
        search = self._create_search(
            state, queries, SearchParams(size), filters, query_ids=query_ids
        )
        return _RerankedSearch(
            search,
            search.query_count,
            create_feature_source(state, queries),
            state.targets.outputs[0].codes,
            size,
            float(self.epsilon),
            float(self.ridge),
            get_thread_count(self.n_jobs),
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = False
        return tags
