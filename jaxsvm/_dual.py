"""The one quadratic programme: maximise p·β − ½ βᵀKβ with lower ≤ β ≤ upper and Σβ fixed."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards

_ROUNDING = 1e-13


class Dual(Record):
    """The programme without its matrix. A box of zero width removes a variable.

    Each row has `copies` adjacent variables. Variables fall into one group or two, and each group
    has its own fixed sum. Throughout, f = Kβ has one value per row and g = p − f one per variable.
    """

    p: Array
    lower: Array
    upper: Array
    total: Array  # (groups,)
    group: Array | None = None  # each variable's group, if there are two
    unit_range: Array | None = None  # see `unit`
    copies: int = 1
    is_rescaled: bool = False  # the model divides by the margin, half the difference of the levels
    shards: Shards = Shards()

    @property
    def members(self) -> Array:
        """A (groups, variables) mask."""
        if self.group is None:
            return jnp.ones((1, len(self.p)), bool)
        return self.group == jnp.arange(2)[:, None]

    def spread(self, per_group: Array) -> Array:
        """Give each variable its group's value."""
        if self.group is None:
            return per_group[0]
        return jnp.where(self.group, per_group[1], per_group[0])

    def group_sum(self, values: Array) -> Array:
        return self.shards.sum(jnp.where(self.members, values, 0).sum(axis=1))

    def group_max(self, values: Array, mask: Array) -> Array:
        return self.shards.max(jnp.where(self.members & mask, values, -jnp.inf).max(axis=1))

    def per_variable(self, per_row: Array) -> Array:
        return jnp.repeat(per_row, self.copies)

    def per_row(self, per_variable: Array) -> Array:
        return per_variable.reshape(-1, self.copies).sum(axis=1)

    def gradient(self, f: Array) -> Array:
        return self.p - self.per_variable(f)

    def objective(self, beta: Array, f: Array) -> Array:
        return self.shards.sum(jnp.sum(beta * (self.p - self.per_variable(f) / 2), where=beta != 0))

    def is_free(self, beta: Array) -> Array:
        return (self.lower < beta) & (beta < self.upper)

    def extremes(self, beta: Array, g: Array, error: Array | float = 0.0) -> tuple[Array, Array]:
        """Per group, the largest g that can rise and the smallest that can fall."""
        top = self.group_max(g + error, beta < self.upper)
        return top, -self.group_max(error - g, beta > self.lower)

    def gap(self, beta: Array, g: Array, error: Array | float = 0.0) -> Array:
        """The KKT gap; at its worst, if each g may be off by `error`."""
        top, bottom = self.extremes(beta, g, error)
        return jnp.max(top - bottom)

    def levels(self, beta: Array, g: Array) -> Array:
        """Each group's multiplier: the mean free g, or else the middle of the allowed interval."""
        free = self.is_free(beta)
        count = self.group_sum(free)
        mean = self.group_sum(jnp.where(free, g, 0)) / jnp.maximum(count, 1)
        return jnp.where(count > 0, mean, middle(*self.extremes(beta, g)))

    def unit(self, levels: Array, reach: Array) -> Array:
        """The size of the decision function, by which tol is multiplied. |f| is within `reach`."""
        if self.unit_range is None:
            return jnp.ones(())
        if self.is_rescaled:
            return jnp.clip(jnp.abs(levels[1] - levels[0]) / 2, *self.unit_range)
        # A level can be 0 at the optimum, and then says nothing of the size.
        return jnp.clip(jnp.maximum(jnp.abs(levels[0]), 1e-8 * reach), *self.unit_range)

    def make_feasible(self, beta: Array) -> Array:
        """A nearby feasible point that leaves as many variables as it can on their bounds."""
        near = 1e-6 * jnp.abs(beta)  # a float32 copy of a bound
        beta = jnp.where(beta >= self.upper - near, self.upper, beta)
        beta = jnp.where(beta <= self.lower + near, self.lower, beta)

        def fill(attempt: Array, beta: Array) -> Array:
            group = self.members[attempt // 2]
            missing = (self.total - self.group_sum(beta))[attempt // 2]
            noise = _ROUNDING * self.group_sum(jnp.abs(beta))[attempt // 2]
            bound, amount = jnp.where(missing > 0, self.upper, self.lower), jnp.abs(missing)
            movable = group & (self.is_free(beta) | (attempt % 2 == 1))
            room = jnp.where(movable, jnp.abs(bound - beta), 0)
            offered = jnp.minimum(room, amount)
            before = self.shards.sum_before(offered.sum()) + jnp.cumsum(offered) - offered
            share = jnp.clip(amount - before, 0, room)
            moved = jnp.where(
                share >= room * (1 - _ROUNDING), bound, beta + jnp.sign(missing) * share
            )
            return jnp.where(share > noise + _ROUNDING * amount, moved, beta)

        return lax.fori_loop(0, 2 * len(self.total), fill, beta)

    def project(self, point: Array, shift: Array) -> tuple[Array, Array]:
        """The nearest feasible point, clip(point − shift), and its shift. Takes a guess at that.

        The sum is piecewise linear in the shift, so a bracketed Newton search ends on the root.
        """
        live = self.lower < self.upper

        def at(shift: Array) -> Array:
            return jnp.clip(point - self.spread(shift), self.lower, self.upper)

        def refine(state: Any) -> Any:
            shift, low, high, _, steps = state
            beta = at(shift)
            free = self.is_free(beta)
            excess, slope = self.group_sum(beta) - self.total, self.group_sum(free)
            size = self.group_sum(jnp.abs(beta)) + slope * jnp.abs(shift)
            low, high = jnp.where(excess > 0, shift, low), jnp.where(excess < 0, shift, high)
            newton = shift + excess / slope
            better = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
            settled = (jnp.abs(excess) <= 1e-15 * size) | (better == shift)
            return jnp.where(settled, shift, better), low, high, settled.all(), steps + 1

        bounds = jnp.maximum(
            *(jnp.nan_to_num(jnp.abs(b), posinf=0) for b in (self.lower, self.upper))
        )
        reach = self.group_max(jnp.abs(point) + bounds, live).clip(0) + jnp.abs(self.total)
        start = jnp.clip(shift, -reach, reach), -reach, reach, jnp.array(False), jnp.array(0)
        shift = lax.while_loop(lambda state: ~state[3] & (state[4] < 200), refine, start)[0]
        # A point far outside the box leaves rounding errors of its own size in the sum.
        beta = at(shift)
        free = self.is_free(beta)
        excess = (self.group_sum(beta) - self.total) / jnp.maximum(self.group_sum(free), 1)
        return jnp.clip(beta - free * self.spread(excess), self.lower, self.upper), shift


def middle(top: Array, bottom: Array) -> Array:
    """The middle of an interval, or its finite end."""
    ends = jnp.stack([top, bottom])
    return jnp.sum(ends, axis=0, where=jnp.isfinite(ends)) / jnp.isfinite(ends).sum(axis=0).clip(1)
