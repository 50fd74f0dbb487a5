"""The prediction entry points on precomputed neighbors, against direct NumPy formulas."""

import pickle

import numpy as np
import pytest

from nearkin.indexes.execution.batched_search import CachedSearch
from nearkin.neighbors import Neighbors
from nearkin.prediction.cumulative import CumulativeVotes
from nearkin.prediction.labels import Labels
from nearkin.prediction.predict import (
    FeatureSource,
    NoNeighborsError,
    predict_labels,
    predict_probabilities,
    predict_values,
)
from nearkin.prediction.targets import LabelStore, ValueStore
from nearkin.prediction.weights import VoteParams

ROW_COUNT = 40


@pytest.fixture
def neighbors(rng):
    ids = np.array([rng.permutation(ROW_COUNT)[:6] for _ in range(200)])
    return Neighbors.from_table(np.sort(rng.random(ids.shape)), ids)


def test_predictions_match_weighted_sums(rng, neighbors):
    codes = rng.integers(3, size=ROW_COUNT)
    sample_weight = rng.uniform(0.5, 2, ROW_COUNT)
    distances, ids = (table[:, :4] for table in neighbors.table(6))
    expected = np.einsum("qk,qkc->qc", sample_weight[ids] / distances, np.eye(3)[codes[ids]])
    expected /= expected.sum(axis=1, keepdims=True)
    classes = np.array(["a", "b", "c"])
    labels = LabelStore.create([Labels.from_array(classes[codes])], sample_weight)
    values = ValueStore.create(codes.astype(float), sample_weight)
    search = CachedSearch(neighbors)
    params = VoteParams(4, "distance")
    np.testing.assert_allclose(predict_probabilities(search, params, labels), expected)
    np.testing.assert_array_equal(
        predict_labels(search, params, labels), classes[expected.argmax(1)]
    )
    np.testing.assert_allclose(predict_values(search, params, values), expected @ [0, 1, 2])


def test_gathered_targets_with_tie_break_ids_give_same_labels(rng, neighbors):
    y = rng.integers(2, size=ROW_COUNT)
    params = VoteParams(4, tie_rule="random", seed=5)
    expected = predict_labels(
        CachedSearch(neighbors), params, LabelStore.create([Labels.from_array(y)])
    )
    gathered = LabelStore.create([Labels.from_array(y[neighbors.ids])])
    search = CachedSearch(
        Neighbors(neighbors.distances, np.arange(len(neighbors.ids)), neighbors.offsets)
    )
    actual = predict_labels(search, params, gathered, tie_break_ids=neighbors.ids)
    np.testing.assert_array_equal(actual, expected)
    assert (predict_labels(search, params, gathered) != expected).any()


def test_linear_aggregate_recovers_linear_function(rng, neighbors):
    rows = rng.random((ROW_COUNT, 2))
    queries = rng.random((len(neighbors), 2))
    actual = predict_values(
        CachedSearch(neighbors),
        VoteParams(6, aggregate="linear"),
        ValueStore.create(rows @ [2, -3]),
        features=FeatureSource(rows.__getitem__, queries.__getitem__),
    )
    np.testing.assert_allclose(actual, queries @ [2, -3], atol=1e-6)


def test_query_without_neighbors_raises_picklable_error():
    search = CachedSearch(Neighbors(np.ones(1), np.zeros(1, np.int64), np.array([0, 1, 1])))
    labels = LabelStore.create([Labels.from_array(np.array([7, 8]))])
    with pytest.raises(NoNeighborsError) as error:
        predict_labels(search, VoteParams(0), labels)
    assert pickle.loads(pickle.dumps(error.value)).query_indices.tolist() == [1]
    assert predict_labels(search, VoteParams(0), labels, lambda _: [9]).tolist() == [7, 9]


@pytest.mark.parametrize("kernel", ["uniform", "distance", "distance_squared"])
def test_cumulative_votes_equal_separate_predictions(rng, neighbors, kernel):
    y = np.arange(ROW_COUNT) % 3
    labels = LabelStore.create([Labels.from_array(y)], rng.uniform(0.5, 2, ROW_COUNT))
    values = ValueStore.create(y.astype(float), labels.row_weights)
    votes = CumulativeVotes.from_neighbors(neighbors, VoteParams(5, kernel), y, labels.row_weights)
    search = CachedSearch(neighbors)
    for k in range(1, 6):
        params = VoteParams(k, kernel)
        assert (votes.compute_modes()[k - 1] == predict_labels(search, params, labels)).all()
        assert (votes.compute_means()[k - 1] == predict_values(search, params, values)).all()
        probabilities = votes.compute_probabilities(np.ones(len(neighbors), np.int64))
        assert (probabilities[k - 1] == predict_probabilities(search, params, labels)[:, 1]).all()


def test_cumulative_votes_reject_kernel_that_depends_on_k(neighbors):
    y = np.zeros(ROW_COUNT)
    assert CumulativeVotes.from_neighbors(neighbors, VoteParams(5, "rank"), y) is None
