"""The inner loop of SMO: second-order two-variable steps on a small block that is in memory.

The choice of the pair is that of Fan, Chen and Lin (JMLR, 2005), which LIBSVM uses.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array, lax

_SIMD_WIDTH = 16
_STRETCH = 128  # variables that a packed loop works on at a time
# This one release, which Colab has, writes part of a vector by copying it all, an entry at a time.
_WRITES_IN_PLACE = jaxlib.__version__ != "0.11.1"
# A variable's marks are its group's bit if it can rise, plus the next bit if it can fall.
FIRST_GROUP, SECOND_GROUP = 1, 4

Read = Callable[[Any], Array]  # gives the entries in hand of a vector, or of a row of the matrix
Formula = Callable[[Read], Array]  # works entry by entry on what it reads


def _whole(vector: Any) -> Array:
    return vector[...]


class Lanes(NamedTuple):
    """How a device reads, writes and searches a vector that has one entry per variable."""

    get: Callable[[Any, Array], Array]
    put: Callable[[Array, Array, Array], Array]
    argmax: Callable[[Formula], Array]  # of integers
    subtract: Callable[[Array, Formula], Array] = lambda vector, formula: vector - formula(_whole)
    # Vectors that the steps change, in a form that `get` can read until the next call.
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
    return group * (beta < upper) + (group + group) * (beta > lower)


def start_walk(block: Block) -> Walk:
    zero, beta = jnp.zeros((), jnp.int32), block.beta[...]
    marks = _marks(block.group[...], beta, block.lower[...], block.upper[...])
    return Walk(block.g[...], beta, marks, zero + FIRST_GROUP, zero, zero)


def is_walking(block: Block, walk: Walk) -> Array:
    return (walk.idle_turns < block.n_groups) & (walk.steps < block.max_steps)


def take_step(lanes: Lanes, row: Callable[[Array], Any], block: Block, walk: Walk) -> Walk:
    """Raise the worst violator i, and lower the partner j that gains the most with it."""
    get, put, argmax, subtract, share, settle = lanes
    limits = jnp.finfo(walk.g.dtype)
    g, marks, beta = share(walk.g, walk.marks, walk.beta)

    def rising(read: Read, g: Array, marks: Array) -> Array:
        return jnp.where(read(marks) & walk.turn > 0, read(g), -jnp.inf)

    i = argmax(lambda read: _in_order(rising(read, walk.g, walk.marks)))
    top, diagonal_i, row_i = rising(lambda x: get(x, i), g, marks), get(block.diagonal, i), row(i)

    def slope_and_curvature(read: Read, g: Array, marks: Array) -> tuple[Array, Array]:
        slope = top - jnp.where(read(marks) & (walk.turn + walk.turn) > 0, read(g), jnp.inf)
        both = diagonal_i + read(block.diagonal)
        curvature = both - 2 * read(row_i)
        least = limits.eps * jnp.abs(both) + limits.tiny**0.5
        return slope, jnp.where(curvature > least, curvature, least)

    def gain(read: Read) -> Array:
        slope, curvature = slope_and_curvature(read, walk.g, walk.marks)
        return _bits(jnp.where(slope > block.tolerance, slope * slope / curvature, -1))

    j = argmax(gain)
    slope, curvature = slope_and_curvature(lambda x: get(x, j), g, marks)
    moves = slope > block.tolerance

    beta_i, beta_j = get(beta, i), get(beta, j)
    upper_i, lower_j = get(block.upper, i), get(block.lower, j)
    room_i, room_j = upper_i - beta_i, beta_j - lower_j
    size = (slope / curvature).astype(beta_i.dtype) * block.gap
    size = jnp.where(moves, jnp.minimum(size, jnp.minimum(room_i, room_j)), 0)
    # Bounds are reached by selection, not by arithmetic, which would leave crumbs.
    reach = size * (1 + 1e-13)
    beta_i = jnp.where(moves & (reach >= room_i), upper_i, beta_i + size)
    beta_j = jnp.where(moves & (reach >= room_j), lower_j, beta_j - size)

    # Without a move, the two places may be of the other group.
    marks_i = _marks(get(block.group, i), beta_i, get(block.lower, i), upper_i)
    marks_j = _marks(get(block.group, j), beta_j, lower_j, get(block.upper, j))
    length = (size / block.gap).astype(walk.g.dtype)
    i, j, beta_i, beta_j, marks_i, marks_j, length, moves = settle(
        (i, j, beta_i, beta_j, marks_i, marks_j, length, moves)
    )
    return Walk(
        g=subtract(walk.g, lambda read: length * (read(row(i)) - read(row(j)))),
        beta=put(put(walk.beta, i, beta_i), j, beta_j),
        marks=put(put(walk.marks, i, marks_i), j, marks_j),
        turn=walk.turn ^ (block.n_groups - 1) * (FIRST_GROUP ^ SECOND_GROUP),
        idle_turns=jnp.where(moves, 0, walk.idle_turns + 1),
        steps=walk.steps + moves,
    )


def run_steps(lanes: Lanes, row: Callable[[Array], Any], block: Block) -> tuple[Array, Array]:
    """Step until the gap is within tolerance. Returns β and the number of steps."""
    step = functools.partial(take_step, lanes, row, block)
    walk = lax.while_loop(functools.partial(is_walking, block), step, start_walk(block))
    return walk.beta, walk.steps


def _bits(values: Array) -> Array:
    """Integers that are in the order of the values, where those are not negative."""
    return lax.bitcast_convert_type(values, _integer_like(values))


def _in_order(values: Array) -> Array:
    """`_bits` for values of either sign."""
    bits = _bits(values)
    return lax.select(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _integer_like(values: Array) -> Any:
    return np.int32 if values.dtype == np.float32 else np.int64


def _keys(ranks: Array, size: int, first: Array | None = None) -> Array:
    """With their places, which are below `size`, in the low bits. One reduction then finds both."""
    places = lax.iota(ranks.dtype, len(ranks))
    return ranks & ~_low_bits(size) | (places if first is None else places + first)


def _low_bits(size: int) -> int:
    return 2 ** (size - 1).bit_length() - 1


def keyed_argmax(largest: Callable[[Array], Array], formula: Formula) -> Array:
    size = len(values := formula(_whole))
    return (largest(_keys(values, size)) & _low_bits(size)).astype(jnp.uint32)


def _vectorised_max(keys: Array, width: int = _SIMD_WIDTH) -> Array:
    # XLA vectorises an elementwise maximum, but not a reduction.
    while len(keys) > width:
        ways = next(k for k in (8, 4, 2, 3, 5, 7) if len(keys) % (k * width) == 0)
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


def _put(values: Array, place: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(values, value, place, 0)


def _places(values: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, values.shape, 0)


def _masked_argmax(formula: Formula) -> Array:
    values = formula(_whole)
    return jnp.where(values == values.max(), _places(values), 0).max()


# A GPU's registers cannot be indexed, so a place is a mask.
MASKED = Lanes(
    get=lambda values, place: jnp.where(_places(values) == place, values, 0).sum(
        dtype=values.dtype
    ),
    put=lambda values, place, value: jnp.where(_places(values) == place, value, values),
    argmax=_masked_argmax,
)
INDEXED = Lanes(
    get=_get,
    put=_put if _WRITES_IN_PLACE else MASKED.put,
    argmax=functools.partial(keyed_argmax, _vectorised_max),
    settle=_through_one_buffer,
)


def solve_plain(matrix: Array, block: Block) -> tuple[Array, Array]:
    return run_steps(INDEXED, lambda i: _get(matrix, i), block)


class Packed(NamedTuple):
    """The matrix of the variables from `first` to `last`, in a larger flat memory."""

    memory: Array
    origin: Array  # where the entry of variables 0 and 0 would lie, modulo 2³²
    stride: Array
    first: Array
    last: Array

    def row_start(self, i: Array) -> Array:
        """Other variables are spare, and take the nearest row."""
        return self.origin + lax.clamp(self.first, i, self.last) * self.stride


def solve_packed(matrix: Packed, block: Block) -> tuple[Array, Array]:
    """`solve_plain` at the cost of the matrix's own size, which the compiled loop does not fix.

    What lies beyond a row's ends reaches only spare variables.
    """
    size, first = len(block.g), matrix.first & ~np.uint32(_STRETCH - 1)

    def entries(source: Array, start: Any, count: int = _STRETCH) -> Array:
        # A row is given by where it starts.
        vector, start = (source, start) if source.ndim else (matrix.memory, source + start)
        return lax.dynamic_slice_in_dim(vector, start, count, allow_negative_indices=False)

    def over_stretches(update: Callable[[Array, Array, Read], Array], value: Array) -> Array:
        def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
            start, value = state
            return start + _STRETCH, update(value, start, lambda source: entries(source, start))

        return lax.while_loop(lambda state: state[0] <= matrix.last, advance, (first, value))[1]

    def argmax(formula: Formula) -> Array:
        def keep_best(best: Array, start: Array, read: Read) -> Array:
            return lax.max(best, _keys(formula(read), size, start.astype(best.dtype)))

        integer = _integer_like(block.g)
        best = over_stretches(keep_best, jnp.full(_STRETCH, jnp.iinfo(integer).min, integer))
        return (_vectorised_max(best, _STRETCH // 4) & _low_bits(size)).astype(jnp.uint32)

    def subtract(vector: Array, formula: Formula) -> Array:
        def write(vector: Array, start: Array, read: Read) -> Array:
            part = read(vector) - formula(read)
            return lax.dynamic_update_slice_in_dim(
                vector, part, start, 0, allow_negative_indices=False
            )

        if _WRITES_IN_PLACE:
            return over_stretches(write, vector)
        return vector - formula(lambda source: entries(source, np.uint32(0), size))

    lanes = INDEXED._replace(
        get=lambda source, place: entries(source, place, 1)[0], argmax=argmax, subtract=subtract
    )
    return run_steps(lanes, matrix.row_start, block)
