"""Model files in both directions, against LIBSVM itself."""

import copy

import numpy as np
import pytest
from file_cases import CASES, FOUR, TWO, X, Z, fitted, values
from libsvm import svmutil
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm as js


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model")


def train(path, y, flags, rows=X):
    problem = svmutil.svm_problem(y.tolist(), rows.tolist(), isKernel="-t 4" in flags)
    svmutil.svm_save_model(path, svmutil.svm_train(problem, f"-q -g 0.5 {flags}"))


def assert_agree(estimator, path, queries=Z, their_queries=None):
    model, rows = svmutil.svm_load_model(path), queries if their_queries is None else their_queries
    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
    predicted, _, decisions = svmutil.svm_predict([], rows, model, "-q")
    decisions = np.squeeze(decisions)
    if len(classes := getattr(estimator, "classes_", ())) == 2:
        decisions *= 1 if model.get_labels()[0] == classes[1] else -1
    elif len(classes):
        estimator.set_params(decision_function_shape="ovo")
    assert_allclose(values(estimator, queries), decisions, atol=1e-10)
    assert_allclose(estimator.predict(queries), predicted, atol=1e-10)


@pytest.mark.parametrize("case", CASES)
def test_libsvm_reads_our_models(case, path):
    js.save_libsvm(fitted(case), path)
    assert_agree(fitted(case), path)
    loaded = js.load_libsvm(path)
    for name in ("dual_coef_", "intercept_", "support_vectors_", "n_support_"):
        ours = getattr(loaded, name)
        assert_array_equal(getattr(ours, "toarray", ours.copy)(), getattr(fitted(case), name))


@pytest.mark.parametrize("case", CASES)
def test_we_read_libsvms_models(case, path):
    estimator, y, flags = CASES[case]
    train(path, y, flags)
    loaded = js.load_libsvm(path)
    assert type(loaded) is type(estimator)
    assert_agree(loaded, path)


@pytest.mark.parametrize("flags", ["-t 0", "-t 1 -d 2 -r 1.5", "-t 3 -r -1", "-b 1"])
@pytest.mark.parametrize("y", [TWO, 9 - TWO, np.sign(TWO - 5)], ids=["a", "b", "signs"])
def test_every_kernel_and_label_order_both_ways(flags, y, path):
    train(path, y, flags)
    loaded = js.load_libsvm(path)
    assert loaded.classes_.tolist() == sorted(set(y))
    assert_agree(loaded, path)
    js.save_libsvm(loaded, path)
    assert_agree(loaded, path)


def test_tied_votes_follow_libsvms_label_order(path):
    train(path, FOUR, "-c 100")
    loaded = js.load_libsvm(path)
    votes = np.sort(loaded.decision_function(Z).round(), axis=1)
    assert (votes[:, -1] == votes[:, -2]).sum() >= 3
    assert loaded.classes_.tolist() != sorted(loaded.classes_)
    assert_agree(loaded, path)


def test_precomputed_both_ways(path):
    def numbered(K):
        return np.column_stack([np.arange(len(K)) + 1, K])

    train(path, TWO, "-t 4", numbered(X @ X.T))
    loaded = js.load_libsvm(path, n_features=len(X))
    assert_agree(loaded, path, Z @ X.T, numbered(Z @ X.T))
    js.save_libsvm(loaded, path)
    assert_agree(loaded, path, Z @ X.T, numbered(Z @ X.T))


def test_widths_and_zero_based_indices(path):
    js.save_libsvm(fitted("svc"), path)
    wide = np.column_stack([Z, Z[:, 0]])
    assert_agree(js.load_libsvm(path, n_features=4), path, wide)
    with pytest.raises(ValueError, match="n_features >= 3"):
        js.load_libsvm(path, n_features=2)
    js.save_libsvm(fitted("svc"), path, zero_based=True)
    with pytest.raises(ValueError, match="zero_based=True"):
        js.load_libsvm(path)
    assert_agree(js.load_libsvm(path, zero_based=True), path, Z, [dict(enumerate(z)) for z in Z])


def test_a_model_without_support_vectors(path):
    train(path, TWO, "-s 3 -p 100")
    assert_array_equal(js.load_libsvm(path, n_features=3).predict(Z), 4.5)


@pytest.mark.parametrize("kernel", [js.Laplacian(), js.RBF(np.ones(3)), js.RBF() + js.Linear()])
def test_kernels_that_libsvm_lacks_are_refused(kernel, path):
    model = copy.copy(fitted("svc")).set_params(kernel=kernel)
    model.kernel_ = kernel
    with pytest.raises(ValueError, match="LIBSVM has no kernel like .* Use jaxsvm.save"):
        js.save_libsvm(model, path)


@pytest.mark.parametrize("labels", [["a", "b"], [1, 2**40]])
def test_labels_that_libsvm_lacks_are_refused(labels, path):
    with pytest.raises(ValueError, match="whole numbers"):
        js.save_libsvm(js.SVC().fit(X, np.take(labels, TWO > 2)), path)


@pytest.mark.parametrize("y", [TWO, 9 - TWO, FOUR], ids=["a", "b", "four"])
def test_probabilities_both_ways(y, path):
    def assert_same_probabilities(estimator):
        model = svmutil.svm_load_model(path)
        theirs = np.array(svmutil.svm_predict([], Z.tolist(), model, "-q -b 1")[2])
        columns = [list(estimator.classes_).index(label) for label in model.get_labels()]
        assert_allclose(estimator.predict_proba(Z)[:, columns], theirs, atol=1e-10)

    train(path, y, "-b 1")
    assert_same_probabilities(loaded := js.load_libsvm(path))
    for estimator in (loaded, js.SVC(probability=True).fit(X, y)):
        js.save_libsvm(estimator, path)
        assert_same_probabilities(estimator)


@pytest.mark.parametrize("flags", ["", "-b 1"])
def test_a_model_with_one_label_predicts_it(flags, path):
    train(path, np.full(48, 7), flags)
    js.save(loaded := js.load_libsvm(path, n_features=3), path + ".jaxsvm")
    js.save_libsvm(loaded, path)
    assert svmutil.svm_predict([], [[1.0]], svmutil.svm_load_model(path), "-q")[0] == [7]
    for model in (loaded, js.load(path + ".jaxsvm"), js.load_libsvm(path, n_features=3)):
        assert_array_equal(model.predict(Z), 7)
    assert not flags or loaded.predict_proba(Z[:2]).tolist() == [[1], [1]]


@pytest.mark.parametrize("trimmed", ["\n", " \n"])
def test_a_whole_model_needs_no_final_newline(trimmed, tmp_path):
    train(str(path := tmp_path / "model"), TWO, "")
    expected = js.load_libsvm(path).decision_function(Z)
    path.write_text(path.read_text().rstrip(trimmed))
    assert_array_equal(js.load_libsvm(path).decision_function(Z), expected)


def test_damaged_files_are_refused(tmp_path):
    train(str(path := tmp_path / "model"), FOUR, "")
    whole = path.read_text()
    damaged = [whole[:size] for size in range(0, whole.rindex(":"), 23)]
    damaged += [whole[: whole.rindex("\n", 0, -1) + 1], whole.replace(" 2:", " 2;")]
    for key in ("nr_class", "total_sv", "nr_sv", "svm_type", "kernel_type"):
        damaged.append(whole.replace(f"{key} ", f"{key} 99999999999"))
    for text in damaged:
        path.write_text(text)
        with pytest.raises(ValueError, match="model: .*(truncated or damaged|not a model file)"):
            js.load_libsvm(path)
