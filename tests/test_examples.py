"""The examples and the notebook run, and their results support their claims."""

import runpy
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    """Run a script in this process, count the figures that it saved, and return its variables."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run_script(name, *options, figure_count, output_directory="build/figures"):
        monkeypatch.setattr(sys, "argv", [name, *options])
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert len(list((tmp_path / output_directory).glob("*.png"))) == figure_count
        return variables

    return run_script


def test_every_example_has_a_test():
    scripts = {path.stem for path in EXAMPLES.glob("*.py")} - {"common", "demo"}
    assert {name for name in scripts if f"test_{name}" not in globals()} == set()


def test_worked_example(run_example, capsys):
    run_example("worked_example", figure_count=2)
    output = capsys.readouterr().out
    for line in (
        "P1, P2, P4 -> A",
        "B 1.1785 (probability 0.5670)",
        "is now P4 -> A",
        "computes 6",
    ):
        assert line in output


def test_choosing_k(run_example):
    variables = run_example("choosing_k", figure_count=3)
    test_errors = variables["test_errors"]
    bayes_error = variables["bayes_error"]
    assert variables["training_errors"][0] == 0
    assert test_errors.min() < bayes_error + 0.01 < test_errors[0] - 0.03 < test_errors[-1]
    best, simplest = (
        search.best_params_["n_neighbors"] for search in variables["searches"].values()
    )
    assert best <= simplest
    assert test_errors[best // 2] < bayes_error + 0.02
    assert 1 < variables["decomposition"].best_k < 40


def test_error_bound(run_example):
    variables = run_example("error_bound", figure_count=1)
    assert variables["bayes_error"] < variables["limit"] < variables["bound"]
    assert variables["errors_1nn"][-1] == pytest.approx(variables["limit"], abs=0.005)
    assert variables["errors_knn"][-1] == pytest.approx(variables["bayes_error"], abs=0.003)
    assert variables["lower"] < variables["bayes_error"] < variables["upper"]


def test_high_dimensions(run_example):
    variables = run_example("high_dimensions", figure_count=1)
    assert variables["errors"][0] < 0.18 < 0.4 < variables["errors"][10]
    assert max(variables["distance_counts"]) < 50
    assert variables["scanned_fractions"] == sorted(variables["scanned_fractions"])
    assert variables["scanned_fractions"][-1] > 0.99


def test_pitfalls(run_example, capsys):
    variables = run_example("pitfalls", figure_count=0)
    output = capsys.readouterr().out
    assert all(f"\n{number}. " in output for number in range(1, 11))
    assert variables["scaled_digit_error"] > 1.5 * variables["raw_digit_error"]
    assert variables["shifted_error"] > 1.5 * variables["baseline_error"]
    assert "the mistake lists Manhattan's five neighbours for 100.0%" in output
    assert "class 1 gets 0.67, and 0.33" in output


def test_compare_with_sklearn(run_example):
    variables = run_example("compare_with_sklearn", figure_count=1)
    assert variables["matching_count"] == len(variables["settings"])
    assert np.max(variables["differences"]) < 1e-9
    assert [variables["same_tree"], variables["same_folds"], variables["same_predictions"]] == [
        True
    ] * 3


def test_dann(run_example):
    errors = run_example("dann", figure_count=1)["errors"]
    assert max(errors["DANN"]) < 0.5 * min(errors["5-NN"])


def test_text(run_example):
    variables = run_example("text", figure_count=0)
    accuracy = variables["accuracy"]
    assert accuracy["word counts, Euclidean"] < accuracy["word counts, cosine"]
    assert accuracy["word counts, cosine"] < accuracy["TF-IDF, cosine"]
    assert variables["trace"].vote.prediction == "signal"


def test_digit_recognizer(run_example):
    variables = run_example("digit_recognizer", figure_count=2)
    assert (len(variables["y_train"]), len(variables["y_test"])) == (1347, 450)
    assert variables["accuracy"] > 0.975
    raw, standardized = variables["errors"].min(axis=(1, 3)).T
    assert (raw < standardized).all()
    assert variables["errors"].min() == pytest.approx(1 - variables["search"].best_score_)


def test_digit_recognizer_accepts_options(run_example):
    options = "--seed 3 --test-fraction 0.5 --folds 3 --max-k 4 --metrics cosine --leaf-size 5"
    variables = run_example(
        "digit_recognizer",
        *options.split(),
        "--figures",
        "mine",
        figure_count=2,
        output_directory="mine",
    )
    assert (len(variables["y_test"]), variables["search"].n_splits_) == (899, 3)
    assert (variables["errors"].shape, variables["tree"].leaf_size) == ((1, 4, 2, 2), 5)


@pytest.mark.parametrize("option", ["--test-fraction=1.5", "--folds=1", "--max-k=0", "--metrics=x"])
def test_digit_recognizer_rejects_invalid_option(run_example, capsys, option):
    with pytest.raises(SystemExit):
        run_example("digit_recognizer", option, figure_count=0)
    assert option.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_notebook_has_no_stored_output_and_runs(tmp_path, monkeypatch):
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    nbformat.validate(notebook)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code_cells)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in code_cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 9
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert code_cells[-1].outputs[0].text.count("True") == 2
