"""Keep the books of many small problems at once, so that each costs the host little but its steps.

Their vectors stand side by side as the columns of one array, and their scalars form a vector. The
rounds are those of `phases`, which reduce along the first axis only.
"""

from collections.abc import Callable

import jax
import numpy as np

from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import Matrix
from jaxsvm._qp.status import NO_FAULT, Status
from jaxsvm._runtime.executors import Array, choose
from jaxsvm._solvers import phases
from jaxsvm._solvers.lanes import Problem
from jaxsvm._solvers.phases import State
from jaxsvm._solvers.settings import Solver

_ROUNDS = 4  # the start, and three for the steps; a problem that needs more is solved alone


class _Blocks(Matrix):
    """A float64 matrix for each problem."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def __len__(self) -> int:
        return self._values.shape[1]

    @property
    def entry_cost(self) -> float:
        return 0.0

    def dense(self) -> Array:
        return self._values

    def multiply(
        self, coef: Array, columns: Array | None = None, wanted: Array | None = None
    ) -> Array:
        return np.matmul(coef.T[:, None], self._values)[:, 0].T if coef.any() else coef * 0


def solve_batch(
    gram: Gram,
    blocks: np.ndarray,
    batch: Problem,
    solver: Solver,
    solve_alone: Callable[[Problem], State],
) -> State:
    """The batch's last state. `blocks` are the Gram matrices of its problems."""
    dual, rows = batch.dual, batch.rows
    gram = Gram(None, _Blocks(blocks), gram.scales and (gram.scales[0][rows], gram.scales[1][rows]))
    state = phases.begin(gram, dual, solver, batch.start, batch.fault)
    for _ in range(_ROUNDS):
        if (is_due := (state.phase == phases.START) | (state.phase == phases.PRECISE)).any():
            state = choose(is_due, phases.one_round(gram, dual, solver, state), state)
    is_solved = (state.phase == phases.DONE) & (state.status == Status.CONVERGED)
    for k in np.flatnonzero(~is_solved & (batch.fault == NO_FAULT)):
        own = slice(batch.n_rows[k]), k  # type: ignore[index]
        alone = solve_alone(
            jax.tree.map(lambda x, own=own: x[own[2 - np.ndim(x) :]] if np.ndim(x) else x, batch)
        )
        state.beta[:, k], state.estimate.f[:, k] = 0, 0
        state.beta[own], state.estimate.f[own] = alone.beta, alone.estimate.f
        state.status[k], state.steps[k] = alone.status, alone.steps
    return state
