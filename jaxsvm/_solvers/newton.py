"""A proximal semismooth Newton method, for problems that are too ill-conditioned for SMO.

Each outer step maximises the dual less ‖β − centre‖²/2σ. That equals minimising a piecewise
quadratic ψ(v) whose gradient is K(v − β(v)), with β(v) = project(centre + σ(p − Kv)), so Newton
steps with a line search solve it. Only a feasible point that raises the dual becomes the centre.
"""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.shards import Shards
from jaxsvm._dual import Dual, middle
from jaxsvm._free_system import solve_free_system
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import where_true
from jaxsvm._solvers.working_set import Effort, Move, first_working_set, improve

T = lambda k, d: float(os.environ.get(k, d))
_MOST_STEPS = 200


class _Point(NamedTuple):
    beta: Array
    f: Array

    def towards(self, other: "_Point", share: Array) -> "_Point":
        return _Point(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))


class _Search(NamedTuple):
    centre: _Point
    primal: _Point  # v, which need not be feasible
    trial: _Point  # β(v)
    sigma: Array
    level: Array
    count: Array
    is_open: Array
    effort: Effort


def step_effort(n_free: Array, n_rows: int) -> Effort:
    """The cost of one Newton step. It counts as one SMO step for each free variable."""
    size = n_free.astype(float)
    return Effort(n_free + 1, 2 * size * (2 * n_rows + size), 3e5 + 100 * n_rows + 8 * size**2 + size**3 / 100)


def newton_round(
    capacity: int, matrix: Matrix, dual: Dual, move: Move, tolerance: Array, max_steps: Array
) -> Move:
    """Solve for the free variables and the worst violators, `capacity` in all."""
    n, size = len(dual.p), capacity // dual.shards.count // 8 * 8
    if n <= size:
        working_set = first_working_set(n, n)
    else:
        working_set = where_true(dual.is_free(move.beta))[0][:size]
    solve_part = functools.partial(_maximise, tolerance, max_steps)
    return improve(matrix, dual, move._replace(memory=working_set), solve_part)._replace(
        memory=move.memory
    )


def _maximise(
    tolerance: Array, max_steps: Array, matrix: Matrix, dual: Dual, beta: Array
) -> tuple[Array, Effort]:
    top, bottom = dual.extremes(beta, dual.p)
    gap = jnp.maximum(jnp.max(top - bottom), tolerance)
    dual = dual.replace(p=dual.p - dual.spread(middle(top, bottom)))
    tolerance = jnp.maximum(T("NT", 0.3) * tolerance, T("NF", 0) * gap)
    width = dual.upper - dual.lower
    typical = jnp.sum(jnp.where(jnp.isfinite(width), width, jnp.abs(beta)), where=beta != 0)
    sigma = T("S0", 1) * typical / jnp.sum(beta != 0) / gap

    def step(search: _Search) -> _Search:
        centre, primal, trial, sigma = search[:4]
        point = centre.beta + sigma * (dual.p - primal.f)
        projected, shift = dual.project(point, sigma * search.level)
        trial = _Point(projected, trial.f + matrix.multiply_all(projected - trial.beta))

        def solve(system: Array, rhs: Array, scale: Array) -> Array:
            ridge = jnp.maximum(1 / sigma, 1e-14 * scale) * jnp.eye(len(rhs))
            # The transpose is the same matrix, in the layout that LAPACK takes without a copy.
            factor = lax.linalg.cholesky((system + ridge).T, symmetrize_input=False)
            return jax.scipy.linalg.cho_solve((factor, True), rhs)

        def proximal_gradient(at: _Point) -> Array:
            return dual.p - at.f - (at.beta - centre.beta) / sigma

        free = dual.is_free(trial.beta)
        change = solve_free_system(matrix, dual, free, proximal_gradient(trial), solve, len(beta))
        target = _Point(trial.beta + change, trial.f + matrix.multiply_all(change))
        n_free = dual.group_sum(free)
        level = dual.group_sum(jnp.where(free, proximal_gradient(target), 0)) / n_free
        level = jnp.where(n_free > 0, level, shift / sigma)

        def slope(share: Array) -> Array:
            at = primal.towards(target, share)
            pull = target.f - primal.f + dual.spread(level - shift / sigma)
            moved = jnp.clip(point - dual.spread(shift) - share * sigma * pull, dual.lower, dual.upper)
            return jnp.sum(pull * (at.beta - moved))

        def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            share = (ends[0] + ends[1]) / 2
            is_past = slope(share) > 0
            return jnp.where(is_past, ends[0], share), jnp.where(is_past, share, ends[1])

        share = lax.fori_loop(0, 30, bisect, (jnp.zeros(()), jnp.ones(())))[1]

        is_inside = jnp.all((dual.lower <= target.beta) & (target.beta <= dual.upper))
        best = jax.tree.map(functools.partial(jnp.where, is_inside), target, trial)
        travel = best.beta - centre.beta
        gain = jnp.sum(travel * (dual.p - (best.f + centre.f) / 2 - travel / (2 * sigma) - dual.spread(level)))
        # What the proximal problem can still gain is at most its duality gap.
        doubt = jnp.sum((primal.beta - trial.beta) * (primal.f - trial.f)) / 2
        remaining = dual.gap(best.beta, dual.p - best.f)
        is_solved = dual.gap(best.beta, proximal_gradient(best)) <= 0.5 * remaining
        accept = (gain > 0) & ((doubt <= T("ETA", 1) * gain) | is_solved | (remaining <= tolerance))
        effort = search.effort.plus(step_effort(n_free.sum(), len(beta)))
        if os.environ.get("DBG") == "2":
            jax.debug.print("  n {} free {} sigma {:.3g} share {:.3g} gain {:.3g} doubt {:.3g} rem {:.3g} {}", search.count, n_free, sigma, share, gain, doubt, remaining, accept)
        return _Search(
            centre=jax.tree.map(functools.partial(jnp.where, accept), best, centre),
            primal=primal.towards(target, share),
            trial=trial,
            sigma=jnp.where(accept, T("SG", 4) * sigma, sigma),
            level=level,
            count=search.count + 1,
            is_open=jnp.isfinite(change).all()
            & ~(accept & (remaining <= tolerance))
            & (search.count < _MOST_STEPS)
            & (effort.steps < max_steps),
            effort=effort,
        )

    start, zero = _Point(beta, jnp.zeros_like(beta)), jnp.zeros_like(max_steps)
    effort = Effort(zero, jnp.zeros(()), jnp.zeros(()))
    search = _Search(start, start, start, sigma, 0 * dual.total, zero, jnp.array(True), effort)
    search = lax.while_loop(lambda search: search.is_open, step, search)
    return search.centre.beta, search.effort
