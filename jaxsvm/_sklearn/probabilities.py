"""From decision values to probabilities, in NumPy.

As in LIBSVM, a pair's first class has the probability 1 / (1 + exp(A f + B)), where a positive f
favours that class.
"""

import numpy as np
from scipy.special import expit, logit

from jaxsvm._fit.multiclass import class_pairs

_LEAST = 1e-7  # probability within a pair, as in LIBSVM
_MOST_STEPS, _MOST_HALVINGS = 100, 40


def fit_sigmoids(values: np.ndarray, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """A and B, (2, pairs), from each row's values against the other classes, laid out like `coef`.

    Rows of no weight, and values that are not finite, are left out.
    """
    used, sigmoids = np.flatnonzero(weight), []
    # Platt's targets count weights as rows, so weights that sum to 1 would flatten every sigmoid.
    weight = weight / min(1, weight[used].mean())
    for first in range(len(values)):  # one class's pairs at a time, for memory's sake
        own, later = used[labels[used] == first], used[labels[used] > first]
        n_pairs = len(values) - first
        f = np.concatenate([values[first:, own].ravel(), values[first, later]])
        pair = np.concatenate([np.arange(n_pairs).repeat(len(own)), labels[later] - first - 1])
        rows = np.concatenate([np.tile(own, n_pairs), later])
        f, pair, rows = (each[np.isfinite(f)] for each in (f, pair, rows))
        sigmoids.append(_platt(f, labels[rows] == first, weight[rows], pair, n_pairs))
    return np.hstack(sigmoids)


def _platt(
    f: np.ndarray, is_first: np.ndarray, weight: np.ndarray, pair: np.ndarray, n_pairs: int
) -> np.ndarray:
    """Minimise each pair's cross-entropy with Platt's targets, by Newton's method, with A ≤ 0."""

    def total(terms: np.ndarray) -> np.ndarray:
        return np.bincount(pair, weight * terms, n_pairs)

    firsts, seconds = total(is_first), total(~is_first)
    target = np.where(is_first, ((firsts + 1) / (firsts + 2))[pair], (1 / (seconds + 2))[pair])
    weight = weight / (firsts + seconds)[pair]  # totals are means from here on
    # A class with no rows loses outright. Otherwise this is the best B where A is 0.
    rate = np.where(firsts * seconds > 0, total(target), (np.sign(firsts - seconds) + 1) / 2)
    flat = -logit(rate.clip(_LEAST, 1 - _LEAST))
    centre = total(f)
    spread = np.sqrt(total((f - centre[pair]) ** 2))
    x = (f - centre[pair]) / np.where(spread > 0, spread, 1)[pair]
    # The loss is convex, so if it does not fall as A goes below 0, then 0 is the best A.
    is_sloped = (total(x * target) > 1e-9) & (spread > 1e-12 * abs(centre))

    def loss(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = a[pair] * x + b[pair]
        return total(np.log1p(np.exp(-abs(z))) + z * (target - (z < 0))), z

    a, b, is_open = np.zeros(n_pairs), flat, is_sloped.copy()
    least, z = loss(a, b)
    for _ in range(_MOST_STEPS):
        p = expit(-z)
        curve, error = p * (1 - p), target - p
        aa, ab, bb = total(curve * x * x) + 1e-12, total(curve * x), total(curve) + 1e-12
        of_a, of_b = total(error * x), total(error)
        step = np.array([ab * of_b - bb * of_a, ab * of_a - aa * of_b]) / (aa * bb - ab * ab)
        gain = -(step[0] * of_a + step[1] * of_b)
        is_open &= gain > 1e-12 * least
        if not is_open.any():
            break
        size = is_open.astype(float)
        for _ in range(_MOST_HALVINGS):
            tried = np.where(is_open, [a, b] + size * step, [a, b])
            reached, z = loss(*tried)
            if not (is_long := is_open & ~(reached <= least - 1e-4 * size * gain)).any():
                break
            size[is_long] /= 2
        (a, b), least = tried, reached
    slope = np.minimum(a, 0) / np.where(is_sloped, spread, 1)
    return np.array([slope, b - slope * centre])


def class_probabilities(
    values: np.ndarray, A: np.ndarray, B: np.ndarray, n_classes: int
) -> np.ndarray:
    """(rows, classes), from decision values as `decisions` takes them."""
    if n_classes == 1:
        return np.ones((len(values), 1))
    if n_classes == 2:
        return expit(np.outer(A * values - B, [1, -1])).clip(_LEAST, 1 - _LEAST)
    return _coupled(expit(-A * values - B).clip(_LEAST, 1 - _LEAST).T, n_classes).T


def _coupled(pairwise: np.ndarray, k: int) -> np.ndarray:
    """Wu, Lin and Weng's second method: minimise pᵀQp = Σ (rⱼᵢ pᵢ − rᵢⱼ pⱼ)², with Σp = 1.

    Each column takes their coordinate steps until LIBSVM would stop, so that the libraries agree.
    """
    (first, second), n = class_pairs(k), pairwise.shape[1]
    Q = np.zeros((k, k, n))
    Q[first, second], Q[second, first] = 1 - pairwise, pairwise  # row i holds the rⱼᵢ
    diagonal = np.einsum("ijn,ijn->in", Q, Q)
    Q[first, second] = Q[second, first] = pairwise * (pairwise - 1)
    Q[np.arange(k), np.arange(k)] = diagonal
    p = np.full((k, n), 1 / k)
    for _ in range(max(100, k)):
        Qp = np.einsum("ijn,jn->in", Q, p)
        pQp = (p * Qp).sum(axis=0)
        if not (is_open := abs(Qp - pQp).max(axis=0) >= 0.005 / k).any():
            break
        for i in range(k):
            change = is_open * (pQp - Qp[i]) / diagonal[i]
            p[i] += change
            pQp = (pQp + change * (change * diagonal[i] + 2 * Qp[i])) / (1 + change) ** 2
            Qp += change * Q[i]
            Qp /= 1 + change
            p /= 1 + change
    return p
