"""The derivative of a dual's solution, from its optimality conditions.

Bounded variables move with their bounds. The free ones keep g equal to their group's level and
each group's sum fixed, which is one linear system, whatever the number of parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsvm._core.device import map_members
from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards
from jaxsvm._dual import Dual
from jaxsvm._free_system import solve_free_system
from jaxsvm._gram import rows as ops
from jaxsvm._gram.expansion import Support, expand
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import Rows
from jaxsvm._gram.source import Source
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._status import Status

_RIDGE = 1e-12  # of the kernel's scale: eigenvalues well below it count as zero
_NULL_PASSES = 10
_MOST_PRODUCTS = 5000


class Solution(Record):
    beta: Array
    levels: Array
    objective: Array
    g: Array
    can_rise: Array
    can_fall: Array
    sets_level: Array  # the free variables or, in a group with none, those that bracket its level
    gap: Array
    steps: Array
    status: Array

    @classmethod
    def at(cls, dual: Dual, beta: Array, f: Array, steps: Array, status: Array) -> "Solution":
        g, can_rise, can_fall = dual.gradient(f), beta < dual.upper, beta > dual.lower
        top, bottom = dual.extremes(beta, g)
        brackets = (can_rise & (g == dual.spread(top))) | (can_fall & (g == dual.spread(bottom)))
        has_free = dual.spread(dual.group_sum(can_rise & can_fall) > 0)
        sets_level = jnp.where(has_free, can_rise & can_fall, brackets)
        optimum = beta, dual.levels(beta, g), dual.objective(beta, f)
        gap = jnp.max(top - bottom).clip(0)
        return cls(*optimum, g, can_rise, can_fall, sets_level, gap, steps, status)


def with_derivative(
    kernel: Kernel, rows: Rows, index: Array | None, dual: Dual, solution: Solution, capacity: int
) -> Solution:
    """The same solution, as a differentiable function of the kernel, `rows[index]` and the dual."""
    beta, levels, objective = _optimum(capacity, (kernel, rows, dual), index, solution)
    return solution.replace(beta=beta, levels=levels, objective=objective)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(capacity: int, parameters: Any, index: Array | None, solution: Solution) -> Any:
    return solution.beta, solution.levels, solution.objective


@functools.partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_jvp(capacity: int, primals: Any, tangents: Any) -> Any:
    parameters, index, solution = primals
    values, tree = jax.tree.flatten(_first_order_only(parameters))
    kernel, rows, dual = jax.tree.unflatten(tree, values)
    if ops.is_sparse(rows):
        raise NotImplementedError("A fit on sparse rows has no derivative. Pass X.toarray().")

    # NaN goes in as well as out, so that in reverse mode it reaches arguments that no tile reads.
    is_walkover = (solution.status == Status.ONE_CLASS) & (index is not None)
    validity = jnp.where((solution.status == Status.CONVERGED) | is_walkover, 1, jnp.nan)
    changes = {
        k: validity * change
        for k, change in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(change, SymbolicZero)
    }

    def conditions(moved: dict[int, Array]) -> tuple[Array, Array, Array]:
        leaves = [moved.get(k, value) for k, value in enumerate(values)]
        kernel, rows, dual = jax.tree.unflatten(tree, leaves)
        return _conditions(kernel, rows, dual, index, solution)

    d_beta, d_g, d_objective = jax.jvp(conditions, ({k: values[k] for k in changes},), (changes,))[
        1
    ]

    n_rows, free = len(dual.p) // dual.copies, solution.can_rise & solution.can_fall
    source = Source.create(kernel, rows, jnp.ones(ops.count_rows(rows), bool), False, Shards())
    matrix = source.matrix(index, n_rows, "float64")
    d_free = _least_norm_solution(matrix, dual, free, d_g, capacity)

    # A level is a weighted mean of g, and K is symmetric, so K·d_free itself is not needed.
    weights = dual.members * _level_weights(dual, solution)
    columns, wanted = jnp.arange(n_rows, dtype=jnp.int32), dual.per_row(free) > 0
    pull = map_members(lambda w: matrix.multiply(columns, dual.per_row(w), wanted), weights, True)
    d_levels = jnp.sum(weights * d_g, axis=1) - jnp.sum(pull * dual.per_row(d_free), axis=1)

    d_optimum = d_beta + d_free, d_levels, d_objective
    return _optimum(capacity, *primals), tuple(
        jnp.where(is_walkover, 0, validity * d) for d in d_optimum
    )


def _conditions(
    kernel: Kernel, rows: Rows, dual: Dual, index: Array | None, solution: Solution
) -> tuple[Array, Array, Array]:
    """β, g and the objective to first order, if the free variables only keep their sums."""
    can_rise, can_fall, beta = solution.can_rise, solution.can_fall, solution.beta
    free = can_rise & can_fall
    moved = jnp.where(can_rise == can_fall, beta, jnp.where(can_rise, dual.lower, dual.upper))
    moved += free * dual.spread((dual.total - dual.group_sum(moved)) / dual.group_sum(free).clip(1))

    coef = dual.per_row(beta)
    places = jnp.arange(len(coef)) if index is None else index
    own = rows if index is None else ops.take_rows(rows, index)
    columns = places if isinstance(kernel, Precomputed) else own
    support = Support.of(dual.per_row(beta != 0) > 0)

    def product(weights: Array, wanted: Support) -> Array:
        queries = ops.take_rows(own, wanted.order)
        f = expand(kernel, queries, columns, weights, support, wanted.counts[0])[0]
        return jnp.zeros_like(f).at[wanted.order].add(f)

    g = dual.gradient(
        product(dual.per_row(moved), Support.of(dual.per_row(solution.sets_level) > 0))
    )
    # The Lagrangian. Its multipliers come from f, since the solver's g is rough far from the level.
    f = product(coef, support)
    multipliers = lax.stop_gradient(dual.gradient(f)) - dual.spread(solution.levels)
    objective = (
        jnp.sum(dual.p * beta + jnp.where(beta != 0, multipliers, 0) * moved)
        + jnp.sum(solution.levels * dual.total)
        - jnp.sum(coef * f) / 2
    )
    return moved, g, objective


def _level_weights(dual: Dual, solution: Solution) -> Array:
    """Weights that make each level the mean over the variables that can rise and that can fall."""
    sides = [solution.sets_level & side for side in (solution.can_rise, solution.can_fall)]
    weights = sum(side / dual.spread(dual.group_sum(side).clip(1)) for side in sides)
    return weights / dual.spread(dual.group_sum(jnp.asarray(weights)).clip(1))


def _least_norm_solution(
    matrix: Matrix, dual: Dual, free: Array, rhs: Array, capacity: int
) -> Array:
    """The free system's solution: by factorisation if it fits, else by conjugate gradients."""

    def centred(x: Array) -> Array:
        x = jnp.where(free, x, 0)
        return x - free * dual.spread(dual.group_sum(x) / dual.group_sum(free).clip(1))

    def apply(x: Array) -> Array:
        columns = jnp.arange(len(free) // dual.copies, dtype=jnp.int32)
        f = matrix.multiply(columns, dual.per_row(x), dual.per_row(free) > 0)
        return centred(dual.per_variable(f))

    def direct(b: Array) -> Array:
        return solve_free_system(matrix, dual, free, b, _by_factorisation, capacity)

    def iterative(b: Array) -> Array:
        sample = matrix.part(ops.where_true(free)[0][:16] // dual.copies).dense()
        return centred(_by_products(apply, centred(b), jnp.max(jnp.abs(sample))))

    def solve(_: Any, b: Array) -> Array:
        if len(free) <= capacity:
            return direct(b)
        return lax.cond(free.sum() <= capacity, direct, iterative, b)

    return lax.custom_linear_solve(apply, rhs, solve, symmetric=True)


def _by_factorisation(system: Array, rhs: Array, scale: Array) -> Array:
    ridge = _RIDGE * scale
    factors = jax.scipy.linalg.lu_factor((system + ridge * jnp.eye(len(rhs))).T)
    return _pseudo_inverse(functools.partial(jax.scipy.linalg.lu_solve, factors), rhs, ridge)


def _by_products(apply: Callable[[Array], Array], rhs: Array, scale: Array) -> Array:
    """NaN if the iteration does not settle."""
    ridge = _RIDGE * scale

    def step(state: Any) -> Any:
        count, error, x, residual, direction = state
        image = apply(direction) + ridge * direction
        length = error / jnp.sum(direction * image)
        x, residual = x + length * direction, residual - length * image
        smaller = jnp.sum(residual * residual)
        return count + 1, smaller, x, residual, residual + smaller / error * direction

    def solve(b: Array) -> Array:
        size = jnp.sum(b * b)
        _, error, x, *_ = lax.while_loop(
            lambda state: (state[1] > 1e-16 * size) & (state[0] < _MOST_PRODUCTS),
            step,
            (jnp.array(0), size, jnp.zeros_like(b), b, b),
        )
        return jnp.where(error <= 1e-10 * size, x, jnp.nan)

    return _pseudo_inverse(solve, rhs, ridge)


def _pseudo_inverse(solve: Callable[[Array], Array], rhs: Array, ridge: Array) -> Array:
    """A⁺b from solves with A + εI, where R = ε(A + εI)⁻¹ keeps only A's null space.

    Passes of I − R² clear that space from b, and (R + R²)/ε is A⁻¹ on what is left. One more pass
    clears what rounding put back. Where R²b is negligible, the inverse alone is applied.
    """

    def keep_null(x: Array, _: None) -> tuple[Array, Array]:
        x = ridge * solve(x)
        return x, x

    def one_pass(state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, x = state
        once, twice = lax.scan(keep_null, x, length=2)[1]
        is_clear = jnp.sum(1e12 * twice**2 - once**2) <= 0
        inverts = (left == 2) | (is_clear & (left > 2))
        x = jnp.where(inverts, (once + twice) / ridge, x - twice)
        return jnp.where(is_clear, 0, left - 1), x

    return lax.while_loop(lambda s: s[0] > 0, one_pass, (jnp.array(_NULL_PASSES + 2), rhs))[1]


@jax.custom_jvp
def _first_order_only(tree: Any) -> Any:
    return tree


@_first_order_only.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "Second derivatives through a fit are not supported. Those of a fitted model's decision "
        "function with respect to the query points are."
    )
