"""`jaxsvm train`."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.base import is_regressor
from sklearn.model_selection import cross_val_predict

from jaxsvm._cli import report
from jaxsvm._cli.problem import Problem, folds, naming, read_problem
from jaxsvm._files.archive import Fields
from jaxsvm._files.data import move_columns
from jaxsvm._files.estimator import estimator_fields
from jaxsvm._files.libsvm import kernel_type, write_libsvm
from jaxsvm._files.native import write_fields


def run(options: argparse.Namespace) -> None:
    problem = read_problem(options, C=options.c, gamma=options.g)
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
    is_libsvm = kernel_type(fields["kernel"]) is not None
    (write_libsvm if is_libsvm else write_fields)(fields, path)
    if not options.q:
        print(f"optimization finished, #iter = {np.sum(fields['n_iter'])}")
        print(f"Total nSV = {len(fields['support'])}")
        print(f"Wrote {path} in {'LIBSVM' if is_libsvm else 'jaxsvm'}'s format")


def _in_terms_of_file(problem: Problem) -> Fields:
    """The fitted estimator's fields, with the data file's own columns and labels."""
    fields, first = estimator_fields(problem.estimator), min(1, int(problem.indices[0]))
    vectors, width = fields["support_vectors"], int(problem.indices[-1]) + 1 - first
    parameters = fields["parameters"]
    if problem.classes is not None and parameters["class_weight"]:
        weights = parameters["class_weight"].values()
        parameters["class_weight"] = dict(zip(problem.classes.tolist(), weights, strict=True))
    return fields | {
        "support_vectors": move_columns(vectors, problem.indices[vectors.indices] - first, width),
        "n_features": width,
        "first_index": first,
        "classes": problem.classes,
    }


def _cross_validate(problem: Problem, count: int) -> None:
    predicted = cross_val_predict(problem.estimator, problem.X, problem.y, cv=folds(problem, count))
    if is_regressor(problem.estimator):
        for name, value in report.regression_scores(predicted, problem.y).items():
            print(f"Cross Validation {name} = {value:g}")
    else:
        print(f"Cross Validation Accuracy = {100 * np.mean(predicted == problem.y):g}%")
