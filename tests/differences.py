"""Small problems, and a check of derivatives against central differences in float64."""

import jax
import numpy as np

import jaxsvm as js

EXACT = js.SMO(tol=1e-11)

_random = np.random.default_rng(0)
# With 64 rows, a fit under `grad` shares its compiled solver with a plain one.
X, Z = _random.uniform(0.1, 2, (64, 3)), _random.uniform(0.1, 2, (5, 3))
TARGETS = np.sin(2 * X[:, 0]) + X[:, 1] - 1.5 + 0.3 * _random.normal(size=64)
LABELS = np.where(TARGETS > 0, 1.0, -1.0)
CLASSES = np.digitize(TARGETS, [-0.4, 0.4])
WEIGHTS = _random.uniform(0.5, 1.5, 64)
KERNEL = js.RBF(np.array([0.7, 1.1, 0.4]))


def outputs(model, queries):
    return {
        "values": model.decision_function(queries),
        "coef": model.coef,
        "intercept": model.intercept,
        "objective": model.info.objective,
    }


def random_like(tree, seed=1):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda x: random.normal(size=np.shape(x)), tree)


def central_difference(function, point, direction, step=1e-5):
    def at(t):
        return function(jax.tree.map(lambda x, d: x + t * np.asarray(d), point, direction))

    with jax.enable_x64():
        return jax.tree.map(lambda a, b: np.asarray(a - b) / (2 * step), at(step), at(-step))


def pull_backs(function, point):
    """For each output, a random cotangent and its gradient. One program serves them all."""
    results, pull_back = jax.vjp(function, point)
    weights = random_like(results, 2)
    only = {k: {j: (j == k) * w + 0.0 for j, w in weights.items()} for k in weights}
    return {k: (weights[k], pull_back(jax.tree.map(np.asarray, only[k]))[0]) for k in weights}


def assert_gradients(function, point, only=None, of=None, step=1e-5, rtol=1e-4):
    """Check a dict of outputs against each leaf of the dict `point`, along a random direction.

    Every gradient must be finite. `only` and `of` name the arguments and outputs to compare.
    """
    with jax.enable_x64():
        gradients = jax.device_get(pull_backs(function, point))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    leaves, tree = jax.tree.flatten_with_path(point)
    for k, (path, leaf) in enumerate(leaves):
        if only is not None and path[0].key not in only:
            continue
        change = random_like(leaf) * np.abs(leaf)
        direction = tree.unflatten([change if j == k else 0 for j in range(len(leaves))])
        slopes = central_difference(function, point, direction, step)
        for name in of or gradients:
            weight, gradient = gradients[name]
            np.testing.assert_allclose(
                np.vdot(jax.tree.leaves(gradient)[k], change),
                np.vdot(weight, slopes[name]),
                rtol=rtol,
                atol=rtol * np.linalg.norm(slopes[name]) + 2 * EXACT.tol / step,  # their own noise
                err_msg=f"{name} by {jax.tree_util.keystr(path)}",
            )
    return {name: gradient for name, (_, gradient) in gradients.items()}


def svc(point, y=LABELS, solver=EXACT):
    model = js.fit_svc(
        point["kernel"], point["X"], y, point["C"],
        sample_weight=point["weight"], solver=solver,
    )  # fmt: skip
    return outputs(model, point["Z"])


POINT = {"kernel": KERNEL, "X": X, "Z": Z, "weight": WEIGHTS, "C": 3.0}
