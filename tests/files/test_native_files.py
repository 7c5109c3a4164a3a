"""`save` and `load`: exact round trips, version-1 files, and refusals."""

import copy
import io
import json
import os
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from file_cases import CASES, FOUR, TWO, Cauchy, X, Z, fitted, values
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import jaxsvm as js
from jaxsvm._runtime.float64 import to_numpy

VERSION_1 = Path(__file__).with_name("version_1")
FIVE = np.array([[1.0, 2], [2, 1], [4, 5], [5, 4], [6, 6]])
SIGNS = np.sign(TWO - 5.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jaxsvm"


def reloaded(model, path, **options):
    js.save(model, path)
    return js.load(path, **options)


def assert_same_estimator(loaded, original, queries):
    assert type(loaded) is type(original) and vars(loaded).keys() == vars(original).keys()
    for name, value in vars(original).items():
        other = getattr(loaded, name)
        if sp.issparse(value):
            assert type(other) is type(value) and (other != value).nnz == 0
        elif isinstance(value, np.ndarray):
            assert_array_equal(other, value, strict=True)
        elif not name.startswith("_"):
            assert other == value or repr(other) == repr(value), name
    assert_array_equal(values(loaded, queries), values(original, queries))
    assert_array_equal(loaded.predict(queries), original.predict(queries), strict=True)


def assert_same_model(loaded, original, queries):
    assert repr(loaded) == repr(original) and loaded.kernel == original.kernel
    parts = (to_numpy((m.exact_coef, m.exact_intercept, m.info)) for m in (loaded, original))
    jax.tree.map(assert_array_equal, *parts)
    assert_array_equal(values(loaded, queries), values(original, queries))


@pytest.mark.parametrize("case", CASES)
def test_estimators_come_back_exactly(case, path):
    assert_same_estimator(reloaded(fitted(case), path), fitted(case), Z)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["ü", "$x$"]),
        np.array(["b", "a"], object),
        np.array([True, False]),
        np.float32([2, 1]),
    ],
)
def test_labels_names_and_parameters_are_kept(labels, path):
    frame = pd.DataFrame(X, columns=["a", "größe", "../c"])
    model = js.SVC(class_weight={labels[0]: 2.0}, solver=js.SMO(tol=1e-4), random_state=3)
    model.fit(frame, labels[(TWO > 2).astype(int)])
    assert_same_estimator(reloaded(model, path), model, frame)


@pytest.mark.parametrize("y", [TWO, FOUR], ids=["two", "four"])
def test_probabilities_come_back_exactly(y, path):
    js.save(model := js.SVC(probability=True).fit(X, y), path)
    assert_array_equal(js.load(path).predict_proba(Z), model.predict_proba(Z))
    model.probA_ = np.ones(2)
    with pytest.raises(ValueError, match="probA_ has shape"):
        js.save(model, path)


def test_sparse_estimator_and_hard_margin(path):
    model = js.SVC(C=np.inf, gamma=5.0).fit(sp.csr_array(X), TWO)
    assert_same_estimator(reloaded(model, path), model, Z)


def test_precomputed_kernels(path):
    model = js.SVC(kernel="precomputed").fit(X @ X.T, TWO)
    assert_same_estimator(reloaded(model, path), model, Z @ X.T)
    pure = js.fit_svc(js.Precomputed(), X @ X.T, SIGNS)
    assert_same_model(reloaded(pure, path), pure, Z @ X.T)


def test_a_users_kernel_class_is_passed_to_load(path):
    kernel = 0.3 * Cauchy(0.1, 2) + js.RBF(np.array([0.1, 0.2, 0.3])) * js.Polynomial(1, 1, 2)
    model = copy.copy(fitted("svc")).set_params(kernel=kernel)
    model.kernel_ = kernel
    assert_same_estimator(reloaded(model, path, kernels=[Cauchy]), model, Z)
    with pytest.raises(ValueError, match=r"needs the kernel class 'Cauchy'.*kernels="):
        js.load(path)
    with pytest.raises(ValueError, match="has the fields"):
        js.load(path, kernels=[type("Cauchy", (js.Kernel,), {})])


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_pure_models_come_back_exactly(form, path):
    model = js.fit_svc(js.RBF(0.5), form(X), SIGNS)
    loaded = reloaded(model, path)
    assert_same_model(loaded, model, Z)
    assert model.support.sum() < len(X)
    with np.load(path) as arrays:  # the other training rows are not in the file
        assert_array_equal(arrays["support"], np.flatnonzero(model.support))


def test_a_pure_model_keeps_its_digits_across_the_64_bit_flag(path):
    model = js.fit_svc(js.RBF(0.5), X, SIGNS)
    js.save(model, path)
    with jax.enable_x64():
        loaded = js.load(path)
        assert_array_equal(loaded.coef, to_numpy(model.exact_coef), strict=True)
        assert_allclose(np.asarray(loaded.rows)[model.support], X[model.support], rtol=1e-14)


def test_a_multiclass_batch_with_its_own_rows_and_a_failed_member(path):
    labels = np.unique(FOUR, return_inverse=True)[1]
    fit = jax.vmap(lambda C, rows: js.fit_multiclass(js.RBF(0.5), rows, labels, C))
    models = fit(np.array([1.0, 100, -1]), np.stack([X, 0.1 * X, X]))
    loaded = reloaded(models, path)
    assert_same_model(loaded, models, Z)
    assert loaded.info.converged.tolist() == [True, True, False]


def test_version_1_files_open():
    named = js.load(VERSION_1 / "svc.jaxsvm")
    frame = pd.DataFrame(FIVE, columns=["width", "height"])
    assert named.predict(frame).tolist() == ["low", "low", "high", "high", "high"]
    assert_allclose(named.decision_function(frame), [1, 1, -1, -1, -1], atol=1e-6)
    assert named.class_weight == {"low": 2} and named.solver.tol == 1e-7 and np.isinf(named.C)

    batch = js.load(VERSION_1 / "batch.jaxsvm")  # the Laplacian kernel, at C = 1 and C = inf
    expected = [[-0.438979443, -0.438979443, 1, 1, 1], [-1, -1, 1, 1, 1]]
    assert_allclose(batch.decision_function(FIVE), expected, atol=1e-6)

    mixed = js.load(VERSION_1 / "sparse_multiclass.jaxsvm", kernels=[Cauchy])
    assert mixed.kernel == 2 * Cauchy(0.5, 2) + js.RBF([0.1, 0.2]) * js.Linear()
    assert mixed.predict(FIVE).tolist() == [0, 0, 1, 1, 2]


def test_what_cannot_be_saved_is_refused_with_the_remedy(path):
    with_function = copy.copy(fitted("svc")).set_params(kernel=lambda x, z: x @ z)
    pure = js.fit_svc(js.RBF(0.5), X, SIGNS)
    for thing, message in [
        (with_function, "subclass of jaxsvm.Kernel"),
        (pure.replace(kernel=js.RBF() + (lambda x, z: x @ z)), "subclass of jaxsvm.Kernel"),
        (js.GridSearchCV(js.SVC(), {"C": [1]}), "best_estimator_"),
        (js.GradientSearchCV(js.SVC()), "best_estimator_"),
        (make_pipeline(fitted("svc")), r"pipeline\[-1\]"),
        (svm.SVC().fit(X, TWO), "got sklearn's SVC"),
    ]:
        with pytest.raises(ValueError, match=message):
            js.save(thing, path)
    with pytest.raises(NotFittedError):
        js.save(js.SVC(), path)
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda model: js.save(model, path))(pure)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("save", [js.save, js.save_libsvm])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(save, failure, path, monkeypatch):
    def fail(_):
        raise failure

    model = fitted("svc")
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        save(model, path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_files_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    js.save(fitted("svc"), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_array_equal(js.load(path).dual_coef_, fitted("svc").dual_coef_)


def test_a_cut_or_changed_file_is_refused_or_unharmed(path):
    whole, rng = (VERSION_1 / "svc.jaxsvm").read_bytes(), np.random.default_rng(0)
    original = js.load(VERSION_1 / "svc.jaxsvm")
    for size in range(0, len(whole), 97):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="model.jaxsvm: .*(truncated|not a jaxsvm model)"):
            js.load(path)
    for place in rng.integers(len(whole), size=400):
        changed = bytearray(whole)
        changed[place] ^= 1 << rng.integers(8)
        path.write_bytes(changed)
        try:
            loaded = js.load(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
        else:  # the bit was one that ZIP does not use
            assert_array_equal(loaded.dual_coef_, original.dual_coef_)
            assert_array_equal(loaded.support_vectors_, original.support_vectors_)


def npy(array=None, shape=None):
    stream = io.BytesIO()
    if shape:
        header = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
    else:
        np.save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "header", "members", "message"),
    [
        ("svc", {"version": 3}, {}, "version 3.*Upgrade jaxsvm"),
        ("svc", {"format": "other"}, {}, "not a jaxsvm model"),
        ("svc", {"estimator": "Other"}, {}, "'Other' is missing or unknown"),
        ("svc", {"n_features": 10**15}, {}, "n_features"),
        ("svc", {}, {"dual_coef.npy": npy(shape=(10**7, 10**7))}, "declares the shape"),
        ("svc", {}, {"dual_coef.npy": npy(np.ones((1, 3)))}, "dual_coef does not fit"),
        ("svc", {}, {"dual_coef.npy": npy(np.array([{}]))}, "has the type object"),
        ("batch", {"n_classes": 10**12}, {}, "coef does not fit"),
        ("batch", {"n_features": 10**9}, {}, "support_vectors does not fit"),
    ],
)
def test_newer_foreign_and_absurd_files_are_refused(name, header, members, message, path):
    with zipfile.ZipFile(VERSION_1 / f"{name}.jaxsvm") as old, zipfile.ZipFile(path, "w") as new:
        members = {"model.json": json.dumps(json.loads(old.read("model.json")) | header), **members}
        for member in old.namelist():
            new.writestr(member, members.get(member) or old.read(member))
    with pytest.raises(ValueError, match=message):
        js.load(path)


def test_each_loader_names_the_other(path):
    js.save_libsvm(fitted("svc"), path)
    with pytest.raises(ValueError, match="Use load_libsvm"):
        js.load(path)
    with pytest.raises(ValueError, match="use jaxsvm.load"):
        js.load_libsvm(VERSION_1 / "svc.jaxsvm")
