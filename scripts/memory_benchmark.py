"""Print the peak memory of jobs that tend to need much, at their size and at ten times their rows.

    python scripts/memory_benchmark.py [JOB ...] [--scales 1 10]

Each runs in a new process on Linux. "Added" is the peak resident size during the measured call,
less the size before it. A small fit and prediction come first, so that the compiler is loaded.
"""

import argparse
import contextlib
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp

import jaxsvm as js

Call = Callable[[], Any]


def classes(sizes: list[int], scale: int) -> tuple[np.ndarray, np.ndarray]:
    rng, y = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), np.multiply(sizes, scale))
    return rng.normal(size=(len(y), 10)) + 2 * rng.normal(size=(len(sizes), 10))[y], y


def long_tail(scale: int) -> Call:
    """One class of 5,000 rows and 199 of 5, with cache_size=200"""
    X, y = classes([5000] + [5] * 199, scale)
    return lambda: js.SVC(cache_size=200).fit(X, y)


def many_classes(scale: int) -> Call:
    """1,000 classes of 3 rows, with cache_size=200: a fit, and 100 rows' decision values"""
    X, y = classes([3] * 1000, scale)
    return lambda: js.SVC(cache_size=200).fit(X, y).decision_function(X[:100])


def too_many_classes(scale: int) -> Call:
    """3,000 distinct targets, which are refused"""
    X, y = classes([1] * 3000, scale)

    def fit() -> None:
        with contextlib.suppress(ValueError):
            js.SVC().fit(X, y)
            raise AssertionError("The classes were not refused.")

    return fit


def votes(scale: int) -> Call:
    """200 classes of 10 rows, with cache_size=50, predicting 2,000 rows"""
    X, y = classes([10] * 200, scale)
    model = js.SVC(cache_size=50).fit(X, y)
    return lambda: model.predict(X)


def batch(scale: int) -> Call:
    """`vmap` of 100 fits over one X of 6.3 MB, with cache_size=200, predicting 1,000 rows"""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000 * scale, 784)).astype("float32")
    y = rng.choice([-1, 1], len(X))
    X[:, :8] += 3 * y[:, None]

    def fit(C: Any) -> js.Model:
        return js.fit_svc(js.RBF(1e-4), X, y, C, solver=js.SMO(cache_size=200))

    return lambda: jax.vmap(fit)(np.logspace(0, 2, 100)).predict(X[:1000])


def far_index(scale: int) -> Call:
    """A LIBSVM model of two vectors with a feature index of 2e9, predicting one row"""
    head = f"svm_type c_svc\nkernel_type rbf\ngamma 1\nnr_class 2\ntotal_sv {2 * scale}\nrho 0\n"
    vectors = "1 1:1\n" * scale + "-1 2000000000:1\n" * scale
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"
        path.write_text(f"{head}label 1 -1\nnr_sv {scale} {scale}\nSV\n{vectors}")
        model = js.load_libsvm(path)
    return lambda: model.predict(sp.csr_array(([1.0], [0], [0, 1]), (1, 2_000_000_000)))


JOBS = {f.__name__: f for f in (long_tail, many_classes, too_many_classes, votes, batch, far_index)}


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str, scale: int) -> str:
    X, y = classes([1000, 1000], 1)
    js.SVC().fit(X, y).predict(X)
    call = JOBS[name](scale)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, started = resident("VmRSS"), time.perf_counter()
    jax.block_until_ready(call())
    seconds, peak = time.perf_counter() - started, resident("VmHWM")
    return f"{peak - before:,.0f} of {peak:,.0f} MiB, {seconds:.2g} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    options = parser.parse_args()
    print("| Job |", *(f"Added, at {scale}× the rows |" for scale in options.scales))
    print("|", *["--- |"] * (1 + len(options.scales)))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in options.jobs:
            cells = [pool.submit(measure, name, scale).result() for scale in options.scales]
            print(f"| {' | '.join([str(JOBS[name].__doc__), *cells])} |", flush=True)


if __name__ == "__main__":
    main()
