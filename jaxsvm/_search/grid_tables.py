"""The rows that a grid search's SVMs see, after any earlier steps of a pipeline."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import validate_data

from jaxsvm._estimators import layout
from jaxsvm._estimators.base import BaseSVM, Data
from jaxsvm._estimators.kernels import count_items
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._kernels.closures import close_over
from jaxsvm._machines.arguments import gather_training, pad_rows, padded
from jaxsvm._machines.training import Trained, Training
from jaxsvm._status import Status

# Finer than a single fit's padding: a search compiles once, and pays for spare rows in every fit.
_ROW_STEP = 64


def take(values: Any, rows: np.ndarray | None) -> Any:
    return values if values is None or rows is None else _safe_indexing(values, rows)


def last_step(model: Any) -> Any:
    return model.steps[-1][1] if isinstance(model, Pipeline) else model


def has_earlier_steps(model: Any) -> bool:
    return isinstance(model, Pipeline) and len(model) > 1


class Split(NamedTuple):
    train: Any  # row numbers; None for the refit, which trains on every row
    test: np.ndarray


class Inputs(NamedTuple):
    """The arguments of the search's `fit`."""

    X: Any
    y: Any
    weight: np.ndarray | None  # for the SVM and the scorers
    params: dict[str, Any]  # for a pipeline's steps, as `step__name`

    def fit_params(self, model: Any, rows: np.ndarray | None) -> tuple[dict[str, Any], Any]:
        """On the given rows: the other parameters, and the last step's sample weights."""

        def is_per_row(value: Any) -> bool:
            is_array = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
            return is_array and count_items(value) == count_items(self.X)

        params = {k: take(v, rows) if is_per_row(v) else v for k, v in self.params.items()}
        return params, params.pop(last_name(model, "sample_weight"), take(self.weight, rows))


def last_name(model: Any, name: str) -> str:
    """What the model calls a parameter of its last step."""
    return f"{model.steps[-1][0]}__{name}" if isinstance(model, Pipeline) else name


class Fold(NamedTuple):
    """A split as one kind of estimator sees it: all the table's rows, some with no weight."""

    attributes: dict[str, Any]  # such as `classes_`
    data: Data
    weight: np.ndarray  # padded


class Table:
    """Rows that many fits share: the search's own, or one split's after the earlier steps."""

    def __init__(
        self, X: Any, y: Any, weight: Any, splits: dict[int, Split], size: int, steps: Any = ()
    ) -> None:
        """`size` is the least to pad to, and `steps` are a pipeline's fitted earlier steps."""
        self.X, self.y, self.weight, self.splits, self.steps = X, y, weight, splits, list(steps)
        self.n_rows = count_items(X)
        self.size = -(-max(size, self.n_rows) // _ROW_STEP) * _ROW_STEP
        self.named = X  # what has the feature names
        self._checked: Any = None
        self._folds: dict[tuple[Any, ...], Fold] = {}
        self._trainings: dict[tuple[Any, ...], Training] = {}

    @classmethod
    def after_steps(
        cls, model: Pipeline, inputs: Inputs, number: int, split: Split, size: int
    ) -> "Table":
        """Fit the earlier steps to the training rows, and put the test rows below those."""
        head, (train, test) = clone(model[:-1]), split
        params, weight = inputs.fit_params(model, train)
        named = head.fit_transform(take(inputs.X, train), take(inputs.y, train), **params)
        if train is None:
            return cls(named, inputs.y, weight, {number: split}, size, head.steps)
        held_out = take(inputs.X, test)
        for _, step in head.steps:  # `head.transform` would take a stateless last step as unfitted
            held_out = held_out if step in (None, "passthrough") else step.transform(held_out)
        if list(getattr(named, "columns", ())) != list(getattr(held_out, "columns", ())):
            raise ValueError("The steps give the test rows other columns than the training rows.")
        parts = named, held_out
        X = sp.vstack(parts, "csr") if sp.issparse(named) else np.concatenate(parts)
        rows, places = np.concatenate(split), np.arange(len(train) + len(test))
        splits = {number: Split(places[: len(train)], places[len(train) :])}
        table = cls(
            X, take(inputs.y, rows), inputs.fit_params(model, rows)[1], splits, size, head.steps
        )
        table.named = named
        return table

    def fold(self, svm: BaseSVM, number: int) -> Fold:
        """Only the training rows have weight, so `gamma="scale"` and "balanced" see only them."""
        class_weight = getattr(svm, "class_weight", None)
        if isinstance(class_weight, Mapping):
            class_weight = tuple(class_weight.items())
        key = type(svm), svm._is_precomputed, class_weight, number
        if key not in self._folds:
            draft, train, weight = svm._shallow_copy(), self.splits[number].train, self.weight
            if train is not None:
                counts = np.bincount(train, minlength=self.n_rows)
                weight = counts if weight is None else counts * np.asarray(weight)
            data = draft._check_data(self.X, self.y, weight)
            self._checked = data.X if self._checked is None else self._checked  # one copy for all
            self._folds[key] = Fold(
                {name: value for name, value in vars(draft).items() if name.endswith("_")},
                data._replace(X=self._checked),
                pad_rows(data.weight, self.size, mode="constant"),
            )
        return self._folds[key]

    def training(self, svm: BaseSVM, kernel: Kernel, data: Data) -> Training:
        """The padded rows and targets with this kernel. Kernels share the arrays."""
        is_precomputed, width = isinstance(kernel, Precomputed), data.X.shape[1]
        width = width if is_precomputed else layout.shared_width(kernel, self.n_rows, width)
        key = type(svm), is_precomputed, width
        if key not in self._trainings:
            X = layout.densified_if_faster(data.X, svm._solver().memory)
            X = X if sp.issparse(X) else layout.enlarged(X, self.n_rows, width)
            given = gather_training(
                svm._formulation(), kernel, X, data.y, None, None, data.n_classes
            )
            self._trainings[key] = padded(given, self.size)
        training = self._trainings[key]
        kernel = close_over(kernel, training.rows.shape[1])
        # A Python float and a NumPy float would each get a compiled program of their own.
        return training.replace(kernel=jax.tree.map(np.asarray, kernel))

    def fitted(self, model: Any, fold: Fold, kernel: Kernel, trained: Trained) -> Any:
        """A copy of the model, as its own `fit` would leave it."""
        model = clone(model)
        svm, coef, info = last_step(model), np.atleast_2d(trained.coef), trained.info
        vars(svm).update(fold.attributes)
        validate_data(svm, self.named, skip_check_array=True)  # sets the feature names
        ending = trained.intercept, info.n_iter, Status(info.status)
        svm._adopt(kernel, fold.data.X, fold.data, coef[:, : self.n_rows], *ending)
        if self.steps:
            model.steps[:-1] = self.steps
        return model
