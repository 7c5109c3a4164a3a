"""Each formulation, kernel and kind of argument, against central differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import (
    CLASSES,
    EXACT,
    KERNEL,
    LABELS,
    POINT,
    TARGETS,
    WEIGHTS,
    X,
    Z,
    assert_gradients,
    outputs,
    svc,
)  # fmt: skip

import jaxsvm as js

FORMULATIONS = {
    "svc": (functools.partial(js.fit_svc, y=LABELS), {"C": 3.0}),
    "nu_svc": (functools.partial(js.fit_nu_svc, y=LABELS), {"nu": 0.4}),
    "svr": (js.fit_svr, {"y": TARGETS, "C": 3.0, "epsilon": 0.1}),
    "nu_svr": (js.fit_nu_svr, {"y": TARGETS, "C": 3.0, "nu": 0.4}),
    "one_class": (js.fit_one_class, {"nu": 0.3}),
    "multiclass": (functools.partial(js.fit_multiclass, y=CLASSES), {"C": 3.0}),
}


def through(fit):
    def function(point):
        arguments = {name: value for name, value in point.items() if name != "Z"}
        return outputs(fit(**arguments, solver=EXACT), point["Z"])

    return function


@pytest.mark.parametrize("name", FORMULATIONS)
def test_every_output_by_every_argument(name):
    fit, settings = FORMULATIONS[name]
    point = {"kernel": KERNEL, "X": X, "Z": Z, "sample_weight": WEIGHTS, **settings}
    gradients = assert_gradients(through(fit), point)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients["values"]))


def test_a_class_of_no_weight_leaves_the_other_pairs_their_derivatives():
    weight = WEIGHTS * (CLASSES != 1)
    point = {"kernel": KERNEL, "X": X, "Z": Z, "sample_weight": weight, "C": 3.0}
    assert_gradients(through(FORMULATIONS["multiclass"][0]), point)


EVERY_KERNEL = (
    js.Laplacian(np.array([0.3, 0.5, 0.2])) * js.Polynomial(0.3, 1.0, 2)
    + js.ChiSquare(0.6)
    + js.ANOVA(0.8, 2)
    + js.Sigmoid(0.05, 0.1)
    + 0.5 * js.HistogramIntersection()
)


def test_every_kernel():
    assert_gradients(svc, POINT | {"kernel": EVERY_KERNEL})


def test_empty_bins_and_queries_at_training_rows_give_finite_gradients():
    rows = X * (X > 0.7)
    point = POINT | {"kernel": EVERY_KERNEL, "X": rows, "Z": rows[:5]}
    assert_gradients(svc, point, only=["kernel", "C", "weight"])


def test_linear_kernel():
    assert_gradients(svc, POINT | {"kernel": js.Linear()})


def test_linear_kernel_with_more_free_rows_than_features():
    rows = np.round(X)  # many rows then lie on the margin
    point = POINT | {"kernel": js.Linear(), "X": rows}
    assert_gradients(svc, point, only=["C", "Z"], of=["values", "intercept", "objective"])


def test_precomputed_kernel():
    def function(point):
        K, queries = (jnp.exp(-((point[k][:, None] - point["X"]) ** 2).sum(-1)) for k in "XZ")
        return outputs(js.fit_svc(js.Precomputed(), K, LABELS, solver=EXACT), queries)

    assert_gradients(function, {"X": X, "Z": Z})


def test_a_function_that_closes_over_a_traced_value():
    def function(point):
        def kernel(x, z):
            return jnp.exp(-jnp.sum((jnp.tanh(x @ point["W"]) - jnp.tanh(z @ point["W"])) ** 2))

        return outputs(js.fit_svc(kernel, X, LABELS, 3.0, solver=EXACT), Z)

    with jax.checking_leaks():
        assert_gradients(function, {"W": np.array([[1.0, -0.4], [0.3, 0.8], [-0.6, 0.2]])})


def test_projected_gradient_shares_the_rule():
    assert_gradients(functools.partial(svc, solver=js.ProjectedGradient(tol=1e-11)), POINT)


def test_large_c():
    point = POINT | {"kernel": js.RBF(np.full(3, 0.05)), "C": 32768.0}
    assert_gradients(functools.partial(svc, solver=js.SMO(tol=1e-8)), point, rtol=1e-3)


def test_hard_margin():
    point = POINT | {"kernel": js.RBF(np.full(3, 5.0)), "C": np.inf}
    gradients = assert_gradients(svc, point, only=["kernel", "X", "Z"])
    assert gradients["values"]["C"] == 0 and not np.any(gradients["values"]["weight"])


def test_duplicate_rows():
    point = POINT | {"X": np.tile(X[:32], (2, 1))}
    function = functools.partial(svc, y=np.tile(LABELS[:32], 2))
    assert_gradients(function, point, ["kernel", "C", "Z"], ["values", "intercept", "objective"])


def test_empty_free_set(x64):
    y, point = np.tile([-1.0, 1.0], 32), POINT | {"C": 0.01, "weight": np.ones(64)}
    np.testing.assert_allclose(svc(point, y)["coef"], 0.01 * y)
    assert_gradients(functools.partial(svc, y=y), point, only=["kernel", "C", "X", "Z"])


def test_a_row_of_no_weight_gets_zeros():
    gradient = assert_gradients(svc, POINT | {"weight": WEIGHTS * (np.arange(64) >= 8)})["values"]
    assert not np.any(gradient["weight"][:8]) and not np.any(gradient["X"][:8])


def test_more_free_rows_than_the_budget_can_factorise(x64):
    random = np.random.default_rng(3)
    rows, y = random.uniform(0, 3, (384, 3)), random.choice([-1.0, 1.0], 384)
    rows[-10:], y[-10:] = rows[:10], y[:10]

    def fit(gamma):
        return js.fit_svc(js.RBF(gamma), rows, y, 1e3, solver=js.SMO(tol=1e-11, cache_size=1))

    alpha = fit(20.0).alpha
    assert np.sum((alpha > 0) & (alpha < 1e3)) > 320
    assert_gradients(lambda p: outputs(fit(p["gamma"]), Z), {"gamma": 20.0}, of=["values"])
