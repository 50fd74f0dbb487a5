"""Comparable cases: display-only columns, markers, the sum in words, and the HTML page."""

import copy
import dataclasses
import pickle
import re
from collections import defaultdict

import numpy as np
import polars as pl
import pytest

import nearkin as nk
from nearkin.table_model.explanation import Contribution
from nearkin.table_model.explanation_text import describe_sum
from nearkin.tables.errors import TableError, TableWarning
from tests.report.browser import open_page, requires_chromium
from tests.samples import generate_loans
from tests.table_model.samples import generate_birds

MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}'


def generate_sales(row_count, seed):
    rng = np.random.default_rng(seed)
    table = pl.DataFrame(
        {
            "sale_id": [f"s{seed}-{index}" for index in range(row_count)],
            "address": [f"{index} {MARKUP}" for index in range(row_count)],
            "owner": "Confidential",
            "rooms": rng.integers(1, 7, row_count),
            "area": rng.integers(40, 200, row_count),
            "lat": rng.uniform(50, 50.2, row_count),
            "lon": rng.uniform(4, 4.3, row_count),
        }
    )
    value = 1000 * pl.col("area") + 20_000 * pl.col("rooms") + 1e6 * (pl.col("lat") - 49.9)
    return table.with_columns(price=value + rng.normal(0, 5000, row_count))


@pytest.fixture(scope="module")
def sales_model():
    return nk.TableModel.fit(generate_sales(200, 0), "price", show="address", ignore="owner")


def test_shown_column_is_stored_but_is_no_feature(sales_model):
    model = copy.copy(sales_model)
    queries = generate_sales(3, 1)
    assert model.predict(queries.drop("address")).equals(model.predict(queries))
    assert "address" not in model.estimator.roles_
    model.add(queries[:1].with_columns(address=pl.lit("Elm Row")))
    model.add(queries[1:2].drop("address"))
    first, second, _ = pickle.loads(pickle.dumps(model)).explain(queries)
    assert first.cells["address"] == f"0 {MARKUP}"
    assert first.neighbors[0].cells["address"] == "Elm Row"
    assert second.neighbors[0].cells["address"] is None
    assert "owner" not in first.neighbors[0].cells


def test_shown_column_can_also_be_the_time():
    table = generate_birds(60).drop("wingspan").with_columns(day=pl.int_range(60) // 2)
    model = nk.TableModel.fit(table[:50], "species", k=3, time="day", show="day")
    model.add(table[50:])
    assert next(model.explain(ids="b0055")).cells["day"] == "27"


def test_markers_agree_for_equal_values_and_cover_location(sales_model):
    marked_columns = set()
    for row in sales_model.explain(generate_sales(10, 1)):
        markers = defaultdict(set)
        for neighbor in row.neighbors:
            markers[neighbor.cells["rooms"]].add(
                ("rooms" in neighbor.near, "rooms" in neighbor.far)
            )
            marked_columns.update(neighbor.near)
            assert neighbor.differences["area"] == int(neighbor.cells["area"]) - int(
                row.cells["area"]
            )
        assert all(len(kinds) == 1 for kinds in markers.values())
    assert {"lat", "lon", "rooms"} <= marked_columns


def test_average_and_adjustments_sum_to_prediction(sales_model):
    queries = generate_sales(2, 1)
    queries[1, "area"] = None
    with pytest.warns(TableWarning, match="missing values"):
        complete, incomplete = sales_model.explain(queries, coverage=0.8)
    _, prediction, lower, upper, _ = sales_model.predict(queries[:1], coverage=0.8).row(0)
    assert (complete.interval.lower, complete.interval.upper) == pytest.approx((lower, upper))
    assert complete.neighbor_average + complete.linear_adjustment == pytest.approx(prediction)
    targets = [neighbor.target for neighbor in complete.neighbors]
    assert min(targets) < complete.neighbor_average < max(targets)
    amount = re.findall(r"([\d,]+) for how", describe_sum(complete, "price"))[0].replace(",", "")
    assert float(amount) == pytest.approx(abs(complete.linear_adjustment), abs=1)
    assert "for missing values" in describe_sum(incomplete, "price")


@pytest.mark.parametrize("scale", [0.01, 30, 400_000])
def test_printed_value_terms_sum_to_printed_prediction(sales_model, rng, scale):
    [row] = sales_model.explain(generate_sales(1, 1))
    for average, adjustment in scale * rng.uniform([1, -0.5], [2, 0.5], (50, 2)):
        row = dataclasses.replace(
            row,
            prediction=average + adjustment,
            neighbor_average=average,
            linear_adjustment=adjustment,
        )
        text = describe_sum(row, "price").replace(",", "").replace("subtracts ", "-")
        _, *terms, total = map(float, re.findall(r"-?\d+(?:\.\d+)?", text))
        assert sum(terms) == pytest.approx(total, rel=1e-12)
        assert terms == pytest.approx([average, adjustment], abs=scale / 500)


def test_printed_probability_terms_sum_to_printed_probability(sales_model):
    [row] = sales_model.explain(generate_sales(1, 1))
    row = dataclasses.replace(
        row,
        probabilities={"yes": 0.9982, "no": 0.0018},
        listed=Contribution(5, 0.6784, {"yes": 0.6784}),
        others=Contribution(11, 0.31945, {"yes": 0.31945}),
        base_rate=Contribution(0, 0.00215, {"yes": 0.00035, "no": 0.0018}),
    )
    text = describe_sum(row, "default", "yes")
    assert re.findall(r"([\d.]+)% f", text) == ["99.8", "67.8", "32.0", "0.0"]


def test_page_rejects_too_many_rows_and_table_names(sales_model, tmp_path, monkeypatch):
    monkeypatch.setattr("nearkin.table_model.explanation_page._MAX_ROWS", 3)
    with pytest.raises(TableError, match="at most 3 rows"):
        sales_model.write_explanations(tmp_path / "a.html")
    with pytest.raises(ValueError, match="is a name for a table"):
        sales_model.write_explanations(tmp_path / "a.csv", ids="s0-1")
    assert not list(tmp_path.iterdir())


@requires_chromium
def test_price_page_shows_interval_cases_and_text_as_text(sales_model, tmp_path):
    queries = generate_sales(3, 1)
    assert sales_model.write_explanations(tmp_path / "a.html", queries, ids="s1-2", top=4) == 1
    (row,) = sales_model.explain(queries, ids="s1-2", top=4)
    with open_page(tmp_path / "a.html") as page:
        assert page.inner_text("h2") == f"Row s1-2: 2 {MARKUP}"
        panel = page.inner_text(".panel")
        assert f"{row.prediction:,.0f}" in panel
        assert f"90% interval {row.interval.lower:,.0f} to {row.interval.upper:,.0f}" in panel
        assert "a local linear fit" in panel
        headers = page.locator(".cases thead th").all_inner_texts()
        assert headers[2:] == [neighbor.id for neighbor in row.neighbors]
        cells = page.locator(".cases tr", has_text="area").locator("td").all_inner_texts()
        difference = int(row.neighbors[-1].cells["area"]) - int(row.cells["area"])
        assert cells[-1].replace("\N{MINUS SIGN}", "-").endswith(f" {difference:+}")


@requires_chromium
def test_rare_class_page_shows_weight_of_base_rate(rng, tmp_path):
    X, y = generate_loans(rng, 600)
    table = {"debt": X[:, 0], "age": X[:, 1], MARKUP: np.where(y, "default", "repaid")}
    model = nk.TableModel.fit(table, MARKUP, k=30)
    model.write_explanations(tmp_path / "a.html", ids=7)
    (row,) = model.explain(ids=7)
    with open_page(tmp_path / "a.html") as page:
        assert MARKUP in page.inner_text("h1")
        sentence = page.inner_text(".sum")
        assert sentence.startswith(f"The {row.probabilities['default']:.1%} for default")
        assert f"base rate, which has {row.base_rate.weight:.1%}" in sentence
