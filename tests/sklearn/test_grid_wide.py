"""A search on wide rows computes their inner products once, and gets LIBSVM's scores from them."""

import numpy as np
import pytest
import scipy.sparse as sp
from grid_cases import HINGE, TOL, assert_same_scores, ours_and_theirs
from sklearn import model_selection

import jaxsvm as js
from jaxsvm._gram import multiplied

pytestmark = pytest.mark.usefixtures("on_cpu")

_random = np.random.default_rng(0)
_latent = _random.normal(size=(150, 5))
X = (_latent @ _random.normal(size=(5, 700)) + _random.normal(size=(150, 700))) / 65
TARGET = np.sin(_latent[:, 0]) + _latent[:, 1] + 0.3 * _random.normal(size=150)
GRID = {"C": [0.5, 100], "gamma": [0.3, 1.0, "scale"]}


@pytest.fixture
def tables(monkeypatch):
    """Whether each table of products that was computed was centred."""
    seen, compute = [], multiplied._multiplied
    monkeypatch.setattr(
        multiplied, "_multiplied", lambda *given: seen.append(given[1]) or compute(*given)
    )
    return seen


@pytest.mark.parametrize(
    ("model", "kernel", "y", "scoring"),
    [
        ("SVC", "rbf", TARGET > 0, HINGE),
        ("SVC", "poly", TARGET > 0, HINGE),
        ("SVC", "rbf", np.digitize(TARGET, [-1, 0, 1]), None),
        ("SVR", "rbf", TARGET, None),
        ("NuSVR", "poly", TARGET, None),
    ],
    ids=["rbf", "poly", "four classes", "SVR", "NuSVR"],
)
def test_the_scores_are_libsvms(model, kernel, y, scoring, tables):
    def make(library):
        return getattr(library, model)(kernel=kernel, coef0=1, tol=TOL)

    assert_same_scores(*ours_and_theirs(make, GRID, y, X, scoring=scoring))
    assert tables == [kernel == "rbf"]


def test_sparse_rows(tables):
    dense = np.where(abs(X) > 0.06, X, 0)
    rows = sp.hstack([dense, sp.random(150, 9000, 0.001, random_state=0) / 9], "csr")
    searches = ours_and_theirs(lambda m: m.SVC(tol=TOL), GRID, TARGET > 0, rows, scoring=HINGE)
    assert_same_scores(*searches)
    assert len(tables) == 1


@pytest.mark.parametrize(
    ("offsets", "scale"),
    [(1e7, 1), (1e7 * (np.arange(150) % 2)[:, None], 1), (0, 1e-120), (0, 1e30)],
    ids=["far from the origin", "two far clusters", "tiny", "huge"],
)
def test_hard_scales_give_the_scores_of_separate_fits(offsets, scale, tables):
    """LIBSVM's own distances cancel here."""
    grid = {"C": [0.5, 10], "gamma": [0.3 / scale**2, 1 / scale**2]}
    assert_same_scores(
        *(
            search(js.SVC(tol=TOL), grid, scoring=HINGE, cv=3).fit(scale * X + offsets, TARGET > 0)
            for search in (js.GridSearchCV, model_selection.GridSearchCV)
        )
    )
    assert tables == [True]


def test_products_beyond_a_quarter_of_the_budget_are_not_kept(tables):
    js.GridSearchCV(js.SVC(cache_size=0.6), GRID, cv=3).fit(X, TARGET > 0)
    assert not tables
