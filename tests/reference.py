"""Kernels and optimality conditions in float64 NumPy, sharing no code with jaxsvm."""

from typing import NamedTuple

import numpy as np


def float64(value):
    """A NumPy float64 array from an array, a sparse matrix, or a high and a low float32."""
    if hasattr(value, "low"):
        return float64(value.high) + float64(value.low)
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value, np.float64)


def _chi_square(x, z):
    return np.divide((x - z) ** 2, x + z, out=np.zeros_like(x + z), where=x + z != 0)


def gram(kernel, X, Z=None):
    """The Gram matrix of a built-in kernel, or of any combination of them."""
    X = float64(X)
    Z = X if Z is None else float64(Z)
    name = type(kernel).__name__
    gamma = np.broadcast_to(float64(getattr(kernel, "gamma", 1.0)), X.shape[1])

    def total(term):
        return sum(term(X[:, [k]], Z[:, k], gamma[k]) for k in range(X.shape[1]))

    def matern():
        s = np.sqrt(2 * kernel.nu * total(lambda x, z, g: g * (x - z) ** 2))
        return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[kernel.nu] * np.exp(-s)

    def rational():
        alpha = float64(kernel.alpha)
        return (1 + total(lambda x, z, g: g * (x - z) ** 2) / alpha) ** -alpha

    def periodic():
        period = float64(kernel.period)
        turns = np.fmod(X[:, None] - Z, period) / period
        return np.exp(-np.sum(gamma * np.sin(np.pi * turns) ** 2, axis=2))

    def weighted():
        weights = enumerate(float64(kernel.weights))
        return sum(weight * gram(kernel.kernels[k], X, Z) for k, weight in weights)

    def squashed(rows):
        scale, centre = float64(kernel.scale), 0 if kernel.centre is None else kernel.centre
        return np.arcsinh((rows - float64(centre)) / scale) / np.arcsinh(1 / scale)

    formulas = {
        "Squashed": lambda: gram(kernel.kernel, squashed(X), squashed(Z)),
        "Matern": matern,
        "RationalQuadratic": rational,
        "Periodic": periodic,
        "WeightedSum": weighted,
        "OnColumns": lambda: gram(kernel.kernel, X[:, kernel.columns], Z[:, kernel.columns]),
        "Transformed": lambda: gram(
            kernel.kernel, *(A @ float64(kernel.transform) for A in (X, Z))
        ),
        "Offset": lambda: gram(kernel.kernel, X, Z) + float64(kernel.offset),
        "Power": lambda: gram(kernel.kernel, X, Z) ** kernel.degree,
        "Linear": lambda: X @ Z.T,
        "Polynomial": lambda: ((gamma * X) @ Z.T + float64(kernel.coef0)) ** kernel.degree,
        "Sigmoid": lambda: np.tanh((gamma * X) @ Z.T + float64(kernel.coef0)),
        "RBF": lambda: np.exp(-total(lambda x, z, g: g * (x - z) ** 2)),
        "Laplacian": lambda: np.exp(-total(lambda x, z, g: g * np.abs(x - z))),
        "ANOVA": lambda: total(lambda x, z, g: np.exp(-g * (x - z) ** 2)) ** kernel.degree,
        "ChiSquare": lambda: np.exp(-total(lambda x, z, g: g * _chi_square(x, z))),
        "HistogramIntersection": lambda: total(lambda x, z, g: np.minimum(x, z)),
        "Precomputed": lambda: X,
        "Sum": lambda: gram(kernel.left, X, Z) + gram(kernel.right, X, Z),
        "Product": lambda: gram(kernel.left, X, Z) * gram(kernel.right, X, Z),
        "Scaled": lambda: float64(kernel.scale) * gram(kernel.kernel, X, Z),
    }
    return formulas[name]()


def expansion(kernel, X, coef, Z=None):
    """Σᵢ coef[i]·K(X[i], z) for each row of Z, in little memory."""
    X, coef = float64(X), float64(coef)
    Z = X if Z is None else float64(Z)
    if type(kernel).__name__ == "Precomputed":
        return Z @ coef
    used = coef != 0
    blocks = np.array_split(Z, 1 + len(Z) // 256)
    return np.concatenate([gram(kernel, block, X[used]) @ coef[used] for block in blocks])


class Optimality(NamedTuple):
    gap: float  # the KKT gap, in the units of the decision function
    infeasibility: float  # the worst broken constraint, relative to the coefficients' size


def optimality(name, kernel, X, y, coef, *, C=1.0, nu=0.5, epsilon=0.1, weight=None):
    """How far `coef`, one value per row of X, is from the optimum of a formulation.

    `name` is "svc", "nu_svc", "svr", "nu_svr" or "one_class". Classifiers' labels are −1 and +1.
    Pass a pure model's `exact_coef`: with the 64-bit flag off, its `coef` is rounded.
    """
    coef = float64(coef)
    y = np.zeros(len(coef)) if y is None else float64(y)
    weight = np.ones(len(coef)) if weight is None else float64(weight)
    f, size = expansion(kernel, X, coef), np.abs(coef).sum()
    total = nu * weight.sum()
    if name in ("svc", "svr", "nu_svr"):
        bound = np.where(weight > 0, float(C), 0) * weight
    else:  # a ν-SVC is divided by its margin, which the known sum of its multipliers reveals
        bound = weight * (size / total if name == "nu_svc" else 1)
    alpha, slack = np.abs(coef), 1 - 1e-9

    def gap(*sides):
        """Each side is (sign, rows, g), for variables sign·β between 0 and `bound`."""
        rising, falling = [-np.inf], [np.inf]
        for sign, rows, g in sides:
            can_grow, can_shrink = rows & (sign * coef < slack * bound), rows & (sign * coef > 0)
            rising.extend(g[can_grow if sign > 0 else can_shrink])
            falling.extend(g[can_shrink if sign > 0 else can_grow])
        return np.max(rising) - np.min(falling)

    errors = [np.max(alpha - bound, initial=0), coef.sum() - (total if name == "one_class" else 0)]
    live = weight > 0
    if name == "svc":
        worst = gap((1, y > 0, y - f), (-1, y < 0, y - f))
    elif name == "nu_svc":
        worst = max(gap((1, y > 0, -f)), gap((-1, y < 0, -f)))
    elif name == "one_class":
        worst = gap((1, live, -f))
        errors.append(coef.min(initial=0))
    elif name == "svr":
        worst = gap((1, live, y - f - epsilon), (-1, live, y - f + epsilon))
    else:
        above, below = (1, live, y - f), (-1, live, y - f)
        is_tube_closed = size < slack * C * total  # then ε is 0
        worst = gap(above, below) if is_tube_closed else max(gap(above), gap(below))
        errors.append(max(size - C * total, 0))
    if name in ("svc", "nu_svc"):
        errors.append((y * coef).min(initial=0))
    return Optimality(float(worst), float(np.abs(errors).max() / (size or 1)))


def assert_optimal(name, kernel, X, y, coef, *, tol=1e-3, **parameters):
    """The accuracy contract: a KKT gap of at most 2·tol, and constraints that hold to rounding."""
    result = optimality(name, kernel, X, y, coef, **parameters)
    assert result.gap <= 2 * tol and result.infeasibility <= 1e-10, result
