"""Solve once for rows that repeat, as they often do in categorical data."""

from typing import Any, NamedTuple

import numpy as np

_FEWEST_ROWS = 4096  # smaller fits take milliseconds
_ROWS_PER_COMPARISON = 1024


class Copies(NamedTuple):
    """Rows with the same features and target act as one row of their total weight."""

    first: np.ndarray  # per row, the earliest row that equals it
    weight: np.ndarray

    @classmethod
    def worth_merging(cls, X: Any, y: np.ndarray, weight: np.ndarray) -> "Copies | None":
        """The copies in a dense table, if merging them drops at least a quarter of it."""
        if not isinstance(X, np.ndarray) or len(X) < _FEWEST_ROWS:
            return None
        if weight.sum() > 1e7 * weight[weight > 0].min():  # a running sum would lose the smallest
            return None
        direction = np.random.default_rng(0).normal(size=X.shape[1] + 1)
        keys = np.einsum("ij,j->i", X, direction[1:]) + direction[0] * y
        if 4 * len(np.unique(keys)) > 3 * len(X):
            return None
        _, earliest, group = np.unique(keys, return_index=True, return_inverse=True)
        first = earliest[group]
        later = np.flatnonzero(first != np.arange(len(X)))
        for rows in np.array_split(later, len(later) // _ROWS_PER_COMPARISON + 1):
            differs = (X[rows] != X[first[rows]]).any(axis=1) | (y[rows] != y[first[rows]])
            first[rows[differs]] = rows[differs]
        return cls(first, weight)

    def merged(self, values: np.ndarray) -> np.ndarray:
        """Sum values, along their last axis, onto each row's first copy."""
        sums = [np.bincount(self.first, line, len(self.first)) for line in np.atleast_2d(values)]
        return np.reshape(sums, values.shape)

    def shared_out(self, coef: np.ndarray, C: float) -> np.ndarray:
        """Undo `merged` by filling one copy after another to C·weight, for the fewest supports."""
        order = np.argsort(self.first, kind="stable")
        passed = np.empty(len(order))
        passed[order] = np.cumsum(self.weight[order]) - self.weight[order]
        before, total = passed - passed[self.first], coef[:, self.first]
        C = min(C, np.finfo(float).max ** 0.5)
        share = np.clip(np.abs(total) - C * before, 0, C * self.weight)
        # Rounding in the running sum must not take a copy off its bound.
        is_bounded = np.abs(total) >= C * self.merged(self.weight)[self.first]
        return np.sign(total) * np.where(is_bounded, C * self.weight, share)
