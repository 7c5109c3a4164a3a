"""A traced sum over a grid of tiles, whose size is known only when the program runs.

JAX cannot differentiate such a loop in reverse, and a loop of fixed length would visit every tile
and store what it computed. But the derivative of a sum over tiles is another such sum, and so is
its transpose. As a primitive it is one short loop to compile, to any order.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxsvm._runtime.derived import Tangent, Transpose, Values, merge, without_dead_code

ROW, COLUMN, GROUP = range(3)  # the coordinates of a step. A column's group is looked up
_LISTS = 3  # where a step holds the lists of rows and of columns, after its coordinates
_N_FIXED = 5  # operands that describe the grid: two counts, the groups and the two lists


class Cut(NamedTuple):
    """How an array is tiled. A last tile that would overhang overlaps the one before it."""

    coordinates: tuple[int, ...] = ()  # which of them picks the tile, on each leading axis
    lengths: tuple[int, ...] = ()
    is_listed: bool = False  # what is tiled is then the coordinate's list of places in the array

    def tile_of(self, kind: Any) -> Any:
        return kind.update(shape=(*self.lengths, *kind.shape[len(self.lengths) :]))

    def _corner(self, array: Array, step: Sequence[Array]) -> list[Array]:
        starts = [step[k] * size for k, size in zip(self.coordinates, self.lengths, strict=True)]
        return starts + [jnp.uint32(0)] * (array.ndim - len(starts))

    def _places(self, step: Sequence[Array]) -> Array:
        return self._replace(is_listed=False).read(step[_LISTS + self.coordinates[0]], step)

    def read(self, array: Array, step: Sequence[Array]) -> Array:
        if self.is_listed:
            return jnp.take(array, self._places(step), axis=0, mode="clip")
        shape = self.tile_of(jax.typeof(array)).shape
        return lax.dynamic_slice(array, self._corner(array, step), shape) if self.lengths else array

    def add(self, total: Array, tile: Array, step: Sequence[Array]) -> Array:
        if self.is_listed:
            return total.at[self._places(step)].add(tile.astype(total.dtype), mode="clip")
        tile = self.read(total, step) + tile.astype(total.dtype)
        corner = self._corner(total, step)
        return lax.dynamic_update_slice(total, tile, corner) if self.lengths else tile


@dataclasses.dataclass(frozen=True, eq=False)
class _Sum:
    function: Callable[[Values], Values] = dataclasses.field(repr=False)  # of row, column, tiles
    inputs: tuple[Cut, ...]
    outputs: tuple[Cut, ...]
    kinds: tuple[Any, ...]  # of the whole outputs


def sum_over_tiles(
    function: Callable[..., Array],
    arrays: Sequence[Array],
    cuts: Sequence[Cut],
    result: Cut,
    lengths: Sequence[int],
    counts: Sequence[Any],
    groups: Array | None = None,
    lists: Sequence[Array | None] = (None, None),
) -> Array:
    """Add `function(row, column, *tiles)` into its tile of the result, over a grid of `counts`.

    `lengths` are those of the result's leading axes.
    """
    tiles = [cut.tile_of(jax.typeof(x)) for x, cut in zip(arrays, cuts, strict=True)]
    traced = jax.make_jaxpr(function)(*[jax.typeof(jnp.uint32(0))] * 2, *tiles)
    jaxpr, [kind], n_given = traced.jaxpr, traced.out_avals, 2 + len(arrays)
    plan = _Sum(
        lambda values: jax.core.eval_jaxpr(jaxpr, values[n_given:], *values[:n_given]),
        (*cuts, *[Cut()] * len(traced.consts)),
        (result,),
        (kind.update(shape=(*lengths, *kind.shape[len(lengths) :]), weak_type=False),),
    )
    grid = [jnp.asarray([0] if x is None else x, "uint32") for x in (*counts, groups, *lists)]
    return _primitive.bind(*grid, *arrays, *map(jnp.asarray, traced.consts), plan=plan)[0]


def _run(*values: Array, plan: _Sum) -> Values:
    (n_rows, n_columns, groups, *lists), arrays = values[:_N_FIXED], values[_N_FIXED:]

    def add(number: Array, totals: Values) -> Values:
        row, column = lax.div(number, n_columns), lax.rem(number, n_columns)
        step = row, column, lax.dynamic_index_in_dim(groups, column, keepdims=False), *lists
        tiles = [cut.read(x, step) for cut, x in zip(plan.inputs, arrays, strict=True)]
        function = without_dead_code(jax.make_jaxpr(plan.function)([row, column, *tiles]))
        parts = zip(plan.outputs, totals, jaxpr_as_fun(function)(row, column, *tiles), strict=True)
        return [cut.add(total, tile, step) for cut, total, tile in parts]

    zeros = [jnp.zeros(kind.shape, kind.dtype) for kind in plan.kinds]
    return lax.fori_loop(jnp.uint32(0), n_rows * n_columns, add, zeros)


def _jvp(values: Values, tangents: Values, *, plan: _Sum) -> tuple[Values, Values]:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents[_N_FIXED:]]
    derived = dataclasses.replace(
        plan,
        function=Tangent(plan.function, (False, False, *moving)),
        inputs=(*plan.inputs, *itertools.compress(plan.inputs, moving)),
    )
    changes = _primitive.bind(
        *values, *itertools.compress(tangents[_N_FIXED:], moving), plan=derived
    )
    return _primitive.bind(*values, plan=plan), changes


def _transpose(cotangents: Values, *values: Any, plan: _Sum) -> Values:
    grid, arrays = values[:_N_FIXED], values[_N_FIXED:]
    linear = [ad.is_undefined_primal(x) for x in arrays]
    known, used = [not x for x in linear], tuple(not isinstance(x, ad.Zero) for x in cotangents)
    if not any(used):
        return [None] * len(values)
    unknown = [
        cut.tile_of(x.aval) if is_linear else None
        for x, cut, is_linear in zip(arrays, plan.inputs, linear, strict=True)
    ]
    transposed = _Sum(
        Transpose(plan.function, (None, None, *unknown), used),
        (*itertools.compress(plan.inputs, known), *itertools.compress(plan.outputs, used)),
        tuple(itertools.compress(plan.inputs, linear)),
        tuple(x.aval.update(weak_type=False) for x in itertools.compress(arrays, linear)),
    )
    given = *itertools.compress(arrays, known), *itertools.compress(cotangents, used)
    pulled = _primitive.bind(*grid, *given, plan=transposed)
    return merge([None] * len(values), [False] * _N_FIXED + linear, pulled)


def _batch(values: Values, axes: Values, *, plan: _Sum) -> tuple[Values, list[int]]:
    """Members take turns: one tile fills a device, and each member has its own number of them."""
    mapped = [axis is not None for axis in axes]
    members = [jnp.moveaxis(x, a, 0) for x, a in zip(values, axes, strict=True) if a is not None]
    sums = lax.map(lambda own: _primitive.bind(*merge(values, mapped, own), plan=plan), members)
    return sums, [0] * len(sums)


_primitive = Primitive("jaxsvm_tile_sum")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, plan: plan.kinds)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
