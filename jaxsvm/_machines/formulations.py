"""The five formulations. Each turns targets and weights into a dual, and reads its solution."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxsvm._core.record import Record
from jaxsvm._core.shards import Shards
from jaxsvm._dual import Dual
from jaxsvm._status import Status

Faults = list[tuple[Array, Status]]


class Formulation(Record):
    """Its fields are the scalar hyperparameters."""

    name: ClassVar[str]
    is_classifier: ClassVar[bool] = False
    is_regressor: ClassVar[bool] = False
    flags_outliers: ClassVar[bool] = False  # so the sign of f matters on the boundary itself

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        raise NotImplementedError

    def faults(self, y: Array, weight: Array, shards: Shards) -> Faults:
        """Conditions under which there is no model, most basic first."""
        C, nu, epsilon = (getattr(self, name, jnp.ones(())) for name in ("C", "nu", "epsilon"))
        return [
            (~(C > 0) | (jnp.isinf(C) & hasattr(self, "nu")), Status.INVALID_C),
            (~((nu > 0) & (nu <= 1)), Status.INVALID_NU),
            (~((epsilon >= 0) & jnp.isfinite(epsilon)), Status.INVALID_EPSILON),
            (shards.sum(jnp.sum(~self.is_valid_target(y))) > 0, Status.INVALID_Y),
        ]

    def is_valid_target(self, y: Array) -> Array:
        return jnp.isfinite(y)

    def margin(self, levels: Array) -> Array:
        """What the coefficients and the intercept are divided by."""
        return jnp.ones(())

    def restart(self, dual: Dual, weight: Array, earlier: "Formulation", coef: Array) -> Array:
        """A starting β from an earlier model, scaled so that bounded variables stay bounded."""
        coef = jnp.nan_to_num(coef, posinf=0, neginf=0)
        if hasattr(self, "nu"):
            factor = jnp.abs(dual.total).sum() / dual.shards.sum(jnp.abs(coef).sum())
        else:
            C, earlier_C = (getattr(f, "C", jnp.inf) for f in (self, earlier))
            largest = dual.shards.max(jnp.max(jnp.abs(coef) / weight, where=weight > 0, initial=0))
            was_bounded = largest >= earlier_C * (1 - 1e-6)
            factor = jnp.where(was_bounded, C / earlier_C, jnp.minimum(1, C / largest))
        return dual.per_variable(jnp.where(jnp.isfinite(factor), factor, 1) * coef)


def _bound(C: Array, weight: Array) -> Array:
    """C · weight, without the NaN of 0 · inf in the value or its derivative."""
    is_hard = jnp.isinf(C)
    return jnp.where(is_hard & (weight > 0), jnp.inf, jnp.where(is_hard, 0, C) * weight)


class _Classification(Formulation):
    is_classifier = True

    def is_valid_target(self, y: Array) -> Array:
        return jnp.abs(y) == 1

    def faults(self, y: Array, weight: Array, shards: Shards) -> Faults:
        is_one_class = class_weights(y, weight, shards).min() == 0
        return [*super().faults(y, weight, shards), (is_one_class, Status.ONE_CLASS)]


def class_weights(y: Array, weight: Array, shards: Shards) -> Array:
    return shards.sum(jnp.stack([weight.sum(where=y < 0), weight.sum(where=y > 0)]))


def _signed_box(y: Array, bound: Array) -> tuple[Array, Array]:
    return jnp.where(y > 0, 0, -bound), jnp.where(y > 0, bound, 0)


class CSVC(_Classification):
    """β = yα with 0 ≤ α ≤ C·weight, p = y and Σβ = 0."""

    C: Any
    name = "svc"

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        return Dual(y, *_signed_box(y, _bound(self.C, weight)), jnp.zeros(1), shards=shards)


class NuSVC(_Classification):
    """β = yα with 0 ≤ α ≤ weight and p = 0. Each class's α sums to ν/2 of the total weight."""

    nu: Any
    name = "nu_svc"

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        total = jnp.array([-0.5, 0.5]) * self.nu * shards.sum(weight.sum())
        group, unit_range = (y > 0).astype(jnp.int32), jnp.array([0, jnp.inf])
        box = _signed_box(y, weight)
        return Dual(0 * y, *box, total, group, unit_range, is_rescaled=True, shards=shards)

    def faults(self, y: Array, weight: Array, shards: Shards) -> Faults:
        sums = class_weights(y, weight, shards)
        # The slack lets through a largest ν that was rounded to float32.
        is_infeasible = self.nu * sums.sum() > 2 * sums.min() * (1 + 1e-7)
        return [*super().faults(y, weight, shards), (is_infeasible, Status.INFEASIBLE_NU)]

    def margin(self, levels: Array) -> Array:
        return (levels[0] - levels[1]) / 2


class _Regression(Formulation):
    """Two variables per row: one for targets above the tube, and one for targets below it."""

    is_regressor = True

    def tube(self, y: Array, weight: Array, C: Array, epsilon: Any, shards: Shards) -> Dual:
        side = jnp.tile(jnp.array([1.0, -1.0]), len(y))
        share = weight / shards.sum(weight.sum())
        deviation = y - shards.sum(jnp.sum(share * y))
        spread = shards.sum(jnp.sum(share * jnp.abs(deviation)))
        # Standardised targets keep tol as it is; much smaller ones tighten it.
        unit = jnp.where(spread > 0, jnp.minimum(2 * spread, 1), 1)
        box = _signed_box(side, jnp.repeat(_bound(C, weight), 2))
        p = jnp.repeat(y, 2) - side * epsilon
        return Dual(p, *box, jnp.zeros(1), None, jnp.stack([unit, unit]), copies=2, shards=shards)


class SVR(_Regression):
    """p = y ∓ ε, |β| ≤ C·weight and Σβ = 0."""

    C: Any
    epsilon: Any
    name = "svr"

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        return self.tube(y, weight, self.C, self.epsilon, shards)


class NuSVR(_Regression):
    """p = y and |β| ≤ C·weight. Each side sums to Cν/2 of the total weight, which sets ε."""

    C: Any
    nu: Any
    name = "nu_svr"

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        total = jnp.array([0.5, -0.5]) * self.C * self.nu * shards.sum(weight.sum())
        group = jnp.arange(2 * len(y), dtype=jnp.int32) % 2
        return self.tube(y, weight, self.C, 0, shards).replace(total=total, group=group)


class OneClass(Formulation):
    """0 ≤ β ≤ weight and p = 0. β sums to ν of the total weight."""

    nu: Any
    name = "one_class"
    flags_outliers = True

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        total = self.nu * shards.sum(weight.sum())
        # The offset is at one end of the KKT gap, not in its middle, so the gap is halved.
        unit_range = jnp.array([0.0, 0.5])
        return Dual(0 * weight, 0 * weight, weight, total[None], None, unit_range, shards=shards)


FORMULATIONS = {kind.name: kind for kind in (CSVC, NuSVC, SVR, NuSVR, OneClass)}
