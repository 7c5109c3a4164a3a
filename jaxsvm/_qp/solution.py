"""What is kept of a solved dual."""

from typing import NamedTuple

import numpy as np

from jaxsvm._qp.dual import Dual, PerGroup
from jaxsvm._runtime.executors import Array, Scalar, largest, namespace

# A variable's role, in bits. Its threshold is set by the free variables of its group or, if there
# are none, by those at the two ends of the allowed interval.
CAN_RISE, CAN_FALL, SETS_THRESHOLD = 1, 2, 4


class Solution(NamedTuple):
    beta: Array
    roles: Array
    thresholds: PerGroup
    objective: Scalar
    gap: Scalar
    steps: Scalar
    status: Scalar

    @classmethod
    def at(cls, dual: Dual, beta: Array, f: Array, steps: Scalar, status: Scalar) -> "Solution":
        xp, g = namespace(beta), dual.gradient(f)
        can_rise, can_fall = beta < dual.upper, beta > dual.lower
        thresholds, n_free, extremes = dual.thresholds(beta, g, can_rise & can_fall)
        is_end = can_rise & (g == dual.spread(extremes.tops))
        is_end |= can_fall & (g == dual.spread(extremes.bottoms))
        sets_threshold = xp.where(dual.spread(n_free) > 0, can_rise & can_fall, is_end)
        roles = CAN_RISE * can_rise + CAN_FALL * can_fall + SETS_THRESHOLD * sets_threshold
        objective = dual.shards.sum(xp.where(beta != 0, beta * (dual.p + g) / 2, 0).sum(axis=0))
        gap = largest(extremes.gap, 0.0)
        return cls(beta, roles.astype(np.int8), thresholds, objective, gap, steps, status)
