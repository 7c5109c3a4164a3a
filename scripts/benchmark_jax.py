"""The measurements that call JAX or jaxsvm's pure functions. Only jaxsvm's process imports this."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmark_jobs import HELD_OUT, LIBSVM_KERNELS, Job
from benchmark_reference import kernel_matrix
from benchmark_timing import Figures, make_estimator, repeated, timed

import jaxsvm as js

_KERNELS = {
    "linear": js.Linear,
    "poly": js.Polynomial,
    "rbf": js.RBF,
    "sigmoid": js.Sigmoid,
    "laplacian": js.Laplacian,
    "anova": js.ANOVA,
    "chi2": js.ChiSquare,
    "intersection": js.HistogramIntersection,
}


def make_kernel(job: Job) -> js.Kernel:
    return _KERNELS[job.settings["kernel"]](**job.kernel_params)


def _plain_block(job: Job, X: jax.Array, Z: jax.Array) -> jax.Array:
    """K(X, Z) with no guard against rounding, so as fast as JAX can compute it."""
    name, params = job.settings["kernel"], job.kernel_params
    if name not in LIBSVM_KERNELS:  # a sum over the features, and then a function of that sum
        terms = {
            "laplacian": lambda x, z: jnp.abs(x - z),
            "anova": lambda x, z: jnp.exp(-params["gamma"] * (x - z) ** 2),
            "chi2": lambda x, z: (x - z) ** 2 / (x + z + 1e-30),
            "intersection": jnp.minimum,
        }
        total = sum(map(terms[name], X.T[..., None], Z.T))
        if name in ("laplacian", "chi2"):
            return jnp.exp(-params["gamma"] * total)
        return total ** params.get("degree", 1)
    dots = X @ Z.T
    if name == "rbf":
        return jnp.exp(params["gamma"] * (2 * dots - (X * X).sum(1)[:, None] - (Z * Z).sum(1)))
    affine = params.get("gamma", 1) * dots + params.get("coef0", 0)
    return jnp.tanh(affine) if name == "sigmoid" else affine ** params.get("degree", 1)


def entry_rate(job: Job, X: np.ndarray) -> float:
    """Float32 kernel entries a second, in tiles that are each reduced at once and not stored."""
    rows = jnp.asarray(repeated(X, 2**14), "float32")

    def products(tiles: jax.Array, right: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.lax.map(lambda left: (_plain_block(job, left, right) * weights).sum(1), tiles)

    def rate(height: int, width: int) -> float:
        tiles = rows.reshape(-1, height, rows.shape[1])
        return 2**14 * width / _timed_jit(products, tiles, rows[:width], jnp.ones(width))[0]["warm"]

    return max(rate(1024, 512), rate(4096, 1024))


def measure_gram(job: Job, X: Any, y: np.ndarray) -> Figures:
    kernel = make_kernel(job)
    single, _ = timed(lambda: js.gram(kernel, X).block_until_ready())
    with jax.enable_x64():
        figures, values = timed(lambda: np.asarray(js.gram(kernel, X)))
    expected = kernel_matrix(job, X[:200], X)
    error = np.abs(values[:200] - expected).max() / np.abs(expected).max()
    return figures | {"float32": single["warm"], "error": error}


def _pure_fit(job: Job, X: Any, y: np.ndarray) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`fit_svc` with the job's solver, and its arguments."""

    def fit(kernel: Any, X: Any, y: Any, C: Any) -> Any:
        return js.fit_svc(kernel, X, y, C, solver=js.SMO(cache_size=job.settings["cache_size"]))

    signs = jnp.where(y == y.max(), 1.0, -1.0)
    return fit, (make_kernel(job), jnp.asarray(X), signs, float(job.params["C"]))


def _timed_jit(function: Callable[..., Any], *args: Any) -> tuple[Figures, Any]:
    compiled = jax.jit(function)
    return timed(lambda: jax.block_until_ready(compiled(*args)))


def measure_jit(job: Job, X: Any, y: np.ndarray) -> Figures:
    fit, args = _pure_fit(job, X, y)
    figures, model = _timed_jit(fit, *args)
    estimator = make_estimator(job, "jaxsvm")
    baseline = timed(lambda: estimator.fit(X, y))[0]["warm"]
    return figures | {"baseline": baseline, "is_sound": bool(model.info.converged)}


def measure_vmap(job: Job, X: Any, y: np.ndarray) -> Figures:
    (fit, args), Cs = _pure_fit(job, X, y), job.grid["C"]
    figures, models = _timed_jit(jax.vmap(fit, (None, None, None, 0)), *args[:3], Cs)
    one = jax.jit(fit)
    baseline = timed(lambda: jax.block_until_ready([one(*args[:3], C) for C in Cs]))[0]["warm"]
    return figures | {"baseline": baseline, "is_sound": bool(models.info.converged.all())}


def _held_out_loss(
    job: Job, X: Any, y: np.ndarray, n: int
) -> tuple[Callable[..., jax.Array], tuple[Any, ...]]:
    """The loss beyond row n of a fit up to it, and its arguments. The kernel and C come first."""
    fit, (kernel, X, y, C) = _pure_fit(job, X, y)

    def loss(kernel: Any, C: Any, X: Any, y: Any, Z: Any, truth: Any) -> jax.Array:
        return jax.nn.softplus(-truth * fit(kernel, X, y, C).decision_function(Z)).mean()

    return loss, (kernel, C, X[:n], y[:n], X[n:], y[n:])


def _is_finite(result: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def measure_gradient(job: Job, X: Any, y: np.ndarray) -> Figures:
    loss, (kernel, *data) = _held_out_loss(job, X, y, len(y) * 4 // 5)
    args = kernel.replace(gamma=jnp.full(X.shape[1], kernel.gamma)), *data
    figures, result = _timed_jit(jax.value_and_grad(loss, (0, 1)), *args)
    baseline = _timed_jit(loss, *args)[0]["warm"]
    return figures | {"baseline": baseline, "is_sound": _is_finite(result)}


def transformed_call(job: Job, X: Any, y: np.ndarray) -> Callable[[], Any]:
    """A held-out loss under the job's transformation, not yet traced."""
    loss, args = _held_out_loss(job, X, y, len(y) - HELD_OUT)
    gradient = jax.grad(loss, (0, 1))
    functions = {"jit-fit": jax.jit(loss), "jit-grad": jax.jit(gradient), "eager-grad": gradient}
    function = partial(functions[job.script], *args)
    return lambda: jax.block_until_ready(function())


def measure_compile(job: Job, X: Any, y: np.ndarray) -> Figures:
    figures, result = timed(transformed_call(job, X, y))
    return figures | {"is_sound": _is_finite(result)}


MEASURES = {
    "gram": measure_gram,
    "jit": measure_jit,
    "vmap": measure_vmap,
    "gradient": measure_gradient,
    "compile": measure_compile,
}
