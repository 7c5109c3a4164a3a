"""The Gram matrix of the training rows as a solver sees it: stored, or computed tile by tile."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import SMALLEST_KERNEL_LOOP, as_one_kernel, current_device
from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards
from jaxsvm._gram import rows as ops
from jaxsvm._gram.rows import Rows, take, where_true
from jaxsvm._kernels.base import Kernel

_STORED_ROWS_PER_STEP = 8
_GATHER_COST = 1.0  # nanoseconds per entry, since scattered reads miss the processor's cache


class Stored(Record):
    """A symmetric matrix in memory."""

    values: Array
    origin: "Computed | None" = None  # the same matrix, unstored
    entry_cost = 0.15  # nanoseconds on a CPU

    def part(self, index: Array) -> "Matrix":
        """The matrix of the given rows."""
        if self.origin is not None and self.origin.entry_cost < _GATHER_COST:
            return self.origin.part(index)
        return Stored(self.values.at[index[:, None], index].get(mode="clip"))

    def corners(self, index: Array) -> Callable[[int], Array]:
        """A function from a size to the dense matrix of that many of the given rows."""
        return lambda size: self.part(index[:size]).dense()

    def prepared(self) -> "Stored":
        return self

    def dense(self) -> Array:
        return self.values

    def multiply(
        self, columns: Array, weights: Array, wanted: Array | None = None, few: bool = False
    ) -> Array:
        """K[:, columns] @ weights in float64, at a cost that follows the weights that are not 0."""
        size = self.values.shape[1]
        if not current_device().is_cpu and 2 * len(columns) > size:
            return self.multiply_all(jnp.zeros(size).at[columns].add(weights))
        if not current_device().is_cpu or size < SMALLEST_KERNEL_LOOP:
            rows = take(self.values, columns)
            return jnp.matmul(weights.astype(rows.dtype), rows, precision="highest").astype(float)

        def add_rows(values: Array, columns: Array, weights: Array, count: Array) -> Array:
            def step(i: Array, total: Array) -> Array:
                places = [i * _STORED_ROWS_PER_STEP + k for k in range(_STORED_ROWS_PER_STEP)]
                return total + sum(weights[k] * values[columns[k]] for k in places)

            return lax.fori_loop(0, -(-count // _STORED_ROWS_PER_STEP), step, jnp.zeros(size))

        columns, weights, count = compact(columns, weights, _STORED_ROWS_PER_STEP)
        return as_one_kernel(
            add_rows, self.values, columns, weights.astype(self.values.dtype), count
        )

    def multiply_all(self, weights: Array) -> Array:
        """K @ weights in float64."""
        weights = weights.astype(self.values.dtype)
        return jnp.matmul(self.values, weights, precision="highest").astype(float)


class Computed(Record):
    """The matrix of `rows[index]`, of which the first `count` matter. Memory is linear in n."""

    kernel: Kernel
    rows: Rows
    centre: Array | None  # None once the rows are prepared
    index: Array | None
    count: Any
    dtype: str
    picoseconds: int  # per float32 entry
    shards: Shards

    @property
    def size(self) -> int:
        return ops.count_rows(self.rows) if self.index is None else len(self.index)

    @property
    def entry_cost(self) -> float:
        """Roughly the nanoseconds that a CPU takes for one entry."""
        return self.picoseconds / 1000 * (2 if self._guarded else 1)

    @property
    def _guarded(self) -> bool:
        # Float32 work is checked afterwards; float64 work is what checks it.
        return self.dtype == "float64"

    def _prepared(self, rows: Rows) -> Rows:
        if self.centre is None:
            return rows
        return ops.prepare(self.kernel, rows, self.centre, self.dtype)

    def _take(self, index: Array) -> Rows:
        index = index if self.index is None else take(self.index, index)
        return self._prepared(ops.take_rows(self.rows, index))

    def part(self, index: Array) -> "Computed":
        """The matrix of the given rows, gathered from every shard and prepared once."""
        rows = self.shards.gather(self._take(index))
        count = ops.count_rows(rows)
        return self.replace(rows=rows, centre=None, index=None, count=count, shards=Shards())

    def corners(self, index: Array) -> Callable[[int], Array]:
        """A function from a size to the dense matrix of that many of the given rows."""
        rows = self.part(index).rows

        def corner(size: int) -> Array:
            leading = ops.map_rows(lambda x: x[:size], rows)
            return ops.block(self.kernel, leading, leading, self._guarded).astype(self.dtype)

        return corner

    def prepared(self) -> "Computed":
        """The same matrix with a prepared copy of its rows, which pays over many products."""
        rows = self.rows if self.index is None else ops.take_rows(self.rows, self.index)
        return self.replace(rows=self._prepared(rows), centre=None, index=None)

    def dense(self) -> Array:
        rows = self.prepared().rows
        return ops.block(self.kernel, rows, rows, self._guarded).astype(self.dtype)

    def rows_at(self, index: Array) -> Array:
        """K[index, :]."""
        values = ops.block(self.kernel, self._take(index), self.prepared().rows, self._guarded)
        return values.astype(self.dtype)

    def multiply(
        self, columns: Array, weights: Array, wanted: Array | None = None, few: bool = False
    ) -> Array:
        """K[:, columns] @ weights in float64, at a cost that follows the weights that are not 0.

        Rows outside the mask `wanted` may be left at 0. `few` says that most weights are 0.
        """
        height, width = self._tile_shape(len(columns), few, wanted is None)
        columns, weights, count = compact(columns, weights, width)
        order, n_rows = (None, self.count) if wanted is None else where_true(wanted)

        def add_columns(j: Array, total: Array) -> Array:
            right, scale = self.shards.gather(
                (
                    self._take(lax.dynamic_slice_in_dim(columns, j * width, width)),
                    lax.dynamic_slice_in_dim(weights, j * width, width),
                )
            )

            def add_tile(i: Array, total: Array) -> Array:
                # The last tile overlaps the one before it, so that no row is padding.
                start = jnp.minimum(i * height, self.size - height)
                places = start + jnp.arange(height, dtype=jnp.int32)
                if order is None and self.index is None:
                    left = self._prepared(
                        ops.map_rows(
                            lambda x: lax.dynamic_slice_in_dim(x, start, height), self.rows
                        )
                    )
                else:
                    left = self._take(places if order is None else take(order, places))
                tile = ops.block_product(self.kernel, left, right, scale, self._guarded)
                before = lax.dynamic_slice_in_dim(total, start, height)
                after = before + jnp.where(places >= i * height, tile, 0)
                return lax.dynamic_update_slice_in_dim(total, after, start, 0)

            return lax.fori_loop(0, -(-n_rows // height), add_tile, total)

        n_tiles = self.shards.max(-(-count // width))
        total = lax.fori_loop(0, n_tiles, add_columns, jnp.zeros(self.size))
        return total if order is None else total.at[order].set(total, unique_indices=True)

    def multiply_all(self, weights: Array) -> Array:
        """K @ weights in float64."""
        return self.multiply(jnp.arange(self.size, dtype=jnp.int32), weights)

    def _tile_shape(self, n_columns: int, few: bool, is_all_rows: bool) -> tuple[int, int]:
        device = current_device()
        # The last tile of columns is half empty on average, so fewer columns get narrower tiles.
        narrowing = 1 if not device.is_cpu else 8 if few else 4 if n_columns <= 1024 else 2
        width = max(1, min(device.tile_columns // narrowing // self.shards.count, n_columns))
        tallest = device.tile_rows * min(16, max(1, device.tile_columns // width) ** 2)
        tallest = tallest if is_all_rows else device.tile_rows // 2
        if ops.is_sparse(self.rows):  # each tile expands its columns again
            tallest = 8 * device.tile_rows
        return -(-self.size // -(-self.size // tallest)), width


Matrix = Stored | Computed


def compact(columns: Array, weights: Array, multiple: int) -> tuple[Array, Array, Array]:
    """Put the weights that are not 0 first, and pad with zero weights on the first column."""
    order, count = where_true(weights != 0)
    padding = 0, -len(order) % multiple
    weights, columns = (
        jnp.pad(take(weights, order), padding),
        jnp.pad(take(columns, order), padding),
    )
    return jnp.where(weights != 0, columns, columns[0]), weights, count
