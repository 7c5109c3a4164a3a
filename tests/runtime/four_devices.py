"""Fits on four CPU devices. test_sharding.py runs this file in a process that has them."""

import collections
import functools
import re

import jax
import numpy as np
import pytest
import reference
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsvm as js
from jaxsvm._solvers import lanes, phases

KERNEL, N = js.RBF(0.5), 320
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3)).astype(np.float32)
TARGET = (X[:, 0] * X[:, 1] + 0.5 * rng.normal(size=N)).astype(np.float32)
X, TARGET = X[np.argsort(TARGET)], np.sort(TARGET)  # so that most shards see one class alone
Y, LABELS = np.sign(TARGET), np.digitize(TARGET, [-0.5, 0.5])
Z = rng.normal(size=(12, 3)).astype(np.float32)


def by_rows(kind=AxisType.Auto):
    return NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), PartitionSpec("rows"))


def sharded(array, kind=AxisType.Auto):
    return jax.device_put(array, by_rows(kind))


def is_quartered(array, axis=0):
    return [4 * part.data.shape[axis] for part in array.addressable_shards] == [
        array.shape[axis]
    ] * 4


def values_of(model, queries):
    sums = reference.expansion(KERNEL, X, model.exact_coef, queries)
    return sums + reference.float64(model.exact_intercept)


def collectives(function, *shapes):
    """The result types of the collectives in a function's program, with how often each occurs."""
    text = jax.jit(function).lower(*shapes).as_text()
    pattern = r'"stablehlo\.(?:all_gather|all_reduce)".*?-> tensor<(\w+)>'
    return collections.Counter(re.findall(pattern, text, re.DOTALL))


@functools.cache
def svc():
    return js.fit_svc(KERNEL, sharded(X), Y, 3.0)


@pytest.mark.parametrize(
    ("name", "y", "parameters"),
    [("svc", Y, {"C": 3.0}), ("svr", TARGET, {"C": 3.0}), ("nu_svc", Y, {"nu": 0.6}),
     ("one_class", None, {"nu": 0.3})],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_formulations_meet_the_contract(name, y, parameters):
    targets = () if y is None else (y,)
    model = getattr(js, f"fit_{name}")(KERNEL, sharded(X), *targets, **parameters)
    assert model.info.converged and is_quartered(model.coef) and is_quartered(model.rows)
    reference.assert_optimal(name, KERNEL, X, y, model.exact_coef, **parameters)


def test_projected_gradient_on_an_explicit_mesh():
    model = js.fit_svc(KERNEL, sharded(X, AxisType.Explicit), Y, 3.0, solver=js.ProjectedGradient())
    assert is_quartered(model.coef)
    reference.assert_optimal("svc", KERNEL, X, Y, model.exact_coef, C=3.0)


def test_fit_and_predict_under_jit_on_an_explicit_mesh():
    @jax.jit
    def run(X, y):
        model = js.fit_svc(KERNEL, X, y, 3.0)
        return model, model.decision_function(X)

    model, values = run(sharded(X, AxisType.Explicit), sharded(Y, AxisType.Explicit))
    assert is_quartered(model.coef) and is_quartered(values)
    reference.assert_optimal("svc", KERNEL, X, Y, model.exact_coef, C=3.0)
    np.testing.assert_allclose(values, values_of(model, X), atol=1e-5)


def test_multiclass_agrees_with_libsvm():
    from sklearn.svm import SVC

    model = js.fit_multiclass(KERNEL, sharded(X), LABELS, 3.0)
    assert is_quartered(model.coef, axis=1)
    expected = SVC(C=3, gamma=0.5, tol=1e-6, decision_function_shape="ovo").fit(X, LABELS)
    values = model.decision_function(sharded(Z))
    np.testing.assert_allclose(values, expected.decision_function(Z), atol=5e-3)
    coef, first = reference.float64(model.exact_coef), LABELS < 2
    pair = X[first], 1 - 2 * LABELS[first], coef[0, first]
    reference.assert_optimal("svc", KERNEL, *pair, C=3.0)


def test_a_hard_problem_reaches_the_newton_phase(monkeypatch):
    kernel, seen, advance = js.RBF(0.05), set(), lanes._advance

    def one_round(*arguments):
        seen.update(np.asarray(arguments[-1].phase).ravel().tolist())
        return advance(*arguments)

    monkeypatch.setattr(lanes, "_advance", one_round)
    monkeypatch.setattr(lanes, "_SLICE", 1.0)  # so that the host sees every round
    jax.clear_caches()  # the slice is a constant of the program
    model = js.fit_svc(kernel, sharded(X), Y, 1e6)
    assert phases.NEWTON in seen and model.info.converged
    reference.assert_optimal("svc", kernel, X, Y, model.exact_coef, C=1e6)


def test_init_continues_from_a_sharded_model():
    model = js.fit_svc(KERNEL, sharded(X), Y, 3.0, init=svc())
    assert model.info.n_iter < svc().info.n_iter / 10
    reference.assert_optimal("svc", KERNEL, X, Y, model.exact_coef, C=3.0)


def test_a_fault_on_one_shard_is_reported():
    with pytest.raises(ValueError, match="column 1 of X"):
        js.fit_svc(KERNEL, sharded(np.where(X[-1, 1] == X, np.nan, X)), Y, 3.0)
    with pytest.raises(ValueError, match="column 2 of Z"):
        svc().decision_function(sharded(np.where(Z[0, 2] == Z, np.inf, Z)))


def test_a_sharded_fit_refuses_derivatives():
    with pytest.raises(NotImplementedError, match="sharded rows"):
        jax.grad(lambda C: js.fit_svc(KERNEL, sharded(X), Y, C).intercept)(1.0)


def test_prediction_is_the_same_wherever_model_and_queries_lie():
    model, expected = svc(), values_of(svc(), Z)
    on_one_device = jax.device_put(jax.device_get(model))
    for values in (
        model.decision_function(sharded(Z)),
        on_one_device.decision_function(sharded(Z)),
    ):
        assert is_quartered(values)
        np.testing.assert_allclose(values, expected, atol=1e-5)
    np.testing.assert_array_equal(model.predict(Z), np.sign(expected))
    # Under jit, an Auto mesh hides how the model is split.
    np.testing.assert_allclose(jax.jit(js.Model.decision_function)(model, Z), expected, atol=1e-5)


def test_exchanges_do_not_grow_with_n_and_never_hold_all_of_x():
    def exchanges(n):
        shapes = [(n, 3), (n,)]
        rows = [
            jax.ShapeDtypeStruct(s, "float32", sharding=by_rows(AxisType.Explicit)) for s in shapes
        ]
        return collectives(lambda X, y: js.fit_svc(KERNEL, X, y), *rows)

    small, large = exchanges(2**17), exchanges(2**21)
    assert small["8192x3xf32"]  # the active set's rows
    assert small == large


def test_an_estimator_on_four_devices():
    model = js.SVC(C=3.0, gamma=0.5, devices=jax.devices()).fit(X, Y)
    coef = np.zeros(N)
    coef[model.support_] = model.dual_coef_[0]
    reference.assert_optimal("svc", KERNEL, X, Y, coef, C=3.0)
    expected = reference.expansion(KERNEL, X, coef, Z) + model.intercept_
    np.testing.assert_allclose(model.decision_function(Z), expected, atol=1e-9)


def test_a_search_on_several_devices():
    from sklearn import model_selection, svm

    grid, rows = {"C": [0.5, 3.0], "gamma": [0.1, 1.0]}, slice(None, None, 5)
    search = js.GridSearchCV(js.SVC(), grid, cv=2, refit=False, devices=jax.devices()[2:])
    expected = model_selection.GridSearchCV(svm.SVC(), grid, cv=2)
    scores = [s.fit(X[rows], Y[rows]).cv_results_["mean_test_score"] for s in (search, expected)]
    np.testing.assert_allclose(*scores)


def test_the_portable_loop_that_several_gpus_use():
    model = js.fit_svc(KERNEL, sharded(X), Y, 3.0, solver=js.SMO(inner_loop="portable"))
    reference.assert_optimal("svc", KERNEL, X, Y, model.exact_coef, C=3.0)
