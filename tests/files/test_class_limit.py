"""Every entry point refuses too many classes, before it allocates anything for their pairs."""

import tracemalloc

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm as js
from jaxsvm._fit import multiclass

X, Y = np.random.default_rng(0).normal(size=(3000, 2)), np.arange(3000)
SCALED = make_pipeline(StandardScaler(), js.SVC())


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize(
    "model",
    [
        js.SVC(),
        js.NuSVC(kernel=lambda X, Z: X @ Z.T),
        js.GridSearchCV(js.SVC(), {"C": [1, 2]}),
        js.GridSearchCV(SCALED, {"svc__max_iter": [9]}),
        js.GradientSearchCV(js.SVC()),
    ],
    ids=lambda model: type(model).__name__,
)
def test_distinct_integer_targets_are_refused_at_once(model):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="^There are 3,000 classes.* limit is 2,048.* SVR"):
            model.fit(X, Y)
        assert tracemalloc.get_traced_memory()[1] < 10e6  # one number a pair would take 36 MB
    finally:
        tracemalloc.stop()


def test_a_search_that_swaps_the_classifier_out_is_not_refused():
    search = js.GridSearchCV(SCALED, {"svc": [js.SVR(epsilon=1e4)]}, cv=[(Y[:9], Y[9:])])
    assert type(search.fit(X, Y).best_estimator_[-1]) is js.SVR


@pytest.mark.parametrize("kind", ["estimator", "pure", "libsvm"])
def test_loaders_refuse_too_many_classes(kind, tmp_path, monkeypatch):
    path, labels = tmp_path / "model", Y[:8] % 4
    if kind == "pure":
        js.save(js.fit_multiclass(js.RBF(), X[:8], labels), path)
    else:
        (js.save_libsvm if kind == "libsvm" else js.save)(js.SVC().fit(X[:8], labels), path)
    monkeypatch.setattr(multiclass, "MOST_CLASSES", 3)
    with pytest.raises(ValueError, match="model: There are 4 classes, and the limit is 3"):
        (js.load_libsvm if kind == "libsvm" else js.load)(path)
