"""Working-set SMO with shrinking.

A round shrinks the problem to an active set and works on that alone, through rounds of its own
on working sets of a few hundred variables. The other rows then catch up from the net change.
"""

import functools
import os
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import current_device
from jaxsvm._dual import Dual, middle
from jaxsvm._gram.matrix import Matrix
from jaxsvm._solvers.steps import Block
from jaxsvm._solvers.working_set import Effort, Move, first_working_set, improve

BlockSolver = Callable[[Array, Block], tuple[Array, Array]]
T = lambda k, d: float(os.environ.get(k, d))

def first_memory(dual: Dual) -> Array:
    n, shards = len(dual.p), dual.shards.count
    if _shrinks(dual):
        size = max(T("MMIN", 2048), min(n * shards / T("MDIV", 6), 32768))
        return first_working_set(n, -(-int(size) // (64 * shards)) * 64)
    return first_working_set(n, _working_set_size(n))


def _shrinks(dual: Dual) -> bool:
    return bool(dual.shards.axes) or len(dual.p) > T("NMIN", 5120)


def _working_set_size(n_variables: int) -> int:
    size = int(T("Q", current_device().working_set))
    return size if n_variables > 2 * size else -(-n_variables // 64) * 64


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
    if _shrinks(dual):
        solve_part = functools.partial(_solve_active_set, solve_block, dtype, tolerance, max_steps)
    else:
        is_whole = len(move.memory) >= len(dual.p)
        solve_part = functools.partial(_solve_working_set, solve_block, dtype, tolerance, max_steps, is_whole)
    return improve(matrix, dual, move, solve_part)


def _solve_active_set(
    solve_block: BlockSolver,
    dtype: str,
    tolerance: Array,
    max_steps: Array,
    matrix: Matrix,
    dual: Dual,
    beta: Array,
) -> tuple[Array, Effort]:
    n = len(beta)
    gap = dual.gap(beta, dual.p)
    tolerance = jnp.maximum(T("AF", 0.1) * gap, T("AT", 0.7) * tolerance)
    max_steps = jnp.minimum(max_steps, int(T("AS", 20)) * n)

    def one_round(carry: tuple[Move, Array]) -> tuple[Move, Array]:
        before = carry[0]
        steps_left = max_steps - before.effort.steps
        solve_part = functools.partial(_solve_working_set, solve_block, dtype, tolerance, steps_left, False)
        move = improve(matrix, dual, before, solve_part)
        steps = move.effort.steps
        is_open = dual.gap(move.beta, dual.gradient(move.f)) > tolerance
        return move, is_open & (before.effort.steps < steps) & (steps < max_steps)

    effort = Effort(jnp.zeros_like(max_steps), jnp.zeros(()), jnp.zeros(()))
    move = Move(beta, jnp.zeros(n), first_working_set(n, _working_set_size(n)), effort)
    move, _ = lax.while_loop(lambda carry: carry[1], one_round, (move, jnp.array(True)))
    return move.beta, move.effort


def _solve_working_set(
    solve_block: BlockSolver,
    dtype: str,
    tolerance: Array,
    max_steps: Array,
    is_whole: bool,
    matrix: Matrix,
    dual: Dual,
    beta: Array,
) -> tuple[Array, Effort]:
    size, values = len(beta), matrix.dense().astype(dtype)
    top, bottom = dual.extremes(beta, dual.p)
    gap = jnp.maximum(jnp.max(top - bottom), tolerance)
    block = Block(
        g=((dual.p - dual.spread(middle(top, bottom))) / gap).clip(-1e15, 1e15).astype(dtype),
        diagonal=jnp.diagonal(values),
        beta=beta,
        lower=dual.lower,
        upper=dual.upper,
        group=dual.group,
        unit=gap,
        tolerance=jnp.maximum(1e-3 if is_whole else T("WF", 0.1), T("WT", 0.7) * tolerance / gap).astype(dtype),
        max_steps=jnp.minimum(max_steps, (100 if is_whole else int(T("WS", 4))) * size).astype(jnp.int32),
    )
    beta, steps = solve_block(values, block)
    return beta, Effort(steps, float(size * size), 0.6 * size * steps)
