"""The accuracy contract under `jit`, where the solver is one program and not the host's loop.

Up to 1,024 rows that program stores the float64 matrix. Above, it works in float32 and checks, and
above 5,120 variables it shrinks to an active set.
"""

import functools
import itertools

import jax
import numpy as np
import pytest
import reference
import scipy.sparse as sp
from small_problems import PARAMETERS, fit, problem

import jaxsvm as js
from jaxsvm._runtime.device import current_device
from jaxsvm._solvers import phases

STORED, CHECKED, SHRUNK = SIZES = 300, 1100, 5200
KERNEL = js.RBF(2.0)


def sizes(*usual):
    """Every size, of which the others are exhaustive."""
    return [pytest.param(n, marks=[] if n in usual else pytest.mark.exhaustive) for n in SIZES]


@pytest.fixture(autouse=True)
def _flag_on(x64):
    """So that arguments of `jit` keep their digits. One test turns it off again."""


def assert_contract(name, kernel, X, y, model, tol=1e-3, **parameters):
    assert model.info.converged, model
    parameters = PARAMETERS[name] | parameters
    reference.assert_optimal(name, kernel, X, y, model.exact_coef, tol=tol, **parameters)


class Watched(js.SMO):
    """A type of its own, so that programs with the spy in them are never reused elsewhere."""


seen = set()


@pytest.fixture
def svc(monkeypatch):
    """A jitted C-SVC, compiled once for each size, which notes its phases in `seen`."""
    judged = phases._judged

    def spy(dual, solver, before, *rest):
        assert isinstance(before.phase, jax.core.Tracer)
        jax.debug.callback(lambda phase: seen.add(int(phase)), before.phase)
        return judged(dual, solver, before, *rest)

    def run(kernel, X, y, C, tol=1e-3):
        seen.clear()
        model, values = jax.block_until_ready(_fit_and_predict(kernel, X, y, C, Watched(tol)))
        jax.effects_barrier()
        assert_contract("svc", kernel, X, y, model, tol, C=C)
        expected = reference.expansion(kernel, X, model.exact_coef, X[:40]) + model.intercept
        np.testing.assert_allclose(values, expected, atol=tol)

    monkeypatch.setattr(phases, "_judged", spy)
    return run


@jax.jit
def _fit_and_predict(kernel, X, y, C, solver):
    model = js.fit_svc(kernel, X, y, C, solver=solver)
    return model, model.decision_function(X[:40])


@pytest.mark.parametrize("n", SIZES)
def test_an_ordinary_fit(svc, n):
    svc(KERNEL, *problem(n=n), 3.0)
    assert (phases.FAST in seen) == (n > current_device().exact_rows)


@pytest.mark.parametrize("n", SIZES)
def test_a_huge_c_reaches_the_newton_phase(svc, n):
    svc(js.RBF(0.3), *problem(n=n), 1e6)
    assert phases.NEWTON in seen


@pytest.mark.parametrize("n", SIZES)
def test_a_tolerance_below_float32(svc, n):
    svc(KERNEL, *problem(n=n), 3.0, tol=1e-10)
    assert seen & {phases.CHECK, phases.PRECISE}


@pytest.mark.parametrize("n", SIZES)
def test_timestamps_are_solved_in_float64(svc, n):
    X, y = problem(n=n)
    X[:, 0] += 1.7e9 + 86_400 * (np.arange(n) % 3)  # bursts of seconds on three days
    svc(KERNEL, X, y, 3.0)
    assert phases.PRECISE in seen and phases.FAST not in seen


@pytest.mark.parametrize(
    ("name", "n"),
    [("nu_svc", STORED), ("svr", STORED), ("one_class", CHECKED), ("nu_svr", SHRUNK // 2)],
)
def test_other_formulations_with_weights_and_the_64_bit_flag_off(name, n):
    (X, y), weight = problem(name, n=n), np.random.default_rng(0).integers(0, 4, n) / 2
    with jax.enable_x64(False):
        model = jax.jit(functools.partial(fit, name))(KERNEL, X, y, sample_weight=weight)
    assert_contract(name, KERNEL, X, y, model, weight=weight)


@pytest.mark.parametrize("n", sizes(CHECKED))
def test_a_warm_start(n):
    X, y = problem(n=n)
    cold, refit = js.fit_svc(KERNEL, X, y, 3.0), jax.jit(js.fit_svc)
    assert refit(KERNEL, X, y, 3.0, init=cold).info.n_iter < cold.info.n_iter / 10
    for C in (1.0, 3.0, 10.0):
        assert_contract("svc", KERNEL, X, y, refit(KERNEL, X, y, C, init=cold), C=C)


@pytest.mark.parametrize("n", sizes(CHECKED))
def test_sparse_rows(n):
    random = np.random.default_rng(0)
    X = random.normal(size=(n, 12)) * (random.random((n, 12)) < 0.3)
    y, kernel = np.sign(X[:, :6].sum(axis=1) + 0.3 * random.normal(size=n)), js.RBF(0.1)
    model = jax.jit(lambda C: js.fit_svc(kernel, sp.csr_array(X), y, C))(3.0)
    assert_contract("svc", kernel, X, y, model)


@pytest.mark.parametrize(("name", "n"), [("svc", STORED), ("svc", CHECKED), ("svr", SHRUNK // 2)])
def test_a_precomputed_kernel(name, n):
    X, y = problem(name, n=n)
    K = reference.gram(KERNEL, X)
    model = jax.jit(functools.partial(fit, name))(js.Precomputed(), K, y)
    assert_contract(name, js.Precomputed(), K, y, model)


@pytest.mark.parametrize("n", sizes(STORED, SHRUNK))
def test_class_pairs(n):
    X, labels = problem("multiclass", n=n * 3 // 2)
    model = jax.jit(lambda X: js.fit_multiclass(KERNEL, X, labels, 3.0))(X)
    assert model.info.converged
    coef = reference.float64(model.exact_coef)
    for first, second in itertools.combinations(range(3), 2):
        rows, y = np.isin(labels, (first, second)), np.where(labels == first, 1, -1)
        pair = np.where(y > 0, coef[second - 1], coef[first])
        reference.assert_optimal("svc", KERNEL, X[rows], y[rows], pair[rows], C=3.0)


@pytest.mark.parametrize(
    ("name", "n"), [("svc", STORED), ("nu_svc", CHECKED), ("svr", SHRUNK // 2)]
)
def test_projected_gradient(name, n):
    X, y = problem(name, n=n)
    model = jax.jit(functools.partial(fit, name))(KERNEL, X, y, solver=js.ProjectedGradient())
    assert_contract(name, KERNEL, X, y, model)
