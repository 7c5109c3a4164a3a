"""Block ascent: choose a few variables, solve for them alone, and update f with the changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._dual import Dual, middle
from jaxsvm._gram.cache import RowCache
from jaxsvm._gram.matrix import Computed, Matrix
from jaxsvm._gram.rows import take


class Effort(NamedTuple):
    steps: Any
    entries: Any = 0.0  # of the kernel
    other: Any = 0.0  # roughly the nanoseconds that a CPU spends on everything else

    def work(self, entry_cost: float) -> Any:
        return self.entries * entry_cost + self.other

    def plus(self, more: "Effort") -> "Effort":
        return Effort(*(mine + theirs for mine, theirs in zip(self, more, strict=True)))


class Move(NamedTuple):
    """Where a round of any method ends."""

    beta: Array
    f: Array
    memory: Any  # what the method wants back for its next round
    effort: Effort
    cache: RowCache | None = None


# Takes a part's matrix, its dual and its β, at which f counts as 0. Returns the new β.
PartSolver = Callable[[Matrix, Dual, Array], tuple[Array, Effort]]


def first_working_set(n_variables: int, size: int) -> Array:
    """Variables spread evenly, or all of them if they fit. An index past the end is no variable."""
    return jnp.arange(size, dtype=jnp.int32) * max(1, n_variables // size)


def select(dual: Dual, beta: Array, g: Array, previous: Array) -> Array:
    """The worst violators at both ends, then half of the previous set, free variables first."""
    n, size = len(beta), len(previous)
    if n <= size:
        return previous
    usefulness, candidates = _rank(dual, beta, g, previous)
    usefulness, kept = lax.top_k(usefulness, size // 2)
    chosen = [jnp.where(usefulness > 0, take(previous, kept), n)]
    unchosen = jnp.ones(n, bool)
    for scores in candidates:
        unchosen = unchosen.at[chosen[0]].set(False, mode="drop")
        values, index = lax.top_k(
            jnp.where(unchosen, scores, -jnp.inf), size // 2 // len(candidates)
        )
        chosen.insert(0, jnp.where(values > -jnp.inf, index, n))
    # Interleaved by rank, so that the next round keeps the best of every list.
    return jnp.concatenate([jnp.stack(chosen[:-1], axis=1).ravel(), chosen[-1]])


def _rank(dual: Dual, beta: Array, g: Array, previous: Array) -> tuple[Array, list[Array]]:
    """Scores for keeping each previous variable, and for each end of each group.

    Only their order matters, and `top_k` is a hundred times faster in float32.
    """
    top, bottom = dual.extremes(beta, g)
    score = (g - dual.spread(middle(top, bottom))) / jnp.maximum(jnp.max(top - bottom), 1e-300)
    score = score.clip(-1e30, 1e30).astype("float32")
    can_rise, can_fall = beta < dual.upper, beta > dual.lower
    usefulness = take(can_rise.astype("float32") + can_fall, previous) * (previous < len(beta))
    ends = (can_rise, score), (can_fall, -score)
    return usefulness, [
        jnp.where(group & can, s, -jnp.inf) for group in dual.members for can, s in ends
    ]


def improve(matrix: Matrix, dual: Dual, move: Move, solve_part: PartSolver) -> Move:
    """One round. The working set is the move's memory, and sets the size of the next."""
    g, shards = dual.gradient(move.f), dual.shards
    index = select(dual, move.beta, g, move.memory)
    part, start = _restricted(dual, move.beta, g, index)
    rows = index // dual.copies
    solved, effort = solve_part(matrix.part(rows), part, start)
    change = shards.own(solved - start)
    update = Effort(0, jnp.sum(solved != start) * float(len(move.f)), 5e4 + 10.0 * len(g))
    if move.cache is not None and isinstance(matrix, Computed):
        cache, f_change = move.cache.multiply(matrix, rows, change)
    else:
        cache, f_change = None, matrix.multiply(rows, change)
    beta = move.beta.at[index].set(shards.own(solved), mode="drop")
    return Move(beta, move.f + f_change, index, move.effort.plus(effort).plus(update), cache)


def _restricted(dual: Dual, beta: Array, g: Array, index: Array) -> tuple[Dual, Array]:
    """The dual of the given variables of every shard, with the rest held; and their β."""
    start, p, lower, upper = (
        dual.shards.gather(jnp.where(index < len(g), take(x, index), 0))
        for x in (beta, g, dual.lower, dual.upper)
    )
    group = None if dual.group is None else dual.shards.gather(take(dual.group, index))
    part = Dual(p, lower, upper, dual.total, group)
    return part.replace(total=part.group_sum(start)), start
