"""The one quadratic programme: maximise p·β − ½ βᵀKβ with lower ≤ β ≤ upper and Σβ fixed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    choose,
    largest,
    loop,
    namespace,
    only,
    unless_idle,
)  # fmt: skip
from jaxsvm._runtime.record import Record
from jaxsvm._runtime.shards import UNSHARDED, Shards

PerGroup = Sequence[Scalar]
_ROUNDING = 1e-13


class Extremes(NamedTuple):
    """Per group, the largest g that can rise and the smallest that can fall."""

    tops: PerGroup
    bottoms: PerGroup

    @classmethod
    def of(cls, maxima: Sequence[Scalar]) -> "Extremes":
        """From the maxima of `Dual.ends`."""
        half = len(maxima) // 2
        return cls(maxima[:half], [-value for value in maxima[half:]])

    @property
    def gap(self) -> Scalar:
        """The KKT gap."""
        return largest(*(top - bottom for top, bottom in zip(*self, strict=True)))

    @property
    def middles(self) -> PerGroup:
        """The middle of each interval, or its finite end."""
        return [
            choose(
                top > -np.inf,
                choose(bottom < np.inf, (top + bottom) / 2, top),
                choose(bottom < np.inf, bottom, np.float64(0)),
            )
            for top, bottom in zip(*self, strict=True)
        ]


class Dual(Record):
    """The programme without its matrix. A box of zero width removes a variable.

    Each row has `copies` adjacent variables. Variables fall into one group or two, and each group
    has its own fixed sum. Throughout, f = Kβ has one value per row and g = p − f one per variable.
    At the optimum, the free variables of a group share one value of g: the group's threshold.
    """

    p: Array
    lower: Array
    upper: Array
    totals: PerGroup
    group: Array | None = None  # a mask of the second group, if there are two
    scale_range: tuple[Scalar, Scalar] | None = None  # see `decision_scale`
    copies: int = 1
    is_rescaled: bool = False  # the model divides by the margin, half the thresholds' difference
    shards: Shards = UNSHARDED

    def __len__(self) -> int:
        return len(self.p)

    def with_p(self, p: Array) -> "Dual":
        dual = object.__new__(Dual)  # rounds call this, and `replace` takes ten times as long
        vars(dual).update(vars(self), p=p)
        return dual

    def by_group(self, values: Array, fill: Scalar = 0.0) -> list[Array]:
        """For each group, the values with `fill` in the other group's places."""
        if self.group is None:
            return [values]
        where = namespace(self.group, values).where
        return [where(self.group, fill, values), where(self.group, values, fill)]

    def spread(self, per_group: PerGroup) -> Array:
        """Give each variable its group's value."""
        if self.group is None:
            return per_group[0]
        return namespace(self.group, *per_group).where(self.group, per_group[1], per_group[0])

    def group_sums(self, values: Array) -> PerGroup:
        return self.shards.sum([part.sum(axis=0) for part in self.by_group(values)])

    def per_variable(self, per_row: Array) -> Array:
        return per_row if self.copies == 1 else interleaved(per_row, per_row)

    def per_row(self, per_variable: Array) -> Array:
        """The sum over a row's variables; for a mask, whether it holds for any."""
        return per_variable if self.copies == 1 else per_variable[0::2] + per_variable[1::2]

    def gradient(self, f: Array) -> Array:
        return self.p - self.per_variable(f)

    def without_opposites(self, beta: Array) -> Array:
        """A row's two variables with their common part cancelled, which never loses objective.

        In a narrow tube the steps leave many such pairs, and they would count as free.
        """
        if self.copies == 1 or self.group is not None:
            return beta
        coef, xp = self.per_row(beta), namespace(beta)
        return interleaved(xp.maximum(coef, 0), xp.minimum(coef, 0))

    def is_free(self, beta: Array) -> Array:
        return (self.lower < beta) & (beta < self.upper)

    def ends(self, beta: Array, g: Array, error: Array | None = None) -> list[Array]:
        """For each group, g where β can rise; then for each, −g where it can fall; else −inf.

        With `error`, each is at its worst if g may be off by that much.
        """
        sides = (g, -g) if error is None else (g + error, error - g)
        masks = beta < self.upper, beta > self.lower
        groups = [True] if self.group is None else [~self.group, self.group]
        return [
            only(side, mask & group)
            for side, mask in zip(sides, masks, strict=True)
            for group in groups
        ]

    def extremes(self, beta: Array, g: Array, error: Array | None = None) -> Extremes:
        return Extremes.of(self.shards.reduce(maxima=self.ends(beta, g, error)))

    def thresholds(self, beta: Array, g: Array, free: Array) -> tuple[PerGroup, PerGroup, Extremes]:
        """Each group's mean g over `free`, or else the middle of its interval; how many are free;
        and the extremes."""
        k, where = len(self.totals), namespace(beta, g).where
        sums = self.by_group(where(free, g, 0)) + self.by_group(free, False)
        results = self.shards.reduce(sums, self.ends(beta, g))
        counts, extremes = results[k : 2 * k], Extremes.of(results[2 * k :])
        groups = zip(results[:k], counts, extremes.middles, strict=True)
        return [choose(n > 0, total / n, middle) for total, n, middle in groups], counts, extremes

    def decision_scale(self, thresholds: PerGroup, f_bound: Scalar) -> Scalar:
        """The size of the decision function, by which tol is multiplied."""
        if self.scale_range is None:
            return 1.0
        if self.is_rescaled:
            size = abs(thresholds[1] - thresholds[0]) / 2
        else:  # a threshold can be 0 at the optimum, and then says nothing of the size
            size = largest(abs(thresholds[0]), 1e-8 * f_bound)
        return namespace(size).minimum(largest(size, self.scale_range[0]), self.scale_range[1])

    def make_feasible(self, beta: Array) -> Array:
        """A nearby feasible point that leaves as many variables as it can on their bounds."""
        xp, near = namespace(beta, self.p), 1e-6 * abs(beta)  # a float32 copy of a bound
        beta = xp.where(beta >= self.upper - near, self.upper, beta)
        beta = xp.where(beta <= self.lower + near, self.lower, beta)

        def fill(state: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
            """Move what the sums lack into one variable after another: at first, only free ones."""
            attempt, beta = state
            sums = self.shards.reduce(self.by_group(beta) + self.by_group(abs(beta)))
            lacks = [total - found for total, found in zip(self.totals, sums, strict=False)]
            missing, size = self.spread(lacks), self.spread(sums[len(lacks) :])
            amount = abs(missing)

            def shared_out(beta: Array) -> Array:
                bound = xp.where(missing > 0, self.upper, self.lower)
                room = xp.where(self.is_free(beta) | (attempt == 1), abs(bound - beta), 0)
                offered = xp.minimum(room, amount)
                before = [
                    self.shards.sum_before(part.sum(axis=0)) + xp.cumsum(part, axis=0) - part
                    for part in self.by_group(offered)
                ]
                share = xp.clip(amount - self.spread(before), 0, room)
                is_filled = share >= room * (1 - _ROUNDING)
                moved = xp.where(is_filled, bound, beta + xp.sign(missing) * share)
                return xp.where(share > _ROUNDING * (size + amount), moved, beta)

            return attempt + 1, unless_idle(amount > _ROUNDING * size, shared_out, beta)

        return loop(lambda state: state[0] < 2, fill, (0, beta))[1]

    def project(self, point: Array, shift: Array) -> tuple[Array, Array]:
        """The nearest feasible point, clip(point − shift), and its shift. Takes a guess at that.

        The sum is piecewise linear in the shift, so a bracketed Newton search ends on the root.
        """
        xp = namespace(point)
        totals = xp.asarray(self.totals)

        def at(shift: Array) -> tuple[Array, Array, Array, Array]:
            """The point, and per group its excess, how many are free, and its size."""
            beta = xp.minimum(xp.maximum(point - self.spread(shift), self.lower), self.upper)
            parts = beta, self.is_free(beta), abs(beta)
            sums = self.shards.reduce([x for part in parts for x in self.by_group(part)])
            found, n_free, size = xp.asarray(sums).reshape(3, -1)
            return beta, found - totals, n_free, size

        def refine(state: Any) -> Any:
            shift, low, high, _, steps = state
            _, excess, slope, size = at(shift)
            low, high = xp.where(excess > 0, shift, low), xp.where(excess < 0, shift, high)
            newton = shift + excess / slope
            better = xp.where((low < newton) & (newton < high), newton, (low + high) / 2)
            settled = (abs(excess) <= 1e-15 * (size + slope * abs(shift))) | (better == shift)
            return xp.where(settled, shift, better), low, high, settled.all(), steps + 1

        bounds = xp.maximum(abs(self.lower), abs(self.upper))
        sizes = abs(point) + xp.where(bounds < np.inf, bounds, 0)
        sizes = self.by_group(xp.where(self.lower < self.upper, sizes, 0))
        limit = xp.asarray(self.shards.reduce(maxima=sizes)) + abs(totals)
        start = xp.minimum(xp.maximum(shift, -limit), limit), -limit, limit, np.False_, 0
        shift = loop(lambda state: ~state[3] & (state[4] < 200), refine, start)[0]
        # A point far outside the box leaves rounding errors of its own size in the sum.
        beta, excess, n_free, _ = at(shift)
        beta = beta - self.is_free(beta) * self.spread(excess / xp.maximum(n_free, 1))
        return xp.minimum(xp.maximum(beta, self.lower), self.upper), shift


def interleaved(first: Array, second: Array) -> Array:
    return namespace(first, second).stack([first, second], axis=1).reshape(-1, *first.shape[1:])
