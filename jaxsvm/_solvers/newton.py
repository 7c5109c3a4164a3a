"""A proximal active-set Newton method, for problems that are too ill-conditioned for SMO.

It maximises the dual less ‖β − centre‖²/2σ. Each step solves exactly for a guess at the free
variables, then pins those that left the box and frees those whose gradient points into it. A
feasible point that raises the dual becomes the centre, and σ grows; after a failure σ shrinks.
docs/architecture.md names the methods that it combines.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsvm._gram.matrix import Stored
from jaxsvm._qp.dual import Dual, Extremes
from jaxsvm._qp.free_system import FreeSystem, by_cholesky, solve_free_system
from jaxsvm._qp.kept_factor import KeptFactor
from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    choose,
    first_that_holds,
    largest,
    loop,
    namespace,
    on_host,
    top,
)  # fmt: skip
from jaxsvm._solvers.working_set import (
    Goal,
    Move,
    Part,
    improve_part,
    scores_of,
    with_a_row_each,
)  # fmt: skip

_SIZES = 256, 512, 1024, 2048
_LEAST_RIDGE = 1e-14  # of K's entries
_FEWEST_TO_UPDATE = 200  # free variables; a smaller system is factorised sooner than updated
_UPDATE_ERROR = 1e-4  # the share of its rhs that a solve from an updated factor may leave
_UPDATED_SHARE = 0.4  # of a step's work, on average, where factors are updated
_MOST_STEPS = 200
_MOST_FREED = 512  # in one step
_SIGMA_RANGE = 1e8  # how far σ may move before the round ends and the caller takes stock
_FREEING_STEPS = 3  # later steps for one centre only pin, so they end on a feasible point


class _Point(NamedTuple):
    beta: Array
    g: Array  # without the proximal term


class _Search(NamedTuple):
    centre: _Point
    point: _Point
    free: Array  # what the point was solved for
    sigma: Scalar
    attempts: Scalar  # steps since the centre or σ changed
    taken: Scalar  # steps in all
    steps: Scalar  # as SMO counts them: one for each free variable
    work: Scalar
    gap: Scalar  # at the centre


def step_work(n_free: Scalar) -> Scalar:
    """Roughly the nanoseconds of one Newton step."""
    return 4e5 + (7 * n_free**2 + n_free**3 / 200) * (_UPDATED_SHARE if on_host(n_free) else 1)


def newton_round(capacity: int, whole: Part, goal: Goal) -> Move:
    """Solve for the free variables and the worst violators, `capacity` at most."""
    _, dual, beta, gap = whole
    xp, free = namespace(beta), dual.is_free(beta)
    size = min(len(dual), capacity // dual.shards.count)
    if on_host(beta):  # the matrix of more candidates would be mostly wasted
        # In a narrow tube, each free variable's twin is among the worst violators.
        size = min(size, int((dual.copies + 0.25) * free.sum()) + 512)
    if size == len(dual) and not dual.shards.axes:
        return _maximise(goal, with_a_row_each(whole))
    pull = xp.where(beta < dual.upper, dual.p, xp.where(beta > dual.lower, -dual.p, -np.inf))
    index = top(scores_of(xp.where(free, np.inf, pull), gap), size)
    # Precision in a part is wasted when the variables outside it are about to move.
    return improve_part(
        whole, index, functools.partial(_maximise, goal._replace(gap=largest(goal.gap, gap / 30)))
    )


def _afresh(
    matrix: Stored, dual: Dual, free: Array, ridge: Scalar, rhs: Array
) -> tuple[Array, Array]:
    """The x of the free system, and Kx."""

    def solve(system: FreeSystem, rhs: Array) -> Array:
        return system.solver(largest(ridge, _LEAST_RIDGE * system.scale), by_cholesky)(rhs)

    x = solve_free_system(matrix, dual, free, rhs, solve, len(dual), _SIZES)
    return x, matrix.multiply(x)


def _host_solver(matrix: Stored, dual: Dual) -> Callable[..., tuple[Array, Array]]:
    """`_afresh`, but from the last factor for as long as that is cheaper and as accurate."""
    kept, least = None, _LEAST_RIDGE * abs(matrix.values.diagonal())
    memory = np.empty(matrix.values.size)  # for every factor, since fresh pages are slow to touch

    def solve(free: Array, ridge: float, rhs: Array) -> tuple[Array, Array]:
        nonlocal kept
        if np.count_nonzero(free) < _FEWEST_TO_UPDATE:
            return _afresh(matrix, dual, free, ridge, rhs)
        ridge = max(ridge, least[free].max() if ridge < least.max() else 0)
        if is_fresh := kept is None or not kept.suits(free, ridge):
            kept = KeptFactor(matrix.values, dual, free, ridge, memory)
        x = kept.solve(free, rhs)
        product = matrix.multiply(x)
        if is_fresh or spread(free, rhs - product - ridge * x) <= _UPDATE_ERROR * spread(free, rhs):
            return x, product
        kept = None
        return solve(free, ridge, rhs)

    def spread(free: Array, values: Array) -> float:
        groups = dual.by_group(free, False)
        return np.max([np.ptp(values[member]) for member in groups if member.any()])

    return solve


def _maximise(goal: Goal, part: Part) -> Move:
    dual, xp, tolerance = part.dual, namespace(part.beta), goal.gap / 2
    matrix, n, n_groups = Stored(part.matrix.dense()), len(dual), len(dual.totals)
    width, is_support = dual.upper - dual.lower, part.beta != 0
    sizes = xp.where(is_support, xp.where(width < np.inf, width, abs(part.beta)), 0)
    total_size, n_support, *totals = dual.shards.reduce(
        [sizes, is_support, *dual.by_group(part.beta)]
    )
    first_sigma = total_size / n_support / largest(part.gap, tolerance)

    solve = _host_solver(matrix, dual) if xp is np else functools.partial(_afresh, matrix, dual)

    def next_free(search: _Search, g: Array) -> tuple[Array, Array, Scalar]:
        """What stayed in the box, and few enough violators that the system does not grow much.

        Also g's offset from its threshold, and whether a group has lost its last free variable.
        """
        beta, was_free = search.point.beta, search.free
        thresholds, counts, _ = dual.thresholds(beta, g, was_free)
        offset = g - dual.spread(thresholds)
        is_content = was_free | (beta == xp.where(offset > 0, dual.upper, dual.lower))
        pull = scores_of(xp.where(is_content, 0, abs(offset)), tolerance)
        worst = pull[
            top(pull, min(n, _MOST_FREED))[
                xp.minimum(32 + 0.5 * sum(counts), min(n, _MOST_FREED) - 1).astype(int)
            ]
        ]
        freed = (pull >= worst) & (pull > 0.25) & (search.attempts < _FREEING_STEPS)
        return freed | (was_free & (dual.lower <= beta) & (beta <= dual.upper)), offset, counts

    def step(search: _Search) -> _Search:
        centre, start, sigma = search.centre, search.point, search.sigma

        def gradient(point: _Point) -> Array:
            return point.g - (point.beta - centre.beta) / sigma

        free, offset, counts_before = next_free(search, gradient(start))
        # The free variables restore each group's sum in equal shares; the solve corrects those.
        pinned = xp.minimum(xp.maximum(start.beta, dual.lower), dual.upper)
        sums = dual.shards.reduce(dual.by_group(pinned) + dual.by_group(free, False))
        counts = sums[n_groups:]
        shares = [
            (total - found) / n for total, found, n in zip(totals, sums, counts, strict=False)
        ]
        beta = xp.where(free, pinned + dual.spread(shares), pinned)
        point = _Point(beta, start.g - matrix.multiply(beta - start.beta))
        change, product = solve(free, 1 / sigma, gradient(point))
        point = _Point(xp.where(free, beta + change, beta), point.g - product)

        is_outside = ~((dual.lower <= point.beta) & (point.beta <= dual.upper))
        thresholds = gradient(start) - offset
        gains = (point.beta - centre.beta) * ((centre.g + point.g) / 2 - thresholds)
        n_outside, gain, *maxima = dual.shards.reduce([is_outside, gains], dual.ends(*point))
        is_stranded = functools.reduce(
            xp.logical_or,
            [(now == 0) & (before > 0) for now, before in zip(counts, counts_before, strict=True)],
        )
        accepts = (n_outside == 0) & (gain > 0) & ~is_stranded
        rejects = ~accepts & ((n_outside == 0) | is_stranded | ~(gain == gain))
        centre = choose(accepts, point, centre)
        restarts = accepts | rejects
        return _Search(
            centre=centre,
            point=choose(restarts, centre, point),
            free=choose(restarts, dual.is_free(centre.beta), free),
            sigma=sigma * first_that_holds((accepts, 10.0), (rejects, 0.1), otherwise=1.0),
            attempts=choose(restarts, 0, search.attempts + 1),
            taken=search.taken + 1,
            steps=search.steps + sum(counts) + 1,
            work=search.work + step_work(sum(counts)),
            gap=choose(accepts, Extremes.of(maxima).gap, search.gap),
        )

    def is_open(search: _Search) -> Scalar:
        is_in_range = abs(xp.log(search.sigma / first_sigma)) < np.log(_SIGMA_RANGE)
        has_time = (search.taken < _MOST_STEPS) & (search.steps < goal.max_steps)
        return (search.gap > tolerance) & is_in_range & has_time

    start, work = _Point(part.beta, dual.p), n * n * part.matrix.entry_cost
    search = _Search(start, start, dual.is_free(part.beta), first_sigma, 0, 0, 0.0, work, part.gap)
    search = loop(is_open, step, search)
    return Move(search.centre.beta, search.steps, search.work)
