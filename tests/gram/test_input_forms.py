"""Sparse, precomputed and other forms of the same rows give the same model."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from jax.experimental.sparse import BCOO
from scipy import sparse
from small_problems import KERNELS, QUERIES, assert_same_function, fit, problem

import jaxsvm as js

KERNEL, TIGHT = js.RBF(0.7), js.SMO(tol=1e-7)
X, y = problem()
THIN = np.where(X > 1, X, 0)


def test_a_sparse_fit_with_all_eight_kernels():
    kernel = sum(KERNELS)
    model = js.fit_svc(kernel, sparse.csr_array(THIN), y, 3.0, solver=TIGHT)
    reference.assert_optimal("svc", kernel, THIN, y, model.exact_coef, C=3.0, tol=1e-7)
    dense = js.fit_svc(js.Precomputed(), reference.gram(kernel, THIN), y, 3.0, solver=TIGHT)
    expected = dense.decision_function(reference.gram(kernel, QUERIES, THIN))
    np.testing.assert_allclose(model.decision_function(QUERIES), expected, atol=1e-4)


def test_a_dense_model_takes_every_sparse_format():
    model = js.fit_svc(KERNEL, X, y)
    coo = sparse.coo_array(THIN)
    halves = sparse.coo_array((np.tile(coo.data / 2, 2), np.tile(coo.coords, 2)), coo.shape)
    expected = model.decision_function(THIN)
    for Z in (halves, coo.tocsc(), coo.tolil(), sparse.csr_matrix(THIN, dtype=np.float32)):
        np.testing.assert_allclose(model.decision_function(Z), expected, atol=1e-6)
    nothing = model.decision_function(sparse.csr_array(X.shape))
    np.testing.assert_allclose(nothing, model.decision_function(0 * X), atol=1e-6)
    with pytest.raises(ValueError, match="NaN.*column 1 of Z"):
        model.predict(sparse.csr_array(THIN * [1, np.nan]))


@pytest.mark.parametrize(
    ("kernel", "rows", "message"),
    [
        (KERNEL, sparse.csr_array(1j * X), "must be real"),
        (KERNEL, BCOO((np.ones(1), np.zeros((1, 2), int)), shape=X.shape), "SciPy sparse"),
        (js.Precomputed(), sparse.eye(len(X)), "must be dense"),
    ],
)
def test_unsupported_sparse_rows(kernel, rows, message):
    with pytest.raises(ValueError, match=message):
        js.fit_svc(kernel, rows, y)


@pytest.mark.parametrize("name", ["svc", "nu_svr", "multiclass"])
def test_precomputed(name):
    X, y = problem(name)
    model = fit(name, js.Precomputed(), reference.gram(KERNEL, X), y, solver=TIGHT)
    values = model.decision_function(reference.gram(KERNEL, QUERIES[:7], X))
    expected = fit(name, KERNEL, X, y, solver=TIGHT).decision_function(QUERIES)[:7]
    np.testing.assert_allclose(values, expected, atol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        jnp.asarray,
        lambda a: a.astype(np.float32),
        lambda a: a.astype(object),
        lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a),
    ],
)
def test_array_likes(convert):
    model = js.fit_svc(KERNEL, convert(X), convert(y), solver=TIGHT)
    assert_same_function(model, js.fit_svc(KERNEL, X, y, solver=TIGHT), queries=convert(QUERIES))


def test_a_traced_kernel_on_one_sparse_column_does_not_abort(run_script):
    code = """
import jax, numpy as np, scipy.sparse, jaxsvm as js
rows = scipy.sparse.csr_array(np.arange(40.0)[:, None])
print(jax.jit(lambda kernel: js.gram(kernel, rows))(js.Laplacian(1.0))[3, 4])
"""
    assert float(run_script(code)) == pytest.approx(np.exp(-1))
