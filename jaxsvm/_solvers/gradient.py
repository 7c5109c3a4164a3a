"""Accelerated projected gradient, with restarts and a step that follows the curvature it meets."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsvm._dual import Dual
from jaxsvm._gram.matrix import Matrix
from jaxsvm._solvers.working_set import Effort, Move


class Momentum(NamedTuple):
    velocity: Array  # the last change of β
    f_velocity: Array  # K times it
    run: Array  # steps since the last restart
    curvature: Array  # the inverse of the step length
    level: Array


def first_momentum(dual: Dual) -> Momentum:
    rows = jnp.zeros(len(dual.p) // dual.copies)
    return Momentum(jnp.zeros_like(dual.p), rows, jnp.zeros(()), jnp.ones(()), 0 * dual.total)


def gradient_step(matrix: Matrix, dual: Dual, move: Move) -> Move:
    """One product with the matrix. A step that lowers the objective is dropped."""
    last: Momentum = move.memory
    weight = last.run / (last.run + 3)
    ahead, f_ahead = weight * last.velocity, weight * last.f_velocity
    point = move.beta + ahead + dual.gradient(move.f + f_ahead) / last.curvature
    beta, shift = dual.project(point, last.level / last.curvature)
    velocity, level = beta - move.beta, shift * last.curvature
    f_velocity = matrix.multiply_all(dual.per_row(velocity))

    def dot(a: Array, b: Array) -> Array:
        return dual.shards.sum(jnp.sum(a * b))

    step = velocity - ahead
    met = dot(dual.per_row(step), f_velocity - f_ahead) / dot(step, step)
    met = jnp.where(met > 0, met, 0)
    gain = dot(velocity, dual.gradient(move.f + f_velocity / 2) - dual.spread(level))
    keep = gain >= 0
    # Far too short a step is corrected quickly, and a nearly right one slowly.
    relaxed = last.curvature * jnp.where(met < 1e-3 * last.curvature, 0.5, 0.98)
    memory = Momentum(
        velocity=jnp.where(keep, velocity, 0),
        f_velocity=jnp.where(keep, f_velocity, 0),
        run=jnp.where(keep & (dot(step, velocity) >= 0), last.run + 1, 0),
        curvature=jnp.maximum(jnp.where(keep, relaxed, last.curvature), 1.2 * met),
        level=level,
    )
    n = float(len(move.f))
    effort = move.effort.plus(Effort(1, n * n, 3e4 + 50 * n))
    return Move(jnp.where(keep, beta, move.beta), move.f + memory.f_velocity, memory, effort)
