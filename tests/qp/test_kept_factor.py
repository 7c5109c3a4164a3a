"""Free systems from an updated factor, against the whole KKT system in NumPy."""

import numpy as np
import pytest
import reference

import jaxsvm as js
from jaxsvm._qp.dual import Dual
from jaxsvm._qp.kept_factor import KeptFactor
from jaxsvm._solvers import newton


def from_kkt_system(K, groups, free, rhs):
    sums = np.array(groups, float)[:, free]
    system = np.block([[K[np.ix_(free, free)], sums.T], [sums, np.zeros((len(sums),) * 2)]])
    x = np.zeros(len(free))
    x[free] = np.linalg.solve(system, np.append(rhs[free], [0] * len(sums)))[: free.sum()]
    return x


@pytest.mark.parametrize("n_groups", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_variables_join_and_leave(seed, n_groups):
    random, n, ridge = np.random.default_rng(seed), 60, 1e-3
    K = reference.gram(js.RBF(0.3), *[random.normal(size=(n, 3))] * 2)
    group = random.random(n) < 0.5 if n_groups == 2 else None
    dual = Dual(np.zeros(n), -np.ones(n), np.ones(n), [0.0] * n_groups, group)
    free = np.arange(n) < 40
    kept = KeptFactor(K, dual, free, ridge, np.empty(n * n))
    # The first variables are the pivots, and they come and go too.
    for flipped in [], [45], [0, 1, 2], *random.integers(n, size=(6, 4)), [0, 45]:
        free, rhs = free ^ np.isin(np.arange(n), flipped), random.normal(size=n)
        groups = dual.by_group(free, False)
        expected = from_kkt_system(K + ridge * np.eye(n), groups, free, rhs)
        np.testing.assert_allclose(kept.solve(free, rhs), expected, atol=1e-6)


@pytest.mark.usefixtures("on_cpu")
def test_an_inaccurate_update_is_replaced_by_a_new_factor(monkeypatch):
    solve, spoiled = KeptFactor.solve, []

    def spoil_updates(kept, free, rhs):
        spoiled.append((free != kept._free).any())
        return solve(kept, free, rhs) + spoiled[-1] * free

    monkeypatch.setattr(KeptFactor, "solve", spoil_updates)
    monkeypatch.setattr(newton, "_FEWEST_TO_UPDATE", 10)
    random = np.random.default_rng(0)
    X, y = random.normal(size=(400, 3)), random.choice([-1.0, 1.0], 400)
    model = js.fit_svc(js.RBF(0.5), X, y, 1e5)
    reference.assert_optimal("svc", js.RBF(0.5), X, y, model.exact_coef, C=1e5)
    assert any(spoiled)
