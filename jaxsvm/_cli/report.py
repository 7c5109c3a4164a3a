"""What the commands write: LIBSVM's score lines, and files that replace nothing by mistake."""

import os
from pathlib import Path

import numpy as np

from jaxsvm._files.archive import SIGNATURE
from jaxsvm._files.atomic import is_stream


def regression_scores(predicted: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    a, b = predicted - predicted.mean(), actual - actual.mean()
    spread = (a @ a) * (b @ b)
    return {
        "Mean squared error": float(np.mean((predicted - actual) ** 2)),
        "Squared correlation coefficient": (a @ b) ** 2 / spread if spread else np.nan,
    }


def check_target(target: str, *sources: str) -> None:
    """Refuse a file that cannot or should not be written, before the work starts."""
    if os.path.isdir(target):
        raise ValueError(f"{target}: is a folder. Name a file.")
    if os.path.isfile(target) and any(os.path.samefile(target, source) for source in sources):
        raise ValueError(f"{target}: is also an input, which would be lost. Name another file.")
    if not (is_stream(target) or os.access(Path(target).resolve().parent, os.W_OK)):
        raise ValueError(f"{target}: its folder is missing or read-only. Name another file.")


def first_bytes(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(16)


def is_model(start: bytes) -> bool:
    return start.startswith(SIGNATURE) or b"svm_type" in start
