import bz2
import gzip
import io
import lzma
import pickle
import sqlite3
import tarfile
import zipfile
from compression import zstd

import numpy as np
import polars as pl
import pytest

from nearkin.tables.errors import TableError
from nearkin.tables.formats import archives
from nearkin.tables.reading import read_chunks
from tests.tables.samples import (
    CLEAN_CSV,
    CLEAN_FRAME,
    GERMAN_CSV,
    create_workbook,
    open_content,
    read_content,
)


def compress_zip(content, names=("data/table.csv",)):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._table.csv", b"\0")
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstd.compress,
    "zip": compress_zip,
}
each_compressor = pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)


@each_compressor
def test_compressed_file_equals_plain_one(compress):
    CLEAN_FRAME.write_parquet(parquet := io.BytesIO())
    workbook = create_workbook(a=[CLEAN_FRAME.columns, *CLEAN_FRAME.rows()])
    json_lines = CLEAN_FRAME.write_ndjson().encode()
    for content in (
        CLEAN_CSV.encode(),
        GERMAN_CSV.encode("cp1252"),
        json_lines,
        parquet.getvalue(),
        workbook,
    ):
        assert read_content(compress(content)).frame.equals(CLEAN_FRAME)


@pytest.mark.usefixtures("small_batches")
def test_compressed_csv_is_read_in_chunks():
    frame = pl.DataFrame({"x": np.arange(300) + 0.5, "y": "a"})
    chunks = list(read_chunks(open_content(gzip.compress(frame.write_csv().encode()))))
    assert len(chunks) > 5
    assert pl.concat(chunk.frame for chunk in chunks).equals(frame)


@each_compressor
def test_expansion_beyond_limit_is_rejected(compress, monkeypatch):
    monkeypatch.setattr(archives, "MIN_LIMITED_BYTES", 1 << 20)
    with pytest.raises(TableError, match="over 1 MiB and over 200 times"):
        read_content(compress(b"a,b\n" + b"1,2\n" * (1 << 19)))


def test_large_file_with_ordinary_ratio_is_read(monkeypatch, rng):
    monkeypatch.setattr(archives, "MIN_LIMITED_BYTES", 1000)
    content = pl.DataFrame({"x": rng.random(1000)}).write_csv().encode()
    assert len(read_content(gzip.compress(content))) == 1000


@each_compressor
def test_truncated_archive_is_rejected(compress):
    with pytest.raises(TableError, match="damaged"):
        read_content(compress(CLEAN_CSV.encode())[:-30])


def create_tar():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("table.csv"))
    return file.getvalue()


def create_database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t (x)")
    content = connection.serialize()
    connection.close()
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (compress_zip(b"a\n1\n", ["a.csv", "b.csv"]), r"2 files \(a.csv, b.csv\)"),
        (gzip.compress(gzip.compress(b"a\n1\n")), "archive inside an archive"),
        (create_tar(), "a tar archive"),
        (create_database(), "an SQLite database"),
        (pickle.dumps([1]), "a Python pickle"),
        (b"\x93NUMPY\x01\x00", "a NumPy array"),
        (b"%PDF-1.7\n", "a PDF document"),
        (b"<!DOCTYPE html>\n<html>", "an HTML page"),
        (b"% iris\n@RELATION iris\n", "an ARFF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_named(content, message):
    with pytest.raises(TableError, match=message):
        read_content(content)
