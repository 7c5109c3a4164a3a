"""The clock, and each library's estimator for a job. Nothing here starts JAX for a peer."""

import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from benchmark_jobs import LIBSVM_KERNELS, Job
from benchmark_reference import kernel_matrix

Figures = dict[str, Any]
_SLOW = 2.0  # seconds, above which a peer's first run also serves as its warm one


def timed(
    function: Callable[[], Any], compiles: bool = True, repeat_for: float = 0.5
) -> tuple[Figures, Any]:
    """The first call's seconds, the best of the later ones, and the last result."""
    times: list[float] = []
    while not times or (sum(times[1:]) < repeat_for and (compiles or times[0] < _SLOW)):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return {"cold": times[0], "warm": min(times[1:] or times)}, result


def estimator_class(job: Job, library: str) -> type:
    module = {"jaxsvm": "jaxsvm", "sklearn": "sklearn.svm"}.get(library, "sklearnex.svm")
    return getattr(importlib.import_module(module), job.model)


def make_estimator(job: Job, library: str, **changes: Any) -> Any:
    return estimator_class(job, library)(**job.settings | changes)


def repeated(X: Any, count: int) -> Any:
    """The first `count` rows, starting again if there are too few."""
    return X[np.arange(count) % X.shape[0]]


class Trial:
    """A job's estimator with its data. A peer that lacks the kernel builds the matrix each call."""

    def __init__(self, job: Job, library: str, X: Any, y: np.ndarray) -> None:
        self.job, self.X, self.y, self.is_ours = job, X, y, library == "jaxsvm"
        self.is_precomputed = not self.is_ours and job.settings["kernel"] not in LIBSVM_KERNELS
        changes = {"kernel": "precomputed"} if self.is_precomputed else {}
        self.estimator = make_estimator(job, library, **changes)

    def fit(self) -> "Trial":
        self.estimator.fit(self._given(self.X), self.y)
        return self

    def predict(self, Z: Any) -> np.ndarray:
        return self.estimator.predict(self._given(Z))

    def time_fit(self, repeat_for: float = 0.5) -> Figures:
        if not (self.is_ours or self.is_precomputed):  # a slow peer runs once, so start it up first
            self.estimator.fit(self.X[:200], self.y[:200])
        times, _ = timed(self.fit, self.is_ours, repeat_for)
        return times | {"support": len(self.estimator.support_)}

    def time_predictions(self, Z: Any) -> Figures:
        """Warm seconds for the first row of Z, and for all of it."""
        return {
            name: timed(lambda rows=rows: self.predict(rows), self.is_ours)[0]["warm"]
            for name, rows in (("predict_one", Z[:1]), ("predict_many", Z))
        }

    def _given(self, rows: Any) -> Any:
        return kernel_matrix(self.job, rows, self.X) if self.is_precomputed else rows
