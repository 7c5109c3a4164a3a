"""Every way a fit ends: an error for concrete arguments, and NaN with a status for traced ones."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_problems import PARAMETERS, QUERIES, N, fit, problem

import jaxsvm as js
from jaxsvm import Status

X, y = problem()
ONES = np.ones(N)


def spoilt(array, value):
    array = np.array(array)
    array.flat[3] = value
    return array


# Rows 2i and 2i + 1 are identical and have opposite labels.
CONTRADICTORY = {"X": X[::2].repeat(2, axis=0), "y": np.tile([1.0, -1.0], N // 2)}
TESTED_APART = {Status.INVALID_TOL, Status.ASYMMETRIC}
CASES = [
    ("svc", Status.CONVERGED, {}),
    ("svc", Status.MAX_ITER, {"max_iter": 3.0}),
    ("svc", Status.PRECISION_LIMIT, {"tol": 1e-20}),
    ("svc", Status.UNBOUNDED, {"C": np.inf, **CONTRADICTORY}),
    ("svc", Status.OVERFLOW, {"C": 1e30, **CONTRADICTORY}),
    ("svc", Status.INVALID_X, {"X": spoilt(X, np.nan)}),
    ("svc", Status.INVALID_X, {"X": spoilt(X, np.inf)}),
    ("svc", Status.NEGATIVE_FEATURE, {"X": spoilt(X, -1)}),
    ("svc", Status.INVALID_Y, {"y": (y + 1) / 2}),
    ("svc", Status.INVALID_Y, {"y": spoilt(y, np.nan)}),
    ("svc", Status.ONE_CLASS, {"y": ONES}),
    ("svc", Status.ONE_CLASS, {"sample_weight": (y + 1) / 2}),
    *(
        ("svc", Status.INVALID_WEIGHT, {"sample_weight": weight})
        for weight in (spoilt(ONES, -1), spoilt(ONES, np.nan), spoilt(ONES, np.inf), 0 * ONES)
    ),
    *(("svc", Status.INVALID_C, {"C": C}) for C in (0.0, -1.0, np.nan)),
    *(("svc", Status.INVALID_KERNEL, {"gamma": gamma}) for gamma in (-1.0, np.nan, np.inf)),
    ("nu_svc", Status.CONVERGED, {"nu": 1.0}),
    ("nu_svc", Status.NO_MARGIN, CONTRADICTORY),
    ("nu_svc", Status.INFEASIBLE_NU, {"y": spoilt(ONES, -1)}),
    *(("nu_svc", Status.INVALID_NU, {"nu": nu}) for nu in (0.0, 1.5, np.nan)),
    ("svr", Status.CONVERGED, {"epsilon": 0.0}),
    ("svr", Status.INVALID_Y, {"y": spoilt(y, np.inf)}),
    *(("svr", Status.INVALID_EPSILON, {"epsilon": value}) for value in (-0.1, np.inf)),
]
EACH_CASE = pytest.mark.parametrize(
    ("name", "status", "changes"), CASES, ids=[f"{name}-{s.name}" for name, s, _ in CASES]
)


def arguments(name, changes):
    data = {"X": X, "y": y, "sample_weight": ONES, "gamma": 0.7, "tol": 1e-3, "max_iter": 1e6}
    return {**data, **PARAMETERS[name], **changes}


def fit_with(name, gamma, tol, max_iter, **rest):
    kernel = js.ChiSquare(gamma) if name == "svc" else js.RBF(gamma)
    return fit(name, kernel, solver=js.SMO(tol, max_iter), **rest)


traced_fit = jax.jit(fit_with, static_argnums=0)


def test_the_cases_cover_every_status():
    assert {status for _, status, _ in CASES} == set(Status) - TESTED_APART


@EACH_CASE
def test_concrete(name, status, changes):
    run = functools.partial(fit_with, name, **arguments(name, changes))
    if status >= Status.UNBOUNDED:
        with pytest.raises(ValueError, match=re.escape(status.message)):
            run()
    else:
        model = run()
        assert Status(int(model.info.status)) == status
        assert np.isfinite(model.decision_function(QUERIES)).all()


@EACH_CASE
def test_traced(name, status, changes):
    model = traced_fit(name, **arguments(name, changes))
    assert Status(int(model.info.status)) == status
    assert model.info.converged == (status == Status.CONVERGED)
    is_as_promised = np.isnan if status >= Status.UNBOUNDED else np.isfinite
    for values in (model.coef, model.intercept, model.info.objective, model.predict(QUERIES)):
        assert is_as_promised(values).all()


@pytest.mark.parametrize("tol", [0.0, -1.0, np.nan])
def test_invalid_tol(tol):
    with pytest.raises(ValueError, match="tol must be a positive number"):
        js.SMO(tol)
    assert traced_fit("svc", **arguments("svc", {"tol": tol})).info.status == Status.INVALID_TOL


def test_nu_svr_has_no_hard_margin():
    with pytest.raises(ValueError, match="nu-SVR needs a finite C"):
        js.fit_nu_svr(js.RBF(), X, y, C=np.inf)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-1, "Negative")])
def test_bad_queries(value, cause):
    model, Z = js.fit_svc(js.ChiSquare(0.7), X, y), spoilt(QUERIES, value)
    with pytest.raises(ValueError, match=f"{cause}.*column 1 of Z"):
        model.predict(Z)
    assert jnp.isnan(jax.jit(js.Model.predict)(model, Z)[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:, 0]}, r"X must have one row per point.*X\[:, None\]"),
        ({"X": X[:0], "y": y[:0]}, "X is empty"),
        ({"X": X[:, :0]}, "X is empty"),
        ({"X": X + 1j}, "X must be real"),
        ({"X": [["a", "b"]] * N}, "X must hold numbers"),
        ({"X": [[1.0], [1.0, 2.0]]}, "X must hold numbers"),
        ({"X": spoilt(X, 1e60)}, "X has values beyond float32's range.*column 1"),
        ({"y": y[1:]}, "y must have one value for each of the 40 rows"),
        ({"y": y[:, None]}, "y must have one value"),
        ({"y": ["spam"] * N}, "y must hold numbers"),
        ({"y": None}, "y must hold numbers"),
        ({"sample_weight": 2.0}, "sample_weight must have one value"),
        ({"C": [1.0, 2.0]}, "C must be a scalar.*vmap"),
        ({"kernel": "rbf"}, "kernel must be a kernel object"),
        ({"kernel": js.RBF}, "kernel must be a kernel object"),
        ({"kernel": js.RBF([1.0, 2.0, 3.0])}, "gamma must be.*each of the 2 features"),
        ({"kernel": js.Precomputed()}, "square kernel matrix"),
        ({"kernel": [js.RBF()] * 2, "init": [None]}, "one model for each of the 2 kernels"),
        ({"solver": "smo"}, "solver must be SMO"),
        ({"init": ONES}, "init must be a model"),
    ],
)
def test_malformed_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        js.fit_svc(**{"kernel": js.RBF(), "X": X, "y": y, **changes})


@pytest.mark.parametrize(
    ("labels", "n_classes", "message"),
    [
        (y, None, "labels 0 to n_classes - 1"),
        (np.arange(N) % 3 + 0.5, None, "labels 0 to n_classes - 1"),
        (np.arange(N) * 10**6, None, "labels 0 to n_classes - 1"),
        (np.arange(N) % 4, 3, "labels 0 to n_classes - 1"),
        (np.arange(N) % 3, 1, "n_classes must be"),
        (np.arange(N) % 3, 3.5, "n_classes must be"),
        (np.arange(N) % 3, 10**6, "the limit is 2,048.*SVR"),
        (np.zeros(N), 3, "only one class"),
    ],
)
def test_malformed_classes(labels, n_classes, message):
    with pytest.raises(ValueError, match=message):
        js.fit_multiclass(js.RBF(), X, labels, n_classes=n_classes)


def test_multiclass_takes_c_or_nu_but_not_both():
    arguments = js.RBF(), X, np.arange(N) % 3
    for call in (
        lambda: js.fit_multiclass(*arguments, C=2.0, nu=0.3),
        lambda: js.fit_multiclass(*arguments, 1.0, nu=0.3),
        lambda: js.cv_loss(js.fit_multiclass, *arguments, C=2.0, nu=0.3),
        lambda: jax.jit(lambda C: js.fit_multiclass(*arguments, C, nu=0.3))(2.0),
    ):
        with pytest.raises(ValueError, match="C for a C-SVC or nu for a nu-SVC, not both"):
            call()
    neither, default = js.fit_multiclass(*arguments), js.fit_multiclass(*arguments, 1.0)
    np.testing.assert_array_equal(neither.coef, default.coef)


def test_a_model_refuses_other_shapes():
    model = js.fit_svc(js.RBF(), X, y)
    with pytest.raises(ValueError, match="Z has 3 columns, but 2 are expected"):
        model.predict(np.ones((4, 3)))
    with pytest.raises(ValueError, match="init must be one model of the same rows"):
        js.fit_svc(js.RBF(), X[1:], y[1:], init=model)


def test_an_asymmetric_kernel_matrix():
    with pytest.raises(ValueError, match="not symmetric"):
        js.fit_svc(js.Precomputed(), X[::-1] @ X.T, y)
