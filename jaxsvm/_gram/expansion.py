"""Kernel expansions Σⱼ wⱼ K(z, xⱼ) over support vectors, which differentiate tile by tile."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import current_device
from jaxsvm._core.record import Record
from jaxsvm._gram import rows as ops
from jaxsvm._gram.rows import Rows, take
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed


class Support(Record):
    """The rows that carry weight, listed group by group."""

    order: Any
    counts: Any  # (groups,)

    @classmethod
    def of(cls, mask: Array, group: Array | None = None, n_groups: int = 1) -> "Support":
        if group is None:
            order, count = ops.where_true(mask)
            return cls(order, count[None])
        return cls(*ops.sort_by_group(jnp.where(mask, group, n_groups), n_groups))


def expand(
    kernel: Kernel,
    queries: Rows,
    rows: Rows,
    weights: Array,
    support: Support,
    n_queries: Array | None = None,
) -> Array:
    """Per group, K(queries, rows) @ weights: shape (groups, queries, *weights.shape[1:]).

    Queries past `n_queries` may be left at 0. For a precomputed kernel, `rows` are column numbers.
    """
    device, n_groups, size = current_device(), len(support.counts), ops.count_rows(queries)
    width = min(len(weights), device.tile_columns // (1 if n_groups == 1 else 4))
    n_tiles = -(-size // (device.tile_rows * (8 if ops.is_sparse(rows) else 1)))
    height = -(-size // n_tiles)

    # Each tile of columns lies in one group. Those past the support are skipped.
    tile = jnp.arange(-(-len(weights) // width) + n_groups - 1)
    lengths = -(-support.counts // width)
    group = jnp.sum(tile[:, None] >= jnp.cumsum(lengths)[:-1], axis=1)
    skipped = (tile - (jnp.cumsum(lengths) - lengths)[group]) * width
    first = (jnp.cumsum(support.counts) - support.counts)[group] + skipped
    remaining = support.counts[group] - skipped

    def columns(first: Array, remaining: Array) -> tuple[Rows, Array]:
        used = jnp.arange(width) < remaining
        index = take(support.order, first + jnp.where(used, jnp.arange(width), 0))
        return ops.take_rows(rows, index), jnp.where(used, take(weights, index).T, 0).T

    centre = jnp.zeros(())
    if not (ops.is_sparse(rows) or isinstance(kernel, Precomputed)):
        centre = lax.stop_gradient(columns(first[0], remaining[0])[0].mean(axis=0))
    prepared = ops.prepare(kernel, queries, centre, jnp.float64)
    places = jnp.arange(n_tiles * height).reshape(n_tiles, height)

    def add_columns(total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
        first, remaining, group = tile

        def all_queries() -> Array:
            right, scale = columns(first, remaining)
            right = ops.prepare(kernel, right, centre, jnp.float64)

            @jax.checkpoint
            def product(tile: tuple[Array, Rows]) -> Array:
                index, left = tile
                left = ops.take_rows(prepared, index) if left is None else left
                return _if_needed(
                    None if n_queries is None else index[0] < n_queries,
                    lambda: ops.block_product(kernel, left, right, scale, True),
                    (height, *weights.shape[1:]),
                )

            return lax.map(product, (places, tiles)).reshape(total.shape[1:])

        return total.at[group].add(_if_needed(remaining > 0, all_queries, total.shape[1:])), None

    # Dense tiles are scanned over, so that their cotangents are written rather than scattered.
    tiles = None if ops.is_sparse(rows) else ops.take_rows(prepared, places)
    total = jnp.zeros((n_groups, places.size, *weights.shape[1:]))
    return lax.scan(jax.checkpoint(add_columns), total, (first, remaining, group))[0][:, :size]


def _if_needed(is_needed: Array | None, compute: Any, shape: tuple[int, ...]) -> Array:
    return compute() if is_needed is None else lax.cond(is_needed, compute, lambda: jnp.zeros(shape))
