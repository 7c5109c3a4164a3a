"""What an optimiser needs to tune an SVM: free parameters, and a differentiable k-fold loss."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import GetAttrKey, Partial, keystr

from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.functions import fit_one_class
from jaxsvm._fit.model import Model
from jaxsvm._fit.multiclass import class_scores
from jaxsvm._gram import inputs
from jaxsvm._kernels.base import is_kernel
from jaxsvm._runtime.executors import namespace
from jaxsvm._runtime.float64 import is_staging
from jaxsvm._runtime.pool import usual_promotion
from jaxsvm._runtime.record import Record, is_traced
from jaxsvm._runtime.resize import resized

Loss = Callable[[Array, Array], Array]

_UPPER_LIMITS = {"C": np.inf, "epsilon": np.inf, "nu": 1.0}


def unconstrain(
    parameters: Any, frozen: str | Iterable[str] = ()
) -> tuple[dict[str, Array], Callable[[dict[str, Array]], Any]]:
    """Return a dict of free parameters, and the function that maps such a dict back.

    `parameters` is a kernel, or any pytree that holds kernels. A kernel's `positive` fields and the
    keys "C" and "epsilon" become logarithms, "nu" a logit, and other floats stay as they are. A
    value on its limit, such as a γ of 0, stays there. `frozen` names what is left out.

    >>> from jaxsvm import Polynomial
    >>> free, constrain = unconstrain({"kernel": Polynomial(), "C": 1.0}, frozen="kernel__coef0")
    >>> list(free)
    ['C', 'kernel__gamma']
    >>> constrain({name: value + 1 for name, value in free.items()})["kernel"]
    Polynomial(gamma=2.718, coef0=0, degree=3)
    """
    values, limits = named_floats(parameters), _upper_limits(parameters)
    frozen = [frozen] if isinstance(frozen, str) else list(frozen)
    for name in frozen:
        if not any(_lies_in(leaf, name) for leaf in values):
            raise ValueError(f"frozen names {name!r}, but the parameters are {list(values)}.")
    free = {}
    for name, value in values.items():
        if limits.get(name) == 0 or any(_lies_in(name, part) for part in frozen):
            continue
        if (limit := limits.get(name)) is None:
            free[name] = jnp.asarray(value, float)
            continue
        if not is_traced(value) and not np.all((value >= 0) & (value <= limit)):
            raise ValueError(f"{name} must lie between 0 and {limit:g}; got {value}.")
        free[name] = jnp.asarray(_to_free(value, limit), float)
    return free, Partial(_constrain, parameters)


def named_floats(parameters: Any) -> dict[str, Any]:
    """The float leaves by scikit-learn's kind of name, such as `kernel__left__gamma`."""
    return {
        _name(path): leaf
        for path, leaf in jax.tree.leaves_with_path(parameters)
        if type(leaf) in (int, float) or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.floating)
    }


def with_floats(parameters: Any, values: dict[str, Any]) -> Any:
    """The parameters, with those leaves replaced that `values` names."""
    return jax.tree.map_with_path(lambda path, old: values.get(_name(path), old), parameters)


def _constrain(parameters: Any, free: dict[str, Array]) -> Any:
    limits, starts = _upper_limits(parameters), named_floats(parameters)
    bounded = {k: _from_free(v, starts[k], limits[k]) for k, v in free.items() if k in limits}
    return with_floats(parameters, free | bounded)


def _to_free(value: Array, limit: float) -> Array:
    where, is_inside = namespace(value).where, (value > 0) & (value < limit)
    value = where(is_inside, value, 0.5)
    return where(is_inside, namespace(value).log(value / (1 - value / limit)), 0)


@usual_promotion()
def _from_free(free: Array, start: Array, limit: float) -> Array:
    xp = namespace(free, start)
    free = xp.asarray(free)
    value = xp.exp(free) if limit == np.inf else limit * xp.exp(-xp.logaddexp(0, -free))
    return xp.where((start > 0) & (start < limit), value, xp.asarray(start, value.dtype))


def _upper_limits(parameters: Any) -> dict[str, float]:
    """The upper limit of each parameter that has the lower limit 0; and 0 if it is not tuned."""

    def limits(tree: Any, above: tuple[Any, ...]) -> Iterator[tuple[str, float]]:
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_kernel):
            path = (*above, *path)
            if not is_kernel(node) and _name(path[-1:]) in _UPPER_LIMITS and not above:
                yield _name(path), _UPPER_LIMITS[_name(path[-1:])]
            for field in node._children if is_kernel(node) else ():
                value, here = getattr(node, field), (*path, GetAttrKey(field))
                if field in (*node.positive, *node._untuned):
                    limit = np.inf if field in node.positive else 0
                    yield from (
                        (_name(here + p), limit) for p, _ in jax.tree.leaves_with_path(value)
                    )
                else:
                    yield from limits(value, here)

    return dict(limits(parameters, ()))


def _name(path: Any) -> str:
    return keystr(path, simple=True, separator="__")


def _lies_in(name: str, part: str) -> bool:
    return f"{name}__".startswith(f"{part}__")


class Fold(Record):
    """One split: all the rows with the weights of its training part, and its held-out rows."""

    train_weight: Array
    rows: Array  # the numbers of the held-out rows, whose features and targets follow
    X: Array
    y: Array
    share: Array  # each held-out row's part in the mean over all folds
    variance: Array  # of all the targets


def cv_loss(
    fit: Callable[..., Model],
    kernel: Any,
    X: Any,
    y: Any,
    *,
    cv: int | Iterable[tuple[Any, Any]] = 5,
    loss: Loss | None = None,
    sample_weight: Any = None,
    init: Sequence[Model] | None = None,
    **settings: Any,
) -> tuple[Array, list[Model]]:
    """The mean held-out loss of `fit(kernel, X, y, **settings)`, and the state of each fold's fit.

    Pass that state as the next call's `init`, so that each fit starts from its last solution. A
    loop under `jit` or `lax.scan` takes its first state from one plain call with `init=None`.
    `cv` is a number of folds, dealt out in the order of y, or (train, test) pairs of row numbers.
    `loss(values, y)` gives one number per row from decision values. The default for a regression is
    the squared error over the variance of y, and for two classes log(1 + exp(−2 y f)). With more,
    the exponentials of the pairs that hold the row's class are summed.

    >>> import jaxsvm as js
    >>> X, y = np.arange(8.0)[:, None], np.repeat([-1, 1], 4)
    >>> objective = lambda kernel, state: cv_loss(js.fit_svc, kernel, X, y, cv=2, init=state)
    >>> (value, state), slope = jax.value_and_grad(objective, has_aux=True)(js.RBF(2.0), None)
    >>> bool(slope.gamma > 0)
    True
    """
    if fit is fit_one_class or not callable(fit) or is_kernel(fit):
        raise ValueError("fit must be a fit function that takes y, such as fit_svc or fit_svr.")
    rows, y = inputs.as_rows(X, "X"), inputs.as_floats(y, "y")
    if rows.is_sparse:
        raise ValueError("A fit on sparse rows has no derivative. Pass X.toarray().")
    X = rows.entries
    folds = make_folds(X, y, sample_weight, cv)
    if init is not None and not (isinstance(init, Sequence) and len(init) == len(folds)):
        raise ValueError(f"init must be the state that cv_loss returned for {len(folds)} folds.")
    return total_loss(functools.partial(fit, kernel, X, y, **settings), loss, folds, init)


@usual_promotion()
def make_folds(X: Any, y: Any, sample_weight: Any, cv: Any) -> list[Fold]:
    """Folds of one shape, so that they share compiled code. NumPy arrays stay on the host."""
    n = len(X)
    weight = (
        np.ones(n) if sample_weight is None else inputs.as_floats(sample_weight, "sample_weight")
    )
    if not y.shape == weight.shape == (n,):
        raise ValueError(f"y and sample_weight must have one value for each of the {n} rows of X.")
    if isinstance(cv, int | np.integer):
        if not 2 <= cv <= n:
            raise ValueError(f"cv must be from 2 to the number of rows, {n}; got {cv}.")
        if is_traced(y):
            X, weight = jnp.asarray(X), jnp.asarray(weight)
        order = (y if is_traced(y) else np.asarray(y)).argsort(stable=True)
        parts = [(order.argsort() % cv != k, order[k::cv]) for k in range(cv)]
    else:
        rows = np.arange(n)  # indexing it turns masks into row numbers
        cv = cv.split(rows, y) if hasattr(cv, "split") else cv
        parts = [(np.bincount(rows[train], minlength=n), rows[test]) for train, test in cv]
        if not (parts and all(used.any() and len(test) for used, test in parts)):
            raise ValueError("cv must give at least one split, each with training and test rows.")
    size, total = max(len(test) for _, test in parts), sum(weight[t].sum() for _, t in parts)
    share = weight / (weight.sum() + (weight.sum() == 0))  # the fit says what is wrong with that
    variance = (share * (y - (share * y).sum()) ** 2).sum()

    def fold(used: Array, test: Array) -> Fold:
        held_out = test[np.minimum(np.arange(size), len(test) - 1)]
        shares = resized(weight[test] / (total + (total == 0)), size)
        scale = variance + (variance == 0)
        return Fold(weight * used, held_out, X[held_out], y[held_out], shares, scale)  # type: ignore[arg-type]

    return [fold(*part) for part in parts]  # type: ignore[arg-type]


def total_loss(
    fit: Callable[..., Model], loss: Loss | None, folds: list[Fold], init: Sequence[Model] | None
) -> tuple[Array, list[Model]]:
    members = [(fold, init[k] if init else None) for k, fold in enumerate(folds)]
    if not is_staging():  # one by one, the fits run on the host
        losses, states = zip(*(fold_loss(fit, loss, *member) for member in members), strict=True)
        return functools.reduce(jnp.add, losses), list(states)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    shares, batch = lax.map(lambda member: fold_loss(fit, loss, *member), stacked)
    return shares.sum(), [batch[k] for k in range(len(folds))]


def fold_loss(
    fit: Callable[..., Model], loss: Loss | None, fold: Fold, init: Model | None
) -> tuple[Array, Model]:
    """One fold's part of the loss, and what of its model the next fit starts from."""
    model = fit(sample_weight=fold.train_weight, init=init)
    values = model.decision_function(fold.X)
    # One type for the settings, however they were given, so that a loop compiles once.
    settings = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(values)), model.formulation)
    state = lax.stop_gradient(model.replace(kernel=None, rows=None, formulation=settings))
    return _loss(values, fold, loss, model.formulation.is_regressor, model.n_classes), state


def loss_with_slope(
    loss: Loss | None, values: Array, fold: Fold, formulation: Formulation, n_classes: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """One fold's part of the loss, and its gradient by the decision values, on the host."""
    # A user's function is not compiled, so it may be any that `grad` takes.
    function = _default_with_slope if loss is None else jax.value_and_grad(_loss)
    fold = fold.replace(X=None, train_weight=None)
    value, slope = function(values, fold, loss, formulation.is_regressor, n_classes)
    return np.asarray(value), np.asarray(slope)


def _loss(
    values: Array, fold: Fold, loss: Loss | None, is_regressor: bool, n_classes: int | None
) -> Array:
    if loss is None:
        return _default_loss(values, fold.replace(X=None), is_regressor, n_classes)
    each = jnp.asarray(loss(values, jnp.asarray(fold.y, int if n_classes else float)))
    if each.shape != fold.y.shape:
        raise ValueError(f"loss must return one value per row, not shape {each.shape}.")
    return jnp.sum(fold.share * each)


_default_with_slope = jax.jit(jax.value_and_grad(_loss), static_argnums=(2, 3, 4))


@functools.partial(jax.jit, static_argnums=(2, 3))
@usual_promotion()
def _default_loss(values: Array, fold: Fold, is_regressor: bool, n_classes: int | None) -> Array:
    if is_regressor:
        return jnp.sum(fold.share * (values - fold.y) ** 2) / fold.variance
    own = (fold.y if n_classes else fold.y > 0).astype(int)[:, None]
    scores = jnp.take_along_axis(class_scores(values, n_classes), own, axis=1, mode="clip")
    return -jnp.sum(fold.share * scores[:, 0])
