"""The same models as LIBSVM, through scikit-learn, on its bundled data."""

import numpy as np
import pytest
from sklearn import datasets, svm
from sklearn.preprocessing import scale
from small_problems import PARAMETERS, fit

import jaxsvm as js

PEERS = {
    "svc": (svm.SVC, datasets.load_breast_cancer),
    "nu_svc": (svm.NuSVC, datasets.load_breast_cancer),
    "svr": (svm.SVR, datasets.load_diabetes),
    "nu_svr": (svm.NuSVR, datasets.load_diabetes),
    "one_class": (svm.OneClassSVM, datasets.load_diabetes),
}


@pytest.mark.parametrize("name", PEERS)
def test_formulation(name):
    peer, load = PEERS[name]
    X, y = load(return_X_y=True)
    X, y = scale(X), 2 * y - 1 if name.endswith("svc") else scale(y)
    gamma = 1 / X.shape[1]
    expected = peer(gamma=gamma, tol=1e-7, **PARAMETERS[name]).fit(X[40:], y[40:])
    model = fit(name, js.RBF(gamma), X[40:], y[40:], solver=js.SMO(tol=1e-6))

    values = getattr(expected, "decision_function", expected.predict)(X[:40])
    np.testing.assert_allclose(model.decision_function(X[:40]), values, atol=1e-4)
    np.testing.assert_array_equal(np.flatnonzero(model.support), np.sort(expected.support_))
    coef = np.asarray(model.coef)[expected.support_]
    np.testing.assert_allclose(coef, expected.dual_coef_[0], atol=2e-3)
    np.testing.assert_allclose(model.intercept, expected.intercept_[0], atol=1e-4)


@pytest.mark.parametrize(
    ("peer", "load", "parameters"),
    [(svm.SVC, datasets.load_digits, {"C": 3.0}), (svm.NuSVC, datasets.load_wine, {"nu": 0.3})],
)
def test_multiclass(peer, load, parameters):
    X, y = load(return_X_y=True)
    X, gamma = scale(X), 1 / X.shape[1]
    rows, labels, queries = X[::2], y[::2], X[1::2]
    expected = peer(gamma=gamma, tol=1e-7, decision_function_shape="ovo", **parameters)
    expected.fit(rows, labels)
    model = js.fit_multiclass(js.RBF(gamma), rows, labels, solver=js.SMO(tol=1e-6), **parameters)

    values = model.decision_function(queries)
    np.testing.assert_allclose(values, expected.decision_function(queries), atol=1e-4)
    np.testing.assert_array_equal(model.predict(queries), expected.predict(queries))
    coef = np.asarray(model.coef)[:, expected.support_]
    np.testing.assert_allclose(coef, expected.dual_coef_, atol=2e-3)
    np.testing.assert_allclose(model.intercept, expected.intercept_, atol=1e-4)
