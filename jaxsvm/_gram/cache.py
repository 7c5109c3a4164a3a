"""Kernel rows that the host keeps for reuse, where an entry costs more to compute than to read."""

from collections.abc import Callable

import numpy as np

from jaxsvm._gram import leaves
from jaxsvm._gram.matrix import Computed, Matrix, Stored, add_rows
from jaxsvm._gram.precomputed import gather_block
from jaxsvm._kernels.base import Kernel
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.executors import Array, Scalar

_DEAR_ENTRY = 1.1  # nanoseconds; below it, touching fresh memory costs more than it saves
_DEAR_SMALL_ENTRY = 0.6  # storing a small matrix also saves the passes on working sets
_LARGEST_WHOLE, _LARGEST_FACTORED = 5120, 4096  # rows


def is_worth_keeping(kernel: Kernel, n: int, entry_cost: float) -> bool:
    """Whether a matrix of `n` rows is kept, if there is room: whole, or in rows and parts."""
    if n <= (_LARGEST_FACTORED if kernel.is_factored else _LARGEST_WHOLE):
        return entry_cost >= _DEAR_SMALL_ENTRY
    return entry_cost >= _DEAR_ENTRY and not kernel.is_factored


def kept_if_it_pays(matrix: Matrix, copies: int, memory: Callable[[], np.ndarray]) -> Matrix:
    """A small matrix is stored whole, and a large one keeps the rows that are used."""
    n, device = len(matrix), current_device()
    if (
        not (device.is_cpu and isinstance(matrix, Computed))
        or n * copies <= device.host_working_set
    ):
        return matrix
    if not is_worth_keeping(matrix.kernel, n, matrix.entry_cost):
        return matrix
    if n <= _LARGEST_WHOLE and n * n <= len(memory()):
        return Stored(matrix.dense(memory()[: n * n].reshape(n, n)))
    has_room = len(memory()) > 512 * n and not matrix.kernel.is_factored
    return Cached(matrix, memory()) if has_room else matrix


class Cached(Matrix):
    """Rows are added until it is full and never evicted: most are needed to the end."""

    stores_parts = True

    def __init__(self, matrix: Computed, memory: np.ndarray) -> None:
        """The flat float32 `memory` holds one part at a time, and then the rows."""
        n = len(matrix)
        room = min(len(memory) // 3, current_device().stored_rows ** 2, n * n)
        size = min(n, (len(memory) - room) // n)
        self._matrix, self._part = matrix, memory[:room]
        self._values = memory[room : room + size * n].reshape(size, n)
        self._slot_of, self.n_kept = np.full(n, -1), 0

    def __len__(self) -> int:
        return len(self._matrix)

    @property
    def entry_cost(self) -> float:
        return self._matrix.entry_cost / 2

    def take(self, index: Array, count: Scalar | None = None) -> Matrix:
        """Nearly all of a part's entries get used. The last part is overwritten."""
        matrix, n = self._matrix, len(index)
        if n * n > len(self._part):
            return matrix.take(index)
        order = np.argsort(self._slot_of[index] < 0, kind="stable")
        rows, values = index[order], self._part[: n * n].reshape(n, n)
        n_kept = np.count_nonzero((slots := self._slot_of[rows]) >= 0)
        gather_block(self._values, slots[:n_kept], rows, values[:n_kept])
        leaves.write_transposed(values[n_kept:, :n_kept], values[:n_kept, n_kept:])
        if n_kept < n:
            new = matrix.rows_at(rows[n_kept:])
            leaves.block(matrix.kernel, new, new, "float32", values[n_kept:, n_kept:])
        return Stored(values, np.argsort(order))

    def holds(self, rows: Array) -> bool:
        return bool(np.all(self._slot_of[rows] >= 0))

    def dense(self) -> Array:
        return self._matrix.dense()

    def slots(self, rows: Array) -> Array:
        """Where the rows are kept, once those that fit are added; −1 for the others."""
        matrix, start = self._matrix, self.n_kept
        missing = np.unique(rows[self._slot_of[rows] < 0])[: len(self._values) - start]
        if len(missing):
            room = self._values[start : start + len(missing)]
            leaves.block(
                matrix.kernel, matrix.rows_at(missing), matrix.rows, "float32", room, matrix.staged
            )
            self.n_kept += len(missing)
            self._slot_of[missing] = np.arange(start, self.n_kept)
        return self._slot_of[rows]

    def product(self, columns: Array, coef: Array, count: Scalar, wanted: Array | None) -> Array:
        slots = self.slots(columns)
        kept, rest = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        f = add_rows(self._values, slots[kept], coef[kept], len(kept))
        return (
            f + self._matrix.product(columns[rest], coef[rest], len(rest), None) if len(rest) else f
        )
