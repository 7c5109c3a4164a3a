"""The form, size and place that rows take on the device: few shapes, so that little is compiled."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsvm._core.device import bucket
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import RBF, Linear, Polynomial, Sigmoid

Devices = Sequence[Any] | None

_SMALL_ELEMENTS = 2**18
_DENSE_ENOUGH = 0.03  # from here on, a dense matrix product beats visiting the stored entries
# A small fit takes a millisecond or two whatever its shape, and a thousand times that to compile.
FEWEST_ROWS, _WIDTH_STEP = 320, 16
_FEW_ROWS = _FEW_COLUMNS = 512


def densified_if_faster(X: Any, memory: int) -> Any:
    """A sparse X as an array, if that is small, or full enough and within `memory` MB."""
    if not sp.issparse(X):
        return X
    n, width = X.shape
    size = bucket(n) * width
    # Padding and the device each take a copy.
    is_worth_it = X.nnz >= _DENSE_ENOUGH * n * width and 3 * 8 * size <= memory * 2**20
    return X.toarray() if size <= _SMALL_ELEMENTS or is_worth_it else X


def shared_height(n_rows: int, width: int, devices: Devices = None) -> int:
    """The number of rows to pad to, if each takes `width` numbers."""
    size = max(FEWEST_ROWS if width <= _FEW_COLUMNS else 0, bucket(n_rows))
    return size + -size % len(devices or [None])


def shared_width(kernel: Kernel, n_rows: int, width: int) -> int:
    """The width to pad dense rows to with zeros, where that changes no value and costs no time."""
    ignores_zeros = type(kernel) in (Linear, Polynomial, RBF, Sigmoid)
    if n_rows > _FEW_ROWS or not ignores_zeros or np.ndim(getattr(kernel, "gamma", 0)):
        return width
    return width + -width % _WIDTH_STEP


def enlarged(array: np.ndarray, *shape: int) -> np.ndarray:
    """The array in the leading corner of zeros of the given shape."""
    if array.shape == shape:
        return array
    result = np.zeros(shape, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


@contextlib.contextmanager
def float64_on(devices: Devices) -> Iterator[None]:
    """Enter JAX's 64-bit mode, with the first of the devices as the default."""
    with jax.enable_x64(), jax.default_device(devices[0]) if devices else contextlib.nullcontext():
        yield


def is_shared(devices: Devices) -> bool:
    return len(devices or ()) > 1


def split_rows(rows: Any, devices: Devices) -> Any:
    """Give each device an equal part of the rows."""
    return jax.device_put(rows, _sharding(devices, "rows"))


def replicated(tree: Any, devices: Devices) -> Any:
    """Give each device, and so each host, a whole copy."""
    return jax.device_put(tree, _sharding(devices))


def _sharding(devices: Devices, *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec(*axes))
