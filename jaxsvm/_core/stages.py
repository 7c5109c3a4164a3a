"""`jit` for the large programs that the host calls, of which a process may compile hundreds."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxsvm._core.record import is_traced

# A CPU program holds up to 900 memory maps, 300 on average, and Linux ends a process at 65,530.
_MOST_PROGRAMS = 160
# That pass turns each float64 reduction into three kernels: more to compile, and no faster.
_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
_compiled: list[Any] = []  # a jitted function for each program that it holds


def stage(function: Callable[..., Any], static_argnums: Any = ()) -> Callable[..., Any]:
    """Like `jax.jit`, but all stages forget their programs when there are too many."""

    @functools.wraps(function)
    def counted(*args: Any) -> Any:
        _compiled.append(outermost)
        return function(*args)

    outermost = jax.jit(counted, static_argnums=static_argnums, compiler_options=_OPTIONS)
    nested = jax.jit(function, static_argnums=static_argnums)  # where options are not allowed

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if is_traced(args):
            return nested(*args)
        if len(_compiled) >= _MOST_PROGRAMS:
            for jitted in set(_compiled):
                jitted.clear_cache()
            _compiled.clear()
        return outermost(*args)

    return call
