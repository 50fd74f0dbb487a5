import numpy as np
import polars as pl
import pytest

import nearkin as nk
from nearkin.cleaning.number_format import NumberFormat, count_decimals


@pytest.mark.parametrize(
    ("cells", "value", "expected"),
    [
        (["3", "12"], 7.6, "8"),
        (["3.25", "4"], 3.6012, "3.60"),
        (["12.00", "14.00"], 13.5, "13.50"),
        (["3,5", "1.204,5"], 1100.26, "1.100,3"),
        (["1 200", "3 400"], 999, "999"),
        (["1'200.50", "13.25"], 1000, "1'000.00"),
        (["$980", "$1,250.50"], 1001, "$1,001.00"),
        (["(20.00)", "15.50"], -3, "(3.00)"),
        (["-2.5 °C", "4.0 °C"], -0.01, "0.0 °C"),
        (["12.5%", "40.0%"], 0.25, "25.0%"),
        (["70 m2", "85 m2"], 77, "77 m2"),
        (["1.5e-05", "2e-05"], 1.72e-5, "0.000017"),
        (["1.5e-30", "2e-30"], 1.75e-30, "1.75e-30"),
        ([".5", ".25"], 0.4, "0.40"),
        (["0", "-4"], 0, "0"),
    ],
)
def test_format_values_follows_the_column(cells, value, expected):
    table = nk.read_table({"x": cells})
    values = table.frame["x"].to_numpy()
    unit = table.schema.columns["x"].unit
    number_format = NumberFormat.infer(pl.Series(cells), values, unit, table.schema.decimal_mark)
    assert number_format.format_values(np.array([value], float)).to_list() == [expected]


def test_count_decimals_ignores_rare_rounding_noise():
    assert count_decimals(np.array([0.1 + 0.2, 1 / 3, *np.arange(1, 30) / 10])) == 1
    assert count_decimals(np.array([0.0, 1e300])) == 0
