"""The worked example: Gram matrices to four decimals, and duals found by exhaustive search."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from small_problems import SOLVERS, class_name

import jaxsvm as js

WORKED = json.loads(Path(__file__).with_name("five_points.json").read_text())
X, y = np.array(WORKED["X"]), np.array(WORKED["y"])


def examples(having):
    return [
        pytest.param(getattr(js, case["kernel"])(**case["params"]), case, id=case["kernel"])
        for case in WORKED["examples"]
        if case[having]
    ]


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.mark.parametrize(("kernel", "case"), examples("k_ac"))
def test_one_pair(kernel, case, dtype):
    value = kernel(X[0], X[2])
    assert value.dtype == dtype
    assert float(value) == pytest.approx(case["k_ac"], abs=5e-5)


@pytest.mark.parametrize(("kernel", "case"), examples("gram"))
def test_gram_matrix(kernel, case, dtype):
    K = js.gram(kernel, X)
    assert K.dtype == dtype
    np.testing.assert_allclose(K, case["gram"], atol=5e-5, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS, ids=class_name)
@pytest.mark.parametrize(("kernel", "case"), examples("duals"))
def test_dual_solutions(kernel, case, solver, dtype):
    for dual in case["duals"]:
        model = js.fit_svc(kernel, X, y, float(dual["C"]), solver=solver(tol=1e-9))
        assert model.info.converged
        assert model.coef.dtype == model.intercept.dtype == model.info.objective.dtype == dtype
        assert float(model.info.objective) == pytest.approx(dual["objective"], rel=1e-6)
        assert float(model.intercept) == pytest.approx(dual["intercept"], abs=1e-5)
        np.testing.assert_allclose(model.decision_function(X), dual["decision"], atol=1e-5)
        np.testing.assert_array_equal(model.predict(X), np.sign(dual["decision"]))
        np.testing.assert_array_equal(model.coef, y * model.alpha)
        if dual["alpha"] is not None:
            np.testing.assert_allclose(model.alpha, dual["alpha"], atol=2e-5 * max(dual["alpha"]))
            np.testing.assert_array_equal(model.support, np.array(dual["alpha"]) > 0)
    assert jax.config.jax_enable_x64 == (dtype == "float64")


@pytest.mark.parametrize("solver", SOLVERS, ids=class_name)
def test_the_sigmoid_kernel_has_no_hard_margin(solver, dtype):
    with pytest.raises(ValueError, match="unbounded.*finite C"):
        js.fit_svc(js.Sigmoid(0.1, 0), X, y, np.inf, solver=solver())
