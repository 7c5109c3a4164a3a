"""Keep the books of many small problems at once, so that each costs the host little but its steps.

Their vectors stand side by side as the columns of one array, and their scalars form a vector. The
rounds are those of `phases`, which reduce along the first axis only.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import Matrix
from jaxsvm._qp.status import NO_FAULT, Status
from jaxsvm._runtime import pool
from jaxsvm._runtime.executors import Array, Scalar, choose
from jaxsvm._runtime.resize import zero_blocks
from jaxsvm._solvers import phases
from jaxsvm._solvers.lanes import Problem
from jaxsvm._solvers.phases import State
from jaxsvm._solvers.settings import Solver

_ROUNDS = 4  # the start, and three for the steps; a problem that needs more is solved alone
_MOST_ALONE = 3  # problems that are checked one by one, rather than from float64 blocks


class _Blocks(Matrix):
    """A matrix for each problem, which may have spare rows and columns."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def __len__(self) -> int:
        return self._values.shape[1]

    @property
    def entry_cost(self) -> float:
        return 0.0

    def with_block[T](self, use: Callable[[Array], T]) -> T:
        return use(self._for_steps)

    @functools.cached_property
    def _for_steps(self) -> np.ndarray:
        """In float32, as is the one loop that a fit has surely compiled."""
        if self._values.dtype == np.float32:
            return self._values
        values = zero_blocks(len(self._values), len(self), "float32")
        values[:] = self._values
        return values

    def multiply(
        self, coef: Array, columns: Array | None = None, wanted: Array | None = None
    ) -> Array:
        if not coef.any():
            return coef * 0
        values, n = self._values, len(coef)
        lines = np.ascontiguousarray(coef.T[:, None], values.dtype)
        with pool.outside_python:
            return np.matmul(lines, values[:, :n, :n])[:, 0].T.astype(float, order="C")


def solve_batch(
    gram: Gram,
    blocks: Callable[[str], np.ndarray],
    batch: Problem,
    solver: Solver,
    solve_alone: Callable[[Problem, Scalar], State],
) -> State:
    """The batch's last state. `blocks` gives the Gram matrices of its problems in a precision."""
    dual, rows = batch.dual, batch.rows
    scales = gram.scales and (gram.scales[0][rows], gram.scales[1][rows])

    def solve_together(own: Gram, start: Array | None, steps: Array) -> tuple[State, np.ndarray]:
        state = phases.begin(own, dual, solver, start, batch.fault)._replace(steps=steps)
        method = phases.PRECISE if own.fast is None else phases.FAST
        for _ in range(_ROUNDS):
            if (is_due := (state.phase == phases.START) | (state.phase == method)).any():
                state = choose(is_due, phases.one_round(own, dual, solver, state), state)
        is_solved = (state.phase == phases.DONE) & (state.status == Status.CONVERGED)
        is_solved &= state.method == method  # else its bounds took float32 blocks for float64
        return state, np.flatnonzero(~is_solved & (batch.fault == NO_FAULT))

    start, steps = batch.start, np.zeros(dual.p.shape[1])
    if scales is not None:  # else no bound could spare the float64 blocks
        fast = _Blocks(blocks("float32"))
        state, unsolved = solve_together(Gram(fast, fast, scales), start, steps)
        start, steps = state.beta, state.steps
    if scales is None or len(unsolved) > _MOST_ALONE:
        precise = Gram(None, _Blocks(blocks("float64")), scales)
        state, unsolved = solve_together(precise, start, steps)
    batch = batch._replace(start=state.beta)
    for k in unsolved:
        own = slice(batch.n_rows[k]), k  # type: ignore[index]
        alone = solve_alone(
            jax.tree.map(lambda x, own=own: x[own[2 - np.ndim(x) :]] if np.ndim(x) else x, batch),
            state.steps[k],
        )
        state.beta[:, k], state.estimate.f[:, k] = 0, 0
        state.beta[own], state.estimate.f[own] = alone.beta, alone.estimate.f
        state.status[k], state.steps[k] = alone.status, alone.steps
    return state
