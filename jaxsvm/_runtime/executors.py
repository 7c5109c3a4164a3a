"""The few operations that let one source run in two ways.

Given NumPy arrays, the code runs at once on the host, at exact sizes. Given JAX tracers, the same
code builds a program of fixed shapes. Everything else is written against `namespace(x)`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.members import either

if TYPE_CHECKING:

    @runtime_checkable
    class Array(Any, Protocol):
        """A NumPy or a JAX array, as mypy sees it.

        A value must have these members to pass as one. Which kind it is shows only at run time,
        so the `Any` base lets it go to either library, and leaves other members unchecked.
        It also makes mypy take `2 * x` for an int, so write `x * 2` there.
        """

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...
        @property
        def dtype(self) -> np.dtype: ...
        def __len__(self) -> int: ...
        def __abs__(self) -> "Array": ...
        def __neg__(self) -> "Array": ...
        def __getitem__(self, index: Any, /) -> Any: ...
        def __add__(self, other: Any, /) -> Any: ...
        def __sub__(self, other: Any, /) -> Any: ...
        def __mul__(self, other: Any, /) -> Any: ...
        def __truediv__(self, other: Any, /) -> Any: ...
        def __floordiv__(self, other: Any, /) -> Any: ...
        def __pow__(self, other: Any, /) -> Any: ...
        def __and__(self, other: Any, /) -> Any: ...
        def __lt__(self, other: Any, /) -> Any: ...
        def __le__(self, other: Any, /) -> Any: ...
        def __gt__(self, other: Any, /) -> Any: ...
        def __ge__(self, other: Any, /) -> Any: ...
        def __eq__(self, other: Any, /) -> Any: ...
        def __ne__(self, other: Any, /) -> Any: ...

else:
    Array = jax.Array | np.ndarray

Scalar = Any  # a Python or NumPy number, or a tracer of no dimensions

_HOST_TYPES = np.ndarray, np.generic, float, int
_HOST_BOOLS = bool, np.bool_


def on_host(value: object) -> bool:
    return isinstance(value, _HOST_TYPES)


def namespace(*values: object) -> Any:
    """`numpy` if all the values are on the host, and else `jax.numpy`."""
    for value in values:
        if not isinstance(value, _HOST_TYPES):
            return jnp
    return np


def choose(condition: Scalar, if_true: Any, if_false: Any) -> Any:
    """One of two pytrees that are both computed already."""
    if isinstance(condition, _HOST_BOOLS):
        return if_true if condition else if_false
    return jax.tree.map(functools.partial(namespace(condition).where, condition), if_true, if_false)


def first_that_holds(*cases: tuple[Scalar, Scalar], otherwise: Scalar) -> Scalar:
    """The value of the first (condition, value) case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = choose(condition, value, otherwise)
    return otherwise


def largest(*values: Scalar) -> Scalar:
    return functools.reduce(namespace(*values).maximum, values)


def branch[T](condition: Scalar, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Call one of two functions."""
    if on_host(condition):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def when[T, U](condition: Scalar, compute: Callable[[U], T], operands: U, otherwise: T) -> T:
    """`compute(operands)` if the condition holds, which is rare. It has no derivative."""
    if on_host(condition):
        return compute(operands) if condition else otherwise

    def alike() -> T:
        return jax.tree.map(
            lambda x, y: jnp.asarray(x, jnp.result_type(y)), compute(operands), otherwise
        )

    return either(condition, alike, lambda: otherwise)


def unless_idle[T](has_work: Scalar, change: Callable[[T], T], value: T) -> T:
    """`change(value)`, which has no effect without work. Only the host saves by skipping it."""
    return value if on_host(has_work) and not np.any(has_work) else change(value)


def loop[T](goes_on: Callable[[T], Scalar], body: Callable[[T], T], state: T) -> T:
    """Apply `body` while `goes_on`. Each leaf keeps the dtype that it starts with."""
    tree: Any
    leaves, tree = jax.tree.flatten(state)
    if all(map(on_host, leaves)):
        while goes_on(state):
            state = body(state)
        return state

    # XLA compiles a kernel for each value that a loop carries, so the scalars travel as one vector.
    dtypes, is_scalar = [jnp.result_type(x) for x in leaves], [not jnp.ndim(x) for x in leaves]

    def pack(state: T) -> tuple[Array, list[Array]]:
        parts = list(zip(tree.flatten_up_to(state), dtypes, is_scalar, strict=True))
        scalars = [lax.convert_element_type(x, float)[None] for x, _, scalar in parts if scalar]
        arrays = [lax.convert_element_type(x, dtype) for x, dtype, scalar in parts if not scalar]
        return lax.concatenate(scalars or [jnp.zeros(1)], 0), arrays

    def unpack(packed: tuple[Array, list[Array]]) -> T:
        scalars = (lax.index_in_dim(packed[0], i, keepdims=False) for i in range(len(leaves)))
        arrays = iter(packed[1])
        return tree.unflatten(
            lax.convert_element_type(next(scalars), dtype) if scalar else next(arrays)
            for dtype, scalar in zip(dtypes, is_scalar, strict=True)
        )

    return unpack(
        lax.while_loop(lambda p: goes_on(unpack(p)), lambda p: pack(body(unpack(p))), pack(state))
    )


def sums_and_maxima(sums: Sequence[Array], maxima: Sequence[Array]) -> list[Scalar]:
    """The sum of each of `sums`, then the maximum of each of `maxima`, along the first axis.

    Traced, the vectors of one length share one pass, and so one compiled kernel.
    """
    vectors = [*sums, *maxima]
    if namespace(*vectors) is np:
        totals: list[Scalar] = [np.add.reduce(x) for x in sums]
        return totals + [np.maximum.reduce(x, initial=-np.inf) for x in maxima]
    vectors = [jnp.asarray(x, float if x.dtype == bool else None) for x in vectors]
    results: dict[int, Scalar] = {}
    for length in sorted({len(x) for x in vectors}):
        places = [k for k, x in enumerate(vectors) if len(x) == length]
        steps = [lax.add if k < len(sums) else lax.max for k in places]
        starts = [np.array(0 if k < len(sums) else -np.inf, vectors[k].dtype) for k in places]
        combine = functools.partial(_combine, steps)
        reduced = lax.reduce([vectors[k] for k in places], starts, combine, (0,))
        results.update(zip(places, reduced, strict=True))
    return [results[k] for k in range(len(vectors))]


def _combine(steps: list[Any], first: list[Scalar], second: list[Scalar]) -> list[Scalar]:
    return [step(a, b) for step, a, b in zip(steps, first, second, strict=True)]


def take(array: Array, index: Array) -> Array:
    """`array[index]`, for an index that is in range."""
    if isinstance(array, np.ndarray) and isinstance(index, _HOST_TYPES):
        return array.take(index, axis=0)
    return jnp.take(array, index, axis=0, mode="clip")


def put(array: Array, index: Array, values: Scalar) -> Array:
    """A copy of `array` with `values` at `index`. Repeated places must get equal values."""
    if namespace(array, index, values) is jnp:
        return jnp.asarray(array).at[index].set(values, mode="clip", wrap_negative_indices=False)
    array = np.array(array)
    array[index] = values
    return array


def only(values: Array, mask: Array) -> Array:
    """The values where `mask` holds, and −inf elsewhere."""
    if namespace(values, mask) is np and values.size > 1024:  # `where` branches on every element
        return np.minimum(values, (mask - 0.5) * np.inf)
    return namespace(values, mask).where(mask, values, -np.inf)


def diagonal(matrix: Array) -> Array:
    if on_host(matrix):
        return matrix.diagonal()
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def top(scores: Array, count: int) -> Array:
    """The places of the largest scores, best first. Float32 scores are by far the fastest."""
    if not on_host(scores):
        return lax.top_k(scores, count)[1]
    best = np.argpartition(scores, len(scores) - count)[len(scores) - count :]
    return best[np.argsort(scores[best])[::-1]]


def compact(mask: Array) -> tuple[Array, Scalar]:
    """The places where `mask` holds, in order, and their count.

    Traced, the list is as long as the mask, and ends in repeats of its first place.
    """
    if on_host(mask):
        places = np.flatnonzero(mask)
        return places, len(places)

    def note(i: Scalar, found: tuple[Array, Scalar]) -> tuple[Array, Scalar]:
        places, count = found
        place = lax.convert_element_type(i, "int32")
        places = lax.dynamic_update_index_in_dim(
            places, place, count, 0, allow_negative_indices=False
        )
        return places, count + lax.dynamic_index_in_dim(
            mask, i, 0, False, allow_negative_indices=False
        )

    if current_device().is_cpu:  # XLA compiles a loop of scalars as one native function
        zero, size = np.int32(0), np.int32(len(mask))
        places, count = lax.fori_loop(zero, size, note, (jnp.zeros(len(mask), jnp.int32), zero))
    else:
        places, count = top(mask.astype("float32"), len(mask)), jnp.sum(mask, dtype=jnp.int32)
    return jnp.where(jnp.arange(len(mask)) < count, places, places[0]), count


def stand_ins(mask: Array) -> Array:
    """Each traced place itself where `mask` holds, and elsewhere one place where it does."""
    return jnp.where(mask, jnp.arange(len(mask)), jnp.argmax(mask))


def leading(values: Array, count: Scalar) -> Array:
    """The values with all but the first `count` set to 0, as suits a list from `compact`."""
    if on_host(count):
        return (
            np.where(np.arange(len(values))[:, None] < count, values, 0)
            if np.ndim(count)
            else values
        )
    return jnp.where(jnp.arange(len(values)) < count, values.T, 0).T


def scattered(values: Array, places: Array, count: Scalar, size: int) -> Array:
    """Zeros, with the first `count` values at their places. It undoes `take` after `compact`."""
    if namespace(values, places) is np:
        return put(np.zeros((size, *values.shape[1:]), values.dtype), places, values)
    return (
        jnp.zeros((size, *values.shape[1:]), values.dtype)
        .at[places]
        .add(leading(values, count), mode="clip")
    )


def sort_by_group(group: Array, n_groups: int) -> tuple[Array, Array]:
    """Places in order of group, and each group's size. Group `n_groups` is left uncounted."""
    if on_host(group):
        return np.argsort(group, kind="stable"), np.bincount(group, minlength=n_groups)[:n_groups]
    order = top(-group.astype("float32"), len(group))
    return order, jnp.zeros(n_groups, jnp.int32).at[group].add(1, mode="drop")
