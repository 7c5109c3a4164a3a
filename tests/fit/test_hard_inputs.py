"""Inputs that break other SVM libraries."""

import jax
import numpy as np
import pytest
import reference
from sklearn.datasets import load_iris
from small_problems import QUERIES, SOLVERS, N, assert_same_function, class_name, fit, problem

import jaxsvm as js

X, y = problem()
KERNEL, TIGHT = js.RBF(0.7), js.SMO(tol=1e-7)
EACH_SOLVER = pytest.mark.parametrize("solver", SOLVERS, ids=class_name)


def assert_solved(name, kernel, X, y, **parameters):
    model = fit(name, kernel, X, y, **parameters)
    assert model.info.converged and np.isfinite(model.decision_function(X)).all()
    reference.assert_optimal(name, kernel, X, y, model.exact_coef, **parameters)


def test_iris_with_a_huge_polynomial(not_simulated):
    X, species = load_iris(return_X_y=True)
    kernel, y = js.Polynomial(4000, 0, 7), np.where(species == 1, 1, -1)
    with pytest.raises(ValueError, match="scale.*above 1e30 with JAX's 64-bit flag off"):
        js.fit_svc(kernel, X, y)
    with jax.enable_x64():
        assert_solved("svc", kernel, X, y, C=1.0)


def test_degree_30_on_many_unscaled_columns():
    kernel, wide = js.Polynomial(1, 0, 30), np.random.default_rng(0).uniform(0, 1, (N, 380))
    assert_solved("svc", kernel, 0.2 * wide, y, C=1.0)  # its values reach 1e22
    with pytest.raises(ValueError, match="scale.*above 1e30 with JAX's 64-bit flag off"):
        js.fit_svc(kernel, wide, y)
    with jax.enable_x64():
        for size in (1, 1e2):  # 1e64 and 1e184
            assert_solved("svc", kernel, size * wide, y, C=1.0)
        with pytest.raises(ValueError, match="overflow"):
            js.fit_svc(kernel, 1e5 * wide, y)


def test_nu_svc_with_two_rows_that_nearly_coincide():
    kernel, labels = js.Polynomial(1, 10, 3), np.array([1, -1, 1, -1, 1, -1])

    def rows(distance):
        return np.vstack([X[0], X[0] + distance, X[2:6]])

    for distance in (1e-3, 1e-6, 1e-9, 0):
        assert_solved("nu_svc", kernel, rows(distance), labels, nu=0.5)
    # Below ν = 1/3 the two rows can be the whole support, and the margin falls with their distance.
    assert_solved("nu_svc", kernel, rows(1e-3), labels, nu=0.2)
    model = js.fit_nu_svc(kernel, rows(1e-6), labels, 0.2)
    assert model.info.status == js.Status.PRECISION_LIMIT
    np.testing.assert_array_equal(model.predict(rows(1e-6)), labels)
    for distance in (1e-9, 0):
        with pytest.raises(ValueError, match="the margin is zero"):
            js.fit_nu_svc(kernel, rows(distance), labels, 0.2)


@EACH_SOLVER
def test_a_hard_margin_on_overlapping_classes(solver):
    with pytest.raises(ValueError, match="unbounded"):
        js.fit_svc(js.Linear(), X, y, np.inf, solver=solver())
    model = js.fit_svc(js.RBF(2.0), X, y, np.inf, solver=solver())
    reference.assert_optimal("svc", js.RBF(2.0), X, y, model.exact_coef, C=np.inf)
    assert np.min(y * model.decision_function(X)) > 0.998


@EACH_SOLVER
def test_a_hard_margin_on_one_contradictory_row(solver):
    rows, labels = np.vstack([X[1:], X[1]]), np.append(y[1:], -y[1])
    with pytest.raises(ValueError, match="unbounded"):
        js.fit_svc(js.RBF(2.0), rows, labels, np.inf, solver=solver())


@EACH_SOLVER
@pytest.mark.parametrize("kernel", [js.Linear(), KERNEL], ids=class_name)
@pytest.mark.parametrize(
    "rows", [X[::2].repeat(2, axis=0), 0 * X + 2, 0 * X, X * [1, 0] + [0, 7]], ids=range(4)
)
def test_degenerate_rows_give_a_finite_model(rows, kernel, solver):
    labels = np.tile([1, -1], N // 2)
    model = js.fit_svc(kernel, rows, labels, 10.0, solver=solver())
    assert model.info.converged and np.isfinite(model.decision_function(QUERIES)).all()
    reference.assert_optimal("svc", kernel, rows, labels, model.exact_coef, C=10.0)


def test_a_zero_weight_does_not_shift_the_support():
    line, labels = np.arange(6)[:, None] * [1, 0], [-1, -1, -1, 1, 1, 1]
    for kernel, rows in (js.Linear(), line), (js.Precomputed(), line @ line.T):
        model = js.fit_svc(kernel, rows, labels, 10.0, sample_weight=[0, 1, 1, 1, 1, 1])
        assert np.flatnonzero(model.support).tolist() == [2, 3]


@pytest.mark.parametrize("absent", range(3))
def test_a_class_of_no_weight_is_never_predicted(absent):
    X, labels = problem("multiclass")
    weight, (first, second) = labels != absent, np.delete(range(3), absent)
    model = js.fit_multiclass(KERNEL, X, labels, sample_weight=weight)
    binary = js.fit_svc(KERNEL, X, np.where(labels == first, 1, -1), sample_weight=weight)
    assert model.info.converged
    np.testing.assert_array_equal(model.predict(X), np.where(binary.predict(X) > 0, first, second))


def test_an_infeasible_nu_is_refused_with_the_largest_feasible_one():
    labels = [1] * 9 + [-1]
    with pytest.raises(ValueError, match=r"largest feasible nu here is 0\.2\."):
        js.fit_nu_svc(KERNEL, X[:10], labels, 0.5)
    model = js.fit_nu_svc(KERNEL, X[:10], labels, 0.2)
    reference.assert_optimal("nu_svc", KERNEL, X[:10], labels, model.exact_coef, nu=0.2)


def test_one_class_with_a_tiny_nu_keeps_nearly_all_rows():
    rows = np.random.default_rng(0).uniform(size=(2000, 4))
    assert np.mean(js.fit_one_class(js.RBF(0.25), rows, 1e-6).predict(rows) == 1) > 0.98


def test_one_class_with_every_row_on_its_bound():
    model = js.fit_one_class(KERNEL, X, 1.0)
    assert model.info.converged and np.isfinite(model.info.gap)
    np.testing.assert_array_equal(model.coef, 1)
    assert float(model.intercept) == pytest.approx(-reference.gram(KERNEL, X).sum(axis=1).max())


@pytest.mark.parametrize("name", ["svr", "nu_svr"])
@pytest.mark.parametrize(("size", "offset"), [(2e4, 2e5), (1e-7, 1e-6)])
def test_regression_is_as_accurate_at_any_scale(name, size, offset):
    X, y = problem(name)
    tube = {"epsilon": 0.05 * size} if name == "svr" else {}
    model = fit(name, KERNEL, X, size * y + offset, C=3 * size, **tube)
    expected = fit(name, KERNEL, X, y, solver=TIGHT).decision_function(X)
    assert model.info.converged
    np.testing.assert_allclose((model.decision_function(X) - offset) / size, expected, atol=5e-3)


@pytest.mark.parametrize("name", ["svr", "nu_svr"])
def test_a_constant_target(name):
    model = fit(name, KERNEL, X, np.full(N, 4.2))
    assert model.info.converged
    np.testing.assert_allclose(model.decision_function(QUERIES), 4.2, atol=1e-3)


def test_timestamps_keep_their_digits():
    shift = np.array([1.7e9, 0])
    far, near = (js.fit_svc(KERNEL, rows, y, 10.0, solver=TIGHT) for rows in (X + shift, X))
    values = far.decision_function(QUERIES + shift)
    np.testing.assert_allclose(values, near.decision_function(QUERIES), atol=1e-5)


@pytest.mark.parametrize("kernel", [js.ChiSquare(), js.HistogramIntersection()], ids=class_name)
def test_a_negative_feature_is_named(kernel):
    with pytest.raises(ValueError, match="column 1 of X"):
        js.fit_svc(kernel, X - [0, 1], y)
    with pytest.raises(ValueError, match="column 1 of Z"):
        js.fit_svc(kernel, X, y).predict(X - [0, 1])


@EACH_SOLVER
def test_the_same_fit_twice_is_bit_identical(solver, on_cpu):
    rows, labels = X[::2].repeat(2, axis=0), y[::2].repeat(2)
    first, second = (js.fit_svc(KERNEL, rows, labels, solver=solver()) for _ in range(2))
    np.testing.assert_array_equal(*(reference.float64(m.exact_coef) for m in (first, second)))
    assert first.intercept == second.intercept


def test_a_stopped_fit_resumes_to_the_same_optimum():
    stopped = js.fit_svc(KERNEL, X, y, 10.0, solver=js.SMO(max_iter=5))
    assert stopped.info.status == js.Status.MAX_ITER and stopped.info.n_iter == 5
    resumed = js.fit_svc(KERNEL, X, y, 10.0, solver=TIGHT, init=stopped)
    assert_same_function(resumed, js.fit_svc(KERNEL, X, y, 10.0, solver=TIGHT))
