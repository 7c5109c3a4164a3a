"""Small data sets, and a writer of LIBSVM's data files."""

import numpy as np

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 2, size=(48, 3)).round(3), rng.uniform(0, 2, size=(100, 3)).round(3)
X[X < 0.4] = 0
TARGET = (X[:, 0] - X[:, 1] ** 2 + 0.3 * rng.normal(size=48)).round(3)
TWO, FOUR = np.where(TARGET > -0.2, 1, -1), np.array([9, -3, 5, 0])[rng.permutation(48) % 4]
GUESSES = rng.choice([-1, 1], 100)


def write(name, rows, labels, indices=(1, 2, 3)):
    with open(name, "w") as file:
        for row, label in zip(rows, labels, strict=True):
            print(label, *(f"{i}:{x}" for i, x in zip(indices, row, strict=True) if x), file=file)
