"""The pure fit functions.

Each composes with `jit`, `vmap` and `grad`. `sample_weight` multiplies a row's bound, and 0
removes the row. `init` is an earlier model of the same rows to start from. A list of kernels gives
a list of models. Bad values raise `ValueError` or, when they are traced, give NaN and a status.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._fit import faults, formulations
from jaxsvm._fit.arguments import gather_training
from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.model import Model
from jaxsvm._fit.multiclass import check_class_count
from jaxsvm._fit.shared_rows import SharedRows
from jaxsvm._fit.transformed import train
from jaxsvm._gram import inputs
from jaxsvm._qp.status import Status, is_failure
from jaxsvm._runtime.float64 import carry, rounded
from jaxsvm._runtime.record import is_traced, may_be_differentiated
from jaxsvm._solvers.settings import SMO, Solver


def fit_svc(
    kernel: Any,
    X: Any,
    y: Any,
    C: Any = 1.0,
    *,
    sample_weight: Any = None,
    solver: Solver | None = None,
    init: Model | None = None,
) -> Any:
    """Fit a C-SVC: minimise ½‖w‖² + C Σ max(0, 1 − yᵢ f(xᵢ)), for labels −1 and +1.

    C = inf is the hard margin.

    >>> from jaxsvm import RBF
    >>> fit_svc(RBF(0.5), [[0.0], [1.0], [3.0]], [-1, -1, 1], C=10).predict([[4.0]]).tolist()
    [1.0]
    """
    return fit(formulations.CSVC(C), kernel, X, y, sample_weight, solver, init)


def fit_nu_svc(
    kernel: Any,
    X: Any,
    y: Any,
    nu: Any = 0.5,
    *,
    sample_weight: Any = None,
    solver: Solver | None = None,
    init: Model | None = None,
) -> Any:
    """Fit a ν-SVC: minimise ½‖w‖² − νρ + mean max(0, ρ − yᵢ f(xᵢ)), then divide f by ρ.

    At most ν of the total weight lies inside the margin, and at least ν is support.
    """
    return fit(formulations.NuSVC(nu), kernel, X, y, sample_weight, solver, init)


def fit_svr(
    kernel: Any,
    X: Any,
    y: Any,
    C: Any = 1.0,
    epsilon: Any = 0.1,
    *,
    sample_weight: Any = None,
    solver: Solver | None = None,
    init: Model | None = None,
) -> Any:
    """Fit an ε-SVR: minimise ½‖w‖² + C Σ max(0, |yᵢ − f(xᵢ)| − ε)."""
    return fit(formulations.SVR(C, epsilon), kernel, X, y, sample_weight, solver, init)


def fit_nu_svr(
    kernel: Any,
    X: Any,
    y: Any,
    C: Any = 1.0,
    nu: Any = 0.5,
    *,
    sample_weight: Any = None,
    solver: Solver | None = None,
    init: Model | None = None,
) -> Any:
    """Fit a ν-SVR: minimise ½‖w‖² + C Σ (νε + max(0, |yᵢ − f(xᵢ)| − ε)) over ε too."""
    return fit(formulations.NuSVR(C, nu), kernel, X, y, sample_weight, solver, init)


def fit_one_class(
    kernel: Any,
    X: Any,
    nu: Any = 0.5,
    *,
    sample_weight: Any = None,
    solver: Solver | None = None,
    init: Model | None = None,
) -> Any:
    """Fit a one-class SVM: minimise ½‖w‖² + Σ (max(0, ρ − w·φ(xᵢ)) − νρ).

    `predict` gives +1 for inliers, where f(z) = w·φ(z) − ρ is positive.
    """
    y = np.zeros(np.shape(X)[:1])
    return fit(formulations.OneClass(nu), kernel, X, y, sample_weight, solver, init)


def fit_multiclass(
    kernel: Any,
    X: Any,
    y: Any,
    C: Any = None,
    *,
    nu: Any = None,
    n_classes: int | None = None,
    sample_weight: Any = None,
    solver: Solver | None = None,
    init: Model | None = None,
) -> Any:
    """Fit one C-SVC, or ν-SVC if `nu` is given, per pair of the labels 0 … n_classes − 1.

    Give `C` or `nu`, not both; with neither, C is 1. `n_classes` is needed only when y is traced.
    There may be at most 2,048 classes.

    >>> from jaxsvm import RBF
    >>> fit_multiclass(RBF(), [[0.0], [1.0], [2.0]], [0, 1, 2]).predict([[1.9]]).tolist()
    [2]
    """
    if C is not None and nu is not None:
        raise ValueError("fit_multiclass takes C for a C-SVC or nu for a nu-SVC, not both.")
    if n_classes is None and is_traced(y):
        raise ValueError("y is traced, so fit_multiclass needs n_classes.")
    if n_classes is None:
        labels: np.ndarray = np.asarray(inputs.as_floats(y, "y"))
        # Checked here, because a regression's targets would ask for millions of pairs.
        if not np.all((labels == np.round(labels)) & (labels >= 0) & (labels <= labels.size)):
            raise ValueError(Status.INVALID_Y.message)
        n_classes = int(labels.max(initial=1)) + 1
    if not (isinstance(n_classes, numbers.Integral) and int(n_classes) >= 2):
        raise ValueError(
            f"n_classes must be an integer of at least 2 that is not traced; got {n_classes!r}."
        )
    check_class_count(int(n_classes))
    C = 1.0 if C is None else C
    formulation = formulations.CSVC(C) if nu is None else formulations.NuSVC(nu)
    return fit(formulation, kernel, X, y, sample_weight, solver, init, int(n_classes))


def fit(
    formulation: Formulation,
    kernel: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    solver: Solver | None,
    init: Any,
    n_classes: int | None = None,
) -> Any:
    if isinstance(kernel, list | tuple):
        inits = init if isinstance(init, list | tuple) else [init] * len(kernel)
        if len(inits) != len(kernel):
            raise ValueError(f"init must have one model for each of the {len(kernel)} kernels.")
        return [
            fit(formulation, member, X, y, sample_weight, solver, start, n_classes)
            for member, start in zip(kernel, inits, strict=True)
        ]
    solver = SMO() if solver is None else solver
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be SMO(...) or ProjectedGradient(...); got {solver!r}.")
    if not (init is None or isinstance(init, Model)):
        raise ValueError(f"init must be a model that a fit function returned; got {init!r}.")
    start = None if init is None else (init.formulation, init.exact_coef)
    training = gather_training(formulation, kernel, X, y, sample_weight, start, n_classes)  # type: ignore[arg-type]
    coef, intercept, info = train(training, solver)
    info = rounded(info)
    if not is_traced(info.status) and is_failure(status := int(info.status)):
        raise ValueError(faults.describe(Status(status), training))

    rows, y = training.rows, training.y
    stored: Any
    stored = None if training.kernel.is_precomputed else rows if rows.is_sparse else rows.entries
    if n_classes and not is_traced(y) and getattr(y, "is_fully_addressable", True):
        y = np.asarray(y)  # where a cast compiles nothing
    classes = y.astype(np.int32) if n_classes else None
    # Copies, so that the model outlives changes to the caller's NumPy arrays.
    stored, classes = jax.tree.map(_on_device, (stored, classes))
    kernel, formulation = jax.tree.map(_copied, (training.kernel, training.formulation))
    # A start decides too, so that a loop within `vmap` carries models of one structure.
    is_member = hasattr(info.status, "batch_dim") or isinstance(init and init.rows, SharedRows)
    stored = SharedRows(stored) if is_member and stored is not None else stored
    return Model(
        kernel, formulation, stored, coef, intercept, classes, info, rows.shape[1], n_classes
    )


def _on_device(array: Any) -> Any:
    if isinstance(array, jax.Array):
        return _copied(array)
    carried = carry(array)
    return jax.device_put(array.copy() if carried is array else carried)


def _copied(value: Any) -> Any:
    # `vmap` hands an untouched argument back as it came, even from NumPy.
    if is_traced(value) and not may_be_differentiated(value):
        return jnp.array(value)
    return value.copy() if isinstance(value, np.ndarray) else value
