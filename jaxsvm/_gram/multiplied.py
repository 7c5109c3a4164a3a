"""Rows of the host whose inner products are all known, so that their width costs nothing more.

A search computes them once, in float64. They then serve every γ, every check and every score.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxsvm._gram import forms, leaves
from jaxsvm._gram.matrix import GATHER_COST
from jaxsvm._gram.precomputed import gather_block
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Additive, Linear
from jaxsvm._kernels.rows import Rows, Term
from jaxsvm._runtime.executors import Array

_SAFE_SQUARES = 1e-100, 1e100  # beyond, a product may leave float64's range before γ scales it


class MultipliedRows(Rows):
    """The rows `index` of `source`. They suit a kernel of inner products and squared norms."""

    source: Rows
    products: np.ndarray
    index: np.ndarray
    squares: np.ndarray  # of these rows' norms, in the precision of their blocks

    fits_leaves = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.source.shape[1]

    @property
    def largest_expanded_norm(self) -> float:  # type: ignore[override]
        return self.source.largest_expanded_norm

    @property
    def entries(self) -> Array:
        return self.squares

    @property
    def per_row(self) -> tuple[Array, Array]:
        return self.index, self.squares

    def with_per_row(self, arrays: tuple[Array, Array]) -> Self:
        return type(self)(self.source, self.products, *arrays)

    def astype(self, dtype: Any) -> Self:
        return self.with_per_row((self.index, self.squares.astype(dtype)))

    def entry_cost(self) -> float:
        return GATHER_COST

    def terms_per_row(self) -> Array | int:
        counts = self.source.terms_per_row()
        return np.take(counts, self.index) if np.ndim(counts) else counts

    def total(self, function: Callable[[Array], Array], weights: Array) -> Array:
        """Such a kernel asks only for squares."""
        return (weights[0] * self.products.diagonal()[self.index]).astype(self.dtype)

    def inner_products(self, other: Self, weights: Array) -> Array:
        products = gather_block(self.products, self.index, other.index)
        products *= weights[0]
        return products.astype(self.dtype, copy=False)

    def sum_terms(self, other: Self, term: Term, weights: Array, directly: bool = False) -> Array:
        left, right = self.source.take(self.index), self.source.take(other.index)
        return left.sum_terms(right, term, weights, directly)


class SharedProducts:
    """Keeps one table's `MultipliedRows`, about the origin that its latest kernel wanted."""

    def __init__(self) -> None:
        self._rows: dict[bool, Rows] = {}

    def rows_for(self, kernel: Kernel, rows: Rows, megabytes: float) -> tuple[Rows, float]:
        """The rows in the form that is fastest within the budget, and what that takes of it."""
        size = len(rows) ** 2 / 2**17
        if not (isinstance(kernel, Additive) and kernel.is_matrix_product()) or kernel.is_factored:
            return rows, 0
        if size > megabytes or leaves.entry_cost(kernel, rows) <= GATHER_COST:
            return rows, 0
        if kernel.is_stationary not in self._rows:
            self._rows.clear()
            self._rows[kernel.is_stationary] = _multiplied(rows, kernel.is_stationary)
        return self._rows[kernel.is_stationary], size


def _multiplied(rows: Rows, is_centred: bool) -> Rows:
    index = np.arange(len(rows))
    centre = forms.centre_of(rows, index, len(rows)) if is_centred else None
    shifted = forms.in_parts(lambda part: part.shifted(centre), rows)
    products = leaves.block(Linear(), shifted, shifted, "float64")
    squares = products.diagonal().copy()
    is_safe = _SAFE_SQUARES[0] < squares.max() < _SAFE_SQUARES[1]
    return MultipliedRows(rows, products, index, squares) if is_safe else rows
