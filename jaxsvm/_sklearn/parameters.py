"""What each constructor parameter may be."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator

from jaxsvm._kernels.builtin import KERNEL_NAMES
from jaxsvm._runtime.pool import Devices
from jaxsvm._solvers.settings import SMO, ProjectedGradient, Solver

SOLVER_NAMES: dict[str, type[Solver]] = {"smo": SMO, "projected_gradient": ProjectedGradient}


class HasDevices(BaseEstimator):
    """An estimator with a `devices` parameter, whose members JAX can neither copy nor pickle."""

    devices: Devices

    def _shallow_copy(self) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "devices": None}

    def __sklearn_clone__(self) -> Self:
        template = self._shallow_copy()
        template.devices = None
        clone = BaseEstimator.__sklearn_clone__(template)
        clone.devices = self.devices
        return clone


def check_parameters(estimator: Any) -> None:
    for name, value in vars(estimator).items():
        if name in _RULES and not _RULES[name][0](value):
            raise ValueError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {_RULES[name][1]}. "
                f"Got {value!r} instead."
            )


def wants_probabilities(estimator: object) -> bool:
    return getattr(estimator, "probability", False) not in (False, "deprecated")


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape == () and value.dtype.kind in "iuf"
    return isinstance(value, Real)


def _is_one_of(value: Any, names: Any) -> bool:
    return isinstance(value, str) and value in names


def _is_gamma(value: Any) -> bool:
    if isinstance(value, str):
        return value in ("scale", "auto")
    gamma = np.atleast_1d(value)
    return gamma.ndim == 1 and gamma.dtype.kind in "iuf" and all((gamma >= 0) & (gamma < np.inf))


def _is_kernel(value: Any) -> bool:
    return _is_one_of(value, KERNEL_NAMES) or (callable(value) and not isinstance(value, type))


def _is_devices(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and all(isinstance(d, jax.Device) for d in value)
    return value is None or (is_list and 0 < len(value) == len(set(value)))


_FLAG = (lambda v: isinstance(v, bool | np.bool_), "True or False")
_RULES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "C": (lambda v: _is_number(v) and v > 0, "a positive number, or inf for a hard margin"),
    "nu": (lambda v: _is_number(v) and 0 < v <= 1, "above 0 and at most 1"),
    "epsilon": (lambda v: _is_number(v) and 0 <= v < np.inf, "a finite number >= 0"),
    "kernel": (_is_kernel, f"one of {list(KERNEL_NAMES)}, a kernel object or a function"),
    "degree": (lambda v: isinstance(v, Integral) and int(v) >= 0, "a whole number >= 0"),
    "gamma": (_is_gamma, "'scale', 'auto', a finite number >= 0, or one such number per feature"),
    "coef0": (lambda v: _is_number(v) and abs(v) < np.inf, "a finite number"),
    "tol": (lambda v: _is_number(v) and 0 < v < np.inf, "a positive number"),
    "cache_size": (lambda v: v is None or (_is_number(v) and v > 0), "a size in MB, or None"),
    "cell_size": (lambda v: isinstance(v, Integral) and int(v) >= 2, "a whole number >= 2"),
    "overlap": (lambda v: _is_number(v) and 0 <= v < np.inf, "a finite number >= 0"),
    "class_weight": (
        lambda v: v is None or isinstance(v, Mapping) or _is_one_of(v, ["balanced"]),
        "'balanced', a dict from class to weight, or None",
    ),
    "max_iter": (
        lambda v: isinstance(v, Integral) and (int(v) > 0 or v == -1),
        "a positive whole number, or -1 for the solver's own limit",
    ),
    "decision_function_shape": (lambda v: _is_one_of(v, ["ovr", "ovo"]), "'ovr' or 'ovo'"),
    "solver": (
        lambda v: _is_one_of(v, SOLVER_NAMES) or isinstance(v, Solver),
        f"one of {list(SOLVER_NAMES)}, or a solver object such as SMO(tol=1e-4)",
    ),
    "devices": (_is_devices, "None, or a list of distinct devices such as jax.devices()"),
    "verbose": (lambda v: isinstance(v, Integral | np.bool_), "True, False or a whole number"),
    # scikit-learn 1.9 gives its own default, which is off, as "deprecated".
    "probability": (lambda v: _FLAG[0](v) or _is_one_of(v, ["deprecated"]), _FLAG[1]),
    "shrinking": _FLAG,
    "break_ties": _FLAG,
    "warm_start": _FLAG,
}
