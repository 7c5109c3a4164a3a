"""Kept kernel rows, threads over class pairs, and the bound on compiled programs."""

import sys
import threading

import jax
import numpy as np
import pytest
import reference
import sklearn.svm

import jaxsvm as js
from jaxsvm._core import stages
from jaxsvm._core.shards import Shards
from jaxsvm._gram.cache import RowCache
from jaxsvm._gram.source import Source


def test_cached_products_are_right_before_and_after_the_cache_fills(x64):
    random, kernel = np.random.default_rng(0), js.RBF(1 / 300)
    X = random.normal(size=(2000, 300))
    source = Source.create(kernel, *jax.device_put((X, np.ones(len(X), bool))), False, Shards())
    matrix = source.matrix(None, len(X), "float32").prepared()
    cache, multiply = RowCache.suited_to(matrix, memory=10), jax.jit(RowCache.multiply)
    if cache is None:
        pytest.skip("Only a CPU caches rows.")
    for _ in range(6):
        columns = random.integers(0, len(X), 300).astype(np.int32)
        weights = random.normal(size=300) * (random.random(300) < 0.8)
        cache, product = multiply(cache, matrix, columns, weights)
        np.testing.assert_allclose(
            product, reference.gram(kernel, X, X[columns]) @ weights, atol=1e-4
        )
    assert cache.used > len(cache.values) - 64


def test_wide_rows_meet_the_contract_through_both_caches(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("Only a CPU caches rows.")
    multiply, hits = RowCache.multiply, {}

    def count(size, found):
        hits[int(size)] = hits.get(int(size), 0) + int(found)

    def counted(cache, matrix, columns, weights):
        found = (cache.slot_of[columns] >= 0) & (weights != 0)
        jax.debug.callback(count, matrix.size, found.sum())
        return multiply(cache, matrix, columns, weights)

    monkeypatch.setattr(RowCache, "multiply", counted)
    random = np.random.default_rng(0)
    X = random.normal(size=(5600, 4)) @ random.normal(size=(4, 260))
    y = np.sign(X[:, 0] * X[:, 1] + random.normal(size=len(X)))
    model = js.fit_svc(js.RBF(1e-3), X, y, 3.0)
    reference.assert_optimal("svc", js.RBF(1e-3), X, y, model.exact_coef, C=3.0)
    # One cache is of all the rows, and one of the active set.
    assert min(hits) < len(X) <= max(hits) and min(hits.values()) > 100


def test_an_odd_number_of_pairs_on_threads_agrees_with_libsvm(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("Only a CPU solves pairs on threads.")
    workers = set()

    def note_worker(frame, *_):
        if frame.f_globals.get("__name__", "").startswith("jaxsvm."):
            workers.add(threading.current_thread())
            sys.setprofile(None)

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    random = np.random.default_rng(0)
    X, y = random.normal(size=(1800, 3)), np.arange(1800) % 6
    X[:, 0] += y
    threading.setprofile(note_worker)  # for the threads that start from here on
    try:
        model = js.fit_multiclass(js.RBF(0.5), X, y, solver=js.SMO(tol=1e-5))
    finally:
        threading.setprofile(None)
    assert len(workers) == 2
    theirs = sklearn.svm.SVC(gamma=0.5, tol=1e-6, decision_function_shape="ovo").fit(X, y)
    values = (fitted.decision_function(X[:50]) for fitted in (model, theirs))
    np.testing.assert_allclose(*values, atol=1e-3)


def test_stages_forget_their_programs_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(stages, "_compiled", [])
    monkeypatch.setattr(stages, "_MOST_PROGRAMS", 3)
    traced = []
    double = stages.stage(lambda x: traced.append(len(x)) or 2 * x)
    for size in (1, 1, 2, 3, 1):
        assert double(np.ones(size)).sum() == 2 * size
    assert traced == [1, 2, 3, 1]
