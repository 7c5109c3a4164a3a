"""A search that follows the gradient of a cross-validation loss."""

import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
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

from jaxsvm._fit import held_out, tuning
from jaxsvm._fit.functions import fit
from jaxsvm._fit.model import Model
from jaxsvm._fit.training import Start, Training
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.float64 import widened_on_host
from jaxsvm._runtime.pool import Devices
from jaxsvm._runtime.record import Record
from jaxsvm._sklearn import kernels
from jaxsvm._sklearn.drafts import Draft, as_array
from jaxsvm._sklearn.parameters import HasDevices, check_parameters
from jaxsvm._sklearn.progress import ProgressBar
from jaxsvm._sklearn.svm import SVC, SVR, NuSVC, NuSVR
from jaxsvm._solvers.settings import Solver

Free = dict[str, Array]

# A short memory suits a short search, and one flat vector is the least to compile.
_DEFAULT_OPTIMIZER = optax.flatten(optax.adam(0.5, b1=0.5, b2=0.9))
_LOOSER = 10  # than the estimator's tol, for the folds: they only steer the search
_LOOSEST = 0.1  # near a tol of 2, a fit ends before its first step
_FEW_ROWS = 1000  # with more, three folds steer as well as five, in half the time
_MOST_STEPS = 100
_STALL_STEPS, _STALL_GAIN = 3, 0.003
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
        None is five folds, or three above 1,000 rows; stratified for a classifier.
    steps : int, default=None
        How many points to evaluate, the start included. None goes on until the last three gain less
        of the loss than 0.3% for each step so far, and for 100 at most.
    optimizer : optax optimiser, default=None
        None is `optax.adam(0.5, b1=0.5, b2=0.9)`.
    pull : float, default=4.0
        How strongly the entries of each array, such as one γ per feature, are held to the
        proportions that they start in. It fades as the rows grow many, and 0 turns it off.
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
        steps: int | None = None,
        optimizer: Any = None,
        pull: float = 4.0,
        loss: tuning.Loss | None = None,
        frozen: str | Iterable[str] = (),
        n_jobs: int | None = None,
        verbose: bool | int = False,
        devices: Devices = None,
    ) -> None:
        self.estimator, self.cv, self.steps, self.optimizer = estimator, cv, steps, optimizer
        self.loss, self.frozen, self.n_jobs = loss, frozen, n_jobs
        self.pull, self.verbose, self.devices = pull, verbose, devices

    def fit(self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Run the search. One that fails or is interrupted leaves this object as it was.

        `groups` goes to the splitter. Sample and class weights count in the fits and in the loss.
        """
        self._check_arguments()
        _check_estimator(self.estimator, sample_weight is not None)
        svm, devices = clone(self.estimator), self.devices or self.estimator.devices
        with pool.float64_mode(pool.first_device(devices)):
            objective, free, centres = self._objective(svm, X, y, groups, sample_weight)
            history = self._descend(objective, free, devices)
        if isinstance(svm.kernel, str):
            history = {name.removeprefix("kernel__"): v for name, v in history.items()}
        index = int(np.nanargmin(history["loss"]))
        best = {name: np.array(v[index]) for name, v in history.items() if name != "loss"}
        params = {name: value if value.ndim else value.item() for name, value in best.items()}
        with pool.on_device(pool.first_device(devices)):
            refitted = clone(svm).set_params(**params).fit(X, y, sample_weight)
        if not len(refitted.support_) and np.ptp(objective.training.y) > 0:
            warnings.warn(
                "Every target lies within epsilon of one value, so the model is that constant and "
                "has no gradient to follow. Standardise y, or start from a smaller epsilon.",
                ConvergenceWarning,
                stacklevel=2,
            )
        fitted = {
            "best_estimator_": refitted,
            "best_params_": params | centres,
            "best_index_": index,
            "best_loss_": float(history["loss"][index]),
            "history_": history,
            "n_splits_": len(objective.folds),
        }
        self.__dict__.update(fitted)
        return self

    def _check_arguments(self) -> None:
        check_parameters(self)
        if not (
            self.steps is None or (isinstance(self.steps, numbers.Integral) and self.steps > 0)
        ):
            raise ValueError(f"steps must be a positive whole number or None; got {self.steps!r}.")
        if not (isinstance(self.pull, numbers.Real) and 0 <= self.pull < np.inf):
            raise ValueError(f"pull must be a finite number >= 0; got {self.pull!r}.")
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise ValueError(f"optimizer must be one like optax.adam(0.1); got {self.optimizer!r}.")
        if not (self.loss is None or callable(self.loss)):
            raise ValueError(f"loss must be a function of (values, y); got {self.loss!r}.")

    def _objective(
        self, svm: Any, X: Any, y: Any, groups: Any, sample_weight: Any
    ) -> tuple["_Objective", Free, dict[str, np.ndarray]]:
        """With the first point; and the centres that it sets in `svm`."""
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
        rows, weight = as_array(data.X), data.sample_weight
        centres = {
            name: np.quantile(rows, 0.5, axis=0, weights=weight, method="inverted_cdf")
            for name in kernels.unset_centres(draft.kernel(data))
        }
        svm.set_params(**centres)
        kernel, formulation = draft.kernel(data), draft.formulation
        frozen = [self.frozen] if isinstance(self.frozen, str) else list(self.frozen)
        if isinstance(svm.kernel, str):
            frozen = [f"kernel__{name}" if name in vars(kernel) else name for name in frozen]
        free, constrain = tuning.unconstrain({"kernel": kernel, **vars(formulation)}, frozen)
        if not free:
            raise ValueError("Every parameter is frozen, so there is nothing to tune.")

        cv = 3 if self.cv is None and len(rows) > _FEW_ROWS else self.cv
        splitter, every = check_cv(cv, y, classifier=is_classifier(svm)), np.arange(len(rows))
        splits = [(every[a], every[b]) for a, b in splitter.split(X, y, groups)]
        if kernel.is_precomputed and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"A precomputed X must be square, not shape {rows.shape}.")
        training = draft.training(kernel, data._replace(X=rows))
        for number, (train, _) in enumerate(splits if is_classifier(svm) else ()):
            if len(np.unique(training.y[train][training.weight[train] > 0])) == 1:
                raise ValueError(
                    f"The training rows of split {number} have only one class of positive weight. "
                    "Each class needs rows in at least two folds: add rows, or choose another cv."
                )
        solver = solver.replace(tol=max(solver.tol, min(solver.tol * _LOOSER, _LOOSEST)))
        folds = tuning.make_folds(rows, training.y, training.weight, splits)
        # A weight of two counts as two rows, but weights that are fractions of one do not.
        pull = self.pull / max(weight.sum(), np.count_nonzero(weight))
        objective = _Objective(constrain, free, pull, training, folds, solver, self.loss)  # type: ignore[arg-type]
        return objective, free, centres

    def _descend(
        self, objective: "_Objective", free: Free, devices: Devices
    ) -> dict[str, np.ndarray]:
        """The history."""
        optimizer, steps, faults = self.optimizer or _DEFAULT_OPTIMIZER, [], []
        starts: Any = [None] * len(objective.folds)
        memory, good, aims = jax.jit(optimizer.init)(free), None, []
        room = int(objective.solver.megabytes // _FOLD_MEGABYTES) * len(devices or [None])
        most = pool.count_threads(self.n_jobs) if current_device().is_cpu else 1
        workers = max(len(devices or [None]), min(room, most)), devices
        bar = ProgressBar(type(self).__name__, self.steps, "step", self.verbose)
        with bar:
            for step in range(self.steps or _MOST_STEPS):
                values = _values(objective.constrain, jax.device_get(free))
                steps.append({"loss": np.nan} | {name: values[name] for name in free})
                try:
                    loss, slopes, starts = objective.evaluate(values, starts, *workers)
                except ValueError as fault:
                    if good is None:
                        raise
                    faults.append(fault)
                    free = jax.tree.map(lambda a, b: (a + b) / 2, good, free)
                else:
                    steps[-1]["loss"], good = loss, free
                    found = loss, slopes, starts
                    aim, free, memory = _update(optimizer, objective, free, memory, *found)
                    aims.append(float(aim))
                bar.show(step + 1, f"least loss {np.nanmin([s['loss'] for s in steps]):.4g}")
                if self.steps is None and _has_stalled(aims):
                    break
        if faults:
            message = f"{len(faults)} of {len(steps)} steps were taken back. The last: {faults[-1]}"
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


def _has_stalled(aims: list[float]) -> bool:
    """The longer a search has run, the more its last few steps must gain."""
    earlier, share = aims[:-_STALL_STEPS], _STALL_GAIN * len(aims)
    return bool(earlier) and min(earlier) - min(aims) <= share * abs(min(earlier))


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
    start: Free
    pull: Array  # per row
    training: Training
    folds: list[tuning.Fold]
    solver: Solver
    loss: Callable[..., Array] | None

    def _at(self, values: Free) -> Training:
        own = self.training
        given = tuning.with_floats({"kernel": own.kernel, **vars(own.formulation)}, values)
        return own.replace(kernel=given.pop("kernel"), formulation=own.formulation.replace(**given))

    def evaluate(
        self, values: Free, starts: list[Start], n_threads: int, devices: Devices
    ) -> tuple[float, Free, list[Start]]:
        """The loss at the parameters' values, its slopes by them, and each fold's solution."""
        training = self._at(widened_on_host(values))
        loss, slopes, starts = held_out.loss_and_slopes(
            training, self.solver, self.folds, self.loss, list(values), starts, n_threads, devices
        )
        # Without a support vector, nothing gives the kernel's slopes their shapes.
        slopes = {name: np.broadcast_to(slopes[name], np.shape(x)) for name, x in values.items()}
        if broken := [name for name, slope in slopes.items() if not np.isfinite(slope).all()]:
            raise ValueError(
                f"The gradient by {', '.join(broken)} is not finite for the kernel "
                f"{training.kernel!r}. The usual cause is a square root or a norm at distance 0: "
                "write jnp.sqrt(jnp.where(squared > 0, squared, 1)) * (squared > 0), or use Matern."
            )
        return loss, slopes, starts

    def aim(self, loss: Array, free: Free) -> Array:
        """What the optimiser lowers: the loss, raised by a share for the arrays' uneven moves."""
        moves = [x - self.start[name] for name, x in free.items() if x.size > 1]
        # The logarithm lets go of an entry that the data keeps pushing.
        share = sum(x.size**0.5 * jnp.log1p((x - x.mean()) ** 2).sum() for x in moves)
        return loss + abs(loss) * self.pull * share

    def traced(self, starts: list[Start], free: Free) -> Array:
        """The aim as a JAX function, which a line search needs."""
        own = self._at(_values(self.constrain, free))
        problem = own.formulation, own.kernel, own.rows.entries, own.y
        fitter = functools.partial(fit, *problem, solver=self.solver, n_classes=own.n_classes)
        states = [Model.as_start(*start) for start in starts]
        return self.aim(tuning.total_loss(fitter, self.loss, self.folds, states)[0], free)


def _values(constrain: Callable[[Free], Any], free: Free) -> Free:
    values = tuning.named_floats(constrain(free))
    return {name: values[name] for name in free}


@functools.partial(jax.jit, static_argnums=0)
def _update(
    optimizer: Any,
    objective: _Objective,
    free: Free,
    memory: Any,
    loss: Array,
    slopes: Free,
    starts: list[Start],
) -> tuple[Array, Free, Any]:
    """The aim at this point, the next point and the optimiser's memory."""
    [of_loss] = jax.vjp(functools.partial(_values, objective.constrain), free)[1](slopes)
    aim, (rate, of_pull) = jax.value_and_grad(objective.aim, (0, 1))(loss, free)
    slope = {name: rate * of_loss[name] + of_pull[name] for name in free}
    aim_at = functools.partial(objective.traced, starts)
    change, memory = optax.with_extra_args_support(optimizer).update(
        slope, memory, free, value=aim, grad=slope, value_fn=aim_at
    )
    return aim, optax.apply_updates(free, change), memory
