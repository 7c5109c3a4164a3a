"""The accuracy contract where float32 alone would break it, and on problems that shrink."""

import numpy as np
import pytest
import reference
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale
from small_problems import SOLVERS, class_name, fit, problem

import jaxsvm as js

# The rows that the comparison with LIBSVM trains on, so that both share compiled code.
CANCER, DIAGNOSIS = (array[40:] for array in load_breast_cancer(return_X_y=True))
DIAGNOSIS = 2.0 * DIAGNOSIS - 1


def assert_contract(name, kernel, X, y, solver=None, **parameters):
    model = fit(name, kernel, X, y, solver=solver, **parameters)
    assert model.info.converged, model
    tol = solver.tol if solver else 1e-3
    reference.assert_optimal(name, kernel, X, y, model.exact_coef, tol=tol, **parameters)
    intercept = reference.float64(model.exact_intercept)
    expected = reference.expansion(kernel, X, model.exact_coef, X[:40]) + intercept
    np.testing.assert_allclose(model.decision_function(X[:40]), expected, atol=tol, rtol=2e-7)
    return model


@pytest.mark.parametrize("C", [100.0, 32768.0, 1e7])
@pytest.mark.parametrize("gamma", [1e-4, 0.01])
def test_large_C_with_noisy_labels(C, gamma):
    flipped = np.random.default_rng(0).random(len(DIAGNOSIS)) < 0.15
    y = np.where(flipped, -DIAGNOSIS, DIAGNOSIS)
    assert_contract("svc", js.RBF(gamma), scale(CANCER), y, C=C)


@pytest.mark.parametrize(("gamma", "C"), [(1e-6, 1000.0), (1e-3, 10.0), (1.0, 10.0)])
def test_unscaled_columns(gamma, C):
    assert_contract("svc", js.RBF(gamma), CANCER, DIAGNOSIS, C=C)


@pytest.mark.parametrize("solver", SOLVERS, ids=class_name)
@pytest.mark.parametrize("C", [1.0, 100.0])
def test_a_linear_kernel_on_columns_of_very_different_size(solver, C):
    X, y = problem()
    assert_contract("svc", js.Linear(), X * [1000, 0.1] + [5000, 0], y, solver(), C=C)


def test_a_tolerance_below_float32():
    assert_contract("svc", js.RBF(1 / 30), scale(CANCER), DIAGNOSIS, js.SMO(tol=1e-10), C=10.0)


def test_clusters_far_from_their_mean():
    X, y = problem()
    X[::2] += 1e7
    assert_contract("svc", js.RBF(0.7), X, y, C=100.0)


@pytest.mark.parametrize("C", [1.0, 1000.0])
def test_enough_rows_to_shrink(C):
    X, y = problem(n=6000)
    model = assert_contract("svc", js.RBF(2.0), X, y, C=C)
    assert 0 < model.support.sum() < 3000


def test_shrinking_with_two_variables_per_row_and_two_sums_in_little_memory():
    X, y = problem("nu_svr", n=3000)
    assert_contract("nu_svr", js.Laplacian(1.0), X, y, js.SMO(cache_size=8), C=1.0, nu=0.3)
