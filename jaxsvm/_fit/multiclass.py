"""One-versus-one classification, in LIBSVM's layout.

Pairs run (0, 1), (0, 2) … (k−2, k−1), and a positive value favours a pair's first class. `coef` is
(k − 1, n): a row of class c keeps its coefficient against class j in line j, or j − 1 if j > c.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._runtime.executors import Array, namespace, take
from jaxsvm._runtime.pool import usual_promotion

_SLOPE = 2.0  # of the logistic function: a point on its margin has a probability of 0.88
MOST_CLASSES = 2048  # two million pairs


def check_class_count(n_classes: int) -> None:
    """Every entry point calls this before it allocates anything for the pairs."""
    if n_classes > MOST_CLASSES:
        raise ValueError(
            f"There are {n_classes:,} classes, and the limit is {MOST_CLASSES:,}, since each pair "
            "of classes gets a model. If y is a quantity, use a regressor such as SVR."
        )


@functools.lru_cache(maxsize=4)
def class_pairs(n_classes: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(n_classes, 1)


@functools.lru_cache(maxsize=4)
def pair_numbers(n_classes: int) -> np.ndarray:
    """(classes, classes − 1): the pair that each line of a class's coefficients belongs to."""
    (first, second), table = class_pairs(n_classes), np.zeros((n_classes, n_classes - 1), np.int32)
    table[first, second - 1] = table[second, first] = np.arange(len(first))
    return table


def is_second(n_classes: int) -> np.ndarray:
    """(classes, classes − 1): whether a class is the second of that line's pair."""
    return np.arange(n_classes - 1) < np.arange(n_classes)[:, None]


def pair_values(per_class: Array) -> Array:
    """(pairs, ...) from each class's sums, which are (classes, classes − 1, ...)."""
    lines = per_class.reshape(len(per_class) * (len(per_class) - 1), *per_class.shape[2:])
    first, second = lines_of_pairs(len(per_class))
    return take(lines, first) + take(lines, second)


@functools.lru_cache(maxsize=4)
def lines_of_pairs(k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's two places in the flattened (classes, classes − 1)."""
    first, second = class_pairs(k)
    return first * (k - 1) + second - 1, second * (k - 1) + first


@functools.partial(jax.jit, static_argnums=1)
@usual_promotion()
def class_scores(values: Array, n_classes: int | None) -> Array:
    """(..., classes): −log(1 + Σ exp(−2m)), over a class's margins m against the others."""
    if not n_classes:
        return jax.nn.log_sigmoid(_SLOPE * jnp.stack([-values, values], axis=-1))
    values = values[..., pair_numbers(n_classes)]
    worst = jax.nn.logsumexp(_SLOPE * jnp.where(is_second(n_classes), values, -values), axis=-1)
    return -jax.nn.softplus(worst)


def count_votes(values: Array, n_classes: int) -> Array:
    """(..., classes) votes from (..., pairs) decision values."""
    return wins((values > 0).T, (values > 0).T, n_classes).T


def wins(as_first: Array, as_second: Array, n_classes: int) -> Array:
    """(classes, ...) from two (pairs, ...) opinions on whether the first class wins each pair.

    A class goes by `as_first` in the pairs where it is the first, and else by `as_second`.
    """
    both = namespace(as_first).concatenate([as_first, ~as_second])
    return take(both, _places_of_wins(n_classes)).sum(axis=1, dtype=np.int16).astype(np.int32)


@functools.lru_cache(maxsize=4)
def _places_of_wins(n_classes: int) -> np.ndarray:
    return pair_numbers(n_classes) + len(class_pairs(n_classes)[0]) * is_second(n_classes)
