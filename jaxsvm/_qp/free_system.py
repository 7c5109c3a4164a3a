"""The linear system of the free variables, which Newton steps and derivatives both solve.

Its solution x is 0 outside the free set, sums to 0 in each group, and makes Kx − rhs constant on
each group's free variables. One of those, the pivot, takes up the sum of the others.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._gram.matrix import Matrix
from jaxsvm._qp.dual import Dual
from jaxsvm._runtime import pool
from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    choose,
    compact,
    diagonal,
    namespace,
    on_host,
    scattered,
    take,
)

Solve = Callable[[Array], Array]
_LARGEST = 4096
_BYTES_PER_ENTRY = 40  # the candidates' matrix, the free part, its reduced form and the factors


def largest_system(megabytes: float) -> int:
    """The most free variables whose matrix and factors fit in the budget."""
    size = int((megabytes * 2**20 / _BYTES_PER_ENTRY) ** 0.5) // 64 * 64
    return min(max(size, 320), _LARGEST)


class FreeSystem(NamedTuple):
    values: Array  # K on a list of variables
    members: list[Array]  # for each group, a mask of its free variables in the list

    @property
    def scale(self) -> Scalar:
        """The size of K's entries."""
        xp = namespace(self.values)
        scale = xp.max(abs(diagonal(self.values)) * sum(self.members))
        return choose(scale > 1e-280, scale, 1.0)

    def solver(self, ridge: Scalar, factorise: Callable[[Array], Solve]) -> Solve:
        """The function from rhs to x, for the matrix K + ridge·I. Each may have columns.

        On the host this uses up `values`.
        """
        xp, places = namespace(self.values), np.arange(len(self.values))
        pivots = [xp.argmax(member) for member in self.members]
        is_pivot = [m & (places == pivot) for m, pivot in zip(self.members, pivots, strict=True)]
        is_unknown = sum(self.members) > sum(is_pivot)
        pivot_of = pivots[0] if len(pivots) == 1 else xp.where(self.members[1], *pivots[::-1])

        # Kᵢⱼ − Kᵢq − Kpⱼ + Kpq, where p and q are the pivots of i and of j.
        lines = [self.values[pivot] + ridge * (places == pivot) for pivot in pivots]
        lines = [line - line[pivot_of] / 2 for line in lines]
        if xp is np:
            from scipy.linalg import blas

            scale, known = self.scale, np.flatnonzero(~is_unknown)
            sides = np.array(self.members, float).T, np.array(lines).T
            reduced = blas.dsyr2k(-1, *sides, 1, self.values.T, lower=True, overwrite_c=True).T
            reduced[places, places] += ridge
            reduced[known], reduced[:, known], reduced[known, known] = 0, 0, scale
        else:
            crossed = lines[0][None]
            if len(lines) == 2:
                crossed = jnp.where(self.members[1][:, None], lines[1], lines[0])
            eye = jnp.eye(len(places))
            reduced = jnp.where(
                is_unknown & is_unknown[:, None],  # type: ignore[index]
                self.values - crossed - crossed.T + ridge * eye,
                self.scale * eye,
            )
        solve_reduced = factorise(reduced)

        def solve(rhs: Array) -> Array:
            x = solve_reduced(xp.where(is_unknown, (rhs - rhs[pivot_of]).T, 0).T).T
            pairs = zip(self.members, is_pivot, strict=True)
            sums = (xp.where(p, xp.where(m, x, 0).sum(-1, keepdims=True), 0) for m, p in pairs)
            return (x - sum(sums)).T

        return solve


def solve_free_system(
    matrix: Matrix,
    dual: Dual,
    free: Array,
    rhs: Array,
    method: Callable[[FreeSystem, Array], Array],
    capacity: int,
    smaller_sizes: tuple[int, ...],
) -> Array:
    """x from `method(system, rhs)` on the free variables alone, which are `capacity` at most.

    Traced, that runs at the smallest size that holds them, and each size is compiled.
    """
    capacity = min(capacity, len(free))
    sizes = [size for size in smaller_sizes if 2 * size <= capacity] + [capacity]
    if sizes == [len(free)] and dual.copies == 1 and not on_host(free):
        return method(FreeSystem(matrix.dense(), dual.by_group(free, False)), rhs)
    places, count = compact(free)
    xp = namespace(places)
    is_used = xp.arange(len(places)) < count
    members = [is_used & take(member, places) for member in dual.by_group(free, False)]

    def at_size(size: int, rhs: Array) -> Array:
        values = matrix.take(places[:size] // dual.copies).dense()
        x = method(FreeSystem(values, [member[:size] for member in members]), rhs[:size])
        return x if xp is np else jnp.pad(x, (0, len(places) - size))

    if xp is np:
        x = at_size(count, take(rhs, places)) if count else np.zeros(0)
    else:
        branches = [functools.partial(at_size, size) for size in sizes]
        x = lax.switch(
            sum(jnp.int32(count > size) for size in sizes[:-1]), branches, take(rhs, places)
        )
    return scattered(x, places, count, len(free))


def by_cholesky(matrix: Array) -> Solve:
    """Its solutions are NaN unless the matrix is positive definite. It reads the upper half."""
    # The transpose is the same matrix, in the layout that LAPACK takes without a copy.
    if not on_host(matrix):
        factor = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        return functools.partial(jax.scipy.linalg.cho_solve, (factor, True))
    from scipy.linalg import blas, lapack

    with pool.one_blas_thread, pool.outside_python:
        factor, has_failed = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)

    def solve(rhs: Array) -> Array:
        if has_failed:
            return rhs * np.nan
        if rhs.ndim == 2:
            return lapack.dpotrs(factor, rhs, lower=True)[0]
        # For one vector, LAPACK would spend most of its time repacking the factor.
        return blas.dtrsv(factor, blas.dtrsv(factor, rhs, lower=True), lower=True, trans=1)

    return solve


def by_lu(matrix: Array) -> Solve:
    """For any symmetric matrix. The host reads the upper half, and tries Cholesky's way first."""
    if not on_host(matrix):
        return functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix.T))
    from scipy.linalg import lapack

    if np.isfinite((solve := by_cholesky(matrix.copy()))(np.ones(len(matrix)))).all():
        return solve
    with pool.one_blas_thread, pool.outside_python:
        *factors, _ = lapack.dgetrf(np.triu(matrix) + np.triu(matrix, 1).T, overwrite_a=True)
    return lambda rhs: lapack.dgetrs(*factors, rhs)[0]
