"""The float64 boundary under stacks of transformations, on a function that float32 gets wrong."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsvm._runtime.float64 import in_float64, rounded, to_numpy

POINTS = np.array([0.5, 1.5, -2.0], np.float32)


def cube_by_cancellation(x, count):
    return (((x + 1e4) ** 3 - 1e12 - 3e8 * x - 3e4 * x**2) * count, count + 1)


def cube(x):
    return rounded(in_float64(cube_by_cancellation, x, 1))[0]


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize(
    "order", list(itertools.permutations(["jit", "vmap", "grad"])), ids="_".join
)
def test_any_order(order, flag):
    def slope(function):
        return jax.grad(lambda x: function(x).sum())

    function = cube
    for name in order:
        function = {"jit": jax.jit, "vmap": jax.vmap, "grad": slope}[name](function)
    with jax.enable_x64(flag):
        np.testing.assert_allclose(function(POINTS), 3 * POINTS**2, rtol=1e-5)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(outer, inner):
    np.testing.assert_allclose(outer(inner(cube))(1.5), 9, rtol=1e-5)


def test_inside_scan_and_checkpoint():
    slopes = jax.grad(lambda x: jax.lax.map(jax.checkpoint(cube), x).sum())(POINTS)
    np.testing.assert_allclose(slopes, 3 * POINTS**2, rtol=1e-5)


def test_host_values_and_results_keep_their_digits():
    values = np.array([1.7e9 + 0.25, np.pi, np.inf])
    np.testing.assert_allclose(to_numpy(in_float64(jnp.negative, values)), -values, rtol=1e-14)
    assert not jax.config.jax_enable_x64


def test_cotangents_cross_between_two_calls_in_float64():
    def spread(x):
        return jnp.stack([x, -x])

    def weigh(pair):
        return pair[0] * (1e9 + 1) + pair[1] * 1e9

    assert jax.grad(lambda x: rounded(in_float64(weigh, in_float64(spread, x))))(2.0) == 1
