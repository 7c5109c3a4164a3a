"""Solve problems side by side in compiled programs, as suits an accelerator or sharded rows.

The host calls them in slices of bounded work, so that Ctrl-C works and progress can be shown. Every
array between the calls has two leading axes: the shard that it belongs to, and the lane.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._gram.gram import Gram
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.dual import Dual, interleaved
from jaxsvm._runtime.device import bucket, current_device
from jaxsvm._runtime.executors import Array, Scalar, loop, stand_ins
from jaxsvm._runtime.members import map_members
from jaxsvm._runtime.programs import program
from jaxsvm._runtime.shards import RowSharding
from jaxsvm._solvers import phases
from jaxsvm._solvers.phases import State
from jaxsvm._solvers.settings import Solver

_SLICE = 1e9  # nanoseconds of modelled work
_FREE_LANES = 4  # of full working sets; more take longer than their launches
_SLICES_TO_REPACK = 32  # after about so many, fewer lanes are worth compiling for


class Problem(NamedTuple):
    """A dual on some of the rows of a Gram matrix."""

    dual: Dual
    start: Array | None
    fault: Scalar
    rows: Array | None  # None for all of them
    n_rows: Scalar | None = None  # how many leading ones matter, if not all


def bytes_of_lane(n: int, rows: Rows, is_stored: bool) -> int:
    """What each of several problems of `n` rows holds. They take turns for all float64 work."""
    device = current_device()
    size = min(2 * n, device.working_set)
    tile = size * (len(rows) if is_stored else min(n, device.tile_rows))
    copies = 2**27 if rows.is_sparse else 12 * n * rows.shape[1]  # sparse tiles are expanded
    return 24 * size**2 + 8 * tile + copies + 512 * n


def traced_gram(gram: Gram, problem: Problem) -> Gram:
    """The problem's own. A small one is stored in float64, and so needs no checks."""
    dual, index = problem.dual, problem.rows
    n = len(dual) // dual.copies
    if n > current_device().exact_rows or dual.shards.axes:
        return gram if index is None else gram.take(index, problem.n_rows)
    # A row outside the problem may overflow the kernel, so a live one stands in for it.
    is_live = dual.per_row(dual.lower < dual.upper)
    places = stand_ins(is_live)
    return gram.take(places if index is None else index[places]).stored_exactly()


def on_each_shard(function: Callable[..., Any]) -> Callable[..., Any]:
    """A program of `(sharding, shared, *own)`, in which `function` sees one shard's own values."""

    def compute(sharding: RowSharding, shared: Any, *own: Any) -> Any:
        def on_shard(shared: Any, own: Any) -> Any:
            results = function(sharding.shards, shared, *jax.tree.map(lambda x: x[0], own))
            return jax.tree.map(lambda x: jnp.asarray(x)[None], results)

        return sharding.run(on_shard, (sharding.whole, sharding.along(0)), sharding.along(0))(
            shared, own
        )

    compute.__name__ = function.__name__
    return program(compute, 0)


def fetch(sharding: RowSharding, tree: Any) -> Any:
    """Every shard's values, on every host."""
    return jax.tree.map(np.asarray, sharding.place(tree, None) if sharding.axes else tree)


@on_each_shard
def _begin(_: Any, solver: Solver, gram: Gram, problems: Problem) -> State:
    def begin(problem: Problem) -> State:
        state = phases.begin(
            traced_gram(gram, problem), problem.dual, solver, problem.start, problem.fault
        )
        return jax.tree.map(jnp.asarray, state)

    return map_members(begin, problems, len(problems.fault))


@on_each_shard
def _advance(_: Any, solver: Solver, gram: Gram, problems: Problem, states: State) -> State:
    n_lanes, size = problems.dual.p.shape
    load = n_lanes * min(1, size / current_device().working_set) ** 2 / _FREE_LANES
    most_steps = max(4096, current_device().slice_steps // max(1, load))

    def advance(lane: tuple[Problem, State]) -> State:
        problem, first = lane
        own = traced_gram(gram, problem)

        def goes_on(state: State) -> Scalar:
            has_time = (state.work < first.work + _SLICE) & (state.steps < first.steps + most_steps)
            return (state.phase != phases.DONE) & has_time

        def step(state: State) -> State:
            return phases.one_round(own, problem.dual, solver, state, most_steps)

        return loop(goes_on, step, first)

    return map_members(advance, (problems, states), n_lanes)


def solve_in_lanes(
    sharding: RowSharding,
    gram: Gram,
    n_rows: int,
    problems: list[Problem],
    solver: Solver,
    report: Callable[[State], None] | None,
    shapes: list[tuple[int, int]],
) -> list[State]:
    """Solve problems of the host on a Gram matrix of `n_rows` in all, which is on the devices.

    `shapes` gathers the rows and lanes that have been compiled for. One that nearly fits is reused.
    """
    n_shards, copies = sharding.count, problems[0].dual.copies
    indexes: list[np.ndarray]
    indexes = [np.arange(len(p.dual) // copies) if p.rows is None else p.rows for p in problems]
    owners = [index // (n_rows // n_shards) for index in indexes]
    counts = [np.bincount(owner, minlength=n_shards) for owner in owners]
    size, n_lanes = bucket(int(np.max(counts))), len(problems)
    near = [s for s in shapes if size <= s[0] <= 2 * size and n_lanes <= s[1] < 4 * n_lanes]
    size, n_lanes = min(near, default=(size, n_lanes))
    shapes += [] if near else [(size, n_lanes)]

    def places_of(owner: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each row, and each variable, lies among the shards' padded lists."""
        rows = np.empty_like(owner)
        rows[np.argsort(owner, kind="stable")] = np.flatnonzero(np.arange(size) < count[:, None])
        return rows, rows if copies == 1 else interleaved(2 * rows, 2 * rows + 1)

    def spread(values: Any, places: np.ndarray, length: int) -> np.ndarray:
        if not np.ndim(values):
            return np.full(n_shards, values)
        padded = np.zeros(n_shards * length, values.dtype)
        padded[places] = values
        return padded.reshape(n_shards, length)

    places, lanes = list(map(places_of, owners, counts)), []
    for problem, index, count, (rows, variables) in zip(
        problems, indexes, counts, places, strict=True
    ):
        start = np.zeros(len(problem.dual)) if problem.start is None else problem.start
        given = problem.dual.replace(shards=sharding.shards), start, np.int32(problem.fault)
        padded = jax.tree.map(lambda x, at=variables: spread(x, at, size * copies), given)
        local = spread((index % (n_rows // n_shards)).astype(np.int32), rows, size)
        lanes.append(
            Problem(*padded, np.where(np.arange(size) < count[:, None], local, local[:, :1]), count)  # type: ignore[call-arg]
        )
    # A spare lane is refused at once.
    lanes += [lanes[0]._replace(fault=np.ones(n_shards, np.int32))] * (n_lanes - len(lanes))
    batch = jax.tree.map(lambda *x: np.stack(x, axis=1), *lanes)
    ended = _run_slices(sharding, solver, gram, batch, report)

    def state_of(lane: int, rows: np.ndarray, variables: np.ndarray) -> State:
        state = jax.tree.map(lambda x: x.ravel() if x.ndim > 1 else x[0], ended[lane])
        estimate = jax.tree.map(lambda x: x[rows] if x.ndim else x, state.estimate)
        return state._replace(beta=state.beta[variables], estimate=estimate, carry=None)

    return [state_of(lane, *both) for lane, both in enumerate(places)]


def _run_slices(
    sharding: RowSharding,
    solver: Solver,
    gram: Gram,
    batch: Problem,
    report: Callable[[State], None] | None,
) -> dict[int, State]:
    """Each lane's last state. When few lanes of a long solve are left, they go on alone."""

    def select(tree: Any, lanes: Any) -> Any:
        return jax.tree.map(lambda x: x[:, lanes], tree)

    ended: dict[int, State] = {}
    live, placed = np.arange(batch.fault.shape[1]), sharding.place(batch)
    states = _begin(sharding, solver, gram, placed)
    for n_slices in itertools.count():
        running = np.flatnonzero(fetch(sharding, states.phase)[0] != phases.DONE)
        if not len(running) or (n_slices >= _SLICES_TO_REPACK and 4 * len(running) <= len(live)):
            states = fetch(sharding, states)
            ended.update({lane: select(states, k) for k, lane in enumerate(live)})
            if not len(running):
                break
            live = live[running]
            placed, states = sharding.place((select(batch, live), select(states, running)))
        states = _advance(sharding, solver, gram, placed, states)
        if report is not None:
            scalars = fetch(sharding, states._replace(beta=None, estimate=None, carry=None))
            report(jax.tree.map(lambda x: x[0, 0], scalars))
    return ended
