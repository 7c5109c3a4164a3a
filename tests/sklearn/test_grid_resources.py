"""What a grid search compiles, stores and leaves running."""

import gc
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from grid_cases import LABELS, X, assert_same_scores, live_bytes, ours_and_theirs
from sklearn.metrics import make_scorer

import jaxsvm as js
from jaxsvm._fit import pipeline
from jaxsvm._fit.formulations import CSVC
from jaxsvm._fit.training import Training
from jaxsvm._gram.dense import DenseRows
from jaxsvm._gram.matrix import Stored
from jaxsvm._qp.status import NO_FAULT
from jaxsvm._runtime import device
from jaxsvm._runtime.shards import RowSharding
from jaxsvm._solvers import lanes, phases


def svc(library):
    return library.SVC(tol=1e-6)


def join_workers():
    # Ctrl-C may have come while a thread was being started, and such a one cannot be joined.
    while any(thread.name.startswith("jaxsvm") for thread in threading.enumerate()):
        time.sleep(0.01)


@pytest.fixture
def array_bytes():
    """A function that counts the bytes in JAX's arrays and in NumPy's new ones."""

    def count():
        only_numpy = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        traces = tracemalloc.take_snapshot().filter_traces(only_numpy).traces
        return live_bytes() + sum(trace.size for trace in traces)

    tracemalloc.start()
    yield count
    tracemalloc.stop()


def test_candidates_folds_and_the_refit_share_one_compilation(compilations):
    js.GridSearchCV(svc(js), {"gamma": [1]}, cv=2, refit=False).fit(X, LABELS)
    compilations.clear()
    grid = [
        {"C": [0.1, 1, np.float32(2)], "gamma": ["scale", "auto", 2, np.float64(3)]},
        {"kernel": [js.RBF(1)], "kernel__gamma": [0.5, 4], "class_weight": ["balanced"]},
    ]
    js.GridSearchCV(svc(js), grid, cv=7).fit(X[:55], LABELS[:55])
    assert compilations == []


def test_twenty_searches_use_flat_memory(compilations, array_bytes):
    search, sizes = js.GridSearchCV(svc(js), {"C": [1, 3], "gamma": [1, 2]}, cv=3), []
    for repeat in range(20):
        search.fit(X, LABELS)
        if repeat in (0, 19):
            join_workers()
            gc.collect()
            sizes.append((array_bytes(), len(compilations), threading.active_count()))
    assert sizes[0] == sizes[1]


def test_each_gram_matrix_is_built_once(monkeypatch, on_cpu):
    built, source = [], pipeline.HostSource

    def spy(kernel, rows, used, store, *rest):
        built.append((float(kernel.gamma), store))
        return source(kernel, rows, used, store, *rest)

    monkeypatch.setattr(pipeline, "HostSource", spy)
    wide = np.tile(X, 25) / 5  # entries of narrow rows are cheaper to compute than to store
    js.GridSearchCV(svc(js), {"C": [1, 2, 3], "gamma": [1, 2]}, refit=False).fit(wide, LABELS)
    assert built == [(1, True), (2, True)]


@pytest.mark.parametrize("cores", [1, 2, 64])
@pytest.mark.parametrize("memory", [10, 200, 1000, 30_000])
@pytest.mark.parametrize("n_rows", [64, 5000, 11_000, 10**6])
def test_the_budget_is_divided_and_not_multiplied(cores, memory, n_rows, monkeypatch, on_cpu):
    stores, budgets = [], []
    source = SimpleNamespace(fault=NO_FAULT, scales=None, takes_batches=True)
    source.count_lanes, source.solver_for = lambda _: 1, lambda *_: None
    monkeypatch.setattr(pipeline, "HostSource", lambda *given: stores.append(given[3]) or source)
    monkeypatch.setattr(pipeline, "find_copies", lambda *_: None)
    monkeypatch.setattr(pipeline, "_solve_tracks", lambda _, s, *rest: budgets.append(s.megabytes))
    rows, ones = DenseRows(np.broadcast_to(0.0, (n_rows, 500))), np.ones(n_rows)
    path = pipeline.Path(ones, [CSVC(1.0)] * 10, [None] * 10, None)
    training = Training(js.RBF(), rows, ones, ones, CSVC(1.0))
    group = pipeline.Group(training, js.SMO(cache_size=memory), [path])
    jobs = list(pipeline._jobs(group, cores, None, RowSharding(), None))
    [job] = filter(None, jobs)
    job()

    # None waits for every running job. Else one more is queued, and the next group is prepared.
    threads = cores if jobs[-1] else 1
    matrices = stores[0] * (cores + 2 if all(jobs) else 1)
    assert matrices * 4 * n_rows**2 / 2**20 + threads * budgets[0] <= memory
    assert matrices > 0 or 8 * n_rows**2 > memory * 2**20
    assert threads == cores or memory < 32 * cores


@pytest.mark.parametrize("megabytes", [2, 200])
def test_a_gram_matrix_is_stored_only_within_the_budget(megabytes, monkeypatch, on_cpu):
    rng, shapes, create = np.random.default_rng(0), [], Stored.of
    rows = rng.normal(size=(1000, 2))
    y = rows[:, 0] * rows[:, 1] + 0.1 * rng.normal(size=1000) > 0
    monkeypatch.setattr(Stored, "of", lambda matrix: shapes.append(len(matrix)) or create(matrix))
    cv = [(np.arange(700), np.arange(700, 1000))]
    grid = {"C": np.linspace(0.5, 1, 60)}  # enough fits for storing to pay
    searches = ours_and_theirs(
        lambda library: library.SVC(cache_size=megabytes), grid, y, rows, refit=False, cv=cv
    )
    assert_same_scores(*searches, 0.004)
    assert shapes == ([1000] if megabytes > 8 else [])


def test_a_search_holds_no_more_arrays_than_its_budget(array_bytes):
    rng, peaks = np.random.default_rng(0), []
    rows = rng.normal(size=(1000, 2))
    y = rows[:, 0] * rows[:, 1] + 0.1 * rng.normal(size=1000) > 0
    before, cv = array_bytes(), [(np.arange(700), np.arange(700, 1000))]
    peak = make_scorer(lambda y, guess: peaks.append(array_bytes() - before) or 0)
    grid, options = {"C": [0.5, 1]}, {"scoring": peak, "refit": False, "cv": cv}
    js.GridSearchCV(js.SVC(cache_size=2), grid, **options).fit(rows, y)
    assert max(peaks) < 2 * 2**20


def test_ctrl_c_stops_the_threads_and_fits_nothing(monkeypatch):
    solved, solve = [], phases.solve

    def interrupted(*args, **options):
        solved.append(result := solve(*args, **options))
        if result is solved[0]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return result

    monkeypatch.setattr(phases, "solve", interrupted)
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
    batches, solve = [], lanes.solve_in_lanes
    monkeypatch.setattr(device, "_CPU", device._GPU)
    monkeypatch.setattr(pipeline, "_FEWEST_ROWS_FOR_LANES", 0)
    monkeypatch.setattr(lanes, "solve_in_lanes", lambda *a: batches.append(len(a[3])) or solve(*a))
    grid = {"C": [0.3, 1, 3], "gamma": [2]}
    ours, theirs = ours_and_theirs(
        lambda library: library.SVC(tol=1e-6, cache_size=20_000), grid, return_train_score=True
    )
    assert batches == [3, 3, 3, 1]  # three folds for each C, and then the refit
    assert_same_scores(ours, theirs)
    expected = theirs.best_estimator_.intercept_
    np.testing.assert_allclose(ours.best_estimator_.intercept_, expected, atol=1e-4)


ON_TWO_DEVICES = """
import json, pickle, sys
import jax
jax.config.update("jax_num_cpu_devices", 3)
from grid_cases import *
from sklearn.base import clone
from jaxsvm._solvers import inner_loop

used, leaf = set(), inner_loop._leaf
inner_loop._leaf = lambda *a, **k: used.update((result := leaf(*a, **k))[0].devices()) or result
devices, grid = jax.devices("cpu")[1:], json.loads(sys.argv[1])
ours = clone(js.GridSearchCV(js.SVC(), grid, cv=3, devices=devices)).fit(X, LABELS)
assert used == set(devices), used
assert_same_scores(ours, model_selection.GridSearchCV(svm.SVC(), grid, cv=3).fit(X, LABELS))
assert pickle.loads(pickle.dumps(ours)).best_params_ == ours.best_params_
"""


@pytest.mark.parametrize("grid", [{"C": [0.3, 1], "gamma": [2]}, {"gamma": [1, 2]}], ids=str)
def test_candidates_spread_over_devices(grid):
    command = [sys.executable, "-c", ON_TWO_DEVICES, json.dumps(grid)]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)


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
