"""The eight built-in kernels. Each is link(Σ term(xᵢ, zᵢ, γᵢ)) for its own term and link."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm._kernels.base import Kernel

LARGEST_EXPANDED_NORM = 1e4  # beyond it, ‖x‖² − 2x·z + ‖z‖² loses over four of float64's digits


class Additive(Kernel):
    """A kernel of the form link(Σ term(xᵢ, zᵢ, γᵢ))."""

    is_stationary: ClassVar[bool] = False  # unchanged when x and z shift together

    def __post_init__(self) -> None:
        super().__post_init__()
        degree: Any = getattr(self, "degree", 0)
        if not (
            isinstance(degree, int | float | np.number) and degree >= 0 and float(degree) % 1 == 0
        ):
            raise ValueError(f"degree must be a whole number that is not traced; got {degree!r}.")
        for name in self._children:
            if getattr(self, name) is None or isinstance(getattr(self, name), str):
                raise ValueError(f"{name} must be a number; got {getattr(self, name)!r}.")
        if hasattr(self, "degree"):
            vars(self)["degree"] = int(degree)

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        raise NotImplementedError

    def link(self, total: Array) -> Array:
        return total

    def magnitude(self, x: Array, gamma: Array) -> Array:
        """How large one feature's terms get."""
        return jnp.abs(self.term(x, x, gamma)) + jnp.abs(self.term(x, 0 * x, gamma))

    def link_rounding(self, magnitude: Array) -> Array:
        """The error of the link, in units of ε, when its terms add up to `magnitude`."""
        return magnitude

    def feature_weights(self, width: int, dtype: Any) -> Array:
        """γ, once per feature."""
        gamma = jnp.asarray(getattr(self, "gamma", 1.0), dtype)
        if gamma.shape not in ((), (width,)):
            raise ValueError(
                f"gamma must be a scalar or one value for each of the {width} features, not shape "
                f"{gamma.shape}. Use jax.vmap over stacked kernels."
            )
        return jnp.broadcast_to(gamma, (width,))

    def __call__(self, x: Array, z: Array) -> Array:
        x, z = jnp.broadcast_arrays(jnp.atleast_1d(jnp.asarray(x)) * 1.0, jnp.asarray(z) * 1.0)
        if x.ndim != 1:
            raise ValueError("kernel(x, z) takes two points. Use gram(kernel, X, Z) for matrices.")
        return self.link(jnp.sum(self.term(x, z, self.feature_weights(len(x), x.dtype))))

    def prepare(self, X: Array, centre: Array, dtype: Any) -> Any:
        # Centring saves float32 the digits that rows share. Float64 has them all already.
        return (X - centre if self.is_stationary and dtype != "float64" else X).astype(dtype)

    def block(self, left: Any, right: Any, guarded: bool = True) -> Array:
        return self.link(self.sum_terms(left, right))

    def sum_terms(self, left: Array, right: Array, unrolled: int = 16) -> Array:
        """Σ term for every pair, a few features at a time: XLA vectorises that over the pairs."""
        width = left.shape[1]
        steps = -(-width // unrolled)
        size = width // steps

        def terms(x: Array, z: Array, gamma: Array) -> Array:
            each = (self.term(x[k][:, None], z[k], gamma[k]) for k in range(len(gamma)))
            return functools.reduce(operator.add, each)

        columns = left.T, right.T, self.feature_weights(width, left.dtype)
        if steps == 1:
            return jax.checkpoint(terms)(*columns)
        first = width - (steps - 1) * size
        rest = [c[first:].reshape(steps - 1, size, *c.shape[1:]) for c in columns]
        start = jax.checkpoint(terms)(*(c[:first] for c in columns))
        return lax.scan(lambda s, c: (s + jax.checkpoint(terms)(*c), None), start, rest)[0]

    def rounding(self, total: Callable[..., Array], limit: float) -> Array | None:
        return self.link_rounding(total(self.magnitude, self.feature_weights, self.is_stationary))

    def entry_cost(self, width: int) -> float:
        return 0.3 + 0.04 * width

    def is_positive_semidefinite(self) -> bool:
        return True


def _inner_products(left: Array, right: Array, weights: Array) -> Array:
    """Σ weights·x·z for every pair. The side with fewer rows takes the weights."""
    left, right = (left * weights, right) if len(left) < len(right) else (left, right * weights)
    return jnp.matmul(left, right.T, precision="highest")


class DotProduct(Additive):
    """A function of Σ γᵢ xᵢ zᵢ, which is a matrix product."""

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * x * z

    def sum_terms(self, left: Array, right: Array, unrolled: int = 16) -> Array:
        return _inner_products(left, right, self.feature_weights(left.shape[1], left.dtype))

    def entry_cost(self, width: int) -> float:
        return 0.25 + 0.0045 * width

    def shifted(self, total: Array) -> Array:
        coef0 = getattr(self, "coef0", 0.0)
        if jnp.ndim(coef0):
            raise ValueError(f"coef0 must be a scalar, not shape {jnp.shape(coef0)}.")
        return total + jnp.asarray(coef0, total.dtype)


class Linear(DotProduct):
    """x·z"""


class Polynomial(DotProduct):
    """(γ x·z + coef0)^degree"""

    gamma: Any = 1.0
    coef0: Any = 0.0
    degree: int = 3
    positive = ("gamma",)

    def link(self, total: Array) -> Array:
        return self.shifted(total) ** self.degree

    def link_rounding(self, magnitude: Array) -> Array:
        return (self.degree + 1) * (magnitude + jnp.abs(self.coef0)) ** self.degree

    def is_positive_semidefinite(self) -> bool:
        return bool(np.all(np.asarray(self.coef0) >= 0))


class Sigmoid(DotProduct):
    """tanh(γ x·z + coef0), which is not positive semi-definite."""

    gamma: Any = 1.0
    coef0: Any = 0.0
    positive = ("gamma",)

    def link(self, total: Array) -> Array:
        return jnp.tanh(self.shifted(total))

    def link_rounding(self, magnitude: Array) -> Array:
        return 4 + magnitude + jnp.abs(self.coef0)

    def is_positive_semidefinite(self) -> bool:
        return False


class Decaying(Additive):
    """exp(−distance), for a distance that is a sum over the features."""

    gamma: Any = 1.0
    positive = ("gamma",)

    def link(self, total: Array) -> Array:
        return jnp.exp(-total)

    def link_rounding(self, magnitude: Array) -> Array:
        return 1 + 2 * magnitude

    def rounding(self, total: Callable[..., Array], limit: float) -> Array | None:
        magnitude = total(self.magnitude, self.feature_weights, self.is_stationary)
        return self.link_rounding(jnp.fmin(magnitude, limit))


class RBF(Decaying):
    """exp(−γ Σ (xᵢ − zᵢ)²)"""

    is_stationary = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * (x - z) ** 2

    def prepare(self, X: Array, centre: Array, dtype: Any) -> Any:
        rows, received = (X - centre).astype(dtype), X if dtype == "float64" else None
        gamma = self.feature_weights(X.shape[1], dtype)
        if jnp.ndim(self.gamma):
            return rows, jnp.sum(gamma * rows**2, axis=1), received
        return rows, gamma[0] * jnp.sum(rows * rows, axis=1), received  # needs no n × d copy

    def block(self, left: Any, right: Any, guarded: bool = True) -> Array:
        return self.reduced_block(left, right, guarded, lambda values: values)

    def reduced_block(
        self, left: Any, right: Any, guarded: bool, reduce: Callable[[Array], Array]
    ) -> Array:
        """`reduce` of the block. It runs inside each branch, where XLA can fuse it."""
        (x, x_norms, x_received), (z, z_norms, z_received) = left, right

        def expanded() -> Array:
            weights = 2 * self.feature_weights(x.shape[1], x.dtype)
            return reduce(jnp.exp(_inner_products(x, z, weights) - x_norms[:, None] - z_norms))

        def direct() -> Array:
            return reduce(self.link(self.sum_terms(x_received, z_received, unrolled=4)))

        if not guarded:
            return expanded()
        cancels = jnp.minimum(x_norms.max(), z_norms.max()) > LARGEST_EXPANDED_NORM
        return lax.cond(cancels | ~jnp.isfinite(x_norms.max() + z_norms.max()), direct, expanded)

    entry_cost = DotProduct.entry_cost


class Laplacian(Decaying):
    """exp(−γ Σ |xᵢ − zᵢ|)"""

    is_stationary = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * _absolute(x - z)


@jax.custom_jvp
def _absolute(x: Array) -> Array:
    return jnp.abs(x)


# JAX gives |x| the slope 1 at zero. The mean of the two sides, 0, keeps K's derivative symmetric.
_absolute.defjvps(lambda tangent, _, x: jnp.sign(x) * tangent)


class ChiSquare(Decaying):
    """exp(−γ Σ (xᵢ − zᵢ)² / (xᵢ + zᵢ)), for features ≥ 0. A 0/0 term is 0."""

    needs_non_negative_features = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * (x - z) ** 2 / jnp.where(x + z == 0, 1, x + z)

    def entry_cost(self, width: int) -> float:
        return 0.3 + 0.1 * width


class ANOVA(Additive):
    """(Σ exp(−γ (xᵢ − zᵢ)²))^degree"""

    gamma: Any = 1.0
    degree: int = 2
    positive = ("gamma",)
    is_stationary = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return jnp.exp(-gamma * (x - z) ** 2)

    def link(self, total: Array) -> Array:
        return total**self.degree

    def magnitude(self, x: Array, gamma: Array) -> Array:
        return 1 + jnp.sqrt(gamma) * jnp.abs(x)

    def rounding(self, total: Callable[..., Array], limit: float) -> Array | None:
        width = total(lambda x, gamma: jnp.ones_like(x), self.feature_weights, False)
        magnitude = jnp.fmin(total(self.magnitude, self.feature_weights, True), width + limit)
        return (self.degree + 1) * magnitude * width ** (self.degree - 1)

    def entry_cost(self, width: int) -> float:
        return 0.3 + 0.2 * width


class HistogramIntersection(Additive):
    """Σ min(xᵢ, zᵢ), for features ≥ 0."""

    needs_non_negative_features = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * jnp.minimum(x, z)


class Precomputed(Kernel):
    """The data is the kernel: X is K(train, train), and queries are K(query, train)."""

    def __call__(self, x: Array, z: Array) -> Array:
        raise ValueError("Precomputed() has no formula, so it cannot be called or combined.")


KERNEL_NAMES: dict[str, type[Kernel]] = {
    "linear": Linear,
    "poly": Polynomial,
    "rbf": RBF,
    "sigmoid": Sigmoid,
    "laplacian": Laplacian,
    "anova": ANOVA,
    "chi2": ChiSquare,
    "intersection": HistogramIntersection,
    "precomputed": Precomputed,
}
