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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsvm._core.device import map_members
from jaxsvm._core.record import Record, is_traced

Values = list[Any]
Program = Callable[[Values], Any]

_SMALL = 2**14  # elements


class Pair(Record):
    """The float64 `high + low`."""

    high: Any
    low: Any


def in_float64(
    function: Callable[..., Any],
    *args: Any,
    drives_itself: bool = False,
    in_turn: bool = False,
    **static: Any,
) -> Any:
    """Return `function(*args, **static)`, with every float in `args` widened to float64.

    Float64 results come back as `Pair`s if the flag is off. The function must be hashable and close
    over no tracer. It is jitted, unless it `drives_itself` from the host when its arguments are
    concrete. With `in_turn`, `vmap` runs members one after another on every device.
    """
    values, tree = jax.tree.flatten(args, is_leaf=_is_pair)
    program = _Call(function, tree, tuple(static.items()), drives_itself)
    return _bind(program, [carry(value) for value in values], _flag_is_off(), in_turn)


def carry(value: Any) -> Any:
    """Keep all the digits of a host float64 in a form that JAX will not round."""
    if not (_flag_is_off() and isinstance(value, float | np.ndarray)):
        return value
    value = np.asarray(value)
    if value.dtype != np.float64:
        return value
    with np.errstate(over="ignore", invalid="ignore"):
        high = value.astype(np.float32)
        return Pair(high, np.where(np.isfinite(high), value - high, 0).astype(np.float32))


def rounded(tree: Any) -> Any:
    """Drop the low half of every `Pair`."""
    return jax.tree.map(lambda x: x.high if _is_pair(x) else x, tree, is_leaf=_is_pair)


def to_numpy(tree: Any) -> Any:
    """Copy to the host, joining every `Pair` into a NumPy float64 array."""

    def join(x: Any) -> np.ndarray:
        return np.asarray(x.high, np.float64) + np.asarray(x.low) if _is_pair(x) else np.asarray(x)

    return jax.tree.map(join, tree, is_leaf=_is_pair)


def _flag_is_off() -> bool:
    return not jax.enable_x64.value


def _is_pair(value: Any) -> bool:
    return isinstance(value, Pair)


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(rounded(value)), jnp.floating)


def _widen(values: Values) -> Values:
    def widen(x: Any) -> Any:
        if _is_pair(x):
            return jnp.asarray(x.high, jnp.float64) + x.low
        return jnp.asarray(x, jnp.float64) if _is_float(x) else jnp.asarray(x)

    return [widen(value) for value in values]


def _narrow(tree: Any) -> Any:
    def narrow(x: Array) -> Any:
        if x.dtype != jnp.float64:
            return x.astype(jnp.int32) if x.dtype == jnp.int64 else x
        # XLA may drop a cast to float32 and back, but not `reduce_precision`.
        high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
        low = jnp.where(jnp.isfinite(high), x - high, 0)
        return Pair(high.astype(jnp.float32), low.astype(jnp.float32))

    return jax.tree.map(narrow, tree)


def _merge(values: Sequence[Any], mask: Sequence[bool], chosen: Sequence[Any]) -> Values:
    replacements = iter(chosen)
    return [next(replacements) if m else value for value, m in zip(values, mask, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    tree: Any
    static: tuple[tuple[str, Any], ...]
    drives_itself: bool

    def __call__(self, values: Values) -> Any:
        return self.function(*self.tree.unflatten(values), **dict(self.static))


@dataclasses.dataclass(frozen=True)
class _Tangent:
    """Maps the values, then the tangents of the `moving` ones, to the tangents of float results."""

    program: Program
    moving: tuple[bool, ...]

    def __call__(self, values: Values) -> Values:
        values, tangents = values[: len(self.moving)], values[len(self.moving) :]

        def floats(*moved: Array) -> Values:
            results = jax.tree.leaves(self.program(_merge(values, self.moving, moved)))
            return list(filter(_is_float, results))

        return jax.jvp(floats, list(itertools.compress(values, self.moving)), tangents)[1]


@dataclasses.dataclass(frozen=True)
class _Transpose:
    """Maps the known values, then the `used` results' cotangents, to the others' cotangents."""

    program: Program
    unknown: tuple[Any, ...]  # the type of each linear value, None for a known one
    used: tuple[bool, ...]

    def __call__(self, values: Values) -> Values:
        known = [kind is None for kind in self.unknown]
        given = _merge(self.unknown, known, values)

        def used(*linear: Array) -> Values:
            results = self.program(_merge(given, [not k for k in known], linear))
            return list(itertools.compress(jax.tree.leaves(results), self.used))

        zeros = _widen([ad.zeros_like_aval(kind) for kind in self.unknown if kind is not None])
        results, pull_back = jax.vjp(used, *zeros)
        cotangents = zip(values[sum(known) :], results, strict=True)
        return list(pull_back([c.astype(result.dtype) for c, result in cotangents]))


@dataclasses.dataclass(frozen=True)
class _Batched:
    program: Program
    mapped: tuple[bool, ...]
    in_turn: bool

    def __call__(self, values: Values) -> Any:
        return map_members(
            lambda member: self.program(_merge(values, self.mapped, member)),
            list(itertools.compress(values, self.mapped)),
            self.in_turn,
        )


@dataclasses.dataclass(frozen=True)
class _Boundary:
    """The primitive's one parameter: a program, and how values cross to and from it."""

    program: Program
    layout: Any
    paired: bool
    in_turn: bool

    def rebind(self, program: Program, values: Values) -> Values:
        results = _bind(program, values, self.paired, self.in_turn)
        return jax.tree.leaves(results, is_leaf=_is_pair)


@functools.partial(jax.jit, static_argnums=0)
def _run(boundary: _Boundary, *flat: Array) -> Any:
    results = boundary.program(_widen(boundary.layout.unflatten(flat)))
    return _narrow(results) if boundary.paired else results


_widen_now, _narrow_now = jax.jit(_widen), jax.jit(_narrow)


def _evaluate(*flat: Array, boundary: _Boundary) -> Any:
    with jax.enable_x64():
        if not getattr(boundary.program, "drives_itself", False):
            return _run(boundary, *flat)
        values = boundary.layout.unflatten(flat)
        if boundary.paired:
            return _narrow_now(boundary.program(_widen_now(values)))
        return boundary.program([_widen_cheaply(value) for value in values])


def _widen_cheaply(value: Any) -> Any:
    """Small host values stay there: `jit` takes them in faster than `asarray` does."""
    if isinstance(value, float | np.ndarray | np.generic) and np.size(value) <= _SMALL:
        value = np.asarray(value)
        return value.astype(np.float64, copy=False) if value.dtype.kind == "f" else value
    is_ready = isinstance(value, Array) and value.dtype == np.float64 and not value.weak_type
    return value if is_ready else _widen([value])[0]


def _result_types(boundary: _Boundary, kinds: Sequence[Any]) -> tuple[Values, Any]:
    """The abstract results, flat, and their tree."""
    return _trace(boundary, tuple(kinds), jax.sharding.get_abstract_mesh())


@functools.lru_cache(maxsize=256)  # an eager `grad` asks again at every call
def _trace(boundary: _Boundary, kinds: tuple[Any, ...], mesh: Any) -> tuple[Values, Any]:
    with jax.enable_x64():
        shapes = (jax.ShapeDtypeStruct(k.shape, k.dtype, sharding=k.sharding) for k in kinds)
        traced = _run.trace(boundary, *shapes)
    return traced.jaxpr.out_avals, traced.out_tree


def _bind(program: Program, values: Values, paired: bool, in_turn: bool) -> Any:
    flat, layout = jax.tree.flatten(values)
    boundary = _Boundary(program, layout, paired, in_turn)
    if not (is_traced(flat) or is_staging()):
        return _evaluate(*flat, boundary=boundary)
    flat = [x if isinstance(x, Array) else jnp.asarray(x) for x in flat]
    results = _primitive.bind(*flat, boundary=boundary)
    return _result_types(boundary, [jax.typeof(x) for x in flat])[1].unflatten(results)


def is_staging() -> bool:
    """Whether a program is being built, as by `jit`: even work on constants then gives tracers."""
    return isinstance(_probe.bind(), jax.core.Tracer)


def _lower(context: Any, *flat: Any, boundary: _Boundary) -> Any:
    with jax.enable_x64():
        lower = mlir.lower_fun(lambda *xs: jax.tree.leaves(_run(boundary, *xs)), True)
        return lower(context, *flat)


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
    changes = jax.tree.leaves(boundary.rebind(_Tangent(boundary.program, moving), values + moved))
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, _merge(zeros, [_is_float(result) for result in results], changes)


def _transpose(flat_cotangents: Values, *flat: Any, boundary: _Boundary) -> Values:
    values = boundary.layout.unflatten(flat)
    kinds = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in flat]
    cotangents = _result_types(boundary, kinds)[1].unflatten(flat_cotangents)
    cotangents = jax.tree.leaves(cotangents, is_leaf=lambda x: _is_pair(x) or not _is_moving(x))
    used = tuple(_holds(cotangent, _is_moving) for cotangent in cotangents)
    linear = [_holds(value, ad.is_undefined_primal) for value in values]
    unknown = tuple(
        _parts(kind)[0] if is_linear else None
        for kind, is_linear in zip(boundary.layout.unflatten(kinds), linear, strict=True)
    )
    known = [value for value, is_linear in zip(values, linear, strict=True) if not is_linear]
    given = [_instantiate(cotangent) for cotangent in itertools.compress(cotangents, used)]
    pulled = boundary.rebind(_Transpose(boundary.program, unknown, used), known + given)
    return [
        part.astype(x.aval.dtype) if ad.is_undefined_primal(x) else None
        for value, result in zip(values, _merge(values, linear, pulled), strict=True)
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
    program = _Batched(boundary.program, mapped, boundary.in_turn)
    results = jax.tree.leaves(boundary.rebind(program, values))
    return results, [0] * len(results)


_primitive = Primitive("jaxsvm_float64")
_primitive.multiple_results = True
_primitive.def_impl(lambda *flat, boundary: jax.tree.leaves(_evaluate(*flat, boundary=boundary)))
_primitive.def_abstract_eval(lambda *kinds, boundary: _result_types(boundary, kinds)[0])
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch

_probe = Primitive("jaxsvm_probe")
_probe.def_impl(lambda: False)
_probe.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_probe, mlir.lower_fun(lambda: False, False))
