"""Derivatives stacked with other transformations, and the ones that do not exist."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse as sp
from differences import (
    EXACT,
    KERNEL,
    LABELS,
    POINT,
    X,
    Z,
    central_difference,
    pull_backs,
    random_like,
    svc,
)  # fmt: skip

import jaxsvm as js

# Float32 holds these exactly, so that differences in float64 see the same problem.
GAMMAS, CS = np.array([0.75, 0.0625, 0.5]), np.array([2.0**-10, 32768, -1])
MILD = np.array([0.75, 3.0])


def loss(parameters):
    model = js.fit_svc(js.RBF(parameters[0]), X, LABELS, parameters[1], solver=js.SMO(tol=2e-9))
    return jnp.sum(model.decision_function(Z) ** 2)


def differences(point):
    return [central_difference(loss, point, step, 1e-4) / step.sum() for step in np.diag(point)]


@pytest.mark.parametrize("order", ["jit_vmap_grad", "grad_vmap_jit"])
def test_a_batch_in_32_bit_mode_with_a_large_c_and_an_invalid_member(order):
    points = np.stack([GAMMAS, CS], axis=1)
    if order == "jit_vmap_grad":
        gradients = jax.jit(jax.vmap(jax.grad(loss)))(points)
    else:
        gradients = jax.grad(lambda points: jax.vmap(jax.jit(loss))(points).sum())(points)
    assert gradients.dtype == np.float32
    for point, gradient in zip(points[:2], gradients, strict=False):
        np.testing.assert_allclose(gradient * point, differences(point) * point, 1e-3, 1e-7)
    assert np.isnan(gradients[2]).all()


def test_forward_mode_in_32_bit_mode():
    np.testing.assert_allclose(jax.jacfwd(loss)(MILD), differences(MILD), rtol=1e-3)


def test_forward_mode_by_every_argument(x64):
    direction = random_like(POINT)
    slopes, expected = (
        jax.jvp(svc, [POINT], [direction])[1],
        central_difference(svc, POINT, direction),
    )
    for name in slopes:
        np.testing.assert_allclose(slopes[name], expected[name], rtol=1e-4, atol=1e-4)


def test_the_hessian_at_a_training_row_in_32_bit_mode():
    model = js.fit_svc(KERNEL, X, LABELS, 3.0, solver=EXACT)
    z = X[np.argmax(model.alpha)].astype(np.float32)
    terms = reference.float64(model.exact_coef) * reference.gram(KERNEL, z[None], X)[0]
    slopes = -2 * KERNEL.gamma * (z - X)
    expected = slopes.T * terms @ slopes - 2 * np.diag(KERNEL.gamma) * terms.sum()
    hessian = jax.hessian(lambda z: model.decision_function(z[None])[0])(z)
    np.testing.assert_allclose(hessian, expected, rtol=1e-5, atol=1e-6)


def test_a_fit_that_did_not_converge_has_nan_gradients(x64):
    function = functools.partial(svc, solver=js.SMO(tol=1e-11, max_iter=3))
    for _, gradient in pull_backs(function, POINT).values():
        del gradient["Z"]  # the slope of the model as it stands
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_a_fit_on_sparse_rows_says_that_it_has_no_derivative():
    def objective(C):
        return js.fit_svc(KERNEL, sp.csr_array(X), LABELS, C).info.objective

    with pytest.raises(NotImplementedError, match="toarray"):
        jax.eval_shape(jax.grad(objective), 1.0)


def test_the_gradient_holds_no_square_matrix_and_skips_an_unused_objective(on_cpu):
    n = 32768
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(20,), (n, 20), (n,)]]

    def lowered(output):
        def function(gamma, rows, y):
            return output(js.fit_svc(js.RBF(gamma), rows, y, solver=js.SMO(cache_size=100)), rows)

        return jax.jit(jax.grad(function, (0, 1))).lower(*shapes)

    def values(model, rows):
        return model.decision_function(rows).sum()

    alone, both = lowered(values), lowered(lambda m, rows: values(m, rows) + m.info.objective)
    assert alone.compile().memory_analysis().temp_size_in_bytes < 100 * 2**20
    alone, both = alone.as_text(), both.as_text()
    assert alone.count("stablehlo.exponential") < both.count("stablehlo.exponential")
    arrays = set(re.findall(r"tensor<([\dx]+)x[a-z]", both))
    assert max(math.prod(map(int, shape.split("x"))) for shape in arrays) < n**2 / 400
