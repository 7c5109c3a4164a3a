"""A flat sum of many kernels, with one array of weights."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._kernels.base import (
    Combination,
    Kernel,
    as_kernel,
    form_of,
    is_kernel,
    scalar_like,
    stack_length,
)
from jaxsvm._kernels.rows import Prepared, Rows
from jaxsvm._runtime.executors import Array, Scalar, namespace, on_host
from jaxsvm._runtime.record import is_traced

_FEWEST_TO_STACK = 4  # alike kernels of a list; fewer are faster side by side, and soon compiled


class WeightedSum(Combination):
    """Σ weights[k]·kernels[k](x, z), over a list or a `stack`. The weights default to 1 / count.

    >>> from jaxsvm import RBF, Linear
    >>> WeightedSum([RBF(), Linear()])
    WeightedSum(kernels=(RBF(gamma=1), Linear()), weights=[0.5, 0.5])
    """

    kernels: Any
    weights: Any = None
    positive = ("weights",)

    def __post_init__(self) -> None:
        kernels = self.kernels
        kernels = kernels if is_kernel(kernels) else tuple(map(as_kernel, kernels))
        if not (count := stack_length(kernels) if is_kernel(kernels) else len(kernels)):
            raise ValueError("WeightedSum needs at least one kernel.")
        weights = np.full(count, 1 / count) if self.weights is None else self.weights

        vars(self).update(
            kernels=kernels, weights=jnp.asarray(weights) if is_traced(weights) else weights
        )
        super().__post_init__()
        if np.shape(self.weights)[-1:] != (count,) and np.ndim(self.weights) < 2:
            raise ValueError(
                f"weights must have one value for each of the {count} kernels, not shape "
                f"{np.shape(self.weights)}."
            )

    @property
    def _is_looped(self) -> bool:
        if is_kernel(self.kernels):
            return True
        first = form_of(self.kernels[0])
        is_long = len(self.kernels) >= _FEWEST_TO_STACK and bool(first[1])
        return is_long and all(form_of(kernel) == first for kernel in self.kernels)

    @property
    def parts(self) -> tuple[Kernel, ...]:
        if is_kernel(kernels := self.kernels):
            return (_Looped(kernels, self.weights),)
        if not self._is_looped:
            return kernels
        stacked = jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *kernels)
        return (_Looped(stacked, self.weights),)

    def combine(self, *values: Array) -> Array:
        if self._is_looped:
            return values[0]
        return functools.reduce(operator.add, map(_weighted, self.weights, values))


def _weighted(weight: Scalar, values: Array) -> Array:
    return values * scalar_like(values, weight, "Each weight")


class _Looped(Kernel):
    """The weighted sum of a stack, as a loop that is compiled once however long it is.

    Each member prepares a tile's rows for itself, so that memory does not follow the length either.
    Prepared rows are the rows as received, the centre for each, and zeros of the dtype to work in.
    """

    kernels: Kernel
    weights: Array

    def _sum(self, of_member: Callable[[Kernel, Scalar], Any], is_on_host: bool) -> Any:
        """Of a function of a member and its weight, which may be None for all of them."""
        members = self.kernels, self.weights
        if is_on_host:
            terms = map(of_member, self.kernels, self.weights)  # type: ignore[call-overload]
            return functools.reduce(lambda a, b: None if a is None else a + b, terms)

        @jax.checkpoint
        def term(member: tuple[Kernel, Scalar]) -> Any:
            return of_member(*member)

        kind = jax.eval_shape(term, jax.tree.map(lambda x: x[0], members))
        zero = jax.tree.map(jnp.zeros_like, kind)
        return lax.scan(lambda a, b: (jax.tree.map(jnp.add, a, term(b)), None), zero, members)[0]

    def __call__(self, x: Array, z: Array) -> Array:
        return self._sum(lambda kernel, weight: _weighted(weight, kernel(x, z)), False)

    def prepare(self, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
        xp = namespace(rows.entries)
        centres = None if centre is None else xp.broadcast_to(centre, rows.shape)
        return rows, centres, xp.zeros(len(rows), dtype)

    def _own(self, kernel: Kernel, *sides: Prepared) -> list[Prepared]:
        return [
            kernel.prepare(rows, None if centres is None else centres[0], zeros.dtype.name)
            for rows, centres, zeros in sides
        ]

    def block(self, left: Prepared, right: Prepared) -> Array:
        return self._sum(
            lambda kernel, weight: _weighted(weight, kernel.block(*self._own(kernel, left, right))),
            on_host(left[2]),
        )

    def may_cancel(self, left: Prepared, right: Prepared) -> Scalar:
        if not (len(left[0]) and len(right[0])):
            return np.False_
        return self._sum(
            lambda kernel, _: kernel.may_cancel(*self._own(kernel, left, right)), on_host(left[2])
        )

    def direct_block(self, left: Rows, right: Rows) -> Array:
        return self._sum(
            lambda kernel, weight: _weighted(weight, kernel.direct_block(left, right)),
            on_host(left.entries),
        )

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        def of_member(kernel: Kernel, weight: Scalar) -> Array | None:
            sizes = kernel.rounding(rows, centre, limit)
            # Each addition rounds once more.
            return None if sizes is None else sizes * weight * (1 + len(self.weights) ** 0.5 / 8)

        return self._sum(of_member, on_host(rows.entries))

    def has_negative_feature(self, rows: Rows) -> Scalar:
        return self._sum(lambda kernel, _: kernel.has_negative_feature(rows), on_host(rows.entries))

    def runs_in_numpy(self) -> bool:
        return self.kernels[0].runs_in_numpy()

    def entry_cost(self, width: int) -> float:
        return len(self.weights) * self.kernels[0].entry_cost(width)

    def is_positive_semidefinite(self) -> bool:
        return all(self.kernels[k].is_positive_semidefinite() for k in range(len(self.weights)))
