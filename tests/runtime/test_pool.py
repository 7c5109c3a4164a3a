"""The worker pool: its threads, their device, and what it leaves behind."""

import os
import threading

import numpy as np
import pytest
import sklearn.svm
from threadpoolctl import threadpool_info, threadpool_limits

import jaxsvm as js
from jaxsvm._runtime import pool
from jaxsvm._solvers import phases

pytestmark = pytest.mark.usefixtures("on_cpu")

X, Y = np.random.default_rng(0).normal(size=(3300, 3)), np.arange(3300) % 6  # too large to batch
X[:, 0] += Y
USES = {
    "function": lambda: js.fit_multiclass(js.RBF(0.5), X, Y),
    "estimator": lambda: js.SVC().fit(X, Y),
    "search": lambda: js.GridSearchCV(
        js.SVC(), {"C": [1, 2]}, refit=False, error_score="raise"
    ).fit(X, Y < 3),
    "one problem": lambda: js.fit_svc(js.RBF(0.5), X, np.sign(Y - 2.5)),
}


def set_cores(monkeypatch, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)


def observe(monkeypatch, look):
    """A list that gains what `look` returns at the start of each solve."""
    found, solve = [], phases.solve
    monkeypatch.setattr(phases, "solve", lambda *a, **k: found.append(look()) or solve(*a, **k))
    return found


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_an_odd_number_of_pairs_on_threads_agrees_with_libsvm(monkeypatch):
    set_cores(monkeypatch, 2)
    workers = observe(monkeypatch, threading.current_thread)
    model = js.fit_multiclass(js.RBF(0.5), X, Y, solver=js.SMO(tol=1e-5))
    assert len(set(workers)) == 2
    theirs = sklearn.svm.SVC(gamma=0.5, tol=1e-6, decision_function_shape="ovo").fit(X, Y)
    values = (fitted.decision_function(X[:50]) for fitted in (model, theirs))
    np.testing.assert_allclose(*values, atol=1e-3)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    results = []
    for cores in (1, 2, 5):
        set_cores(monkeypatch, cores)
        fitted = js.SVC().fit(X, Y)
        results.append([fitted.dual_coef_, fitted.intercept_, fitted.decision_function(X)])
    np.testing.assert_equal(results[1:], results[:-1])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize("use", USES)
def test_a_process_that_is_held_to_one_core_starts_no_workers(use, monkeypatch):
    workers, cores = observe(monkeypatch, threading.current_thread), os.sched_getaffinity(0)
    USES[use]()  # XLA's own threads start now, and so keep every core
    workers.clear()
    os.sched_setaffinity(0, {min(cores)})
    try:
        USES[use]()
    finally:
        os.sched_setaffinity(0, cores)
    assert set(workers) == {threading.current_thread()}


def test_n_jobs_counts_the_allowed_cores_and_pools_do_not_nest(monkeypatch):
    set_cores(monkeypatch, 3)
    assert [pool.count_threads(n) for n in (None, -1, -2, -9, 1, 5)] == [3, 3, 2, 1, 1, 5]
    assert pool.map_in_order(lambda k: (k, pool.count_threads()), range(9), 3) == [
        (k, 1) for k in range(9)
    ]


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("use", USES)
def test_blas_has_one_thread_in_a_fit_and_the_users_afterwards(use, error, monkeypatch):
    set_cores(monkeypatch, 2)
    during = []

    def look():
        during.append(blas_threads())
        if error and len(during) == 1:
            raise error

    observe(monkeypatch, look)
    with threadpool_limits(2, "blas"):
        if blas_threads() != {2}:
            pytest.skip("This BLAS has no threads to limit.")
        if error:
            with pytest.raises(error):
                USES[use]()
        else:
            USES[use]()
        assert during[0] == {1} and blas_threads() == {2}
        for thread in threading.enumerate():
            if thread.name.startswith("jaxsvm"):
                thread.join(30)
                assert not thread.is_alive()
        assert blas_threads() == {2}


ON_THE_CHOSEN_DEVICE = """
import os
import jax
import numpy as np
jax.config.update("jax_num_cpu_devices", 3)
import jaxsvm as js
from jaxsvm._solvers import inner_loop

os.sched_getaffinity = lambda _: {0, 1}
X, y = np.random.default_rng(0).normal(size=(300, 3)), np.arange(300) % 4
used, leaf, chosen = set(), inner_loop._leaf, jax.devices("cpu")[2]
inner_loop._leaf = lambda *a, **k: used.update((result := leaf(*a, **k))[0].devices()) or result

def check(name):
    assert used == {chosen}, (name, used)
    used.clear()

with jax.default_device(chosen):
    assert js.fit_multiclass(js.RBF(), X, y).coef.devices() == {chosen}
    check("a function by default")
    js.SVC().fit(X, y)
    check("an estimator by default")
    js.GridSearchCV(js.SVC(), {"C": [1, 2]}).fit(X, y)
    check("a search by default")
js.SVC(devices=[chosen]).fit(X, y)
check("an estimator's devices")
js.GridSearchCV(js.SVC(), {"C": [1, 2]}, devices=[chosen]).fit(X, y)
check("a search's devices")
assert js.fit_multiclass(js.RBF(), jax.device_put(X, chosen), y).coef.devices() == {chosen}
check("the device of X")
"""


def test_workers_use_the_chosen_device(run_script):
    run_script(ON_THE_CHOSEN_DEVICE)
