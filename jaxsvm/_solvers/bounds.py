"""The state of one solve, and the rounding-error bounds that say when it meets the contract.

docs/architecture.md derives the bounds.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import READING_COST
from jaxsvm._qp.dual import Dual, Extremes, PerGroup
from jaxsvm._runtime.executors import Array, Scalar, choose, largest, namespace

_SINGLE, _DOUBLE = np.finfo(np.float32), np.finfo(np.float64)
_PROMISED_GAP = 1.9  # times tol: the contract's 2, less room for the caller's own rounding
_LONE_ERROR = 8  # times the usual, in a sum that one entry or its copies dominate
_TIGHT_TOL = 1e-6  # below it every f must be within tol, which makes the objective exact too


class Estimate(NamedTuple):
    """f = Kβ as the solver knows it."""

    f: Array
    error: Array | None  # per row, a bound; None if f is computed afresh in float64 each round
    drift: Scalar  # the square of the typical error


class Survey(NamedTuple):
    """What one pass over the variables shows."""

    gap: Scalar
    middles: PerGroup
    tolerance: Scalar  # tol, in the units of g
    floor: Scalar  # the rounding error of f in float64
    is_proven: Scalar  # whether the contract surely holds
    n_free: Scalar
    n_support: Scalar
    objective: Scalar


def with_rounding(
    gram: Gram, dual: Dual, estimate: Estimate, change: Array, is_precise: Scalar
) -> Estimate:
    """Count the rounding error of a product with `change`, which has one value per row."""
    if estimate.error is None:
        return estimate
    xp, size = namespace(change), abs(change)
    scale = 1.0 if gram.scales is None else choose(is_precise, *gram.scales[::-1])
    limits = ((float(kind.eps), float(kind.tiny)) for kind in (_DOUBLE, _SINGLE))
    epsilon, flushed = choose(is_precise, *limits)  # a smaller change counts as 0 in the product
    terms = xp.where(size > 0, scale * (epsilon * size + flushed), 0)
    total, drift = dual.shards.reduce([terms, xp.where(size > 0, (scale * terms) ** 2, 0)])
    added = choose(total > 0, scale * total if gram.scales is not None else np.inf, 0.0)
    return Estimate(estimate.f, estimate.error + added, estimate.drift + drift)


def sharpened(gram: Gram, dual: Dual, beta: Array, survey: Survey) -> Estimate | None:
    """On the host, f afresh from stored entries, with a bound that weighs each error by its entry.

    None if the kernel has no such bound, or if a check in float64 would cost little more.
    """
    fast, coef = gram.fast, dual.per_row(beta)
    pays = survey.n_free * gram.precise.entry_cost > 6 * READING_COST * len(coef)
    if not (gram.has_relative_errors and pays and fast is not None and fast.holds(coef != 0)):
        return None
    squares, size = gram.scales[0] ** 2, abs(coef)  # type: ignore[index]
    weighted = np.where(size > 0, squares * size, 0)
    f, shares = fast.multiply(coef), (squares * fast.multiply(size) + fast.multiply(weighted)) / 2
    error = float(_SINGLE.eps) * (shares + _LONE_ERROR * squares * (size.max() + abs(f)))
    return Estimate(f, error + float(_SINGLE.tiny) * (weighted.sum() + len(f)), np.float64(0))


def survey_of(gram: Gram, dual: Dual, tol: Scalar, beta: Array, estimate: Estimate) -> Survey:
    xp, g, coef = namespace(beta), dual.gradient(estimate.f), dual.per_row(beta)
    terms = (
        abs(coef)
        if gram.scales is None
        else xp.where(coef != 0, gram.scales[1] ** 2 * abs(coef), 0)
    )
    gains = xp.where(beta != 0, beta * (dual.p + g) / 2, 0)
    sums, maxima = [terms * terms, terms, dual.is_free(beta), beta != 0, gains], dual.ends(beta, g)
    n_ends = len(maxima)
    if estimate.error is not None:
        maxima += [*dual.ends(beta, g, dual.per_variable(estimate.error)), estimate.error]
    squares, f_bound, n_free, n_support, objective, *maxima = dual.shards.reduce(sums, maxima)
    extremes, floor = Extremes.of(maxima[:n_ends]), float(_DOUBLE.eps) * xp.sqrt(squares)
    gap, middles = extremes.gap, extremes.middles
    tolerance = tol * dual.decision_scale(middles, f_bound)
    if not dual.is_rescaled:  # the contract asks only for tol, so tighten no further than we can
        tolerance = xp.minimum(largest(4 * floor, tolerance), tol)
    worst_gap = gap if estimate.error is None else Extremes.of(maxima[n_ends:-1]).gap
    is_proven = (worst_gap <= _PROMISED_GAP * tolerance) & (floor <= tolerance / 2)
    if estimate.error is not None:
        is_proven &= (tol >= _TIGHT_TOL) | (maxima[-1] <= tolerance)
    return Survey(gap, middles, tolerance, floor, is_proven, n_free, n_support, objective)


def target_gap(survey: Survey, estimate: Estimate) -> Scalar:
    """The gap at which to stop and check: going below the noise in f gains nothing."""
    return largest(
        survey.tolerance, survey.floor, 0 if estimate.error is None else 0.1 * estimate.drift**0.5
    )


def rows_in_doubt(dual: Dual, tol: Scalar, beta: Array, estimate: Any, survey: Survey) -> Array:
    """A mask of the rows whose error could hide a violation."""
    offset = dual.gradient(estimate.f) - dual.spread(survey.middles)
    margin = dual.per_variable(1.5 * estimate.error)
    may_rise = (beta < dual.upper) & ~(offset + margin <= 0)
    may_fall = (beta > dual.lower) & ~(offset - margin >= 0)
    is_inexact = (tol < _TIGHT_TOL) & (estimate.error > survey.tolerance / 2)
    return dual.per_row(may_rise | may_fall) | is_inexact
