"""Scores on a labeled table, decision thresholds, and what `fit` reports of a suspect table."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import nearkin as nk
from nearkin.tables.errors import LeakageWarning, TableError, TableWarning
from tests.table_model.samples import generate_birds


def generate_binary_birds(row_count, seed, labels=("rare", "usual")):
    is_gull = pl.col("species") == "Gull"
    label = pl.when(is_gull).then(pl.lit(labels[0])).otherwise(pl.lit(labels[1]))
    return generate_birds(row_count, seed).select("mass", "color", label=label)


@pytest.fixture(scope="module")
def binary_model():
    return nk.TableModel.fit(generate_binary_birds(150, 0), "label", k=9)


def test_classification_scores_match_scikit_learn(binary_model):
    table = generate_binary_birds(200, 1)
    scores = binary_model.score(table)
    predictions = binary_model.predict(table)
    is_rare = table["label"] == "rare"
    probabilities = predictions["probability_rare"]
    assert (scores["rows"], scores["positive_class"]) == (200, "rare")
    assert scores["score"] == (predictions["prediction"] == table["label"]).mean()
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(is_rare, probabilities))
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(is_rare, probabilities))
    expected = metrics.average_precision_score(is_rare, probabilities)
    assert scores["average_precision"] == pytest.approx(expected)
    recall = binary_model.score(table, threshold=0.05)["classes"]["rare"]["recall"]
    assert recall == (probabilities.filter(is_rare) >= 0.05).mean()


def test_regression_scores_match_scikit_learn(regressor):
    table = generate_birds(200, 1)
    scores = regressor.score(table, coverage=0.8)
    y = table["wingspan"]
    _, predictions, lower, upper, _ = regressor.predict(table, coverage=0.8)
    assert scores["score"] == pytest.approx(metrics.root_mean_squared_error(y, predictions))
    expected = metrics.mean_absolute_percentage_error(y, predictions)
    assert scores["mean_absolute_percentage_error"] == pytest.approx(expected)
    assert scores["covered"] == ((lower <= y) & (y <= upper)).mean()


def test_unseen_class_counts_as_error(classifier):
    table = generate_birds(40, 1)
    expected = classifier.score(table[4:])
    table[[0, 1, 2, 3], "species"] = "Zebra finch"
    with pytest.warns(TableWarning, match="lacks the class of 4 rows: 'Zebra finch'"):
        scores = classifier.score(table)
    assert scores["score"] == pytest.approx(0.9 * expected["score"])
    assert scores["log_loss"] == expected["log_loss"]
    assert scores["classes"]["Zebra finch"]["recall"] == 0
    with pytest.raises(TableError, match="No row has one of the model's classes"):
        classifier.score(table[:4])


def test_score_rejects_table_without_target_and_warns_of_training_rows(classifier):
    with pytest.raises(TableError, match="species"):
        classifier.score(generate_birds(5, 1).drop("species"))
    with pytest.warns(TableWarning, match="150 of 150 rows equal a training row"):
        classifier.score(generate_birds(150))


@pytest.mark.parametrize(
    ("threshold", "label", "probability"), [(0.1, "rare", 0.1), ({"USUAL": 0.95}, "usual", 0.95)]
)
def test_threshold_decides_prediction(binary_model, threshold, label, probability):
    table = generate_binary_birds(200, 1)
    result = binary_model.predict(table, threshold=threshold)
    is_reached = result[f"probability_{label}"] >= probability
    assert (result["prediction"] == label).equals(is_reached)
    assert not result.equals(binary_model.predict(table))


def test_true_class_is_positive_even_as_majority():
    table = generate_binary_birds(60, 0, ("No", "Yes"))
    assert nk.TableModel.fit(table, "label", k=3).positive_class == "Yes"


def test_invalid_threshold_is_rejected(binary_model, classifier, regressor):
    for model, threshold, message in [
        (binary_model, 20, "from 0 to 1"),
        (binary_model, float("nan"), "from 0 to 1"),
        (binary_model, {"fraud": 0.2}, "the classes are rare, usual"),
        (classifier, 0.2, "With 3 classes"),
        (regressor, 0.2, "is for classification"),
    ]:
        with pytest.raises(TableError, match=message):
            model.predict(generate_birds(3, 1), threshold=threshold)


def test_keep_copies_cells_as_written(classifier, tmp_path):
    table = generate_birds(3, 1).with_columns(code=pl.lit("007"), prediction=pl.lit("old"))
    table.write_csv(path := tmp_path / "new.csv")
    result = classifier.predict(path, keep=["Code", "tag", "prediction", "code"])
    assert result.columns[:4] == ["tag", "code", "prediction_input", "prediction"]
    assert result.row(2)[1:3] == ("007", "old")
    assert classifier.predict(table.clear(), keep="code").columns[:2] == ["tag", "code"]
    with pytest.raises(TableError, match="colour"):
        classifier.predict(table, keep="colour")


def test_fit_warns_of_leak_and_counts_duplicates():
    table = generate_binary_birds(100, 0).with_columns(
        noise=np.random.default_rng(0).random(100), banded=pl.col("label") == "rare"
    )
    with pytest.warns(LeakageWarning, match=r"'banded' alone.*ignore=\['banded'\]"):
        model = nk.TableModel.fit(pl.concat([table, table[:30]]), "label", k=3)
    assert model.info()["duplicates"] == model.info()["repeated_rows"] == 30
