"""Hand a working set to one of the three inner loops, traced or as a leaf of one fixed size."""

import functools
from collections.abc import Callable, Sequence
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

Loop = Callable[[Array, Block], tuple[Array, Array]]
INNER_LOOPS = ("auto", "plain", "portable", "fused")
_LEAF_LINES = 9  # five of variables; the problems' gaps, tolerances and steps; and their layout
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
    if on_host(beta):
        return _solve_on_host(name, lines, len(dual.totals), (gap, tolerance, max_steps), values)
    settings = len(dual.totals), gap, tolerance, max_steps
    size = max(SMALLEST_KERNEL_LOOP, 2 ** (n - 1).bit_length()) if n <= 64 else round_up(n, 64)
    padded = [jnp.pad(jnp.broadcast_to(x, n).astype(float), (0, size - n)) for x in lines]
    table = jnp.stack([*padded, jnp.pad(jnp.array(settings, float), (0, size - len(settings)))])
    result = _run(_solve_one, name, jnp.pad(values, (0, size - n)), table)
    return result[:n], result[-1]


def compile_ahead(name: str) -> None:
    """Nearly every fit needs the float32 leaf, so it compiles while the kernel's leaves do."""
    if name not in _compiling and pool.count_threads() > 1 and current_device().is_cpu:
        size = current_device().host_working_set
        blank = np.zeros((size, size), "float32"), np.zeros((_LEAF_LINES, size))
        _compiling[name] = pool.start(functools.partial(_leaf, name, *blank))


def _solve_on_host(
    name: str, lines: Sequence[Any], n_groups: int, settings: Sequence[Any], values: Array
) -> tuple[Array, Scalar]:
    (n, *batch), size = lines[0].shape, current_device().host_working_set
    if name in _compiling and not (_compiling[name].done() or has_lost_xla()):
        _compiling[name].exception()  # which waits; the call below would raise it again
    table = np.zeros((_LEAF_LINES, size))
    if not batch:
        if len(values) < size:
            values, given = _zeros(size, values.dtype), np.asarray(values)[:n, :n]
            values[:n, :n] = given
        for k, line in enumerate(lines):
            table[k, :n] = line
        table[5:8, 0], table[8, :3] = settings, (n_groups, 1, n)
        beta, steps = np.asarray(_leaf(name, values, table))
        return beta[:n], steps[0]

    # The steps of a batch are in float32, and what they fail on is solved again alone.
    square, most = _zeros(size, "float32"), size // n
    diagonal_blocks = np.einsum(
        "iaib->iab", square[: most * n, : most * n].reshape(most, n, most, n)
    )
    vectors, scalars = (
        np.stack(np.broadcast_arrays(*lines)).T,
        np.stack(np.broadcast_arrays(*settings)),
    )
    beta, steps, due = lines[1].T.copy(), np.zeros(batch), np.flatnonzero(scalars[-1] > 0)
    for part in np.split(due, range(most, len(due), most)):
        count = len(part)
        table[:5, : count * n], table[5:8, :count] = (
            vectors[part].reshape(-1, 5).T,
            scalars[:, part],
        )
        table[8, :3] = n_groups, count, n
        with pool.outside_python:
            diagonal_blocks[:count] = values[part]
        result = np.asarray(_leaf(name, square, table))
        beta[part], steps[part] = result[0, : count * n].reshape(count, n), result[1, :count]
    return beta.T, steps


def _zeros(size: int, dtype: Any) -> np.ndarray:
    square = aligned_empty((size, size), dtype)
    square[:] = 0
    return square


def _run(
    body: Callable[[Loop, Array, Array], Array], name: str, values: Array, table: Array
) -> Array:
    name = name if name != "auto" else "plain" if current_device().is_cpu else "portable"
    if name == "fused":
        from jaxsvm._solvers.fused import solve_fused  # Pallas is slow to import

        return body(solve_fused, values, table)
    if name == "portable":
        return body(solve_portable, values, table)
    return as_one_kernel(functools.partial(body, solve_plain), values, table)


def _block(values: Array, lines: Sequence[Array], settings: Sequence[Array]) -> Block:
    (g, beta, lower, upper, group), (n_groups, gap, tolerance, max_steps) = lines, settings
    narrow = functools.partial(lax.convert_element_type, new_dtype=values.dtype)
    return Block(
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


def _solve_one(solve: Loop, values: Array, table: Array) -> Array:
    """The new β, followed by the number of steps."""
    *lines, settings = table
    beta, steps = solve(values, _block(values, lines, [settings[k] for k in range(4)]))
    return lax.concatenate([beta, steps.astype(float)[None]], 0)


def _solve_in_turn(solve: Loop, values: Array, table: Array) -> Array:
    """The new β above each problem's steps, for problems that lie along the diagonal."""
    *lines, gaps, tolerances, limits, layout = table
    block, places = _block(values, lines, [layout[0]] * 4), jnp.arange(len(values))

    def solve_next(k: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        beta, steps = results
        is_own = (k * layout[2] <= places) & (places < (k + 1) * layout[2])
        own = block._replace(
            beta=beta,
            lower=jnp.where(is_own, block.lower, beta),
            upper=jnp.where(is_own, block.upper, beta),
            gap=gaps[k],
            tolerance=tolerances[k].astype(values.dtype),
            max_steps=limits[k].astype("int32"),
        )
        beta, taken = solve(values, own)
        return beta, jnp.where(places == k, taken, steps)

    count = layout[1].astype("uint32")
    return jnp.stack(lax.fori_loop(np.uint32(0), count, solve_next, (block.beta, block.beta * 0)))


def _inner_loop(name: str, values: Array, table: Array) -> Array:
    return _run(_solve_in_turn, name, values, table)


_leaf = program(_inner_loop, 0)
