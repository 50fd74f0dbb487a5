"""Model files and pickles of automatic models."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.auto import evaluation
from nearkin.auto.estimators import get_auto_model
from nearkin.auto.model import AutoModel
from tests.auto.assertions import assert_same_answers


@pytest.mark.parametrize("mmap", [False, True])
def test_load_restores_model_without_tuning(model_and_data, tmp_path, monkeypatch, mmap):
    model, X, y = model_and_data
    nk.save(model, tmp_path / "model")
    monkeypatch.delattr(evaluation, "select_ensemble")
    loaded = nk.load(tmp_path / "model", mmap=mmap)
    assert loaded.get_params() == model.get_params()
    assert loaded.held_out_score() == model.held_out_score()
    assert_same_answers(loaded, model, X[300:])
    assert_same_answers(AutoModel.from_state(model.get_state()), model, X[300:])
    for estimator in (model, loaded):
        estimator.remove(range(0, 300, 7))
        estimator.add(X[300:400], y[300:400])
    assert_same_answers(loaded, model, X[400:])


def test_overwritten_mapped_file_raises_error(model_and_data, tmp_path):
    model, X, y = model_and_data
    nk.save(model, tmp_path / "model")
    loaded = nk.load(tmp_path / "model", mmap=True)
    model.remove(range(100))
    nk.save(model, tmp_path / "smaller")
    shutil.copyfile(tmp_path / "smaller", tmp_path / "model")
    for operation in (
        lambda: loaded.predict(X[:1]),
        lambda: loaded.add(X[:1], y[:1]),
        lambda: loaded.remove([0]),
        lambda: nk.save(loaded, tmp_path / "copy"),
    ):
        with pytest.raises(OSError, match="has changed since it was memory-mapped"):
            operation()


def test_save_and_pickle_do_not_change_model(rng, tmp_path):
    X = rng.standard_normal((30, 2))
    model = nk.AutoKNNRegressor(time_budget=0).fit(X, X[:, 0])
    state = get_auto_model(model)
    nk.save(model, tmp_path / "model")
    pickle.dumps(model)
    assert get_auto_model(model) is state
    assert state.cached_held_out is None


def test_pickle_names_only_public_class(model_and_data):
    serialized = pickle.dumps(model_and_data[0])
    assert b"AutoKNN" in serialized
    assert b"nearkin." not in serialized


def test_pickle_of_unfitted_estimator_keeps_parameters():
    model = nk.AutoKNNClassifier(n_neighbors=3, class_weight="balanced")
    restored = pickle.loads(pickle.dumps(model))
    assert restored.get_params() == model.get_params()
    assert not hasattr(restored, "classes_")


@pytest.mark.parametrize(
    ("key_path", "corrupt"),
    [
        (("rows", "targets"), lambda codes: codes + 1),
        (("rows", "ids"), np.zeros_like),
        (("rows", "levels"), lambda levels: levels + 1),
        (("rows", "features"), lambda features: features[:, 1:]),
        (("rows", "features"), lambda features: features * np.nan),
        (("classes", "code_count"), lambda count: count - 1),
        (("members", 0, "votes", 0, "k"), lambda k: -k),
        (("members", 0, "votes", 0, "ridge"), lambda _: 0.1),
        (("members", 0, "level_coordinates", 0), lambda embedding: embedding[1:]),
        (("members", 0, "transform"), lambda _: np.ones((2, 2))),
        (("calibration", "prior_strength"), lambda _: 0.0),
        (("scaling", "scale"), np.zeros_like),
        (("held_out", "answers"), lambda estimates: estimates[:, 1:]),
        (("fields", 0, "fill"), lambda fill: fill[1:]),
    ],
)
def test_from_state_rejects_inconsistent_state(fitted_models, key_path, corrupt):
    state = copy.deepcopy(fitted_models["classification"][0].get_state())
    parent = state
    for key in key_path[:-1]:
        parent = parent[key]
    parent[key_path[-1]] = corrupt(parent[key_path[-1]])
    with pytest.raises(nk.ModelFileError):
        nk.AutoKNNClassifier.from_state(state)


def create_version_1_table():
    index = np.arange(60)
    return pd.DataFrame(
        {
            "size": np.where(index % 11 == 3, np.nan, index**2 % 17 / 2),
            "kind": np.array(["ash", "elm", "oak"])[index % 3],
            "street": [f"street {number}" for number in index % 27],
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(index * 37 % 900, "D"),
            "lat": index * 7 % 13 / 2,
            "lon": index * 5 % 11 / 2,
        }
    )


@pytest.mark.parametrize("task", ["classifier", "regressor"])
def test_version_1_files_give_recorded_answers(task):
    """The files were fitted on 40 rows of this table and then updated. Never rewrite them."""
    stem = Path(__file__).parents[1] / "models" / f"v1-auto-{task}"
    expected = json.loads(stem.with_suffix(".json").read_text())
    model = nk.load(stem.with_suffix(".nearkin"))
    answers = model.answer(create_version_1_table().replace("oak", "yew")[52:], coverage=0.8)
    numbers = answers.intervals if task == "regressor" else answers.probabilities
    np.testing.assert_allclose(numbers, expected["numbers"], atol=1e-6)
    assert answers.unusual.tolist() == expected["unusual"]
    assert model.held_out_score() == pytest.approx(expected["score"])
    assert model.ids_.tolist() == [0, *range(2, 50)]


def test_restored_model_explains_and_audits_without_scikit_learn(fitted_models, tmp_path):
    model = get_auto_model(fitted_models["classification"][0])
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    script = (
        "import pickle, sys, nearkin; model = pickle.loads(open('model', 'rb').read());"
        "nearkin.explain(model, ids=[0]); nearkin.audit(model); sys.exit('sklearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
