"""Run a command in this process."""

import io

import polars as pl
from typer.testing import CliRunner

from nearkin.cli import app


def run_command(*arguments, code=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.stderr
    return result


def parse_output(result):
    return pl.read_csv(io.StringIO(result.stdout), null_values="NA")
