"""The five formulations. Each turns targets and weights into a dual, and reads its solution."""

from typing import ClassVar

import numpy as np

from jaxsvm._qp.dual import Dual, PerGroup, interleaved
from jaxsvm._qp.status import Status
from jaxsvm._runtime.executors import Array, Scalar, choose, namespace
from jaxsvm._runtime.record import Record
from jaxsvm._runtime.shards import Shards

Faults = list[tuple[Scalar, Status]]  # conditions under which there is no model, most basic first


class Formulation(Record):
    """Its fields are the scalar hyperparameters."""

    name: ClassVar[str]
    is_classifier: ClassVar[bool] = False
    is_regressor: ClassVar[bool] = False
    flags_outliers: ClassVar[bool] = False  # so the sign of f matters on the boundary itself
    is_rescaled: ClassVar[bool] = False  # see `margin`
    copies: ClassVar[int] = 1  # variables per row
    n_groups: ClassVar[int] = 1

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        raise NotImplementedError

    def faults(self) -> Faults:
        """Those of the hyperparameters."""
        C, nu, epsilon = (getattr(self, name, np.float64(1)) for name in ("C", "nu", "epsilon"))
        return [
            (~(C > 0) | ((np.inf == C) & hasattr(self, "nu")), Status.INVALID_C),
            (~((nu > 0) & (nu <= 1)), Status.INVALID_NU),
            (~((epsilon >= 0) & (epsilon < np.inf)), Status.INVALID_EPSILON),
        ]

    def faults_on(self, y: Array, weight: Array, shards: Shards) -> Faults:
        """Those of one problem's valid targets."""
        return []

    def is_valid_target(self, y: Array) -> Array:
        return abs(y) < np.inf

    def margin(self, thresholds: PerGroup) -> Scalar:
        """What the coefficients and the intercept are divided by."""
        return (thresholds[0] - thresholds[1]) / 2 if self.is_rescaled else np.float64(1)

    def first_beta(
        self, dual: Dual, weight: Array, start: "tuple[Formulation, Array] | None"
    ) -> Array | None:
        """Where to start near: an earlier fit, scaled so that bounded variables stay bounded."""
        xp = namespace(dual.p)
        if start is None:
            return xp.zeros_like(dual.p) if hasattr(self, "nu") else None
        coef = xp.where(abs(start[1]) < np.inf, start[1], 0)
        alpha = xp.where(weight > 0, abs(coef), 0)
        size, most = dual.shards.reduce([alpha], [alpha / xp.where(weight > 0, weight, 1)])
        if hasattr(self, "nu"):
            factor = sum(map(abs, dual.totals)) / size
        else:
            C, earlier_C = (getattr(each, "C", np.inf) for each in (self, start[0]))
            factor = choose(most >= earlier_C * (1 - 1e-6), C / earlier_C, xp.minimum(1, C / most))
        return dual.per_variable(choose(factor < np.inf, factor, 1.0) * coef)


def _bound(C: Scalar, weight: Array) -> Array:
    """C · weight, without the NaN of 0 · inf in the value or its derivative."""
    is_hard = np.inf == C
    return namespace(C, weight).where(
        is_hard & (weight > 0), np.inf, choose(is_hard, 0.0, C) * weight
    )


def _signed_box(y: Array, bound: Array) -> tuple[Array, Array]:
    where = namespace(y, bound).where
    return where(y > 0, 0, -bound), where(y > 0, bound, 0)


class _Classification(Formulation):
    is_classifier = True

    def is_valid_target(self, y: Array) -> Array:
        return abs(y) == 1

    def faults_on(self, y: Array, weight: Array, shards: Shards) -> Faults:
        negative, positive = shards.reduce([weight * (y < 0), weight * (y > 0)])
        least = namespace(negative).minimum(negative, positive)
        # The slack lets through a largest ν that was rounded to float32.
        is_infeasible = getattr(self, "nu", 0) * (negative + positive) > 2 * least * (1 + 1e-7)
        return [(least == 0, Status.ONE_CLASS), (is_infeasible, Status.INFEASIBLE_NU)]


class CSVC(_Classification):
    """β = yα with 0 ≤ α ≤ C·weight, p = y and Σβ = 0."""

    C: Scalar
    name = "svc"

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        return Dual(y, *_signed_box(y, _bound(self.C, weight)), [0.0], shards=shards)


class NuSVC(_Classification):
    """β = yα with 0 ≤ α ≤ weight and p = 0. Each class's α sums to ν/2 of the total weight."""

    nu: Scalar
    name, is_rescaled, n_groups = "nu_svc", True, 2

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        half = self.nu * shards.sum(weight.sum(axis=0)) / 2
        box = _signed_box(y, weight)
        return Dual(
            y * 0, *box, [-half, half], y > 0, (0.0, np.inf), is_rescaled=True, shards=shards
        )


class _Regression(Formulation):
    """Two variables per row: one for targets above the tube, and one for targets below it."""

    is_regressor, copies = True, 2

    def tube(self, y: Array, weight: Array, C: Scalar, epsilon: Scalar, shards: Shards) -> Dual:
        share = weight / shards.sum(weight.sum(axis=0))
        deviation = y - shards.sum((share * y).sum(axis=0))
        spread = shards.sum((share * abs(deviation)).sum(axis=0))
        # Standardised targets keep tol as it is; much smaller ones tighten it.
        scale = choose((spread > 0) & (spread < 0.5), 2 * spread, 1.0)
        bound = _bound(C, weight)
        zeros = namespace(bound).zeros_like(bound)
        box = interleaved(zeros, -bound), interleaved(bound, zeros)
        p = interleaved(y - epsilon, y + epsilon)
        return Dual(p, *box, [0.0], None, (scale, scale), copies=2, shards=shards)


class SVR(_Regression):
    """p = y ∓ ε, |β| ≤ C·weight and Σβ = 0."""

    C: Scalar
    epsilon: Scalar
    name = "svr"

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        return self.tube(y, weight, self.C, self.epsilon, shards)


class NuSVR(_Regression):
    """p = y and |β| ≤ C·weight. Each side sums to Cν/2 of the total weight, which sets ε."""

    C: Scalar
    nu: Scalar
    name, n_groups = "nu_svr", 2

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        half = self.C * self.nu * shards.sum(weight.sum(axis=0)) / 2
        is_lower_side = namespace(y).ones(y.shape, bool)
        group = interleaved(~is_lower_side, is_lower_side)
        return self.tube(y, weight, self.C, 0, shards).replace(totals=[half, -half], group=group)


class OneClass(Formulation):
    """0 ≤ β ≤ weight and p = 0. β sums to ν of the total weight."""

    nu: Scalar
    name, flags_outliers = "one_class", True

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        total = self.nu * shards.sum(weight.sum(axis=0))
        # The offset is at one end of the KKT gap, not in its middle, so the gap is halved.
        return Dual(weight * 0, weight * 0, weight, [total], None, (0.0, 0.5), shards=shards)


FORMULATIONS = {kind.name: kind for kind in (CSVC, NuSVC, SVR, NuSVR, OneClass)}
