"""Sparse rows, and kernel blocks that touch only their stored entries."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.tiles import Tiling, map_tiles
from jaxsvm._kernels.rows import Rows, Term
from jaxsvm._runtime.device import SMALLEST_KERNEL_LOOP, as_one_kernel, current_device
from jaxsvm._runtime.executors import Array, Scalar, namespace
from jaxsvm._runtime.resize import resized

_CHUNK = 8  # entries that a traced loop reads at a time
_CHUNKS_PER_STEP = 512
_DENSE_ELEMENTS = 2**23  # the most that is expanded at a time


class SparseRows(Rows):
    """Compressed rows. Selections of them share the entries, so that no shape depends on which."""

    values: Array  # of the entries, followed by at least `_CHUNK` spare places
    columns: Array
    starts: Array  # (rows,)
    lengths: Array
    width: int

    is_sparse = True
    largest_expanded_norm = 1e8  # high, because the direct form visits every zero

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.astype(float)
            matrix.sum_duplicates()
        entries = matrix.data.astype(float, copy=False), matrix.indices.astype(np.int32, copy=False)
        # A power of two, so that the folds of one data set share compiled code.
        size = 2 ** max(10, (len(matrix.data) + _CHUNK).bit_length())
        starts = matrix.indptr.astype(np.int32)
        return cls(*resized(entries, size), starts[:-1], np.diff(starts), matrix.shape[1])

    def in_own_form(self, queries: Rows) -> Self:
        if isinstance(queries, type(self)):
            return queries
        if self._is_on_host:
            return self.from_scipy(queries.scipy)
        (n, width), dense = queries.shape, queries.entries
        entries = dense.ravel(), jnp.tile(jnp.arange(width, dtype="int32"), n)
        starts = width * jnp.arange(n, dtype="int32")
        return type(self)(*resized(entries, dense.size + _CHUNK), starts, 0 * starts + width, width)

    def as_array(self) -> Array:
        return self.scipy.toarray() if self._is_on_host else self.transposed().T

    def entry_cost(self) -> float:
        return 1 + 0.15 * self.values.size / len(self)

    @functools.cached_property
    def scipy(self) -> Any:
        import scipy.sparse

        ends = np.concatenate([[0], np.cumsum(self.lengths)])
        if np.array_equal(self.starts, ends[:-1] + self.starts[:1]):
            first = self.starts[:1].sum()
            places: Any = slice(first, first + ends[-1])
        else:
            places = np.repeat(self.starts - ends[:-1], self.lengths) + np.arange(ends[-1])
        parts = self.values[places], self.columns[places], ends.astype(np.int32)
        return scipy.sparse.csr_array(parts, self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts.shape[-1], self.width

    @property
    def entries(self) -> Array:
        return self.values

    @property
    def per_row(self) -> tuple[Array, Array]:
        return self.starts, self.lengths

    @property
    def _is_on_host(self) -> bool:
        return namespace(self.values, self.starts) is np

    def with_per_row(self, arrays: tuple[Array, Array]) -> Self:
        return type(self)(self.values, self.columns, *arrays, self.width)

    def astype(self, dtype: Any) -> Self:
        if self.dtype == dtype:
            return self
        return self.replace(values=self.values.astype(dtype))

    def mapped(self, function: Callable[[Array], Array]) -> DenseRows:
        return DenseRows(self._map_groups(lambda rows: function(rows.as_array())))

    def on_columns(self, columns: Array) -> Self:
        """The other columns' entries stay in their places, as zeros."""
        order: np.ndarray = np.argsort(columns).astype(np.int32)
        xp = namespace(self.columns)
        places = xp.take(order, xp.searchsorted(columns[order], self.columns), mode="clip")
        values = xp.where(xp.take(columns, places) == self.columns, self.values, 0)
        return self.replace(values=values, columns=places, width=len(columns))

    def terms_per_row(self) -> Array:
        return self.lengths

    def total(self, function: Callable[[Array], Array], weights: Array) -> Array:
        return self._sum_entries(lambda v, w: function(v) * w, [weights], np.zeros((), self.dtype))

    def dot(self, vector: Array) -> Array:
        return self.scipy @ vector if self._is_on_host else self.total(lambda v: v, vector)

    def weighted_sum(self, coef: Array) -> Array:
        if self._is_on_host:
            return self.scipy.T @ coef

        def add(total: Array, row: Array, columns: Array, values: Array) -> Array:
            return total.at[columns].add(coef[row][:, None] * values)

        return self._fold(add, jnp.zeros(self.width))

    def inner_products(self, other: Self, weights: Array) -> Array:
        return self.sum_terms(other, lambda x, z, weight: weight * x * z, weights)

    def sum_terms(self, other: Self, term: Term, weights: Array, directly: bool = False) -> Array:
        if directly:
            return self._with_dense(other, lambda x, z: x.sum_terms(z, term, weights, True))
        if len(self) < len(other):
            return other.sum_terms(self, term, weights).T

        def against(rows: Self) -> Array:
            dense, gamma = rows.transposed(), weights[:, None]
            at_zero = term(0 * gamma, dense, gamma).sum(axis=0)
            return self._sum_entries(
                lambda v, *rest: term(v[..., None], *rest), [dense, gamma], at_zero
            ).T

        return other._map_groups(against).T

    def pairwise(self, other: Self, function: Callable[[Array, Array], Array]) -> Array:
        return self._with_dense(other, lambda x, z: x.pairwise(z, function))

    def _with_dense(self, other: Self, block: Callable[[DenseRows, DenseRows], Array]) -> Array:
        def against(rows: Self) -> Array:
            right = DenseRows(rows.as_array())
            return self._map_groups(lambda x: block(DenseRows(x.as_array()), right)).T

        return other._map_groups(against).T

    def _map_groups(self, function: Callable[[Self], Array]) -> Array:
        """Join a row-wise function of groups of rows that are few enough to expand."""
        size = min(64, max(1, _DENSE_ELEMENTS // self.width))
        return map_tiles(function, self, Tiling(size))

    def transposed(self) -> Array:
        """The dense (width, rows) array."""
        if self._is_on_host:
            return self.scipy.T.toarray(order="C")
        return self._fold(
            lambda total, row, columns, values: total.at[columns, row[:, None]].add(values),
            jnp.zeros(self.shape[::-1], self.dtype),
        )

    def _fold(self, add: Callable[[Array, Array, Array, Array], Array], start: Array) -> Array:
        """Fold `add(total, row, columns, values)` over the chunks. Spare entries have value 0."""
        n_chunks = (self.lengths + _CHUNK - 1) // _CHUNK
        ends = jnp.cumsum(n_chunks)

        def step(i: Scalar, total: Array) -> Array:
            chunk = i * _CHUNKS_PER_STEP + jnp.arange(_CHUNKS_PER_STEP)
            row = jnp.searchsorted(ends[:-1], chunk, side="right", method="scan_unrolled")
            offsets = (chunk - (ends - n_chunks)[row])[:, None] * _CHUNK + jnp.arange(_CHUNK)
            places = self.starts[row][:, None] + offsets
            values = jnp.where(offsets < self.lengths[row][:, None], self.values[places], 0)
            return add(total, row, self.columns[places], values)

        return lax.fori_loop(0, -(-ends[-1] // _CHUNKS_PER_STEP), step, start)

    def _sum_entries(
        self, function: Callable[..., Array], tables: list[Array], at_zero: Array
    ) -> Array:
        """Per row, `at_zero` plus what each entry adds over a zero to `function(value, *lines)`.

        The lines are those of the `tables` for the entry's column.
        """

        def gain(values: Array, columns: Array, tables: list[Array]) -> Array:
            lines = [table[columns] for table in tables]
            return function(values, *lines) - function(0 * values, *lines)

        if self._is_on_host:
            rows, sums = self.scipy, np.zeros((len(self), *at_zero.shape), self.dtype)
            has_any, gains = self.lengths > 0, gain(rows.data, rows.indices, tables)
            sums[has_any] = np.add.reduceat(gains, rows.indptr[:-1][has_any])
            return sums + at_zero

        def add_chunks(total: Array, row: Array, columns: Array, values: Array) -> Array:
            gains = (gain(values[:, k], columns[:, k], tables) for k in range(_CHUNK))
            return total.at[row].add(functools.reduce(operator.add, gains), indices_are_sorted=True)

        def add_rows(rows: Self, tables: list[Array], start: Array) -> Array:
            def add_row(row: Scalar, total: Array) -> Array:
                first, length = rows.starts[row], rows.lengths[row]

                def add_chunk(chunk: Scalar, part: Array) -> Array:
                    for offset in (chunk * _CHUNK + k for k in range(_CHUNK)):
                        place = (first + offset).astype("uint32")
                        value = jnp.where(offset < length, rows.values[place], 0)
                        part += gain(value, rows.columns[place].astype("uint32"), tables)
                    return part

                return total.at[row].set(
                    lax.fori_loop(0, -(-length // _CHUNK), add_chunk, total[row])
                )

            return lax.fori_loop(0, len(rows), add_row, start)

        start = jnp.broadcast_to(at_zero, (len(self), *at_zero.shape))
        # With one column XLA would find the columns unused, and abort.
        if not current_device().is_cpu or at_zero.size < SMALLEST_KERNEL_LOOP or self.width == 1:
            return self._fold(add_chunks, start)
        # On a CPU, XLA vectorises the slice of a row but not a gather of several.
        return as_one_kernel(add_rows, self, tables, start)
