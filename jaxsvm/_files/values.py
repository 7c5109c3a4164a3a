"""Python values, kernels and arrays as JSON, and back. Only known classes are ever built."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp

from jaxsvm._files.archive import PLAIN_DTYPES, Refusal
from jaxsvm._kernels.base import Kernel, Offset, Power, Product, Scaled, Sum
from jaxsvm._kernels.builtin import KERNEL_NAMES
from jaxsvm._kernels.mapped import OnColumns, Periodic, Squashed, Transformed
from jaxsvm._kernels.radial import Matern, RationalQuadratic
from jaxsvm._kernels.weighted import WeightedSum
from jaxsvm._sklearn.parameters import SOLVER_NAMES

_KERNELS = {
    **KERNEL_NAMES,
    "matern": Matern,
    "rational_quadratic": RationalQuadratic,
    "periodic": Periodic,
    "on_columns": OnColumns,
    "transformed": Transformed,
    "squashed": Squashed,
    "weighted_sum": WeightedSum,
    "sum": Sum,
    "product": Product,
    "scaled": Scaled,
    "offset": Offset,
    "power": Power,
}
_BUILT_IN: dict[str, Mapping[str, Any]] = {"kernel": _KERNELS, "solver": SOLVER_NAMES}
_TAGS = {kind: (tag, name) for tag, kinds in _BUILT_IN.items() for name, kind in kinds.items()}
_SPARSE_PARTS = ("data", "indices", "indptr")


def encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """The JSON for a value. Its arrays go into `arrays`, under names that start with `name`."""

    def items(values: Any) -> list[Any]:
        return [encode(item, f"{name}.{i}", arrays) for i, item in enumerate(values)]

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    if type(value) in (list, tuple):
        return items(value) if type(value) is list else {"tuple": items(value)}
    if isinstance(value, Mapping):
        return {"dict": items(map(list, value.items()))}
    if sp.issparse(value):
        parts = {part: getattr(value, part) for part in _SPARSE_PARTS}
        return {"csr": encode_fields(parts, f"{name}.", arrays), "shape": list(value.shape)}
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in PLAIN_DTYPES:
        arrays[name] = np.asarray(value)
        return {"array": name}
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return {"objects": items(value)}
    if type(value) in _TAGS or isinstance(value, Kernel):
        tag, kind = _TAGS.get(type(value), ("custom_kernel", type(value).__name__))
        fields = {field: getattr(value, field) for field in _field_names(value)}
        return {tag: kind, "fields": encode_fields(fields, f"{name}.", arrays)}
    if callable(value):
        raise ValueError(
            f"{name} is a function, and a model file holds no code. Write the kernel as a subclass "
            "of jaxsvm.Kernel whose fields are numbers or arrays, and pass that class to load; or "
            "use kernel='precomputed'."
        )
    raise ValueError(
        f"{name} is a {type(value).__name__}, which a model file cannot hold. Use numbers, "
        "strings, arrays, kernels, or lists, tuples and dicts of those."
    )


def encode_fields(
    fields: Mapping[str, Any], prefix: str, arrays: dict[str, np.ndarray]
) -> dict[str, Any]:
    return {name: encode(value, prefix + name, arrays) for name, value in fields.items()}


@dataclasses.dataclass
class Decoder:
    read_array: Callable[[str], np.ndarray]
    custom_kernels: Mapping[str, type[Kernel]]

    def fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in fields.items()}

    def value(self, value: Any) -> Any:
        match value:
            case None | int() | float() | str():
                return value
            case list():
                return list(map(self.value, value))
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(self.value(items))
            case {"dict": items}:
                return dict(self.value(items))
            case {"objects": items}:
                return np.fromiter(self.value(items), object)
            case {"array": name}:
                return self.read_array(name)
            case {"csr": parts, "shape": shape}:
                arrays = tuple(self.value(parts[part]) for part in _SPARSE_PARTS)
                matrix = sp.csr_array(arrays, shape=tuple(shape))
                matrix.check_format()
                return matrix
            case {"kernel": name, "fields": fields}:
                return _KERNELS[name](**self.fields(fields))
            case {"solver": name, "fields": fields}:
                return SOLVER_NAMES[name](**self.fields(fields))
            case {"custom_kernel": name, "fields": fields}:
                return self._custom_kernel(name, self.fields(fields))
        raise ValueError(f"it holds the unknown value {value!r:.60}")

    def _custom_kernel(self, name: str, fields: dict[str, Any]) -> Kernel:
        if name not in self.custom_kernels:
            raise Refusal(
                f"it needs the kernel class {name!r}. Pass it to jaxsvm.load in kernels=[...]."
            )
        kind = self.custom_kernels[name]
        if set(fields) != set(_field_names(kind)):
            raise Refusal(
                f"its {name} has the fields {list(fields)}, but the class given has "
                f"{_field_names(kind)}. Pass the class that the model was fitted with."
            )
        kernel = object.__new__(kind)  # the saved fields have been through `__post_init__` once
        vars(kernel).update(fields)
        return kernel


def _field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]
