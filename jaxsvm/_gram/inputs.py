"""Take users' arrays and matrices in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.precomputed import PrecomputedRows
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._gram.split import SplitRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.mapped import maps_rows
from jaxsvm._kernels.rows import Rows
from jaxsvm._runtime.executors import Array
from jaxsvm._runtime.record import is_traced

_SMALL_ELEMENTS = 2**18
_DENSE_ENOUGH = 0.03  # from here on, a dense matrix product beats visiting the stored entries


def as_floats(values: Any, name: str) -> Array:
    """A JAX or NumPy array of floats. NumPy stays on the host, where float64 is safe."""
    if values is None:
        raise ValueError(f"{name} must hold numbers, not None.")
    try:
        if not isinstance(values, jax.Array):
            values = jnp.asarray(values) if is_traced(values) else np.asarray(values)
        if values.dtype not in (np.float32, np.float64) and not np.iscomplexobj(values):
            values = values.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from error
    return _real(values, name)


def _real(values: Any, name: str) -> Any:
    if np.iscomplexobj(values):
        raise ValueError(f"{name} must be real, not complex.")
    return values


def as_rows(X: Any, name: str, width: int | None = None, is_precomputed: bool = False) -> Rows:
    """Accept anything array-like, or a SciPy sparse matrix."""
    is_sparse = hasattr(X, "tocsr")
    if hasattr(X, "todense") and not is_sparse:
        raise ValueError(f"{name} must be dense or a SciPy sparse matrix. Pass {name}.todense().")
    if is_sparse and is_precomputed:
        raise ValueError(f"A precomputed kernel matrix must be dense. Pass {name}.toarray().")
    X = _real(X, name) if is_sparse else as_floats(X, name)
    if len(X.shape) != 2:
        raise ValueError(
            f"{name} must have one row per point, not shape {X.shape}. Use {name}[None, :] for "
            f"one point, or {name}[:, None] for one feature."
        )
    if 0 in X.shape:
        raise ValueError(f"{name} is empty, with shape {X.shape}. Pass at least one value.")
    if width is not None and X.shape[1] != width:
        raise ValueError(
            f"{name} has {X.shape[1]} columns, but {width} are expected. Pass the features "
            "that the training rows have, or with Precomputed one column per training row."
        )
    if is_precomputed:
        return PrecomputedRows(X, np.arange(len(X), dtype=np.int32), X.shape[1])
    return SparseRows.from_scipy(X) if is_sparse else DenseRows(X)


def in_fastest_form(kernel: Kernel, rows: Rows, megabytes: float, may_split: bool = True) -> Rows:
    """Sparse rows of the host become an array if that is small, or full enough and within budget.

    If not, they are split for a kernel of inner products, unless they must go to a device.
    """
    if not isinstance(rows, SparseRows):
        return rows
    size = max(1, len(rows)) * rows.shape[1]  # queries will be made dense too
    # The prepared rows are further copies.
    is_worth_it = rows.lengths.sum() >= _DENSE_ENOUGH * size and 3 * 8 * size <= megabytes * 2**20
    if size <= _SMALL_ELEMENTS or is_worth_it:
        return DenseRows(rows.as_array())
    may_split &= not maps_rows(kernel)
    return SplitRows.of(rows.scipy) if may_split and kernel.is_matrix_product() else rows
