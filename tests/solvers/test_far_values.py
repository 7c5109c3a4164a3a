"""Fill values, far outliers and columns of wildly different scales, against float64 NumPy."""

import jax
import numpy as np
import pytest
import reference
import sklearn.model_selection
import sklearn.svm
from scipy import sparse
from small_problems import PARAMETERS, N, class_name, fit, problem

import jaxsvm as js

DISTANCE_KERNELS = [js.RBF(0.7), js.Laplacian(0.7), js.ANOVA(0.7, 2), js.ChiSquare(0.7)]
FILLS = [1e20, 9.97e36]
KERNEL = js.RBF(0.7)


def spoiled(X, rng):
    """X with fill values, far outliers, a far cluster or a huge column, all exact in float32."""
    X, far = X.copy(), float(np.float32(10 ** rng.uniform(3, 37)))
    rows, column = rng.permutation(len(X)), rng.integers(X.shape[1])
    match rng.integers(4):
        case 0:
            X[rows[: rng.choice([1, 3, len(X) // 2, len(X) - 5])], column] = far
        case 1:
            X[rows[:3]] *= far / 4
        case 2:
            X[rows[: len(X) // 2]] += 2.0 ** rng.integers(5, 13)
        case 3:
            X[:, column] = np.round(X[:, column]) * far / 4
    return X.astype(np.float32).astype(float)


def filled(fill):
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(X[:, 0] > 0, 1, -1)
    X[7, 0] = fill
    return X, y


def libsvm(X, **settings):
    """LIBSVM expands distances, so it gets the matrix."""
    return sklearn.svm.SVC(kernel="precomputed", **settings), reference.gram(KERNEL, X)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("kernel", DISTANCE_KERNELS, ids=class_name)
def test_gram(kernel, form, x64):
    columns = np.array([[0.0], [1.0], [1e20]])
    np.testing.assert_allclose(js.gram(kernel, form(columns)), reference.gram(kernel, columns))
    for seed in range(20):
        X = spoiled(problem(seed=seed)[0], np.random.default_rng(seed))
        np.testing.assert_allclose(js.gram(kernel, form(X)), reference.gram(kernel, X), atol=1e-7)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [*((name, KERNEL) for name in PARAMETERS), *(("svc", k) for k in DISTANCE_KERNELS[1:])],
    ids=lambda value: value if isinstance(value, str) else class_name(value),
)
def test_fits_and_predictions_meet_the_contract(name, kernel):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, y = problem(name, seed)
        X, weight = spoiled(X, rng), rng.choice([0, 1, 2], N, p=[0.2, 0.6, 0.2])
        model = fit(name, kernel, X, y, sample_weight=weight)
        assert model.info.converged, (seed, model)
        coef = model.exact_coef
        reference.assert_optimal(name, kernel, X, y, coef, weight=weight, **PARAMETERS[name])
        expected = reference.expansion(kernel, X, coef) + reference.float64(model.exact_intercept)
        np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4, rtol=1e-6)


@pytest.mark.parametrize("kernel", [KERNEL, js.Linear(), js.Polynomial(1, 1, 2)], ids=class_name)
def test_a_fill_value_in_a_row_of_no_weight_changes_nothing(kernel):
    X, y = problem()
    weight, tight = np.arange(N) > 0, js.SMO(tol=1e-7)
    expected = js.fit_svc(kernel, X[1:], y[1:], solver=tight).decision_function(X[1:])
    for X[0, 0] in FILLS:
        model = js.fit_svc(kernel, X, y, sample_weight=weight, solver=tight)
        np.testing.assert_allclose(model.decision_function(X[1:]), expected, atol=1e-4)


@pytest.mark.parametrize("fill", [*FILLS, -1e300])
def test_an_estimator_gives_libsvms_model(fill):
    X, y = filled(fill)
    with np.errstate(over="ignore"):
        theirs, K = libsvm(X, tol=1e-6)
    ours, expected = js.SVC(gamma=0.7).fit(X, y), theirs.fit(K, y).decision_function(K)
    np.testing.assert_allclose(ours.decision_function(X), expected, atol=3e-3)
    many = np.tile(X, (8, 1))  # enough for float32 to screen them
    np.testing.assert_array_equal(ours.predict(many), np.sign(ours.decision_function(many)))


@pytest.mark.parametrize("fill", FILLS)
def test_a_search_gives_libsvms_scores(fill):
    X, y = filled(fill)
    (theirs, K), grid = libsvm(X), {"C": [0.1, 10]}
    ours = js.GridSearchCV(js.SVC(gamma=0.7), grid).fit(X, y)
    expected = sklearn.model_selection.GridSearchCV(theirs, grid).fit(K, y)
    np.testing.assert_allclose(*(s.cv_results_["mean_test_score"] for s in (ours, expected)))


def test_a_gradient_is_that_of_a_row_which_is_merely_far(x64):
    X, y = problem()

    def slopes(far, weight):
        X[0, 0] = far

        def loss(gamma, rows):
            weights = np.where(np.arange(N) == 0, weight, 1.0)
            solver = js.SMO(tol=1e-9)
            model = js.fit_svc(js.RBF(gamma), rows, y, 3.0, sample_weight=weights, solver=solver)
            return (model.decision_function(rows) ** 2).sum()

        return np.append(*jax.grad(loss, (0, 1))(np.array([0.7, 0.5]), X.copy()))

    for weight in (0.0, 1.0):
        expected = slopes(20.0, weight)
        assert np.abs(expected[:2]).min() > 0.01
        for fill in FILLS:
            np.testing.assert_allclose(slopes(fill, weight), expected, rtol=1e-5, atol=1e-6)
