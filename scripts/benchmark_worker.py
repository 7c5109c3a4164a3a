"""Measure one job with one library, in a process of its own, and print the figures as JSON."""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from benchmark_generators import Data
from benchmark_jobs import JOBS, Job, load, load_test
from benchmark_reference import kernel_matrix, kkt_gap, svc_objective
from benchmark_sweep import sweep
from benchmark_timing import Figures, Trial, estimator_class, make_estimator, repeated, timed
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV


def peak_memory() -> Figures:
    """This process's largest resident size so far, in MiB."""
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}


def measure_fit(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    trial = Trial(job, library, X, y)
    figures = trial.time_fit() | peak_memory() | trial.time_predictions(repeated(X, 10_000))
    if trial.is_ours and isinstance(X, np.ndarray):
        from benchmark_jax import entry_rate

        figures["floor"] = len(y) * figures["support"] / entry_rate(job, X)
    return figures | {"gap": kkt_gap(job, trial.estimator, X, y)}


def measure_awkward(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    trial = Trial(job, library, X, y)
    figures = trial.time_fit() | trial.time_predictions(X[:5000])
    return figures | {"gap": kkt_gap(job, trial.estimator, X, y)}


def measure_sweep(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    trial = Trial(job, library, X, y)
    return trial.time_fit(repeat_for=0.1) | {"gap": kkt_gap(job, trial.estimator, X, y)}


def measure_first_call(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    trial, Z = Trial(job, library, X, y), repeated(X, 2000)
    figures, _ = timed(lambda: trial.fit().predict(Z), trial.is_ours)
    return figures | {"gap": kkt_gap(job, trial.estimator, X, y)}


def measure_probability(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    """Fit four fifths of the rows, and score the probabilities of the rest."""
    n = len(y) * 4 // 5
    estimator = make_estimator(job, library, probability=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # scikit-learn 1.9's
        figures, _ = timed(lambda: estimator.fit(X[:n], y[:n]), library == "jaxsvm")
    return figures | {"loss": log_loss(y[n:], estimator.predict_proba(X[n:]))}


def measure_everyday(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    from benchmark_everyday import SCRIPTS

    script, estimator = SCRIPTS[job.script], estimator_class(job, library)
    figures, score = timed(lambda: script(estimator, X, y), repeat_for=0)
    return {"cold": figures["cold"], "score": score}


def _fit_and_predict(job: Job, library: str, X: Any, y: np.ndarray) -> Callable[[], Any]:
    trial = Trial(job, library, X, y)
    return lambda: trial.fit().predict(X)


def measure_reuse(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    if job.script == "loaded":
        return measure_loaded(job, library, X, y)
    return timed(_fit_and_predict(job, library, X, y))[0]


def _fit_and_save(job: Job, library: str, X: Any, y: np.ndarray, path: Path) -> None:
    save = importlib.import_module("jaxsvm").save if library == "jaxsvm" else joblib.dump
    save(make_estimator(job, library).fit(X, y), path)


def measure_loaded(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    """Predict five rows with a model that another process has fitted."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_fit_and_save, job, library, X, y, path).result()
        estimator_class(job, library)  # imports it
        read = importlib.import_module("jaxsvm").load if library == "jaxsvm" else joblib.load
        loading, model = timed(lambda: read(path), repeat_for=0)
    return timed(lambda: model.predict(X[:5]))[0] | {"loading": loading["cold"]}


def measure_memory(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    estimator = make_estimator(job, library)
    figures, _ = timed(lambda: estimator.fit(X, y), compiles=False)
    estimator.predict(X[:10_000])
    figures |= peak_memory() | {"support": len(estimator.support_)}
    return figures | {"gap": kkt_gap(job, estimator, X, y)}


def measure_search(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    estimator = make_estimator(job, library)
    if library == "jaxsvm":
        search = importlib.import_module("jaxsvm").GridSearchCV(estimator, job.grid, cv=5)
    else:
        search = GridSearchCV(estimator, job.grid, cv=5, n_jobs=os.cpu_count())
        clone(search).set_params(param_grid={}).fit(X[:200], y[:200])  # starts its processes
    figures, _ = timed(lambda: search.fit(X, y), library == "jaxsvm")
    figures |= peak_memory() | {"scores": search.cv_results_["mean_test_score"].tolist()}
    best = replace(job, params=search.best_params_)
    return figures | {"gap": kkt_gap(best, search.best_estimator_, X, y)}


def measure_published(job: Job, folder: Path) -> Figures:
    (X, y), (Z, truth) = load(job, folder), load_test(job, folder)
    estimator = make_estimator(job, "jaxsvm").fit(X, y)
    return {
        "right": int(np.sum(estimator.predict(Z) == truth)),
        "tested": len(truth),
        "objective": svc_objective(job, estimator, X),
        "support": len(estimator.support_),
        "gap": kkt_gap(job, estimator, X, y),
    }


_MEASURES = {
    **dict.fromkeys(["fit", "kernel", "sparse"], measure_fit),
    "search": measure_search,
    "memory": measure_memory,
    "first-call": measure_first_call,
    "probability": measure_probability,
    "everyday": measure_everyday,
    "reuse": measure_reuse,
    "awkward": measure_awkward,
    "sweep": measure_sweep,
}


def measure(job: Job, library: str, folder: Path | None) -> Figures:
    def data(job: Job) -> Data:
        X, y = load(job, folder)
        return X.astype("float32") if library == "intelex32" else X, y

    if job.published and folder:
        return measure_published(job, folder)
    X, y = data(job)
    if job.group in _MEASURES:
        if job.after:
            _fit_and_predict(job.after, library, *data(job.after))()
        return _MEASURES[job.group](job, library, X, y)
    if library != "jaxsvm":  # of the other groups, only gram has a peer
        return timed(lambda: kernel_matrix(job, X, X), compiles=False)[0]
    import benchmark_jax

    if job.after:
        benchmark_jax.transformed_call(job.after, *data(job.after))()
    return benchmark_jax.MEASURES[job.group](job, X, y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("library", choices=["jaxsvm", "sklearn", "intelex32", "intelex64"])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    job = (JOBS | sweep(arguments.seed))[arguments.job]
    print(json.dumps(measure(job, arguments.library, arguments.data), default=float))


if __name__ == "__main__":
    main()
