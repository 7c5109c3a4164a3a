"""`jaxsvm predict`."""

import argparse
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from jaxsvm._cli import report
from jaxsvm._cli.problem import (
    check_not_negative,
    feature_rows,
    keep_columns,
    kernel_values,
    naming,
)
from jaxsvm._files.archive import SIGNATURE, Fields
from jaxsvm._files.atomic import replacing
from jaxsvm._files.data import move_columns, read_data
from jaxsvm._files.estimator import build_estimator
from jaxsvm._files.libsvm import listed_labels, read_libsvm
from jaxsvm._files.native import naming_damage, read_fields
from jaxsvm._fit.faults import needs_non_negative_features
from jaxsvm._kernels.builtin import ANOVA
from jaxsvm._kernels.mapped import Mapped, maps_rows


def run(options: argparse.Namespace) -> None:
    if report.is_model(report.first_bytes(options.data)):
        raise ValueError(f"{options.data}: is a model, not data. The order is DATA MODEL OUTPUT.")
    fields = _read_model(options.model)
    rows, actual = read_data(options.data)
    report.check_target(options.output, options.data, options.model)
    if needs_non_negative_features(fields["kernel"]) and not maps_rows(fields["kernel"]):
        check_not_negative(rows, options.data)
    has_probabilities = fields.get("cells", [fields])[0].get("prob_a") is not None
    if options.b and not has_probabilities:
        raise ValueError(
            f"{options.model}: has no class probabilities. Train with -b 1, and -s 0 or -s 1; "
            "regression and one-class models have none."
        )
    is_precomputed = fields["support_vectors"] is None
    if "first_index" not in fields:  # saved from Python, so it has met no data file
        if (rows.indices == 0).any() and not (options.zero_based or is_precomputed):
            raise ValueError(f"{options.data}: uses the index 0. Add --zero-based.")
        fields["first_index"] = int(not options.zero_based)
    align = _on_support_columns if is_precomputed else _on_shared_columns
    estimator, X = align(fields, rows, options.data)
    with naming(options.data):
        predicted, lines = (
            _with_probabilities(estimator, X, fields) if options.b else _plain(estimator, X)
        )
    with replacing(options.output) as file:
        file.writelines(map(str.encode, lines))
    if options.q:
        return
    if has_probabilities and not options.b:
        print("The model has probabilities, which -b 1 would write.")
    if actual is None:
        return
    if is_regressor(estimator):
        for name, value in report.regression_scores(predicted, actual).items():
            print(f"{name} = {value:g} (regression)")
    else:
        right, total = np.sum(predicted == actual), len(actual)
        print(f"Accuracy = {100 * right / total:g}% ({right}/{total}) (classification)")


def _plain(estimator: Any, X: Any) -> tuple[np.ndarray, Iterable[str]]:
    predicted = estimator.predict(X).astype(float)
    return predicted, (f"{value:.17g}\n" for value in predicted.tolist())


def _with_probabilities(estimator: Any, X: Any, fields: Fields) -> tuple[np.ndarray, Iterable[str]]:
    """As from svm-predict, the prediction is the likeliest class, and not the vote's winner."""
    labels = listed_labels(fields)
    columns = [estimator.classes_.tolist().index(label) for label in labels]
    getattr(estimator, "estimator", estimator).set_params(probability=True)
    probabilities = estimator.predict_proba(X)[:, columns]
    labels = labels.astype(float)
    predicted, layout = labels[probabilities.argmax(axis=1)], "%.17g" + " %g" * len(labels) + "\n"
    header = "labels" + "".join(f" {label:.17g}" for label in labels) + "\n"
    rows = zip(predicted, probabilities, strict=True)
    return predicted, itertools.chain([header], (layout % (label, *p) for label, p in rows))


def _read_model(path: str) -> Fields:
    is_native = report.first_bytes(path).startswith(SIGNATURE)
    fields = read_fields(path) if is_native else read_libsvm(path)
    if "estimator" not in fields:
        raise ValueError(f"{path}: holds a pure model, not an estimator. Use jaxsvm.load.")
    with naming_damage(path):
        build_estimator(fields)
    if (
        fields["classes"] is not None
        and np.array(fields["classes"].tolist()).dtype.kind not in "biuf"
    ):
        raise ValueError(f"{path}: its labels are not numbers, as DATA's are. Use jaxsvm.load.")
    return fields


def _on_support_columns(fields: Fields, rows: Any, path: str) -> tuple[Any, np.ndarray]:
    """The estimator of a precomputed kernel, and the rows' values at its support vectors."""
    indices = fields["support"] + fields["first_index"]
    if indices.max(initial=0) > rows.indices.max(initial=0):
        raise ValueError(
            f"{path}: the model's kernel is precomputed, and needs each row's values up to the "
            f"index {indices.max()}. These end at {rows.indices.max(initial=0)}."
        )
    X = kernel_values(rows, np.r_[indices, 0])  # a spare column, since there may be no support
    changes = {"support": np.arange(len(indices)), "n_rows": X.shape[1], "n_features": X.shape[1]}
    return build_estimator(fields | changes | {"feature_names": None}), X


def _on_shared_columns(fields: Fields, rows: Any, path: str) -> tuple[Any, Any]:
    """The estimator and the rows, each with one column per index that either uses.

    As in LIBSVM, a feature that one side lacks is zero there.
    """
    first, width = fields["first_index"], fields["n_features"]
    own = {
        name: move_columns(matrix, matrix.indices + first, width + first)
        for name, matrix in feature_rows(fields).items()
    }
    used = np.concatenate([matrix.indices for matrix in own.values()])
    parts = fields["kernel"].walk()
    if any(
        isinstance(part, ANOVA | Mapped) or np.ndim(getattr(part, "gamma", 0)) for part in parts
    ):
        # For these kernels another column would change every prediction, or has no gamma.
        indices = np.arange(first, first + width)
        is_unknown = (rows.indices < first) | (rows.indices > indices[-1])
        if is_unknown.any():
            message = f"{path}: features outside the model's {first} to {indices[-1]} are ignored."
            warnings.warn(message, stacklevel=1)
            rows.data[is_unknown] = 0
            rows.eliminate_zeros()
    else:
        indices = np.unique(np.concatenate([used, rows.indices, [first]]))
        if (rows.indices == 0).any() and not (used == 0).any():
            message = f"{path}: uses the index 0, and the model does not. Do both count alike?"
            warnings.warn(message, stacklevel=1)
    changes = {name: keep_columns(matrix, indices) for name, matrix in own.items()}
    changes |= {"n_features": len(indices), "feature_names": None}
    return build_estimator(fields | changes), keep_columns(rows, indices)
