"""Frozen dataclasses that are pytrees."""

import dataclasses
import re
from typing import Any, ClassVar, Self, dataclass_transform

import jax

_STATIC_TYPE = re.compile(
    r"(<class '|typing\.|collections\.abc\.|tuple\[|Optional\[)*(int|str|bool|Callable|Literal)\b"
)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Record:
    """Subclasses are frozen dataclasses and pytrees.

    Fields annotated `int`, `str`, `bool`, `Literal` or `Callable`, or as tuples of them, are
    static, as are those with `metadata={"static": True}`. The rest are children.
    `jax.tree_util.register_dataclass` is avoided: it gives two classes with the same number of
    fields equal tree definitions, so `jit` can run one's code for the other.
    """

    _children: ClassVar[tuple[str, ...]]
    _static: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        del cls.__setattr__, cls.__delattr__  # inherited instead, so `@dataclass` may be repeated
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        static = cls._static = tuple(
            f.name for f in fields if f.metadata.get("static") or _STATIC_TYPE.match(str(f.type))
        )
        children = cls._children = tuple(f.name for f in fields if f.name not in static)
        keys = [jax.tree_util.GetAttrKey(name) for name in children]

        def flatten(self: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(self)
            return [values[name] for name in children], tuple(values[name] for name in static)

        def flatten_with_keys(self: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values, settings = flatten(self)
            return list(zip(keys, values, strict=True)), settings

        def unflatten(settings: tuple[Any, ...], values: Any) -> Record:
            # JAX rebuilds trees around placeholders, which `__init__` would reject.
            self = object.__new__(cls)
            vars(self).update(zip(static + children, (*settings, *values), strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise dataclasses.FrozenInstanceError(f"Cannot change {name!r}. Use replace() for a copy.")

    __delattr__ = __setattr__

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        names = (field.name for field in dataclasses.fields(self))  # type: ignore[arg-type]
        fields = ", ".join(f"{name}={describe(getattr(self, name))}" for name in names)
        return f"{type(self).__name__}({fields})"


def describe(value: Any) -> str:
    """A short form of a field: scalars and a few values in full, larger arrays by shape."""
    if isinstance(value, float):
        return f"{value:.4g}"
    is_network = callable(value) and not isinstance(value, Record) and _holds_arrays(value)
    if is_network or isinstance(value, dict | list):
        return f"<{len(jax.tree.leaves(value))} arrays>"
    if not hasattr(value, "shape"):
        return repr(value)
    if is_traced(value) or not hasattr(value, "tolist") or value.size > 4 or value.ndim > 1:
        return f"{value.dtype}{list(value.shape)}"
    if value.ndim:
        return f"[{', '.join(map(describe, value.tolist()))}]"
    return describe(value.item())


def _holds_arrays(tree: Any) -> bool:
    return any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(tree))


def is_traced(tree: Any) -> bool:
    """Whether any leaf's value is hidden by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def may_be_differentiated(tree: Any) -> bool:
    """Whether any leaf is traced by something other than an eager `vmap`."""

    def is_hidden(leaf: Any) -> bool:
        is_tracer = isinstance(leaf, jax.core.Tracer)
        return is_tracer and (not hasattr(leaf, "batch_dim") or is_hidden(leaf.val))

    return any(map(is_hidden, jax.tree.leaves(tree)))
