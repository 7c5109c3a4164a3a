"""Accelerated projected gradient, with restarts and a step that follows the curvature it meets."""

from typing import NamedTuple

import numpy as np

from jaxsvm._qp.dual import Dual
from jaxsvm._runtime.executors import Array, Scalar, choose, largest, loop, namespace
from jaxsvm._solvers.working_set import Goal, Move, Part

_STEPS_PER_ROUND = 100


class Momentum(NamedTuple):
    velocity: Array  # the last change of β
    g_velocity: Array  # and of g
    run: Scalar  # steps since the last restart
    curvature: Scalar  # the inverse of the step length


class _Climb(NamedTuple):
    beta: Array
    g: Array
    momentum: Momentum
    thresholds: Array
    steps: Scalar


def first_momentum(dual: Dual) -> Momentum:
    zeros = namespace(dual.p).zeros(len(dual))
    return Momentum(zeros, zeros, np.float64(0), np.float64(1))


def gradient_round(whole: Part, goal: Goal, momentum: Momentum) -> Move:
    matrix, dual, xp = whole.matrix, whole.dual, namespace(whole.beta)
    max_steps = xp.minimum(goal.max_steps, _STEPS_PER_ROUND)

    def goes_on(climb: _Climb) -> Scalar:
        return (climb.steps < max_steps) & (dual.extremes(climb.beta, climb.g).gap > 0.9 * goal.gap)

    def step(climb: _Climb) -> _Climb:
        """One product with the matrix. A step that lowers the objective is dropped."""
        last = climb.momentum
        weight = last.run / (last.run + 3)
        ahead, g_ahead = weight * last.velocity, weight * last.g_velocity
        point = climb.beta + ahead + (climb.g + g_ahead) / last.curvature
        beta, shift = dual.project(point, climb.thresholds / last.curvature)
        velocity, thresholds = beta - climb.beta, shift * last.curvature
        g_velocity = -dual.per_variable(matrix.multiply(dual.per_row(velocity)))

        change, slope = velocity - ahead, climb.g + g_velocity / 2 - dual.spread(thresholds)
        terms = (
            change * (g_ahead - g_velocity),
            change * change,
            change * velocity,
            velocity * slope,
        )
        bend, length, alignment, gain = dual.shards.reduce(terms)
        met = choose(bend / length > 0, bend / length, 0.0)
        # Far too short a step is corrected quickly, and a nearly right one slowly.
        relaxed = last.curvature * choose(met < 1e-3 * last.curvature, 0.5, 0.98)
        curvature = largest(choose(gain >= 0, relaxed, last.curvature), 1.2 * met)
        run = choose(alignment >= 0, last.run + 1, 0.0)
        moved = beta, climb.g + g_velocity, Momentum(velocity, g_velocity, run, curvature)
        stayed = climb.beta, climb.g, last._replace(run=0.0, curvature=curvature)
        return _Climb(*choose(gain >= 0, moved, stayed), thresholds, climb.steps + 1)  # type: ignore[call-arg]

    end = loop(goes_on, step, _Climb(whole.beta, dual.p, momentum, xp.zeros(len(dual.totals)), 0.0))
    n = len(matrix)
    return Move(
        end.beta, end.steps, end.steps * (n * n * matrix.entry_cost + 5e4 + 50 * n), end.momentum
    )
