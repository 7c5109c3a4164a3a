"""The one pipeline for concrete data: prepare rows, then solve a stream of problems on them.

A group shares a kernel and rows. Each of its paths has its own weights, such as a fold's, and a
list of formulations, each of which starts from the last one's solution. A path has one track for
each pair of classes, and tracks are what the threads and lanes share out.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsvm._fit import faults, small_pairs
from jaxsvm._fit.copies import Merged, find_copies
from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.results import Collected, Solved
from jaxsvm._fit.sources import CompiledSource, HostSource, Report, matrix_megabytes, rows_in_memory
from jaxsvm._fit.training import Start, Tasks, Training, conclude
from jaxsvm._gram.inputs import in_fastest_form
from jaxsvm._gram.multiplied import SharedProducts
from jaxsvm._qp.status import NO_FAULT, is_failure
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import bucket, current_device, own_share
from jaxsvm._runtime.pool import Devices
from jaxsvm._runtime.shards import UNSHARDED, RowSharding
from jaxsvm._solvers.lanes import Problem
from jaxsvm._solvers.phases import State
from jaxsvm._solvers.settings import Solver

_LEAST_MEGABYTES_OF_THREAD = 8
_FEWEST_TO_COMPILE = 100  # problems
_FEWEST_ROWS_FOR_LANES = 4096  # in all of a group's problems; fewer are solved before it compiles


class Path(NamedTuple):
    weight: np.ndarray
    formulations: list[Formulation]
    tags: list[Any]  # the caller's own, one for each formulation
    # Takes a tag and its result. It runs on a worker, and the pipeline yields what it returns.
    deliver: Callable[[Any, Solved], Any]
    start: Start | None = None
    keeps_every_row: bool = False  # a derivative needs the roles of the rows outside the support


class Group(NamedTuple):
    training: Training  # its weights mark the rows that any path uses
    solver: Solver
    paths: list[Path]
    n_alike: int = 1  # how many such groups the stream has
    products: SharedProducts | None = (
        None  # if it has many fits of these rows, and only scores them
    )


class Failure(NamedTuple):
    """A path that raised, as one with a faulty kernel of the user's does."""

    path: Path
    error: Exception


class Progress(NamedTuple):
    steps: int
    gap: float  # of the problem that is being solved, if there is just one
    n_done: int
    n_tasks: int


def solve_one(
    training: Training,
    solver: Solver,
    sharding: RowSharding = RowSharding(),  # noqa: B008
    show: Callable[[Progress], None] | None = None,
    keeps_every_row: bool = False,
) -> Solved:
    """Solve one training's tasks on every core. Its arrays are on the host, or its rows sharded."""
    fits = training.weight, [training.formulation], [None]
    path = Path(*fits, lambda _, solved: solved, training.start, keeps_every_row)
    n_threads = 1 if sharding.axes else min(pool.count_threads(), training.n_tasks)
    [result] = solve_groups([Group(training, solver, [path])], n_threads, None, sharding, show)
    if isinstance(result, Failure):
        raise result.error
    return result


def solve_groups(
    groups: Iterable[Group],
    n_threads: int,
    devices: Devices = None,
    sharding: RowSharding = RowSharding(),  # noqa: B008
    show: Callable[[Progress], None] | None = None,
) -> Iterator[Any]:
    """Yield what the paths deliver, or their `Failure`, as they end.

    A group is asked for only when it is due. The groups take turns on the `devices`.
    """
    steps = n_done = n_tasks = 0

    def report(state: State) -> None:
        if show is not None:
            show(Progress(steps + int(state.steps), float(state.survey.gap), n_done, n_tasks))

    def jobs() -> Iterator[Callable[[], _Done] | None]:
        nonlocal n_tasks
        places = itertools.cycle(devices or [None])
        for group in _enough_for(groups, len(devices or [None])):
            n_tasks += group.training.n_tasks * len(group.paths)
            yield from _jobs(
                group, n_threads, next(places), sharding, report if n_threads == 1 else None
            )

    for done in pool.run(jobs(), n_threads):
        steps, n_done = steps + done.steps, n_done + done.n_tracks
        if show is not None:
            show(Progress(steps, 0.0, n_done, n_tasks))
        yield from done.results


def _enough_for(groups: Iterable[Group], n_devices: int) -> Iterator[Group]:
    """The groups, split by paths if there are too few of them to keep every device busy."""
    groups = iter(groups)
    first = list(itertools.islice(groups, n_devices))
    parts = -(-n_devices // max(1, len(first)))
    while first:
        group = first.pop(0)
        yield from (
            group._replace(paths=group.paths[k::parts]) for k in range(min(parts, len(group.paths)))
        )
    yield from groups


class _Done(NamedTuple):
    results: list[Any]
    steps: int = 0
    n_tracks: int = 0


def _jobs(
    group: Group, n_threads: int, device: Any, sharding: RowSharding, report: Report
) -> Iterator[Callable[[], _Done] | None]:
    """Half of the budget is for stored Gram matrices, and half is shared by the running tracks."""
    given, solver, paths, n_alike, products = group
    with pool.float64_mode(device):
        is_cpu, budget = current_device().is_cpu, own_share(solver.megabytes)
        rows = table = in_fastest_form(given.kernel, given.rows, budget, is_cpu)
        if products and is_cpu:
            rows, size = products.rows_for(given.kernel, table, budget / 4)
            budget -= size
    training = given.replace(rows=rows)
    n_rows, half = len(training.y), budget / 2
    k = training.n_classes or 2
    shares = [np.count_nonzero(path.weight) / n_rows for path in paths]
    n_fits = sum(
        len(path.formulations) * share**2 for path, share in zip(paths, shares, strict=True)
    )
    # Class pairs gain less from a stored matrix than whole fits, since they must copy their parts.
    size = matrix_megabytes(training.kernel, training.rows, solver, n_fits / (1 if k == 2 else 1.2))
    is_batched = (
        training.n_classes and solver.takes_batches and n_rows <= k * small_pairs.LARGEST_CLASS
    )
    if is_batched and not small_pairs.gain_from_matrix(training, len(paths), budget / n_threads):
        size = np.inf
    is_large = bool(n_fits * (k - 1) * n_rows >= _FEWEST_ROWS_FOR_LANES)
    has_lanes = bool(sharding.axes) or (is_large and not is_cpu)
    # A card computes a block sooner than the host could copy and send it.
    store = size <= half and not sharding.axes and (is_cpu or has_lanes or not solver.takes_batches)
    if not sharding.axes:
        with pool.float64_mode(device):
            n_own = round(max(shares) * n_rows * 2 / k)
            n_stored = 1 if is_batched else rows_in_memory(training.kernel, rows, n_own, store)
            solver.compile_ahead(n_stored)
    if store and size * (n_threads + 2) > half:
        yield None  # the other groups' matrices must go first
    # A budget too small to share is used by one track at a time.
    is_alone = half < n_threads * _LEAST_MEGABYTES_OF_THREAD
    megabytes = (half if store else 2 * half) / (1 if is_alone else n_threads)
    solver = solver.replace(cache_size=megabytes)

    try:
        with pool.float64_mode(device):
            opened = training.kernel, rows, training.weight > 0, store
            source: HostSource | CompiledSource
            if has_lanes:
                source = CompiledSource(*opened, sharding, megabytes)
            else:
                source = HostSource(
                    *opened, is_cpu * _compiled_size(training, paths, solver, n_alike)
                )
            if rows is not given.rows:  # a split matrix does not show all its values
                source.fault = source.fault or faults.of_rows(given.kernel, given.rows)
            is_searchable = source.fault == NO_FAULT and not RowSharding.of(training.rows, 0).axes
            original = find_copies(table, training.y) if is_searchable else None
    except Exception as error:
        yield functools.partial(_Done, [Failure(path, error) for path in paths])
        return

    def solve(tracks: list[_Track], *window: small_pairs.Window) -> _Done:
        with pool.float64_mode(device):
            method = source.solver_for(solver, report, *window)
            return _solve_tracks(tracks, solver, original, method)

    waiting: dict[int, list[_Track]] = {}  # by size, since lanes are padded to the longest
    for path in paths:
        with pool.float64_mode(device):
            run = _Run(training, path, source)
        if run.tasks is None:
            yield lambda run=run: _Done(run.deliver())  # type: ignore[misc]
            continue
        sizes = run.tasks.sizes()
        is_single = np.ones(len(sizes), bool)
        if source.takes_batches and training.n_classes and solver.takes_batches:
            for batch, window in source.batches(run.tasks, megabytes, device):  # type: ignore[union-attr]
                is_single[batch] = False
                job = functools.partial(solve, [_Track(run, batch)], window)
                yield from [job, *[None] * is_alone]
        numbers = np.flatnonzero(is_single)
        for number in numbers[np.argsort(-sizes[numbers], kind="stable")]:
            key = int(sizes[number]).bit_length()
            waiting.setdefault(key, []).append(_Track(run, number))
            with pool.on_device(device):
                n_lanes = source.count_lanes(min(2**key, n_rows))
            if len(waiting[key]) == n_lanes:
                yield from [functools.partial(solve, waiting.pop(key)), *[None] * is_alone]
    for tracks in waiting.values():
        yield from [functools.partial(solve, tracks), *[None] * is_alone]


def _compiled_size(training: Training, paths: list[Path], solver: Solver, n_alike: int) -> int:
    """The rows to compile SMO's passes for, if the problems are so many that it pays; else 0."""
    if (
        not solver.takes_batches
        or n_alike * training.n_tasks * sum(len(path.tags) for path in paths) < _FEWEST_TO_COMPILE
    ):
        return 0
    labels = np.clip(np.nan_to_num(training.y), 0, (training.n_classes or 1) - 1)
    return bucket(
        int(max(Tasks(labels, path.weight, training.n_classes).sizes().max() for path in paths))
    )


class _Run:
    """A path's solutions, which its tracks fill in. Workers take turns, so it needs no lock."""

    def __init__(self, shared: Training, path: Path, source: HostSource | CompiledSource) -> None:
        self.path, self.error, self.seconds = path, None, 0.0
        self.training = shared.replace(
            weight=path.weight, formulation=path.formulations[0], start=None
        )
        self.n_open = shared.n_tasks
        fault = faults.of_data(self.training, source.scales, source.fault)
        self.tasks = Tasks(shared.y, path.weight, shared.n_classes) if fault == NO_FAULT else None
        self.solutions = [Collected(self.training, fault) for _ in path.formulations]

    def deliver(self) -> list[Any]:
        if self.error is not None:
            return [Failure(self.path, self.error)]
        path, results = self.path, []
        try:
            for tag, formulation in zip(path.tags, path.formulations, strict=True):
                training = self.training.replace(formulation=formulation)
                solution, rows = self.solutions.pop(0).joined(path.keeps_every_row)
                seconds = self.seconds / len(path.tags)
                results.append(path.deliver(tag, Solved(training, solution, rows, seconds)))
        except Exception as error:
            return [Failure(path, error)]
        return results


class _Track:
    """One pair of classes, or a batch of small ones, along one path."""

    def __init__(self, run: _Run, number: int | np.ndarray) -> None:
        self.run, self.number = run, number

    def open(self, original: np.ndarray | None) -> None:
        self.task, start = self.run.tasks[self.number], self.run.path.start  # type: ignore[index]
        self.merged = None if np.ndim(self.number) else Merged.of(self.task, original)
        self.start = start and (start[0], self.task.read(start[1]))
        if self.start and self.merged:
            self.start = self.start[0], self.merged.coef(self.start[1])

    def pose(self, place: int, solver: Solver) -> Problem:
        formulation = self.run.path.formulations[place]
        y, weight, rows, n_rows, _ = self.merged.task if self.merged else self.task
        dual, fault = (
            formulation.dual(y, weight, UNSHARDED),
            faults.of_task(formulation, solver.tol, y, weight, NO_FAULT),
        )
        return Problem(dual, formulation.first_beta(dual, weight, self.start), fault, rows, n_rows)

    def refuse(self, place: int, fault: int) -> None:
        self.run.solutions[place].refuse(self.number, fault)

    def record(self, place: int, problem: Problem, state: State) -> None:
        formulation, dual, task = self.run.path.formulations[place], problem.dual, self.task
        self.start = formulation, np.where(is_failure(state.status), 0, dual.per_row(state.beta))
        if self.merged:
            dual = formulation.dual(task.y, task.weight, UNSHARDED)
            state = self.merged.shared_out(state, problem.dual, dual, task.weight)
        part = conclude(formulation, dual, state)
        is_kept = dual.lower < dual.upper if self.run.path.keeps_every_row else part.beta != 0
        places = task.variable_places(dual.copies)
        self.run.solutions[place].add(self.number, part, places, is_kept)


def _solve_tracks(
    tracks: list[_Track],
    solver: Solver,
    original: np.ndarray | None,
    solve: Callable[[list[Problem]], list[State]],
) -> _Done:
    """Take the tracks along their paths together."""
    started, steps = time.perf_counter(), 0
    try:
        for track in tracks:
            track.open(original)
        for place in range(max(len(track.run.solutions) for track in tracks)):
            due = []
            for track in (t for t in tracks if place < len(t.run.solutions) and not t.run.error):
                if np.any((problem := track.pose(place, solver)).fault == NO_FAULT):
                    due.append((track, problem))
                else:
                    track.refuse(place, problem.fault)
            states = solve([problem for _, problem in due]) if due else []
            for (track, problem), state in zip(due, states, strict=True):
                track.record(place, problem, state)
                steps += int(state.steps.sum())
    except Exception as error:
        for track in tracks:
            track.run.error = error  # type: ignore[assignment]
    results = []
    for run, track in ((track.run, track) for track in tracks):
        run.seconds += (time.perf_counter() - started) / len(tracks)
        run.n_open -= np.size(track.number)
        results += [] if run.n_open else run.deliver()
    return _Done(results, steps, sum(np.size(track.number) for track in tracks))
