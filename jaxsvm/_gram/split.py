"""Sparse rows arranged for inner products on the host, at a cost that never follows their width.

Text has a few columns that most rows use, and a long tail of rare ones. The first go through a
dense matrix product, and the tail through SciPy's sparse one.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxsvm._gram.sparse import SparseRows
from jaxsvm._kernels.rows import Rows, Term
from jaxsvm._runtime.executors import Array

_FREQUENT = 0.04  # of the rows; from here on a column is cheaper dense


class SplitRows(Rows):
    """The rows `index` of a split matrix. It suits a kernel that weighs all its features alike."""

    head: np.ndarray  # the frequent columns, of the selected rows alone
    tail: Any  # a CSR array of the other columns in use, then one for any that training lacks
    index: np.ndarray
    used: np.ndarray  # the numbers of the columns in use, in order, and then one past the last
    new_numbers: np.ndarray  # and their places in the head followed by the tail
    n_features: int
    matches: float  # of the tail's columns, between two typical rows

    is_sparse, fits_leaves = True, False
    largest_expanded_norm = SparseRows.largest_expanded_norm

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """From the training rows, as a CSR matrix."""
        used, places, counts = np.unique(matrix.indices, return_inverse=True, return_counts=True)
        is_rare = counts < max(2, _FREQUENT * matrix.shape[0])
        new_numbers = np.full(len(used) + 1, len(used), np.int32)
        new_numbers[np.argsort(is_rare, kind="stable")] = np.arange(len(used))
        matches = float(np.sum((counts[is_rare] / max(1, matrix.shape[0])) ** 2))
        n_frequent = len(used) - is_rare.sum()
        used = np.r_[used, matrix.shape[1]]
        return cls._split(matrix, new_numbers[places], n_frequent, used, new_numbers, matches)

    @classmethod
    def _split(
        cls,
        matrix: Any,
        columns: np.ndarray,
        n_frequent: int,
        used: np.ndarray,
        new_numbers: np.ndarray,
        matches: float,
    ) -> Self:
        import scipy.sparse

        n, is_rare = matrix.shape[0], columns >= n_frequent
        head, owners = np.zeros((n, n_frequent)), np.repeat(np.arange(n), np.diff(matrix.indptr))
        head[owners[~is_rare], columns[~is_rare]] = matrix.data[~is_rare]
        ends = np.concatenate([[0], np.cumsum(is_rare)]).astype(np.int32)[matrix.indptr]
        parts = matrix.data[is_rare], (columns[is_rare] - n_frequent).astype(np.int32), ends
        tail = scipy.sparse.csr_array(parts, (n, len(used) - n_frequent))
        return cls(head, tail, np.arange(n), used, new_numbers, matrix.shape[1], matches)

    def in_own_form(self, queries: Rows) -> Self:
        if isinstance(queries, type(self)):
            return queries
        matrix = queries.scipy
        places = np.searchsorted(self.used, matrix.indices)
        columns = self.new_numbers[np.where(self.used[places] == matrix.indices, places, -1)]
        return self._split(
            matrix, columns, self.head.shape[1], self.used, self.new_numbers, self.matches
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.n_features

    @property
    def entries(self) -> Array:
        return self.head

    @property
    def per_row(self) -> tuple[Array, Array]:
        return self.head, self.index

    def with_per_row(self, arrays: tuple[Array, Array]) -> Self:
        return type(self)(
            arrays[0],
            self.tail,
            arrays[1],
            self.used,
            self.new_numbers,
            self.n_features,
            self.matches,
        )

    @functools.cached_property
    def _own_tail(self) -> Any:
        is_all = len(self.index) == self.tail.shape[0] and np.all(np.diff(self.index) == 1)
        return self.tail if is_all else self.tail[self.index]

    @functools.cached_property
    def _tail_by_columns(self) -> Any:
        return self._own_tail.T.tocsr()

    def astype(self, dtype: Any) -> Self:
        if self.dtype == dtype:
            return self
        tail = self._own_tail
        tail = type(tail)((tail.data.astype(dtype), tail.indices, tail.indptr), tail.shape)
        return self.replace(head=self.head.astype(dtype), tail=tail, index=np.arange(len(self)))

    def terms_per_row(self) -> Array:
        return self.head.shape[1] + np.diff(self._own_tail.indptr)

    def entry_cost(self) -> float:
        return 1.5 + 0.015 * self.head.shape[1] + 10 * self.matches

    def total(self, function: Callable[[Array], Array], weights: Array) -> Array:
        tail = self._own_tail
        sums = np.bincount(
            np.repeat(np.arange(len(self)), np.diff(tail.indptr)), function(tail.data), len(self)
        )
        return weights[0] * (function(self.head).sum(axis=1) + sums.astype(self.dtype))

    def inner_products(self, other: Self, weights: Array) -> Array:
        if len(self) > len(other):  # the longer side is the one whose transpose is used again
            return other.inner_products(self, weights).T
        products = (self._own_tail @ other._tail_by_columns).toarray()
        if self.head.shape[1]:
            products += self.head @ other.head.T
        products *= weights[0]
        return products

    def sum_terms(self, other: Self, term: Term, weights: Array, directly: bool = False) -> Array:
        left, right = self._joined(), other._joined()
        return left.sum_terms(right, term, np.full(left.shape[1], weights[0]), directly)

    def _joined(self) -> SparseRows:
        import scipy.sparse

        # The entries in columns that training lacks add to distances as their norm does.
        tail, last = self._own_tail, self._own_tail.shape[1] - 1
        squares = type(tail)(
            (tail.data**2 * (tail.indices == last), tail.indices, tail.indptr), tail.shape
        )
        parts = self.head, tail[:, :last], np.sqrt(squares @ np.ones(last + 1))[:, None]
        return SparseRows.from_scipy(scipy.sparse.hstack(list(map(scipy.sparse.csr_array, parts))))

    def weighted_sum(self, coef: Array) -> Array:
        return np.concatenate([coef @ self.head, self._own_tail.T @ coef])

    def dot(self, vector: Array) -> Array:
        n_frequent = self.head.shape[1]
        return self.head @ vector[:n_frequent] + self._own_tail @ vector[n_frequent:]
