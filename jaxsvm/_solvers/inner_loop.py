"""Hand a working set to one of the three inner loops, traced or as a leaf of a fixed size."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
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
    platform,
    round_up,
    unsupported_device,
)
from jaxsvm._runtime.executors import Array, Scalar, diagonal, namespace, on_host
from jaxsvm._runtime.programs import has_lost_xla, program
from jaxsvm._runtime.resize import aligned_empty, with_room
from jaxsvm._solvers.portable import solve_portable
from jaxsvm._solvers.steps import (
    FIRST_GROUP,
    SECOND_GROUP,
    Block,
    Packed,
    solve_packed,
    solve_plain,
)

Loop = Callable[[Array, Block], tuple[Array, Array]]
INNER_LOOPS = ("auto", "plain", "portable", "fused")
_MOST_PROBLEMS = 128  # in a call of the leaf
_LARGEST_G = 1e15  # in gaps; float32 must hold its square
_ENTRIES = lax.GatherDimensionNumbers((), (0,), (0,))
_compiling: dict[tuple[str, int], Future[object]] = {}  # by name and size


class _Call(NamedTuple):
    """What the leaf takes besides the matrices, for problems whose variables lie side by side.

    The host gives everything its type and works out the places, which saves time in compiling.
    """

    g: Array
    beta: Array
    lower: Array
    upper: Array
    group: Array
    diagonal_places: Array
    settings: Array  # a column for each problem: its `Packed` numbers, and a `Block`'s scalars
    n_problems: Scalar

    @classmethod
    def blank(cls, size: int, dtype: Any) -> "_Call":
        kinds = dtype, float, float, float, np.int32, np.uint32
        vectors = (np.zeros(size, kind) for kind in kinds)
        return cls(*vectors, np.zeros((8, _MOST_PROBLEMS)), np.uint32(0))  # type: ignore[call-arg]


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

    On the host, the plain loop also takes more rows than a working set has.
    """
    n, xp = len(beta), namespace(beta)
    g = xp.minimum(xp.maximum(dual.p / gap, -_LARGEST_G), _LARGEST_G)
    group = FIRST_GROUP if dual.group is None else xp.where(dual.group, SECOND_GROUP, FIRST_GROUP)
    lines = g, beta, dual.lower, dual.upper, group
    settings = len(dual.totals), gap, tolerance, max_steps
    if on_host(beta):
        return _solve_on_host(name, lines, settings, values)
    # It all travels as one table, which compiles sooner.
    size = max(SMALLEST_KERNEL_LOOP, 2 ** (n - 1).bit_length()) if n <= 64 else round_up(n, 64)
    padded = [jnp.pad(jnp.broadcast_to(x, n).astype(float), (0, size - n)) for x in lines]
    table = jnp.stack([*padded, jnp.pad(jnp.array(settings, float), (0, size - len(settings)))])
    result = _run(_solve_one, name, jnp.pad(values, (0, size - n)), table)
    return result[:n], result[-1]


def is_plain(name: str) -> bool:
    return name == "plain" or (name == "auto" and current_device().is_cpu)


def _prefers_fused() -> bool:
    """Sharded fits keep the portable loop, since the fused one has run only on a single card."""
    is_sharded = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return platform() != "cpu" and not (is_sharded or unsupported_device())


def compile_ahead(name: str, n_rows: int) -> None:
    """Compile the float32 leaf for a matrix of that many rows, while the kernel's leaves do."""
    size = leaf_rows(n_rows if is_plain(name) else 1)
    key = name, size
    if key not in _compiling and pool.count_threads() > 1 and current_device().is_cpu:
        blank = aligned_empty((size, size), "float32"), _Call.blank(size, np.float32)
        _compiling[key] = pool.start(functools.partial(_leaf, name, *blank))


def _call_leaf(name: str, square: Array, call: _Call) -> list[np.ndarray]:
    ahead = _compiling.get((name, len(square)))
    if ahead is not None and not (ahead.done() or has_lost_xla()):
        ahead.exception()  # which waits; the call below would raise it again
    return [np.asarray(result) for result in _leaf(name, square, call)]


def _solve_on_host(
    name: str, lines: Sequence[Any], settings: Sequence[Any], values: Array
) -> tuple[Array, Scalar]:
    """A batch's matrices lie one after another, and a call takes as many as it has room for."""
    (n, *batch), stride = lines[0].shape, values.shape[-1]
    size = leaf_rows(stride)
    most = min(size // stride, _MOST_PROBLEMS) if batch else 1
    call, k = _Call.blank(size, values.dtype), np.arange(most)
    origins = k * (stride * stride - n * (stride + 1)) % 2**32
    call.settings[0, :most], call.settings[1] = origins, stride
    call.settings[2:4, :most] = k * n, k * n + n - 1
    call.diagonal_places[: most * n] = (
        k[:, None] * stride**2 + np.arange(n) * (stride + 1)
    ).ravel()

    def solve(matrices: Array, lines: Sequence[Any], settings: Any, count: int) -> list[Array]:
        for vector, line in zip(call, lines, strict=False):
            vector[: count * n] = line
        for row, value in zip(call.settings[4:], settings, strict=True):
            row[:count] = value
        if matrices.shape != (size, size):
            with pool.outside_python:  # a leaf may still be computing the values
                matrices = with_room(np.asarray(matrices), size * size).reshape(size, size)
        beta, steps = _call_leaf(name, matrices, call._replace(n_problems=np.uint32(count)))
        return [beta[: count * n], steps[:count]]

    if not batch:
        beta, [steps] = solve(values, lines, settings, 1)
        return beta, steps
    vectors = [np.broadcast_to(line, lines[0].shape).T.copy() for line in lines]
    scalars, beta, steps = np.stack(np.broadcast_arrays(*settings)), vectors[1], np.zeros(batch)
    for first in np.unique(np.flatnonzero(scalars[-1] > 0) // most) * most:
        part, count = slice(first, first + most), min(most, len(steps) - int(first))
        own = [vector[part].ravel() for vector in vectors]
        beta[part].flat, steps[part] = solve(values[part], own, scalars[:, part], count)
    return beta.T, steps


def _run[T](body: Callable[[Loop, Array, Any], T], name: str, values: Array, rest: Any) -> T:
    if name == "fused" or (name == "auto" and _prefers_fused()):
        from jaxsvm._solvers.fused import solve_fused  # Pallas is slow to import

        return body(solve_fused, values, rest)
    if not is_plain(name):
        return body(solve_portable, values, rest)
    return as_one_kernel(functools.partial(body, solve_plain), values, rest)


def _block(diagonal_entries: Array, lines: Sequence[Array], settings: Sequence[Array]) -> Block:
    (g, beta, lower, upper, group), (n_groups, gap, tolerance, max_steps) = lines, settings
    return Block(
        g=g.astype(diagonal_entries.dtype),
        diagonal=diagonal_entries,
        beta=beta,
        lower=lower,
        upper=upper,
        group=group.astype("int32"),
        n_groups=n_groups.astype("int32"),
        gap=gap,
        tolerance=tolerance.astype(diagonal_entries.dtype),
        max_steps=max_steps.astype("int32"),
    )


def _solve_one(solve: Loop, values: Array, table: Array) -> Array:
    """The new β, followed by the number of steps."""
    *lines, settings = table
    beta, steps = solve(values, _block(diagonal(values), lines, [settings[k] for k in range(4)]))
    return lax.concatenate([beta, steps.astype(float)[None]], 0)


def _solve_in_turn(solve: Loop, values: Array, call: _Call) -> tuple[Array, Array]:
    """The new β, and each problem's steps. `values` is a square's flat memory."""

    def entries(places: Array) -> Array:
        return lax.gather(values, places[..., None], _ENTRIES, (1,), mode="clip")

    places, diagonal_entries = lax.iota(np.uint32, len(call.g)), entries(call.diagonal_places)

    def solve_next(k: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        beta, steps = results
        settings = list(lax.dynamic_index_in_dim(call.settings, k, 1, keepdims=False))
        matrix = Packed(values, *(number.astype(np.uint32) for number in settings[:4]))
        block = _block(diagonal_entries, (call.g, beta, *call[2:5]), settings[4:])
        is_own = (matrix.first <= places) & (places <= matrix.last)
        if solve is solve_plain:  # where a variable of no group never moves
            beta, taken = solve_packed(matrix, block._replace(group=block.group * is_own))
        else:
            square = entries(matrix.row_start(places)[:, None] + places)
            lower, upper = (jnp.where(is_own, bound, beta) for bound in (call.lower, call.upper))
            own = block._replace(lower=lower, upper=upper)
            beta, taken = solve(jnp.where(is_own[:, None] & is_own, square, 0), own)
        return beta, lax.dynamic_update_index_in_dim(steps, taken.astype(float), k, 0)

    return lax.fori_loop(
        np.uint32(0), call.n_problems, solve_next, (call.beta, jnp.zeros(_MOST_PROBLEMS))
    )


def _inner_loop(name: str, values: Array, call: _Call) -> tuple[Array, Array]:
    # A native loop that reshapes the square itself is not vectorised.
    return _run(_solve_in_turn, name, values.ravel(), call)


_leaf = program(_inner_loop, 0)
