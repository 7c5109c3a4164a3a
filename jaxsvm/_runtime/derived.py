"""The derivatives of a function of a list of arrays, for primitives that hold such a function."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad
from jax.interpreters.partial_eval import dce_jaxpr

Values = list[Any]


def merge(values: Sequence[Any], mask: Sequence[bool], chosen: Sequence[Any]) -> Values:
    """The values, with the next of `chosen` wherever the mask holds."""
    replacements = iter(chosen)
    return [next(replacements) if m else value for value, m in zip(values, mask, strict=True)]


def without_dead_code(whole: ClosedJaxpr) -> ClosedJaxpr:
    """A transposed function has much of it."""
    live = dce_jaxpr(whole.jaxpr, [True] * len(whole.out_avals), instantiate=True)[0]
    return ClosedJaxpr(live, whole.consts)


@dataclasses.dataclass(frozen=True)
class Tangent:
    """Maps the values, then the tangents of the `moving` ones, to the tangents of float results."""

    function: Callable[[Values], Any]
    moving: tuple[bool, ...]
    on_host = False

    def __call__(self, values: Values) -> Values:
        values, tangents = values[: len(self.moving)], values[len(self.moving) :]

        def floats(*moved: Array) -> Values:
            results = jax.tree.leaves(self.function(merge(values, self.moving, moved)))
            return [x for x in results if jnp.issubdtype(jnp.result_type(x), jnp.floating)]

        return jax.jvp(floats, list(itertools.compress(values, self.moving)), tangents)[1]


@dataclasses.dataclass(frozen=True)
class Transpose:
    """Maps the known values, then the `used` results' cotangents, to the others' cotangents."""

    function: Callable[[Values], Any]
    unknown: tuple[Any, ...]  # the type of each linear value, None for a known one
    used: tuple[bool, ...]
    on_host = False

    def __call__(self, values: Values) -> Values:
        known = [kind is None for kind in self.unknown]
        given = merge(self.unknown, known, values)

        def used(*linear: Array) -> Values:
            results = self.function(merge(given, [not k for k in known], linear))
            return list(itertools.compress(jax.tree.leaves(results), self.used))

        zeros = [ad.zeros_like_aval(k).astype(float) for k in self.unknown if k is not None]
        results, pull_back = jax.vjp(used, *zeros)
        cotangents = zip(values[sum(known) :], results, strict=True)
        return list(pull_back([c.astype(result.dtype) for c, result in cotangents]))
