"""The derivative of a dual's solution, from its optimality conditions.

Bounded variables move with their bounds. The free ones keep g equal to their group's threshold and
each group's sum fixed, which is one linear system, whatever the number of parameters. The rule is
made of differentiable parts, so it gives higher derivatives too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxsvm._gram import forms, leaves
from jaxsvm._gram.dense import matmul
from jaxsvm._gram.expansion import Expansion
from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import Matrix, Stored
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.dual import Dual
from jaxsvm._qp.free_system import FreeSystem, Solve, by_lu, solve_free_system
from jaxsvm._qp.solution import CAN_FALL, CAN_RISE, SETS_THRESHOLD, Solution
from jaxsvm._qp.status import Status
from jaxsvm._runtime.executors import Array, Scalar, compact, loop, stand_ins

_RIDGE = 1e-12  # of the kernel's scale: eigenvalues well below it count as zero
_SIZES = 384, 1536  # fewer than for Newton steps, since this system is solved once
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

    def largest_on_diagonal(self, among: Array) -> Scalar:
        """Of a few of those rows."""
        rows = self._rows.take(compact(self._dual.per_row(among))[0][:16])
        return abs(self._kernel.direct_block(rows, rows)).max()

    def matrix(self, used: Array) -> Matrix:
        if self._values is not None:
            return Stored(self._values)
        return Gram.create(self._kernel, self._rows, self._dual.per_row(used), False).precise


@functools.partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_jvp(capacity: int, primals: Any, tangents: Any) -> Any:
    parameters, solution, is_fixed = primals
    kernel, rows, dual = parameters
    if rows.is_sparse:
        raise NotImplementedError("A fit on sparse rows has no derivative. Pass X.toarray().")
    optimum = beta, thresholds, _ = _optimum(capacity, *primals)
    can_rise, can_fall, sets_threshold = (
        solution.roles & role > 0 for role in (CAN_RISE, CAN_FALL, SETS_THRESHOLD)
    )
    free, support, is_live = (
        can_rise & can_fall,
        solution.beta != 0,
        dual.per_row(can_rise | can_fall),
    )
    n_free = dual.spread(dual.group_sums(free)).clip(1)
    products = _Products(kernel, rows, dual, is_live)
    # The solver's g is rough far from the threshold, so the bounds' multipliers are computed anew.
    slack = dual.p - products(beta, support, support) - dual.spread(thresholds)

    def conditions(kernel: Kernel, rows: Rows, dual: Dual) -> tuple[Array, Array, Scalar]:
        """β, g and the Lagrangian, if the free variables only keep their sums."""
        moved = jnp.where(can_rise == can_fall, beta, jnp.where(can_rise, dual.lower, dual.upper))
        lacks = [a - b for a, b in zip(dual.totals, dual.group_sums(moved), strict=True)]
        moved += free * dual.spread(lacks) / n_free
        times = _Products(kernel, rows, dual, is_live)
        terms = beta * (dual.p - times(beta, support, support) / 2) + slack * moved
        lagrangian = jnp.where(support, terms, 0).sum()
        lagrangian += sum(a * b for a, b in zip(thresholds, dual.totals, strict=True))
        return moved, dual.p - times(moved, support | free, sets_threshold), lagrangian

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
    d_free = _least_norm_solution(products, dual, free, d_g, capacity)

    # A threshold is the mean of g over the variables that can rise and over those that can fall.
    sides = [sets_threshold & side for side in (can_rise, can_fall)]
    weights = sum(side / dual.spread(dual.group_sums(side)).clip(1) for side in sides)
    weights /= dual.spread(dual.group_sums(weights)).clip(1)
    # K is symmetric, so K·d_free itself is not needed.
    d_thresholds = [
        jnp.where(sets_threshold, own * d_g, 0).sum()
        - (products(own, sets_threshold, free) * d_free).sum()
        for own in dual.by_group(weights)
    ]
    d_optimum = d_beta + d_free, d_thresholds, d_objective
    return optimum, jax.tree.map(lambda d: jnp.where(is_fixed, 0, validity * d), d_optimum)


def _least_norm_solution(
    products: _Products, dual: Dual, free: Array, rhs: Array, capacity: int
) -> Array:
    """The free system's solution: by factorisation if it fits, else by conjugate gradients."""
    n_free = dual.spread(dual.group_sums(free)).clip(1)

    def centred(x: Array) -> Array:
        x = jnp.where(free, x, 0)
        return x - free * dual.spread(dual.group_sums(x)) / n_free

    def apply(x: Array) -> Array:
        return centred(products(centred(x), free, free))

    def factorised(system: FreeSystem, b: Array) -> Array:
        ridge = _RIDGE * system.scale
        return _pseudo_inverse(system.solver(ridge, by_lu), b, ridge)

    def direct(b: Array) -> Array:
        return solve_free_system(products.matrix(free), dual, free, b, factorised, capacity, _SIZES)

    def iterative(b: Array) -> Array:
        matrix, wanted = products.matrix(free), dual.per_row(free)

        def times(x: Array) -> Array:
            return centred(dual.per_variable(matrix.multiply(dual.per_row(x), wanted=wanted)))

        ridge = _RIDGE * products.largest_on_diagonal(free)
        return centred(_pseudo_inverse(_by_products(times, ridge), b, ridge))

    def solve(_: Any, b: Array) -> Array:
        if len(free) <= capacity:
            return direct(centred(b))
        return lax.cond(free.sum() <= capacity, direct, iterative, centred(b))

    return lax.custom_linear_solve(apply, rhs, solve, symmetric=True)


def _by_products(apply: Solve, ridge: Scalar) -> Solve:
    """Conjugate gradients for `apply` plus the ridge. They give NaN if they do not settle."""

    def step(state: Any) -> Any:
        count, error, x, residual, direction = state
        image = apply(direction) + ridge * direction
        length = error / jnp.sum(direction * image)
        x, residual = x + length * direction, residual - length * image
        smaller = jnp.sum(residual * residual)
        return count + 1, smaller, x, residual, residual + smaller / error * direction

    def solve(b: Array) -> Array:
        size = jnp.sum(b * b)
        _, error, x, *_ = loop(
            lambda state: (state[1] > 1e-16 * size) & (state[0] < _MOST_PRODUCTS),
            step,
            (0, size, jnp.zeros_like(b), b, b),
        )
        return jnp.where(error <= 1e-10 * size, x, jnp.nan)

    return solve


def _pseudo_inverse(solve: Solve, rhs: Array, ridge: Scalar) -> Array:
    """A⁺b from solves with A + εI, where R = ε(A + εI)⁻¹ keeps only A's null space.

    Passes of I − R² clear that space from b, and (R + R²)/ε is A⁻¹ on what is left. One more pass
    clears what rounding put back. Where R²b is negligible, the inverse alone is applied.
    """

    def half_pass(
        state: tuple[Scalar, Scalar, Array, Array],
    ) -> tuple[Scalar, Scalar, Array, Array]:
        left, is_second, x, once = state
        twice = ridge * solve(once)
        is_clear = jnp.sum(1e12 * twice**2 - once**2) <= 0
        inverts = (left == 2) | (is_clear & (left > 2))
        x = jnp.where(is_second, jnp.where(inverts, (once + twice) / ridge, x - twice), x)
        left = jnp.where(is_second, jnp.where(is_clear, 0, left - 1), left)
        return left, ~is_second, x, jnp.where(is_second, x, twice)

    return loop(lambda state: state[0] > 0, half_pass, (_NULL_PASSES + 2, False, rhs, rhs))[2]
