"""Classification and regression on a Dask cluster."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Self

import dask.array as da
import numpy as np
from distributed import Client
from sklearn.base import ClassifierMixin, RegressorMixin

from nearkin.distributed import aggregation
from nearkin.distributed.blocks import (
    Collection,
    RowBlocks,
    align_partitions,
    merge_graphs,
    persist_blocks,
)
from nearkin.distributed.estimators import DistributedEstimator, drop_missing_inputs
from nearkin.distributed.shard import PayloadBuilder, ShardSearchParams
from nearkin.distributed.sharded_index import LazySearch, ShardedIndex
from nearkin.estimators import classification, regression
from nearkin.estimators.inspection import create_vote_params
from nearkin.estimators.targets import validate_targets
from nearkin.prediction.labels import Labels
from nearkin.prediction.predict import get_prediction_dtype
from nearkin.prediction.scoring import RegressionMoments
from nearkin.prediction.targets import ValueStore
from nearkin.prediction.weights import VoteParams
from nearkin.utils.arrays import Array
from nearkin.utils.sample_weights import ClassWeight


class _DistributedPredictor[Targets](DistributedEstimator[Targets]):
    def fit(
        self,
        X: Collection,
        y: Collection,
        sample_weight: Collection | None = None,
        *,
        n_shards: int | None = None,
    ) -> Self:
        """Build the shards, and return once all are built.

        Inputs are paired by row position, so their blocks need not match.

        Parameters
        ----------
        X : Dask array or frame of shape (n_samples, n_features)
        y : Dask array, frame or series of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : Dask array or series of shape (n_samples,), optional
        n_shards : int, optional
            As for `NearestNeighbors.fit`.

        Returns
        -------
        self
        """
        if y is None:
            validate_targets(self, y, 0)
        return self._fit(X, drop_missing_inputs(y=y, sample_weight=sample_weight), n_shards)

    @abstractmethod
    def predict(self, X: Collection | None, **filters: Collection) -> da.Array: ...

    def _create_vote_search(
        self, index: ShardedIndex, X: Collection | None, filters: dict[str, Collection]
    ) -> tuple[LazySearch, VoteParams]:
        """Return the search for each query's voters and their payload, and how they vote."""
        queries = self._validate_queries(index, X)
        k = self._validate_k(index, queries)
        params = create_vote_params(self._create_local_estimator(), index.n_features)._replace(k=k)
        self._check_index(index)
        candidate_count = len(index) - 1 if X is None else len(index)
        search_params = ShardSearchParams(
            min(params.search_k, candidate_count),
            keep_ties=params.share_ties,
            return_payload=True,
            return_rows=params.aggregate == "linear",
        )
        return self._create_search(index, queries, search_params, filters), params

    def _score_blocks[Stats](
        self,
        compute_stats: Callable[..., Stats | None],
        X: Collection | None,
        y: Collection,
        sample_weight: Collection | None,
    ) -> list[Stats]:
        """Return `compute_stats(y_pred, y, sample_weight)` for each block with positive weight."""
        index = self.index_
        index.check_available()
        client = index.client
        inputs = align_partitions(
            drop_missing_inputs(X=X) | {"y": y} | drop_missing_inputs(sample_weight=sample_weight)
        )
        predictions = self.predict(None if X is None else inputs.pop(0))
        inputs = persist_blocks(
            client, RowBlocks.from_collection(predictions, "predictions"), *inputs
        )
        for blocks in inputs[1:]:
            blocks.check_length(len(inputs[0]), "rows of X")
        graph = merge_graphs(*inputs)
        tasks = [
            graph.add_task(
                "score",
                compute_stats,
                *(blocks.add_row_range(graph, start, stop) for blocks in inputs),
            )
            for start, stop in pairwise(inputs[0].offsets.tolist())
            if start < stop
        ]
        results = client.gather(graph.submit(client, tasks))
        block_stats = [stats for stats in results if stats is not None]
        if not block_stats:
            raise ValueError("score needs at least one row whose sample_weight is not zero.")
        return block_stats


class KNeighborsClassifier(ClassifierMixin, _DistributedPredictor[list[Labels]]):
    """`nearkin.KNeighborsClassifier` on the current Dask client, with lazy results.

    The parameters are the same, except that `n_jobs` is the number of threads per task, by
    default 1.

    Examples
    --------
    >>> from distributed import Client
    >>> X = da.arange(100).reshape(-1, 1)
    >>> with Client(processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None):
    ...     KNeighborsClassifier().fit(X, X[:, 0] // 50).predict([[3], [80]]).compute()
    array([0, 1])
    """

    _LOCAL_CLASS = classification.KNeighborsClassifier
    __init__ = _LOCAL_CLASS.__init__

    class_weight: ClassWeight

    @property
    def outputs_2d_(self) -> bool:
        return len(self._get_fitted_state().targets) > 1

    @property
    def classes_(self) -> Array | list[Array]:
        classes = [labels.classes for labels in self._get_fitted_state().targets]
        return classes if len(classes) > 1 else classes[0]

    def _scan_targets(
        self, client: Client, payload_inputs: Sequence[RowBlocks]
    ) -> tuple[list[Labels], PayloadBuilder]:
        y, *sample_weight = payload_inputs
        if sample_weight and self.class_weight == "balanced":
            raise ValueError(
                "On a cluster, class_weight='balanced' cannot be combined with sample_weight, "
                "because the class totals would depend on the blocks. Pass class_weight as a dict."
            )
        outputs_by_block = y.gather_block_stats(client, aggregation.count_classes)
        outputs = list(map(aggregation.merge_class_counts, zip(*outputs_by_block, strict=True)))
        return outputs, partial(aggregation.build_label_payload, outputs, self.class_weight)

    def predict(self, X: Collection | None, **filters: Collection) -> da.Array:
        """Predict each query's label, lazily.

        Parameters
        ----------
        X, **filters
            As for `kneighbors`.

        Returns
        -------
        Dask array of shape (n_queries,) or (n_queries, n_outputs), with the blocks of X
        """
        state = self._get_fitted_state()
        search, params = self._create_vote_search(state.index, X, filters)
        predictions = search.map_batches(aggregation.predict_batch_labels, params, state.targets)
        meta = np.column_stack([labels.classes[:0] for labels in state.targets])
        return predictions.to_array(meta if len(state.targets) > 1 else meta[:, 0])

    def predict_proba(
        self, X: Collection | None, **filters: Collection
    ) -> da.Array | list[da.Array]:
        """Predict each query's class probabilities, lazily.

        Parameters
        ----------
        X, **filters
            As for `kneighbors`.

        Returns
        -------
        Dask array of shape (n_queries, n_classes), or a list of them for several outputs
        """
        state = self._get_fitted_state()
        search, params = self._create_vote_search(state.index, X, filters)
        probabilities = search.map_batches(
            aggregation.predict_batch_probabilities, params, state.targets
        )
        metas = [np.empty((0, len(labels.classes))) for labels in state.targets]
        if len(metas) == 1:
            return probabilities.to_array(metas[0])
        return [
            probabilities.map_batches(operator.getitem, output).to_array(meta)
            for output, meta in enumerate(metas)
        ]

    def score(
        self, X: Collection | None, y: Collection, sample_weight: Collection | None = None
    ) -> float:
        """Compute the accuracy on the cluster.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. With X=None, each training row is predicted from the others.

        Returns
        -------
        float
        """
        block_stats = self._score_blocks(aggregation.compute_block_accuracy, X, y, sample_weight)
        correct_weight, total_weight = np.sum(block_stats, axis=0)
        return float(correct_weight / total_weight)


class KNeighborsRegressor(RegressorMixin, _DistributedPredictor[ValueStore]):
    """`nearkin.KNeighborsRegressor` on the current Dask client, with lazy results.

    The parameters are the same, except that `n_jobs` is the number of threads per task, by
    default 1.

    Examples
    --------
    >>> from distributed import Client
    >>> X = da.arange(100.0).reshape(-1, 1)
    >>> with Client(processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None):
    ...     KNeighborsRegressor(2).fit(X, 2 * X[:, 0]).predict([[10.5]]).compute()
    array([21.])
    """

    _LOCAL_CLASS = regression.KNeighborsRegressor
    __init__ = _LOCAL_CLASS.__init__

    def _scan_targets(
        self, client: Client, payload_inputs: Sequence[RowBlocks]
    ) -> tuple[ValueStore, PayloadBuilder]:
        y = payload_inputs[0]
        empty_store = ValueStore(
            np.empty((0, *(y.row_shape or (1,)))),
            is_vector=not y.row_shape,
            is_float32=all(y.gather_block_stats(client, aggregation.has_float32_values)),
        )
        return empty_store, aggregation.build_value_payload

    def _check_index(self, index: ShardedIndex) -> None:
        regression.check_aggregate(self.aggregate, index.metric, index.is_sparse)

    def predict(self, X: Collection | None, **filters: Collection) -> da.Array:
        """Predict each query's target, lazily.

        Parameters
        ----------
        X, **filters
            As for `kneighbors`.

        Returns
        -------
        Dask array of shape (n_queries,) or (n_queries, n_outputs), with the blocks of X
        """
        state = self._get_fitted_state()
        search, params = self._create_vote_search(state.index, X, filters)
        predictions = search.map_batches(aggregation.predict_batch_values, params, state.targets)
        meta = state.targets.values.astype(get_prediction_dtype(params, state.targets.is_float32))
        return predictions.to_array(meta[:, 0] if state.targets.is_vector else meta)

    def score(
        self, X: Collection | None, y: Collection, sample_weight: Collection | None = None
    ) -> float:
        """Compute R², averaged over the outputs, on the cluster.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. With X=None, each training row is predicted from the others.

        Returns
        -------
        float
        """
        block_moments = self._score_blocks(aggregation.compute_block_moments, X, y, sample_weight)
        return float(RegressionMoments.merge(block_moments).compute_r2().mean())
