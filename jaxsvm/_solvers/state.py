"""The state of one solve, and the rounding-error bounds that say when it meets the contract."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsvm._core.record import Record
from jaxsvm._dual import Dual, middle
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import take
from jaxsvm._gram.source import Source
from jaxsvm._solvers.working_set import Move

_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}
_PROMISED_GAP = 1.9  # times tol: the contract's 2, less room for the caller's own rounding


class Problem(Record):
    """A dual on some of a source's rows."""

    dual: Dual
    status: Array  # anything but CONVERGED refuses the problem
    index: Array | None = None  # its rows, if not all of them
    count: Array | None = None  # how many leading rows matter, if not all
    watched: Array | None = None  # a mask of rows whose f must be within tol, such as held-out ones

    @property
    def n_rows(self) -> int:
        return len(self.dual.p) // self.dual.copies

    def exact_rows(self, tol: Array) -> Array:
        """Rows whose f must be within tol. At a tight tol that is all, for an exact objective."""
        return (tol < 1e-6) | (jnp.array(False) if self.watched is None else self.watched)

    def matrix(self, source: Source, dtype: str) -> Matrix:
        return source.matrix(self.index, self.n_rows if self.count is None else self.count, dtype)

    def scale(self, source: Source, dtype: str) -> Array:
        """Each row's error scale. An unknown one counts as 1, and its rows are always checked."""
        scale = source.scale32 if dtype == "float32" else source.scale64
        if scale is None:
            return jnp.ones(self.n_rows)
        return scale if self.index is None else take(scale, self.index)


class State(Record):
    beta: Array
    f: Array
    memory: Any
    error: Array  # per row, a bound on the error of f
    drift: Array  # the square of f's typical error
    gap: Array
    tolerance: Array  # tol, in the units of g
    floor: Array  # the rounding error of f in float64
    phase: Array
    method: Array  # the phase that rounds run in
    status: Array
    steps: Array
    work: Array  # roughly the nanoseconds that a CPU has spent
    patience: Array  # grows when Newton's method fails
    checked_gap: Array
    failed_checks: Array

    @property
    def target(self) -> Array:
        """The gap at which to stop and check: going below the noise in f gains nothing."""
        return jnp.maximum(jnp.maximum(self.tolerance, self.floor), 0.1 * jnp.sqrt(self.drift))


def moved(
    source: Source, problem: Problem, state: State, dtype: str, move: Move
) -> tuple[State, Array]:
    """The state after a move, with its rounding counted; and whether the move was finite."""
    dual, scale = problem.dual, problem.scale(source, dtype)
    is_finite = all_finite(dual, move.f)
    beta = jnp.where(is_finite, move.beta, state.beta)
    change = dual.per_row(jnp.abs(beta - state.beta))
    flushed = float(jnp.finfo(dtype).tiny)  # a smaller change counts as 0 in the product
    change = jnp.where(change > 0, scale * (_EPSILON[dtype] * change + flushed), 0)
    error = scale * dual.shards.sum(change.sum()) if source.scale32 is not None else jnp.inf
    return state.replace(
        beta=beta,
        f=jnp.where(is_finite, move.f, state.f),
        memory=move.memory,
        error=state.error + error,
        drift=state.drift + dual.shards.sum(jnp.sum((scale * change) ** 2, where=change > 0)),
        steps=state.steps + move.effort.steps,
        work=state.work + move.effort.work(source.entry_cost(dtype)),
    ), is_finite


def measured(source: Source, problem: Problem, tol: Array, state: State) -> tuple[State, Array]:
    """The state with its gap and tolerances renewed; and whether it provably meets the contract."""
    dual, g = problem.dual, problem.dual.gradient(state.f)
    top, bottom = dual.extremes(state.beta, g)
    coef = dual.per_row(state.beta)
    terms = jnp.where(coef != 0, problem.scale(source, "float64") ** 2 * coef, 0)
    floor = _EPSILON["float64"] * jnp.sqrt(dual.shards.sum(jnp.sum(terms**2)))
    tolerance = tol * dual.unit(middle(top, bottom), dual.shards.sum(jnp.abs(terms).sum()))
    if not dual.is_rescaled:  # the contract asks only for tol, so tighten no further than we can
        tolerance = jnp.clip(4 * floor, tolerance, tol)
    worst = dual.gap(state.beta, g, dual.per_variable(state.error))
    is_proven = (worst <= _PROMISED_GAP * tolerance) & (floor <= tolerance / 2)
    is_proven &= (
        dual.shards.max(jnp.max(state.error, where=problem.exact_rows(tol), initial=0)) <= tolerance
    )
    return state.replace(gap=jnp.max(top - bottom), tolerance=tolerance, floor=floor), is_proven


def rows_in_doubt(problem: Problem, tol: Array, state: State) -> Array:
    """A mask of the rows whose error could hide a violation."""
    dual, g = problem.dual, problem.dual.gradient(state.f)
    offset = g - dual.spread(middle(*dual.extremes(state.beta, g)))
    reach = dual.per_variable(1.5 * state.error)
    may_rise = (state.beta < dual.upper) & ~(offset + reach <= 0)
    may_fall = (state.beta > dual.lower) & ~(offset - reach >= 0)
    is_inexact = problem.exact_rows(tol) & (state.error > state.tolerance / 2)
    return (dual.per_row(may_rise | may_fall) > 0) | is_inexact


def all_finite(dual: Dual, f: Array) -> Array:
    return jnp.isfinite(dual.shards.sum(jnp.sum(0 * f)))
