"""Hand a working set to one of the three inner loops, traced or as a leaf of a fixed size."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._qp.dual import Dual
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import (
    SMALLEST_KERNEL_LOOP,
    as_one_kernel,
    current_device,
    leaf_rows,
    round_up,
)
from jaxsvm._runtime.executors import Array, Scalar, diagonal, on_host
from jaxsvm._runtime.programs import has_lost_xla, program
from jaxsvm._runtime.resize import aligned_empty, with_room
from jaxsvm._solvers.portable import solve_portable
from jaxsvm._solvers.steps import (
    FIRST_GROUP,
    SECOND_GROUP,
    Block,
    solve_packed,
    solve_plain,
)

Loop = Callable[[Array, Block], tuple[Array, Array]]
INNER_LOOPS = ("auto", "plain", "portable", "fused")
_LEAF_LINES = 9  # five of variables; the problems' gaps, tolerances and steps; and their layout
_ENTRIES = lax.GatherDimensionNumbers((), (0,), (0,))
_compiling: dict[tuple[str, int], Future[object]] = {}  # by name and size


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

    On the host, the plain loop also takes more rows than a working set has. Everything travels as
    one table, since each argument of a call has its cost.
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


def is_plain(name: str) -> bool:
    return name == "plain" or (name == "auto" and current_device().is_cpu)


def compile_ahead(name: str, n_rows: int) -> None:
    """Compile the float32 leaf for a matrix of that many rows, while the kernel's leaves do."""
    size = leaf_rows(n_rows if is_plain(name) else 1)
    key = name, size
    if key not in _compiling and pool.count_threads() > 1 and current_device().is_cpu:
        blank = aligned_empty((size, size), "float32"), np.zeros((_LEAF_LINES, size))
        _compiling[key] = pool.start(functools.partial(_leaf, name, *blank))


def _call_leaf(name: str, square: Array, table: np.ndarray) -> np.ndarray:
    ahead = _compiling.get((name, len(square)))
    if ahead is not None and not (ahead.done() or has_lost_xla()):
        ahead.exception()  # which waits; the call below would raise it again
    return np.asarray(_leaf(name, square, table))


def _solve_on_host(
    name: str, lines: Sequence[Any], n_groups: int, settings: Sequence[Any], values: Array
) -> tuple[Array, Scalar]:
    (n, *batch), size = lines[0].shape, current_device().host_working_set
    if not batch:
        size, stride = leaf_rows(len(values)), len(values)
        if stride < size and is_plain(name):
            with pool.outside_python:  # a leaf may still be computing the values
                values = with_room(np.asarray(values), size * size).reshape(size, size)
        elif stride < size:
            values, given, stride = _zeros(size, values.dtype), np.asarray(values)[:n, :n], size
            values[:n, :n] = given
        table = np.zeros((_LEAF_LINES, size))
        for k, line in enumerate(lines):
            table[k, :n] = line
        table[5:8, 0], table[8, :4] = settings, (n_groups, 1, n, stride)
        beta, steps = _call_leaf(name, values, table)
        return beta[:n], steps[0]

    # The steps of a batch are in float32, and what they fail on is solved again alone.
    square, most, table = _zeros(size, "float32"), size // n, np.zeros((_LEAF_LINES, size))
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
        table[8, :4] = n_groups, count, n, size
        with pool.outside_python:
            diagonal_blocks[:count] = values[part]
        result = _call_leaf(name, square, table)
        beta[part], steps[part] = result[0, : count * n].reshape(count, n), result[1, :count]
    return beta.T, steps


def _zeros(size: int, dtype: Any) -> np.ndarray:
    square = aligned_empty((size, size), dtype)
    square[:] = 0
    return square


def _run(
    body: Callable[[Loop, Array, Array], Array], name: str, values: Array, table: Array
) -> Array:
    if name == "fused":
        from jaxsvm._solvers.fused import solve_fused  # Pallas is slow to import

        return body(solve_fused, values, table)
    if not is_plain(name):
        return body(solve_portable, values, table)
    return as_one_kernel(functools.partial(body, solve_plain), values, table)


def _block(diagonal_entries: Array, lines: Sequence[Array], settings: Sequence[Array]) -> Block:
    (g, beta, lower, upper, group), (n_groups, gap, tolerance, max_steps) = lines, settings
    narrow = functools.partial(lax.convert_element_type, new_dtype=diagonal_entries.dtype)
    return Block(
        g=narrow(lax.clamp(-1e15, g, 1e15)),
        diagonal=diagonal_entries,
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
    beta, steps = solve(values, _block(diagonal(values), lines, [settings[k] for k in range(4)]))
    return lax.concatenate([beta, steps.astype(float)[None]], 0)


def _solve_in_turn(solve: Loop, values: Array, table: Array) -> Array:
    """The new β above each problem's steps, for problems that lie along the diagonal.

    `values` is a square's flat memory, with the matrix at its start.
    """
    *lines, gaps, tolerances, limits, layout = table
    size, numbers = len(gaps), lax.convert_element_type(layout, np.uint32)
    places, count, n, stride = lax.iota(np.uint32, size), numbers[1], numbers[2], numbers[3]
    starts = lax.min(places, stride - 1) * (stride + 1)
    diagonal_entries = lax.gather(values, starts[:, None], _ENTRIES, (1,), mode="promise_in_bounds")
    block = _block(diagonal_entries, lines, [layout[0]] * 4)
    if solve is solve_plain:
        solve = functools.partial(solve_packed, stride)
    else:
        values = values.reshape(size, size)

    def solve_next(k: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        beta, steps = results
        is_own = lax.div(places, n) == k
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

    return jnp.stack(lax.fori_loop(np.uint32(0), count, solve_next, (block.beta, block.beta * 0)))


def _inner_loop(name: str, values: Array, table: Array) -> Array:
    # A native loop that reshapes the square itself is not vectorised.
    return _run(_solve_in_turn, name, values.ravel(), table)


_leaf = program(_inner_loop, 0)
