"""GradientSearchCV."""

import _thread
import pickle
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import reference
import scipy.sparse as sp
from differences import central_difference, random_like
from sklearn import config_context, model_selection, svm
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict

import jaxsvm as js

random = np.random.default_rng(0)
ROWS = random.normal(size=(560, 3))  # only the first feature matters
TARGETS = np.sin(3 * ROWS[:, 0]) + 0.1 * random.normal(size=560)
NAMES = np.where(TARGETS > 0, "high", "low")
X, y, GAMMA = ROWS[:60], NAMES[:60], np.full(3, 0.5)


def search_of(estimator=None, **options):
    estimator = js.SVC(gamma=GAMMA) if estimator is None else estimator
    return js.GradientSearchCV(estimator, **{"cv": 3, "steps": 4} | options)


def test_a_classifier_finds_the_feature_that_matters(capsys):
    frame = pd.DataFrame(ROWS, columns=list("abc"))
    search = search_of(steps=15, verbose=True).fit(frame[:60], y)
    gamma, history = search.best_params_["gamma"], search.history_
    assert gamma[0] > 10 * gamma[1:].max()
    untuned = svm.SVC(gamma=0.5).fit(X, y).score(ROWS[60:], NAMES[60:])
    assert search.score(frame[60:], NAMES[60:]) > untuned + 0.1
    assert {k: v.shape for k, v in history.items()} == {"loss": (15,), "C": (15,), "gamma": (15, 3)}
    assert search.best_loss_ == history["loss"].min() < history["loss"][0]
    assert history["C"][0] == 1 and history["C"][search.best_index_] == search.best_estimator_.C
    assert list(search.classes_) == ["high", "low"] and list(search.feature_names_in_) == list(
        "abc"
    )
    np.testing.assert_array_equal(
        search.decision_function(frame) > 0, search.predict(frame) == "low"
    )
    assert is_classifier(search) and "15/15" in capsys.readouterr().err
    np.testing.assert_array_equal(search.estimator.gamma, 0.5)


def test_a_regressor_tunes_epsilon_on_the_held_out_squared_error():
    search = search_of(js.SVR(kernel=js.RBF(GAMMA), tol=1e-6), steps=8).fit(X, TARGETS[:60])
    values = cross_val_predict(svm.SVR(gamma=0.5, tol=1e-6), X, TARGETS[:60], cv=KFold(3))
    first = np.mean((values - TARGETS[:60]) ** 2) / TARGETS[:60].var()
    assert search.history_["loss"][0] == pytest.approx(first, rel=1e-4)
    assert search.best_loss_ < first / 2
    assert set(search.best_params_) == {"C", "epsilon", "kernel__gamma"}
    assert search.best_estimator_.kernel == js.RBF(search.best_params_["kernel__gamma"])
    assert is_regressor(search) and not hasattr(search, "decision_function")


def test_several_classes_and_a_step_past_the_largest_feasible_nu():
    classes, splits = np.digitize(X[:, 0], [-0.3, 1.0]), list(KFold(3).split(X))
    upwards = optax.stateless(lambda slope, _: jax.tree.map(lambda x: 0 * x + 4, slope))
    estimator = js.NuSVC(nu=0.2, gamma=GAMMA, tol=1e-6)
    with pytest.warns(ConvergenceWarning, match="taken back.*nu is infeasible"):
        search = search_of(estimator, cv=splits, steps=5, optimizer=upwards, frozen="gamma").fit(
            X, classes
        )
    loss, nu = search.history_["loss"], search.history_["nu"]
    assert np.isnan(loss[1]) and nu[0] < nu[2] < nu[1] and np.isfinite(loss[2:]).any()

    peer, total = svm.NuSVC(nu=0.2, gamma=0.5, tol=1e-6, decision_function_shape="ovo"), 0
    signs = np.array([[1, 1, 0], [-1, 0, 1], [0, -1, -1]])
    for train, test in splits:
        values, own = (
            peer.fit(X[train], classes[train]).decision_function(X[test]),
            signs[classes[test]],
        )
        total += np.log1p(np.sum(abs(own) * np.exp(-2 * own * values), axis=1)).sum()
    assert loss[0] == pytest.approx(total / 60, rel=1e-3)


def test_the_best_step_is_kept_and_frozen_parameters_stay():
    search = search_of(optimizer=optax.chain(optax.adam(0.3), optax.scale(-1)), frozen="C").fit(
        X, y
    )
    assert search.best_index_ == 0 and list(search.best_params_) == ["gamma"]
    np.testing.assert_allclose(search.best_estimator_.gamma, GAMMA)


def test_an_optimiser_with_a_line_search():
    loss = search_of(optimizer=optax.lbfgs()).fit(X, y).history_["loss"]
    assert np.all(np.diff(loss) < 0)


def test_a_repeat_compiles_nothing_and_is_the_same_on_one_thread_and_from_sparse_rows(compilations):
    first = search_of().fit(X, y)
    compilations.clear()
    again = clone(first).set_params(n_jobs=1).fit(sp.csr_array(X), y)
    assert not compilations
    np.testing.assert_array_equal(again.history_["gamma"], first.history_["gamma"])


def test_integer_weights_count_as_repeated_rows():
    weight, groups = np.arange(40) % 2 + 1, np.arange(40) // 14
    search = search_of(js.SVC(gamma=GAMMA, tol=1e-7), cv=GroupKFold(3))
    weighted = clone(search).fit(X[:40], y[:40], groups=groups, sample_weight=weight)
    rows = np.repeat(np.arange(40), weight)
    repeated = search.fit(X[rows], y[rows], groups=groups[rows])
    np.testing.assert_allclose(weighted.history_["loss"], repeated.history_["loss"], rtol=1e-4)


@pytest.mark.parametrize("name", ["fit", "predict", "decision_function", "set_params"])
def test_a_subclass_that_changes_the_model_is_refused(name):
    mixin = type("Mixin", (), {name: lambda *_: None})
    with pytest.raises(ValueError, match=f"Own overrides {name}"):
        search_of(type("Own", (mixin, js.SVC), {})(gamma=GAMMA)).fit(X, y)


def test_a_subclass_that_only_adds_to_the_model_is_tuned():
    class Own(js.SVC):
        def score(self, X, y, *, sample_weight=None):
            return 7

    search = search_of(Own(gamma=GAMMA), steps=2).fit(X, y)
    assert type(search.best_estimator_) is Own and search.score(X, y) == 7


def test_weights_must_be_requested_under_metadata_routing():
    search, weight = search_of(steps=1), np.arange(60) % 3 + 1
    expected = search.fit(X, y, sample_weight=weight).best_loss_
    with config_context(enable_metadata_routing=True):
        search.estimator.set_fit_request(sample_weight=False)
        with pytest.raises(ValueError, match="does not request sample_weight"):
            search.fit(X, y, sample_weight=weight)
        search.estimator.set_fit_request(sample_weight=True)
        assert search.fit(X, y, sample_weight=weight).best_loss_ == expected


def test_a_fill_value_leaves_the_loss_and_its_gradient_as_a_far_row_does():
    far, filled = X.copy(), X.copy()
    far[7, 0], filled[7, 0] = 100, 1e20
    search = search_of(js.SVC(gamma=GAMMA, tol=1e-7), steps=3)
    expected, history = (clone(search).fit(rows, y).history_ for rows in (far, filled))
    for name in expected:
        np.testing.assert_allclose(history[name], expected[name], rtol=1e-3)


def test_devices_survive_cloning_but_not_pickling():
    search = search_of(devices=jax.devices()[:1])
    assert clone(search).devices == search.devices
    assert pickle.loads(pickle.dumps(search)).devices is None


def test_an_interrupted_search_is_left_unfitted_and_its_threads_end():
    calls = []

    def interrupting(values, y):
        calls.append(None)
        if len(calls) == 5:
            _thread.interrupt_main()
        return jnp.exp(-y * values)

    search = search_of(steps=10_000, loss=interrupting)
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, y)
    for thread in threading.enumerate():
        if thread.name.startswith("jaxsvm"):
            thread.join()
    assert len(calls) < 12
    with pytest.raises(NotFittedError):
        search.predict(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": js.OneClassSVM()}, "SVC, NuSVC, SVR or NuSVR"),
        ({"estimator": js.SVC(C=-1)}, "'C' parameter"),
        ({"estimator": js.SVC(kernel=lambda A, B: np.dot(A, B.T))}, "no parameters to tune"),
        ({"estimator": js.SVC(gamma=np.ones(2))}, "each of the 3 features"),
        ({"estimator": js.SVC(gamma=GAMMA, max_iter=2)}, "max_iter"),
        ({"steps": 0}, "steps must be"),
        ({"pull": -1}, "pull must be"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"loss": "hinge"}, "loss must be"),
        ({"loss": lambda values, y: jnp.log(0 * values)}, "not finite"),
        ({"frozen": ["c"]}, "frozen names 'c'"),
        ({"frozen": ["C", "kernel"]}, "nothing to tune"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        search_of(**options).fit(X, y)


def test_a_kernel_without_a_gradient_at_distance_zero_is_named():
    class Rough(js.Kernel):
        gamma: float = 1.0

        def __call__(self, x, z):
            return jnp.exp(-jnp.sqrt(jnp.sum(self.gamma * (x - z) ** 2)))

    with pytest.raises(ValueError, match=r"kernel__gamma.*Rough\(gamma=1\).*square root"):
        search_of(js.SVC(kernel=Rough())).fit(X, y)


CLASSES = np.digitize(X[:, 0], [-0.3, 1.0])
FORMS = {
    "svc": (js.SVC(C=3.0), js.fit_svc, np.sign(TARGETS[:60])),
    "no free rows": (js.SVC(C=0.01), js.fit_svc, np.tile([-1, 1], 30)),
    "nu_svc": (js.NuSVC(nu=0.2), js.fit_multiclass, CLASSES),
    "lost class": (js.SVC(C=3.0), js.fit_multiclass, np.array([2, *CLASSES[1:].clip(0, 1)])),
    "svr": (js.SVR(C=3.0), js.fit_svr, TARGETS[:60]),
    "nu_svr": (js.NuSVR(C=3.0, nu=0.4), js.fit_nu_svr, TARGETS[:60]),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_step_follows_the_differences_of_cv_loss(name, x64):
    estimator, fit, targets = FORMS[name]
    kernel, splits = js.Matern(GAMMA) + 0.2 * js.Linear(), list(KFold(3).split(X))
    estimator = clone(estimator).set_params(kernel=kernel, tol=1e-11)
    search = search_of(estimator, cv=splits, steps=2, optimizer=optax.sgd(0.1)).fit(X, targets)
    settings = {k: v[0] for k, v in search.history_.items() if k in ("C", "nu", "epsilon")}
    free, constrain = js.unconstrain({"kernel": kernel, **settings})

    def loss(free):
        solver = js.SMO(tol=1e-11)
        return js.cv_loss(fit, X=X, y=targets, cv=splits, solver=solver, **constrain(free))[0]

    assert search.history_["loss"][0] == pytest.approx(float(loss(free)), rel=1e-8)
    for key, start in free.items():
        before, after = (np.log(v / (1 - v * (key == "nu"))) for v in search.history_[key])
        direction = {k: random_like(start) if k == key else 0 for k in free}
        slope = np.vdot(before - after, direction[key]) / 0.1
        assert slope == pytest.approx(central_difference(loss, free, direction), 1e-4, 1e-6), key


@pytest.mark.parametrize("C", [1e3, np.inf])
def test_a_budget_too_small_to_factorise_gives_the_same_steps(C):
    labels = np.random.default_rng(0).integers(2, size=len(ROWS))
    estimator = js.SVC(C=C, gamma=np.full(3, 30.0), tol=1e-8)
    searches = (
        search_of(clone(estimator).set_params(cache_size=size), steps=2, optimizer=optax.sgd(1.0))
        for size in (1, None)
    )
    small, large = (search.fit(ROWS, labels) for search in searches)
    assert small.best_estimator_.n_support_.sum() > 1.5 * 320
    np.testing.assert_allclose(small.history_["gamma"], large.history_["gamma"], rtol=1e-6)


def test_a_precomputed_matrix_tunes_c_as_its_kernel_does():
    matrix = reference.gram(js.RBF(GAMMA), X)
    history = search_of(js.SVC(kernel="precomputed", tol=1e-8)).fit(matrix, y).history_
    expected = search_of(js.SVC(gamma=GAMMA, tol=1e-8), frozen="gamma").fit(X, y).history_
    np.testing.assert_allclose(history["C"], expected["C"], rtol=1e-5)


def test_the_defaults_learn_a_kernel_for_skewed_columns_and_stop_by_themselves():
    rows = np.exp(ROWS)
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    estimator = js.SVR(kernel=js.tabular_kernel(3))
    search = js.GradientSearchCV(estimator).fit(rows[:121], TARGETS[:121])
    peer = model_selection.GridSearchCV(svm.SVR(), {"C": [1, 10], "gamma": [0.1, 1, 10]})
    peer.fit(rows[:121], TARGETS[:121])
    assert search.score(rows[121:], TARGETS[121:]) > peer.score(rows[121:], TARGETS[121:]) + 0.2
    assert 4 <= len(search.history_["loss"]) < 40 and search.n_splits_ == 5

    medians = np.median(rows[:121], axis=0)
    np.testing.assert_array_equal(search.best_params_["kernel__centre"], medians)
    assert estimator.kernel.centre is None
    assert estimator.set_params(**search.best_params_).kernel == search.best_estimator_.kernel
    again = search_of(search.best_estimator_, steps=2).fit(rows[:60], TARGETS[:60])
    np.testing.assert_array_equal(again.best_estimator_.kernel.centre, medians)


def test_only_a_squashed_kernel_on_the_given_columns_gets_their_medians():
    plain = js.Squashed(js.RBF())
    kernel = plain + js.OnColumns(plain, [1]) + js.WeightedSum(js.stack([plain, plain]))
    params = search_of(js.SVC(kernel=kernel), steps=1, frozen="kernel").fit(X, y).best_params_
    assert list(params) == ["C", "kernel__left__left__centre"]


def test_the_pull_keeps_the_gammas_of_useless_features_together():
    labels = np.random.default_rng(1).integers(2, size=60)
    searches = (search_of(steps=12, pull=pull).fit(X, labels) for pull in (0, 100))
    loose, pulled = (np.log(search.history_["gamma"][-1]).std() for search in searches)
    assert pulled < loose / 3


def test_many_rows_get_three_folds_and_a_small_support_needs_no_square_matrix():
    rows = np.random.default_rng(0).normal(size=(4000, 3))
    labels = np.sign(rows[:, 0])
    rows[:, 0] += 3 * labels
    search = js.GradientSearchCV(js.SVC(C=10.0, gamma=GAMMA / 10), steps=2).fit(rows, labels)
    tracemalloc.start()
    try:
        search.fit(rows, labels)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert search.n_splits_ == 3 and peak < 8 * len(rows) ** 2 / 2


def test_a_constant_target_has_no_support_vector_and_stops_at_once():
    search = js.GradientSearchCV(js.SVR(gamma=GAMMA)).fit(X, np.full(60, 2.0))
    assert len(search.history_["loss"]) == 4
    np.testing.assert_allclose(search.predict(X), 2)


def test_targets_inside_the_tube_get_a_warning_with_the_remedy():
    with pytest.warns(ConvergenceWarning, match="Standardise y"):
        search_of(js.SVR(gamma=GAMMA)).fit(X, TARGETS[:60] / 100)


def test_a_loose_tol_still_leaves_the_folds_something_to_solve():
    losses = search_of(js.SVC(gamma=GAMMA, tol=0.5)).fit(X, y).history_["loss"]
    assert losses.min() < 0.9 * losses[0]


def test_a_split_of_one_class_is_named():
    with pytest.raises(ValueError, match="split 0 have only one class"):
        search_of(cv=KFold(3)).fit(X, np.arange(60) < 5)
