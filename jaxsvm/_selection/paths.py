"""Solve many fits on one source, each starting from the one before it on its path.

Every fit has all the source's rows, and a fold is a pattern of zero weights. So one set of compiled
programs serves every fold, every value of C and the final refit. Run this in JAX's 64-bit mode.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm._core.device import map_members
from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards
from jaxsvm._core.stages import stage
from jaxsvm._gram import rows as ops
from jaxsvm._gram.expansion import Support
from jaxsvm._gram.source import Source
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._machines.formulations import Formulation
from jaxsvm._machines.model import Model
from jaxsvm._machines.tasks import Task, begin_tasks, conclude_tasks
from jaxsvm._machines.training import Trained, Training, open_source
from jaxsvm._solvers.driver import Progress, drive
from jaxsvm._solvers.settings import Solver
from jaxsvm._solvers.state import Problem, State
from jaxsvm._status import Status


class Fit(NamedTuple):
    formulation: Formulation
    weight: np.ndarray  # one per row of the source
    scored: np.ndarray  # the rows whose decision values are wanted
    tag: Any  # the caller's own, handed back with the result


class Result(NamedTuple):
    """A finished fit, in NumPy arrays."""

    tag: Any
    trained: Trained
    values: np.ndarray  # of the scored rows: (rows,), or (rows, pairs) if one-versus-one
    seconds: float


class Opened(Record):
    """What all the fits of one kernel share, on a device."""

    source: Source
    status: Array
    shared: Training  # without its kernel and rows, which the source has


def open_shared(training: Training, store: bool, device: Any) -> Opened:
    kernel, rows, y = jax.device_put((training.kernel, training.rows, training.y), device)
    source, status = _open(kernel, rows, store)
    shared = training.replace(kernel=None, rows=None, y=y, weight=None, formulation=None)
    return Opened(source.replace(rows=rows), status, shared)


@functools.partial(stage, static_argnums=(2,))
def _open(kernel: Any, rows: Any, store: bool) -> tuple[Source, Array]:
    source, status = open_source(kernel, rows, jnp.ones(len(rows)), store, Shards())
    return source.replace(rows=None), status  # returning the rows would copy them


def solve_paths(
    opened: Opened, paths: list[list[Fit]], solver: Solver, width: int, progress: Progress
) -> Iterator[Result]:
    """Solve the fits in `width` lanes that run side by side, and yield each as it ends."""
    fits = [(fit, place > 0) for path in paths for place, fit in enumerate(path)]
    n_steps, shared = -(-len(fits) // width), opened.shared
    coef = np.zeros((width, *([shared.n_classes - 1] if shared.n_classes else []), len(shared.y)))
    earlier = None
    # Without its source, the last stage is one program for all kernels.
    closing = opened if shared.n_classes else opened.replace(source=None)
    for step in range(n_steps):
        started = time.perf_counter()
        due, follows = zip(*fits[step::n_steps], strict=True)
        # A spare lane has no weight, so it is refused at once.
        spare = width - len(due)
        lanes = [*due, *[due[0]._replace(weight=0 * due[0].weight)] * spare]
        batch = jax.tree.map(lambda *x: np.stack(x), *(lane[:3] for lane in lanes))
        coef = np.where([*follows, *[False] * spare], coef.T, 0).T
        start = earlier or batch[0], coef
        tasks, problems, states = _begin(opened, *batch, start, solver)
        states = drive(opened.source, problems, solver, states, progress)
        ended = jax.tree.map(np.asarray, _conclude(closing, batch[2], tasks, problems, states))
        earlier, coef = batch[0], ended[0].coef
        seconds = (time.perf_counter() - started) / len(due)
        for lane, fit in enumerate(due):
            trained, values = jax.tree.map(lambda x, lane=lane: x[lane], ended)
            yield Result(fit.tag, trained, values, seconds)


@stage
def _begin(
    opened: Opened,
    formulation: Formulation,
    weight: Array,
    scored: Array,
    start: tuple[Formulation, Array],
    solver: Solver,
) -> tuple[Task, Problem, State]:
    """The lanes' tasks, as one flat batch."""

    def lane_tasks(lane: tuple[Any, ...]) -> Task:
        formulation, weight, scored, start = lane
        tasks = opened.shared.replace(formulation=formulation, weight=weight, start=start).tasks()
        if opened.shared.n_classes:
            return tasks
        return tasks.replace(watched=jnp.zeros((1, len(weight)), bool).at[0, scored].set(True))

    tasks = map_members(lane_tasks, (formulation, weight, scored, start))
    tasks = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tasks)
    status = jnp.where(weight.any(), opened.status, Status.INVALID_WEIGHT)
    return tasks, *begin_tasks(opened.source, tasks, solver, status)


@stage
def _conclude(
    opened: Opened, scored: Array, tasks: Task, problems: Problem, states: State
) -> tuple[Trained, Array]:
    source, shared = opened.source, opened.shared

    def lane_result(lane: tuple[Any, ...]) -> tuple[Trained, Array]:
        scored, tasks, outcomes = lane
        coef, intercept, info = shared.join(tasks, outcomes, Shards())
        if not shared.n_classes:  # the solver has kept the held-out rows' values up to date
            return Trained(coef, intercept, info, Support.of(coef != 0)), outcomes.values[0, scored]
        support = Support.of((coef != 0).any(axis=0), shared.y.astype(jnp.int32), shared.n_classes)
        rows = jnp.arange(len(shared.y)) if isinstance(source.kernel, Precomputed) else source.rows
        model = Model(
            source.kernel, tasks.formulation, rows, coef, intercept, support, info,
            source.rows.shape[1], shared.n_classes,
        )  # fmt: skip
        values = model.evaluate(ops.take_rows(source.rows, scored), False)[0]
        return Trained(coef, intercept, info, support), values

    flat = tasks, conclude_tasks(tasks, problems, states)[1]
    by_lane = jax.tree.map(lambda x: x.reshape(len(scored), -1, *x.shape[1:]), flat)
    return map_members(lane_result, (scored, *by_lane))
