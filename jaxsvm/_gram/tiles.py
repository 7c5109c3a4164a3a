"""The one tiler: loops over a few rows at a time, so that memory stays linear in their number."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Prepared, first_rows, map_rows, split_rows, take_rows
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.executors import Array, Scalar, namespace, on_host
from jaxsvm._runtime.tile_sums import COLUMN, GROUP, ROW, Cut, sum_over_tiles

_ONE_TILE = 2**20  # entries; up to here a loop would cost more to compile than it saves
_BYTES_PER_ENTRY = 16  # of a tile, with what is computed on the way to it


class Tiling(NamedTuple):
    """How to go through a list of rows."""

    size: int  # of a tile
    n_needed: Scalar | None = None  # traced: tiles that start past this many rows are skipped
    places: Array | None = None  # traced: the list is of these rows, and each tile reads its own

    def count(self, n: int) -> Scalar:
        return ((n if self.n_needed is None else self.n_needed) + self.size - 1) // self.size


def map_tiles(function: Callable[[Prepared], Array], rows: Prepared, tiling: Tiling) -> Array:
    """Join a row-wise `function` of each tile. Rows that are skipped get 0."""
    return sum_tiles(lambda tile, *_: function(tile), rows, tiling, None, np.ones(1), Tiling(1))


def sum_tiles(
    function: Callable[[Prepared, Prepared, Array], Array],
    left: Prepared,
    rows: Tiling,
    right: Prepared,
    coef: Array,
    columns: Tiling,
    groups: tuple[Array, int] | None = None,
) -> Array:
    """For each row, the sum over the tiles of columns of `function(left, right, coef)`.

    The function works row by row, and is linear in `coef`. Traced, `groups` may give each tile of
    columns one of that many groups, whose sums are then kept apart along the second axis.
    """
    lists = rows.places, columns.places
    n, m = len(first_rows(left) if rows.places is None else rows.places), len(coef)
    height, width = -(-n // max(1, -(-n // rows.size))), min(m, columns.size)
    if height == n and width == m and groups is None:
        sides = zip((left, right), lists, strict=True)
        return function(*(x if at is None else take_rows(x, at) for x, at in sides), coef)  # type: ignore[call-arg]
    if on_host(first_rows(left).entries):
        parts = [slice_rows((right, coef), j, width) for j in range(0, m, width)]
        tiles = (slice_rows(left, i, height) for i in range(0, n, height))
        return np.concatenate([sum(function(tile, *part) for part in parts) for tile in tiles])

    (of_left, join_left), (of_right, join_right) = split_rows(left), split_rows(right)
    tree: Any
    arrays, tree = jax.tree.flatten((of_left, of_right, coef))
    cuts = [Cut((ROW,), (height,), rows.places is not None)] * len(jax.tree.leaves(of_left))
    cuts += [Cut((COLUMN,), (width,), columns.places is not None)] * len(jax.tree.leaves(of_right))
    cuts += [Cut((COLUMN,), (width,))]

    def of_tile(row: Scalar, column: Scalar, *tiles: Array) -> Array:
        own_left, own_right, own_coef = tree.unflatten(tiles)
        sums = function(join_left(own_left), join_right(own_right), _new(own_coef, column, m))
        return _new(sums if groups is None else sums[:, None], row, n)

    counts = rows._replace(size=height).count(n), columns._replace(size=width).count(m)
    if groups is None:
        return sum_over_tiles(
            of_tile, arrays, cuts, Cut((ROW,), (height,)), [n], counts, None, lists
        )
    result = Cut((ROW, GROUP), (height, 1))
    return sum_over_tiles(of_tile, arrays, cuts, result, [n, groups[1]], counts, groups[0], lists)


def _new(tile: Array, number: Scalar, n: int) -> Array:
    """The tile, with 0 where the last of a list of `n` overlaps the one before it."""
    if not (overlap := -n % len(tile)):
        return tile
    is_new = (number < n // len(tile)) | (jnp.arange(len(tile)) >= overlap)
    return jnp.where(is_new, tile.T, 0).T


def slice_rows(rows: Prepared, start: int, size: int) -> Prepared:
    return map_rows(lambda x: x[start : start + size], rows)


def tile_shape(
    n_left: int, n_right: int, is_selection: bool, megabytes: float | None = None
) -> tuple[int, int]:
    """The rows and columns of a traced tile. An accelerator's is lowered to fit in `megabytes`."""
    device = current_device()
    if n_left * n_right <= _ONE_TILE and n_right <= 1024 and n_left <= 1024:
        return n_left, n_right
    if not device.is_cpu:
        room = np.inf if megabytes is None else megabytes * 2**20 / _BYTES_PER_ENTRY
        return int(np.clip(room / device.tile_columns, 256, device.tile_rows)), device.tile_columns
    # Where few of the rows may be needed, a tile is low and wide. Few columns get narrow tiles.
    if is_selection or n_left <= 256:
        return 256, 4 * device.tile_columns
    return 2 * device.tile_rows, device.tile_columns // (2 if n_right <= 1024 else 1)


def product(
    kernel: Kernel, left: Prepared, right: Prepared, coef: Array, rows: Tiling, columns: Tiling
) -> Array:
    """K(left, right) @ coef in float64."""
    return sum_tiles(functools.partial(times, kernel), left, rows, right, coef, columns)


def times(kernel: Kernel, left: Prepared, right: Prepared, coef: Array) -> Array:
    """`product` as one tile."""
    values = kernel.block(left, right)
    weights = coef.astype(values.dtype)
    # XLA fuses a product and a sum with the kernel's formula, but not a matrix product.
    is_on_host = namespace(coef, first_rows(left).entries) is np
    return (values @ weights if is_on_host else jnp.sum(values * weights, axis=1)).astype(float)
