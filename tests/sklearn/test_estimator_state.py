"""What an estimator keeps: through pickling, warm starts, failures and interruptions."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import jaxsvm as js
from jaxsvm._sklearn import progress

X, y = datasets.make_moons(60, noise=0.3, random_state=0)


def test_a_pickle_holds_only_the_support_in_numpy():
    model = js.SVC(C=10, gamma=2).fit(X, y)
    before = pickle.dumps(model)
    values = model.decision_function(X)
    assert pickle.dumps(model) == before and b"jax._src" not in before
    assert not any(row.tobytes() in before for row in np.delete(X, model.support_, axis=0))
    for twin in (pickle.loads(before), copy.deepcopy(model)):
        assert_array_equal(twin.decision_function(X), values)


def test_the_model_outlives_changes_to_its_inputs():
    rows = X.copy()
    model = js.SVC().fit(rows, y)
    rows[:] = 0
    model.set_params(gamma=100, kernel="linear")
    assert_array_equal(model.decision_function(X), js.SVC().fit(X, y).decision_function(X))


def test_replaced_attributes_take_effect():
    model = js.SVC().fit(X, y)
    values = model.decision_function(X)
    model.intercept_ = model.intercept_ + 1
    assert_allclose(model.decision_function(X), values + 1)
    model.intercept_ += 1
    assert_allclose(model.decision_function(X), values + 2)
    model.n_support_ = model.n_support_ + 1
    with pytest.raises(ValueError, match="disagree in size"):
        model.predict(X)


def test_devices_survive_cloning_but_not_pickling():
    model = js.SVC(devices=jax.devices()[:1]).fit(X, y)
    assert clone(model).devices == model.devices == jax.devices()[:1]
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.devices is None
    assert_array_equal(loaded.decision_function(X), model.decision_function(X))


def test_a_stopped_fit_warns_and_resumes():
    model = js.SVC(C=10, max_iter=5, warm_start=True, tol=1e-6)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.fit(X, y)
    assert model.fit_status_ == 1 and model.n_iter_.tolist() == [5]
    cold = js.SVC(C=10, tol=1e-6).fit(X, y)
    model.set_params(max_iter=-1).fit(X, y)
    assert model.fit_status_ == 0
    assert_allclose(model.decision_function(X), cold.decision_function(X), atol=1e-4)
    assert model.fit(X, y).n_iter_ < cold.n_iter_ / 5


def test_a_warm_start_on_other_data_still_finds_its_optimum():
    model = js.SVC(warm_start=True, tol=1e-6).fit(X, y)
    for rows, labels in [(X, 1 - y), (X[:40], y[:40]), (X[:40], np.arange(40) % 3)]:
        expected = js.SVC(tol=1e-6).fit(rows, labels).decision_function(X)
        assert_allclose(model.fit(rows, labels).decision_function(X), expected, atol=1e-4)


def test_solvers_by_name_and_as_objects():
    expected = js.SVC(tol=1e-5).fit(X, y)
    assert_array_equal(js.SVC(solver=js.SMO(tol=1e-5)).fit(X, y).dual_coef_, expected.dual_coef_)
    model = js.SVC(solver="projected_gradient", tol=1e-5).fit(X, y)
    assert model.n_iter_ != expected.n_iter_
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-3)


def test_an_interrupted_fit_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    frame = pd.DataFrame(X, columns=["a", "b"])
    fitted, fresh = js.SVC().fit(frame, y), js.SVC()
    values = fitted.decision_function(frame)
    monkeypatch.setattr(progress.ProgressBar, "show_solver", interrupt)
    for model in (fitted, fresh):
        before = dict(vars(model))
        with pytest.raises(KeyboardInterrupt):
            model.fit(X[:, :1], y + 5)
        assert vars(model).keys() == before.keys()
        assert all(vars(model)[name] is value for name, value in before.items())
    assert_array_equal(fitted.decision_function(frame), values)
    with pytest.raises(NotFittedError):
        fresh.predict(X)


@pytest.mark.parametrize(
    ("delay", "is_terminal", "verbose", "is_shown"),
    [
        (1e9, True, False, False),
        (0, False, False, False),
        (0, True, False, True),
        (1e9, False, True, True),
    ],
)
def test_when_the_progress_bar_shows(delay, is_terminal, verbose, is_shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", delay)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    js.SVC(verbose=verbose).fit(X, y)
    assert ("gap" in capsys.readouterr().err) == is_shown


def test_a_subclass_may_have_its_own_constructor():
    class Tuned(js.SVC):
        def __init__(self, strength=1.0):
            super().__init__(C=strength)
            self.strength = strength

    assert_array_equal(clone(Tuned(5)).fit(X, y).dual_coef_, js.SVC(C=5).fit(X, y).dual_coef_)
