"""`jaxsvm train --cell-size`."""

import numpy as np
import pytest
from cli_cases import FOUR, GUESSES, TARGET, X, Z, write

import jaxsvm as js

INDICES = 2, 5, 9  # with gaps, which the tree's directions must follow


@pytest.mark.parametrize("cell_size", [12, 100])
@pytest.mark.parametrize(
    ("flags", "estimator", "y"),
    [("-s 3", js.SVR(), TARGET), ("-b 1", js.SVC(probability=True), np.digitize(TARGET, [-1, 0]))],
    ids=["regression", "classes"],
)
def test_predictions_are_those_of_the_class(flags, estimator, y, cell_size, run):
    order = np.argsort(y, kind="stable")  # so that both list the classes alike
    write("train", X[order], y[order], INDICES)
    write("test", Z, GUESSES, INDICES)
    assert "jaxsvm's format" in run(f"train {flags} -g 1 --cell-size {cell_size} train model").out
    model = js.LocalSVM(estimator.set_params(gamma=1), cell_size).fit(X[order], y[order])
    assert len(js.load("model").estimators_) == len(model.estimators_)
    run("predict test model out")
    np.testing.assert_allclose(np.loadtxt("out"), model.predict(Z), atol=1e-2)
    if flags == "-b 1":
        run("predict -b 1 test model out")
        np.testing.assert_allclose(
            np.loadtxt("out", skiprows=1)[:, 1:], model.predict_proba(Z), atol=1e-2
        )


def test_labels_in_any_order_come_back(run):
    write("train", X, FOUR)
    run("train -c 1e4 -g 10 -w9 2 -b 1 --cell-size 4 train model")
    assert "Accuracy = 100%" in run("predict train model out").out
    run("predict -b 1 train model out")
    assert np.loadtxt("out", skiprows=1).shape == (48, 5)


def test_cross_validation_and_bad_flags(run):
    assert "Cross Validation Accuracy" in run("train -v 2 --cell-size 12 train").out
    assert "2 or more rows" in run("train --cell-size 0 train", 2).err
    assert "cannot be used with -s 2" in run("train -s 2 --cell-size 12 train", 2).err
