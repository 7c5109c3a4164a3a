"""A traced tile's sums Σⱼ coefⱼ K(xᵢ, zⱼ) for the RBF kernel, with a derivative that is cheap.

JAX's own derivative would make half a dozen passes over the tile. Here every change is folded into
the two sides, and K meets them in one matrix product.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

_matmul = functools.partial(jnp.matmul, precision="highest")


def _block(x: Array, z: Array, x_norms: Array, z_norms: Array) -> Array:
    return jnp.exp(_matmul(x, z.T) - x_norms[:, None] - z_norms)


@jax.custom_jvp
def rbf_sums(x: Array, z: Array, x_norms: Array, z_norms: Array, coef: Array) -> Array:
    """Σⱼ coefⱼ exp(xᵢ·zⱼ − x_normsᵢ − z_normsⱼ)"""
    return jnp.sum(_block(x, z, x_norms, z_norms) * coef, 1)


@functools.partial(rbf_sums.defjvp, symbolic_zeros=True)
def _sums_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, z, x_norms, z_norms, coef = primals
    d_x, d_z, d_x_norms, d_z_norms, d_coef = (
        jnp.zeros(d.shape, d.dtype) if isinstance(d, SymbolicZero) else d for d in tangents
    )
    # With K transposed, reverse mode's product is a plain one, which XLA's CPU does fastest.
    values = _block(z, x, z_norms, x_norms).T
    sums = _matmul(coef, values.T)
    sides = [(jnp.ones((len(x), 1), x.dtype), (d_coef - coef * d_z_norms)[:, None])]
    if not isinstance(tangents[1], SymbolicZero):
        sides.append((x, coef[:, None] * d_z))
    left, right = (jnp.concatenate(side, 1) for side in zip(*sides, strict=True))
    change = jnp.sum(left * _matmul(values, right), 1) - d_x_norms * sums
    if not isinstance(tangents[0], SymbolicZero):
        change += jnp.sum(d_x * _matmul(values, coef[:, None] * z), 1)
    return sums, change
