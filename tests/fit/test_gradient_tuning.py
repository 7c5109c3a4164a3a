"""`unconstrain` and `cv_loss`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.model_selection import KFold, cross_val_predict

import jaxsvm as js

random = np.random.default_rng(0)
X = random.normal(size=(64, 3))
TARGETS = np.sin(2 * X[:, 0]) + 0.2 * random.normal(size=64)
LABELS, WEIGHTS = np.sign(TARGETS), random.uniform(0.5, 2, 64)
SPLITS = list(KFold(3).split(X))  # of unequal sizes
KERNEL, EXACT = js.RBF(np.full(3, 0.5)), js.SMO(tol=1e-10)


def test_unconstrain_round_trips_and_keeps_each_parameter_in_its_range():
    kernel = 2 * js.RBF(np.array([0.5, 0.0])) + js.Sigmoid(0.1, -1.0)
    start = {"kernel": kernel, "C": 10, "nu": 0.25, "epsilon": 0.0, "net": [np.array([-1.0])]}
    free, constrain = js.unconstrain(start)
    assert free["kernel__left__scale"] == pytest.approx(np.log(2))
    assert free["kernel__right__coef0"] == -1 and free["net__0"] == -1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), constrain(free), start)
    for shift in (-9, 9):
        moved = constrain({name: value + shift for name, value in free.items()})
        gamma = moved["kernel"].left.kernel.gamma
        assert moved["C"] > 0 and 0 < moved["nu"] < 1 and gamma[0] > 0
        assert gamma[1] == moved["epsilon"] == 0


def test_a_hard_margin_stays_hard_and_has_a_finite_gradient():
    free, constrain = js.unconstrain({"C": np.inf})
    value, slope = jax.value_and_grad(lambda free: 1 / constrain(free)["C"])(free)
    assert value == slope["C"] == 0


def test_frozen_names_a_leaf_or_a_whole_part():
    kernel = js.Polynomial(0.5, 1.0) + js.RBF(2.0) * js.Laplacian()
    free, constrain = js.unconstrain(kernel, frozen=["left", "right__right__gamma"])
    assert list(free) == ["right__left__gamma"] and constrain(free).left == kernel.left
    with pytest.raises(ValueError, match="'lef', but the parameters are"):
        js.unconstrain(kernel, frozen="lef")
    with pytest.raises(ValueError, match="gamma must lie between 0 and inf"):
        js.unconstrain(js.RBF(-1.0))


def loss_of(kernel, init=None, y=LABELS, cv=SPLITS, **options):
    options = {"sample_weight": WEIGHTS, "C": 2.0, "solver": EXACT} | options
    return js.cv_loss(js.fit_svc, kernel, X, y, cv=cv, init=init, **options)


def held_out(estimator, y, method):
    weights = {"sample_weight": WEIGHTS}
    return cross_val_predict(estimator, X, y, cv=SPLITS, method=method, params=weights)


def test_the_loss_is_that_of_libsvm_on_the_same_folds(x64):
    values = held_out(svm.SVC(C=2, gamma=0.5, tol=1e-8), LABELS, "decision_function")
    expected = np.average(np.log1p(np.exp(-2 * LABELS * values)), weights=WEIGHTS)
    assert loss_of(KERNEL)[0] == pytest.approx(expected, rel=1e-5)
    hinge = loss_of(KERNEL, loss=lambda f, y: jnp.maximum(0, 1 - y * f))[0]
    assert hinge == pytest.approx(np.average((1 - LABELS * values).clip(0), weights=WEIGHTS), 1e-5)


def test_the_gradient_matches_differences_and_a_warm_start_saves_steps(x64):
    (_, state), slope = jax.value_and_grad(loss_of, has_aux=True)(KERNEL)
    step = 1e-6 * np.array([1.0, -2.0, 0.5])
    (up, warm), (down, _) = (loss_of(js.RBF(KERNEL.gamma + s), state) for s in (step, -step))
    assert float(slope.gamma @ step) == pytest.approx(float(up - down) / 2, rel=1e-4)
    assert all(a.info.n_iter < b.info.n_iter for a, b in zip(warm, state, strict=True))


def test_under_jit_with_traced_labels_in_32_bit_mode():
    with jax.enable_x64():
        (expected, _), wanted = jax.device_get(
            jax.value_and_grad(loss_of, has_aux=True)(KERNEL, cv=3)
        )
    state = loss_of(js.RBF(np.ones(3)), cv=3)[1]
    step = jax.value_and_grad(lambda *arguments: loss_of(*arguments, cv=3), has_aux=True)
    (value, after), slope = jax.jit(step)(KERNEL, state, LABELS)
    np.testing.assert_allclose([value, *slope.gamma], [expected, *wanted.gamma], rtol=1e-4)
    assert jax.tree.structure(after) == jax.tree.structure(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "cv must be from 2"),
        ({"cv": []}, "at least one split"),
        ({"y": LABELS[1:]}, "one value for each"),
        ({"init": [None]}, "state that cv_loss returned"),
        ({"loss": lambda f, y: f.sum()}, "one value per row"),
        ({"sample_weight": np.zeros(64)}, "not all zero"),
    ],
)
def test_bad_arguments_are_named(x64, options, message):
    with pytest.raises(ValueError, match=message):
        loss_of(KERNEL, **options)


def test_what_has_no_differentiable_loss_is_refused():
    with pytest.raises(ValueError, match="takes y"):
        js.cv_loss(js.fit_one_class, KERNEL, X, LABELS)
    with pytest.raises(ValueError, match="toarray"):
        js.cv_loss(js.fit_svc, KERNEL, sp.csr_array(X), LABELS)
