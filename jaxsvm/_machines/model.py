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
from jaxsvm._gram.expansion import Support, expand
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

    def __getitem__(self, member: Any) -> "Model":
        np.empty(self.batch_shape, bool)[0 * member if is_traced(member) else member]  # noqa: B018
        return jax.tree.map(lambda x: x[member], self)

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
        kind = "values" if not as_labels or self.formulation.is_regressor else "labels"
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
    if of_model.axes:
        specs = jax.tree.map(lambda _: of_model.whole, model).replace(
            rows=of_model.along(0), exact_coef=of_model.along(model.exact_coef.ndim - 1),
            support_list=of_model.along(0),
        )  # fmt: skip
        run = functools.partial(_evaluate_locally, kind, of_model.shards)
        return of_model.run(run, (specs, of_model.whole), of_model.whole)(model, queries)

    def on_own_queries(model: Model, queries: Rows) -> tuple[Array, Array]:
        values, status = _evaluate_locally(kind, Shards(), model, queries)
        return values, of_queries.shards.max(status)

    specs = of_queries.whole, of_queries.along(0)
    return of_queries.run(on_own_queries, specs, specs[::-1])(model, queries)


def _evaluate_locally(kind: str, shards: Shards, model: Model, queries: Rows) -> tuple[Array, Array]:
    status = inputs.rows_status(model.kernel, queries)
    queries = inputs.in_form_of(queries, model.rows)
    sums = expand(model.kernel, queries, model.rows, model.exact_coef.T, model.support_list)
    values = shards.sum(multiclass.pair_values(sums) if model.n_classes else sums[0])
    values += model.exact_intercept + jnp.where(status == Status.CONVERGED, 0, jnp.nan)
    is_overflow = ~jnp.isfinite(values).all() & jnp.isfinite(model.exact_intercept).all()
    status = jnp.where((status == Status.CONVERGED) & is_overflow, Status.OVERFLOW, status)
    if kind == "values":
        return values, status
    values = lax.stop_gradient(values)
    if not model.n_classes:
        return jnp.where(jnp.isnan(values), jnp.nan, jnp.where(values > 0, 1.0, -1.0)), status
    winner = jnp.argmax(multiclass.count_votes(values, model.n_classes), axis=1)
    return jnp.where(jnp.isnan(values).any(axis=1), -1, winner), status
