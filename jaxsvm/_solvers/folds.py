"""Solve the folds of one problem in one call, from a single float32 block of all its rows.

As in `batches`, the folds are the columns of one array. A held-out row has a box of zero width, so
its f comes with the solution.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._gram.dense import matmul
from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import Matrix
from jaxsvm._qp.dual import Dual
from jaxsvm._qp.status import NO_FAULT, Status
from jaxsvm._runtime.executors import Array
from jaxsvm._runtime.programs import program
from jaxsvm._runtime.resize import resized
from jaxsvm._solvers import bounds, phases
from jaxsvm._solvers.inner_loop import solve_block
from jaxsvm._solvers.settings import SMO

# Of a block. The inner loop's search needs lengths that have only small prime factors.
SIZES = [64 * k for k in (12, 14, 16, 18, 21, 24, 28, 32, 36, 40)]
_CALLS = 2  # since a ν-SVC's tolerance is known only after the first
_STEPS_PER_ROW = 10  # in a call
_OVERSHOOT = 0.9


class Folds(NamedTuple):
    beta: np.ndarray
    f: np.ndarray  # within tol at every row
    steps: np.ndarray
    status: np.ndarray


def solve_folds(gram: Gram, size: int, dual: Dual, solver: SMO, start: Array) -> Folds:
    """The block has one of the `SIZES`. A fold that it cannot prove is finished alone."""
    folds, is_proven = _from_one_block(gram, size, dual, solver, dual.make_feasible(start))
    for k in np.flatnonzero(~is_proven):
        own, beta = jax.tree.map(lambda x, k=k: x[..., k] if np.ndim(x) else x, (dual, folds.beta))
        first = phases.begin(gram, own, solver, np.nan_to_num(beta, posinf=0, neginf=0), NO_FAULT)
        last = phases.solve(gram, own, solver, first._replace(steps=folds.steps[k]))
        folds.beta[:, k], folds.f[:, k] = last.beta, gram.precise.multiply(last.beta)
        folds.steps[k], folds.status[k] = last.steps, last.status
    return folds


def _from_one_block(
    gram: Any, size: int, dual: Dual, solver: SMO, beta: Array
) -> tuple[Folds, np.ndarray]:
    (n, n_folds), matrix = beta.shape, gram.fast.padded(size)
    by_column = gram.replace(scales=tuple(each[:, None] for each in gram.scales))
    tolerance, steps = np.full(n_folds, solver.tol), np.zeros(n_folds)
    for _ in range(_CALLS):
        lines = jax.tree.map(np.transpose, [dual.p, dual.lower, dual.upper, dual.group, beta])
        max_steps = np.minimum(solver.step_limit(n) - steps, _STEPS_PER_ROW * n)
        scalars = np.column_stack([_OVERSHOOT * tolerance, max_steps])
        result = np.array(_compiled(solver.inner_loop, matrix, resized(lines, size, 1), scalars))
        beta, f, steps = result[0, :, :n].T, result[1, :, :n].T, steps + result[2, :, 0]
        exact = bounds.Estimate(f, np.zeros(()), 0.0)
        estimate = bounds.with_rounding(by_column, dual, exact, beta, np.False_)
        survey = bounds.survey_of(by_column, dual, solver.tol, beta, estimate)
        tolerance = survey.tolerance
        is_exact = estimate.error.max(axis=0) <= tolerance  # type: ignore[union-attr]
        if (survey.is_proven | ~is_exact).all():
            break
    return Folds(beta, f, steps, np.full(n_folds, Status.CONVERGED)), survey.is_proven & is_exact


def _solve(inner_loop: str, matrix: Matrix, lines: list[Any], scalars: Array) -> Array:
    """β, f and the steps, with a line for each fold."""
    values, (p, *box, start) = matrix.dense(), lines

    def of_fold(given: tuple[Array, ...]) -> tuple[Array, Array]:
        g, lower, upper, group, beta, (tolerance, max_steps) = given
        dual = Dual(g, lower, upper, [0.0] * (1 if group is None else 2), group)
        return solve_block(inner_loop, dual, beta, 1.0, tolerance, max_steps, values)

    def f_at(beta: Array) -> Array:
        return matmul(beta.astype(values.dtype), values)

    beta, steps = lax.map(of_fold, (p - f_at(start), *box, start, scalars))
    return jnp.stack([beta, f_at(beta), jnp.broadcast_to(steps[:, None], beta.shape)])


_compiled = program(_solve, 0)
