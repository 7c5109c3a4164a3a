"""The phases of one solve, which together keep the accuracy contract.

β and f are always float64. FAST rounds use float32 kernels and track a bound on the error that this
leaves in f. Where the bound cannot show that the gap is small, CHECK recomputes the rows in doubt
in float64, and the rounds go on from there. PRECISE rounds use float64 kernels when that stops
helping, and NEWTON takes over when steps are many and a factorisation would cost less.

Every round has the same three parts, so that a traced solve holds each of them once: move β, bring
f up to date, and judge what comes next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsvm._gram.gram import Gram
from jaxsvm._qp.dual import Dual
from jaxsvm._qp.free_system import largest_system
from jaxsvm._qp.status import NO_FAULT, Status
from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    choose,
    first_that_holds,
    largest,
    loop,
    namespace,
    on_host,
    unless_idle,
    when,
)  # fmt: skip
from jaxsvm._solvers import bounds, newton
from jaxsvm._solvers.bounds import Estimate, Survey
from jaxsvm._solvers.settings import Solver
from jaxsvm._solvers.working_set import Goal, Move, Part

_HOPELESS_NOISE = 1e-2  # of the decision function's scale
_NEWTON_STEPS = 10, 120  # about the fewest and the most that a Newton finish takes
_MOST_FAILED_CHECKS = 5
_RUNNING = -1  # in place of a status
START, FAST, CHECK, NEWTON, PRECISE, DONE = (np.int32(k) for k in range(6))


class State(NamedTuple):
    beta: Array
    estimate: Estimate
    survey: Survey
    carry: Any  # the method's own
    phase: Scalar
    method: Scalar  # the phase that β moves in
    status: Scalar
    steps: Scalar
    work: Scalar  # roughly the nanoseconds that a CPU has spent
    patience: Scalar  # grows when Newton's method fails
    checked_gap: Scalar
    failed_checks: Scalar
    scale: Scalar  # of the decision function: that of the targets, or 1
    breakdown: Scalar  # the status if float64 is not enough


def begin(gram: Gram, dual: Dual, solver: Solver, start: Array | None, fault: Scalar) -> State:
    """The first state: at 0, or a feasible point near `start`. A fault ends the solve at once."""
    xp, zero = namespace(dual.p), np.float64(0)
    beta = xp.zeros_like(dual.p)
    if start is not None:
        beta = choose(fault == NO_FAULT, dual.make_feasible(start), beta)
    maxima = [abs(dual.p), dual.upper - dual.lower]
    if gram.scales is not None and gram.fast is not None:
        is_live = dual.per_row(dual.lower < dual.upper)
        maxima += [xp.where(is_live, scale, 0) for scale in gram.scales]
    size, width, *scales = dual.shards.reduce(maxima=maxima)
    # Float32 needs entries in its range, and no cancellation that only float64 guards against.
    suits_float32 = gram.fast is not None
    if scales:
        suits_float32 = (scales[0] > 1e-6) & (scales[0] < 1e12) & (scales[0] < 10 * scales[1])
    f = xp.zeros_like(dual.per_row(beta))
    return State(
        beta=beta,
        estimate=Estimate(f, None if gram.fast is None else f, zero),
        survey=Survey(zero, [zero] * len(dual.totals), zero, zero, np.False_, zero, zero, zero),
        carry=solver.first_carry(dual),
        phase=choose(fault == NO_FAULT, START, DONE),
        method=choose(suits_float32, FAST, PRECISE),
        status=xp.asarray(fault, "int32")[()],
        steps=zero,
        work=zero,
        patience=zero + 1,
        checked_gap=zero + np.inf,
        failed_checks=zero,
        scale=largest(size, 1.0),
        breakdown=choose(width == np.inf, Status.UNBOUNDED, Status.OVERFLOW),
    )


def resumed(gram: Gram, dual: Dual, solver: Solver, first: State, earlier: State) -> State:
    """`first` with its f known, if its β is a multiple of an earlier state's on the same rows."""
    factor = abs(first.beta).sum() / abs(earlier.beta).sum()
    is_multiple = np.all(abs(first.beta - factor * earlier.beta) <= 1e-14 * abs(first.beta))
    if not (is_multiple and first.method == earlier.method == FAST):
        return first
    f, error, _ = earlier.estimate
    estimate = Estimate(factor * f, factor * error, first.estimate.drift)
    survey = bounds.survey_of(gram, dual, solver.tol, first.beta, estimate)
    return first._replace(estimate=estimate, survey=survey, phase=FAST)


def solve(
    gram: Gram,
    dual: Dual,
    solver: Solver,
    state: State,
    report: Callable[[State], None] | None = None,
) -> State:
    """Take rounds until the solve is DONE."""

    def step(state: State) -> State:
        state = one_round(gram, dual, solver, state)
        if on_host(state.phase) and state.phase == CHECK and state.method == FAST:
            state = _proven_without_check(gram, dual, solver, state)
        if report is not None:
            report(state)
        return state

    return loop(lambda state: state.phase != DONE, step, state)


def _proven_without_check(gram: Gram, dual: Dual, solver: Solver, state: State) -> State:
    """The state, DONE if a sharper bound shows that it has converged."""
    if (estimate := bounds.sharpened(gram, dual, state.beta, state.survey)) is None:
        return state
    survey = bounds.survey_of(gram, dual, solver.tol, state.beta, estimate)
    if not survey.is_proven:
        return state
    return state._replace(estimate=estimate, survey=survey, phase=DONE, status=Status.CONVERGED)


def one_round(
    gram: Gram, dual: Dual, solver: Solver, before: State, most_steps: float = np.inf
) -> State:
    """`most_steps` cuts a round of SMO or of projected gradient short."""
    move = _move(gram, dual, solver, before, most_steps)
    return _judged(dual, solver, before, *_updated(gram, dual, solver, before, move))


def _move(gram: Gram, dual: Dual, solver: Solver, state: State, most_steps: float) -> Move:
    phase, survey = state.phase, state.survey

    def part(matrix: Any) -> Part:
        offset = dual.gradient(state.estimate.f) - dual.spread(survey.middles)
        return Part(matrix, dual.with_p(offset), state.beta, survey.gap)

    steps_left = _step_limit(dual, solver) - state.steps
    goal = Goal(bounds.target_gap(survey, state.estimate), steps_left)

    def by_method(move: Move) -> Move:
        max_steps = choose(is_method, namespace(steps_left).minimum(steps_left, most_steps), 0.0)
        matrix = gram.at(phase == PRECISE)
        return solver.one_round(part(matrix), goal._replace(max_steps=max_steps), state.carry)

    def by_newton(given: tuple[Part, Goal]) -> Move:
        return newton.newton_round(largest_system(solver.megabytes), *given)

    is_method = (phase == FAST) | (phase == PRECISE)
    move = unless_idle(is_method, by_method, Move(state.beta, 0.0, 0.0, state.carry))
    if on_host(phase) and (phase.ndim or phase != NEWTON):  # a batch takes no Newton steps
        return move
    given = part(gram.precise), goal
    return when(phase == NEWTON, by_newton, given, move._replace(carry=None))._replace(
        carry=move.carry
    )


def _updated(
    gram: Gram, dual: Dual, solver: Solver, state: State, move: Move
) -> tuple[State, Scalar]:
    """The state after a move, with f and the survey renewed; and whether the new f was finite.

    A check computes f afresh where its error could matter: everywhere, once float32 is left.
    """
    xp, old, is_check = namespace(move.beta), state.estimate, state.phase == CHECK
    # Side by side, a solve that has ended goes through the others' rounds.
    is_precise = is_check | ((state.method != FAST) & (state.phase != DONE))
    matrix, wanted = gram.at(is_precise), None
    if old.error is None:
        change = dual.per_row(move.beta)
        estimate = old._replace(f=matrix.multiply(change))
    else:
        is_fresh = is_check | (state.phase == START)
        change = dual.per_row(choose(is_fresh, move.beta, move.beta - state.beta))

        def doubted(_: Array | None) -> Array:
            in_doubt = bounds.rows_in_doubt(dual, solver.tol, state.beta, old, state.survey)
            return in_doubt | ~is_check | (state.method != FAST)

        wanted = unless_idle(is_check, doubted, None)
        if move.update is None:
            product = matrix.multiply(change, wanted=wanted)
        else:
            product, change = -move.update[0][:: dual.copies], dual.per_row(move.update[1])
        added = old._replace(f=old.f + product)
        estimate = unless_idle(
            ~is_check, lambda e: bounds.with_rounding(gram, dual, e, change, is_precise), added
        )

        def checked(estimate: Estimate) -> Estimate:
            fresh = Estimate(xp.where(wanted, product, old.f), xp.where(wanted, 0, old.error), 0.0)
            return choose(is_check, fresh, estimate)

        estimate = unless_idle(is_check, checked, estimate)
    nan_if_any, n_changed = dual.shards.reduce([estimate.f * 0, change != 0])
    is_finite = nan_if_any == 0
    beta, estimate = choose(is_finite, (move.beta, estimate), (state.beta, old))
    update = n_changed * len(matrix) * matrix.entry_cost * choose(is_check, 0.2, 1.0)
    return state._replace(
        beta=beta,
        estimate=estimate,
        survey=bounds.survey_of(gram, dual, solver.tol, beta, estimate),
        carry=move.carry,
        steps=state.steps + move.steps,
        work=state.work + move.work + update + 1e5,
    ), is_finite


def _judged(dual: Dual, solver: Solver, before: State, state: State, is_finite: Scalar) -> State:
    """The state with the phase that should follow."""
    survey, phase, method = state.survey, state.phase, state.method
    is_check, is_newton = phase == CHECK, phase == NEWTON
    has_moved = (phase != START) & ~is_check
    is_reached = survey.gap <= bounds.target_gap(survey, state.estimate)

    has_gained = survey.objective - before.survey.objective > 1e-12 * abs(survey.objective)
    newton_fails = is_newton & ~(is_reached | has_gained | (survey.gap < before.survey.gap / 2))
    check_fails = is_check & ~(survey.gap < state.checked_gap / 2)
    is_slow = has_moved & ~is_reached & _newton_would_pay(solver, state)
    next_method = first_that_holds(
        (~is_finite | newton_fails | (check_fails & (method == FAST)), PRECISE),
        (is_slow, NEWTON),
        otherwise=method,
    )

    is_exact_move = has_moved & (method != FAST)
    is_hopeless = (survey.floor > _HOPELESS_NOISE * state.scale) | ~is_finite
    margin_at_most = survey.tolerance / solver.tol + survey.gap
    has_no_margin = dual.is_rescaled & (margin_at_most < 1e3 * survey.floor)
    is_at_floor = (survey.gap <= 2 * survey.floor) & (survey.floor > survey.tolerance / 2)
    failed_checks = state.failed_checks + check_fails
    status = first_that_holds(
        (is_finite & survey.is_proven & (is_reached | is_check), Status.CONVERGED),
        ((is_exact_move & is_hopeless) | (is_check & ~is_finite), state.breakdown),
        (is_exact_move & has_no_margin, Status.NO_MARGIN),
        (is_check & (is_at_floor | (failed_checks > _MOST_FAILED_CHECKS)), Status.PRECISION_LIMIT),
        (has_moved & (state.steps >= _step_limit(dual, solver)), Status.MAX_ITER),
        otherwise=_RUNNING,
    )
    is_stuck = has_moved & (state.steps == before.steps)
    leaves_float32 = (method == FAST) & (next_method != FAST)
    needs_check = ~is_check & (is_reached | is_stuck | leaves_float32 | ~is_finite)
    return state._replace(
        phase=first_that_holds(
            (status != _RUNNING, DONE), (needs_check, CHECK), otherwise=next_method
        ),
        method=next_method,
        status=choose(status != _RUNNING, status, NO_FAULT),
        patience=choose(newton_fails, 3 * state.patience, state.patience),
        checked_gap=choose(is_check, survey.gap, state.checked_gap),
        failed_checks=failed_checks,
    )


def _newton_would_pay(solver: Solver, state: State) -> Scalar:
    survey, xp = state.survey, namespace(state.survey.gap)
    # The smaller the gap, the better the free set is known, and the fewer steps are left.
    n_steps = xp.clip(50 * xp.sqrt(abs(survey.gap) / state.scale), *_NEWTON_STEPS)
    finish = n_steps * newton.step_work(survey.n_free)
    # Each further digit of the gap costs nearly as much as all the work so far.
    outlook = 0.7 * state.work * xp.log10(survey.gap / largest(survey.tolerance, survey.floor))
    has_waited = state.steps > state.patience * solver.patience(survey.n_support)
    fits = survey.n_free < 0.8 * largest_system(solver.megabytes)
    return has_waited & (outlook > state.patience * finish) & fits


def _step_limit(dual: Dual, solver: Solver) -> Scalar:
    return solver.step_limit(len(dual) * dual.shards.count)
