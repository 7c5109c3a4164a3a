"""Candidates that fail, and arguments that are wrong."""

import jax.numpy as jnp
import numpy as np
import pytest
from grid_cases import LABELS, WEIGHT, X, weighs_scores
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.metrics import make_scorer
from sklearn.pipeline import make_pipeline

import jaxsvm as js


def search(grid, estimator=None, **options):
    return js.GridSearchCV(
        js.SVC() if estimator is None else estimator, grid, **{"cv": 3} | options
    )


class Unsummed(js.Kernel):
    def __call__(self, x, z):
        return jnp.exp(x * z)


def test_invalid_candidates_are_reported_and_leave_the_others_alone():
    alone = search({"C": [1e-3, 1e3]}).fit(X, LABELS).cv_results_["mean_test_score"]
    grid = [
        {"C": [1e-3, -1, 1e3]},
        {"kernel": ["cubic", js.RBF(-1), js.RBF(np.ones(3))]},
        {"kernel": [js.Polynomial()], "kernel__degree": [-1]},
    ]
    with pytest.warns(FitFailedWarning, match="5 of 7 candidates failed"):
        fitted = search(grid, error_score=2.0).fit(X, LABELS)
    results = fitted.cv_results_
    assert list(results["mean_test_score"]) == [alone[0], 2, alone[1], 2, 2, 2, 2]
    assert list(results["status"] == "converged") == [1, 0, 1, 0, 0, 0, 0]
    assert list(results["rank_test_score"]) == [2, 3, 1, 3, 3, 3, 3]
    assert fitted.best_params_ == {"C": 1e3}
    causes = ["", "'C'", "", "'kernel'", "negative", "4 features", "degree"]
    assert all(cause in text for cause, text in zip(causes, results["message"], strict=True))


@pytest.mark.filterwarnings("ignore:One or more")
def test_a_faulty_kernel_of_the_users_fails_only_its_candidate():
    with pytest.warns(FitFailedWarning, match="3 fits failed"):
        results = search({"kernel": ["rbf", Unsummed()]}).fit(X, LABELS).cv_results_
    assert list(results["status"]) == ["converged", "failed"]
    assert "one number" in results["message"][1]


def test_an_unknown_parameter_is_an_error_only_in_scikit_learns_search():
    grid = [{"C": [1]}, {"nu": [0.1]}]
    with pytest.warns(FitFailedWarning, match="1 of 2"):
        assert list(search(grid).fit(X, LABELS).cv_results_["status"]) == ["converged", "failed"]
    with pytest.raises(ValueError, match="Invalid parameter 'nu'"):
        search(grid, js.SVC(max_iter=9999)).fit(X, LABELS)


def test_an_infeasible_nu_names_the_largest_that_is_feasible():
    cv = [(np.arange(40), np.arange(40, 60))]
    with pytest.warns(FitFailedWarning, match="largest feasible nu"):
        results = search({"nu": [0.99, 0.4]}, js.NuSVC(), cv=cv).fit(X, LABELS).cv_results_
    assert list(results["status"]) == ["failed", "converged"]
    assert np.isnan(results["mean_test_score"][0])


def test_an_unconverged_candidate_never_wins():
    def fewest_steps(model, X, y):
        return -model.n_iter_[0]

    with pytest.warns(ConvergenceWarning, match="1 of 2 candidates did not converge"):
        fitted = search({"max_iter": [2, -1]}, scoring=fewest_steps).fit(X, LABELS)
    results = fitted.cv_results_
    assert results["mean_test_score"][0] > results["mean_test_score"][1]
    assert list(results["status"]) == ["max_iter", "converged"]
    assert fitted.best_params_ == {"max_iter": -1}
    with pytest.warns(ConvergenceWarning), pytest.raises(ValueError, match="refit chose.*max_iter"):
        search({"max_iter": [2, -1]}, refit=lambda results: 0).fit(X, LABELS)


def test_a_failing_step_or_metric_fails_only_its_candidates():
    picky = make_scorer(lambda y, guess: 1 / (len(set(guess)) - 1))
    grid = {"pca__n_components": [4, 9], "svc__C": [1e-6, 100]}
    with pytest.warns(FitFailedWarning, match="3 of 4"):
        fitted = search(grid, make_pipeline(PCA(), js.SVC()), scoring=picky).fit(X, LABELS)
    assert fitted.best_params_ == {"pca__n_components": 4, "svc__C": 100}


@pytest.mark.filterwarnings("ignore:Scoring failed", "ignore:One or more")
def test_so_does_a_failing_step_or_scorer_in_scikit_learns_search():
    def picky(model, X, y):
        return 1 / (model[-1].C - 1)

    grid = {"pca__n_components": [2, 9], "svc__C": [1, 2]}
    with pytest.warns(FitFailedWarning, match="6 fits failed"):
        fitted = search(grid, make_pipeline(PCA(), js.SVC()), scoring=picky).fit(X, LABELS)
    assert list(fitted.cv_results_["rank_test_score"]) == [2, 1, 3, 3]
    assert fitted.cv_results_["message"][2].startswith("ValueError: n_components=9")


def test_error_score_raise_keeps_the_earlier_fit():
    fitted = search({"C": [1]}, error_score="raise").fit(X, LABELS)
    with pytest.raises(ValueError, match="negative"):
        fitted.set_params(param_grid={"kernel": ["rbf", js.RBF(-1)]}).fit(X, LABELS)
    assert fitted.best_params_ == {"C": 1}


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        (make_scorer(lambda y_true, y_pred: 0), "takes no sample_weight"),
        (lambda model, X, y: 0, "does not support sample_weight"),
    ],
)
@weighs_scores
def test_a_scorer_without_weights_is_pointed_out(scoring, message):
    with pytest.warns(UserWarning, match=message):
        search({}, scoring=scoring, refit=False).fit(X, LABELS, sample_weight=WEIGHT)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, {"X": np.where(X > 0.99, np.nan, X)}, "X contains NaN"),
        ({}, {"X": X[:50]}, "inconsistent numbers"),
        ({}, {"y": np.zeros(60)}, "only one class"),
        ({}, {"y": None}, "requires y"),
        ({}, {"sample_weight": -WEIGHT}, "sample_weight"),
        ({}, {"sample_weight": WEIGHT[1:]}, "sample_weight"),
        ({}, {"weights": WEIGHT}, "unexpected keyword argument 'weights'"),
        ({"param_grid": {"cost": [1]}}, {}, "Invalid parameter 'cost'"),
        ({"param_grid": {"C": 1}}, {}, "list"),
        ({"param_grid": []}, {}, "not empty"),
        ({"param_grid": {"C": [0, -1]}}, {}, "All the 2 candidates failed"),
        ({"cv": []}, {}, "at least one split"),
        ({"scoring": "bestness"}, {}, "scoring"),
        ({"scoring": ["accuracy", "roc_auc"]}, {}, "refit must be one of"),
        ({"refit": lambda results: 7}, {}, "index of a candidate"),
        ({"error_score": "ignore"}, {}, "error_score"),
        ({"n_jobs": 0}, {}, "n_jobs"),
        ({"devices": "gpu"}, {}, "devices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(options, given, message):
    unfitted = search({"C": [1]}).set_params(**options)
    with pytest.raises((ValueError, TypeError), match=message):
        unfitted.fit(**{"X": X, "y": LABELS} | given)
    assert not hasattr(unfitted, "cv_results_")
