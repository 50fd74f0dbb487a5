import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import nearkin as nk
from nearkin.tables.errors import TableError


def run_join(*tables, **options):
    notes = []
    pairs = pl.concat(nk.nearest_rows(*tables, k=1, notify=notes.append, **options))
    return pairs, "\n".join(notes)


@pytest.mark.parametrize("options", [{}, {"latitude": "lat", "longitude": "lon"}])
def test_tables_that_share_only_coordinates_are_joined_by_distance(rng, options):
    home_points, shop_points = rng.uniform(40, 60, (2, 30, 2))
    homes = {"Latitude": home_points[:, 0], "lng": home_points[:, 1], "price": rng.random(30)}
    shops = {
        "lat": shop_points[:, 0],
        "lon": shop_points[:, 1],
        "size": ["lost", *map(str, rng.random(29))],  # an error if it were converted
    }
    pairs, notes = run_join(homes, shops, **options)
    distances = 6371.0088 * haversine_distances(np.radians(home_points), np.radians(shop_points))
    assert pairs["neighbor"].to_list() == (distances.argmin(axis=1) + 1).tolist()
    np.testing.assert_allclose(pairs["distance_km"], distances.min(axis=1))
    assert "'size' is left out" in notes


@pytest.mark.parametrize(
    ("names", "options"),
    [(["easting", "northing"], {}), (["x", "y"], {"easting": "x", "northing": "y"})],
)
def test_projected_coordinates_are_compared_in_their_unit(rng, names, options):
    home_points, station_points = rng.random((2, 50, 2)) * [40_000, 4000] + 4e5
    stations = pd.DataFrame(station_points, columns=names).assign(
        platforms=rng.integers(9, size=50)
    )
    pairs, _ = run_join(pd.DataFrame(home_points, columns=names), stations, **options)
    distances = cdist(home_points, station_points)
    assert pairs["neighbor"].to_list() == (distances.argmin(axis=1) + 1).tolist()
    np.testing.assert_allclose(pairs["distance"], distances.min(axis=1))


def test_absent_feature_is_an_error_that_ignore_resolves(rng):
    stored = pd.DataFrame(rng.random((20, 4)), columns=["age", "income", "debt", "savings"])
    queries = stored[["age", "income"]].assign(visits=1)
    with pytest.raises(TableError, match=r"'debt'.* ignore=\['debt', 'savings'\]"):
        run_join(queries, stored)
    pairs, notes = run_join(queries, stored, ignore=["debt", "savings"])
    assert pairs["neighbor"].equals(pairs["id"])
    assert "'visits' is left out" in notes


def test_no_role_is_suggested_for_column_that_queries_lack():
    stored = {"name": ["Ada", "Bo", "Cy"], "age": [30, 50, 51]}
    _, notes = run_join({"age": [33]}, stored)
    assert "'name' is left out, since the query table has no such column" in notes
    assert "roles" not in notes


def test_roles_restores_category_without_repeats():
    records = [{"name": "A1", "age": 30}, {"name": "B2", "age": 50}, {"name": "C3", "age": 51}]
    pairs, notes = run_join(records)
    assert "roles={'name': 'category'}" in notes
    restored_pairs, notes = run_join(records, roles={"name": "category"})
    assert "left out" not in notes
    np.testing.assert_allclose(restored_pairs["distance"] ** 2, pairs["distance"] ** 2 + 2)


def test_columns_beside_vectors_are_reported_in_the_log(rng, caplog):
    list(nk.nearest_rows(pl.DataFrame({"vector": rng.random((9, 3)), "price": rng.random(9)})))
    assert "'price' is left out" in caplog.text
    assert "ignore=['vector']" in caplog.text


def test_note_on_vectors_as_text_says_how_to_compare_them(rng):
    vectors = [str(row) for row in rng.random((9, 3)).tolist()]
    _, notes = run_join(pl.DataFrame({"embedding": vectors, "price": rng.random(9)}))
    assert "store them as lists" in notes


@pytest.mark.parametrize("id", [None, "site"])
def test_unique_pandas_index_gives_ids(id):
    stored = pd.DataFrame({"x": [1.5, 9.5]}, pd.Index(["near", "far"], name="site"))
    pairs, _ = run_join(pd.DataFrame({"x": [9.0, 2.0]}, [7, 3]), stored, id=id)
    assert pairs.select("id", "neighbor").rows() == [(7, "far"), (3, "near")]


def test_parquet_files_beyond_the_sample_are_searched(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("nearkin.join.inputs._MAX_SAMPLE_VALUES", 10)
    monkeypatch.setattr("nearkin.join.inputs._MIN_SAMPLE_ROWS", 10)
    frame = pd.DataFrame({"x": rng.random(60), "year": [2020] * 30 + [2021] * 30})
    frame.to_parquet(tmp_path / "table", partition_cols=["year"])
    pairs, _ = run_join(tmp_path / "table", scale=False)
    distances = cdist(frame, frame) + np.diag(np.full(60, np.inf))
    np.testing.assert_allclose(pairs["distance"], distances.min(axis=1))
