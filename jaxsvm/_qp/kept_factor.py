"""Solve a run of free systems on the host from one factor, while the free set changes a little.

Let P solve the system of the set that was factorised. A variable a that has joined it since moves
against a member p of its group, along d = eₐ − eₚ, and one that has left is held by a multiplier.
Each such change borders the system with a column u, which is Hd or eₐ for H = K + ridge·I. That
leaves a small system in the Schur complement C − UᵀPU, with one unknown for each change.
"""

import numpy as np

from jaxsvm._gram.precomputed import gather_block
from jaxsvm._qp.dual import Dual
from jaxsvm._qp.free_system import FreeSystem, by_cholesky
from jaxsvm._runtime import pool

_MOST_CHANGES = 0.3  # of the factor's size


class KeptFactor:
    def __init__(
        self, values: np.ndarray, dual: Dual, free: np.ndarray, ridge: float, memory: np.ndarray
    ) -> None:
        """The factor overwrites `memory`, which has the size of `values`."""
        self._values, self._free, self._places = values, free, np.flatnonzero(free)
        places, self.ridge = self._places, ridge
        members = [member[places] for member in dual.by_group(free, False)]
        square = memory[: len(places) ** 2].reshape(len(places), -1)
        system = FreeSystem(gather_block(values, places, places, square), members)
        self._solve = system.solver(ridge, by_cholesky)
        self._can_grow = all(m.any() for m in members)
        self._partners: np.ndarray = np.broadcast_to(
            dual.spread([places[m.argmax()] for m in members]), len(free)
        )
        self._changed = np.zeros(0, int)  # the variables that have a column
        self._columns = self._solved = np.zeros((0, len(places)))  # Uᵀ and (PU)ᵀ
        self._complement = np.zeros((0, 0))

    def suits(self, free: np.ndarray, ridge: float) -> bool:
        n_changed = len(np.union1d(self._changed, np.flatnonzero(free != self._free)))
        is_near = n_changed < _MOST_CHANGES * len(self._places)
        return ridge == self.ridge and self._can_grow and is_near

    def solve(self, free: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        x, places = np.zeros(len(free)), self._places
        x[places] = self._solve(rhs[places])
        if not len(changed := np.flatnonzero(free != self._free)):
            return x
        from scipy.linalg import lapack

        with pool.outside_python:
            self._add_columns(np.setdiff1d(changed, self._changed))
            used = np.flatnonzero(np.isin(self._changed, changed))
            changed, amounts = self._changed[used], np.zeros(len(self._changed))
            has_joined, partners = free[changed], self._partners[changed]
            small_rhs = (
                has_joined * (rhs[changed] - rhs[partners]) - (self._columns @ x[places])[used]
            )
            amounts[used] = lapack.dgesv(self._complement[np.ix_(used, used)], small_rhs)[2]
            x[places] -= amounts @ self._solved
        moves = has_joined * amounts[used]
        x[changed] += moves
        return free * (x - np.bincount(partners, moves, len(x)))

    def _add_columns(self, new: np.ndarray) -> None:
        if not len(new):
            return
        has_joined, partners, count = ~self._free[new], self._partners[new], np.arange(len(new))
        lines = has_joined[:, None] * (self._values[new] - self._values[partners])
        lines[count, new] += np.where(has_joined, self.ridge, 1)
        lines[count, partners] -= has_joined * self.ridge
        columns, n_old = lines[:, self._places], len(self._changed)
        self._changed = changed = np.concatenate([self._changed, new])
        self._columns = np.concatenate([self._columns, columns])
        self._solved = np.concatenate([self._solved, self._solve(columns.T).T])

        # An entry of C is u·d where the second variable has joined. Its mirror image is the same.
        border = ~self._free[changed] * (lines[:, changed] - lines[:, self._partners[changed]])
        border -= (has_joined[:, None] & self._free[changed]) & (partners[:, None] == changed)
        border -= columns @ self._solved.T
        self._complement = np.block([[self._complement, border[:, :n_old].T], [border]])
