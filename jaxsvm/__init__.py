"""Fast, accurate, differentiable kernel support vector machines in pure JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxsvm._gram.full import gram
from jaxsvm._kernels.base import Kernel, stack
from jaxsvm._kernels.builtin import (
    ANOVA,
    RBF,
    ChiSquare,
    HistogramIntersection,
    Laplacian,
    Linear,
    Polynomial,
    Precomputed,
    Sigmoid,
)
from jaxsvm._machines.fit import (
    fit_multiclass,
    fit_nu_svc,
    fit_nu_svr,
    fit_one_class,
    fit_svc,
    fit_svr,
)
from jaxsvm._machines.model import Model
from jaxsvm._solvers.settings import SMO, ProjectedGradient
from jaxsvm._status import Status

if TYPE_CHECKING:
    from jaxsvm import plot as plot
    from jaxsvm._estimators.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
    from jaxsvm._files.libsvm import load_libsvm, save_libsvm
    from jaxsvm._files.native import load, save
    from jaxsvm._search.gradient import GradientSearchCV
    from jaxsvm._search.grid import GridSearchCV
    from jaxsvm._selection.tuning import cv_loss, unconstrain

__version__ = "0.1.0"

__all__ = [
    "ANOVA", "RBF", "SMO", "SVC", "SVR", "ChiSquare", "GradientSearchCV", "GridSearchCV",
    "HistogramIntersection", "Kernel", "Laplacian", "Linear", "Model", "NuSVC", "NuSVR",
    "OneClassSVM", "Polynomial", "Precomputed", "ProjectedGradient", "Sigmoid", "Status", "cv_loss",
    "fit_multiclass", "fit_nu_svc", "fit_nu_svr", "fit_one_class", "fit_svc", "fit_svr", "gram",
    "load", "load_libsvm", "save", "save_libsvm", "stack", "unconstrain",
]  # fmt: skip

# These load on first use, so that `import jaxsvm` needs only jax and numpy.
_MODULE_OF = {
    **dict.fromkeys(["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"], "_estimators.svm"),
    **dict.fromkeys(["save", "load"], "_files.native"),
    **dict.fromkeys(["save_libsvm", "load_libsvm"], "_files.libsvm"),
    **dict.fromkeys(["cv_loss", "unconstrain"], "_selection.tuning"),
    "GradientSearchCV": "_search.gradient",
    "GridSearchCV": "_search.grid",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("jaxsvm.plot")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"jaxsvm.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module 'jaxsvm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "plot"]
