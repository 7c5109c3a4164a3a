"""Kernel expansions Σⱼ wⱼ K(z, xⱼ) over support vectors, which differentiate tile by tile."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import current_device, map_members
from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards
from jaxsvm._gram import rows as ops
from jaxsvm._gram.rows import Rows, take
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed

_FEWEST_ROUGH_QUERIES = 512
_ROUGH_EPSILON = 2.0**-22  # twice float32's, for the sum's own rounding
_TINY = 1e-15  # its square covers what float32 flushes to zero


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
    dtype: str = "float64",
) -> Array:
    """Per group, K(queries, rows) @ weights: shape (groups, queries, *weights.shape[1:]).

    Queries past `n_queries` may be left at 0. For a precomputed kernel, `rows` are column numbers.
    """
    device, n_groups, size = current_device(), len(support.counts), ops.count_rows(queries)
    width = min(len(weights), device.tile_columns // (1 if n_groups == 1 else 4))
    tallest = device.tile_rows * (8 if ops.is_sparse(rows) else 1)
    # Few queries may be needed, as for the free rows; shorter tiles then waste less.
    n_tiles = -(-size // (tallest if n_queries is None or dtype == "float32" else tallest // 4))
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

    centre = ops.centre_of(kernel, rows, support.order, support.counts.sum(), Shards())
    prepared = ops.prepare(kernel, queries, centre, dtype)
    places = jnp.arange(n_tiles * height).reshape(n_tiles, height)

    def add_columns(total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
        first, remaining, group = tile

        def all_queries() -> Array:
            right, scale = columns(first, remaining)
            right = ops.prepare(kernel, right, centre, dtype)

            def product(tile: tuple[Array, Rows]) -> Array:
                index, left = tile
                left = ops.take_rows(prepared, index) if left is None else left
                return _if_needed(
                    None if n_queries is None else index[0] < n_queries,
                    lambda: ops.block_product(kernel, left, right, scale, dtype == "float64"),
                    (height, *weights.shape[1:]),
                )

            sums = map_members(jax.checkpoint(product), (places, tiles), in_turn=True)
            return sums.reshape(total.shape[1:])

        sums = _if_needed(remaining > 0, all_queries, total.shape[1:])
        return total + sums if n_groups == 1 else total.at[group].add(sums), None

    # Dense tiles are scanned over, so that their cotangents are written rather than scattered.
    tiles = None if ops.is_sparse(rows) else jax.tree.map(lambda x: _cut(x, n_tiles), prepared)
    total = jnp.zeros((n_groups, places.size, *weights.shape[1:]))
    return lax.scan(jax.checkpoint(add_columns), total, (first, remaining, group))[0][:, :size]


def expand_for_signs(
    kernel: Kernel, queries: Rows, rows: Rows, weights: Array, support: Support, offset: Array
) -> Array:
    """K(queries, rows) @ weights + offset for one group, right in sign but not to the last digit.

    Many queries are done in float32, and those within its error bound of 0 again in float64.
    """
    size = ops.count_rows(queries)

    def exact(queries: Rows) -> Array:
        return expand(kernel, queries, rows, weights, support)[0] + offset

    if size < _FEWEST_ROUGH_QUERIES or ops.is_sparse(rows) or isinstance(kernel, Precomputed):
        return exact(queries)
    centre = ops.centre_of(kernel, rows, support.order, support.counts.sum(), Shards())
    of_queries, of_rows = (ops.error_scale(kernel, x, centre, False) for x in (queries, rows))
    if of_queries is None or of_rows is None:
        return exact(queries)
    reach = jnp.sum((jnp.abs(weights) + _TINY**2) * (of_rows + _TINY), where=weights != 0)
    error = _ROUGH_EPSILON * reach * (of_queries + _TINY) + _TINY**2
    n_rough = jnp.where(error.mean() < 0.5, size, 0)  # against a margin of 1, most would be redone
    rough = expand(kernel, queries, rows, weights, support, n_rough, "float32")[0] + offset
    doubtful, count = ops.where_true(
        ~((jnp.abs(rough) > error) & jnp.isfinite(rough) & (n_rough > 0))
    )
    height = size // 32

    def redo(i: Array, values: Array) -> Array:
        index = lax.dynamic_slice_in_dim(doubtful, i * height, height)
        return values.at[index].set(exact(take(queries, index)), unique_indices=True)

    return lax.fori_loop(0, -(-count // height), redo, rough)


def _cut(x: Array, n_tiles: int) -> Array:
    """Equal tiles of rows, of which the last ends in copies of the last row."""
    spare = jnp.broadcast_to(x[-1:], (-len(x) % n_tiles, *x.shape[1:]))
    return jnp.concatenate([x, spare]).reshape(n_tiles, -1, *x.shape[1:])


def _if_needed(is_needed: Array | None, compute: Callable[[], Array], shape: Any) -> Array:
    def widened() -> Array:
        return compute().astype(float)

    if is_needed is None:
        return widened()
    return lax.cond(is_needed, widened, lambda: jnp.zeros(shape))
