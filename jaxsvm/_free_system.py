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
    # Vector work stays outside the branches, each of which is compiled.
    used = jnp.arange(capacity) < count
    index = jnp.where(used, order[:capacity], order[0])
    members = take(dual.members.T, index) & used[:, None]
    basis = members / jnp.sqrt(members.sum(axis=0).clip(1))
    corner = matrix.corners(index // dual.copies)

    def centred(x: Array) -> Array:
        x = jnp.where(used, x, 0)
        return x - jnp.sum(basis * jnp.sum(basis * x[:, None], axis=0), axis=1)

    def at_size(size: int, rhs: Array) -> Array:
        values, axes, real = corner(size), basis[:size], used[:size]
        scale = jnp.max(jnp.abs(jnp.diagonal(values)), initial=1e-300)
        # With P = I − axes·axesᵀ, this is PKP + scale·(I − P), and the identity on the padding.
        product = jnp.matmul(values, axes, precision="highest")
        inner = jnp.sum(axes[:, :, None] * product[:, None], axis=0) + scale * jnp.eye(
            axes.shape[1]
        )
        half = product - jnp.sum(axes[:, :, None] * inner, axis=1) / 2
        for axis, correction in zip(axes.T, half.T, strict=True):
            values -= axis[:, None] * correction + correction[:, None] * axis
        values = jnp.where(real[:, None] & real, values, scale * jnp.eye(size))
        return jnp.pad(solve(values, rhs[:size], scale), (0, capacity - size))

    branch = jnp.sum(count > jnp.array(sizes[:-1], int))
    branches = [functools.partial(at_size, size) for size in sizes]
    x = centred(lax.switch(branch, branches, centred(take(rhs, index))))
    return jnp.zeros(len(free)).at[order[:capacity]].set(x, unique_indices=True)
