"""From checked arrays to a model's arrays: build the tasks, solve them, and attach derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import map_members
from jaxsvm._core.float64 import in_float64
from jaxsvm._core.record import Record, is_traced
from jaxsvm._core.shards import RowSharding, Shards, stacked, unstacked
from jaxsvm._core.stages import stage
from jaxsvm._free_system import largest_system
from jaxsvm._gram import inputs
from jaxsvm._gram.expansion import Support
from jaxsvm._gram.rows import Rows
from jaxsvm._gram.source import Source
from jaxsvm._implicit import Solution, with_derivative
from jaxsvm._kernels.base import Kernel
from jaxsvm._machines import multiclass
from jaxsvm._machines.formulations import Formulation, class_weights
from jaxsvm._machines.tasks import Info, Outcome, Task, begin_tasks, conclude_tasks, outcome_of
from jaxsvm._solvers import driver
from jaxsvm._solvers.driver import Progress, drive
from jaxsvm._solvers.phases import Phase
from jaxsvm._solvers.settings import Solver
from jaxsvm._solvers.state import Problem, State
from jaxsvm._status import Status, first_that_holds


class Training(Record):
    """Everything that a model is a function of."""

    kernel: Kernel
    rows: Rows
    y: Any
    weight: Any
    formulation: Formulation
    start: tuple[Formulation, Any] | None  # an earlier fit and its coef
    n_classes: int | None  # None unless one-versus-one
    pair_size: int  # the most rows that a pair of classes has
    is_narrow: bool = False  # whether the results must fit float32's range

    def tasks(self) -> Task:
        if not self.n_classes:
            task = Task(self.formulation, self.y, self.weight, start=self.start)
            return jax.tree.map(lambda x: x[None], task)
        size, labels = min(self.pair_size, len(self.y)), self.y.astype(jnp.int32)
        return multiclass.pair_tasks(
            self.formulation, labels, self.weight, self.start, self.n_classes, size
        )

    def join(self, tasks: Task, outcomes: Outcome, shards: Shards) -> tuple[Array, Array, Info]:
        if not self.n_classes:
            return jax.tree.map(lambda x: x[0], (outcomes.coef, outcomes.intercept, outcomes.info))
        sides = jax.vmap(lambda y, w: class_weights(y, w, shards))(tasks.y, tasks.weight)
        return multiclass.join_pairs(tasks, outcomes, sides, self.n_classes, len(self.y))


class Trained(Record):
    coef: Any
    intercept: Any
    info: Info
    support: Support


def train(training: Training, solver: Solver, progress: Progress | None = None) -> Trained:
    """Fit, under any transformation. Faults in the values come back as a status."""
    sharding = RowSharding.of(training.rows, 0)
    if sharding.axes:
        return in_float64(
            _solve_sharded,
            training,
            solver,
            drives_itself=True,
            sharding=sharding,
            progress=progress,
        )
    fixed = jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, (training, solver))
    trained, solutions = in_float64(_solve, *fixed, drives_itself=True, progress=progress)
    if not is_traced(training.replace(start=None)):
        return trained
    coef, intercept, objective = in_float64(
        _differentiable,
        training.replace(start=None),
        solutions,
        in_turn=True,  # side by side, every size of linear system would be solved
        capacity=largest_system(solver.memory),
    )
    return Trained(coef, intercept, trained.info.replace(objective=objective), trained.support)


def open_source(
    kernel: Kernel, rows: Rows, weight: Array, store: bool, shards: Shards
) -> tuple[Source, Array]:
    """The source for tasks on these rows, and the status of its values."""
    n_invalid = shards.sum(jnp.sum(~((weight >= 0) & jnp.isfinite(weight))))
    status = first_that_holds(
        (~inputs.is_valid_kernel(kernel), Status.INVALID_KERNEL),
        (inputs.is_asymmetric(kernel, rows), Status.ASYMMETRIC),
        ((n_invalid > 0) | (shards.sum(weight.sum()) == 0), Status.INVALID_WEIGHT),
        otherwise=shards.max(inputs.rows_status(kernel, rows)),
    )
    return Source.create(kernel, rows, weight > 0, store, shards), status


def _solve(
    training: Training,
    solver: Solver,
    progress: Progress | None = None,
    shards: Shards = Shards(),  # noqa: B008
) -> tuple[Trained, Solution]:
    source, tasks, problems, states = _begin(training, solver, shards)
    source = source.replace(rows=training.rows)
    states = drive(source, problems, solver, states, progress)
    return _conclude(training.replace(rows=None, kernel=None), tasks, problems, states)


@stage
def _begin(
    training: Training, solver: Solver, shards: Shards
) -> tuple[Source, Task, Problem, State]:
    kernel, rows, y, tasks = training.kernel, training.rows, training.y, training.tasks()
    n_problems = len(tasks.y) * (tasks.y.shape[1] / len(y)) ** 2
    store = not shards.axes and solver.stores_matrix(kernel, rows, n_problems)
    source, status = open_source(kernel, rows, training.weight, store, shards)
    if training.n_classes:
        is_label = (y == jnp.round(y)) & (y >= 0) & (y < training.n_classes)
        status = jnp.where(shards.sum(jnp.sum(~is_label)) > 0, Status.INVALID_Y, status)
    if source.scale64 is not None:
        # Coefficients are about the inverse of the kernel's values, and would flush to zero.
        limit = 1e30 if training.is_narrow else 1e300
        largest = shards.max(jnp.max(source.scale64, where=training.weight > 0, initial=0)) ** 2
        status = jnp.where(
            (status == Status.CONVERGED) & (largest > limit), Status.OVERFLOW, status
        )
    # Returning the rows would copy them.
    return source.replace(rows=None), tasks, *begin_tasks(source, tasks, solver, status)


@stage
def _conclude(
    training: Training, tasks: Task, problems: Problem, states: State
) -> tuple[Trained, Solution]:
    solutions, outcomes = conclude_tasks(tasks, problems, states)
    shards = problems.dual.shards
    coef, intercept, info = training.join(tasks, outcomes, shards)
    # The list is of all shards' rows, so that the model is right wherever it is moved.
    if training.n_classes:
        mask, labels = jnp.any(jnp.abs(coef) > 0, axis=0), training.y.astype(jnp.int32)
        support = Support.of(shards.gather(mask), shards.gather(labels), training.n_classes)
    else:
        support = Support.of(shards.gather(jnp.abs(coef) > 0))
    return Trained(coef, intercept, info, support), solutions


def _differentiable(training: Training, solutions: Solution, capacity: int) -> tuple[Array, ...]:
    def one(member: tuple[Task, Solution]) -> Outcome:
        task, solution = member
        dual = task.dual(Shards())
        solution = with_derivative(
            training.kernel, training.rows, task.index, dual, solution, capacity
        )
        return outcome_of(task.formulation, dual, solution)

    tasks = training.tasks()
    # Without the checkpoint, reverse mode would keep every pair's copy of its rows.
    outcomes = map_members(jax.checkpoint(one), (tasks, solutions), in_turn=True)
    coef, intercept, info = training.join(tasks, outcomes, Shards())
    return coef, intercept, info.objective


def _solve_sharded(
    training: Training, solver: Solver, sharding: RowSharding, progress: Progress | None
) -> Trained:
    """`_solve` on each shard's own rows. Between the host's calls, each keeps its own state."""
    if is_traced((training, solver)):
        return _solve_on_shards(sharding, training, solver)
    setup, held, summary = _begin_on_shards(sharding, training, solver)

    def advance(phase: Phase, _: State) -> State:
        nonlocal held
        held, summary = _advance_on_shards(sharding, phase, training.rows, solver, setup, held)
        return summary

    driver.follow(summary, advance, progress)
    return _conclude_on_shards(sharding, training.replace(rows=None, kernel=None), setup, held)


def _specs(sharding: RowSharding, training: Training) -> tuple[Training, Trained]:
    """Which parts of a fit's input and of its result are split by rows."""
    rows, whole, coef = sharding.along(0), sharding.whole, sharding.along(bool(training.n_classes))
    start = None if training.start is None else (whole, coef)
    given = training.replace(
        kernel=whole, rows=rows, y=rows, weight=rows, formulation=whole, start=start
    )
    return given, Trained(coef, whole, whole, whole)  # type: ignore[arg-type]


def _summary(states: State) -> State:
    """Each member's scalars, on which all shards agree."""
    return jax.tree.map(lambda x: x if x.ndim == 1 else None, states)


@functools.partial(stage, static_argnums=0)
def _begin_on_shards(sharding: RowSharding, training: Training, solver: Solver) -> Any:
    def begin(training: Training, solver: Solver) -> Any:
        *setup, states = _begin(training, solver, sharding.shards)
        return stacked(setup), stacked(states), _summary(states)

    own, whole = sharding.along(0), sharding.whole
    specs = _specs(sharding, training)[0], whole
    return sharding.run(begin, specs, (own, own, whole))(training, solver)


@functools.partial(stage, static_argnums=(0, 1))
def _advance_on_shards(sharding: RowSharding, phase: Phase, *args: Any) -> tuple[State, State]:
    def advance(rows: Rows, solver: Solver, setup: Any, held: State) -> tuple[State, State]:
        (source, _, problems), states = unstacked((setup, held))
        states = driver.advance_slice(phase, source.replace(rows=rows), problems, solver, states)
        return stacked(states), _summary(states)

    own, whole = sharding.along(0), sharding.whole
    return sharding.run(advance, (own, whole, own, own), (own, whole))(*args)


@functools.partial(stage, static_argnums=0)
def _conclude_on_shards(sharding: RowSharding, training: Training, *args: Any) -> Trained:
    def conclude(training: Training, setup: Any, held: State) -> Trained:
        return _conclude(training, *unstacked((*setup[1:], held)))[0]

    (given, result), own = _specs(sharding, training), sharding.along(0)
    return sharding.run(conclude, (given, own, own), result)(training, *args)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_on_shards(sharding: RowSharding, training: Training, solver: Solver) -> Trained:
    def solve(training: Training, solver: Solver) -> Trained:
        return _solve(training, solver, shards=sharding.shards)[0]

    given, result = _specs(sharding, training)
    return sharding.run(solve, (given, sharding.whole), result)(training, solver)


@_solve_on_shards.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "A fit on sharded rows has no derivative. Put X on one device, or replicate it."
    )
