"""A data file and svm-train's flags, as an estimator and the arrays to fit it on."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import is_classifier
from sklearn.model_selection import PredefinedSplit

from jaxsvm._files.archive import Fields
from jaxsvm._files.data import move_columns, read_data
from jaxsvm._files.estimator import ESTIMATORS
from jaxsvm._kernels.builtin import KERNEL_NAMES
from jaxsvm._sklearn.calibration import deal

_MOST_ANOVA_COLUMNS = 2**20


class Problem(NamedTuple):
    estimator: Any
    X: Any  # without the columns that no row uses, so that a large index costs nothing
    y: np.ndarray  # for a classifier, positions in `classes`
    indices: np.ndarray  # the file's index for each column of X
    classes: np.ndarray | None


def read_problem(options: argparse.Namespace) -> Problem:
    rows, y = read_data(options.data)
    if y is None and options.s != 2:
        raise ValueError(f"{options.data}: the rows have no labels. Start each line with one.")
    y = np.ones(rows.shape[0]) if y is None else y
    if not rows.nnz:
        raise ValueError(f"{options.data}: no row has a feature. Expected `label index:value ...`.")
    if KERNEL_NAMES[options.t].needs_non_negative_features:
        check_not_negative(rows, options.data)
    indices = np.unique(rows.indices)
    if options.t == "anova":  # the one kernel to which a column of zeros adds something
        if indices[-1] > _MOST_ANOVA_COLUMNS:
            raise ValueError(f"{options.data}: anova takes indices up to {_MOST_ANOVA_COLUMNS}.")
        indices = np.arange(min(indices[0], 1), indices[-1] + 1)
    if options.t == "precomputed":
        indices = _serial_numbers(rows, options.data)
        X = kernel_values(rows, indices)
    else:
        X = keep_columns(rows, indices)
    # A degree or gamma below 0 gets here only if the kernel does not use it.
    parameters = {
        "kernel": options.t, "degree": max(options.d, 0), "coef0": options.r, "C": options.c,
        "gamma": max(options.g, 0) or 1 / max(1, int(indices[-1])), "nu": options.n,
        "epsilon": options.p, "cache_size": options.m, "tol": options.e,
        "probability": bool(options.b),
    }  # fmt: skip
    estimator: Any = list(ESTIMATORS.values())[options.s]()
    estimator.set_params(**{k: v for k, v in parameters.items() if k in estimator.get_params()})

    classes = None
    if is_classifier(estimator):
        classes, y = _encode(y, options.data)
    if options.w and options.s:
        warnings.warn("-w applies to -s 0 only, as in LIBSVM, and is ignored.", stacklevel=1)
    elif options.w:
        estimator.set_params(class_weight=_class_weights(options.w, classes))
    return Problem(estimator, X, y, indices, classes)


def _serial_numbers(rows: csr_array, path: str) -> np.ndarray:
    """For a precomputed kernel: the index under which the other rows hold each row's values."""
    numbers, most = kernel_values(rows, np.zeros(1, int))[:, 0], rows.indices.max()
    if (is_bad := (numbers % 1 != 0) | (numbers < 1) | (numbers > most)).any():
        raise ValueError(
            f"{path}: -t 4 takes lines of `label 0:NUMBER 1:K(x,x1) 2:K(x,x2) ...`, where NUMBER "
            f"is the row's own, from 1 to {most}. Row {is_bad.argmax() + 1} has none such."
        )
    return numbers.astype(int)


def kernel_values(rows: csr_array, indices: np.ndarray) -> np.ndarray:
    """The columns of those indices, as an array. Its cost does not follow the highest index."""
    every = np.union1d(rows.indices, indices)
    return keep_columns(rows, every)[:, np.searchsorted(every, indices)].toarray()


def keep_columns(rows: Any, indices: np.ndarray) -> Any:
    """One column for each of the sorted `indices`, which include all that the rows use."""
    return move_columns(rows, np.searchsorted(indices, rows.indices), len(indices))


def feature_rows(fields: Fields) -> dict[str, csr_array]:
    """A model's matrices that have a column for each feature."""
    names = "support_vectors", "directions"
    return {name: csr_array(fields[name]) for name in names if fields.get(name) is not None}


def check_not_negative(rows: Any, path: str) -> None:
    if (rows.data < 0).any():
        raise ValueError(
            f"{path}: feature {rows.indices[rows.data < 0].min()} has a negative value, but chi2 "
            "and intersection need features >= 0. Scale the data to [0, 1]."
        )


def _encode(labels: np.ndarray, path: str) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each row's position among them."""
    if (is_bad := (labels % 1 != 0) | (np.abs(labels) >= 2**31)).any():
        raise ValueError(
            f"{path}: the label {labels[is_bad][0]:g} is not a 32-bit whole number. For "
            "regression, use -s 3 or -s 4."
        )
    classes, first_rows, codes = np.unique(labels, return_index=True, return_inverse=True)
    if len(classes) == 1:
        raise ValueError(
            f"{path}: every row has the label {classes[0]:g}. For one class, use -s 2."
        )
    # A tied vote goes to the class that LIBSVM meets first. Two classes cannot tie.
    order = np.argsort(first_rows) if len(classes) > 2 else np.arange(2)
    return classes[order].astype(int), np.argsort(order)[codes]


def _class_weights(given: list[tuple[int, float]], classes: Any) -> dict[int, float]:
    weights = np.ones(len(classes))
    for label, weight in given:
        if label not in classes:
            warnings.warn(f"class label {label} specified in weight is not found.", stacklevel=1)
        weights[classes == label] *= weight
    return dict(enumerate(weights.tolist()))


def folds(problem: Problem, count: int) -> PredefinedSplit:
    """Shuffled folds, the same each time, with each class dealt evenly among them."""
    labels = np.zeros(len(problem.y)) if problem.classes is None else problem.y
    if count > len(labels):
        warnings.warn("there are more folds than rows, so each row is one fold.", stacklevel=1)
    return PredefinedSplit(deal(labels, min(count, len(labels)), np.random.RandomState(0)))


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Say which file a refused fit or prediction was about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
