"""A kernel with its training rows: what any number of problems on those rows can share."""

from typing import Any

from jax import Array

from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards
from jaxsvm._gram import rows as ops
from jaxsvm._gram.matrix import Computed, Matrix, Stored
from jaxsvm._gram.rows import Rows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed


class Source(Record):
    kernel: Kernel
    rows: Rows
    centre: Array
    scale32: Array | None  # see `error_scale`
    scale64: Array | None
    stored: Array | None  # the float32 Gram matrix, where keeping it pays
    shards: Shards

    @classmethod
    def create(
        cls, kernel: Kernel, rows: Rows, used: Array, store: bool, shards: Shards
    ) -> "Source":
        """`used` masks the rows that count for centring."""
        centre = ops.centre_of(kernel, rows, *ops.where_true(used), shards)
        scales = (ops.error_scale(kernel, rows, centre, guarded) for guarded in (False, True))
        source = cls(kernel, rows, centre, next(scales), next(scales), None, shards)
        if store and not isinstance(kernel, Precomputed):
            return source.replace(stored=source.matrix(None, len(rows), "float32").dense())
        return source

    def matrix(self, index: Array | None, count: Any, dtype: str) -> Matrix:
        """The Gram matrix of `rows[index]`, of which the first `count` matter."""
        if isinstance(self.kernel, Precomputed):
            return Stored(self.rows) if index is None else Stored(self.rows).part(index)
        cost = round(1000 * ops.entry_cost(self.kernel, self.rows))
        matrix = Computed(
            self.kernel, self.rows, self.centre, index, count, dtype, cost, self.shards
        )
        if self.stored is None or dtype != "float32":
            return matrix
        values = self.stored if index is None else Stored(self.stored).part(index).dense()
        return Stored(values, matrix)

    def entry_cost(self, dtype: str) -> float:
        """Roughly the nanoseconds that a CPU takes for one entry."""
        return self.matrix(None, 0, dtype).entry_cost
