"""Kernels as values: formulas, arithmetic, pytree structure and stacking."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from small_problems import KERNELS, class_name

import jaxsvm as js

A, B, C = js.RBF(0.5), js.Linear(), js.Laplacian(2.0)
POINTS = np.array([[0.5, 0.0, 2.0], [1.5, 0.0, 0.25]])


def value(kernel):
    return float(kernel(*POINTS))


@pytest.mark.parametrize("kernel", KERNELS, ids=class_name)
def test_formula_for_one_pair(kernel, x64):
    assert value(kernel) == pytest.approx(reference.gram(kernel, POINTS)[0, 1], rel=1e-13)


def test_sums_products_and_multiples_nest(x64):
    a, b, c = map(value, (A, B, C))
    assert value((A + B) * C) == pytest.approx((a + b) * c)
    assert value(A + B * C) == pytest.approx(a + b * c)
    assert value(2 * (A * (B + 3 * C) + A)) == pytest.approx(2 * (a * (b + 3 * c) + a))
    assert value(sum([A, B, C])) == pytest.approx(a + b + c)
    assert value(jnp.dot + A * jnp.dot) == pytest.approx(b + a * b)


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), np.int64(2), np.array(2), jnp.array(2)])
def test_any_scalar_multiplies_from_either_side(scale):
    assert scale * A == A * scale == 2.0 * A
    assert jnp.issubdtype(jnp.result_type((scale * A).scale), jnp.floating)


def test_offsets_powers_and_quotients(x64):
    a, b = value(A), value(B)
    assert value(A + 1.5) == value(1.5 + A) == pytest.approx(a + 1.5)
    assert value((B + 1) ** 3) == pytest.approx((b + 1) ** 3)
    assert A / 2 == 0.5 * A and np.float64(1) + A == A + 1
    assert repr(2 * (B + 1) ** 2 * (A + 1)) == "2 * (Linear() + 1) ** 2 * (RBF(gamma=0.5) + 1)"


def test_a_stack_is_indexed_by_its_members():
    stacked = js.stack([scale * js.RBF([scale, 2, 3]) for scale in (1, 2, 3, 4)])
    assert stacked[3] == stacked[-1] == 4 * js.RBF([4, 2, 3])
    assert [member.scale for member in stacked[1:3]] == [2, 3]
    assert jax.jit(lambda k: stacked[k].scale)(2) == 3
    for alone in (A, B):
        with pytest.raises(TypeError, match="not a stack"):
            alone[0]


@pytest.mark.parametrize("other", ["2", None, [1, 2]])
def test_arithmetic_refuses_other_things(other):
    with pytest.raises(TypeError):
        A * other
    with pytest.raises(TypeError):
        A + other


def test_every_kernel_class_has_its_own_tree_definition():
    kernels = [*KERNELS, js.Precomputed(), A + B, A * B, B + A, 2 * A, js.Polynomial(degree=5)]
    for one, other in itertools.combinations(kernels, 2):
        assert jax.tree.structure(one) != jax.tree.structure(other), (one, other)


def test_hyperparameters_are_float_leaves_and_degree_is_static():
    leaves = jax.tree.leaves_with_path(js.Polynomial(gamma=2, coef0=1, degree=4))
    assert [(jax.tree_util.keystr(path), type(leaf)) for path, leaf in leaves] == [
        (".gamma", float),
        (".coef0", float),
    ]
    assert jax.grad(lambda kernel: kernel(*POINTS))(js.RBF(1)).gamma < 0


@pytest.mark.parametrize("container", [list, tuple, np.array, jnp.array, pd.Series])
def test_gamma_per_feature_is_one_leaf(container):
    (gamma,) = jax.tree.leaves(js.RBF(container([1, 2, 3])))
    assert isinstance(gamma, np.ndarray | jax.Array) and gamma.dtype.kind == "f"


def test_kernels_are_frozen_values():
    kernel = 2 * js.RBF([1.0, 2.0]) + B
    assert pickle.loads(pickle.dumps(kernel)) == kernel != 2 * js.RBF([1.0, 3.0]) + B
    assert len({A, js.RBF(0.5), js.Laplacian(0.5), A.replace(gamma=1)}) == 3
    with pytest.raises(AttributeError):
        A.gamma = 1.0


def test_reprs_are_short_and_keep_the_nesting():
    assert repr(2 * (A + B) * C) == "2 * (RBF(gamma=0.5) + Linear()) * Laplacian(gamma=2)"
    assert repr(js.RBF(np.ones(100))) == "RBF(gamma=float64[100])"
    assert repr(jax.eval_shape(lambda: A)) == "RBF(gamma=float32[])"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.Polynomial(degree=2.5), "degree must be a whole number"),
        (lambda: js.ANOVA(degree=-1), "degree must be a whole number"),
        (lambda: A**0.5, "degree must be a whole number"),
        (lambda: js.fit_svc(A + -1, POINTS, [-1, 1]), "must not be negative"),
        (lambda: js.RBF("scale"), "gamma must be a number"),
        (lambda: A(POINTS, POINTS), "Use gram"),
        (lambda: value(np.ones(2) * A), "multiplier must be a scalar"),
        (lambda: js.gram(js.Precomputed() + A, POINTS), "cannot be called or combined"),
        (lambda: js.stack([]), "at least one kernel"),
    ],
)
def test_misuse_is_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_stack_adds_a_first_axis_to_every_leaf():
    stacked = js.stack([scale * js.RBF([scale, 2, 3]) + B for scale in (1, 2)])
    assert [leaf.shape for leaf in jax.tree.leaves(stacked)] == [(2,), (2, 3)]


@pytest.mark.parametrize(
    "kernels",
    [
        [A, A, C],
        [A, A, js.RBF([1.0, 2.0])],
        [A + B, A + B, A * B],
        [js.Polynomial(degree=degree) for degree in (2, 2, 3)],
    ],
)
def test_stack_names_the_kernel_that_differs(kernels):
    with pytest.raises(ValueError, match="Kernels 0 and 2 differ in structure"):
        js.stack(kernels)
