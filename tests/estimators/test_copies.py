"""Repeated rows are solved once, and the model is still that of all the rows."""

import numpy as np
import pytest
import reference
import sklearn.svm

import jaxsvm as js
from jaxsvm._estimators.copies import Copies


@pytest.fixture(scope="module")
def repeated():
    random = np.random.default_rng(0)
    X = random.integers(0, 3, size=(4200, 4)).astype(float)
    score = X[:, 0] - X[:, 1] * X[:, 2] + random.normal(size=len(X))
    return X, score, random.uniform(0.5, 2, len(X)) * (random.random(len(X)) > 0.1)


@pytest.mark.parametrize(
    ("name", "estimator", "settings"),
    [("svc", js.SVC, {"C": 3.0}), ("svr", js.SVR, {"C": 3.0, "epsilon": 0.1})]
    + [("one_class", js.OneClassSVM, {"nu": 0.3})],
)
def test_the_model_is_optimal_for_every_copy(repeated, name, estimator, settings):
    X, score, weight = repeated
    y = np.where(score > 0, 1.0, -1.0)
    assert Copies.worth_merging(X, y, weight) is not None
    fitted = estimator(gamma=0.5, **settings).fit(X, y, weight)
    coef = np.zeros(len(X))
    coef[fitted.support_] = fitted.dual_coef_[0]
    reference.assert_optimal(name, js.RBF(0.5), X, y, coef, weight=weight, tol=1e-3, **settings)


def test_several_classes_agree_with_libsvm_and_keep_as_few_supports(repeated):
    X, score, _ = repeated
    y, settings = np.digitize(score, [-1, 1]), {"gamma": 0.5, "decision_function_shape": "ovo"}
    ours, theirs = (svm.SVC(tol=1e-5, **settings).fit(X, y) for svm in (js, sklearn.svm))
    values = (fitted.decision_function(X[:200]) for fitted in (ours, theirs))
    np.testing.assert_allclose(*values, atol=1e-3)
    assert len(ours.support_) <= 1.02 * len(theirs.support_)


def test_rows_that_only_round_to_one_key_stay_apart():
    X = np.column_stack([np.full(5000, 1e30), np.arange(5000) % 2])
    first = Copies.worth_merging(X, np.ones(5000), np.ones(5000)).first
    np.testing.assert_array_equal(X[first], X)
