import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nearkin as nk
from nearkin.cleaning import donors


def generate_table(row_count=600):
    rng = np.random.default_rng(0)
    area = rng.uniform(30, 150, row_count).round(1)
    is_central = rng.random(row_count) < 0.5
    return pl.DataFrame(
        {
            "id": [f"flat{index}" for index in range(row_count)],
            "area": area,
            "zone": np.where(is_central, "center", "suburb"),
            "rent": (area * 10 + 2000 * is_central).astype(int),
            **{f"noise{index}": rng.normal(size=row_count) for index in range(12)},
        }
    )


def remove_cells(table, names, fraction):
    rng = np.random.default_rng(1)
    masks = {name: pl.Series(rng.random(len(table)) < fraction) for name in names}
    return table.with_columns(table[name].set(mask, None) for name, mask in masks.items()), masks


def test_fills_from_the_columns_that_predict_each_column():
    truth = generate_table()
    table, masks = remove_cells(truth, ["area", "zone", "rent"], 0.1)
    filled = nk.impute_table(table)
    assert filled.schema == table.schema
    assert not filled.null_count().sum_horizontal().item()
    for name, mask in masks.items():
        assert filled[name].filter(~mask).equals(truth[name].filter(~mask))
    is_recoverable = masks["rent"] & ~masks["area"] & ~masks["zone"]
    assert (filled["rent"] - truth["rent"]).filter(is_recoverable).abs().mean() < 120
    assert (filled["zone"] == truth["zone"]).filter(masks["zone"] & ~masks["rent"]).all()
    assert (filled["area"] == filled["area"].round(1)).all()


def test_column_that_receiver_lacks_does_not_pull_it_to_the_average():
    size = np.arange(200.0) ** 1.5
    table = pl.DataFrame({"a": size, "b": 2 * size, "c": 3 * size})
    table[199, "a"] = table[199, "b"] = None
    filled = nk.impute_table(table, k=1)
    assert filled.row(199)[:2] == pytest.approx(table.row(198)[:2])


def test_frequent_missing_patterns_get_the_same_donors(monkeypatch):
    table, _ = remove_cells(generate_table(), ["area", "zone", "rent"], 0.3)
    expected = nk.impute_table(table)
    monkeypatch.setattr(donors, "_MIN_PATTERN_ROWS", 30)
    assert_frame_equal(nk.impute_table(table), expected)


def test_fills_every_dtype_with_a_value_of_that_dtype():
    start = datetime.datetime(2024, 3, 1, 8, 30)
    times = [start + datetime.timedelta(days=day, minutes=day) for day in (0, 1, 2, 90, 91, 92)]
    truth = pl.DataFrame(
        {
            "size": [1.0, 1.1, 1.2, 9.0, 9.1, 9.2],
            "flag": [True] * 3 + [False] * 3,
            "small": pl.Series([1, 2, 3, 250, 252, 254], dtype=pl.UInt8),
            "level": pl.Series(["a"] * 3 + ["b"] * 3, dtype=pl.Enum(["a", "b"])),
            "price": [Decimal(text) for text in ("1.10", "1.20", "1.30", "7.10", "7.20", "7.30")],
            "moment": times,
            "day": [time.date() for time in times],
            "clock": [time.time() for time in times],
            "duration": [time - start for time in times],
        }
    )
    empty_row = pl.DataFrame({"size": [9.11]})
    filled = nk.impute_table(pl.concat([truth, empty_row], how="diagonal"), k=3)
    assert_frame_equal(filled.drop("size"), truth[[*range(6), 4]].drop("size"))


def test_codes_get_a_value_that_occurs():
    table = pl.DataFrame({"x": np.arange(60.0) ** 2, "code": [10, 50, 90] * 20})
    table, _ = remove_cells(table, ["code"], 0.3)
    assert set(nk.impute_table(table)["code"]) == {10, 50, 90}


def test_row_without_values_gets_the_mean_and_the_mode():
    table = {"x": [1, 2, 9, None], "kind": ["b", "a", "a", None]}
    assert nk.impute_table(table, k=1).row(3) == (4, "a")
    assert nk.impute_table({"x": [1.5, None, 2.5]})["x"][1] == 2


def test_ties_do_not_favor_the_first_rows_of_a_sorted_table():
    table = {"kind": ["a", "b"] * 500, "price": [*np.arange(999) + 0.5, None]}
    assert 200 < nk.impute_table(table, k=20)["price"][-1] < 800


def test_reports_columns_that_cannot_be_filled():
    table = {
        "name": ["Ada", "Bo", None, "Di"],
        "empty": [None] * 4,
        "constant": [7, None, 7, 7],
        "x": [1, 2, 3, 5],
    }
    notes = []
    filled = nk.impute_table(table, k=50, notify=notes.append)
    assert filled.to_dict(as_series=False) == table | {"constant": [7] * 4}
    assert ["'name'" in notes[0], "'empty'" in notes[1]] == [True, True]
    assert notes[2] == "Filled 1 cell: 1 in 'constant'."


def test_columns_and_ignore_limit_the_filled_cells():
    table = pd.DataFrame({"x": [1, 2, None, 8], "y": [None, 2, 3, 9], "z": ["1", "oops", "", "3"]})
    filled = nk.impute_table(table, k=1, columns="X", ignore="z", add_indicator=True)
    assert filled.fill_nan(None).to_dict(as_series=False) == {
        "x": [1, 2, 2, 8],
        "y": [None, 2, 3, 9],
        "z": ["1", "oops", "", "3"],
        "x_imputed": [False, False, True, False],
    }


def test_parse_converts_only_what_loses_nothing():
    table = {
        "zip": ["01067", "01067", "80331"],
        "price": ["1.000,5", None, "1.000,7"],
        "mass": ["3 kg", "4 kg", "5 kg"],
        "day": ["31.01.2024", "01.02.2024", "02.02.2024"],
    }
    filled = nk.impute_table(table, parse=True)
    assert filled.row(1) == ("01067", 1000.6, "4 kg", datetime.date(2024, 2, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "'k'"),
        ({"columns": ["z"]}, "called 'z'"),
        ({"columns": ["x"], "ignore": ["x"]}, "in both"),
        ({"ignore": ["x", "x_imputed"]}, "no column left"),
        ({"add_indicator": True}, "already has"),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        nk.impute_table({"x": [1, None, 4], "x_imputed": [3, 5, 8]}, **options)


def test_free_text_and_vectors_are_neither_compared_nor_filled():
    reviews = [f"the room on floor {index} was clean and quiet" for index in range(29)]
    table = pl.DataFrame(
        {
            "review": [*reviews, None],
            "vector": [[1.0, index] for index in range(30)],
            "x": [None, *np.arange(29) + 0.5],
        }
    )
    notes = []
    filled = nk.impute_table(table, notify=notes.append)
    assert_frame_equal(filled, table.with_columns(pl.col("x").fill_null(14.5)))
    assert "'review' is left out" in notes[0]
    assert nk.rank_outliers(table).height == 29
    with pytest.raises(ValueError, match="No column can"):
        nk.impute_table(table.drop("x"))
