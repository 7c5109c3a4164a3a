"""The Gaussian-process kernels, kernels on mapped rows, and weighted sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from differences import POINT, assert_gradients, svc
from scipy import sparse
from sklearn.gaussian_process import kernels as peers
from small_problems import QUERIES, assert_same_function, class_name, problem

import jaxsvm as js

X, y = problem()
LENGTHS, MATRIX = np.array([0.5, 2.0]), np.array([[1.0, -0.5, 0.25], [0.5, 2.0, 0.0]])
STACK = js.stack([js.RBF(gamma) for gamma in (0.125, 1.0, 4.0)])
FURTHER = [
    js.Matern([0.7, 0.2], 0.5),
    js.Matern(0.7, 1.5) * js.Matern([0.7, 0.2], 2.5),
    js.RationalQuadratic(0.7, 0.4),
    js.Periodic([0.7, 2.0], 1.7),
    js.OnColumns(js.Laplacian(0.7), [-1]),
    js.Transformed(js.RBF(0.3), MATRIX),
    js.tabular_kernel(2).replace(centre=[1.0, -0.5]),
    js.WeightedSum(STACK, [0.5, 2.0, 1.0]),
    js.WeightedSum([(js.Linear() + 1) ** 2, js.WeightedSum([js.Matern(g) for g in range(4)])]),
]
ALL = js.WeightedSum(FURTHER)


@pytest.mark.parametrize(
    ("kernel", "peer", "width"),
    [
        *((js.Matern(LENGTHS**-2, nu), peers.Matern(LENGTHS, nu=nu), 2) for nu in (0.5, 1.5, 2.5)),
        (js.RationalQuadratic(1 / (2 * 0.7**2), 0.3), peers.RationalQuadratic(0.7, 0.3), 2),
        (js.Periodic(2 / 0.7**2, 1.3), peers.ExpSineSquared(0.7, 1.3), 1),
    ],
    ids=class_name,
)
def test_values_are_scikit_learns(kernel, peer, width, x64):
    rows = X[:, :width]
    np.testing.assert_allclose(js.gram(kernel, rows), peer(rows), atol=1e-13)
    assert kernel(rows[0], rows[1]) == pytest.approx(peer(rows)[0, 1], rel=1e-13)


@pytest.mark.parametrize("kernel", FURTHER, ids=class_name)
def test_dense_and_sparse_rows_on_the_host_and_traced(kernel, x64):
    rows = X * (X > 1)
    expected = reference.gram(kernel, rows)
    assert kernel(rows[0], rows[1]) == pytest.approx(expected[0, 1], rel=1e-13)
    for form in (rows, sparse.csr_array(rows)):
        np.testing.assert_allclose(js.gram(kernel, form), expected, rtol=1e-12)
    traced = jax.jit(lambda kernel: js.gram(kernel, sparse.csr_array(rows)))(kernel)
    np.testing.assert_allclose(traced, expected, rtol=1e-12)


@pytest.mark.parametrize("kernel", FURTHER, ids=class_name)
def test_the_contract_holds_with_near_copies_and_far_rows(kernel):
    rows, labels = problem(n=300)
    rows[:50] = rows[100:150] + 1e-6
    far = rows + 300 * (np.arange(300)[:, None] < 5) * (kernel is not FURTHER[-1])
    cases = (rows, 1.0, js.ProjectedGradient()), (rows, 1.0, js.SMO()), (far, 1e3, js.SMO(tol=1e-6))
    for data, C, solver in cases:
        coef = js.fit_svc(kernel, data, labels, C, solver=solver).exact_coef
        reference.assert_optimal("svc", kernel, data, labels, coef, C=C, tol=solver.tol)


def test_wide_sparse_rows_stay_sparse_on_their_columns():
    rows = sparse.random_array((200, 10**6), density=2e-5, format="csr", rng=0)
    columns = np.random.default_rng(0).permutation(10**6)[: 10**5]
    labels, inner = np.tile([-1, 1], 100), js.RBF(0.5)
    model = js.SVC(kernel=js.OnColumns(inner, columns), tol=1e-6).fit(rows, labels)
    expected = js.SVC(kernel=inner, tol=1e-6).fit(rows[:, columns], labels)
    values = model.decision_function(rows)
    np.testing.assert_allclose(values, expected.decision_function(rows[:, columns]), atol=1e-5)


def test_a_periodic_kernel_keeps_the_digits_of_time_stamps(x64):
    kernel = js.Periodic(3.0, 0.75)
    np.testing.assert_allclose(js.gram(kernel, X + 1.5e9), reference.gram(kernel, X), rtol=1e-12)


def test_under_jit_and_vmap_and_in_files(tmp_path):
    kernels = js.stack([ALL, ALL.replace(weights=np.arange(9))])
    models = jax.jit(jax.vmap(lambda kernel: js.fit_svc(kernel, X, y)))(kernels)
    for k in range(2):
        reference.assert_optimal("svc", kernels[k], X, y, models[k].exact_coef)
    js.save(models, tmp_path / "models")
    assert_same_function(js.load(tmp_path / "models"), models)


def test_in_estimators_and_searches(tmp_path):
    grid = {"kernel__kernels__2__alpha": [0.1, 1.0], "kernel__weights": [np.ones(9), np.arange(9)]}
    search = js.GridSearchCV(js.SVC(kernel=ALL), grid, cv=2).fit(X, y)
    best = search.best_estimator_
    assert best.kernel.kernels[2].alpha == search.best_params_["kernel__kernels__2__alpha"]
    assert best.get_params()["kernel__kernels__4__kernel__gamma"] == 0.7
    coef = np.bincount(best.support_, best.dual_coef_[0], len(X))
    reference.assert_optimal("svc", best.kernel, X, y, coef)
    js.save(best, tmp_path / "model")
    loaded = js.load(tmp_path / "model")
    assert loaded.kernel == best.kernel
    np.testing.assert_array_equal(*(svm.decision_function(QUERIES) for svm in (loaded, best)))


def test_gradients_through_a_fit_with_queries_at_training_rows():
    gamma = np.array([0.7, 1.1, 0.4])
    parts = [
        js.Matern(gamma, 0.5) * js.Matern(gamma, 1.5),
        js.OnColumns(js.Matern(0.5, 2.5), [2, 0]) + 0.5,
        js.Transformed(js.RationalQuadratic(0.5, 0.8), MATRIX.T),
        js.Periodic(gamma, gamma + 2) ** 2,
        js.WeightedSum([js.RBF(g) for g in (0.5, 1.0, 2.0, 4.0)]),
    ]
    point = POINT | {"kernel": js.WeightedSum(parts), "Z": POINT["X"][:5]}
    assert_gradients(svc, point, only=["kernel", "C"])


def test_gradients_of_the_tabular_kernel():
    kernel = js.tabular_kernel(3).replace(centre=POINT["X"][0])
    assert_gradients(svc, POINT | {"kernel": kernel}, only=["kernel"])


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [(js.Matern(2.0), -6), (js.Matern(2.0, 2.5), -10 / 3), (js.RationalQuadratic(2.0), -4)],
)
def test_the_curvature_at_distance_zero(kernel, curvature):
    hessian = jax.jit(jax.hessian(kernel))(X[0], X[0])
    np.testing.assert_allclose(hessian, curvature * np.eye(2), rtol=1e-6)


def test_a_network_maps_each_row_once_and_may_close_over_traced_values():
    def direction(weights):  # which is undefined at the rows' median
        return lambda x: x @ weights / jnp.linalg.norm(x @ weights)

    def objective(kernel, rows):
        return js.fit_svc(kernel, rows, y, solver=js.SMO(tol=1e-7)).info.objective

    def gaussian(x, z):
        return jnp.exp(-jnp.sum(np.array([1.0, 2.0, 3.0]) * (x - z) ** 2))

    rows = np.tile([[1.0, 0], [0, 1], [-1, 0], [0, -1]], (10, 1)) * X
    expected = jax.value_and_grad(
        lambda weights: objective(js.RBF([1, 2, 3]), jax.vmap(direction(weights))(rows))
    )(MATRIX)
    for inner in (js.RBF([1, 2, 3]), gaussian):
        actual = jax.value_and_grad(
            lambda weights, inner=inner: objective(js.Transformed(inner, direction(weights)), rows)
        )(MATRIX)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


@pytest.mark.parametrize("join", [js.stack, list])
def test_a_program_does_not_grow_with_the_number_of_alike_kernels(join):
    def count_operations(length):
        kernel = js.WeightedSum(join([js.RBF(1.0 + k) for k in range(length)]))
        slope = jax.jit(jax.grad(lambda kernel: js.gram(kernel, X).sum()))
        return slope.lower(kernel).as_text().count("stablehlo.exponential")

    assert count_operations(40) == count_operations(4)


def test_only_the_features_that_reach_a_kernel_must_suit_it():
    rows = X * [1, -1]
    fine = js.OnColumns(js.ChiSquare(), [0]) + js.Transformed(js.ChiSquare(), jnp.abs)
    expected = reference.gram(js.ChiSquare(), X[:, :1]) + reference.gram(js.ChiSquare(), X)
    np.testing.assert_allclose(js.gram(fine, rows), expected, rtol=1e-6)
    assert js.SVC(kernel=fine).fit(rows, y).score(rows, y) > 0.7
    with pytest.raises(ValueError, match="what OnColumns or Transformed passes"):
        js.fit_svc(js.Transformed(js.ChiSquare(), -np.eye(2)), X, y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.Matern(nu=2), "nu must be 0.5, 1.5 or 2.5"),
        (lambda: js.RationalQuadratic(alpha=0), "alpha must be above 0"),
        (lambda: js.RationalQuadratic(alpha=[1, 2]), "alpha must be a scalar"),
        (lambda: js.Periodic(period=0), "period must be above 0"),
        (lambda: js.Periodic(period="day"), "period must be a number"),
        (lambda: js.Periodic([1, 2, 3]), "each of the 2 features"),
        (lambda: js.OnColumns(js.RBF(), [True, False]), "flatnonzero"),
        (lambda: js.OnColumns(js.RBF(), []), "column numbers"),
        (lambda: js.OnColumns(js.RBF(), [2]), "different ones of the 2 features"),
        (lambda: js.OnColumns(js.RBF(), [1, -1]), "different ones of the 2 features"),
        (lambda: js.Transformed(js.RBF(), [1, 2]), "must be a matrix"),
        (lambda: js.Transformed(js.RBF(), MATRIX.T), "a row for each of the 2 features"),
        (lambda: js.Transformed(js.RBF(), np.tanh), "jax.numpy"),
        (lambda: js.Squashed(js.RBF(), 0), "scale must be above 0"),
        (lambda: js.Squashed(js.RBF(), centre=[1, 2, 3]), "each of the 2 features"),
        (lambda: js.tabular_kernel(X), "number of X's columns"),
        (lambda: js.WeightedSum([]), "at least one kernel"),
        (lambda: js.WeightedSum(STACK, [1, 2]), "each of the 3 kernels"),
        (lambda: js.WeightedSum(STACK, [1, -2, 1]), "must not be negative"),
    ],
)
def test_misuse_is_explained(make, message):
    with pytest.raises(ValueError, match=message):
        js.fit_svc(make(), X, y)
