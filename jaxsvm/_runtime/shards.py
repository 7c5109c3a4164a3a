"""Reductions over rows that may be split between devices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsvm._runtime.executors import Array, Scalar, sums_and_maxima
from jaxsvm._runtime.record import Record


class Shards(Record):
    """The mesh axes that rows are split over inside `shard_map`. With none, all is the identity."""

    axes: str | tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def sum[T](self, x: T) -> T:
        return lax.psum(x, self.axes) if self.axes else x

    def max[T](self, x: T) -> T:
        return lax.pmax(x, self.axes) if self.axes else x

    def reduce(self, sums: Sequence[Array] = (), maxima: Sequence[Array] = ()) -> list[Scalar]:
        """The sum of each of `sums` over all rows, then the maximum of each of `maxima`."""
        results = sums_and_maxima(sums, maxima)
        if not self.axes:
            return results
        return [*self.sum(results[: len(sums)]), *self.max(results[len(sums) :])]

    def gather[T](self, tree: T) -> T:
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

    def sum_before(self, x: Scalar) -> Scalar:
        """The sum of a scalar over the shards that precede this one."""
        if not self.axes:
            return 0.0
        earlier = jnp.arange(self.count) < lax.axis_index(self.axes)
        return jnp.sum(self.gather(x[None]), where=earlier)


UNSHARDED = Shards()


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
        if not isinstance(sharding, NamedSharding):
            return cls()
        if sharding.mesh.size <= 1 and not sharding.mesh.explicit_axes:  # which types would show
            return cls()
        axes = (*sharding.spec, *[None] * array.ndim)[axis % array.ndim]
        return cls(sharding.mesh, axes) if axes else cls()

    @classmethod
    def over(cls, devices: Sequence[Any]) -> "RowSharding":
        return cls(Mesh(np.array(devices), ("rows",)), "rows")

    @property
    def shards(self) -> Shards:
        return Shards(self.axes)

    @property
    def count(self) -> int:
        names = [self.axes] if isinstance(self.axes, str) else self.axes
        return math.prod(self.mesh.shape[name] for name in names)

    def along(self, axis: int) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, self.axes) if self.axes else self.whole

    def place[T](self, tree: T, axis: int | None = 0) -> T:
        """Put arrays on the devices: split along `axis`, or whole on each if that is None."""
        spec = self.whole if axis is None else self.along(axis)
        return jax.device_put(tree, NamedSharding(self.mesh, spec) if self.axes else None)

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
