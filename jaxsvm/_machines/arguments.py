"""Check a fit's arguments, pad them to a shared size, and explain a fit that failed."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._core.device import bucket
from jaxsvm._core.float64 import rounded, to_numpy
from jaxsvm._core.record import is_traced
from jaxsvm._core.shards import RowSharding
from jaxsvm._gram import inputs
from jaxsvm._gram import rows as ops
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._kernels.closures import close_over
from jaxsvm._machines.formulations import Formulation
from jaxsvm._machines.training import Training
from jaxsvm._status import Status


def gather_training(
    formulation: Formulation,
    kernel: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    start: tuple[Formulation, Any] | None = None,
    n_classes: int | None = None,
) -> Training:
    """Check all that shapes and types can show. The values are checked on the device."""
    if isinstance(kernel, Precomputed) and hasattr(X, "toarray"):
        raise ValueError("A precomputed kernel matrix must be dense. Pass X.toarray().")
    rows = inputs.as_rows(X, "X")
    n, width = rows.shape
    if isinstance(kernel, Precomputed) and n != width:
        raise ValueError(f"A precomputed X must be a square kernel matrix, not shape {rows.shape}.")
    if RowSharding.of(rows, 0).axes and (isinstance(kernel, Precomputed) or ops.is_sparse(rows)):
        raise ValueError("Only dense features can be sharded. Put X on one device.")
    y = _per_row(y, "y", n)
    weight = np.ones(n) if sample_weight is None else _per_row(sample_weight, "sample_weight", n)
    scalars = {name: _scalar(value, name) for name, value in vars(formulation).items()}
    coef_shape = (n_classes - 1, n) if n_classes else (n,)
    if start is not None and rounded(start[1]).shape != coef_shape:
        raise ValueError(
            f"init must be one model of the same rows and classes: its coef has shape "
            f"{rounded(start[1]).shape}, not {coef_shape}."
        )
    pair_size = bucket(n)
    if n_classes and not is_traced(y) and getattr(y, "is_fully_addressable", True):
        pair_size = bucket(int(np.sort(np.unique(y, return_counts=True)[1])[-2:].sum()))
    kernel, formulation = close_over(kernel, width), formulation.replace(**scalars)
    is_narrow = not jax.enable_x64.value
    return Training(kernel, rows, y, weight, formulation, start, n_classes, pair_size, is_narrow)


def _per_row(values: Any, name: str, n: int) -> Any:
    values = inputs.as_floats(values, name)
    if values.shape != (n,):
        raise ValueError(
            f"{name} must have one value for each of the {n} rows of X, not shape {values.shape}."
        )
    return values


def _scalar(value: Any, name: str) -> Any:
    value = inputs.as_floats(value, name)
    if value.shape:
        raise ValueError(
            f"{name} must be a scalar, not shape {value.shape}. Use jax.vmap for several values."
        )
    return value


def pad_rows(values: Any, size: int, axes: tuple[int, ...] = (0,), mode: str = "edge") -> Any:
    """Lengthen arrays or sparse rows to `size`. NumPy arrays stay on the host."""

    def pad(x: Any) -> Any:
        padded = [axis % x.ndim for axis in axes]
        widths = [(0, size - n if axis in padded else 0) for axis, n in enumerate(x.shape)]
        if not any(after for _, after in widths):
            return x
        if not isinstance(x, np.ndarray):
            return jnp.pad(x, widths, mode)
        result = _aligned_empty(
            [n + after for n, (_, after) in zip(x.shape, widths, strict=True)], x.dtype
        )
        result[tuple(map(slice, x.shape))] = x
        for axis in padded:
            lines = np.moveaxis(result, axis, 0)
            lines[x.shape[axis] :] = lines[x.shape[axis] - 1] if mode == "edge" else 0
        return result

    return ops.map_rows(pad, values)


def _aligned_empty(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """An array that starts on a 64-byte boundary, so that a CPU device uses it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def padded(training: Training, size: int) -> Training:
    """The same training with rows of no weight added, so that similar sizes share compiled code."""
    start, axes = training.start, (0, 1) if isinstance(training.kernel, Precomputed) else (0,)
    return training.replace(
        rows=pad_rows(training.rows, size, axes),
        y=pad_rows(training.y, size),
        weight=pad_rows(training.weight, size, mode="constant"),
        start=start and (start[0], pad_rows(start[1], size, (-1,), "constant")),
    )


def failure_message(status: Status, training: Training) -> str:
    """The status's message, with the details that the data shows."""
    training = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, training)
    if is_traced(training):
        return status.message
    if not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(training)):
        return status.message
    if status != Status.INFEASIBLE_NU:
        return inputs.describe_fault(status, training.rows, "X")
    y, weight = to_numpy((training.y, training.weight))
    sums = np.bincount(np.unique(y, return_inverse=True)[1], weight)
    least, most = sums[sums > 0].min(), sums.max()
    # Rounded down, so that the value shown is itself feasible.
    largest = 2 * least / (least + most)
    digit = 10 ** (np.floor(np.log10(largest)) - 5)
    largest = np.floor(largest / digit * (1 + 1e-12)) * digit
    return f"{status.message} The largest feasible nu here is {largest:g}."
