"""What the five estimators share: checking data, calling the solver, and the fitted arrays."""

import copy
import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm._estimators import kernels, layout, sealing
from jaxsvm._estimators.copies import Copies
from jaxsvm._estimators.parameters import SOLVER_NAMES, HasDevices, check_parameters
from jaxsvm._estimators.predictor import Predictor, PredictorCache
from jaxsvm._estimators.progress import ProgressBar
from jaxsvm._gram.inputs import needs_non_negative_features
from jaxsvm._kernels.base import Kernel, as_kernel, is_kernel
from jaxsvm._kernels.builtin import KERNEL_NAMES, Linear, Precomputed
from jaxsvm._machines.arguments import failure_message, gather_training, padded
from jaxsvm._machines.formulations import Formulation, NuSVC
from jaxsvm._machines.multiclass import class_pairs
from jaxsvm._machines.training import train
from jaxsvm._solvers.settings import Solver
from jaxsvm._status import Status, is_failure

_ROWS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64}


class Data(NamedTuple):
    """Checked training data."""

    X: Any  # float64, dense or CSR; as it was given, for a matrix callable
    y: np.ndarray  # targets; −1 and +1 for two classes; 0 … n_classes − 1 for more
    sample_weight: np.ndarray  # what gamma="scale" goes by
    weight: np.ndarray  # times the class weights
    n_classes: int | None  # None unless there are more than two


class BaseSVM(HasDevices):
    """The fitted state is NumPy arrays and `kernel_`. The device's copy is only a cache."""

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
        elif name == "intercept_":  # short enough to compare before each prediction
            value = np.array(value, np.float64, ndmin=1)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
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
        draft = self._shallow_copy()
        status = draft._fit(X, y, sample_weight, self)
        self.__dict__ = draft.__dict__
        if status != Status.CONVERGED:
            warnings.warn(status.message, ConvergenceWarning, stacklevel=2)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, earlier: Self) -> Status:
        self._check_params()
        data = self._check_data(X, y, sample_weight)
        takes_matrices = kernels.is_matrix_callable(self.kernel, data.X)
        if takes_matrices:
            kernel: Kernel = Precomputed()
            rows = kernels.call_on_matrices(self.kernel, data.X, data.X)
        else:
            kernel, rows = self._kernel(data.X, data.sample_weight), data.X
        start = self._start_from(earlier, len(data.y)) if self.warm_start else None
        coef, intercept, n_iter, status = self._train_merged(kernel, rows, data, start)
        self._adopt(kernel, rows, data, coef, intercept, n_iter, status)
        if takes_matrices:
            # All of them: such a function may look at its second argument as a whole.
            self._matrix_kernel: Any = self.kernel, copy.deepcopy(data.X)
        return status

    def _adopt(
        self,
        kernel: Kernel,
        rows: Any,
        data: Data,
        coef: np.ndarray,
        intercept: np.ndarray,
        n_iter: np.ndarray,
        status: Status,
    ) -> None:
        """Keep the support of what `_train` returned."""
        support, n_support = self._group_support(np.flatnonzero(coef.any(axis=0)), data.y)
        vectors = np.empty((0, 0)) if isinstance(kernel, Precomputed) else rows[support]
        shape = getattr(data.X, "shape", data.y.shape)
        self._set_fitted(
            kernel, vectors, coef[:, support], intercept, n_support, support, shape, n_iter
        )
        self.fit_status_ = int(status != Status.CONVERGED)

    def _train_merged(
        self, kernel: Kernel, X: Any, data: Data, start: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Status]:
        """`_train`, on one of each row if many repeat."""
        formulation = self._formulation()
        # A ν-SVC's bounds are not known here: its margin rescales them.
        is_mergeable = not (isinstance(kernel, Precomputed) or isinstance(formulation, NuSVC))
        copies = Copies.worth_merging(X, data.y, data.weight) if is_mergeable else None
        if copies is None:
            return self._train(kernel, X, data, start)
        data = data._replace(weight=copies.merged(data.weight))
        start = start and (start[0], copies.merged(start[1]))
        coef, intercept, n_iter, status = self._train(kernel, X, data, start)
        return copies.shared_out(coef, getattr(formulation, "C", 1.0)), intercept, n_iter, status

    def _train(
        self, kernel: Kernel, X: Any, data: Data, start: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Status]:
        """The coef (classes − 1, n), intercepts, steps and status."""
        kept = np.flatnonzero(data.weight)
        y, weight, n_classes = data.y[kept], data.weight[kept], data.n_classes
        solver, n = self._solver(), len(kept)
        if n < len(data.y):  # rows of no weight would still cost kernel work, and could overflow
            X = X[np.ix_(kept, kept)] if isinstance(kernel, Precomputed) else X[kept]
            start = start and (start[0], start[1][..., kept])
        X = layout.densified_if_faster(X, solver.memory)
        is_table = not (sp.issparse(X) or isinstance(kernel, Precomputed))
        if is_table:
            X = layout.enlarged(X, n, layout.shared_width(kernel, n, X.shape[1]))
        devices = self.devices if is_table and layout.is_shared(self.devices) else None
        bar = ProgressBar(type(self).__name__, unit="step", verbose=self.verbose)
        with layout.float64_on(self.devices), bar:
            given = gather_training(self._formulation(), kernel, X, y, weight, start, n_classes)
            training = padded(given, layout.shared_height(n, X.shape[1] * is_table, devices))
            if (n_classes or 2) <= 3:  # with more, padding every pair would cost too much
                training = training.replace(pair_size=max(given.pair_size, layout.FEWEST_ROWS))
            if devices:
                training = training.replace(rows=layout.split_rows(training.rows, devices))
            trained = train(training, solver, bar.show_solver)
            results = trained.coef, trained.intercept, trained.info.n_iter, trained.info.status
            results = layout.replicated(results, devices) if devices else results
            coef, intercept, n_iter, code = map(np.asarray, results)
        if is_failure(status := Status(code.item())):
            raise ValueError(failure_message(status, given))
        per_row = np.zeros(((n_classes or 2) - 1, len(data.y)))
        per_row[:, kept] = coef[..., :n]
        return per_row, intercept, n_iter, status

    def _check_params(self) -> None:
        check_parameters(self)

    def _check_data(self, X: Any, y: Any, sample_weight: Any = None) -> Data:
        """Validate and encode. This sets `n_features_in_`, and a classifier's `classes_`."""
        if sp.issparse(X) and self._is_precomputed:
            raise TypeError("Sparse precomputed kernels are not supported. Pass X.toarray().")
        if kernels.is_matrix_callable(self.kernel, X):
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
        else:
            X = validate_data(self, X, **_ROWS)
        if sp.issparse(X) and X.format == "csr" and not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        sample_weight = _check_weights(sample_weight, kernels.count_items(X))
        return self._encode(X, y, sample_weight)

    def _encode(self, X: Any, y: Any, sample_weight: np.ndarray) -> Data:
        raise NotImplementedError

    def _check_targets(self, X: Any, y: Any, **checks: Any) -> np.ndarray:
        y = validate_data(self._shallow_copy(), y=y, **checks)  # it would drop the feature names
        check_consistent_length(X, y)
        return y

    def _formulation(self) -> Formulation:
        fields = dataclasses.fields(self._formulation_type)  # type: ignore[arg-type]
        return self._formulation_type(*(float(getattr(self, field.name)) for field in fields))

    def _solver(self) -> Solver:
        if isinstance(self.solver, Solver):
            return self.solver
        max_iter = None if self.max_iter == -1 else self.max_iter
        cache_size = None if self.cache_size is None else float(self.cache_size)
        return SOLVER_NAMES[self.solver](float(self.tol), max_iter, cache_size)

    def _kernel(self, X: Any, sample_weight: np.ndarray) -> Kernel:
        """The kernel object for checked training rows. A matrix callable has none."""
        if not isinstance(self.kernel, str):
            return as_kernel(self.kernel)
        return kernels.named_kernel(
            self.kernel, self.gamma, float(self.coef0), self.degree, X, sample_weight
        )

    @property
    def _is_precomputed(self) -> bool:
        kernel = self.kernel
        return (
            kernel == "precomputed" if isinstance(kernel, str) else isinstance(kernel, Precomputed)
        )

    def _start_from(self, earlier: Self, n_rows: int) -> tuple[Formulation, np.ndarray] | None:
        """The earlier fit's coef, row for row, if it had as many rows and the same classes."""
        classes = [list(getattr(e, "classes_", ())) for e in (self, earlier)]
        if getattr(earlier, "shape_fit_", [0])[0] != n_rows or classes[0] != classes[1]:
            return None
        coef = np.zeros((earlier.dual_coef_.shape[0], n_rows))
        coef[:, earlier.support_] = _dense(earlier.dual_coef_)
        return earlier._fitted_formulation, coef[0] if len(coef) == 1 else coef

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
        dual_coef = np.array(_dense(dual_coef), np.float64, order="C", ndmin=2)
        if sp.issparse(support_vectors):
            as_arrays = get_config()["sparse_interface"] == "sparray"
            csr = sp.csr_array if as_arrays else sp.csr_matrix
            support_vectors = csr(support_vectors)
            coef, dual_coef = dual_coef, csr(np.ones_like(dual_coef))
            dual_coef.data = coef.ravel()  # zeros are stored too
        vectors = sealing.sealed("support_vectors_", support_vectors, copy=False)
        self.__dict__["support_vectors_"] = vectors
        self.kernel_, self.dual_coef_, self.intercept_ = kernel, dual_coef, intercept
        self.n_support_, self.support_ = n_support, support
        steps = np.minimum(np.broadcast_to(n_iter, self.intercept_.shape), 2**31 - 1)
        self.n_iter_: Any = steps.astype(np.int32) if len(self.n_support_) > 1 else int(steps[0])
        self.shape_fit_, self.fit_status_ = tuple(shape_fit), 0
        self._fitted_formulation, self._matrix_kernel = self._formulation(), None
        self._cache = PredictorCache()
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
            first, second = class_pairs(k)
            weights = stacked[first * (k - 1) + second - 1] + stacked[second * (k - 1) + first]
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
            X = kernels.call_on_matrices(function, X, items)[:, self.support_]
        elif isinstance(self.kernel_, Precomputed):
            X = validate_data(self, X, reset=False, dtype=np.float64)[:, self.support_]
        else:
            X = validate_data(self, X, reset=False, **_ROWS)
        with layout.float64_on(self.devices):
            predictor = self._cache.get(self._sources, self._predictor)
            return np.concatenate([finish(values) for values in predictor.values(X, only_signs)])

    def _sources(self) -> tuple[list[Any], bytes]:
        """What a predictor is built from: objects that cannot change, and the intercepts."""
        objects: list[Any] = [self.devices]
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
        if not isinstance(self.kernel_, Precomputed):
            shapes["support_vectors_"] = count, self.shape_fit_[1]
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

    def _predictor(self) -> Predictor:
        self._seal()
        self._check_fitted_arrays()
        return Predictor(
            self.kernel_, self.support_vectors_, _dense(self.dual_coef_), self.intercept_,
            self.n_support_, self.shape_fit_[0], self.devices,
        )  # fmt: skip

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
        tags.input_tags.pairwise = self._is_precomputed
        tags.input_tags.sparse = not self._is_precomputed
        return tags


def _check_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weight = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weight.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must have one value for each of the {n_rows} rows of X, not shape "
            f"{weight.shape}."
        )
    if weight.min() < 0 or not weight.any():
        raise ValueError(Status.INVALID_WEIGHT.message)
    return weight


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if sp.issparse(matrix) else matrix
