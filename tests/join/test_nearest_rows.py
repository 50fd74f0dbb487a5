import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.indexes.disk import rows as disk_rows
from nearkin.join import execution, inputs
from nearkin.tables.errors import TableError

CITIES = """name,lat,lon,people
Paris,48.8566,2.3522,2100000
London,51.5072,-0.1276,8800000
Atlantis,,,0
Suva,-18.1416,178.4419,93000
Apia,-13.8333,-171.7667,36000
"""


def run_join(*tables, **options):
    return pl.concat(nk.nearest_rows(*tables, **options))


def assert_nearest_pairs(pairs, distances, k, first_id):
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    assert pairs["id"].to_list() == np.repeat(np.arange(len(order)) + first_id, k).tolist()
    assert pairs["rank"].to_list() == list(range(1, k + 1)) * len(order)
    assert pairs["neighbor"].to_list() == (order.ravel() + first_id).tolist()
    np.testing.assert_allclose(pairs["distance"], np.take_along_axis(distances, order, 1).ravel())


def mask_diagonal(distances):
    return distances + np.diag(np.full(len(distances), np.inf))


@pytest.fixture
def rows():
    return np.random.default_rng(0).normal(size=(60, 3)) * [1, 50, 0.01]


@pytest.fixture
def cities(tmp_path):
    (tmp_path / "cities.csv").write_text(CITIES)
    return tmp_path / "cities.csv"


def test_table_is_standardized_and_streams_in_row_order(rows, monkeypatch):
    monkeypatch.setattr(execution, "_MAX_BATCH_PAIRS", 21)
    frames = list(nk.nearest_rows(pl.DataFrame(rows), k=3))
    assert len(frames) == 9
    scaled = rows / rows.std(axis=0)
    assert_nearest_pairs(pl.concat(frames), mask_diagonal(cdist(scaled, scaled)), 3, 1)


@pytest.mark.parametrize(
    ("options", "metric"), [({"scale": False}, "euclidean"), ({"metric": "cosine"}, "cosine")]
)
def test_columns_are_not_scaled_on_request_or_for_cosine(rows, options, metric):
    pairs = run_join(pl.DataFrame(rows), k=2, **options)
    assert_nearest_pairs(pairs, mask_diagonal(cdist(rows, rows, metric)), 2, 1)


def test_scales_come_from_searched_table(rows, tmp_path):
    pl.DataFrame(rows[:10])[:, ::-1].write_csv(
        tmp_path / "a.csv", separator=";", decimal_comma=True
    )
    pairs = run_join(tmp_path / "a.csv", pl.DataFrame(rows[10:]), k=4)
    scaled = rows / rows[10:].std(axis=0)
    assert_nearest_pairs(pairs, cdist(scaled[:10], scaled[10:]), 4, 1)


def test_npy_files_are_not_scaled(rows, tmp_path):
    np.save(tmp_path / "a.npy", rows[:7])
    np.save(tmp_path / "b.npy", np.asfortranarray(rows))
    pairs = run_join(tmp_path / "a.npy", tmp_path / "b.npy", k=2, metric="manhattan")
    assert_nearest_pairs(pairs, cdist(rows[:7], rows, "cityblock"), 2, 0)


def test_self_join_excludes_own_row_among_duplicates():
    pairs = run_join(np.zeros((5, 2)), k=2)
    assert pairs["neighbor"].to_list() == [1, 2, 0, 2, 0, 1, 0, 1, 0, 1]
    assert len(run_join(np.eye(3), k=10)) == 6


def test_geo_join_gives_kilometers_and_reports_missing_coordinates(cities):
    notes = []
    pairs = run_join(cities, k=1, id="Name", latitude="lat", longitude="lon", notify=notes.append)
    assert pairs.select("id", "neighbor").rows() == [
        ("Paris", "London"),
        ("London", "Paris"),
        ("Suva", "Apia"),
        ("Apia", "Suva"),
    ]
    assert pairs["distance_km"][0] == pytest.approx(343.5, abs=0.5)
    assert any("line 4" in note for note in notes)


def test_geo_join_applies_show_and_within(cities):
    visits = pl.DataFrame({"Latitude": [51.45, 0.0], "lng": [-0.97, 0.0]})
    pairs = run_join(visits, cities, id="name", ignore="people", show=["people"], within=100)
    assert pairs.drop("distance_km").rows() == [(1, 1, "London", "8800000")]


@pytest.mark.parametrize("metric", [None, "gower"])
def test_rare_categories_affect_distance(metric):
    frame = pl.DataFrame(
        {"town": [f"t{index // 2}" for index in range(100)], "size": [1.5, 1.6] * 50}
    )
    frame[0, "size"] = 90.5
    pairs = run_join(frame, k=1, metric=metric)[2:]
    assert pairs["neighbor"].to_list() == [(index ^ 1) + 1 for index in range(2, 100)]


@pytest.fixture
def parquet_directory(rows, tmp_path):
    frame = pl.DataFrame({"vector": rows, "title": [f"row {index}" for index in range(60)]})
    for index, part in enumerate([frame[:25], frame[:0], frame[25:]]):
        part.cast({"vector": pl.List(pl.Float64)}).write_parquet(tmp_path / f"{index}.parquet")
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


def test_parquet_directory_is_joined_by_vector_column(rows, parquet_directory):
    pairs = run_join(parquet_directory, k=2, show=["title"])
    assert_nearest_pairs(pairs, mask_diagonal(cdist(rows, rows)), 2, 1)
    assert pairs["neighbor_title"].to_list() == [f"row {index - 1}" for index in pairs["neighbor"]]


def test_rows_beyond_memory_budget_are_searched_on_disk(rows, parquet_directory, monkeypatch):
    for module in (inputs, disk_rows):
        monkeypatch.setattr(module, "parse_memory_budget", lambda memory: 1000)
    np.save(parquet_directory / "rows.npy", rows)
    for source, first_id in ((parquet_directory, 1), (parquet_directory / "rows.npy", 0)):
        assert_nearest_pairs(run_join(source, k=2), mask_diagonal(cdist(rows, rows)), 2, first_id)


def test_cluster_join_matches_local_join(rows, parquet_directory):
    distributed = pytest.importorskip("distributed")
    queries = pl.DataFrame({"vector": rows[:5] + 0.1})
    with distributed.LocalCluster(
        n_workers=2, processes=False, dashboard_address="127.0.0.1:0"
    ) as cluster:
        for tables in ([parquet_directory], [queries, parquet_directory]):
            remote = run_join(*tables, k=3, id="title", scheduler=cluster.scheduler_address)
            assert remote.equals(run_join(*tables, k=3, id="title"))


def test_query_file_without_rows_gives_empty_result(cities, tmp_path):
    (tmp_path / "none.csv").write_text("lat,lon,people\n")
    assert run_join(tmp_path / "none.csv", cities).columns == ["id", "rank", "neighbor", "distance"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": ["peeple"]}, "Did you mean 'people'"),
        ({"id": "nam"}, "Did you mean 'name'"),
        ({"latitude": "lat"}, "latitude and longitude"),
        ({"latitude": "lon", "longitude": "lat"}, "178.442 on line 5 .* not a latitude"),
        ({"latitude": "name", "longitude": "lon"}, "numeric coordinates"),
        ({"scheduler": "unused"}, "directory of Parquet"),
        ({"other": np.eye(2)}, "not one of each"),
        ({"ignore": ["name", "lat", "lon", "people"]}, "no column left"),
    ],
)
def test_nearest_rows_rejects_invalid_options(cities, options, message):
    with pytest.raises(TableError, match=message):
        run_join(cities, **options)


def test_nearest_rows_rejects_pickled_array(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}]]), allow_pickle=True)
    with pytest.raises(ValueError, match="file of numbers"):
        run_join(tmp_path / "a.npy")


def test_nearest_rows_rejects_negative_within():
    rows = np.array([[1.0, 1], [2, 2]])
    with pytest.raises(ValueError, match="0 or more"):
        nk.nearest_rows(rows, k=1, within=-1)
    assert len(pl.concat(nk.nearest_rows(rows, k=1, metric="inner_product", within=-1))) == 2
