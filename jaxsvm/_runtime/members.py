"""How the members of a `vmap` share a device: side by side within a budget, or in turn.

Side by side, JAX turns a `cond` into both of its branches for every member. The branches here stay
branches. On a CPU members always run in turn, so that an easy one's loops end early.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

from jaxsvm._runtime.device import current_device

_MOST_LANES = 512


def count_lanes(megabytes: float, bytes_of_lane: float) -> int:
    """How many members run side by side."""
    if current_device().is_cpu:
        return 1
    return int(min(max(1, megabytes * 2**20 // bytes_of_lane), _MOST_LANES))


def map_members[T](function: Callable[[Any], T], members: Any, n_lanes: int) -> T:
    """Map over the leading axis, with at most `n_lanes` side by side."""
    n = len(jax.tree.leaves(members)[0])
    if n == 1:
        return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], members)))
    if n_lanes == 1:
        return lax.map(function, members)
    if n <= n_lanes:
        return jax.vmap(function)(members)
    # Equal chunks, since a shorter last one would be compiled as well.
    n_chunks = -(-n // n_lanes)
    chunks = jnp.arange(n + -n % n_chunks).clip(max=n - 1).reshape(n_chunks, -1)
    results = lax.map(lambda i: jax.vmap(function)(jax.tree.map(lambda x: x[i], members)), chunks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], results)


def any_member(flag: Array) -> Array:
    """Whether the flag holds for any of the members that run side by side."""
    return flag if current_device().is_cpu else _any_member(flag)


@custom_vmap
def _any_member(flag: Array) -> Array:
    return flag


@_any_member.def_vmap
def _across_members(size: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_member(flags.any()), False


def either[T](is_rare: Array, rare: Callable[[], T], usual: Callable[[], T]) -> T:
    """`lax.cond`, with no derivative. Members that need the rare branch take it in turn."""
    if current_device().is_cpu:
        return lax.cond(is_rare, rare, usual)
    # A batching rule sees only arguments, so what the branches close over must be passed.
    of_rare, (of_usual, kinds) = jax.make_jaxpr(rare)(), jax.make_jaxpr(usual, return_shape=True)()
    rare_code, usual_code = of_rare.jaxpr, of_usual.jaxpr

    def run(code: Any, arrays: list[Array]) -> Callable[[], list[Array]]:
        return lambda: jax.core.eval_jaxpr(code, arrays)

    @custom_vmap
    def alone(is_rare: Array, for_rare: list[Array], for_usual: list[Array]) -> list[Array]:
        return lax.cond(is_rare, run(rare_code, for_rare), run(usual_code, for_usual))

    @sequential_vmap
    def in_turn(is_rare: Array, for_rare: list[Array], results: list[Array]) -> list[Array]:
        return lax.cond(is_rare, run(rare_code, for_rare), lambda: results)

    def among_others(is_rare: Array, for_rare: list[Array], for_usual: list[Array]) -> list[Array]:
        blank = [jnp.zeros(kind.shape, kind.dtype) for kind in jax.tree.leaves(kinds)]
        results = lax.cond(any_member(~is_rare), run(usual_code, for_usual), lambda: blank)
        return lax.cond(
            any_member(is_rare), lambda: in_turn(is_rare, for_rare, results), lambda: results
        )

    @alone.def_vmap
    def side_by_side(size: int, is_mapped: list[Any], *args: Any) -> tuple[list[Array], list[bool]]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
        results = jax.vmap(among_others, axes, axis_size=size)(*args)
        return results, [True] * len(results)

    results = alone(is_rare, list(of_rare.consts), list(of_usual.consts))
    return jax.tree.structure(kinds).unflatten(results)  # type: ignore[attr-defined]
