"""The context in which every command runs: warnings become notes, and errors exit codes."""

import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator
from enum import IntEnum
from typing import NoReturn

import typer

from nearkin.cli.console import (
    format_message,
    print_message,
    print_status,
    print_warning,
)
from nearkin.exceptions import ModelFileError

_GC_THRESHOLD = 100_000


class ExitCode(IntEnum):
    BAD_INPUT = 1
    BAD_USAGE = 2
    BAD_MODEL = 3
    SYSTEM_FAILURE = 4
    INTERRUPTED = 130
    CLOSED_PIPE = 141


@contextlib.contextmanager
def _report_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: print_warning(message)
        yield


@contextlib.contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Collections over the imported libraries' objects would take a third of a short command."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.freeze()  # skips the collection at interpreter exit
        gc.set_threshold(*previous_thresholds)


@contextlib.contextmanager
def _ignore_unraisable_interrupts() -> Iterator[None]:
    """Polars and Python both raise on Ctrl-C, and the second exception may be unraisable."""
    previous_hook = sys.unraisablehook

    def filter_interrupt(event: sys.UnraisableHookArgs) -> None:
        if event.exc_type is not KeyboardInterrupt:
            previous_hook(event)

    sys.unraisablehook = filter_interrupt
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


def _exit_with_error(message: str, code: ExitCode) -> NoReturn:
    print_message("Error", message)
    raise typer.Exit(code)


def _discard_output() -> None:
    """Python flushes standard output at exit, and would report a failed write a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def handle_command() -> Iterator[None]:
    """Print the library's warnings as notes, and turn its errors into messages and exit codes."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the console may lack a table's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with (
            _defer_garbage_collection(),
            _ignore_unraisable_interrupts(),
            _report_warnings(),
        ):
            yield
            sys.stdout.flush()
    except KeyboardInterrupt:
        print_status("Interrupted.")
        raise typer.Exit(ExitCode.INTERRUPTED) from None
    except BrokenPipeError:
        _discard_output()
        raise typer.Exit(ExitCode.CLOSED_PIPE) from None
    except ModelFileError as error:
        _exit_with_error(format_message(error), ExitCode.BAD_MODEL)
    except ValueError as error:
        _exit_with_error(format_message(error), ExitCode.BAD_INPUT)
    except OSError as error:
        _discard_output()
        is_bad_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        message = f"{error.filename}: {error.strerror}." if error.filename else error.strerror
        code = ExitCode.BAD_INPUT if is_bad_path else ExitCode.SYSTEM_FAILURE
        _exit_with_error(message or str(error), code)
    except MemoryError as error:
        _exit_with_error(str(error) or "Out of memory.", ExitCode.SYSTEM_FAILURE)
    except ImportError as error:
        _exit_with_error(str(error), ExitCode.SYSTEM_FAILURE)
