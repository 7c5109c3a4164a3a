"""Derivatives of derivatives through a fit, against differences of float64 gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import CLASSES, LABELS, TARGETS, X, Z, central_difference

import jaxsvm as js

SOLVER = js.SMO(tol=2e-11)
# Each point is gamma and then C or nu. Float32 holds them exactly, so both modes see one problem.
CASES = {
    "svc": ((X, LABELS), "C", [0.75, 3.0]),
    "nu_svc": ((X, LABELS), "nu", [0.75, 0.4453125]),
    "svr": ((X, TARGETS), "C", [0.75, 3.0]),
    "nu_svr": ((X, TARGETS), "nu", [0.75, 0.4453125]),
    "one_class": ((X,), "nu", [0.75, 0.3046875]),
    "multiclass": ((X, CLASSES), "C", [0.75, 3.0]),
}
DIRECTION = np.array([0.5, -0.25])


@pytest.fixture
def rtol(request):
    with jax.enable_x64(request.param):
        yield 1e-4 if request.param else 1e-3


def in_both_modes(*usual):
    """Every case with the 64-bit flag off and on. Those that are not listed are exhaustive."""
    labels = {(name, bits): f"{name}-{bits}" for name in CASES for bits in (32, 64)}
    cases = [
        pytest.param(
            name, bits == 64, id=label, marks=[pytest.mark.exhaustive] * (label not in usual)
        )
        for (name, bits), label in labels.items()
    ]
    return pytest.mark.parametrize(("name", "rtol"), cases, indirect=["rtol"])


def loss(name, point, data=None):
    own, parameter, _ = CASES[name]
    fit = getattr(js, f"fit_{name}")
    model = fit(js.RBF(point[0]), *data or own, solver=SOLVER, **{parameter: point[1]})
    return jnp.sum(model.decision_function(Z) ** 2) + 0.1 * model.info.objective.sum()


def differences(function, point, step=1e-5):
    return np.array([central_difference(function, point, unit, step) for unit in np.eye(2)])


@functools.cache
def case(name):
    """The loss, the point, and the gradient and the Hessian there."""
    function, point = functools.partial(loss, name), np.array(CASES[name][2])
    return function, point, differences(function, point), differences(jax.grad(function), point)


def assert_close(actual, expected, rtol):
    np.testing.assert_allclose(actual, expected, rtol, atol=rtol * 0.01 * np.abs(expected).max())


@in_both_modes("svc-32", "nu_svc-64", "svr-64", "nu_svr-32", "one_class-32", "multiclass-64")
def test_the_hessian(name, rtol):
    function, point, _, hessian = case(name)
    assert_close(jax.hessian(function)(point), hessian, rtol)


@in_both_modes("svc-64", "nu_svc-32", "svr-32", "nu_svr-64", "one_class-64")
def test_a_gradient_of_a_gradient(name, rtol):
    function, point, _, hessian = case(name)
    actual = jax.grad(lambda point: jax.grad(function)(point) @ DIRECTION)(point)
    assert_close(actual, hessian @ DIRECTION, rtol)


@in_both_modes("svc-32", "svc-64", "nu_svr-32", "nu_svr-64")
def test_a_gradient_around_value_and_grad(name, rtol):
    function, point, gradient, _ = case(name)
    actual = jax.grad(lambda point: jax.value_and_grad(function)(point)[0])(point)
    assert_close(actual, gradient, rtol)


@in_both_modes("svc-32", "svc-64", "nu_svr-32", "nu_svr-64")
def test_a_stopped_gradient_inside_a_gradient(name, rtol):
    function, point, gradient, _ = case(name)

    def outer(point):
        return function(point) + jax.lax.stop_gradient(jax.grad(function)(point)) @ point

    assert_close(jax.grad(outer)(point), 2 * gradient, rtol)


def test_a_jitted_hessian_of_more_rows_than_a_trace_stores():
    random = np.random.default_rng(0)
    rows = random.uniform(0.1, 2, (1100, 3))
    y = np.sign(np.sin(2 * rows[:, 0]) + rows[:, 1] - 1.5 + 0.3 * random.normal(size=len(rows)))
    function, point = functools.partial(loss, "svc", data=(rows, y)), np.array([0.75, 3.0])
    expected = differences(jax.grad(function), point, 1e-6)
    assert_close(jax.jit(jax.hessian(function))(point), expected, 1e-3)
