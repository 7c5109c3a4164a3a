"""Kernels of the distance r = √Σ γᵢ (xᵢ − zᵢ)² that decay more slowly than the RBF kernel."""

import dataclasses

import numpy as np

from jaxsvm._kernels.base import scalar_like
from jaxsvm._kernels.builtin import Decaying, both_reach
from jaxsvm._kernels.rows import Prepared, Rows
from jaxsvm._runtime.executors import Array, Scalar, namespace, on_host

_MATERN_SLOPES = {0.5: 0.0, 1.5: 3 / 2, 2.5: 5 / 6}  # by r², at 0. The kink gets its sides' mean
_FARTHEST = 1e6  # a square from which the Matérn kernel is 0 in any precision


class Radial(Decaying):
    """A function of r², which expands into a matrix product."""

    is_stationary = True
    has_relative_errors = False

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * (x - z) ** 2

    def feature_size(self, x: Array) -> Array:
        return x * x

    def prepare(self, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
        rows = rows.shifted(centre).astype(dtype)
        return rows, self._sizes(rows)

    def block(self, left: Prepared, right: Prepared) -> Array:
        (x, x_norms), (z, z_norms) = left, right
        return self.link(x.inner_products(z, self._weights(x, -2)) + x_norms[:, None] + z_norms)

    def may_cancel(self, left: Prepared, right: Prepared) -> Scalar:
        return both_reach(left[1], right[1], left[0].largest_expanded_norm)

    def entry_cost(self, width: int) -> float:
        return 0.6 + 0.0045 * width

    def is_matrix_product(self) -> bool:
        return not np.ndim(self.gamma)


class Matern(Radial):
    """exp(−s) times 1, 1 + s or 1 + s + s²/3 for `nu` = 0.5, 1.5 or 2.5, where s = √(2ν) r."""

    nu: float = dataclasses.field(default=1.5, metadata={"static": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.nu, float | np.floating) and self.nu in _MATERN_SLOPES):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, and not traced; got {self.nu!r}.")
        vars(self)["nu"] = float(self.nu)

    def link(self, total: Array) -> Array:
        # The root has no derivative at 0, so the kernel's tangent there takes its place.
        xp, is_zero = namespace(total), total <= 0
        s = xp.sqrt(xp.where(is_zero, 1, xp.minimum(total, _FARTHEST)) * (2 * self.nu))
        factor = 1 if self.nu == 0.5 else 1 + s if self.nu == 1.5 else 1 + s + s * s / 3
        return xp.where(is_zero, 1 - total * _MATERN_SLOPES[self.nu], factor * xp.exp(-s))

    def block(self, left: Prepared, right: Prepared) -> Array:
        if self.nu > 0.5:
            return super().block(left, right)
        # At the kink, the root would turn an expansion's error of ε into one of √ε.
        x, z = left[0], right[0]
        return self.link(x.sum_terms(z, self.term, self._weights(x), directly=x.is_sparse))

    def link_rounding(self, size: Array, limit: Array) -> Array:
        return super().link_rounding(size, limit) * 1.5

    def entry_cost(self, width: int) -> float:
        return super().entry_cost(width) if self.nu > 0.5 else 0.6 + 0.04 * width

    def is_matrix_product(self) -> bool:
        return self.nu > 0.5 and super().is_matrix_product()


class RationalQuadratic(Radial):
    """(1 + r²/α)^−α, which tends to the RBF kernel as α grows."""

    alpha: Scalar = 1.0
    positive = ("gamma", "alpha")

    def __post_init__(self) -> None:
        super().__post_init__()
        if on_host(self.alpha) and np.any(self.alpha == 0):
            raise ValueError("alpha must be above 0.")

    def link(self, total: Array) -> Array:
        xp, alpha = namespace(total, self.alpha), scalar_like(total, self.alpha, "alpha")
        return xp.exp(-alpha * xp.log1p(xp.where(total < 0, 0, total) / alpha))

    def entry_cost(self, width: int) -> float:
        return 1.2 + 0.0045 * width
