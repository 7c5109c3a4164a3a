"""The phases of one solve, which together keep the accuracy contract.

β and f are always float64. FAST rounds use float32 kernels and track a bound on the error that this
leaves in f. Where the bound cannot show that the gap is small, CHECK recomputes the rows in doubt
in float64, and the rounds go on from there. PRECISE rounds use float64 kernels when that stops
helping, and NEWTON takes over when steps are many and a factorisation would cost less.
"""

import enum
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.record import Record
from jaxsvm._dual import Dual, middle
from jaxsvm._free_system import largest_system
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import take
from jaxsvm._gram.source import Source
from jaxsvm._solvers import newton
from jaxsvm._solvers.settings import Solver
from jaxsvm._solvers.working_set import Effort, Move
from jaxsvm._status import Status, first_that_holds

T = lambda k, d: float(os.environ.get(k, d))
_EPSILON32, _EPSILON64 = 2.0**-23, 2.0**-52
_PROMISED_GAP = 1.9  # times tol: the contract's 2, less room for the caller's own rounding
_HOPELESS_NOISE = 1e-2  # of the decision function's scale
_NEWTON_STEPS = T("NS", 25)  # about what a Newton finish takes


class Phase(enum.IntEnum):
    FAST = 0
    CHECK = 1
    NEWTON = 2
    PRECISE = 3
    DONE = 4


class Problem(Record):
    """A dual on some of a source's rows."""

    dual: Dual
    status: Array  # anything but CONVERGED refuses the problem
    index: Array | None = None  # its rows, if not all of them
    count: Array | None = None  # how many leading rows matter, if not all
    watched: Array | None = None  # a mask of rows whose f must be within tol, such as held-out ones

    def matrix(self, source: Source, dtype: str) -> Matrix:
        n_rows = len(self.dual.p) // self.dual.copies
        return source.matrix(self.index, n_rows if self.count is None else self.count, dtype)

    def scale(self, source: Source, dtype: str) -> Array:
        """Each row's error scale. An unknown one counts as 1, and its rows are always checked."""
        scale = source.scale32 if dtype == "float32" else source.scale64
        if scale is None:
            return jnp.ones(len(self.dual.p) // self.dual.copies)
        return scale if self.index is None else take(scale, self.index)


class State(Record):
    beta: Array
    f: Array
    memory: Any
    error: Array  # per row, a bound on the error of f
    drift: Array  # the square of f's typical error
    gap: Array
    tolerance: Array  # tol, in the units of g
    floor: Array  # the rounding error of f in float64
    phase: Array
    method: Array  # the phase that rounds run in
    status: Array
    steps: Array
    work: Array  # roughly the nanoseconds that a CPU has spent
    patience: Array  # doubles when Newton's method fails
    checked_gap: Array
    failed_checks: Array


def begin(source: Source, problem: Problem, solver: Solver, start: Array | None) -> State:
    """The first state: at 0, or at a feasible point near `start`."""
    dual, scale = problem.dual, problem.scale(source, "float32")
    live = dual.per_row(dual.lower < dual.upper) > 0
    largest = dual.shards.max(jnp.max(jnp.where(live, scale, 0))) ** 2
    method = first_that_holds(((largest > 1e-12) & (largest < 1e25), Phase.FAST), otherwise=Phase.PRECISE)
    zero, count, rows = jnp.zeros(()), jnp.zeros((), int), jnp.zeros(len(scale))
    state = State(
        jnp.zeros_like(dual.p), rows, solver.first_memory(dual), rows, zero, zero, zero, zero,
        method, method, problem.status, count, zero, zero + 1, zero + jnp.inf, count,
    )  # fmt: skip
    is_lost = jnp.array(False)
    if start is not None:
        beta = jnp.where(problem.status == Status.CONVERGED, dual.make_feasible(start), 0)
        f = problem.matrix(source, "float32").multiply(
            jnp.arange(len(scale), dtype=jnp.int32), dual.per_row(beta)
        )
        state, _ = _moved(source, problem, state, "float32", Move(beta, f, state.memory, Effort(0)))
        is_lost = (method == Phase.PRECISE) | jnp.any(state.beta != beta)
        is_lost = dual.shards.max(is_lost.astype(int)) > 0
        state = state.replace(beta=beta, error=jnp.where(is_lost, jnp.inf, state.error))
    state, _ = _measured(source, problem, solver, state)
    phase = first_that_holds(
        (problem.status != Status.CONVERGED, Phase.DONE), (is_lost, Phase.CHECK), otherwise=method
    )
    return state.replace(phase=phase)


def advance(
    phase: Phase, source: Source, problem: Problem, solver: Solver, state: State, work_limit: Array
) -> State:
    """Work in `phase` until the state leaves it or its work passes the limit."""
    if phase == Phase.CHECK:
        return _check(source, problem, solver, state)
    dual, dtype = problem.dual, "float32" if phase == Phase.FAST else "float64"
    matrix, capacity = problem.matrix(source, dtype).prepared(), largest_system(solver.memory)
    n_variables = len(dual.p) * dual.shards.count
    step_limit = solver.step_limit(n_variables)

    def one_round(before: State) -> State:
        move = Move(before.beta, before.f, before.memory, Effort(0))
        limits = _target(before), step_limit - before.steps
        if phase == Phase.NEWTON:
            move = newton.newton_round(capacity, matrix, dual, move, *limits)
        else:
            move = solver.one_round(dtype, matrix, dual, move, *limits)
        state, is_finite = _moved(source, problem, before, dtype, move)
        state, is_proven = _measured(source, problem, solver, state)
        is_reached = state.gap <= _target(state)

        if phase == Phase.NEWTON:
            change = state.beta - before.beta
            gain = dual.shards.sum(jnp.sum(change * dual.gradient((state.f + before.f) / 2)))
            is_useless = gain <= 1e-12 * jnp.abs(dual.objective(state.beta, state.f))
            has_failed = ~is_reached & is_useless & (state.gap > before.gap / 2)
            state = state.replace(patience=jnp.where(has_failed, 2 * state.patience + 1, state.patience))
            method = first_that_holds((has_failed, Phase.PRECISE), otherwise=phase)
        else:
            n_free = dual.shards.sum(dual.is_free(state.beta).sum())
            finish = _NEWTON_STEPS * _work(source, newton.step_effort(n_free, min(capacity, n_variables)), "float64")
            usual = solver.patience(dual.shards.sum(jnp.sum(state.beta != 0)))
            outlook = state.work * T('OL', 0.7) * jnp.log10(state.gap / _target(state))  # each digit costs as much again
            is_slow = (state.steps > state.patience * usual) & (outlook > state.patience * finish)
            method = first_that_holds(
                (~is_finite, Phase.PRECISE),
                (is_slow & ~is_reached & (n_free < 0.8 * capacity), Phase.NEWTON),
                otherwise=phase,
            )
        is_stuck = move.effort.steps == 0
        status = first_that_holds(
            (is_proven & is_reached, Status.CONVERGED),
            ((state.floor > _HOPELESS_NOISE * _size(dual)) | (~is_finite & (dtype == "float64")), _breakdown(dual)),
            (state.steps >= step_limit, Status.MAX_ITER),
            otherwise=-1,
        )
        next_phase = first_that_holds(
            (status >= 0, Phase.DONE),
            (is_reached | is_stuck | ((method != phase) & (phase == Phase.FAST)), Phase.CHECK),
            otherwise=method,
        )
        if os.environ.get("DBG"):
            jax.debug.print("ph {} gap {:.3g} steps {} sv {} free {} changed {} entries {:.3g} work {:.3g} err {:.2g} tgt {:.2g}", int(phase), state.gap, state.steps, jnp.sum(state.beta != 0), dual.is_free(state.beta).sum(), jnp.sum(state.beta != before.beta), move.effort.entries, state.work / 1e9, jnp.median(state.error), _target(state))
        return state.replace(phase=next_phase, method=method, status=status.clip(0))

    return lax.while_loop(lambda s: (s.phase == phase) & (s.work < work_limit), one_round, state)


def _check(source: Source, problem: Problem, solver: Solver, state: State) -> State:
    """Recompute in float64 the rows whose error could matter."""
    dual, g = problem.dual, problem.dual.gradient(state.f)
    offset = g - dual.spread(middle(*dual.extremes(state.beta, g)))
    reach = dual.per_variable(2 * state.error)
    in_doubt = (state.beta < dual.upper) & (offset + reach > 0)
    in_doubt |= (state.beta > dual.lower) & (offset - reach < 0)
    wanted = (dual.per_row(in_doubt) > 0) | (state.method != Phase.FAST)
    if problem.watched is not None:
        wanted |= problem.watched & (state.error > solver.tol / 2)
    columns, coef = jnp.arange(len(state.f), dtype=jnp.int32), dual.per_row(state.beta)
    f = jnp.where(wanted, problem.matrix(source, "float64").multiply(columns, coef, wanted), state.f)
    entries = dual.shards.sum(wanted.sum()) * dual.shards.sum(jnp.sum(coef != 0))
    state = state.replace(
        f=f,
        error=jnp.where(wanted, 0, state.error),
        drift=jnp.zeros(()),
        work=state.work + _work(source, Effort(0, entries), "float64"),
    )
    state, is_proven = _measured(source, problem, solver, state)

    failed_checks = jnp.where(state.gap < state.checked_gap / 2, 0, state.failed_checks + 1)
    is_at_floor = (state.gap <= 2 * state.floor) & (state.floor > state.tolerance / 2)
    status = first_that_holds(
        (~_all_finite(dual, f), _breakdown(dual)),
        (is_proven, Status.CONVERGED),
        (is_at_floor | (failed_checks > 5), Status.PRECISION_LIMIT),
        otherwise=-1,
    )
    gives_up_float32 = (state.method == Phase.FAST) & (failed_checks > 0)
    method = first_that_holds((gives_up_float32, Phase.PRECISE), otherwise=state.method)
    if os.environ.get("DBG"):
        jax.debug.print("check {} rows gap {:.3g} floor {:.2g}", wanted.sum(), state.gap, state.floor)
    return state.replace(
        phase=first_that_holds((status >= 0, Phase.DONE), otherwise=method),
        method=method,
        status=status.clip(0),
        checked_gap=state.gap,
        failed_checks=failed_checks,
    )


def _moved(
    source: Source, problem: Problem, state: State, dtype: str, move: Move
) -> tuple[State, Array]:
    """The state after a move, with its rounding counted; and whether the move was finite."""
    dual, scale = problem.dual, problem.scale(source, dtype)
    epsilon = _EPSILON32 if dtype == "float32" else _EPSILON64
    is_finite = _all_finite(dual, move.f)
    beta = jnp.where(is_finite, move.beta, state.beta)
    change = dual.per_row(jnp.abs(beta - state.beta))
    change = jnp.where(change > 0, epsilon * scale * change, 0)
    error = scale * dual.shards.sum(change.sum()) if source.scale32 is not None else jnp.inf
    return state.replace(
        beta=beta,
        f=jnp.where(is_finite, move.f, state.f),
        memory=move.memory,
        error=state.error + error,
        drift=state.drift + dual.shards.sum(jnp.sum((scale * change) ** 2, where=change > 0)),
        steps=state.steps + move.effort.steps,
        work=state.work + _work(source, move.effort, dtype),
    ), is_finite


def _measured(source: Source, problem: Problem, solver: Solver, state: State) -> tuple[State, Array]:
    """The state with its gap and tolerances renewed; and whether it provably meets the contract."""
    dual, g = problem.dual, problem.dual.gradient(state.f)
    top, bottom = dual.extremes(state.beta, g)
    coef = dual.per_row(state.beta)
    terms = jnp.where(coef != 0, problem.scale(source, "float64") ** 2 * coef, 0)
    floor = _EPSILON64 * jnp.sqrt(dual.shards.sum(jnp.sum(terms**2)))
    tolerance = solver.tol * dual.unit(middle(top, bottom))
    if not dual.is_rescaled:  # the contract asks only for tol, so tighten no further than we can
        tolerance = jnp.clip(4 * floor, tolerance, solver.tol)
    worst = dual.gap(state.beta, g, dual.per_variable(state.error))
    is_proven = (worst <= _PROMISED_GAP * tolerance) & (floor <= tolerance / 2)
    if problem.watched is not None:
        is_proven &= dual.shards.max(jnp.max(state.error, where=problem.watched, initial=0)) <= solver.tol
    return state.replace(gap=jnp.max(top - bottom), tolerance=tolerance, floor=floor), is_proven


def _target(state: State) -> Array:
    """The gap at which to stop and check: going below the noise in f gains nothing."""
    return jnp.maximum(jnp.maximum(state.tolerance, state.floor), T("DR", 0.1) * jnp.sqrt(state.drift))


def _size(dual: Dual) -> Array:
    """The scale of the decision function: that of the targets, or 1."""
    return dual.shards.max(jnp.max(jnp.abs(dual.p), initial=1))


def _breakdown(dual: Dual) -> Array:
    is_open = dual.shards.sum(jnp.isinf(dual.upper - dual.lower).sum()) > 0
    return jnp.where(is_open, Status.UNBOUNDED, Status.OVERFLOW)


def _all_finite(dual: Dual, f: Array) -> Array:
    return dual.shards.sum(jnp.sum(~jnp.isfinite(f))) == 0


def _work(source: Source, effort: Effort, dtype: str) -> Array:
    return effort.entries * source.entry_cost(dtype) + effort.other
