"""The fitted model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm._core.float64 import in_float64, rounded
from jaxsvm._core.record import Record, describe, is_traced
from jaxsvm._core.shards import RowSharding, Shards
from jaxsvm._gram import inputs
from jaxsvm._gram.expansion import Support, expand, expand_for_signs
from jaxsvm._gram.rows import Rows
from jaxsvm._kernels.base import Kernel
from jaxsvm._machines import multiclass
from jaxsvm._machines.formulations import Formulation
from jaxsvm._machines.tasks import Info
from jaxsvm._status import Status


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
    rows: Any  # the training rows; for a precomputed kernel, their column numbers
    exact_coef: Any  # float64, or a `Pair` while JAX's 64-bit flag is off
    exact_intercept: Any
    support_list: Support
    info: Info
    n_features: int
    n_classes: int | None = None  # None unless the model is one-versus-one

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
        return jax.tree.map(lambda x: x[(*index, *[slice(None)] * (x.ndim - rank))], self)

    def decision_function(self, Z: Any) -> Array:
        """f(z) for each row of Z."""
        return self._evaluate(Z, False)

    def predict(self, Z: Any) -> Array:
        """−1 or +1; the class with the most votes, the first among equals; or the regression."""
        return self._evaluate(Z, True)

    def _evaluate(self, Z: Any, as_labels: bool) -> Array:
        queries = inputs.as_rows(Z, "Z", self.n_features)
        values, status = self.evaluate(queries, as_labels)
        if not is_traced(status) and (worst := np.max(np.asarray(status))):
            raise ValueError(inputs.describe_fault(Status(worst), queries, "Z"))
        return values

    def evaluate(self, queries: Rows, as_labels: bool) -> tuple[Array, Array]:
        """Decision values or predictions for checked rows, and the status of those rows."""
        if self.batch_shape:
            return jax.vmap(lambda model: model.evaluate(queries, as_labels))(self)
        sharding = RowSharding.of(self.exact_coef, -1), RowSharding.of(queries, 0)
        model = self.replace(info=None, formulation=None)
        is_regressor = self.formulation is not None and self.formulation.is_regressor
        kind = "labels" if as_labels and not is_regressor else "values"
        return rounded(in_float64(_evaluate, model, queries, kind=kind, sharding=sharding))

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
            fields.append(f"{self.support_list.counts.sum()} of {self.coef.shape[-1]} rows support")
            fields.append(Status(int(self.info.status)).name.lower())
        return f"Model({self.formulation.name}, {', '.join(fields)})"


def _evaluate(
    model: Model, queries: Rows, kind: str, sharding: tuple[RowSharding, RowSharding]
) -> tuple[Array, Array]:
    of_model, of_queries = sharding
    if of_model.axes and of_queries.axes != of_model.axes:
        of_queries = RowSharding()
    shards, whole = of_model.shards, of_model.whole

    def on_shard(model: Model, queries: Rows) -> tuple[Array, Array]:
        if of_model.axes:
            model = model.replace(support_list=_own_support(model.support_list, shards))
        sums = functools.partial(_decision_values, model, kind, shards)
        values = (
            shards.map_gathered(sums, queries)
            if of_model.axes and of_queries.axes
            else sums(queries)
        )
        status = of_queries.shards.max(inputs.rows_status(model.kernel, queries))
        values += jnp.where(status == Status.CONVERGED, 0, jnp.nan)
        is_overflow = ~jnp.isfinite(values).all() & jnp.isfinite(model.exact_intercept).all()
        status = jnp.where((status == Status.CONVERGED) & is_overflow, Status.OVERFLOW, status)
        results = values if kind == "values" else _labels(values, model.n_classes)
        return results, of_queries.shards.max(status)

    specs = jax.tree.map(lambda _: whole, model).replace(
        rows=of_model.along(0), exact_coef=of_model.along(model.exact_coef.ndim - 1)
    )
    run, of_rows = (of_model if of_model.axes else of_queries).run, of_queries.along(0)
    return run(on_shard, (specs, of_rows), (of_rows, whole))(model, queries)


def _own_support(support: Support, shards: Shards) -> Support:
    """The list of this shard's rows alone."""
    places, n_groups = jnp.arange(len(support.order)), len(support.counts)
    listed = jnp.searchsorted(jnp.cumsum(support.counts), places, "right", method="compare_all")
    group = shards.own(jnp.full_like(listed, n_groups).at[support.order].min(listed, mode="drop"))
    return Support.of(group < n_groups, group, n_groups)


def _decision_values(model: Model, kind: str, shards: Shards, queries: Rows) -> Array:
    queries = inputs.in_form_of(queries, model.rows)
    terms = model.kernel, queries, model.rows, model.exact_coef.T, model.support_list
    if kind == "labels" and not model.n_classes and not shards.axes:
        return expand_for_signs(*lax.stop_gradient((*terms, model.exact_intercept)))
    sums = expand(*terms)
    values = multiclass.pair_values(sums) if model.n_classes else sums[0]
    return shards.sum(values) + model.exact_intercept


def _labels(values: Array, n_classes: int | None) -> Array:
    values = lax.stop_gradient(values)
    if not n_classes:
        return jnp.where(jnp.isnan(values), jnp.nan, jnp.where(values > 0, 1.0, -1.0))
    winner = jnp.argmax(multiclass.count_votes(values, n_classes), axis=1)
    return jnp.where(jnp.isnan(values).any(axis=1), -1, winner)
