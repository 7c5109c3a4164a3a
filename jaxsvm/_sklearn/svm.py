"""The five estimators, with the parameters and fitted attributes of `sklearn.svm`."""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from jaxsvm._fit import formulations
from jaxsvm._runtime.pool import Devices
from jaxsvm._sklearn.base import BaseSVM
from jaxsvm._sklearn.drafts import Targets
from jaxsvm._sklearn.targets import BaseClassifier, BaseRegressor
from jaxsvm._solvers.settings import Solver


class SVC(BaseClassifier):
    """C-support vector classification: minimise ½‖w‖² + C Σ max(0, 1 − yᵢ f(xᵢ)).

    >>> SVC(C=10).fit([[0.0], [1.0], [3.0]], ["low", "low", "high"]).predict([[4.0]]).tolist()
    ['high']

    Parameters
    ----------
    C : float, default=1.0
        The cost of a margin error. `inf` is the hard margin.
    kernel : str, Kernel or callable, default="rbf"
        "linear", "poly", "rbf", "sigmoid", "laplacian", "anova", "chi2", "intersection" or
        "precomputed"; a kernel object; a JAX function of two points; or a function of two data
        sets that returns their matrix.
    degree : int, default=3
        For "poly" and "anova".
    gamma : "scale", "auto", float or one float per feature, default="scale"
        For a named kernel. "scale" is 1 / (features · X.var()), and "auto" is 1 / features.
    coef0 : float, default=0.0
        For "poly" and "sigmoid".
    shrinking : bool, default=True
        Has no effect: the solver shrinks where that pays.
    probability : bool, default=False
        Also fit five folds, for `predict_proba`. The model and `predict` stay the same.
    tol : float, default=1e-3
        The KKT gap to stop at.
    cache_size : float, default=None
        The working-memory budget in MB. None suits the device.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights. "balanced" gives every class the same total weight.
    verbose : bool, default=False
        Show the progress bar at once, and also outside a terminal.
    max_iter : int, default=-1
        The most steps per pair of classes. -1 is the solver's own finite limit.
    decision_function_shape : "ovr" or "ovo", default="ovr"
        One column per class, or one per pair of classes.
    break_ties : bool, default=False
        Give a tied vote to the most confident class, rather than the first.
    random_state : int or RandomState, default=None
        Shuffles the folds for `probability`. None is 0, so fits repeat.
    solver : "smo", "projected_gradient" or a solver object, default="smo"
        An object brings its own `tol`, `max_iter` and `cache_size`.
    warm_start : bool, default=False
        Start from the last fit, if that had as many rows and the same classes.
    devices : list of JAX devices, default=None
        Split dense rows between these. None is JAX's default device.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel that was used, with `gamma` as a number.
    support_, support_vectors_, n_support_ : arrays
        The support vectors' row numbers, their rows and their count, class by class.
    dual_coef_ : array of shape (classes − 1, support vectors)
        y·α, in LIBSVM's layout.
    intercept_, n_iter_ : arrays of shape (pairs,)
        Each pair's constant, and its solver's steps.
    probA_, probB_ : arrays of shape (pairs,)
        Each pair's sigmoid, as in LIBSVM. They are empty without `probability`.
    coef_ : array of shape (pairs, features)
        The weight vectors, for the linear kernel.
    classes_, class_weight_ : arrays of shape (classes,)
        The labels in order, and their weights.
    fit_status_ : int
        0 if the fit converged, else 1.
    """

    _formulation_type = formulations.CSVC

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        solver: str | Solver = "smo",
        warm_start: bool = False,
        devices: Devices = None,
    ) -> None:
        self._keep(locals())


class NuSVC(BaseClassifier):
    """ν-support vector classification: minimise ½‖w‖² − νρ + mean max(0, ρ − yᵢ f(xᵢ)).

    In each pair of classes, at most `nu` of the total weight lies inside the margin, and at least
    `nu` is support. The other parameters and the attributes are those of `SVC`.

    >>> NuSVC(nu=0.5).fit([[0.0], [1.0], [3.0], [4.0]], [0, 0, 1, 1]).predict([[3.5]]).tolist()
    [1]
    """

    _formulation_type = formulations.NuSVC

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        solver: str | Solver = "smo",
        warm_start: bool = False,
        devices: Devices = None,
    ) -> None:
        self._keep(locals())


class SVR(BaseRegressor):
    """ε-support vector regression: minimise ½‖w‖² + C Σ max(0, |yᵢ − f(xᵢ)| − ε).

    The other parameters and the attributes are those of `SVC`.

    >>> model = SVR(kernel="linear", C=10, epsilon=0).fit([[0.0], [1.0]], [1.0, 3.0])
    >>> model.predict([[2.0]]).round(2).tolist()
    [5.0]
    """

    _formulation_type = formulations.SVR

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        solver: str | Solver = "smo",
        warm_start: bool = False,
        devices: Devices = None,
    ) -> None:
        self._keep(locals())


class NuSVR(BaseRegressor):
    """ν-support vector regression: minimise ½‖w‖² + C Σ (νε + max(0, |yᵢ − f(xᵢ)| − ε)) over ε too.

    At most `nu` of the total weight lies outside the tube, and at least `nu` is support. The other
    parameters and the attributes are those of `SVC`.
    """

    _formulation_type = formulations.NuSVR

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        solver: str | Solver = "smo",
        warm_start: bool = False,
        devices: Devices = None,
    ) -> None:
        self._keep(locals())


class OneClassSVM(OutlierMixin, BaseSVM):
    """Outlier detection: minimise ½‖w‖² + Σ (max(0, ρ − w·φ(xᵢ)) − νρ).

    At most `nu` of the total weight is outliers, and at least `nu` is support. `offset_` is ρ. The
    other parameters and the attributes are those of `SVC`.

    >>> OneClassSVM().fit([[0.0], [1.0], [2.0], [3.0]]).predict([[9.0]]).tolist()
    [-1]
    """

    _formulation_type = formulations.OneClass

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        solver: str | Solver = "smo",
        warm_start: bool = False,
        devices: Devices = None,
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the region that holds most of the rows of X. `y` is ignored."""
        return super().fit(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """+1 for inliers and −1 for outliers."""
        return self._evaluate(X, self._predictions, only_signs=True)

    def decision_function(self, X: Any) -> np.ndarray:
        """w·φ(x) − ρ, which is positive for inliers."""
        return self._evaluate(X, self._decisions)

    def score_samples(self, X: Any) -> np.ndarray:
        """w·φ(x): the decision function without its offset."""
        return self.decision_function(X) + self.offset_

    @property
    def offset_(self) -> np.ndarray:
        """ρ, the score at which rows become inliers."""
        offset = -self.intercept_
        offset.flags.writeable = False  # it is computed afresh, so a change to it would be lost
        return offset

    def _predictions(self, values: np.ndarray) -> np.ndarray:
        return np.where(values > 0, 1, -1)

    def _encode(self, X: Any, y: Any, sample_weight: np.ndarray) -> Targets:
        return Targets(np.zeros(len(sample_weight)), sample_weight)
