import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn import metrics

import nearkin as nk
from nearkin.tables.errors import LeakageWarning, TableError, TableWarning
from tests.table_model.samples import FEATURES, generate_birds


def test_held_out_scores_match_sklearn_metrics(classifier):
    table = generate_birds(150)
    estimator = nk.AutoKNNClassifier().fit(table[FEATURES], table["species"])
    row_indices, predictions = estimator.held_out_predictions()
    y_true = table["species"].to_numpy()[row_indices]
    scores = classifier.info()["held_out"]
    assert scores["score"] == pytest.approx(metrics.accuracy_score(y_true, predictions))
    assert scores["baseline"] == pytest.approx(table["species"].unique_counts().max() / 150)
    for key, scorer in (("recall", metrics.recall_score), ("precision", metrics.precision_score)):
        actual = [class_scores[key] for class_scores in scores["classes"].values()]
        assert actual == pytest.approx(scorer(y_true, predictions, average=None))


def test_untidy_file_gives_same_model_as_clean_frame(classifier, tmp_path):
    table = generate_birds(150).with_columns(
        pl.when(pl.int_range(150) % 7 == 0)
        .then(pl.col(name).str.to_uppercase())
        .otherwise(name)
        .alias(name)
        for name in ("species", "color")
    )
    text = "Survey;;;;;\n\n" + table.write_csv(separator=";", decimal_comma=True)
    (tmp_path / "birds.csv").write_text(text, "utf-16")
    with pytest.warns(TableWarning):
        model = nk.TableModel.fit(tmp_path / "birds.csv", "SPECIES", ignore="Wingspan")
    queries = generate_birds(30, 1)
    assert_frame_equal(model.predict(queries), classifier.predict(queries), check_exact=True)


def test_group_and_time_prevent_leakage(rng):
    person = np.repeat(np.arange(40), 4)
    table = pl.DataFrame(rng.normal(size=(40, 2))[person] + rng.normal(0, 0.001, (160, 2)))
    table = table.with_columns(person=person, label=rng.choice(["a", "b"], 40)[person])

    def compute_scores(**options):
        return nk.TableModel.fit(table, "label", k=1, **options).info()["held_out"]

    assert compute_scores(ignore="person")["score"] > 0.95
    assert compute_scores(group="person")["score"] < 0.75
    time_scores = compute_scores(time="person", ignore="person")
    assert time_scores["split"] == "time"
    assert time_scores["score"] < 0.75


@pytest.mark.parametrize("time_format", ["offsets", "zoned"])
def test_time_orders_rows_by_utc(time_format):
    # Daylight saving time ends within these rows.
    times = pd.date_range("2024-10-27 00:10", periods=60, freq="2min", tz="UTC")
    table = generate_birds(60).to_pandas()
    if time_format == "zoned":
        local_table = pl.from_pandas(table).with_columns(seen=pl.Series(times.tz_convert("CET")))
    else:
        zones = ["Asia/Kolkata", "America/St_Johns", "UTC"] * 20
        pairs = zip(times, zones, strict=True)
        local_table = table.assign(seen=[str(time.tz_convert(zone)) for time, zone in pairs])
    actual, expected = (
        nk.TableModel.fit(source, "wingspan", time="seen", ignore="seen", k=3).estimator
        for source in (local_table, table.assign(seen=range(60)))
    )
    np.testing.assert_array_equal(actual.held_out_predictions(), expected.held_out_predictions())


def test_text_option_keeps_classes_that_differ_in_case():
    table = generate_birds(60).with_columns(
        pl.col("species").replace(["Auk", "Gull"], ["ANT", "Ant"])
    )
    with pytest.warns(TableWarning, match="'A..' and 'A..'"):
        assert len(nk.TableModel.fit(table, "species", k=3).estimator.classes_) == 2
    model = nk.TableModel.fit(table, "species", k=3, text=["species"])
    model.add(generate_birds(1, id_prefix="c").with_columns(species=pl.lit("ant")))
    assert model.estimator.classes_.tolist() == ["ANT", "Ant", "Tern", "ant"]


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("tag", {}, "task='classification'"),
        ("species", {"id": "color"}, "group='color'"),
        ("species", {"easting": "length"}, "easting and northing"),
        ("wingspan", {"balanced": True}, "balanced=True"),
        ("species", {"latitude": "length"}, "latitude and longitude"),
    ],
)
def test_fit_errors_name_keywords(target, options, expected):
    with pytest.raises(TableError, match=expected) as error:
        nk.TableModel.fit(generate_birds(30), target, **options)
    assert "--" not in str(error.value)


@pytest.mark.parametrize(
    "convert", [pl.DataFrame.to_dicts, lambda frame: frame.to_dict(as_series=False)]
)
def test_methods_accept_records_and_dicts(classifier, convert):
    model = nk.TableModel.fit(convert(generate_birds(150)), "species", ignore="wingspan")
    queries = generate_birds(5, 1, "n")
    assert_frame_equal(model.predict(convert(queries)), classifier.predict(queries))
    assert list(model.explain(convert(queries))) == list(classifier.explain(queries))
    assert model.add(convert(queries)) == queries["tag"].to_list()
    assert model.remove(table=convert(queries)) == 5


def test_fit_warns_of_excluded_columns_and_info_gives_every_reason():
    table = generate_birds(40).with_columns(
        version=2, tracks=pl.lit(["a", "b"]), colony=pl.int_range(40) // 4
    )
    with pytest.warns(TableWarning) as caught:
        model = nk.TableModel.fit(table, "species", k=3, ignore="wingspan", group="colony")
    reasons = model.info()["excluded"]
    assert [
        str(warning.message) for warning in caught if warning.category is not LeakageWarning
    ] == [f"{reasons['version']}\n{reasons['tracks']}"]
    assert list(reasons) == ["tag", "wingspan", "version", "tracks", "colony"]
    expected_words = [
        "roles={'tag': 'category'}",
        "ignore",
        "{'version': 'number'}",
        "nested",
        "group",
    ]
    assert all(
        word in reason for word, reason in zip(expected_words, reasons.values(), strict=True)
    )


@pytest.mark.parametrize("option", ["target", "id", "group", "time"])
def test_fit_rejects_nested_column_in_special_role(option):
    table = generate_birds(30).with_columns(tracks=pl.concat_list("mass", "length"))
    with pytest.raises(TableError, match="'tracks' holds nested"):
        nk.TableModel.fit(table, **{"target": "species", option: "tracks"})


def test_text_column_with_number_role_predicts_and_adds():
    table = generate_birds(40).with_columns(
        ring=(pl.int_range(40) * 7).cast(pl.String).str.zfill(4)
    )
    model = nk.TableModel.fit(table[:30], "species", k=1, roles={"ring": "number"})
    assert model.predict(table[:30])["prediction"].to_list() == table["species"][:30].to_list()
    assert len(model.add(table[30:])) == 10
