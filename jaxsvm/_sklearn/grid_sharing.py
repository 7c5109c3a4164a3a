"""The cases in which fits that share their work score as scikit-learn's separate fits do.

These are whitelists. A search that is not wholly within them is run by scikit-learn.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack
from sklearn import get_config
from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array, get_tags

from jaxsvm._kernels.base import is_kernel
from jaxsvm._sklearn.grid_scores import METRIC_SCORER, PROBABILITIES, methods_read
from jaxsvm._sklearn.grid_tables import Inputs, Split, has_earlier_steps, last_name, last_step
from jaxsvm._sklearn.kernels import is_precomputed, named_kernel
from jaxsvm._sklearn.parameters import check_parameters
from jaxsvm._sklearn.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM


def is_plain_search(search: Any) -> bool:
    """Whether nothing but metrics of the predictions watches the fits, or directs them."""
    scorers = search.scoring.values() if isinstance(search.scoring, dict) else [search.scoring]
    return (
        not get_config()["enable_metadata_routing"]
        and not _callbacks_of(search)
        # Any other callable needs a whole fitted model, and a fold has only decision values.
        and all(type(scorer) is METRIC_SCORER or not callable(scorer) for scorer in scorers)
        and not any(methods & PROBABILITIES for methods in methods_read(search.scoring))
    )


def can_share(models: list[Any], inputs: Inputs, splits: list[Split]) -> bool:
    """Whether each model on each split is the same as a pattern of zero weights on all the rows."""
    if not all(_is_plain_model(model, inputs) for model in models):
        return False
    if not all(len(test) and 0 < len(train) == len(np.unique(train)) for train, test in splits):
        return False
    try:
        svms = [last_step(model) for model in models]
        # An indefinite kernel's dual has several KKT points, and the start decides among them.
        if any(_may_be_indefinite(svm) for svm in svms if not is_precomputed(svm.kernel)):
            return False
        # A bad row must fail only the splits that hold it. The tags say all that the check needs.
        kinds = {
            (has_earlier_steps(model), repr(get_tags(last_step(model)))): model for model in models
        }
        if not all(_suits_every_row(model, inputs, splits) for model in kinds.values()):
            return False
        return not any(is_precomputed(svm.kernel) for svm in svms) or _is_positive_semidefinite(
            inputs.X
        )
    except (TypeError, ValueError):
        return False


def _callbacks_of(estimator: Any) -> list[Any]:
    return getattr(estimator, "_skl_callbacks", [])  # scikit-learn has no public way to read them


def _is_plain_model(model: Any, inputs: Inputs) -> bool:
    steps = []
    if type(model) is Pipeline and model.steps:
        usual_inputs = None, Pipeline([]).transform_input  # the default depends on the release
        if model.memory is not None or model.transform_input not in usual_inputs:
            return False
        if any(map(_callbacks_of, [model, *model.get_params().values()])):
            return False
        steps = [f"{name}__" for name, _ in model.steps[:-1]]
    elif isinstance(model, Pipeline):
        return False
    svm = last_step(model)
    if type(svm) not in (SVC, NuSVC, SVR, NuSVR, OneClassSVM):
        return False
    weights = last_name(model, "sample_weight")
    if not all(name == weights or name.startswith(tuple(steps)) for name in inputs.params):
        return False
    if getattr(svm, "break_ties", False) and svm.decision_function_shape == "ovo":
        return False  # it fits, and then refuses to predict
    # Where a limit stops a fit depends on where it started.
    if getattr(svm.solver, "max_iter", svm.max_iter) not in (None, -1):
        return False
    return not (steps and any(get_tags(each).input_tags.pairwise for each in (model, svm)))


def _may_be_indefinite(svm: Any) -> bool:
    try:
        check_parameters(svm)
    except ValueError:  # it fails in either search, before anything is solved
        return False
    kernel = svm.kernel
    if isinstance(kernel, str):  # any gamma gives the same answer, so no rows are needed
        kernel = named_kernel(kernel, 1.0, float(svm.coef0), svm.degree, None, np.empty(0))
    return not (is_kernel(kernel) and kernel.is_positive_semidefinite())


def _suits_every_row(model: Any, inputs: Inputs, splits: list[Split]) -> bool:
    if not has_earlier_steps(model):
        tags = get_tags(last_step(model)).input_tags
        X = check_array(inputs.X, accept_sparse="csr", ensure_non_negative=tags.positive_only)
        if tags.pairwise and not _is_symmetric(X):
            return False
    if inputs.y is None:
        return True
    if is_regressor(model):
        check_array(inputs.y, ensure_2d=False)
    elif is_classifier(model):
        classes, labels = np.unique(np.ravel(inputs.y), return_inverse=True)
        return all(len(np.unique(labels[split.train])) == len(classes) for split in splits)
    return True


def _is_symmetric(X: Any) -> bool:
    """To within rounding, and with no copy of X."""
    rounding = 1e-6 * max(X.max(), -X.min())
    return X.shape[0] == X.shape[1] and all(
        np.abs(X[i] - X[:, i]).max() <= rounding for i in range(len(X))
    )


def _is_positive_semidefinite(X: Any) -> bool:
    """Of a symmetric matrix, to within float32's rounding. It takes one copy of X."""
    K = np.array(X, np.float64, order="F")
    # Errors of a few ε in each entry move the eigenvalues by about √n times that. Each row gets a
    # ridge of its own size, so that one large row cannot hide the others' negative eigenvalues.
    ridge = 8 * np.sqrt(len(K)) * float(np.finfo(np.float32).eps)
    np.fill_diagonal(K, (1 + ridge) * K.diagonal() + np.finfo(np.float64).tiny)  # a row may be 0
    factor, failure = lapack.dpotrf(K, lower=True, clean=False, overwrite_a=True)
    return not failure and bool(np.isfinite(factor.diagonal()).all())
