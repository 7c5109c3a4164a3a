"""Rows that are one array."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._kernels.rows import Rows, Term
from jaxsvm._runtime.executors import Array, namespace, on_host, take

_PAIRWISE_ELEMENTS = 2**21  # the most of an n × m × d array that a user's kernel holds
_HOST_ELEMENTS = 2**16  # and the most that NumPy works on at a time
_WIDE = 256  # features


class DenseRows(Rows):
    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape  # type: ignore[return-value]

    @property
    def entries(self) -> Array:
        return self.values

    per_row = entries

    def with_per_row(self, arrays: Array) -> Self:
        return type(self)(arrays)

    def in_own_form(self, queries: Rows) -> Self:
        return type(self)(queries.as_array())

    def centre(self, index: Array, gather: Callable[[Array], Array]) -> Array:
        sample = gather(take(self.values, index))
        if isinstance(sample, np.ndarray):
            ordered = np.sort(sample, axis=0)
            # Wide rows that surround the origin already would be copied for nothing.
            is_centred = len(ordered.T) >= _WIDE and np.all((ordered[1] <= 0) & (ordered[-2] >= 0))
            return np.zeros_like(ordered[0]) if is_centred else ordered[len(sample) // 2]
        return jnp.sort(lax.stop_gradient(sample), axis=0)[len(sample) // 2]

    def shifted(self, centre: Array | None) -> Self:
        if centre is None or (on_host(centre) and not centre.any()):
            return self
        return type(self)(self.values - centre)

    def astype(self, dtype: Any) -> Self:
        return self if self.dtype == dtype else type(self)(self.values.astype(dtype))

    def mapped(self, function: Callable[[Array], Array]) -> Self:
        return type(self)(function(self.values))

    def total(self, function: Callable[[Array], Array], weights: Array) -> Array:
        terms = function(self.values)
        is_on_host = namespace(terms, weights) is np
        return terms @ weights.copy() if is_on_host else (terms * weights).sum(axis=1)

    def inner_products(self, other: Self, weights: Array) -> Array:
        left, right = self.values, other.values
        is_one_weight = namespace(left, right, weights) is np and weights.strides == (0,)
        if is_one_weight and 1e-15 < weights[0] < 1e15:  # so the unweighted sums are in range too
            products = left @ right.T
            products *= weights[0]
            return products
        # The side with fewer rows takes the weights.
        left, right = (left * weights, right) if len(left) < len(right) else (left, right * weights)
        return matmul(left, right.T)

    def sum_terms(self, other: Self, term: Term, weights: Array, directly: bool = False) -> Array:
        columns = self.values.T, other.values.T, weights
        if namespace(*columns) is np:
            return _sum_terms_on_host(term, *columns)
        if directly and self.values.size * len(other) <= _PAIRWISE_ELEMENTS // 4:
            return term(self.values[:, None], other.values, weights).sum(axis=2)  # least to compile
        return _sum_terms(term, columns, 1 if directly else 4)

    def pairwise(self, other: Self, function: Callable[[Array, Array], Array]) -> Array:
        rows = max(1, _PAIRWISE_ELEMENTS // max(1, other.values.size))
        one_row = jax.checkpoint(lambda x: jax.vmap(lambda z: function(x, z))(other.values))
        values = lax.map(one_row, self.values, batch_size=min(rows, len(self)))
        if values.ndim != 2:
            raise ValueError(
                f"A kernel must return one number for two points, not shape {values.shape[2:]}. "
                "Sum over the features."
            )
        return values.astype(self.dtype)

    def weighted_sum(self, coef: Array) -> Array:
        return matmul(coef, self.values.astype(float))

    def dot(self, vector: Array) -> Array:
        return matmul(self.values, vector)


def matmul(left: Array, right: Array) -> Array:
    """At full precision, which a GPU does not use by default."""
    if namespace(left, right) is np:
        return left @ right
    return jnp.matmul(left, right, precision="highest")


def _sum_terms(term: Term, columns: tuple[Array, Array, Array], unrolled: int) -> Array:
    """A few features at a time, which XLA vectorises over the pairs."""
    width = len(columns[2])
    steps = -(-width // unrolled)
    size = width // steps

    @jax.checkpoint
    def terms(x: Array, z: Array, gamma: Array) -> Array:
        each = (term(x[k][:, None], z[k], gamma[k]) for k in range(len(gamma)))
        return functools.reduce(operator.add, each)

    if steps == 1:
        return terms(*columns)
    first = width - steps * size
    start = jnp.zeros((columns[0].shape[1], columns[1].shape[1]), columns[0].dtype)
    start = terms(*(c[:first] for c in columns)) if first else start
    rest = [c[first:].reshape(steps, size, *c.shape[1:]) for c in columns]
    return lax.scan(lambda total, c: (total + terms(*c), None), start, rest)[0]


def _sum_terms_on_host(term: Term, x: Array, z: Array, gamma: Array) -> Array:
    step = max(1, _HOST_ELEMENTS // max(1, x.shape[1] * z.shape[1]))
    x, z = np.ascontiguousarray(x)[:, :, None], np.ascontiguousarray(z)[:, None]
    parts = (slice(k, k + step) for k in range(0, len(gamma), step))
    sums = (term(x[k], z[k], gamma[k, None, None]).sum(axis=0) for k in parts)
    return functools.reduce(operator.add, sums)
