"""`to_sklearn` gives the same model, for a server without JAX and for ONNX."""

import pickle

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse as sp
from grid_cases import CLASSES, LABELS, TARGET, X
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn import svm
from sklearn.exceptions import NotFittedError

import jaxsvm as js

pytestmark = pytest.mark.filterwarnings("ignore:Attribute `prob:FutureWarning")

Z = np.random.default_rng(1).uniform(size=(100, 4)).astype(np.float32)
CASES = {
    "two classes": (js.SVC(C=jnp.float32(5)), LABELS),
    "two with probabilities": (js.SVC(probability=True), LABELS),
    "three": (js.SVC(kernel="poly", degree=2, coef0=1, decision_function_shape="ovo"), CLASSES),
    "three with probabilities": (js.NuSVC(kernel=js.RBF(2.0), probability=True), CLASSES),
    "svr": (js.SVR(kernel="linear"), TARGET),
    "nu_svr": (js.NuSVR(kernel="sigmoid", gamma=0.1), TARGET),
    "one class": (js.OneClassSVM(nu=0.2), None),
}


def assert_same(ours, theirs, Z):
    if hasattr(ours, "classes_"):
        assert_array_equal(theirs.predict(Z), ours.predict(Z))
    for name in ("decision_function", "score_samples", "predict_proba"):
        assert hasattr(ours, name) == hasattr(theirs, name)
        if hasattr(ours, name):
            # For two classes scikit-learn iterates to within 0.005, where we need no iteration.
            is_rough = name == "predict_proba" and len(ours.classes_) == 2
            found, expected = getattr(theirs, name)(Z), getattr(ours, name)(Z)
            assert_allclose(found, expected, atol=6e-3 if is_rough else 1e-9)
    if not hasattr(ours, "classes_"):
        assert_allclose(theirs.predict(Z), ours.predict(Z), atol=1e-9)


@pytest.mark.parametrize("form", [np.asfortranarray, sp.csr_array, pd.DataFrame])
@pytest.mark.parametrize("case", CASES)
def test_the_copy_predicts_the_same_and_needs_no_jax(case, form):
    ours = CASES[case][0].fit(form(X), CASES[case][1])
    pickled = pickle.dumps(ours.to_sklearn())
    theirs = pickle.loads(pickled)
    assert b"jax" not in pickled and type(theirs) is getattr(svm, type(ours).__name__)
    assert_same(ours, theirs, form(Z))
    assert_array_equal(theirs.n_support_, ours.n_support_)


def test_precomputed_no_support_and_a_class_of_no_weight():
    for ours, queries in (
        (js.SVC(kernel="precomputed", probability=True).fit(X @ X.T, CLASSES), Z @ X.T),
        (js.SVR(epsilon=99).fit(X, TARGET), Z),
        (js.SVR(epsilon=99).fit(sp.csr_array(X), TARGET), Z),
        (js.SVC(probability=True).fit(X, CLASSES, CLASSES != 1), Z),
    ):
        assert_same(ours, ours.to_sklearn(), queries)


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_predicts_the_same(case):
    ours = CASES[case][0].fit(X, CASES[case][1])
    options = {"zipmap": False} if hasattr(ours, "classes_") else None
    graph = to_onnx(ours.to_sklearn(), Z[:1], options=options).SerializeToString()
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    predicted, *scores = session.run(None, {"X": Z})
    if ours.predict(Z).dtype == float:
        assert_allclose(predicted.ravel(), ours.predict(Z), atol=1e-4)
    else:
        assert_array_equal(predicted.ravel(), ours.predict(Z))
    if hasattr(ours, "predict_proba"):
        assert_allclose(scores[0], ours.predict_proba(Z), atol=6e-3)


def test_what_scikit_learn_cannot_hold_is_refused():
    with pytest.raises(NotFittedError):
        js.SVC().to_sklearn()
    for kernel in ("laplacian", js.RBF(np.ones(4)), lambda X, Z: X @ Z.T):
        with pytest.raises(ValueError, match="scikit-learn has no kernel like"):
            js.SVC(kernel=kernel).fit(X, LABELS).to_sklearn()
