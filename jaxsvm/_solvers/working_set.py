"""What the methods share: a round's terms, and the choice of a few variables to solve for alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsvm._gram.matrix import Matrix
from jaxsvm._qp.dual import Dual
from jaxsvm._runtime.executors import Array, Scalar, namespace, put, take, top


class Part(NamedTuple):
    """A dual to improve from `beta`, at which its g is its p and every threshold is about 0."""

    matrix: Matrix
    dual: Dual
    beta: Array
    gap: Scalar


class Goal(NamedTuple):
    gap: Scalar
    max_steps: Scalar


class Move(NamedTuple):
    """Where a round of any method ends."""

    beta: Array
    steps: Scalar
    work: Scalar  # roughly the nanoseconds that a CPU takes for it
    carry: Any = None  # what the method wants back for its next round
    # If the method knows them: the change of g, and each variable's distance travelled.
    update: tuple[Array, Array] | None = None


def first_working_set(n_variables: int, size: int) -> Array:
    return np.arange(size, dtype=np.int32) * (n_variables // size)


def scores_of(g: Array, gap: Scalar) -> Array:
    """g in float32, in which selection is many times faster. Its thresholds must be about 0."""
    xp = namespace(g, gap)
    return xp.maximum(xp.minimum(g / xp.maximum(gap, 1e-300), 1e25), -1e25).astype("float32")


@functools.lru_cache(maxsize=8)
def _penalties(n: int) -> np.ndarray:
    """What puts each variable behind all that are eligible."""
    return (1e30 * (1 + np.random.default_rng(0).random(n))).astype("float32")


def select(dual: Dual, beta: Array, scores: Array, previous: Array, size: int) -> Array:
    """The worst violators at both ends, then half of the previous set, free variables first."""
    xp, rank = namespace(beta), np.arange(len(previous), dtype="float32") / len(previous)
    lower, kept_beta, upper = (take(x, previous) for x in (dual.lower, beta, dual.upper))
    usefulness = (lower < kept_beta).astype("float32") + (kept_beta < upper)
    kept = take(previous, top(usefulness - rank, min(len(previous), size // 2)))
    # NumPy selects slowly among equal scores, and masks slowly with `where`.
    penalty, chosen = _penalties(len(beta)), [kept]
    ends: tuple[Array, Array] | list[Array]
    ends = scores - (beta >= dual.upper) * penalty, -scores - (beta <= dual.lower) * penalty
    others = [] if dual.group is None else [dual.group * penalty, ~dual.group * penalty]
    ends = [end - other for end in ends for other in others] or ends
    for end in ends:
        chosen.append(
            top(put(end, xp.concatenate(chosen), -np.inf), (size - len(kept)) // len(ends))
        )
    # Interleaved by rank, so that the next round keeps the best of every list.
    return xp.concatenate([xp.stack(chosen[1:], axis=1).ravel(), kept])


def restricted(matrix: Matrix, dual: Dual, beta: Array, g: Array, index: Array) -> Part:
    """The problem of the given variables of every shard, with the rest held."""
    vectors: list[Any] = [
        None if x is None else take(x, index) for x in (beta, g, dual.lower, dual.upper, dual.group)
    ]
    start, g, lower, upper, group = dual.shards.gather(vectors)
    part = Dual(g, lower, upper, dual.totals, group)
    extremes = part.extremes(start, g)
    rows = index if dual.copies == 1 else index // dual.copies
    centred = part.with_p(g - part.spread(extremes.middles))
    return Part(matrix.take(rows).gathered(), centred, start, extremes.gap)


def improve_part(whole: Part, index: Array, improve: Callable[[Part], Move]) -> Move:
    """Improve the given variables alone."""
    matrix, dual, beta, _ = whole
    move = improve(restricted(matrix, dual, beta, dual.p, index))
    return move._replace(beta=put(beta, index, dual.shards.own(move.beta)), update=None)


def with_a_row_each(part: Part) -> Part:
    """The same problem with a row of its matrix for each variable."""
    if part.dual.copies == 1:
        return part
    rows = np.arange(len(part.dual)) // part.dual.copies
    return part._replace(matrix=part.matrix.take(rows), dual=part.dual.replace(copies=1))
