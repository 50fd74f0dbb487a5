"""Open a model file that must hold a `TableModel`."""

import contextlib
import os
from collections.abc import Iterator

from nearkin import storage
from nearkin.exceptions import ModelFileError
from nearkin.table_model.model import TableModel
from nearkin.utils.filesystem import FilePath


def _check_table_model(model: object, path: FilePath) -> TableModel:
    if not isinstance(model, TableModel):
        raise ModelFileError(
            f"{os.fspath(path)!r} holds a {type(model).__name__}, but commands need a TableModel. "
            "Open it in Python with nearkin.load, or create a model with 'nearkin fit'."
        )
    return model


def load_model(path: FilePath) -> TableModel:
    return _check_table_model(storage.load(path), path)


@contextlib.contextmanager
def edit_model(path: FilePath) -> Iterator[TableModel]:
    """As `storage.editing`: other writers wait, and the file changes only if the block succeeds."""
    with storage.editing(path) as model:
        yield _check_table_model(model, path)
