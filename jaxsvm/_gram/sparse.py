"""Sparse rows, and kernel blocks that touch only their stored entries."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm._core.device import SMALLEST_KERNEL_LOOP, as_one_kernel, bucket, current_device
from jaxsvm._core.record import Record
from jaxsvm._kernels.base import Combination, Kernel
from jaxsvm._kernels.builtin import Additive, Decaying

_CHUNK = 8  # entries per chunk
_CHUNKS_PER_STEP = 512
_DENSE_ELEMENTS = 2**23  # the most that is expanded at a time
LARGEST_SPARSE_NORM = 1e8  # high, because the direct form visits every zero


class SparseRows(Record):
    """Rows cut into chunks of equal length, so that one long row costs only its own entries."""

    columns: Any  # (chunks, _CHUNK); unused places hold the value 0
    values: Any
    first_chunk: Any  # (rows,)
    n_chunks: Any
    width: int

    @classmethod
    def from_scipy(cls, matrix: Any) -> "SparseRows":
        matrix = matrix.tocsr().astype(np.float64)
        matrix.sum_duplicates()
        lengths = np.diff(matrix.indptr)
        n_chunks = (-(-lengths // _CHUNK)).astype(np.int32)
        first_chunk = np.cumsum(n_chunks, dtype=np.int32) - n_chunks
        shift = first_chunk.astype(np.int64) * _CHUNK - matrix.indptr[:-1]
        places = np.arange(matrix.nnz) + np.repeat(shift, lengths)
        # A power of two, so that the folds of one data set share compiled code.
        shape = 2 ** bucket(int(n_chunks.sum())).bit_length(), _CHUNK
        columns, values = np.zeros(shape, np.int32), np.zeros(shape)
        columns.reshape(-1)[places], values.reshape(-1)[places] = matrix.indices, matrix.data
        return cls(columns, values, first_chunk, n_chunks, matrix.shape[1])

    @classmethod
    def from_dense(cls, dense: Array) -> "SparseRows":
        size, width = dense.shape
        values = jnp.pad(dense, ((0, 0), (0, -width % _CHUNK)))
        columns = jnp.tile(jnp.arange(values.shape[1], dtype=jnp.int32) % width, size)
        n_chunks = jnp.full(size, values.shape[1] // _CHUNK, jnp.int32)
        chunks = (x.reshape(-1, _CHUNK) for x in (columns, values))
        return cls(next(chunks), next(chunks), jnp.cumsum(n_chunks) - n_chunks, n_chunks, width)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.first_chunk.shape, self.width

    def __len__(self) -> int:
        return len(self.first_chunk)

    def map_rows(self, function: Callable[[Array], Array]) -> "SparseRows":
        """Select or reorder rows. The entries themselves are shared."""
        return self.replace(
            first_chunk=function(self.first_chunk), n_chunks=function(self.n_chunks)
        )

    def _fold(self, add: Callable[[Array, Array, Array, Array], Array], start: Array) -> Array:
        """Fold `add(total, row, columns, values)` over the chunks. Spare chunks have row `len`."""
        ends = jnp.cumsum(self.n_chunks)
        offsets = self.first_chunk - (ends - self.n_chunks)

        def step(i: Array, total: Array) -> Array:
            position = i * _CHUNKS_PER_STEP + jnp.arange(_CHUNKS_PER_STEP)
            row = jnp.searchsorted(ends, position, side="right", method="scan_unrolled")
            chunk = offsets[row] + position
            return add(total, row, self.columns[chunk], self.values[chunk])

        return lax.fori_loop(0, -(-ends[-1] // _CHUNKS_PER_STEP), step, start)

    def transposed(self) -> Array:
        """The dense (width, rows) array."""
        return self._fold(
            lambda total, row, columns, values: total.at[columns, row[:, None]].add(values),
            jnp.zeros(self.shape[::-1], self.values.dtype),
        )

    def weighted_sum(self, weights: Array) -> Array:
        """Σᵢ weights[i]·row i, as a dense vector."""

        def add(total: Array, row: Array, columns: Array, values: Array) -> Array:
            scale = weights.at[row].get(mode="fill", fill_value=0)
            return total.at[columns].add(scale[:, None] * values)

        return self._fold(add, jnp.zeros(self.width, self.values.dtype))

    def sum_entries(self, function: Callable[[Array, Array], Array], at_zero: Array) -> Array:
        """Per row, `at_zero` plus what each entry adds to `function(value, column)` over a zero."""

        def gain(columns: Array, values: Array) -> Array:
            places = ((values[..., k], columns[..., k]) for k in range(_CHUNK))
            gains = (function(v, c) - function(jnp.zeros_like(v), c) for v, c in places)
            return functools.reduce(operator.add, gains)

        def add_chunks(total: Array, row: Array, columns: Array, values: Array) -> Array:
            return total.at[row].add(gain(columns, values), indices_are_sorted=True)

        def add_row(row: Array, total: Array) -> Array:
            def add_chunk(chunk: Array, part: Array) -> Array:
                return part + gain(self.columns[chunk].astype("uint32"), self.values[chunk])

            first = self.first_chunk[row]
            return total.at[row].set(
                lax.fori_loop(first, first + self.n_chunks[row], add_chunk, at_zero)
            )

        start = jnp.broadcast_to(at_zero, (len(self), *at_zero.shape))
        if not current_device().is_cpu or at_zero.size < SMALLEST_KERNEL_LOOP:
            return self._fold(add_chunks, start)
        # On a CPU, XLA vectorises the slice of a row but not a gather of several.
        return as_one_kernel(lambda start: lax.fori_loop(0, len(self), add_row, start), start)


def sparse_block(kernel: Kernel, left: SparseRows, right: SparseRows, guarded: bool) -> Array:
    """K(left, right), expanding a few rows of the shorter side at a time."""
    if len(left) < len(right):
        return sparse_block(kernel, right, left, guarded).T

    def block(part: Kernel, dense: Array) -> Array:
        if isinstance(part, Combination) and not part.has_own_formula:
            return part.combine(*(block(inner, dense) for inner in part.parts))
        if isinstance(part, Additive) and not part.has_own_formula:
            gamma = part.feature_weights(left.width, dense.dtype)[:, None]
            at_zero = part.term(jnp.zeros_like(gamma), dense, gamma).sum(axis=0)

            def stored() -> Array:
                return left.sum_entries(
                    lambda v, c: part.term(v[..., None], dense[c], gamma[c]), at_zero
                )

            def direct() -> Array:
                return _map_expanded(lambda rows: part.sum_terms(rows.T, dense.T, unrolled=1), left)

            if guarded and isinstance(part, Decaying):  # the terms cancel against `at_zero`
                return part.link(lax.cond(at_zero.max() > LARGEST_SPARSE_NORM, direct, stored))
            return part.link(stored())
        return _map_expanded(lambda rows: Kernel.block(part, rows.T, dense.T), left)

    return _map_expanded(lambda dense: block(kernel, dense).T, right).T


def _map_expanded(function: Callable[[Array], Array], rows: SparseRows) -> Array:
    """Join `function` of the dense transposes of consecutive groups of rows."""
    size = min(len(rows), 64, max(1, _DENSE_ELEMENTS // rows.width))
    groups = jnp.arange(-(-len(rows) // size) * size).reshape(-1, size)
    results = lax.map(lambda i: function(rows.map_rows(lambda x: x[i]).transposed()), groups)
    return results.reshape(groups.size, -1)[: len(rows)]
