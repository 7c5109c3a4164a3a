"""Pickles that version 0.1.0 wrote open, and give the values that they gave then."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest

import jaxsvm as js

NAMES = ["svc", "callable", "grid", "gradient", "multiclass", "batch", "sparse", "precomputed"]


@pytest.fixture(scope="module")
def pickled():
    """By name: a fitted object, some queries, and its values for them."""
    return pickle.loads(
        gzip.decompress((Path(__file__).parent / "pickles/0.1.0.pickle.gz").read_bytes())
    )


def values(model, queries):
    return getattr(model, "decision_function", model.predict)(queries)


@pytest.mark.parametrize("name", NAMES)
def test_they_predict_as_before_and_pickle_again(pickled, name):
    model, queries, expected = pickled[name]
    for version in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(values(version, queries), expected, atol=1e-6)


def test_a_classifier_from_before_probabilities_can_gain_them(pickled):
    model, queries, _ = pickle.loads(pickle.dumps(pickled["svc"]))
    assert not hasattr(model, "predict_proba") and not model.probA_.size
    model.set_params(probability=True).fit(queries, np.arange(queries.shape[0]) % 2)
    assert model.predict_proba(queries).shape == (queries.shape[0], 2)


@pytest.mark.parametrize("name", ["svc", "multiclass", "batch", "sparse", "precomputed"])
def test_they_can_be_saved(pickled, name, tmp_path):
    model, queries, expected = pickled[name]
    js.save(model, tmp_path / "model")
    np.testing.assert_allclose(values(js.load(tmp_path / "model"), queries), expected, atol=1e-6)
