"""The rows that a grid search's SVMs see, after any earlier steps of a pipeline."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from jaxsvm._fit.training import Training
from jaxsvm._kernels.base import Kernel
from jaxsvm._sklearn.drafts import Data, Draft
from jaxsvm._sklearn.kernels import count_items


def take(values: Any, rows: np.ndarray | None) -> Any:
    return values if values is None or rows is None else _safe_indexing(values, rows)


def last_step(model: Any) -> Any:
    return model.steps[-1][1] if isinstance(model, Pipeline) else model


def has_earlier_steps(model: Any) -> bool:
    return isinstance(model, Pipeline) and len(model) > 1


class Split(NamedTuple):
    train: np.ndarray  # row numbers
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


class Table:
    """Rows that many fits share: the search's own, or one split's after the earlier steps."""

    def __init__(
        self, X: Any, y: Any, weight: Any, splits: dict[int, Split], scored: dict[int, np.ndarray]
    ) -> None:
        """`scored` lists each split's test rows, and then its training rows if those are scored."""
        self.X, self.y, self.weight, self.splits, self.scored = X, y, weight, splits, scored
        self._checked: Any = None
        self._folds: dict[tuple[Any, ...], Data] = {}
        self._rows: dict[bool, Any] = {}

    @classmethod
    def of(cls, model: Any, inputs: Inputs, splits: list[Split], with_train: bool) -> "Table":
        scored = {
            k: np.concatenate([s.test, s.train]) if with_train else s.test
            for k, s in enumerate(splits)
        }
        return cls(
            inputs.X, inputs.y, inputs.fit_params(model, None)[1], dict(enumerate(splits)), scored
        )

    @classmethod
    def after_steps(
        cls, model: Pipeline, inputs: Inputs, number: int, split: Split, with_train: bool
    ) -> "Table":
        """Fit the earlier steps to the training rows, and put the scored rows below those."""
        head, (train, test) = clone(model[:-1]), split
        params = inputs.fit_params(model, train)[0]
        parts = [head.fit_transform(take(inputs.X, train), take(inputs.y, train), **params)]
        # A step may transform its own training rows in another way while it is fitted to them.
        scored = [test, train] if with_train else [test]
        for rows in scored:
            X = take(inputs.X, rows)
            for _, step in head.steps:  # `head.transform` would take a stateless step as unfitted
                X = X if step in (None, "passthrough") else step.transform(X)
            if list(getattr(parts[0], "columns", ())) != list(getattr(X, "columns", ())):
                raise ValueError(
                    "The steps give the test rows other columns than the training rows."
                )
            parts.append(X)
        X = sp.vstack(parts, "csr") if sp.issparse(parts[0]) else np.concatenate(parts)
        rows = np.concatenate([train, *scored])
        own_train, rest = np.split(np.arange(len(rows)), [len(train)])
        weight = inputs.fit_params(model, rows)[1]
        return cls(
            X,
            take(inputs.y, rows),
            weight,
            {number: Split(own_train, rest[: len(test)])},
            {number: rest},
        )

    def fold(self, draft: Draft, number: int) -> Data:
        """Only the training rows have weight, so `gamma="scale"` and "balanced" see only them."""
        class_weight = getattr(draft.svm, "class_weight", None)
        if isinstance(class_weight, Mapping):
            class_weight = tuple(class_weight.items())
        key = type(draft.svm), draft.is_precomputed, class_weight, number
        if key not in self._folds:
            weight = np.bincount(self.splits[number].train, minlength=count_items(self.X))
            weight = weight if self.weight is None else weight * np.asarray(self.weight)
            data = draft.check_data(self.X, self.y, weight)
            self._checked = data.X if self._checked is None else self._checked  # one copy for all
            self._folds[key] = data._replace(X=self._checked)
        return self._folds[key]

    def training(self, draft: Draft, kernel: Kernel, data: Data) -> Training:
        """That of every row, with this kernel. Kernels share the rows."""
        training = draft.training(kernel, data, self._rows.get(draft.is_precomputed))
        self._rows[draft.is_precomputed] = training.rows
        return training.replace(weight=np.ones(len(training.y)))
