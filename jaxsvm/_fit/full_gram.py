"""The whole Gram matrix, for users who want to see it."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsvm._fit import faults
from jaxsvm._gram import forms, inputs, leaves
from jaxsvm._gram.tiles import Tiling, map_tiles
from jaxsvm._kernels.base import Kernel, as_kernel
from jaxsvm._kernels.closures import close_over
from jaxsvm._kernels.rows import Prepared, Rows
from jaxsvm._qp.status import Status
from jaxsvm._runtime.device import bucket, current_device, default_megabytes
from jaxsvm._runtime.executors import Array, Scalar, namespace
from jaxsvm._runtime.float64 import in_float64, is_staging
from jaxsvm._runtime.members import count_lanes
from jaxsvm._runtime.record import is_traced, may_be_differentiated
from jaxsvm._runtime.resize import resized
from jaxsvm._runtime.shards import RowSharding

_TILE_ELEMENTS = 2**19


def gram(kernel: Any, X: Any, Z: Any = None) -> Array:
    """The matrix K[i, j] = kernel(X[i], Z[j]), where Z defaults to X.

    It is computed in float64, a few rows at a time, and rounded to JAX's dtype for the inputs.

    >>> from jaxsvm import Linear
    >>> gram(Linear(), [[1, 2], [2, 1]]).tolist()
    [[5.0, 4.0], [4.0, 5.0]]
    """
    left = inputs.as_rows(X, "X")
    if as_kernel(kernel).is_precomputed:
        if Z is not None or left.is_sparse:
            raise ValueError("With Precomputed(), X is the dense kernel matrix and there is no Z.")
        return jnp.asarray(left.entries)
    right = left if Z is None else inputs.as_rows(Z, "Z", left.shape[1])
    dtype = jnp.result_type(left.entries, right.entries).name
    kernel, sides, on_host = (
        close_over(kernel, left.shape[1]),
        (left, right),
        current_device().is_cpu,
    )
    counts, is_sharded = None, any(RowSharding.of(rows, 0).axes for rows in sides)
    if (may_be_differentiated((kernel, sides)) or not on_host) and not (is_staging() or is_sharded):
        counts = np.array([len(left), len(right)], np.int32)
        sides = left.padded(bucket(len(left)), 0), right.padded(bucket(len(right)), 0)
    n_lanes = count_lanes(default_megabytes(), forms.bytes_of_block(len(left), right))
    values, statuses = in_float64(
        _gram, kernel, *sides, counts, on_host=on_host, n_lanes=n_lanes, dtype=dtype
    )
    if not is_traced(statuses):
        for status, rows, name in zip(statuses.tolist(), (left, right), "XZ", strict=True):
            if status:
                raise ValueError(faults.describe_rows(Status(status), kernel, rows, name))
    return resized(resized(values, len(left)), len(right), axis=1)


def _gram(
    kernel: Kernel, left: Rows, right: Rows, counts: Array | None, dtype: str
) -> tuple[Array, Scalar]:
    xp = namespace(left.entries)
    statuses = xp.array([faults.of_rows(kernel, rows) for rows in (left, right)], "int32")
    if xp is np and not statuses.any():
        right = inputs.in_fastest_form(kernel, right, default_megabytes())
    if counts is not None:  # the spare rows are zeros, which a user's kernel may not take
        left, right = (
            rows.take(xp.minimum(xp.arange(len(rows)), counts[k] - 1))
            for k, rows in enumerate((left, right))
        )
    left, centre = (
        right.in_own_form(left),
        forms.centre_of(right, xp.arange(len(right)), len(right)),
    )

    def whole(kernel: Kernel, rows: Prepared, columns: Prepared) -> Array:
        if xp is np:
            values = leaves.block(kernel, rows, columns, dtype)
            return values * np.nan if statuses.any() else values

        def tile(rows: Prepared) -> Array:
            return jnp.where(statuses.any(), jnp.nan, kernel.block(rows, columns)).astype(dtype)

        height = len(left) if left.is_sparse else max(64, _TILE_ELEMENTS // len(right))
        return map_tiles(tile, rows, Tiling(height))

    return forms.in_safe_form(kernel, left, right, centre, whole), statuses
