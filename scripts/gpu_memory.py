"""The memory of large jobs on a card, from XLA's analysis of their programs. Nothing is run.

An estimator or a search goes through its real pipeline, in which each program that would run on the
card is compiled for it instead, and reports that its problems are solved.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from gpu_cards import H100, T4, Card

import jaxsvm as js
from jaxsvm._fit import sources
from jaxsvm._runtime import device
from jaxsvm._solvers import lanes, phases

MNIST = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949], 784
UNEVEN = [19_000, 18_600, *[480] * 5], 9
SPAM, GUIDE = ([2788, 1813], 57), ([1089, 2000], 4)


def data(shape: tuple[list[int], int]) -> tuple[np.ndarray, np.ndarray]:
    y = np.repeat(np.arange(len(shape[0])), shape[0])
    return np.random.default_rng(0).normal(size=(len(y), shape[1])), y


def megabytes(compiled: Any) -> float:
    """Its arguments, results and temporaries."""
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    ) / 2**20


@contextlib.contextmanager
def compiled_instead(card: Card, sizes: list[float]) -> Iterator[None]:
    known: dict[Any, Any] = {}

    def stand_in(program: Any, n_static: int, phase: Any, *args: Any) -> Any:
        function = functools.partial(program.__wrapped__, *args[:n_static])
        leaves, tree = jax.tree.flatten(args[n_static:])
        if (key := (program, args[:n_static], tree, *map(np.shape, leaves))) not in known:
            sizes.append(megabytes(compiled := card.compile(function, *args[n_static:])))
            known[key] = compiled.out_info
        result = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), known[key])
        return result if phase is None else result._replace(phase=result.phase + phase)

    with contextlib.ExitStack() as patches:
        for module, name, n_static, phase in [
            (sources, "_open", 3, None),
            (lanes, "_begin", 1, phases.START),
            (lanes, "_advance", 1, phases.DONE),
        ]:
            replaced = functools.partial(stand_in, getattr(module, name), n_static, phase)
            patches.enter_context(mock.patch.object(module, name, replaced))
        patches.enter_context(mock.patch.object(device, "_CPU", device._GPU))
        yield


def estimator(shape: Any, card: Card) -> float:
    """Pairs run in one stream of programs, so the largest of them is the peak."""
    sizes: list[float] = []
    with compiled_instead(card, sizes):
        js.SVC(cache_size=card.default_megabytes).fit(*data(shape))
    return max(sizes)


def search(shape: Any, card: Card) -> float:
    """One thread's largest program, times the two threads."""
    sizes: list[float] = []
    grid = {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}
    model = js.SVC(cache_size=card.default_megabytes)
    with compiled_instead(card, sizes), warnings.catch_warnings(action="ignore"):
        js.GridSearchCV(model, grid, cv=5, n_jobs=2, refit=False).fit(*data(shape))
    return 2 * max(sizes)


def jitted(shape: Any, card: Card) -> float:
    (X, y), solver = data(shape), js.SMO(cache_size=card.default_megabytes)
    fit = functools.partial(js.fit_multiclass, js.RBF(0.02), y=y, solver=solver)
    return megabytes(card.compile(fit, X))


def mapped(shape: Any, card: Card) -> float:
    (X, y), solver = data(shape), js.SMO(cache_size=card.default_megabytes)
    fit = jax.vmap(functools.partial(js.fit_svc, js.RBF(0.02), solver=solver), (None, None, 0))
    return megabytes(card.compile(fit, X, 2.0 * y - 1, np.ones(64)))


JOBS: dict[str, tuple[Callable[[Any, Card], float], Any]] = {
    "mnist": (estimator, MNIST),
    "mnist-jit": (jitted, MNIST),
    "uneven": (estimator, UNEVEN),
    "uneven-jit": (jitted, UNEVEN),
    "vmap-64": (mapped, SPAM),
    "search-550": (search, GUIDE),
}


def print_memory(names: list[str]) -> bool:
    """Print a table in MiB. True if a job takes more than the budget plus its float64 rows."""
    cards, is_over = (T4, H100), False
    print("| Job | Data |", *(f"{c.name}, budget {c.default_megabytes:,} |" for c in cards))
    print("|", *["--- |"] * 4)
    for name in names:
        measure, shape = JOBS[name]
        own, peaks = sum(shape[0]) * shape[1] / 2**17, [measure(shape, card) for card in cards]
        is_over |= any(p > c.default_megabytes + own for p, c in zip(peaks, cards, strict=True))
        print(f"| {name} | {own:,.1f} |", *(f"{peak:,.0f} |" for peak in peaks), flush=True)
    return is_over
