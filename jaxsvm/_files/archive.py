"""The container: an uncompressed ZIP of `model.json` and the NumPy arrays that it names."""

import io
import json
import math
import os
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from jaxsvm._fit.multiclass import check_class_count

Fields = dict[str, Any]

FORMAT, VERSION = "jaxsvm", 2
SIGNATURE = b"PK\x03\x04"
_HEADER = "model.json"
PLAIN_DTYPES = "biufUSMm"  # never objects, which NumPy would pickle


def write_archive(file: BinaryIO, content: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    header = {"format": FORMAT, "version": VERSION, **content}
    with zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so equal models give equal files.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, indent=1, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


class Refusal(ValueError):
    """The file may be sound, but this call cannot load it."""


def read_archive(file: BinaryIO) -> tuple[dict[str, Any], Callable[[str], np.ndarray]]:
    """The header, and a function that reads an array. Nothing read is larger than the file."""
    start = file.read(8)
    if start == b"svm_type":
        raise Refusal("this is a LIBSVM model. Use load_libsvm.")
    archive = zipfile.ZipFile(file) if start.startswith(SIGNATURE) else None
    if archive is None or _HEADER not in archive.namelist():
        raise Refusal("this is not a jaxsvm model file. Pass a file that jaxsvm.save wrote.")
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it has compressed members")
    if sum(max(m.file_size, m.compress_size) for m in members) > file.seek(0, os.SEEK_END):
        raise ValueError("it declares more bytes than it has")
    header = json.loads(archive.read(_HEADER))
    if header.get("format") != FORMAT:
        raise Refusal("this is not a jaxsvm model file. Pass a file that jaxsvm.save wrote.")
    if header["version"] > VERSION:
        raise Refusal(
            f"its format is version {header['version']}, and this release reads up to version "
            f"{VERSION}. Upgrade jaxsvm."
        )
    unread = set(archive.namelist())

    def read_array(name: str) -> np.ndarray:
        unread.remove(f"{name}.npy")
        stream = io.BytesIO(data := archive.read(f"{name}.npy"))
        npy.read_magic(stream)
        shape, _, dtype = npy.read_array_header_1_0(stream)
        if dtype.kind not in PLAIN_DTYPES or not dtype.itemsize:
            raise ValueError(f"{name} has the type {dtype}")
        if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
            raise ValueError(f"{name} declares the shape {shape}, but has {len(data)} bytes")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)

    return header, read_array


def require(is_sound: Any, field: str) -> None:
    if not is_sound:
        raise ValueError(f"{field} does not fit the rest of the model")


def refuse_too_many_classes(n_classes: int) -> None:
    try:
        check_class_count(n_classes)
    except ValueError as error:
        raise Refusal(error) from None
