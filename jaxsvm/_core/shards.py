"""Reductions over rows that may be split between devices."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxsvm._core.record import Record


class Shards(Record):
    """The mesh axes that rows are split over inside `shard_map`. With none, all is the identity."""

    axes: str | tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def sum(self, x: Array) -> Array:
        return lax.psum(x, self.axes) if self.axes else x

    def max(self, x: Array) -> Array:
        return lax.pmax(x, self.axes) if self.axes else x

    def gather(self, tree: Any) -> Any:
        """Join every shard's arrays along their first axis."""
        if not self.axes:
            return tree
        return jax.tree.map(lambda x: lax.all_gather(x, self.axes, tiled=True), tree)

    def own(self, x: Array) -> Array:
        """This shard's part of a gathered array."""
        if not self.axes:
            return x
        return x.reshape(self.count, -1, *x.shape[1:])[lax.axis_index(self.axes)]

    def map_gathered(self, function: Callable[[Array], Array], rows: Array) -> Array:
        """This shard's part of a row-wise `function` of all rows, a shard's worth at a time."""
        padded = jnp.pad(rows, ((0, -len(rows) % self.count), (0, 0)), "edge")
        pieces = padded.reshape(self.count, -1, rows.shape[1])
        results = lax.map(lambda piece: self.own(function(self.gather(piece))), pieces)
        return results.reshape(-1, *results.shape[2:])[: len(rows)]

    def sum_before(self, x: Array) -> Array:
        """The sum of a scalar over the shards that precede this one."""
        if not self.axes:
            return jnp.zeros_like(x)
        earlier = jnp.arange(self.count) < lax.axis_index(self.axes)
        return jnp.sum(self.gather(x[None]), where=earlier)


def stacked(tree: Any) -> Any:
    """Add a first axis, along which each shard's own values can leave `shard_map` and return."""
    return jax.tree.map(lambda x: x[None], tree)


def unstacked(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


@dataclasses.dataclass(frozen=True)
class RowSharding:
    """How an array's rows are split over a mesh, if they are."""

    mesh: Any = None
    axes: str | tuple[str, ...] = ()
    whole = PartitionSpec()

    @classmethod
    def of(cls, tree: Any, axis: int) -> "RowSharding":
        """Read it from the first leaf. A tracer shows only the Explicit axes of its mesh."""
        array = jax.tree.leaves(tree)[0]
        is_traced = isinstance(array, jax.core.Tracer)
        sharding = getattr(jax.typeof(array) if is_traced else array, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.size <= 1:
            return cls()
        axes = (*sharding.spec, *[None] * array.ndim)[axis % array.ndim]
        return cls(sharding.mesh, axes) if axes else cls()

    @property
    def shards(self) -> Shards:
        return Shards(self.axes)

    def along(self, axis: int) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, self.axes) if self.axes else self.whole

    def run(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """`function` on each shard's own rows, given the specs of its inputs and outputs."""
        if not self.axes:
            return function
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

        def place(spec: PartitionSpec, tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.reshard(x, NamedSharding(self.mesh, spec)), tree)

        if not self.mesh.explicit_axes:
            return mapped
        return lambda *args: mapped(*jax.tree.map(place, inputs, args))
