"""Finds the files of a `DiskRows`, and their numeric Hive partition values."""

import re
from pathlib import Path
from typing import NamedTuple

from nearkin.utils.dataset_files import PARQUET_SUFFIXES, list_dataset_files, parse_hive_partitions

_DATA_SUFFIXES = (".npy", *PARQUET_SUFFIXES)


class DataFile(NamedTuple):
    path: Path
    partition_values: dict[str, float]
    """By column name, the value that all rows of a Parquet file share."""


def list_data_files(path: Path) -> list[Path]:
    """Return the file `path`, or a directory's .npy and Parquet files in row order."""
    if not path.is_dir():
        path.stat()
        if path.suffix.lower() not in _DATA_SUFFIXES:
            raise ValueError(f"DiskRows reads .npy and .parquet files, not {path}.")
        return [path]
    files = list_dataset_files(path, _DATA_SUFFIXES)
    if not files:
        raise ValueError(f"The directory {path} holds no .npy or .parquet files.")
    return files


def _parse_number(text: str | None) -> float | None:
    """Return a partition value as a number, or None if it is other text."""
    if text is None:
        return float("nan")
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return int(text)
    if re.fullmatch(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?", text):
        return float(text)
    return {"false": 0, "true": 1}.get(text.lower())


def _parse_partitions(relative_path: Path) -> dict[str, float | None]:
    return {key: _parse_number(text) for key, text in parse_hive_partitions(relative_path).items()}


def find_data_files(paths: list[Path]) -> list[DataFile]:
    """List the files under `paths`, with the partition keys whose values are all numbers."""
    partitions_by_file = [
        (file, _parse_partitions(file.relative_to(path)))
        for path in paths
        for file in list_data_files(path)
    ]
    text_keys = {
        name
        for _, partitions in partitions_by_file
        for name, value in partitions.items()
        if value is None
    }
    data_files = []
    for file, partitions in partitions_by_file:
        values = {
            name: value
            for name, value in partitions.items()
            if value is not None and name not in text_keys
        }
        data_files.append(DataFile(file.absolute(), values))
    return data_files
