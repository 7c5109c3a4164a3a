"""Uses that could abort or hang a process. Most run in one of their own, with a time limit."""

import multiprocessing
import os
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from small_problems import problem

import jaxsvm as js
from jaxsvm._runtime import programs

pytestmark = pytest.mark.usefixtures("on_cpu")
MAPS = Path("/proc/self/maps")
needs_maps = pytest.mark.skipif(not MAPS.exists(), reason="Only Linux lists its memory maps.")


def count_maps():
    return MAPS.read_bytes().count(b"\n")


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@needs_maps
@pytest.mark.parametrize("use", ["predict", "gram"])
@pytest.mark.parametrize("kernel", [js.RBF(0.7), lambda x, z: x @ z + 1], ids=["rbf", "user's"])
def test_400_numbers_of_rows_leave_maps_and_memory_flat(use, kernel):
    (X, y), Z = problem(n=300), problem(seed=1, n=1200)[0]
    call = js.fit_svc(kernel, X, y).predict if use == "predict" else lambda Z: js.gram(kernel, Z, X)
    for n in (1, 20, 500, 1200):
        call(Z[:n])
    maps, megabytes = count_maps(), resident_megabytes()
    for n in range(2, 1200, 3):
        assert len(call(Z[:n])) == n
        assert count_maps() - maps < 100  # in the loop, since 400 programs would end the process
    assert resident_megabytes() - megabytes < 100


@pytest.fixture
def limit_maps(monkeypatch, tmp_path):
    """A function that makes Linux seem to allow so many maps."""

    def limit(count):
        (path := tmp_path / "max_map_count").write_text(str(count))
        monkeypatch.setattr(programs, "_MAP_LIMIT", path)

    jax.clear_caches()
    return limit


@needs_maps
@pytest.mark.parametrize("use", ["eager", "jit", "jit of grad"])
def test_near_the_limit_of_maps_a_fit_raises_and_names_the_remedy(use, limit_maps):
    def intercept(C):
        return js.fit_svc(js.RBF(), *problem(), C).intercept

    call = {"eager": intercept, "jit": jax.jit(intercept)}.get(use, jax.jit(jax.grad(intercept)))
    limit_maps(count_maps())
    with pytest.raises(RuntimeError, match=r"jax\.clear_caches\(\)"):
        call(1.0)
    limit_maps(10**6)
    assert np.isfinite(call(1.0))


@needs_maps
def test_our_own_programs_are_dropped_before_the_limit_raises(monkeypatch):
    monkeypatch.setattr(programs, "_programs", [])
    traced, free = [], iter([10**5, 10**5, 0, 10**5, 10**5])
    monkeypatch.setattr(programs, "_free_maps", lambda: next(free))
    double = programs.program(lambda x: traced.append(len(x)) or 2 * x)
    for size in (1, 1, 2, 3, 1):
        assert np.sum(np.asarray(double(np.ones(size)))) == 2 * size
    assert traced == [1, 2, 3, 1]


FORKED = """
import multiprocessing
import numpy as np
import jaxsvm as js

X = np.random.default_rng(0).normal(size=(3000, 3))
y = np.sign(X[:, 0] * X[:, 1])
classes = np.digitize(X[:, 0], [-0.5, 0.5])

def attempt(name):
    try:
        return np.asarray(CALLS[name]())
    except RuntimeError as error:
        return str(error)

model, svc = js.fit_svc(js.RBF(), X, y), js.SVC().fit(X, classes)
own = js.SVC(kernel=lambda x, z: (x @ z + 1) ** 2).fit(X[:50], y[:50])
CALLS = {
    "predict: a few rows": lambda: svc.predict(X[:3]),
    "predict: many rows": lambda: svc.predict(X),
    "predict: a pure model": lambda: model.predict(X),
    "predict: a user's kernel": lambda: own.predict(X),
    "fit: a function": lambda: js.fit_svc(js.RBF(), X, y).coef,
    "fit: an estimator": lambda: js.SVC().fit(X, y).dual_coef_,
    "fit: class pairs": lambda: js.SVC().fit(X, classes).dual_coef_,
}
expected = {name: attempt(name) for name in CALLS}
with multiprocessing.get_context("fork").Pool(1) as pool:
    for name in CALLS:
        result = pool.apply_async(attempt, [name]).get(timeout=20)
        if isinstance(result, str):
            assert "spawn" in result, (name, result)
        else:
            assert name.startswith("predict") and np.array_equal(result, expected[name]), name
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_worker_answers_or_names_spawn(run_script):
    run_script(FORKED)


INTERRUPTED = """
import os, signal, sys, threading, time
import numpy as np
import jaxsvm as js

signal.signal(signal.SIGINT, signal.default_int_handler)
random = np.random.default_rng(0)
X, y = random.normal(size=(150_000, 100)), random.integers(3, size=150_000)
estimator = getattr(js, sys.argv[1])()
estimator.fit(X[:1500], y[:1500])  # a compilation cannot be interrupted

def interrupt():
    global sent
    sent = time.monotonic()
    os.kill(os.getpid(), signal.SIGINT)

for delay in (0.2, 1.0, 3.0):
    threading.Timer(delay, interrupt).start()
    try:
        estimator.fit(X, y)
        sys.exit("The fit ended before it was interrupted.")
    except KeyboardInterrupt:
        for thread in threading.enumerate():
            if thread.name.startswith("jaxsvm"):
                thread.join()
        print(time.monotonic() - sent)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["OneClassSVM", "SVC"], ids=["one class", "class pairs"])
def test_ctrl_c_stops_a_large_fit_and_its_workers_soon(name, run_script):
    waits = list(map(float, run_script(INTERRUPTED, name, timeout=90).split()))
    assert len(waits) == 3 and max(waits) < 2  # about a second, with room for a busy machine


FAR_COLUMN = """
import sys
import numpy as np
import jaxsvm as js

random = np.random.default_rng(0)
X = random.normal(size=(1000, 5))
y = np.sign(X[:, 0] + X[:, 1] + 0.5 * random.normal(size=len(X)))
X[:, 3] = 1e7 + float(sys.argv[1]) * X[:, 3]
try:
    coef = js.fit_svc(js.Linear(), X, y).exact_coef
    np.savez(sys.argv[2], X=X, y=y, coef=np.asarray(coef.high, float) + np.asarray(coef.low))
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("spread", [1, 1e3, 3e6])
def test_a_linear_fit_with_a_column_near_1e7_ends_soon(spread, run_script, tmp_path):
    if message := run_script(FAR_COLUMN, spread, tmp_path / "fit.npz", timeout=15):
        assert "Column 3 of X" in message
        return
    X, y, coef = np.load(tmp_path / "fit.npz").values()
    # The coefficients sum to 0, so a shift changes nothing but the reference's own rounding.
    reference.assert_optimal("svc", js.Linear(), X - X.mean(axis=0), y, coef, C=1.0)
