"""A kernel on its rows, prepared once for many problems, with the executor that solves them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._fit import faults, small_pairs
from jaxsvm._fit.small_pairs import Window
from jaxsvm._fit.training import Tasks
from jaxsvm._gram import leaves
from jaxsvm._gram.cache import is_worth_keeping, kept_if_it_pays
from jaxsvm._gram.gram import Gram
from jaxsvm._gram.padded import Padded
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.status import NO_FAULT
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import bucket, current_device, round_up
from jaxsvm._runtime.executors import Array, Scalar
from jaxsvm._runtime.float64 import widened
from jaxsvm._runtime.members import count_lanes
from jaxsvm._runtime.programs import program
from jaxsvm._runtime.resize import empty_for_leaf
from jaxsvm._runtime.shards import RowSharding, Shards
from jaxsvm._solvers import lanes, phases
from jaxsvm._solvers.batches import solve_batch
from jaxsvm._solvers.lanes import Problem
from jaxsvm._solvers.phases import State
from jaxsvm._solvers.settings import Solver

Report = Callable[[State], None] | None


def matrix_megabytes(kernel: Kernel, rows: Rows, solver: Solver, n_problems: float) -> float:
    """The size of the float32 Gram matrix, if storing it pays for that many fits of its size."""
    is_for_steps = solver.wants_matrix(0.2, 1)  # a method that multiplies by it at every step
    # The larger a problem is, the smaller the share of its rows that ever move.
    pays = solver.wants_matrix(
        leaves.entry_cost(kernel, rows), n_problems * min(1, 0.15 + 3500 / len(rows))
    )
    has_cheap_rounds = kernel.is_factored and not (is_for_steps or rows.is_sparse)
    if kernel.is_precomputed or not pays or has_cheap_rounds:
        return np.inf
    return len(rows) ** 2 / 2**18


def rows_in_memory(kernel: Kernel, rows: Rows, n_own: int, is_stored: bool) -> int:
    """Those of the matrix that the inner loop is likely to get, for a problem of `n_own` rows."""
    cost = leaves.entry_cost(kernel, rows)
    n = len(rows) if is_stored and 2 * n_own > len(rows) else n_own
    is_kept = is_worth_keeping(kernel, 1 if is_stored else n, cost)
    return min(n, current_device().stored_rows) if is_kept else 1


class HostSource:
    """NumPy keeps the books of one problem, or a batch of small ones, around compiled leaves."""

    takes_batches = True

    def __init__(
        self, kernel: Kernel, rows: Rows, used: np.ndarray, store: bool, compiled_size: int = 0
    ) -> None:
        """Problems of about `compiled_size` rows get SMO's passes as one compiled loop."""
        # A user's matrix, or a sparse one, would be copied for every call.
        is_copied = kernel.is_precomputed or rows.is_sparse or not rows.fits_leaves
        self._compiled_size = 0 if is_copied else compiled_size
        self.fault, self.scales = faults.of_kernel_on_rows(kernel, rows), None
        self._of_thread = threading.local()
        if self.fault == NO_FAULT:
            self._gram = Gram.create(kernel, rows, used, store)
            self.scales = faults.safe_scales(self._gram)

    def count_lanes(self, n_rows: int) -> int:
        return 1

    def batches(
        self, tasks: Tasks, megabytes: float, device: Any
    ) -> Iterator[tuple[np.ndarray, Window]]:
        for numbers, window in small_pairs.batches(self._gram, tasks, megabytes):
            # The caller has every core for this, and a worker only one. What fails here fails
            # again there, where it is reported.
            with contextlib.suppress(Exception), pool.float64_mode(device):
                window.values("float64" if self._gram.scales is None else "float32")
            yield numbers, window

    def solver_for(
        self, solver: Solver, report: Report, window: Window | None = None
    ) -> Callable[[list[Problem]], list[State]]:
        """A function for a run of problems on the same rows. It keeps their kernel values.

        With a `window`, each problem is a batch.
        """
        kept: dict[str, Any] = {}

        def alone(problem: Problem, steps: Scalar, gram: Gram | None = None) -> State:
            gram = gram or self._gram.take(problem.rows)  # type: ignore[arg-type]
            state = phases.begin(gram, problem.dual, solver, problem.start, problem.fault)
            if "state" in kept and gram is kept["gram"]:
                state = phases.resumed(gram, problem.dual, solver, state, kept["state"])
            return phases.solve(gram, problem.dual, solver, state._replace(steps=steps), report)

        def solve(problems: list[Problem]) -> list[State]:
            [problem] = problems
            if window is not None:
                if not kept:
                    lists: Any = problem.rows
                    kept["blocks"] = functools.cache(functools.partial(window.blocks, lists.T))
                return [solve_batch(self._gram, kept["blocks"], problem, solver, alone)]
            if not kept:
                gram = self._gram if problem.rows is None else self._gram.take(problem.rows)
                memory = functools.partial(self._cache_memory, solver.megabytes)
                fast = kept_if_it_pays(gram.fast, problem.dual.copies, memory)  # type: ignore[arg-type]
                if fast is gram.fast and self._compiled_size / 2 < len(fast) <= self._compiled_size:
                    fast = Padded(fast, self._compiled_size)
                kept["gram"] = gram.replace(fast=fast)
            kept["state"] = alone(problem, np.float64(0), kept["gram"])
            return [kept["state"]]

        return solve

    def _cache_memory(self, megabytes: float) -> np.ndarray:
        """A thread's problems use the same memory in turn, since fresh pages are slow to touch."""
        if not hasattr(self._of_thread, "memory"):
            n = len(self._gram.precise)
            size = min(int(0.75 * megabytes * 2**18), 2 * n * n)
            self._of_thread.memory = empty_for_leaf(size, n, np.float32)
        return self._of_thread.memory


class CompiledSource:
    """The rows stay on the devices, where whole rounds of many problems run side by side.

    The lanes share half of the budget. The other half is for float64 work, which takes turns.
    """

    takes_batches = False

    def __init__(
        self,
        kernel: Kernel,
        rows: Rows,
        used: np.ndarray,
        store: bool,
        sharding: RowSharding,
        megabytes: float,
    ) -> None:
        n, self._sharding = len(used), sharding
        self._rows, self._is_stored, self._megabytes = rows, store, megabytes / 2
        self._shapes: list[tuple[int, int]] = []
        self._size = n if RowSharding.of(rows, 0).axes else round_up(bucket(n), sharding.count)
        rows, used = sharding.place(
            (rows.padded(self._size, self._size), np.pad(used, (0, self._size - n)))
        )
        self._gram, fault = _open(sharding, store, self._megabytes, kernel, rows, used)
        fault, scales = lanes.fetch(sharding, (fault, faults.safe_scales(self._gram)))
        self.fault, self.scales = fault[0], None if scales is None else scales.ravel()[:n]

    def count_lanes(self, n_rows: int) -> int:
        """For problems of at most that many rows."""
        size = lanes.bytes_of_lane(bucket(n_rows), self._rows, self._is_stored)
        return 1 if self._sharding.axes else count_lanes(self._megabytes, size)

    def solver_for(self, solver: Solver, report: Report) -> Callable[[list[Problem]], list[State]]:
        solver = solver.replace(cache_size=self._megabytes)
        return lambda problems: lanes.solve_in_lanes(
            self._sharding, self._gram, self._size, problems, solver, report, self._shapes
        )


def _open_rows(
    sharding: RowSharding, store: bool, megabytes: float, kernel: Kernel, rows: Rows, used: Array
) -> Any:
    def on_shard(kernel: Kernel, rows: Rows, used: Array) -> Any:
        kernel, rows = widened((kernel, rows))
        opened = open_traced(kernel, rows, used, store, sharding.shards, megabytes)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], opened)

    own = sharding.along(0)
    return sharding.run(on_shard, (sharding.whole, own, own), own)(kernel, rows, used)


def open_traced(
    kernel: Kernel, rows: Rows, used: Array, store: bool, shards: Shards, megabytes: float
) -> tuple[Gram, Scalar]:
    gram = Gram.create(kernel, rows, used, store, shards, megabytes)
    return gram, faults.of_kernel_on_rows(kernel, rows, shards)


_open = program(_open_rows, (0, 1, 2))
