"""The host computes a kernel in NumPy or in compiled leaves. Both agree with the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse as sp
from small_problems import KERNELS, class_name

import jaxsvm as js
from jaxsvm._gram import leaves
from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.split import SplitRows

pytestmark = pytest.mark.usefixtures("on_cpu", "x64")


@pytest.fixture
def leaf_calls(monkeypatch):
    """A list that gains an entry whenever a compiled leaf computes kernel values."""
    calls = []
    for name in ("_compiled_product", "_compiled_block"):
        leaf = getattr(leaves, name)
        monkeypatch.setattr(
            leaves, name, lambda *a, leaf=leaf, **k: calls.append(1) or leaf(*a, **k)
        )
    return calls


def table(n, width, density=1.0, seed=0):
    random = np.random.default_rng(seed)
    X = random.random((n, width)) * (random.random((n, width)) < density) / (density * width) ** 0.5
    return X if density == 1 else sp.csr_array(X)


def expand(kernel, X):
    """A model in which every row of X is support, and its coefficients."""
    n = X.shape[0]
    coef = np.random.default_rng(2).normal(size=n)
    model = js.fit_one_class(kernel, X, solver=js.SMO(max_iter=1))
    return model.replace(exact_coef=coef, exact_intercept=np.float64(0)), coef


def assert_right(kernel, X, Z, calls, formula=None):
    """Check a block and a product. Returns whether each used a leaf."""
    (model, coef), used = expand(kernel, X), []
    K = reference.gram(formula or kernel, Z, X)
    for compute, expected in [(js.gram, K), (lambda *_: model.decision_function(Z), K @ coef)]:
        calls.clear()
        np.testing.assert_allclose(compute(kernel, Z, X), expected, rtol=1e-10, atol=1e-10)
        used.append(bool(calls))
    return used


@pytest.mark.parametrize("uses_numpy", [True, False], ids=["numpy", "leaves"])
@pytest.mark.parametrize("kernel", [*KERNELS, js.RBF([1, 2, 3]) + js.Linear()], ids=class_name)
def test_every_kernel_on_either_route(kernel, uses_numpy, leaf_calls, monkeypatch):
    X, Z = table(530, 3), table(600, 3, seed=1)
    monkeypatch.setattr(leaves, "_uses_numpy", lambda *_, **__: uses_numpy)
    assert assert_right(kernel, X, Z, leaf_calls)[0] != uses_numpy


@pytest.mark.parametrize(
    ("kernel", "n_rows", "n_queries", "width", "density", "uses_leaves"),
    [
        pytest.param(js.RBF(0.7), 1100, 3, 5, 1, False, id="few rows"),
        pytest.param(js.RBF(0.7), 1100, 4200, 5, 1, True, id="many rows"),
        pytest.param(js.RBF(0.7), 600, 300, 210, 1, False, id="wide"),
        pytest.param(js.Laplacian(0.1), 300, 300, 210, 1, True, id="wide, no matrix product"),
        pytest.param(js.RBF(0.7), 600, 300, 500, 0.01, False, id="sparse"),
        pytest.param(js.Laplacian(0.3), 600, 3, 500, 0.01, False, id="sparse, few rows"),
        pytest.param(js.Laplacian(0.3), 520, 520, 500, 0.01, True, id="sparse, no matrix product"),
    ],
)
def test_each_shape_on_its_route(
    kernel, n_rows, n_queries, width, density, uses_leaves, leaf_calls
):
    X, Z = table(n_rows, width, density), table(n_queries, width, density, seed=1)
    assert assert_right(kernel, X, Z, leaf_calls) == [uses_leaves] * 2


def bell(x, z):
    return jnp.exp(-0.7 * jnp.sum((x - z) ** 2))


@pytest.mark.parametrize("n_queries", [1, 33, 700])
def test_a_users_kernel_always_takes_a_leaf(n_queries, leaf_calls):
    X, Z = table(1100, 3), table(n_queries, 3, seed=1)
    assert assert_right(bell, X, Z, leaf_calls, js.RBF(0.7)) == [True, True]


@pytest.mark.parametrize(
    ("kernel", "width", "density"),
    [(js.RBF(0.7), 5, 1), (js.RBF(0.7), 210, 1), (js.RBF(0.7), 500, 0.01), (bell, 3, 1)],
    ids=["narrow", "wide", "sparse", "a user's kernel"],
)
def test_a_fit_is_optimal_and_has_the_same_bits_whatever_ran_before(kernel, width, density):
    def data(n, seed=0):
        X, random = table(n, width, density, seed), np.random.default_rng(seed)
        score = X @ random.normal(size=width) + 0.1 * random.normal(size=n)
        return X, np.where(score > np.median(score), 1.0, -1.0)

    def results():
        model = js.fit_svc(kernel, X, y, 3.0)
        return jax.device_get([model.coef, model.intercept, model.decision_function(X)])

    X, y = data(1300)
    jax.clear_caches()
    first = results()
    reference.assert_optimal("svc", js.RBF(0.7), X, y, first[0], C=3.0)
    for n in (40, 2100):
        other, labels = data(n, seed=1)
        js.fit_svr(kernel, 3 * other, labels).predict(other)
        np.full(2**22, np.nan)  # which a leaf's buffers may now be cut from
        np.testing.assert_equal(results(), first)


@pytest.mark.parametrize(
    ("n", "width", "density"), [(300, 5, 1), (1300, 100, 1), (1100, 300, 1), (1100, 500, 0.01)]
)
def test_work_on_the_upper_half_gives_the_whole(n, width, density):
    X, kernel, coef = table(n, width, density), js.RBF(0.7), np.sin(np.arange(n))
    rows = DenseRows(X) if density == 1 else SplitRows.of(X)
    K, rows = reference.gram(kernel, X), kernel.prepare(rows, None, "float64")
    np.testing.assert_allclose(leaves.block(kernel, rows, rows, "float64"), K, atol=1e-12)
    np.testing.assert_allclose(leaves.symmetric_product(kernel, rows, coef), K @ coef, atol=1e-10)
