"""Open what version 0.1.0 pickled. A pickle names its classes by modules that have since moved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxsvm._fit.model import Model
from jaxsvm._gram.sparse import SparseRows
from jaxsvm._runtime.float64 import carry, to_numpy

_MOVED = {
    "_core.float64": "_runtime.float64",
    "_estimators.predictor": "_sklearn.predictor",
    "_estimators.svm": "_sklearn.svm",
    "_machines.formulations": "_fit.formulations",
    "_machines.model": "_files.pickles",
    "_machines.tasks": "_fit.training",
    "_search.gradient": "_sklearn.gradient_search",
    "_search.grid": "_sklearn.grid",
    "_status": "_qp.status",
}
_OLD_NAMES = {f"jaxsvm.{name}" for old in _MOVED for name in (old, old.split(".")[0])}


class _OldModules:
    """An importer of the old modules, as views of the new ones."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _OLD_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := _MOVED.get(module.__name__.removeprefix("jaxsvm.")):
            names = vars(importlib.import_module(f"jaxsvm.{new}"))
            vars(module).update({k: v for k, v in names.items() if isinstance(v, type)})
        if new == "_files.pickles":
            vars(module)["Model"] = _OldModel


class _OldModel:
    """It becomes a `Model` as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        support, classes = to_numpy(vars(state.pop("support_list"))), None
        if state["n_classes"]:
            ends, order = np.cumsum(support["counts"], axis=-1), support["order"]
            listed = np.sum(np.arange(order.shape[-1])[:, None] >= ends[..., None, :], axis=-1)
            classes = np.zeros(order.shape, np.int32)
            for member in np.ndindex(order.shape[:-1]):
                count = ends[member][-1]
                classes[member][order[member][:count]] = listed[member][:count]
        rows = None if state["kernel"].is_precomputed else state["rows"]
        if isinstance(rows, SparseRows):
            rows = _from_chunks(to_numpy(vars(rows)))
        vars(self).update(state, rows=rows, row_classes=jax.device_put(classes))
        self.__class__ = Model  # type: ignore[assignment]


def _from_chunks(old: dict[str, np.ndarray]) -> SparseRows:
    """Rows were cut into chunks, and each row's last chunk filled up with zeros in column 0."""
    batch, size = old["first_chunk"].shape[:-1], old["values"].shape[-1]
    names = "values", "columns", "first_chunk", "n_chunks"
    values, columns, first, count = (old[name][(0,) * len(batch)] for name in names)
    padded = SparseRows(
        values.ravel(), columns.ravel(), size * first, size * count, int(old["width"])
    )
    rows = jax.tree.map(
        lambda x: np.broadcast_to(x, batch + x.shape), SparseRows.from_scipy(padded.scipy)
    )
    return jax.device_put(jax.tree.map(carry, rows))


def install() -> None:
    sys.meta_path.insert(0, _OldModules())  # first, since empty old folders may linger
    vars(sys.modules["jaxsvm._gram.expansion"])["Support"] = SimpleNamespace
