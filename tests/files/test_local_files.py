"""A LocalSVM in a model file."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import jaxsvm as js
from jaxsvm._files.native import read_fields, write_fields

X = np.random.default_rng(0).normal(size=(200, 3)) * [3, 1, 1]
LABELS = np.array(list("cab"))[np.digitize(X[:, 0], [0, 0.5])]  # some cells have one class


def framed(rows):
    return pd.DataFrame(rows, columns=list("xyz"))


@pytest.mark.parametrize("cell_size", [40, 4000])
@pytest.mark.parametrize("form", [framed, sp.csr_array])
@pytest.mark.parametrize(
    ("estimator", "y", "methods"),
    [
        (js.NuSVC(nu=0.1, probability=True), LABELS, ["decision_function", "predict_proba"]),
        (js.SVR(kernel=js.Matern(0.5)), X[:, 1], []),
    ],
    ids=["classes", "regression"],
)
def test_every_digit_comes_back(estimator, y, methods, form, cell_size, tmp_path):
    model = js.LocalSVM(estimator, cell_size, overlap=0.1, random_state=3).fit(form(X), y)
    js.save(model, tmp_path / "model")
    loaded = js.load(tmp_path / "model")
    assert repr(loaded) == repr(model)
    for method in ["apply", "predict", *methods]:
        assert (
            getattr(loaded, method)(form(X + 0.1)) == getattr(model, method)(form(X + 0.1))
        ).all()


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("children", np.zeros_like),
        ("children", lambda children: children[::-1]),
        ("directions", lambda directions: directions[:, :2]),
        ("thresholds", lambda thresholds: thresholds[1:]),
        ("support_vectors", lambda vectors: vectors[1:]),
        ("cells", lambda cells: cells[1:]),
    ],
)
def test_a_damaged_tree_is_refused(name, edit, tmp_path):
    js.save(js.LocalSVM(js.SVC(), 40).fit(X, LABELS), path := tmp_path / "model")
    fields = read_fields(path)
    write_fields(fields | {name: edit(fields[name])}, path)
    with pytest.raises(ValueError, match="damaged"):
        js.load(path)


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"Use jaxsvm\.save"):
        js.save_libsvm(js.LocalSVM(js.SVR(), 40).fit(X, X[:, 1]), tmp_path / "model")
    model = js.LocalSVM(js.SVC(kernel=lambda A, B: A @ B.T), 40).fit(X, LABELS)
    with pytest.raises(ValueError, match="is a function"):
        js.save(model, tmp_path / "model")
