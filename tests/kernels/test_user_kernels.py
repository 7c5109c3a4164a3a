"""A user's own kernel class, or a plain function, works wherever a built-in kernel does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy import sparse
from small_problems import QUERIES, assert_same_function, class_name, problem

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


class Shift:
    def __call__(self, x, z):
        return 1 + super().__call__(x, z)


class Shifted(js.RBF):
    def __call__(self, x, z):
        return 1 + super().__call__(x, z)


class MixedIn(Shift, js.RBF):
    pass


class Linked(js.RBF):
    def link(self, total):
        return 1 + jnp.exp(-total)


class Grandchild(Linked):
    pass


class Termed(js.RBF):
    def term(self, x, z, gamma):
        return -gamma * x * z / 10  # which depends on where the origin is


class ShiftedSum(Shift, type(js.RBF() + js.RBF())):
    pass


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        *((kind(0.5), 1 + reference.gram(js.RBF(0.5), X)) for kind in (Shifted, MixedIn, Linked)),
        (Grandchild(0.5), 1 + reference.gram(js.RBF(0.5), X)),
        (Termed(0.5), np.exp(X @ X.T / 20)),
        (ShiftedSum(js.RBF(0.5), js.Linear()), 1 + reference.gram(js.RBF(0.5), X) + X @ X.T),
    ],
    ids=class_name,
)
def test_a_subclass_does_not_inherit_its_parents_formula(kernel, expected):
    assert kernel(X[0], X[1]) == pytest.approx(expected[0, 1], rel=1e-6)
    for rows in (X, sparse.csr_array(X)):
        np.testing.assert_allclose(js.gram(kernel, rows), expected, rtol=1e-6)
    if isinstance(kernel, Termed):
        model = js.SVC(kernel=kernel).fit(X, y)
        values = expected[:, model.support_] @ model.dual_coef_[0] + model.intercept_
        np.testing.assert_allclose(model.decision_function(X), values, atol=1e-9)
        coef = np.bincount(model.support_, model.dual_coef_[0], len(X))
        reference.assert_optimal("svc", js.Precomputed(), expected, y, coef)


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


@pytest.mark.parametrize("container", [list, np.array, jnp.array])
def test_a_field_may_hold_indices(container):
    class Picked(js.Kernel):
        index: jax.Array
        gamma: float

        def __call__(self, x, z):
            return gaussian(self.gamma)(x[self.index], z[self.index])

    def objective(kernel):
        return js.fit_svc(kernel, X, y, solver=TIGHT).info.objective

    kernel = Picked(container([1]), container([2]))
    assert list(js.unconstrain(kernel)[0]) == ["gamma"]
    slope = jax.grad(objective, allow_int=True)(kernel).gamma
    np.testing.assert_allclose(slope, jax.grad(objective)(js.RBF([0, 2])).gamma[1], rtol=1e-4)


def test_a_field_may_hold_an_equinox_module():
    equinox = pytest.importorskip("equinox")

    class Deep(js.Kernel):
        network: equinox.Module

        def __call__(self, x, z):
            return gaussian(9.0)(self.network(x), self.network(z))

    def objective(kernel, rows=X):
        return js.fit_svc(kernel, rows, y, solver=TIGHT).info.objective

    network = equinox.nn.MLP(2, 3, 4, 1, jnp.tanh, key=jax.random.key(0))
    embed = equinox.filter_jit(lambda network: jax.vmap(network)(X))
    with jax.default_matmul_precision("highest"):  # or a GPU would make the reference in TF32
        by_hand = equinox.filter_grad(lambda net: objective(js.RBF(9.0), embed(net)))(network)
    assert repr(Deep(network)) == "Deep(network=<4 arrays>)"
    for kernel in (Deep(network), js.Transformed(js.RBF(9.0), network)):
        slopes = jax.tree.leaves(jax.grad(objective)(kernel))[-4:]
        for slope, expected in zip(slopes, jax.tree.leaves(by_hand), strict=True):
            np.testing.assert_allclose(slope, expected, atol=2e-3)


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
