import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn import datasets
from typer.testing import CliRunner

import nearkin as nk
from nearkin.cli import app
from tests.cli.runner import parse_output, run_command
from tests.interrupts import assert_update_is_atomic

DATA_DIRECTORY = Path(__file__).parents[2] / "examples" / "data"
PROGRAM = [sys.executable, "-m", "nearkin.cli"]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


@pytest.fixture(scope="module")
def fit_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("penguins")
    outputs = ["-o", directory / "model", "--report", directory / "report.html"]
    return directory, run_command(
        "fit", DATA_DIRECTORY / "penguins.csv", "--target", "species", *outputs
    )


@pytest.fixture
def workspace(fit_result, tmp_path, monkeypatch):
    """A working directory with `model`, `penguins.csv` and `new.csv`."""
    shutil.copy(fit_result[0] / "model", tmp_path)
    shutil.copy(DATA_DIRECTORY / "penguins.csv", tmp_path)
    shutil.copy(DATA_DIRECTORY / "new_penguins.csv", tmp_path / "new.csv")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_fit_and_info_print_roles_and_scores(fit_result):
    directory, result = fit_result
    assert "category: island, sex" in result.stdout
    assert float(re.search(r"Cross-validated accuracy: (\S+)", result.stdout)[1]) > 0.97
    assert f"majority class: {148 / 336:.4f}" in result.stdout
    assert re.search(r"Chinstrap +66 +[\d.]+% +[\d.]+%", result.stdout)
    assert "not clearly better" not in result.stdout
    assert "Note" not in result.stderr
    assert run_command("info", directory / "model").stdout == result.stdout
    assert re.search(r"P\d{3}", (directory / "report.html").read_text())


def test_fit_infers_regression_and_prints_json(tmp_path):
    X, y = datasets.load_diabetes(return_X_y=True)
    text = pl.DataFrame(X).with_columns(y=y).write_csv()
    options = ["-k", 20, "--metric", "manhattan", "--seed", 1, "--json"]
    info = json.loads(run_command("fit", "-", "-t", "y", *options, input=text).stdout)
    assert info["task"] == "regression"
    assert [(vote["k"], vote["metric"]) for vote in info["votes"]] == [(20, "manhattan")]
    assert 52 < info["held_out"]["score"] < 60
    assert info["held_out"]["baseline"] == pytest.approx(y.std())


def test_fit_applies_column_options(workspace):
    options = "--task classification --id penguin --ignore sex --role year=category --balanced"
    result = run_command("fit", "penguins.csv", "-t", "island", "-k", 3, "--json", *options.split())
    info = json.loads(result.stdout)
    assert (info["roles"]["sex"], info["roles"]["year"]) == ("ignore", "category")
    assert (info["id"], info["balanced"]) == ("penguin", True)


def test_predict_output_is_equal_in_every_format(workspace):
    actual = parse_output(run_command("predict", "model", "new.csv"))
    queries = pl.read_csv("new.csv")
    assert actual["penguin", "prediction"].rows() == queries["penguin", "species"].rows()
    piped = run_command("predict", "model", "-", input=Path("new.csv").read_text())
    assert_frame_equal(parse_output(piped), actual)
    read_excel = partial(pl.read_excel, engine="openpyxl")
    for name, read in (("a.parquet", pl.read_parquet), ("a.xlsx", read_excel)):
        assert run_command("predict", "model", "new.csv", "-o", name).stdout == ""
        assert_frame_equal(read(name), actual, check_dtypes=False)


def test_predict_reports_drift_on_stderr(workspace):
    pl.read_csv("new.csv").with_columns(pl.col("body_mass_g") / 1000).write_csv("kg.csv")
    result = run_command("predict", "model", "kg.csv")
    assert re.fullmatch(r"Note: Column 'body_mass_g' .* other units\?\n", result.stderr)
    assert parse_output(result)["unusual"].all()


def test_add_requires_force_for_other_units(workspace):
    pl.read_csv("new.csv").with_columns(pl.col("body_mass_g") / 1000).write_csv("kg.csv")
    initial_content = Path("model").read_bytes()
    Path("copy").write_bytes(initial_content)
    assert "--force" in run_command("add", "copy", "kg.csv", code=1).stderr
    assert Path("copy").read_bytes() == initial_content
    assert "other units" in run_command("add", "copy", "kg.csv", "--force").stderr
    assert len(nk.load("copy")) > len(nk.load("model"))


def test_explain_outputs_text_json_and_table(workspace):
    (row,) = json.loads(
        run_command("explain", "model", "new.csv", "--row", "P107", "--json").stdout
    )
    neighbor_weight = sum(neighbor["weight"] for neighbor in row["neighbors"])
    assert neighbor_weight + row["base_rate"]["weight"] == pytest.approx(1)
    text = run_command("explain", "model", "new.csv", "--row", "P107").stdout
    assert re.search(
        " +".join(["this row", *(neighbor["id"] for neighbor in row["neighbors"][:5])]), text
    )
    lines = parse_output(run_command("explain", "model", "new.csv", "-o", "-"))
    totals = lines.group_by("id").agg(pl.sum("weight") + pl.first("prior_weight"))["weight"]
    assert totals.to_list() == pytest.approx([1] * 8)


def test_added_label_error_is_audited_and_removed(workspace):
    pl.read_csv("new.csv")[0].with_columns(species=pl.lit("gentoo")).write_csv("wrong.csv")
    assert (
        "Added 1 row (P021). The model now has 337."
        in run_command("add", "model", "wrong.csv").stdout
    )
    assert re.search(r"P021 +Gentoo +Adelie .*\*", run_command("audit", "model").stdout)
    audit = json.loads(
        run_command("audit", "model", "--top", 1, "--json", "-o", "suspects.csv").stdout
    )
    assert [suspect["id"] for suspect in audit["suspects"]] == ["P021"]
    assert (
        "Removed 2 rows" in run_command("remove", "model", "P001", "--from", "suspects.csv").stdout
    )
    assert {"P001", "P021"}.isdisjoint(nk.load("model").ids)


def test_neighbors_joins_arrays(workspace, rng):
    rows = rng.normal(size=(30, 3))
    queries = rng.normal(size=(4, 3))
    np.save("rows.npy", rows)
    np.save("queries.npy", queries)
    actual = parse_output(run_command("neighbors", "queries.npy", "rows.npy", "-k", 1))
    distances = np.linalg.norm(queries[:, None] - rows, axis=2)
    assert actual["neighbor"].to_list() == distances.argmin(axis=1).tolist()


def test_markup_and_control_characters_are_escaped(workspace):
    markup = "[red]\x1b[2J"
    table = pl.DataFrame({"x": np.arange(12) / 2, markup: [markup] * 6 + ["=1+1"] * 6})
    table.with_columns(id=pl.format(markup + "{}", "x")).write_csv("odd.csv")
    for command in (
        ["fit", "odd.csv", "-t", markup, "-k", 3, "-o", "odd"],
        ["explain", "odd", "odd.csv"],
        ["audit", "odd"],
    ):
        text = run_command(*command).stdout
        assert "[red]\\x1b[2J" in text
        assert "\x1b" not in text
    assert parse_output(run_command("predict", "odd", "odd.csv"))["prediction"][-1] == "'=1+1"


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("fit penguins.csv -t speces", 1, "Did you mean 'species'"),
        ("fit penguins.csv -t species --ignore iland", 1, "Did you mean 'island'"),
        ("fit penguins.csv -t species --time yaer", 1, "Did you mean 'year'"),
        ("fit penguins.csv -t species --task regression", 1, "'Adelie' on line 2"),
        ("fit penguins.csv -t penguin", 1, "336 different values"),
        ("fit penguins.csv -t species --id island", 1, "both on line 2"),
        ("fit penguins.csv -t species --group sex", 1, "missing value on line 5"),
        ("fit penguins.csv -t species --time island", 1, "neither dates nor numbers"),
        ("fit penguins.csv -t species --ignore species", 1, "two roles"),
        ("fit penguins.csv -t species --latitude year", 1, "--longitude"),
        ("fit penguins.csv -t body_mass_g --balanced", 1, "--balanced is for classification"),
        ("fit penguins.csv -t species --metric taxi", 1, "'manhattan'"),
        ("fit penguins.csv -t species -k 999", 1, "--k must be at most the 336 rows"),
        ("fit penguins.csv -t species --role year=target", 1, "'category'"),
        ("fit penguins.csv -t species --role year", 2, "COLUMN=ROLE"),
        ("fit penguins.csv -t species -o ./penguins.csv", 1, "would overwrite"),
        ("fit penguins.csv -t species -o new.csv", 1, "name for a table"),
        ("fit penguins.csv -t species -o both --report both", 1, "both be written"),
        ("fit penguins.csv -t species -o absent/model", 1, "absent/model: No such file"),
        ("fit absent.csv -t species", 1, "absent.csv"),
        ("fit penguins.csv", 2, "--target"),
        ("predict model new.csv -o new.csv", 1, "would overwrite"),
        ("predict model new.csv -o model", 1, "would overwrite"),
        ("predict model new.csv -o out.pdf", 1, ".xlsx"),
        ("predict model new.csv --coverage 90", 1, "between 0 and 1"),
        ("predict new.csv model", 3, "not a nearkin model"),
        ("predict absent new.csv", 1, "absent: No such file"),
        ("neighbors penguins.csv new.csv -o new.csv", 1, "would overwrite"),
        ("explain model --row P999", 1, "no row with the id 'P999'"),
        ("add model penguins.csv", 1, "--replace"),
        ("remove model P001 P999", 1, "no row with the id 'P999'"),
        ("remove model", 2, "--from"),
    ],
)
def test_invalid_command_prints_error_and_changes_no_file(workspace, command, code, message):
    initial_content = {path: path.read_bytes() for path in workspace.glob("[!.]*")}
    result = run_command(*command.split(), code=code)
    assert result.stdout == ""
    assert message in result.stderr
    assert {path: path.read_bytes() for path in workspace.glob("[!.]*")} == initial_content


def test_na_option_resolves_invalid_cell(workspace):
    Path("invalid.csv").write_text(Path("new.csv").read_text().replace("41.1", "lost"))
    message = run_command("predict", "model", "invalid.csv", "-o", "out.csv", code=1).stderr
    assert re.search("Line 3.*'bill_length_mm'.*--na", message)
    assert not Path("out.csv").exists()
    assert len(parse_output(run_command("predict", "model", "invalid.csv", "--na", "lost"))) == 8


def test_fit_reports_model_no_better_than_baseline(rng):
    text = pl.DataFrame({"x": rng.random(80), "y": rng.random(80)}).write_csv()
    assert "not clearly better" in run_command("fit", "-", "-t", "y", "-k", 5, input=text).stdout


def test_commands_reject_other_model_types(workspace):
    nk.save(nk.KDTree(np.eye(3)), "tree")
    assert "holds a KDTree" in run_command("info", "tree", code=3).stderr


@pytest.mark.parametrize(
    ("command", "forbidden_modules"),
    [
        ("--help", "numpy polars rich multiprocessing"),
        ("predict model new.csv", "sklearn pandas matplotlib rich"),
    ],
)
def test_command_avoids_slow_imports(workspace, command, forbidden_modules):
    arguments = [sys.executable, "-X", "importtime", *PROGRAM[1:], *command.split()]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert not set(re.findall(r"\| +(\w+)$", log, re.MULTILINE)) & set(forbidden_modules.split())


@requires_posix
@pytest.mark.parametrize(
    ("interrupt", "code", "expected_stderr"), [(0, 141, ""), (1, 130, "Interrupted.\n")]
)
def test_closed_pipe_or_interrupt_exits_without_traceback(
    workspace, interrupt, code, expected_stderr
):
    pl.concat([pl.read_csv("penguins.csv", null_values="NA")] * 30).write_csv("long.csv")
    with subprocess.Popen(
        [*PROGRAM, "predict", "model", "long.csv"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline().startswith(b"penguin,prediction")
        if interrupt:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read().decode(), process.wait()) == (expected_stderr, code)


def test_concurrent_adds_lose_no_rows(workspace):
    for half, rows in enumerate(pl.read_csv("new.csv").iter_slices(4)):
        rows.write_csv(f"{half}.csv")
    processes = [subprocess.Popen([*PROGRAM, "add", "model", f"{half}.csv"]) for half in (0, 1)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(nk.load("model")) == 344


def test_interrupted_update_leaves_loadable_file(workspace):
    initial_content = Path("model").read_bytes()

    def restore_file():
        Path("model").write_bytes(initial_content)

    def update(_):
        result = CliRunner().invoke(app, ["remove", "model", "P001"], catch_exceptions=False)
        assert result.exit_code in (0, 130), result.stderr

    assert_update_is_atomic(restore_file, update, lambda _: nk.load("model").ids, max_steps=15)


def test_explain_json_keys_are_stable(workspace):
    (row,) = json.loads(run_command("explain", "model", "--row", "P001", "--json").stdout)
    assert " ".join(row) == (
        "id cells label prediction probabilities unusual distance_unit neighbors listed others "
        "base_rate interval neighbor_average linear_adjustment"
    )
    assert " ".join(row["neighbors"][0]) == (
        "id target weight distance kilometres near far differences cells shared_words"
    )
    assert " ".join(row["others"]) == "count weight adds"


def test_score_prints_metrics_of_predictions(workspace):
    table = pl.read_csv("new.csv").with_columns(species=pl.lit("Adelie"))
    table.write_csv("labeled.csv")
    lines = run_command("predict", "model", "labeled.csv", "--keep", "species", "--json").stdout
    records = list(map(json.loads, lines.splitlines()))
    accuracy = sum(record["prediction"] == record["species"] for record in records) / len(table)
    scores = json.loads(run_command("score", "model", "labeled.csv", "--json").stdout)
    assert (scores["score"], scores["rows"]) == (accuracy, len(table))
    text = run_command("score", "model", "labeled.csv", "--threshold", "Adelie=0").stdout
    assert text.startswith("Accuracy: 1 ")
    assert "Log loss" in text
    assert "CLASS=" in run_command("predict", "model", "new.csv", "--threshold", "x", code=2).stderr


def test_explain_writes_page_with_shown_column(workspace):
    pl.read_csv("new.csv").with_columns(nest=pl.format("nest {}", "penguin")).write_csv("nests.csv")
    options = "-t body_mass_g --task regression --id penguin --show nest -o nests"
    run_command("fit", "nests.csv", *options.split())
    text = run_command("explain", "nests", "--row", "P107").stdout
    assert "nest P107" in text
    assert "The weighted average body_mass_g of" in text
    run_command("explain", "nests", "--row", "P107", "-o", "page.html")
    assert "nest P107" in Path("page.html").read_text("utf-8")
