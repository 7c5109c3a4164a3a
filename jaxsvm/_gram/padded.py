"""A matrix of the host that also has a copy of fixed size, which many problems' programs share."""

import functools
from collections.abc import Callable

from jaxsvm._gram.matrix import Matrix
from jaxsvm._runtime.executors import Array, Scalar


class Padded(Matrix):
    def __init__(self, matrix: Matrix, size: int) -> None:
        self._matrix, self._size = matrix, size

    @functools.cached_property
    def _copy(self) -> Matrix:
        return self._matrix.padded(self._size)

    def for_compiled_loop(self) -> Matrix:
        return self._copy

    def __len__(self) -> int:
        return len(self._matrix)

    @property
    def entry_cost(self) -> float:
        return self._matrix.entry_cost

    def take(self, index: Array, count: Scalar | None = None) -> Matrix:
        return self._matrix.take(index)

    def with_block[T](self, use: Callable[[Array], T]) -> T:
        return self._matrix.with_block(use)

    def multiply(
        self, coef: Array, columns: Array | None = None, wanted: Array | None = None
    ) -> Array:
        return self._matrix.multiply(coef, columns, wanted)
