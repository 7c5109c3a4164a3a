"""Solve once for rows that repeat, as they often do in categorical data."""

from typing import NamedTuple

import numpy as np

from jaxsvm._fit.training import Task
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.dual import Dual, interleaved
from jaxsvm._solvers.phases import State

_FEWEST_ROWS = 2048  # smaller fits take milliseconds
_LEAST_SAVING = 0.03  # of the rows
_ELEMENTS_PER_COMPARISON = 2**17


def find_copies(rows: Rows, y: np.ndarray) -> np.ndarray | None:
    """For each row, one that stands for all with its features and target. None if few repeat."""
    n, width = rows.shape
    if n < _FEWEST_ROWS or rows.per_row is not rows.entries:  # only a dense table is searched
        return None
    X, direction = rows.entries, np.random.default_rng(0).normal(size=width + 1)
    keys = X @ direction[1:] + direction[0] * y
    # BLAS may round equal rows differently, by their place in the matrix.
    keys = keys.view(np.int64) >> 16
    order = np.argsort(keys)
    is_new = np.diff(keys[order], prepend=keys[order[0]] - 1) != 0
    if is_new.sum() > (1 - _LEAST_SAVING) * n:
        return None
    original = np.empty(n, int)
    original[order] = order[is_new][np.cumsum(is_new) - 1]
    copies = np.flatnonzero(original != np.arange(n))
    for part in np.array_split(copies, len(copies) * width // _ELEMENTS_PER_COMPARISON + 1):
        differs = (X[part] != X[original[part]]).any(axis=1) | (y[part] != y[original[part]])
        original[part[differs]] = part[differs]
    return original


class Merged(NamedTuple):
    """A task in which each set of copies acts as one row of their total weight."""

    task: Task
    owner: np.ndarray  # for each row of the full task, its row of this one
    before: np.ndarray  # and the weight of the copies that precede it

    @classmethod
    def of(cls, full: Task, original: np.ndarray | None) -> "Merged | None":
        weight = full.weight
        # A running sum would lose the smallest of very unequal weights.
        if original is None or not len(weight) or weight.sum() > 1e7 * weight.min():
            return None
        index = np.arange(len(weight)) if full.rows is None else full.rows
        order = np.argsort(original[index] * len(index) + np.arange(len(index)))
        is_first = np.diff(original[index[order]], prepend=-1) != 0
        firsts, sets = order[is_first], np.cumsum(is_first) - 1
        owner, before = np.empty_like(order), np.empty_like(weight)
        passed = np.cumsum(weight[order]) - weight[order]
        owner[order], before[order] = sets, passed - passed[is_first][sets]
        return cls(Task(full.y[firsts], np.bincount(owner, weight), index[firsts]), owner, before)

    def coef(self, full_coef: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner, full_coef)

    def shared_out(self, state: State, dual: Dual, full: Dual, weight: np.ndarray) -> State:
        """The full task's state. One copy after another is filled, for the fewest supports."""
        owner = self.owner if dual.copies == 1 else interleaved(2 * self.owner, 2 * self.owner + 1)
        beta, bound = state.beta[owner], full.upper + full.lower  # one of the two is 0
        before = full.per_variable(self.before / weight)
        share = np.clip(abs(beta) - np.where(before > 0, before * abs(bound), 0), 0, abs(bound))
        # Rounding in the running sum must not take a copy off its bound.
        beta = np.where(beta == (dual.upper + dual.lower)[owner], bound, np.sign(beta) * share)
        f, error, drift = state.estimate
        error = None if error is None else error[self.owner]
        return state._replace(beta=beta, estimate=type(state.estimate)(f[self.owner], error, drift))
