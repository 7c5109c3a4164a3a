"""Generated jobs whose rows, width, density, classes, kernel, formulation and C follow a seed."""

from functools import partial
from typing import Any

import numpy as np
from benchmark_generators import documents, noisy_clusters
from benchmark_jobs import Job

_TIME_LIMIT = 30.0  # seconds
# Every seed has the same 40 values of each of these, in new combinations.
_MODELS = 22 * ["SVC"] + 4 * ["NuSVC"] + 7 * ["SVR"] + 3 * ["NuSVR"] + 4 * ["OneClassSVM"]
_KERNELS = 20 * ["rbf"] + 7 * ["linear"] + 7 * ["poly"] + 3 * ["sigmoid"] + 3 * ["laplacian"]
_IS_SPARSE = 28 * [False] + 12 * [True]
_CLASSES = 5 * [2, 2, 2, 2, 3, 5, 12, 40]
# Beyond these, LIBSVM can take minutes on a few thousand rows.
_LARGEST_C = {"rbf": 300, "laplacian": 300, "poly": 10, "sigmoid": 10, "linear": 10}


def sweep(seed: int) -> dict[str, Job]:
    rng = np.random.default_rng(seed)
    columns = [rng.permutation(c).tolist() for c in (_MODELS, _KERNELS, _IS_SPARSE, _CLASSES)]
    cases = enumerate(zip(*columns, strict=True), 1)
    return {f"sweep-{i}": _job(f"sweep-{i}", rng, *case) for i, case in cases}


def _job(
    name: str, rng: np.random.Generator, model: str, kernel: str, is_sparse: bool, n_classes: int
) -> Job:
    def draw(low: float, high: float) -> float:
        """Log-uniform, to two digits."""
        return float(f"{low * (high / low) ** rng.random():.2g}")

    if model == "NuSVC":  # otherwise ν can be infeasible, or leave no margin
        kernel, n_classes = "rbf", min(n_classes, 5)
    n_classes = {"SVR": 0, "NuSVR": 0, "OneClassSVM": 2}.get(model, n_classes)
    if is_sparse and kernel != "laplacian":
        width, length = int(draw(1000, 300_000)), int(draw(10, 200))
        generate, entry_cost = partial(documents, length=length), 10 + 3 * length
    else:
        width = int(draw(2, 4000))
        generate, entry_cost = noisy_clusters, 10 + 0.3 * width

    params: dict[str, Any] = {"kernel": kernel}
    if kernel == "sigmoid":
        params |= {"gamma": draw(0.1, 0.5), "coef0": -1.0}
    elif kernel == "poly":
        params |= {"gamma": draw(0.3, 1), "coef0": 1.0, "degree": int(rng.integers(2, 5))}
    elif kernel != "linear":
        params["gamma"] = draw(0.3, 5) / (width**0.5 if kernel == "laplacian" else 1)
    if model in ("SVC", "SVR", "NuSVR"):
        params["C"] = draw(0.1, _LARGEST_C[kernel])
    if model == "SVR":
        params["epsilon"] = draw(0.02, 0.3)
    elif model != "SVC":
        params["nu"] = draw(0.05, 0.5) if model == "OneClassSVM" else draw(0.3, 0.6)

    # LIBSVM computes about n² entries, at `entry_cost` ns each, and a large C adds steps.
    entry_cost += (2 if n_classes else 10) * params.get("C", 1) ** 0.7
    n_rows = int(round((1e9 * draw(0.3, 1.5) / entry_cost) ** 0.5, -1))
    data = partial(generate, n_rows, width, n_classes, int(rng.integers(2**31)))
    return Job(name, "sweep", data, None, model, params, time_limit=_TIME_LIMIT)
