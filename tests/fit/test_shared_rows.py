"""A batch of models holds shared training rows once, and shares a common kernel's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm as js

X = np.random.default_rng(0).normal(size=(40, 300)).astype("float32")
y, LABELS, Z = np.sign(X[:, 0]), np.arange(40) % 3, X[:7] + 0.5
COSTS, GAMMAS = np.array([0.1, 1, 10], "float32"), np.array([0.002, 0.004], "float32")


def fit(C, gamma=0.002, rows=X, init=None):
    return js.fit_svc(js.RBF(gamma), rows, y, C, init=init)


def copies_of_rows(tree):
    return round(sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / X.nbytes)


def test_eager_jitted_and_loaded_batches_hold_the_rows_once(tmp_path):
    eager = jax.vmap(fit)(COSTS)
    jitted = jax.jit(jax.vmap(fit, (0, None, None)))(COSTS, 0.002, X)
    js.save(eager, tmp_path / "batch")
    expected = [fit(C).decision_function(Z) for C in COSTS]
    for models in (eager, jitted, js.load(tmp_path / "batch")):
        assert copies_of_rows(models) == copies_of_rows(models[1:]) == 1
        assert_allclose(models.decision_function(Z), expected, atol=5e-3)
    assert jax.tree.structure(eager[0]) == jax.tree.structure(fit(1.0))


def test_only_the_axes_along_which_rows_differ_hold_copies():
    tables = np.stack([X, 1.5 * X])
    models = jax.vmap(lambda rows: jax.vmap(lambda C: fit(C, rows=rows))(COSTS))(tables)
    assert copies_of_rows(models) == 2 and copies_of_rows(models[1]) == 1
    expected = np.array([[fit(C, rows=t).decision_function(Z) for C in COSTS] for t in tables])
    mask = np.array([[True, False, False], [False, False, True]])
    for index in [..., (1, 2), (slice(None), 1), (np.array([1, 0]), 2), mask]:
        assert_allclose(models[index].decision_function(Z), expected[index], atol=1e-6)


def test_a_batch_goes_through_vmap_and_loops():
    models = jax.vmap(fit)(COSTS)
    expected = models.decision_function(Z)
    assert_allclose(jax.vmap(lambda m: m.decision_function(Z))(models), expected, atol=1e-6)
    last = jax.tree.map(lambda x: x[2], models)
    assert_allclose(last.decision_function(Z), expected[2], atol=1e-6)
    looped = jax.lax.map(lambda i: models[i].decision_function(Z), jnp.arange(3))
    assert_allclose(looped, expected, atol=1e-6)

    def restarted(C):
        return jax.lax.scan(lambda m, _: (fit(C, init=m), None), fit(C / 2), length=2)[0]

    assert_allclose(jax.vmap(restarted)(COSTS).decision_function(Z), expected, atol=5e-3)


def test_batches_that_are_joined_or_sliced_leaf_by_leaf(tmp_path):
    def join(*batches):  # as `lax.map` does, when it is given a `batch_size`
        return jax.tree.map(lambda *x: jnp.concatenate(x), *batches)

    models, others = (jax.vmap(fit, (0, None, None))(COSTS, 0.002, rows) for rows in (X, 2 * X))
    expected = np.tile(models.decision_function(Z), (2, 1))
    js.save(joined := join(models, models), tmp_path / "batch")
    for batch in (joined, joined[:], js.load(tmp_path / "batch")):
        assert_allclose(batch.decision_function(Z), expected, atol=1e-6)
    for broken in (join(models, others), jax.tree.map(lambda x: x[1:], models)):
        with pytest.raises(ValueError, match="its own rows"):
            broken.predict(Z)
    copies = jax.vmap(lambda i: models[i])(jnp.arange(3))
    sliced = jax.tree.map(lambda x: x[1:], copies)
    assert_allclose(sliced.decision_function(Z), expected[1:3], atol=1e-6)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_members_with_one_kernel_predict_together(form, n_classes, monkeypatch):
    def one(gamma, C):
        if n_classes == 2:
            return fit(C, gamma, form(X))
        return js.fit_multiclass(js.RBF(gamma), form(X), LABELS, C)

    models = jax.vmap(jax.vmap(one, (0, None)), (None, 0))(GAMMAS, np.array([1, -1, 10], "float32"))
    alone = [[models[i, j] for j in range(2)] for i in range(3)]
    values = [[model.decision_function(Z) for model in line] for line in alone]
    labels = [[model.predict(Z) for model in line] for line in alone]
    calls, evaluate = [], js.Model._evaluate_rows
    monkeypatch.setattr(js.Model, "_evaluate_rows", lambda *a: calls.append(a) or evaluate(*a))
    assert_allclose(models.decision_function(Z), values, atol=1e-6)
    assert len(calls) == len(GAMMAS) and np.isnan(values[1]).all()
    assert_array_equal(models.predict(Z), labels)
