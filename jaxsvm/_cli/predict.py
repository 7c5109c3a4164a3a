"""`jaxsvm predict`."""

import argparse
import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_regressor

from jaxsvm._cli import report
from jaxsvm._cli.problem import check_not_negative, keep_columns, naming
from jaxsvm._files.archive import SIGNATURE, Fields
from jaxsvm._files.atomic import replacing
from jaxsvm._files.data import move_columns, read_data
from jaxsvm._files.estimator import build_estimator
from jaxsvm._files.libsvm import read_libsvm
from jaxsvm._files.native import naming_damage, read_fields
from jaxsvm._fit.faults import needs_non_negative_features
from jaxsvm._kernels.builtin import ANOVA


def run(options: argparse.Namespace) -> None:
    if report.is_model(report.first_bytes(options.data)):
        raise ValueError(f"{options.data}: is a model, not data. The order is DATA MODEL OUTPUT.")
    fields = _read_model(options.model)
    rows, actual = read_data(options.data)
    report.check_target(options.output, options.data, options.model)
    if needs_non_negative_features(fields["kernel"]):
        check_not_negative(rows, options.data)
    if "first_index" not in fields:  # saved from Python, so it has met no data file
        if (rows.indices == 0).any() and not options.zero_based:
            raise ValueError(f"{options.data}: uses the index 0. Add --zero-based.")
        fields["first_index"] = int(not options.zero_based)
    estimator, X = _on_shared_columns(fields, rows, options.data)
    with naming(options.data):
        predicted = estimator.predict(X).astype(float)
    with replacing(options.output) as file:
        file.writelines(b"%.17g\n" % value for value in predicted)
    if options.q:
        return
    if is_regressor(estimator):
        for name, value in report.regression_scores(predicted, actual).items():
            print(f"{name} = {value:g} (regression)")
    else:
        right, total = np.sum(predicted == actual), len(actual)
        print(f"Accuracy = {100 * right / total:g}% ({right}/{total}) (classification)")


def _read_model(path: str) -> Fields:
    is_native = report.first_bytes(path).startswith(SIGNATURE)
    fields = read_fields(path) if is_native else read_libsvm(path)
    if "estimator" not in fields:
        raise ValueError(f"{path}: holds a pure model, not an estimator. Use jaxsvm.load.")
    with naming_damage(path):
        build_estimator(fields)
    if fields["support_vectors"] is None:
        loader = "load" if is_native else "load_libsvm"
        raise ValueError(f"{path}: precomputed kernels are for Python. Use jaxsvm.{loader}.")
    if (
        fields["classes"] is not None
        and np.array(fields["classes"].tolist()).dtype.kind not in "biuf"
    ):
        raise ValueError(f"{path}: its labels are not numbers, as DATA's are. Use jaxsvm.load.")
    return fields


def _on_shared_columns(fields: Fields, rows: Any, path: str) -> tuple[Any, Any]:
    """The estimator and the rows, each with one column per index that either uses.

    As in LIBSVM, a feature that one side lacks is zero there.
    """
    first, width = fields["first_index"], fields["n_features"]
    vectors = sp.csr_array(fields["support_vectors"])
    vectors = move_columns(vectors, vectors.indices + first, width + first)
    parts = fields["kernel"].walk()
    if any(isinstance(part, ANOVA) or np.ndim(getattr(part, "gamma", 0)) for part in parts):
        # For these kernels another column would change every prediction, or has no gamma.
        indices = np.arange(first, first + width)
        is_unknown = (rows.indices < first) | (rows.indices > indices[-1])
        if is_unknown.any():
            message = f"{path}: features outside the model's {first} to {indices[-1]} are ignored."
            warnings.warn(message, stacklevel=1)
            rows.data[is_unknown] = 0
            rows.eliminate_zeros()
    else:
        indices = np.unique(np.concatenate([vectors.indices, rows.indices, [first]]))
        if (rows.indices == 0).any() and not (vectors.indices == 0).any():
            message = f"{path}: uses the index 0, and the model does not. Do both count alike?"
            warnings.warn(message, stacklevel=1)
    changes = {"support_vectors": keep_columns(vectors, indices), "n_features": len(indices)}
    return build_estimator(fields | changes | {"feature_names": None}), keep_columns(rows, indices)
