import copy
import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nearkin as nk
from tests.table_model.samples import FEATURES, generate_birds

MODEL_DIRECTORY = Path(__file__).parents[1] / "models"


def dump_state(model):
    state = model.get_state()
    source_rows = pl.read_parquet(state["rows"]["parquet"].tobytes())
    with np.printoptions(threshold=10**6):
        return repr(state) + source_rows.write_csv()


def test_loaded_model_predicts_identically_without_tuning(regressor, tmp_path, monkeypatch):
    nk.save(regressor, tmp_path / "model")
    monkeypatch.setattr("nearkin.auto.model.predict_held_out", None)
    model = nk.load(tmp_path / "model")
    queries = generate_birds(20, 1)
    assert_frame_equal(model.predict(queries), regressor.predict(queries), check_exact=True)
    assert model.info() == json.loads(json.dumps(regressor.info()))


def test_save_does_not_change_model_after_most_rows_are_removed(regressor, tmp_path):
    model = copy.copy(regressor)
    model.remove(model.ids[20:])
    summary = model.info()
    nk.save(model, tmp_path / "model")
    assert model.info() == summary == nk.load(tmp_path / "model").info()


def test_ignored_columns_and_removed_rows_are_not_stored():
    table = generate_birds(60).with_columns(
        secret=pl.format("private{}", pl.int_range(60) % 2),
        remark=pl.format("seen near the old pier {}", pl.int_range(60)),
        color=pl.when(pl.col("tag") == "b0009").then(pl.lit("mauve")).otherwise("color"),
    )
    with pytest.warns(UserWarning, match="'remark' is left out"):
        model = nk.TableModel.fit(table, "species", ignore="secret", k=3)
    assert [word in dump_state(model) for word in ("private", "pier", "mauve")] == [0, 0, 1]
    model.remove("b0009")
    assert not any(word in dump_state(model) for word in ("mauve", "b0009"))


def test_pickle_names_only_public_class_and_omits_removed_row(regressor):
    model = copy.copy(regressor)
    row = generate_birds(1, 1, "new").with_columns(length=44.123456, wingspan=88.654321)
    values = [np.float64(value).tobytes() for value in row["length", "wingspan"].row(0)]
    ids = model.add(row)
    assert all(value in pickle.dumps(model) for value in values)
    model.remove(ids)
    content = pickle.dumps(model)
    assert not any(value in content for value in values)
    assert "new0000" not in dump_state(pickle.loads(content))
    strings = {value for _, value, _ in pickletools.genops(content) if isinstance(value, str)}
    assert {name for name in strings if name.startswith("nearkin")} == {"nearkin"}


def test_ignored_time_is_not_stored():
    table = generate_birds(60).drop("wingspan").with_columns(day=np.arange(60) + 0.5)
    model = nk.TableModel.fit(table, "species", k=3, time="day", ignore="day")
    model.add(generate_birds(2, 1, "n"))
    rows = model.get_state()["rows"]
    assert rows["times"] is None
    assert rows["columns"] == FEATURES


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda state: state["rows"].update(keys=state["rows"]["keys"] + 1),
        lambda state: state["rows"]["columns"].pop(),
        lambda state: state["layout"]["roles"].update(mass="ignore"),
        lambda state: state["layout"].update(id="absent"),
        lambda state: state["layout"].update(index_name=1),
        lambda state: state["layout"]["excluded_kinds"].update(tag="image"),
        lambda state: state["counts"].update(numbered=-1),
    ],
)
def test_from_state_rejects_inconsistent_state(classifier, corrupt):
    state = classifier.get_state()
    corrupt(state)
    with pytest.raises(nk.ModelFileError):
        nk.TableModel.from_state(state)


@pytest.mark.parametrize("task", ["classifier", "regressor"])
def test_version_1_files_load(task):
    """They were fitted to x = 0.5, 1.5, ... 19.5, with y = 2x and the class "low" below 10."""
    model = nk.load(MODEL_DIRECTORY / f"v1-table-{task}.nearkin")
    queries = pl.DataFrame({"x": [2.5, 16.5], "shade": ["dark", "pale"]})
    expected = ["low", "high"] if task == "classifier" else pytest.approx([5, 33], abs=1)
    assert model.predict(queries, coverage=0.8)["prediction"].to_list() == expected
    assert next(model.explain(queries)).neighbors[0].cells == {"x": "2.5", "shade": "dark"}
    assert model.ids[:2] == ["r0", "r1"]
    assert model.info()["held_out"]["rows"] == 20
