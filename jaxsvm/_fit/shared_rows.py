"""Training rows that the members of a batch of models may share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching

from jaxsvm._runtime.executors import Array
from jaxsvm._runtime.record import Record, is_traced

_OUT_OF_LINE = (
    "This batch was sliced or joined leaf by leaf, but it holds shared training rows only once. "
    "Select with models[index], or first give each member its own rows: "
    "jax.vmap(lambda i: models[i])(jnp.arange(len(models)))."
)


class SharedRows(Record):
    """Rows whose batch axes have length 1 where the members share them.

    `vmap` would copy any other result for each member, but lets a registered type say how it maps.
    """

    rows: Any

    def of_members(self, batch_shape: tuple[int, ...], member: Any) -> Any:
        """Those of `batch[member]`. One model's are no longer wrapped."""
        xp, rank = jnp if is_traced(member) else np, len(batch_shape)

        def select(x: Array) -> Array:
            owners = np.arange(np.prod(x.shape[:rank])).reshape(x.shape[:rank])
            chosen = xp.broadcast_to(owners, batch_shape)[member]
            for axis in range(chosen.ndim):
                first = chosen[(*[slice(None)] * axis, slice(1))]
                if owners.size == 1 or (xp is np and np.all(chosen == first)):
                    chosen = first
            return x.reshape(-1, *x.shape[rank:])[chosen]

        is_batch = xp.empty(batch_shape, bool)[member].ndim > 0
        return jax.tree.map(select, self if is_batch else self.rows)


def lined_up(rows: Any, batch_shape: tuple[int, ...]) -> Any:
    """A model's rows, even after code that treats all leaves alike has joined batches."""
    if not isinstance(rows, SharedRows):
        return rows

    def line_up(x: Array) -> Array:
        for axis, size in enumerate(batch_shape):
            if x.shape[axis] not in (1, size):
                first = x[(*[slice(None)] * axis, slice(1))]
                if is_traced(x) or not x.shape[axis] or not np.all(x == first):
                    raise ValueError(_OUT_OF_LINE)
                x = first
        return x

    return jax.tree.map(line_up, rows)


def unwrapped(rows: Any) -> Any:
    return rows.rows if isinstance(rows, SharedRows) else rows


def _to_member(mapped: Callable[..., Any], _: Any, batch: SharedRows, axis: int | None) -> Any:
    def enter(x: Array) -> Array:
        return x.squeeze(axis) if axis is not None and x.shape[axis] == 1 else mapped(x, axis)

    return SharedRows(jax.tree.map(enter, batch.rows))


def _to_batch(stacked: Callable[..., Any], size: int, member: SharedRows, axis: int | None) -> Any:
    def leave(x: Array) -> Array:
        try:
            shared = stacked(size, x, None)
        except Exception:  # JAX's own error for a value that differs between members is private
            return stacked(size, x, axis)
        return shared if axis is None else jnp.expand_dims(shared, axis)

    return SharedRows(jax.tree.map(leave, member.rows))


batching.register_vmappable(SharedRows, int, int, _to_member, _to_batch, None)
