import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nearkin as nk
from nearkin.tables.errors import TableWarning
from tests.interrupts import assert_update_is_atomic
from tests.table_model.samples import generate_birds

MASS_OFFSET = pl.col("mass") + 0.001  # an exact copy is never a neighbor, whatever its group


def get_neighbor_ids(model, id):
    """Go through a copy, to check that the saved state has the groups and times too."""
    return [neighbor.id for neighbor in next(copy.copy(model).explain(ids=id)).neighbors]


@pytest.mark.parametrize("option", ["group", "time"])
def test_added_row_has_no_neighbors_from_its_group_or_period(option):
    table = generate_birds(160).drop("wingspan").with_columns(visit=np.arange(160) // 8)
    model = copy.copy(nk.TableModel.fit(table, "species", k=3, **{option: "visit"}))
    model.add(table[20:21].with_columns(MASS_OFFSET, tag=pl.lit("copy")))
    assert not set(get_neighbor_ids(model, "copy")) & set(table.filter(visit=2)["tag"])
    assert "copy" not in get_neighbor_ids(model, "b0020")
    if option == "group":
        model.add(table[90:91].with_columns(MASS_OFFSET, tag=pl.lit("ungrouped")).drop("visit"))
        assert "b0090" in get_neighbor_ids(model, "ungrouped")


@pytest.mark.parametrize("is_literal", [False, True])
def test_group_spellings_follow_one_rule_at_fit_and_add(is_literal):
    table = generate_birds(40).drop("wingspan").with_columns(visit=pl.int_range(40).cast(pl.String))
    duplicate = table[7].with_columns(MASS_OFFSET, tag=pl.lit("copy"), visit=pl.lit("007"))
    text = ["visit"] if is_literal else []
    model = nk.TableModel.fit(
        pl.concat([table, duplicate]), "species", k=3, group="visit", text=text
    )
    assert ("b0007" in get_neighbor_ids(model, "copy")) == is_literal
    model.add(generate_birds(1, 1, "n").with_columns(visit=pl.lit("99")))
    assert ("b0007" in get_neighbor_ids(model, "copy")) == is_literal


def test_add_then_remove_of_new_class_restores_predictions(classifier):
    model = copy.copy(classifier)
    skuas = generate_birds(6, 2, "s").with_columns(
        species=pl.lit("Skua"), length=pl.col("length") / 8 + 50
    )
    with pytest.warns(TableWarning, match="'length' has drifted"):
        assert model.add(skuas) == skuas["tag"].to_list()
    model = copy.copy(model)
    assert model.predict(skuas[:2])["prediction"].to_list() == ["Skua"] * 2
    assert next(model.explain(skuas)).neighbors[0].id == "s0000"
    assert model.remove(table=skuas) == 6
    queries = generate_birds(30, 1)
    assert_frame_equal(model.predict(queries), classifier.predict(queries))
    assert model.ids == classifier.ids


@pytest.mark.parametrize("name", ["wingspan", "mass"])
def test_add_requires_force_for_other_units(regressor, name):
    model = copy.copy(regressor)
    rows = generate_birds(3, 1, "n").with_columns(pl.col(name) * 10)
    with pytest.raises(ValueError, match=f"'{name}' has drifted.* other units.* force=True"):
        model.add(rows)
    assert model.info() == regressor.info()
    with pytest.warns(TableWarning, match=f"'{name}' has drifted.* other units"):
        assert len(model.add(rows, force=True)) == 3


def test_rejected_update_changes_nothing(classifier):
    model = copy.copy(classifier)
    with pytest.raises(ValueError, match=r"already has the id 'b0000'.*replace=True"):
        model.add(generate_birds(3, 1))
    with pytest.raises(ValueError, match=r"both on row 1 .* and on row 3"):
        model.add(pl.concat([generate_birds(2, 1, "n")] * 2))
    with pytest.raises(TableWarning, match="has drifted"):  # warnings are errors in these tests
        model.add(generate_birds(3, 1, "n").with_columns(pl.col("mass") * 10), force=True)
    with pytest.raises(ValueError, match="no row with the id 'nobody'"):
        model.remove(["b0001", "nobody"])
    with pytest.raises(ValueError, match="at least 2 rows"):
        model.remove(model.ids)
    assert model.ids == classifier.ids
    assert model.info() == classifier.info()


def test_replace_overwrites_row_with_same_id(classifier):
    model = copy.copy(classifier)
    model.add(generate_birds(150)[3].with_columns(species=pl.lit(" TERN")), replace=True)
    (row,) = model.explain(ids="b0003")
    assert (len(model), row.label) == (150, "Tern")


def test_row_numbers_count_missing_targets_and_are_never_reused():
    table = pd.DataFrame({"x": [1.5, 2, 3, 11, 12, 13], "y": [0, None, 0, 1, 1, 1]})
    with pytest.warns(TableWarning, match="target 'y': 1, the first on row 2"):
        model = nk.TableModel.fit(table, "y", k=1)
    model.remove(6)
    assert model.add(pd.DataFrame({"x": [7.0], "y": ["1.0"]})) == ["7"]
    assert model.ids == ["1", "3", "4", "5", "7"]
    assert model.predict(table)["prediction"].to_list() == [0, 0, 0, 1, 1, 1]


def test_remove_does_not_take_ids_from_feature_named_id():
    table = pl.DataFrame({"ID": [1, 1, 2, 2, 3, 3], "x": np.arange(6) / 2, "y": list("aaabbb")})
    model = nk.TableModel.fit(table, "y", k=1)
    with pytest.raises(ValueError, match="'row'"):
        model.remove(table=table[-1])
    assert model.remove(table=pl.DataFrame({"Row": [6]})) == 1


@pytest.mark.parametrize("id_format", ["{:03}", "{}", "{}.0"])
def test_integer_ids_match_in_any_format(id_format):
    ids = [id_format.format(number) for number in range(30)]
    table = generate_birds(30).with_columns(tag=pl.Series(ids))
    model = nk.TableModel.fit(table, "species", id="tag", k=3)
    rows = generate_birds(2).with_columns(tag=pl.Series(["7", "8.0"]))
    with pytest.raises(ValueError, match=r"already has the id .* and 1 more"):
        model.add(rows)
    assert model.add(rows, replace=True) == ids[7:9]
    assert model.remove([9, "9.0"]) == 1
    assert sorted(model.ids) == sorted(ids[:9] + ids[10:])


@pytest.mark.parametrize("operation", ["replace", "remove"])
def test_update_is_atomic(operation):
    table = generate_birds(40).drop("wingspan").with_columns(visit=np.arange(40) // 4)
    original = nk.TableModel.fit(table, "species", k=3, group="visit")
    new_rows = table[:2].with_columns(species=pl.lit("Skua"), color=pl.lit("Pink"))

    def update(model):
        if operation == "replace":
            model.add(new_rows, replace=True)
        else:
            model.remove(table["tag"][:2])

    def observe(model):
        return copy.copy(model).ids, model.info(), model.predict(table[:4]).rows()

    assert_update_is_atomic(lambda: copy.copy(original), update, observe, max_steps=30)


def test_streams_keep_the_state_that_they_started_with(classifier):
    model = copy.copy(classifier)
    queries = generate_birds(20, 1)
    predictions = model.predict_chunks(queries)
    explanations = model.explain(queries)
    training_explanations = model.explain(ids="b0000")
    model.remove(model.ids[:50])
    assert_frame_equal(pl.concat(predictions), classifier.predict(queries), check_exact=True)
    assert list(explanations) == list(classifier.explain(queries))
    assert list(training_explanations) == list(classifier.explain(ids="b0000"))


def test_updating_the_estimator_leaves_the_model_unchanged(classifier):
    model = copy.copy(classifier)
    model.estimator.remove([0, 1])
    assert copy.copy(model).info() == classifier.info()


def test_readers_see_whole_states_during_updates(classifier):
    model = copy.copy(classifier)
    queries = generate_birds(5, 1, "n")
    new_rows = queries.with_columns(species=pl.lit("Skua"))

    def predict_labels():
        return model.predict(queries).columns

    def explain_neighbors():
        return [row.neighbors[0].id for row in model.explain(queries, top=1)]

    readers = [predict_labels, explain_neighbors]
    old_results = [read() for read in readers]
    model.add(new_rows)
    new_results = [read() for read in readers]
    stop_event = threading.Event()

    def run_reader(read, *valid_results):
        while not stop_event.is_set():
            assert read() in valid_results

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(run_reader, readers, old_results, new_results)
        try:
            for _ in range(10):
                model.remove(new_rows["tag"])
                model.add(new_rows)
        finally:
            stop_event.set()
        assert len(list(results)) == 2


def test_concurrent_adds_lose_no_rows(classifier):
    model = copy.copy(classifier)
    new_rows = generate_birds(24, 1, "n")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.add, new_rows.iter_slices(2)))
    assert sorted(copy.copy(model).ids) == sorted([*classifier.ids, *new_rows["tag"]])
