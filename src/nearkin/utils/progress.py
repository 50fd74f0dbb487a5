"""A progress bar for long work."""

import contextlib
import sys
from collections.abc import Callable, Iterator

ProgressCallback = Callable[[int, int | None], None]
"""Takes the count of completed work, and the total if it is known."""


def ignore_progress(completed_count: int, total_count: int | None) -> None:
    """The `ProgressCallback` for work that shows no progress."""


def _is_notebook() -> bool:
    """Test for a method of ipykernel's stream, which wrappers of that stream forward."""
    return hasattr(sys.stderr, "set_parent")


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        return False
    # A service may replace the stream with a logger's adapter, which has only `write`.
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return is_terminal or _is_notebook()


@contextlib.contextmanager
def show_progress(label: str, enabled: bool = True) -> Iterator[ProgressCallback]:
    """Draw a bar on standard error, if that is a terminal or a notebook, until the work ends."""
    if not (enabled and is_interactive()):
        yield ignore_progress
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # A notebook gets a text bar too, since Rich's Jupyter mode needs ipywidgets.
    console = Console(stderr=True, force_terminal=True, force_jupyter=False)
    with Progress(
        console=console,
        transient=True,
        redirect_stdout=False,  # it may be a table, which must not pass through the terminal
        refresh_per_second=1 if _is_notebook() else 10,
    ) as bar:
        task = bar.add_task(escape(label), total=None)
        yield lambda completed_count, total_count: bar.update(
            task, completed=completed_count, total=total_count
        )
