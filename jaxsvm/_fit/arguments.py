"""Check all that the shapes and types of a fit's arguments can show. `faults` checks the values."""

from typing import Any

import jax
import numpy as np

from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.training import Start, Training
from jaxsvm._gram import inputs
from jaxsvm._kernels.base import as_kernel
from jaxsvm._kernels.closures import close_over
from jaxsvm._runtime.device import bucket
from jaxsvm._runtime.executors import Array
from jaxsvm._runtime.float64 import rounded
from jaxsvm._runtime.record import is_traced
from jaxsvm._runtime.shards import RowSharding


def gather_training(
    formulation: Formulation,
    kernel: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    start: Start | None = None,
    n_classes: int | None = None,
) -> Training:
    kernel = as_kernel(kernel)
    rows = inputs.as_rows(X, "X", None, kernel.is_precomputed)
    n, width = rows.shape
    if kernel.is_precomputed and n != width:
        raise ValueError(f"A precomputed X must be a square kernel matrix, not shape {rows.shape}.")
    if RowSharding.of(rows, 0).axes and kernel.is_precomputed:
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
    pair_size = 2**31
    if n_classes and not is_traced(y) and getattr(y, "is_fully_addressable", True):
        pair_size = bucket(int(np.sort(np.unique(y, return_counts=True)[1])[-2:].sum()))
    kernel, formulation = close_over(kernel, width), formulation.replace(**scalars)
    is_narrow = not jax.enable_x64.value
    return Training(kernel, rows, y, weight, formulation, start, n_classes, pair_size, is_narrow)


def _per_row(values: Any, name: str, n: int) -> Array:
    values = inputs.as_floats(values, name)
    if values.shape != (n,):
        raise ValueError(
            f"{name} must have one value for each of the {n} rows of X, not shape {values.shape}."
        )
    return values


def _scalar(value: Any, name: str) -> Array:
    value = inputs.as_floats(value, name)
    if value.shape:
        raise ValueError(
            f"{name} must be a scalar, not shape {value.shape}. Use jax.vmap for several values."
        )
    return value
