"""The estimators give scikit-learn's models, in its attributes, signs and layouts."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, datasets, get_config, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import jaxsvm as js

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def load(name, rows, width=16):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))[:rows]
    return scale(X[order, :width]), (scale(y) if name == "diabetes" else y)[order]


CANCER, WINE, DIABETES = load("breast_cancer", 100), load("wine", 100), load("diabetes", 100)
CASES = [("SVC", CANCER), ("NuSVC", CANCER), ("SVC", WINE), ("NuSVC", WINE)]
CASES += [("SVR", DIABETES), ("NuSVR", DIABETES), ("OneClassSVM", CANCER)]
N = 60  # rows to train on


def both(name, X, y, sample_weight=None, **params):
    return (getattr(m, name)(tol=1e-7, **params).fit(X, y, sample_weight) for m in (js, svm))


def dense(x):
    return x.toarray() if sp.issparse(x) else x


def assert_same_attributes(ours, theirs):
    names = [n for n in dir(theirs) if n.endswith("_") and n[0] != "_" and "prob" not in n]
    names = [name for name in names if hasattr(theirs, name)]
    assert {"dual_coef_", "n_support_", "support_", "shape_fit_"} < set(names)
    for name in names:
        mine, expected = getattr(ours, name), getattr(theirs, name)
        assert type(mine) is type(expected) and np.shape(mine) == np.shape(expected), name
        assert getattr(mine, "dtype", None) == getattr(expected, "dtype", None), name
        if name != "n_iter_":
            assert_allclose(dense(mine), dense(expected), atol=2e-4, err_msg=name)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_defaults(name):
    expected = getattr(svm, name)().get_params()
    if name in ("SVC", "NuSVC"):  # scikit-learn 1.9's default is a placeholder for False
        expected["probability"] = False
    expected.update(cache_size=None, solver="smo", warm_start=False, devices=None)
    assert getattr(js, name)().get_params() == expected


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize(("name", "data"), CASES)
def test_attributes_and_outputs(name, data, form):
    X, y = form(data[0]), data[1]
    ours, theirs = both(name, X[:N], y[:N])
    assert_same_attributes(ours, theirs)
    for method in ("predict", "decision_function", "score_samples"):
        assert hasattr(ours, method) == hasattr(theirs, method)
        if hasattr(theirs, method):
            mine, expected = getattr(ours, method)(X[N:]), getattr(theirs, method)(X[N:])
            assert type(mine) is np.ndarray and mine.dtype == expected.dtype
            assert_allclose(mine, expected, atol=1e-5)
    assert not hasattr(ours, "coef_")


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize(("X", "y"), [CANCER, WINE], ids=["two", "three"])
def test_linear_weights(X, y, form):
    ours, theirs = both("SVC", form(X[:N]), y[:N], kernel="linear", decision_function_shape="ovo")
    assert_same_attributes(ours, theirs)
    expected = X @ dense(ours.coef_).T + ours.intercept_
    assert_allclose(ours.decision_function(X), expected.squeeze(), atol=1e-10)


@pytest.mark.skipif("sparse_interface" not in get_config(), reason="scikit-learn is too old")
def test_sparse_attributes_follow_the_configured_interface():
    with config_context(sparse_interface="sparray"):
        assert_same_attributes(*both("SVC", sp.coo_matrix(CANCER[0][:N]), CANCER[1][:N]))


def test_sample_and_class_weights():
    (X, y), weight = WINE, np.random.default_rng(1).uniform(0.2, 3, N)
    assert_same_attributes(*both("SVC", X[:N], y[:N], weight, gamma="auto", class_weight={0: 0.1}))
    assert_same_attributes(*both("SVC", X[:N], y[:N], class_weight="balanced"))


def test_class_weights_multiply_sample_weights_in_nu_svc():
    X, y = CANCER[0][:N], CANCER[1][:N]
    by_class = js.NuSVC(nu=0.3, gamma=0.1, class_weight={0: 2}).fit(X, y)
    by_row = js.NuSVC(nu=0.3, gamma=0.1).fit(X, y, np.where(y == 0, 2, 1))
    assert_array_equal(by_class.dual_coef_, by_row.dual_coef_)


def test_tied_votes():
    X, y = datasets.make_blobs(N, centers=3, cluster_std=3, random_state=0)
    Z = np.random.default_rng(0).uniform(-4, 6, (5000, 2))
    answers = []
    for break_ties in (False, True):
        ours, theirs = both("SVC", X, y, break_ties=break_ties, C=10, gamma=0.5)
        answers.append(ours.predict(Z))
        assert_array_equal(answers[-1], theirs.predict(Z))
    assert (answers[0] != answers[1]).any()
    with pytest.raises(ValueError, match="break_ties must be False"):
        ours.set_params(decision_function_shape="ovo").predict(Z)


def test_a_prediction_does_not_depend_on_its_batch():
    X, y = CANCER
    model = js.SVC().fit(X[:N], y[:N])
    Z = np.random.default_rng(0).normal(size=(1500, 16))
    values = model.decision_function(Z)
    assert_array_equal(model.predict(Z), values > 0)
    for count in (1, 2, 49, 300):
        assert_allclose(model.decision_function(Z[-count:]), values[-count:], atol=1e-13)


def test_probabilities_through_calibration():
    X, y = WINE
    ours, theirs = (
        CalibratedClassifierCV(m.SVC(tol=1e-7), ensemble=False).fit(X[:N], y[:N]) for m in (js, svm)
    )
    assert_allclose(ours.predict_proba(X[N:]), theirs.predict_proba(X[N:]), atol=1e-4)
    assert not hasattr(js.SVC(), "predict_proba")


def test_scikit_learns_grid_search_compiles_for_the_first_fit_only(compilations):
    X, y = WINE[0][:78], WINE[1][:78]  # the folds differ in size
    grid = {"svc__C": [0.1, 1, 10], "svc__gamma": ["scale", 0.01, np.float32(0.3), 1]}
    js.SVC().fit(X[:62], y[:62]).predict(X[62:])
    compilations.clear()
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), m.SVC()), grid, refit=False).fit(X, y)
        for m in (js, svm)
    )
    assert compilations == []
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in (ours, theirs)))
