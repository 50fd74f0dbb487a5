from datetime import time

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk
from nearkin.tables.columns import ColumnSource
from nearkin.tables.errors import TableError, TableWarning
from nearkin.tables.messages import Option
from nearkin.tables.roles import describe_exclusion, find_point_pairs, infer_roles
from tests.tables.samples import read_content


def infer_role(name, values):
    other = np.linspace(0, 1, len(values))
    return infer_roles(ColumnSource({name: values, "other": other}), None)[0][name]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("temperature", range(20, 220), "number"),
        ("temperature", range(-5, 195), "number"),
        ("depth", range(2, 202), "number"),
        ("x", range(200), "id"),
        ("x", range(1, 201), "id"),
        ("x", [value for value in range(3, 300) if value % 4], "id"),
        ("age", range(1, 90), "number"),
        ("customer_id", range(5000, 9000, 20), "id"),
        ("Order No", range(1001, 1201), "id"),
        ("USERID", range(1001, 1201), "id"),
        ("shop_id", [1, 2, 3] * 20, "category"),
        ("zip", [10001, 90210] * 20, "category"),
    ],
)
def test_integer_column_is_id_only_by_name_or_if_it_counts_rows(name, values, expected):
    assert infer_role(name, list(values)) == expected


def test_literal_digits_are_a_category():
    table = read_content("shop,x\n" + "11,1.5\n12,2.5\n" * 15, text=["shop"])
    assert infer_roles(ColumnSource(table), None)[0] == {"shop": "category", "x": "number"}


@pytest.fixture
def mixed_frame(rng):
    values = rng.uniform(900, 20_000, 60)
    days = pd.Timestamp("2024-01-13") + pd.to_timedelta(rng.integers(0, 300, 60), "D")
    sizes = ["small", "medium", "large"]
    return pd.DataFrame(
        {
            "price": [f"{value:,.2f}" for value in values],
            "sold": days.strftime("%d/%m/%Y"),
            "area": pd.Series(values.round(1).astype(str)).mask(np.arange(60) % 9 == 0, "#N/A"),
            "size": pd.Categorical(rng.choice(sizes, 60), sizes, ordered=True),
            "opens": [time(hour, 30) for hour in rng.integers(0, 24, 60)],
            "member": rng.random(60) < 0.5,
            "code": [f"0{value}" for value in rng.integers(10, 14, 60)],
            "y": values,
        }
    )


def test_auto_model_and_table_model_infer_same_roles(mixed_frame, tmp_path):
    X = mixed_frame.drop(columns="y")
    expected = dict(
        zip(
            X,
            ["number", "date", "number", "ordinal", "time_of_day", "category", "category"],
            strict=True,
        )
    )
    assert nk.AutoKNNRegressor(time_budget=0).fit(X, mixed_frame.y).roles_ == expected
    assert nk.TableModel.fit(mixed_frame, "y", k=3).estimator.roles_ == expected
    X.to_parquet(tmp_path / "x.parquet")
    assert infer_roles(ColumnSource(nk.read_table(tmp_path / "x.parquet")), None)[0] == expected


def test_coordinates_are_paired_by_name():
    names = ["to_northing", "from_easting", "to_easting", "from_northing", "lat", "lon", "home_lat"]
    columns = {name: np.linspace(1, 2, 5) for name in names}
    roles, _ = infer_roles(ColumnSource({name: columns[name] for name in names[:6]}), None)
    assert find_point_pairs(roles) == [
        ("lat", "lon"),
        ("from_easting", "from_northing"),
        ("to_easting", "to_northing"),
    ]
    assert infer_role("easting", np.linspace(1, 2, 5)) == "number"
    with pytest.raises(TableError, match="no partner"):
        infer_roles(ColumnSource({"x": [1.0, 2.0]}), {"x": "easting"})


@pytest.mark.parametrize(
    "values",
    [
        list(range(30)),
        [f"{value:04}" for value in range(30)],
        [f"a b c d {value}" for value in range(30)],
        [7] * 30,
    ],
    ids=["counter", "code", "free text", "constant"],
)
def test_option_in_exclusion_message_includes_column(values):
    table = nk.read_table({"x": values, "other": np.linspace(0, 1, 30)})
    roles, columns = infer_roles(ColumnSource(table), None)
    assert "x" not in columns
    message = describe_exclusion("x", roles["x"], table.schema.kinds["x"])
    [option] = [part for part in message.parts if isinstance(part, Option)]
    assert "x" in infer_roles(ColumnSource(table), option.value)[1]


def test_given_role_converts_column():
    source = ColumnSource({"weight": ["007", "012"], "day": [20240131, 20240202]})
    _, columns = infer_roles(source, {"weight": "number", "day": "date"})
    assert columns["weight"].to_numbers().tolist() == [7, 12]
    assert np.diff(columns["day"].to_numbers()).tolist() == [2]


def test_nested_column_is_left_out_with_warning():
    frame = pl.DataFrame({"tags": [[1], [2, 3]], "x": [1.5, 2.5]})
    with pytest.warns(TableWarning, match="'tags' is left out"):
        assert infer_roles(ColumnSource(frame), None)[0] == {"tags": "ignore", "x": "number"}
    with pytest.raises(TableError, match=r"'tags' .* holds List"):
        infer_roles(ColumnSource(frame), {"tags": "number"})
