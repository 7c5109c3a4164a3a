"""The derivative of a dual's solution, from its optimality conditions.

Bounded variables move with their bounds. The free ones keep g equal to their group's level and
each group's sum fixed, which is one linear system, whatever the number of parameters.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, linear_call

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
    changes = dict(enumerate(jax.tree.leaves(tangents[0])))
    changes = {k: change for k, change in changes.items() if not isinstance(change, SymbolicZero)}
    kernel, rows, dual = tree.unflatten(values)

    def conditions(moved: dict[int, Array]) -> tuple[Array, Array, Array]:
        leaves = [moved.get(k, value) for k, value in enumerate(values)]
        return _conditions(*tree.unflatten(leaves), index, solution)

    d_beta, d_g, d_objective = jax.jvp(conditions, ({k: values[k] for k in changes},), (changes,))[1]

    n_rows, free = len(dual.p) // dual.copies, solution.can_rise & solution.can_fall
    source = Source.create(kernel, rows, jnp.ones(ops.count_rows(rows), bool), False, Shards())
    matrix = source.matrix(index, n_rows, "float64")
    solve = functools.partial(_least_norm_solution, capacity)
    d_free = linear_call(solve, solve, (matrix, dual, free), d_g)

    # A level is a weighted mean of g, and K is symmetric, so K·d_free itself is not needed.
    weights = dual.members * _level_weights(dual, solution)
    columns, wanted = jnp.arange(n_rows, dtype=jnp.int32), dual.per_row(free) > 0
    pull = lax.map(lambda w: matrix.multiply(columns, dual.per_row(w), wanted), weights)
    d_levels = jnp.sum(weights * d_g, axis=1) - jnp.sum(pull * dual.per_row(d_free), axis=1)

    validity = jnp.where(solution.status == Status.CONVERGED, 1, jnp.nan)
    d_optimum = tuple(validity * d for d in (d_beta + d_free, d_levels, d_objective))
    return _optimum(capacity, *primals), d_optimum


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
    columns = places if isinstance(kernel, Precomputed) else ops.take_rows(rows, places)
    support = Support.of(dual.per_row(beta != 0) > 0)

    def product(weights: Array, wanted: Support) -> Array:
        queries = ops.take_rows(rows, ops.take(places, wanted.order))
        f = expand(kernel, queries, columns, weights, support, wanted.counts[0])[0]
        return jnp.zeros_like(f).at[wanted.order].add(f)

    g = dual.gradient(product(dual.per_row(moved), Support.of(dual.per_row(solution.sets_level) > 0)))
    objective = (
        jnp.sum(dual.p * beta + (solution.g - dual.spread(solution.levels)) * moved)
        + jnp.sum(solution.levels * dual.total)
        - jnp.sum(coef * product(coef, support)) / 2
    )
    return moved, g, objective


def _level_weights(dual: Dual, solution: Solution) -> Array:
    """Weights that make each level the mean over the variables that can rise and that can fall."""
    sides = [solution.sets_level & side for side in (solution.can_rise, solution.can_fall)]
    weights = sum(side / dual.spread(dual.group_sum(side).clip(1)) for side in sides)
    return weights / dual.spread(dual.group_sum(jnp.asarray(weights)).clip(1))


def _least_norm_solution(capacity: int, system: tuple[Matrix, Dual, Array], rhs: Array) -> Array:
    matrix, dual, free = system

    def direct() -> Array:
        return solve_free_system(matrix, dual, free, rhs, _pseudo_inverse, capacity)

    def centred(x: Array) -> Array:
        x = jnp.where(free, x, 0)
        return x - free * dual.spread(dual.group_sum(x) / dual.group_sum(free).clip(1))

    def apply(x: Array) -> Array:
        columns = jnp.arange(len(free) // dual.copies, dtype=jnp.int32)
        f = matrix.multiply(columns, dual.per_row(x), dual.per_row(free) > 0)
        return centred(dual.per_variable(f))

    def iterative() -> Array:
        b = centred(rhs)
        x = jax.scipy.sparse.linalg.cg(apply, b, tol=1e-8, maxiter=5000)[0]
        return jnp.where(jnp.linalg.norm(apply(x) - b) <= 1e-4 * jnp.linalg.norm(b), x, jnp.nan)

    return direct() if len(free) <= capacity else lax.cond(free.sum() <= capacity, direct, iterative)


def _pseudo_inverse(system: Array, rhs: Array, scale: Array) -> Array:
    """A⁺b from one factorisation of A + εI, where R = ε(A + εI)⁻¹ keeps only A's null space."""
    ridge = _RIDGE * scale
    factors = jax.scipy.linalg.lu_factor((system + ridge * jnp.eye(len(rhs))).T)

    # Six passes of I − R² clear the null space; then (R + R² + R³)/ε is A⁻¹ on what is left.
    def apply(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, x = state
        x = ridge * jax.scipy.linalg.lu_solve(factors, x)
        ends_pass = (k < 12) & (k % 2 == 1)
        kept = jnp.where(ends_pass, kept - x, kept)
        return kept, jnp.where(ends_pass, kept, jnp.where((k >= 12) & (k < 14), kept + x, x))

    return lax.fori_loop(0, 15, apply, (rhs, rhs))[1] / ridge


@jax.custom_jvp
def _first_order_only(tree: Any) -> Any:
    return tree


@_first_order_only.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "Second derivatives through a fit are not supported. Those of a fitted model's decision "
        "function with respect to the query points are."
    )
