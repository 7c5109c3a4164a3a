"""A fitted estimator as plain named fields, and back. Both file formats go through these."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from jaxsvm._files.archive import Fields, refuse_too_many_classes, require
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._sklearn.base import BaseSVM
from jaxsvm._sklearn.parameters import check_parameters
from jaxsvm._sklearn.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

# In the order of LIBSVM's -s.
ESTIMATORS = {kind.__name__: kind for kind in (SVC, NuSVC, OneClassSVM, SVR, NuSVR)}


def estimator_fields(estimator: Any) -> Fields:
    kind = type(estimator).__name__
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


def _refusal(thing: Any) -> str:
    kind = type(thing).__name__
    if kind.endswith("SearchCV"):
        return f"A {kind} is not saved whole. Save its best_estimator_."
    if hasattr(thing, "steps"):
        return (
            "A Pipeline is not saved whole, since its other steps are not jaxsvm's. Save its last "
            "step, pipeline[-1], and keep the others with scikit-learn's tools."
        )
    origin = type(thing).__module__.partition(".")[0]
    return f"Expected one of jaxsvm's {', '.join(ESTIMATORS)}, fitted; got {origin}'s {kind}."


def build_estimator(fields: Fields) -> BaseSVM:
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

    estimator.n_features_in_ = shape[1]
    if fields["feature_names"] is not None:
        estimator.feature_names_in_ = fields["feature_names"]
    if is_classifier(estimator):
        estimator.classes_, estimator.class_weight_ = fields["classes"], fields["class_weight"]
    estimator._set_fitted(
        kernel, vectors, fields["dual_coef"], fields["intercept"], counts, support, shape,
        fields["n_iter"],
    )  # fmt: skip
    if fields.get("prob_a") is not None:  # version 1 has no such field
        estimator.probA_, estimator.probB_ = sigmoids = fields["prob_a"], fields["prob_b"]
        require(np.shape(sigmoids) == (2, len(fields["intercept"])), "prob_a")
    estimator.fit_status_ = int(not fields["converged"])
    return estimator
