"""Small problems of one shape, so that the file tests share compiled code."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxsvm as js

_rng = np.random.default_rng(0)
X, Z = _rng.normal(size=(48, 3)), _rng.normal(size=(100, 3))
X[X < -1] = 0
TARGET = np.sin(X[:, 0]) + X[:, 1] + 0.3 * _rng.normal(size=48)
TWO = np.where(TARGET > 0.2, 7, 2)
FOUR = np.array([9, -3, 5, 0])[_rng.permutation(48) % 4]  # random, so that votes tie

# Per case: the estimator, its targets, and svm-train's flags for the same problem.
CASES = {
    "svc": (js.SVC(gamma=0.5), TWO, "-s 0"),
    "multiclass": (js.SVC(gamma=0.5, decision_function_shape="ovo"), FOUR, "-s 0"),
    "nu_svc": (js.NuSVC(gamma=0.5), TWO, "-s 1"),
    "one_class": (js.OneClassSVM(gamma=0.5), TWO, "-s 2"),
    "svr": (js.SVR(gamma=0.5), TARGET, "-s 3"),
    "nu_svr": (js.NuSVR(gamma=0.5), TARGET, "-s 4"),
}


@functools.cache
def fitted(case):
    estimator, y, _ = CASES[case]
    return estimator.fit(X, y)


def values(model, queries):
    return np.asarray(getattr(model, "decision_function", model.predict)(queries))


class Cauchy(js.Kernel):
    gamma: float = 1.0
    power: int = 1

    def __call__(self, x, z):
        return (1 + jnp.sum(self.gamma * (x - z) ** 2)) ** -self.power
