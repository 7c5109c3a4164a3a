"""One set of operations for dense, sparse and precomputed rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import current_device
from jaxsvm._core.shards import Shards
from jaxsvm._gram.sparse import LARGEST_SPARSE_NORM, SparseRows, sparse_block
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import LARGEST_EXPANDED_NORM, RBF, Linear, Precomputed

_CENTRE_SAMPLE = 31  # rows
Rows = Any  # an (n, d) array, `SparseRows`, or what `prepare` made of either


def is_sparse(rows: Rows) -> bool:
    return isinstance(rows, SparseRows)


def map_rows(function: Callable[[Array], Array], rows: Rows) -> Rows:
    return rows.map_rows(function) if is_sparse(rows) else jax.tree.map(function, rows)


def count_rows(rows: Rows) -> int:
    return len(rows if is_sparse(rows) else jax.tree.leaves(rows)[0])


def take(array: Array, index: Array) -> Array:
    """`array[index]`, reading the last entry for an index past the end."""
    return jnp.take(array, index, axis=0, mode="clip")


def take_rows(rows: Rows, index: Array) -> Rows:
    return map_rows(lambda x: take(x, index), rows)


def where_true(mask: Array) -> tuple[Array, Array]:
    """All positions, with the true ones first and in order; and how many are true."""
    if not current_device().is_cpu:
        return lax.top_k(mask.astype(jnp.float32), len(mask))[1], jnp.sum(mask, dtype=jnp.int32)

    def place(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        order, count = carry
        position = jnp.where(mask[i], count, len(mask) - 1 - (i - count))
        return lax.dynamic_update_index_in_dim(order, jnp.int32(i), position, 0), count + mask[i]

    start = jnp.zeros(len(mask), jnp.int32), jnp.int32(0)
    # XLA compiles a loop of scalars as one native function.
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(mask)), place, start)


def centre_of(kernel: Kernel, rows: Rows, order: Array, count: Any, shards: Shards) -> Array:
    """Each column's median over a sample of `rows[order[:count]]`, which no outlier can move."""
    if is_sparse(rows) or isinstance(kernel, Precomputed):
        return jnp.zeros(())
    places = (jnp.arange(_CENTRE_SAMPLE) * (count / _CENTRE_SAMPLE)).astype(int)
    sample = shards.gather(take(lax.stop_gradient(rows), take(order, places)))
    return jnp.sort(sample, axis=0)[len(sample) // 2]


def prepare(kernel: Kernel, rows: Rows, centre: Array, dtype: Any) -> Rows:
    if is_sparse(rows):
        return rows.replace(values=rows.values.astype(dtype))
    return kernel.prepare(rows, centre, dtype)


def block(kernel: Kernel, left: Rows, right: Rows, guarded: bool) -> Array:
    """K between prepared rows. For a precomputed kernel, `right` holds column numbers."""
    if isinstance(kernel, Precomputed):
        return jnp.take(left, right, axis=1, mode="clip")
    if is_sparse(left):
        return sparse_block(kernel, left, right, guarded)
    return kernel.block(left, right, guarded)


def block_product(kernel: Kernel, left: Rows, right: Rows, weights: Array, guarded: bool) -> Array:
    """K(left, right) @ weights."""
    matmul = functools.partial(jnp.matmul, precision="highest")
    if type(kernel) is Linear and not is_sparse(left):
        return matmul(left, matmul(right.T, weights.astype(left.dtype)))
    if type(kernel) is Linear and weights.ndim == 1:
        w = right.weighted_sum(weights.astype(left.values.dtype))
        return left.sum_entries(lambda values, columns: values * w[columns], jnp.zeros((), w.dtype))

    def apply(values: Array) -> Array:
        scale = weights.astype(values.dtype)
        # XLA fuses a product and a sum with the kernel's own arithmetic, but not a matrix product.
        return jnp.sum(values * scale, axis=1) if scale.ndim == 1 else matmul(values, scale)

    if type(kernel) is RBF and not is_sparse(left):
        return kernel.reduced_block(left, right, guarded, apply)
    return apply(block(kernel, left, right, guarded))


def entry_cost(kernel: Kernel, rows: Rows) -> float:
    """Roughly the nanoseconds that a CPU takes for one float32 entry."""
    if is_sparse(rows):
        return 1 + 0.2 * rows.values.size / len(rows)
    return 0.2 if isinstance(kernel, Precomputed) else kernel.entry_cost(rows.shape[1])


def error_scale(kernel: Kernel, rows: Rows, centre: Array, guarded: bool) -> Array | None:
    """Per row, an s such that an entry's rounding error is about ε·sᵢ·sⱼ; None if unknown."""
    if isinstance(kernel, Precomputed):
        return jnp.sqrt(jnp.max(jnp.abs(rows), axis=1))
    width = rows.shape[1]

    def total(
        function: Callable[..., Array], weights: Callable[..., Array], centred: bool
    ) -> Array:
        gamma = weights(width, jnp.float64)
        if is_sparse(rows):
            at_zero = function(jnp.zeros(width), gamma).sum()
            return rows.sum_entries(
                lambda values, columns: function(values, gamma[columns]), at_zero
            )
        return function(rows - centre if centred else rows, gamma).sum(axis=1)

    limit = LARGEST_SPARSE_NORM if is_sparse(rows) else LARGEST_EXPANDED_NORM
    squared = kernel.rounding(total, limit if guarded else jnp.inf)
    n_terms = rows.n_chunks * rows.values.shape[1] if is_sparse(rows) else width
    return None if squared is None else jnp.sqrt(squared * (0.5 + n_terms**0.5 / 16))


def sort_by_group(group: Array, n_groups: int) -> tuple[Array, Array]:
    """Positions in order of group, and each group's size. Group `n_groups` is left uncounted."""
    order = lax.top_k(-group.astype(jnp.float32), len(group))[1]
    return order, jnp.zeros(n_groups, jnp.int32).at[group].add(1, mode="drop")
