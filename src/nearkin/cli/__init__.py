"""The command line. It imports the library only when a command runs, so that --help is fast."""

from collections.abc import Callable

import typer

from nearkin.cli import cleaning, commands, compilation
from nearkin.cli.options import wrap_command

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from nearkin import __version__

        print(f"nearkin {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Fit a tuned k-NN model to a table, predict with it, and explain each prediction."""


_COMMANDS: dict[str, Callable[..., None]] = {
    "fit": commands.run_fit,
    "predict": commands.run_predict,
    "score": commands.run_score,
    "explain": commands.run_explain,
    "neighbors": commands.run_neighbors,
    "outliers": cleaning.run_outliers,
    "impute": cleaning.run_impute,
    "audit": commands.run_audit,
    "add": commands.run_add,
    "remove": commands.run_remove,
    "info": commands.run_info,
    "compile": compilation.run_compile,
}
for _name, _function in _COMMANDS.items():
    app.command(_name)(wrap_command(_function))
