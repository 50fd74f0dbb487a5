import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nearkin as nk
from nearkin.tables.formats import delimited
from tests.table_model.samples import FEATURES, generate_birds


def test_classifier_matches_automatic_model(classifier):
    table = generate_birds(150)
    queries = generate_birds(40, 1)
    estimator = nk.AutoKNNClassifier().fit(table[FEATURES], table["species"])
    result = classifier.predict(queries)
    probability_names = [f"probability_{name}" for name in estimator.classes_]
    assert result.columns == ["tag", "prediction", *probability_names, "unusual"]
    assert result["tag"].equals(queries["tag"])
    assert result["prediction"].to_list() == estimator.predict(queries).tolist()
    np.testing.assert_array_equal(result[probability_names], estimator.predict_proba(queries))


def test_regressor_matches_automatic_model(regressor):
    table = generate_birds(150)
    queries = generate_birds(40, 1)
    estimator = nk.AutoKNNRegressor().fit(table[FEATURES], table["wingspan"])
    result = regressor.predict(queries, coverage=0.8)
    np.testing.assert_array_equal(result["prediction"], estimator.predict(queries))
    np.testing.assert_array_equal(
        result["lower", "upper"], estimator.predict_interval(queries, 0.8)
    )


def test_predict_chunks_keeps_order_and_row_numbers(classifier, tmp_path, monkeypatch):
    queries = generate_birds(300, 1).drop("tag")
    queries.write_csv(tmp_path / "queries.csv")
    monkeypatch.setattr(delimited, "BATCH_CHARACTERS", 1000)
    chunks = list(classifier.predict_chunks(tmp_path / "queries.csv"))
    assert len(chunks) > 5
    assert_frame_equal(pl.concat(chunks), classifier.predict(queries.to_pandas()), check_exact=True)
    assert pl.concat(chunks)["row"].to_list() == list(range(1, 301))


def test_header_without_rows_gives_empty_result(classifier, tmp_path):
    generate_birds(5).clear().write_csv(tmp_path / "empty.csv")
    expected = classifier.predict(generate_birds(5)).clear()
    assert_frame_equal(classifier.predict(tmp_path / "empty.csv"), expected)


def test_estimator_matches_column_names_as_table_model_does(rng):
    points = pl.DataFrame(rng.uniform(0, 50, (40, 2)), ["latitude", "longitude"], orient="row")
    model = nk.TableModel.fit(points.with_columns(y=pl.col("latitude") + 0.5), "y", k=3)
    queries = points.rename({"latitude": "Lat", "longitude": "lng"})
    expected = model.predict(queries)["prediction"].to_list()
    assert model.estimator.predict(queries).tolist() == expected


def test_warning_points_to_the_calling_code(classifier):
    with pytest.warns(UserWarning, match="'mass'") as caught:
        list(classifier.predict_chunks(generate_birds(20).with_columns(pl.col("mass") / 1000)))
    assert caught[0].filename == __file__
