"""`vmap` over fits: each member is its own single fit, with its own status."""

import jax
import numpy as np
import pytest
import reference
from small_problems import KERNELS, PARAMETERS, QUERIES, N, assert_same_function, fit, problem

import jaxsvm as js

X, y = problem()
KERNEL, TIGHT = js.RBF(0.75), js.SMO(tol=1e-7)
GAMMAS, COSTS = [0.25, 2.0], np.array([2.0**-10, 1024.0, -1.0, 2.0])


@pytest.fixture(scope="module")
def grid():
    def one(kernel, C):
        return js.fit_svc(kernel, X, y, C, solver=TIGHT)

    nested = jax.vmap(jax.vmap(one, in_axes=(None, 0)), in_axes=(0, None))
    return jax.jit(nested)(js.stack([js.RBF(gamma) for gamma in GAMMAS]), COSTS)


def test_nested_batches_with_an_invalid_member(grid):
    assert grid.batch_shape == (2, 4) and "batch=(2, 4), 6 converged" in repr(grid)
    assert grid.info.status.tolist() == [[0, 0, js.Status.INVALID_C, 0]] * 2
    values = grid.decision_function(QUERIES)
    assert values.shape == (2, 4, N) and np.isnan(values[:, 2]).all()
    for i, j in zip(*np.nonzero(grid.info.converged), strict=True):
        kernel, C = js.RBF(GAMMAS[i]), COSTS[j]
        reference.assert_optimal("svc", kernel, X, y, grid[i, j].exact_coef, C=C, tol=1e-7)
        single = js.fit_svc(kernel, X, y, C, solver=TIGHT)
        np.testing.assert_allclose(values[i, j], single.decision_function(QUERIES), atol=1e-4)


def test_an_easy_member_stops_before_a_hard_one(grid):
    assert grid.info.n_iter[0, 0] < grid.info.n_iter[0, 1] / 10


def test_indexing_gives_members(grid):
    assert grid[1].batch_shape == (4,) and grid[:, 1:].batch_shape == (2, 3)
    assert grid[grid.info.converged].batch_shape == (6,)
    assert [row.batch_shape for row in grid] == [(4,), (4,)]
    assert grid[..., 3].coef.shape == (2, N)
    member = grid[-1][3]
    assert member.kernel == js.RBF(2.0)
    assert_same_function(member, js.fit_svc(js.RBF(2.0), X, y, 2.0, solver=TIGHT))
    best = jax.jit(lambda models: models[1][models.info.n_iter[1].argmax()])(grid)
    np.testing.assert_array_equal(best.coef, grid.coef[1, 1])
    for index in (2, (0, 4), (0, 0, 0)):
        with pytest.raises(IndexError):
            grid[index]


def test_a_batch_of_data_sets_labels_and_weights_without_jit():
    rows, labels = map(np.stack, zip(*(problem(seed=seed) for seed in range(3)), strict=True))
    weights = np.random.default_rng(0).integers(0, 4, (3, N)) / 2

    def one(X, y, weight):
        return js.fit_svc(KERNEL, X, y, sample_weight=weight, solver=js.ProjectedGradient(1e-6))

    models = jax.vmap(one)(rows, labels, weights)
    assert models.predict(QUERIES).shape == (3, N)
    for model, X, y, weight in zip(models, rows, labels, weights, strict=True):
        reference.assert_optimal("svc", KERNEL, X, y, model.exact_coef, weight=weight, tol=1e-6)
        assert_same_function(model, one(X, y, weight))


@pytest.mark.parametrize("name", ["nu_svr", "one_class"])
def test_a_batch_of_nu(name):
    X, y = problem(name)
    nus = np.array([0.125, 0.5])
    models = jax.vmap(lambda nu: fit(name, KERNEL, X, y, nu=nu))(nus)
    for model, nu in zip(models, nus, strict=True):
        parameters = {**PARAMETERS[name], "nu": nu}
        reference.assert_optimal(name, KERNEL, X, y, model.exact_coef, **parameters)


def test_a_batch_of_class_labels_from_one_start():
    X, labels = problem("multiclass")
    batch = np.stack([labels, labels[::-1], labels + 1])
    start = js.fit_multiclass(KERNEL, X, labels)
    with pytest.raises(ValueError, match="needs n_classes"):
        jax.vmap(lambda y: js.fit_multiclass(KERNEL, X, y))(batch)
    options = {"n_classes": 3, "solver": TIGHT, "init": start}
    models = jax.vmap(lambda y: js.fit_multiclass(KERNEL, X, y, **options))(batch)
    assert models.info.status.tolist() == [0, 0, js.Status.INVALID_Y]
    predictions = models.predict(QUERIES)
    for i in range(2):
        single = js.fit_multiclass(KERNEL, X, batch[i], solver=TIGHT)
        assert_same_function(models[i], single)
        np.testing.assert_array_equal(predictions[i], single.predict(QUERIES))
    np.testing.assert_array_equal(predictions[2], -1)


def test_a_list_of_mixed_kernels():
    for model, kernel in zip(js.fit_svc(KERNELS, X, y, 2.0), KERNELS, strict=True):
        assert model.kernel == kernel
        reference.assert_optimal("svc", kernel, X, y, model.exact_coef, C=2.0)
