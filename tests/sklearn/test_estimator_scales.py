"""Data whose scale or form would otherwise give a wrong model without a word."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import model_selection
from sklearn.datasets import load_digits

import jaxsvm as js

X = np.random.default_rng(0).normal(size=(300, 4))
y = np.where(X[:, 0] + X[:, 1] * X[:, 2] > 0, 1, -1)


def test_one_class_tolerance_follows_a_tiny_kernel():
    rows = np.abs(X) + 1
    usual, tiny = (
        js.OneClassSVM(kernel="linear", nu=0.1).fit_predict(size * rows) for size in (1, 1e-6)
    )
    assert np.mean(usual != tiny) < 0.02


def test_a_search_scores_a_nu_svc_of_tiny_margin_as_its_model_does():
    grid = {"gamma": [1e-5, 1e-4]}
    ours, theirs = (
        search(js.NuSVC(nu=0.9), grid, cv=2).fit(X, y).cv_results_["mean_test_score"]
        for search in (js.GridSearchCV, model_selection.GridSearchCV)
    )
    np.testing.assert_allclose(ours, theirs, atol=0.004)


def test_sparse_timestamps_do_not_cancel():
    rows = np.column_stack([1.7e9 + np.arange(4.0), np.arange(4.0)])
    expected = np.exp(-0.2 * (np.arange(4)[:, None] - np.arange(4)) ** 2)
    np.testing.assert_allclose(js.gram(js.RBF(0.1), sp.csr_array(rows)), expected, rtol=1e-4)


def test_a_variance_that_overflows_does_not_become_a_gamma():
    for size in (1e160, 1.7e308):
        with pytest.raises(ValueError, match="too large for gamma='scale'"):
            js.SVC().fit(size * np.array([[0.1, 0.9], [0.8, 0.7]]), [0, 1])


def test_the_remedy_for_a_slightly_asymmetric_matrix_works():
    K = np.eye(4) + 1e-3 * np.tri(4, k=-1)
    with pytest.raises(ValueError, match=r"average it with its transpose: \(K \+ K.T\) / 2"):
        js.SVC(kernel="precomputed").fit(K, [0, 0, 1, 1])
    assert js.SVC(kernel="precomputed").fit((K + K.T) / 2, [0, 0, 1, 1]).score(K, [0, 0, 1, 1]) == 1


def test_an_asymmetric_kernel_matrix_is_refused():
    with pytest.raises(ValueError, match="not symmetric"):
        js.SVC(kernel="precomputed").fit(X[::-1] @ X.T, y)


def test_a_matrix_callable_keeps_its_own_rows():
    rows = X.copy()
    fitted = js.SVC(kernel=lambda A, B: np.asarray(A) @ np.asarray(B).T).fit(rows, y)
    before = fitted.decision_function(X)
    rows *= 0
    np.testing.assert_array_equal(fitted.decision_function(X), before)


def test_threads_share_a_budget_below_one_megabyte():
    digits, labels = load_digits(return_X_y=True)
    assert js.SVC(cache_size=0.5).fit(digits, labels).score(digits, labels) > 0.99


def test_parameters_inside_a_kernels_own_pytree_can_be_set():
    @dataclasses.dataclass(frozen=True)
    class Network(js.Kernel):
        layers: list

        def __call__(self, x, z):
            return jnp.dot(self.layers[0]["w"] * x, z)

    estimator = js.SVC(kernel=Network([{"w": 1.0}])).set_params(kernel__layers__0__w=3.0)
    assert estimator.kernel(X[0], X[0]) == pytest.approx(3 * X[0] @ X[0])


@pytest.mark.parametrize("estimator", [js.OneClassSVM, js.NuSVC])
def test_weights_below_the_range_of_float32(estimator):
    usual, tiny = (estimator().fit(X, y, np.full(len(X), w)).predict(X) for w in (1, 1e-45))
    assert np.mean(usual != tiny) < 0.03
