"""A pure model as plain named fields, and back. Of the training rows, only the support is kept."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from jaxsvm._core.float64 import carry, to_numpy
from jaxsvm._core.record import is_traced
from jaxsvm._files.archive import Fields, require
from jaxsvm._gram.expansion import Support
from jaxsvm._gram.rows import is_sparse
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._machines.formulations import FORMULATIONS
from jaxsvm._machines.model import Model
from jaxsvm._machines.tasks import Info

_INFO = ("status", "gap", "objective", "n_iter")
_MOST_ROW_ENTRIES = 2**32  # that loading will fill with zeros around the support vectors


def model_fields(model: Model) -> Fields:
    if is_traced(model):
        raise ValueError("A traced model has no values to save. Return it from jit, then save it.")
    host = to_numpy(model.replace(kernel=None))
    groups = _groups(host.support_list, model.n_classes or 1)
    support = np.flatnonzero((groups >= 0).reshape(-1, groups.shape[-1]).any(axis=0))
    is_precomputed = isinstance(model.kernel, Precomputed)
    return {
        "formulation": model.formulation.name,
        "parameters": vars(host.formulation),
        "kernel": model.kernel,
        "n_features": model.n_features,
        "n_classes": model.n_classes,
        "coef": host.exact_coef,
        "intercept": np.asarray(host.exact_intercept),
        "support": support,
        "support_classes": groups[..., support],
        "support_vectors": None if is_precomputed else _vectors(host, support),
        **{name: getattr(host.info, name) for name in _INFO},
    }


def _groups(support: Support, n_groups: int) -> np.ndarray:
    """Per row, its class if it is a support vector (0 if there are no classes), and else −1."""
    batch, n_rows = support.order.shape[:-1], support.order.shape[-1]
    counts = support.counts.reshape(-1, n_groups)
    orders = support.order.reshape(len(counts), -1)
    groups = np.full(orders.shape, -1, np.int32)
    for group, order, count in zip(groups, orders, counts, strict=True):
        group[order[: count.sum()]] = np.repeat(np.arange(n_groups), count)
    return groups.reshape(*batch, n_rows)


def _vectors(model: Model, support: np.ndarray) -> Any:
    """The support's rows: once, if all members of a batch have the same."""
    rows = model.rows if is_sparse(model.rows) else model.rows[..., support, :]
    first = jax.tree.map(lambda x: x[(0,) * len(model.batch_shape)], rows)
    is_shared = jax.tree.all(jax.tree.map(lambda x, one: np.all(x == one), rows, first))
    if not is_sparse(rows):
        _check_size((*model.exact_coef.shape[-1:], *model.batch_shape, model.n_features))
        return first if is_shared else rows
    if not is_shared:
        raise ValueError("This batch's members have different sparse rows. Save each on its own.")
    return _to_scipy(first.map_rows(lambda x: x[support]))


def _to_scipy(rows: SparseRows) -> sp.csr_array:
    owner = np.repeat(np.arange(len(rows)), rows.n_chunks)
    place = np.arange(len(owner)) - (np.cumsum(rows.n_chunks) - rows.n_chunks)[owner]
    columns, values = (x[rows.first_chunk[owner] + place] for x in (rows.columns, rows.values))
    # Stored zeros stay, so that sums round as before. Padding is in column 0, after a row's start.
    is_entry = columns > 0
    is_entry[place == 0, 0] = True
    places = owner[np.nonzero(is_entry)[0]], columns[is_entry]
    return sp.csr_array((values[is_entry], places), shape=rows.shape)


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _MOST_ROW_ENTRIES:
        raise ValueError(
            f"the model's rows have {math.prod(shape)} entries, and the limit is 2**32. An "
            "estimator, which keeps only its support vectors, has no such limit"
        )


def build_model(fields: Fields) -> Model:
    coef, support, n_classes = fields["coef"], fields["support"], fields["n_classes"]
    batch, n_rows, width = fields["status"].shape, coef.shape[-1], fields["n_features"]
    per_row, per_pair = ((n_classes - 1,), (math.comb(n_classes, 2),)) if n_classes else ((), ())
    require(isinstance(fields["kernel"], Kernel), "kernel")
    require(isinstance(width, int) and 0 < width < 2**31, "n_features")
    require(coef.shape == (*batch, *per_row, n_rows), "coef")
    require(fields["intercept"].shape == (*batch, *per_pair), "intercept")
    require(np.all(np.diff(support, prepend=-1, append=n_rows) > 0), "support")

    n_groups = n_classes or 1
    groups = np.full((*batch, n_rows), n_groups)
    groups[..., support] = np.where(
        fields["support_classes"] < 0, n_groups, fields["support_classes"]
    )
    counts = np.stack([np.sum(groups == group, axis=-1) for group in range(n_groups)], axis=-1)
    order = np.argsort(groups, axis=-1, kind="stable")
    arrays = (
        _rows(fields, batch, n_rows),
        coef,
        fields["intercept"],
        Support(order.astype(np.int32), counts.astype(np.int32)),
    )
    settings = fields["kernel"], FORMULATIONS[fields["formulation"]](**fields["parameters"])
    kernel, formulation = jax.tree.map(jnp.asarray, settings) if batch else settings
    rows, coef, intercept, support_list = jax.tree.map(jnp.asarray, jax.tree.map(carry, arrays))
    info = Info(*(jnp.asarray(fields[name]) for name in _INFO))
    return Model(kernel, formulation, rows, coef, intercept, support_list, info, width, n_classes)


def _rows(fields: Fields, batch: tuple[int, ...], n_rows: int) -> Any:
    """All the training rows, with zeros for those that are not support vectors."""
    vectors, support, width = fields["support_vectors"], fields["support"], fields["n_features"]
    if isinstance(fields["kernel"], Precomputed):
        return np.broadcast_to(np.arange(n_rows), (*batch, n_rows))
    require(vectors.shape[-2:] == (len(support), width), "support_vectors")
    if sp.issparse(vectors):
        starts = vectors.indptr[np.searchsorted(support, np.arange(n_rows + 1))]
        spread = sp.csr_array((vectors.data, vectors.indices, starts), shape=(n_rows, width))
        sparse = SparseRows.from_scipy(spread)
        return jax.tree.map(lambda x: np.broadcast_to(x, batch + x.shape), sparse)
    _check_size((*batch, n_rows, width))
    rows = np.zeros((*batch, n_rows, width), vectors.dtype)
    rows[..., support, :] = vectors
    return rows
