"""Read-only fitted attributes. The device holds a copy of them, which an edit would not reach."""

from typing import Any

import jax
import numpy as np
import scipy.sparse as sp

_DTYPES = {
    "support_vectors_": np.float64,
    "dual_coef_": np.float64,
    "n_support_": np.int32,
    "support_": np.int32,
}
_SPARSE_PARTS = ("data", "indices", "indptr")
SEALED = ("kernel_", *_DTYPES)


def sealed(name: str, value: Any, copy: bool = True) -> Any:
    """The value to keep as the attribute `name`. Unless `copy`, its memory may be taken over."""
    if name == "kernel_":
        return jax.tree.map(lambda x: _read_only(x.copy()) if _is_open(x) else x, value)
    if not sp.issparse(value):
        return _read_only(np.array(value, _DTYPES[name], copy=copy or None))
    matrix = value.tocsr(copy).astype(np.float64, copy=False)
    if not matrix.has_canonical_format:  # SciPy would put that right in place, even to read it
        matrix = matrix.copy()
        matrix.sum_duplicates()
    for part in _SPARSE_PARTS:
        setattr(matrix, part, _read_only(getattr(matrix, part)))
    return matrix


def contents(name: str, value: Any) -> list[Any]:
    """The objects in a sealed value. A sparse matrix or a kernel's list can have one replaced."""
    if isinstance(value, np.ndarray):
        return [value]
    if name == "kernel_":
        return [value, *jax.tree.leaves(value)]
    return [value.shape, *(getattr(value, part) for part in _SPARSE_PARTS)]


def is_sealed(name: str, value: Any) -> bool:
    return not any(map(_is_open, contents(name, value)))


def _read_only(array: np.ndarray) -> np.ndarray:
    """A view of a read-only owner, since an owner's own flag can be set back."""
    owner = np.require(array, requirements=["O", "E"])
    owner.flags.writeable = False
    return owner.view()


def _is_open(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    base = value.base
    return value.flags.writeable or not isinstance(base, np.ndarray) or base.flags.writeable
