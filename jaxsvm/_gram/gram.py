"""A kernel on its training rows: what any number of problems on those rows can share."""

from typing import Any

from jaxsvm._gram import forms, leaves
from jaxsvm._gram.matrix import Computed, Either, Matrix, Stored
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Rows
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.executors import Array, Scalar, compact, on_host, take
from jaxsvm._runtime.record import Record
from jaxsvm._runtime.shards import UNSHARDED, Shards


class Gram(Record):
    """The Gram matrix in float32 and in float64, with each row's `forms.error_scales`."""

    fast: Matrix | None  # None if the float64 matrix is stored, and so as fast
    precise: Matrix
    scales: tuple[Array, Array] | None
    has_relative_errors: bool = False  # as the kernel has

    @classmethod
    def create(
        cls,
        kernel: Kernel,
        rows: Any,
        used: Array,
        store: bool,
        shards: Shards = UNSHARDED,
        megabytes: float | None = None,
    ) -> "Gram":
        """`used` masks the rows that count for centring. `store` keeps the float32 matrix.

        `megabytes` bounds a traced tile.
        """
        # Float32 is never used on so few traced rows, so nothing needs their centre.
        is_direct = (
            len(rows) <= current_device().exact_rows
            and forms.is_always_direct(rows, rows)
            and not shards.axes
        )
        centre = None if is_direct else forms.centre_of(rows, *compact(used), shards)
        scales = forms.error_scales(kernel, rows, centre, is_direct)
        if kernel.is_precomputed:
            precise = Stored(rows.values, rows.index)
            return cls(precise.replace(dtype="float32"), precise, scales)

        def matrix(rows: Rows, dtype: str, cost: float) -> Computed:
            settings = dtype, round(1000 * cost), megabytes, shards
            return Computed(kernel, rows, centre, None, None, *settings)

        cost = leaves.entry_cost(kernel, rows)
        fast = matrix(forms.prepared(kernel, rows, centre, "float32"), "float32", cost)
        both = Stored.of(fast) if store else fast, matrix(rows, "float64", 2 * cost)
        return cls(*both, scales, kernel.has_relative_errors)

    def take(self, index: Array, count: Scalar | None = None) -> "Gram":
        """That of the given rows, of which the first `count` matter."""
        scales = self.scales and (take(self.scales[0], index), take(self.scales[1], index))
        both = self.fast.take(index, count), self.precise.take(index, count)  # type: ignore[union-attr]
        return Gram(*both, scales, self.has_relative_errors)

    def stored_exactly(self) -> "Gram":
        return Gram(None, Stored(self.precise.dense()), self.scales)

    def at(self, is_precise: Scalar) -> Matrix:
        if self.fast is None or self.fast is self.precise:
            return self.precise
        if on_host(is_precise):
            return self.precise if is_precise else self.fast
        return Either(is_precise, self.fast, self.precise)
