"""The one pool of worker threads, and the settings that work on the host runs under."""

import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from jaxsvm._runtime.device import shared_by

Devices = Sequence[Any] | None

_MOST_THREADS = 8  # by default; the bookkeeping between compiled calls holds Python's lock
_THREADED_WORK = 3e6  # nanoseconds of NumPy's work that are worth sharing among threads


class _Worker(threading.local):
    """What a thread of a pool shares with the others. `stop` and `turn` are None elsewhere."""

    stop: threading.Event | None = None
    turn: Any = None  # a lock
    depth = 0  # of `outside_python`


_worker = _Worker()


@contextlib.contextmanager
def float64_mode(device: Any = None) -> Iterator[None]:
    """Float64 with JAX's usual promotion, and no warnings: results are checked for NaN instead."""
    with jax.enable_x64(), usual_promotion(), on_device(device), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """JAX's default rules for mixing ranks and dtypes, which a user may have made stricter."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def on_device(device: Any) -> Any:
    """A context with that default device, if one is given."""
    return jax.default_device(device) if device else contextlib.nullcontext()


def first_device(devices: Devices) -> Any:
    return devices[0] if devices else None


def count_threads(n_jobs: int | None = None) -> int:
    """The threads that new work may use. `n_jobs` has scikit-learn's meaning, and None is all."""
    if _worker.stop is not None:  # the pool that this thread belongs to fills the cores already
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if n_jobs == 0:
        raise ValueError("n_jobs must not be 0. Use None or -1 for every core.")
    if n_jobs is None:
        return min(cores or 1, _MOST_THREADS)
    return max(1, n_jobs if n_jobs > 0 else (cores or 1) + 1 + n_jobs)


class _OutsidePython:
    """A context for long native calls, during which another worker takes its turn.

    NumPy lets go of Python's lock in every small operation, and workers that traded it so often
    would run slower than one alone. So only one at a time runs Python, and they swap here.
    """

    def __enter__(self) -> None:
        if _worker.stop is not None and _worker.stop.is_set():
            raise CancelledError
        _worker.depth += 1
        if _worker.turn is not None and _worker.depth == 1:
            _worker.turn.release()

    def __exit__(self, *_: Any) -> None:
        _worker.depth -= 1
        if _worker.turn is not None and not _worker.depth:
            _worker.turn.acquire()


outside_python = _OutsidePython()


class _OneBlasThread:
    """A context in which BLAS starts no threads, since they spin on the cores that XLA needs."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limits: dict[bool, Any] = {}

    def __enter__(self) -> None:
        has_scipy = "scipy.linalg" in sys.modules  # which brings a BLAS of its own
        with self._lock:
            self._users += 1
            if has_scipy not in self._limits:
                self._limits[has_scipy] = _blas_libraries(has_scipy).limit(limits=1)

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            while self._limits and not self._users:
                self._limits.popitem()[1].restore_original_limits()


@functools.cache  # looking for them takes longer than a small fit
def _blas_libraries(has_scipy: bool) -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


one_blas_thread = _OneBlasThread()


def run[T](jobs: Iterable[Callable[[], T] | None], n_threads: int) -> Iterator[T]:
    """Run jobs in `float64_mode`, and yield their results as they end.

    A job is asked for only when a thread is free for it, and None waits for all that are running.
    The caller's thread only hands out jobs, so it stays free for Ctrl-C, and when it leaves, the
    workers stop at their next compiled call. With one thread, the caller runs the jobs itself.
    """
    device, stop, turn = jax.default_device.value, threading.Event(), threading.Lock()

    def work(job: Callable[[], T]) -> T:
        with float64_mode(device):
            return job()

    def work_in_turn(job: Callable[[], T]) -> T:
        _worker.stop, _worker.turn = stop, turn
        with turn, shared_by(n_threads):
            return work(job)

    with one_blas_thread:
        if n_threads == 1:
            yield from map(work, filter(None, jobs))
            return
        executor = ThreadPoolExecutor(n_threads, "jaxsvm")
        running: set[Future[T]] = set()

        def until_at_most(count: int) -> Iterator[T]:
            while len(running) > count:
                # Woken now and then, since a signal may have gone to another thread.
                for future in wait(running, 0.2, FIRST_COMPLETED).done:
                    running.remove(future)
                    yield future.result()

        try:
            for job in jobs:
                # One job waits in the queue, so that no worker waits for this thread.
                yield from until_at_most(n_threads if job else 0)
                if job:
                    running.add(executor.submit(work_in_turn, job))
            yield from until_at_most(0)
        finally:
            stop.set()
            executor.shutdown(wait=False, cancel_futures=True)


def map_in_order[T](function: Callable[..., T], items: Sequence[Any], n_threads: int) -> list[T]:
    results: dict[int, T] = {}

    def job(k: int) -> None:
        results[k] = function(items[k])

    jobs = (functools.partial(job, k) for k in range(len(items)))
    collections.deque(run(jobs, max(1, min(n_threads, len(items)))), maxlen=0)
    return [results[k] for k in range(len(items))]


def share_out[T](compute: Callable[[Any], T], items: Sequence[Any], work: float) -> list[T]:
    """Each item's result from NumPy, which would use one core. `work` is in nanoseconds, in all."""
    if work < _THREADED_WORK / 20:
        return [compute(item) for item in items]

    def without_turn(item: Any) -> T:
        with outside_python:
            return compute(item)

    if _worker.stop is not None:  # a worker has its settings already, and one core
        return [without_turn(item) for item in items]
    n_threads = count_threads() if work > _THREADED_WORK else 1
    return map_in_order(without_turn, items, n_threads)


def start(job: Callable[[], object]) -> Future[object]:
    """Run one job in `float64_mode` beside the caller."""
    device, executor = jax.default_device.value, ThreadPoolExecutor(1, "jaxsvm")
    future = executor.submit(float64_mode(device)(job))
    executor.shutdown(wait=False)
    return future
