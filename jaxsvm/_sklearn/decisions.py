"""From decision values to classes and to scikit-learn's shapes, in NumPy.

Values are (...,) for two classes, positive for the second; and (..., pairs) for more.
"""

import numpy as np

from jaxsvm._fit.multiclass import count_votes, is_second, pair_numbers


def winners(values: np.ndarray, n_classes: int, break_ties: bool = False) -> np.ndarray:
    """Class numbers. A tied vote goes to the first class, or else to the most confident."""
    if n_classes <= 2:  # a model from LIBSVM may have one class
        return (values > 0) * (n_classes - 1)
    return (one_versus_rest if break_ties else count_votes)(values, n_classes).argmax(axis=-1)


def one_versus_rest(values: np.ndarray, n_classes: int) -> np.ndarray:
    """Each class's votes, plus its summed decision values squeezed into (−1/3, 1/3)."""
    confidence = np.einsum(
        "...ck,ck->...c", values[..., pair_numbers(n_classes)], 1 - 2 * is_second(n_classes)
    )
    return count_votes(values, n_classes) + confidence / (3 * (np.abs(confidence) + 1))
