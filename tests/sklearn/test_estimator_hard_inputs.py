"""Inputs that break other libraries, through the estimators."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets

import jaxsvm as js

X, y = datasets.make_moons(40, noise=0.3, random_state=0)
LINE, HALVES = np.arange(6.0)[:, None], [0, 0, 0, 1, 1, 1]
FIVE_POINTS = [[1, 2], [2, 1], [4, 5], [5, 4], [6, 6]]
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def assert_solved(name, model, rows, labels, **parameters):
    """A fit of two classes that meets the accuracy contract."""
    coef = np.zeros(len(rows))
    model.fit(rows, labels)
    coef[model.support_] = model.dual_coef_[0]
    assert model.fit_status_ == 0 and np.isfinite(model.decision_function(rows)).all()
    reference.assert_optimal(name, model.kernel_, rows, 2 * labels - 1, coef, **parameters)


def test_iris_with_a_huge_polynomial():
    rows, labels = datasets.load_iris(return_X_y=True)
    model = js.SVC(kernel="poly", degree=7, gamma=4000).fit(rows, labels)
    assert model.fit_status_ == 0 and np.isfinite(model.decision_function(rows)).all()
    assert_array_equal(model.predict(rows), labels)


def test_degree_30_on_many_unscaled_columns():
    rows = np.random.default_rng(0).uniform(0, 1000, (40, 380))
    model = js.SVC(kernel="poly", degree=30, gamma="auto")
    assert_solved("svc", model, rows, y, C=1.0)
    assert_array_equal(model.predict(rows), y)


def test_nu_svc_with_two_rows_that_nearly_coincide():
    rows, labels = np.vstack([X[:5], X[4] + 1e-9]), np.arange(6) % 2
    assert_solved("nu_svc", js.NuSVC(kernel="poly", coef0=10), rows, labels, nu=0.5)


@pytest.mark.parametrize(
    ("kernel", "rows", "labels"),
    [
        ("linear", X, y),
        ("rbf", np.vstack([X, X[0]]), [*y, 1 - y[0]]),
        (js.Sigmoid(0.1), FIVE_POINTS, [0, 0, 1, 1, 1]),
    ],
    ids=["overlap", "contradiction", "indefinite"],
)
def test_a_hard_margin_that_does_not_exist(kernel, rows, labels):
    with pytest.raises(ValueError, match="unbounded.*finite C"):
        js.SVC(C=np.inf, kernel=kernel).fit(rows, labels)


def test_a_hard_margin_on_distinct_rows():
    margins = (2 * y - 1) * js.SVC(C=np.inf, gamma=5).fit(X, y).decision_function(X)
    assert margins.min() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("name", ["SVC", "SVR", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize(
    "rows",
    [np.vstack([X[:20], X[:20]]), np.full_like(X, 0.1), np.c_[X, np.full(40, 7)]],
    ids=["twins", "identical", "constant column"],
)
def test_degenerate_rows_give_a_finite_model(name, rows):
    model = getattr(js, name)().fit(rows, np.arange(40) // 20)
    assert np.isfinite(getattr(model, "decision_function", model.predict)(rows)).all()
    assert 1e-3 < model.kernel_.gamma < 10


@pytest.mark.parametrize(("kernel", "rows"), [("linear", LINE), ("precomputed", LINE @ LINE.T)])
def test_a_zero_weight_does_not_shift_the_support(kernel, rows):
    model = js.SVC(kernel=kernel, C=10).fit(rows, HALVES, [0, 1, 1, 1, 1, 1])
    assert model.support_.tolist() == [2, 3] and model.predict(rows).tolist() == HALVES


def test_a_row_of_no_weight_may_hold_anything_finite():
    rows = np.vstack([X, [1e200, -1e200]])
    model = js.SVC(tol=1e-6).fit(rows, [*y, 0], [*np.ones(40), 0])
    expected = js.SVC(tol=1e-6).fit(X, y).decision_function(X)
    assert_allclose(model.decision_function(X), expected, atol=1e-4)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("absent", range(3))
def test_a_class_of_no_weight_is_never_predicted(absent, class_weight):
    rows, labels = datasets.make_blobs(45, random_state=0)
    kept = labels != absent
    model = js.SVC(class_weight=class_weight, tol=1e-6).fit(rows, labels, kept)
    expected = js.SVC(class_weight=class_weight, tol=1e-6).fit(rows[kept], labels[kept])
    assert model.classes_.tolist() == [0, 1, 2] and model.n_support_[absent] == 0
    assert_array_equal(model.predict(rows), expected.predict(rows))
    assert_array_equal(model.decision_function(rows).argmax(axis=1), expected.predict(rows))


@pytest.mark.parametrize(
    "model",
    [js.SVC(class_weight="balanced"), js.NuSVC(), js.SVR(), js.NuSVR(), js.OneClassSVM()],
    ids=repr,
)
def test_integer_weights_equal_repeated_rows(model):
    repeats = np.arange(40) % 3
    values = getattr(model.set_params(tol=1e-7), "decision_function", model.predict)
    model.fit(X, y, repeats)
    weighted = values(X)
    model.fit(X.repeat(repeats, axis=0), y.repeat(repeats))
    assert_allclose(weighted, values(X), atol=1e-5)


def test_an_infeasible_nu_is_refused_with_the_largest_feasible_one():
    labels = [0] * 9 + [1]
    with pytest.raises(ValueError, match=r"infeasible.*largest feasible nu here is 0\.2\."):
        js.NuSVC(nu=0.5).fit(X[:10], labels)
    assert js.NuSVC(nu=0.2).fit(X[:10], labels).fit_status_ == 0


def test_one_class_with_a_tiny_nu_keeps_nearly_all_rows():
    rows = np.random.default_rng(0).uniform(size=(2000, 4))
    assert (js.OneClassSVM(nu=1e-6).fit_predict(rows) == 1).mean() > 0.95


@pytest.mark.parametrize(("size", "offset"), [(5e4, 2e5), (1e-6, 0)])
def test_regression_is_as_accurate_at_any_scale(size, offset):
    targets = np.sin(2 * X[:, 0])
    expected = js.SVR(tol=1e-7).fit(X, targets).predict(X)
    model = js.SVR(C=size, epsilon=0.1 * size).fit(X, offset + size * targets)
    assert_allclose((model.predict(X) - offset) / size, expected, atol=3e-3)


def test_a_tube_that_holds_every_target_has_no_support():
    model = js.SVR(epsilon=5).fit(X, y)
    assert model.support_vectors_.shape == (0, 2) and model.dual_coef_.shape == (1, 0)
    assert_allclose(model.predict(X), 0.5)


def test_timestamps_keep_their_digits():
    late = X + [1.7e9, 0]
    early = late - [1.7e9, 0]
    values = (
        js.SVC(gamma=1, tol=1e-7).fit(rows, y).decision_function(rows) for rows in (late, early)
    )
    assert_allclose(*values, atol=1e-5)


@pytest.mark.parametrize("kernel", ["chi2", "intersection"])
def test_a_negative_feature_is_named(kernel):
    good, bad = np.abs(X), np.abs(X) * [1, -1]
    with pytest.raises(ValueError, match="Negative.*column 1 of X"):
        js.SVC(kernel=kernel).fit(bad, y)
    good[:10, 0] = 0  # a bin that is empty in both rows adds 0
    model = js.SVC(kernel=kernel).fit(good, y)
    expected = reference.expansion(model.kernel_, model.support_vectors_, model.dual_coef_[0], good)
    assert_allclose(model.decision_function(good), expected + model.intercept_, atol=1e-10)
    with pytest.raises(ValueError, match="Negative.*column 1 of X"):
        model.predict(bad)


def test_the_same_fit_twice_is_bit_identical():
    rows, labels = np.vstack([X, X[:20]]), [*y, *y[:20]]
    first, second = (js.SVC().fit(rows, labels) for _ in range(2))
    for name in ("support_", "dual_coef_", "intercept_"):
        assert_array_equal(getattr(first, name), getattr(second, name))


def spoiled(values, value):
    values = np.array(values, float)
    values[3] = value
    return values


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (js.SVC(), (spoiled(X, np.nan), y), "X contains NaN"),
        (js.OneClassSVM(), (spoiled(X, np.inf),), "X contains infinity"),
        (js.SVC(), (X, spoiled(y, np.nan)), "y contains NaN"),
        (js.SVR(), (X, spoiled(y, np.inf)), "y contains infinity"),
        (js.SVR(), (X, y, spoiled(y, np.nan)), "sample_weight contains NaN"),
        (js.SVC(), (X, y, spoiled(y, -1)), "sample_weight must be.*not negative"),
        (js.SVC(), (X, y, 0 * y), "sample_weight must be.*not all zero"),
        (js.SVC(), (X, y, y[1:]), "sample_weight must have one value for each of the 40"),
        (js.SVC(), (X[:0], y[:0]), "0 sample"),
        (js.SVC(), (X, y[1:]), "inconsistent numbers of samples"),
        (js.SVC(), (X, 0 * y), "y has only one class"),
        (js.SVC(), (X, y, y), "only one class among the rows of positive weight"),
        (js.SVC(), (X, X[:, 0]), "Unknown label type: continuous"),
        (js.SVC(class_weight={0: -1}), (X, y), "class_weight must be finite"),
        (js.SVC(gamma=[1, 2, 3]), (X, y), "one value for each of the 2 features"),
        (js.SVC(kernel=js.RBF(-1)), (X, y), "gamma.*must not be negative"),
        (js.NuSVR(C=np.inf), (X, y), "needs a finite C"),
    ],
)
def test_bad_data_is_named(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "C": [0, -1, np.nan, "1"],
        "nu": [0, 1.5],
        "epsilon": [-1, np.inf],
        "kernel": ["gauss", js.RBF, None],
        "degree": [-1, 2.5],
        "gamma": [-1, np.nan, "big", None, [[1]]],
        "coef0": [np.inf],
        "tol": [0],
        "cache_size": [0],
        "class_weight": ["even", [1, 2]],
        "max_iter": [-2, 1.5],
        "decision_function_shape": ["ova"],
        "solver": ["newton", js.SMO],
        "devices": [[], "cpu", 2],
        "warm_start": ["yes"],
    }.items(),
)
def test_bad_parameters_are_named(name, values):
    kind = {"nu": js.NuSVC, "epsilon": js.SVR}.get(name, js.SVC)
    for value in values:
        with pytest.raises(ValueError, match=f"'{name}' parameter of {kind.__name__} must be"):
            kind(**{name: value}).fit(X, y)


def test_bad_queries_are_named():
    model = js.SVC().fit(X, y)
    with pytest.raises(ValueError, match="X has 1 features, but SVC is expecting 2"):
        model.predict(X[:, :1])
    with pytest.raises(ValueError, match="X contains NaN"):
        model.predict(spoiled(X, np.nan))
