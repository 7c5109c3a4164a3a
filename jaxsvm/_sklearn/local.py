"""One exact SVM for each cell of the input space."""

import functools
import warnings
import zlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm._fit.cells import grow
from jaxsvm._fit.multiclass import class_pairs
from jaxsvm._qp.status import Status
from jaxsvm._runtime import pool
from jaxsvm._sklearn import decisions, kernels
from jaxsvm._sklearn.drafts import Data, Draft, random_of
from jaxsvm._sklearn.hosts import Hosts
from jaxsvm._sklearn.local_cells import Cells, Fitted
from jaxsvm._sklearn.parameters import check_parameters
from jaxsvm._sklearn.progress import ProgressBar
from jaxsvm._sklearn.targets import BaseClassifier, BaseRegressor

_ROW_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": "numeric"}  # which copy no array
_PART_ELEMENTS = 2**22  # of the queries, that are in float64 at a time
_NO_MARGIN = (
    "nu leaves no margin between the classes, so they predict their heaviest class. Raise nu, or "
    "use SVC."
)


def _estimator_has(name: str) -> Callable[[Any], bool]:
    return lambda self: bool(getattr(self.estimator, name))


class LocalSVM(MetaEstimatorMixin, BaseEstimator):
    """Split the rows into cells, and fit one exact SVM to each: an approximation for large data.

    Time and memory are linear in the rows, and a query meets only its own cell's support vectors.
    The function jumps at cell borders. Data that fits in one cell gives the estimator's model.

    >>> from jaxsvm import SVC
    >>> X = np.arange(100.0)[:, None]
    >>> model = LocalSVM(SVC(C=10, gamma=0.1), cell_size=25).fit(X, X[:, 0] % 20 < 10)
    >>> len(model.estimators_), model.predict([[44.5], [94.5]]).tolist()
    (4, [True, False])

    Parameters
    ----------
    estimator : SVC, NuSVC, SVR or NuSVR
        `gamma="scale"` and `class_weight="balanced"` go by all the rows. The cells share its
        `cache_size` and are spread over its `devices`, and its `verbose` shows the progress bar.
    cell_size : int, default=4000
        The most rows that lie in a cell, unless they are all equal.
    overlap : float, default=0.25
        A cell also trains on the nearest rows of its neighbours: this many for each of its own.
    random_state : int or RandomState, default=None
        Seeds the tree. None is 0, so fits repeat.

    Attributes
    ----------
    estimators_ : list of estimators
        Each cell's model, which has only the classes of the rows that it trained on.
    classes_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    estimators_: list[Any]
    classes_: np.ndarray
    n_features_in_: int

    def __init__(
        self,
        estimator: Any,
        cell_size: int = 4000,
        *,
        overlap: float = 0.25,
        random_state: Any = None,
    ) -> None:
        self.estimator, self.cell_size = estimator, cell_size
        self.overlap, self.random_state = overlap, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X, which may be memory-mapped, of any numeric type, or sparse.

        A fit that fails or is interrupted leaves this object as it was.
        """
        self._check_arguments()
        svm, hosts = clone(self.estimator), Hosts(self.estimator.devices)
        svm.devices = hosts.local_devices[:1] or None
        draft = Draft(svm)
        data = draft.check_data(X, y, sample_weight, _ROW_CHECKS)
        if "n_features_in_" not in data.attributes:  # a matrix callable's X is left unchecked
            table = BaseEstimator()
            data = data._replace(X=validate_data(table, X, **_ROW_CHECKS))
            data.attributes.update(vars(table))
        with pool.float64_mode(pool.first_device(svm.devices)), pool.one_blas_thread:
            draft.solver.compile_ahead()
            used = np.flatnonzero(data.targets.weight)
            tree, rows = grow(data.X, used, int(self.cell_size), self.overlap, random_of(self))
        if len(rows) == 1:
            fits = [Fitted(0, *draft.fit(data.X, y, sample_weight))]
        else:
            fits = _fit_cells(draft, data, rows, hosts)
        fitted = {k: v for k, v in data.attributes.items() if k != "class_weight_"}
        self.__dict__ = {k: v for k, v in vars(self).items() if not k.endswith("_")} | fitted
        self.estimators_, self._tree = [fit.svm for fit in fits], tree
        statuses = [fit.status for fit in fits]
        for status in sorted(set(statuses) - {Status.CONVERGED}):
            cause = _NO_MARGIN if status == Status.NO_MARGIN else status.message
            message = f"In {statuses.count(status)} of {len(fits)} cells: {cause}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _check_arguments(self) -> None:
        check_parameters(self)
        if not isinstance(self.estimator, BaseClassifier | BaseRegressor):
            raise ValueError(
                "The 'estimator' parameter of LocalSVM must be jaxsvm's SVC, NuSVC, SVR or NuSVR. "
                f"Got {self.estimator!r}, a {type(self.estimator)}, instead. Put any other steps "
                "before the LocalSVM, in a Pipeline."
            )
        check_parameters(self.estimator)
        if kernels.is_precomputed(self.estimator.kernel):
            raise ValueError(
                "LocalSVM splits rows by their features, which a precomputed kernel matrix lacks. "
                "Pass the features, with the kernel as a function."
            )

    def apply(self, X: Any) -> np.ndarray:
        """Each row's cell: its place in `estimators_`."""
        X = self._check_queries(X)
        cells = np.empty(X.shape[0], int)
        for number, rows in self._tree.route(X):
            cells[rows] = number
        return cells

    def predict(self, X: Any) -> np.ndarray:
        """What each row's cell predicts."""
        return self._by_cell(X, _predictions)

    @available_if(_estimator_has("decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        """As the estimator's. A class that a cell lacks loses each of its pairs there, by 1."""
        return self._by_cell(X, self._decisions)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`. Those that a cell of n rows lacks share 1 / (n + 2)."""
        return self._by_cell(X, self._probabilities)

    @available_if(_estimator_has("predict_proba"))
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, which is always finite."""
        return np.log(self.predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """A classifier's accuracy, or a regressor's R²."""
        metric = accuracy_score if is_classifier(self) else r2_score
        return metric(y, self.predict(X), sample_weight=sample_weight)

    def _check_queries(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_ROW_CHECKS)

    def _by_cell(self, X: Any, compute: Callable[[Any, Any], np.ndarray]) -> np.ndarray:
        """`compute(svm, rows)` of each cell's queries, in the order of X."""
        X = self._check_queries(X)
        step = max(1, _PART_ELEMENTS * X.shape[0] // max(1, X.size))

        def of_part(number: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return rows, compute(self.estimators_[number], X[rows])

        jobs = [
            functools.partial(of_part, number, rows[start : start + step])
            for number, rows in self._tree.route(X)
            for start in range(0, len(rows), step)
        ]
        whole: Any = None
        for rows, values in pool.run(jobs, min(len(jobs), pool.count_threads())):
            if whole is None:
                whole = np.empty((X.shape[0], *values.shape[1:]), values.dtype)
            whole[rows] = values
        return whole

    def _places(self, svm: Any) -> np.ndarray:
        """Those of a cell's classes in `classes_`, which a model file may list in any order."""
        order = np.argsort(self.classes_)
        return order[np.searchsorted(self.classes_, svm.classes_, sorter=order)]

    def _decisions(self, svm: Any, X: Any) -> np.ndarray:
        k, places = len(self.classes_), self._places(svm)
        if len(places) == k:
            return svm.decision_function(X)
        has = np.isin(np.arange(k), places).astype(float)
        if k == 2:
            return np.full(X.shape[0], has[1] - has[0])
        values = svm.decision_function(X) if len(places) > 1 else np.empty((X.shape[0], 0))
        values = -values[:, None] if len(places) == 2 else values  # as one pair among several
        if svm.decision_function_shape == "ovo":
            first, second = (has[side] for side in class_pairs(k))
            whole = np.tile(first - second, (len(values), 1))
            whole[:, first * second > 0] = values
            return whole
        if len(places) <= 2:
            values = decisions.one_versus_rest(values, len(places))
        whole = np.zeros((len(values), k))
        whole[:, places] = values + (k - len(places))
        return whole

    def _probabilities(self, svm: Any, X: Any) -> np.ndarray:
        if not svm.probA_.size:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False. Fit again."
            )
        k, places = len(self.classes_), self._places(svm)
        unseen = (len(places) < k) / (svm.shape_fit_[0] + 2)
        whole = np.full((X.shape[0], k), unseen / max(1, k - len(places)))
        whole[:, places] = (1 - unseen) * (svm.predict_proba(X) if len(places) > 1 else 1)
        return whole

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)


def _predictions(svm: Any, X: Any) -> np.ndarray:
    is_constant = is_classifier(svm) and len(svm.classes_) == 1
    return svm.classes_.repeat(X.shape[0]) if is_constant else svm.predict(X)


def _fit_cells(draft: Draft, data: Data, rows: list[np.ndarray], hosts: Hosts) -> list[Fitted]:
    """Every cell's fit, in order. This host makes its share of them."""
    if is_classifier(draft.svm) and not np.ptp(data.targets.y[data.targets.weight > 0]):
        raise ValueError(Status.ONE_CLASS.message)
    if isinstance(random := getattr(draft.svm, "random_state", None), np.random.RandomState):
        draft.svm.random_state = random.randint(2**31)  # or the threads would race to draw from it
    share, cells = hosts.share_of(range(len(rows))), Cells(draft, data, rows)
    if not hosts.agree([zlib.crc32(part.tobytes()) for part in rows]):
        raise ValueError("The hosts split the rows differently. Give all the same data and seed.")

    def fit_share() -> list[Fitted]:
        fits = []
        with ProgressBar("LocalSVM", len(share), "cell", draft.svm.verbose) as bar:
            for fit in cells.fit(share, hosts.local_devices):
                fits.append(fit)
                bar.show(len(fits))
        return fits

    fits = sorted(hosts.pooled(fit_share), key=lambda fit: fit.number)
    for fit in fits:
        fit.svm.devices = draft.svm.devices
    return fits
