"""An estimator's `kernel` parameter: names, `gamma="scale"`, callables and nested parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from jaxsvm._kernels.base import Kernel, is_kernel
from jaxsvm._kernels.builtin import KERNEL_NAMES
from jaxsvm._kernels.mapped import Mapped, Squashed
from jaxsvm._runtime import pool

_CHUNK_ELEMENTS = 2**18
LIBSVM_KERNELS = "linear", "poly", "rbf", "sigmoid", "precomputed"  # in the order of its -t


def named_kernel(
    name: str, gamma: Any, coef0: float, degree: int, X: Any, weight: np.ndarray
) -> Kernel:
    """The kernel of that name, given whichever of the parameters it has."""
    kind = KERNEL_NAMES[name]
    fields = _field_names(kind)
    if "gamma" in fields and isinstance(gamma, str):
        spread = X.shape[1] * (_variance(X, weight) if gamma == "scale" else 1)
        if not spread < np.inf:
            raise ValueError(
                "X is too large for gamma='scale': its variance overflows. Scale the features."
            )
        gamma = 1 / spread if spread else 1.0
    gamma = gamma if np.isscalar(gamma) else np.array(gamma, np.float64)
    given = {"gamma": gamma, "coef0": coef0, "degree": degree}
    return kind(**{field: given[field] for field in fields})


def libsvm_name(kernel: Kernel) -> str | None:
    """The kernel's name, if LIBSVM has such a kernel."""
    names = (name for name in LIBSVM_KERNELS if type(kernel) is KERNEL_NAMES[name])
    return None if np.ndim(getattr(kernel, "gamma", 0)) else next(names, None)


def libsvm_settings(kernel: Kernel) -> dict[str, float]:
    """Those of degree, gamma and coef0 that such a kernel has, as plain numbers."""
    kinds = {"degree": int, "gamma": float, "coef0": float}
    return {name: kind(vars(kernel)[name]) for name, kind in kinds.items() if name in vars(kernel)}


def is_precomputed(kernel: Any) -> bool:
    return (
        kernel == "precomputed"
        if isinstance(kernel, str)
        else is_kernel(kernel) and kernel.is_precomputed
    )


@np.errstate(over="ignore", invalid="ignore")
def _variance(X: Any, weight: np.ndarray) -> float:
    """The variance of all of X's entries, as if each row were repeated `weight` times."""
    n, width = X.shape
    step, total = max(1, _CHUNK_ELEMENTS * n // max(1, X.size)), weight.sum() * width

    def moments(start: int) -> tuple[float, float, float]:
        """The share, mean and variance of some rows. X may be too large to copy as float64."""
        part, share = X[start : start + step], weight[start : start + step] / total
        if not share.all():
            part, share = part[share > 0], share[share > 0]
        if not len(share):
            return 0.0, 0.0, 0.0
        own = share.sum() * width
        mean = share @ (part @ np.ones(width)) / own
        if not sp.issparse(part):
            return own, mean, share @ np.vecdot(deviation := part - mean, deviation) / own
        stored = np.diff(part.indptr)
        squares = np.repeat(share, stored) @ (part.data - mean) ** 2
        return own, mean, (squares + share @ (width - stored) * mean**2) / own

    shares, means, variances = np.transpose(pool.share_out(moments, range(0, n, step), X.size))
    mean = shares @ means
    variance = shares @ (variances + np.where(shares > 0, means - mean, 0) ** 2)
    # Equal entries still differ from their mean by its rounding error.
    return 0.0 if variance**0.5 <= 1e-14 * abs(mean) < np.inf else float(variance)


def is_matrix_callable(kernel: Any, X: Any) -> bool:
    """Whether `kernel` is a function of two data sets, rather than a JAX function of two points."""
    if not callable(kernel) or is_kernel(kernel):
        return False
    try:
        _, width = np.shape(X)
    except ValueError:  # not a table: strings, say
        return True
    if _traced_shape(kernel, (width,), (width,)) != ():
        return True
    # `X @ Z.T` takes points too.
    return _traced_shape(kernel, (width + 1, width), (width + 2, width)) == (width + 1, width + 2)


def _traced_shape(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Any:
    try:
        with jax.enable_x64():
            arguments = (jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes)
            return jax.eval_shape(lambda x, z: function(x, z), *arguments).shape
    except Exception:  # whatever the user's code makes of a tracer, or of the wrong shape
        return None


def count_items(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def call_on_matrices(kernel: Callable[..., Any], X: Any, Z: Any) -> np.ndarray:
    """`kernel(X, Z)` as a checked, dense float64 matrix."""
    values, shape = kernel(X, Z), (count_items(X), count_items(Z))
    if np.shape(values) != shape:
        raise ValueError(
            f"kernel(X, Z) returned shape {np.shape(values)}, not {shape}. Return the matrix for "
            "two data sets, or write a function of two points with jax.numpy."
        )
    values = values.toarray() if sp.issparse(values) else values
    return check_array(values, dtype=np.float64, input_name="kernel(X, Z)")


def kernel_params(kernel: Kernel, prefix: str) -> dict[str, Any]:
    """Every field by its scikit-learn name, such as `kernel__left__gamma`."""
    params = {}
    for field in _field_names(kernel):
        value = params[f"{prefix}__{field}"] = getattr(kernel, field)
        if is_kernel(value):
            params.update(kernel_params(value, f"{prefix}__{field}"))
        elif isinstance(value, tuple) and all(map(is_kernel, value)):
            for k, part in enumerate(value):
                params.update(kernel_params(part, f"{prefix}__{field}__{k}"))
    return params


def unset_centres(kernel: Kernel) -> list[str]:
    """The names of the centres that are None, in the `Squashed` parts that see X's own columns."""
    parts = {"kernel": kernel} | kernel_params(kernel, "kernel")
    stacks = [name for name, part in parts.items() if name.endswith("kernels") and is_kernel(part)]
    maps = tuple(f"{name}__" for name, part in parts.items() if isinstance(part, Mapped))
    return [
        f"{name}__centre"
        for name, part in parts.items()
        if isinstance(part, Squashed) and part.centre is None
        if not name.startswith((*maps, *stacks))
    ]


def with_param(kernel: Any, path: list[str], value: Any) -> Any:
    """A copy of the kernel with the field at the end of `path` set."""
    if not path:
        return value
    if type(kernel) is tuple and path[0] in map(str, range(len(kernel))):
        k = int(path[0])
        return (*kernel[:k], with_param(kernel[k], path[1:], value), *kernel[k + 1 :])
    if not is_kernel(kernel):  # a field may be any pytree, such as a network's weights
        leaves, tree = jax.tree.flatten_with_path(kernel)
        names = [jax.tree_util.keystr(place, simple=True, separator="__") for place, _ in leaves]
        if (name := "__".join(path)) in names:
            pairs = zip(names, leaves, strict=True)
            return jax.tree.unflatten(tree, [value if own == name else x for own, (_, x) in pairs])
    fields = _field_names(kernel) if is_kernel(kernel) else []
    if path[0] not in fields:
        raise ValueError(
            f"Invalid parameter {path[0]!r} for kernel {kernel!r}. Valid parameters are: {fields}."
        )
    return kernel.replace(**{path[0]: with_param(getattr(kernel, path[0]), path[1:], value)})


def _field_names(kernel: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kernel)]
