"""Kernel expansions over several tiles, against the dense formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxsvm as js
from jaxsvm._fit.prediction import Predictor
from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.expansion import Expansion
from jaxsvm._runtime.pool import float64_mode

random = np.random.default_rng(0)
QUERIES, ROWS = random.normal(size=(1101, 2)), random.normal(size=(700, 2))
KERNEL = js.RBF(np.array([0.5, 2.0]))


def test_values_and_gradients_of_groups_over_several_tiles(x64):
    group, used = random.choice([0, 2, 3], 700), random.random(700) < 0.8
    weights, cotangent = random.normal(size=(700, 3)), random.normal(size=(4, 1101, 3))

    def tiled(kernel, queries, rows, weights):
        masks = (used, group) if isinstance(rows, np.ndarray) else map(jnp.asarray, (used, group))
        expansion = Expansion(kernel, DenseRows(rows), weights, *masks, 4)
        return expansion(DenseRows(queries)).swapaxes(1, 2)

    def dense(kernel, queries, rows, weights):
        K = jnp.exp(-jnp.sum(kernel.gamma * (queries[:, None] - rows) ** 2, axis=-1))
        return jnp.stack([K @ (weights * (used & (group == g))[:, None]) for g in range(4)])

    def results(function):
        def both(*arguments):
            values, pull_back = jax.vjp(function, *arguments)
            return values, pull_back(cotangent)

        return jax.tree.leaves(jax.jit(both)(KERNEL, QUERIES, ROWS, weights))

    for actual, expected in zip(results(tiled), results(dense), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)
    on_host = tiled(KERNEL, QUERIES, ROWS, weights)
    np.testing.assert_allclose(on_host, results(dense)[0], rtol=1e-9, atol=1e-10)


def test_two_derivatives_of_rbf_sums(x64):
    random = np.random.default_rng(2)
    shapes = [(3,), (11, 3), (7, 3), (7,)]
    point, direction = ([random.random(shape) for shape in shapes] for _ in range(2))

    def tiled(gamma, queries, rows, coef):
        kernel = js.RBF(gamma)
        sides = (kernel.prepare(DenseRows(x), None, "float64") for x in (queries, rows))
        return kernel.block_times(*sides, coef)

    def dense(gamma, queries, rows, coef):
        return jnp.exp(-((queries[:, None] - rows) ** 2) @ gamma) @ coef

    def results(function):
        slopes = jax.grad(lambda point: jnp.sum(function(*point) ** 2))
        return jax.tree.leaves(jax.jit(lambda p, d: jax.jvp(slopes, [p], [d]))(point, direction))

    for actual, expected in zip(results(tiled), results(dense), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10 * abs(expected).max())


def values_for_labels(kernel, queries, rows, weights, offset):
    predictor = Predictor(kernel, DenseRows(rows), weights, offset)
    return predictor.values_for_labels(DenseRows(queries))


@pytest.mark.parametrize(
    "signs", [values_for_labels, jax.jit(values_for_labels)], ids=["host", "traced"]
)
def test_signs_are_those_of_float64_at_any_scale(signs):
    random = np.random.default_rng(1)
    rows = random.normal(size=(1000, 2))  # enough for float32 to be tried first
    # Queries that differ by less than float32 resolves, with the boundary in their midst.
    queries = np.concatenate([QUERIES[:900], QUERIES[0] + 1e-9 * QUERIES[900:]])
    for scale in (1e-60, 1.0, 1e6, 1e60):
        weights = scale * random.normal(size=len(rows))
        exact = reference.expansion(KERNEL, rows, weights, queries)
        offset = -np.mean(exact[900:])
        with float64_mode():
            values = np.asarray(signs(KERNEL, queries, rows, weights, offset))
        np.testing.assert_array_equal(np.sign(values), np.sign(exact + offset))
        if scale == 1:
            assert np.abs(values - exact - offset).max() > 1e-9, "float32 was not used"
