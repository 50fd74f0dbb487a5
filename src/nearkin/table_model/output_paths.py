"""Validate output paths before any work is done."""

import os
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

from nearkin.tables.options import is_named_file
from nearkin.utils.filesystem import FilePath, check_writable

_TABLE_SUFFIXES = (
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods"),
    *(".parquet", ".feather", ".arrow", ".npy"),
)
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")


def _select_file_paths(candidates: Iterable[object]) -> list[str]:
    return [
        os.fspath(candidate)
        for candidate in candidates
        if isinstance(candidate, str | os.PathLike) and is_named_file(candidate)
    ]


def _is_same_file(first_path: str, second_path: str) -> bool:
    if os.path.exists(first_path) and os.path.exists(second_path):
        return os.path.isfile(first_path) and os.path.samefile(first_path, second_path)
    return os.path.realpath(first_path) == os.path.realpath(second_path)


def _is_in_dataset(path: str, directory: str) -> bool:
    """Return whether `path` would be read as part of a directory of Parquet files."""
    real_path = Path(os.path.realpath(path))
    is_inside = os.path.isdir(directory) and real_path.is_relative_to(os.path.realpath(directory))
    return is_inside and real_path.suffix == ".parquet"


def check_output_paths(outputs: Iterable[FilePath | None], inputs: Iterable[object]) -> None:
    """Reject an output that is an input, is another output, or is not writable."""
    output_paths = _select_file_paths(outputs)
    input_paths = _select_file_paths(inputs)
    for path in output_paths:
        for input_path in input_paths:
            is_in_dataset = _is_in_dataset(path, input_path)
            if is_in_dataset or _is_same_file(path, input_path):
                raise ValueError(
                    f"Writing {path} would {'alter' if is_in_dataset else 'overwrite'} the input "
                    f"{input_path}. Choose another path."
                )
        is_device_or_pipe = os.path.exists(path) and not (
            os.path.isfile(path) or os.path.isdir(path)
        )
        if not is_device_or_pipe:
            check_writable(path)
    for first_path, second_path in combinations(output_paths, 2):
        if _is_same_file(first_path, second_path):
            raise ValueError(f"Two results would both be written to {first_path}.")


def check_not_table_path(path: FilePath | None, content: str, example_path: str) -> None:
    """Reject a table's file name for other `content`, since writing it could destroy data."""
    if path is None:
        return
    name = Path(Path(path).name.lower())
    if name.suffix in _COMPRESSION_SUFFIXES:
        name = Path(name.stem)
    if not is_named_file(path) or name.suffix in _TABLE_SUFFIXES:
        raise ValueError(
            f"{os.fspath(path)!r} is a name for a table, not for {content}. Choose one like "
            f"{example_path}."
        )
