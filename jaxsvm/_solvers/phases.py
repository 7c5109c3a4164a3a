"""The phases of one solve, which together keep the accuracy contract.

β and f are always float64. FAST rounds use float32 kernels and track a bound on the error that this
leaves in f. Where the bound cannot show that the gap is small, CHECK recomputes the rows in doubt
in float64, and the rounds go on from there. PRECISE rounds use float64 kernels when that stops
helping, and NEWTON takes over when steps are many and a factorisation would cost less.
"""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._dual import Dual
from jaxsvm._free_system import largest_system
from jaxsvm._gram.cache import RowCache
from jaxsvm._gram.source import Source
from jaxsvm._solvers import newton
from jaxsvm._solvers.settings import SMO, Solver
from jaxsvm._solvers.state import Problem, State, all_finite, measured, moved, rows_in_doubt
from jaxsvm._solvers.working_set import Effort, Move
from jaxsvm._status import Status, first_that_holds

_HOPELESS_NOISE = 1e-2  # of the decision function's scale
_NEWTON_STEPS = 30  # about what a Newton finish takes
_MOST_FAILED_CHECKS = 5
_RUNNING = -1  # in place of a status


class Phase(enum.IntEnum):
    FAST = 0
    CHECK = 1
    NEWTON = 2
    PRECISE = 3
    DONE = 4


def begin(source: Source, problem: Problem, solver: Solver, start: Array | None) -> State:
    """The first state: at 0, or at a feasible point near `start`."""
    dual, rows = problem.dual, jnp.zeros(problem.n_rows)
    zero, count, phase = jnp.zeros(()), jnp.zeros((), int), jnp.int32(Phase.FAST)
    state = State(
        jnp.zeros_like(dual.p), rows, solver.first_memory(dual), rows, zero, zero, zero, zero,
        phase, phase, problem.status, count, zero, zero + 1, zero + jnp.inf, count,
    )  # fmt: skip
    move = None
    if start is not None:
        beta = jnp.where(problem.status == Status.CONVERGED, dual.make_feasible(start), 0)
        columns = jnp.arange(problem.n_rows, dtype=jnp.int32)
        f = problem.matrix(source, "float32").multiply(columns, dual.per_row(beta))
        move = Move(beta, f, state.memory, Effort(0))
    return _opened(source, problem, solver, state, move)


def _opened(
    source: Source, problem: Problem, solver: Solver, state: State, move: Move | None
) -> State:
    dual, live = problem.dual, problem.dual.per_row(problem.dual.lower < problem.dual.upper) > 0
    largest32, largest64 = (
        dual.shards.max(jnp.max(jnp.where(live, problem.scale(source, dtype), 0)))
        for dtype in ("float32", "float64")
    )
    # Float32 needs entries in its range, and no cancellation that only float64 guards against.
    suits_float32 = (largest32 > 1e-6) & (largest32 < jnp.minimum(1e12, 10 * largest64))
    method = first_that_holds((suits_float32, Phase.FAST), otherwise=Phase.PRECISE)
    is_lost: Any = False
    if move is not None:
        state, is_finite = moved(source, problem, state, "float32", move)
        is_lost = ~(suits_float32 & is_finite)
        state = state.replace(beta=move.beta, error=jnp.where(is_lost, jnp.inf, state.error))
    phase = first_that_holds(
        (problem.status != Status.CONVERGED, Phase.DONE), (is_lost, Phase.CHECK), otherwise=method
    )
    return measured(source, problem, solver.tol, state)[0].replace(phase=phase, method=method)


def advance(
    phase: Phase, source: Source, problem: Problem, solver: Solver, state: State, budget: Any
) -> State:
    """Work in `phase` until the state leaves it, or about `budget` more work is done."""
    if phase == Phase.CHECK:
        return _check(source, problem, solver, state)
    dual, dtype = problem.dual, _dtype(phase)
    matrix = problem.matrix(source, dtype).prepared()
    is_bulk_smo = phase == Phase.FAST and isinstance(solver, SMO)
    cache = RowCache.suited_to(matrix, solver.memory) if is_bulk_smo else None
    # A cache lasts for one call, and makes its work cheaper than is counted.
    work_limit = state.work + budget * (1 if cache is None else 4)

    def one_round(carry: tuple[State, RowCache | None]) -> tuple[State, RowCache | None]:
        state, cache = carry
        move = Move(state.beta, state.f, state.memory, Effort(0), cache)
        limits = state.target, _step_limit(dual, solver) - state.steps
        if phase == Phase.NEWTON:
            move = newton.newton_round(largest_system(solver.memory), matrix, dual, move, *limits)
        else:
            move = solver.one_round(dtype, matrix, dual, move, *limits)
        return _judged(phase, source, problem, solver, state, move), move.cache

    def goes_on(carry: tuple[State, RowCache | None]) -> Array:
        return (carry[0].phase == phase) & (carry[0].work < work_limit)

    return lax.while_loop(goes_on, one_round, (state, cache))[0]


def _judged(
    phase: Phase, source: Source, problem: Problem, solver: Solver, before: State, move: Move
) -> State:
    """The state after a round, with the phase that should follow."""
    dual = problem.dual
    state, is_finite = moved(source, problem, before, _dtype(phase), move)
    state, is_proven = measured(source, problem, solver.tol, state)
    is_reached = state.gap <= state.target

    if phase == Phase.NEWTON:
        has_failed = ~is_reached & ~_has_progressed(dual, before, state)
        state = state.replace(patience=jnp.where(has_failed, 3 * state.patience, state.patience))
        method = first_that_holds((has_failed, Phase.PRECISE), otherwise=phase)
    else:
        is_slow = ~is_reached & _newton_would_pay(source, dual, solver, state)
        method = first_that_holds(
            (~is_finite, Phase.PRECISE), (is_slow, Phase.NEWTON), otherwise=phase
        )

    is_hopeless = (state.floor > _HOPELESS_NOISE * _size(dual)) | ~is_finite
    margin_at_most = state.tolerance / solver.tol + state.gap
    has_no_margin = dual.is_rescaled & (margin_at_most < 1e3 * state.floor)
    status = first_that_holds(
        (is_proven & is_reached, Status.CONVERGED),
        (is_hopeless & (phase != Phase.FAST), _breakdown(dual)),
        (has_no_margin & (phase != Phase.FAST), Status.NO_MARGIN),
        (state.steps >= _step_limit(dual, solver), Status.MAX_ITER),
        otherwise=_RUNNING,
    )
    leaves_float32 = (phase == Phase.FAST) & (method != phase)
    needs_check = is_reached | (move.effort.steps == 0) | leaves_float32
    return _continued(state, status, method, jnp.where(needs_check, Phase.CHECK, method))


def _newton_would_pay(source: Source, dual: Dual, solver: Solver, state: State) -> Array:
    capacity = largest_system(solver.memory)
    n_free = dual.shards.sum(dual.is_free(state.beta).sum())
    step = newton.step_effort(n_free, min(capacity, len(dual.p) * dual.shards.count))
    finish = _NEWTON_STEPS * step.work(source.entry_cost("float64"))
    finish *= jnp.where(state.gap > _size(dual), 4, 1)  # the free set is not yet in sight
    # Each further digit of the gap costs nearly as much as all the work so far.
    outlook = 0.7 * state.work * jnp.log10(state.gap / state.target)
    usual_steps = solver.patience(dual.shards.sum(jnp.sum(state.beta != 0)))
    is_slow = (state.steps > state.patience * usual_steps) & (outlook > state.patience * finish)
    return is_slow & (n_free < 0.8 * capacity)


def _has_progressed(dual: Dual, before: State, after: State) -> Array:
    slope = dual.gradient((before.f + after.f) / 2)
    gain = dual.shards.sum(jnp.sum((after.beta - before.beta) * slope))
    is_real = gain > 1e-12 * jnp.abs(dual.objective(after.beta, after.f))
    return is_real | (after.gap < before.gap / 2)


def _check(source: Source, problem: Problem, solver: Solver, state: State) -> State:
    """Recompute in float64 the rows whose error could matter: all of them, once float32 is left."""
    dual = problem.dual
    wanted = rows_in_doubt(problem, solver.tol, state) | (state.method != Phase.FAST)
    columns, coef = jnp.arange(problem.n_rows, dtype=jnp.int32), dual.per_row(state.beta)
    exact = problem.matrix(source, "float64").multiply(columns, coef, wanted)
    entries = dual.shards.sum(wanted.sum()) * dual.shards.sum(jnp.sum(state.beta != 0))
    state = state.replace(
        f=jnp.where(wanted, exact, state.f),
        error=jnp.where(wanted, 0, state.error),
        drift=jnp.zeros(()),
        work=state.work + entries * source.entry_cost("float64"),
    )
    state, is_proven = measured(source, problem, solver.tol, state)
    failed_checks = state.failed_checks + ~(state.gap < state.checked_gap / 2)
    is_at_floor = (state.gap <= 2 * state.floor) & (state.floor > state.tolerance / 2)
    status = first_that_holds(
        (~all_finite(dual, state.f), _breakdown(dual)),
        (is_proven, Status.CONVERGED),
        (is_at_floor | (failed_checks > _MOST_FAILED_CHECKS), Status.PRECISION_LIMIT),
        otherwise=_RUNNING,
    )
    gives_up_float32 = (state.method == Phase.FAST) & (failed_checks > 0)
    method = first_that_holds((gives_up_float32, Phase.PRECISE), otherwise=state.method)
    state = state.replace(checked_gap=state.gap, failed_checks=failed_checks)
    return _continued(state, status, method, method)


def _continued(state: State, status: Array, method: Array, phase: Array) -> State:
    phase = first_that_holds((status != _RUNNING, Phase.DONE), otherwise=phase)
    return state.replace(phase=phase, method=method, status=status.clip(Status.CONVERGED))


def _dtype(phase: Phase) -> str:
    return "float32" if phase == Phase.FAST else "float64"


def _step_limit(dual: Dual, solver: Solver) -> Array:
    return solver.step_limit(len(dual.p) * dual.shards.count)


def _size(dual: Dual) -> Array:
    """The scale of the decision function: that of the targets, or 1."""
    return dual.shards.max(jnp.max(jnp.abs(dual.p), initial=1))


def _breakdown(dual: Dual) -> Array:
    is_open = dual.shards.sum(jnp.isinf(dual.upper - dual.lower).sum()) > 0
    return jnp.where(is_open, Status.UNBOUNDED, Status.OVERFLOW)
