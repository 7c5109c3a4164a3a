"""Pairs of small classes are solved in batches: in float32 if a bound allows, else in float64."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxsvm as js
from jaxsvm._fit import small_pairs
from jaxsvm._solvers import phases

pytestmark = pytest.mark.usefixtures("on_cpu")


def clusters(sizes, width=4, seed=0):
    random = np.random.default_rng(seed)
    y = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return random.normal(size=(len(y), width)) + random.normal(size=(len(sizes), width))[y], y


def assert_pairs_optimal(model, name, kernel, X, y, **settings):
    assert model.info.converged
    coef = reference.float64(model.exact_coef)
    for a, b in itertools.combinations(range(y.max() + 1), 2):
        own = (y == a) | (y == b)
        beta, signs = np.where(y == a, coef[b - 1], coef[a])[own], np.where(y[own] == a, 1.0, -1.0)
        reference.assert_optimal(name, kernel, X[own], signs, beta, **settings)


@pytest.fixture
def precisions(monkeypatch):
    seen, blocks = set(), small_pairs.Window.blocks
    monkeypatch.setattr(
        small_pairs.Window, "blocks", lambda *given: seen.add(given[-1]) or blocks(*given)
    )
    return seen


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("name", "settings"), [("svc", {"C": 2.0}), ("nu_svc", {"nu": 0.6})])
def test_uneven_classes_meet_the_contract(name, settings, seed):
    random = np.random.default_rng(seed)
    sizes = (
        random.choice([1, 2, 7, 30, 127, 129, 512], 7)
        if name == "svc"
        else random.integers(100, 200, 4)
    )
    (X, y), kernel = clusters(sizes, seed=seed), js.RBF(0.3)
    model = js.fit_multiclass(kernel, X, y, **settings)
    assert_pairs_optimal(model, name, kernel, X, y, **settings)


def test_an_easy_fit_needs_no_float64_and_no_pair_alone(precisions, monkeypatch):
    monkeypatch.delattr(phases, "solve")
    X, y = clusters([60] * 8)
    assert_pairs_optimal(js.fit_multiclass(js.RBF(0.3), X, y), "svc", js.RBF(0.3), X, y)
    assert precisions == {"float32"}


@pytest.mark.parametrize(
    ("scale", "kernel", "C", "tol"),
    [
        pytest.param(1, js.RBF(0.02), 1e4, 1e-3, id="large C"),
        pytest.param(1, js.RBF(0.3), 1.0, 1e-9, id="small tol"),
        pytest.param(1e13, js.Linear(), 1e-26, 1e-3, id="beyond float32"),
    ],
)
def test_float64_takes_over_also_from_a_solution(scale, kernel, C, tol, precisions):
    X, y = clusters([40] * 5, width=2)
    model = None
    for _ in range(2):
        model = js.fit_multiclass(kernel, scale * X, y, C=C, solver=js.SMO(tol), init=model)
        assert_pairs_optimal(model, "svc", kernel, scale * X, y, C=C, tol=tol)
    assert "float64" in precisions


def test_a_kernel_with_no_error_bound_has_only_float64_blocks(precisions):
    X, y = clusters([20] * 4)
    model = js.fit_multiclass(lambda x, z: jnp.exp(-0.3 * jnp.sum((x - z) ** 2)), X, y)
    assert_pairs_optimal(model, "svc", js.RBF(0.3), X, y)
    assert precisions == {"float64"}


@pytest.mark.parametrize("width", [4, 600], ids=["computed", "from a stored matrix"])
def test_several_windows(width):
    (X, y), kernel = clusters([200] * 8, width), js.RBF(1 / width)
    model = js.fit_multiclass(kernel, X, y, solver=js.SMO(cache_size=40))
    assert_pairs_optimal(model, "svc", kernel, X, y)


@pytest.mark.parametrize("inner_loop", ["portable", "fused"])
def test_the_other_loops_read_the_same_blocks(inner_loop):
    X, y = clusters([9, 14, 11])
    model = js.fit_multiclass(js.RBF(0.3), X, y, solver=js.SMO(inner_loop=inner_loop))
    assert_pairs_optimal(model, "svc", js.RBF(0.3), X, y)


def test_max_iter_bounds_a_pair_over_all_its_stages():
    X, y = clusters([50] * 4)
    model = js.fit_multiclass(js.RBF(0.3), X, y, C=100.0, solver=js.SMO(max_iter=7))
    assert model.info.status == js.Status.MAX_ITER and np.all(model.info.n_iter == 7)
