"""Check accuracy and time fits on the default device, on both GPU paths, in under 8 minutes.

    python scripts/gpu_benchmark.py [--data FOLDER] [--rows N | --quick] [--gpu-profile]

Each job runs in a process of its own, which is ended if it overruns. Those that the time does not
reach can be named with `--jobs`. scikit-learn runs meanwhile on spare cores. "Floor" is the time of
the n × n_SV × d float32 matrix product at the device's measured rate. "Gap" is the KKT gap,
recomputed in float64 NumPy. The script fails on a wide gap or a crash, and with `--rows` or
`--quick` on any job that does not end.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from benchmark import duration
from benchmark_jobs import JOBS, Job, generated, load
from benchmark_reference import kernel_matrix, kkt_gap
from benchmark_worker import make_estimator, timed
from sklearn.model_selection import GridSearchCV

Figures = dict[str, Any]
PATHS = ("portable", "fused")
_IN_ALL, _ONE_JOB, _ONE_PEER = 465, 90, 240  # seconds
_TOL = 1e-3
_MOST_CHECKED = 4e9  # kernel entries for NumPy; beyond, the gap is of a sample of the rows

LARGE = Job("large", "fit", "large", "z", "SVC", {"C": 1, "gamma": 1 / 54})  # 500,000 × 54
_GRID = {"C": np.logspace(-2, 3, 20), "gamma": np.logspace(-3, 1, 10)}
SEARCH = replace(JOBS["guide-grid"], name="1000-fits", grid=_GRID)
# What matters most comes first, in case the time runs out.
_FIRST = [JOBS[name] for name in ("a9a", "mnist", "guide-grid")] + [LARGE, SEARCH]
_FIRST += [JOBS[name] for name in ("housing", "magic-nu", "a9a-one", "magic-hard")]
ALL = {job.name: job for job in (*_FIRST, *JOBS.values()) if job.group in ("fit", "search")}
QUICK = ("large", "magic-nu", "1000-fits")


def job_and_data(name: str, options: argparse.Namespace) -> tuple[Job, np.ndarray, np.ndarray]:
    job = ALL[name]
    if options.rows:
        grid = {key: values[::6] for key, values in job.grid.items()}
        job = replace(job, n_rows=options.rows, grid=grid)
    X, y = generated(job.n_rows or 500_000, 54, 2) if name == "large" else load(job, options.data)
    return job, X, y


def matrix_rate(size: int) -> float:
    """Float32 multiply-adds a second, at full precision."""
    import jax

    square = jax.random.normal(jax.random.key(0), (size, size), "float32")
    product = jax.jit(functools.partial(jax.numpy.matmul, precision="highest"))
    return size**3 / timed(lambda: product(square, square).block_until_ready())[0]["warm"]


def true_gap(job: Job, estimator: Any, X: np.ndarray, y: np.ndarray) -> Figures:
    support = estimator.support_
    if len(y) * len(support) <= _MOST_CHECKED or len(estimator.dual_coef_) > 1:
        return {"gap": kkt_gap(job, estimator, X, y)}
    # Two classes. The free rows, which the gap is most sensitive to, and then rows at random.
    beta, sign = np.zeros(len(y)), np.where(y == y.max(), 1, -1)
    beta[support], C = estimator.dual_coef_[0], job.params["C"]
    free = np.flatnonzero((beta != 0) & (np.abs(beta) < C))[:2000]
    rows = np.r_[free, np.random.default_rng(0).integers(len(y), size=2000)]
    f = [kernel_matrix(job, X[i], X[support]) @ beta[support] for i in np.array_split(rows, 40)]
    g, beta, sign = sign[rows] - np.concatenate(f), beta[rows], sign[rows]
    gap = g[beta < C * (sign > 0)].max() - g[beta > -C * (sign < 0)].min()
    return {"gap": gap, "is_sampled": True}


def measure(name: str, library: str, options: argparse.Namespace) -> Figures:
    """One job with scikit-learn, or with jaxsvm on one path."""
    job, X, y = job_and_data(name, options)
    if library == "sklearn":
        model = make_estimator(job, library)
        model = GridSearchCV(model, job.grid, cv=5, n_jobs=2) if job.grid else model
        with joblib.parallel_config("threading"):  # threads end with their process
            return timed(lambda: model.fit(X, y), compiles=False)[0]
    import jaxsvm as js
    from jaxsvm._runtime import device

    if options.gpu_profile:
        device._CPU = device._GPU
    model = make_estimator(job, "jaxsvm", solver=js.SMO(_TOL, inner_loop=library))
    model = js.GridSearchCV(model, job.grid, cv=5) if job.grid else model
    figures = timed(lambda: model.fit(X, y))[0]
    if job.grid:
        best = replace(job, params=model.best_params_)
        return figures | true_gap(best, model.best_estimator_, X, y)
    return figures | {"products": X.size * len(model.support_)} | true_gap(job, model, X, y)


def describe_device(options: argparse.Namespace) -> Figures:
    import jax

    from jaxsvm._runtime.device import unsupported_device

    return {
        "kind": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "rate": matrix_rate(512 if options.rows else 8192),
        "paths": [path for path in options.paths if path != "fused" or not unsupported_device()],
    }


def in_process(task: list[str], seconds: float) -> Figures:
    """The figures of a task; or, under "fault", why there are none."""
    if seconds < 3:
        return {"fault": "no time left"}
    command = [sys.executable, __file__, *sys.argv[1:], "--task", *task]
    try:
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return {"fault": f"over {seconds:.0f} s"}
    return (
        {"fault": "FAILED"} if process.returncode else json.loads(process.stdout.splitlines()[-1])
    )


def cell(figures: Figures) -> str:
    if "fault" in figures:
        return figures["fault"]
    if "gap" not in figures:
        return duration(figures["warm"])
    verdict = (" sampled" if "is_sampled" in figures else "") + (" WRONG" * is_wrong(figures))
    times = f"{duration(figures['warm'])} (cold {duration(figures['cold'])})"
    return f"{times}, gap {figures['gap']:.1e}{verdict}"


def is_wrong(figures: Figures) -> bool:
    return figures.get("fault") == "FAILED" or not figures.get("gap", 0) <= 2 * _TOL


def report(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + _IN_ALL
    device = in_process(["device"], _ONE_JOB)
    if "fault" in device:
        sys.exit("JAX could not use the default device.")
    print(f"{device['kind']}, jax {device['jax']}, {device['rate'] / 5e11:.3g} TFLOP/s in float32")
    print(f"Data from {options.data}" if options.data else "No --data: the data is generated")
    if (paths := device["paths"]) != list(options.paths):
        print("The fused path is left out: it needs an NVIDIA card, Hopper or newer.")
    if not paths:
        return 1

    def run(name: str, library: str, seconds: float) -> Figures:
        figures = in_process([name, library], min(seconds, deadline - time.monotonic()))
        print(f"{name}, {library}: {cell(figures)}", file=sys.stderr, flush=True)
        return figures

    names = options.jobs or (QUICK if options.quick else ALL)
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
        peers = {name: pool.submit(run, name, "sklearn", _ONE_PEER) for name in names}
        results = {name: {p: run(name, p, _ONE_JOB) for p in paths} for name in names}
    for name, peer in peers.items():
        results[name]["sklearn"] = peer.result()

    columns = ["Job", *paths, "scikit-learn", "Floor"]
    print("", *(f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns))), sep="\n")
    for name, row in results.items():
        products = row[paths[0]].get("products")
        floor = duration(products and products / device["rate"])
        print(f"| {' | '.join([name, *map(cell, row.values()), floor])} |")
    cells = [figures for row in results.values() for figures in row.values()]
    return any(is_wrong(figures) or (options.rows and "fault" in figures) for figures in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the benchmark's folder of .npz files")
    parser.add_argument("--quick", action="store_true", help="three tiny jobs, to try the script")
    parser.add_argument("--rows", type=int, help="cut every job to so many rows, and thin its grid")
    parser.add_argument("--gpu-profile", action="store_true", help="take a GPU's routes on a CPU")
    parser.add_argument("--paths", nargs="+", default=PATHS, choices=(*PATHS, "plain"))
    parser.add_argument("--jobs", nargs="+", choices=ALL)
    parser.add_argument("--task", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.rows = options.rows or (250 if options.quick else None)
    # Each process would otherwise take 75% of the card, which others may be using.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if not options.task:
        sys.exit(report(options))
    is_device = options.task == ["device"]
    figures = describe_device(options) if is_device else measure(*options.task, options)
    print(json.dumps(figures, default=float))


if __name__ == "__main__":
    main()
