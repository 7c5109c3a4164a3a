"""An estimator's decision values, from its support vectors alone."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsvm._fit import faults
from jaxsvm._fit.prediction import Predictor
from jaxsvm._gram import inputs
from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.precomputed import PrecomputedRows
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.closures import close_over
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.status import Status
from jaxsvm._runtime.float64 import widened_on_host

_DENSE_MEGABYTES = 1000  # the budget for making sparse support vectors dense


class FittedArrays:
    """A fitted estimator's arrays, ready to predict. Build and use it in `float64_mode`."""

    def __init__(
        self,
        kernel: Kernel,
        vectors: Any,
        dual_coef: np.ndarray,
        intercept: np.ndarray,
        n_support: np.ndarray,
        n_train: int,
    ) -> None:
        """For a precomputed kernel, `vectors` are the support's columns among the `n_train`."""
        if kernel.is_precomputed:
            rows: Rows = PrecomputedRows(None, vectors, n_train)  # type: ignore[arg-type]
        elif isinstance(vectors, np.ndarray):
            rows = DenseRows(vectors)
        else:
            rows = SparseRows.from_scipy(vectors)
        self._kernel, k = widened_on_host(close_over(kernel, rows.shape[1])), len(n_support)
        rows = inputs.in_fastest_form(self._kernel, rows, _DENSE_MEGABYTES)
        if k > 2:
            arrays: Any = dual_coef, intercept.copy(), np.repeat(np.arange(k), n_support), k
        else:
            arrays = dual_coef[0], intercept[0]
        self._predictor = Predictor(self._kernel, rows, *arrays)

    def evaluate(
        self,
        X: Any,
        finish: Callable[[np.ndarray], np.ndarray],
        only_signs: bool,
        megabytes: float | None,
    ) -> np.ndarray:
        """`finish` of the decision values of checked rows, a part at a time."""
        predictor, queries = (
            self._predictor,
            inputs.as_rows(X, "X", None, self._kernel.is_precomputed),
        )
        if faults.needs_non_negative_features(self._kernel) and (
            fault := faults.of_rows(self._kernel, queries)
        ):
            raise ValueError(faults.describe_rows(Status(fault), self._kernel, queries, "X"))

        def results(part: Rows) -> np.ndarray:
            values = predictor.values_for_labels(part) if only_signs else predictor.values(part)
            if not np.isfinite(values).all():
                raise ValueError(faults.describe_rows(Status.OVERFLOW, self._kernel, queries, "X"))
            return finish(values)

        return predictor.in_parts(results, queries, megabytes)


class PredictorCache:
    """Holds a predictor while what it was built from stays. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._entry: tuple[Any, Any, FittedArrays] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PredictorCache, ()

    def get(
        self, sources: Callable[[], tuple[list[Any], Any]], build: Callable[[], FittedArrays]
    ) -> FittedArrays:
        """Rebuild unless `sources` gives the very same objects as before, and an equal value."""
        objects, value = sources()
        if (entry := self._entry) and entry[1] == value and _are_same(entry[0], objects):
            return entry[2]
        predictor = build()  # which may replace some of the sources
        self._entry = *sources(), predictor
        return predictor


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
