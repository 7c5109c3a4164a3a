"""What a model is a function of, its two-class, regression or one-class tasks, and its arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._fit import multiclass
from jaxsvm._fit.formulations import Formulation
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.dual import Dual, interleaved
from jaxsvm._qp.solution import Solution
from jaxsvm._qp.status import Status, is_failure
from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    choose,
    first_that_holds,
    largest,
    leading,
    namespace,
    on_host,
    sort_by_group,
    take,
)  # fmt: skip
from jaxsvm._runtime.record import Record
from jaxsvm._runtime.shards import UNSHARDED, Shards
from jaxsvm._solvers.phases import State

Start = tuple[Formulation, Array]  # an earlier fit and its coef


class Training(Record):
    kernel: Kernel
    rows: Rows
    y: Array  # targets; −1 and +1 for two classes; 0 … n_classes − 1 for more
    weight: Array  # 0 removes a row
    formulation: Formulation
    start: Start | None = None
    n_classes: int | None = None  # None unless one-versus-one
    pair_size: int = 0  # the most rows that a pair of classes has, which tracing must know
    is_narrow: bool = False  # whether the results must fit float32's range

    @property
    def n_tasks(self) -> int:
        return self.n_classes * (self.n_classes - 1) // 2 if self.n_classes else 1

    @property
    def beta_shape(self) -> tuple[int, ...]:
        """That of all the tasks' variables together: one line, or the layout of `coef`."""
        n = len(self.y) * self.formulation.copies
        return (self.n_classes - 1, n) if self.n_classes else (n,)


class Task(NamedTuple):
    """One dual's rows. Traced or in a batch, they may be followed by spare ones of no weight."""

    y: Array
    weight: Array
    rows: Array | None = None  # None for all of them
    n_rows: Scalar | None = None  # how many are not spare
    places: Array | None = None  # where its rows' coefficients lie in the flattened `coef`

    def read(self, whole: Array) -> Array:
        """Its part of an array with one value for each coefficient."""
        return (
            whole if self.places is None else leading(take(whole.ravel(), self.places), self.n_rows)
        )

    def variable_places(self, copies: int) -> Array | None:
        if self.places is None or copies == 1:
            return self.places
        return interleaved(self.places * 2, self.places * 2 + 1)


class Tasks:
    """A training's tasks by number. On the host, rows of no weight are left out."""

    def __init__(self, y: Array, weight: Array, n_classes: int | None, pair_size: int = 0) -> None:
        self._y, self._weight, self._n_classes = y, weight, n_classes
        self._pair_size, xp = min(pair_size, len(y)), namespace(y, weight)
        if n_classes:
            labels = xp.where(weight > 0, y, n_classes).astype("int32")
            self._order, self.class_sizes = sort_by_group(labels, n_classes)
            self._offsets = xp.cumsum(self.class_sizes) - self.class_sizes

    def sizes(self) -> Array:
        if not self._n_classes:
            return np.array([np.count_nonzero(self._weight)])
        first, second = multiclass.class_pairs(self._n_classes)
        return self.class_sizes[first] + self.class_sizes[second]

    def among(self, classes: np.ndarray) -> np.ndarray:
        """The numbers of the pairs of some classes, which are in rising order."""
        first, second = (classes[each] for each in np.triu_indices(len(classes), 1))
        return multiclass.pair_numbers(len(self.class_sizes))[second, first]

    def rows_of(self, classes: np.ndarray) -> np.ndarray:
        """Class by class, in the order that the tasks list them."""
        starts, sizes = self._offsets[classes], self.class_sizes[classes]
        shifts = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        return self._order[np.arange(len(shifts)) + shifts]

    def __getitem__(self, number: Scalar) -> Task:
        """On the host, an array of numbers gives a batch, with a column for each."""
        y, weight, xp = self._y, self._weight, namespace(self._y, self._weight)
        if not self._n_classes:
            if xp is jnp or weight.all():
                return Task(y, weight)
            index = np.flatnonzero(weight)
            return Task(y[index], weight[index], index, len(index), index)
        first, second = (
            take(classes, number) for classes in multiclass.class_pairs(self._n_classes)
        )
        counts, offsets = self.class_sizes, self._offsets
        count = counts[first] + counts[second]
        rank = xp.arange(count.max() if xp is np else self._pair_size).reshape(
            -1, *[1] * count.ndim
        )
        is_first = rank < counts[first]
        ranks = rank + xp.where(is_first, offsets[first], offsets[second] - counts[first])
        index = take(self._order, leading(ranks, count))
        places = xp.where(is_first, second - 1, first) * len(y) + index
        return Task(
            xp.where(is_first, 1.0, -1.0), leading(take(weight, index), count), index, count, places
        )


def solution_of(training: Training, whole: Solution, task: Task, number: Scalar) -> Solution:
    """One task's part of the solution of them all."""
    if not training.n_classes:
        places = task.variable_places(training.formulation.copies)
        beta, roles = (x if places is None else x[places] for x in whole[:2])
        return whole._replace(beta=beta, roles=roles)  # type: ignore[arg-type]
    return Solution(*map(task.read, whole[:2]), *jax.tree.map(lambda x: x[number], whole[2:]))  # type: ignore[arg-type]


def conclude(formulation: Formulation, dual: Dual, state: State) -> Solution:
    beta, (f, error, _), survey = state.beta, state.estimate, state.survey
    solution = Solution.at(dual, beta, f, state.steps, state.status)
    if not formulation.flags_outliers:
        return solution
    # Take the lowest threshold at which every row below its upper bound is surely an inlier: the
    # other rows hold at most ν of the weight. At the mean, half of the free rows would be outliers
    # too. The two meet as tol falls, so they have one derivative.
    xp = namespace(beta)
    error = None if error is None else xp.where(error < np.inf, error, 0)  # unknown if cut short
    top = dual.extremes(beta, dual.gradient(f), error).tops[0]
    # A prediction sums in another order, and so rounds differently.
    slack = xp.clip(16 * survey.floor, 0.01 * survey.tolerance, survey.tolerance)
    return solution._replace(thresholds=[largest(solution.thresholds[0], top + slack)])


class Info(Record):
    """How a fit ended: a `Status` value, the KKT gap, the dual objective and the solver's steps."""

    status: Array
    gap: Array
    objective: Array
    n_iter: Array

    @property
    def converged(self) -> Array:
        """Whether the model meets the accuracy contract."""
        return self.status == Status.CONVERGED


class Trained(NamedTuple):
    """A model's arrays. Its floats are NaN if the status is a failure."""

    coef: Array
    intercept: Array
    info: Info


def reading_of(formulation: Formulation, solution: Solution) -> tuple[Scalar, Scalar, Scalar]:
    """The scale and intercept that turn f into decision values, and the status of that model."""
    status, scale = solution.status, np.float64(1)
    if formulation.is_rescaled:
        margin = formulation.margin(solution.thresholds)
        is_noise = (status == Status.PRECISION_LIMIT) & (margin < 10 * solution.gap)
        # A fit that was cut short may not have found its margin yet.
        is_final = ~is_failure(status) & (status != Status.MAX_ITER)
        status = choose((~(margin > 0) | is_noise) & is_final, Status.NO_MARGIN, status)
        scale = 1 / choose(margin > 0, margin, 1.0)
    return scale, scale * sum(solution.thresholds) / len(solution.thresholds), status


def finish(
    training: Training, solution: Solution, shards: Shards = UNSHARDED, rows: Array | None = None
) -> Trained:
    """From the solution of all the tasks, whose scalars have one value for each pair of classes.

    Its vectors may have columns for the given `rows` alone, and then so has `coef`.
    """
    formulation, k, xp = training.formulation, training.n_classes, namespace(solution.beta)
    scale, intercept, status = reading_of(formulation, solution)
    coef = solution.beta if formulation.copies == 1 else solution.beta[0::2] + solution.beta[1::2]
    if formulation.is_rescaled:
        y = training.y if rows is None else training.y[rows]
        labels = xp.clip(y, 0, k - 1).astype("int32") if k else None
        coef = coef * (take(scale[multiclass.pair_numbers(k)], labels).T if k else scale)  # type: ignore[arg-type]
    gap, objective = scale * solution.gap, scale**2 * solution.objective
    if k:
        # A class of no weight loses every pair that it is in.
        has_weight = _classes_with_weight(training, shards)
        is_unopposed = (status == Status.ONE_CLASS) & (has_weight.sum() > 1)
        forfeit = xp.where(has_weight[multiclass.class_pairs(k)[0]], 1.0, -1.0)
        ends = Status.CONVERGED, forfeit, 0.0, 0.0
        status, intercept, gap, objective = choose(
            is_unopposed, ends, (status, intercept, gap, objective)
        )
        status, gap = status.max(), gap.max()
    validity = first_that_holds((is_failure(status), np.nan), otherwise=1.0)
    n_iter = xp.asarray(solution.steps).astype(int)
    info = Info(xp.asarray(status, "int32"), validity * gap, validity * objective, n_iter)
    return Trained(
        coef if on_host(validity) and validity == 1 else validity * coef, validity * intercept, info
    )


def _classes_with_weight(training: Training, shards: Shards) -> Array:
    k, xp = training.n_classes or 2, namespace(training.y, training.weight)
    is_counted = (training.weight > 0) & (training.y >= 0) & (training.y < k)
    labels = xp.where(is_counted, training.y, k).astype("int32")
    return shards.sum(xp.bincount(labels, **{"minlength" if xp is np else "length": k + 1})[:k]) > 0
