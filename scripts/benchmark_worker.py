"""Measure one job with one library, in a process of its own, and print the figures as JSON.

Usage: benchmark_worker.py JOB LIBRARY [DATA_FOLDER]
"""

import importlib
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_jobs import JOBS, LIBSVM_KERNELS, Job, load, load_test
from benchmark_reference import kernel_matrix, kkt_gap, svc_objective
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

Figures = dict[str, Any]
_SLOW = 2.0  # seconds, above which a peer's first run also serves as its warm one
_REPEAT_FOR = 0.5  # seconds


def timed(function: Callable[[], Any], compiles: bool = True) -> tuple[Figures, Any]:
    """The first call's seconds, the best of the later ones, and the last result."""
    times: list[float] = []
    while not times or (sum(times[1:]) < _REPEAT_FOR and (compiles or times[0] < _SLOW)):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return {"cold": times[0], "warm": min(times[1:] or times)}, result


def peak_memory() -> Figures:
    """This process's largest resident size so far, in MiB."""
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}


def make_estimator(job: Job, library: str, **changes: Any) -> Any:
    module = {"jaxsvm": "jaxsvm", "sklearn": "sklearn.svm"}.get(library, "sklearnex.svm")
    return getattr(importlib.import_module(module), job.model)(**job.settings | changes)


def make_kernel(job: Job) -> Any:
    from jaxsvm._kernels.builtin import KERNEL_NAMES

    params = {k: v for k, v in job.params.items() if k in ("gamma", "coef0", "degree")}
    return KERNEL_NAMES[job.settings["kernel"]](**params)


def entry_rate(job: Job, X: np.ndarray) -> float:
    """Float32 kernel entries a second, in tiles that are each reduced at once and not stored."""
    import jax
    import jax.numpy as jnp

    kernel, rows = make_kernel(job), jnp.asarray(X[np.arange(2**14) % len(X)], "float32")
    rows = kernel.prepare(rows, rows.mean(axis=0), "float32")

    @jax.jit
    def products(tiles: Any, right: Any, weights: jax.Array) -> jax.Array:
        return jax.lax.map(lambda left: (kernel.block(left, right, False) * weights).sum(1), tiles)

    def rate(height: int, width: int) -> float:
        tiles = jax.tree.map(lambda x: x.reshape(-1, height, *x.shape[1:]), rows)
        right, weights = jax.tree.map(lambda x: x[:width], rows), jnp.ones(width)
        seconds = timed(lambda: products(tiles, right, weights).block_until_ready())[0]["warm"]
        return 2**14 * width / seconds

    return max(rate(1024, 512), rate(4096, 1024))


def measure_fit(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    is_ours = library == "jaxsvm"
    is_precomputed = not is_ours and job.settings["kernel"] not in LIBSVM_KERNELS
    estimator = make_estimator(
        job, library, **({"kernel": "precomputed"} if is_precomputed else {})
    )

    def given(rows: Any) -> Any:
        return kernel_matrix(job, rows, X) if is_precomputed else rows

    if not (is_ours or is_precomputed):  # a slow peer runs once, and not with its start-up cost
        estimator.fit(X[:200], y[:200])
    figures, _ = timed(lambda: estimator.fit(given(X), y), is_ours)
    figures |= peak_memory() | {"support": len(estimator.support_)}
    for count in (1, 10_000):
        Z = X[np.arange(count) % len(y)]
        times, _ = timed(lambda Z=Z: estimator.predict(given(Z)), is_ours)
        figures[f"predict_{count}"] = times["warm"]
    if is_ours and isinstance(X, np.ndarray):
        figures["floor"] = len(y) * figures["support"] / entry_rate(job, X)
    return figures | {"gap": kkt_gap(job, estimator, X, y)}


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


def measure_gram(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    if library != "jaxsvm":
        return timed(lambda: kernel_matrix(job, X, X), compiles=False)[0]
    import jax

    from jaxsvm import gram

    kernel = make_kernel(job)
    single, _ = timed(lambda: gram(kernel, X).block_until_ready())
    with jax.enable_x64():
        figures, values = timed(lambda: np.asarray(gram(kernel, X)))
    expected = kernel_matrix(job, X[:200], X)
    error = np.abs(values[:200] - expected).max() / np.abs(expected).max()
    return figures | {"float32": single["warm"], "error": error}


def _pure_fit(job: Job, X: Any, y: np.ndarray) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`fit_svc` with the job's solver, and its arguments."""
    import jax.numpy as jnp

    import jaxsvm as js

    def fit(kernel: Any, X: Any, y: Any, C: Any) -> Any:
        return js.fit_svc(kernel, X, y, C, solver=js.SMO(cache_size=job.settings["cache_size"]))

    signs = jnp.where(y == y.max(), 1.0, -1.0)
    return fit, (make_kernel(job), jnp.asarray(X), signs, float(job.params["C"]))


def _timed_jit(function: Callable[..., Any], *args: Any) -> tuple[Figures, Any]:
    import jax

    compiled = jax.jit(function)
    return timed(lambda: jax.block_until_ready(compiled(*args)))


def measure_jit(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    fit, args = _pure_fit(job, X, y)
    figures, model = _timed_jit(fit, *args)
    estimator = make_estimator(job, library)
    baseline = timed(lambda: estimator.fit(X, y))[0]["warm"]
    return figures | {"baseline": baseline, "is_sound": bool(model.info.converged)}


def measure_vmap(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    import jax

    (fit, args), Cs = _pure_fit(job, X, y), job.grid["C"]
    figures, models = _timed_jit(jax.vmap(fit, (None, None, None, 0)), *args[:3], Cs)
    one = jax.jit(fit)
    baseline = timed(lambda: jax.block_until_ready([one(*args[:3], C) for C in Cs]))[0]["warm"]
    return figures | {"baseline": baseline, "is_sound": bool(models.info.converged.all())}


def measure_gradient(job: Job, library: str, X: Any, y: np.ndarray) -> Figures:
    import jax

    (fit, args), n = _pure_fit(job, X, y), len(y) * 4 // 5

    def held_out_loss(kernel: Any, X: Any, y: Any, C: Any) -> jax.Array:
        return jax.nn.softplus(
            -y[n:] * fit(kernel, X[:n], y[:n], C).decision_function(X[n:])
        ).mean()

    figures, result = _timed_jit(jax.value_and_grad(held_out_loss, (0, 3)), *args)
    baseline = _timed_jit(held_out_loss, *args)[0]["warm"]
    return figures | {
        "baseline": baseline,
        "is_sound": bool(np.isfinite(jax.tree.leaves(result)).all()),
    }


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
    "gram": measure_gram,
    "jit": measure_jit,
    "vmap": measure_vmap,
    "gradient": measure_gradient,
    "memory": measure_memory,
}


def measure(job: Job, library: str, folder: Path | None) -> Figures:
    """`library` is jaxsvm, sklearn, intelex32 or intelex64."""
    if job.published and folder:
        return measure_published(job, folder)
    X, y = load(job, folder)
    return _MEASURES[job.group](
        job, library, X.astype("float32") if library == "intelex32" else X, y
    )


if __name__ == "__main__":
    name, library, *data = sys.argv[1:]
    print(json.dumps(measure(JOBS[name], library, Path(data[0]) if data else None), default=float))
