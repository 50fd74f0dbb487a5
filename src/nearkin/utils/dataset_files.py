"""The files of a dataset directory, and the Hive partitions in their paths."""

import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# These formats keep deleted and superseded rows in their Parquet files.
_TABLE_FORMAT_MARKERS = {
    "_delta_log": "a Delta Lake",
    "metadata/*.metadata.json": "an Iceberg",
    ".hoodie": "a Hudi",
}


def _get_natural_sort_key(path: Path) -> tuple[list[int | str], Path]:
    """Compare digit runs as numbers, so that part.2 precedes part.10."""
    tokens = re.split("([0-9]+)", path.as_posix())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path


def list_dataset_files(
    directory: Path, suffixes: Collection[str], error_class: type[Exception] = ValueError
) -> list[Path]:
    """Return the files with `suffixes` under `directory`, in row order.

    Raises `error_class` for a table format whose files are not simply its rows.
    """
    for pattern, format_name in _TABLE_FORMAT_MARKERS.items():
        if any(directory.rglob(pattern)):
            raise error_class(
                f"{directory} is {format_name} table, whose files include deleted rows. "
                "Export its current rows as Parquet."
            )
    files = [
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in suffixes
        and path.is_file()
        # Dataset writers keep their metadata and temporary files under such names.
        and not any(part.startswith((".", "_")) for part in path.relative_to(directory).parts)
    ]
    return sorted(files, key=_get_natural_sort_key)


def parse_hive_partitions(relative_path: Path) -> dict[str, str | None]:
    """Return the value of each `key=value` directory of a file, with None for a missing value."""
    pairs = (part.split("=", 1) for part in relative_path.parent.parts if "=" in part)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}
