"""Where sharing work could change a score, the grid search is scikit-learn's own."""

import os
import signal
import warnings

import numpy as np
import pytest
from grid_cases import (
    CLASSES,
    HINGE,
    LABELS,
    TARGET,
    TOL,
    WEIGHT,
    X,
    assert_same_scores,
    weighs_scores,
)
from joblib.externals.loky import get_reusable_executor
from sklearn import config_context, model_selection, svm
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.metrics.pairwise import rbf_kernel, sigmoid_kernel
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler, scale

import jaxsvm as js
from jaxsvm._sklearn import grid_run, grid_sharing
from jaxsvm._sklearn.grid_tables import Inputs, Split


class Cautious(js.SVC):
    def predict(self, X):
        return self.classes_[(self.decision_function(X) > 1).astype(int)]


class Shrunk(js.SVR):
    def fit(self, X, y):
        return super().fit(X, y / 2)


class Blinkered(Pipeline):
    def fit(self, X, y):
        return super().fit(X[:30], y[:30])


class Stateless(BaseEstimator):
    def fit(self, X, y):
        return self

    def transform(self, X):
        return X**2


def recorder():
    class Recorder(pytest.importorskip("sklearn.callback").FitCallback):
        def __init__(self):
            self.tasks = []

        def on_fit_task_begin(self, estimator, context):
            self.tasks.append(context.task_name)

    return Recorder()


@pytest.fixture
def shared(monkeypatch):
    """A list that is not empty once a search has shared work."""
    calls, run = [], grid_run.solve_groups
    monkeypatch.setattr(grid_run, "solve_groups", lambda *args: calls.append(1) or run(*args))
    return calls


def compare(estimator, grid, y=LABELS, X=X, fit=None, **options):
    options = {"cv": 3} | options
    ours, theirs = (
        search(estimator, grid, **options).fit(X, y, **fit or {})
        for search in (js.GridSearchCV, model_selection.GridSearchCV)
    )
    assert_same_scores(ours, theirs)
    return ours, theirs


SVC, SVR, C = js.SVC(tol=TOL), js.SVR(tol=TOL), {"C": [0.3, 30]}
STEP_C, INNER_C = {"svc__C": [0.3, 30]}, {"estimator__C": [0.3, 30]}
SCALED = make_pipeline(StandardScaler(), SVC)
# Each has whether it shares work, the estimator, the grid and y.
MODELS = {
    "svc": (True, SVC, C | {"class_weight": ["balanced"]}, LABELS),
    "svr": (True, SVR, C, TARGET),
    "pipeline": (True, SCALED, STEP_C | {"standardscaler": ["passthrough", None]}, LABELS),
    "stateless step": (True, make_pipeline(SelectKBest(k=3), Stateless(), SVC), STEP_C, LABELS),
    "own predict": (False, Cautious(), C, LABELS),
    "own fit": (False, Shrunk(), C, TARGET),
    "own pipeline": (False, Blinkered([("svc", SVC)]), STEP_C, LABELS),
    "nested pipeline": (False, make_pipeline(SCALED), {"pipeline__svc__C": [1, 9]}, LABELS),
    "swapped step": (False, SCALED, {"svc": [SVC, Cautious(), LogisticRegression()]}, LABELS),
    "calibrated": (False, CalibratedClassifierCV(SVC, cv=2), INNER_C, LABELS),
    "one versus rest": (False, OneVsRestClassifier(SVC), INNER_C, CLASSES),
    "outputs": (False, MultiOutputRegressor(SVR), INNER_C, np.c_[TARGET, TARGET**2]),
    "target": (
        False,
        TransformedTargetRegressor(SVR, transformer=StandardScaler()),
        {"regressor__C": [0.3, 30]},
        TARGET,
    ),
    "foreign": (False, svm.SVC(), C, LABELS),
    "step limit": (False, SVC, C | {"max_iter": [10_000]}, LABELS),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(MODELS)))
def test_any_estimator_gets_scikit_learns_scores(seed, name, shared):
    shares, estimator, grid, y = MODELS[name]
    random = np.random.default_rng(seed)
    rows, splitter = random.permutation(len(y)), [KFold, ShuffleSplit][random.integers(2)]
    cv = splitter(3, random_state=seed, **{"shuffle": True} if splitter is KFold else {})
    metrics = ["r2", "neg_max_error"] if y.dtype == float else ["accuracy", "f1_macro"]
    scoring = {"own": None, "named": metrics[random.integers(2)]}
    options = {"scoring": scoring, "refit": "own", "return_train_score": random.random() < 0.5}
    ours, theirs = compare(estimator, grid, y[rows], X[rows], cv=cv, **options)
    assert bool(shared) == shares
    assert ours.best_index_ == theirs.best_index_
    assert type(ours.best_estimator_) is type(estimator)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y), abs=1e-4)
    assert set(ours.cv_results_["status"]) == {"converged"}


@pytest.fixture
def imblearn():
    """It lags behind scikit-learn's releases, so CI also runs these tests at the oldest one."""
    return pytest.importorskip("imblearn", exc_type=ImportError)


def test_a_sampler_that_adds_rows(imblearn, shared):
    sampler = imblearn.over_sampling.SMOTE(random_state=0)
    ours, theirs = compare(imblearn.pipeline.make_pipeline(sampler, SVC), STEP_C)
    assert not shared and ours.best_index_ == theirs.best_index_
    assert set(ours.cv_results_["status"]) == {"converged"}


def test_a_sampler_that_only_reorders_the_rows(imblearn):
    rows, y = load_breast_cancer(return_X_y=True)
    chosen = np.concatenate([np.flatnonzero(y == label)[:150] for label in (0, 1)])
    chosen = np.random.default_rng(0).permutation(chosen)
    sampler = imblearn.under_sampling.RandomUnderSampler(random_state=0)
    model = imblearn.pipeline.make_pipeline(sampler, StandardScaler(), js.SVC())
    ours, _ = compare(model, {"svc__C": [0.1, 10]}, y[chosen], rows[chosen])
    assert ours.cv_results_["mean_test_score"].min() > 0.9
    with pytest.raises(ValueError, match="does not accept the sample_weight"):
        ours.fit(rows[chosen], y[chosen], sample_weight=np.arange(300.0))


@pytest.mark.parametrize("value", [1e20, 9.97e36])
def test_a_fill_value_in_a_training_row_or_a_test_row(value, shared):
    rows = X.copy()
    rows[7, 0] = value
    ours, theirs = (
        search(library.SVC(gamma=0.7, tol=TOL), C, cv=3, scoring=HINGE).fit(rows, LABELS)
        for search, library in ((js.GridSearchCV, js), (model_selection.GridSearchCV, svm))
    )
    assert_same_scores(ours, theirs)
    assert shared


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


HALVES, K = [(np.arange(30), np.arange(30, 55))], rbf_kernel(X, gamma=2)
SEARCHES = {
    "a scorer that sees the model": {"scoring": lambda model, X, y: model.support_.max()},
    "a class that training lacks": {
        "y": CLASSES,
        "cv": [(np.flatnonzero(CLASSES != 1), np.flatnonzero(CLASSES != 1))],
        "scoring": HINGE,
    },
    "repeated rows": {"cv": [(np.arange(50) % 30, np.arange(30, 60))]},
    "NaN in an unused row": {"X": changed(X, 59, np.nan), "cv": HALVES},
    "NaN in an unused target": {"estimator": SVR, "y": changed(TARGET, 59, np.nan), "cv": HALVES},
    "an asymmetric matrix": {
        "estimator": js.SVC(kernel="precomputed"),
        "X": changed(K, np.s_[:30, 30:], 0),
        "cv": HALVES,
    },
    "a pipeline with a cache": {
        "estimator": clone(SCALED).set_params(memory="cache"),
        "grid": STEP_C,
    },
}


@pytest.mark.parametrize("name", SEARCHES)
def test_searches_that_cannot_share(name, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compare(**{"estimator": SVC, "grid": C, "refit": False} | SEARCHES[name])
    assert not shared


@pytest.mark.parametrize("kernel", ["sigmoid", "precomputed"])
def test_an_indefinite_kernel_gets_the_scores_of_separate_fits(kernel, shared):
    rows, y = load_iris(return_X_y=True)
    rows = scale(rows) if kernel == "sigmoid" else sigmoid_kernel(scale(rows), coef0=0)
    compare(js.SVC(kernel=kernel, tol=1e-8), {"C": [0.01, 0.1, 0.3, 1]}, y, rows, cv=5, refit=False)
    assert not shared


def can_share(*models, X=X):
    return grid_sharing.can_share(list(models), Inputs(X, LABELS, None, {}), [Split(*HALVES[0])])


class Renamed(js.RBF):
    pass


class Negated(js.RBF):
    def link(self, total):
        return -super().link(total)


class Difference(type(js.RBF() + js.RBF())):
    def combine(self, left, right):
        return left - right


class Dot(js.Kernel):
    def __call__(self, x, z):
        return x @ z


SEMIDEFINITE = [
    *(js.Linear(), js.Polynomial(), js.Polynomial(coef0=1), js.RBF(), js.Laplacian(), js.ANOVA()),
    *(js.ChiSquare(), js.HistogramIntersection(), Renamed(), 2 * js.RBF() * js.ANOVA() + js.RBF()),
]
DOUBTFUL = [
    *(js.Sigmoid(), js.Polynomial(coef0=-1), Dot(), Negated(), Difference(js.RBF(), js.Linear())),
    *(js.RBF() + js.Sigmoid(), js.RBF() * (2 * Dot()), js.RBF() + (lambda x, z: x @ z)),
]


@pytest.mark.parametrize(
    ("kernel", "expected"), [(k, True) for k in SEMIDEFINITE] + [(k, False) for k in DOUBTFUL]
)
def test_only_kernels_that_are_surely_semidefinite_share(kernel, expected):
    assert kernel.is_positive_semidefinite() is expected
    assert can_share(SVC, js.SVC(kernel=kernel)) == expected
    assert can_share(make_pipeline(StandardScaler(), js.SVC(kernel=kernel))) == expected


@pytest.mark.parametrize(
    ("kernel", "coef0", "expected"),
    [
        ("poly", 0, True),
        ("poly", -1, False),
        ("rbf", -1, True),
        ("sigmoid", 1, False),
        (js.Polynomial(), -1, True),  # an object has its own coef0
        (lambda x, z: x @ z, 0, False),
        (rbf_kernel, 0, False),
    ],
)
def test_named_kernels_take_the_estimators_coef0_and_functions_never_share(kernel, coef0, expected):
    assert can_share(js.SVC(kernel=kernel, coef0=coef0)) == expected


# Each has whether it shares work, and the matrix.
MATRICES = {
    "full rank": (True, K),
    "low rank": (True, X @ X.T),
    "low rank in float32": (True, (X @ X.T).astype(np.float32)),
    "small": (True, 1e-30 * X @ X.T),
    "a row of zeros": (True, changed(X, 3, 0) @ changed(X, 3, 0).T),
    "integers": (True, np.outer(CLASSES, CLASSES)),
    "slightly indefinite": (False, X @ X.T - 1e-3 * np.eye(60)),
    "small and indefinite": (False, 1e-30 * (K - 0.5 * np.eye(60))),
    "indefinite beside a large entry": (False, changed(K - 0.5 * np.eye(60), (0, 0), 1e12)),
    "a diagonal of zeros": (False, 1e200 * (K - np.diag(K.diagonal()))),
}


@pytest.mark.parametrize("name", MATRICES)
def test_a_precomputed_matrix_is_factorised_once_and_left_alone(name, monkeypatch):
    expected, matrix = MATRICES[name]
    given, calls, factorise = np.array(matrix, order="F"), [], grid_sharing.lapack.dpotrf
    monkeypatch.setattr(
        grid_sharing.lapack, "dpotrf", lambda *a, **k: calls.append(1) or factorise(*a, **k)
    )
    models = js.SVC(kernel="precomputed"), js.NuSVC(kernel=js.Precomputed())
    assert can_share(*models, X=given) == expected
    assert len(calls) == 1 and np.array_equal(given, matrix)


@pytest.mark.filterwarnings("ignore")
def test_held_out_rows_that_the_kernel_refuses():
    steps = FunctionTransformer(lambda X: X - 0.1 * (len(X) < 30)), js.SVC()
    grid = {"svc__kernel": ["rbf", "chi2"]}
    ours, _ = compare(make_pipeline(*steps), grid, refit=False)
    assert list(np.isnan(ours.cv_results_["mean_test_score"])) == [False, True]


def test_a_metric_that_fails_leaves_the_others(shared):
    scoring = {"right": "accuracy", "loss": "roc_auc"}  # it is for two classes
    with pytest.warns(UserWarning, match="Scoring failed"):
        ours, _ = compare(SVC, C, CLASSES, scoring=scoring, refit="right", error_score=-7)
    assert shared and list(ours.cv_results_["mean_test_loss"]) == [-7, -7]


def test_a_regressor_has_no_decision_function_to_score():
    def total(y, values):
        return values.sum()

    scoring = make_scorer(total, response_method="decision_function")
    with pytest.raises(ValueError, match="none of the following attributes: decision_function"):
        js.GridSearchCV(SVR, C, cv=3, scoring=scoring).fit(X, TARGET)


def test_one_class_models_flag_the_same_training_rows(shared):
    options = {"scoring": "accuracy", "return_train_score": True}
    compare(js.OneClassSVM(tol=TOL), {"nu": [0.2, 0.5]}, np.ones(60), **options)
    assert shared


def test_the_splitter_is_asked_once():
    splits = list(KFold(3).split(X))
    generator = (split for split in splits)
    ours = js.GridSearchCV(svm.SVC(), C, cv=generator).fit(X, LABELS)
    assert_same_scores(ours, model_selection.GridSearchCV(svm.SVC(), C, cv=splits).fit(X, LABELS))
    assert ours.cv is generator


@pytest.mark.parametrize("to_scorer", [False, True])
def test_metadata_routing(to_scorer):
    with config_context(enable_metadata_routing=True):
        model = js.SVC().set_fit_request(sample_weight=not to_scorer)
        scoring = make_scorer(accuracy_score).set_score_request(sample_weight=to_scorer)
        compare(model, C, fit={"sample_weight": WEIGHT**3}, scoring=scoring)


@weighs_scores
def test_sample_weight_goes_to_the_last_step_and_the_scorers_either_way(shared):
    def hinge(model, X, y, sample_weight):
        return HINGE(model, X, y, sample_weight=sample_weight)

    def search(scoring):
        unfitted = js.GridSearchCV(SCALED, STEP_C, cv=3, scoring=scoring)
        return unfitted.fit(X, LABELS, sample_weight=WEIGHT)

    separate = search(hinge)
    assert not shared
    assert_same_scores(separate, search(HINGE))


@pytest.mark.skipif(not hasattr(Pipeline, "set_callbacks"), reason="scikit-learn is too old")
@pytest.mark.parametrize("is_on_search", [True, False])
def test_callbacks_are_called(is_on_search):
    recorders = recorder(), recorder()
    for kind, callback in zip(
        (js.GridSearchCV, model_selection.GridSearchCV), recorders, strict=True
    ):
        search = kind(clone(SCALED), STEP_C, cv=2)
        (search if is_on_search else search.estimator).set_callbacks(callback)
        search.fit(X, LABELS).fit(X, LABELS)
    assert recorders[0].tasks == recorders[1].tasks != []


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_precision_limit_has_its_own_status(is_wrapped, shared):
    model, name = (OneVsRestClassifier(SVC), "estimator__tol") if is_wrapped else (SVC, "tol")
    with pytest.warns(ConvergenceWarning, match="1 of 2 candidates did not converge") as caught:
        results = js.GridSearchCV(model, {name: [1e-20, TOL]}, cv=2).fit(X, LABELS).cv_results_
    assert len(caught) == 1 and bool(shared) != is_wrapped
    assert list(results["status"]) == ["precision_limit", "converged"]
    assert list(results["message"]) == [js.Status.PRECISION_LIMIT.message, ""]
    assert list(results["rank_test_score"]) == [2, 1]


def test_statuses_come_back_from_worker_processes():
    text, parent = js.Status.MAX_ITER.message, os.getpid()

    class Hasty(BaseEstimator):  # unlike an SVM, it gives the workers nothing to compile
        def __init__(self, steps=1):
            self.steps = steps

        def fit(self, X, y):
            if 1 / self.steps == 1:
                warnings.warn(text, ConvergenceWarning, stacklevel=1)
            return self

        def score(self, X, y):
            return float(os.getpid() != parent)

    search = js.GridSearchCV(Hasty(), {"steps": [1, 0, 2]}, cv=2)
    for n_jobs in (None, 2):
        with pytest.warns(Warning):
            results = search.set_params(n_jobs=n_jobs).fit(X, LABELS).cv_results_
        assert list(results["status"]) == ["max_iter", "failed", "converged"]
        assert results["message"][1] == "ZeroDivisionError: division by zero"
        assert search.best_score_ == bool(n_jobs)
    get_reusable_executor().shutdown()


def test_a_search_in_which_nothing_converges_is_an_error():
    with pytest.raises(ValueError, match="All the 1 candidates failed or did not converge"):
        js.GridSearchCV(SVC, {"max_iter": [2]}, cv=2).fit(X, LABELS)


def test_ctrl_c_in_this_process_keeps_the_earlier_fit():
    search = js.GridSearchCV(svm.SVC(), C, cv=3).fit(X, LABELS)
    search.set_params(cv=2, scoring=lambda *_: signal.raise_signal(signal.SIGINT))
    before = dict(vars(search))
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, LABELS)
    assert vars(search) == before
