"""LIBSVM's model file.

Its decision values are Σ coef·K − rho, and a positive one favours the label that is listed first.
With two classes an estimator's favours `classes_[1]`, so listing that label first keeps
the signs.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from jaxsvm._files.archive import SIGNATURE, Fields, Refusal, refuse_too_many_classes, require
from jaxsvm._files.atomic import AnyPath, replacing
from jaxsvm._files.data import move_columns, parse_rows
from jaxsvm._files.estimator import ESTIMATORS, build_estimator, estimator_fields
from jaxsvm._files.native import naming_damage
from jaxsvm._kernels.builtin import KERNEL_NAMES, Precomputed
from jaxsvm._sklearn.kernels import LIBSVM_KERNELS, libsvm_name, libsvm_settings

_SVM_TYPES = dict(
    zip(["c_svc", "nu_svc", "one_class", "epsilon_svr", "nu_svr"], ESTIMATORS, strict=True)
)
# Our names and LIBSVM's.
_KERNEL_TYPES = {name: name for name in LIBSVM_KERNELS} | {"poly": "polynomial"}


def save_libsvm(estimator: Any, path: AnyPath, *, zero_based: bool = False) -> None:
    """Write a fitted estimator as a model for LIBSVM's `svm-predict`.

    The kernel must be one that LIBSVM has, and class labels must be whole numbers. The first
    column gets the index 1, or 0 if `zero_based`::

        jaxsvm.save_libsvm(jaxsvm.SVC().fit(X, y), "heart.model")
    """
    if "cells" in (fields := estimator_fields(estimator)):
        raise ValueError("A LIBSVM file holds one SVM, and a LocalSVM has many. Use jaxsvm.save.")
    write_libsvm(fields | {"first_index": int(not zero_based)}, path)


def load_libsvm(path: AnyPath, n_features: int | None = None, *, zero_based: bool = False) -> Any:
    """Read a model that LIBSVM wrote, as a fitted estimator.

    The file does not say how many columns the data has: `n_features` defaults to the last that a
    support vector uses. Index 1 is the first column, or index 0 if `zero_based`. With more than two
    classes, `classes_` keeps the file's order, which is what breaks tied votes::

        jaxsvm.load_libsvm("heart.model", n_features=13).predict(X)
    """
    fields = read_libsvm(path)
    vectors, least = fields["support_vectors"], fields["n_features"]
    if vectors is not None and not zero_based:
        if (vectors.indices == 0).any():
            raise ValueError(f"{path}: the model uses the index 0. Pass zero_based=True.")
        vectors, least = vectors[:, 1:], max(1, least - 1)
    width = least if n_features is None else int(n_features)
    if width < least:
        raise ValueError(f"{path}: the model needs n_features >= {least}; got {n_features}.")
    if vectors is None:
        fields["n_rows"] = width
    else:
        fields["support_vectors"] = move_columns(vectors, vectors.indices, width)
    with naming_damage(path):
        return build_estimator(fields | {"n_features": width})


def write_libsvm(fields: Fields, path: AnyPath) -> None:
    kernel, classes, counts = fields["kernel"], fields["classes"], fields["n_support"]
    if (name := libsvm_name(kernel)) is None or fields["n_features"] is None:
        raise ValueError(
            f"LIBSVM has no kernel like {fields['parameters']['kernel']!r}: only linear, "
            "polynomial, RBF and sigmoid with one gamma, and precomputed. Use jaxsvm.save."
        )
    order, k = np.arange(len(fields["support"])), 2 if classes is None else len(classes)
    coef, rho, prob_b = fields["dual_coef"], 0 - fields["intercept"], fields["prob_b"]
    labels = None if classes is None else _whole_labels(listed_labels(fields))
    if labels and k == 2 and labels[0] == classes[0]:
        coef, rho = -coef, -rho
    elif labels and k == 2:
        order, counts = np.roll(order, counts[1]), counts[::-1]
        prob_b = None if prob_b is None else -prob_b
    header = {
        "svm_type": list(_SVM_TYPES)[list(ESTIMATORS).index(fields["estimator"])],
        "kernel_type": _KERNEL_TYPES[name],
        **libsvm_settings(kernel),
        "nr_class": k,
        "total_sv": len(order),
        "rho": rho if k > 1 else [],
        "label": labels,
        "probA": fields["prob_a"] if k > 1 else None,
        "probB": prob_b if k > 1 else None,
        "nr_sv": labels and counts,
    }
    lines = [f"{key} {_words(value)}\n" for key, value in header.items() if value is not None]
    vectors = _lines(fields | {"dual_coef": coef}, order)
    with replacing(path) as file:
        file.writelines(map(str.encode, itertools.chain(lines, ["SV\n"], vectors)))


def listed_labels(fields: Fields) -> np.ndarray:
    """The classes in the order of a model file. An estimator may hold two in the other order."""
    classes = fields["classes"]
    return fields.get("labels", classes[::-1] if len(classes) == 2 else classes)


def _whole_labels(classes: np.ndarray) -> list[int]:
    labels = classes.tolist()
    if not all(isinstance(c, Real) and c % 1 == 0 and abs(float(c)) < 2**31 for c in labels):
        raise ValueError(
            f"LIBSVM's labels are 32-bit whole numbers, unlike {labels[:5]}. Fit on the codes that "
            "LabelEncoder gives, or use jaxsvm.save."
        )
    return list(map(int, labels))


def _words(values: Any) -> str:
    return " ".join(map(str, np.atleast_1d(values).tolist()))


def _lines(fields: Fields, order: np.ndarray) -> Iterator[str]:
    is_precomputed = fields["support_vectors"] is None
    rows = None if is_precomputed else sp.csr_array(fields["support_vectors"]).sorted_indices()
    for i in order:
        if rows is None:
            entries = [f"0:{fields['support'][i] + 1}"]
        else:
            part = slice(*rows.indptr[i : i + 2])
            pairs = zip(rows.indices[part].tolist(), rows.data[part].tolist(), strict=True)
            entries = [f"{j + fields['first_index']}:{value}" for j, value in pairs if value]
        yield " ".join([_words(fields["dual_coef"][:, i]), *entries]) + " \n"


def read_libsvm(path: AnyPath) -> Fields:
    """An estimator's fields, in which column j holds index j."""
    with open(path, encoding="utf-8-sig", errors="replace") as file, naming_damage(path):
        start = file.read(8)
        if start.startswith(SIGNATURE.decode()):
            raise Refusal("this is not a LIBSVM model. If jaxsvm.save wrote it, use jaxsvm.load.")
        if start != "svm_type":
            raise Refusal("this is not a model file: LIBSVM's are UTF-8 and start with `svm_type`.")
        file.seek(0)
        lines = file.readlines()
        end = next((i for i, line in enumerate(lines) if line.strip() == "SV"), None)
        if end is None:
            raise ValueError("it ends early")
        header = {words[0]: words[1:] for words in map(str.split, lines[:end]) if words}
        return _fields(header, lines[end + 1 :], end + 2)


def _fields(header: dict[str, list[str]], lines: list[str], first_number: int) -> Fields:
    def numbers(key: str, kind: type, count: int) -> np.ndarray:
        values: np.ndarray = np.array(list(map(kind, header[key])), kind)
        require(len(values) == count and np.isfinite(values).all(), key)
        return values

    estimator = _SVM_TYPES[header["svm_type"][0]]
    name = {theirs: ours for ours, theirs in _KERNEL_TYPES.items()}[header["kernel_type"][0]]
    names = [field.name for field in dataclasses.fields(KERNEL_NAMES[name])]  # type: ignore[arg-type]
    settings = {key: numbers(key, int if key == "degree" else float, 1).item() for key in names}
    kernel = KERNEL_NAMES[name](**settings)
    k, size = (numbers(key, int, 1).item() for key in ("nr_class", "total_sv"))
    is_classifier, n_pairs = estimator.endswith("SVC"), k * (k - 1) // 2
    require(k == 2 or (is_classifier and (k > 2 or (k, size) == (1, 0))), "nr_class")
    intercept = 0 - numbers("rho", float, n_pairs)
    refuse_too_many_classes(k)
    coef, vectors = _support(lines, k, size, first_number)

    classes, counts, order = None, np.array([size]), np.arange(size)
    labels = prob_a = prob_b = None
    if is_classifier:
        labels = classes = numbers("label", int, k)
        counts = numbers("nr_sv", int, k)
        if "probA" in header or "probB" in header:
            prob_a, prob_b = numbers("probA", float, n_pairs), numbers("probB", float, n_pairs)
            settings["probability"] = True
        require(len(set(classes)) == k, "label")
        require(counts.min() >= 0 and counts.sum() == size, "nr_sv")
        # Two classes are sorted, since scikit-learn's scorers take the larger as positive.
        if k == 2 and classes[0] > classes[1]:
            classes, order, counts = classes[::-1], np.roll(order, counts[1]), counts[::-1]
            prob_b = None if prob_b is None else -prob_b
        elif k == 2:
            coef, intercept = -coef, -intercept
        elif k == 1:  # no pair, but an estimator has at least one line
            coef, intercept = np.zeros((0, 1)), np.zeros(1)
            prob_a = prob_b = None if prob_a is None else intercept
    vectors, support, shape = vectors[order], np.arange(size), (max(1, size), vectors.shape[1])
    if isinstance(kernel, Precomputed):
        require(np.all(np.diff(vectors.indptr) == 1) and np.all(vectors.data < 2**31), "SV")
        support, vectors = vectors.data.astype(int) - 1, None
        shape = (int(support.max(initial=0)) + 1,) * 2
    return {
        "estimator": estimator,
        "parameters": {"kernel": name, **settings},
        "kernel": kernel,
        "n_rows": shape[0],
        "n_features": shape[1],
        "first_index": int(vectors is None),  # a precomputed kernel's index 0 is the row's number
        "feature_names": None,
        "classes": classes,
        "labels": labels,
        "class_weight": np.ones(k),
        "support": support,
        "n_support": counts,
        "support_vectors": vectors,
        "dual_coef": coef[order].T,
        "intercept": intercept,
        "prob_a": prob_a,
        "prob_b": prob_b,
        "n_iter": 0,
        "converged": True,
    }


def _support(lines: list[str], k: int, size: int, first_number: int) -> tuple[np.ndarray, Any]:
    """The coefficients, (size, k − 1), and the vectors that follow them on each line."""
    words = [line.split(None, k - 1) for line in lines if line.strip()]
    if len(words) != size:
        raise ValueError(f"it declares {size} support vectors and has {len(words)}")
    require(all(len(line) >= k - 1 for line in words), "SV")
    coef = np.array([line[: k - 1] for line in words], float).reshape(size, k - 1)
    require(np.isfinite(coef).all(), "SV")
    rows = [" ".join(["0", *line[k - 1 :]]).rstrip() + "\n" for line in words]
    vectors = parse_rows(rows, first_number)[0]
    if size > 1 and not lines[-1][-1].isspace():
        # An editor may have trimmed the end, so only a last line that stands out counts as cut.
        ends = np.where(np.diff(vectors.indptr), np.r_[-1, vectors.indices][vectors.indptr[1:]], -1)
        if ends[-1] < ends[:-1].min():
            raise ValueError("its last line stops early; if it is whole, end it with a newline")
    return coef, vectors
