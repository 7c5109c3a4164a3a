"""Values never recompile; only shapes and structure do."""

import jax
import numpy as np
from small_problems import problem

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


def test_similar_sizes_share_the_solver(compilations):
    js.fit_svc(js.RBF(), *problem(n=41), solver=js.SMO(1e-9))
    compilations.clear()
    js.fit_svc(js.RBF(), *problem(n=59))
    assert compilations and set(compilations) <= {"jit(dynamic_slice)", "jit(stage)"}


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
