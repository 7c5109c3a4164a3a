"""Batches of two-class, regression or one-class problems on the rows of one source.

Everything here runs with JAX's 64-bit mode entered.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsvm._core.device import map_members
from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards
from jaxsvm._dual import Dual
from jaxsvm._gram.source import Source
from jaxsvm._implicit import Solution
from jaxsvm._machines.formulations import Formulation
from jaxsvm._solvers.phases import begin
from jaxsvm._solvers.settings import Solver
from jaxsvm._solvers.state import Problem, State
from jaxsvm._status import Status, first_that_holds, is_failure


class Task(Record):
    """One problem. In a batch, every leaf has a leading axis."""

    formulation: Formulation
    y: Any
    weight: Any  # 0 removes a row
    index: Any = None  # its rows of the source, if not all of them
    count: Any = None  # how many leading rows matter, if not all
    watched: Any = None  # a mask of removed rows whose decision values must be within tol
    start: tuple[Formulation, Any] | None = None  # an earlier fit and its coef, row for row

    def dual(self, shards: Shards) -> Dual:
        return self.formulation.dual(self.y, self.weight, shards)


class Info(Record):
    """How a fit ended: a `Status` value, the KKT gap, the dual objective and the solver's steps."""

    status: Any
    gap: Any
    objective: Any
    n_iter: Any

    @property
    def converged(self) -> Any:
        """Whether the model meets the accuracy contract."""
        return self.status == Status.CONVERGED


class Outcome(Record):
    """A task's model. Its floats are NaN if the status is a failure."""

    coef: Array
    intercept: Array
    values: Array  # the decision function on the task's own rows; exact only where watched
    info: Info


def begin_tasks(source: Source, tasks: Task, solver: Solver, status: Any) -> tuple[Problem, State]:
    """Each task's problem and first state. A faulty `status` of the source refuses them all."""

    def one(task: Task) -> tuple[Problem, State]:
        dual, formulation = task.dual(source.shards), task.formulation
        verdict = first_that_holds(
            (status != Status.CONVERGED, status),
            (~(jnp.asarray(solver.tol) > 0), Status.INVALID_TOL),
            *formulation.faults(task.y, task.weight, source.shards),
            otherwise=Status.CONVERGED,
        )
        start = jnp.zeros_like(dual.p) if hasattr(formulation, "nu") else None
        if task.start is not None:
            start = formulation.restart(dual, task.weight, *task.start)
        problem = Problem(dual, verdict, task.index, task.count, task.watched)
        return problem, begin(source, problem, solver, start)

    return map_members(one, tasks)


def conclude_tasks(tasks: Task, problems: Problem, states: State) -> tuple[Solution, Outcome]:
    def one(task: Task, problem: Problem, state: State) -> tuple[Solution, Outcome]:
        solution = Solution.at(problem.dual, state.beta, state.f, state.steps, state.status)
        if task.formulation.flags_outliers:
            level = _level_of_inliers(problem.dual, state)
            solution = solution.replace(levels=jnp.maximum(solution.levels, level))
        return solution, outcome_of(task.formulation, problem.dual, solution)

    return map_members(lambda member: one(*member), (tasks, problems, states))


def _level_of_inliers(dual: Dual, state: State) -> Array:
    """The lowest level at which every row below its upper bound is surely an inlier.

    The other rows hold at most ν of the weight. At the mean level, half of the free rows would be
    outliers too. The two levels meet as tol falls, so they have one derivative.
    """
    error = jnp.where(jnp.isfinite(state.error), state.error, 0)  # unknown if a fit is cut short
    top, _ = dual.extremes(state.beta, dual.gradient(state.f), dual.per_variable(error))
    # A prediction sums in another order, and so rounds differently.
    return top + jnp.clip(16 * state.floor, 0.01 * state.tolerance, state.tolerance)


def outcome_of(formulation: Formulation, dual: Dual, solution: Solution) -> Outcome:
    margin = formulation.margin(solution.levels)
    has_no_margin = dual.is_rescaled & (
        ~(margin > 0) | ((solution.status == Status.PRECISION_LIMIT) & (margin < 10 * solution.gap))
    )
    status = first_that_holds(
        (is_failure(solution.status), solution.status),
        (has_no_margin & (solution.status != Status.MAX_ITER), Status.NO_MARGIN),
        otherwise=solution.status,
    )
    # A fit that was cut short may not have found its margin yet.
    scale = jnp.where(is_failure(status), jnp.nan, 1) / jnp.where(margin > 0, margin, 1)
    intercept, f = solution.levels.mean(), (dual.p - solution.g)[:: dual.copies]
    info = Info(status, scale * solution.gap, scale**2 * solution.objective, solution.steps)
    return Outcome(
        scale * dual.per_row(solution.beta), scale * intercept, scale * (f + intercept), info
    )
