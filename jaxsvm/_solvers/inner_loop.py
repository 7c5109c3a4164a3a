"""Hand a working set to one of the three inner loops, traced or as a leaf of one fixed size."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._qp.dual import Dual
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import SMALLEST_KERNEL_LOOP, as_one_kernel, current_device, round_up
from jaxsvm._runtime.executors import Array, Scalar, diagonal, on_host
from jaxsvm._runtime.programs import has_lost_xla, program
from jaxsvm._runtime.resize import aligned_empty
from jaxsvm._solvers.portable import solve_portable
from jaxsvm._solvers.steps import FIRST_GROUP, SECOND_GROUP, Block, solve_plain

INNER_LOOPS = ("auto", "plain", "portable", "fused")
_compiling: dict[str, Future[object]] = {}


def solve_block(
    name: str,
    dual: Dual,
    beta: Array,
    gap: Scalar,
    tolerance: Scalar,
    max_steps: Scalar,
    values: Array,
) -> tuple[Array, Scalar]:
    """Cut the gap of a dual whose g is its p, to `tolerance` times `gap`. Returns β and the steps.

    Everything travels as one table, since each argument of a call has its cost.
    """
    n = len(beta)
    lines = dual.p / gap, beta, dual.lower, dual.upper, 0 if dual.group is None else dual.group
    settings = len(dual.totals), gap, tolerance, max_steps
    if on_host(beta):
        return _solve_on_host(name, lines, settings, values)
    size = max(SMALLEST_KERNEL_LOOP, 2 ** (n - 1).bit_length()) if n <= 64 else round_up(n, 64)
    padded = [jnp.pad(jnp.broadcast_to(x, n).astype(float), (0, size - n)) for x in lines]
    table = jnp.stack([*padded, jnp.pad(jnp.array(settings, float), (0, size - len(settings)))])
    result = _solve_table(name, jnp.pad(values, (0, size - n)), table)
    return result[:n], result[-1]


def compile_ahead(name: str) -> None:
    """Nearly every fit needs the float32 leaf, so it compiles while the kernel's leaves do."""
    if name not in _compiling and pool.count_threads() > 1 and current_device().is_cpu:
        size = current_device().host_working_set
        blank = np.zeros((size, size), "float32"), np.zeros((6, size))
        _compiling[name] = pool.start(functools.partial(_leaf, name, *blank))


def _solve_on_host(
    name: str, lines: Sequence[Any], settings: Sequence[Any], values: Array
) -> tuple[Array, Scalar]:
    (n, *batch), size = lines[0].shape, current_device().host_working_set
    if name in _compiling and not (_compiling[name].done() or has_lost_xla()):
        _compiling[name].exception()  # which waits; the call below would raise it again
    tables = np.zeros((len(lines) + 1, size, *batch))
    for k, line in enumerate(lines):
        tables[k, :n] = line
    for k, setting in enumerate(settings):
        tables[-1, k] = setting
    if not batch and len(values) == size:
        result = np.asarray(_leaf(name, values, tables))
        return result[:n], result[-1]
    # The steps of a batch are in float32, and what they fail on is solved again alone.
    square = aligned_empty((size, size), "float32" if batch else values.dtype)
    square[:] = 0
    tables = np.ascontiguousarray(tables.reshape(-1, size, *batch or [1]).transpose(2, 0, 1))
    beta, steps = tables[:, 1, :n].copy(), np.zeros(len(tables))
    for i in np.flatnonzero(tables[:, -1, len(settings) - 1] > 0):
        square[:n, :n] = values[i] if batch else np.asarray(values)[:n, :n]
        result = np.asarray(_leaf(name, square, tables[i]))
        beta[i], steps[i] = result[:n], result[-1]
    return (beta.T, steps) if batch else (beta[0], steps[0])


def _solve_table(name: str, values: Array, table: Array) -> Array:
    """The new β, followed by the number of steps."""
    name = name if name != "auto" else "plain" if current_device().is_cpu else "portable"
    if name == "fused":
        from jaxsvm._solvers.fused import solve_fused as solve  # Pallas is slow to import
    else:
        solve = solve_plain if name == "plain" else solve_portable

    def run(values: Array, table: Array) -> Array:
        g, beta, lower, upper, group, settings = table
        n_groups, gap, tolerance, max_steps = (settings[k] for k in range(4))
        narrow = functools.partial(lax.convert_element_type, new_dtype=values.dtype)
        block = Block(
            g=narrow(lax.clamp(-1e15, g, 1e15)),
            diagonal=diagonal(values),
            beta=beta,
            lower=lower,
            upper=upper,
            group=jnp.where(group > 0, SECOND_GROUP, FIRST_GROUP).astype("int32"),
            n_groups=n_groups.astype("int32"),
            gap=gap,
            tolerance=narrow(tolerance),
            max_steps=max_steps.astype("int32"),
        )
        beta, steps = solve(values, block)
        return lax.concatenate([beta, steps.astype(float)[None]], 0)

    return as_one_kernel(run, values, table) if name == "plain" else run(values, table)


_leaf = program(_solve_table, 0)
