"""A fitted estimator as plain named fields, and back. Both file formats go through these."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from jaxsvm._files.archive import Fields, refuse_too_many_classes, require
from jaxsvm._files.values import encode
from jaxsvm._fit.cells import Tree
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._sklearn.local import LocalSVM
from jaxsvm._sklearn.parameters import check_parameters
from jaxsvm._sklearn.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

# In the order of LIBSVM's -s.
ESTIMATORS = {kind.__name__: kind for kind in (SVC, NuSVC, OneClassSVM, SVR, NuSVR)}
# What each cell of a LocalSVM has of its own, besides its classes and its run of support vectors.
_OF_CELL = (
    "n_rows", "class_weight", "support", "n_support", "dual_coef", "intercept", "prob_a", "prob_b",
    "n_iter", "converged",
)  # fmt: skip


def estimator_fields(estimator: Any) -> Fields:
    kind = type(estimator).__name__
    if type(estimator) is LocalSVM:
        return _local_fields(estimator)
    if ESTIMATORS.get(kind) is not type(estimator):
        raise ValueError(_refusal(estimator))
    check_is_fitted(estimator)
    check_parameters(estimator)  # one that was set after the fit could stop the file from loading
    estimator._check_fitted_arrays()
    parameters = estimator.get_params(deep=False)
    if estimator._matrix_kernel is not None:  # it predicts with this, whatever `kernel` is now
        parameters["kernel"] = estimator._matrix_kernel[0]
    del parameters["devices"]  # they belong to one process
    if not isinstance(parameters.get("random_state"), int | np.integer):
        parameters.pop("random_state", None)
    is_precomputed, coef = isinstance(estimator.kernel_, Precomputed), estimator.dual_coef_
    has_sigmoids = np.size(getattr(estimator, "probA_", ()))
    return {
        "estimator": kind,
        "parameters": parameters,
        "kernel": estimator.kernel_,
        "n_rows": estimator.shape_fit_[0],
        "n_features": getattr(estimator, "n_features_in_", None),
        "feature_names": getattr(estimator, "feature_names_in_", None),
        "classes": getattr(estimator, "classes_", None),
        "class_weight": getattr(estimator, "class_weight_", None),
        "support": estimator.support_,
        "n_support": estimator.n_support_,
        "support_vectors": None if is_precomputed else estimator.support_vectors_,
        "dual_coef": coef.toarray() if sp.issparse(coef) else coef,
        "intercept": estimator.intercept_,
        "prob_a": estimator.probA_ if has_sigmoids else None,
        "prob_b": estimator.probB_ if has_sigmoids else None,
        "n_iter": estimator.n_iter_,
        "converged": not estimator.fit_status_,
    }


def _local_fields(model: LocalSVM) -> Fields:
    check_is_fitted(model)
    check_parameters(model)
    cells = list(map(estimator_fields, model.estimators_))
    fields = {name: value for name, value in cells[0].items() if name not in _OF_CELL}
    encode(fields["parameters"]["kernel"], "kernel", {})  # a matrix callable leaves no vectors
    vectors, seed = [cell["support_vectors"] for cell in cells], model.random_state
    return fields | {
        "feature_names": getattr(model, "feature_names_in_", None),
        "classes": getattr(model, "classes_", None),
        "support_vectors": sp.vstack(vectors, "csr")
        if sp.issparse(vectors[0])
        else np.vstack(vectors),
        "local_parameters": {
            "cell_size": model.cell_size,
            "overlap": model.overlap,
            "random_state": seed if isinstance(seed, int | np.integer) else None,
        },
        **model._tree._asdict(),
        "cells": [
            {name: cell[name] for name in _OF_CELL}
            | {"classes": model._places(svm) if is_classifier(svm) else None}
            for svm, cell in zip(model.estimators_, cells, strict=True)
        ],
    }


def _build_local(fields: Fields) -> LocalSVM:
    svm = ESTIMATORS[fields["estimator"]](**fields["parameters"])
    model: Any = LocalSVM(svm, **fields["local_parameters"])
    tree, cells = Tree(*(fields[name] for name in Tree._fields)), fields["cells"]
    n_nodes, children = len(cells) - 1, tree.children
    require(tree.directions.shape == (n_nodes, fields["n_features"]), "directions")
    require(tree.thresholds.shape == (n_nodes,), "thresholds")
    # Each cell and later node is one node's child, so every query reaches a cell.
    expected = [*range(-len(cells), 0), *range(1, n_nodes)] if n_nodes else []
    require(children.shape == (n_nodes, 2) and sorted(children.flat) == expected, "children")
    require(children.dtype.kind == "i", "children")
    require(np.all((children < 0) | (children > np.arange(n_nodes)[:, None])), "children")
    shared = {name: value for name, value in fields.items() if name != "cells"}
    model.estimators_, model._tree, end = [], tree, 0
    for cell in cells:
        start, end = end, end + len(cell["support"])
        own = {"support_vectors": fields["support_vectors"][start:end], "feature_names": None}
        if is_classifier(svm):
            own["classes"] = fields["classes"][cell["classes"]]
        model.estimators_.append(build_estimator(shared | cell | own))
    require(end == fields["support_vectors"].shape[0], "support_vectors")
    _set_names(model, fields)
    return model


def _set_names(estimator: Any, fields: Fields) -> None:
    estimator.n_features_in_ = fields["n_features"]
    if fields["feature_names"] is not None:
        estimator.feature_names_in_ = fields["feature_names"]
    if is_classifier(estimator):
        estimator.classes_ = fields["classes"]


def _refusal(thing: Any) -> str:
    kind = type(thing).__name__
    if kind.endswith("SearchCV"):
        return f"A {kind} is not saved whole. Save its best_estimator_."
    if hasattr(thing, "steps"):
        return (
            "A Pipeline is not saved whole, since its other steps are not jaxsvm's. Save its last "
            "step, pipeline[-1], and keep the others with scikit-learn's tools."
        )
    origin, names = type(thing).__module__.partition(".")[0], ", ".join([*ESTIMATORS, "LocalSVM"])
    return f"Expected one of jaxsvm's {names}, fitted; got {origin}'s {kind}."


def build_estimator(fields: Fields) -> Any:
    if "cells" in fields:
        return _build_local(fields)
    estimator: Any = ESTIMATORS[fields["estimator"]](**fields["parameters"])
    kernel, vectors, support = fields["kernel"], fields["support_vectors"], fields["support"]
    counts, shape = fields["n_support"], (fields["n_rows"], fields["n_features"])
    require(isinstance(kernel, Kernel), "kernel")
    require(all(isinstance(size, int) and 0 < size < 2**31 for size in shape), "n_features")
    n_groups = len(fields["classes"]) if is_classifier(estimator) else 1
    refuse_too_many_classes(n_groups)
    require(counts.shape == (n_groups,) and counts.min() >= 0, "n_support")
    require(support.shape == (counts.sum(),), "support")
    require(np.all((support >= 0) & (support < shape[0])), "support")
    require(fields["dual_coef"].shape == (max(1, n_groups - 1), len(support)), "dual_coef")
    require(fields["intercept"].shape == (max(1, n_groups * (n_groups - 1) // 2),), "intercept")
    if isinstance(kernel, Precomputed):
        vectors = np.empty((0, 0))
    else:
        require(vectors.shape == (len(support), shape[1]), "support_vectors")

    _set_names(estimator, fields)
    if is_classifier(estimator):
        estimator.class_weight_ = fields["class_weight"]
    estimator._set_fitted(
        kernel, vectors, fields["dual_coef"], fields["intercept"], counts, support, shape,
        fields["n_iter"],
    )  # fmt: skip
    if fields.get("prob_a") is not None:  # version 1 has no such field
        estimator.probA_, estimator.probB_ = sigmoids = fields["prob_a"], fields["prob_b"]
        require(np.shape(sigmoids) == (2, len(fields["intercept"])), "prob_a")
    estimator.fit_status_ = int(not fields["converged"])
    return estimator
