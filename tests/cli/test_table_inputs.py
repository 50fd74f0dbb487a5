"""The commands on the formats, encodings and column types that `nearkin.tables` reads."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from tests.cli.runner import parse_output, run_command


@pytest.fixture
def frame(rng, tmp_path, monkeypatch):
    """A small table. The working directory is an empty one."""
    monkeypatch.chdir(tmp_path)
    area = rng.uniform(40, 200, 40).round(1)
    return pd.DataFrame(
        {
            "id": [f"h{number}" for number in range(40)],
            "area": area,
            "zone": rng.choice(["north", "south"], 40),
            "price": np.where(area > 120, "high", "low"),
        }
    )


def write_frame(frame, name):
    if name.endswith((".json", ".jsonl")):
        frame.to_json(name, orient="records", lines=name.endswith("l"))
    elif name.endswith(".feather"):
        frame.reset_index(drop=True).to_feather(name)
    elif name.endswith(".dataset"):
        frame.to_parquet(name, partition_cols=["zone"])
    else:
        frame.to_csv(name, index=False)
    return name


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.zip", "json", "jsonl", "feather", "dataset"])
def test_every_command_reads_format_as_csv(frame, suffix):
    frame = frame.sort_values("zone", kind="stable")[["id", "area", "price", "zone"]]

    def run_commands(suffix):
        training = write_frame(frame[::2], f"training.{suffix}")
        queries = write_frame(frame[1::2], f"queries.{suffix}")
        commands = [
            ["fit", training, "-t", "price", "-k", 3, "-o", "model"],
            ["predict", "model", queries],
            ["explain", "model", queries, "--top", 1, "-o", "-"],
            ["neighbors", queries, training, "--id", "id"],
            ["add", "model", queries],
            ["remove", "model", "--from", queries],
        ]
        return [run_command(*command).stdout for command in commands]

    assert run_commands(suffix) == run_commands("csv")


def test_fit_lists_every_column(frame, rng):
    names = [f"feature_{index}" for index in range(45)]
    frame.assign(**{name: rng.random(40) for name in names}).to_csv("wide.csv", index=False)
    output = run_command("fit", "wide.csv", "-t", "price", "-k", 3).stdout
    assert f"number: area, {', '.join(names)}\n" in output


@pytest.fixture
def excluded_names(frame):
    columns = {
        "row id": range(1, 41),
        "remark": [f"sold after {number} long weeks" for number in range(40)],
        "version": 2,
        "country": "Peru",
        "unused": None,
    }
    frame.assign(**columns).to_csv("homes.csv", index=False)
    return ["id", *columns]


def find_role_flags(output):
    flags = re.findall(r"--role (?:'[^']+'|\S+=\w+)", output)
    return [argument for flag in flags for argument in shlex.split(flag)]


def test_fit_prints_options_that_restore_excluded_columns(excluded_names):
    command = ["fit", "homes.csv", "-t", "price", "-k", 3, "-o", "model"]
    result = run_command(*command)
    assert "Note" not in result.stderr
    assert run_command("info", "model").stdout == result.stdout
    assert (
        list(json.loads(run_command("info", "model", "--json").stdout)["excluded"])
        == excluded_names
    )
    run_command(*command, *find_role_flags(result.stdout))
    model = nk.load("model")
    assert model.info()["excluded"] == {}
    assert [column["name"] for column in model.audit().columns] == list(model.info()["roles"])
    assert set(next(model.explain("homes.csv")).cells) == {"area", "zone", *excluded_names}


def test_neighbors_prints_options_that_restore_excluded_columns(excluded_names):
    notes = run_command("neighbors", "homes.csv").stderr
    assert all(repr(name) in notes for name in excluded_names)
    (note,) = run_command("neighbors", "homes.csv", *find_role_flags(notes)).stderr.splitlines()
    assert all(name in note for name in excluded_names)


def test_one_error_lists_invalid_cells_of_all_columns(frame, rng):
    frame = frame.assign(height=rng.random(40), age=rng.random(40)).astype(str)
    for row_index, name in enumerate(["area", "height", "age"]):
        frame.loc[row_index, name] = f"no {name}"
    frame.to_csv("homes.csv", index=False)
    command = ["fit", "homes.csv", "-t", "price", "-k", 3, "-o", "model"]
    message = run_command(*command, code=1).stderr
    for line, name in enumerate(["area", "height", "age"], 2):
        assert re.search(rf"^  In '{name}'.*'no {name}' \(line {line}\)$", message, re.MULTILINE)
    assert "--invalid-as-na" in message
    run_command(*command, *shlex.split(" ".join(re.findall(r"--na '[^']+'", message))))
    run_command(*command, "--invalid-as-na")
    assert "'no age'" in run_command("predict", "model", "homes.csv", code=1).stderr
    assert len(parse_output(run_command("predict", "model", "homes.csv", "--invalid-as-na"))) == 40


def test_model_remembers_encoding(frame):
    frame = frame.assign(
        id="物件" + frame["id"], zone=frame["zone"].map({"north": "北", "south": "南"})
    )
    frame[:30].to_csv("training.csv", index=False, encoding="cp932")
    frame[30:].to_csv("queries.csv", index=False, encoding="cp932")
    frame[30:].to_csv("unicode.csv", index=False)
    run_command("fit", "training.csv", "-t", "price", "-k", 3, "--encoding", "cp932", "-o", "model")
    expected = run_command("predict", "model", "unicode.csv").stdout
    assert run_command("predict", "model", "queries.csv").stdout == expected
    run_command("add", "model", "queries.csv")
    assert nk.load("model").ids == frame["id"].to_list()
    assert "Removed 10 rows" in run_command("remove", "model", "--from", "queries.csv").stdout


def test_fit_finds_target_on_second_sheet(frame):
    with pd.ExcelWriter("book.xlsx") as writer:
        pd.DataFrame({"code": list("ABC"), "count": [1, 2, 3]}).to_excel(writer, index=False)
        frame.to_excel(writer, sheet_name="Data", index=False)
    output = run_command("fit", "book.xlsx", "-t", "area", "-k", 3, "--json").stdout
    assert json.loads(output)["rows"] == 40


def test_fit_applies_named_projected_coordinates(frame, rng):
    frame.assign(u=rng.random(40) * 1e4, v=rng.random(40) * 1e3).to_csv("homes.csv", index=False)
    options = ["--easting", "u", "--northing", "v", "--json"]
    summary = json.loads(run_command("fit", "homes.csv", "-t", "price", "-k", 3, *options).stdout)
    assert (summary["roles"]["u"], summary["roles"]["v"]) == ("easting", "northing")


def test_neighbors_joins_standard_input_by_shared_coordinates(frame):
    Path("shops.csv").write_text("shop,lat,lon,size\nA,48.9,2.4,10.5\nB,51.5,-0.1,90.5\n")
    homes = "lat,lon,price\n51.4,-1.0,5\n48.8,2.1,7\n"
    result = run_command("neighbors", "-", "shops.csv", "-k", 1, "--other-id", "shop", input=homes)
    pairs = parse_output(result)
    assert pairs["neighbor"].to_list() == ["B", "A"]
    assert "distance_km" in pairs.columns
    assert "'size'" in result.stderr
    assert "'price'" in result.stderr
