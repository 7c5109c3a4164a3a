"""Working-set SMO with shrinking.

A round shrinks the problem to an active set and works on that alone, through rounds of its own
on working sets of a few hundred variables. The other rows then catch up from the net change.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import current_device
from jaxsvm._dual import Dual, middle
from jaxsvm._gram.cache import RowCache
from jaxsvm._gram.matrix import Matrix
from jaxsvm._solvers.steps import Block
from jaxsvm._solvers.working_set import Effort, Move, first_working_set, improve

BlockSolver = Callable[[Array, Block], tuple[Array, Array]]
_SMALLEST_SHRUNK = 5120  # variables; below it, an active set saves less than it costs
_SHARDED_ACTIVE_SET = 8192  # fixed, so that the bytes exchanged do not grow with n
_OVERSHOOT = 0.7  # parts aim below the tolerance, so that the whole need not return to them


class _Goal(NamedTuple):
    solve_block: BlockSolver
    dtype: str
    tolerance: Array
    max_steps: Array
    cache: RowCache | None


def first_memory(dual: Dual) -> Array:
    """The first active set or, for a small problem, the first working set."""
    n, device = len(dual.p), current_device()
    if dual.shards.axes:
        size = min(n, _SHARDED_ACTIVE_SET // dual.shards.count)
    elif _shrinks(dual):
        size = min(max(2048, n // 6), 32768)
    else:
        size = min(n, device.working_set)
        size //= 2 if device.is_cpu and size < n <= 8 * size else 1  # few rows update cheaply
    return first_working_set(n, -(-size // 64) * 64)


def _shrinks(dual: Dual) -> bool:
    return bool(dual.shards.axes) or len(dual.p) > _SMALLEST_SHRUNK


def smo_round(
    solve_block: BlockSolver,
    dtype: str,
    matrix: Matrix,
    dual: Dual,
    move: Move,
    tolerance: Array,
    max_steps: Array,
) -> Move:
    """Cut the gap of a part of the problem, but not far below `tolerance`."""
    goal = _Goal(solve_block, dtype, tolerance, max_steps, move.cache)
    if _shrinks(dual):
        return improve(matrix, dual, move, functools.partial(_solve_active_set, goal))
    is_whole = len(move.memory) >= len(dual.p)
    return improve(matrix, dual, move, functools.partial(_solve_working_set, goal, is_whole))


def _solve_active_set(goal: _Goal, matrix: Matrix, dual: Dual, beta: Array) -> tuple[Array, Effort]:
    n, tolerance = len(beta), _active_set_tolerance(goal.tolerance, dual, beta)
    max_steps = jnp.minimum(goal.max_steps, 20 * n)

    def one_round(carry: tuple[Move, Array]) -> tuple[Move, Array]:
        done = carry[0].effort.steps
        rest = goal._replace(tolerance=tolerance, max_steps=max_steps - done)
        move = improve(matrix, dual, carry[0], functools.partial(_solve_working_set, rest, False))
        is_open = dual.gap(move.beta, dual.gradient(move.f)) > tolerance
        return move, is_open & (done < move.effort.steps) & (move.effort.steps < max_steps)

    cache = None if goal.cache is None else goal.cache.for_part(matrix)
    # Where entries are dear and not kept, a larger working set computes fewer of them per step.
    device = current_device()
    is_dear = device.is_cpu and cache is None and matrix.entry_cost > 0.7
    size = max(device.working_set, min(n, 2 * device.working_set) if is_dear else 0)
    working_set = first_working_set(n, size)
    effort = Effort(jnp.zeros_like(max_steps), jnp.zeros(()), jnp.zeros(()))
    start = Move(beta, jnp.zeros(n), working_set, effort, cache), jnp.array(True)
    move, _ = lax.while_loop(lambda carry: carry[1], one_round, start)
    return move.beta, move.effort


def _active_set_tolerance(tolerance: Array, dual: Dual, beta: Array) -> Array:
    top, bottom = dual.extremes(beta, dual.p)
    offset = dual.p - dual.spread(dual.levels(beta, dual.p))
    wants_to_move = beta != jnp.where(offset > 0, dual.upper, dual.lower)
    # With few violators left on their bounds, the set holds the solution and is worth finishing.
    is_settled = jnp.mean(wants_to_move & ~dual.is_free(beta)) < 0.1
    share = jnp.where(is_settled, 0.01, 0.1)
    return jnp.maximum(share * jnp.max(top - bottom), _OVERSHOOT * tolerance)


def _solve_working_set(
    goal: _Goal, is_whole: bool, matrix: Matrix, dual: Dual, beta: Array
) -> tuple[Array, Effort]:
    size, values = len(beta), matrix.dense().astype(goal.dtype)
    # Precision in a part is wasted when the variables outside it are about to move.
    share, sweeps = (1e-3, 50) if is_whole else (0.1, 4)
    top, bottom = dual.extremes(beta, dual.p)
    gap = jnp.maximum(jnp.max(top - bottom), goal.tolerance)
    g = (dual.p - dual.spread(middle(top, bottom))) / gap
    block = Block(
        g=g.clip(-1e15, 1e15).astype(goal.dtype),
        diagonal=jnp.diagonal(values),
        beta=beta,
        lower=dual.lower,
        upper=dual.upper,
        group=dual.group,
        unit=gap,
        tolerance=jnp.maximum(share, _OVERSHOOT * goal.tolerance / gap).astype(goal.dtype),
        max_steps=jnp.minimum(goal.max_steps, sweeps * size).astype(jnp.int32),
    )
    solved, steps = goal.solve_block(values, block)
    return solved, Effort(steps, float(size * size), 0.6 * size * steps)
