from pathlib import Path

import polars as pl

from tests.cli.runner import run_command
from tests.samples import generate_messages


def test_commands_use_text_unless_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    messages, topics = generate_messages(45)
    subjects = [message.split()[0] for message in messages]
    pl.DataFrame({"subject": subjects, "body": messages, "topic": topics}).write_csv("tickets.csv")
    fit_command = ["fit", "tickets.csv", "-t", "topic", "-k", 3]

    output = run_command(*fit_command, "--role", "subject=text", "-o", "model").stdout
    assert "The model file stores the text of subject, body" in output
    assert "shared words" in run_command("explain", "model", "--row", 1).stdout
    run_command("explain", "model", "--row", 1, "-o", "neighbors.csv")
    words = pl.read_csv("neighbors.csv")["shared_words"][0].split(", ")
    assert set(words) <= set(messages[0].split())

    output = run_command(*fit_command, "--ignore", "body", "-o", "subject-model").stdout
    assert "stores the text" not in output
    assert messages[0].encode() in Path("model").read_bytes()
    assert messages[0].encode() not in Path("subject-model").read_bytes()
