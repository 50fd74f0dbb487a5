import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk
from nearkin.auto.estimators import get_auto_model
from nearkin.exceptions import ModelFileError
from nearkin.tables.ngrams import count_terms
from tests.samples import TOPIC_WORDS, generate_messages

MESSAGES, TOPICS = generate_messages(150)
QUERIES, QUERY_TOPICS = generate_messages(90, seed=1)


@pytest.fixture(scope="module")
def fitted_classifier():
    return nk.AutoKNNClassifier().fit(pl.DataFrame({"message": MESSAGES}), TOPICS)


@pytest.fixture
def classifier(fitted_classifier):
    return pickle.loads(pickle.dumps(fitted_classifier))


def test_text_column_alone_is_a_feature(classifier, fitted_classifier):
    assert classifier.roles_ == {"message": "text"}
    assert classifier.ignored_ == {}
    assert classifier.score({"message": QUERIES}, QUERY_TOPICS) > 0.95
    probabilities = fitted_classifier.predict_proba({"message": QUERIES})
    np.testing.assert_array_equal(classifier.predict_proba(QUERIES), probabilities)
    np.testing.assert_array_equal(classifier.predict_proba(QUERIES[7:8]), probabilities[7:8])


def test_model_does_not_depend_on_row_order(classifier):
    reversed_model = nk.AutoKNNClassifier().fit(pd.Series(MESSAGES[::-1]), TOPICS[::-1])
    np.testing.assert_array_equal(
        reversed_model.predict_proba(QUERIES), classifier.predict_proba(QUERIES)
    )


@pytest.mark.parametrize(("first_letter", "separator"), [("\u0430", " "), ("\u4e00", "")])
def test_text_in_other_scripts_is_a_feature(first_letter, separator):
    letters = {ord("a") + offset: ord(first_letter) + offset for offset in range(26)}

    def translate(texts):
        return [text.translate(letters).replace(" ", separator) for text in texts]

    model = nk.AutoKNNClassifier().fit({"message": translate(MESSAGES)}, TOPICS)
    assert model.score({"message": translate(QUERIES)}, QUERY_TOPICS) > 0.9


def test_regressor_combines_text_with_other_columns(rng):
    messages, topics = generate_messages(400)
    table = pl.DataFrame({"message": messages, "size": rng.normal(size=400)})
    y = table["size"].to_numpy() + 2 * (topics == "billing")
    model = nk.AutoKNNRegressor().fit(table[:300], y[:300])
    assert model.score(table[300:], y[300:]) > 0.85  # either column explains about half


def test_random_labels_do_not_leak_through_text_scores(rng):
    messages = [" ".join(map("".join, rng.choice(list("abcdefgh"), (8, 4)))) for _ in range(200)]
    labels = rng.integers(2, size=200)
    model = nk.AutoKNNClassifier(roles={0: "text"}).fit(messages, labels)
    assert model.held_out_score() < 0.62
    auto_model = get_auto_model(model)
    [text_model] = auto_model.ensemble.text_models
    scores = text_model.compute_scores(auto_model.store.texts[0])[:, 0]
    assert abs(np.cov(scores, auto_model.store.targets)[0, 1]) <= 0.1 * scores.std()
    explanations = nk.explain(model, ids=model.ids_)
    assert np.mean([item.prediction for item in explanations] == labels) < 0.62


def test_empty_and_unseen_texts_get_the_prior(classifier):
    answers = classifier.answer([None, "", " ... ", "\u4f60\u597d\u4e16\u754c", "zzzz qqqq"])
    _, class_counts = np.unique(TOPICS, return_counts=True)
    np.testing.assert_allclose(answers.probabilities, np.tile(class_counts / 150, (5, 1)))
    assert answers.unusual.all()


def test_very_long_text_is_truncated(classifier):
    text = "refund invoice " * 2000
    assert classifier.predict([text + "password login " * 100_000]).tolist() == ["billing"]


@pytest.mark.parametrize("texts", [["good film, great cast", "dull film, awful cast"], [None, ""]])
def test_two_rows_suffice(texts):
    model = nk.AutoKNNClassifier(roles={0: "text"}).fit(texts, ["good", "bad"])
    np.testing.assert_allclose(model.predict_proba(texts).sum(axis=1), 1)


@pytest.mark.parametrize("options", [{}, {"n_neighbors": 3, "metric": "cosine"}])
def test_explanation_names_shared_words(options, rng):
    table = {"message": MESSAGES, "size": rng.random(150)}
    model = nk.AutoKNNClassifier(**options).fit(table, TOPICS)
    model.add({"message": ["Tulips and roses"], "size": [0.5]}, ["garden"])
    [explanation] = nk.explain(model, {"message": QUERIES[0].upper(), "size": 0.5})
    assert explanation.weights.sum() + explanation.prior_weight == pytest.approx(1)
    np.testing.assert_allclose(explanation.contributions.sum(axis=1), explanation.distances)
    for id, words in zip(explanation.ids, explanation.shared_words, strict=True):
        assert set(words) == set(QUERIES[0].split()) & set(MESSAGES[id].split())
        frequencies = [sum(word in text.split() for text in MESSAGES) for word in words]
        assert frequencies == sorted(frequencies)
    assert "shared words: " in repr(explanation)


def test_added_class_with_new_words_is_predicted(classifier):
    texts = ["tulips bloom by sunny hedges", "prune hedges, water tulips", "sunny tulips bloom"]
    classifier.add(texts, ["garden"] * 3)
    for model in (classifier, pickle.loads(pickle.dumps(classifier))):
        assert model.predict(["Tulips by hedges"]).tolist() == ["garden"]
        assert model.score(QUERIES, QUERY_TOPICS) > 0.95


@pytest.mark.parametrize("is_added", [False, True])
def test_removed_row_leaves_no_word_or_term(is_added, tmp_path):
    secret = "refund for xylophonist quizzically"
    if is_added:
        model = nk.AutoKNNClassifier().fit(MESSAGES, TOPICS)
        model.add([secret], ["billing"])
    else:
        model = nk.AutoKNNClassifier().fit([*MESSAGES, secret], [*TOPICS, "billing"])
    nk.save(model, path := tmp_path / "model")
    assert b"xylophonist" in path.read_bytes()
    model.remove([150])
    nk.save(model, path)
    assert b"xylophonist" not in path.read_bytes()
    [state] = model.get_state()["text_models"]
    expected_terms = np.unique(count_terms(pl.Series(MESSAGES)).indices)
    np.testing.assert_array_equal(state["terms"], expected_terms)
    np.testing.assert_array_equal(state["scored_terms"], expected_terms)
    assert len(state["training_hashes"]) == len(set(MESSAGES))
    queries = [*QUERIES, secret]
    np.testing.assert_array_equal(
        nk.load(path).predict_proba(queries), model.predict_proba(queries)
    )


def test_from_state_rejects_term_out_of_range(classifier):
    state = classifier.get_state()
    state["text_models"][0]["scored_terms"] = state["text_models"][0]["scored_terms"] + 2**21
    with pytest.raises(ModelFileError, match="scored_terms is out of range"):
        nk.AutoKNNClassifier.from_state(state)


def test_audit_finds_mislabeled_text(classifier):
    [id] = classifier.add([" ".join(TOPIC_WORDS["billing"])], ["access"])
    audit = nk.audit(classifier)
    assert audit.suspects.ids[0] == id
    assert not audit.conflicts
