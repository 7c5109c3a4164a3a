"""The solvers as users choose them: small objects of settings."""

import numbers
from typing import Any, ClassVar

from jaxsvm._qp.dual import Dual
from jaxsvm._runtime.device import default_megabytes
from jaxsvm._runtime.executors import Array, Scalar
from jaxsvm._runtime.record import Record, is_traced
from jaxsvm._solvers import gradient, smo
from jaxsvm._solvers.inner_loop import INNER_LOOPS, compile_ahead
from jaxsvm._solvers.working_set import Goal, Move, Part


class Solver(Record):
    """The settings that all solvers share, and what the phases of a solve ask of a method."""

    tol: Scalar = 1e-3
    max_iter: Scalar | None = None
    cache_size: int | float | None = None

    takes_batches: ClassVar[bool] = False  # whether its rounds suit `batches`

    def __post_init__(self) -> None:
        for name in ("tol", "max_iter", "cache_size"):
            value = getattr(self, name)
            if (value is None and name != "tol") or is_traced(value):
                continue
            if not (isinstance(value, numbers.Real | Array) and float(value) > 0):
                raise ValueError(f"{name} must be a positive number; got {value!r}.")
        if isinstance(self.max_iter, numbers.Real):  # a float holds any limit, even without int64
            vars(self)["max_iter"] = float(self.max_iter)

    @property
    def megabytes(self) -> float:
        """The working-memory budget."""
        return default_megabytes() if self.cache_size is None else min(self.cache_size, 2**40)

    def step_limit(self, n_variables: int) -> Scalar:
        return max(2e7, 2e3 * n_variables) if self.max_iter is None else self.max_iter

    def compile_ahead(self, n_stored: int = 1) -> None:
        """Start to compile what the host will need, given the rows that a problem will store."""

    def wants_matrix(self, entry_cost: float, n_problems: float) -> bool:
        """Whether the whole float32 Gram matrix is worth storing for that many fits of its size."""
        raise NotImplementedError

    def patience(self, n_support: Scalar) -> Scalar:
        """The steps that a well-conditioned problem takes, after which Newton's method may help."""
        raise NotImplementedError

    def first_carry(self, dual: Dual) -> Any:
        """What the first round gets in place of the last one's `Move.carry`."""
        raise NotImplementedError

    def one_round(self, whole: Part, goal: Goal, carry: Any) -> Move:
        """Raise the objective, by a bounded amount of work. Given no steps, leave β as it is."""
        raise NotImplementedError


class SMO(Solver):
    """Working-set SMO with second-order selection and shrinking. Its memory is linear in n.

    `tol` is the KKT gap to stop at. `max_iter` bounds the two-variable steps; the default is 2,000
    per variable and at least 20 million. `cache_size` is the working-memory budget in MB.

    `inner_loop` is how a working set is solved: "plain" is the loop for a CPU, "portable" suits any
    GPU, and "fused" is one kernel for an NVIDIA Hopper card or newer. "auto" is "plain" on a CPU,
    "fused" on one such card and "portable" elsewhere. All three run on a CPU.

    >>> SMO(tol=1e-6, inner_loop="fused").tol
    1e-06
    """

    inner_loop: str = "auto"
    takes_batches = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inner_loop not in INNER_LOOPS:
            raise ValueError(f"inner_loop must be one of {INNER_LOOPS}; got {self.inner_loop!r}.")

    def compile_ahead(self, n_stored: int = 1) -> None:
        compile_ahead(self.inner_loop, n_stored)

    def wants_matrix(self, entry_cost: float, n_problems: float) -> bool:
        # A fit computes about as many entries as the matrix has, and storing one costs 1 ns.
        return n_problems * (entry_cost - 0.2) > entry_cost / 2 + 1

    def patience(self, n_support: Scalar) -> Scalar:
        return 20 * n_support + 5000

    def first_carry(self, dual: Dual) -> Any:
        return smo.first_active_set(dual)

    def one_round(self, whole: Part, goal: Goal, carry: Any) -> Move:
        return smo.smo_round(self.inner_loop, whole, goal, carry)


class ProjectedGradient(Solver):
    """Accelerated projected gradient: one product with the Gram matrix and one projection a step.

    It stores the matrix if that fits in `cache_size` MB. `tol` is the KKT gap to stop at, and
    `max_iter` bounds the steps.

    >>> ProjectedGradient(max_iter=500).tol
    0.001
    """

    def wants_matrix(self, entry_cost: float, n_problems: float) -> bool:
        return True

    def patience(self, n_support: Scalar) -> Scalar:
        return 1000

    def first_carry(self, dual: Dual) -> Any:
        return gradient.first_momentum(dual)

    def one_round(self, whole: Part, goal: Goal, carry: Any) -> Move:
        return gradient.gradient_round(whole, goal, carry)
