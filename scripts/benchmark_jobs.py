"""The benchmark's jobs and their data. Importing this needs neither JAX nor a data folder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_generators import Data, ball, documents, generated, long_tail, normal, sparse_uniform

Source = str | Callable[[], Data]  # a data set's name, or a generator
CACHE_SIZE = 4000  # MB, for every library unless a job sets its own
LIBSVM_KERNELS = ("linear", "poly", "rbf", "sigmoid")
HELD_OUT = 200  # rows that a job of the compile group predicts, beyond those that it fits


@dataclass(frozen=True)
class Job:
    """`model` names an estimator class, and `params` are its arguments."""

    name: str
    group: str
    data: Source
    scaling: str | None  # a key of `SCALINGS`
    model: str
    params: dict[str, Any]
    n_rows: int | None = None  # use only the first rows
    grid: dict[str, Any] = field(default_factory=dict)
    published: dict[str, float] = field(default_factory=dict)
    width: int | None = None  # use only the first columns
    n_classes: int | None = None  # take the labels modulo this
    script: str | None = None  # what to run, in a group that has several scripts
    after: "Job | None" = None  # runs once beforehand, in the same process
    target: float | None = None  # seconds
    time_limit: float | None = None  # seconds for each process

    @property
    def settings(self) -> dict[str, Any]:
        return {"kernel": "rbf", "tol": 1e-3, "cache_size": CACHE_SIZE, **self.params}

    @property
    def kernel_params(self) -> dict[str, Any]:
        return {k: v for k, v in self.params.items() if k in ("gamma", "coef0", "degree")}


def _fit(name: str, data: str, scaling: str | None, model: str = "SVC", **params: Any) -> Job:
    return Job(name, "fit", data, scaling, model, params)


def _published(name: str, data: str, scaling: str | None, C: float, gamma: float, **result: float):
    return Job(name, "published", data, scaling, "SVC", {"C": C, "gamma": gamma}, published=result)


_FITS = [
    _fit("heart", "heart_scale", None, C=1, gamma=1 / 13),
    _fit("spam", "spambase", "z", C=10, gamma=1 / 57),
    _fit("a9a", "a9a", None, C=1, gamma=0.05),
    _fit("w8a", "w8a", None, C=10, gamma=0.05),
    _fit("magic", "magic04", "z", C=10, gamma=0.1),
    _fit("magic-hard", "magic04", "z", C=1000, gamma=0.1),
    _fit("skin", "skin_nonskin", "z", C=1, gamma=1 / 3),
    _fit("a9a-poly", "a9a", None, kernel="poly", C=1, gamma=0.05, coef0=1, degree=3),
    _fit("magic-linear", "magic04", "z", kernel="linear", C=1),
    _fit("letter", "letter", "z", C=10, gamma=0.2),
    _fit("mnist", "mnist", "pixels", C=10, gamma=0.02),
    _fit("housing", "california_housing", "z", "SVR", C=10, gamma=0.25, epsilon=0.1),
    _fit("magic-nu", "magic04", "z", "NuSVC", nu=0.35, gamma=0.1),
    _fit("a9a-one", "a9a", None, "OneClassSVM", nu=0.1, gamma=0.05),
]
_KERNELS: dict[str, dict[str, float]] = {
    "linear": {},
    "poly": {"gamma": 1.0, "coef0": 1.0, "degree": 3},
    "rbf": {"gamma": 5.0},
    "sigmoid": {"gamma": 0.1, "coef0": -1.0},
    "laplacian": {"gamma": 1.0},
    "anova": {"gamma": 5.0, "degree": 2},
    "chi2": {"gamma": 2.0},
    "intersection": {},
}
_GUIDE_GRID = {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}
_SPAM_GRID = {"C": np.logspace(-1, 3, 9), "gamma": np.logspace(-4, -1, 7)}


def _again(group: str, *names: str, **changes: Any) -> list[Job]:
    chosen = [job for job in _FITS if job.name in names]
    return [replace(job, name=f"{job.name}-{group}", group=group, **changes) for job in chosen]


def _everyday(name: str, n_rows: int = 4000, data: str = "spambase", model: str = "SVC") -> Job:
    return Job(name, "everyday", data, "z", model, {}, n_rows, script=name)


_FIRST_FIT = Job("first", "reuse", "letter", "unit", "SVC", _KERNELS["rbf"], 2000, n_classes=2)


def _reuse(name: str, target: float, **changes: Any) -> Job:
    return replace(_FIRST_FIT, name=f"{name}-reuse", after=_FIRST_FIT, target=target, **changes)


def _compile(script: str, n: int, after: Job | None = None) -> Job:
    name, params = f"{script}-{n}", {"C": 10, "gamma": 0.1}
    return Job(
        name, "compile", "magic04", "z", "SVC", params, n + HELD_OUT, script=script, after=after
    )


def _awkward(
    name: str, data: Source, scaling: str | None = None, n_rows: int | None = None,
    model: str = "SVC", n_classes: int | None = None, **params: Any,
) -> Job:  # fmt: skip
    return Job(name, "awkward", data, scaling, model, params, n_rows, n_classes=n_classes)


_ALL = [
    *_FITS,
    Job("guide-grid", "search", "svmguide1", "z", "SVC", {}, grid=_GUIDE_GRID),
    Job("spam-grid", "search", "spambase", "z", "SVC", {}, grid=_SPAM_GRID),
    *(
        Job(f"{k}-{group}", group, "magic04", "unit", "SVC", {"kernel": k, "C": 1, **params}, n)
        for group, n in (("gram", 5000), ("kernel", 10_000))
        for k, params in _KERNELS.items()
    ),
    Job("reuters", "sparse", "reuters", None, "SVC", {"C": 10, "gamma": 1.0}),
    Job("reuters-linear", "sparse", "reuters", None, "SVC", {"kernel": "linear", "C": 1}),
    *_again("jit", "heart", "spam", "a9a", "magic"),
    *_again("vmap", "heart", "spam", grid={"C": np.logspace(-3, 3, 7)}),
    *_again("gradient", "a9a", "magic"),
    _published("heart-sample", "heart_scale", None, 1, 1 / 13,
               right=234, objective=100.8773, support=132),
    _published("guide1-raw", "svmguide1", None, 1, 1 / 4, right=2677, objective=1061.529),
    _published("guide1-scaled", "svmguide1", "range", 1, 1 / 4, right=3846, objective=507.307),
    _published("guide1-tuned", "svmguide1", "range", 2, 2, right=3875),
    _published("guide3-tuned", "svmguide3", "range", 128, 0.125, right=36),
    Job("wide-sparse", "memory", partial(sparse_uniform, 20_000, 50_000, 0.002), None, "SVC",
        {"C": 1, "gamma": 1.0, "cache_size": 500}),
    Job("million", "memory", partial(ball, 1_000_000, 8), None, "SVC",
        {"C": 10, "gamma": 0.1, "cache_size": 500}),
    *_again("first-call", *(job.name for job in _FITS)),
    *_again("probability", "spam", "magic", "letter"),
    _everyday("rfe", 800),
    *map(_everyday, ["curve", "one-hot", "random", "halving"]),
    _everyday("kernels", data="california_housing", model="SVR"),
    *(_reuse(f"{n}-rows", 0.1, n_rows=n) for n in (300, 2100, 9000)),
    *(_reuse(model, 0.1, model=model) for model in ("NuSVC", "SVR", "NuSVR", "OneClassSVM")),
    *(_reuse(f"{n}-classes", 0.1, n_classes=n) for n in (3, 26)),
    *(_reuse(f"{n}-columns", 0.25, width=n) for n in (5, 15)),
    *(_reuse(k, 0.25, params={"kernel": k, **_KERNELS[k]}) for k in _KERNELS if k != "rbf"),
    replace(_FIRST_FIT, name="loaded", script="loaded", target=0.02),
    *(_compile(script, n) for script in ("jit-fit", "jit-grad") for n in (25, 500, 1000, 10_000)),
    _compile("eager-grad", 500),
    _compile("eager-grad", 510, after=_compile("eager-grad", 500)),
    _awkward("wide-binary", "mnist", "pixels", 10_000, n_classes=2, C=4, gamma=0.02),
    _awkward("wide-multi", "mnist", "pixels", 10_000, C=4, gamma=0.02),
    _awkward("wide-linear", "mnist", "pixels", 5000, n_classes=2, kernel="linear", C=0.1),
    _awkward("very-wide", partial(normal, 1000, 20_000), C=10),
    _awkward("all-support", "magic04", "z", 10_000, C=10, gamma=30),
    _awkward("many-free", "magic04", "z", C=1000, gamma=1),
    _awkward("no-tube", "california_housing", "z", 8000, "SVR", C=100, gamma=0.5, epsilon=0),
    _awkward("small-nu", "magic04", "z", 8000, "NuSVC", nu=0.05, gamma=0.1),
    _awkward("text-rbf", partial(documents, 6000, 30_000, 2), C=10),
    _awkward("text-linear", partial(documents, 6000, 30_000, 2), kernel="linear", C=1),
    _awkward("mid", "spambase", "z", 1000, C=1),
    _awkward("mid-multi", "letter", "z", 2000, C=10),
    _awkward("hashed", partial(sparse_uniform, 2000, 2**20, 30 / 2**20), C=1),
    _awkward("long-tail", long_tail, C=1),
]  # fmt: skip
JOBS = {job.name: job for job in _ALL}

# Rows, columns and classes (0 for regression) of the stand-ins that are used without a data folder.
_SHAPES = {
    "heart_scale": (270, 13, 2),
    "spambase": (4601, 57, 2),
    "a9a": (32_561, 123, 2),
    "w8a": (49_749, 300, 2),
    "magic04": (19_020, 10, 2),
    "skin_nonskin": (245_057, 3, 2),
    "letter": (20_000, 16, 26),
    "mnist": (60_000, 784, 10),
    "california_housing": (20_640, 8, 0),
    "svmguide1": (3089, 4, 2),
}

# Each gives the offset and the divisor of every column, from the training rows.
SCALINGS = {
    "z": lambda X: (X.mean(axis=0), X.std(axis=0)),
    "unit": lambda X: (X.min(axis=0), np.ptp(X, axis=0)),
    "range": lambda X: (X.min(axis=0) + np.ptp(X, axis=0) / 2, np.ptp(X, axis=0) / 2),
    "pixels": lambda X: (0, 255),
}


def load(job: Job, folder: Path | None) -> Data:
    """The job's shuffled, scaled float64 rows and its targets; generated if there is no folder."""
    X, y = _read(job, folder)
    order = np.random.default_rng(0).permutation(len(y))[: job.n_rows]
    X, y = X[order].astype(float, copy=False), y[order].astype(float)
    if job.width:
        X = X[:, : job.width].copy()
    if job.n_classes:
        y %= job.n_classes
    if job.model.endswith("SVR"):
        y = (y - y.mean()) / y.std()
    return _scaled(job, X, X), y


def load_test(job: Job, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The test rows, scaled as the training rows are; or those rows, if the set has no others."""
    with np.load(folder / f"{job.data}.npz") as file:
        part = "_test" if "X_test" in file else ""
        return _scaled(job, file[f"X{part}"].astype(float), file["X"].astype(float)), file[
            f"y{part}"
        ]


def _scaled(job: Job, X: Any, training_rows: Any) -> Any:
    if job.scaling is None:
        return X
    offset, divisor = SCALINGS[job.scaling](training_rows)
    X -= offset
    X /= np.where(divisor > 0, divisor, 1)
    return X


def _read(job: Job, folder: Path | None) -> Data:
    if callable(job.data):
        return job.data()
    if folder is None and job.data == "reuters":
        return sparse_uniform(2000, 9947, 0.005)
    if folder is None:
        X, y = generated(*_SHAPES[job.data])
        return (255 * X if job.scaling == "pixels" else X), y
    if job.data == "reuters":
        from sklearn.datasets import load_svmlight_file

        X, y = load_svmlight_file(folder / "text" / "reuters_small_train.dat")
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
        return X, y
    with np.load(folder / f"{job.data}.npz") as file:
        return file["X"], file["y"]
