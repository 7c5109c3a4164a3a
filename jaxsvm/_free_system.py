"""The linear system of the free variables, which Newton steps and derivatives both solve."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._dual import Dual
from jaxsvm._gram.matrix import Matrix
from jaxsvm._gram.rows import take, where_true

_SIZES = (128, 320, 768, 1280, 2048, 3072, 4096)


def largest_system(memory: int) -> int:
    """The most free variables whose matrix and factors fit in `memory` MB."""
    return max(size for size in _SIZES if size <= _SIZES[1] or 28 * size**2 <= memory * 2**20)


def solve_free_system(
    matrix: Matrix,
    dual: Dual,
    free: Array,
    rhs: Array,
    solve: Callable[[Array, Array, Array], Array],
    capacity: int,
) -> Array:
    """The x that is 0 outside `free`, sums to 0 in each group, and has Kx + level = rhs on `free`.

    `solve(A, b, scale)` gets the system with the sums eliminated, and the size of K's entries. It
    runs at the smallest of a few fixed sizes that holds the free variables, up to `capacity`.
    """
    order, count = where_true(free)
    capacity = min(capacity, len(free))
    sizes = [size for size in _SIZES if 1.2 * size < capacity] + [capacity]

    def at_size(size: int) -> Array:
        used = jnp.arange(size) < count
        index = jnp.where(used, order[:size], order[0])
        values = jnp.where(used[:, None] & used, matrix.part(index // dual.copies).dense(), 0)
        scale = jnp.max(jnp.abs(jnp.diagonal(values)), initial=1e-300)
        members = take(dual.members.T, index) & used[:, None]
        basis = members / jnp.sqrt(members.sum(axis=0).clip(1))

        # With P = I − basis·basisᵀ, this is PKP + scale·(I − P), and the identity on the padding.
        product = jnp.matmul(values, basis, precision="highest")
        inner = jnp.matmul(basis.T, product, precision="highest") + scale * jnp.eye(len(dual.total))
        half = product - jnp.matmul(basis, inner, precision="highest") / 2
        for direction, correction in zip(basis.T, half.T, strict=True):
            values -= direction[:, None] * correction + correction[:, None] * direction
        values += jnp.diag(scale * ~used)

        def centred(x: Array) -> Array:
            x = jnp.where(used, x, 0)
            return x - jnp.sum(basis * jnp.sum(basis * x[:, None], axis=0), axis=1)

        x = centred(solve(values, centred(take(rhs, index)), scale))
        return jnp.pad(x, (0, len(free) - size))

    branch = jnp.sum(count > jnp.array(sizes[:-1], int))
    x = lax.switch(branch, [functools.partial(at_size, size) for size in sizes])
    return x.at[order].set(x, unique_indices=True)
