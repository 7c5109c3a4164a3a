"""Fit under any JAX transformation: through the pipeline where the values are concrete, and else as
one traced program. The derivative is attached afterwards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._fit import faults, pipeline
from jaxsvm._fit.sources import matrix_megabytes, open_traced
from jaxsvm._fit.training import Task, Tasks, Trained, Training, conclude, finish, solution_of
from jaxsvm._qp.derivative import bytes_of_derivative, with_derivative
from jaxsvm._qp.free_system import largest_system
from jaxsvm._qp.solution import Solution
from jaxsvm._qp.status import Status
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import bucket, current_device, own_share
from jaxsvm._runtime.executors import Array, Scalar, leading, on_host
from jaxsvm._runtime.float64 import as_result, in_float64, is_staging, widened_on_host
from jaxsvm._runtime.members import count_lanes
from jaxsvm._runtime.record import is_traced, may_be_differentiated
from jaxsvm._runtime.resize import resized
from jaxsvm._runtime.shards import UNSHARDED, RowSharding, Shards
from jaxsvm._solvers import phases
from jaxsvm._solvers.lanes import Problem, bytes_of_lane, fetch, traced_gram
from jaxsvm._solvers.settings import Solver


def train(training: Training, solver: Solver) -> Trained:
    """Faults in the values come back as a status."""
    if (sharding := RowSharding.of(training.rows, 0)).axes:
        if is_traced((training, solver)) or is_staging():
            return in_float64(_train_on_shards, training, solver, sharding=sharding)
        return _train_sharded_now(sharding, training, solver)
    moving, half = training.replace(start=None), solver.megabytes / 2
    size = _stored_megabytes(training, solver, half)
    of_fit = training.n_tasks * _bytes_of_task(training, size) + size * 2**21
    solve = functools.partial(
        in_float64,
        _train,
        *_fixed((training, solver)),
        on_host=True,
        n_lanes=count_lanes(half, of_fit),
    )
    if not may_be_differentiated(moving):
        return solve(keeps_solution=False)
    trained, solution = solve(keeps_solution=True)

    n = len(training.y)
    size = n if is_staging() else bucket(n)  # an eager derivative compiles once for similar sizes
    moving = moving.replace(
        rows=moving.rows.padded(size, size),
        y=resized(moving.y, size),
        weight=resized(moving.weight, size),
    )
    beta, roles = resized(solution[:2], size * training.formulation.copies, axis=-1)
    of_derivative = bytes_of_derivative(training.rows, roles.shape[-1])
    coef, intercept, objective = in_float64(
        _differentiable,
        moving,
        solution._replace(beta=beta, roles=roles),
        on_host=True,
        n_lanes=count_lanes(solver.megabytes, of_derivative),
        capacity=largest_system(solver.megabytes),
    )
    return Trained(resized(coef, n, axis=-1), intercept, trained.info.replace(objective=objective))


def _fixed(tree: Any) -> Any:
    return jax.tree.map(lambda x: lax.stop_gradient(x) if may_be_differentiated(x) else x, tree)


def _train(training: Training, solver: Solver, keeps_solution: bool) -> Any:
    if on_host(training.y):
        solution = pipeline.solve_one(training, solver, keeps_every_row=True).solution
    else:
        solution = _solve_traced(training, solver)
    return (finish(training, solution), solution) if keeps_solution else finish(training, solution)


def _stored_megabytes(training: Training, solver: Solver, room: float) -> float:
    """The size of a traced fit's float32 Gram matrix if it is stored, and else 0."""
    k, is_cpu = training.n_classes, current_device().is_cpu
    size = matrix_megabytes(training.kernel, training.rows, solver, 2 - 2 / k if k else 1)
    return size if size <= (room if is_cpu else room / 2) else 0


def _bytes_of_task(training: Training, stored: float) -> int:
    return bytes_of_lane(min(training.pair_size, len(training.y)), training.rows, stored > 0)


def _solve_traced(training: Training, solver: Solver, shards: Shards = UNSHARDED) -> Solution:
    """Half of the budget is for a stored matrix and the lanes, and half for float64 work."""
    formulation, room = training.formulation, own_share(solver.megabytes / 2)
    size = 0 if shards.axes else _stored_megabytes(training, solver, room)
    used = training.weight > 0
    gram, fault = open_traced(training.kernel, training.rows, used, size > 0, shards, room)
    fault = faults.of_data(training, faults.safe_scales(gram), fault, shards)
    n_lanes = 1 if shards.axes else count_lanes(room - size, _bytes_of_task(training, size))
    if size or not current_device().is_cpu:
        solver = solver.replace(cache_size=solver.megabytes / 2)

    def solve(task: Task, _: Scalar) -> Solution:
        dual = formulation.dual(task.y, task.weight, shards)
        start = training.start and (training.start[0], task.read(training.start[1]))
        problem = Problem(
            dual,
            formulation.first_beta(dual, task.weight, start),
            faults.of_task(formulation, solver.tol, task.y, task.weight, fault, shards),
            task.rows,
            task.n_rows,
        )
        own = traced_gram(gram, problem)
        state = phases.begin(own, dual, solver, problem.start, problem.fault)
        return conclude(formulation, dual, phases.solve(own, dual, solver, state))

    return _over_tasks(training, solve, n_lanes)


def _over_tasks(
    training: Training, solve: Callable[[Task, Scalar], Solution], n_lanes: int
) -> Solution:
    """Join the tasks' solutions, which are made one after another so that memory stays low."""
    tasks, n = (
        Tasks(training.y, training.weight, training.n_classes, training.pair_size),
        training.n_tasks,
    )
    if not training.n_classes:
        return solve(tasks[0], None)

    def one(number: Scalar) -> tuple[Array | None, Any, Any]:
        task = tasks[jnp.minimum(number, n - 1)]
        solution = solve(task, jnp.minimum(number, n - 1))
        vectors = [leading(x, jnp.where(number < n, task.n_rows, 0)) for x in solution[:2]]  # type: ignore[arg-type]
        return task.places, vectors, solution[2:]

    def add(whole: Any, numbers: Array) -> tuple[Any, Any]:
        places, vectors, scalars = jax.vmap(one)(numbers) if n_lanes > 1 else one(numbers[0])
        return [
            x.at[places].add(v, mode="clip") for x, v in zip(whole, vectors, strict=True)
        ], scalars

    size, n_lanes = np.prod(training.beta_shape), -(-n // -(-n // n_lanes))
    numbers = jnp.arange(n + -n % n_lanes).reshape(-1, n_lanes)
    whole, scalars = lax.scan(add, [jnp.zeros(size), jnp.zeros(size, jnp.int8)], numbers)
    return Solution(
        *(x.reshape(training.beta_shape) for x in whole),  # type: ignore[arg-type]
        *jax.tree.map(lambda x: x.ravel()[:n], scalars),
    )


def _differentiable(training: Training, solution: Solution, capacity: int) -> tuple[Array, ...]:
    """The model's arrays once more, now as differentiable functions of the training."""

    def attach(task: Task, number: Scalar) -> Solution:
        own = solution_of(training, solution, task, number)
        rows, is_fixed = training.rows, np.False_
        if training.n_classes:
            rows, is_fixed = rows.take(task.rows), own.status == Status.ONE_CLASS  # type: ignore[arg-type]
        dual = training.formulation.dual(task.y, task.weight, UNSHARDED)
        return with_derivative(training.kernel, rows, dual, own, is_fixed, capacity)

    if not on_host(training.y):
        # Without the checkpoint, reverse mode would keep every pair's copy of its rows.
        solution = _over_tasks(
            training, jax.checkpoint(attach) if training.n_classes else attach, 1
        )
    coef, intercept, info = finish(training, solution)
    return coef, intercept, info.objective


def _train_sharded_now(sharding: RowSharding, training: Training, solver: Solver) -> Trained:
    """The host keeps the books, which take a few numbers a row, and X stays where it is."""
    is_paired, rows = not jax.enable_x64.value, training.rows
    with pool.float64_mode():
        gathered = jax.tree.map(
            lambda x: fetch(sharding, x) if isinstance(x, jax.Array) else x,
            (training.replace(rows=None), solver),
        )
        training, solver = widened_on_host(gathered)
        solved = pipeline.solve_one(training.replace(rows=rows), solver, sharding, None, True)
        coef, *rest = as_result(solved.finish(), is_paired)
        return Trained(
            sharding.place(coef, int(bool(training.n_classes))), *sharding.place(rest, None)
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_on_shards(sharding: RowSharding, training: Training, solver: Solver) -> Trained:
    def solve(training: Training, solver: Solver) -> Trained:
        return finish(training, _solve_traced(training, solver, sharding.shards), sharding.shards)

    rows, whole, coef = sharding.along(0), sharding.whole, sharding.along(bool(training.n_classes))
    start = None if training.start is None else (whole, coef)
    given = training.replace(
        kernel=whole, rows=rows, y=rows, weight=rows, formulation=whole, start=start
    )
    return sharding.run(solve, (given, whole), Trained(coef, whole, whole))(training, solver)  # type: ignore[arg-type]


@_solve_on_shards.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "A fit on sharded rows has no derivative. Put X on one device, or replicate it."
    )


def _train_on_shards(training: Training, solver: Solver, sharding: RowSharding) -> Trained:
    return _solve_on_shards(sharding, training, solver)
