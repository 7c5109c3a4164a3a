"""Rows of a kernel matrix that the user has computed."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxsvm._gram.dense import matmul
from jaxsvm._kernels.rows import Rows
from jaxsvm._runtime import pool
from jaxsvm._runtime.executors import Array, namespace, take
from jaxsvm._runtime.resize import empty_block, resized

_CACHE_LINE, _CACHED_ENTRIES = 64, 2**17  # bytes; and what NumPy gathers at a time
_PARTS_OF_JOB = 16


class PrecomputedRows(Rows):
    """The rows `index` of a matrix. Those of the training matrix also stand for its columns."""

    values: Array  # None in a model, which needs only the numbers of its columns
    index: Array
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.width

    @property
    def entries(self) -> Array:
        return self.values

    @property
    def per_row(self) -> Array:
        return self.index

    def with_per_row(self, arrays: Array) -> Self:
        return type(self)(self.values, arrays, self.width)

    def padded(self, size: int, n_training_rows: int) -> Self:
        values = resized(resized(self.values, size), n_training_rows, axis=1)
        return type(self)(values, np.arange(size, dtype=np.int32), n_training_rows)

    def astype(self, dtype: Any) -> Self:
        return self

    def terms_per_row(self) -> int:
        return 1

    def values_at(self, columns: Self) -> Array:
        return gather_block(self.values, self.index, columns.index)

    def largest_values(self) -> Array:
        xp = namespace(self.values)
        return take(xp.maximum(self.values.max(axis=1), -self.values.min(axis=1)), self.index)

    def weighted_sum(self, coef: Array) -> Array:
        if namespace(coef, self.index) is np:
            return np.bincount(self.index, coef, self.width)
        return jnp.zeros(self.width).at[self.index].add(coef)

    def dot(self, vector: Array) -> Array:
        return take(matmul(self.values, vector), self.index)


def gather_block(
    values: Array, rows: Array, columns: Array, out: np.ndarray | None = None
) -> Array:
    """`values[rows][:, columns]`, with no larger array between. The host may give it a place."""
    if namespace(values, rows, columns) is jnp:
        return take(values.ravel(), rows[:, None].astype(int) * values.shape[1] + columns)
    block = empty_block(len(rows), len(columns), values.dtype) if out is None else out
    if not values.flags.c_contiguous:
        block[:] = values[rows[:, None], columns]
        return block
    # Memory is read a line at a time anyway, and whole rows stream faster than scattered entries.
    width, columns = values.shape[1], columns.astype(np.intp)
    streams = width * values.itemsize < 2 * _CACHE_LINE * len(columns)
    step = max(1, _CACHED_ENTRIES // (width if streams else max(1, 2 * len(columns))))

    def gather(first: int) -> None:
        for i in range(first, min(len(rows), first + _PARTS_OF_JOB * step), step):
            some, part = rows[i : i + step], block[i : i + step]
            if streams:
                values.take(some, axis=0).take(columns, axis=1, out=part, mode="clip")
            else:
                values.take(some[:, None].astype(int) * width + columns, out=part, mode="clip")

    pool.share_out(gather, range(0, len(rows), _PARTS_OF_JOB * step), 2 * block.size)
    return block
