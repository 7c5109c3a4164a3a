"""The pictures show the model's own numbers, and users' text stays text."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxsvm as js
from jaxsvm import plot

X, THREE = make_blobs(45, centers=3, cluster_std=0.7, random_state=0)
SIGNS = np.where(THREE == 0, 1, -1)


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()  # bad mathtext would raise here


def contours(ax, level):
    sets = (c for c in ax.collections if isinstance(c, ContourSet) and c.levels[0] == level)
    return [np.concatenate(c.allsegs[0]) for c in sets]


def rings(ax):
    return np.asarray(ax.collections[-1].get_offsets())


def test_a_pure_models_boundary_margins_and_support(ax):
    model = js.fit_svc(js.RBF(0.2), X, SIGNS, C=10)
    assert plot.decision_boundary(model, X, SIGNS, ax=ax, resolution=60) is ax
    lines = [*contours(ax, 0), *contours(ax, 1)]
    for line, level in zip(lines, (0, -1, 1), strict=True):
        assert_allclose(model.decision_function(np.resize(line, (3600, 2))), level, atol=0.02)
    assert_allclose(rings(ax), X[model.support])


def test_a_multiclass_pipeline_with_awkward_names(ax):
    frame, names = pd.DataFrame(X, columns=[r"$\oops$", "_b"]), [r"$\bad$", "_hidden", "c"]
    model = make_pipeline(StandardScaler(), js.SVC(C=10)).fit(frame, np.take(names, THREE))
    plot.decision_boundary(model, frame, np.take(names, THREE), ax=ax, resolution=30)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [*names, "support vector"]
    assert ax.get_xlabel() == r"$\oops$" and model[-1].decision_function_shape == "ovr"
    assert_array_equal(rings(ax), X[np.sort(model[-1].support_)])
    for name, margin in zip(names, contours(ax, 1), strict=True):
        assert set(model.predict(pd.DataFrame(margin, columns=frame.columns))) == {name}


def test_one_class_has_a_boundary_and_no_margin(ax):
    model = js.OneClassSVM(nu=0.2).fit(X)
    plot.decision_boundary(model, X, ax=ax, resolution=30)
    assert_allclose(model.decision_function(contours(ax, 0)[0]), 0, atol=0.05)
    assert not contours(ax, 1)
    assert_array_equal(rings(ax), model.support_vectors_)


def test_the_view_stays_where_the_kernel_is_defined(ax):
    shifted = X - X.min(axis=0)
    model = js.fit_svc(js.RBF(0.2), shifted, SIGNS).replace(kernel=js.ChiSquare())
    plot.decision_boundary(model, shifted, SIGNS, ax=ax, resolution=10)
    assert ax.get_xlim()[0] == ax.get_ylim()[0] == 0


def test_what_has_no_picture_is_refused(ax):
    with pytest.raises(ValueError, match="two columns"):
        plot.decision_boundary(js.SVC(), np.ones((4, 3)), ax=ax)
    with pytest.raises(ValueError, match="regressor"):
        plot.decision_boundary(js.SVR(), X, ax=ax)
    with pytest.raises(ValueError, match="for each cell"):
        plot.decision_boundary(js.LocalSVM(js.SVC()), X, ax=ax)
    with pytest.raises(ValueError, match="not fitted"):
        plot.decision_boundary(js.SVC(), X, ax=ax)
    with pytest.raises(ValueError, match="Pass a fitted search"):
        plot.score_map(js.GridSearchCV(js.SVC(), {}), ax=ax)
    with pytest.raises(ValueError, match=r"Set x and y from \['C'\]"):
        plot.score_map({"params": [{"C": 1}], "mean_test_score": [1.0]}, ax=ax)


def test_gram_matrix(ax):
    plot.gram_matrix(js.RBF(0.1), [[1, 2], [4, 5]], labels=[r"$\oops$", "_C"], ax=ax)
    assert [text.get_text() for text in ax.texts] == ["1", "0.1653", "0.1653", "1"]
    assert [text.get_text() for text in ax.get_xticklabels()] == [r"$\oops$", "_C"]


def test_score_map_takes_the_best_of_other_parameters_behind_a_prefix(ax):
    grid = {
        "svc__C": [10, 0.01],
        "svc__gamma": ["scale", 100, 0.01],
        "svc__kernel": ["rbf", "poly"],
    }
    search = GridSearchCV(make_pipeline(svm.SVC(degree=1)), [grid, {"svc__C": [1e-3]}], cv=2)
    scores = search.fit(X, THREE).cv_results_["mean_test_score"][:12].reshape(2, 3, 2)
    cells = plot.score_map(search, ax=ax).images[0].get_array()
    assert_array_equal(cells, scores.max(axis=2)[::-1, ::-1])
    assert [text.get_text() for text in ax.get_xticklabels()] == ["0.01", "100", "scale"]
    column, row = ax.lines[0].get_xydata()[0].astype(int)
    assert cells[row, column] == search.best_score_


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([1 / 32, 1 / 8, 1 / 2, r"$\oops$"], ["$2^{-5}$", "$2^{-3}$", "$2^{-1}$", r"$\oops$"]),
        (np.logspace(-1, 0, 3), ["$10^{-1}$", "$10^{-0.5}$", "$10^{0}$"]),
        ([1, 3, 9], ["$3^{0}$", "$3^{1}$", "$3^{2}$"]),
        ([1, 2, 3], ["1", "2", "3"]),
        ([0, 1, np.inf], ["0", "1", "inf"]),
    ],
)
def test_score_map_names_a_geometric_grid_by_powers(values, names, ax):
    params = [{"C": value, "gamma": value} for value in values]
    plot.score_map({"params": params, "mean_test_score": np.arange(len(values))}, ax=ax)
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        assert [label.get_text() for label in labels] == names
        assert [label.get_parse_math() for label in labels] == ["^" in name for name in names]


def test_score_map_leaves_a_failed_candidate_blank(ax):
    params = [{"C": C, "gamma": 1.0} for C in (1, 2)]
    plot.score_map({"params": params, "mean_test_score": [np.nan, 0.5]}, ax=ax)
    assert ax.images[0].get_array().mask.tolist() == [[True], [False]]


def test_tuning_history(ax):
    history = {"loss": [3.0, 1.0, 2.0], r"_$\oops$": [[1, 1], [0.1, 2], [0.01, 4]]}
    plot.tuning_history(history, r"_$\oops$", ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines[:2]] == [[1, 0.1, 0.01], [1, 2, 4]]
    assert ax.get_yscale() == "log" and ax.lines[2].get_xdata()[0] == 1
    assert ax.get_legend().get_texts()[0].get_text() == r"_$\oops$[0]"
    new = plot.tuning_history(history)
    assert list(new.lines[0].get_ydata()) == history["loss"]
    plt.close(new.figure)


def test_feature_relevances_of_a_known_function(ax):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(400, 3)), columns=["weak", r"$\oops$", "noise"])
    model = make_pipeline(StandardScaler(), js.SVR(kernel="linear", epsilon=0.001))
    plot.feature_relevances(model.fit(frame, frame @ [1, -3, 0]), frame, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"$\oops$", "weak", "noise"]
    assert_allclose([bar.get_width() / 2**0.5 for bar in ax.patches], [3, 1, 0], 0.1, 0.01)


def test_feature_relevances_show_the_top_of_a_wide_sparse_table(ax):
    rows = sparse.coo_array(np.c_[np.zeros((45, 30)), X])
    plot.feature_relevances(js.fit_multiclass(js.RBF(), rows, THREE), rows, ax=ax)
    assert len(ax.patches) == 20
    assert {label.get_text() for label in ax.get_yticklabels()[:2]} == {"30", "31"}


def test_feature_relevances_of_text_and_missing_values_behind_a_pipeline(ax):
    numbers = np.where(np.arange(45) % 9, X[:, 0], np.nan)
    frame = pd.DataFrame({"fixed": 3, "number": numbers, "word": np.array(["a", "b", "c"])[THREE]})
    encoder = make_column_transformer((OneHotEncoder(), ["word"]), remainder=SimpleImputer())
    model = make_pipeline(encoder, js.SVR(kernel="linear", C=100, epsilon=0.001))
    plot.feature_relevances(model.fit(frame, 5 * SIGNS + X[:, 0] / 2), frame, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["word", "number", "fixed"]
    assert ax.patches[1].get_width() > ax.patches[2].get_width() == 0
