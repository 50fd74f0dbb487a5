"""Named numeric arrays in a safetensors file, with a version and a checksum.

The library writes the file. Reading is done here, from one open handle, because the library copies
every array that it hands to NumPy, and a file opened twice may be replaced in between.
"""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file
from zlib_ng.zlib_ng import crc32  # zlib's, several times as fast

from nearkin.exceptions import ModelFileError
from nearkin.utils.arrays import BFLOAT16, Array
from nearkin.utils.file_watch import WatchedMapping
from nearkin.utils.filesystem import FilePath
from nearkin.utils.state import FORMAT_VERSION, check_format_version

FORMAT_NAME = "nearkin"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": BFLOAT16,
}
_MAX_HEADER_BYTES = 10**8  # the container's own limit

_FOREIGN_MESSAGE = "It is not a nearkin model file."
_TRUNCATED_MESSAGE = "The file is truncated: it may not have been copied in full."
_DAMAGED_MESSAGE = "The file is damaged or was altered: {}."


class _TensorInfo(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    stop: int


def _compute_checksum(tensors: dict[str, Array]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        label = f"{name} {tensor.dtype.name} {' '.join(map(str, tensor.shape))}\n"
        checksum = crc32(tensor.reshape(-1).view(np.uint8).data, crc32(label.encode(), checksum))
    return f"{checksum:08x}"


def write_tensors(tensors: dict[str, Array], temporary_path: Path, path: FilePath) -> None:
    """Write C-contiguous arrays to `temporary_path`. Errors name `path`."""
    metadata = {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "crc32": _compute_checksum(tensors),
    }
    try:
        save_file(tensors, temporary_path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {os.fspath(path)!r}: {error}") from None


def _read_header(file: BinaryIO, size: int) -> dict[str, Any]:
    prefix = file.read(10)
    if not prefix:
        raise ModelFileError("The file is empty.")
    length = int.from_bytes(prefix[:8], "little")
    if prefix[8:] != b'{"' or not 2 < length <= _MAX_HEADER_BYTES:
        raise ModelFileError(_FOREIGN_MESSAGE)
    if 8 + length > size:
        raise ModelFileError(_TRUNCATED_MESSAGE)
    try:
        return json.loads(prefix[8:] + file.read(length - 2))
    except ValueError, RecursionError:
        raise ModelFileError(_DAMAGED_MESSAGE.format("its header is not JSON")) from None


def _check_version(metadata: Any) -> None:
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT_NAME:
        raise ModelFileError(_FOREIGN_MESSAGE)
    version = str(metadata.get("version"))[:9]
    if not (version.isdecimal() and int(version)):
        raise ModelFileError(_DAMAGED_MESSAGE.format("it has no format version"))
    check_format_version(int(version))


def _parse_tensor_info(description: Any) -> _TensorInfo:
    match description:
        case {
            "dtype": str(dtype_name),
            "shape": list(shape),
            "data_offsets": [int(start), int(stop)],
        }:
            if (
                dtype_name in DTYPES
                and len(shape) <= 32
                and all(type(length) is int and length >= 0 for length in shape)
                and math.prod(length or 1 for length in shape) < 2**56
                and math.prod(shape) * DTYPES[dtype_name].itemsize == stop - start
            ):
                return _TensorInfo(DTYPES[dtype_name], tuple(shape), start, stop)
    raise ModelFileError(_DAMAGED_MESSAGE.format("its header describes an impossible array"))


def _check_layout(entries: list[_TensorInfo], size: int) -> None:
    """The arrays must fill the `size` bytes after the header exactly."""
    end = 0
    for start, stop in sorted((entry.start, entry.stop) for entry in entries):
        if start != end:
            raise ModelFileError(_DAMAGED_MESSAGE.format("its arrays overlap or leave gaps"))
        end = stop
    if end != size:
        raise ModelFileError(
            _TRUNCATED_MESSAGE if end > size else _DAMAGED_MESSAGE.format("it is too long")
        )


def read_tensors(path: FilePath, mapped: bool) -> dict[str, Array]:
    """Return a file's arrays: copies or, if `mapped`, read-only views of the file."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = _read_header(file, size)
        metadata = header.pop("__metadata__", None)
        data_offset = file.tell()
        _check_version(metadata)
        entries = {name: _parse_tensor_info(description) for name, description in header.items()}
        _check_layout(list(entries.values()), size - data_offset)
        mapping = WatchedMapping(file) if mapped else None
        tensors = {}
        for name, (dtype, shape, start, _) in entries.items():
            if mapping is not None and (data_offset + start) % dtype.itemsize == 0:
                tensors[name] = np.ndarray(shape, dtype, mapping, data_offset + start)
            else:
                tensors[name] = np.empty(shape, dtype)
                file.seek(data_offset + start)
                file.readinto(tensors[name].reshape(-1).view(np.uint8).data)
    if not all(map(str.isascii, tensors)) or _compute_checksum(tensors) != metadata.get("crc32"):
        raise ModelFileError(_DAMAGED_MESSAGE.format("its checksum does not match"))
    return tensors
