"""A user's own kernel class, or a plain function, works wherever a built-in kernel does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy import sparse
from small_problems import QUERIES, assert_same_function, problem

import jaxsvm as js

X, y = problem()
TIGHT = js.SMO(tol=1e-7)


class Gaussian(js.Kernel):
    width: float = 1.0
    columns: tuple[int, ...] = (0, 1)
    positive = ("width",)

    def __call__(self, x, z):
        return jnp.exp(-sum((x[k] - z[k]) ** 2 for k in self.columns) / self.width)


def gaussian(gamma):
    return lambda x, z: jnp.exp(-jnp.sum(gamma * (x - z) ** 2))


def test_a_class_fits_like_the_built_in_kernel():
    for C in (1.0, 1000.0):
        model = js.fit_svc(Gaussian(0.5), X, y, C, solver=TIGHT)
        reference.assert_optimal("svc", js.RBF(2.0), X, y, model.exact_coef, C=C, tol=1e-7)
        assert_same_function(model, js.fit_svc(js.RBF(2.0), X, y, C, solver=TIGHT), atol=1e-4)
    with pytest.raises(ValueError, match="must not be negative"):
        js.fit_svc(Gaussian(-1), X, y)


def test_a_class_has_static_fields_and_combines_on_sparse_rows():
    kernel = Gaussian(2, columns=[1])
    assert jax.tree.leaves(kernel) == [2.0] and repr(kernel) == "Gaussian(width=2, columns=(1,))"
    expected = reference.gram(js.RBF(0.5), X[:, 1:]) * (X @ X.T)
    K = js.gram(kernel * js.Linear(), sparse.csr_array(X))
    np.testing.assert_allclose(K, expected, rtol=1e-6)


def test_a_subclass_does_not_inherit_its_parents_formula():
    class Shifted(js.RBF):
        def __call__(self, x, z):
            return 1 + super().__call__(x, z)

    for rows in (X, sparse.csr_array(X)):
        expected = 1 + reference.gram(js.RBF(0.5), X)
        np.testing.assert_allclose(js.gram(Shifted(0.5), rows), expected, rtol=1e-6)


def test_a_field_may_hold_a_tree_of_weights():
    class Embedded(js.Kernel):
        weights: Any
        inner: js.Kernel

        def __call__(self, x, z):
            return self.inner(*(self.weights["scale"] * v + self.weights["shift"] for v in (x, z)))

    kernel = Embedded({"scale": np.array([1.0, 2.0]), "shift": np.ones(2)}, js.Linear())
    assert repr(kernel) == "Embedded(weights=<2 arrays>, inner=Linear())"
    expected = reference.gram(js.Linear(), X * [1, 2] + 1)
    np.testing.assert_allclose(js.gram(kernel, X), expected, rtol=1e-6)


def test_a_function_keeps_float64_constants_and_new_closures_share_code(compilations):
    for gamma in (np.array([0.7, 1 / 3]), np.array([0.1, 1.1])):
        compilations.clear()
        model = js.fit_svc(gaussian(gamma), X, y, 100.0, solver=js.SMO(tol=1e-9))
        reference.assert_optimal("svc", js.RBF(gamma), X, y, model.exact_coef, C=100.0, tol=1e-9)
    assert not [name for name in compilations if "lambda" not in name]
    gamma[:] = 9
    expected = reference.expansion(js.RBF([0.1, 1.1]), X, model.exact_coef, QUERIES)
    values = model.decision_function(QUERIES) - model.intercept
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_a_function_is_read_afresh_at_each_call():
    settings = {}

    def kernel(x, z):
        return gaussian(settings["gamma"])(x, z)

    for settings["gamma"] in (0.5, 2.0):
        expected = reference.gram(js.RBF(settings["gamma"]), X)
        np.testing.assert_allclose(js.gram(kernel, X), expected, rtol=1e-6)


def test_a_function_may_close_over_traced_values_and_indices():
    columns = np.array([1])

    def total(gamma):
        return js.gram(lambda x, z: gaussian(gamma)(x[columns], z[columns]), X).sum()

    with jax.checking_leaks():
        slopes = jax.jit(jax.vmap(jax.grad(total)))(np.array([0.5, 2.0]))
    squares = (X[:, [1]] - X[:, 1]) ** 2
    expected = [-np.sum(squares * np.exp(-gamma * squares)) for gamma in (0.5, 2.0)]
    np.testing.assert_allclose(slopes, expected, rtol=1e-5)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="one number for two points"):
        js.gram(lambda x, z: x * z, X)
    with pytest.raises(ValueError, match="jax.numpy"):
        js.gram(lambda x, z: np.exp(np.dot(x, z)), X)
    with pytest.raises(NotImplementedError, match="must define __call__"):
        js.gram(js.Kernel(), X)
    with pytest.raises(ValueError, match="positive must be a tuple of names"):

        class Misspelt(js.Kernel):
            gamma: float
            positive = ("gama",)
