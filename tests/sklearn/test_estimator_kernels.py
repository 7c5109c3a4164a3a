"""Every form of the `kernel` parameter, and of X."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.gaussian_process.kernels import Matern
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import jaxsvm as js
from jaxsvm._sklearn.drafts import Draft

rng = np.random.default_rng(0)
X, Z = rng.uniform(size=(50, 3)), rng.uniform(size=(12, 3))
y = (X[:, 0] + X[:, 1] + 0.2 * rng.normal(size=50) > 1).astype(int)


def assert_matches_libsvm(model, kernel):
    expected = svm.SVC(kernel="precomputed", tol=1e-7).fit(reference.gram(kernel, X), y)
    values = model.set_params(tol=1e-7).fit(X, y).decision_function(Z)
    assert_allclose(values, expected.decision_function(reference.gram(kernel, Z, X)), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear", js.Linear()),
        ("poly", js.Polynomial(0.5, 1.5, 2)),
        ("rbf", js.RBF(0.5)),
        ("sigmoid", js.Sigmoid(0.5, 1.5)),
        ("laplacian", js.Laplacian(0.5)),
        ("anova", js.ANOVA(0.5, 2)),
        ("chi2", js.ChiSquare(0.5)),
        ("intersection", js.HistogramIntersection()),
        ("precomputed", js.Precomputed()),
    ],
)
def test_names_take_the_estimators_parameters(name, expected):
    draft = Draft(js.SVC(kernel=name, gamma=0.5, coef0=1.5, degree=2))
    assert draft.kernel(draft.check_data(X @ X.T, y, None)) == expected


def test_a_kernel_that_counts_its_columns():
    assert_matches_libsvm(js.SVC(kernel="anova", gamma=2, degree=2), js.ANOVA(2, 2))


def test_a_sum_with_one_gamma_per_feature():
    kernel = js.RBF([1, 2, 0.1]) + 0.5 * js.Linear()
    assert_matches_libsvm(js.SVC(kernel=kernel), kernel)


def test_a_function_of_two_points():
    model = js.SVC(kernel=lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2)))
    assert_matches_libsvm(model, js.RBF(1))
    assert_array_equal(model.support_vectors_, X[model.support_])


@pytest.mark.parametrize("function", [lambda A, B: A @ B.T, lambda A, B: np.dot(A, B.T)])
def test_a_function_of_two_matrices(function):
    model = js.SVC(kernel=function)
    assert_matches_libsvm(model, js.Linear())
    expected = model.decision_function(Z)
    for form in (pd.DataFrame, sp.coo_matrix):
        assert_allclose(model.fit(form(X), y).decision_function(form(Z)), expected, atol=1e-6)


def test_a_function_of_two_matrices_sees_every_training_row():
    def scaled(A, B):
        return A @ B.T / B.var()

    assert_matches_libsvm(js.SVC(kernel=scaled), 1 / X.var() * js.Linear())


def test_a_kernel_on_strings():
    def shared_letters(A, B):
        return np.array([[len(set(a) & set(b)) for b in B] for a in A])

    model = js.SVC(kernel=shared_letters).fit(["aa", "ab", "xy", "yy"], ["a", "a", "y", "y"])
    assert model.predict(["abc", "xyz"]).tolist() == ["a", "y"]


def test_a_function_of_the_wrong_shape_is_explained():
    with pytest.raises(ValueError, match=r"returned shape \(\), not \(50, 50\).*jax.numpy"):
        js.SVC(kernel=lambda x, z: np.exp(-np.sum(np.square(x - z)))).fit(X, y)


def test_a_precomputed_kernel_is_split_on_both_axes():
    K = reference.gram(js.RBF(2), X)
    scores = (cross_val_score(m.SVC(kernel="precomputed"), K, y) for m in (js, svm))
    assert_array_equal(*scores)
    with pytest.raises(ValueError, match="square"):
        js.SVC(kernel="precomputed").fit(K[:, :9], y)
    with pytest.raises(TypeError, match="toarray"):
        js.SVC(kernel="precomputed").fit(sp.csr_matrix(K), y)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_gamma_scale_counts_weights_as_repeats(form):
    rows, repeats = np.where(X > 0.5, X, 0), np.arange(50) % 4
    gamma = js.SVC().fit(form(rows), y, repeats).kernel_.gamma
    assert gamma == pytest.approx(1 / (3 * np.repeat(rows, repeats, axis=0).var()), rel=1e-12)


def test_nested_kernel_parameters():
    kernel = js.RBF(0.5) + 2 * js.Polynomial()
    pipeline = make_pipeline(js.SVC(kernel=kernel))
    assert pipeline.get_params()["svc__kernel__right__kernel__degree"] == 3
    changed = clone(pipeline).set_params(svc__kernel__left__gamma=4, svc__kernel__right__scale=3)
    assert changed[0].kernel == js.RBF(4) + 3 * js.Polynomial()
    assert pipeline[0].kernel is kernel and kernel.left.gamma == 0.5
    assert js.SVC().set_params(kernel__gamma=2, kernel=js.RBF()).kernel == js.RBF(2)
    assert js.SVC(kernel=Matern()).set_params(kernel__nu=2.5).kernel.nu == 2.5
    for model in (js.SVC(kernel=js.Linear()), js.SVC()):
        with pytest.raises(ValueError, match="Invalid parameter 'gamma' for kernel"):
            model.set_params(kernel__gamma=1)


def test_wide_sparse_rows_are_never_densified(monkeypatch):
    rows = sp.random_array((60, 6000), density=0.01, format="csr", rng=0)
    train, test = rows[:50], rows[50:]
    expected = svm.SVC(tol=1e-7).fit(train, y).decision_function(test)
    as_array = test.toarray()
    with monkeypatch.context() as patch:
        for kind in (sp.csr_array, sp.csr_matrix):
            patch.setattr(kind, "toarray", refuse_wide(kind.toarray))
        model = js.SVC(tol=1e-7).fit(train, y)
        assert_allclose(model.decision_function(test), expected, atol=1e-5)
    assert_allclose(model.decision_function(as_array), expected, atol=1e-5)


def refuse_wide(toarray):
    def checked(matrix):
        assert matrix.shape[1] < 6000
        return toarray(matrix)

    return checked


def test_duplicate_sparse_entries_are_summed_in_a_copy():
    rows = sp.csr_array(X)
    halves = np.repeat(rows.data / 2, 2), np.repeat(rows.indices, 2), 2 * rows.indptr
    doubled = sp.csr_array(halves, shape=X.shape)
    values = js.SVC().fit(doubled, y).decision_function(Z)
    assert_allclose(values, js.SVC().fit(X, y).decision_function(sp.csr_array(Z)), atol=2e-3)
    assert doubled.nnz == 2 * X.size


def test_float32_rows_are_taken_as_received():
    single = (X + 100).astype(np.float32)
    model = js.SVC(C=1000, gamma=1).fit(single, y)
    coef = np.zeros(50)
    coef[model.support_] = model.dual_coef_[0]
    reference.assert_optimal("svc", js.RBF(1), single, 2 * y - 1, coef, C=1000)
    assert model.decision_function(single).dtype == np.float64


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_very_wide_rows_get_little_padding(kernel):
    wide = np.random.default_rng(0).normal(size=(20, 100_000))
    tracemalloc.start()
    try:
        js.SVC(kernel=kernel, gamma=1e-5).fit(wide, np.arange(20) % 2).predict(wide)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * wide.nbytes  # a few working copies
