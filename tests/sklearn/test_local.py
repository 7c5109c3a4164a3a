"""LocalSVM, against LIBSVM fitted to each cell's rows."""

import pickle
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import jaxsvm as js
from jaxsvm._fit.cells import grow
from jaxsvm._runtime import device
from jaxsvm._sklearn.progress import ProgressBar
from jaxsvm._solvers import lanes

rng = np.random.default_rng(0)
X, Z = (rng.normal(size=(n, 3)) * [3, 1, 1] for n in (400, 150))
TARGET = X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=len(X))
SIGNS, WEIGHT = np.where(TARGET > 0, "up", "down"), rng.uniform(0.5, 2, len(X))
# Along the widest column, so that cells have one, two and three of the four classes.
BANDS = np.array(list("dbca"))[np.digitize(X[:, 0] + 0.1 * X[:, 1], [0, 0.5, 3.5])]


def rows_of(model, rows=X):
    settings = model.cell_size, model.overlap, np.random.RandomState(0)
    return grow(rows, np.arange(rows.shape[0]), *settings)[1]


def outputs(model, queries):
    return getattr(model, "decision_function", model.predict)(queries)


@pytest.mark.parametrize(
    ("name", "y", "settings"),
    [("SVC", SIGNS, {}), ("NuSVC", SIGNS, {"nu": 0.3}), ("SVR", TARGET, {}), ("NuSVR", TARGET, {})],
    ids=["SVC", "NuSVC", "SVR", "NuSVR"],
)
def test_each_cell_is_libsvms_model_of_its_rows(name, y, settings):
    weight = np.ones(len(X)) if "Nu" in name else WEIGHT
    model = js.LocalSVM(getattr(js, name)(tol=1e-6, **settings), 100).fit(X, y, weight)
    reference = getattr(svm, name)(tol=1e-6, gamma=1 / 3 / variance(weight), **settings)
    assert np.bincount(model.apply(X)).tolist() == [100] * 4
    for number, rows in enumerate(rows_of(model)):
        own = model.apply(Z) == number
        expected = outputs(reference.fit(X[rows], y[rows], weight[rows]), Z[own])
        np.testing.assert_allclose(outputs(model, Z)[own], expected, atol=2e-3)


def variance(weight):
    return np.cov(X.ravel(), aweights=weight.repeat(3), ddof=0)


def test_one_cell_is_exactly_the_estimator():
    estimator = js.SVC(probability=True, class_weight="balanced")
    model, exact = js.LocalSVM(estimator).fit(X, BANDS), clone(estimator).fit(X, BANDS)
    for method in ("predict", "decision_function", "predict_proba"):
        assert (getattr(model, method)(Z) == getattr(exact, method)(Z)).all()


def test_a_cell_borrows_the_rows_nearest_to_it():
    line = rng.permutation(160).astype(float)[:, None]
    tree, cells = grow(line, np.arange(160), 40, 0.25, np.random.RandomState(0))
    spans = sorted((line[rows].min(), line[rows].max(), len(rows)) for rows in cells)
    assert [size for *_, size in spans] == [50] * 4
    np.testing.assert_allclose(
        np.array(spans)[:, :2], [[0, 49], [35, 84], [75, 124], [110, 159]], atol=1
    )
    assert all(np.isin(own, cells[number]).all() for number, own in tree.route(line))


@pytest.mark.parametrize("kind", [js.SVC, js.NuSVC])
def test_outputs_line_up_where_cells_lack_classes(kind):
    model = js.LocalSVM(kind(probability=True, break_ties=True), 70).fit(X, BANDS)
    assert {len(cell.classes_) for cell in model.estimators_} >= {1, 2, 3}
    predicted, probabilities = model.predict(X), model.predict_proba(X)
    assert model.classes_.tolist() == list("abcd") and np.mean(predicted == BANDS) > 0.9
    assert (model.classes_[model.decision_function(X).argmax(axis=1)] == predicted).all()
    assert np.mean(model.classes_[probabilities.argmax(axis=1)] == BANDS) > 0.9
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert np.isfinite(model.predict_log_proba(X)).all()


def test_pairs_line_up_where_cells_lack_classes():
    settings = {"gamma": 0.5, "tol": 1e-6, "decision_function_shape": "ovo"}
    model = js.LocalSVM(js.SVC(**settings), 70).fit(X, BANDS)
    for number, rows in enumerate(rows_of(model)):
        queries = Z[model.apply(Z) == number]
        values = model.decision_function(queries)
        for column, (first, second) in enumerate(["ab", "ac", "ad", "bc", "bd", "cd"]):
            pair = rows[np.isin(BANDS[rows], [first, second])]
            expected = int(first in BANDS[rows]) - int(second in BANDS[rows])
            if len(set(BANDS[pair])) == 2:
                expected = -svm.SVC(**settings).fit(X[pair], BANDS[pair]).decision_function(queries)
            np.testing.assert_allclose(values[:, column], expected, atol=1e-3)


def test_cells_of_one_class_among_two():
    model = js.LocalSVM(js.SVC(), 50).fit(X, X[:, 0] > 0)
    assert {-1.0, 1.0} < set(model.decision_function(Z))
    assert ((model.decision_function(Z) > 0) == model.predict(Z)).all()
    assert model.score(Z, Z[:, 0] > 0) > 0.9


def test_repeated_rows_stay_together_beside_constant_columns():
    rows = np.c_[np.r_[np.zeros((5000, 3)), X[:20].repeat(30, axis=0)], np.full(5600, 1e6)]
    y = np.r_[np.arange(5000) % 4 == 0, (TARGET[:20] > 0).repeat(30)]
    model = js.LocalSVM(js.SVC(C=100, gamma=1), 100).fit(rows, y)
    cells = model.apply(rows)
    assert np.ptp(cells[:5000]) == 0 and not np.ptp(cells[5000:].reshape(20, 30), axis=1).any()
    assert np.sort(np.bincount(cells))[-2] <= 100
    assert (model.predict(rows[4999:]) == y[4999:]).all()
    with pytest.warns(ConvergenceWarning, match="In 1 of 2 cells: nu leaves no margin"):
        equal = np.r_[np.zeros(100), np.arange(100) + 500][:, None]
        model = js.LocalSVM(js.NuSVC(nu=0.1), 100, overlap=0).fit(equal, np.r_[y[:100], [0] * 100])
    assert model.predict([[0]]) == 0


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_a_huge_constant_column_leaves_the_cells_as_they_are(form):
    model = js.LocalSVM(js.SVC(gamma=0.5), np.uint8(100))
    stamped = form(np.c_[X, np.full(len(X), 1.7e18)])
    assert (model.fit(stamped, SIGNS).apply(stamped) == model.fit(X, SIGNS).apply(X)).all()


def test_rows_of_no_weight_are_left_out_and_balance_goes_by_all_rows():
    model, kept = js.LocalSVM(js.SVC(class_weight="balanced"), 100), WEIGHT > 1
    weighted, fewer = clone(model).fit(X, BANDS, kept), clone(model).fit(X[kept], BANDS[kept])
    np.testing.assert_allclose(outputs(weighted, Z), outputs(fewer, Z), atol=1e-2)
    for cell in fewer.estimators_:
        counts = [np.sum(BANDS[kept] == label) for label in cell.classes_]
        np.testing.assert_allclose(cell.class_weight_ * counts, kept.sum() / 4)


def test_every_form_of_input_and_kernel_gives_the_same_model():
    def fitted(rows, kernel="laplacian"):
        return js.LocalSVM(js.SVR(kernel=kernel, gamma=0.5, tol=1e-6), 100).fit(rows, TARGET)

    expected = fitted(X).predict(Z)
    for form in (sp.csr_matrix, sp.coo_array, np.asfortranarray, pd.DataFrame, np.ndarray.tolist):
        np.testing.assert_allclose(fitted(form(X)).predict(form(Z)), expected, atol=1e-4)
    for kernel in (js.Laplacian(0.5), lambda A, B: laplacian_kernel(A, B, 0.5)):
        np.testing.assert_allclose(fitted(X, kernel).predict(sp.csr_array(Z)), expected, atol=1e-4)


def test_a_float32_file_is_not_copied_whole(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (40_000, 256))
    rows[:] = rng.random(rows.shape, np.float32)
    rows[:, 0] += 100 * (y := np.arange(len(rows)) % 2)
    weight = np.arange(len(rows)) > 1
    tracemalloc.start()
    try:
        model = js.LocalSVM(js.SVC(), 500, overlap=0).fit(rows, y, weight)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 3 and model.score(rows, y) == 1


def test_an_accelerator_solves_cells_side_by_side(monkeypatch):
    model = js.LocalSVM(js.SVC(tol=1e-5), 100)
    expected, counts, solve = (
        clone(model).fit(X, SIGNS).decision_function(Z),
        [],
        lanes.solve_in_lanes,
    )
    monkeypatch.setattr(device, "_CPU", device._GPU)
    monkeypatch.setattr("jaxsvm._fit.pipeline._FEWEST_ROWS_FOR_LANES", 0)
    monkeypatch.setattr(lanes, "solve_in_lanes", lambda *a: counts.append(len(a[3])) or solve(*a))
    np.testing.assert_allclose(model.fit(X, SIGNS).decision_function(Z), expected, atol=1e-3)
    assert counts == [4]


def test_a_search_tunes_it_in_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), js.LocalSVM(js.SVC(), 100))
    grid = {"localsvm__estimator__gamma": [1e-4, 0.5]}
    search = js.GridSearchCV(pipeline, grid, cv=2, scoring="roc_auc").fit(X, SIGNS)
    assert is_classifier(search) and search.best_index_ == 1 and search.best_score_ > 0.75
    assert (pickle.loads(pickle.dumps(search)).predict(Z) == search.predict(Z)).all()


def test_progress_counts_cells_and_an_interrupted_fit_changes_nothing(monkeypatch, capsys):
    model = js.LocalSVM(js.SVR(verbose=True), 100).fit(X, TARGET)
    before = model.predict(Z)
    assert "4/4" in capsys.readouterr().err

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "show", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :2], -TARGET)
    assert (model.predict(Z) == before).all()


def test_cells_that_stop_early_give_one_warning():
    with pytest.warns(ConvergenceWarning, match="In 4 of 4 cells") as caught:
        js.LocalSVM(js.SVC(max_iter=2), 100).fit(X, SIGNS)
    assert len(caught) == 1


def test_a_search_ranks_unconverged_cells_last():
    search = js.GridSearchCV(js.LocalSVM(js.SVC(), 100), {"estimator__max_iter": [2, -1]}, cv=2)
    with pytest.warns(ConvergenceWarning):
        search.fit(X, SIGNS)
    assert list(search.cv_results_["status"]) == ["max_iter", "converged"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (js.LocalSVM(svm.SVC()), "must be jaxsvm's SVC"),
        (js.LocalSVM(js.OneClassSVM()), "must be jaxsvm's SVC"),
        (js.LocalSVM(js.SVC(kernel="precomputed")), "by their features"),
        (js.LocalSVM(js.SVC(), 0.5), "'cell_size' parameter"),
        (js.LocalSVM(js.SVC(), overlap=-1), "'overlap' parameter"),
        (js.LocalSVM(js.SVC(C=0)), "'C' parameter"),
        (js.LocalSVM(js.SVC(kernel="chi2"), 100), "Negative values"),
        (js.LocalSVM(js.SVC(class_weight={"up": 0, "down": 1}), 100), "class"),
    ],
)
def test_bad_settings_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, SIGNS)


def test_probabilities_must_be_asked_for_before_the_fit():
    model = js.LocalSVM(js.SVC(), 100).fit(X, SIGNS)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="probability=False"):
        model.set_params(estimator__probability=True).predict_proba(Z)


def expected_failures(model):
    names = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    return dict.fromkeys(names if model.cell_size < 4000 else [], "cells count rows, not weights")


@estimator_checks.parametrize_with_checks(
    [js.LocalSVM(js.SVC(tol=1e-11)), js.LocalSVM(js.SVC(), 16), js.LocalSVM(js.SVR(), 16)],
    expected_failed_checks=expected_failures,
)
def test_check_estimator(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    estimator_checks.check_dataframe_column_names_consistency("LocalSVM", js.LocalSVM(js.SVC(), 50))


ON_TWO_HOSTS = """
import sys
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import numpy as np, pytest, jaxsvm as js
from jaxsvm._fit import pipeline

X = np.random.default_rng(0).random((160, 2))
y, used, jobs = np.arange(160) % 2, [], pipeline._jobs
alone = js.LocalSVM(js.SVC(), 20).fit(X, y)
pipeline._jobs = lambda *given: used.append(given[2]) or jobs(*given)
shared = js.LocalSVM(js.SVC(devices=jax.devices()), 20).fit(X, y)
assert used == jax.local_devices() * 2
assert (shared.decision_function(X) == alone.decision_function(X)).all()
X[X[:, 0].argmax(), 1] = -1e-9  # in one host's cells
with pytest.raises((ValueError, RuntimeError), match="column 1"):
    shared.set_params(estimator__kernel="chi2", overlap=0).fit(X, y)
"""


def test_hosts_and_their_devices_share_the_cells():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command, folder = [sys.executable, "-c", ON_TWO_HOSTS, address], Path(__file__).parent
    hosts = [subprocess.Popen([*command, number], cwd=folder) for number in "01"]
    try:
        assert [host.wait(100) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
