"""Small data of one shape, so that the grid search's tests share compiled code."""

import jax
import numpy as np
import pytest
import sklearn
from sklearn import model_selection, svm
from sklearn.metrics import hinge_loss, make_scorer

import jaxsvm as js

_rng = np.random.default_rng(0)
X = _rng.uniform(size=(60, 4))
TARGET = np.sin(4 * X[:, 0]) + X[:, 1] + 0.2 * _rng.normal(size=60)
LABELS = np.where(np.quantile(TARGET, 0.35) < TARGET, "yes", "no")
CLASSES = np.digitize(TARGET, np.quantile(TARGET, [0.3, 0.65]))
WEIGHT = _rng.integers(1, 4, size=60).astype(float)
TOL = 1e-6
# Unlike accuracy, it shows any change in the decision values.
HINGE = make_scorer(hinge_loss, response_method="decision_function", greater_is_better=False)
SKLEARN = tuple(map(int, sklearn.__version__.split(".")[:2]))
weighs_scores = pytest.mark.skipif(SKLEARN < (1, 7), reason="this scikit-learn weighs no scores")


def ours_and_theirs(make, grid, y=LABELS, X=X, fit=None, **options):
    """The same search by both libraries. `make` takes a module of SVMs."""
    options = {"cv": 3, **options}
    ours = js.GridSearchCV(make(js), grid, **options).fit(X, y, **fit or {})
    theirs = model_selection.GridSearchCV(make(svm), grid, **options).fit(X, y, **fit or {})
    return ours, theirs


def assert_same_scores(ours, theirs, tolerance=1e-4):
    names = [name for name in theirs.cv_results_ if "_test_" in name or "_train_" in name]
    assert theirs.cv_results_.keys() <= ours.cv_results_.keys()
    for name in (name for name in names if not name.startswith("rank")):
        np.testing.assert_allclose(
            ours.cv_results_[name], theirs.cv_results_[name], atol=tolerance, err_msg=name
        )


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())
