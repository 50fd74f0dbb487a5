"""Compressed files, which are decompressed as they are read."""

import contextlib
import importlib
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import format_list

MAX_COMPRESSION_RATIO = 200
MIN_LIMITED_BYTES = 1 << 28
"""The ratio is limited only beyond this size, since small repetitive tables can exceed it."""

_MODULES = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma", "Zstandard": "compression.zstd"}
_CHUNK_BYTES = 1 << 20


def is_zipped_workbook(file: IO[bytes]) -> bool:
    """Return whether a zip file is xlsx, xlsb or ODS, or too damaged to tell."""
    try:
        names = zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        return True
    finally:
        file.seek(0)
    return "content.xml" in names or any(name.startswith("xl/") for name in names)


def _open_only_member(file: IO[bytes], context: ReaderContext) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [
        info.filename
        for info in archive.infolist()
        if not info.is_dir()
        and not any(
            part.startswith((".", "__MACOSX")) for part in PurePosixPath(info.filename).parts
        )
    ]
    if "[Content_Types].xml" in names:
        raise TableError(f"{context.source_name} is a Word or PowerPoint document, not a table.")
    if len(names) != 1:
        raise TableError(
            f"{context.source_name} is a zip archive of {len(names):,} files "
            f"({format_list(names, 5)}). Extract the one to read."
        )
    return archive.open(names[0])


def _check_expansion(file: IO[bytes], content: IO[bytes], context: ReaderContext) -> None:
    """Decompress once without keeping anything, so that a bomb or damage is found up front."""
    byte_count = 0
    while chunk := content.read(_CHUNK_BYTES):
        byte_count += len(chunk)
        if byte_count > max(MIN_LIMITED_BYTES, MAX_COMPRESSION_RATIO * file.tell()):
            raise TableError(
                f"{context.source_name} expands to over {MIN_LIMITED_BYTES >> 20} MiB and over "
                f"{MAX_COMPRESSION_RATIO} times its size, which is the limit. If you trust it, "
                "decompress it first."
            )
    content.seek(0)


@contextlib.contextmanager
def open_archive(file: IO[bytes], format_name: str, context: ReaderContext) -> Iterator[IO[bytes]]:
    """Open the content of a compressed file as a seekable stream."""
    with contextlib.ExitStack() as stack:
        try:
            if format_name == "zip":
                content = _open_only_member(file, context)
            else:
                content = importlib.import_module(_MODULES[format_name]).open(file)
            stack.enter_context(content)
            _check_expansion(file, content, context)
        except TableError, ImportError:
            raise
        except Exception as error:  # each codec has exception types of its own
            raise TableError(
                f"{context.source_name} is a damaged or encrypted {format_name} file: {error}"
            ) from None
        yield content
