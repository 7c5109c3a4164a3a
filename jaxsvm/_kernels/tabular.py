"""The kernel to start from when learning one for a table."""

import numbers

import numpy as np

from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.builtin import Laplacian
from jaxsvm._kernels.mapped import Squashed
from jaxsvm._kernels.radial import Matern
from jaxsvm._kernels.weighted import WeightedSum


def tabular_kernel(n_features: int) -> Kernel:
    """A start for `GradientSearchCV` on standardised columns, with two γ for each.

    The Matérn part follows smooth effects, and the Laplacian part steps and kinks, as trees do.
    Both see the columns with their tails drawn in, by as much as the search finds best.

    >>> tabular_kernel(2).kernel.kernels
    (Matern(gamma=[0.5, 0.5], nu=1.5), Laplacian(gamma=[0.5, 0.5]))
    """
    if not (isinstance(n_features, numbers.Integral) and n_features > 0):
        raise ValueError(f"n_features must be the number of X's columns; got {n_features!r}.")
    gamma = np.full(n_features, 1 / n_features)
    return Squashed(WeightedSum([Matern(gamma), Laplacian(gamma)], [1.0, 1.0]), scale=0.5)
