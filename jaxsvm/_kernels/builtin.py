"""The eight built-in kernels. Each is link(Σ term(xᵢ, zᵢ, γᵢ)) for its own term and link."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._kernels.base import Kernel, power, scalar_like, whole_degree
from jaxsvm._kernels.rbf_sums import rbf_sums
from jaxsvm._kernels.rows import Prepared, Rows
from jaxsvm._runtime.executors import Array, Scalar, namespace, on_host
from jaxsvm._runtime.pool import usual_promotion

_LARGEST_SINGLE_DISTANCE = 3e5
_SINGLE_GAMMAS = 1e-30, 1e28
Gamma = float | Array  # one value, or one for each feature


class Additive(Kernel):
    """A kernel of the form link(Σ term(xᵢ, zᵢ, γᵢ))."""

    is_stationary: ClassVar[bool] = False  # unchanged when x and z shift together

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._children:
            if getattr(self, name) is None or isinstance(getattr(self, name), str):
                raise ValueError(f"{name} must be a number; got {getattr(self, name)!r}.")
        if hasattr(self, "degree"):
            vars(self)["degree"] = whole_degree(self.degree)

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        raise NotImplementedError

    def link(self, total: Array) -> Array:
        return total

    def feature_size(self, x: Array) -> Array:
        """How large a feature's terms get, if γ is 1."""
        return abs(x)

    def link_rounding(self, size: Array, limit: Array) -> Array:
        """The error of the link, in units of ε, when its terms add up to `size`."""
        return size

    def feature_weights(self, width: int, dtype: Any, factor: int = 1) -> Array:
        """γ times the factor, once per feature."""
        gamma = getattr(self, "gamma", 1.0)
        if np.shape(gamma) not in ((), (width,)):
            raise ValueError(
                f"gamma must be a scalar or one value for each of the {width} features, not shape "
                f"{np.shape(gamma)}. Use jax.vmap over stacked kernels."
            )
        xp = namespace(gamma)
        weights = xp.asarray(gamma * factor, dtype)
        if xp is np and not weights.ndim:  # free however wide, and sooner than `broadcast_to`
            return np.ndarray(width, dtype, weights, strides=(0,))
        return xp.broadcast_to(weights, (width,))

    def _weights(self, rows: Rows, factor: int = 1) -> Array:
        weights = self.feature_weights(rows.shape[1], rows.dtype, factor)
        return weights if on_host(rows.entries) else jnp.asarray(weights)

    def _sizes(self, rows: Rows) -> Array:
        return rows.total(self.feature_size, self._weights(rows))

    @usual_promotion()
    def __call__(self, x: Array, z: Array) -> Array:
        x, z = jnp.broadcast_arrays(jnp.atleast_1d(jnp.asarray(x)) * 1.0, jnp.asarray(z) * 1.0)
        if x.ndim != 1:
            raise ValueError("kernel(x, z) takes two points. Use gram(kernel, X, Z) for matrices.")
        return self.link(jnp.sum(self.term(x, z, self.feature_weights(len(x), x.dtype))))

    def prepare(self, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
        # Centring saves float32 the digits that rows share. Float64 has them all already.
        is_centred = self.is_stationary and dtype != "float64"
        return rows.shifted(centre if is_centred else None).astype(dtype)

    def block(self, left: Prepared, right: Prepared) -> Array:
        return self.link(left.sum_terms(right, self.term, self._weights(left)))

    def direct_block(self, left: Rows, right: Rows) -> Array:
        return self.link(left.sum_terms(right, self.term, self._weights(left), directly=True))

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        sizes = self._sizes(rows.shifted(centre if self.is_stationary else None))
        return self._unless_beyond_float32(self.link_rounding(sizes, limit), limit)

    def _unless_beyond_float32(self, rounding: Array, limit: Array) -> Array:
        """No bound holds for the fast form if float32 would lose γ, or the terms that it scales."""
        gamma, (least, most) = getattr(self, "gamma", 1.0), _SINGLE_GAMMAS
        is_lost = namespace(gamma).any((gamma != 0) & ((gamma < least) | (gamma > most)))
        if on_host(is_lost) and not is_lost:
            return rounding
        return namespace(rounding, is_lost).where(is_lost & (limit == np.inf), np.inf, rounding)

    def entry_cost(self, width: int) -> float:
        return 0.3 + 0.04 * width

    def runs_in_numpy(self) -> bool:
        return True

    def is_positive_semidefinite(self) -> bool:
        return True


class DotProduct(Additive):
    """A function of Σ γᵢ xᵢ zᵢ, which is a matrix product."""

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * x * z

    def feature_size(self, x: Array) -> Array:
        return x * x

    def block(self, left: Prepared, right: Prepared) -> Array:
        return self.link(left.inner_products(right, self._weights(left)))

    direct_block = block

    def entry_cost(self, width: int) -> float:
        return 0.25 + 0.0045 * width

    def is_matrix_product(self) -> bool:
        return not np.ndim(getattr(self, "gamma", 0))

    def shifted(self, total: Array) -> Array:
        return total + scalar_like(total, getattr(self, "coef0", 0.0), "coef0")


class Linear(DotProduct):
    """x·z"""

    is_factored = True


class Polynomial(DotProduct):
    """(γ x·z + coef0)^degree"""

    gamma: Gamma = 1.0
    coef0: Scalar = 0.0
    degree: int = 3
    positive = ("gamma",)

    def link(self, total: Array) -> Array:
        return power(self.shifted(total), self.degree)

    def link_rounding(self, size: Array, limit: Array) -> Array:
        return power(size + abs(self.coef0), self.degree) * (self.degree + 1)

    def is_positive_semidefinite(self) -> bool:
        return bool(np.all(np.asarray(self.coef0) >= 0))


class Sigmoid(DotProduct):
    """tanh(γ x·z + coef0), which is not positive semi-definite."""

    gamma: Gamma = 1.0
    coef0: Scalar = 0.0
    positive = ("gamma",)

    def link(self, total: Array) -> Array:
        return namespace(total).tanh(self.shifted(total))

    def link_rounding(self, size: Array, limit: Array) -> Array:
        return 4 + size + abs(self.coef0)

    def is_positive_semidefinite(self) -> bool:
        return False


class Decaying(Additive):
    """exp(−distance), for a distance that is a sum over the features."""

    gamma: Gamma = 1.0
    positive: ClassVar[tuple[str, ...]] = ("gamma",)
    has_relative_errors = True

    def link(self, total: Array) -> Array:
        return namespace(total).exp(-total)

    def link_rounding(self, size: Array, limit: Array) -> Array:
        # Past this size float32 moves the exponent so far that no first-order bound holds.
        xp, is_unbounded = namespace(size), (size > _LARGEST_SINGLE_DISTANCE) & (limit == np.inf)
        return xp.where(is_unbounded, np.inf, xp.fmin(size, limit) * 2 + 1)

    def may_cancel(self, left: Prepared, right: Prepared) -> Scalar:
        # Sparse rows correct the distance from zero by their stored entries.
        if not left.is_sparse:
            return np.False_
        return both_reach(self._sizes(left), self._sizes(right), left.largest_expanded_norm)


def both_reach(left: Array, right: Array, limit: float) -> Scalar:
    """If only one side is far out, the distances are large too, and nothing cancels."""
    first, second = left.max(initial=0), right.max(initial=0)
    return ((first > limit) & (second > limit)) | ~(first + second < np.inf)


class RBF(Decaying):
    """exp(−γ Σ (xᵢ − zᵢ)²)"""

    is_stationary = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * (x - z) ** 2

    def prepare(self, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
        rows = rows.shifted(centre).astype(dtype)
        return rows, self._sizes(rows)

    def block(self, left: Prepared, right: Prepared) -> Array:
        (x, x_norms), (z, z_norms) = left, right
        exponent = x.inner_products(z, self._weights(x, 2))
        exponent -= x_norms[:, None]  # in place on the host
        exponent -= z_norms
        return np.exp(exponent, out=exponent) if on_host(exponent) else jnp.exp(exponent)

    def block_times(self, left: Prepared, right: Prepared, coef: Array) -> Array:
        (x, x_norms), (z, z_norms) = left, right
        return rbf_sums(x.entries, z.entries * self._weights(z, 2)[None], x_norms, z_norms, coef)

    def may_cancel(self, left: Prepared, right: Prepared) -> Scalar:
        return both_reach(left[1], right[1], left[0].largest_expanded_norm)

    feature_size = DotProduct.feature_size
    entry_cost = DotProduct.entry_cost
    is_matrix_product = DotProduct.is_matrix_product


class Laplacian(Decaying):
    """exp(−γ Σ |xᵢ − zᵢ|)"""

    is_stationary = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * (np.abs if on_host(x) and on_host(z) else _absolute)(x - z)


@jax.custom_jvp
def _absolute(x: Array) -> Array:
    return jnp.abs(x)


# JAX gives |x| the slope 1 at zero. The mean of the two sides, 0, keeps K's derivative symmetric.
_absolute.defjvps(lambda tangent, _, x: jnp.sign(x) * tangent)


class ChiSquare(Decaying):
    """exp(−γ Σ (xᵢ − zᵢ)² / (xᵢ + zᵢ)), for features ≥ 0. A 0/0 term is 0."""

    needs_non_negative_features = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * (x - z) ** 2 / namespace(x, z).where(x + z == 0, 1, x + z)

    def entry_cost(self, width: int) -> float:
        return 0.3 + 0.1 * width


class ANOVA(Additive):
    """(Σ exp(−γ (xᵢ − zᵢ)²))^degree"""

    gamma: Gamma = 1.0
    degree: int = 2
    positive = ("gamma",)
    is_stationary = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return namespace(x, z, gamma).exp(-gamma * (x - z) ** 2)

    def link(self, total: Array) -> Array:
        return power(total, self.degree)

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        sizes, width = rows.shifted(centre).total(abs, self._weights(rows) ** 0.5), rows.shape[1]
        terms = width + namespace(sizes).fmin(sizes, limit)
        rounding = (self.degree + 1) * terms * np.float64(width) ** (self.degree - 1)
        return self._unless_beyond_float32(rounding, limit)

    def entry_cost(self, width: int) -> float:
        return 0.3 + 0.2 * width


class HistogramIntersection(Additive):
    """Σ min(xᵢ, zᵢ), for features ≥ 0."""

    needs_non_negative_features = True

    def term(self, x: Array, z: Array, gamma: Array) -> Array:
        return gamma * namespace(x, z).minimum(x, z)


class Precomputed(Kernel):
    """The data is the kernel: X is K(train, train), and queries are K(query, train)."""

    is_precomputed = is_factored = True

    def __call__(self, x: Array, z: Array) -> Array:
        raise ValueError("Precomputed() has no formula, so it cannot be called or combined.")

    def block(self, left: Prepared, right: Prepared) -> Array:
        return left.values_at(right)

    direct_block = block

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        return rows.largest_values()

    def entry_cost(self, width: int) -> float:
        return 0.2

    def runs_in_numpy(self) -> bool:
        return True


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
