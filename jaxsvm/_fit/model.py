"""The fitted model."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm._fit import faults, multiclass
from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.prediction import Predictor, labels_of
from jaxsvm._fit.shared_rows import SharedRows, lined_up, unwrapped
from jaxsvm._fit.training import Info
from jaxsvm._gram import forms, inputs
from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.precomputed import PrecomputedRows
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.status import NO_FAULT, Status
from jaxsvm._runtime.device import bucket, current_device, default_megabytes
from jaxsvm._runtime.executors import Array, Scalar, choose, namespace
from jaxsvm._runtime.float64 import Pair, in_float64, is_staging, rounded
from jaxsvm._runtime.members import count_lanes
from jaxsvm._runtime.record import Record, describe, is_traced, may_be_differentiated
from jaxsvm._runtime.resize import resized
from jaxsvm._runtime.shards import RowSharding

_EXPORTED_ROWS = 128


class Model(Record):
    """A fitted SVM, f(z) = Σᵢ coef[i]·K(X[i], z) + intercept, as a pytree.

    A model that comes out of `jax.vmap` is a batch: its results have the batch axes first, and
    `models[i]` is one member. With several classes, `coef` is (classes − 1, n), and `intercept` and
    the decision values have one entry per pair of classes, as in LIBSVM.

    >>> import jaxsvm as js
    >>> model = js.fit_svc(js.Linear(), [[0.0], [2.0]], [-1, 1])
    >>> model.decision_function([[3.0]]).tolist(), model.alpha.tolist()
    ([2.0], [0.5, 0.5])
    """

    kernel: Kernel
    formulation: Formulation
    rows: Array | Pair | SparseRows | SharedRows | None  # None if the kernel is precomputed
    exact_coef: Array | Pair  # float64, or a `Pair` while JAX's 64-bit flag is off
    exact_intercept: Array | Pair
    row_classes: Array | None  # each training row's class, if the model is one-versus-one
    info: Info
    n_features: int
    n_classes: int | None = None  # None unless the model is one-versus-one

    @classmethod
    def as_start(cls, formulation: Formulation, coef: Any) -> "Model":
        """All that `init` needs of a model."""
        return cls(None, formulation, None, coef, None, None, None, 0)  # type: ignore[arg-type]

    @property
    def coef(self) -> Array:
        """One per training row; y·α for a classifier."""
        return rounded(self.exact_coef)

    @property
    def intercept(self) -> Array:
        return rounded(self.exact_intercept)

    @property
    def alpha(self) -> Array:
        """The multipliers, |coef|."""
        return jnp.abs(self.coef)

    @property
    def support(self) -> Array:
        """A mask of the support vectors."""
        return (self.alpha > 0).any(axis=-2) if self.n_classes else self.alpha > 0

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.info.status)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This is one model, not a batch of them.")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, member: Any) -> "Model":
        if not is_traced(member):  # JAX clamps an index that is out of range, where NumPy raises
            np.empty(self.batch_shape, bool)[member]
        index, rank = member if isinstance(member, tuple) else (member,), len(self.batch_shape)

        def select(x: Any) -> Any:
            if isinstance(x, SharedRows):
                return x.of_members(self.batch_shape, member)
            return x[(*index, *[slice(None)] * (x.ndim - rank))]

        return jax.tree.map(select, self._lined_up(), is_leaf=lambda x: isinstance(x, SharedRows))

    def _lined_up(self) -> "Model":
        return self.replace(rows=lined_up(self.rows, self.batch_shape))

    def decision_function(self, Z: Any) -> Array:
        """f(z) for each row of Z."""
        return self._evaluate(Z, False)

    def predict(self, Z: Any) -> Array:
        """−1 or +1; the class with the most votes, the first among equals; or the regression."""
        return self._evaluate(Z, True)

    def class_scores(self, Z: Any) -> Array:
        """One differentiable score per class for each row of Z, as a cross-entropy loss takes them.

        A class's score is −log(1 + Σ exp(−2m)), over its margins m against each other class. Two
        classes are in the order −1, +1.
        """
        if not self.formulation.is_classifier:
            raise ValueError(f"class_scores needs a classifier, not a {self.formulation.name} fit.")
        return multiclass.class_scores(self.decision_function(Z), self.n_classes)

    def _evaluate(self, Z: Any, as_labels: bool) -> Array:
        if isinstance(Z, jax.Array) and Z.ndim == 2 and jax.export.is_symbolic_dim(Z.shape[0]):
            return self._evaluate_any_number(Z, as_labels)
        queries = inputs.as_rows(Z, "Z", self.n_features, self.kernel.is_precomputed)
        values, status = self.evaluate(queries, as_labels)
        worst: Scalar
        if not is_traced(status) and (worst := np.max(np.asarray(status))):
            raise ValueError(faults.describe_rows(Status(worst), self.kernel, queries, "Z"))
        return values

    def _evaluate_any_number(self, Z: Array, as_labels: bool) -> Array:
        """For `jax.export` with a symbolic number of rows: a loop over tiles of one size."""
        n, axis = Z.shape[0], len(self.batch_shape)
        places = jnp.arange(-(-n // _EXPORTED_ROWS) * _EXPORTED_ROWS).reshape(-1, _EXPORTED_ROWS)
        tiles = jnp.take(Z, places, axis=0, mode="clip")
        values = lax.map(lambda tile: self._evaluate(tile, as_labels).swapaxes(0, axis), tiles)
        return lax.collapse(values, 0, 2)[jnp.arange(n)].swapaxes(0, axis)

    def evaluate(self, queries: Rows, as_labels: bool) -> tuple[Array, Array]:
        """Decision values or predictions for checked rows, and the status of those rows."""
        if not self.batch_shape:
            return self._evaluate_rows(queries, as_labels)
        batch = self._lined_up()
        if (sets := batch._alike_members(queries)) is None:
            return jax.vmap(lambda model: model.evaluate(queries, as_labels))(batch)
        parts = [model._evaluate_rows(queries, as_labels) for _, model in sets]
        values = np.concatenate([np.asarray(values).swapaxes(0, 1) for values, _ in parts])
        values = values[np.argsort(np.concatenate([numbers for numbers, _ in sets]))]
        status = np.max([status for _, status in parts])
        return jax.device_put((values.reshape(*self.batch_shape, *values.shape[1:]), status))

    def _alike_members(self, queries: Rows) -> list[tuple[list[int], "Model"]] | None:
        """The sets of members that can share kernel values, each as one model with stacked `coef`.

        None if no two can, or if that cannot be seen.
        """
        rank, size = len(self.batch_shape), math.prod(self.batch_shape)
        if is_traced((self, queries)) or is_staging():
            return None
        if any(math.prod(x.shape[:rank]) > 1 for x in jax.tree.leaves(self.rows)):
            return None
        if any(len(getattr(x, "devices", set)()) > 1 for x in jax.tree.leaves((self, queries))):
            return None
        flat = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[rank:]), self)
        sets = collections.defaultdict(list)
        for k in range(size):
            own = jax.tree.leaves((flat.kernel, flat.row_classes))
            sets[b"".join(x[k].tobytes() for x in own)].append(k)

        def stacked(numbers: list[int]) -> Model:
            def select(tree: Any, index: Any) -> Any:
                return jax.tree.map(lambda x: x[index], tree)

            return select(flat.replace(rows=None), numbers[0]).replace(
                rows=select(flat.rows, 0),
                exact_coef=select(flat.exact_coef, numbers),
                exact_intercept=select(flat.exact_intercept, numbers),
            )

        return [(each, stacked(each)) for each in sets.values()] if len(sets) < size else None

    def _evaluate_rows(self, queries: Rows, as_labels: bool) -> tuple[Array, Array]:
        sharding = RowSharding.of(self.exact_coef, -1), RowSharding.of(queries, 0)
        n, n_queries, is_sharded = self.coef.shape[-1], len(queries), any(s.axes for s in sharding)
        if self.kernel.is_precomputed:
            rows: Rows = PrecomputedRows(None, np.arange(n, dtype=np.int32), n)  # type: ignore[arg-type]
        else:
            stored = unwrapped(self.rows)
            rows = stored if isinstance(stored, SparseRows) else DenseRows(stored)
        coef, classes, on_host = self.exact_coef, self.row_classes, current_device().is_cpu
        is_compiled = may_be_differentiated((self, queries)) or not on_host
        if is_padded := is_compiled and not is_sharded and not is_staging():
            size = bucket(n)
            rows, queries = rows.padded(size, size), queries.padded(bucket(n_queries), size)
            coef, classes = resized((coef, classes), size, axis=-1)
        size_of_member = forms.bytes_of_block(n_queries, rounded(rows))
        size_of_member += 32 * n_queries * (self.n_classes or 1) ** 2
        results, status = in_float64(
            _evaluate,
            (self.kernel, rows, coef, self.exact_intercept, classes),
            queries,
            np.int32(n_queries) if is_padded else None,
            on_host=on_host and not is_sharded,
            n_lanes=count_lanes(default_megabytes(), size_of_member),
            n_classes=self.n_classes,
            as_labels=as_labels and not self.formulation.is_regressor,
            sharding=sharding,
        )
        return resized(rounded(results), n_queries), status

    def __repr__(self) -> str:
        fields = [repr(self.kernel)]
        fields += [f"{k}={describe(rounded(v))}" for k, v in vars(self.formulation).items()]
        if self.n_classes:
            fields.append(f"classes={self.n_classes}")
        if is_traced(self) or not hasattr(self.info.status, "shape"):
            fields.append("traced")
        elif self.batch_shape:
            fields.append(f"batch={self.batch_shape}, {self.info.converged.sum()} converged")
        else:
            fields.append(f"{self._count_support()} of {self.coef.shape[-1]} rows support")
            fields.append(Status(int(self.info.status)).name.lower())
        return f"Model({self.formulation.name}, {', '.join(fields)})"

    def _count_support(self) -> int:
        if not getattr(self.coef, "is_fully_addressable", True):
            return int(self.support.sum())
        is_support = np.atleast_2d(np.abs(np.asarray(self.coef)) > 0)  # NumPy compiles nothing
        return int(is_support.any(axis=0).sum())


def _evaluate(
    arrays: tuple[Kernel, Rows, Array, Array, Array | None],
    queries: Rows,
    n_queries: Scalar | None,
    n_classes: int | None,
    as_labels: bool,
    sharding: tuple[RowSharding, RowSharding],
) -> tuple[Array, Scalar]:
    of_model, of_queries = sharding
    if of_model.axes and of_queries.axes != of_model.axes:
        of_queries = RowSharding()
    shards, xp = of_model.shards, namespace(arrays[2])
    if n_queries is not None:  # the spare rows are zeros, which a user's kernel may not take
        queries = queries.take(xp.minimum(xp.arange(len(queries)), n_queries - 1))
    if xp is np and arrays[1].is_sparse:
        arrays = arrays[0], inputs.in_fastest_form(*arrays[:2], default_megabytes()), *arrays[2:]
    if as_labels and xp is jnp:
        arrays, queries = lax.stop_gradient((arrays, queries))

    def on_shard(arrays: Any, queries: Rows) -> tuple[Array, Scalar]:
        predictor, overflows = Predictor(*arrays, n_classes, shards), []  # type: ignore[call-arg]
        status = of_queries.shards.max(faults.of_rows(arrays[0], queries))

        def results_for(queries: Rows) -> Array:
            values = predictor.values_for_labels if as_labels else predictor.values
            if of_model.axes and of_queries.axes:
                found = shards.map_gathered(lambda x: values(DenseRows(x)), queries.entries)
            else:
                found = values(queries)
            found = found + choose(status == NO_FAULT, 0.0, np.nan)
            overflows.append((~xp.isfinite(found) & xp.isfinite(arrays[3])).any())
            return labels_of(found, n_classes) if as_labels else found

        results = predictor.in_parts(results_for, queries) if xp is np else results_for(queries)
        is_overflow = (status == NO_FAULT) & xp.stack(overflows).any()
        return results, of_queries.shards.max(
            xp.int32(choose(is_overflow, Status.OVERFLOW, status))
        )

    whole, by_rows = of_model.whole, of_model.along(0)
    specs = whole, by_rows, of_model.along(bool(n_classes)), whole, by_rows
    run, of_rows = (of_model if of_model.axes else of_queries).run, of_queries.along(0)
    return run(on_shard, (specs, of_rows), (of_rows, whole))(arrays, queries)
