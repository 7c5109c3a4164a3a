"""`jaxsvm demo`: Bijan Krishna Paul's five-point worked example, then a real data set."""

import argparse
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm as js

_NAMES = "ABCDE"
_POINTS = np.array([[1, 2], [2, 1], [4, 5], [5, 4], [6, 6]])
_LABELS = np.array([-1, -1, 1, 1, 1])
_KERNELS = (
    js.Linear(), js.Polynomial(1, 1, 2), js.RBF(0.1), js.Sigmoid(0.1, 0), js.Laplacian(0.1),
    js.ANOVA(0.1, 2), js.ChiSquare(0.1), js.HistogramIntersection(),
)  # fmt: skip


def run(_: argparse.Namespace) -> None:
    device = jax.devices()[0]
    print(f"jaxsvm {js.__version__}, JAX {jax.__version__}, device {device} ({device.device_kind})")
    _five_points()
    _real_data()


def _five_points() -> None:
    print("\nFive points, from Bijan Krishna Paul's worked example")
    _row("", _NAMES)
    _row("x", [f"({a}, {b})" for a, b in _POINTS])
    _row("y", [f"{label:+}" for label in _LABELS])
    print()
    _row("Kernel", [f"K(A,{name})" for name in _NAMES])
    for kernel in _KERNELS:
        _row(repr(kernel), np.asarray(js.gram(kernel, _POINTS))[0], ".4f")

    model = js.fit_svc(js.RBF(0.1), _POINTS, _LABELS, C=1.0, solver=js.SMO(tol=1e-7))
    print()
    _row(f"Solution for {model.kernel}, C=1", _NAMES)
    _row("alpha", np.asarray(model.alpha), ".4f")
    _row("f(x)", np.asarray(model.decision_function(_POINTS)), ".4f")
    print(f"intercept {model.intercept:.4f}, objective {model.info.objective:.4f}")


def _row(title: str, cells: Any, style: str = "") -> None:
    print(title.ljust(38) + "".join(format(cell, style).rjust(9) for cell in cells), flush=True)


def _real_data() -> None:
    X, y = load_breast_cancer(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    print(f"\nWisconsin breast cancer data: {len(X)} training rows of {X.shape[1]} features")
    pipeline = make_pipeline(StandardScaler(), js.SVC()).fit(X, y)
    right = np.sum(pipeline.predict(X_test) == y_test)
    print(f"SVC() on standardised features keeps {len(pipeline[-1].support_)} support vectors")
    print(f"Accuracy on held-out rows = {100 * right / len(y_test):.1f}% ({right}/{len(y_test)})")
