"""Held-out decision values of a fitted classifier, and the sigmoids that they give."""

from collections.abc import Callable

import numpy as np

from jaxsvm._fit import pair_folds
from jaxsvm._fit.multiclass import pair_numbers
from jaxsvm._fit.pipeline import Failure, Group, Path, Progress, solve_groups
from jaxsvm._fit.prediction import Predictor
from jaxsvm._fit.results import Solved
from jaxsvm._fit.training import Training
from jaxsvm._qp.status import Status, is_failure
from jaxsvm._runtime import pool
from jaxsvm._runtime.executors import scattered
from jaxsvm._runtime.shards import RowSharding
from jaxsvm._sklearn.probabilities import fit_sigmoids
from jaxsvm._solvers.settings import Solver

N_FOLDS = 5


def deal(labels: np.ndarray, n_folds: int, random: np.random.RandomState) -> np.ndarray:
    """Each row's fold. The rows are shuffled, and each class is dealt evenly."""
    order = random.permutation(len(labels))
    return np.argsort(order[np.argsort(labels[order], kind="stable")]) % n_folds


def calibrate(
    whole: Solved,
    coef: np.ndarray,
    sample_weight: np.ndarray,
    solver: Solver,
    random: np.random.RandomState,
    sharding: RowSharding,
    show: Callable[[Progress], None],
) -> tuple[np.ndarray, Status]:
    """Each pair's A and B, and how the folds' fits ended. They start from `coef`.

    Class weights shape the folds' models, but not the sigmoids, which estimate real frequencies.
    """
    training = whole.training
    k, labels = training.n_classes or 2, training.y.clip(0).astype(np.int32)
    used = np.flatnonzero(training.weight)
    fold_of = np.full(len(labels), -1)
    fold_of[used] = deal(labels[used], N_FOLDS, random)
    can_leave = np.bincount(labels[used], minlength=k)[labels] > 1  # a class's only row must stay
    values = np.full((k - 1, len(labels)), np.nan)

    def deliver(rows: np.ndarray, solved: Solved) -> Status:
        trained = solved.finish()
        if is_failure(status := Status(trained.info.status)):
            return Status.CONVERGED  # as where ν leaves a fold no margin; the others serve
        values[:, rows] = _own_values(
            solved.predictor(trained), solved.training, rows, solver.megabytes
        )
        return status

    # The folds' bounds are about a quarter higher, and what was on a bound should start there.
    if whole.rows is not None:
        coef = scattered(coef.T, whole.rows, len(whole.rows), len(labels)).T.copy()
    start, paths = (training.formulation, 1.26 * coef), []
    for number in np.unique(fold_of[used]):
        is_held_out = fold_of == number
        weight = np.where(is_held_out & can_leave, 0, training.weight)
        # Each class keeps its total, so ν stays feasible and no model leans against its test rows.
        totals, kept = (np.bincount(labels, each, k) for each in (training.weight, weight))
        factor = (totals / np.where(kept > 0, kept, 1))[labels]
        tags = [np.flatnonzero(is_held_out)]
        paths.append(Path(weight * factor, [training.formulation], tags, deliver, start))

    counted = sample_weight * (training.weight > 0)
    if not sharding.axes and (gram := pair_folds.shared_gram(training, solver)):
        weights = np.array([path.weight for path in paths])
        folds = weights, fold_of, start
        values, worst = pair_folds.held_out_values(training, gram, *folds, solver, show)
        return fit_sigmoids(values, labels, counted), worst
    group, worst = Group(training.replace(start=None), solver, paths), Status.CONVERGED
    n_threads = 1 if sharding.axes else pool.count_threads()
    for result in solve_groups([group], n_threads, None, sharding, show):
        if isinstance(result, Failure):
            raise result.error
        worst = max(worst, result)
    return fit_sigmoids(values, labels, counted), worst


def _own_values(
    predictor: Predictor, fold: Training, rows: np.ndarray, megabytes: float
) -> np.ndarray:
    """(classes − 1, rows): each row's values in its own class's pairs, in LIBSVM's signs."""
    if not (k := fold.n_classes):
        return -predictor.in_parts(predictor.values, fold.rows.take(rows), megabytes)[None]
    # A row has a value for every pair, so only a few rows' are held at a time.
    size = int(np.clip(megabytes * 2**14 / k**2, 1, 4096))
    parts: list[np.ndarray] = []
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        every = predictor.in_parts(predictor.values, fold.rows.take(part), megabytes)
        parts.append(np.take_along_axis(every, pair_numbers(k)[fold.y[part].astype(int)], axis=1))
    return np.concatenate(parts).T
