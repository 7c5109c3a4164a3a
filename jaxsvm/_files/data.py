"""Rows in LIBSVM's text format, through scikit-learn's reader."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_file

from jaxsvm._files.atomic import AnyPath

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_data(path: AnyPath) -> tuple[csr_array, np.ndarray]:
    """The rows and labels of a data file. Column j holds index j, whatever the lowest index is."""
    opener = _OPENERS.get(Path(path).suffix, open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        try:
            lines = file.readlines()
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path}: cannot be read: {error}") from error
    try:
        rows, labels = parse_rows(lines)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if not len(labels):
        raise ValueError(f"{path}: there are no rows of data.")
    return rows, labels


def parse_rows(lines: Sequence[str], first_number: int = 1) -> tuple[csr_array, np.ndarray]:
    """Parse lines that each end in a newline. An error names the first bad one."""
    try:
        return _parse(lines)
    except (ValueError, OverflowError) as error:
        cause = error
    # The reader does not say where it failed, so halve the lines until one is left.
    while len(lines) > 1:
        half = len(lines) // 2
        try:
            _parse(lines[:half])
            lines, first_number = lines[half:], first_number + half
        except (ValueError, OverflowError):
            lines = lines[:half]
    raise ValueError(
        f"line {first_number}: {_explain(cause)}. Expected `label index:value ...` with rising "
        f"indices; found {lines[0].strip()[:60]!r}."
    ) from cause


def _parse(lines: Sequence[str]) -> tuple[csr_array, np.ndarray]:
    rows, labels = load_svmlight_file(io.BytesIO("".join(lines).encode()), zero_based=True)
    if not (np.isfinite(rows.data).all() and np.isfinite(labels).all()):
        raise ValueError("a value is NaN or infinite")
    return csr_array(rows), labels


def _explain(error: Exception) -> str:
    if isinstance(error, OverflowError):
        return "an index is above 2147483647"
    if "unpack" in str(error):
        return "a feature has no colon"
    return str(error).replace(": b'", ": '")[:100].rstrip(".")


def move_columns(rows: Any, columns: np.ndarray, width: int) -> csr_array:
    """Sparse rows with each stored entry put in the column given for it."""
    moved = csr_array(
        (rows.data, columns.astype(np.int32), rows.indptr.astype(np.int32)),
        shape=(rows.shape[0], width),
        copy=True,
    )
    moved.sort_indices()
    return moved
