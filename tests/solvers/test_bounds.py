"""After every round on the host, the error of f is within the bound that the solver claims."""

import numpy as np
import pytest
import reference

import jaxsvm as js
from jaxsvm._fit import pipeline
from jaxsvm._solvers import phases

_random = np.random.default_rng(0)
X = _random.normal(size=(5500, 4))
LABELS = np.sign(X[:, 0] * X[:, 1] + _random.normal(size=len(X)))


@pytest.fixture
def rounds(monkeypatch):
    """Each round's dual and state."""
    seen, one_round = [], phases.one_round

    def recorded(gram, dual, solver, before):
        seen.append((dual, state := one_round(gram, dual, solver, before)))
        return state

    monkeypatch.setattr(phases, "one_round", recorded)
    return seen


def assert_bounded(rounds, rows):
    K = reference.gram(js.RBF(1.0), rows, rows)
    errors = [abs(K @ dual.per_row(state.beta) - state.estimate.f) for dual, state in rounds]
    assert np.max(errors) > 1e-7  # float32 was used
    for error, (_, state) in zip(errors, rounds, strict=True):
        assert np.all(error <= state.estimate.error + 1e-10)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("n", [300, 1500, 5500])  # one working set, passes, and an active set
@pytest.mark.parametrize("fit", [js.fit_svc, js.fit_svr])
def test_one_fit(fit, n, is_compiled, rounds, monkeypatch, on_cpu):
    monkeypatch.setattr(pipeline, "_FEWEST_TO_COMPILE", 1 if is_compiled else 100)
    assert fit(js.RBF(1.0), X[:n], LABELS[:n], 3.0, solver=js.SMO(1e-7)).info.converged
    assert_bounded(rounds, X[:n])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_path_whose_fits_take_over_f(is_compiled, rounds, monkeypatch, on_cpu):
    monkeypatch.setattr(pipeline, "_FEWEST_TO_COMPILE", 1 if is_compiled else 100)
    split = [(np.arange(1500), np.arange(1500, 1600))]
    search = js.GridSearchCV(js.SVC(gamma=1.0), {"C": [0.1, 1, 10]}, cv=split, refit=False)
    search.fit(X[:1600], LABELS[:1600])
    assert_bounded(rounds, X[:1500])
