"""What the five estimators share: their parameters' plumbing, and the fitted arrays."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm._fit.faults import needs_non_negative_features
from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.multiclass import lines_of_pairs
from jaxsvm._kernels.base import Kernel, is_kernel
from jaxsvm._kernels.builtin import KERNEL_NAMES, Linear
from jaxsvm._qp.status import Status
from jaxsvm._runtime import pool
from jaxsvm._sklearn import kernels, sealing
from jaxsvm._sklearn.drafts import ROW_CHECKS, Draft, Targets, as_array, formulation_of
from jaxsvm._sklearn.export import as_sklearn, with_zeros_stored
from jaxsvm._sklearn.parameters import HasDevices
from jaxsvm._sklearn.predictor import FittedArrays, PredictorCache
from jaxsvm._solvers.settings import Solver

_FEW_VALUES = 2**16


class BaseSVM(HasDevices):
    """The fitted state is NumPy arrays and `kernel_`. What predicts from them is only a cache."""

    _formulation_type: ClassVar[type[Formulation]]

    kernel: Any
    degree: int
    gamma: Any
    coef0: float
    tol: float
    cache_size: float | None
    verbose: bool | int
    max_iter: int
    solver: str | Solver
    warm_start: bool

    kernel_: Kernel
    support_vectors_: Any
    dual_coef_: Any
    intercept_: np.ndarray
    n_support_: np.ndarray
    support_: np.ndarray

    def __setattr__(self, name: str, value: Any) -> None:
        if name in sealing.SEALED:
            value = sealing.sealed(name, value)
        elif name in ("intercept_", "probA_", "probB_"):  # each prediction looks at them again
            value = np.array(value, np.float64, ndmin=1)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_training_items" in state:  # as version 0.1.0 pickled it
            items = state.pop("_training_items")
            state["_matrix_kernel"] = None if items is None else (state["kernel"], items)
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._seal()

    def _seal(self) -> None:
        """Seal again what copying, or replacing a part, has left open to edits."""
        for name in sealing.SEALED:
            if not sealing.is_sealed(name, value := getattr(self, name)):
                setattr(self, name, value)

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()`."""
        self.__dict__.update(
            {name: value for name, value in arguments.items() if value is not self}
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X: an array, a data frame or a SciPy sparse matrix.

        A row of weight w counts as w copies of that row. A fit that fails or is interrupted leaves
        the estimator as it was.
        """
        fitted, status = Draft(self).fit(X, y, sample_weight)
        self.__dict__ = fitted.__dict__
        if status != Status.CONVERGED:
            warnings.warn(status.message, ConvergenceWarning, stacklevel=2)
        return self

    def _encode(self, X: Any, y: Any, sample_weight: np.ndarray) -> Targets:
        """Check the targets. This sets a classifier's `classes_` and `class_weight_`."""
        raise NotImplementedError

    def _check_targets(self, X: Any, y: Any, **checks: Any) -> np.ndarray:
        y = validate_data(self._shallow_copy(), y=y, **checks)  # it would drop the feature names
        check_consistent_length(X, y)
        return y

    def _group_support(self, support: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """`support_` in its order, and `n_support_`."""
        return support, [len(support)]

    def _set_fitted(
        self,
        kernel: Kernel,
        support_vectors: Any,
        dual_coef: Any,
        intercept: Any,
        n_support: Any,
        support: Any,
        shape_fit: tuple[int, ...],
        n_iter: Any = 0,
    ) -> Self:
        """Become a fitted estimator, from arrays in scikit-learn's layouts and signs.

        The caller sets `classes_`, `class_weight_`, `n_features_in_` and `feature_names_in_`, and
        gives up `support_vectors`, which may be too large to copy.
        """
        dual_coef = np.array(as_array(dual_coef), np.float64, order="C", ndmin=2)
        if sp.issparse(support_vectors):
            as_arrays = get_config().get("sparse_interface") == "sparray"  # an old one has none
            csr = sp.csr_array if as_arrays else sp.csr_matrix
            support_vectors, dual_coef = csr(support_vectors), with_zeros_stored(dual_coef, csr)
        vectors = sealing.sealed("support_vectors_", support_vectors, copy=False)
        self.__dict__["support_vectors_"] = vectors
        self.kernel_, self.dual_coef_, self.intercept_ = kernel, dual_coef, intercept
        self.n_support_, self.support_ = n_support, support
        steps = np.minimum(np.broadcast_to(n_iter, self.intercept_.shape), 2**31 - 1)
        self.n_iter_: Any = steps.astype(np.int32) if len(self.n_support_) > 1 else int(steps[0])
        self.shape_fit_, self.fit_status_ = tuple(shape_fit), 0
        self._fitted_formulation, self._matrix_kernel = formulation_of(self), None
        self._cache = PredictorCache()
        if is_classifier(self):
            self.probA_ = self.probB_ = np.empty(0)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "dual_coef_" in vars(self)

    @property
    def coef_(self) -> Any:
        """The weight vector of a linear kernel: one row, or one for each pair of classes."""
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef, vectors, k = self.dual_coef_, self.support_vectors_, len(self.n_support_)
        if k > 2:
            ends = itertools.pairwise([0, *np.cumsum(self.n_support_)])
            parts = [coef[:, a:b] @ vectors[a:b] for a, b in ends]
            stacked = sp.vstack(parts, "csr") if sp.issparse(vectors) else np.vstack(parts)
            first, second = lines_of_pairs(k)
            weights = stacked[first] + stacked[second]
        else:
            weights = coef @ vectors
        if sp.issparse(weights):
            weights.sort_indices()
        # It is computed afresh, so a change to it would be lost without a word.
        (weights.data if sp.issparse(weights) else weights).flags.writeable = False
        return weights

    def _predictions(self, values: np.ndarray) -> np.ndarray:
        """What `predict` returns for the given decision values of the solver's model."""
        return values

    def _decisions(self, values: np.ndarray) -> np.ndarray:
        """What `decision_function` returns for them."""
        return values

    def _evaluate(
        self, X: Any, finish: Callable[[np.ndarray], np.ndarray], only_signs: bool = False
    ) -> np.ndarray:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self._matrix_kernel is not None:
            function, items = self._matrix_kernel
            X = kernels.call_on_matrices(function, X, items)
        elif not self._are_plain_queries(X):
            checks = {"dtype": np.float64} if self.kernel_.is_precomputed else ROW_CHECKS
            X = validate_data(self, X, reset=False, **checks)
        with pool.float64_mode(pool.first_device(self.devices)):
            arrays = self._cache.get(self._sources, self._fitted_arrays)
            return arrays.evaluate(
                X, finish, only_signs, getattr(self.solver, "cache_size", self.cache_size)
            )

    def _are_plain_queries(self, X: Any) -> bool:
        """Whether scikit-learn's checks would pass X unchanged. They take longer than few rows."""
        is_table = type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2
        if not (is_table and 0 < X.size <= _FEW_VALUES) or hasattr(self, "feature_names_in_"):
            return False
        return X.shape[1] == getattr(self, "n_features_in_", None) and bool(np.isfinite(X).all())

    def _sources(self) -> tuple[list[Any], bytes]:
        """What a predictor is built from: objects that cannot change, and the intercepts."""
        objects: list[Any] = []
        for name in sealing.SEALED:
            objects += sealing.contents(name, getattr(self, name))
        return objects, self.intercept_.tobytes()

    def _check_fitted_arrays(self) -> None:
        """Refuse assigned arrays that make no model, alike in predicting and in saving."""
        k, count = len(getattr(self, "classes_", [None])), int(self.n_support_.sum())
        shapes = {
            "n_support_": (k,),
            "dual_coef_": (max(1, k - 1), count),
            "intercept_": (max(1, k * (k - 1) // 2),),
            "support_": (count,),
        }
        if not self.kernel_.is_precomputed:
            shapes["support_vectors_"] = count, self.shape_fit_[1]
        if np.size(getattr(self, "probA_", ())) or np.size(getattr(self, "probB_", ())):
            shapes["probA_"] = shapes["probB_"] = shapes["intercept_"]
        altered = f"The internal representation of {type(self).__name__} was altered"
        for name, shape in shapes.items():
            if getattr(self, name).shape != shape:
                raise ValueError(
                    f"{altered}: its arrays disagree in size. {name} has shape "
                    f"{getattr(self, name).shape}, where the others need {shape}."
                )
        is_row = (self.support_ >= 0) & (self.support_ < self.shape_fit_[0])
        if self.n_support_.min() < 0 or not is_row.all():
            raise ValueError(
                f"{altered}: n_support_ must hold counts, and support_ the numbers of training "
                f"rows, from 0 to {self.shape_fit_[0] - 1}."
            )

    def _fitted_arrays(self) -> FittedArrays:
        self._seal()
        self._check_fitted_arrays()
        vectors = self.support_ if self.kernel_.is_precomputed else self.support_vectors_
        return FittedArrays(
            self.kernel_,
            vectors,
            as_array(self.dual_coef_),
            self.intercept_,
            self.n_support_,
            self.shape_fit_[0],
        )

    def to_sklearn(self) -> BaseEstimator:
        """The equal fitted `sklearn.svm` estimator, which needs neither JAX nor this package.

        The kernel must be one that LIBSVM has.

        >>> from jaxsvm import SVC
        >>> SVC().fit([[0.0], [2.0]], [0, 1]).to_sklearn().predict([[3.0]]).tolist()
        [1]
        """
        check_is_fitted(self)
        self._check_fitted_arrays()
        return as_sklearn(self)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters. If `deep`, a kernel object's are there too, as in `kernel__gamma`."""
        params = super().get_params(deep)
        if deep and is_kernel(self.kernel):
            params.update(kernels.kernel_params(self.kernel, "kernel"))
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `kernel__gamma` and the like replace a kernel object with a new one."""
        kernel = params.get("kernel", self.kernel)
        if not hasattr(kernel, "set_params"):
            for name in sorted(name for name in params if name.startswith("kernel__")):
                kernel = kernels.with_param(kernel, name.split("__")[1:], params.pop(name))
                params["kernel"] = kernel
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags, kernel = super().__sklearn_tags__(), self.kernel
        if isinstance(kernel, str) and kernel in KERNEL_NAMES:
            tags.input_tags.positive_only = KERNEL_NAMES[kernel].needs_non_negative_features
        elif is_kernel(kernel):
            tags.input_tags.positive_only = needs_non_negative_features(kernel)
        tags.input_tags.pairwise = kernels.is_precomputed(kernel)
        tags.input_tags.sparse = not kernels.is_precomputed(kernel)
        return tags
