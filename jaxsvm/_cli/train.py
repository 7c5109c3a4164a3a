"""`jaxsvm train`."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.base import is_regressor
from sklearn.model_selection import cross_val_predict

from jaxsvm._cli import report
from jaxsvm._cli.problem import Problem, feature_rows, folds, naming, read_problem
from jaxsvm._files.archive import Fields
from jaxsvm._files.data import move_columns
from jaxsvm._files.estimator import estimator_fields
from jaxsvm._files.libsvm import write_libsvm
from jaxsvm._files.native import write_fields
from jaxsvm._sklearn.kernels import libsvm_name
from jaxsvm._sklearn.local import LocalSVM


def run(options: argparse.Namespace) -> None:
    problem = read_problem(options)
    if options.cell_size:
        problem = problem._replace(estimator=LocalSVM(problem.estimator, options.cell_size))
    if options.v:
        with naming(options.data):
            _cross_validate(problem, options.v)
        return
    path = options.model or f"{Path(options.data).name}.model"
    report.check_target(path, options.data)
    if (start := report.first_bytes(path)) and not report.is_model(start):
        raise ValueError(f"{path}: exists and is not a model. Remove it, or name another MODEL.")
    with naming(options.data):
        problem.estimator.fit(problem.X, problem.y)
    fields = _in_terms_of_file(problem)
    is_libsvm = libsvm_name(fields["kernel"]) is not None and not options.cell_size
    (write_libsvm if is_libsvm else write_fields)(fields, path)
    if not options.q:
        parts = fields.get("cells", [fields])
        print(f"optimization finished, #iter = {sum(np.sum(part['n_iter']) for part in parts)}")
        print(f"Total nSV = {sum(len(part['support']) for part in parts)}")
        print(f"Wrote {path} in {'LIBSVM' if is_libsvm else 'jaxsvm'}'s format")


def _in_terms_of_file(problem: Problem) -> Fields:
    """The fitted estimator's fields, with the data file's own columns and labels."""
    fields, first = estimator_fields(problem.estimator), min(1, int(problem.indices[0]))
    width = int(problem.indices[-1]) + 1 - first
    if fields["support_vectors"] is None:
        fields["support"] = problem.indices[fields["support"]] - 1
    for name, rows in feature_rows(fields).items():
        fields[name] = move_columns(rows, problem.indices[rows.indices] - first, width)
    if problem.classes is not None and len(problem.classes) == 2:
        # LIBSVM lists the first row's label first, except that +1 goes before −1.
        is_reversed = problem.y[0] == 1 or problem.classes.tolist() == [-1, 1]
        fields["labels"] = problem.classes[:: -1 if is_reversed else 1]
    parameters = fields["parameters"]
    if problem.classes is not None and parameters["class_weight"]:
        weights = parameters["class_weight"].values()
        parameters["class_weight"] = dict(zip(problem.classes.tolist(), weights, strict=True))
    return fields | {"n_features": width, "first_index": first, "classes": problem.classes}


def _cross_validate(problem: Problem, count: int) -> None:
    method = "predict_proba" if hasattr(problem.estimator, "predict_proba") else "predict"
    predicted = cross_val_predict(*problem[:3], cv=folds(problem, count), method=method)
    predicted = predicted.argmax(axis=1) if predicted.ndim == 2 else predicted
    if is_regressor(problem.estimator):
        for name, value in report.regression_scores(predicted, problem.y).items():
            print(f"Cross Validation {name} = {value:g}")
    else:
        print(f"Cross Validation Accuracy = {100 * np.mean(predicted == problem.y):g}%")
