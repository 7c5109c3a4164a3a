"""Seeded data for the benchmark. Zero classes means a regression target."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

Data = tuple[Any, np.ndarray]  # dense or sparse rows, and their targets


def generated(n_rows: int, width: int, n_classes: int, seed: int = 1) -> Data:
    """Overlapping clusters in at most ten dimensions, mapped linearly to `width` columns."""
    rng, rank = np.random.default_rng(seed), min(width, 10)
    cluster = rng.integers(4 * max(n_classes, 1), size=n_rows)
    centres = rng.normal(size=(cluster.max() + 1, rank))
    points = centres[cluster] + rng.normal(scale=rank / 16, size=(n_rows, rank))
    X = points @ rng.normal(scale=width**-0.5, size=(rank, width))
    if n_classes:
        return X, cluster % n_classes
    return X, np.sin(points[:, 0]) * points[:, 1] + rng.normal(scale=0.3, size=n_rows)


def sparse_uniform(n_rows: int, width: int, density: float) -> Data:
    """Rows of length one with entries in any column, and two classes that a plane separates."""
    rng = np.random.default_rng(1)
    X = normalize(sparse.random_array((n_rows, width), density=density, format="csr", rng=rng))
    return X, X @ rng.normal(size=width) > 0


def ball(n_rows: int, width: int) -> Data:
    """Two classes that a sphere nearly separates, which gives a few thousand support vectors."""
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(n_rows, width)), rng.integers(2, size=n_rows)
    radius = 2 + 1.5 * y + rng.normal(scale=0.23, size=n_rows)
    return X * (radius / np.linalg.norm(X, axis=1))[:, None], y


def noisy_clusters(n_rows: int, width: int, n_classes: int, seed: int) -> Data:
    """`generated` with noise in every column and 5% of the targets. Rows have lengths near one."""
    X, y = generated(n_rows, width, n_classes, seed)
    rng = np.random.default_rng([seed, 1])
    X += rng.normal(scale=X.std() / 4, size=X.shape)
    y = np.where(rng.random(n_rows) < 0.05, rng.permutation(y), y)
    return X / (X.std() * width**0.5), y


def normal(n_rows: int, width: int) -> Data:
    """The class is the sign of the sum of 50 columns."""
    X = np.random.default_rng(1).normal(size=(n_rows, width))
    return X, X[:, :50].sum(axis=1) > 0


def long_tail() -> Data:
    """One class of 5,000 rows and 49 of 5, each around its own centre in ten columns."""
    rng, y = np.random.default_rng(1), np.repeat(np.arange(50), [5000] + 49 * [5])
    return rng.normal(size=(50, 10))[y] + rng.normal(size=(len(y), 10)), y


def documents(n_rows: int, width: int, n_classes: int, seed: int = 1, length: int = 100) -> Data:
    """TF-IDF of words that follow Zipf's law. In a tenth of them, the topic shifts the ranks."""
    rng, frequency = np.random.default_rng(seed), 1 / np.arange(1, width + 1)
    topic = rng.integers(n_classes or 10, size=n_rows)
    words = rng.choice(width, size=(n_rows, length), p=frequency / frequency.sum())
    words[:, : length // 10] += 20 * (1 + topic[:, None])
    rows = np.arange(n_rows).repeat(length)
    counts = sparse.csr_matrix(
        (np.ones(words.size), (rows, words.ravel() % width)), (n_rows, width)
    )
    y = topic if n_classes else topic + rng.normal(size=n_rows)
    return TfidfTransformer().fit_transform(counts), y
