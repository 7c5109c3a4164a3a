"""The portable inner loop: steps that move the whole block at once, in plain XLA.

A GPU takes as long to launch a two-variable step as a product with the block's matrix, and an
accelerated projected-gradient step gains about ten times as much. The projection has no loop, so
the host is consulted only between chunks of steps.

The steps work on x = (β − β₀) / gap, in the dtype of the matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._qp.dual import Dual
from jaxsvm._runtime.device import current_device
from jaxsvm._solvers.steps import FIRST_GROUP, MASKED, SECOND_GROUP, Block, start_walk, take_step

CHUNK = 8  # matrix steps between two tests of the gap
WORTH = 8  # the two-variable steps that a matrix step counts as
_FAR = 1e30


class _Climb(NamedTuple):
    x: Array
    g: Array
    velocity: Array  # the last change of x
    g_velocity: Array  # −K times it
    run: Array  # steps since the last restart
    curvature: Array  # the inverse of the step length


def solve_portable(matrix: Array, block: Block) -> tuple[Array, Array]:
    bounds = block.lower - block.beta, block.upper - block.beta
    room = Dual(block.g, *bounds, (0.0, 0.0), block.group == SECOND_GROUP)
    x, g, steps = _climb(matrix, block, room)

    change = room.make_feasible(x * block.gap)  # the sums are now exact in float64
    beta = jnp.clip(block.beta + change, block.lower, block.upper)
    beta = jnp.where(change >= room.upper, block.upper, beta)
    beta = jnp.where(change <= room.lower, block.lower, beta)

    # One two-variable step gains whenever the gap is open, however the matrix steps fared.
    block = block._replace(g=g, beta=beta)
    tops, bottoms = room.replace(lower=block.lower, upper=block.upper).extremes(beta, g)
    second_is_worse = tops[1] - bottoms[1] > tops[0] - bottoms[0]
    walk = start_walk(block)._replace(
        turn=jnp.where(second_is_worse, SECOND_GROUP, FIRST_GROUP).astype(jnp.int32)
    )
    walk = take_step(MASKED, lambda i: matrix[i], block, walk)
    is_allowed = block.max_steps > 0
    return jnp.where(is_allowed, walk.beta, beta), steps + is_allowed * walk.steps


def _climb(matrix: Array, block: Block, room: Dual) -> tuple[Array, Array, Array]:
    """Take chunks of steps while they gain and the gap is open. Returns x, its g and the count."""
    limits, means = jnp.finfo(matrix.dtype), matrix.mean(axis=1)
    # Each variable's steps are scaled by its row's squared distance from the block's centre.
    spread = jnp.abs(block.diagonal - 2 * means + means.mean())
    spread += limits.eps * jnp.abs(block.diagonal) + limits.tiny**0.5
    lower, upper = ((bound / block.gap).astype(matrix.dtype) for bound in (room.lower, room.upper))
    reach = 1 / (limits.eps * spread)  # closes the open box of a hard margin
    box = room.replace(lower=jnp.maximum(lower, -reach), upper=jnp.minimum(upper, reach))

    def is_climbing(carry: tuple[_Climb, Array, Array]) -> Array:
        climb, has_moved, steps = carry
        is_open = box.extremes(climb.x, climb.g).gap > block.tolerance
        return has_moved & is_open & (steps + CHUNK * WORTH < block.max_steps)

    def chunk(carry: tuple[_Climb, Array, Array]) -> tuple[_Climb, Array, Array]:
        before, _, steps = carry
        after = lax.fori_loop(
            0,
            CHUNK,
            lambda _, climb: _step(matrix, box, spread, climb),
            before,
            unroll=not current_device().is_cpu,  # saves a GPU a quarter of the launches
        )
        return after, jnp.any(after.x != before.x), steps + CHUNK * WORTH

    zeros, zero = jnp.zeros_like(block.g), jnp.zeros((), matrix.dtype)
    start = _Climb(zeros, block.g, zeros, zeros, zero, zero + 4), jnp.array(True), jnp.int32(0)
    climb, _, steps = lax.while_loop(is_climbing, chunk, start)
    return climb.x, climb.g, steps


def _step(matrix: Array, box: Dual, spread: Array, last: _Climb) -> _Climb:
    """Look ahead, follow g, and project. A step that would lower the objective is dropped."""
    weight = last.run / (last.run + 3)
    ahead, g_ahead = weight * last.velocity, weight * last.g_velocity
    # The second term keeps apart, in float32, the thresholds where a variable meets its bounds.
    stiffness = last.curvature * spread + 1e-4 / (box.upper - box.lower).clip(1 / _FAR)
    x, threshold = _project(box, (last.x + ahead) * stiffness + last.g + g_ahead, 1 / stiffness)
    velocity = x - last.x
    g_velocity = -jnp.sum(matrix * velocity, axis=1)

    step = velocity - ahead
    gain = jnp.sum(velocity * (last.g - threshold + g_velocity / 2))
    met = jnp.sum(step * (g_ahead - g_velocity)) / jnp.sum(step * spread * step)
    is_on_course = jnp.sum(step * spread * velocity) >= 0
    keep = (gain > 0) & (gain < jnp.inf)
    # Steps lengthen slowly, since one that is dropped loses the momentum.
    factor = jnp.where(keep, 0.9, 1 + (last.run == 0))
    curvature = jnp.fmax(factor * last.curvature, 1.2 * met).clip(jnp.finfo(x.dtype).eps)
    run = jnp.where(is_on_course, last.run + 1, 0)
    moved = _Climb(x, last.g + g_velocity, velocity, g_velocity, run, curvature)
    stayed = last._replace(run=jnp.zeros_like(run), curvature=curvature)
    return jax.tree.map(lambda new, old: jnp.where(keep, new, old), moved, stayed)


def _project(box: Dual, target: Array, length: Array) -> tuple[Array, Array]:
    """x = clip((target − threshold) · length), and the threshold, at which each group sums to 0.

    The sum is linear between the thresholds at which variables meet their bounds. It is evaluated
    at all of them at once, and x is interpolated between the two that enclose the root.
    """

    def at(threshold: Array) -> Array:
        return jnp.clip((target - threshold) * length, box.lower, box.upper)

    assert box.group is not None
    extra = jnp.repeat(jnp.array([-_FAR, 0, _FAR], target.dtype), 2)
    thresholds = jnp.concatenate([target - box.upper / length, target - box.lower / length, extra])
    is_second = jnp.concatenate([box.group, box.group, jnp.array([False, True] * 3)])
    owners = jnp.stack([~is_second, is_second])
    sums = jnp.where(is_second[:, None] == box.group, at(thresholds[:, None]), 0).sum(axis=1)

    def least(values: Array, mask: Array) -> Array:
        return box.spread(jnp.min(jnp.where(owners & mask, values, _FAR), axis=1))  # type: ignore[arg-type]

    low, surplus = -least(-thresholds, sums >= 0), least(sums, sums >= 0)
    high, deficit = least(thresholds, sums < 0), least(-sums, sums < 0)
    # From the nearer end, since the other may be too far away to subtract.
    near, far = jnp.where(surplus <= deficit, low, high), jnp.where(surplus <= deficit, high, low)
    share = jnp.minimum(surplus, deficit) / (surplus + deficit)
    return at(near) + share * (at(far) - at(near)), jnp.clip(near + share * (far - near), -1, 1)
