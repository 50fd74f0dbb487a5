import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import LocalOutlierFactor

import nearkin as nk


def generate_table(row_count=300):
    rng = np.random.default_rng(0)
    area = rng.uniform(30, 150, row_count).round()
    return pl.DataFrame(
        {
            "flat": [f"F{index}" for index in range(row_count)],
            "area": area,
            "rent": area * 10 + rng.normal(0, 20, row_count).round(),
            "zone": np.where(area > 90, "suburb", "center"),
        }
    )


def test_scores_neighbors_and_fractions_match_a_direct_computation():
    rows = np.random.default_rng(0).standard_t(4, (200, 3)) * [1, 10, 1000]
    ranking = nk.rank_outliers(pd.DataFrame(rows, columns=list("abc")), k=7)
    standardized = rows / rows.std(axis=0)
    expected = -LocalOutlierFactor(7).fit(standardized).negative_outlier_factor_
    np.testing.assert_allclose(ranking["score"], np.sort(expected)[::-1])
    np.testing.assert_array_equal(ranking["id"], np.argsort(-expected) + 1)

    first = ranking.row(0, named=True)
    query = standardized[first["id"] - 1]
    distances = cdist([query], standardized)[0]
    nearest = np.argsort(distances)[1:8]
    assert first["neighbors"] == (nearest[:3] + 1).tolist()
    np.testing.assert_allclose(first["distances"], distances[nearest[:3]])
    terms = (standardized[nearest] - query) ** 2 / distances[nearest, None]
    fractions = terms.sum(axis=0) / terms.sum()
    entry = first["columns"][0]
    assert entry["column"] == "abc"[fractions.argmax()]
    assert entry["fraction"] == pytest.approx(fractions.max())
    assert float(entry["typical"]) == np.median(rows[nearest, fractions.argmax()])


@pytest.mark.parametrize(("column", "value"), [("rent", 8500), ("zone", "subrub")])
def test_names_the_cell_that_sets_a_row_apart(column, value):
    table = generate_table()
    table[17, column] = value
    notes = []
    [first] = nk.rank_outliers(table, top=1, notify=notes.append).to_dicts()
    assert first["id"] == "F17"
    assert first["columns"][0]["column"] == column
    assert first["columns"][0]["value"] == str(value)
    assert not notes


def test_missing_cells_do_not_make_outliers():
    table = generate_table()
    incomplete_rows = [table["area"].arg_min(), table["area"].arg_max()]
    table[incomplete_rows[0], "rent"] = table[incomplete_rows[1], "zone"] = None
    ranking = nk.rank_outliers(table)
    assert ranking["score"].max() < 2
    entries = ranking["columns"].explode().drop_nulls().struct.unnest()
    assert (entries["value"] != entries["typical"]).all(ignore_nulls=False)


def test_coordinates_count_as_one_column():
    rng = np.random.default_rng(0)
    places = {"lat": [*rng.uniform(50, 51, 60), -33.9], "lon": [*rng.uniform(0, 1, 60), 151.2]}
    [entry] = nk.rank_outliers(places)["columns"][0]
    assert (entry["column"], entry["value"]) == ("lat and lon", "-33.9, 151.2")


def test_duplicates_get_moderate_scores_and_no_columns():
    ranking = nk.rank_outliers({"x": [1.5] * 99 + [4.0], "kind": ["a", "a"] * 50})
    assert ranking["id"][0] == 100
    assert ranking["score"].to_list() == pytest.approx([10] + [1] * 99)
    assert ranking["columns"][1].is_empty()


def test_empty_rows_are_reported_and_keep_other_row_numbers():
    table = {"x": [None, 1.0, 1.1, 1.2, 1.3, 1.4, 9.0], "comment": ["a b c d"] + [None] * 6}
    notes = []
    ranking = nk.rank_outliers(table, notify=notes.append, ignore=["comment"])
    assert (len(ranking), ranking["id"][0], ranking["neighbors"][0][0]) == (6, 7, 6)
    assert "no value" in notes[0]


def test_id_column_is_not_compared():
    table = pd.DataFrame({"serial": [5, 6, 7, 900, 8, 9], "x": [1.0, 1.1, 1.2, 1.3, 1.4, 9.0]})
    assert nk.rank_outliers(table, id="serial")["id"][0] == 9
    assert nk.rank_outliers(table.set_index("serial"))["id"][0] == 9


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (2, {}, "at least 3 rows"),
        (9, {"k": 9}, "less than the 9 rows"),
        (9, {"top": 0}, "'top'"),
        (9, {"id": "absent"}, "called 'absent'"),
    ],
)
def test_rejects_invalid_input(row_count, options, message):
    with pytest.raises(ValueError, match=message):
        nk.rank_outliers(generate_table(row_count), **options)
