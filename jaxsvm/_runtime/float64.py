"""Run a function in float64 under any transformation, whatever JAX's 64-bit flag says.

A transformation re-traces the code it is given, and with the flag off would round every float64
in it. So the function is hidden in a primitive, and each of the primitive's rules binds it again
around a transformed function. With the flag off, floats cross that boundary as a high and a low
float32, and so do their tangents and cotangents.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxsvm._runtime import pool
from jaxsvm._runtime.derived import Tangent, Transpose, Values, merge, without_dead_code
from jaxsvm._runtime.device import current_device, shared_by
from jaxsvm._runtime.members import map_members
from jaxsvm._runtime.programs import make_room_to_compile, program, require_xla
from jaxsvm._runtime.record import Record, is_traced


class Pair(Record):
    """The float64 `high + low`."""

    high: Array
    low: Array


def in_float64(
    function: Callable[..., Any],
    *args: Any,
    on_host: bool = False,
    n_lanes: int = 1,
    **static: Any,
) -> Any:
    """Return `function(*args, **static)`, with every float in `args` widened to float64.

    Float64 results come back as `Pair`s if the flag is off. The function must be hashable and close
    over no tracer. It is compiled, unless `on_host` lets it take concrete arguments as NumPy
    arrays. Under `vmap`, at most `n_lanes` members run side by side.
    """
    values, tree = jax.tree.flatten(args, is_leaf=_is_pair)
    call = _Call(function, tree, tuple(static.items()), on_host)
    return _bind(_Boundary(call, _flag_is_off(), n_lanes), [carry(value) for value in values])


def carry(value: Any) -> Any:
    """Keep all the digits of a host float64 in a form that JAX will not round."""
    is_host_value = isinstance(value, float | np.ndarray)
    return _split(value) if is_host_value and _flag_is_off() else value


def _split(value: Any) -> Any:
    value = np.asarray(value)
    if value.dtype != np.float64:
        return value.astype(np.int32) if value.dtype == np.int64 else value
    with np.errstate(over="ignore", invalid="ignore"):
        high = value.astype(np.float32)
        return Pair(high, np.where(np.isfinite(high), value - high, 0).astype(np.float32))  # type: ignore[arg-type]


def rounded(tree: Any) -> Any:
    """Drop the low half of every `Pair`."""
    return jax.tree.map(lambda x: x.high if _is_pair(x) else x, tree, is_leaf=_is_pair)


def to_numpy(tree: Any) -> Any:
    """Copy to the host, joining every `Pair` into a NumPy float64 array."""

    def join(x: Any) -> np.ndarray:
        if not _is_pair(x):
            return np.asarray(x)
        return np.asarray(np.add(np.asarray(x.high), np.asarray(x.low), dtype=float))

    return jax.tree.map(join, tree, is_leaf=_is_pair)


def as_result(tree: Any, paired: bool) -> Any:
    """Host results as JAX would hold them, but still on the host."""
    return jax.tree.map(lambda x: _split(x) if paired else np.asarray(x), tree)


def widened_on_host(tree: Any) -> Any:
    """NumPy arrays and scalars, with every float in float64."""

    def widen(x: np.ndarray) -> Any:
        return (x.astype(float, copy=False) if x.dtype.kind == "f" else x)[()]

    return jax.tree.map(widen, to_numpy(tree))


def _flag_is_off() -> bool:
    return not jax.enable_x64.value


def _is_pair(value: Any) -> bool:
    return isinstance(value, Pair)


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(rounded(value)), jnp.floating)


def widened(values: Any) -> Any:
    """JAX arrays, with every float in float64."""

    def widen(x: Any) -> Any:
        if _is_pair(x):
            return jnp.asarray(x.high, jnp.float64) + x.low
        return jnp.asarray(x, jnp.float64) if _is_float(x) else jnp.asarray(x)

    return jax.tree.map(widen, values, is_leaf=_is_pair)


def _narrow(tree: Any) -> Any:
    def narrow(x: Array) -> Any:
        if x.dtype != jnp.float64:
            return x.astype(jnp.int32) if x.dtype == jnp.int64 else x
        # XLA may drop a cast to float32 and back, but not `reduce_precision`.
        high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
        low = jnp.where(jnp.isfinite(high), x - high, 0)
        return Pair(high.astype(jnp.float32), low.astype(jnp.float32))

    return jax.tree.map(narrow, tree)


@dataclasses.dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    tree: Any
    static: tuple[tuple[str, Any], ...]
    on_host: bool

    def __call__(self, values: Values) -> Any:
        return self.function(*self.tree.unflatten(values), **dict(self.static))


@dataclasses.dataclass(frozen=True)
class _Batched:
    program: "Program"
    mapped: tuple[bool, ...]
    n_lanes: int

    @property
    def on_host(self) -> bool:
        return self.program.on_host and current_device().is_cpu

    def __call__(self, values: Values) -> Any:
        def run(member: Values) -> Any:
            return self.program(merge(values, self.mapped, member))

        members = list(itertools.compress(values, self.mapped))
        if isinstance(members[0], Array):
            with shared_by(self.n_lanes):
                return map_members(run, members, self.n_lanes)
        results = pool.map_in_order(run, list(zip(*members, strict=True)), pool.count_threads())
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


Program = _Call | Tangent | Transpose | _Batched


@dataclasses.dataclass(frozen=True)
class _Boundary:
    """The primitive's one parameter: a program, and how values cross to and from it."""

    program: Program
    paired: bool
    n_lanes: int
    layout: Any = None  # of the arguments
    # What is known of the results. Tracing the program just to learn that would take a while.
    results: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def around(self, program: Program, **results: Any) -> "_Boundary":
        return _Boundary(program, self.paired, self.n_lanes, results=results)


def _compute(boundary: _Boundary, *flat: Array) -> Any:
    results = boundary.program(widened(boundary.layout.unflatten(flat)))
    return _narrow(results) if boundary.paired else results


def _replay(boundary: _Boundary, *flat: Array) -> Values:
    traced = _trace(boundary, tuple(map(jax.typeof, flat)), jax.sharding.get_abstract_mesh())[0]
    return jaxpr_as_fun(traced)(*flat)


_compiled = program(_compute, static_argnums=0)


def _evaluate(*flat: Array, boundary: _Boundary) -> Values:
    require_xla()
    device = _device_of(flat) if all(map(_is_addressable, flat)) else None
    with pool.float64_mode(device):
        if boundary.program.on_host and all(map(_is_addressable, flat)):
            results = boundary.program(widened_on_host(boundary.layout.unflatten(flat)))
            results = jax.device_put(as_result(results, boundary.paired), device)
        else:
            results = _compiled(boundary, *flat)
    leaves, boundary.results["tree"] = jax.tree.flatten(results)
    return leaves


def _is_addressable(value: Any) -> bool:
    return not isinstance(value, Array) or len(value.sharding.device_set) == 1


def _device_of(values: Sequence[Any]) -> Any:
    """The device that an argument is committed to, where JAX would put the results too."""
    return next((min(x.devices()) for x in values if isinstance(x, Array) and x.committed), None)


def _result_types(*kinds: Any, boundary: _Boundary) -> Values:
    if "kinds" in boundary.results:
        return boundary.results["kinds"]
    traced, boundary.results["tree"] = _trace(boundary, kinds, jax.sharding.get_abstract_mesh())
    return traced.out_avals


@functools.lru_cache(maxsize=64)
def _trace(boundary: _Boundary, kinds: tuple[Any, ...], mesh: Any) -> tuple[Any, Any]:
    """The program, and its results' tree."""
    with pool.float64_mode():
        shapes = (jax.ShapeDtypeStruct(k.shape, k.dtype, sharding=k.sharding) for k in kinds)
        whole, results = jax.make_jaxpr(_compute, 0, return_shape=True)(boundary, *shapes)
        return without_dead_code(whole), jax.tree.structure(results)


def _bind(boundary: _Boundary, values: Values) -> Any:
    flat, layout = jax.tree.flatten(values)
    boundary = dataclasses.replace(boundary, layout=layout)
    if is_traced(flat) or is_staging():
        results = _primitive.bind(*flat, boundary=boundary)
    else:
        results = _evaluate(*flat, boundary=boundary)
    return _result_tree(boundary, flat).unflatten(results)


def _result_tree(boundary: _Boundary, flat: Sequence[Any]) -> Any:
    if "tree" not in boundary.results:  # JAX had cached the types of an equal boundary's results
        kinds = (x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in flat)
        _result_types(*kinds, boundary=boundary)
    return boundary.results["tree"]


def is_staging() -> bool:
    """Whether a program is being built, as by `jit`: even work on constants then gives tracers."""
    return isinstance(_probe.bind(), jax.core.Tracer)


def _lower(context: Any, *flat: Any, boundary: _Boundary) -> Any:
    make_room_to_compile()
    # `jax.export` hands every function its symbolic sizes, in the integers that the flag implies.
    wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(wide, size) for size in context.dim_var_values]
    context = context.replace(dim_var_values=sizes)
    with pool.float64_mode():
        return mlir.lower_fun(functools.partial(_replay, boundary), True)(context, *flat)


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    return any(map(test, _parts(value)))


def _parts(value: Any) -> Values:
    return [value.high, value.low] if _is_pair(value) else [value]


def _is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero)


def _instantiate(tangent: Any) -> Any:
    parts = [ad.instantiate_zeros(part) for part in _parts(tangent)]
    return Pair(*parts) if _is_pair(tangent) else parts[0]


def _jvp(flat: Values, flat_tangents: Values, *, boundary: _Boundary) -> tuple[Values, Values]:
    values, tangents = boundary.layout.unflatten(flat), boundary.layout.unflatten(flat_tangents)
    moving = tuple(_holds(tangent, _is_moving) for tangent in tangents)
    moved = [_instantiate(tangent) for tangent in itertools.compress(tangents, moving)]
    results = _primitive.bind(*flat, boundary=boundary)
    kinds = [jax.typeof(result).to_tangent_aval() for result in results]
    is_float = [_is_float(result) for result in results]
    whole = jax.tree.leaves(_result_tree(boundary, flat).unflatten(results), is_leaf=_is_pair)
    floats = list(filter(_is_float, whole))
    known = {"kinds": list(itertools.compress(kinds, is_float)), "tree": jax.tree.structure(floats)}
    changes = _bind(boundary.around(Tangent(boundary.program, moving), **known), values + moved)
    return results, merge(list(map(ad.Zero, kinds)), is_float, jax.tree.leaves(changes))


def _transpose(flat_cotangents: Values, *flat: Any, boundary: _Boundary) -> Values:
    values = boundary.layout.unflatten(flat)
    kinds = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in flat]
    cotangents = _result_tree(boundary, flat).unflatten(flat_cotangents)
    cotangents = jax.tree.leaves(cotangents, is_leaf=lambda x: _is_pair(x) or not _is_moving(x))
    used = tuple(_holds(cotangent, _is_moving) for cotangent in cotangents)
    linear = [_holds(value, ad.is_undefined_primal) for value in values]
    unknown = tuple(
        _parts(kind)[0] if is_linear else None
        for kind, is_linear in zip(boundary.layout.unflatten(kinds), linear, strict=True)
    )
    known = [value for value, is_linear in zip(values, linear, strict=True) if not is_linear]
    given = [_instantiate(cotangent) for cotangent in itertools.compress(cotangents, used)]
    pulled = _bind(boundary.around(Transpose(boundary.program, unknown, used)), known + given)
    return [
        part.astype(x.aval.dtype) if ad.is_undefined_primal(x) else None
        for value, result in zip(values, merge(values, linear, pulled), strict=True)
        for x, part in zip(_parts(value), _parts(result), strict=False)
    ]


def _batch(flat: Values, axes: Values, *, boundary: _Boundary) -> tuple[Values, list[int]]:
    leading = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(flat, axes, strict=True)]
    flags = boundary.layout.unflatten([axis is not None for axis in axes])
    mapped = tuple(_holds(flag, bool) for flag in flags)
    values = [
        Pair(*jnp.broadcast_arrays(value.high, value.low)) if _is_pair(value) else value
        for value in boundary.layout.unflatten(leading)
    ]
    size = next(x.shape[a] for x, a in zip(flat, axes, strict=True) if a is not None)
    n_lanes = max(1, min(size, boundary.n_lanes))  # an outer `vmap` gets what this one leaves
    batched = _Boundary(
        _Batched(boundary.program, mapped, n_lanes), boundary.paired, boundary.n_lanes // n_lanes
    )
    results, boundary.results["tree"] = jax.tree.flatten(_bind(batched, values))
    return results, [0] * len(results)


_primitive = Primitive("jaxsvm_float64")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch

_probe = Primitive("jaxsvm_probe")
_probe.def_impl(lambda: False)
_probe.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_probe, mlir.lower_fun(lambda: False, False))
