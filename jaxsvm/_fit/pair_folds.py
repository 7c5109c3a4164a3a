"""Held-out values for many class pairs of moderate size, each pair's folds solved together.

One at a time, such a fold would cost the host more in bookkeeping than in steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsvm._fit.pipeline import Progress
from jaxsvm._fit.training import Start, Tasks, Training, reading_of
from jaxsvm._gram.gram import Gram
from jaxsvm._gram.inputs import in_fastest_form
from jaxsvm._qp.solution import Solution
from jaxsvm._qp.status import Status, is_failure
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import current_device, own_share
from jaxsvm._runtime.shards import UNSHARDED
from jaxsvm._solvers.folds import SIZES, solve_folds
from jaxsvm._solvers.settings import SMO, Solver

_FEWEST_PAIRS = 20  # that repay compiling for their size
_FEWEST_ROWS = 640  # of a pair; the pipeline solves the folds of smaller ones in batches
_MOST_PADDING = 2  # the largest pair's rows over the mean


def shared_gram(training: Training, solver: Solver) -> Gram | None:
    """What `held_out_values` takes, or None if it does not suit the training."""
    if training.n_tasks < _FEWEST_PAIRS or not (type(solver) is SMO and current_device().is_cpu):
        return None
    kernel, used, budget = training.kernel, training.weight > 0, own_share(solver.megabytes)
    sizes = Tasks(training.y, training.weight, training.n_classes).sizes()
    if not (
        len(np.unique(training.y[used])) == training.n_classes
        and max(_FEWEST_ROWS, sizes.max() / _MOST_PADDING) < sizes.mean()
        and sizes.max() <= SIZES[-1]
        and pool.count_threads() * sizes.max() ** 2 / 2**17 <= budget / 2
    ):
        return None
    if kernel.is_precomputed or (rows := in_fastest_form(kernel, training.rows, budget)).is_sparse:
        return None
    gram = Gram.create(kernel, rows, used, store=False)
    return None if gram.scales is None else gram  # without them, float32 proves nothing


def held_out_values(
    training: Training,
    gram: Gram,
    weights: np.ndarray,
    fold_of: np.ndarray,
    start: Start,
    solver: Solver,
    show: Callable[[Progress], None],
) -> tuple[np.ndarray, Status]:
    """Each row's values from its own fold, laid out like `coef`; and the worst ending.

    `weights` has a line for each fold. A fold that has no model gives NaN.
    """
    formulation, n_folds = training.formulation, len(weights)
    tasks = Tasks(training.y, training.weight, training.n_classes)
    size = min(size for size in SIZES if size >= tasks.sizes().max())
    values = np.full(training.beta_shape, np.nan)

    def solve(number: int) -> tuple[int, int]:
        task: Any = tasks[number]
        # In this order of the axes, each fold's vectors are contiguous.
        weight, y = weights.take(task.rows, axis=1).T, np.tile(task.y, (n_folds, 1)).T
        dual, coef = formulation.dual(y, weight, UNSHARDED), task.read(start[1])
        beta = formulation.first_beta(dual, weight, (start[0], np.tile(coef, (n_folds, 1)).T))
        own = solver.replace(cache_size=own_share(solver.megabytes) / 2)
        beta, f, steps, status = solve_folds(gram.take(task.rows), size, dual, own, beta)  # type: ignore[arg-type]
        solution = Solution.at(dual, beta, f, steps, status)
        scale, intercept, status = reading_of(formulation, solution)
        has_model = ~is_failure(status)
        decisions = np.where(has_model, scale * f + intercept, np.nan)
        values.ravel()[task.places] = decisions[np.arange(len(f)), fold_of[task.rows]]
        return int(steps.sum()), status.max(where=has_model, initial=Status.CONVERGED)

    jobs = (functools.partial(solve, number) for number in range(training.n_tasks))
    steps, worst = 0, Status.CONVERGED
    for n_done, (more, status) in enumerate(pool.run(jobs, pool.count_threads()), 1):
        steps, worst = steps + more, max(worst, Status(status))
        show(Progress(steps, 0.0, n_folds * n_done, n_folds * training.n_tasks))
    return values, worst
