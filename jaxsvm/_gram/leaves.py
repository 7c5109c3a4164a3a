"""Kernel arithmetic for the host: in NumPy where that is as fast, and else in compiled leaves.

A leaf has the same shapes whatever the number of rows, so it compiles once for a kind of kernel
and a width. Rows are copied into its buffers a tile at a time.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsvm._gram import tiles
from jaxsvm._gram.tiles import Tiling, slice_rows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Prepared, Rows, first_rows, map_rows
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import bucket, current_device, round_up
from jaxsvm._runtime.executors import Array, Scalar
from jaxsvm._runtime.programs import has_lost_xla, program
from jaxsvm._runtime.resize import aligned_empty, empty_block, resized

# The rows and columns of a product leaf. XLA's matrix products want
# large tiles, and its other kernels take long to compile and gain nothing from a choice.
_MATRIX_TILES, _OTHER_TILES = (
    ((4096, 256), (4096, 128), (2048, 128), (1024, 256), (256, 1024)),
    ((1024, 256),),
)
_LEAF_COLUMNS, _LEAF_ELEMENTS = 1024, 2**22  # the most of its right side, and of either buffer
_FEW_ROWS = 8  # the height of a tile for a user's kernel and a handful of queries
_TILE_WORK, _PACKING_ROWS = 4e4, 100  # what a tile costs besides its entries: nanoseconds and rows
_LEAF_OVERHEAD = 6e4  # nanoseconds that NumPy may lose, since a leaf must be called and compiled
_CARD_OVERHEAD = 1e6  # and on a card, where that is nearly all that a leaf costs
_CARD_TILE_ROWS = 4096, 32768
_CACHED_ENTRIES = 2**17  # in a NumPy tile of dense rows
_SPARSE_ENTRIES = 2**18  # in a tile of sparse rows, for which each call of SciPy costs more
_DEAR_ENTRY = 0.6  # nanoseconds
_WIDE_ROWS = 256  # features; beyond, copying rows into a leaf costs more than fusing saves
_WIDE_TILE = 512  # rows a side
_FLAT_BLOCK = 128, 2048  # for few rows against many


def entry_cost(kernel: Kernel, rows: Rows) -> float:
    """Roughly the nanoseconds that a CPU takes for one float32 entry."""
    return rows.entry_cost() or kernel.entry_cost(rows.shape[1])


def _uses_numpy(
    kernel: Kernel, left: Rows, right: Rows, tile: Callable[[], tuple[int, int]]
) -> bool:
    if not kernel.runs_in_numpy():
        return False
    n, m = len(left), len(right)
    if (
        min(n, m) <= 4 * _FEW_ROWS
        or not left.fits_leaves
        or kernel.is_precomputed
        or has_lost_xla()
    ):
        return True
    cost, (height, width) = entry_cost(kernel, left), tile()
    is_blas = kernel.is_matrix_product() and not left.is_sparse
    numpy_cost = 3 * cost if is_blas else 20 * cost
    if not current_device().is_cpu:
        return n * m * numpy_cost < _CARD_OVERHEAD
    if is_blas and left.shape[1] > _WIDE_ROWS:
        return True
    return n * m * numpy_cost < round_up(n, height) * round_up(m, width) * cost + _LEAF_OVERHEAD


def _product_tile(kernel: Kernel, left: Rows, right: Rows) -> tuple[int, int]:
    n, m, cost = len(left), len(right), entry_cost(kernel, left)
    if n <= 4 * _FEW_ROWS:
        return _FEW_ROWS, _LEAF_COLUMNS // 4
    if not current_device().is_cpu:
        is_tall = n > 4 * _CARD_TILE_ROWS[0] and not left.is_sparse
        return _CARD_TILE_ROWS[is_tall], _LEAF_COLUMNS
    if left.is_sparse:  # each tile expands its columns again
        return _MATRIX_TILES[1]

    def work(tile: tuple[int, int]) -> float:
        height, width = tile
        return (
            -(-n // height)
            * -(-m // width)
            * (_TILE_WORK + (height + _PACKING_ROWS) * width * cost)
        )

    height, width = min(_MATRIX_TILES if kernel.is_matrix_product() else _OTHER_TILES, key=work)
    # Wide rows go a few at a time, which keeps the buffers small and lets Ctrl-C be heard.
    most = max(128, 2 ** (_LEAF_ELEMENTS // bucket(left.shape[1], 16)).bit_length() // 2)
    return min(height, most), min(width, most)


def _square_tile(cost: float) -> tuple[int, int]:
    """Where entries are dear, smaller tiles waste less at the edges and on the diagonal."""
    device = current_device()
    size = device.host_working_set // (2 if device.is_cpu and cost > _DEAR_ENTRY else 1)
    return size, size


def _numpy_tile(left: Rows, right: Rows) -> tuple[int, int]:
    n, m = len(left), len(right)
    if left.is_sparse:  # the longer side stays whole, since it keeps its transposed copy
        lines = max(64, _SPARSE_ENTRIES // max(n, m))
        return (n, lines) if n > m else (lines, m)
    if left.shape[1] > _WIDE_ROWS and min(n, m) > 4 * _FEW_ROWS:
        return _even_part(n), _even_part(m)
    width = max(1, min(m, max(512, _CACHED_ENTRIES // max(1, n))))
    return _CACHED_ENTRIES // width, width


def _even_part(n: int) -> int:
    """The side of a wide tile. Two threads get equal shares, and even few rows are shared."""
    return round_up(-(-n // max(1 + (n > _WIDE_TILE / 2), -(-n // _WIDE_TILE))), 16)


def _in_numpy_tiles[T](
    compute: Callable[[int, int, Prepared, Prepared], T],
    sides: tuple[Prepared, Prepared],
    tile: tuple[int, int],
    cost: float,
    upper_only: bool = False,
    in_strips: bool = False,
) -> list[T]:
    """A function of each tile's first row, first column and two sides, on every core."""

    def cut(rows: Prepared, size: int) -> list[tuple[int, Prepared]]:
        n = len(first_rows(rows))
        return [(k, slice_rows(rows, k, size) if size < n else rows) for k in range(0, n, size)]

    # BLAS halves its work on the diagonal, where it gets the same rows twice.
    lefts = cut(sides[0], tile[0])
    rights = lefts if sides[0] is sides[1] and tile[0] == tile[1] else cut(sides[1], tile[1])
    strips = [
        [(i, j, x, z) for j, z in rights[::-1] if not upper_only or j + tile[1] > i]
        for i, x in lefts
    ]
    jobs = strips if in_strips else [[each] for strip in strips for each in strip]
    work = len(first_rows(sides[0])) * len(first_rows(sides[1])) * cost
    results = pool.share_out(lambda job: [compute(*each) for each in job], jobs, work)
    return [result for job in results for result in job]


def _staged(kernel: Kernel, rows: Prepared, start: int, capacity: int) -> Prepared:
    """Up to `capacity` rows in a leaf's buffers. Copies of the first fill the rest."""
    pads_columns = kernel.is_matrix_product()

    def stage(x: Array) -> Array:
        x = x[start : start + capacity]
        count, shape = len(x), x.shape[1:]
        if shape and pads_columns:
            buffer = aligned_empty((capacity, bucket(shape[0], 16)), x.dtype)
            buffer[:count, shape[0] :] = 0
            buffer[:count, : shape[0]] = x
        else:
            buffer = aligned_empty((capacity, *shape), x.dtype)
            buffer[:count] = x
        buffer[count:] = buffer[0]
        return buffer

    staged = map_rows(stage, rows)
    # What is kept for later calls then crosses to an accelerator once.
    return staged if current_device().is_cpu else jax.device_put(staged)


def _product_leaf(kernel: Kernel, left: Prepared, right: Prepared, coef: Array) -> Array:
    return tiles.product(
        kernel, left, right, coef, Tiling(len(first_rows(left))), Tiling(len(coef))
    )


def _block_leaf(dtype: str, kernel: Kernel, left: Prepared, right: Prepared) -> Array:
    return kernel.block(left, right).astype(dtype)


_compiled_product, _compiled_block = program(_product_leaf), program(_block_leaf, 0)


def product(
    kernel: Kernel,
    left: Prepared,
    right: Prepared,
    coef: Array,
    n_left: Scalar | None = None,
    n_right: Scalar | None = None,
    staged: dict[Any, Prepared] | None = None,
    megabytes: float | None = None,
) -> Array:
    """K(left, right) @ coef in float64, on the host or traced.

    Traced, only the first `n_left` results matter, and coefficients past `n_right` are 0. On the
    host, `staged` may keep the leaves' copy of `left` for the next call.
    """
    if kernel.is_factored:
        return left.dot(right.weighted_sum(coef).astype(left.dtype)).astype(float)
    rows, columns = first_rows(left), first_rows(right)
    if not isinstance(rows.entries, np.ndarray):
        height, width = tiles.tile_shape(
            len(rows), len(columns), n_left is not None and rows.dtype == float, megabytes
        )
        height *= 4 if rows.is_sparse else 1  # each tile expands its columns again
        return tiles.product(
            kernel, left, right, coef, Tiling(height, n_left), Tiling(width, n_right)
        )

    if not (len(rows) and len(columns)):
        return np.zeros(len(rows))
    if len(rows) == 1 and kernel.runs_in_numpy():
        return tiles.times(kernel, left, right, coef)
    if _uses_numpy(kernel, rows, columns, lambda: _product_tile(kernel, rows, columns)):
        height, width = _numpy_tile(rows, columns)

        def of_tile(i: int, j: int, x: Prepared, z: Prepared) -> tuple[int, Array]:
            return i, tiles.times(kernel, x, z, coef[j : j + width])

        total, cost = np.zeros(len(rows)), entry_cost(kernel, columns) * (len(columns) > 32)
        for i, sums in _in_numpy_tiles(of_tile, (left, right), (height, width), cost):
            total[i : i + height] += sums
        return total
    height, width = _product_tile(kernel, rows, columns)
    kept, total = {} if staged is None else staged, np.zeros(round_up(len(rows), height))
    started: collections.deque[tuple[int, Array]] = collections.deque()

    def collect(n_left_running: int) -> None:
        while len(started) > n_left_running:
            start, sums = started.popleft()
            with pool.outside_python:
                total[start : start + height] += np.asarray(sums)

    for first in range(0, len(columns), width):
        right_part = _staged(kernel, right, first, width)
        weights = resized(coef[first : first + width], width)
        for start in range(0, len(rows), height):
            left_part = kept.get((start, height)) or _staged(kernel, left, start, height)
            if staged is not None or len(columns) > width:
                kept[start, height] = left_part
            started.append(
                (
                    start,
                    _compiled_product(kernel, left_part, right_part, weights, wait=False),
                )
            )
            collect(1)  # the device has the next call waiting when it ends one
    collect(0)
    return total[: len(rows)]


def for_each_block(
    use: Callable[[slice, slice, np.ndarray], None],
    kernel: Kernel,
    left: Prepared,
    right: Prepared,
    dtype: str,
    staged: dict[Any, Prepared] | None = None,
    upper_only: bool = False,
    in_strips: bool = False,
) -> None:
    """Call `use(rows, columns, values)` for the blocks of K(left, right), on the host.

    Threads may use several at a time; with `in_strips`, only those of different rows. `staged` may
    keep the leaves' copy of `right`. With `upper_only`, blocks below the diagonal are left out.
    """
    rows, columns = first_rows(left), first_rows(right)
    n, m = len(rows), len(columns)
    is_flat = n > 4 * _FEW_ROWS and m >= _FLAT_BLOCK[1] // 2 and staged is not None
    cost = entry_cost(kernel, columns)
    height, width = _FLAT_BLOCK if is_flat else _square_tile(cost)
    if _uses_numpy(kernel, rows, columns, lambda: (height, width)):
        if not (upper_only and rows.is_sparse):
            height, width = _numpy_tile(rows, columns)

        def of_tile(i: int, j: int, x: Prepared, z: Prepared) -> None:
            use(slice(i, min(n, i + height)), slice(j, min(m, j + width)), kernel.block(x, z))

        _in_numpy_tiles(of_tile, (left, right), (height, width), cost, upper_only, in_strips)
        return

    def hand_over(i: int, j: int, block: Array) -> None:
        with pool.outside_python:
            values: np.ndarray = np.asarray(block)[: n - i, : m - j]
            use(slice(i, i + len(values)), slice(j, j + values.shape[1]), values)

    height = _FEW_ROWS if n <= 4 * _FEW_ROWS else height
    kept, last = {} if staged is None else staged, None
    for j in range(0, m, width):
        if (j, width) not in kept:
            kept[j, width] = _staged(kernel, right, j, width)
    for i in range(0, n, height):
        is_kept = left is right and height == width
        left_part = kept[i, width] if is_kept else _staged(kernel, left, i, height)
        for j in range(i // width * width if upper_only else 0, m, width):
            # The device works on a block while the one before it is used.
            started = _compiled_block(dtype, kernel, left_part, kept[j, width], wait=False)
            due, last = last, (i, j, started)
            if due:
                hand_over(*due)
    if last:
        hand_over(*last)


def block(
    kernel: Kernel,
    left: Prepared,
    right: Prepared,
    dtype: str,
    out: np.ndarray | None = None,
    staged: dict[Any, Prepared] | None = None,
) -> Array:
    """K(left, right), whole, on the host or traced."""
    rows, columns = first_rows(left), first_rows(right)
    is_one_line = len(rows) == 1 and out is None and kernel.runs_in_numpy()
    if is_one_line or not isinstance(rows.entries, np.ndarray):
        return kernel.block(left, right).astype(dtype)
    whole = empty_block(len(rows), len(columns), dtype) if out is None else out
    is_mirrored = left is right and entry_cost(kernel, rows) > _DEAR_ENTRY

    def write(i: slice, j: slice, values: np.ndarray) -> None:
        # Below the diagonal is the mirror's alone, or two threads would race to write it.
        skipped = max(0, i.start - j.start) if is_mirrored else 0
        whole[i, j.start + skipped : j.stop] = values[:, skipped:]
        if is_mirrored and j.stop > i.stop:
            first = max(j.start, i.stop)
            write_transposed(whole[first : j.stop, i], values[:, first - j.start :])

    for_each_block(write, kernel, left, right, dtype, staged, is_mirrored)
    return whole


def write_transposed(target: np.ndarray, source: np.ndarray) -> None:
    """In strips, which NumPy copies several times as fast as the whole."""

    def write(first: int) -> None:
        for i in range(0, len(source), 16):
            target[first : first + 512, i : i + 16] = source[i : i + 16, first : first + 512].T

    pool.share_out(write, range(0, len(target), 512), source.size)


def symmetric_product(kernel: Kernel, rows: Prepared, coef: np.ndarray) -> np.ndarray:
    """K(rows, rows) @ coef in float64 on the host, from the upper half of K."""
    sums = {}  # each block's, apart, so that no thread's timing matters

    def add(i: slice, j: slice, values: np.ndarray) -> None:
        own, mirrored = (max(0, edge - j.start) for edge in (i.start, i.stop))
        sums[i.start, j.start] = [
            (i, values[:, own:] @ coef[j][own:]),
            (slice(j.start + mirrored, j.stop), coef[i] @ values[:, mirrored:]),
        ]

    for_each_block(add, kernel, rows, rows, "float64", upper_only=True)
    total = np.zeros(len(coef))
    for corner in sorted(sums):
        for places, part in sums[corner]:
            total[places] += part
    return total


def square_block(kernel: Kernel, rows: Prepared, dtype: str) -> Array:
    """K of a working set. A leaf's result stays on the device, with spare rows and columns."""
    first = first_rows(rows)
    if not isinstance(first.entries, np.ndarray):
        return block(kernel, rows, rows, dtype)
    size = _square_tile(entry_cost(kernel, first))[0]
    if len(first) > size or _uses_numpy(kernel, first, first, lambda: (size, size)):
        return block(kernel, rows, rows, dtype)
    staged = _staged(kernel, rows, 0, size)
    return _compiled_block(dtype, kernel, staged, staged, wait=False)
