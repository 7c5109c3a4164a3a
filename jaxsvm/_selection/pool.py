"""Spread paths of fits over cores and devices, inside a memory budget."""

import collections
import itertools
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
from threadpoolctl import threadpool_limits

from jaxsvm._core.device import current_device
from jaxsvm._machines.training import Training
from jaxsvm._selection.paths import Fit, Opened, Result, open_shared, solve_paths
from jaxsvm._solvers.settings import Solver

_LEAST_MEMORY_OF_THREAD, _LEAST_MEMORY_OF_LANE = 16, 128  # MB


class Group(NamedTuple):
    """Fits that differ only in their weights and in C, ν or ε, and so share a Gram matrix."""

    training: Training  # padded; each fit brings its own formulation and weights
    solver: Solver
    paths: list[list[Fit]]


class Failure(NamedTuple):
    """A fit that raised, as one with a faulty kernel of the user's does."""

    tag: Any
    error: Exception


Events = Iterator[Result | Failure]


class Layout(NamedTuple):
    """How one device divides a budget: half for Gram matrices, and half among the running fits."""

    threads: int
    lanes: int  # fits that one call runs side by side
    solver: Solver  # with one fit's share
    matrices: int  # the most that are stored at a time; 0 if entries are computed as needed

    @classmethod
    def of(cls, group: Group, cores: int, lanes: int) -> "Layout":
        solver, n_rows = group.solver, len(group.training.y)
        half = solver.memory / 2
        if current_device().is_cpu:
            threads, lanes = int(max(1, min(cores, half // _LEAST_MEMORY_OF_THREAD))), 1
        else:
            threads, lanes = 1, int(max(1, min(lanes, half // _LEAST_MEMORY_OF_LANE)))
        share = solver.replace(cache_size=max(half / (threads * lanes), 1))
        matrices = sum(
            solver.replace(cache_size=solver.memory / k).can_store(n_rows)
            for k in range(1, threads + 2)
            if solver.memory >= k
        )
        # A pair of classes copies its part of a stored matrix.
        if group.training.n_classes and not share.can_store(group.training.pair_size):
            matrices = 0
        return cls(threads, lanes, share, matrices)

    def calls(self, paths: list[list[Fit]]) -> list[list[list[Fit]]]:
        """The paths of each call. They are cut up if there are fewer of them than threads."""
        if self.lanes > 1:
            return [paths]
        length = -(-sum(map(len, paths)) // self.threads)
        return [[path[i : i + length]] for path in paths for i in range(0, len(path), length)]


class Pool:
    """Threads that drive the solver. Leaving the context stops them at their next slice of work.

    The calling thread builds each Gram matrix just before it is needed and receives every result,
    so it stays free for Ctrl-C, and users' code never runs on another thread.
    """

    def __init__(self, devices: Sequence[Any] | None, n_cores: int) -> None:
        # The caller's default device holds for its own thread only.
        devices = self._devices = list(devices or jax.device_put(0).devices())
        self._cores = max(1, n_cores // len(devices))
        self._executor = ThreadPoolExecutor(self._cores * len(devices), "jaxsvm")
        self._events: queue.SimpleQueue[Result | Failure | Future[None]] = queue.SimpleQueue()
        self._is_stopped = threading.Event()
        self._running: dict[Future[None], tuple[Any, Opened]] = {}
        self._placed: dict[Any, tuple[Any, Any]] = {}  # the latest rows, and the device's copy
        self._lanes = 1  # it never falls, so that smaller groups reuse the compiled programs

    def __enter__(self) -> Self:
        # LAPACK's own threads spin while they wait for a core, and ours fill every core.
        self._limits = threadpool_limits(1, "blas")
        return self

    def __exit__(self, *_: Any) -> None:
        self._is_stopped.set()
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._limits.restore_original_limits()

    def run(self, batches: Iterable[list[Group]]) -> Events:
        """Yield results in the order that they end. A batch is asked for only when it is due."""
        for group in itertools.chain.from_iterable(map(self._one_for_each_device, batches)):
            self._lanes = max(self._lanes, sum(map(len, group.paths)))
            with jax.default_device(self._devices[0]):
                layout = Layout.of(group, self._cores, self._lanes)
            while (device := self._device_with_room(layout)) is None:
                yield from self._next_event()
            yield from self._submit(group, layout, device)
        while self._running:
            yield from self._next_event()

    def _one_for_each_device(self, groups: list[Group]) -> list[Group]:
        """Split the groups if there are too few of them to keep every device busy."""
        parts = -(-len(self._devices) // max(1, len(groups)))
        return [
            group._replace(paths=group.paths[part::parts])
            for group in groups
            for part in range(min(parts, len(group.paths)))
        ]

    def _load(self, device: Any) -> collections.Counter[Opened]:
        """The unfinished calls of each source that is open on a device."""
        return collections.Counter(opened for at, opened in self._running.values() if at == device)

    def _device_with_room(self, layout: Layout) -> Any:
        for device in sorted(self._devices, key=lambda device: self._load(device).total()):
            load = self._load(device)
            if load.total() <= layout.threads and not 0 < layout.matrices <= len(load):
                self._devices.append(self._devices.pop(self._devices.index(device)))
                return device
        return None

    def _submit(self, group: Group, layout: Layout, device: Any) -> Events:
        try:
            with jax.enable_x64(), jax.default_device(device):
                training = group.training.replace(rows=self._place(group.training.rows, device))
                opened = open_shared(training, layout.matrices > 0, device)
        except Exception as error:
            yield from (Failure(fit.tag, error) for path in group.paths for fit in path)
            return
        for paths in layout.calls(group.paths):
            # The executor has a thread for every core, but the budget may allow fewer.
            while layout.threads < self._cores and self._load(device).total() >= layout.threads:
                yield from self._next_event()
            future = self._executor.submit(self._work, opened, paths, layout, device)
            self._running[future] = device, opened
            future.add_done_callback(self._events.put)

    def _place(self, rows: Any, device: Any) -> Any:
        """The rows on the device, where successive kernels share one copy."""
        if self._placed.get(device, [None])[0] is not rows:
            self._placed[device] = rows, jax.device_put(rows, device)
        return self._placed[device][1]

    def _next_event(self) -> Events:
        event = self._events.get()
        if isinstance(event, Future):
            del self._running[event]
            event.result()  # raises KeyboardInterrupt and the like, which are no fit's own fault
        else:
            yield event

    def _work(self, opened: Opened, paths: list[list[Fit]], layout: Layout, device: Any) -> None:
        def stop_if_asked(_: Any = None) -> None:
            if self._is_stopped.is_set():
                raise CancelledError

        unfinished = {id(fit.tag): fit.tag for path in paths for fit in path}
        try:
            with jax.enable_x64(), jax.default_device(device):  # both hold for one thread only
                for result in solve_paths(
                    opened, paths, layout.solver, layout.lanes, stop_if_asked
                ):
                    self._events.put(result)
                    del unfinished[id(result.tag)]
                    stop_if_asked()
        except Exception as error:
            for tag in unfinished.values():
                self._events.put(Failure(tag, error))
