import pickle
from datetime import time

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin as nk
from nearkin.tables.columns import ColumnSource
from nearkin.tables.encoding import ColumnEncoder, FeatureEncoder, fit_encoder
from nearkin.tables.errors import CellError, TableError
from tests.tables.samples import read_content

BOOLEAN_COLUMNS = [[True, False], [1, 0], [1.0, 0.0], ["TRUE", "false"], ["1", "0"], ["yes", "no"]]


@pytest.mark.parametrize("training_values", BOOLEAN_COLUMNS, ids=str)
@pytest.mark.parametrize("roles", [None, {"member": "category"}])
def test_boolean_spellings_encode_alike(training_values, roles):
    _, encoder, expected = fit_encoder(ColumnSource({"member": training_values}), roles)
    for values in BOOLEAN_COLUMNS:
        for frame in (pd.DataFrame({"member": values}), pl.DataFrame({"member": values})):
            np.testing.assert_array_equal(
                encoder.transform(ColumnSource(frame)).features, expected.features
            )


@pytest.mark.parametrize(
    ("training", "later"), [(["2.0", "7.0"], [2, 7]), ([2, 7], ["2.0", "7.0"])]
)
def test_integer_level_matches_with_or_without_decimal(training, later):
    _, encoder, expected = fit_encoder(ColumnSource({"shop": training}), {"shop": "category"})
    np.testing.assert_array_equal(
        encoder.transform(ColumnSource({"shop": later})).levels, expected.levels
    )


def test_table_model_accepts_either_boolean_spelling(rng):
    frame = pl.DataFrame({"member": np.arange(40) % 2 == 0, "noise": rng.normal(size=40)})
    frame = frame.with_columns(y=pl.when("member").then(pl.lit("in")).otherwise(pl.lit("out")))
    as_digits = frame.cast({"member": pl.Int8})
    for training, later in ((frame, as_digits), (as_digits, frame)):
        model = nk.TableModel.fit(training, "y", k=3)
        predictions = model.predict(later.cast({"member": pl.String}))
        assert predictions["prediction"].to_list() == frame["y"].to_list()


def test_time_of_day_wraps_at_midnight():
    times = {"departure": ["00:02", "06:00", "12:00", "18:00", "23:00"]}
    pairs = pl.concat(nk.nearest_rows({"departure": [time(23, 58)]}, times, k=2))
    assert pairs["neighbor"].to_list() == [1, 5]


def test_time_of_day_predicts_target_that_jumps_at_midnight(rng):
    minutes = rng.integers(0, 1440, 200)
    X = pd.DataFrame({"departure": [f"{value // 60:02}:{value % 60:02}" for value in minutes]})
    assert nk.AutoKNNRegressor().fit(X[:150], minutes[:150]).score(X[150:], minutes[150:]) > 0.9


def test_projected_coordinates_share_one_scale(rng):
    homes, stations = rng.random((2, 100, 2)) * [40_000, 4_000] + 4e5
    expected = np.linalg.norm(homes[:, None] - stations, axis=2).argmin(axis=1)
    home_frame, station_frame = (
        pd.DataFrame(points, columns=["easting", "northing"]) for points in (homes, stations)
    )
    pairs = pl.concat(nk.nearest_rows(home_frame, station_frame, k=1))
    assert pairs["neighbor"].to_list() == (expected + 1).tolist()


def test_saved_encoder_keeps_conventions_of_training_table():
    training = {
        "price": ["1,5", "2,5", "3"],
        "sold": ["13/01/2024", "02/03/2024", "14/01/2024"],
        "zip": ["01067", "80331", "01067"],
        "opens": ["8:00", "9:00", "10:00"],
    }
    roles, encoder, _ = fit_encoder(ColumnSource(training), None)
    states = pickle.loads(pickle.dumps([column.get_state() for column in encoder.column_encoders]))
    restored = FeatureEncoder(list(map(ColumnEncoder.from_state, states)), list(roles))
    ambiguous = {"price": "1.234", "sold": "01/02/2024", "zip": 1067, "opens": "1:30 PM"}
    explicit = {"price": 1234, "sold": "2024-02-01", "zip": "01067", "opens": time(13, 30)}
    rows = restored.transform(ColumnSource(ambiguous))
    np.testing.assert_array_equal(rows.features, encoder.transform(ColumnSource(explicit)).features)
    assert not rows.unknown.any()


def test_encoder_saved_without_schema_keeps_its_levels():
    state = {
        "names": ["answer"],
        "role": "category",
        "levels": ["n/a", "yes", "1e+16"],
        "learnt_levels": 3,
        "cycle_days": [],
        "flags_blanks": False,
        "fill": np.zeros(3),
    }
    encoder = FeatureEncoder([ColumnEncoder.from_state(state)], ["answer"])
    assert encoder.transform(
        ColumnSource({"answer": ["N/A", "Yes", None]})
    ).levels.ravel().tolist() == [0, 1, -1]


def test_cell_error_has_position_for_frame_and_line_for_table():
    _, encoder, _ = fit_encoder(ColumnSource({"lat": [1.5, 2.5], "lon": [3.5, 4.5]}), None)
    with pytest.raises(
        CellError, match=r"Row 1 of column 'lat' holds 'north'.*read_table"
    ) as error:
        encoder.transform(ColumnSource({"lat": ["1", "north"], "lon": [1, 2]}))
    assert (error.value.row_index, error.value.column) == (1, "lat")
    table = read_content("lat,lon\n1,2\n\n95,2\n")
    with pytest.raises(
        TableError, match=r"Line 4 .* '95' in column 'lat', which is not a latitude"
    ):
        encoder.transform(ColumnSource(table))


def test_column_names_that_resemble_patterns_are_literal():
    frame = pd.DataFrame(
        {"*": ["a", "b", "a"], "^x$": ["1,5", "2,5", "3,5"], "": [time(1)] * 2 + [time(2)]}
    )
    roles, _, rows = fit_encoder(ColumnSource(frame), None)
    assert list(roles.values()) == ["category", "number", "time_of_day"]
    assert rows.features[:, 2].tolist() == [1.5, 2.5, 3.5]


def test_category_without_values_has_one_constant_feature():
    _, encoder, rows = fit_encoder(ColumnSource({"x": [None, None]}), {"x": "category"})
    assert rows.features.tolist() == [[0], [0]]
    assert encoder.transform(ColumnSource({"x": ["a"]})).unknown.all()
