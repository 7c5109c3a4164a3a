"""The inner loop of SMO: second-order two-variable steps on a small block that is in memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import as_one_kernel

_SIMD_WIDTH = 16


class Lanes(NamedTuple):
    """How a device reads, writes and searches a vector that has one entry per variable."""

    get: Callable[[Array, Array], Array]
    put: Callable[[Array, Array, Array], Array]
    argmax: Callable[[Array], Array]


class Block(NamedTuple):
    """A small dual without its matrix, scaled so that its KKT gap is 1."""

    g: Array  # in the dtype of the matrix, as is `diagonal`
    diagonal: Array
    beta: Array  # float64, as are the bounds, so that the sums stay exact
    lower: Array
    upper: Array
    group: Array | None
    unit: Array  # the gap before scaling
    tolerance: Array
    max_steps: Array


class Walk(NamedTuple):
    g: Array
    beta: Array
    can_rise: Array  # 0 where the variable can rise, else −inf
    can_fall: Array
    turn: Array
    idle_turns: Array
    steps: Array


def start_walk(block: Block) -> Walk:
    def allowed(mask: Array) -> Array:
        return jnp.where(mask, 0, -jnp.inf).astype(block.g.dtype)

    zero = jnp.zeros((), jnp.int32)
    can_rise, can_fall = allowed(block.beta < block.upper), allowed(block.beta > block.lower)
    return Walk(block.g, block.beta, can_rise, can_fall, zero, zero, zero)


def is_walking(block: Block, walk: Walk) -> Array:
    return (walk.idle_turns < (1 if block.group is None else 2)) & (walk.steps < block.max_steps)


def take_step(lanes: Lanes, row: Callable[[Array], Array], block: Block, walk: Walk) -> Walk:
    """Raise the worst violator i, and lower the partner j that gains the most with it."""
    get, put, argmax = lanes
    g, limits = walk.g, jnp.finfo(walk.g.dtype)
    rising, falling = g + walk.can_rise, g - walk.can_fall
    if block.group is not None:  # two groups take turns
        rising = jnp.where(block.group == walk.turn, rising, -jnp.inf)
        falling = jnp.where(block.group == walk.turn, falling, jnp.inf)

    i = argmax(rising)
    row_i = row(i)
    slope = get(rising, i) - falling
    both = get(block.diagonal, i) + block.diagonal
    curvature = both - 2 * row_i
    least = limits.eps * jnp.abs(both) + limits.tiny**0.5
    curvature = jnp.where(curvature > least, curvature, least)
    j = argmax(jnp.where(slope > block.tolerance, slope * slope / curvature, -1))
    moves = get(slope, j) > block.tolerance

    beta_i, beta_j = get(walk.beta, i), get(walk.beta, j)
    upper_i, lower_j = get(block.upper, i), get(block.lower, j)
    room_i, room_j = upper_i - beta_i, beta_j - lower_j
    size = (get(slope, j) / get(curvature, j)).astype(beta_i.dtype) * block.unit
    size = jnp.where(moves, jnp.minimum(size, jnp.minimum(room_i, room_j)), 0)
    # Bounds are reached by selection, not by arithmetic, which would leave crumbs.
    reach = size * (1 + 1e-13)
    beta_i = jnp.where(moves & (reach >= room_i), upper_i, beta_i + size)
    beta_j = jnp.where(moves & (reach >= room_j), lower_j, beta_j - size)

    def allowed(condition: Array) -> Array:
        return jnp.where(condition, 0, -jnp.inf).astype(g.dtype)

    can_rise = put(walk.can_rise, i, allowed(beta_i < upper_i))
    can_fall = put(walk.can_fall, j, allowed(beta_j > lower_j))
    return Walk(
        g=g - (size / block.unit).astype(g.dtype) * (row_i - row(j)),
        beta=put(put(walk.beta, i, beta_i), j, beta_j),
        can_rise=put(can_rise, j, allowed(beta_j < get(block.upper, j))),
        can_fall=put(can_fall, i, allowed(beta_i > get(block.lower, i))),
        turn=1 - walk.turn,
        idle_turns=jnp.where(moves, 0, walk.idle_turns + 1),
        steps=walk.steps + moves,
    )


def run_steps(lanes: Lanes, row: Callable[[Array], Array], block: Block) -> tuple[Array, Array]:
    """Step until the gap is within tolerance. Returns β and the number of steps."""
    step = functools.partial(take_step, lanes, row, block)
    walk = lax.while_loop(functools.partial(is_walking, block), step, start_walk(block))
    return walk.beta, walk.steps


def _packed_argmax(values: Array) -> Array:
    """The place of a value within rounding of the largest, in one vectorised pass.

    The place is written into the low bits of each value, and the values compared as integers.
    """
    integer: Any = jnp.int32 if values.dtype == jnp.float32 else jnp.int64
    bits = lax.bitcast_convert_type(values, integer)
    ordered = jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)
    low_bits = 2 ** (len(values) - 1).bit_length() - 1
    keys = ordered & ~low_bits | jnp.arange(len(values), dtype=integer)
    # XLA vectorises an elementwise maximum, but not a reduction.
    best = functools.reduce(lax.max, jnp.split(keys, len(values) // _SIMD_WIDTH)).max()
    return (best & low_bits).astype(jnp.uint32)


def _get(values: Array, place: Array) -> Array:
    return lax.dynamic_index_in_dim(values, place, keepdims=False)


INDEXED = Lanes(
    get=_get,
    put=lambda values, place, value: lax.dynamic_update_index_in_dim(values, value, place, 0),
    argmax=_packed_argmax,
)


def _places(values: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, values.shape, 0)


# A GPU's registers cannot be indexed, so a place is a mask.
MASKED = Lanes(
    get=lambda values, place: jnp.where(_places(values) == place, values, 0).sum(),
    put=lambda values, place, value: jnp.where(_places(values) == place, value, values),
    argmax=lambda values: jnp.where(values == values.max(), _places(values), 0).max(),
)


def solve_on_cpu(matrix: Array, block: Block) -> tuple[Array, Array]:
    return as_one_kernel(lambda K, b: run_steps(INDEXED, lambda i: _get(K, i), b), matrix, block)
