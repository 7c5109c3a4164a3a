"""Kernel rows that the host keeps between products."""

import numpy as np
import pytest
import reference

import jaxsvm as js
from jaxsvm._gram.cache import Cached
from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.gram import Gram
from jaxsvm._runtime.float64 import widened_on_host

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_cached_products_are_right_before_and_after_the_cache_fills(x64):
    random, kernel = np.random.default_rng(0), js.RBF(1 / 300)
    X = random.normal(size=(2000, 300))
    gram = Gram.create(widened_on_host(kernel), DenseRows(X), np.ones(len(X), bool), store=False)
    memory = np.empty(3 * 700 * len(X) // 2, np.float32)  # two thirds of it hold 700 rows
    cache, kept = Cached(gram.fast, memory), []
    for _ in range(6):
        columns = random.integers(0, len(X), 300).astype(np.int32)
        weights = random.normal(size=300) * (random.random(300) < 0.8)
        expected = reference.gram(kernel, X, X[columns]) @ weights
        np.testing.assert_allclose(cache.multiply(weights, columns), expected, atol=1e-4)
        kept.append(cache.n_kept)
    assert 0 < kept[0] < kept[-2] == kept[-1] == 700


@pytest.mark.parametrize("n_cached", [0, 150, 400])
def test_a_part_is_right_whichever_of_its_rows_are_cached(x64, n_cached):
    random, kernel = np.random.default_rng(1), js.RBF(1 / 300)
    X = random.normal(size=(1500, 300))
    gram = Gram.create(widened_on_host(kernel), DenseRows(X), np.ones(len(X), bool), store=False)
    cache = Cached(gram.fast, np.empty(2 * len(X) ** 2, np.float32))
    index = random.integers(0, len(X), 400)  # some rows come twice, as in regression
    cache.slots(np.unique(index[:n_cached]))
    expected = reference.gram(kernel, X[index], X[index])
    np.testing.assert_allclose(cache.take(index).dense(), expected, atol=1e-5)


def test_wide_rows_meet_the_contract_through_the_cache(monkeypatch):
    take, n_kept = Cached.take, []

    def counted(cache, index):
        n_kept.append(np.sum(cache._slot_of[index] >= 0))
        return take(cache, index)

    monkeypatch.setattr(Cached, "take", counted)
    random = np.random.default_rng(0)
    X = random.normal(size=(5600, 4)) @ random.normal(size=(4, 260))
    y = np.sign(X[:, 0] * X[:, 1] + random.normal(size=len(X)))
    model = js.fit_svc(js.RBF(1e-3), X, y, 3.0)
    reference.assert_optimal("svc", js.RBF(1e-3), X, y, model.exact_coef, C=3.0)
    assert n_kept[0] == 0 and max(n_kept) > 1000


def test_regression_through_the_cache_may_have_both_variables_of_a_row_in_a_part():
    random = np.random.default_rng(0)
    X = random.normal(size=(5200, 4)) @ random.normal(size=(4, 260))
    y, settings = np.sin(X[:, 0]) + 0.1 * random.normal(size=len(X)), {"C": 0.5, "nu": 0.2}
    model = js.fit_nu_svr(js.RBF(1e-3), X, y, **settings)
    reference.assert_optimal("nu_svr", js.RBF(1e-3), X, y, model.exact_coef, **settings)
