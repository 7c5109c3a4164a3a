"""Compare GradientSearchCV, with one gamma per feature, against scikit-learn's 7 x 7 grid.

    python scripts/tuning_benchmark.py --data FOLDER [california_housing] [magic04]

FOLDER holds NAME.npz with arrays X and y. The rows are shuffled and standardised; the first 2,000
train and the next 6,000 test. Both searches use five folds and include their refit. Each data set
gets a new process, so "cold" includes all compilation; "warm" is the same search again.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn import model_selection, svm
from sklearn.preprocessing import scale

import jaxsvm as js

MODELS = {"california_housing": "SVR", "magic04": "SVC"}
GRID = {"C": np.logspace(0, 3, 7), "gamma": np.logspace(-3, 0, 7)}


def compare(path: Path, skip_grid: bool) -> None:
    with np.load(path) as data:
        order = np.random.default_rng(0).permutation(len(data["y"]))
        X, y = scale(data["X"][order].astype(float)), data["y"][order]
    model = MODELS[path.stem]
    y = scale(y.astype(float)) if model == "SVR" else y
    estimator = getattr(js, model)(gamma=np.full(X.shape[1], 1 / X.shape[1]))
    searches = {f"gradient, {state}": js.GradientSearchCV(estimator) for state in ("cold", "warm")}
    if not skip_grid:
        grid = model_selection.GridSearchCV(getattr(svm, model)(), GRID, n_jobs=2)
        searches["scikit-learn grid"] = grid
    for name, search in searches.items():
        started = time.perf_counter()
        search.fit(X[:2000], y[:2000])
        seconds = time.perf_counter() - started
        score = search.score(X[2000:8000], y[2000:8000])
        print(f"{path.stem:<20}{name:<20}{score:>8.3f}{seconds:>10.1f}", flush=True)
    get_reusable_executor(reuse=True).shutdown()  # this process would wait for the idle workers


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of NAME.npz files")
    parser.add_argument("--skip-grid", action="store_true", help="leave scikit-learn out")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    arguments = parser.parse_args()
    paths = [arguments.data / f"{name}.npz" for name in arguments.names or MODELS]
    for path in paths:
        if path.stem not in MODELS or not path.is_file():
            parser.error(f"{path} is missing, or is not one of {', '.join(MODELS)}.")
    print(f"{'data':<20}{'search':<20}{'score':>8}{'seconds':>10}", flush=True)
    for path in paths:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(compare, path, arguments.skip_grid).result()


if __name__ == "__main__":
    main()
