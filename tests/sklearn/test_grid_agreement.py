"""The grid search gives scikit-learn's results."""

import pickle

import numpy as np
import pandas as pd
import pytest
import reference
import scipy.sparse as sp
from grid_cases import (
    CLASSES,
    HINGE,
    LABELS,
    SKLEARN,
    TARGET,
    TOL,
    WEIGHT,
    X,
    assert_same_scores,
    ours_and_theirs,
)
from sklearn import model_selection, svm
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler, TargetEncoder

import jaxsvm as js

GRID = {"C": [10, 0.3, 1], "gamma": [0.5, "scale"]}


def svc(library):
    return library.SVC(tol=TOL)


def test_results_and_best_model():
    ours, theirs = ours_and_theirs(svc, GRID, return_train_score=True)
    assert_same_scores(ours, theirs)
    for name in ("rank_test_score", "param_C", "param_gamma", "params"):
        assert list(ours.cv_results_[name]) == list(theirs.cv_results_[name])
    for name in ("best_index_", "best_params_", "n_splits_", "multimetric_", "n_features_in_"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.best_score_ == pytest.approx(theirs.best_score_)
    assert list(ours.classes_) == ["no", "yes"]
    assert list(ours.predict(X)) == list(theirs.predict(X))
    assert ours.score(X, LABELS) == theirs.score(X, LABELS)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)
    assert list(ours.best_estimator_.support_) == list(theirs.best_estimator_.support_)
    assert len(pd.DataFrame(ours.cv_results_)) == 6
    assert list(pickle.loads(pickle.dumps(ours)).predict(X)) == list(ours.predict(X))
    assert not hasattr(clone(ours), "cv_results_")


@pytest.mark.parametrize(
    "cv",
    [
        ShuffleSplit(3, train_size=0.5, test_size=0.2, random_state=0),
        TimeSeriesSplit(3),
        [(np.random.default_rng(0).integers(60, size=60), np.arange(20))],  # a bootstrap
        [(np.arange(60) < 40, np.arange(60) >= 40)],
    ],
)
def test_splits_that_are_not_folds(cv):
    assert_same_scores(*ours_and_theirs(svc, GRID, cv=cv, scoring=HINGE))


def test_balanced_class_weights_are_per_fold():
    grid = {"class_weight": ["balanced", None, {"no": 3}], "C": [1, 10]}
    assert_same_scores(*ours_and_theirs(svc, grid, cv=KFold(3), scoring=HINGE))


@pytest.mark.parametrize("scoring", [None, HINGE])
def test_groups_and_sample_weights(scoring):
    fit = {"groups": np.arange(60) % 7, "sample_weight": WEIGHT}
    grid = {"C": [1, 10], "gamma": [2]}
    assert_same_scores(*ours_and_theirs(svc, grid, fit=fit, cv=GroupKFold(3), scoring=scoring))


@pytest.mark.parametrize("n_metrics", [2, 4])  # the first two alone share work
def test_several_metrics_and_callables(n_metrics):
    scoring = {
        "auc": "roc_auc",
        "f1": make_scorer(f1_score, pos_label="no"),
        "support": lambda model, X, y: -model.n_support_.sum(),
        "own": lambda model, X, y: model.decision_function(X).mean(),
    }
    scoring = dict(list(scoring.items())[:n_metrics])
    ours, theirs = ours_and_theirs(svc, GRID, scoring=scoring, refit="auc")
    assert_same_scores(ours, theirs)
    assert ours.best_index_ == theirs.best_index_ and ours.scorer_.keys() == scoring.keys()
    assert ours.score(X, LABELS) == pytest.approx(theirs.score(X, LABELS))

    def both(model, X, y):
        return {"right": model.score(X, y), "size": len(y)}

    ours, theirs = ours_and_theirs(svc, {"C": [1, 10]}, scoring=both, refit=lambda results: 0)
    assert_same_scores(ours, theirs)
    assert ours.best_estimator_.C == 1 and not hasattr(ours, "best_score_")


def test_a_second_fit_without_refit_drops_the_model():
    search = js.GridSearchCV(svc(js), {"C": [0.01, 10]}, cv=3).fit(X, LABELS)
    search.set_params(refit=False).fit(X, LABELS)
    assert search.best_params_ == {"C": 10}
    assert not hasattr(search, "best_estimator_") and not hasattr(search, "predict")


def test_multiclass():
    scoring = {"accuracy": "accuracy", "hinge": HINGE}
    options = {"scoring": scoring, "refit": "hinge", "return_train_score": True}
    ours, theirs = ours_and_theirs(svc, GRID, CLASSES, **options)
    assert_same_scores(ours, theirs)
    best, expected = ours.best_estimator_, theirs.best_estimator_
    np.testing.assert_allclose(best.dual_coef_, expected.dual_coef_, atol=2e-3)
    np.testing.assert_allclose(best.intercept_, expected.intercept_, atol=1e-3)


def test_a_class_missing_from_a_training_fold_is_never_predicted():
    cv = [(np.flatnonzero(CLASSES != 1), np.arange(60))]
    assert_same_scores(*ours_and_theirs(svc, {"C": [10]}, CLASSES, cv=cv))


@pytest.mark.parametrize(
    ("name", "grid", "y", "scoring"),
    [
        ("SVR", {"C": [1, 10], "epsilon": [0.3, 0.05]}, TARGET, None),
        ("NuSVR", {"C": [0.5, 2], "nu": [0.6, 0.3]}, TARGET, "neg_mean_absolute_error"),
        ("NuSVC", {"nu": [0.6, 0.4, 0.5]}, LABELS, HINGE),
        ("OneClassSVM", {"nu": [0.5, 0.2]}, np.where(TARGET > 0, 1, -1), "roc_auc"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formulations(name, grid, y, scoring):
    def make(library):
        return getattr(library, name)(tol=TOL)

    assert_same_scores(*ours_and_theirs(make, grid, y, scoring=scoring), 3e-4)


def test_earlier_steps_see_only_training_rows():
    def make(library):
        steps = {"scale": StandardScaler(), "select": SelectKBest(k=2), "svm": svc(library)}
        return Pipeline(list(steps.items()))

    grid = {"scale": [StandardScaler(), "passthrough"], "select__k": [1, 3], "svm__C": [1, 10]}
    ours, theirs = ours_and_theirs(make, grid, scoring=HINGE, return_train_score=True)
    assert_same_scores(ours, theirs)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_pipeline_with_frames_and_step_parameters():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(d=np.arange(60) % 5)
    frame.index = frame.index[::-1]

    def make(library):
        # Its fit_transform differs from its transform.
        encoder = TargetEncoder(cv=KFold(3)) if SKLEARN >= (1, 9) else TargetEncoder(shuffle=False)
        columns = make_column_transformer((encoder, ["d"]), remainder="passthrough")
        steps = columns, StandardScaler(), library.SVC(tol=TOL, gamma=0.3)
        return make_pipeline(*steps).set_output(transform="pandas")

    fit = {"svc__sample_weight": WEIGHT, "standardscaler__sample_weight": WEIGHT}
    y = pd.Series(LABELS, frame.index)
    options = {"scoring": HINGE, "return_train_score": True}
    ours, theirs = ours_and_theirs(make, {"svc__C": [1, 10]}, y, frame, fit, **options)
    assert_same_scores(ours, theirs)
    assert list(ours.feature_names_in_) == list("abcd")
    assert list(ours.predict(frame)) == list(theirs.predict(frame))


def test_precomputed_kernel():
    def make(library):
        return library.SVC(kernel="precomputed", tol=TOL)

    K, scoring = rbf_kernel(X, gamma=2), {"hinge": HINGE, "own": None}
    ours, theirs = ours_and_theirs(make, {"C": [1, 10]}, X=K, scoring=scoring, refit="hinge")
    assert_same_scores(ours, theirs)
    assert list(ours.predict(K[:9])) == list(theirs.predict(K[:9]))


def test_candidates_that_share_nothing_are_fitted_one_by_one():
    def centred(library):
        return make_pipeline(KernelCenterer(), library.SVC(kernel="precomputed", tol=TOL))

    K = rbf_kernel(X, gamma=2)
    assert_same_scores(*ours_and_theirs(centred, {"svc__C": [1, 10]}, X=K, scoring=HINGE))
    assert_same_scores(*ours_and_theirs(svc, {"kernel": [rbf_kernel, "rbf"]}, scoring=HINGE))
    grid = [{"svc__C": [1]}, {"svc": [LogisticRegression()]}]
    assert_same_scores(*ours_and_theirs(lambda library: make_pipeline(svc(library)), grid))


def test_sparse_rows():
    rows = sp.random_array((60, 5000), density=0.01, format="csr", rng=0)
    ours, theirs = ours_and_theirs(svc, {"C": [1, 10]}, X=rows, scoring=HINGE)
    assert_same_scores(ours, theirs)
    assert sp.issparse(ours.best_estimator_.support_vectors_)


@pytest.mark.parametrize("is_sigmoid", [False, True])  # with it, no candidate would share work
def test_all_kernel_families(is_sigmoid):
    kernels = {
        "linear": js.Linear(),
        "poly": js.Polynomial(0.5, 0, 3),
        "rbf": js.RBF(0.5),
        "sigmoid": js.Sigmoid(0.05),
        "laplacian": js.Laplacian(0.5),
        "anova": js.ANOVA(0.5, 3),
        "chi2": js.ChiSquare(0.5),
        "intersection": js.HistogramIntersection(),
    }
    kernels = {name: k for name, k in kernels.items() if (name == "sigmoid") == is_sigmoid}
    given = [kernel if name in ("rbf", "sigmoid") else name for name, kernel in kernels.items()]
    options = {"cv": 3, "scoring": HINGE, "refit": False}
    ours = js.GridSearchCV(js.SVC(gamma=0.5), {"kernel": given}, **options).fit(X, LABELS)
    theirs = svm.SVC(kernel="precomputed", tol=TOL)
    expected = [
        model_selection.cross_val_score(
            theirs, reference.gram(k, X, X), LABELS, cv=3, scoring=HINGE
        )
        for k in kernels.values()
    ]
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], np.mean(expected, 1), atol=3e-3)
