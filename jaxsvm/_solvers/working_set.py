"""Block ascent: choose a few variables, solve for them alone, and update f with the changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._dual import Dual
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import take


class Effort(NamedTuple):
    steps: Any
    entries: Any = 0.0  # of the kernel
    other: Any = 0.0  # roughly the nanoseconds that a CPU spends on everything else

    def plus(self, more: "Effort") -> "Effort":
        return Effort(*(mine + theirs for mine, theirs in zip(self, more, strict=True)))


class Move(NamedTuple):
    """Where a round of any method ends."""

    beta: Array
    f: Array
    memory: Any  # what the method wants back for its next round
    effort: Effort


# Takes a part's matrix, its dual and its β, at which f counts as 0. Returns the new β.
PartSolver = Callable[[Matrix, Dual, Array], tuple[Array, Effort]]


def first_working_set(n_variables: int, size: int) -> Array:
    """Variables spread evenly, or all of them if they fit. An index past the end is no variable."""
    return jnp.arange(size, dtype=jnp.int32) * max(1, n_variables // size)


def select(dual: Dual, beta: Array, g: Array, previous: Array) -> Array:
    """Half of the previous set, free variables first, after the worst violators at both ends."""
    n, size = len(beta), len(previous)
    if n <= size:
        return previous
    top, bottom = dual.extremes(beta, g)
    # Only the order matters, and top_k is a hundred times faster in float32.
    score = ((g - dual.spread(jnp.maximum(top, -1e300))) / jnp.max(top - bottom)).astype("float32")
    score = score.clip(-1e30, 1e30)
    can_rise, can_fall = beta < dual.upper, beta > dual.lower

    usefulness = take(can_rise, previous).astype("float32") + take(can_fall, previous)
    usefulness, kept = lax.top_k(jnp.where(previous < n, usefulness, 0), size // 2)
    chosen = [jnp.where(usefulness > 0, previous[kept], n)]
    unchosen = jnp.ones(n, bool)
    for group in dual.members:
        for movable, sign in ((can_rise, 1), (can_fall, -1)):
            unchosen = unchosen.at[chosen[0]].set(False, mode="drop")
            candidates = jnp.where(group & movable & unchosen, sign * score, -jnp.inf)
            values, index = lax.top_k(candidates, size // 4 // len(dual.total))
            chosen.insert(0, jnp.where(values > -jnp.inf, index, n))
    # Interleaved by rank, so that the next round keeps the best of every list.
    return jnp.concatenate([jnp.stack(chosen[:-1], axis=1).ravel(), chosen[-1]])


def improve(matrix: Matrix, dual: Dual, move: Move, solve_part: PartSolver) -> Move:
    """One round. The working set is the move's memory, and sets the size of the next."""
    g, shards = dual.gradient(move.f), dual.shards
    index = select(dual, move.beta, g, move.memory)
    rows, exists = index // dual.copies, index < len(g)
    start, p, lower, upper = (
        shards.gather(jnp.where(exists, take(x, index), 0))
        for x in (move.beta, g, dual.lower, dual.upper)
    )
    group = None if dual.group is None else shards.gather(take(dual.group, index))
    part = Dual(p, lower, upper, dual.total, group)
    part = part.replace(total=part.group_sum(start))
    solved, effort = solve_part(matrix.part(rows), part, start)

    change = shards.own(solved - start)
    entries = jnp.sum(solved != start) * float(len(move.f))
    return Move(
        beta=move.beta.at[index].set(shards.own(solved), mode="drop"),
        f=move.f + matrix.multiply(rows, change),
        memory=index,
        effort=move.effort.plus(effort).plus(Effort(0, entries, 3e4 + 10.0 * len(g))),
    )
