"""How a fit ended."""

import enum

from jaxsvm._runtime.executors import Scalar


class Status(enum.IntEnum):
    """The value of `model.info.status`. From `UNBOUNDED` on, there is no model.

    >>> Status(1).name
    'MAX_ITER'
    """

    CONVERGED = 0
    MAX_ITER = 1
    PRECISION_LIMIT = 2
    UNBOUNDED = 3
    OVERFLOW = 4
    NO_MARGIN = 5
    INFEASIBLE_NU = 6
    INVALID_X = 7
    NEGATIVE_FEATURE = 8
    INVALID_Y = 9
    ONE_CLASS = 10
    INVALID_WEIGHT = 11
    INVALID_C = 12
    INVALID_NU = 13
    INVALID_EPSILON = 14
    INVALID_KERNEL = 15
    INVALID_TOL = 16
    ASYMMETRIC = 17

    @property
    def message(self) -> str:
        """The cause, and what to do about it."""
        return _MESSAGES[self]


NO_FAULT = 0  # in place of a status, for input that nothing is wrong with


def is_failure(status: Scalar) -> Scalar:
    """Whether a status leaves no usable model."""
    return status >= Status.UNBOUNDED


_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.MAX_ITER: "The solver stopped at max_iter before it converged. Raise max_iter, "
    "standardise the features or lower C.",
    Status.PRECISION_LIMIT: "At this scale, float64 rounding errors are larger than tol. "
    "Standardise the features, lower C, gamma or degree, or raise tol.",
    Status.UNBOUNDED: "The dual is unbounded, as far as float64 can tell: with C=inf this kernel "
    "must fit every row and be positive semi-definite. Use a finite C.",
    Status.OVERFLOW: "The kernel's values overflow or are NaN, or their scale is beyond what "
    "float64 resolves (or above 1e30 with JAX's 64-bit flag off). Standardise the features, "
    "or lower gamma, degree or C.",
    Status.NO_MARGIN: "nu is too small for these overlapping classes: the margin is zero at "
    "float64's scale. Raise nu, or use a more flexible kernel.",
    Status.INFEASIBLE_NU: "The specified nu is infeasible: it may be at most twice the smaller "
    "class's share of the total weight. Lower nu.",
    Status.INVALID_X: "X contains NaN or infinity. Remove or impute those values.",
    Status.NEGATIVE_FEATURE: "Negative values in data: the chi-square and intersection kernels "
    "need features >= 0. Shift X, or scale it to [0, 1].",
    Status.INVALID_Y: "y has invalid values. Use finite targets, labels -1 and +1 for two classes "
    "(2 * y - 1 converts 0 and 1), or labels 0 to n_classes - 1 for fit_multiclass.",
    Status.ONE_CLASS: "y has only one class among the rows of positive weight. A classifier "
    "needs at least two.",
    Status.INVALID_WEIGHT: "sample_weight must be finite, not negative, and not all zero.",
    Status.INVALID_C: "C must be positive. Use C=inf for a hard margin; nu-SVR needs a finite C.",
    Status.INVALID_NU: "nu must be above 0 and at most 1.",
    Status.INVALID_EPSILON: "epsilon must be finite and not negative.",
    Status.INVALID_KERNEL: "The kernel's hyperparameters must be finite, and gamma, multipliers "
    "and its other positive ones must not be negative.",
    Status.INVALID_TOL: "tol must be positive.",
    Status.ASYMMETRIC: "The kernel matrix is not symmetric. Pass K(train, train) to fit, with "
    "its rows and columns in the same order. If they are, average it with its transpose: "
    "(K + K.T) / 2.",
}
