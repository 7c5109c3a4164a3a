"""Where entries are dear, the host stores the matrix and steps on all its variables at once."""

import numpy as np
import pytest
import reference
import scipy.sparse

import jaxsvm as js
from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.gram import Gram
from jaxsvm._qp.dual import Dual
from jaxsvm._runtime.device import leaf_rows
from jaxsvm._runtime.float64 import widened_on_host
from jaxsvm._runtime.resize import aligned_empty
from jaxsvm._solvers import bounds, smo
from jaxsvm._solvers.inner_loop import solve_block

pytestmark = pytest.mark.usefixtures("on_cpu")

_random = np.random.default_rng(0)
X = _random.normal(size=(1200, 6)) @ _random.normal(size=(6, 300)) / 40
TARGETS = np.sin(X[:, :20].sum(axis=1) * 4) + 0.3 * _random.normal(size=len(X))
SETTINGS = {"svc": {"C": 3.0}, "nu_svc": {"nu": 0.7}, "svr": {"C": 3.0}, "nu_svr": {"nu": 0.4}}


@pytest.fixture
def calls(monkeypatch):
    seen, solve = [], smo._round_in_place
    monkeypatch.setattr(smo, "_round_in_place", lambda *given: seen.append(1) or solve(*given))
    return seen


@pytest.mark.parametrize("kernel", [js.RBF(1.0), js.Polynomial(1.0, 1.0, 2)], ids=repr)
@pytest.mark.parametrize("name", SETTINGS)
def test_each_formulation_meets_the_contract(name, kernel, calls):
    y = TARGETS if "svr" in name else np.sign(TARGETS)
    weight = np.random.default_rng(1).choice([0, 0.5, 2], len(y), p=[0.05, 0.5, 0.45])
    model = getattr(js, f"fit_{name}")(kernel, X, y, sample_weight=weight, **SETTINGS[name])
    reference.assert_optimal(name, kernel, X, y, model.exact_coef, weight=weight, **SETTINGS[name])
    assert calls


def test_a_small_nu_with_a_large_c_takes_few_rounds(calls):
    """The first point puts both of ν-SVR's sums on one row."""
    rows, kernel = np.random.default_rng(3).normal(size=(600, 300)), js.RBF(1 / 300)
    y, settings = TARGETS[:600], {"C": 1000.0, "nu": 0.002}
    model = js.fit_nu_svr(kernel, rows, y, **settings)
    reference.assert_optimal("nu_svr", kernel, rows, y, model.exact_coef, **settings)
    assert 0 < len(calls) < 50


def test_class_pairs_of_sparse_rows_agree_with_libsvm(calls):
    from sklearn.svm import SVC

    rows = scipy.sparse.random(1800, 4000, 0.004, "csr", random_state=0)
    y = np.asarray(rows[:, :900] @ np.ones(900) > 1.7, int) + np.arange(1800) % 2
    ours, theirs = (kind(decision_function_shape="ovo").fit(rows, y) for kind in (js.SVC, SVC))
    values = (model.decision_function(rows[:200]) for model in (ours, theirs))
    np.testing.assert_allclose(*values, atol=5e-3)
    assert calls


def test_what_follows_the_matrix_in_memory_does_not_matter(x64):
    n, results = 1100, []
    y = np.sign(TARGETS[:n])
    is_second = np.arange(n) < 3  # a group that cannot move, whose turns choose spare variables
    dual = Dual(y, np.minimum(y, 0) * ~is_second, np.maximum(y, 0) * ~is_second, [0, 0], is_second)
    for rest in (0, np.nan):
        memory = aligned_empty((leaf_rows(n) ** 2,), "float32")
        memory[:], values = rest, memory[: n * n].reshape(n, n)
        values[:] = reference.gram(js.RBF(1.0), X[:n])
        results.append(solve_block("plain", dual, np.zeros(n), 2.0, 1e-3, 10_000, values))
    np.testing.assert_array_equal(results[0][0], results[1][0])
    assert 100 < results[1][1] < 10_000


@pytest.mark.parametrize("kind", [js.RBF, js.Laplacian])
@pytest.mark.parametrize("distance", [0.01, 1, 30, 3000])
@pytest.mark.parametrize("n_distinct", [400, 8])
def test_the_sharper_bound_holds(x64, kind, distance, n_distinct):
    """Also where one entry or its copies make up a sum, and where the rows' norms differ."""
    random = np.random.default_rng(2)
    rows = random.normal(size=(n_distinct, 700)) * random.lognormal(0, 0.5, (n_distinct, 1))
    rows, kernel = rows[np.arange(400) % n_distinct], kind(distance / 700)
    gram = Gram.create(widened_on_host(kernel), DenseRows(rows), np.ones(400, bool), store=True)
    beta = random.choice([-1, 0, 3], 400) * random.random(400)
    dual, survey = Dual(beta, beta, beta, [0.0]), bounds.Survey(*[np.inf] * 8)
    estimate = bounds.sharpened(gram, dual, beta, survey)
    assert np.all(abs(estimate.f - reference.expansion(kernel, rows, beta)) <= estimate.error)
