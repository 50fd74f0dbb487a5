from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.tables.errors import TableError


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5, None, float("nan"), pd.NA], [1, 2.5, None, None, None]),
        ([1, "2.5", "n/a"], [1, 2.5, None]),
        ([10**20, 1], [str(10**20), "1"]),
        ([Decimal("1.500"), Decimal(2)], [1.5, 2]),
        ([True, None, np.False_], ["true", None, "false"]),
        (
            [date(2024, 1, 2), datetime(2024, 1, 3, 4, tzinfo=UTC)],
            [datetime(2024, 1, 2), datetime(2024, 1, 3, 4)],
        ),
        ([timedelta(hours=12), None], [0.5, None]),
        ([None, None, None, [1, 2]], [None, None, None, [1, 2]]),
        ([np.ones(2), np.zeros(2)], [[1, 1], [0, 0]]),
    ],
    ids=str,
)
def test_python_values_are_converted(values, expected):
    for source in (
        {"x": values},
        [{"x": value} for value in values],
        pd.DataFrame({"x": pd.Series(values, dtype=object)}),
    ):
        assert nk.read_table(source).frame["x"].to_list() == expected


def test_pandas_extension_dtypes_are_converted():
    moments = pd.to_datetime(["2024-01-02 03:00", None])
    frame = pd.DataFrame(
        {
            "integer": pd.array([1, None], "Int64"),
            "boolean": pd.array([True, None], "boolean"),
            "category": pd.Categorical([1.0, None]),
            "interval": pd.cut([1, np.nan], [0, 2]),
            "month": moments.to_period("M"),
            "zoned": moments.tz_localize("Asia/Tokyo"),
            "offset": moments.tz_localize(timezone(timedelta(hours=5.5))),
            "sparse": pd.arrays.SparseArray([2.0, np.nan]),
        }
    )
    moment = datetime(2024, 1, 2, 3)
    expected = [(1, "true", "1", "(0, 2]", datetime(2024, 1, 1), moment, moment, 2), (None,) * 8]
    assert nk.read_table(frame).frame.rows() == expected


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.RangeIndex(3), None),
        (pd.Index([0, 1, 2]), None),
        (pd.Index([4, 4, 5]), None),
        (pd.MultiIndex.from_arrays([[1, 2, 3], [1, 2, 3]]), None),
        (pd.RangeIndex(5, 8), ("index", [5, 6, 7])),
        (pd.Index(["a", "c", "b"], name="key"), ("key", ["a", "c", "b"])),
    ],
)
def test_only_unique_non_default_index_is_kept(index, expected):
    table = nk.read_table(pd.DataFrame({"x": [1.5, 2, 3]}, index))
    assert table.schema.names == ["x"]
    assert (None if table.index is None else (table.index.name, table.index.to_list())) == expected


def test_auto_model_accepts_dicts_and_records():
    records = [{"x": index / 7, "kind": "ab"[index % 2]} for index in range(20)]
    model = nk.AutoKNNClassifier(time_budget=0).fit(records, np.arange(20) % 2)
    assert model.predict({"kind": ["b", "a"], "x": [1, 1]}).tolist() == [1, 0]
    assert model.predict({"kind": "b", "x": 1}).tolist() == [1]


def test_invalid_table_in_memory_is_rejected():
    with pytest.raises(TableError, match="names must differ; got 'x'"):
        nk.read_table(pd.DataFrame([[1, 2]], columns=["x", "x"]))
    with pytest.raises(TypeError, match="got ndarray"):
        nk.read_table(np.ones((2, 2)))


def test_dict_of_series_is_aligned_by_index():
    columns = {"a": pd.Series([1, 2], ["p", "q"]), "b": pd.Series([20, 10], ["q", "p"])}
    assert nk.read_table(columns).frame.rows() == [(1, 10), (2, 20)]
