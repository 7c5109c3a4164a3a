"""A pure model as plain named fields, and back. Of the training rows, only the support is kept."""

import math
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp

from jaxsvm._files.archive import Fields, refuse_too_many_classes, require
from jaxsvm._fit.formulations import FORMULATIONS
from jaxsvm._fit.model import Model
from jaxsvm._fit.shared_rows import SharedRows, lined_up, unwrapped
from jaxsvm._fit.training import Info
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._runtime.float64 import carry, to_numpy
from jaxsvm._runtime.record import is_traced

_INFO = ("status", "gap", "objective", "n_iter")
_MOST_ROW_ENTRIES = 2**32  # that loading will fill with zeros around the support vectors


def model_fields(model: Model) -> Fields:
    if is_traced(model):
        raise ValueError("A traced model has no values to save. Return it from jit, then save it.")
    host = to_numpy(model.replace(kernel=None))
    groups = _groups(host)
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


def _groups(model: Any) -> np.ndarray:
    """Per row, its class if it is a support vector (0 if there are no classes), and else −1."""
    is_support = np.abs(model.exact_coef) > 0
    if not model.n_classes:
        return np.where(is_support, 0, -1).astype(np.int32)
    return np.where(is_support.any(axis=-2), model.row_classes, -1).astype(np.int32)


def _vectors(model: Any, support: np.ndarray) -> Any:
    """The support's rows: once, if all members of a batch have the same."""
    rows, batch = unwrapped(lined_up(model.rows, model.batch_shape)), model.batch_shape
    is_sparse = isinstance(rows, SparseRows)
    rows = rows if is_sparse else rows[..., support, :]
    first = jax.tree.map(lambda x: x[(0,) * len(batch)], rows)
    is_shared = jax.tree.all(jax.tree.map(lambda x, one: np.all(x == one), rows, first))
    if not is_sparse:
        _check_size((*(() if is_shared else batch), model.exact_coef.shape[-1], model.n_features))
        return first if is_shared else np.broadcast_to(rows, (*batch, *rows.shape[-2:]))
    if not is_shared:
        raise ValueError("This batch's members have different sparse rows. Save each on its own.")
    return first.take(support).scipy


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

    classes = None
    if n_classes:
        refuse_too_many_classes(n_classes)
        require(fields["support_classes"].max(initial=0) < n_classes, "support_classes")
        classes = np.zeros((*batch, n_rows), np.int32)
        classes[..., support] = np.maximum(fields["support_classes"], 0)
    arrays = _rows(fields, batch, n_rows), coef, fields["intercept"], classes
    settings = fields["kernel"], FORMULATIONS[fields["formulation"]](**fields["parameters"])
    kernel, formulation = jax.device_put(settings) if batch else settings
    rows, coef, intercept, classes = jax.device_put(jax.tree.map(carry, arrays))
    rows = SharedRows(rows) if batch and rows is not None else rows
    info = Info(*jax.device_put([fields[name] for name in _INFO]))
    return Model(kernel, formulation, rows, coef, intercept, classes, info, width, n_classes)


def _rows(fields: Fields, batch: tuple[int, ...], n_rows: int) -> Any:
    """All the training rows, with zeros for those that are not support vectors."""
    vectors, support, width = fields["support_vectors"], fields["support"], fields["n_features"]
    if isinstance(fields["kernel"], Precomputed):
        return None
    require(vectors.shape[-2:] == (len(support), width), "support_vectors")
    batch = batch if vectors.ndim > 2 else (1,) * len(batch)
    if sp.issparse(vectors):
        starts = vectors.indptr[np.searchsorted(support, np.arange(n_rows + 1))]
        spread = sp.csr_array((vectors.data, vectors.indices, starts), shape=(n_rows, width))
        sparse = SparseRows.from_scipy(spread)
        return jax.tree.map(lambda x: np.broadcast_to(x, batch + x.shape), sparse)
    _check_size((*batch, n_rows, width))
    rows = np.zeros((*batch, n_rows, width), vectors.dtype)
    rows[..., support, :] = vectors
    return rows
