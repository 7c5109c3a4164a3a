"""The one tiler: loops over a few rows at a time, so that memory stays linear in their number."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Prepared, first_rows, map_rows, split_rows
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.executors import Array, Scalar, T, namespace, on_host

_ONE_TILE = 2**20  # entries; up to here a loop would cost more to compile than it saves


class Tiling(NamedTuple):
    """How to go through a list of rows."""

    size: int  # of a tile
    n_needed: Scalar | None = None  # traced: tiles that start past this many rows are skipped
    is_differentiable: bool = False  # in reverse mode, which needs a loop of fixed length


def fold_tiles(add: Callable[[T, Prepared], T], total: T, rows: Prepared, tiling: Tiling) -> T:
    """Apply `add(total, tile)` for each tile. Traced, the last ends in copies of the last row."""
    n, size = len(first_rows(rows)), tiling.size
    if n <= size:
        return add(total, rows)
    if _is_on_host(rows):
        for start in range(0, n, size):
            total = add(total, slice_rows(rows, start, size))
        return total
    tiles, join, n_needed = _cut(rows, tiling)
    if not tiling.is_differentiable:
        return lax.fori_loop(0, n_needed, lambda i, t: add(t, join(_tile(tiles, i))), total)

    @jax.checkpoint  # or reverse mode would keep every tile's kernel values
    def step(total: T, numbered: tuple[Scalar, Any]) -> tuple[T, None]:
        i, tile = numbered
        return _if_below(i, n_needed, lambda: add(total, join(tile)), lambda: total), None

    return lax.scan(step, total, (jnp.arange(-(-n // size)), tiles))[0]


def map_tiles(
    function: Callable[[Prepared], Array], rows: Prepared, tiling: Tiling, line: Array
) -> Array:
    """Join a row-wise `function` of each tile. `line` is the result for a row that is skipped."""
    n = len(first_rows(rows))
    if n <= tiling.size:
        return function(rows)
    n_tiles = -(-n // tiling.size)
    size = -(-n // n_tiles)
    if _is_on_host(rows):
        return np.concatenate([function(slice_rows(rows, i, size)) for i in range(0, n, size)])
    tiles, join, n_needed = _cut(rows, tiling._replace(size=size))

    def fill(i: Scalar, results: Array) -> Array:
        return lax.dynamic_update_index_in_dim(results, function(join(_tile(tiles, i))), i, 0)

    @jax.checkpoint
    def result(numbered: tuple[Scalar, Any]) -> Array:
        i, tile = numbered
        skipped = jnp.broadcast_to(line, (size, *line.shape))
        return _if_below(i, n_needed, lambda: function(join(tile)), lambda: skipped)

    if tiling.is_differentiable:
        results = lax.map(result, (jnp.arange(-(-n // size)), tiles))
    else:
        start = jnp.broadcast_to(line, (-(-n // size), size, *line.shape))
        results = lax.fori_loop(0, n_needed, fill, start)
    return results.reshape(-1, *line.shape)[:n]


def slice_rows(rows: Prepared, start: int, size: int) -> Prepared:
    return map_rows(lambda x: x[start : start + size], rows)


def _is_on_host(rows: Prepared) -> bool:
    return on_host(first_rows(rows).entries)


def _cut(rows: Prepared, tiling: Tiling) -> tuple[Any, Callable[[Any], Prepared], Scalar]:
    """The tiles along a first axis, the function that makes rows of one, and how many matter."""
    arrays, join = split_rows(rows)
    n_tiles = -(-len(first_rows(rows)) // tiling.size)

    def cut(x: Array) -> Array:
        spare = jnp.broadcast_to(x[-1:], (n_tiles * tiling.size - len(x), *x.shape[1:]))
        return jnp.concatenate([x, spare]).reshape(n_tiles, tiling.size, *x.shape[1:])

    n_needed = (
        n_tiles if tiling.n_needed is None else (tiling.n_needed + tiling.size - 1) // tiling.size
    )
    return jax.tree.map(cut, arrays), join, n_needed


def _tile(tiles: Any, i: Scalar) -> Any:
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False), tiles
    )


def _if_below(i: Scalar, limit: Scalar, compute: Callable[[], T], skip: Callable[[], T]) -> T:
    return compute() if on_host(limit) else lax.cond(i < limit, compute, skip)


def tile_shape(n_left: int, n_right: int, is_selection: bool) -> tuple[int, int]:
    """The rows and columns of a traced tile."""
    device = current_device()
    if n_left * n_right <= _ONE_TILE and n_right <= 1024 and n_left <= 1024:
        return n_left, n_right
    if not device.is_cpu:
        return device.tile_rows, device.tile_columns
    # Where few of the rows may be needed, a tile is low and wide. Few columns get narrow tiles.
    if is_selection or n_left <= 256:
        return 256, 4 * device.tile_columns
    return 2 * device.tile_rows, device.tile_columns // (2 if n_right <= 1024 else 1)


def product(
    kernel: Kernel, left: Prepared, right: Prepared, coef: Array, rows: Tiling, columns: Tiling
) -> Array:
    """K(left, right) @ coef in float64."""
    xp = namespace(coef, first_rows(left).entries)
    if xp is jnp and len(coef) > columns.size:
        coef = jnp.pad(coef, (0, -len(coef) % columns.size))

    def of_rows(tile: Prepared) -> Array:
        def add(total: Array, weighted: tuple[Prepared, Array]) -> Array:
            values = kernel.block(tile, weighted[0])
            weights = weighted[1].astype(values.dtype)
            # XLA fuses a product and a sum with the kernel's formula, but not a matrix product.
            return total + (values @ weights if xp is np else jnp.sum(values * weights, axis=1))

        return fold_tiles(add, xp.zeros(len(first_rows(tile))), (right, coef), columns)

    return map_tiles(of_rows, left, rows, np.zeros(()))
