"""Fast, accurate, differentiable kernel support vector machines in pure JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxsvm._files import pickles as _pickles
from jaxsvm._fit.full_gram import gram
from jaxsvm._fit.functions import (
    fit_multiclass,
    fit_nu_svc,
    fit_nu_svr,
    fit_one_class,
    fit_svc,
    fit_svr,
)
from jaxsvm._fit.model import Model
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
from jaxsvm._kernels.mapped import OnColumns, Periodic, Squashed, Transformed
from jaxsvm._kernels.radial import Matern, RationalQuadratic
from jaxsvm._kernels.tabular import tabular_kernel
from jaxsvm._kernels.weighted import WeightedSum
from jaxsvm._qp.status import Status
from jaxsvm._solvers.settings import SMO, ProjectedGradient

if TYPE_CHECKING:
    from jaxsvm import plot as plot
    from jaxsvm._files.libsvm import load_libsvm, save_libsvm
    from jaxsvm._files.native import load, save
    from jaxsvm._fit.tuning import cv_loss, unconstrain
    from jaxsvm._sklearn.gradient_search import GradientSearchCV
    from jaxsvm._sklearn.grid import GridSearchCV
    from jaxsvm._sklearn.local import LocalSVM
    from jaxsvm._sklearn.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

_pickles.install()

__version__ = "0.1.0"

__all__ = [
    "ANOVA", "RBF", "SMO", "SVC", "SVR", "ChiSquare", "GradientSearchCV", "GridSearchCV",
    "HistogramIntersection", "Kernel", "Laplacian", "Linear", "LocalSVM", "Matern", "Model",
    "NuSVC", "NuSVR", "OnColumns", "OneClassSVM", "Periodic", "Polynomial", "Precomputed",
    "ProjectedGradient", "RationalQuadratic", "Sigmoid", "Squashed", "Status", "Transformed",
    "WeightedSum", "cv_loss", "fit_multiclass", "fit_nu_svc", "fit_nu_svr", "fit_one_class",
    "fit_svc", "fit_svr", "gram", "load", "load_libsvm", "save", "save_libsvm", "stack",
    "tabular_kernel", "unconstrain",
]  # fmt: skip

# These load on first use, so that `import jaxsvm` needs only jax and numpy.
_MODULE_OF = {
    **dict.fromkeys(["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"], "_sklearn.svm"),
    **dict.fromkeys(["save", "load"], "_files.native"),
    **dict.fromkeys(["save_libsvm", "load_libsvm"], "_files.libsvm"),
    **dict.fromkeys(["cv_loss", "unconstrain"], "_fit.tuning"),
    "GradientSearchCV": "_sklearn.gradient_search",
    "GridSearchCV": "_sklearn.grid",
    "LocalSVM": "_sklearn.local",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("jaxsvm.plot")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"jaxsvm.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module 'jaxsvm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "plot"]
