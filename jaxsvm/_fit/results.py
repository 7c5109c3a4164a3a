"""Gather the solutions of a training's tasks on the host, keeping only their support."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxsvm._fit.prediction import Predictor
from jaxsvm._fit.training import Trained, Training, finish
from jaxsvm._qp.solution import Solution


class Solved(NamedTuple):
    """What the pipeline delivers for one formulation."""

    training: Training
    solution: Solution
    rows: np.ndarray | None  # those that the solution has columns for; None for all
    seconds: float

    def finish(self) -> Trained:
        return finish(self.training, self.solution, rows=self.rows)

    def predictor(self, trained: Trained) -> Predictor:
        training, k = self.training, self.training.n_classes
        rows, y = training.rows, training.y
        if self.rows is not None:
            rows, y = rows.take(self.rows), y[self.rows]
        classes = y.astype(np.int32) if k else None
        return Predictor(training.kernel, rows, trained.coef, trained.intercept, classes, k)


class Collected:
    """A solution of which tasks hand in their parts. Every status starts as `fault`."""

    def __init__(self, training: Training, fault: int) -> None:
        zeros = functools.partial(np.zeros, training.n_tasks)
        self._thresholds = [zeros() for _ in range(training.formulation.n_groups)]
        self._scalars = zeros(), zeros(), zeros(), zeros(np.int32) + fault
        self._shape = training.beta_shape
        self._parts: list[tuple[np.ndarray, ...]] = []  # places in the flat β, values and roles

    def refuse(self, number: int | np.ndarray, fault: int) -> None:
        self._scalars[-1][number] = fault

    def add(
        self,
        number: int | np.ndarray,
        part: Solution,
        places: np.ndarray | None,
        is_kept: np.ndarray,
    ) -> None:
        places = np.flatnonzero(is_kept) if places is None else places[is_kept]
        self._parts.append((places, part.beta[is_kept], part.roles[is_kept]))
        wholes = *self._thresholds, *self._scalars
        for values, value in zip(wholes, (*part.thresholds, *part[3:]), strict=True):
            values[number] = value

    def joined(self, keeps_every_row: bool) -> tuple[Solution, np.ndarray | None]:
        """The solution and `Solved.rows`. With many classes, a column for every row is large."""
        *lines, n = self._shape
        is_kept = np.full(n, keeps_every_row or not lines)
        for places, *_ in self._parts:
            is_kept[places % n] = True
        column, size = np.cumsum(is_kept) - 1, np.count_nonzero(is_kept)
        beta, roles = np.zeros((*lines, size)), np.zeros((*lines, size), np.int8)
        while self._parts:
            places, *values = self._parts.pop()
            places = places if size == n else places // n * size + column[places % n]
            beta.ravel()[places], roles.ravel()[places] = values
        scalars = self._thresholds, *self._scalars
        scalars = scalars if lines else jax.tree.map(lambda x: x[0], scalars)
        return Solution(beta, roles, *scalars), None if size == n else np.flatnonzero(is_kept)
