"""The inner loop of SMO: second-order two-variable steps on a small block that is in memory.

The choice of the pair is that of Fan, Chen and Lin (JMLR, 2005), which LIBSVM uses.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_SIMD_WIDTH = 16
# A variable's marks are its group's bit if it can rise, plus the next bit if it can fall.
FIRST_GROUP, SECOND_GROUP = 1, 4


class Lanes(NamedTuple):
    """How a device reads, writes and searches a vector that has one entry per variable."""

    get: Callable[[Array, Array], Array]
    put: Callable[[Array, Array, Array], Array]
    argmax: Callable[[Array], Array]
    # Vectors that the step computed, in a form that `get` can read until the next call.
    share: Callable[..., tuple[Array, ...]] = lambda *vectors: vectors
    # Scalars, before the vectors that they came from are written.
    settle: Callable[[tuple[Array, ...]], tuple[Array, ...]] = lambda scalars: scalars


class Block(NamedTuple):
    """A small dual without its matrix, scaled so that its KKT gap is 1.

    In the fused kernel its vectors are references to memory, so `[...]` reads a whole one.
    """

    g: Array  # in the dtype of the matrix, as is `diagonal`
    diagonal: Array
    beta: Array  # float64, as are the bounds, so that the sums stay exact
    lower: Array
    upper: Array
    group: Array  # `FIRST_GROUP` or `SECOND_GROUP` for each variable
    n_groups: Array
    gap: Array  # before scaling
    tolerance: Array
    max_steps: Array


class Walk(NamedTuple):
    g: Array
    beta: Array
    marks: Array
    turn: Array  # the group that moves next
    idle_turns: Array
    steps: Array


def _marks(group: Array, beta: Array, lower: Array, upper: Array) -> Array:
    return group * ((beta < upper).astype(jnp.int32) + 2 * (beta > lower).astype(jnp.int32))


def start_walk(block: Block) -> Walk:
    zero, beta = jnp.zeros((), jnp.int32), block.beta[...]
    marks = _marks(block.group[...], beta, block.lower[...], block.upper[...])
    return Walk(block.g[...], beta, marks, zero + FIRST_GROUP, zero, zero)


def is_walking(block: Block, walk: Walk) -> Array:
    return (walk.idle_turns < block.n_groups) & (walk.steps < block.max_steps)


def take_step(lanes: Lanes, row: Callable[[Array], Array], block: Block, walk: Walk) -> Walk:
    """Raise the worst violator i, and lower the partner j that gains the most with it."""
    get, put, argmax, share, settle = lanes
    g, limits = walk.g, jnp.finfo(walk.g.dtype)
    rising = jnp.where(walk.marks & walk.turn > 0, g, -jnp.inf)
    falling = jnp.where(walk.marks & 2 * walk.turn > 0, g, jnp.inf)

    (shared_rising,) = share(rising)
    i = argmax(rising)
    row_i = row(i)
    slope = get(shared_rising, i) - falling
    both = get(block.diagonal, i) + block.diagonal[...]
    curvature = both - 2 * row_i
    least = limits.eps * jnp.abs(both) + limits.tiny**0.5
    curvature = jnp.where(curvature > least, curvature, least)
    gain = jnp.where(slope > block.tolerance, slope * slope / curvature, -1)
    slope, curvature, beta = share(slope, curvature, walk.beta)
    j = argmax(gain)
    moves = get(slope, j) > block.tolerance

    beta_i, beta_j = get(beta, i), get(beta, j)
    upper_i, lower_j = get(block.upper, i), get(block.lower, j)
    room_i, room_j = upper_i - beta_i, beta_j - lower_j
    size = (get(slope, j) / get(curvature, j)).astype(beta_i.dtype) * block.gap
    size = jnp.where(moves, jnp.minimum(size, jnp.minimum(room_i, room_j)), 0)
    # Bounds are reached by selection, not by arithmetic, which would leave crumbs.
    reach = size * (1 + 1e-13)
    beta_i = jnp.where(moves & (reach >= room_i), upper_i, beta_i + size)
    beta_j = jnp.where(moves & (reach >= room_j), lower_j, beta_j - size)

    # Without a move, the two places may be of the other group.
    marks_i = _marks(get(block.group, i), beta_i, get(block.lower, i), upper_i)
    marks_j = _marks(get(block.group, j), beta_j, lower_j, get(block.upper, j))
    length = (size / block.gap).astype(g.dtype)
    i, j, beta_i, beta_j, marks_i, marks_j, length, moves = settle(
        (i, j, beta_i, beta_j, marks_i, marks_j, length, moves)
    )
    return Walk(
        g=g - length * (row(i) - row(j)),
        beta=put(put(walk.beta, i, beta_i), j, beta_j),
        marks=put(put(walk.marks, i, marks_i), j, marks_j),
        turn=walk.turn ^ (block.n_groups - 1) * (FIRST_GROUP ^ SECOND_GROUP),
        idle_turns=jnp.where(moves, 0, walk.idle_turns + 1),
        steps=walk.steps + moves,
    )


def run_steps(lanes: Lanes, row: Callable[[Array], Array], block: Block) -> tuple[Array, Array]:
    """Step until the gap is within tolerance. Returns β and the number of steps."""
    step = functools.partial(take_step, lanes, row, block)
    walk = lax.while_loop(functools.partial(is_walking, block), step, start_walk(block))
    return walk.beta, walk.steps


def packed_argmax(largest: Callable[[Array], Array], values: Array) -> Array:
    """The place of a value within rounding of the largest, in one reduction.

    The place is written into the low bits of each value, and the values compared as integers.
    """
    integer = jnp.int32 if values.dtype == jnp.float32 else jnp.int64
    bits = lax.bitcast_convert_type(values, integer)
    ordered = jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)
    low_bits = 2 ** (len(values) - 1).bit_length() - 1
    best = largest(ordered & ~low_bits | jnp.arange(len(values), dtype=integer))
    return (best & low_bits).astype(jnp.uint32)


def _vectorised_max(keys: Array) -> Array:
    # XLA vectorises an elementwise maximum, but not a reduction.
    while len(keys) > _SIMD_WIDTH:
        ways = next(k for k in (8, 4, 2, 3, 5, 7) if len(keys) % (k * _SIMD_WIDTH) == 0)
        keys = functools.reduce(lax.max, lax.split(keys, [len(keys) // ways] * ways))
    return keys.max()


def _through_one_buffer(scalars: tuple[Array, ...]) -> tuple[Array, ...]:
    """The same values, from a reduction, which XLA computes once.

    It would otherwise derive them anew inside each write, and so copy the vector beforehand.
    """
    line = lax.concatenate([x.astype(float)[None] for x in scalars], 0)
    line = jnp.where(jnp.arange(2)[:, None] == 0, line, -jnp.inf).max(axis=0)
    return tuple(line[k].astype(x.dtype) for k, x in enumerate(scalars))


def _get(values: Array, place: Array) -> Array:
    return lax.dynamic_index_in_dim(values, place, keepdims=False)


INDEXED = Lanes(
    get=_get,
    put=lambda values, place, value: lax.dynamic_update_index_in_dim(values, value, place, 0),
    argmax=functools.partial(packed_argmax, _vectorised_max),
    settle=_through_one_buffer,
)


def _places(values: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, values.shape, 0)


# A GPU's registers cannot be indexed, so a place is a mask.
MASKED = Lanes(
    get=lambda values, place: jnp.where(_places(values) == place, values, 0).sum(
        dtype=values.dtype
    ),
    put=lambda values, place, value: jnp.where(_places(values) == place, value, values),
    argmax=lambda values: jnp.where(values == values.max(), _places(values), 0).max(),
)


def solve_plain(matrix: Array, block: Block) -> tuple[Array, Array]:
    return run_steps(INDEXED, lambda i: _get(matrix, i), block)


def solve_packed(n_rows: Array, memory: Array, block: Block) -> tuple[Array, Array]:
    """`solve_plain` for the matrix of `n_rows` at the start of a larger square's flat memory.

    What follows a row's end reaches only spare variables, and those read the last row.
    """

    def row(i: Array) -> Array:
        start = lax.min(i, n_rows - 1) * n_rows
        return lax.dynamic_slice_in_dim(memory, start, len(block.g), allow_negative_indices=False)

    return run_steps(INDEXED, row, block)
