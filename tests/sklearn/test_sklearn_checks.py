"""scikit-learn's own checks of its estimator conventions."""

import pytest
from sklearn.base import clone
from sklearn.utils import estimator_checks

import jaxsvm as js

ESTIMATORS = [js.SVC(), js.NuSVC(), js.SVR(), js.NuSVR(), js.OneClassSVM()]
EQUIVALENCE = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]


def expected_failures(estimator):
    if getattr(estimator, "probability", False):
        return dict.fromkeys(EQUIVALENCE, "copies of a row may go to several folds")
    checks = [*EQUIVALENCE, "check_class_weight_classifiers"] if type(estimator) is js.NuSVC else []
    return dict.fromkeys(checks, "its weights make nu=0.5 infeasible")


@estimator_checks.parametrize_with_checks(
    [*ESTIMATORS, js.SVC(probability=True)], expected_failed_checks=expected_failures
)
def test_check_estimator(estimator, check):
    if check.func.__name__ in EQUIVALENCE:  # it compares to seven digits
        estimator = clone(estimator).set_params(tol=1e-11)
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("name", EQUIVALENCE)
def test_weights_equal_repeats_at_a_feasible_nu(name):
    getattr(estimator_checks, name)("NuSVC", js.NuSVC(nu=0.3, tol=1e-11))
