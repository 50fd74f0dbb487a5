"""Identify a file's format by its first bytes, since a pipe has no name and a name can be wrong."""

import re
from typing import IO

COMPRESSION_FORMATS = ("gzip", "bzip2", "xz", "Zstandard", "zip")

_BINARY = rb"[^\t\n\r -~]"  # where text could start with the same letters
_TEXT_START = rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*"
_COMMENT_LINES = rb"(?:(?:#|//|```)[^\n]*\n\s*)*"
_SIGNATURES = {
    # Formats that are read
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK(?:\x03\x04|\x05\x06)",
    "xls": rb"\xd0\xcf\x11\xe0",
    "Parquet": rb"PAR1" + _BINARY,
    "Feather": rb"ARROW1\0\0|\xff\xff\xff\xff",
    "JSON": _TEXT_START + _COMMENT_LINES + rb'(?:\[[\s\0]*[\[{\]]|\{[\s\0]*["}])',
    # Formats that are only named
    "a NumPy array": rb"\x93NUMPY",
    "a PDF document": rb"%PDF-",
    "an HTML page": _TEXT_START + rb"(?i:<!doctype html|<html|<table)",
    "an XML document": _TEXT_START + rb"<\?xml",
    "an ARFF file": rb"(?:%[^\n]*\n|\s)*(?i:@relation)\s",
    "an SQLite database": rb"SQLite format 3\0",
    "a DuckDB database": rb".{8}DUCK" + _BINARY + rb"?.?\0",
    "an Access database": rb"\0\x01\0\0Standard (?:Jet|ACE) DB",
    "an HDF5 file": rb"\x89HDF",
    "a NetCDF file": rb"CDF[\x01\x02\x05]",
    "an ORC file": rb"ORC(?:" + _BINARY + rb"|[\t\n\r -~]{1,3}[\0-\x08])",
    "an Avro file": rb"Obj\x01",
    "a Feather version 1 file": rb"FEA1\0",
    "an encrypted Parquet file": rb"PARE" + _BINARY,
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an R data file": rb"RD[XA][23]\n|X\n\0\0\0",
    "an SPSS file": rb"\$FL[23]@",
    "a Stata file": rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01\0",
    "a SAS file": rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}",
    "a MATLAB file": rb"MATLAB \d\.\d MAT-file",
    "a shapefile": rb"\0\0\x27\x0a",
    "a tar archive": rb".{257}ustar[\0 ]",
    "a 7z archive": rb"7z\xbc\xaf",
    "a RAR archive": rb"Rar!\x1a",
    "an LZ4 archive": rb"\x04\x22\x4d\x18",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
}
_PREFIX_BYTES = 4096


def detect_format(file: IO[bytes]) -> str:
    """Return the name of a seekable file's format: a key of `_SIGNATURES`, or else "text"."""
    prefix = file.read(_PREFIX_BYTES)
    file.seek(0)
    matches = (
        name for name, pattern in _SIGNATURES.items() if re.match(pattern, prefix, re.DOTALL)
    )
    return next(matches, "text")
