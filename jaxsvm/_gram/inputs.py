"""Take users' matrices in, and find what is wrong with them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm._core.float64 import to_numpy
from jaxsvm._core.record import is_traced
from jaxsvm._gram.rows import Rows, is_sparse
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._status import Status, first_that_holds


def as_floats(values: Any, name: str) -> Any:
    """A JAX or NumPy array of floats. NumPy stays on the host, where float64 is safe."""
    if values is None:
        raise ValueError(f"{name} must hold numbers, not None.")
    try:
        is_on_device = isinstance(values, Array) or is_traced(values)
        values = jnp.asarray(values) if is_on_device else np.asarray(values)
        if values.dtype not in (np.float32, np.float64) and not np.iscomplexobj(values):
            values = values.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from error
    return _real(values, name)


def _real(values: Any, name: str) -> Any:
    if np.iscomplexobj(values):
        raise ValueError(f"{name} must be real, not complex.")
    return values


def as_rows(X: Any, name: str, width: int | None = None) -> Rows:
    """Accept anything array-like, or a SciPy sparse matrix."""
    if hasattr(X, "todense") and not hasattr(X, "tocsr"):
        raise ValueError(f"{name} must be dense or a SciPy sparse matrix. Pass {name}.todense().")
    rows = X if hasattr(X, "tocsr") or is_sparse(X) else as_floats(X, name)
    if len(rows.shape) != 2:
        raise ValueError(
            f"{name} must have one row per point, not shape {rows.shape}. Use {name}[None, :] for "
            f"one point, or {name}[:, None] for one feature."
        )
    if 0 in rows.shape:
        raise ValueError(f"{name} is empty, with shape {rows.shape}. Pass at least one value.")
    if width is not None and rows.shape[1] != width:
        raise ValueError(
            f"{name} has {rows.shape[1]} columns, but {width} are expected. Pass the features "
            "that the training rows have, or with Precomputed one column per training row."
        )
    return SparseRows.from_scipy(_real(rows, name)) if hasattr(rows, "tocsr") else rows


def in_form_of(queries: Rows, rows: Rows) -> Rows:
    """Make queries dense or sparse, as the training rows are."""
    if is_sparse(queries) == is_sparse(rows):
        return queries
    return queries.transposed().T if is_sparse(queries) else SparseRows.from_dense(queries)


def needs_non_negative_features(kernel: Kernel) -> bool:
    return any(part.needs_non_negative_features for part in kernel.walk())


def rows_status(kernel: Kernel, rows: Rows) -> Array:
    """What is wrong with the values of `rows` for this kernel, if anything."""
    values = rows.values if is_sparse(rows) else rows
    is_negative = jnp.any(values < 0) if needs_non_negative_features(kernel) else False
    return first_that_holds(
        (~jnp.isfinite(jnp.sum(values * 0)), Status.INVALID_X),
        (is_negative, Status.NEGATIVE_FEATURE),
        otherwise=Status.CONVERGED,
    )


def is_valid_kernel(kernel: Kernel) -> Array:
    positive = [getattr(part, name) for part in kernel.walk() for name in part.positive]
    checks = [jnp.all((x >= 0) & jnp.isfinite(x)) for x in jax.tree.leaves(positive)]
    checks += [~jnp.any(jnp.isnan(x)) for x in jax.tree.leaves(kernel)]
    return jnp.all(jnp.array(checks, bool))


def is_asymmetric(kernel: Kernel, rows: Rows) -> Array | bool:
    """Whether a precomputed matrix differs from its transpose by more than float32 rounding."""
    if not isinstance(kernel, Precomputed):
        return False
    probe = jnp.sin(jnp.arange(len(rows), dtype=float) ** 2 + 1)
    left, right = (
        jnp.matmul(*pair, precision="highest") for pair in ((probe, rows), (rows, probe))
    )
    return jnp.max(jnp.abs(left - right)) > 1e-4 * jnp.max(jnp.abs(left))


def describe_fault(status: Status, rows: Rows, name: str) -> str:
    """The status's message, naming the argument and the first column at fault."""
    message = status.message
    if status not in (Status.INVALID_X, Status.NEGATIVE_FEATURE):
        return message
    rows = to_numpy(rows)
    values = rows.values if is_sparse(rows) else rows
    is_bad = ~np.isfinite(values) if status == Status.INVALID_X else values < 0
    if not is_bad.any():  # they became infinite on their way to the device
        is_bad = np.abs(values) > np.finfo(np.float32).max
        message = "X has values beyond float32's range. Rescale them, or set jax_enable_x64."
    column = (rows.columns[is_bad] if is_sparse(rows) else np.nonzero(is_bad)[1]).min()
    return f"{message} The first is in column {column} of X.".replace("X", name)
