"""Repeated rows are solved once, and the model is still that of all the rows."""

import numpy as np
import pytest
import reference
import sklearn.svm
from small_problems import fit

import jaxsvm as js
from jaxsvm._fit.copies import find_copies
from jaxsvm._gram.dense import DenseRows
from jaxsvm._solvers import phases


@pytest.fixture(scope="module")
def repeated():
    random = np.random.default_rng(0)
    X = random.integers(0, 3, size=(4200, 4)).astype(float)
    score = X[:, 0] - X[:, 1] * X[:, 2] + random.normal(size=len(X))
    return X, score, random.uniform(0.5, 2, len(X)) * (random.random(len(X)) > 0.1)


@pytest.fixture
def sizes(monkeypatch, on_cpu):
    """The number of rows in each problem that reaches the solver."""
    found, solve = [], phases.solve

    def spy(gram, dual, *rest, **options):
        found.append(len(dual) // dual.copies)
        return solve(gram, dual, *rest, **options)

    monkeypatch.setattr(phases, "solve", spy)
    return found


FORMULATIONS = {
    "svc": (js.SVC, {"C": 3.0}),
    "nu_svc": (js.NuSVC, {"nu": 0.7}),
    "svr": (js.SVR, {"C": 3.0, "epsilon": 0.1}),
    "nu_svr": (js.NuSVR, {"C": 3.0, "nu": 0.4}),
    "one_class": (js.OneClassSVM, {"nu": 0.3}),
}


@pytest.mark.parametrize("interface", ["estimator", "function"])
@pytest.mark.parametrize("name", FORMULATIONS)
def test_the_model_is_optimal_for_every_copy(repeated, sizes, name, interface):
    (X, score, weight), (estimator, settings) = repeated, FORMULATIONS[name]
    y = np.where(score > 0, 1.0, -1.0)
    if interface == "function":
        coef = fit(name, js.RBF(0.5), X, y, sample_weight=weight, **settings).exact_coef
    else:
        fitted, coef = estimator(gamma=0.5, **settings).fit(X, y, weight), np.zeros(len(X))
        coef[fitted.support_] = fitted.dual_coef_[0]
    assert max(sizes) <= 2 * 3**4
    reference.assert_optimal(name, js.RBF(0.5), X, y, coef, weight=weight, tol=1e-3, **settings)


def test_a_warm_start_is_merged_too(repeated, sizes):
    X, score, _ = repeated
    cold = js.fit_svc(js.RBF(0.5), X, np.sign(score), 3.0)
    warm = js.fit_svc(js.RBF(0.5), X, np.sign(score), 3.0, init=cold)
    assert max(sizes) <= 2 * 3**4 and warm.info.n_iter < cold.info.n_iter / 10
    reference.assert_optimal("svc", js.RBF(0.5), X, np.sign(score), warm.exact_coef, C=3.0)


def test_several_classes_agree_with_libsvm_and_keep_as_few_supports(repeated):
    X, score, _ = repeated
    y, settings = np.digitize(score, [-1, 1]), {"gamma": 0.5, "decision_function_shape": "ovo"}
    ours, theirs = (svm.SVC(tol=1e-5, **settings).fit(X, y) for svm in (js, sklearn.svm))
    values = (fitted.decision_function(X[:200]) for fitted in (ours, theirs))
    np.testing.assert_allclose(*values, atol=1e-3)
    assert len(ours.support_) <= 1.02 * len(theirs.support_)


def test_rows_that_only_round_to_one_key_stay_apart():
    X = np.column_stack([np.full(5000, 1e30), np.arange(5000) % 2])
    first = find_copies(DenseRows(X), np.ones(5000))
    np.testing.assert_array_equal(X[first], X)
