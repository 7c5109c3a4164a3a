"""Measure LocalSVM against exact fits, and on millions of rows.

    python scripts/local_benchmark.py --data FOLDER                     # every job
    python scripts/local_benchmark.py flights --data FOLDER --cell-size 2000 --overlap 0
    PYTHONPATH=CHECKOUT python scripts/local_benchmark.py flights-exact --data FOLDER

FOLDER holds NAME.npz, as for benchmark.py. Each job gets a new process with no JAX disk cache, so
its first fit and prediction include compilation.

flights        1,000,000 rows. Gamma is chosen first, in another process, on training rows alone.
flights-exact  the exact SVC on 200,000 of them
1m, 10m        that many generated float32 rows of 8 columns, with the process's peak memory
a9a, magic, mnist, housing
               test scores of the exact and the local model. A set with no test rows gives a fifth.
"""

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_jobs import JOBS, Job, load, load_test
from sklearn.model_selection import ShuffleSplit

import jaxsvm as js

FLIGHTS = Job("flights", "local", "flights", "z", "SVC", {"C": 1})
GAMMAS, SEARCH_ROWS = [0.125, 0.5, 2, 8], 200_000
SCORED = "a9a", "magic", "mnist", "housing"
NAMES = "flights", "flights-exact", "1m", "10m", *SCORED


def seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def measured(model: Any, X: Any, y: Any, Z: Any, truth: Any) -> str:
    fit, first, second = seconds_of(model.fit, X, y), *(seconds_of(model.predict, Z) for _ in "12")
    return (
        f"score {model.score(Z, truth):.4f}, fit {fit:.1f} s, {len(Z):,} predictions {first:.2f} s "
        f"and again {second:.2f} s"
    )


def choose_gamma(folder: Path, settings: dict[str, Any]) -> float:
    model, split = (
        js.LocalSVM(js.SVC(), **settings),
        ShuffleSplit(1, test_size=0.25, random_state=0),
    )
    search = js.GridSearchCV(model, {"estimator__gamma": GAMMAS}, cv=split, refit=False)
    seconds = seconds_of(search.fit, *load(replace(FLIGHTS, n_rows=SEARCH_ROWS), folder))
    scores = search.cv_results_["mean_test_score"].round(4)
    print(f"flights: gamma {GAMMAS} scored {scores} in {seconds:.1f} s", flush=True)
    return search.best_params_["estimator__gamma"]


def flights(folder: Path, settings: dict[str, Any] | None, gamma: float) -> str:
    (X, y), model = load(FLIGHTS, folder), js.SVC(**FLIGHTS.settings, gamma=gamma)
    if settings is None:
        return measured(model, X[:200_000], y[:200_000], *load_test(FLIGHTS, folder))
    return measured(js.LocalSVM(model, **settings), X, y, *load_test(FLIGHTS, folder))


def generated(n_rows: int, settings: dict[str, Any]) -> str:
    """Normal rows, with the noisy sign of a smooth function. The last 100,000 are the test."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows + 100_000, 8), np.float32)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + rng.standard_normal(len(X), np.float32) > 0
    model = js.LocalSVM(js.SVC(), **settings)
    figures = measured(model, X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])
    support = sum(len(cell.support_) for cell in model.estimators_)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # as Linux counts
    return f"{figures}, {support:,} support vectors, peak {peak:.2f} GB"


def scored(job: Job, folder: Path, settings: dict[str, Any]) -> str:
    (X, y), exact = load(job, folder), getattr(js, job.model)(**job.settings)
    with np.load(folder / f"{job.data}.npz") as file:
        end = len(y) if "X_test" in file else len(y) * 4 // 5
    Z, truth = load_test(job, folder) if end == len(y) else (X[end:], y[end:])
    models = {"exact": exact, "local": js.LocalSVM(exact, **settings)}
    return "; ".join(
        f"{name} {model.fit(X[:end], y[:end]).score(Z, truth):.4f}"
        for name, model in models.items()
    )


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run(name: str, options: argparse.Namespace) -> str:
    folder = options.data
    settings = {k: v for k in ("cell_size", "overlap") if (v := getattr(options, k)) is not None}
    if name == "flights":
        gamma = options.gamma or in_new_process(choose_gamma, folder, settings)
        return in_new_process(flights, folder, settings, gamma)
    if name == "flights-exact":
        return in_new_process(flights, folder, None, 0.5)
    if name in SCORED:
        return in_new_process(scored, JOBS[name], folder, settings)
    return in_new_process(generated, int(name.removesuffix("m")) * 10**6, settings)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="JOB", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, help="the folder of NAME.npz files")
    parser.add_argument("--cell-size", type=int, help="default: LocalSVM's")
    parser.add_argument("--overlap", type=float, help="default: LocalSVM's")
    parser.add_argument("--gamma", type=float, help="for flights, in place of the search")
    options = parser.parse_args()
    for name in (names := options.names or NAMES):
        if name not in NAMES or not (options.data or name in ("1m", "10m")):
            parser.error(f"{name} is not a job, or needs --data.")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    for name in names:
        print(f"{name}: {run(name, options)}", flush=True)


if __name__ == "__main__":
    main()
