"""The kernel base class, and kernels made of other kernels."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._kernels.rows import Prepared, Rows
from jaxsvm._runtime.executors import Array, Scalar, namespace
from jaxsvm._runtime.record import Record, describe, is_traced

_FAST_FORMS = (
    "prepare", "block", "direct_block", "may_cancel", "is_factored", "rounding", "entry_cost",
    "is_matrix_product", "runs_in_numpy", "is_positive_semidefinite", "block_times",
    "has_relative_errors",
)  # fmt: skip
_FORMULA = {"__call__", "term", "link", "shifted", "feature_weights", "combine", "parts"}


class Kernel(Record):
    """A kernel K(x, z): a pytree whose leaves are its hyperparameters.

    Declare the fields, and write `__call__` for one pair of points. Fields annotated `int`, `str`,
    `bool` or `Callable`, or as tuples of them, are static. `positive` names the fields that tuning
    keeps above zero.

    >>> class Cauchy(Kernel):
    ...     gamma: float = 1.0
    ...     positive = ("gamma",)
    ...
    ...     def __call__(self, x, z):
    ...         return 1 / (1 + jnp.sum(self.gamma * (x - z) ** 2))
    >>> 2 * Cauchy(0.5) + Cauchy()
    2 * Cauchy(gamma=0.5) + Cauchy(gamma=1)
    """

    positive: ClassVar[tuple[str, ...]] = ()
    _untuned: ClassVar[tuple[str, ...]] = ()  # fields that `unconstrain` leaves out
    needs_non_negative_features: ClassVar[bool] = False
    is_precomputed: ClassVar[bool] = False
    is_factored: ClassVar[bool] = False  # a product is then left.dot(right.weighted_sum(coef))
    has_relative_errors: ClassVar[bool] = False  # an entry is ≥ 0, and its error is a share of it
    __array_ufunc__ = None  # so that NumPy leaves `array * kernel` to us

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if isinstance(cls.positive, str) or not set(cls.positive) <= set(cls._children):
            raise ValueError(
                f"{cls.__name__}.positive must be a tuple of names from {cls._children}, the "
                f"annotated fields that are not static; got {cls.positive!r}."
            )
        foreign = (base for base in cls.__mro__ if not base.__module__.startswith("jaxsvm."))
        if any(_FORMULA & vars(base).keys() for base in foreign):
            for name in _FAST_FORMS:  # a parent's would compute the parent's formula
                setattr(cls, name, getattr(Kernel, name))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if (name := field.name) in self._children:
                is_own = type(self).__module__.startswith("jaxsvm.")
                is_float = is_own or name in self.positive or "float" in str(field.type)
                vars(self)[name] = _as_leaves(getattr(self, name), is_float)
        for name in self._static:  # JAX hashes these
            if isinstance(value := getattr(self, name), list):
                vars(self)[name] = tuple(value)

    def __call__(self, x: Array, z: Array) -> Array:
        """K(x, z) for two vectors."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, z).")

    def prepare(self, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
        """Turn float64 rows into what `block` takes."""
        return rows.astype("float64")

    def block(self, left: Prepared, right: Prepared) -> Array:
        """K between two sets of prepared rows, in the form that is fastest."""
        return left.pairwise(right, self)

    def block_times(self, left: Prepared, right: Prepared, coef: Array) -> Array:
        """`block` times a vector, for traced dense rows in float64."""
        # XLA fuses a product and a sum with the kernel's formula, but not a matrix product.
        return jnp.sum(self.block(left, right) * coef, 1)

    def may_cancel(self, left: Prepared, right: Prepared) -> Scalar:
        """Whether `block` would subtract numbers so large that float64 loses the result."""
        return np.False_

    def direct_block(self, left: Rows, right: Rows) -> Array:
        """K between float64 rows as they were received, in a form that never cancels."""
        return left.pairwise(right, self)

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        """Per row, an s² such that an entry's error is about ε·sᵢ·sⱼ; None if that is unknown.

        Distances beyond `limit` are taken to come from `direct_block`.
        """
        return None

    def is_matrix_product(self) -> bool:
        """Whether `block` is a function of inner products, so that columns of zeros are free."""
        return False

    def runs_in_numpy(self) -> bool:
        return False

    def entry_cost(self, width: int) -> float:
        """Roughly the nanoseconds per entry on a CPU, which steers what is stored."""
        return 1.0 + 0.3 * width

    def is_positive_semidefinite(self) -> bool:
        """Whether every Gram matrix that a fit accepts is sure to be. No leaf may be traced."""
        return False

    def has_negative_feature(self, rows: Rows) -> Scalar:
        """Whether a formula that needs features ≥ 0 would be given one below."""
        is_needed = any(part.needs_non_negative_features for part in self.walk())
        return rows.entries.min(initial=0) < 0 if is_needed else np.False_

    def walk(self) -> Iterator["Kernel"]:
        """This kernel and all the kernels inside it."""
        yield self
        for name in self._children:
            for part in jax.tree.leaves(getattr(self, name), is_leaf=is_kernel):
                if is_kernel(part):
                    yield from part.walk()

    def __add__(self, other: Any) -> "Kernel":
        if isinstance(other, numbers.Real | Array):
            return Offset(self, other)
        return Sum(self, as_kernel(other)) if callable(other) else NotImplemented

    def __radd__(self, other: Any) -> "Kernel":
        if isinstance(other, int) and other == 0:  # the start of `sum(kernels)`
            return self
        return Sum(as_kernel(other), self) if callable(other) else self.__add__(other)

    def __mul__(self, other: Any) -> "Kernel":
        if isinstance(other, numbers.Real | Array):
            return Scaled(other, self)
        return Product(self, as_kernel(other)) if callable(other) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Kernel":
        return self * (1 / other) if isinstance(other, numbers.Real | Array) else NotImplemented

    def __pow__(self, degree: Any) -> "Kernel":
        return Power(self, degree)

    def __getitem__(self, member: Any) -> "Kernel":
        """A member of a `stack`, or several."""
        length = stack_length(self)
        if not is_traced(member):  # JAX clamps an index that is out of range, where NumPy raises
            member = np.arange(length)[member]
        return jax.tree.map(lambda x: namespace(x, member).asarray(x)[member], self)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        (mine, my_tree), (theirs, their_tree) = jax.tree.flatten(self), jax.tree.flatten(other)
        comparable = my_tree == their_tree and not is_traced((mine, theirs))  # type: ignore[operator]
        return comparable and all(map(np.array_equal, mine, theirs))

    def __hash__(self) -> int:
        return hash(type(self))


def is_kernel(value: Any) -> bool:
    return isinstance(value, Kernel)


def _as_leaves(value: Any, is_float: bool) -> Any:
    """A field as JAX can trace it. Integer arrays may be indices, unless the field `is_float`."""
    if isinstance(value, int | np.number):
        return float(value)
    is_list = isinstance(value, list | tuple) and value and all(map(np.isscalar, value))
    if is_list or (hasattr(value, "__array__") and not isinstance(value, jax.Array)):
        value = np.array(value)  # a copy, so that later changes do not reach a fitted model
    if isinstance(value, Array):
        is_integer = jnp.issubdtype(value.dtype, jnp.integer)
        return value.astype(float) if is_float and is_integer else value
    if any(map(callable, jax.tree.leaves(value))):  # such as a network's activation
        return jax.tree.map(lambda x: jax.tree_util.Partial(x) if callable(x) else x, value)
    return value


def whole_degree(degree: Any) -> int:
    if not (isinstance(degree, int | float | np.number) and degree >= 0 and float(degree) % 1 == 0):
        raise ValueError(f"degree must be a whole number that is not traced; got {degree!r}.")
    return int(degree)


def power(base: Array, degree: int) -> Array:
    """By squaring, which NumPy's `**` does not do."""
    if degree <= 1:
        return base**degree
    half = power(base * base, degree // 2)
    return half * base if degree % 2 else half


def scalar_like(values: Array, scalar: Scalar, name: str) -> Array:
    """A parameter in the precision of the values that it meets."""
    if np.ndim(scalar):
        raise ValueError(
            f"{name} must be a scalar, not shape {np.shape(scalar)}. "
            "Use jax.vmap over stacked kernels."
        )
    xp = namespace(scalar, values)
    return xp.asarray(scalar, xp.result_type(values, 1.0))


class Function(Kernel):
    """A plain function: of two points as a kernel, or of one as a kernel's transform."""

    function: Callable[..., Array]

    def __call__(self, *points: Array) -> Array:  # type: ignore[override]
        return self.function(*points)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def as_kernel(kernel: Any) -> Kernel:
    """Accept a `Kernel`, or a plain function of two points."""
    if is_kernel(kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise ValueError(
            f"kernel must be a kernel object such as RBF(gamma=0.5), or a function of two points; "
            f"got {kernel!r}."
        )
    return Function(kernel)


class Combination(Kernel):
    """A function of the values of other kernels."""

    @property
    def parts(self) -> tuple[Kernel, ...]:
        return tuple(filter(is_kernel, (getattr(self, name) for name in self._children)))

    def combine(self, *values: Array) -> Array:
        raise NotImplementedError

    def __call__(self, x: Array, z: Array) -> Array:
        return self.combine(*(part(x, z) for part in self.parts))

    def prepare(self, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
        return [part.prepare(rows, centre, dtype) for part in self.parts]

    def block(self, left: Prepared, right: Prepared) -> Array:
        sides = zip(self.parts, left, right, strict=True)
        return self.combine(*(part.block(a, b) for part, a, b in sides))

    def may_cancel(self, left: Prepared, right: Prepared) -> Scalar:
        sides = zip(self.parts, left, right, strict=True)
        return functools.reduce(operator.or_, (part.may_cancel(a, b) for part, a, b in sides))

    def direct_block(self, left: Rows, right: Rows) -> Array:
        return self.combine(*(part.direct_block(left, right) for part in self.parts))

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        sizes = [part.rounding(rows, centre, limit) for part in self.parts]
        known = [size for size in sizes if size is not None]
        return abs(self.combine(*known)) * 2 if len(known) == len(sizes) else None

    def has_negative_feature(self, rows: Rows) -> Scalar:
        found = (part.has_negative_feature(rows) for part in self.parts)
        is_own = self.needs_non_negative_features and super().has_negative_feature(rows)
        return functools.reduce(operator.or_, found, is_own)

    def is_matrix_product(self) -> bool:
        return all(part.is_matrix_product() for part in self.parts)

    def runs_in_numpy(self) -> bool:
        return all(part.runs_in_numpy() for part in self.parts)

    def entry_cost(self, width: int) -> float:
        return sum(part.entry_cost(width) for part in self.parts)

    def is_positive_semidefinite(self) -> bool:
        return all(part.is_positive_semidefinite() for part in self.parts)


class Sum(Combination):
    """left(x, z) + right(x, z), written `left + right`."""

    left: Kernel
    right: Kernel

    def combine(self, *values: Array) -> Array:
        return values[0] + values[1]

    def __repr__(self) -> str:
        return f"{self.left!r} + {_bracketed(self.right)}"


class Product(Combination):
    """left(x, z) · right(x, z), written `left * right`."""

    left: Kernel
    right: Kernel

    def combine(self, *values: Array) -> Array:
        return values[0] * values[1]

    def __repr__(self) -> str:
        return f"{_bracketed(self.left)} * {_bracketed(self.right)}"


class Scaled(Combination):
    """scale · kernel(x, z), written `scale * kernel`."""

    scale: Scalar
    kernel: Kernel
    positive = ("scale",)

    def combine(self, *values: Array) -> Array:
        return scalar_like(values[0], self.scale, "A kernel's multiplier") * values[0]

    def __repr__(self) -> str:
        return f"{describe(self.scale)} * {_bracketed(self.kernel)}"


class Offset(Combination):
    """kernel(x, z) + offset, written `kernel + offset`."""

    kernel: Kernel
    offset: Scalar
    positive = ("offset",)

    def combine(self, *values: Array) -> Array:
        return values[0] + scalar_like(values[0], self.offset, "A kernel's offset")

    def __repr__(self) -> str:
        return f"{self.kernel!r} + {describe(self.offset)}"


class Power(Combination):
    """kernel(x, z) to a whole power, written `kernel ** degree`."""

    kernel: Kernel
    degree: int

    def __post_init__(self) -> None:
        vars(self)["degree"] = whole_degree(self.degree)

    def combine(self, *values: Array) -> Array:
        return power(values[0], self.degree)

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        sizes = super().rounding(rows, centre, limit)
        return None if sizes is None else sizes * max(1, self.degree / 2)

    def __repr__(self) -> str:
        return (
            f"{_bracketed(self.kernel, Sum | Offset | Product | Scaled | Power)} ** {self.degree}"
        )


def _bracketed(kernel: Kernel, looser: Any = Sum | Offset) -> str:
    return f"({kernel!r})" if isinstance(kernel, looser) else repr(kernel)


def stack_length(kernel: Any) -> int:
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(kernel)}
    if len(lengths) != 1 or () in lengths:
        raise TypeError(f"{kernel!r} is one kernel, not a stack of them.")
    return lengths.pop()[0]


def form_of(kernel: Kernel) -> Any:
    """What the members of a stack have in common."""
    return jax.tree.structure(kernel), [np.shape(leaf) for leaf in jax.tree.leaves(kernel)]


def stack(kernels: Sequence[Kernel]) -> Kernel:
    """Join kernels of one structure along a new first axis, ready for `jax.vmap`.

    >>> from jaxsvm import RBF
    >>> stack([RBF(0.5), RBF(2.0)])
    RBF(gamma=[0.5, 2])
    """
    kernels = [as_kernel(kernel) for kernel in kernels]
    if not kernels:
        raise ValueError("stack needs at least one kernel.")
    forms = list(map(form_of, kernels))
    for position, form in enumerate(forms):
        if form != forms[0]:
            raise ValueError(
                f"Kernels 0 and {position} differ in structure: {kernels[0]!r} and "
                f"{kernels[position]!r}. Stacked kernels must share their classes, degrees and "
                "parameter shapes. To fit mixed families, pass the list itself to a fit function."
            )
    return jax.tree.map(lambda *leaves: jnp.stack([jnp.asarray(x) for x in leaves]), *kernels)
