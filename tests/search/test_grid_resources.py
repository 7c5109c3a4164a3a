"""What a grid search compiles, stores and leaves running."""

import gc
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from grid_cases import LABELS, X, assert_same_scores, live_bytes, ours_and_theirs
from sklearn.metrics import make_scorer

import jaxsvm as js
from jaxsvm._selection import pool


def svc(library):
    return library.SVC(tol=1e-6)


def join_workers():
    for thread in threading.enumerate():
        if thread.name.startswith("jaxsvm"):
            thread.join()


def test_candidates_folds_and_the_refit_share_one_compilation(compilations):
    js.GridSearchCV(svc(js), {"gamma": [1]}, cv=2, refit=False).fit(X, LABELS)
    compilations.clear()
    grid = [
        {"C": [0.1, 1, np.float32(2)], "gamma": ["scale", "auto", 2, np.float64(3)]},
        {"kernel": [js.RBF(1)], "kernel__gamma": [0.5, 4], "class_weight": ["balanced"]},
    ]
    js.GridSearchCV(svc(js), grid, cv=7).fit(X[:55], LABELS[:55])
    assert compilations == []


def test_twenty_searches_use_flat_memory(compilations):
    search, sizes = js.GridSearchCV(svc(js), {"C": [1, 3], "gamma": [1, 2]}, cv=3), []
    for repeat in range(20):
        search.fit(X, LABELS)
        if repeat in (0, 19):
            join_workers()
            gc.collect()
            sizes.append((live_bytes(), len(compilations), threading.active_count()))
    assert sizes[0] == sizes[1]


def test_each_gram_matrix_is_built_once(monkeypatch):
    built, open_shared = [], pool.open_shared

    def spy(training, store, device):
        built.append((training.kernel.gamma.item(), store))
        return open_shared(training, store, device)

    monkeypatch.setattr(pool, "open_shared", spy)
    js.GridSearchCV(svc(js), {"C": [1, 2, 3], "gamma": [1, 2]}, refit=False).fit(X, LABELS)
    assert built == [(1, True), (2, True)]


@pytest.mark.parametrize("cores", [1, 2, 64])
@pytest.mark.parametrize("memory", [10, 200, 1000, 30_000])
@pytest.mark.parametrize("n_rows", [64, 5000, 11_000, 10**6])
def test_the_budget_is_divided_and_not_multiplied(cores, memory, n_rows):
    training = pool.Training(None, None, np.empty(n_rows), None, None, None, None, n_rows)
    layout = pool.Layout.of(pool.Group(training, js.SMO(cache_size=memory), []), cores, 1)
    stored = layout.matrices * 4 * n_rows**2 / 2**20
    assert stored + layout.threads * layout.solver.memory <= memory
    assert layout.matrices > 0 or 8 * n_rows**2 > memory * 2**20
    assert layout.threads == cores or memory < 32 * cores


def test_a_gram_matrix_over_the_budget_is_never_stored():
    rng, peaks = np.random.default_rng(0), []
    rows = rng.normal(size=(1000, 2))
    y = rows[:, 0] * rows[:, 1] + 0.1 * rng.normal(size=1000) > 0

    def make(library):
        return library.SVC(cache_size=2)

    before, cv = live_bytes(), [(np.arange(700), np.arange(700, 1000))]
    peak = make_scorer(lambda y, guess: peaks.append(live_bytes() - before) or 0)
    scoring = {"right": "accuracy", "peak": peak}
    grid, options = {"C": [0.5, 1]}, {"scoring": scoring, "refit": False, "cv": cv}
    assert_same_scores(*ours_and_theirs(make, grid, y, rows, **options), 0.004)
    assert max(peaks) < 2 * 2**20


def test_ctrl_c_stops_the_threads_and_fits_nothing(monkeypatch):
    solved, solve_paths = [], pool.solve_paths

    def interrupted(*args):
        for result in solve_paths(*args):
            solved.append(result)
            if result is solved[0]:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            yield result

    monkeypatch.setattr(pool, "solve_paths", interrupted)
    search = js.GridSearchCV(svc(js), {"C": np.linspace(1, 2, 300)})
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, LABELS)
    join_workers()
    assert len(solved) < 300
    assert not [name for name in vars(search) if name.endswith("_")]


def test_the_progress_bar_counts_fits(capsys):
    js.GridSearchCV(svc(js), {"C": [1, 2]}, cv=3).fit(X, LABELS)
    assert capsys.readouterr().err == ""
    js.GridSearchCV(svc(js), {"C": [1, 2]}, cv=3, verbose=True).fit(X, LABELS)
    assert "6/6" in capsys.readouterr().err


def test_fits_side_by_side_as_on_a_gpu(monkeypatch):
    # Four lanes for nine fits: lanes change paths midway, and one stays spare.
    layout = pool.Layout(threads=1, lanes=4, solver=js.SMO(tol=1e-6), matrices=1)
    monkeypatch.setattr(pool.Layout, "of", lambda *_: layout)
    grid = {"C": [0.3, 1, 3], "gamma": [2]}
    ours, theirs = ours_and_theirs(svc, grid, return_train_score=True)
    assert_same_scores(ours, theirs)
    expected = theirs.best_estimator_.intercept_
    np.testing.assert_allclose(ours.best_estimator_.intercept_, expected, atol=1e-4)


ON_TWO_DEVICES = """
import pickle
import jax
jax.config.update("jax_num_cpu_devices", 3)
from grid_cases import *
from sklearn.base import clone
from jaxsvm._selection import pool

used, solve_paths = set(), pool.solve_paths
pool.solve_paths = lambda opened, *rest: (
    used.update(opened.source.stored.devices()) or solve_paths(opened, *rest)
)
devices, grid = jax.devices("cpu")[1:], {"C": [0.3, 1], "gamma": [2]}
ours = clone(js.GridSearchCV(js.SVC(), grid, cv=3, devices=devices)).fit(X, LABELS)
assert used == set(devices), used
assert_same_scores(ours, model_selection.GridSearchCV(svm.SVC(), grid, cv=3).fit(X, LABELS))
assert pickle.loads(pickle.dumps(ours)).best_params_ == ours.best_params_
"""


def test_candidates_spread_over_devices():
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], cwd=Path(__file__).parent, check=True)


ON_TWO_HOSTS = """
import sys, warnings
import jax
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from grid_cases import *
from sklearn.metrics import accuracy_score, make_scorer

warnings.simplefilter("ignore")
calls, grid = [], {"C": [1, 3], "gamma": [-1, 1, 2, 4]}
scoring = make_scorer(lambda y, guess: calls.append(1) or accuracy_score(y, guess))
ours = js.GridSearchCV(js.SVC(), grid, cv=3, scoring=scoring, devices=jax.devices()).fit(X, LABELS)
theirs = model_selection.GridSearchCV(svm.SVC(), grid, cv=3).fit(X, LABELS)
assert len(calls) == [6, 12][jax.process_index()]
assert_same_scores(ours, theirs)
assert list(ours.cv_results_["status"] == "failed") == [1, 0, 0, 0] * 2
assert ours.best_params_ == theirs.best_params_
assert list(ours.best_estimator_.n_support_) == list(theirs.best_estimator_.n_support_)
"""


def test_two_hosts_share_the_candidates_and_both_get_every_score():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command, folder = [sys.executable, "-c", ON_TWO_HOSTS, address], Path(__file__).parent
    hosts = [subprocess.Popen([*command, number], cwd=folder) for number in "01"]
    try:
        assert [host.wait(600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
