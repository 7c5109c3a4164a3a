"""Turn what a plain function closes over into leaves, so that it can be differentiated."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.errors import ConcretizationTypeError, TracerArrayConversionError
from jax.extend.core import jaxpr_as_fun

from jaxsvm._kernels.base import Function, Kernel, as_kernel, is_kernel
from jaxsvm._kernels.mapped import OnColumns, Transformed


@dataclasses.dataclass(frozen=True)
class _Formula:
    """A traced function. Equal code compares equal, so a new closure reuses compiled programs."""

    jaxpr: Any = dataclasses.field(compare=False)
    dtypes: tuple[Any, ...]
    name: str
    digest: str = ""

    def __call__(self, constants: list[Array], *points: Array) -> Array:
        with jax.enable_x64():
            constants = list(map(jnp.asarray, constants, self.dtypes))
            wide = (jnp.asarray(point, jnp.float64) for point in points)
            value = jaxpr_as_fun(self.jaxpr)(*constants, *wide)[0]
            return value.astype(jnp.result_type(points[0], 1.0))


class Closure(Kernel):
    """A plain function, with the arrays that it closed over as its leaves."""

    formula: Callable[..., Array]
    constants: Any

    def __post_init__(self) -> None:
        """Constants keep their types: some may be indices."""

    def __call__(self, *points: Array) -> Array:  # type: ignore[override]
        return self.formula(self.constants, *points)

    def __repr__(self) -> str:
        return getattr(self.formula, "name", "function")


def close_over(kernel: Any, width: int) -> Kernel:
    """Return the kernel with every plain function in it traced for points of `width` features."""

    def close(node: Any) -> Any:
        if not (is_kernel(node) and any(isinstance(part, Function) for part in node.walk())):
            return node
        if isinstance(node, Function):
            return _closure(node, width, 2)
        if isinstance(node, OnColumns):
            return node.replace(kernel=close_over(node.kernel, len(node.columns)))
        if isinstance(node.transform, Function):
            node = node.replace(transform=_closure(node.transform, width, 1))
        return node.replace(kernel=close_over(node.kernel, node.count_features(width)))

    kinds = Function, OnColumns, Transformed
    return jax.tree.map(close, as_kernel(kernel), is_leaf=lambda node: isinstance(node, kinds))


def _closure(function: Function, width: int, n_points: int) -> Closure:
    with jax.enable_x64():
        points = [jax.ShapeDtypeStruct((width,), jnp.float64)] * n_points
        try:
            traced = jax.make_jaxpr(lambda *points: jnp.asarray(function(*points)))(*points)
        except (TracerArrayConversionError, ConcretizationTypeError) as error:
            raise ValueError(
                f"JAX cannot trace the function {function!r}. Write it for single points with "
                "jax.numpy, or pass the Gram matrix as X with a precomputed kernel."
            ) from error
        shapes = [jax.ShapeDtypeStruct(jnp.shape(c), c.dtype) for c in traced.consts]
        # Traced again with the constants as arguments: a cached jaxpr must hold no tracer.
        opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
        dtypes = tuple(shape.dtype for shape in shapes)
        formula = _Formula(opened(shapes, *points), dtypes, repr(function))
        # Unlike a printed jaxpr, the lowered text holds the constants of nested calls too.
        code = jax.jit(lambda *a: formula(*a)).lower(shapes, *points).as_text()
    digest = hashlib.sha256(code.encode()).hexdigest()
    # Copies, so that later changes to NumPy arrays do not reach a fitted model.
    constants = [c if isinstance(c, Array) else np.array(c) for c in traced.consts]
    return Closure(dataclasses.replace(formula, digest=digest), constants)
