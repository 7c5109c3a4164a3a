"""Derivatives with few to thousands of free variables, whose system is solved at several sizes."""

import jax
import numpy as np
import pytest
from differences import central_difference

import jaxsvm as js

_random = np.random.default_rng(0)
X, y = _random.normal(size=(4096, 8)), _random.choice([-1.0, 1.0], 4096)
GAMMA = 1.5  # narrow enough for a quick solve, and to make nearly every row free


@pytest.mark.parametrize("n_free", [100, 300, 700, 1200, 2000, 3000, 3200])
def test_the_derivative_by_gamma(n_free, x64):
    # Weights choose the rows, so that all the counts share their compiled code.
    weight = np.arange(len(X)) < n_free

    def solution(gamma):
        solver = js.SMO(tol=1e-11, cache_size=1000)
        model = js.fit_svc(js.RBF(gamma), X, y, 100.0, sample_weight=weight, solver=solver)
        return model.coef, model.intercept

    (coef, _), slopes = jax.jvp(solution, (GAMMA,), (1.0,))
    assert np.sum((coef != 0) & (np.abs(coef) < 100)) > 0.99 * n_free
    expected = central_difference(solution, GAMMA, 1.0, step=1e-5)
    assert np.abs(expected[0]).max() > 0.05
    for slope, difference in zip(slopes, expected, strict=True):
        np.testing.assert_allclose(slope, difference, rtol=1e-4, atol=1e-5)
