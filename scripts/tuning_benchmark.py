"""Learned kernels against tuned boosted trees, and the compile time of a stack of kernels.

    python scripts/tuning_benchmark.py --data FOLDER [--grid] [NAME ...]

FOLDER holds NAME.npz with arrays X and y. The rows are shuffled and standardised; the first 2,000
train and up to 6,000 more test, by accuracy or R². GradientSearchCV starts from tabular_kernel with
its defaults. LightGBM, which must be installed, gets a 3-fold grid. Times include the refit. Each
data set gets a new process, so "cold" includes all compilation; "warm" is the same search again.

The name "stack" times jit(value_and_grad) of a held-out loss for sums of 2 and of 40 kernels.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

import jaxsvm as js

CLASSIFICATIONS = "magic04", "spambase", "a9a", "letter"
NAMES = *CLASSIFICATIONS, "california_housing", "abalone", "stack"
RBF_GRID = {"C": np.logspace(-1, 2, 7), "gamma": np.logspace(-3, 0, 7)}
TREE_GRID = {"num_leaves": [7, 31], "n_estimators": [100, 400]}


def read_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as data:
        order = np.random.default_rng(0).permutation(len(data["y"]))
        X, y = scale(data["X"][order].astype(float)), data["y"][order]
    if path.stem not in CLASSIFICATIONS:
        return X, scale(y.astype(float))
    classes = np.unique(y)  # letter becomes the first half of the alphabet against the rest
    return X, y < classes[len(classes) // 2]


def compare(path: Path, with_grid: bool) -> None:
    import lightgbm

    X, y = read_table(path)
    is_classification = path.stem in CLASSIFICATIONS
    svm = js.SVC if is_classification else js.SVR
    trees = lightgbm.LGBMClassifier if is_classification else lightgbm.LGBMRegressor
    learned = js.GradientSearchCV(svm(kernel=js.tabular_kernel(X.shape[1])))
    searches = {
        "learned kernel, cold": learned,
        "learned kernel, warm": clone(learned),
        "LightGBM": GridSearchCV(
            trees(learning_rate=0.05, colsample_bytree=0.7, verbose=-1), TREE_GRID, cv=3
        ),
    }
    if with_grid:
        searches["RBF, 7 x 7 grid"] = js.GridSearchCV(svm(), RBF_GRID, cv=3)
    for name, search in searches.items():
        started = time.perf_counter()
        search.fit(X[:2000], y[:2000])
        seconds = time.perf_counter() - started
        score = search.score(X[2000:8000], y[2000:8000])
        print(f"{path.stem:<20}{name:<24}{score:>8.4f}{seconds:>10.1f}", flush=True)


def compile_stack(length: int) -> None:
    X = np.random.default_rng(0).normal(size=(700, 10))
    y = np.sign(X[:, 0])
    kernel = js.WeightedSum(js.stack([js.RBF(gamma) for gamma in np.logspace(-3, 1, length)]))

    def loss(kernel: js.Kernel, X: jax.Array, y: jax.Array) -> jax.Array:
        values = js.fit_svc(kernel, X[:500], y[:500]).decision_function(X[500:])
        return jax.nn.softplus(-y[500:] * values).mean()

    started = time.perf_counter()
    jax.jit(jax.value_and_grad(loss)).lower(kernel, X, y).compile()
    seconds = time.perf_counter() - started
    print(f"{'stack':<20}{f'compile {length} kernels':<32}{seconds:>10.1f}", flush=True)


def in_new_process(function: Callable[..., None], *args: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of NAME.npz files")
    parser.add_argument("--grid", action="store_true", help="add a grid search of an RBF kernel")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    arguments = parser.parse_args()
    paths = [arguments.data / f"{name}.npz" for name in arguments.names or NAMES]
    for path in paths:
        if path.stem not in NAMES or not (path.stem == "stack" or path.is_file()):
            parser.error(f"{path} is missing, or is not one of {', '.join(NAMES)}.")
    print(f"{'data':<20}{'search':<24}{'score':>8}{'seconds':>10}", flush=True)
    for path in paths:
        if path.stem == "stack":
            for length in (2, 40):
                in_new_process(compile_stack, length)
        else:
            in_new_process(compare, path, arguments.grid)


if __name__ == "__main__":
    main()
