"""`cache_size` bounds the host's working memory, whatever the classes."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import jaxsvm as js

pytestmark = pytest.mark.usefixtures("on_cpu")  # tracemalloc does not see a card's memory


def classes(sizes):
    rng, y = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    return rng.normal(size=(len(y), 10)) + 3 * rng.normal(size=(len(sizes), 10))[y], y


def peak_megabytes(call):
    """Of a second call, since compiling takes memory of its own."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_one_large_class_among_many_small_ones():
    X, y = classes([5000] + [5] * 12)
    assert peak_megabytes(lambda: js.SVC(cache_size=20).fit(X, y)) < 20


def test_many_tiny_classes_take_the_budget_plus_the_model():
    X, y = classes([3] * 200)
    model = js.SVC(cache_size=20)
    peak = peak_megabytes(lambda: model.fit(X, y).decision_function(X[:100]))
    assert peak < 20 + 4 * model.dual_coef_.nbytes / 2**20


def test_only_the_support_of_finished_pairs_is_kept():
    X, y = classes([20_000] + [2] * 99)
    X[:20_000] = X[:20_000] / 10 + 20  # so that few of its rows are support vectors
    assert peak_megabytes(lambda: js.SVC(kernel="linear", cache_size=4).fit(X, y)) < 15  # 99 × n


@pytest.mark.parametrize("method", ["predict", "decision_function"])
def test_votes_take_the_budget_plus_the_result(method):
    X, y = classes([10] * 100)
    call = getattr(js.SVC(cache_size=10).fit(X, y), method)
    assert peak_megabytes(lambda: call(X)) < 10 + 2 * call(X).nbytes / 2**20  # all pairs take 38


def test_a_search_does_not_hold_every_pair_of_every_scored_row():
    X, y = classes([50] * 60)
    is_training = np.arange(len(y)) % 25 == 0
    cv = [(np.flatnonzero(is_training), np.flatnonzero(~is_training))]
    search = js.GridSearchCV(js.SVC(cache_size=16), {"C": [1, 2]}, cv=cv, refit=False)
    assert peak_megabytes(lambda: search.fit(X, y)) < 16  # each candidate's would take 39


def test_a_far_feature_index_costs_nothing(tmp_path):
    head = "svm_type c_svc\nkernel_type rbf\ngamma 1\nnr_class 2\ntotal_sv 2\nrho 0\n"
    (path := tmp_path / "model").write_text(
        f"{head}label 1 -1\nnr_sv 1 1\nSV\n1 1:1\n-1 2000000000:1\n"
    )
    row = sp.csr_array(([1.0], [0], [0, 1]), (1, 2_000_000_000))
    assert peak_megabytes(lambda: js.load_libsvm(path).predict(row)) < 1
    assert abs(js.load_libsvm(path).decision_function(row)) == pytest.approx(1 - np.exp(-2))
