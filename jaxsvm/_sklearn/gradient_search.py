"""A search that follows the gradient of a cross-validation loss."""

import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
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

from jaxsvm._fit import tuning
from jaxsvm._fit.formulations import FORMULATIONS
from jaxsvm._fit.functions import fit
from jaxsvm._fit.model import Model
from jaxsvm._qp.status import Status
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.pool import Devices
from jaxsvm._runtime.record import Record
from jaxsvm._sklearn import kernels
from jaxsvm._sklearn.drafts import Draft, as_array
from jaxsvm._sklearn.parameters import HasDevices, check_parameters
from jaxsvm._sklearn.progress import ProgressBar
from jaxsvm._sklearn.svm import SVC, SVR, NuSVC, NuSVR
from jaxsvm._solvers.settings import Solver

Free = dict[str, Array]

_DEFAULT_OPTIMIZER = optax.adam(0.2)
_FOLD_MEGABYTES = 100  # of the budget, for each fold that runs at a time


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
        devices: Devices = None,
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
        with pool.float64_mode(pool.first_device(devices)):
            objective, free = self._objective(svm, X, y, groups, sample_weight)
            history = self._descend(objective, free, devices)
        if isinstance(svm.kernel, str):
            history = {name.removeprefix("kernel__"): v for name, v in history.items()}
        index = int(np.nanargmin(history["loss"]))
        best = {name: np.array(v[index]) for name, v in history.items() if name != "loss"}
        params = {name: value if value.ndim else value.item() for name, value in best.items()}
        with pool.on_device(pool.first_device(devices)):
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
        draft = Draft(svm)
        if kernels.is_matrix_callable(svm.kernel, X):
            raise ValueError(
                "A function of two data sets has no parameters to tune. Write a Kernel, or pass "
                "its matrix with kernel='precomputed' to tune C alone."
            )
        data, solver = draft.check_data(X, y, sample_weight), draft.solver
        if (
            sp.issparse(data.X)
            and 8 * np.prod(data.X.shape, dtype=float) > solver.megabytes * 2**20
        ):
            raise ValueError(
                "A fit on sparse rows has no derivative, and X would not fit in cache_size as an "
                "array. Raise cache_size, select features first, or use GridSearchCV."
            )
        rows, kernel, formulation = as_array(data.X), draft.kernel(data), draft.formulation
        frozen = [self.frozen] if isinstance(self.frozen, str) else list(self.frozen)
        if isinstance(svm.kernel, str):
            frozen = [f"kernel__{name}" if name in vars(kernel) else name for name in frozen]
        free, constrain = tuning.unconstrain({"kernel": kernel, **vars(formulation)}, frozen)
        if not free:
            raise ValueError("Every parameter is frozen, so there is nothing to tune.")

        splitter, every = check_cv(self.cv, y, classifier=is_classifier(svm)), np.arange(len(rows))
        splits = [(every[a], every[b]) for a, b in splitter.split(X, y, groups)]
        if kernel.is_precomputed and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"A precomputed X must be square, not shape {rows.shape}.")
        targets, weight, n_classes = data.targets
        folds = tuning.make_folds(rows, targets, weight, splits)
        return _Objective(
            constrain,  # type: ignore[arg-type]
            rows,
            targets,
            folds,
            solver,
            formulation.name,
            n_classes,
            self.loss,
        ), free

    def _descend(
        self, objective: "_Objective", free: Free, devices: Devices
    ) -> dict[str, np.ndarray]:
        """The history."""
        optimizer, steps, faults = self.optimizer or _DEFAULT_OPTIMIZER, [], []
        memory, good, states = optimizer.init(free), None, None
        bar = ProgressBar(type(self).__name__, self.steps, "step", self.verbose)
        with bar:
            for step in range(self.steps):
                values = tuning.named_floats(objective.constrain(free))
                steps.append({"loss": np.nan} | {name: np.asarray(values[name]) for name in free})
                try:
                    loss, slope, states = _evaluate(objective, free, states, devices, self.n_jobs)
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

    @available_if(lambda self: hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities of `best_estimator_`."""
        return self._best.predict_proba(X)

    @available_if(lambda self: hasattr(self.estimator, "predict_log_proba"))
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Their logarithms."""
        return self._best.predict_log_proba(X)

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

    constrain: jax.tree_util.Partial
    X: np.ndarray
    y: np.ndarray
    folds: list[tuning.Fold]
    solver: Solver
    formulation: str
    n_classes: int | None
    loss: Callable[..., Array] | None

    def fitter(self, free: Free) -> Callable[..., Model]:
        values = self.constrain(free)
        kernel = values.pop("kernel")
        problem = FORMULATIONS[self.formulation](**values), kernel, self.X, self.y
        return functools.partial(fit, *problem, solver=self.solver, n_classes=self.n_classes)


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


def _evaluate(
    objective: _Objective,
    free: Free,
    states: list[Model] | None,
    devices: Devices,
    n_jobs: int | None,
) -> tuple[Any, Free, list[Model]]:
    """The loss, its gradient and each fold's state, all on the host. The folds share the cores."""
    free, n_devices = jax.device_get(free), len(devices or [None])
    room = int(objective.solver.megabytes // _FOLD_MEGABYTES) * n_devices
    n_threads = max(
        n_devices, min(room, pool.count_threads(n_jobs) if current_device().is_cpu else 1)
    )

    def of_fold(k: int) -> tuple[Any, Free, Model]:
        def part(free: Free) -> tuple[Array, Model]:
            state = states[k] if states else None
            return tuning.fold_loss(
                objective.fitter(free), objective.loss, objective.folds[k], state
            )

        with pool.on_device(devices and devices[k % n_devices]):
            (loss, state), slope = jax.device_get(jax.value_and_grad(part, has_aux=True)(free))
        if not state.info.converged:
            raise ValueError(Status(int(state.info.status)).message)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves((loss, slope))):
            raise ValueError("The loss or its gradient is not finite. Check the loss function.")
        return loss, slope, state

    results = pool.map_in_order(of_fold, range(len(objective.folds)), n_threads)
    losses, slopes, states = map(list, zip(*results, strict=True))
    return sum(losses), jax.tree.map(lambda *parts: sum(parts), *slopes), states
