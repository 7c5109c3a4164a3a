"""A fit inside a larger JAX program: class scores, loops, strict settings and export."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from differences import CLASSES, EXACT, KERNEL, LABELS, X, Z, assert_gradients

import jaxsvm as js


def test_class_scores_of_two_classes_are_logistic_log_probabilities():
    model = js.fit_svc(KERNEL, X, LABELS)
    positive = 1 / (1 + np.exp(-2 * model.decision_function(Z)))
    expected = np.stack([1 - positive, positive], axis=1)
    np.testing.assert_allclose(np.exp(model.class_scores(Z)), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="needs a classifier"):
        js.fit_one_class(KERNEL, X).class_scores(Z)


def test_class_scores_of_a_batch_of_several_classes():
    models = jax.vmap(lambda C: js.fit_multiclass(KERNEL, X, CLASSES, C))(jnp.array([1.0, 9.0]))
    a, b, c = np.exp(2 * np.moveaxis(models.decision_function(X), -1, 0))
    expected = -np.log1p(np.stack([1 / a + 1 / b, a + 1 / c, b + c], axis=-1))
    np.testing.assert_allclose(models.class_scores(X), expected, rtol=1e-5, atol=1e-6)
    assert np.mean(expected.argmax(axis=-1) == models.predict(X)) > 0.95


def test_class_scores_have_a_gradient():
    def scores(point):
        model = js.fit_multiclass(KERNEL, point["X"], CLASSES, 3.0, solver=EXACT)
        return {"scores": model.class_scores(Z)}

    assert_gradients(scores, {"X": X})


def test_the_first_state_of_cv_loss_suits_jit_and_scan():
    free, constrain = js.unconstrain({"kernel": KERNEL, "nu": 0.4})
    optimizer, traces = optax.adam(0.2), []

    def objective(free, state):
        return js.cv_loss(js.fit_nu_svr, X=X, y=X[:, 0], cv=2, C=2, init=state, **constrain(free))

    @jax.jit
    def step(carry, _):
        traces.append(None)
        free, memory, state = carry
        (loss, state), slope = jax.value_and_grad(objective, has_aux=True)(free, state)
        change, memory = optimizer.update(slope, memory)
        return (optax.apply_updates(free, change), memory, state), loss

    first_loss, state = objective(free, None)
    first = free, optimizer.init(free), state
    losses = jax.lax.scan(step, first, length=3)[1]
    assert losses[2] < losses[1] < losses[0] == pytest.approx(float(first_loss), rel=0.01)
    second = jax.eval_shape(step, first, None)[0]
    assert jax.tree.leaves(jax.eval_shape(lambda: first)) == jax.tree.leaves(second)
    assert len(traces) == 1


def test_strict_promotion_changes_nothing():
    mixed = js.WeightedSum([js.Periodic() + 1, 2 * js.Transformed(js.Matern(), np.eye(3))])

    def results():
        free, constrain = js.unconstrain({"kernel": KERNEL, "C": 3.0})
        model = js.fit_multiclass(KERNEL, X, jnp.asarray(CLASSES))
        jax.eval_shape(lambda y: js.cv_loss(js.fit_svr, KERNEL, X, y), LABELS)
        return (
            js.fit_svc(js.RBF(), X, LABELS).predict(Z),
            js.SVC().fit(X, CLASSES).decision_function(Z),
            model.class_scores(Z),
            mixed(jnp.arange(3), X[0]),
            jax.grad(lambda p: js.cv_loss(js.fit_svc, X=X, y=LABELS, **constrain(p))[0])(free),
        )

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = results()
    jax.tree.map(np.testing.assert_array_equal, strict, results())


@pytest.mark.parametrize("method", ["decision_function", "predict", "class_scores"])
def test_export_for_any_number_of_rows(method):
    models = jax.vmap(lambda C: js.fit_multiclass(KERNEL, X, CLASSES, C))(jnp.array([1.0, 9.0]))
    model = js.fit_svc(KERNEL, X, LABELS) if method == "decision_function" else models
    function = getattr(model, method)
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    exported = jax.export.export(jax.jit(function))(kind)
    for rows in (X[:1].astype(np.float32), np.tile(X, (3, 1)).astype(np.float32)):
        np.testing.assert_allclose(exported.call(rows), function(rows), atol=1e-5)
