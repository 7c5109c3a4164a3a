"""Decision values from the support vectors alone, through a few compiled shapes."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp

from jaxsvm._core.device import current_device, default_memory
from jaxsvm._core.stages import stage
from jaxsvm._estimators import layout
from jaxsvm._gram import inputs
from jaxsvm._gram.expansion import Support
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._kernels.closures import close_over
from jaxsvm._machines.arguments import pad_rows
from jaxsvm._machines.model import Model
from jaxsvm._machines.tasks import Info
from jaxsvm._status import Status

_FEWEST_SUPPORT_ROWS, _SPARE_ELEMENTS = 4096, 2**22
_HEIGHTS = (1, 16, 128, 1024, 4096, 16384, 65536)
_TALL = 1024  # from here on, a call's last chunks may be lower than its first
_CHUNK_ELEMENTS = 2**24


class Predictor:
    """A fitted estimator's arrays on the device. Build and use it inside `float64_on(devices)`."""

    def __init__(
        self,
        kernel: Kernel,
        support_vectors: Any,
        dual_coef: np.ndarray,
        intercept: np.ndarray,
        n_support: np.ndarray,
        n_train: int,
        devices: layout.Devices,
    ) -> None:
        """For a precomputed kernel, queries have one column per support vector."""
        rows: Any = layout.densified_if_faster(support_vectors, default_memory())
        self.is_sparse, count = sp.issparse(rows), dual_coef.shape[1]
        size = _support_size(count, n_train, 0 if self.is_sparse else rows.shape[1])
        if isinstance(kernel, Precomputed):
            rows, self.width = np.arange(size), size
        elif self.is_sparse:
            rows, self.width = _sparse_rows(rows, size), rows.shape[1]
        else:
            self.width = layout.shared_width(kernel, size, rows.shape[1])
            rows = layout.enlarged(rows, size, self.width)

        coef = layout.enlarged(dual_coef, len(dual_coef), size)
        n_classes = len(n_support) if len(n_support) > 2 else None
        if n_classes is None:
            coef, intercept, n_support = coef[0], intercept[0], np.array([count])
        support = Support(np.arange(size, dtype=np.int32), n_support.astype(np.int32))
        kernel, info = close_over(kernel, self.width), Info(np.int32(0), None, None, None)
        formulation: Any = None  # the formulations differ only in training, so they share code here
        model = Model(
            kernel, formulation, rows, coef, intercept, support, info, self.width, n_classes
        )
        self.devices = devices if layout.is_shared(devices) and not self.is_sparse else None
        self.model = layout.replicated(model, devices) if self.devices else jax.device_put(model)

        tallest = current_device().tile_rows * 4
        if not self.is_sparse:
            tallest = min(tallest, max(1, _CHUNK_ELEMENTS // self.width))
        self.heights = [height for height in _HEIGHTS if height <= tallest]

    def values(self, X: Any, only_signs: bool) -> Iterator[np.ndarray]:
        """The decision values of checked rows, a chunk at a time.

        With `only_signs`, a two-class model may return ±1, which is faster for many rows.
        """
        n, n_devices = X.shape[0], len(self.devices or [None])
        start, lowest = 0, min(self._height(n / n_devices), _TALL)
        as_labels = only_signs and lowest == _TALL and not self.model.n_classes
        while start < n:
            height = n_devices * max(lowest, self._height((n - start) / n_devices))
            yield self._evaluate(X[start : start + height], height, as_labels)
            start += height

    def _height(self, n_rows: float) -> int:
        # Up to three chunks of one height cost less than one of the next.
        return next(
            (h for h in self.heights if n_rows <= (3 * h if h > 1 else 1)), self.heights[-1]
        )

    def _evaluate(self, X: Any, height: int, as_labels: bool) -> np.ndarray:
        if self.is_sparse:
            queries: Any = _sparse_rows(sp.csr_array(X), height)
        else:
            queries = layout.enlarged(X.toarray() if sp.issparse(X) else X, height, self.width)
        if self.devices:
            results = self.model.evaluate(layout.split_rows(queries, self.devices), as_labels)
            values, status = layout.replicated(results, self.devices)
        else:
            values, status = _evaluate_now(self.model, queries, as_labels)
        if status := np.asarray(status).item():
            raise ValueError(inputs.describe_fault(Status(status), queries, "X"))
        return np.asarray(values)[: X.shape[0]]


_evaluate_now = stage(Model.evaluate, static_argnums=2)


def _support_size(count: int, n_train: int, width: int) -> int:
    """One of few sizes to pad the support to. Spare rows are skipped, so they cost only memory."""
    fewest = min(_FEWEST_SUPPORT_ROWS, _SPARE_ELEMENTS // max(width, 1))
    size = 2 ** (max(count, fewest, 1) - 1).bit_length()
    return min(size, layout.shared_height(max(n_train, count), width))


def _sparse_rows(matrix: Any, size: int) -> SparseRows:
    """`size` rows, of which the spare ones are empty, with room for a power of 8 of chunks."""
    rows = pad_rows(SparseRows.from_scipy(matrix), size, mode="constant")
    shape = 8 ** -(-(len(rows.values) - 1).bit_length() // 3), rows.values.shape[1]
    return rows.replace(
        columns=layout.enlarged(rows.columns, *shape), values=layout.enlarged(rows.values, *shape)
    )


class PredictorCache:
    """Holds a predictor while what it was built from stays. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._entry: tuple[Any, Any, Predictor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PredictorCache, ()

    def get(
        self, sources: Callable[[], tuple[list[Any], Any]], build: Callable[[], Predictor]
    ) -> Predictor:
        """Rebuild unless `sources` gives the very same objects as before, and an equal value."""
        objects, value = sources()
        if (entry := self._entry) and entry[1] == value and _are_same(entry[0], objects):
            return entry[2]
        predictor = build()  # which may replace some of the sources
        self._entry = *sources(), predictor
        return predictor


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
