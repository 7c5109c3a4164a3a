"""A search that follows the gradient of a cross-validation loss."""

import functools
import inspect
import itertools
import numbers
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Self

import jax
import joblib
import numpy as np
import optax
import scipy.sparse as sp
from jax import Array
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from jaxsvm._core.device import bucket, current_device
from jaxsvm._core.record import Record
from jaxsvm._estimators import kernels, layout
from jaxsvm._estimators.parameters import HasDevices, check_parameters
from jaxsvm._estimators.progress import ProgressBar
from jaxsvm._estimators.svm import SVC, SVR, NuSVC, NuSVR
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._machines.arguments import pad_rows
from jaxsvm._machines.fit import fit
from jaxsvm._machines.formulations import FORMULATIONS
from jaxsvm._machines.model import Model
from jaxsvm._selection import tuning
from jaxsvm._solvers.driver import Progress
from jaxsvm._solvers.settings import Solver
from jaxsvm._status import Status

Free = dict[str, Array]

_DEFAULT_OPTIMIZER = optax.adam(0.2)
_BYTES_PER_ENTRY = 36  # of n × n, for a fold that stores its Gram matrix and has every row free


class GradientSearchCV(MetaEstimatorMixin, HasDevices):
    """Tune an SVM's kernel, C, ε and ν by gradient on a cross-validation loss, and refit the best.

    The search starts from the estimator's own values, and moves the positive ones in log space. An
    array for `gamma` gives each feature its own.

    >>> from sklearn.datasets import load_iris
    >>> from jaxsvm import SVC
    >>> X, y = load_iris(return_X_y=True)
    >>> search = GradientSearchCV(SVC(gamma=np.full(4, 0.25)), steps=5).fit(X, y)
    >>> search.best_params_["gamma"].argmax().item()  # the width of the petals
    3

    Parameters
    ----------
    estimator : SVC, NuSVC, SVR or NuSVR
        Its `cache_size` is the memory budget of the whole search, on each device.
    cv : int, splitter or iterable of (train, test), default=None
        None is five folds, stratified for a classifier.
    steps : int, default=30
        How many points to evaluate, the start included.
    optimizer : optax optimiser, default=None
        None is `optax.adam(0.2)`.
    loss : function of (decision values, y), default=None
        One value per row, as for `cv_loss`. Two classes are −1 and +1, and more are 0, 1, 2 …
    frozen : str or list of str, default=()
        What to leave alone, such as "C", "gamma", "kernel__left" or a whole "kernel".
    n_jobs : int, default=None
        The most folds to fit at once on a CPU. None and -1 are one for each core.
    verbose : bool, default=False
        Show the progress bar at once, and also outside a terminal.
    devices : list of JAX devices, default=None
        Spread the folds over these. None is the estimator's, or JAX's default device.

    Attributes
    ----------
    history_ : dict of arrays
        Per step, the "loss" and each tuned parameter. The loss is NaN where a fit failed or did
        not converge; the next step then goes half as far from the last good one.
    best_index_, best_loss_, best_params_, best_estimator_
        The step of least loss, that loss, its parameters, and their fit to all the rows.
    n_splits_, classes_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        cv: Any = None,
        steps: int = 30,
        optimizer: Any = None,
        loss: tuning.Loss | None = None,
        frozen: str | Iterable[str] = (),
        n_jobs: int | None = None,
        verbose: bool | int = False,
        devices: layout.Devices = None,
    ) -> None:
        self.estimator, self.cv, self.steps, self.optimizer = estimator, cv, steps, optimizer
        self.loss, self.frozen, self.n_jobs = loss, frozen, n_jobs
        self.verbose, self.devices = verbose, devices

    def fit(self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Run the search. One that fails or is interrupted leaves this object as it was.

        `groups` goes to the splitter. Sample and class weights count in the fits and in the loss.
        """
        self._check_arguments()
        _check_estimator(self.estimator, sample_weight is not None)
        svm, devices = clone(self.estimator), self.devices or self.estimator.devices
        with layout.float64_on(devices):
            objective, free = self._objective(svm, X, y, groups, sample_weight)
            history = self._descend(objective, free, devices)
        if isinstance(svm.kernel, str):
            history = {name.removeprefix("kernel__"): v for name, v in history.items()}
        index = int(np.nanargmin(history["loss"]))
        best = {name: np.array(v[index]) for name, v in history.items() if name != "loss"}
        params = {name: value if value.ndim else value.item() for name, value in best.items()}
        with layout.float64_on(devices):
            refitted = clone(svm).set_params(**params).fit(X, y, sample_weight)
        fitted = {
            "best_estimator_": refitted,
            "best_params_": params,
            "best_index_": index,
            "best_loss_": float(history["loss"][index]),
            "history_": history,
            "n_splits_": len(objective.folds),
        }
        self.__dict__.update(fitted)
        return self

    def _check_arguments(self) -> None:
        check_parameters(self)
        if not (isinstance(self.steps, numbers.Integral) and self.steps > 0):
            raise ValueError(f"steps must be a positive whole number; got {self.steps!r}.")
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise ValueError(f"optimizer must be one like optax.adam(0.1); got {self.optimizer!r}.")
        if not (self.loss is None or callable(self.loss)):
            raise ValueError(f"loss must be a function of (values, y); got {self.loss!r}.")

    def _objective(
        self, svm: Any, X: Any, y: Any, groups: Any, sample_weight: Any
    ) -> tuple["_Objective", Free]:
        svm._check_params()
        if kernels.is_matrix_callable(svm.kernel, X):
            raise ValueError(
                "A function of two data sets has no parameters to tune. Write a Kernel, or pass "
                "its matrix with kernel='precomputed' to tune C alone."
            )
        data, solver = svm._check_data(X, y, sample_weight), svm._solver()
        if sp.issparse(data.X) and 8 * np.prod(data.X.shape, dtype=float) > solver.memory * 2**20:
            raise ValueError(
                "A fit on sparse rows has no derivative, and X would not fit in cache_size as an "
                "array. Raise cache_size, select features first, or use GridSearchCV."
            )
        rows = data.X.toarray() if sp.issparse(data.X) else data.X
        kernel, formulation = svm._kernel(rows, data.sample_weight), svm._formulation()
        frozen = [self.frozen] if isinstance(self.frozen, str) else list(self.frozen)
        if isinstance(svm.kernel, str):
            frozen = [f"kernel__{name}" if name in vars(kernel) else name for name in frozen]
        free, constrain = tuning.unconstrain({"kernel": kernel, **vars(formulation)}, frozen)
        if not free:
            raise ValueError("Every parameter is frozen, so there is nothing to tune.")

        splitter, every = check_cv(self.cv, y, classifier=is_classifier(svm)), np.arange(len(rows))
        splits = [(every[a], every[b]) for a, b in splitter.split(X, y, groups)]
        # Padded as the estimator pads them, so that the refit compiles nothing.
        size, is_square = bucket(len(rows)), isinstance(kernel, Precomputed)
        if is_square and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"A precomputed X must be square, not shape {rows.shape}.")
        rows, targets = pad_rows(rows, size, (0, 1) if is_square else (0,)), pad_rows(data.y, size)
        weight = pad_rows(data.weight, size, mode="constant")
        folds = tuning.make_folds(rows, targets, weight, splits)
        settings = solver, formulation.name, data.n_classes, self.loss
        return _Objective(constrain, rows, targets, folds, *settings), free

    def _descend(
        self, objective: "_Objective", free: Free, devices: layout.Devices
    ) -> dict[str, np.ndarray]:
        """The history."""
        optimizer, steps, faults = self.optimizer or _DEFAULT_OPTIMIZER, [], []
        memory, good, states = optimizer.init(free), None, None
        bar = ProgressBar(type(self).__name__, self.steps, "step", self.verbose)
        with bar, _Workers(objective, devices, self.n_jobs) as workers:
            for step in range(self.steps):
                values = tuning.named_floats(objective.constrain(free))
                steps.append({"loss": np.nan} | {name: np.asarray(values[name]) for name in free})
                try:
                    loss, slope, states = workers.evaluate(free, states)
                except ValueError as fault:
                    if good is None:
                        raise
                    faults.append(fault)
                    free = jax.tree.map(lambda a, b: (a + b) / 2, good, free)
                else:
                    steps[-1]["loss"], good = loss, free
                    free, memory = _update(optimizer, objective, free, memory, loss, slope, states)
                bar.show(step + 1, f"least loss {np.nanmin([s['loss'] for s in steps]):.4g}")
        if faults:
            message = f"{len(faults)} of {self.steps} steps were taken back. The last: {faults[-1]}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return {name: np.array([step[name] for step in steps]) for name in steps[0]}

    @property
    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return vars(self)["best_estimator_"]

    def predict(self, X: Any) -> np.ndarray:
        """The predictions of `best_estimator_`."""
        return self._best.predict(X)

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        """The decision values of `best_estimator_`."""
        return self._best.decision_function(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy or R² of `best_estimator_`."""
        return self._best.score(X, y, sample_weight=sample_weight)

    classes_ = property(lambda self: self._best.classes_)
    n_features_in_ = property(lambda self: self._best.n_features_in_)
    feature_names_in_ = property(lambda self: self._best.feature_names_in_)

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)


def _check_estimator(svm: Any, is_weighted: bool) -> None:
    """The search differentiates the plain model, so the refit must be that model."""
    base = next((kind for kind in (SVC, NuSVC, SVR, NuSVR) if isinstance(svm, kind)), None)
    if base is None:
        raise ValueError(
            f"estimator must be jaxsvm's SVC, NuSVC, SVR or NuSVR; got {svm!r}. "
            "To transform X first, put the search at the end of a Pipeline."
        )
    for name, method in inspect.getmembers_static(base, inspect.isfunction):
        is_harmless = name == "score" or name.startswith("__")
        if not is_harmless and inspect.getattr_static(type(svm), name) is not method:
            raise ValueError(
                f"{type(svm).__name__} overrides {name}, and the search cannot follow a gradient "
                f"through that. Use GridSearchCV, or tune a plain {base.__name__}."
            )
    is_routed = is_weighted and get_config()["enable_metadata_routing"]
    if is_routed and not get_routing_for_object(svm).consumes("fit", ["sample_weight"]):
        raise ValueError(
            "Metadata routing is enabled, and the estimator does not request sample_weight. Call "
            "its set_fit_request(sample_weight=True), or pass no sample_weight."
        )


class _Objective(Record):
    """The cross-validation loss as a function of the free parameters."""

    constrain: Any
    X: Any
    y: Any
    folds: list[tuning.Fold]
    solver: Solver
    formulation: str
    n_classes: int | None
    loss: Callable[..., Array] | None

    def fitter(self, free: Free, progress: Progress | None = None) -> Callable[..., Model]:
        values = self.constrain(free)
        kernel = values.pop("kernel")
        problem = FORMULATIONS[self.formulation](**values), kernel, self.X, self.y
        return functools.partial(
            fit, *problem, solver=self.solver, n_classes=self.n_classes, progress=progress
        )


@functools.partial(jax.jit, static_argnums=0)
def _update(
    optimizer: Any,
    objective: _Objective,
    free: Free,
    memory: Any,
    loss: Array,
    slope: Free,
    states: list[Model],
) -> tuple[Free, Any]:
    def loss_at(free: Free) -> Array:  # only a line search calls it
        return tuning.total_loss(objective.fitter(free), objective.loss, objective.folds, states)[0]

    change, memory = optax.with_extra_args_support(optimizer).update(
        slope, memory, free, value=loss, grad=slope, value_fn=loss_at
    )
    return optax.apply_updates(free, change), memory


class _Workers:
    """Threads that fit the folds, which leaves the caller free for Ctrl-C."""

    def __init__(self, objective: _Objective, devices: layout.Devices, n_jobs: int | None) -> None:
        # The caller's default device holds for its own thread only.
        default = jax.default_device.value
        self._devices = devices or (default and [default])
        room = objective.solver.memory * 2**20 // (_BYTES_PER_ENTRY * len(objective.y) ** 2)
        cores = joblib.effective_n_jobs(n_jobs or -1) if current_device().is_cpu else 1
        each = max(1, min(room, cores // len(devices or [None])))
        self._executors = [ThreadPoolExecutor(each, "jaxsvm") for _ in devices or [None]]
        self._objective, self._is_stopped, self._n_calls = objective, threading.Event(), 0
        self._blas_threads = 1 if each > 1 else None

    def __enter__(self) -> Self:
        # The folds fill the cores, and idle BLAS threads would spin on them.
        self._limits = threadpool_limits(self._blas_threads, "blas")
        return self

    def __exit__(self, *_: Any) -> None:
        self._is_stopped.set()
        self._limits.restore_original_limits()
        for executor in self._executors:
            executor.shutdown(wait=False, cancel_futures=True)

    def evaluate(self, free: Free, states: list[Model] | None) -> tuple[Any, Free, list[Model]]:
        """The loss, its gradient and each fold's state, all on the host."""
        free, n_devices = jax.device_get(free), len(self._executors)
        calls: Iterator[Any] = (
            self._executors[k % n_devices].submit(self._one, k, free, states[k] if states else None)
            for k in range(len(self._objective.folds))
        )
        # Cold starts and then warm ones compile. Side by side, each thread would do so for itself.
        first = list(itertools.islice(calls, n_devices if self._n_calls < 2 else 0))
        self._n_calls += 1
        results = [call.result() for call in first] + [call.result() for call in list(calls)]
        losses, slopes, states = map(list, zip(*results, strict=True))
        return sum(losses), jax.tree.map(lambda *parts: sum(parts), *slopes), states

    def _stop_if_asked(self, _: Any) -> None:
        if self._is_stopped.is_set():
            raise CancelledError

    def _one(self, k: int, free: Free, state: Model | None) -> tuple[Any, Free, Model]:
        def part(free: Free) -> tuple[Array, Model]:
            fitter = self._objective.fitter(free, self._stop_if_asked)
            return tuning.fold_loss(fitter, self._objective.loss, self._objective.folds[k], state)

        with layout.float64_on(self._devices and [self._devices[k % len(self._devices)]]):
            (loss, state), slope = jax.device_get(jax.value_and_grad(part, has_aux=True)(free))
        if not state.info.converged:
            raise ValueError(Status(int(state.info.status)).message)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves((loss, slope))):
            raise ValueError("The loss or its gradient is not finite. Check the loss function.")
        return loss, slope, state
