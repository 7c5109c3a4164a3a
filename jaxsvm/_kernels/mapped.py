"""Kernels that map each row to other features once, and then are another kernel, at its speed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._kernels.base import Function, Kernel, as_kernel
from jaxsvm._kernels.builtin import RBF, Gamma
from jaxsvm._kernels.rows import Prepared, Rows
from jaxsvm._runtime.executors import Array, Scalar, namespace, on_host
from jaxsvm._runtime.pool import usual_promotion
from jaxsvm._runtime.programs import program

_TILE_ROWS = 256  # that a network maps in one compiled call


class Mapped(Kernel):
    """inner(features(x), features(z))"""

    @property
    def inner(self) -> Kernel:
        return vars(self)["kernel"]

    def features(self, values: Array) -> Array:
        """Of each line of an array, on the host or traced."""
        raise NotImplementedError

    def _rows(self, rows: Rows) -> Rows:
        return rows.mapped(self.features)

    def _centre(self, centre: Array | None) -> Array | None:
        if centre is None:
            return None
        # It is not one of the rows, so a transform may be undefined there. Any finite point serves.
        xp, point = namespace(centre), self.features(centre[None])[0]
        point = xp.where(xp.isfinite(point), point, 0)
        return point if xp is np else jax.lax.stop_gradient(point)

    @usual_promotion()
    def __call__(self, x: Array, z: Array) -> Array:
        points = [jnp.atleast_1d(jnp.asarray(point)) * 1.0 for point in (x, z)]
        if points[0].ndim != 1 or points[1].ndim != 1:
            raise ValueError("kernel(x, z) takes two points. Use gram(kernel, X, Z) for matrices.")
        return self.inner(*(self.features(point[None])[0] for point in points))

    def prepare(self, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
        return self.inner.prepare(self._rows(rows), self._centre(centre), dtype)

    def block(self, left: Prepared, right: Prepared) -> Array:
        return self.inner.block(left, right)

    def may_cancel(self, left: Prepared, right: Prepared) -> Scalar:
        return self.inner.may_cancel(left, right)

    def direct_block(self, left: Rows, right: Rows) -> Array:
        own = self._rows(left)
        return self.inner.direct_block(own, own if right is left else self._rows(right))

    def rounding(self, rows: Rows, centre: Array | None, limit: Array) -> Array | None:
        own = self._rows(rows)
        if (sizes := self.inner.rounding(own, self._centre(centre), limit)) is None:
            return None
        # The caller allows for summing as many terms as the rows have, and there may be more.
        return sizes * (8 + own.terms_per_row() ** 0.5) / (8 + rows.terms_per_row() ** 0.5)

    def has_negative_feature(self, rows: Rows) -> Scalar:
        return self.inner.has_negative_feature(self._rows(rows))

    def is_matrix_product(self) -> bool:
        return self.inner.is_matrix_product()

    def runs_in_numpy(self) -> bool:
        return self.inner.runs_in_numpy()

    def entry_cost(self, width: int) -> float:
        return self.inner.entry_cost(width)

    def is_positive_semidefinite(self) -> bool:
        return self.inner.is_positive_semidefinite()


def maps_rows(kernel: Kernel) -> bool:
    return any(isinstance(part, Mapped) for part in kernel.walk())


class OnColumns(Mapped):
    """kernel(x[columns], z[columns])

    >>> from jaxsvm import Linear
    >>> float(OnColumns(Linear(), [0, 2])([1, 2, 3], [1, 1, 1]))
    4.0
    """

    kernel: Kernel
    columns: tuple[int, ...]

    def __post_init__(self) -> None:
        columns = np.atleast_1d(self.columns)
        if columns.dtype.kind not in "iu" or columns.ndim > 1:
            raise ValueError(
                f"columns must be a list of column numbers; got {self.columns!r}. For a mask, pass "
                "np.flatnonzero(mask)."
            )
        vars(self).update(kernel=as_kernel(self.kernel), columns=tuple(columns.tolist()))

    def places(self, width: int) -> np.ndarray:
        """The columns, counted from the first."""
        columns = np.array(self.columns)
        is_inside = -width <= columns.min() and columns.max() < width
        if not is_inside or len(np.unique(columns % width)) < len(columns):
            raise ValueError(
                f"columns must name different ones of the {width} features; got {columns}."
            )
        return columns % width

    def features(self, values: Array) -> Array:
        return values.take(self.places(values.shape[1]), axis=1)

    def _rows(self, rows: Rows) -> Rows:
        return rows.on_columns(self.places(rows.shape[1]))

    def entry_cost(self, width: int) -> float:
        return self.kernel.entry_cost(len(self.columns))


class Transformed(Mapped):
    """kernel(x @ transform, z @ transform) for a matrix; else kernel(transform(x), transform(z)).

    A callable maps one point to a vector with `jax.numpy`. If it is a pytree, such as a network,
    its arrays are parameters of the kernel.

    >>> from jaxsvm import Linear
    >>> float(Transformed(Linear(), [[1.0], [2.0]])([1, 1], [0, 1]))
    6.0
    """

    kernel: Kernel
    transform: Any

    def __post_init__(self) -> None:
        transform = self.transform
        if not callable(transform):
            transform = transform if isinstance(transform, jax.Array) else np.array(transform)
            if transform.ndim < 2 or transform.dtype.kind not in "biuf":
                raise ValueError(
                    "transform must be a matrix with a row for each feature, or a function of one "
                    f"point; got {self.transform!r}."
                )
        elif jax.tree_util.all_leaves([transform]):
            transform = Function(transform)
        vars(self).update(kernel=as_kernel(self.kernel), transform=transform)
        super().__post_init__()

    def features(self, values: Array) -> Array:
        if callable(self.transform):
            return (_map_on_host if on_host(values) else _map_points)(self.transform, values)
        if self.transform.shape[:-1] != values.shape[1:]:
            raise ValueError(
                f"transform must have a row for each of the {values.shape[1]} features, not shape "
                f"{self.transform.shape}."
            )
        if namespace(values, self.transform) is np:
            return values @ self.transform
        return jnp.matmul(values, self.transform, precision="highest")

    def count_features(self, width: int) -> int:
        if not callable(self.transform):
            return self.transform.shape[-1]
        with jax.enable_x64():
            return jax.eval_shape(self.features, jax.ShapeDtypeStruct((1, width), float)).shape[1]

    def entry_cost(self, width: int) -> float:
        return self.kernel.entry_cost(width if callable(self.transform) else self.count_features(0))


def _map_points(transform: Any, values: Array) -> Array:
    return jax.vmap(lambda x: jnp.ravel(transform(x)))(values).astype(values.dtype)


_map_tile = program(_map_points)


def _map_on_host(transform: Any, values: Array) -> Array:
    """In tiles of one size, so that any number of rows shares one program."""
    starts, shape = range(0, max(1, len(values)), _TILE_ROWS), (_TILE_ROWS, values.shape[1])
    tiles = [_map_tile(transform, np.resize(values[i : i + _TILE_ROWS], shape)) for i in starts]
    return np.concatenate(tiles)[: len(values)]


class Squashed(Mapped):
    """The kernel on asinh((x − centre) / scale) / asinh(1 / scale), which draws in the tails.

    A small scale acts as a logarithm, and a large one changes nothing. No centre is 0, and
    `GradientSearchCV` then sets it to the columns' medians. Tuning leaves the centre alone.
    """

    kernel: Kernel
    scale: Gamma = 1.0
    centre: Gamma | None = None
    positive = ("scale",)
    _untuned = ("centre",)

    def __post_init__(self) -> None:
        vars(self)["kernel"] = as_kernel(self.kernel)
        super().__post_init__()
        _check_divisor(self.scale, "scale")
        if isinstance(self.centre, str):
            raise ValueError(f"centre must be a number or None; got {self.centre!r}.")

    def features(self, values: Array) -> Array:
        if self.centre is not None:
            values = values - _per_feature(self.centre, "centre", values)
        xp, scale = namespace(values, self.scale), _per_feature(self.scale, "scale", values)
        return xp.arcsinh(values / scale) / xp.arcsinh(1 / scale)


def _check_divisor(value: Gamma, name: str) -> None:
    if value is None or isinstance(value, str):
        raise ValueError(f"{name} must be a number; got {value!r}.")
    if on_host(value) and np.any(value == 0):
        raise ValueError(f"{name} must be above 0.")


def _per_feature(parameter: Gamma, name: str, values: Array) -> Array:
    if np.shape(parameter) not in ((), values.shape[1:]):
        raise ValueError(
            f"{name} must be a scalar or one value for each of the {values.shape[1]} features, not "
            f"shape {np.shape(parameter)}."
        )
    return namespace(parameter).asarray(parameter)


class Periodic(Mapped):
    """exp(−Σ γᵢ sin²(π (xᵢ − zᵢ) / periodᵢ)): an RBF kernel, with each feature on a circle."""

    gamma: Gamma = 1.0
    period: Gamma = 1.0
    positive = ("gamma", "period")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma is None or isinstance(self.gamma, str):
            raise ValueError(f"gamma must be a number; got {self.gamma!r}.")
        _check_divisor(self.period, "period")

    @property
    def inner(self) -> Kernel:
        quarter = self.gamma / 4
        return RBF(namespace(quarter).tile(quarter, 2) if np.ndim(quarter) else quarter)

    def features(self, values: Array) -> Array:
        _per_feature(self.gamma, "gamma", values)
        xp, period = namespace(values, self.period), _per_feature(self.period, "period", values)
        # The remainder is exact, so a row that lies many periods out keeps all its digits.
        angles = xp.fmod(values, period) * (2 * np.pi / period)
        return xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)
