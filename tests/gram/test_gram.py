"""`gram` against NumPy, under each transformation, and within its memory ceiling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy import sparse
from small_problems import KERNELS, class_name

import jaxsvm as js

RNG = np.random.default_rng(0)
# Wider than one unrolled group of features, with zeros that rows share and an empty row.
X, Z = RNG.random((2, 12, 19)) * (RNG.random((2, 12, 19)) < 0.5)
X[3] = 0
EVERYTHING = sum(KERNELS[:4]) + 0.5 * KERNELS[4] * KERNELS[6] + KERNELS[5] + KERNELS[7]


def per_feature(kernel):
    return kernel.replace(gamma=np.linspace(0.1, 1, 19)) if hasattr(kernel, "gamma") else kernel


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("kernel", list(map(per_feature, KERNELS)), ids=class_name)
def test_values_symmetry_and_definiteness(kernel, form, x64):
    expected = reference.gram(kernel, X, Z)
    np.testing.assert_allclose(js.gram(kernel, form(X), form(Z)), expected, rtol=1e-12, atol=1e-14)
    K = np.asarray(js.gram(kernel, form(X)))
    np.testing.assert_allclose(K, K.T, rtol=1e-12, atol=1e-14)
    is_definite = np.linalg.eigvalsh(K)[0] > -1e-12 * np.trace(K)
    assert is_definite != isinstance(kernel, js.Sigmoid)


def test_tiles_that_do_not_divide_the_rows():
    left, right = (np.random.default_rng(n).random((n, 3)) for n in (333, 4001))
    kernel = js.RBF() + js.Laplacian()
    expected = reference.gram(kernel, left, right)
    np.testing.assert_allclose(js.gram(kernel, left, right), expected, rtol=2e-7)


def test_distant_points_do_not_cancel():
    rows = np.array([[0.0], [0.5], [1.7e9], [1.7e9 + 0.5]])
    np.testing.assert_allclose(js.gram(js.RBF(), rows), reference.gram(js.RBF(), rows), atol=1e-7)


def test_the_result_has_the_precision_of_the_rows(x64):
    assert js.gram(js.Linear(), X.astype(np.float32)).dtype == np.float32
    assert js.gram(js.Linear(), X).dtype == np.float64


def test_precomputed_is_the_matrix_itself():
    np.testing.assert_allclose(js.gram(js.Precomputed(), X), X, rtol=1e-7)
    with pytest.raises(ValueError, match="there is no Z"):
        js.gram(js.Precomputed(), X, Z)


def test_vmap_over_kernels_and_rows_inside_jit():
    kernels = [js.RBF(gamma) for gamma in (0.1, 1.0, 3.0)]
    each_rows = jax.vmap(js.gram, in_axes=(None, 0))
    K = jax.jit(jax.vmap(each_rows, in_axes=(0, None)))(js.stack(kernels), np.stack([X, Z]))
    expected = [[reference.gram(kernel, rows) for rows in (X, Z)] for kernel in kernels]
    np.testing.assert_allclose(K, expected, rtol=1e-5)


def test_gradients_of_every_kernel_match_finite_differences():
    rng = np.random.default_rng(1)
    rows, weights = rng.uniform(0.2, 1, (5, 2)), rng.normal(size=(5, 5))
    gradient = jax.jit(jax.grad(lambda *given: jnp.sum(weights * js.gram(*given)), (0, 1)))
    leaves, tree = jax.tree.flatten((EVERYTHING, rows))
    for place, slope in enumerate(jax.tree.leaves(gradient(EVERYTHING, rows))):
        direction = rng.normal(size=slope.shape)
        ends = [
            tree.unflatten([*leaves[:place], leaves[place] + h * direction, *leaves[place + 1 :]])
            for h in (1e-6, -1e-6)
        ]
        change = np.sum(weights * (reference.gram(*ends[0]) - reference.gram(*ends[1])))
        assert np.sum(slope * direction) == pytest.approx(change / 2e-6, rel=1e-4, abs=1e-5)
    rows[:2, 0] = 0  # a histogram bin that is empty in two rows
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(gradient(EVERYTHING, rows)))


def test_forward_derivative_on_sparse_rows():
    slope = jax.jacfwd(lambda gamma: js.gram(js.RBF(gamma), sparse.csr_array(X)).sum())(0.3)
    K = reference.gram(js.RBF(0.3), X)
    assert slope == pytest.approx(np.sum(K * np.log(K)) / 0.3, rel=1e-5)


def cauchy(x, z):
    return 1 / (1 + jnp.sum((x - z) ** 2))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "grad"])
def test_no_kernel_holds_a_pair_by_feature_array(transform):
    n, width = 4096, 128
    kernel = js.RBF() + js.Laplacian() + cauchy
    function = jax.jit(transform(lambda rows: js.gram(kernel, rows).sum()))
    compiled = function.lower(jax.ShapeDtypeStruct((n, width), np.float32)).compile()
    # As much as six of the 128 float32 matrices that such an array would be.
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * n * n


def test_bad_rows_are_named_or_give_nan():
    kernel = per_feature(js.ChiSquare())
    with pytest.raises(ValueError, match="Negative.*column 0 of Z"):
        js.gram(kernel, X, Z - 1)
    with pytest.raises(ValueError, match="Z has 18 columns, but 19"):
        js.gram(kernel, X, Z[:, 1:])
    assert np.isnan(jax.jit(js.gram)(kernel, X, Z - 1)).all()
