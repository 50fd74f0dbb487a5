"""Model files. docs/model-file.md describes the format.

A model gives its state (`nearkin.utils.state`), `manifest` turns that into JSON and numeric arrays,
and `container` keeps those in one checksummed safetensors file.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from nearkin.exceptions import ModelFileError
from nearkin.storage import container, manifest
from nearkin.utils.arrays import Array
from nearkin.utils.filesystem import FilePath, lock_file, remove_temporary_files, write_atomically

__all__ = ["editing", "load", "save"]


def _check_loadable(tensors: dict[str, Array], path: FilePath) -> None:
    """Restore a model from `tensors` as `load` would, so that a bad file replaces no good one."""
    views = {name: tensor.view() for name, tensor in tensors.items()}
    for view in views.values():
        view.flags.writeable = False  # they share memory with the model
    try:
        manifest.deserialize_model(views)
    except ModelFileError as error:
        message = f"Cannot save to {os.fspath(path)!r}, since the file would not load. {error}"
        raise ModelFileError(message) from error.__cause__


def save(model: Any, path: FilePath) -> None:
    """Write a fitted estimator or an index, with its training rows, to one file.

    The model does not change. An existing file is replaced only by a complete file that loads.

    Parameters
    ----------
    model : estimator, index, TableModel or Pipeline
        A pipeline's steps may be nearkin's estimators and scikit-learn's scalers.
    path : str or path-like

    Examples
    --------
    >>> import tempfile
    >>> import nearkin as nk
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     nk.save(nk.KDTree([[0], [1]]), f"{directory}/tree.nearkin")
    ...     len(nk.load(f"{directory}/tree.nearkin"))
    2
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a path; got a {type(path).__name__}.")
    tensors = manifest.serialize_model(model)
    _check_loadable(tensors, path)
    with lock_file(path):
        remove_temporary_files(path)  # they may hold rows that have been removed since
        with write_atomically(path) as temporary_path:
            container.write_tensors(tensors, temporary_path, path)


def load(path: FilePath, mmap: bool = False) -> Any:
    """Read a model that `save` wrote. No code from the file is run.

    Parameters
    ----------
    path : str or path-like
    mmap : bool
        Leave the rows in the file, so that the processes that load it share one copy of them.

    Returns
    -------
    model : estimator, index or TableModel

    Raises
    ------
    ModelFileError
        If the file is damaged, foreign, or of a newer format version.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.save(nk.BruteForce([[0.0], [1.0]]), "index.nearkin")
    >>> len(nk.load("index.nearkin"))
    2
    """
    try:
        return manifest.deserialize_model(container.read_tensors(path, mmap))
    except ModelFileError as error:
        raise ModelFileError(f"Cannot load {os.fspath(path)!r}. {error}") from error.__cause__


@contextlib.contextmanager
def editing(path: FilePath) -> Iterator[Any]:
    """Load a model, and save it after the block unless that raises. Other writers wait.

    Parameters
    ----------
    path : str or path-like

    Yields
    ------
    model : estimator, index or TableModel

    Examples
    --------
    >>> import nearkin as nk
    >>> from nearkin.storage import editing
    >>> nk.save(nk.BruteForce([[0.0], [1.0]]), "index.nearkin")
    >>> with editing("index.nearkin") as index:
    ...     ids = index.add([[5.0]])
    >>> len(nk.load("index.nearkin"))
    3
    """
    with lock_file(path):
        model = load(path)
        yield model
        save(model, path)
