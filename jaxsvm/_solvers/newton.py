"""A proximal active-set Newton method, for problems that are too ill-conditioned for SMO.

It maximises the dual less ‖β − centre‖²/2σ. Each step solves exactly for a guess at the free
variables, then pins those that left the box and frees those whose gradient points into it. A
feasible point that raises the dual becomes the centre, and σ grows; after a failure σ shrinks.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._dual import Dual, middle
from jaxsvm._free_system import solve_free_system
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import where_true
from jaxsvm._solvers.working_set import Effort, Move, first_working_set, improve

_MOST_STEPS = 200
_MOST_FREED = 512  # in one step
_SIGMA_RANGE = 1e8  # how far σ may move before the round ends and the caller takes stock
_FREEING_STEPS = 2  # later steps for one centre only pin, so they end on a feasible point


class _Point(NamedTuple):
    beta: Array
    f: Array


class _Search(NamedTuple):
    centre: _Point
    point: _Point
    free: Array
    sigma: Array
    attempts: Array  # steps since the centre or σ changed
    taken: Array  # steps in all
    effort: Effort


def step_effort(n_free: Array, n_rows: int) -> Effort:
    """The cost of one Newton step. It counts as one SMO step for each free variable."""
    size = n_free.astype(float)
    return Effort(n_free + 1, size * (n_rows + size), 3e5 + 3 * size**2 + size**3 / 200)


def newton_round(
    capacity: int, matrix: Matrix, dual: Dual, move: Move, tolerance: Array, max_steps: Array
) -> Move:
    """Solve for the free variables and the worst violators, `capacity` in all."""
    n, size = len(dual.p), max(8, capacity // dual.shards.count // 8 * 8)
    if n <= size:
        working_set = first_working_set(n, n)
    else:
        working_set = where_true(dual.is_free(move.beta))[0][:size]
        # Precision in a part is wasted when the variables outside it are about to move.
        tolerance = jnp.maximum(tolerance, dual.gap(move.beta, dual.gradient(move.f)) / 30)
    solve_part = functools.partial(_maximise, tolerance / 2, max_steps)
    improved = improve(matrix, dual, move._replace(memory=working_set), solve_part)
    return improved._replace(memory=move.memory)


def _maximise(
    tolerance: Array, max_steps: Array, matrix: Matrix, dual: Dual, beta: Array
) -> tuple[Array, Effort]:
    top, bottom = dual.extremes(beta, dual.p)
    dual = dual.replace(p=dual.p - dual.spread(middle(top, bottom)))
    width = dual.upper - dual.lower
    typical = jnp.mean(jnp.where(jnp.isfinite(width), width, jnp.abs(beta)), where=beta != 0)
    first_sigma = typical / jnp.maximum(jnp.max(top - bottom), tolerance)

    def violators(beta: Array, offset: Array, free: Array) -> Array:
        """The worst pinned variables: few enough that the next system is not much larger."""
        is_content = free | (beta == jnp.where(offset > 0, dual.upper, dual.lower))
        pull = jnp.where(is_content, 0, jnp.abs(offset) / tolerance).astype("float32")
        worst, index = lax.top_k(pull, min(len(beta), _MOST_FREED))
        allowed = jnp.arange(len(worst)) < 32 + free.sum() // 2
        return jnp.zeros_like(free).at[index].set(allowed & (worst > 0.25))

    def first_guess(centre: _Point) -> tuple[Array, Array]:
        """The variables to free at a centre, and g's offset from its level there."""
        g = dual.p - centre.f
        offset = g - dual.spread(dual.levels(centre.beta, g))
        free = dual.is_free(centre.beta)
        return free | violators(centre.beta, offset, free), offset

    def step(search: _Search) -> _Search:
        centre, sigma = search.centre, search.sigma
        guess, centre_offset = first_guess(centre)
        is_first = search.attempts == 0
        free = jnp.where(is_first, guess, search.free)
        start = _select(is_first, centre, search.point)
        point, offset = _solve_for(matrix, dual, free, start, centre.beta, sigma)

        is_outside = ~((dual.lower <= point.beta) & (point.beta <= dual.upper))
        gain = jnp.sum((point.beta - centre.beta) * (centre_offset - (point.f - centre.f) / 2))
        accept = ~is_outside.any() & (gain > 0)
        freed = violators(point.beta, offset, free) & (search.attempts < _FREEING_STEPS)
        next_free = jnp.where(free, ~is_outside, freed)
        is_stranded = (dual.group_sum(next_free) == 0) & (dual.group_sum(free) > 0)
        reject = ~accept & (~is_outside.any() | is_stranded.any())
        return _Search(
            centre=_select(accept, point, centre),
            point=point,
            free=next_free,
            sigma=sigma * jnp.where(accept, 5, jnp.where(reject, 0.1, 1)),
            attempts=jnp.where(accept | reject, 0, search.attempts + 1),
            taken=search.taken + 1,
            effort=search.effort.plus(step_effort(free.sum(), len(beta))),
        )

    def is_open(search: _Search) -> Array:
        return (
            (dual.gap(search.centre.beta, dual.p - search.centre.f) > tolerance)
            & (jnp.abs(jnp.log(search.sigma / first_sigma)) < jnp.log(_SIGMA_RANGE))
            & (search.taken < _MOST_STEPS)
            & (search.effort.steps < max_steps)
        )

    start, zero = _Point(beta, jnp.zeros_like(beta)), jnp.zeros_like(max_steps)
    effort = Effort(zero, jnp.zeros(()), jnp.zeros(()))
    search = _Search(start, start, beta != beta, first_sigma, zero, zero, effort)
    search = lax.while_loop(is_open, step, search)
    return search.centre.beta, search.effort


def _solve_for(
    matrix: Matrix, dual: Dual, free: Array, start: _Point, centre: Array, sigma: Array
) -> tuple[_Point, Array]:
    """The best point that pins the other variables, and its gradient's offset from the level."""

    def gradient(point: _Point) -> Array:
        return dual.p - point.f - (point.beta - centre) / sigma

    def product(change: Array) -> Array:
        return matrix.multiply(jnp.arange(len(free), dtype=jnp.int32), change, few=True)

    def cholesky_solve(system: Array, rhs: Array, scale: Array) -> Array:
        ridge = jnp.maximum(1 / sigma, 1e-14 * scale) * jnp.eye(len(rhs))
        # The transpose is the same matrix, in the layout that LAPACK takes without a copy.
        factor = lax.linalg.cholesky((system + ridge).T, symmetrize_input=False)
        return jax.scipy.linalg.cho_solve((factor, True), rhs)

    # One free variable of each group restores its sum; the solve then shares that out.
    pinned = jnp.clip(start.beta, dual.lower, dual.upper)
    rank = jnp.arange(len(free), dtype=float)
    is_last_free = free & (rank == dual.spread(dual.group_max(rank, free)))
    change = pinned - start.beta + is_last_free * dual.spread(dual.total - dual.group_sum(pinned))
    point = _Point(jnp.where(free, start.beta + change, pinned), start.f + product(change))

    rhs = gradient(point)
    change = solve_free_system(matrix, dual, free, rhs, cholesky_solve, len(free))
    change = jnp.where(free, change, 0)
    point = _Point(point.beta + change, point.f + product(change))
    g, n_free = gradient(point), dual.group_sum(free)
    level = dual.group_sum(jnp.where(free, g, 0)) / n_free
    level = jnp.where(n_free > 0, level, middle(*dual.extremes(point.beta, g)))
    return point, g - dual.spread(level)


def _select(condition: Array, first: _Point, second: _Point) -> _Point:
    return jax.tree.map(functools.partial(jnp.where, condition), first, second)
