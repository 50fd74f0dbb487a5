"""The neural and the tree embedding, alone and as members of the automatic model."""

import copy
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.auto import embedding_network, embedding_trees
from nearkin.auto.embedding import Examples
from nearkin.auto.embedding_network import NetworkEmbedding
from nearkin.auto.embedding_trees import TreeEmbedding
from nearkin.auto.estimators import get_auto_model
from tests.auto.embeddings import fit_with_embedding

EMBEDDING_CLASSES = [NetworkEmbedding, TreeEmbedding]


def generate_table(row_count, seed):
    """Return a table whose class depends on the product of a and b, and on the shop."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 5)), columns=list("abcde"))
    shop = rng.integers(30, size=row_count)
    signal = table.a * table.b + 0.3 * (shop % 2)
    return table.assign(shop=[f"shop {number}" for number in shop]), np.digitize(signal, [0, 0.5])


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr(embedding_network, "_STEP_LIMIT_RANGE", (25, 25))
    monkeypatch.setattr(embedding_trees, "_MAX_TREE_COUNT", 10)


@pytest.fixture(scope="module", params=EMBEDDING_CLASSES)
def model(request):
    """Tests must update only copies of it."""
    return fit_with_embedding(
        nk.AutoKNNClassifier(n_neighbors=7), request.param, *generate_table(400, 0)
    )


def get_transform(estimator):
    (member,) = get_auto_model(estimator).ensemble.members
    return member.transform


def embed_table(estimator, table):
    return get_transform(estimator).apply(get_auto_model(estimator).encode_rows(table))


def test_default_model_uses_embeddings_where_they_beat_linear_transforms(rng):
    X = rng.uniform(-1, 1, (2600, 10))
    y = (X[:, :6] > 0.4).sum(axis=1) + 2 * np.abs(X[:, 6] + X[:, 7])
    learned = nk.AutoKNNRegressor().fit(X[:1600], y[:1600])
    linear = nk.AutoKNNRegressor().fit(X[:1599], y[:1599])
    assert not any(member.transform.embedding for member in get_auto_model(linear).ensemble.members)
    assert 1 - learned.score(X[1600:], y[1600:]) < 0.5 * (1 - linear.score(X[1600:], y[1600:]))


def test_embedding_beats_standardized_features(model):
    table, labels = generate_table(1000, 1)
    baseline = nk.AutoKNNClassifier(n_neighbors=7, time_budget=0).fit(*generate_table(400, 0))
    assert model.score(table, labels) > baseline.score(table, labels) + 0.1


def test_embedding_of_row_is_independent_of_batch(model):
    table, _ = generate_table(1100, 1)
    vectors = embed_table(model, table)
    for index in (0, 500, 1099):
        np.testing.assert_array_equal(
            embed_table(model, table[index : index + 1])[0], vectors[index]
        )


def test_updated_model_votes_over_nearest_rows_under_frozen_embedding(model):
    table, labels = generate_table(400, 0)
    added_table, added_labels = generate_table(50, 2)
    table = pd.concat([table, added_table])
    labels = np.append(labels, added_labels)
    queries, _ = generate_table(10, 3)
    distances = cdist(embed_table(model, queries), embed_table(model, table))
    distances[:, :100] = np.inf
    updated = copy.deepcopy(model)
    updated.add(added_table, added_labels)
    updated.remove(range(100))
    for index, probabilities in enumerate(updated.predict_proba(queries)):
        explanation = nk.explain(updated, queries[index : index + 1])[0]
        assert set(explanation.ids[explanation.weights > 0]) <= set(distances[index].argsort()[:7])
        votes = np.bincount(labels[explanation.ids], explanation.weights, 3)
        np.testing.assert_allclose(
            votes + explanation.prior_weight * explanation.prior, probabilities, atol=1e-12
        )


def test_contributions_follow_single_column_displacements(model):
    table, _ = generate_table(400, 0)
    query, _ = generate_table(1, 4)
    explanation = nk.explain(model, query)[0]
    neighbor = table.iloc[explanation.ids[0]]
    substituted = pd.concat(
        [query.assign(**{name: neighbor[name]}) for name in explanation.columns]
    )
    squares = ((embed_table(model, substituted) - embed_table(model, query)) ** 2).sum(axis=1)
    expected = squares / squares.sum() * explanation.distances[0]
    np.testing.assert_allclose(explanation.contributions[0], expected, atol=1e-5)
    np.testing.assert_allclose(explanation.contributions.sum(axis=1), explanation.distances)


def test_loaded_model_has_same_probabilities(model, tmp_path):
    table, _ = generate_table(50, 1)
    nk.save(model, tmp_path / "model")
    loaded = nk.load(tmp_path / "model", mmap=True)
    np.testing.assert_array_equal(loaded.predict_proba(table), model.predict_proba(table))


def test_from_state_rejects_corrupt_embedding(model):
    state = model.get_state()
    embedding = state["members"][0]["transform"]
    corruptions = [{"kind": "forest"}]
    for key in embedding.keys() - {"kind"}:
        out_of_range = np.full_like(embedding[key], 10**10)
        corruptions += [{key: embedding[key][1:]}, {key: out_of_range}]
    for corruption in corruptions:
        state["members"][0]["transform"] = embedding | corruption
        with pytest.raises(nk.ModelFileError):
            nk.AutoKNNClassifier.from_state(state)


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("embedding_class", EMBEDDING_CLASSES)
def test_fit_is_independent_of_row_order_and_thread_count(embedding_class):
    table, labels = generate_table(200, 0)
    first = fit_with_embedding(nk.AutoKNNClassifier(n_jobs=1), embedding_class, table, labels)
    second = fit_with_embedding(
        nk.AutoKNNClassifier(n_jobs=2), embedding_class, table[::-1], labels[::-1]
    )
    np.testing.assert_array_equal(first.predict_proba(table), second.predict_proba(table))


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("embedding_class", EMBEDDING_CLASSES)
@pytest.mark.parametrize("target_scale", [0, 1e150])
def test_regression_with_extreme_values_gives_finite_predictions(
    rng, embedding_class, target_scale
):
    X = np.column_stack([rng.normal(size=60) * 1e200, np.arange(60) == 0])
    y = rng.normal(size=60) * target_scale
    groups = np.arange(60) == 1
    estimator = fit_with_embedding(nk.AutoKNNRegressor(), embedding_class, X, y, groups=groups)
    assert np.isfinite(estimator.predict(X * [1e90, 1])).all()


@pytest.mark.parametrize("embedding_class", EMBEDDING_CLASSES)
def test_validation_targets_do_not_affect_parameters(rng, embedding_class):
    vectors = rng.normal(size=(150, 3)).astype(np.float32)
    targets = rng.integers(3, size=150)
    states = []
    for validation_targets in (targets[100:], np.zeros(50, np.int64)):
        examples = Examples(
            vectors, np.append(targets[:100], validation_targets), 3, np.arange(100), 100
        )
        states.append(embedding_class.train(examples, 0, step_count=10).get_state())
    np.testing.assert_equal(*states)


def test_trees_do_not_learn_targets_from_encoding_of_noise_category(rng):
    table = pd.DataFrame({"noise": rng.integers(40, size=1000).astype(str)})
    table["size"] = rng.normal(size=1000)
    y = table["size"] + rng.choice([-1, 1], 1000)
    estimator = nk.AutoKNNRegressor(roles={"noise": "category"})
    fit_with_embedding(estimator, TreeEmbedding, table, y)
    weights = get_transform(estimator).embedding.feature_weights
    assert weights.argmax() == len(weights) - 2  # size, which precedes the target encoding


def test_tree_scores_match_direct_evaluation(rng):
    features = rng.integers(4, size=(9, 6))
    thresholds = rng.normal(size=(9, 6)).astype(np.float32)
    leaf_values = rng.normal(size=(9, 3, 64)).astype(np.float32)
    embedding = TreeEmbedding(features, thresholds, leaf_values, np.float32([0, 2, 0, 0]))
    X = rng.normal(size=(70, 4))
    leaves = (X[:, features] > thresholds) @ 2 ** np.arange(6)
    scores = leaf_values[np.arange(9), :, leaves].sum(axis=1)
    np.testing.assert_allclose(
        embedding.apply(X), np.column_stack([scores, 2 * X[:, 1]]), atol=1e-5
    )


def test_audit_flags_wrong_labels_that_embedding_has_memorized(rng):
    X = rng.normal(size=(400, 12))
    labels = X[:, 0] > 0
    wrong_ids = np.flatnonzero(np.abs(X[:, 0]) > 1)[:10]
    labels[wrong_ids] ^= True
    with mock.patch("nearkin.auto.embedding._REFIT_STEP_FACTOR", 10):
        estimator = fit_with_embedding(nk.AutoKNNClassifier(), TreeEmbedding, X, labels)
    estimator.remove([399])
    suspects = nk.audit(estimator).suspects
    assert np.isin(wrong_ids, suspects.ids[suspects.flagged]).sum() >= 8
