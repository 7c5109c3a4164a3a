"""Budgets for the operations in each program, which are what compiling it costs."""

import jax
import numpy as np
import pytest

import jaxsvm as js
from jaxsvm._gram import leaves
from jaxsvm._gram.dense import DenseRows
from jaxsvm._solvers import inner_loop

pytestmark = pytest.mark.usefixtures("on_cpu")


def count_operations(function, *args):
    """StableHLO operations, which depend less on the versions of XLA than its fusions do."""
    return jax.jit(function).lower(*args).as_text().count("stablehlo.")


def held_out_loss(gamma, C, X, y, queries):
    return js.fit_svc(js.RBF(gamma), X, y, C).decision_function(queries).sum()


@pytest.mark.parametrize(
    ("n", "for_fit", "for_gradient"), [(25, 2000, 2650), (1000, 2800, 4700), (10_000, 5700, 9200)]
)
def test_a_jitted_fit_and_its_gradient(n, for_fit, for_gradient):
    shapes = [(), (), (n, 10), (n,), (200, 10)]
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    sizes = [count_operations(f, *args) for f in (held_out_loss, jax.grad(held_out_loss, (0, 1)))]
    assert sizes[0] <= for_fit and sizes[1] <= for_gradient, sizes


def test_the_leaves(x64):
    kernel = js.RBF(np.float64(1))
    rows = kernel.prepare(DenseRows(np.zeros((1024, 16))), None, "float32")
    square, table = np.zeros((1024, 1024), np.float32), inner_loop._Call.blank(1024, np.float32)
    sizes = [
        count_operations(lambda *a: inner_loop._inner_loop("plain", *a), square, table),
        count_operations(lambda *a: leaves._block_leaf("float32", *a), kernel, rows, rows),
        count_operations(leaves._product_leaf, kernel, rows, rows, np.zeros(1024)),
    ]
    assert np.all(np.array(sizes) <= [380, 20, 30]), sizes
