"""Values never recompile, and outside `jit` neither do sizes or formulations."""

import jax
import numpy as np
import pytest
from small_problems import KERNELS, PARAMETERS, class_name, fit, problem

import jaxsvm as js


def test_an_eager_fit_compiles_nothing_for_new_values(compilations):
    # These two take the solver through all its phases.
    js.fit_svc(js.RBF(0.1), *problem(), 1e6)
    js.fit_svc(js.RBF(0.1), *problem(), 1.0, solver=js.SMO(1e-20)).predict(problem()[0])
    compilations.clear()
    for seed, (gamma, C, tol) in enumerate([(2, 10, 1e-2), (np.float64(0.3), np.inf, 1e-5)]):
        X, y = problem(seed=seed)
        js.fit_svc(js.RBF(10 * gamma), X, y, C, solver=js.SMO(tol)).predict(X)
    assert compilations == []


@pytest.fixture
def fresh(compilations, on_cpu):
    """The compilations from a state in which earlier tests have left nothing compiled."""
    jax.clear_caches()
    return compilations


def test_other_sizes_formulations_and_classes_share_a_few_leaves(fresh):
    def sweep(more):
        for n in (5, 41, 59, 700, 2001, 6000):
            js.fit_svc(js.RBF(2.0), *problem(n=n + more))
        for name in PARAMETERS:
            fit(name, js.RBF(2.0), *problem(name, n=900 + more))
        X, target = problem("svr", n=1500 + more)
        for k in (2, 3, 7):
            classes = np.argsort(np.argsort(target)) * k // len(X)
            js.fit_multiclass(js.RBF(2.0), X, classes)
            js.SVC(gamma=2.0).fit(X, classes)

    js.fit_svc(js.RBF(2.0), *problem(n=2000))
    assert fresh
    fresh.clear()
    sweep(0)
    assert set(fresh) <= {"jit(_product_leaf)", "jit(_block_leaf)"} and len(fresh) <= 4
    fresh.clear()
    sweep(13)
    assert fresh == []


def test_after_one_small_fit_other_small_fits_compile_nothing(fresh):
    js.fit_svc(js.RBF(), *problem(n=41))
    fresh.clear()
    js.fit_svc(js.RBF(), *problem(n=59))
    for name in [*PARAMETERS, "multiclass"]:
        fit(name, js.RBF(), *problem(name, n=50))
    assert fresh == []


def test_an_eager_gradient_compiles_nothing_for_one_more_row(fresh):
    def loss(gamma, X, y):
        return js.fit_svc(js.RBF(gamma), X, y).decision_function(problem()[0]).sum()

    jax.grad(loss)(0.7, *problem(n=200))
    assert fresh
    fresh.clear()
    assert np.isfinite(jax.grad(loss)(0.7, *problem(n=201)))
    assert fresh == []


@pytest.mark.parametrize("name", ["svc", "svr", "multiclass"])
def test_predicting_a_few_rows_compiles_nothing(name, compilations, on_cpu):
    X, y = problem(name, n=1500)
    estimator = (js.SVR if name == "svr" else js.SVC)().fit(X, y)
    model = fit(name, js.RBF(0.7), X, y)
    jax.clear_caches()
    compilations.clear()
    for n in (1, 3, 10):
        model.predict(X[:n]), model.decision_function(X[:n]), estimator.predict(X[:n])
    assert compilations == []


@pytest.mark.parametrize("kernel", KERNELS, ids=class_name)
def test_a_loaded_model_of_any_kernel_predicts_without_compiling(kernel, fresh, tmp_path):
    X, y = problem()
    js.save(js.fit_svc(kernel, X, y), tmp_path / "model")
    fresh.clear()
    js.load(tmp_path / "model").predict(X[:5])
    assert fresh == []


def test_a_jitted_fit_is_traced_once_and_needs_no_host():
    traces = []

    @jax.jit
    def fit(kernel, C, solver):
        traces.append(kernel)
        return js.fit_svc(kernel, *problem(), C, solver=solver)

    for gamma, C, tol in [(1, 1.0, 1e-3), (0.5, np.inf, 1e-6)]:
        traced = fit.trace(js.RBF(gamma), C, js.SMO(tol))
    assert len(traces) == 1
    assert "callback" not in traced.lower().as_text()


def test_memory_is_linear_in_the_rows_plus_the_budget():
    n = 200_000
    rows, labels = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(n, 4), (n,)])
    lowered = jax.jit(js.fit_svc).lower(js.RBF(), rows, labels, solver=js.SMO(cache_size=100))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 100 * 2**20 + 500 * n
