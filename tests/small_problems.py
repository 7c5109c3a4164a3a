"""Seeded problems of two features and at most 64 rows, which all share compiled code."""

import numpy as np

import jaxsvm as js

KERNELS = [
    js.Linear(),
    js.Polynomial(0.5, 1.0, 2),
    js.RBF(0.7),
    js.Sigmoid(0.1, -0.5),
    js.Laplacian(0.7),
    js.ANOVA(0.7, 2),
    js.ChiSquare(0.7),
    js.HistogramIntersection(),
]
SOLVERS = [js.SMO, js.ProjectedGradient]
PARAMETERS = {
    "svc": {"C": 3.0},
    "nu_svc": {"nu": 0.45},
    "svr": {"C": 3.0, "epsilon": 0.05},
    "nu_svr": {"C": 3.0, "nu": 0.45},
    "one_class": {"nu": 0.3},
}
N = 40


def class_name(value):
    return value.__name__ if isinstance(value, type) else type(value).__name__


def problem(name="svc", seed=0, n=N):
    """Rows in [0, 3]², exact in float32, with noisy targets or equally many of each label."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 3 * 1024, (n, 2)) / 1024
    target = np.sin(2 * X[:, 0]) + X[:, 1] - 1.5 + 0.3 * rng.normal(size=n)
    if name == "multiclass":
        return X, np.argsort(np.argsort(target)) * 3 // n
    if name.endswith("svc"):
        return X, np.where(target > np.median(target), 1.0, -1.0)
    return X, np.round(1024 * target) / 1024


QUERIES = problem(seed=999)[0]


def fit(name, kernel, X, y, **options):
    """Any formulation by name."""
    data = (X,) if name == "one_class" else (X, y)
    return getattr(js, f"fit_{name}")(kernel, *data, **{**PARAMETERS.get(name, {}), **options})


def assert_same_function(model, other, atol=1e-5, queries=QUERIES):
    values = model.decision_function(queries)
    assert np.isfinite(values).all()
    np.testing.assert_allclose(values, other.decision_function(queries), atol=atol, rtol=0)
