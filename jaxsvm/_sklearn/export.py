"""A fitted estimator as one of `sklearn.svm`, whose private attributes are its only way in."""

import copy
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp
from sklearn import svm
from sklearn.base import BaseEstimator, is_classifier

from jaxsvm._sklearn.kernels import libsvm_name, libsvm_settings
from jaxsvm._sklearn.parameters import wants_probabilities

if TYPE_CHECKING:
    from jaxsvm._sklearn.base import BaseSVM

_KINDS = {
    "svc": svm.SVC,
    "nu_svc": svm.NuSVC,
    "svr": svm.SVR,
    "nu_svr": svm.NuSVR,
    "one_class": svm.OneClassSVM,
}
_SAME = (
    "classes_", "class_weight_", "n_features_in_", "feature_names_in_", "shape_fit_", "n_iter_",
    "fit_status_", "support_", "support_vectors_", "dual_coef_", "intercept_", "offset_",
)  # fmt: skip


def as_sklearn(ours: "BaseSVM") -> BaseEstimator:
    theirs = _unfitted(ours)
    state = copy.deepcopy({name: getattr(ours, name) for name in _SAME if hasattr(ours, name)})
    counts, is_sparse = ours.n_support_, sp.issparse(ours.support_vectors_)
    if is_sparse:
        vectors = state["support_vectors_"]
        vectors.indices, vectors.indptr = np.int32(vectors.indices), np.int32(vectors.indptr)
    else:
        state["support_vectors_"] = np.ascontiguousarray(state["support_vectors_"])
    sign = -1 if len(counts) == 2 else 1  # LIBSVM's values favour the first class
    coef = ours.dual_coef_.toarray() if is_sparse else ours.dual_coef_
    coef = np.ascontiguousarray(sign * coef)
    has_sigmoids = wants_probabilities(theirs)
    private = {
        "_dual_coef_": with_zeros_stored(coef, sp.csr_matrix) if is_sparse else coef,
        "_intercept_": sign * ours.intercept_,
        "_n_support": np.resize(counts, max(2, len(counts))),
        "_probA": np.array(ours.probA_ if has_sigmoids else []),
        "_probB": np.array(ours.probB_ if has_sigmoids else []),
        "_effective_probability": has_sigmoids,
        "_gamma": libsvm_settings(ours.kernel_).get("gamma", 0.0),
        "_sparse": is_sparse,
    }
    vars(theirs).update(state | private)
    return theirs


def with_zeros_stored(coef: np.ndarray, csr: type[sp.csr_array]) -> sp.csr_array:
    """Sparse coefficients as scikit-learn keeps them."""
    matrix = csr(np.ones_like(coef))
    matrix.data = coef.ravel()
    return matrix


def _unfitted(ours: "BaseSVM") -> BaseEstimator:
    name = libsvm_name(ours.kernel_)
    if name is None or ours._matrix_kernel is not None:
        raise ValueError(
            f"scikit-learn has no kernel like {ours.kernel!r}: only linear, polynomial, RBF and "
            "sigmoid with one gamma, and precomputed. Use jaxsvm.save or joblib."
        )
    if is_classifier(ours) and len(ours.n_support_) == 1:
        raise ValueError("This model has only one class, and scikit-learn's need at least two.")
    theirs = _KINDS[ours._formulation_type.name]()
    known = theirs.get_params().keys() - {"gamma", "probability"}
    given = {key: value for key, value in vars(ours).items() if key in known and value is not None}
    # A JAX scalar would need JAX on the server.
    given |= {key: float(value) for key, value in vars(ours._fitted_formulation).items()}
    given |= {key: float(given[key]) for key in ("tol", "coef0", "cache_size") if key in given}
    if wants_probabilities(ours) and ours.probA_.size:
        given["probability"] = True
    return theirs.set_params(**given | {"kernel": name} | libsvm_settings(ours.kernel_))
