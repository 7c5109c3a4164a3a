"""The programs for an H100 can be built without one, and a GPU's sizes are right on any device."""

import re

import jax
import numpy as np
import pytest
import reference
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxsvm as js

H100 = AbstractDevice(device_kind="NVIDIA H100 80GB HBM3", num_cores=None, platform="gpu")
MESH = AbstractMesh((), (), abstract_device=H100)
KERNEL, N = js.RBF(0.5), 6000  # enough rows for an active set


def lower(function, *shapes):
    with use_abstract_mesh(MESH):
        traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def assert_full_precision(text):
    """A GPU would otherwise round the factors of a product to 10 bits."""
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("inner_loop", ["auto", "portable"])
@pytest.mark.parametrize("use", ["fit and predict", "grad", "vmap"])
def test_lowers_for_cuda(use, inner_loop):
    def fit(C, X, y):
        return js.fit_svc(KERNEL, X, y, C, solver=js.SMO(inner_loop=inner_loop))

    functions = {
        "fit and predict": lambda C, X, y: fit(C, X, y).predict(X),
        "grad": jax.grad(lambda C, X, y: fit(C, X, y).decision_function(X).sum()),
        "vmap": jax.vmap(fit, (0, None, None)),
    }
    text = lower(functions[use], (3,) if use == "vmap" else (), (N, 4), (N,))
    assert ("mosaic_gpu" in text) == (inner_loop == "auto")
    assert "xla_cpu_small_call" not in text  # the mark of the CPU's own loops
    assert_full_precision(text)


def test_the_other_solver_and_kernels_name_their_precision():
    kernel = js.Linear() + js.Polynomial() * js.Sigmoid() + js.ANOVA()

    def run(X, y):
        model = js.fit_multiclass(kernel, X, y, n_classes=3, solver=js.ProjectedGradient())
        return model.predict(X), js.gram(kernel, X)

    assert_full_precision(lower(run, (64, 4), (64,)))


def test_a_fit_at_a_gpus_sizes_meets_the_contract():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    labels = np.digitize(X[:, 0] * X[:, 1], [-0.3, 0.3])
    with use_abstract_mesh(MESH):  # the pairs of classes are then solved side by side
        coef = reference.float64(js.fit_multiclass(KERNEL, X, labels, 10.0).exact_coef)
    for first, second in ((0, 1), (0, 2), (1, 2)):
        rows, y = np.isin(labels, (first, second)), np.where(labels == first, 1, -1)
        pair = np.where(y > 0, coef[second - 1], coef[first])
        reference.assert_optimal("svc", KERNEL, X[rows], y[rows], pair[rows], C=10.0)
