"""Rows so far out that float32 is no use at all, and budgets for sparse queries."""

import tracemalloc

import numpy as np
import pytest
import reference
import scipy.sparse as sp

import jaxsvm as js


def widened(X, width=5000):
    """Too wide and empty to be made dense."""
    return sp.hstack([sp.csr_array(X), sp.csr_array((len(X), width))], "csr")


@pytest.mark.parametrize("offset", [3e3, 1e4, 3e4])
def test_labels_follow_the_decision_values_in_a_far_cluster(offset):
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 2))
    y = X[:, 0] * X[:, 1] > 0
    X[:600] += offset
    model, queries = js.SVC(gamma=1.0).fit(X, y), random.normal(size=(3000, 2)) + offset
    np.testing.assert_array_equal(model.predict(queries), model.decision_function(queries) > 0)


@pytest.mark.parametrize("offset", [3e3, 1e4, 3e4])
@pytest.mark.parametrize("n_far", [20, 700])
def test_sparse_rows_with_a_large_column_meet_the_contract(offset, n_far):
    X = np.random.default_rng(0).normal(size=(700, 3))
    y = np.sign(X[:, 0] * X[:, 1])
    X[:n_far, 2] += offset
    model, coef = js.SVC(gamma=1.0).fit(widened(X), y), np.zeros(len(X))
    coef[model.support_] = model.dual_coef_.toarray()[0]
    reference.assert_optimal("svc", js.RBF(1.0), X, y, coef)


def test_sparse_queries_to_a_small_model_are_made_dense_within_the_budget():
    X = sp.random_array((10_000, 20_000), density=1e-4, format="csr", rng=0)
    model = js.SVC(cache_size=50).fit(X[:10], np.arange(10) % 2)
    tracemalloc.start()
    try:
        model.predict(X[:3000])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * 2**20


def test_a_mirrored_matrix_repeats_bit_for_bit(x64, on_cpu):
    X = np.random.default_rng(0).normal(size=(560, 3000))
    assert len({np.asarray(js.gram(js.RBF(1 / 3000), X)).tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize("scale", [1e-22, 1e-19, 1e19, 1e22, 1e30])
@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_a_gamma_beyond_float32_gives_the_model_of_ordinary_units(scale, kernel, n_classes):
    random, y = np.random.default_rng(0), np.arange(300) % n_classes
    X = random.normal(size=(300, 4)) + random.normal(size=(5, 4))[y]
    queries = random.normal(size=(4000, 4))
    model = js.SVC(C=10, kernel=kernel, decision_function_shape="ovo", tol=1e-5)
    expected = model.fit(X, y).decision_function(queries), model.predict(queries)
    model.fit(X * scale, y)
    np.testing.assert_allclose(model.decision_function(queries * scale), expected[0], atol=0.02)
    assert np.mean(model.predict(queries * scale) == expected[1]) > 0.998
