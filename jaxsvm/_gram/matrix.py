"""A Gram matrix as a solver sees it: stored, or computed tile by tile, in either precision."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._gram import leaves
from jaxsvm._gram.dense import matmul
from jaxsvm._gram.forms import in_safe_form
from jaxsvm._gram.precomputed import gather_block
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Prepared, first_rows, take_rows
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import as_one_kernel, current_device
from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    choose,
    compact,
    leading,
    namespace,
    on_host,
    scattered,
    take,
)  # fmt: skip
from jaxsvm._runtime.members import either
from jaxsvm._runtime.record import Record
from jaxsvm._runtime.shards import UNSHARDED, Shards

READING_COST = 0.15  # nanoseconds per entry of a stored row
GATHER_COST = 2.5  # nanoseconds per entry, since scattered reads miss the processor's cache
_DEAR_EXACT_ENTRY = 3  # nanoseconds; from here on, using an entry twice beats computing it twice
_WHOLE_PRODUCT = 1024  # rows; up to here, a stored matrix is multiplied whole
_LARGEST_COPY = 5792  # rows of a stored matrix; a copy is faster to read, but takes memory
_ROWS_PER_SUM = 8, 32  # stored rows that are added in their own precision: traced, and on the host
_ROWS_OF_JOB = 512


class Matrix:
    """A symmetric matrix, of which a solver needs small blocks and products."""

    stores_parts: ClassVar[bool] = False  # whether `take` computes all of a part's entries

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def entry_cost(self) -> float:
        """Roughly the nanoseconds that a CPU takes for one entry."""
        raise NotImplementedError

    def take(self, index: Array, count: Scalar | None = None) -> "Matrix":
        """The matrix of the given rows, of which the first `count` matter."""
        raise NotImplementedError

    def for_compiled_loop(self) -> "Matrix | None":
        """A copy with spare rows, if the host is to run its passes as one program."""
        return None

    def in_memory(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A float32 array of the host that one leaf can work on, and each row's place in it."""
        return None

    def holds(self, rows: Array) -> bool:
        """Whether a product with the masked rows only reads memory."""
        return False

    def padded(self, size: int) -> "Matrix":
        """With copies of its first row, up to that many."""
        return self.take(np.arange(size) * (np.arange(size) < len(self)))

    def gathered(self) -> "Matrix":
        """The matrix of every shard's rows."""
        return self

    def dense(self) -> Array:
        raise NotImplementedError

    def with_block[T](self, use: Callable[[Array], T]) -> T:
        """A function of a working set's values, which may have spare rows and columns."""
        return use(self.dense())

    def multiply(
        self, coef: Array, columns: Array | None = None, wanted: Array | None = None
    ) -> Array:
        """K[:, columns] @ coef in float64, at a cost that follows the coefficients that are not 0.

        Rows outside the mask `wanted` may be left at 0.
        """
        places, count = compact(coef != 0)
        columns = places if columns is None else take(columns, places)
        return self.product(columns, leading(take(coef, places), count), count, wanted)

    def product(self, columns: Array, coef: Array, count: Scalar, wanted: Array | None) -> Array:
        """`multiply`, where the coefficients that are not 0 are the first `count`."""
        raise NotImplementedError


class Computed(Matrix, Record):
    """Entries are computed as they are needed, so memory is linear in n."""

    kernel: Kernel
    rows: Prepared  # for float32; for float64, the rows as they were received
    centre: Array | None
    index: Array | None  # float64 rows are seldom read, so they are selected only then
    count: Scalar | None
    dtype: str
    picoseconds: int  # per entry
    megabytes: int | float | None  # for a traced tile
    shards: Shards

    def __len__(self) -> int:
        return len(first_rows(self.rows) if self.index is None else self.index)

    @property
    def entry_cost(self) -> float:
        return self.picoseconds / 1000

    def _with(self, rows: Prepared, index: Array | None, count: Any, shards: Shards) -> Self:
        settings = self.dtype, self.picoseconds, self.megabytes, shards
        return type(self)(self.kernel, rows, self.centre, index, count, *settings)

    def rows_at(self, places: Array | None) -> Prepared:
        if self.index is not None:
            places = self.index if places is None else take(self.index, places)
        return self.rows if places is None else take_rows(self.rows, places)

    def take(self, index: Array, count: Scalar | None = None) -> Self:
        if self.dtype == "float32":
            return self._with(self.rows_at(index), None, count, self.shards)
        index = index if self.index is None else take(self.index, index)
        return self._with(self.rows, index, count, self.shards)

    def gathered(self) -> Self:
        if not self.shards.axes:
            return self
        return self._with(self.shards.gather(self.rows_at(None)), None, None, UNSHARDED)

    def _apply[T](self, use: Callable[[Kernel, Prepared, Prepared], T], left: Any, right: Any) -> T:
        # Float32 work is checked afterwards; float64 work is what checks it.
        if self.dtype == "float32":
            return use(self.kernel, left, right)
        return in_safe_form(self.kernel, left, right, self.centre, use)

    def dense(self, out: np.ndarray | None = None) -> Array:
        """All its entries. The host may give them a place."""
        rows = self.rows_at(None)
        return self._apply(functools.partial(leaves.block, dtype=self.dtype, out=out), rows, rows)

    def with_block[T](self, use: Callable[[Array], T]) -> T:
        rows = self.rows_at(None)
        return use(self._apply(lambda k, x, _: leaves.square_block(k, x, self.dtype), rows, rows))

    @functools.cached_property
    def staged(self) -> dict[Any, Prepared]:
        """The leaves' copies of the rows."""
        return {}

    def _is_dear_on_host(self, coef: Array) -> bool:
        return on_host(coef) and self.entry_cost > _DEAR_EXACT_ENTRY and not self.kernel.is_factored

    def product(self, columns: Array, coef: Array, count: Scalar, wanted: Array | None) -> Array:
        is_fast = self.dtype == "float32"
        if not is_fast and wanted is not None and self._is_dear_on_host(coef):
            both = np.union1d(np.flatnonzero(wanted), columns)
            if len(both) ** 2 < 1.5 * np.count_nonzero(wanted) * len(columns):
                rows = self.rows_at(both if len(both) < len(self) else None)
                weights = np.bincount(columns, coef, len(self))[both]
                f = self._apply(lambda k, x, _: leaves.symmetric_product(k, x, weights), rows, rows)
                return scattered(f, both, len(both), len(self))
        places, n_rows = (None, self.count) if wanted is None or is_fast else compact(wanted)
        left, staged = self.rows_at(places), self.staged if is_fast and on_host(coef) else None

        def times(right: Prepared, coef: Array, count: Scalar | None) -> Array:
            settings = coef, n_rows, count, staged, self.megabytes
            return self._apply(lambda k, x, z: leaves.product(k, x, z, *settings), left, right)

        if self.shards.axes:  # the shards pass their columns round, a tile at a time
            size = min(len(coef), max(1, 2 * current_device().tile_columns // self.shards.count))
            spare = 0, -len(coef) % size
            lists = jnp.pad(columns, spare, "edge"), jnp.pad(coef, spare)

            def add(i: Scalar, total: Array) -> Array:
                index, own = (lax.dynamic_slice_in_dim(x, i * size, size) for x in lists)
                right, weights = self.shards.gather((self.rows_at(index), own))
                return total + times(right, weights, None)

            f = lax.fori_loop(0, -(-self.shards.max(count) // size), add, jnp.zeros(len(self)))
        else:
            f = times(self.rows_at(columns), coef, count)
        return f if places is None else scattered(f, places, n_rows, len(self))


class Stored(Matrix, Record):
    """The rows and columns `index` of a matrix in memory."""

    values: Array
    index: Array | None = None
    origin: Computed | None = None  # the whole matrix unstored, where a block is cheaper from that
    dtype: str | None = None  # of its blocks, if not that of the values

    @classmethod
    def of(cls, matrix: Any) -> "Stored":
        is_cheap = matrix.dtype == "float32" and matrix.entry_cost < GATHER_COST
        return cls(matrix.dense(), None, matrix if is_cheap else None)

    def __len__(self) -> int:
        return len(self.values if self.index is None else self.index)

    @property
    def entry_cost(self) -> float:
        return READING_COST

    def holds(self, rows: Array) -> bool:
        return True

    def in_memory(self) -> tuple[np.ndarray, np.ndarray] | None:
        is_small = len(self.values) <= current_device().stored_rows
        if not (is_small and self.values.dtype == np.float32 and self.origin is None):
            return None
        places = np.arange(len(self)) if self.index is None else self.index
        # Two variables of one row cannot share its place.
        return (self.values, places) if np.bincount(places).max() == 1 else None

    def take(self, index: Array, count: Scalar | None = None) -> Matrix:
        index = index if self.index is None else take(self.index, index)
        if 2 * len(index) > len(self.values):
            return Stored(self.values, index, self.origin, self.dtype)
        if self.origin is not None:
            return self.origin.take(index, count)
        if len(index) > (_LARGEST_COPY if current_device().is_cpu else _WHOLE_PRODUCT):
            return Stored(self.values, index, None, self.dtype)
        return Stored(gather_block(self.values, index, index), dtype=self.dtype)

    def dense(self) -> Array:
        index = self.index
        values = self.values if index is None else gather_block(self.values, index, index)
        return values if self.dtype in (None, values.dtype) else values.astype(self.dtype)

    def with_block[T](self, use: Callable[[Array], T]) -> T:
        if self.origin is None or self.index is None:
            return use(self.dense())
        return self.origin.take(self.index).with_block(use)

    def multiply(
        self, coef: Array, columns: Array | None = None, wanted: Array | None = None
    ) -> Array:
        n, device = len(self.values), current_device()
        is_whole = self.index is None and columns is None
        if is_whole and on_host(coef) and self.values.dtype == float and n > _WHOLE_PRODUCT:
            from scipy.linalg import blas

            with pool.outside_python:
                return blas.dsymv(1, self.values.T, coef)  # which reads only half
        if n > _WHOLE_PRODUCT and (device.is_cpu or len(coef) <= min(n / 2, device.working_set)):
            return super().multiply(coef, columns, wanted)
        if self.index is not None:
            columns = self.index if columns is None else take(self.index, columns)
        if columns is not None:
            is_host = namespace(coef, columns) is np
            coef = np.bincount(columns, coef, n) if is_host else jnp.zeros(n).at[columns].add(coef)
        f = matmul(self.values, coef.astype(self.values.dtype)).astype(float)
        return f if self.index is None else take(f, self.index)

    def product(self, columns: Array, coef: Array, count: Scalar, wanted: Array | None) -> Array:
        if self.index is None:
            return add_rows(self.values, columns, coef, count)
        return take(add_rows(self.values, take(self.index, columns), coef, count), self.index)


def add_rows(values: Array, rows: Array, coef: Array, count: Scalar) -> Array:
    """Σ coef[k]·values[rows[k]] in float64, over the first `count`."""
    coef = coef.astype(values.dtype)
    if on_host(coef):
        import scipy.sparse  # whose product reads the rows in place

        def add_some(first: int) -> np.ndarray:
            part = slice(first, min(count, first + _ROWS_OF_JOB))
            n, size = part.stop - first, _ROWS_PER_SUM[1]
            ends = np.minimum(np.arange(0, n + size, size), n)
            lines = coef[part], rows[part], ends
            selection = scipy.sparse.csr_array(lines, (len(ends) - 1, len(values)))
            return (selection @ values).sum(axis=0, dtype=float)

        work = 2 * READING_COST * count * values.shape[1]
        sums = pool.share_out(add_some, range(0, count, _ROWS_OF_JOB), work)
        return sum(sums, np.zeros(values.shape[1]))
    if not current_device().is_cpu or values.shape[1] <= _WHOLE_PRODUCT:
        return matmul(coef, take(values, rows)).astype(float)
    size = _ROWS_PER_SUM[0]

    def add_all(values: Array, rows: Array, coef: Array, count: Scalar) -> Array:
        def step(i: Scalar, total: Array) -> Array:
            return total + sum(
                coef[k] * values[rows[k]] for k in (i * size + j for j in range(size))
            )

        return lax.fori_loop(0, -(-count // size), step, jnp.zeros(values.shape[1]))

    padding = 0, -len(coef) % size
    return as_one_kernel(
        add_all, values, jnp.pad(rows, padding, "edge"), jnp.pad(coef, padding), count
    )


class Either(Matrix, Record):
    """One of two precisions, chosen while a traced program runs."""

    is_precise: Scalar
    fast: Matrix
    precise: Matrix

    def __len__(self) -> int:
        return len(self.fast)

    @property
    def entry_cost(self) -> float:
        return self.fast.entry_cost

    def _both(self, change: Callable[[Matrix], Matrix]) -> "Either":
        return Either(self.is_precise, change(self.fast), change(self.precise))

    def take(self, index: Array, count: Scalar | None = None) -> "Either":
        return self._both(lambda matrix: matrix.take(index, count))

    def gathered(self) -> "Either":
        return self._both(lambda matrix: matrix.gathered())

    def with_block[T](self, use: Callable[[Array], T]) -> T:
        return either(
            self.is_precise, lambda: self.precise.with_block(use), lambda: self.fast.with_block(use)
        )

    def product(self, columns: Array, coef: Array, count: Scalar, wanted: Array | None) -> Array:
        # Side by side, a member that needs float64 goes through the float32 branch too.
        n_fast = choose(self.is_precise, 0, count)
        return either(
            self.is_precise,
            lambda: self.precise.product(columns, coef, count, wanted),
            lambda: self.fast.product(columns, coef, n_fast, wanted),
        )
