"""An estimator's fit, step by step. `fit` takes the steps in order, and searches share some."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.utils import Tags, check_array, check_random_state, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from jaxsvm._fit import faults, pipeline
from jaxsvm._fit.arguments import gather_training
from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.results import Solved
from jaxsvm._fit.training import Start, Trained, Training
from jaxsvm._kernels.base import Kernel, as_kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._kernels.closures import close_over
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.status import Status, is_failure
from jaxsvm._runtime import pool
from jaxsvm._runtime.float64 import widened_on_host
from jaxsvm._runtime.shards import RowSharding
from jaxsvm._sklearn import kernels
from jaxsvm._sklearn.calibration import calibrate
from jaxsvm._sklearn.parameters import SOLVER_NAMES, check_parameters, wants_probabilities
from jaxsvm._sklearn.progress import ProgressBar
from jaxsvm._solvers.settings import Solver

ROW_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64}


class Targets(NamedTuple):
    y: np.ndarray  # numbers; −1 and +1 for two classes; 0 … n_classes − 1 for more
    weight: np.ndarray  # the sample weights times the class weights
    n_classes: int | None = None  # None unless there are more than two

    @classmethod
    def of_classes(cls, labels: np.ndarray, weight: np.ndarray, count: int) -> "Targets":
        """From each row's place among that many classes."""
        if count == 2:
            return cls(2.0 * labels - 1, weight)
        return cls(labels.astype(np.float64), weight, count)


class Data(NamedTuple):
    """Checked training data."""

    X: Any  # float64, dense or CSR; as it was given, for a matrix callable
    targets: Targets
    sample_weight: np.ndarray  # what gamma="scale" goes by
    attributes: dict[str, Any]  # that it gives the estimator, such as `classes_`


class Draft:
    """The checked parameters of `svm`, which no step changes."""

    def __init__(self, svm: Any) -> None:
        check_parameters(svm)
        self.svm, self.formulation = svm, formulation_of(svm)
        self.is_precomputed, self.solver = kernels.is_precomputed(svm.kernel), svm.solver
        if not isinstance(svm.solver, Solver):
            max_iter = None if svm.max_iter == -1 else svm.max_iter
            cache_size = None if svm.cache_size is None else float(svm.cache_size)
            self.solver = SOLVER_NAMES[svm.solver](float(svm.tol), max_iter, cache_size)

    def fit(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Status]:
        """A fitted copy of the estimator, and how its fit ended."""
        svm, data = self.svm, self.check_data(X, y, sample_weight)
        kernel, devices = self.kernel_unless_matrix(data), svm.devices
        training = self.training(kernel, data).replace(start=self._start(data))
        is_whole = training.rows.is_sparse or training.kernel.is_precomputed
        is_split = len(devices or ()) > 1 and not is_whole
        sharding = RowSharding.over(devices) if is_split else RowSharding()
        bar = ProgressBar(type(svm).__name__, unit="step", verbose=svm.verbose)
        with pool.float64_mode(pool.first_device(devices)), bar:
            solved = pipeline.solve_one(training, self.solver, sharding, bar.show_solver)
            return self.conclude(kernel, data, solved, solved.finish(), sharding, bar.show_folds)

    def check_data(
        self, X: Any, y: Any, sample_weight: Any, checks: dict[str, Any] = ROW_CHECKS
    ) -> Data:
        if sp.issparse(X) and self.is_precomputed:
            raise TypeError("Sparse precomputed kernels are not supported. Pass X.toarray().")
        scratch = self._copy_with({})
        if not kernels.is_matrix_callable(scratch.kernel, X):
            X = validate_data(scratch, X, **checks)
        if sp.issparse(X) and X.format == "csr" and not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        sample_weight = check_weights(sample_weight, kernels.count_items(X))
        targets = scratch._encode(X, y, sample_weight)
        return Data(
            X, targets, sample_weight, {k: v for k, v in vars(scratch).items() if k in _FROM_DATA}
        )

    def kernel(self, data: Data) -> Kernel:
        """The kernel object for this data. A matrix callable has none."""
        svm = self.svm
        if not isinstance(svm.kernel, str):
            return as_kernel(svm.kernel)
        settings = svm.kernel, svm.gamma, float(svm.coef0), svm.degree
        return kernels.named_kernel(*settings, data.X, data.sample_weight)

    def kernel_unless_matrix(self, data: Data) -> Kernel | None:
        return None if kernels.is_matrix_callable(self.svm.kernel, data.X) else self.kernel(data)

    def training(self, kernel: Kernel | None, data: Data, rows: Rows | None = None) -> Training:
        """What the pipeline takes. `rows` are those of an earlier training on the same X."""
        y, weight, n_classes = data.targets
        if kernel is None:
            matrix = kernels.call_on_matrices(self.svm.kernel, data.X, data.X)
            kernel, data = Precomputed(), data._replace(X=matrix)
        with pool.float64_mode():
            if rows is None:
                given = gather_training(
                    self.formulation, kernel, data.X, y, weight, None, n_classes
                )
                kernel, rows = given.kernel, given.rows
            else:
                kernel = close_over(kernel, rows.shape[1])
            return Training(
                widened_on_host(kernel), rows, y, weight, self.formulation, None, n_classes
            )

    def conclude(
        self,
        kernel: Kernel | None,
        data: Data,
        solved: Solved,
        trained: Trained,
        sharding: RowSharding = RowSharding(),  # noqa: B008
        show: Callable[[pipeline.Progress], None] = lambda _: None,
    ) -> tuple[Any, Status]:
        """The estimator of a solved training, with its probabilities; and how its fits ended."""
        svm = self.svm
        if is_failure(status := Status(trained.info.status)):
            raise ValueError(faults.describe(status, solved.training))
        shape = getattr(data.X, "shape", data.targets.y.shape)
        fitted = self._fitted(kernel or Precomputed(), data, shape, trained, solved.rows)
        if kernel is None:  # all the rows: such a function may look at its second argument whole
            fitted._matrix_kernel = svm.kernel, copy.deepcopy(data.X)
        if wants_probabilities(svm):
            settings = self.solver, random_of(svm), sharding, show
            sigmoids, ending = calibrate(solved, trained.coef, data.sample_weight, *settings)
            (fitted.probA_, fitted.probB_), status = sigmoids, max(status, ending)
        fitted.fit_status_ = int(status != Status.CONVERGED)
        return fitted, status

    def _start(self, data: Data) -> Start | None:
        """The earlier fit's coef, row for row, if it had as many rows and the same classes."""
        svm, n_rows = self.svm, len(data.targets.y)
        has_same_classes = list(getattr(svm, "classes_", ())) == list(
            data.attributes.get("classes_", ())
        )
        if not (
            svm.warm_start and has_same_classes and getattr(svm, "shape_fit_", [0])[0] == n_rows
        ):
            return None
        coef = np.zeros((svm.dual_coef_.shape[0], n_rows))
        coef[:, svm.support_] = as_array(svm.dual_coef_)
        return widened_on_host(svm._fitted_formulation), coef[0] if len(coef) == 1 else coef

    def _fitted(
        self,
        kernel: Kernel,
        data: Data,
        shape: tuple[int, ...],
        trained: Trained,
        rows: np.ndarray | None,
    ) -> Any:
        """`rows` are those that `trained.coef` has columns for."""
        coef: np.ndarray
        svm, coef = self._copy_with(data.attributes), np.atleast_2d(trained.coef)
        rows = np.arange(coef.shape[1]) if rows is None else rows
        columns, n_support = svm._group_support(
            np.flatnonzero(coef.any(axis=0)), data.targets.y[rows]
        )
        support = rows[columns]
        vectors = np.empty((0, 0)) if kernel.is_precomputed else data.X[support]
        ending = trained.intercept, n_support, support, shape, trained.info.n_iter
        return svm._set_fitted(kernel, vectors, coef.take(columns, axis=1), *ending)

    def _copy_with(self, attributes: dict[str, Any]) -> Any:
        svm = self.svm._shallow_copy()
        svm.__dict__ = {k: v for k, v in vars(svm).items() if k not in _FROM_DATA} | attributes
        return svm

    def stand_in(self, data: Data) -> Any:
        """A copy of the estimator that knows the data's classes, but is not fitted."""
        return self._copy_with(data.attributes)


_FROM_DATA = "n_features_in_", "feature_names_in_", "classes_", "class_weight_"


class Outputs(NamedTuple):
    """All that a scorer may ask of some rows. The pairs' decision values can be far larger."""

    predictions: np.ndarray
    decisions: np.ndarray | None

    @classmethod
    def of(cls, svm: Any, values: np.ndarray, only_labels: bool) -> "Outputs":
        return cls(svm._predictions(values), None if only_labels else svm._decisions(values))


class KnownValues:
    """Stands in for a fitted SVM, to a scorer, on rows whose outputs are known."""

    def __init__(self, svm: Any, outputs: Outputs) -> None:
        self.svm, self._outputs, self.classes_ = svm, outputs, getattr(svm, "classes_", None)

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.svm)

    def predict(self, X: Any = None) -> np.ndarray:
        return self._outputs.predictions

    @available_if(lambda self: hasattr(self.svm, "decision_function"))
    def decision_function(self, X: Any = None) -> np.ndarray | None:
        return self._outputs.decisions


def formulation_of(svm: Any) -> Formulation:
    fields = dataclasses.fields(svm._formulation_type)
    return svm._formulation_type(*(np.float64(getattr(svm, field.name)) for field in fields))


def random_of(estimator: Any) -> np.random.RandomState:
    return check_random_state(0 if estimator.random_state is None else estimator.random_state)


def check_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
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


def as_array(matrix: Any) -> Any:
    return matrix.toarray() if sp.issparse(matrix) else matrix
