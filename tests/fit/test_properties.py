"""What holds for every fit, on seeded problems."""

import numpy as np
import pytest
import reference
from small_problems import (
    KERNELS,
    PARAMETERS,
    QUERIES,
    SOLVERS,
    N,
    assert_same_function,
    class_name,
    fit,
    problem,
)

import jaxsvm as js

KERNEL, TIGHT = js.RBF(0.7), js.SMO(tol=1e-7)
ALL_FITS = [*PARAMETERS, "multiclass"]


def random_weights(rng, n):
    return rng.uniform(0.1, 3, n) * (rng.random(n) > 0.1)


@pytest.mark.parametrize("solver", SOLVERS, ids=class_name)
@pytest.mark.parametrize("kernel", KERNELS, ids=class_name)
def test_every_kernel_meets_the_contract(kernel, solver):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X, y = problem(seed=seed)
        C, tol = 10 ** rng.uniform(-2, 1.5), 10 ** rng.uniform(-5, -2)
        weight = random_weights(rng, N)
        model = js.fit_svc(kernel, X, y, C, sample_weight=weight, solver=solver(tol=tol))
        assert model.info.converged, (seed, model)
        reference.assert_optimal("svc", kernel, X, y, model.exact_coef, C=C, weight=weight, tol=tol)


@pytest.mark.parametrize(
    ("name", "solver"),
    [*((name, js.SMO) for name in PARAMETERS), ("nu_svr", js.ProjectedGradient)],
)
def test_every_formulation_meets_the_contract(name, solver):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, y = problem(name, seed)
        kernel, weight = js.RBF(10 ** rng.uniform(-0.5, 1)), random_weights(rng, N)
        drawn = {"C": 10 ** rng.uniform(-2, 2), "nu": rng.uniform(0.1, 0.6), "epsilon": seed / 50}
        parameters = {key: drawn[key] for key in PARAMETERS[name]}
        model = fit(name, kernel, X, y, sample_weight=weight, solver=solver(), **parameters)
        assert model.info.converged, (seed, model)
        reference.assert_optimal(name, kernel, X, y, model.exact_coef, weight=weight, **parameters)
        expected = reference.expansion(kernel, X, model.exact_coef, QUERIES) + model.intercept
        np.testing.assert_allclose(model.decision_function(QUERIES), expected, atol=1e-4)


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_reference_rejects_the_optimum_of_another_problem(name):
    X, y = problem(name)
    coef = fit(name, KERNEL, X, y).exact_coef
    assert reference.optimality(name, js.RBF(2.0), X, y, coef, **PARAMETERS[name]).gap > 0.05
    shifted = reference.float64(coef) + 1e-3
    assert reference.optimality(name, KERNEL, X, y, shifted, **PARAMETERS[name])[1] > 1e-4


def test_info_describes_the_model():
    X, y = problem()
    model = js.fit_svc(KERNEL, X, y, 3.0)
    coef, K = reference.float64(model.exact_coef), reference.gram(KERNEL, X)
    gap = reference.optimality("svc", KERNEL, X, y, coef, C=3.0).gap
    assert float(model.info.gap) == pytest.approx(gap, abs=1e-4)
    assert float(model.info.objective) == pytest.approx(y @ coef - coef @ K @ coef / 2, rel=1e-5)
    assert model.info.n_iter >= model.support.sum() / 2 > 0


@pytest.mark.parametrize("name", ALL_FITS)
def test_row_order_does_not_matter(name):
    for seed in range(3):
        X, y = problem(name, seed)
        order = np.random.default_rng(seed).permutation(N)
        shuffled = fit(name, KERNEL, X[order], y[order], solver=TIGHT)
        assert_same_function(shuffled, fit(name, KERNEL, X, y, solver=TIGHT))


@pytest.mark.parametrize("name", ALL_FITS)
def test_integer_weights_repeat_and_remove_rows(name):
    X, y = problem(name)
    counts = np.random.default_rng(0).permutation([0, 0, 1, 1, 3] * (N // 5))
    weighted = fit(name, KERNEL, X, y, sample_weight=counts, solver=TIGHT)
    repeated = fit(name, KERNEL, X.repeat(counts, axis=0), y.repeat(counts), solver=TIGHT)
    assert_same_function(weighted, repeated)
    assert not np.asarray(weighted.support)[counts == 0].any()


def test_swapping_the_labels_negates_the_function():
    X, y = problem()
    one, other = (js.fit_svc(KERNEL, X, labels, solver=TIGHT) for labels in (y, -y))
    np.testing.assert_allclose(one.decision_function(X), -other.decision_function(X), atol=1e-5)


def test_each_pair_of_classes_is_a_binary_fit():
    X, labels = problem("multiclass")
    values = js.fit_multiclass(KERNEL, X, labels, 3.0, solver=TIGHT).decision_function(QUERIES)
    for pair, (first, second) in enumerate([(0, 1), (0, 2), (1, 2)]):
        y, is_in_pair = np.where(labels == first, 1, -1), np.isin(labels, (first, second))
        binary = js.fit_svc(KERNEL, X, y, 3.0, sample_weight=is_in_pair, solver=TIGHT)
        np.testing.assert_allclose(values[:, pair], binary.decision_function(QUERIES), atol=1e-5)


@pytest.mark.parametrize("name", ["svc", "nu_svr", "multiclass"])
def test_init_saves_steps_and_leaves_the_optimum_alone(name):
    X, y = problem(name)
    cold = fit(name, KERNEL, X, y, C=3.0, solver=TIGHT)
    again = fit(name, KERNEL, X, y, C=3.0, init=cold)
    assert np.sum(again.info.n_iter) < np.sum(cold.info.n_iter) / 10
    other_y = problem(name, seed=1)[1]
    for start in (fit(name, js.RBF(5.0), X, y, C=50.0), fit(name, KERNEL, X, other_y, C=0.01)):
        assert_same_function(fit(name, KERNEL, X, y, C=3.0, solver=TIGHT, init=start), cold)


def test_a_model_outlives_changes_to_the_callers_arrays():
    X, y = problem()
    gamma = np.array(0.7)
    model = js.fit_svc(js.RBF(gamma), X, y)
    before = np.array(model.decision_function(QUERIES))
    X[:], gamma[()] = 0, 5
    np.testing.assert_array_equal(model.decision_function(QUERIES), before)
