"""Rows in LIBSVM's text format, through scikit-learn's reader."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_file

from jaxsvm._files.atomic import AnyPath

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_data(path: AnyPath) -> tuple[csr_array, np.ndarray | None]:
    """The rows of a data file, and their labels if they have any. Column j holds index j."""
    opener = _OPENERS.get(Path(path).suffix, open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        try:
            lines = file.readlines()
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path}: cannot be read: {error}") from error
    if not (first := next(filter(None, map(_content, lines)), "")):
        raise ValueError(f"{path}: there are no rows of data.")
    has_labels = not re.match(r"\d+:", first)
    try:
        rows, labels = parse_rows(lines if has_labels else _with_labels(lines))
    except ValueError as error:
        raise ValueError(f"{path}: {_other_format(lines) or error}") from error
    return rows, labels if has_labels else None


def _content(line: str) -> str:
    return line.partition("#")[0].strip()


def _with_labels(lines: list[str]) -> list[str]:
    """Rows that have no labels, with one of 0."""
    used = [i for i, line in enumerate(lines) if _content(line)]
    for i in range(used[0], used[-1]):
        if not lines[i].strip():
            raise ValueError(
                f"line {i + 1} is blank, which without labels may be a row of zeros. Remove it, or "
                "write 1:0."
            )
    for i in (i for i in used if ":" not in lines[i].split()[0]):
        raise ValueError(f"line {i + 1} starts with a label, and line {used[0] + 1} does not.")
    return [f"0 {line}" if _content(line) else line for line in lines]


def _other_format(lines: list[str]) -> str | None:
    """What to do with a file that is not in LIBSVM's format at all."""
    start = list(itertools.islice(filter(None, map(_content, lines)), 20))
    if "\0" in start[0] or "\0" in start[-1]:
        return "is not UTF-8 text. Save it as that, in lines of `label index:value ...`."
    words = [word for line in start for word in line.split()]
    has_features = any(re.fullmatch(r"\d+:[^,;:]+(,\d+)?", word) for word in words)
    if has_features or not re.search(r"[,;|\s]", start[-1]):
        return None
    return (
        "looks like a CSV table, and the commands read only LIBSVM's lines of `label index:value "
        "...`. Read it in Python, and convert it with sklearn.datasets.dump_svmlight_file(X, y, "
        "path, zero_based=False)."
    )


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
