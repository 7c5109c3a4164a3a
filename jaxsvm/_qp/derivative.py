"""The derivative of a dual's solution, from its optimality conditions.

Bounded variables move with their bounds. The free ones keep g equal to their group's threshold and
each group's sum fixed, which is one linear system, whatever the number of parameters. The rule is
made of differentiable parts, so it gives higher derivatives too. Its system is symmetric, so the
same parts take cotangents back, which is how the host runs it with nothing to compile.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxsvm._gram import forms, leaves
from jaxsvm._gram.dense import matmul
from jaxsvm._gram.expansion import Expansion
from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import Matrix, Stored
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.dual import Dual, PerGroup
from jaxsvm._qp.free_system import FreeSystem, Solve, by_lu, solve_free_system
from jaxsvm._qp.solution import CAN_FALL, CAN_RISE, SETS_THRESHOLD, Solution
from jaxsvm._qp.status import Status
from jaxsvm._runtime.executors import Array, Scalar, branch, compact, loop, namespace, stand_ins

_RIDGE = 1e-12  # of the kernel's scale: eigenvalues well below it count as zero
_SIZES = 384, 768, 1536  # of the free system, each of which is compiled
_STORED_ROWS = 640  # up to here K is built whole, which takes the least to compile
_NULL_PASSES = 10
_MOST_PRODUCTS = 5000


def with_derivative(
    kernel: Kernel, rows: Rows, dual: Dual, solution: Solution, is_fixed: Scalar, capacity: int
) -> Solution:
    """The same solution, as a differentiable function of the kernel, the rows and the dual.

    Its derivative is 0 if it `is_fixed`, and else NaN unless it converged.
    """
    beta, thresholds, objective = _optimum(capacity, (kernel, rows, dual), solution, is_fixed)
    return solution._replace(beta=beta, thresholds=thresholds, objective=objective)


def bytes_of_derivative(rows: Rows, n_variables: int) -> float:
    """What each of several side by side holds. Large ones branch by size, so they take turns."""
    if n_variables > _STORED_ROWS:
        return float("inf")
    return 128 * n_variables**2 + forms.bytes_of_block(len(rows), rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(capacity: int, parameters: Any, solution: Solution, is_fixed: Scalar) -> Any:
    return solution.beta, list(solution.thresholds), solution.objective


class _Products:
    """Differentiable products with K, between the variables that two masks select."""

    def __init__(self, kernel: Kernel, rows: Rows, dual: Dual, is_live: Array) -> None:
        self._dual, self._kernel, self._rows, self._values = dual, kernel, rows, None
        if len(rows) <= _STORED_ROWS:
            # A row outside the problem may overflow the kernel, so a live one stands in for it.
            rows = rows.take(stand_ins(is_live))
            centre = forms.centre_of(rows, jnp.arange(len(rows)), len(rows))
            block = functools.partial(leaves.block, dtype="float64")
            self._values = forms.in_safe_form(kernel, rows, rows, centre, block)

    def __call__(self, x: Array, among: Array, wanted: Array) -> Array:
        dual = self._dual
        coef = dual.per_row(jnp.where(among, x, 0))
        if self._values is not None:
            return dual.per_variable(matmul(self._values, coef))
        expansion = Expansion(self._kernel, self._rows, coef, dual.per_row(among))
        return dual.per_variable(expansion.at(self._rows, dual.per_row(wanted)))

    def matrix(self, used: Array) -> Matrix:
        if self._values is not None:
            return Stored(self._values)
        return Gram.create(self._kernel, self._rows, self._dual.per_row(used), False).precise


class _Conditions(NamedTuple):
    """The optimality conditions on one support set, on the host or traced."""

    dual: Dual
    can_rise: Array
    can_fall: Array
    sets_threshold: Array
    times: Callable[[Array, Array, Array], Array]  # K·x, from the variables of one mask to another
    matrix: Callable[[Array], Matrix]  # for the variables of a mask

    @classmethod
    def of(cls, dual: Dual, solution: Solution, *products: Any) -> "_Conditions":
        roles = (solution.roles & role > 0 for role in (CAN_RISE, CAN_FALL, SETS_THRESHOLD))
        return cls(dual, *roles, *products)

    @property
    def free(self) -> Array:
        return self.can_rise & self.can_fall

    @property
    def shares(self) -> Array:
        """A threshold is the mean of g over the variables that can rise and those that can fall."""
        dual, sides = self.dual, [self.sets_threshold & s for s in (self.can_rise, self.can_fall)]
        shares: Any = sum(side / dual.spread(dual.group_sums(side)).clip(1) for side in sides)
        return shares / dual.spread(dual.group_sums(shares)).clip(1)

    def with_sums(self, beta: Array, totals: PerGroup) -> Array:
        lacks = [a - b for a, b in zip(totals, self.dual.group_sums(beta), strict=True)]
        return beta + self.shares * self.dual.spread(lacks)

    def response(self, d_g: Array, capacity: int) -> tuple[Array, list[Scalar]]:
        """How the free variables and the thresholds answer a change of g."""
        d_free, where = _least_norm_solution(self, d_g, capacity), namespace(d_g).where
        # K is symmetric, so K·d_free itself is not needed.
        return d_free, [
            where(self.sets_threshold, own * d_g, 0).sum()
            - (self.times(own, self.sets_threshold, self.free) * d_free).sum()
            for own in self.dual.by_group(self.shares)
        ]


def pull_back(
    matrix: Matrix,
    dual: Dual,
    solution: Solution,
    of_beta: Array,
    of_thresholds: PerGroup,
    capacity: int,
) -> Dual:
    """The dual's cotangent on the host, from those of β and the thresholds. K's is −p̄βᵀ.

    That of p is how β would change if p changed by `of_beta` and the sums by `of_thresholds`.
    """

    def times(x: Array, among: Array, wanted: Array) -> Array:
        return dual.per_variable(
            matrix.multiply(dual.per_row(x * among), None, dual.per_row(wanted))
        )

    rule = _Conditions.of(dual, solution, times, lambda _: matrix)
    moved, ends = rule.with_sums(of_beta * 0, of_thresholds), rule.sets_threshold
    d_free, of_totals = rule.response(of_beta - times(moved, ends, ends), capacity)
    of_p, is_bounded = moved + d_free, (solution.beta != 0) & ~rule.free
    of_bounds = is_bounded * (of_beta - times(of_p, ends, is_bounded) - dual.spread(of_totals))
    return Dual(of_p, of_bounds * rule.can_rise, of_bounds * rule.can_fall, of_totals)


@functools.partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_jvp(capacity: int, primals: Any, tangents: Any) -> Any:
    parameters, solution, is_fixed = primals
    kernel, rows, dual = parameters
    if rows.is_sparse:
        raise NotImplementedError("A fit on sparse rows has no derivative. Pass X.toarray().")
    optimum = beta, thresholds, _ = _optimum(capacity, *primals)
    support, is_live = solution.beta != 0, dual.per_row(solution.roles & (CAN_RISE | CAN_FALL) > 0)
    products = _Products(kernel, rows, dual, is_live)
    rule = _Conditions.of(dual, solution, products, products.matrix)
    # The solver's g is rough far from the threshold, so the bounds' multipliers are computed anew.
    slack = dual.p - products(beta, support, support) - dual.spread(thresholds)

    def conditions(kernel: Kernel, rows: Rows, dual: Dual) -> tuple[Array, Array, Scalar]:
        """β, g and the Lagrangian, if the free variables only keep their sums."""
        bounds = jnp.where(rule.can_rise, dual.lower, dual.upper)
        moved = rule.with_sums(jnp.where(rule.can_rise == rule.can_fall, beta, bounds), dual.totals)
        times, ends = _Products(kernel, rows, dual, is_live), rule.sets_threshold
        terms = beta * (dual.p - times(beta, support, support) / 2) + slack * moved
        lagrangian = jnp.where(support, terms, 0).sum()
        lagrangian += sum(a * b for a, b in zip(thresholds, dual.totals, strict=True))
        return moved, dual.p - times(moved, support | ends, ends), lagrangian

    # NaN goes in as well as out, so that in reverse mode it reaches arguments that no tile reads.
    validity = jnp.where((solution.status == Status.CONVERGED) | is_fixed, 1, jnp.nan)
    tree: Any
    values, tree = jax.tree.flatten(parameters)
    changes = {
        k: validity * change
        for k, change in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(change, SymbolicZero)
    }
    d_beta, d_g, d_objective = jax.jvp(
        lambda moved: conditions(*tree.unflatten([moved.get(k, x) for k, x in enumerate(values)])),
        ({k: values[k] for k in changes},),
        (changes,),
    )[1]
    d_free, d_thresholds = rule.response(d_g, capacity)
    d_optimum = d_beta + d_free, d_thresholds, d_objective
    return optimum, jax.tree.map(lambda d: jnp.where(is_fixed, 0, validity * d), d_optimum)


def _least_norm_solution(rule: _Conditions, rhs: Array, capacity: int) -> Array:
    """The free system's solution: by factorisation if it fits, else by conjugate gradients."""
    dual, free, xp = rule.dual, rule.free, namespace(rhs)
    n_free = dual.spread(dual.group_sums(free)).clip(1)

    def centred(x: Array) -> Array:
        x = xp.where(free, x, 0)
        return x - free * dual.spread(dual.group_sums(x)) / n_free

    def apply(x: Array) -> Array:
        return centred(rule.times(centred(x), free, free))

    def factorised(system: FreeSystem, b: Array) -> Array:
        ridge = _RIDGE * system.scale
        return _pseudo_inverse(system.solver(ridge, by_lu), b, ridge)

    def direct(b: Array) -> Array:
        return solve_free_system(rule.matrix(free), dual, free, b, factorised, capacity, _SIZES)

    def iterative(b: Array) -> Array:
        matrix, wanted = rule.matrix(free), dual.per_row(free)

        def times(x: Array) -> Array:
            return centred(dual.per_variable(matrix.multiply(dual.per_row(x), wanted=wanted)))

        ridge = _RIDGE * abs(matrix.take(compact(wanted)[0][:16]).dense()).max()
        return centred(_pseudo_inverse(_by_products(times, ridge), b, ridge))

    def solve(_: Any, b: Array) -> Array:
        b = centred(b)
        fits = len(free) <= capacity or free.sum() <= capacity
        return branch(fits, lambda: direct(b), lambda: iterative(b))

    if xp is np:
        return solve(apply, rhs)
    return lax.custom_linear_solve(apply, rhs, solve, symmetric=True)


def _by_products(apply: Solve, ridge: Scalar) -> Solve:
    """Conjugate gradients for `apply` plus the ridge. They give NaN if they do not settle."""

    def step(state: Any) -> Any:
        count, error, x, residual, direction = state
        image = apply(direction) + ridge * direction
        length = error / (direction * image).sum()
        x, residual = x + length * direction, residual - length * image
        smaller = (residual * residual).sum()
        return count + 1, smaller, x, residual, residual + smaller / error * direction

    def solve(b: Array) -> Array:
        xp, size = namespace(b), (b * b).sum()
        _, error, x, *_ = loop(
            lambda state: (state[1] > 1e-16 * size) & (state[0] < _MOST_PRODUCTS),
            step,
            (0, size, xp.zeros_like(b), b, b),
        )
        return xp.where(error <= 1e-10 * size, x, np.nan)

    return solve


def _pseudo_inverse(solve: Solve, rhs: Array, ridge: Scalar) -> Array:
    """A⁺b from solves with A + εI, where R = ε(A + εI)⁻¹ keeps only A's null space.

    Passes of I − R² clear that space from b, and (R + R²)/ε is A⁻¹ on what is left. One more pass
    clears what rounding put back. Where R²b is negligible, the inverse alone is applied.
    """
    xp = namespace(rhs)

    def half_pass(
        state: tuple[Scalar, Scalar, Array, Array],
    ) -> tuple[Scalar, Scalar, Array, Array]:
        left, is_second, x, once = state
        twice = ridge * solve(once)
        is_clear = (1e12 * twice**2 - once**2).sum() <= 0
        inverts = (left == 2) | (is_clear & (left > 2))
        x = xp.where(is_second, xp.where(inverts, (once + twice) / ridge, x - twice), x)
        left = xp.where(is_second, xp.where(is_clear, 0, left - 1), left)
        return left, ~is_second, x, xp.where(is_second, x, twice)

    return loop(lambda state: state[0] > 0, half_pass, (_NULL_PASSES + 2, np.False_, rhs, rhs))[2]
