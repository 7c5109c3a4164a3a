"""The solvers as users choose them: small objects of settings."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm._core.device import current_device, default_memory
from jaxsvm._core.record import Record, is_traced
from jaxsvm._dual import Dual
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import Rows, entry_cost
from jaxsvm._kernels.base import Kernel
from jaxsvm._solvers import gradient, smo
from jaxsvm._solvers.portable import solve_portable
from jaxsvm._solvers.steps import solve_on_cpu
from jaxsvm._solvers.working_set import Move

_INNER_LOOPS = ("auto", "plain", "portable", "fused")


class Solver(Record):
    """The settings that all solvers share, and what the phases of a solve ask of a method."""

    tol: Any = 1e-3
    max_iter: Any = None
    cache_size: int | float | None = None

    def __post_init__(self) -> None:
        for name in ("tol", "max_iter", "cache_size"):
            value = getattr(self, name)
            if (value is None and name != "tol") or is_traced(value):
                continue
            if not (isinstance(value, numbers.Real | Array | np.ndarray) and float(value) > 0):
                raise ValueError(f"{name} must be a positive number; got {value!r}.")
        if isinstance(self.max_iter, numbers.Real):  # a float holds any limit, even without int64
            vars(self)["max_iter"] = float(self.max_iter)

    @property
    def memory(self) -> int:
        """The working-memory budget in MB."""
        return default_memory() if self.cache_size is None else int(min(self.cache_size, 2**40))

    def step_limit(self, n_variables: int) -> Array:
        if self.max_iter is None:
            return jnp.asarray(max(20_000_000, 2000 * n_variables))
        return jnp.minimum(self.max_iter, 2.0**62).astype(int)

    def can_store(self, n_rows: int) -> bool:
        """Whether a float32 Gram matrix fits in the budget, with as much again to build it."""
        return 8 * n_rows**2 <= self.memory * 2**20

    def stores_matrix(self, kernel: Kernel, rows: Rows, n_problems: float) -> bool:
        """Whether to keep the whole float32 Gram matrix, for that many problems of its size."""
        raise NotImplementedError

    def patience(self, n_support: Array) -> Array:
        """The steps that a well-conditioned problem takes, after which Newton's method may help."""
        raise NotImplementedError

    def first_memory(self, dual: Dual) -> Any:
        raise NotImplementedError

    def one_round(
        self, dtype: str, matrix: Matrix, dual: Dual, move: Move, tolerance: Array, max_steps: Array
    ) -> Move:
        raise NotImplementedError


class SMO(Solver):
    """Working-set SMO with second-order selection and shrinking. Its memory is linear in n.

    `tol` is the KKT gap to stop at. `max_iter` bounds the two-variable steps; the default is 2,000
    per variable and at least 20 million. `cache_size` is the working-memory budget in MB.

    `inner_loop` is how a working set is solved: "plain" is the loop for a CPU, "portable" suits any
    GPU, and "fused" is one kernel for an NVIDIA Hopper card or newer. "auto" is "plain" on a CPU
    and "portable" elsewhere. All three run on a CPU.

    >>> SMO(tol=1e-6, inner_loop="fused").tol
    1e-06
    """

    inner_loop: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inner_loop not in _INNER_LOOPS:
            raise ValueError(f"inner_loop must be one of {_INNER_LOOPS}; got {self.inner_loop!r}.")

    def _block_solver(self) -> smo.BlockSolver:
        if self.inner_loop == "fused":
            from jaxsvm._solvers.fused import solve_fused  # Pallas is slow to import

            return solve_fused
        if self.inner_loop == "auto":
            return solve_on_cpu if current_device().is_cpu else solve_portable
        return solve_on_cpu if self.inner_loop == "plain" else solve_portable

    def stores_matrix(self, kernel: Kernel, rows: Rows, n_problems: float) -> bool:
        # A fit computes about as many entries as the matrix has, and storing one costs 1 ns.
        cost = entry_cost(kernel, rows)
        return self.can_store(len(rows)) and n_problems * cost > cost / 2 + 1

    def patience(self, n_support: Array) -> Array:
        return 20 * n_support + 5000

    def first_memory(self, dual: Dual) -> Any:
        return smo.first_memory(dual)

    def one_round(
        self, dtype: str, matrix: Matrix, dual: Dual, move: Move, tolerance: Array, max_steps: Array
    ) -> Move:
        return smo.smo_round(self._block_solver(), dtype, matrix, dual, move, tolerance, max_steps)


class ProjectedGradient(Solver):
    """Accelerated projected gradient: one product with the Gram matrix and one projection a step.

    It stores the matrix if that fits in `cache_size` MB. `tol` is the KKT gap to stop at, and
    `max_iter` bounds the steps.

    >>> ProjectedGradient(max_iter=500).tol
    0.001
    """

    def stores_matrix(self, kernel: Kernel, rows: Rows, n_problems: float) -> bool:
        return self.can_store(len(rows))

    def patience(self, n_support: Array) -> Array:
        return jnp.full_like(n_support, 1000)

    def first_memory(self, dual: Dual) -> Any:
        return gradient.first_momentum(dual)

    def one_round(
        self, dtype: str, matrix: Matrix, dual: Dual, move: Move, tolerance: Array, max_steps: Array
    ) -> Move:
        return gradient.gradient_step(matrix, dual, move)
