"""What a model predicts is what it saves, whatever is done to it after the fit."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from file_cases import FOUR, TWO, X, Z
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm as js

ARRAYS = ["dual_coef_", "support_vectors_", "n_support_", "support_"]
SIGNS = np.where(TWO == 7, 1, -1)


class Weighted(js.Kernel):
    layers: list

    def __call__(self, x, z):
        return jnp.dot(self.layers[0]["w"] * x, z)


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        js.save(model, tmp_path / "model.jaxsvm")
        return js.load(tmp_path / "model.jaxsvm", kernels=[Weighted])

    return reload


@pytest.fixture
def agreed(reloaded):
    """A model's decision values, which its saved and pickled copies must share."""

    def values(model):
        live = model.decision_function(Z)
        for twin in (reloaded(model), pickle.loads(pickle.dumps(model))):
            assert_array_equal(twin.decision_function(Z), live)
        return live

    return values


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_edits_in_place_are_refused(form, reloaded, agreed):
    fitted = js.SVC(gamma=[0.5, 1, 2]).fit(form(X), TWO)
    before = agreed(fitted)
    pickled = [pickle.loads(pickle.dumps(fitted, protocol)) for protocol in (4, 5)]
    for model in (fitted, copy.copy(fitted), copy.deepcopy(fitted), reloaded(fitted), *pickled):
        with pytest.raises(ValueError, match="read-only"):
            model.dual_coef_ *= 2
        arrays = [model.kernel_.gamma]
        for value in (getattr(model, name) for name in ARRAYS):
            arrays += [value.data, value.indices, value.indptr] if sp.issparse(value) else [value]
        for array in arrays:
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True
        assert_array_equal(agreed(model), before)


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, sp.csr_matrix, sp.csc_array])
def test_assigned_arrays_take_effect(form, agreed):
    model = js.SVC(kernel="linear").fit(X, TWO)
    sums = agreed(model) - model.intercept_
    model.dual_coef_ = form(2 * model.dual_coef_)
    assert_allclose(agreed(model) - model.intercept_, 2 * sums)
    model.support_vectors_ = form(3 * model.support_vectors_)
    model.intercept_ = 0
    assert_allclose(agreed(model), 6 * sums)


def test_an_assigned_array_is_copied(agreed):
    model = js.SVC().fit(X, TWO)
    model.dual_coef_ = mine = 2 * model.dual_coef_
    before = agreed(model)
    mine *= 2
    assert_array_equal(agreed(model), before)


def test_an_intercept_may_be_edited_in_place(agreed):
    model = js.SVC(decision_function_shape="ovo").fit(X, FOUR)
    before = agreed(model)
    model.intercept_[2] += 1
    assert_allclose(agreed(model), before + np.eye(6)[2])
    with pytest.raises(ValueError, match="read-only"):
        js.OneClassSVM().fit(X).offset_[0] = 1


def test_replacing_a_part_of_a_sparse_matrix_takes_effect(agreed):
    model = js.SVC().fit(sp.csr_array(X), TWO)
    sums = agreed(model) - model.intercept_
    model.dual_coef_.data = mine = 2 * model.dual_coef_.data
    assert_allclose(agreed(model) - model.intercept_, 2 * sums)
    mine *= 2
    assert_allclose(agreed(model) - model.intercept_, 2 * sums)


def test_the_fitted_kernel_is_a_copy_whose_parts_may_be_replaced(agreed):
    kernel = Weighted([{"w": np.ones(3)}])
    model = js.SVC(kernel=kernel).fit(X, TWO)
    sums = agreed(model) - model.intercept_
    kernel.layers[0]["w"] *= 5
    assert_allclose(agreed(model) - model.intercept_, sums)
    model.kernel_.layers[0]["w"] = np.full(3, 2.0)
    assert_allclose(agreed(model) - model.intercept_, 2 * sums)
    with pytest.raises(ValueError, match="read-only"):
        model.kernel_.layers[0]["w"] *= 2


@pytest.mark.parametrize(
    ("name", "change"),
    [(name, lambda x: x[..., 1:]) for name in [*ARRAYS, "intercept_"]]
    + [("intercept_", lambda x: [*x, 1]), ("support_", lambda x: x - len(X))],
)
def test_arrays_that_make_no_model_neither_predict_nor_save(name, change, tmp_path):
    model = js.SVC().fit(X, TWO)
    model.predict(Z)
    setattr(model, name, change(getattr(model, name)))
    with pytest.raises(ValueError, match="was altered"):
        model.predict(Z)
    for save in (js.save, js.save_libsvm):
        with pytest.raises(ValueError, match="was altered"):
            save(model, tmp_path / "model")


def test_parameters_set_after_the_fit(agreed, reloaded):
    model = js.SVC().fit(X, FOUR)
    before = agreed(model)
    model.set_params(kernel="precomputed", gamma=9, degree=1, C=5, class_weight="balanced")
    assert_array_equal(agreed(model), before)
    assert agreed(model.set_params(decision_function_shape="ovo")).shape == (len(Z), 6)
    model.set_params(decision_function_shape="ovr", break_ties=True)
    assert_array_equal(reloaded(model).predict(Z), model.predict(Z))
    with pytest.raises(ValueError, match="'C' parameter"):
        reloaded(model.set_params(C=None))


def test_a_function_of_two_data_sets_stays_with_its_model(reloaded):
    model = js.SVC(kernel=lambda A, B: np.asarray(A) @ np.asarray(B).T).fit(X, TWO)
    before = model.decision_function(Z)
    assert_array_equal(model.set_params(kernel="rbf").decision_function(Z), before)
    with pytest.raises(ValueError, match="is a function"):
        reloaded(model)


def test_a_pure_model_outlives_changes_to_its_arguments(agreed):
    rows, kernel = X.copy(), js.RBF([0.5, 1, 2])
    model = js.fit_svc(kernel, rows, SIGNS)
    before = agreed(model)
    rows *= 2
    kernel.gamma[0] = 9
    assert_array_equal(agreed(model), before)
    model.kernel.gamma[0] = 9
    assert not np.allclose(agreed(model), before)


def test_so_does_a_batch_and_each_of_its_members(agreed, reloaded):
    rows, gammas = np.stack([X, 0.1 * X]), np.array([0.3, 0.7])
    models = jax.vmap(lambda gamma, rows: js.fit_svc(js.RBF(gamma), rows, SIGNS))(gammas, rows)
    before = agreed(models[1])
    rows *= 2
    gammas *= 2
    assert_array_equal(agreed(models[1]), before)
    assert_array_equal(reloaded(models)[1].decision_function(Z), before)
