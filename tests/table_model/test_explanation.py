import numpy as np
import polars as pl
import pytest
from sklearn.metrics.pairwise import haversine_distances

import nearkin as nk
from tests.table_model.samples import generate_birds


@pytest.mark.parametrize("top", [None, 2])
@pytest.mark.parametrize("model_name", ["classifier", "regressor"])
def test_neighbors_are_source_rows_that_sum_to_prediction(request, model_name, top):
    model = request.getfixturevalue(model_name)
    source_rows = {row["tag"]: row for row in generate_birds(150).to_dicts()}
    queries = generate_birds(6, 1, "new")
    predictions = model.predict(queries).to_dicts()
    for row, expected in zip(model.explain(queries, top=top), predictions, strict=True):
        assert row.id == expected["tag"]
        for neighbor in row.neighbors:
            source_row = source_rows[neighbor.id]
            assert neighbor.target == source_row[model.target]
            assert float(neighbor.cells["mass"]) == source_row["mass"]
            assert neighbor.cells["color"] == source_row["color"]
        listed_weight = sum(neighbor.weight for neighbor in row.neighbors)
        assert listed_weight + row.others.weight + row.base_rate.weight == pytest.approx(1)
        if model_name == "regressor":
            total = sum(neighbor.weight * neighbor.target for neighbor in row.neighbors)
            assert total + row.others.adds == pytest.approx(expected["prediction"])
        for name in row.probabilities or ():
            total = sum(neighbor.weight for neighbor in row.neighbors if neighbor.target == name)
            total += row.others.adds.get(name, 0) + row.base_rate.adds[name]
            assert total == pytest.approx(expected[f"probability_{name}"])


def test_training_row_is_not_its_own_neighbor(classifier):
    (row,) = classifier.explain(ids="b0007")
    assert row.label == generate_birds(150)["species"][7]
    assert "b0007" not in [neighbor.id for neighbor in row.neighbors]


def test_ids_select_query_rows(classifier):
    queries = generate_birds(9, 1)
    assert [row.id for row in classifier.explain(queries.drop("tag"), ids=[4, 2])] == ["2", "4"]
    with pytest.raises(ValueError, match="no row with the id 'b9'"):
        list(classifier.explain(queries, ids=["b9"]))


def test_haversine_distances_are_in_kilometers(rng):
    table = pl.DataFrame({"y": rng.uniform(50, 55, 60), "x": rng.uniform(-5, 5, 60)})
    table = table.with_columns(rain=pl.col("y") + pl.col("x"))
    model = nk.TableModel.fit(table, "rain", latitude="y", longitude="x", k=3, metric="haversine")
    (row,) = model.explain(pl.DataFrame({"y": [52.0], "x": [0.5]}))
    angles = haversine_distances(np.radians([[52, 0.5]]), np.radians(table["y", "x"]))[0]
    assert row.distance_unit == "km"
    actual = {int(neighbor.id) - 1: neighbor.distance for neighbor in row.neighbors}
    expected = {index: 6371 * angles[index] for index in np.argsort(angles)[:3]}
    assert actual == pytest.approx(expected, 1e-4)
    with pytest.raises(ValueError, match=r"Row 2 of .*'152' in column 'y'"):
        model.predict(pl.DataFrame({"y": [52.0, 152], "x": [0.5, 0]}))
