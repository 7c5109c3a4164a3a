"""Kernels and the KKT gap in float64 NumPy, for any library's fitted estimator."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from benchmark_jobs import Job
from sklearn.metrics.pairwise import pairwise_kernels

_BLOCK_ENTRIES = 2**23
_CACHED_ENTRIES = 2**16


def kernel_matrix(job: Job, X: Any, Z: Any) -> np.ndarray:
    """K(X, Z), by scikit-learn where it has the kernel."""
    name, params = job.settings["kernel"], job.kernel_params
    if name not in ("anova", "intersection"):
        return pairwise_kernels(X, Z, metric=name, **params)
    values, columns = np.zeros((len(X), len(Z))), np.ascontiguousarray(Z.T)
    height = max(1, _CACHED_ENTRIES // len(Z))
    for start in range(0, len(X), height):
        block = values[start : start + height]
        for x, z in zip(X[start : start + height].T[..., None], columns, strict=True):
            block += (
                np.exp(-params["gamma"] * (x - z) ** 2) if name == "anova" else np.minimum(x, z)
            )
        block **= params.get("degree", 1)
    return values


def _expansion(job: Job, X: Any, support: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """K(X, X[support]) @ coef, a block of rows at a time."""
    height, vectors = max(1, _BLOCK_ENTRIES // len(support)), X[support]
    starts = range(0, X.shape[0], height)
    return np.concatenate([kernel_matrix(job, X[i : i + height], vectors) @ coef for i in starts])


def _gap(g: np.ndarray, beta: np.ndarray, lower: Any, upper: Any) -> float:
    # A bound may have been rounded to float32.
    slack = 2e-7 * (upper - lower)
    can_rise, can_fall = beta < upper - slack * (upper != 0), beta > lower + slack * (lower != 0)
    return g.max(where=can_rise, initial=-np.inf) - g.min(where=can_fall, initial=np.inf)


def _two_class_gap(job: Job, sign: np.ndarray, beta: np.ndarray, f: np.ndarray) -> float:
    # A ν model is rescaled, so its bound is its largest coefficient.
    bound = job.params.get("C", np.abs(beta).max())
    lower, upper = bound * np.minimum(sign, 0), bound * np.maximum(sign, 0)
    groups = [sign > 0, sign < 0] if job.model == "NuSVC" else [slice(None)]
    return max(_gap((sign - f)[i], beta[i], lower[i], upper[i]) for i in groups)


def _with_default_gamma(job: Job, X: Any) -> Job:
    """The job with the estimators' default, "scale", as a number."""
    if "gamma" in job.params or job.settings["kernel"] in ("linear", "intersection"):
        return job
    variance = X.var() if isinstance(X, np.ndarray) else X.multiply(X).mean() - X.mean() ** 2
    return replace(job, params=job.params | {"gamma": 1 / (X.shape[1] * variance)})


def kkt_gap(job: Job, estimator: Any, X: Any, y: np.ndarray) -> float:
    """The largest violation of the optimality conditions, in the decision function's units."""
    X, support, coef = X.astype(float, copy=False), estimator.support_, estimator.dual_coef_
    coef = np.asarray(coef.toarray() if hasattr(coef, "toarray") else coef, float)
    job, support = _with_default_gamma(job, X), np.asarray(support, int)
    beta = np.zeros((len(coef), len(y)))
    beta[:, support] = coef
    if len(coef) > 1:
        return _largest_pair_gap(job, X, np.unique(y, return_inverse=True)[1], support, beta)
    f, beta = _expansion(job, X, support, coef[0]), beta[0]
    if job.model == "OneClassSVM":
        return _gap(-f, beta, 0.0, 1.0)
    if job.model == "NuSVR":
        C = job.params["C"]
        return max(_gap(y - f, beta.clip(min=0), 0.0, C), _gap(y - f, beta.clip(max=0), -C, 0.0))
    if job.model == "SVR":
        side, C = np.repeat([1.0, -1.0], len(y)), job.params["C"]
        g = np.tile(y - f, 2) - side * job.params["epsilon"]
        split = np.concatenate([beta.clip(min=0), beta.clip(max=0)])
        return _gap(g, split, C * side.clip(max=0), C * side.clip(min=0))
    return _two_class_gap(job, np.where(y == y.max(), 1.0, -1.0), beta, f)


def _largest_pair_gap(
    job: Job, X: Any, labels: np.ndarray, support: np.ndarray, beta: np.ndarray
) -> float:
    members = [support[labels[support] == c] for c in range(len(beta) + 1)]
    sums = [_expansion(job, X, own, beta[:, own].T) for own in members]
    gaps = []
    for first, second in itertools.combinations(range(len(members)), 2):
        rows, is_first = (labels == first) | (labels == second), labels == first
        f = sums[first][:, second - 1] + sums[second][:, first]
        coef, sign = np.where(is_first, beta[second - 1], beta[first]), np.where(is_first, 1, -1)
        gaps.append(_two_class_gap(job, sign[rows], coef[rows], f[rows]))
    return max(gaps)


def svc_objective(job: Job, estimator: Any, X: Any) -> float:
    """The dual objective of a two-class C-SVC."""
    coef, vectors = estimator.dual_coef_[0], X[estimator.support_]
    return np.abs(coef).sum() - coef @ kernel_matrix(job, vectors, vectors) @ coef / 2
