"""A cross-validation loss and its gradient for concrete data, with next to nothing to compile.

The folds go through the pipeline, and the derivative rule runs backwards on the host, on their
support vectors alone. What is left for the kernel is the gradient of a few sums uᵀKv. All the folds
share one pass over the tiles for that, which is the only place where JAX differentiates the kernel.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsvm._fit import faults, pipeline, tuning
from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.results import Solved
from jaxsvm._fit.training import Start, Task, Tasks, Trained, Training, finish, solution_of
from jaxsvm._gram import forms
from jaxsvm._gram.dense import matmul
from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.precomputed import PrecomputedRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.derivative import pull_back
from jaxsvm._qp.dual import Dual
from jaxsvm._qp.free_system import largest_system
from jaxsvm._qp.solution import Solution
from jaxsvm._qp.status import Status
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import current_device, own_share
from jaxsvm._runtime.executors import Array
from jaxsvm._runtime.pool import Devices
from jaxsvm._runtime.programs import program
from jaxsvm._runtime.resize import resized
from jaxsvm._runtime.shards import UNSHARDED
from jaxsvm._solvers.settings import Solver

Slopes = dict[str, Any]  # by the names of `tuning.named_floats`
_TILE_ROWS = 256
_TERMS_PER_PASS = 8
_FEW_ROWS = 2500
_PASSES_OF_FOLD = 4  # over its support vectors' columns, to fit, predict and differentiate


class _Term(NamedTuple):
    """Σ left[i]·K(i, j)·right[j], with the rows that each side's values belong to."""

    left_rows: np.ndarray
    left: np.ndarray
    right_rows: np.ndarray
    right: np.ndarray


class _OfFold(NamedTuple):
    number: int
    loss: float
    slopes: list[Slopes]  # by the formulation's parameters, from each task
    terms: list[_Term]
    start: Start


def loss_and_slopes(
    training: Training,
    solver: Solver,
    folds: list[tuning.Fold],
    loss: tuning.Loss | None,
    names: Sequence[str],
    starts: Sequence[Start | None],
    n_threads: int,
    devices: Devices,
) -> tuple[float, Slopes, list[Start]]:
    """The loss, its slopes by the parameters in `names`, and where each fold's next fit starts.

    A fit that fails or does not converge raises `ValueError`.
    """
    kernel, rows = training.kernel, training.rows
    if fault := faults.of_kernel_on_rows(kernel, rows):
        raise ValueError(faults.describe(Status(fault), training))
    of_kernel = tuple(name for name in names if name not in vars(training.formulation))
    is_first = of_kernel and not any(starts) and n_threads > 1
    ahead = pool.start(lambda: _compile_slopes(kernel, rows, of_kernel)) if is_first else None
    shared = _stored_if_it_pays(training, solver, starts)
    matrix = _matrix_of(shared)

    def deliver(number: int, solved: Solved) -> _OfFold:
        own, solution = solved.training, solved.solution
        trained = finish(own, solution)
        if (status := Status(trained.info.status)) != Status.CONVERGED:
            raise ValueError(faults.describe(status, own.replace(kernel=kernel, rows=rows)))
        capacity = largest_system(own_share(solver.megabytes))
        found = _of_fold(matrix, own, solution, trained, folds[number], loss, capacity)
        return _OfFold(number, *found, (own.formulation, trained.coef))

    paths = [
        pipeline.Path(fold.train_weight, [training.formulation], [k], deliver, start, True)  # type: ignore[arg-type]
        for k, (fold, start) in enumerate(zip(folds, starts, strict=True))
    ]
    if shared is not training:
        solver = solver.replace(cache_size=solver.megabytes - shared.rows.entries.nbytes / 2**20)
    groups = [pipeline.Group(shared, solver, paths)]
    results = list(pipeline.solve_groups(groups, n_threads, devices))
    for result in results:
        if isinstance(result, pipeline.Failure):
            raise result.error
    _, losses, of_tasks, of_terms, ends = zip(*sorted(results, key=lambda r: r.number), strict=True)
    slopes, terms = list(itertools.chain(*of_tasks)), list(itertools.chain(*of_terms))
    if ahead:
        ahead.exception()  # which waits; the call below would raise it again
    if of_kernel:
        for k in range(0, len(terms), _TERMS_PER_PASS):
            part = terms[k : k + _TERMS_PER_PASS]
            slopes += _kernel_slopes(kernel, rows, of_kernel, part, n_threads)
    totals = {name: sum(np.asarray(part.get(name, 0.0)) for part in slopes) for name in names}
    return sum(losses), totals, list(ends)


def _matrix_of(training: Training) -> Matrix:
    return Gram.create(training.kernel, training.rows, training.weight > 0, False).precise


def _stored_if_it_pays(
    training: Training, solver: Solver, starts: Sequence[Start | None]
) -> Training:
    """The same problem on its float64 matrix, if the folds would each compute much of that."""
    n = len(training.y)
    n_columns = _PASSES_OF_FOLD * sum(np.count_nonzero(start[1]) for start in starts if start)
    # Before the first fits the support is unknown, and a small matrix saves compiling products.
    pays = n_columns > n if any(starts) else n <= _FEW_ROWS
    fits = 8 * n * n <= solver.megabytes * 2**20 / 4 and current_device().is_cpu
    if training.kernel.is_precomputed or not (pays and fits):
        return training
    values = _matrix_of(training).dense()
    if not np.isfinite(values.sum()):  # the fits say why, unless those rows have no weight
        return training
    return training.replace(kernel=Precomputed(), rows=PrecomputedRows(values, np.arange(n), n))


def _of_fold(
    matrix: Matrix,
    training: Training,
    solution: Solution,
    trained: Trained,
    fold: tuning.Fold,
    loss: tuning.Loss | None,
    capacity: int,
) -> tuple[float, list[Slopes], list[_Term]]:
    formulation, n = training.formulation, len(training.y)
    every = Tasks(training.y, training.weight, training.n_classes)
    tasks = [every[number] for number in range(training.n_tasks)]
    held_out: Any = np.bincount(fold.rows, minlength=n) > 0

    def rows_of(task: Task) -> np.ndarray:
        return np.arange(n) if task.rows is None else task.rows

    sums = [matrix.multiply(t.read(trained.coef), rows_of(t), held_out)[fold.rows] for t in tasks]
    values = np.stack(sums, axis=1) + trained.intercept
    value, of_values = tuning.loss_with_slope(
        loss, values if training.n_classes else values[:, 0], fold, formulation, training.n_classes
    )
    if not (np.isfinite(value) and np.isfinite(of_values).all()):
        raise ValueError("The loss or its gradient is not finite. Check the loss function.")

    slopes, terms = [], []
    for number, task in enumerate(tasks):
        own, rows = solution_of(training, solution, task, number), rows_of(task)
        if own.status == Status.ONE_CLASS:  # a pair that is won by default
            continue
        dual = formulation.dual(task.y, task.weight, UNSHARDED)
        coef = dual.per_row(own.beta)
        # A value is (Kβ + the thresholds' mean) / margin, and the margin is affine in them.
        of_sums = of_values.reshape(values.shape)[:, number] / formulation.margin(own.thresholds)
        units: Any = np.eye(formulation.n_groups)
        rates = formulation.margin(units) - formulation.margin(units * 0)
        of_thresholds = of_sums.sum() / len(units) - of_sums @ values[:, number] * rates
        of_thresholds = list(np.broadcast_to(of_thresholds, len(units)))
        is_support: Any = np.bincount(rows, dual.per_row(own.beta != 0), n) > 0
        of_beta = dual.per_variable(matrix.multiply(of_sums, fold.rows, is_support)[rows])
        of_dual = pull_back(matrix.take(rows), dual, own, of_beta, of_thresholds, capacity)
        slopes.append(_formulation_slopes(formulation, task, of_dual))
        left = np.concatenate([of_sums, -dual.per_row(of_dual.p)])
        left_rows = np.concatenate([fold.rows, rows])
        terms.append(_Term(left_rows[left != 0], left[left != 0], rows[coef != 0], coef[coef != 0]))
    return float(value), slopes, terms


def _formulation_slopes(formulation: Formulation, task: Task, of_dual: Dual) -> Slopes:
    """A dual is affine in each of C, ε and ν, so its change from 0 to 1 is its derivative."""

    def weighed(name: str, value: float) -> float:
        dual = formulation.replace(**{name: np.float64(value)}).dual(task.y, task.weight, UNSHARDED)
        pairs = ((getattr(of_dual, k), getattr(dual, k)) for k in ("p", "lower", "upper", "totals"))
        # A bound that no variable touches may be infinite.
        return sum(np.dot(a, np.where(np.isfinite(b), b, 0)) for a, b in pairs)

    return {name: weighed(name, 1) - weighed(name, 0) for name in vars(formulation)}


def _compile_slopes(kernel: Kernel, rows: Rows, names: tuple[str, ...]) -> None:
    first, one = np.zeros(1, int), np.ones(1)
    _kernel_slopes(kernel, rows, names, [_Term(first, one, first, one)], 1)


def _kernel_slopes(
    kernel: Kernel, rows: Rows, names: tuple[str, ...], terms: list[_Term], n_threads: int
) -> list[Slopes]:
    """The gradient of the terms' sum, in parts. K is symmetric, so a tile stands for its mirror."""
    left, right = np.zeros((2, len(rows), _TERMS_PER_PASS))
    for k, term in enumerate(terms):
        np.add.at(left[:, k], term.left_rows, term.left)
        right[term.right_rows, k] = term.right
    # Support vectors go first, since two other rows make no term together.
    is_support = right.any(axis=1)
    order = np.concatenate([*map(np.flatnonzero, (is_support, left.any(axis=1) & ~is_support))])
    if not is_support.any():
        return []
    used = rows.take(order)
    centre = forms.centre_of(used, np.arange(len(used)), len(used))
    is_direct = forms.in_safe_form(kernel, used, used, centre, lambda form, *_: form is not kernel)
    tiles = [
        (rows.take(np.resize(part, _TILE_ROWS)), *resized((left[part], right[part]), _TILE_ROWS))
        for part in np.split(order, range(_TILE_ROWS, len(order), _TILE_ROWS))
    ]

    def of_line(i: int) -> Slopes:
        own = functools.partial(_tile_slopes, names, is_direct, kernel, centre, tiles[i])
        parts = [own(tile, 0.5 if tile is tiles[i] else 1.0) for tile in tiles[i:]]
        return {name: sum(np.asarray(part[name]) for part in parts) for name in names}

    return pool.map_in_order(of_line, range(-(-is_support.sum() // _TILE_ROWS)), n_threads)


@functools.partial(program, static_argnums=(0, 1))
def _tile_slopes(
    names: tuple[str, ...],
    is_direct: bool,
    kernel: Kernel,
    centre: Array,
    first: tuple[Rows, Array, Array],
    second: tuple[Rows, Array, Array],
    share: float,
) -> Slopes:
    """Each side is some rows with their left and right values."""
    weights = matmul(first[1], second[2].T) + matmul(first[2], second[1].T)

    def block(values: Slopes) -> Array:
        own, sides = tuning.with_floats({"kernel": kernel}, values)["kernel"], (first[0], second[0])
        if is_direct:
            return own.direct_block(*sides)
        return own.block(*(own.prepare(rows, centre, "float64") for rows in sides))

    values = tuning.named_floats({"kernel": kernel})
    return jax.vjp(block, {name: values[name] for name in names})[1](weights * share)[0]
