"""`probability=True`, against scikit-learn, SciPy and what a probability must do."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn import datasets, model_selection, svm
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm as js
from jaxsvm._fit import pair_folds
from jaxsvm._fit.results import Solved
from jaxsvm._sklearn import calibration, grid_run
from jaxsvm._sklearn.probabilities import class_probabilities
from jaxsvm._solvers import folds

pytestmark = pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")


def problem(k, n=120, **settings):
    """Training rows and labels, and a thousand more."""
    X, y = datasets.make_classification(
        n + 1000, 5, n_informative=4, n_redundant=0, n_classes=k, random_state=0, **settings
    )
    return X[:n], y[:n], X[n:], y[n:]


def platt(f, is_first, weight):
    firsts, seconds = weight @ is_first, weight @ ~is_first
    target = np.where(is_first, (firsts + 1) / (firsts + 2), 1 / (seconds + 2))

    def loss(ab):
        z = ab[0] * f + ab[1]
        return weight @ (np.logaddexp(0, -z) + target * z)

    return minimize(loss, [0, 0], bounds=[(None, 0), (None, None)], tol=1e-14).x


@pytest.mark.parametrize("k", [2, 3])
def test_sigmoids_are_platts_on_libsvms_held_out_values(k):
    X, y, _, _ = problem(k)
    weight, settings = 1.0 + np.arange(120) % 3, {"gamma": 0.3, "tol": 1e-8}
    settings |= {"class_weight": {0: 2}, "decision_function_shape": "ovo"}
    ours = js.SVC(probability=True, **settings).fit(X, y, weight)
    fold_of = calibration.deal(y, 5, np.random.RandomState(0))
    values = np.zeros((120, len(ours.probA_)))
    for test in (fold_of == number for number in range(5)):
        factor = np.bincount(y, weight) / np.bincount(y[~test], weight[~test])
        model = svm.SVC(**settings).fit(X[~test], y[~test], (weight * factor[y])[~test])
        values[test] = model.decision_function(X[test]).reshape(test.sum(), -1)
    for pair, (first, second) in enumerate(np.transpose(np.triu_indices(k, 1))):
        rows, f = (y == first) | (y == second), values[:, pair] * (-1 if k == 2 else 1)
        expected = platt(f[rows], y[rows] == first, weight[rows])
        assert_allclose([ours.probA_[pair], ours.probB_[pair]], expected, atol=1e-4)


def test_coupling_recovers_consistent_probabilities():
    p = np.random.default_rng(0).dirichlet(np.full(5, 3), 50)
    first, second = np.triu_indices(5, 1)
    found = class_probabilities(np.log(p[:, first] / p[:, second]), -np.ones(10), np.zeros(10), 5)
    assert_allclose(found, p, atol=3e-3)


@pytest.mark.parametrize(
    ("name", "k", "settings"),
    [("SVC", 2, {}), ("SVC", 4, {}), ("NuSVC", 3, {}), ("SVC", 2, {"class_weight": "balanced"})],
)
def test_the_model_is_the_same_and_the_loss_is_scikit_learns(name, k, settings):
    X, y, Z, truth = problem(k, 600, weights=[0.85] if settings else None)
    ours, theirs = (
        getattr(library, name)(probability=True, random_state=0, **settings).fit(X, y)
        for library in (js, svm)
    )
    plain = getattr(js, name)(**settings).fit(X, y)
    assert_array_equal(ours.decision_function(Z), plain.decision_function(Z))
    assert_array_equal(ours.predict(Z), plain.predict(Z))
    assert_allclose(ours.predict_proba(Z).sum(axis=1), 1)
    assert_allclose(np.exp(ours.predict_log_proba(Z)), ours.predict_proba(Z))
    assert log_loss(truth, ours.predict_proba(Z)) < 1.02 * log_loss(truth, theirs.predict_proba(Z))


@pytest.mark.parametrize("seed", range(24))
def test_probabilities_never_fall_on_noise_or_a_handful_of_rows(seed):
    random = np.random.default_rng(seed)
    n, k = [2, 3, 4, 7, 12, 60][seed % 6], 2 + (seed % 6 > 2) * (seed % 4 // 2)
    X, y = random.normal(size=(n, 2)) * (seed != 5), np.r_[:k, random.integers(k, size=n - k)]
    nu = 2 * np.bincount(y).min() / (np.bincount(y).min() + np.bincount(y).max())  # the largest
    model = js.NuSVC(nu=nu) if seed >= 18 else js.SVC(C=10.0 ** (seed // 6 * 3 - 3))
    model.set_params(probability=True).fit(X, y)
    Z = 2 * random.normal(size=(200, 2))
    p = model.predict_proba(Z)
    assert (model.probA_ <= 0).all() and (p > 0).all() and np.allclose(p.sum(axis=1), 1)
    if k == 2:
        assert (np.diff(p[np.argsort(model.decision_function(Z)), 1]) >= 0).all()


@pytest.mark.parametrize("y", [[0, 1], [0, 0, 0, 1], [0, 0, 1, 1], [0, 0, 1, 1, 2, 2]])
def test_a_handful_of_separate_rows_are_likeliest_in_their_own_class(y):
    X = np.c_[3.0 * np.array(y) + 0.1 * np.arange(len(y))]
    assert js.SVC(C=10, probability=True).fit(X, y).predict_proba(X).argmax(axis=1).tolist() == y


def test_rows_of_no_weight_are_as_good_as_absent():
    X, y, Z, _ = problem(4)
    is_kept, model = (np.arange(120) % 7 > 0) & (y != 1), js.SVC(probability=True, tol=1e-8)
    expected = model.fit(X[is_kept], y[is_kept]).predict_proba(Z)
    sigmoids = model.probA_, model.probB_
    found = model.fit(X, y, is_kept).predict_proba(Z)
    assert_allclose([model.probA_[[1, 2, 5]], model.probB_[[1, 2, 5]]], sigmoids, atol=1e-5)
    assert_allclose(found[:, [0, 2, 3]], expected, atol=0.02)
    assert found[:, 1].max() < 0.02


def test_weights_count_as_frequencies_whatever_their_sum():
    X, y = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) % 2
    weight = np.where(y, 3.0, 1.0)
    for scale in (1, 1 / weight.sum()):
        model = js.SVC(C=1 / scale, probability=True).fit(X, y, scale * weight)
        assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.75, abs=0.02)


def test_few_distinct_rows_that_repeat_give_their_frequencies():
    X = np.repeat([[0.0], [1.0]], 1100, axis=0)  # enough for the copies to be merged
    y = np.r_[np.arange(1100) % 10 < 1, np.arange(1100) % 10 < 7]
    found = js.SVC(probability=True).fit(X, y).predict_proba([[0.0], [1.0]])
    assert_allclose(found[:, 1], [0.1, 0.7], atol=0.01)


@pytest.mark.parametrize("k", [2, 3])
def test_every_form_of_input_and_solver_gives_the_same(k):
    X, y, Z, _ = problem(k)

    def probabilities(X=X, Z=Z, **settings):
        model = js.SVC(probability=True, gamma=0.2, tol=1e-7, **settings)
        return model.fit(X, y).predict_proba(Z)

    def wide(X):
        return sp.hstack([sp.csr_array(X), sp.csr_array((len(X), 10**5))], "csr")

    for found in (
        probabilities(wide(X), wide(Z)),
        probabilities(rbf_kernel(X), rbf_kernel(Z, X), kernel="precomputed"),
        probabilities(kernel=rbf_kernel),
        probabilities(solver="projected_gradient"),
        probabilities(cache_size=0.01),
    ):
        assert_allclose(found, probabilities(), atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "form", "is_proven"),
    [
        (js.SVC(class_weight={1: 3}), np.asarray, True),
        (js.SVC(kernel="linear", C=0.1), sp.csr_array, True),
        (js.NuSVC(nu=0.6), np.asarray, True),
        (js.SVC(tol=1e-8), np.asarray, False),
        (js.SVC(C=np.inf, gamma=2), np.asarray, None),
        (js.SVC(gamma=0.2), lambda X: np.r_[X[:1], [[1e20] * 5], X[2:]], False),
        (js.SVC(max_iter=5), np.asarray, False),
    ],
)
def test_a_pairs_folds_give_together_what_they_give_alone(
    model, form, is_proven, monkeypatch, on_cpu
):
    X, y, _, _ = problem(3)
    weight, from_one_block, proofs = np.arange(120) % 4, folds._from_one_block, []

    def fitted():
        model.set_params(probability=True).fit(form(X), y, weight)
        return np.r_[model.probA_, model.probB_], model.fit_status_

    def noted(*arguments):
        result = from_one_block(*arguments)
        proofs.extend(result[1])
        return result

    expected, status = fitted()
    monkeypatch.setattr(folds, "_from_one_block", noted)
    for limit in ("_FEWEST_PAIRS", "_FEWEST_ROWS"):
        monkeypatch.setattr(pair_folds, limit, 1)
    found, found_status = fitted()
    assert len(proofs) == 15 and is_proven in (None, all(proofs)) and found_status == status
    assert np.isfinite(found).all()
    if not status:
        assert_allclose(found, expected, atol=10 * model.tol + 1e-5)


def test_fits_repeat_unless_the_seed_changes():
    X, y, _, _ = problem(3)
    model = js.SVC(probability=True, tol=1e-8)
    first = model.fit(X, y).probA_
    assert_array_equal(model.fit(X, y).probA_, first)
    assert_allclose(model.set_params(warm_start=True).fit(X, y).probA_, first, atol=1e-5)
    assert abs(model.set_params(random_state=1).fit(X, y).probA_ - first).max() > 0.01
    with pytest.raises(ValueError, match="cannot be used to seed"):
        model.set_params(random_state="one").fit(X, y)


def test_the_methods_follow_the_parameter_and_the_last_fit():
    X, y, _, _ = problem(2)
    for model in (js.SVC(), js.SVC(**svm.SVC().get_params()), js.NuSVC(probability=False)):
        assert not hasattr(model, "predict_proba") and not hasattr(model, "probA_")
        assert not hasattr(model.fit(X, y), "predict_log_proba") and not model.probA_.size
    with pytest.raises(NotFittedError, match="fitted with probability=False"):
        model.set_params(probability=True).predict_proba(X)
    assert model.fit(X, y).probB_.shape == (1,)
    assert not model.set_params(probability=False).fit(X, y).probB_.size
    with pytest.raises(ValueError, match="'probability' parameter .* True or False"):
        js.SVC(probability="yes").fit(X, y)
    with pytest.warns(ConvergenceWarning):
        assert js.SVC(probability=True, max_iter=3).fit(X, y).predict_proba(X).min() > 0


def test_a_fold_without_a_model_is_left_out(monkeypatch):
    X, y, Z, truth = problem(2)
    expected, finish, calls = js.NuSVC(probability=True).fit(X, y), Solved.finish, []

    def without_a_margin(solved):
        calls.append(1)  # the first is the whole fit
        status = js.Status.NO_MARGIN if len(calls) == 2 else solved.solution.status
        return finish(solved._replace(solution=solved.solution._replace(status=np.int32(status))))

    monkeypatch.setattr(Solved, "finish", without_a_margin)
    found = js.NuSVC(probability=True).fit(X, y)
    assert found.probA_ != expected.probA_
    assert log_loss(truth, found.predict_proba(Z)) < 1.1 * log_loss(
        truth, expected.predict_proba(Z)
    )


def test_searches_and_ensembles():
    X, y, Z, truth = problem(3)
    model, grid = js.SVC(probability=True), {"C": [0.1, 10]}
    ours, theirs = (
        search(model, grid, scoring="neg_log_loss", cv=2).fit(X, y)
        for search in (js.GridSearchCV, model_selection.GridSearchCV)
    )
    assert_array_equal(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    members = [("c", model), ("nu", js.NuSVC(probability=True))]
    for each in (
        ours,
        js.GridSearchCV(model, grid, cv=2).fit(X, y),
        js.GradientSearchCV(model, cv=2, steps=1).fit(X, y),
        VotingClassifier(members, voting="soft").fit(X, y),
        StackingClassifier(members, cv=2, stack_method="predict_proba").fit(X, y),
    ):
        assert log_loss(truth, each.predict_proba(Z)) < 0.9 * np.log(3)


@pytest.mark.parametrize("scoring", ["neg_log_loss", ["accuracy", "roc_auc_ovr"]])
def test_a_search_that_needs_probabilities_asks_before_it_fits(scoring, monkeypatch):
    X, y, _, _ = problem(2)
    model = make_pipeline(StandardScaler(), js.SVC())
    search = js.GridSearchCV(
        model, {"svc__probability": [True]}, scoring=scoring, refit=False, cv=2
    )
    assert search.fit(X, y).cv_results_["status"] == ["converged"]
    monkeypatch.delattr(grid_run, "solve_groups")
    monkeypatch.setattr(js.SVC, "fit", None)
    with pytest.raises(ValueError, match="needs probabilities. Give the SVC probability=True"):
        search.set_params(param_grid={"svc__C": [1]}).fit(X, y)
    with pytest.raises(ValueError, match="needs probabilities. Give the SVC probability=True"):
        search.set_params(estimator=OneVsRestClassifier(model), param_grid={}).fit(X, y)
