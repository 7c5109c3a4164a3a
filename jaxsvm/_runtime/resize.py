"""Pad or cut arrays under an eager `grad` or `vmap`, where `jnp.pad` would compile per size."""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from numpy.lib.array_utils import byte_bounds

from jaxsvm._runtime.device import current_device, leaf_rows, round_up
from jaxsvm._runtime.executors import Array

_FEWEST_ROWS_FOR_ROOM = 256  # a smaller block is soon copied
_ALIGNMENT = 64  # bytes; a CPU program reads such an array in place


def resized[T](tree: T, size: int, axis: int = 0) -> T:
    """Every array cut to `size` along the axis, or filled up with zeros."""

    def resize(x: Array) -> Array:
        if x.shape[axis] == size:
            return x
        if isinstance(x, np.ndarray):
            return _on_host(x, size, axis % x.ndim)
        return _primitive.bind(x, size=size, axis=axis % x.ndim)

    return jax.tree.map(resize, tree)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.__array_interface__["data"][0] % _ALIGNMENT)


def empty_for_leaf(size: int, n_rows: int, dtype: Any) -> np.ndarray:
    """Flat memory, in which the inner loop can read any matrix of `n_rows` in place.

    The room that this needs beyond its end is free, since it is never written.
    """
    return aligned_empty((size + leaf_rows(n_rows) ** 2,), dtype)[:size]


def empty_block(n: int, m: int, dtype: Any) -> np.ndarray:
    is_for_leaf = n == m and _FEWEST_ROWS_FOR_ROOM < n <= current_device().stored_rows
    if is_for_leaf and np.dtype(dtype) == np.float32:
        return empty_for_leaf(n * n, n, dtype).reshape(n, n)
    return aligned_empty((n, m), dtype)


def zero_blocks(count: int, n: int, dtype: Any) -> np.ndarray:
    """Squares of at least `n` rows, from any of which the inner loop can read in place."""
    n = round_up(n, 4)  # which aligns every square
    blocks = empty_for_leaf(count * n * n, n, dtype)
    blocks[:] = 0
    return blocks.reshape(count, n, n)


def with_room(values: np.ndarray, size: int) -> np.ndarray:
    """A flat array of that size which starts with the values, and then holds anything."""
    start, owner = byte_bounds(values)[0], values.base
    if isinstance(owner, np.ndarray) and owner.flags.c_contiguous and values.flags.c_contiguous:
        first, last = byte_bounds(owner)
        if start + size * values.itemsize <= last:
            return np.ndarray(size, values.dtype, owner, start - first)
    memory = aligned_empty((size,), values.dtype)
    memory[: values.size].reshape(values.shape)[:] = values
    return memory


def _on_host(x: np.ndarray, size: int, axis: int) -> np.ndarray:
    result = aligned_empty((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    lines, kept = result.swapaxes(0, axis), min(size, x.shape[axis])
    lines[:kept], lines[kept:] = x.swapaxes(0, axis)[:kept], 0
    return result


def _on_device(x: jax.Array, *, size: int, axis: int) -> jax.Array:
    ends = [(0, size - length if k == axis else 0, 0) for k, length in enumerate(x.shape)]
    return lax.pad(x, np.zeros((), x.dtype), ends)


def _evaluate(x: jax.Array, *, size: int, axis: int) -> jax.Array:
    if not current_device().is_cpu:
        return _on_device(x, size=size, axis=axis)
    device = x.device if getattr(x, "committed", False) else None
    return jax.device_put(_on_host(np.asarray(x), size, axis), device)


def _result_type(kind: Any, *, size: int, axis: int) -> Any:
    return kind.update(shape=(*kind.shape[:axis], size, *kind.shape[axis + 1 :]))


def _transpose(cotangent: Any, x: Any, *, size: int, axis: int) -> list[Any]:
    return [None if type(cotangent) is ad.Zero else resized(cotangent, x.aval.shape[axis], axis)]


def _batch(arrays: Any, axes: Any, *, size: int, axis: int) -> tuple[Array, int]:
    return _primitive.bind(*arrays, size=size, axis=axis + (axes[0] <= axis)), axes[0]


_primitive = Primitive("jaxsvm_resize")
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_on_device, False))
ad.deflinear2(_primitive, _transpose)
batching.primitive_batchers[_primitive] = _batch
