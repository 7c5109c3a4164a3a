"""Decision values and labels from a model's arrays, on the host or traced."""

from collections.abc import Callable

import jax
import numpy as np

from jaxsvm._fit import multiclass
from jaxsvm._gram.expansion import Expansion
from jaxsvm._gram.tiles import slice_rows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Rows
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import default_megabytes, own_share
from jaxsvm._runtime.executors import Array, Scalar, namespace
from jaxsvm._runtime.shards import UNSHARDED, Shards

_MOST_QUERIES, _MOST_ELEMENTS = 16384, 2**23  # in one part of the queries
_THREADED_ENTRIES, _FEW_QUERIES, _FEW_SUMS = 2**22, 32, 2**17


class Predictor:
    """Values are (queries,), or (queries, pairs) if there are `n_classes`.

    Models that differ only in `coef` and `intercept` may be stacked, to share the kernel's values.
    They then take the second axis of the values.
    """

    def __init__(
        self,
        kernel: Kernel,
        rows: Rows,
        coef: Array,
        intercept: Scalar,
        row_classes: Array | None = None,
        n_classes: int | None = None,
        shards: Shards = UNSHARDED,
    ) -> None:
        self._intercept, self._n_classes, self._shards = intercept, n_classes, shards
        self._n_models = len(coef) if coef.ndim > (2 if n_classes else 1) else 0
        is_support = abs(coef) > 0
        if coef.ndim > 1:
            coef = coef.reshape(-1, coef.shape[-1])
            is_support = is_support.reshape(coef.shape).any(axis=0)
            row_classes = np.zeros(len(rows), np.int32) if row_classes is None else row_classes
        self._expansion = Expansion(kernel, rows, coef.T, is_support, row_classes, n_classes or 1)

    def _joined(self, sums: Array) -> Array:
        if self._n_models and self._n_classes:
            sums = sums.reshape(self._n_classes, self._n_models, -1, sums.shape[-1]).swapaxes(1, 2)
        elif self._n_models:
            return sums[0].T
        return multiclass.pair_values(sums).T if self._n_classes else sums

    def values(self, queries: Rows) -> Array:
        queries = self._expansion.rows.in_own_form(queries)
        return self._shards.sum(self._joined(self._expansion(queries))) + self._intercept

    def values_for_labels(self, queries: Rows) -> Array:
        """Values that give the right labels, but are not right to the last digit.

        Many queries are done in float32, and again in float64 if the error could change the label.
        """
        queries = self._expansion.rows.in_own_form(queries)
        rough = None if self._shards.axes or self._n_models else self._expansion.roughly(queries)
        if rough is None:
            return self.values(queries)
        (sums, of_queries, of_sums), xp = rough, namespace(rough[0])
        values = self._joined(sums) + self._intercept
        if k := self._n_classes:
            error = multiclass.pair_values(of_sums)[:, None] * of_queries
            surely, possibly = error < values.T, -error <= values.T
            fewest, most = (
                multiclass.wins(surely, possibly, k),
                multiclass.wins(possibly, surely, k),
            )
            is_sure = (most >= fewest.max(axis=0)).sum(axis=0) == 1
            is_sure &= xp.isfinite(values.sum(axis=1) + of_queries)
        else:
            is_sure = (abs(values) > of_sums * of_queries) & xp.isfinite(values)
        if xp is np:
            if len(doubtful := np.flatnonzero(~is_sure)):
                values[doubtful] = self.values(queries.take(doubtful))
            return values
        exact = self._joined(self._expansion.at(queries, ~is_sure)) + self._intercept
        return xp.where(is_sure, values.T, exact.T).T

    def in_parts[T](
        self, function: Callable[[Rows], T], queries: Rows, megabytes: float | None = None
    ) -> T:
        """Join a function of a few queries at a time, within a budget. This is for the host."""
        n, k = len(queries), self._n_classes or 1
        n_sums = k * k * max(1, self._n_models)
        if n <= _FEW_QUERIES and n * n_sums <= _FEW_SUMS:
            return function(queries)
        megabytes = own_share(megabytes or default_megabytes())
        # Votes and sparse products are NumPy's work. Other kernel sums use every core as it is.
        is_threaded = (k > 1 or self._expansion.rows.is_sparse) and n * len(
            self._expansion.rows
        ) > _THREADED_ENTRIES
        n_threads = pool.count_threads() if is_threaded else 1
        # Queries take the form of the support vectors, of which some columns or all are dense.
        own = self._expansion.rows
        width = own.entries.shape[-1] * (own.entries.ndim - 1) if own.is_sparse else own.shape[1]
        per_query = 4 * n_sums + 3 * max(width, 0 if queries.is_sparse else queries.shape[1])
        most = max(_MOST_ELEMENTS, 520 * 3 * width)  # a matrix product of few rows is slow
        room = min(most, megabytes * 2**17 / n_threads) // per_query
        size = int(np.clip(room, 1, 1024 if is_threaded else _MOST_QUERIES))
        size = size if size < 512 else size // 512 * 512
        parts = [slice_rows(queries, start, size) for start in range(0, n, size)]
        results = pool.map_in_order(function, parts, n_threads)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)


def labels_of(values: Array, n_classes: int | None) -> Array:
    """−1 or +1; or the class with the most votes, the first among equals. NaN gives NaN or −1."""
    xp = namespace(values)
    if not n_classes:
        return xp.where(xp.isnan(values), np.nan, xp.where(values > 0, 1.0, -1.0))
    winner = xp.argmax(multiclass.count_votes(values, n_classes), axis=-1)
    return xp.where(xp.isnan(values).any(axis=-1), -1, winner)
