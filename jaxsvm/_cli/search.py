"""`jaxsvm search`."""

import argparse

import numpy as np
from sklearn.base import is_regressor

import jaxsvm
from jaxsvm._cli.problem import folds, naming, read_problem
from jaxsvm._kernels.builtin import KERNEL_NAMES

_FLAGS = {"C": "-c", "gamma": "-g"}


def run(options: argparse.Namespace) -> None:
    if options.s == 2:
        raise ValueError("-s 2 has no labels to score a search by. Use `jaxsvm train -s 2`.")
    problem, grid = read_problem(options), {}
    if options.log2c and "C" in problem.estimator.get_params():
        grid["C"] = options.log2c
    if options.log2g and "gamma" in KERNEL_NAMES[options.t].positive:
        grid["gamma"] = options.log2g
    if not grid:
        raise ValueError("These flags leave no C or gamma to search. Use `jaxsvm train -v`.")
    is_error = is_regressor(problem.estimator)
    search = jaxsvm.GridSearchCV(
        problem.estimator, grid, scoring="neg_mean_squared_error" if is_error else "accuracy",
        cv=folds(problem, options.v), refit=False,
    )  # fmt: skip
    with naming(options.data):
        search.fit(problem.X, problem.y)
    scores = (-1 if is_error else 100) * search.cv_results_["mean_test_score"]
    name, unit = ("Mean squared error", "") if is_error else ("Accuracy", "%")
    if not options.q:
        _print_table(grid, scores, ".4g" if is_error else ".2f")
    best = " ".join(f"{_FLAGS[key]} {search.best_params_[key]:.17g}" for key in grid)
    print(f"Best: {best}")
    print(f"Cross Validation {name} = {scores[search.best_index_]:g}{unit}")


def _print_table(grid: dict[str, list[float]], scores: np.ndarray, style: str) -> None:
    powers = [[f"{power:.4g}" for power in np.log2(values)] for values in grid.values()]
    table = [["log2 " + " \\ ".join(grid), *(powers[1] if len(powers) > 1 else ["score"])]]
    for power, row in zip(powers[0], scores.reshape(len(powers[0]), -1), strict=True):
        table.append([power, *(format(score, style) for score in row)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print(*map(str.rjust, line, widths))
