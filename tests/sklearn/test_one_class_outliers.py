"""At most ν of the training weight is outliers, from the estimator and from the pure function."""

import numpy as np
import pytest
import sklearn.svm

import jaxsvm as js

_random = np.random.default_rng(0)
X, WEIGHT = _random.normal(size=(200, 2)), _random.exponential(size=200)


def large_dot(x, z):
    return 1e3 * x @ z


KERNELS = {
    "linear": js.Linear(),  # w is 0, so every row is on the boundary
    "cubic": js.Polynomial(0.5, 0.0, 3),  # likewise
    "rbf": js.RBF(0.5),
    "narrow": js.RBF(50.0),  # nearly every row is a free support vector
    "indefinite": js.Sigmoid(0.5),
    "function": large_dot,  # its rounding error is unknown
}


def outlier_share(predictions, weight):
    assert np.all(np.abs(predictions) == 1)
    return np.average(np.asarray(predictions) < 0, weights=weight)


@pytest.mark.parametrize("name", KERNELS)
def test_the_estimator(name):
    for nu in (0.01, 0.1, 0.5):
        for weight in (None, WEIGHT):
            model = js.OneClassSVM(kernel=KERNELS[name], nu=nu).fit(X, sample_weight=weight)
            assert outlier_share(model.predict(X), weight) <= nu
    one_by_one = [model.predict(row[None]).item() for row in X]
    assert outlier_share(one_by_one, WEIGHT) <= nu


@pytest.mark.parametrize("name", ["linear", "narrow"])
def test_the_pure_function(name):
    for weight in (None, WEIGHT):
        model = js.fit_one_class(KERNELS[name], X, 0.1, sample_weight=weight)
        assert model.info.converged and outlier_share(model.predict(X), weight) <= 0.1


@pytest.mark.parametrize("settings", [{"tol": 0.1}, {"tol": 1e-12}, {"max_iter": 5}], ids=str)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_however_the_fit_ends(settings):
    for kernel in ("linear", "rbf"):
        predictions = js.OneClassSVM(kernel=kernel, nu=0.1, **settings).fit_predict(X)
        assert outlier_share(predictions, None) <= 0.1


@pytest.mark.parametrize("seed", range(4))
def test_the_offset_stays_near_libsvms(seed):
    rows = np.random.default_rng(seed).normal(size=(200, 2))
    expected = sklearn.svm.OneClassSVM(nu=0.1, tol=1e-7).fit(rows).offset_
    model = js.OneClassSVM(nu=0.1).fit(rows)
    np.testing.assert_allclose(model.offset_, expected, rtol=0, atol=model.tol)
