"""The whole Gram matrix, for users who want to see it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.float64 import in_float64
from jaxsvm._core.record import is_traced
from jaxsvm._core.shards import Shards
from jaxsvm._gram import inputs
from jaxsvm._gram import rows as ops
from jaxsvm._gram.rows import Rows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._kernels.closures import close_over
from jaxsvm._status import Status

_TILE_ELEMENTS = 2**19


def gram(kernel: Any, X: Any, Z: Any = None) -> Array:
    """The matrix K[i, j] = kernel(X[i], Z[j]), where Z defaults to X.

    It is computed in float64, a few rows at a time, and rounded to JAX's dtype for the inputs.

    >>> from jaxsvm import Linear
    >>> gram(Linear(), [[1, 2], [2, 1]]).tolist()
    [[5.0, 4.0], [4.0, 5.0]]
    """
    left = inputs.as_rows(X, "X")
    if isinstance(kernel, Precomputed):
        if Z is not None or ops.is_sparse(left):
            raise ValueError("With Precomputed(), X is the dense kernel matrix and there is no Z.")
        return jnp.asarray(left)
    right = left if Z is None else inputs.as_rows(Z, "Z", left.shape[1])
    dtype = jnp.result_type(*(x.values if ops.is_sparse(x) else x for x in (left, right)))
    kernel = close_over(kernel, left.shape[1])
    values, statuses = in_float64(_gram, kernel, left, right, dtype=dtype.name)
    if not is_traced(statuses):
        for status, rows, name in zip(statuses.tolist(), (left, right), "XZ", strict=True):
            if status:
                raise ValueError(inputs.describe_fault(Status(status), rows, name))
    return values


def _gram(kernel: Kernel, left: Rows, right: Rows, dtype: str) -> tuple[Array, Array]:
    statuses = jnp.stack([inputs.rows_status(kernel, rows) for rows in (left, right)])
    left = inputs.in_form_of(left, right)
    centre = ops.centre_of(kernel, right, jnp.arange(len(right)), len(right), Shards())
    left, right = (ops.prepare(kernel, rows, centre, "float64") for rows in (left, right))
    size, width = ops.count_rows(left), ops.count_rows(right)
    height = size if ops.is_sparse(left) else min(size, max(64, _TILE_ELEMENTS // width))

    @jax.checkpoint  # or reverse mode would keep every intermediate matrix, in float64
    def tile(start: Array) -> Array:
        rows = ops.map_rows(lambda x: lax.dynamic_slice_in_dim(x, start, height), left)
        values = ops.block(kernel, rows, right, True)
        return jnp.where(statuses.any(), jnp.nan, values).astype(dtype)

    def fill(i: Array, values: Array) -> Array:
        start = jnp.minimum(i * height, size - height)
        return lax.dynamic_update_slice_in_dim(values, tile(start), start, 0)

    return lax.fori_loop(0, -(-size // height), fill, jnp.zeros((size, width), dtype)), statuses
