"""Find what is wrong with the values that a fit or a prediction is given, and explain it."""

import jax
import numpy as np

from jaxsvm._fit.formulations import Formulation
from jaxsvm._fit.training import Training
from jaxsvm._gram.dense import matmul
from jaxsvm._gram.gram import Gram
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.mapped import maps_rows
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.status import NO_FAULT, Status
from jaxsvm._runtime.executors import Array, Scalar, first_that_holds, namespace, on_host
from jaxsvm._runtime.float64 import to_numpy
from jaxsvm._runtime.record import is_traced
from jaxsvm._runtime.shards import UNSHARDED, Shards

_SCALE_STATUSES = Status.PRECISION_LIMIT, Status.UNBOUNDED, Status.OVERFLOW


def needs_non_negative_features(kernel: Kernel) -> bool:
    return any(part.needs_non_negative_features for part in kernel.walk())


def of_rows(kernel: Kernel, rows: Rows) -> Scalar:
    values = rows.entries
    if on_host(values):  # no copy, and a second pass only if the sum overflows
        is_finite = np.isfinite(values.sum()) or np.isfinite([values.min(), values.max()]).all()
    else:
        is_finite = (values * 0).sum() == 0
    is_negative = needs_non_negative_features(kernel) and kernel.has_negative_feature(rows)
    cases = (~is_finite, Status.INVALID_X), (is_negative, Status.NEGATIVE_FEATURE)
    return first_that_holds(*cases, otherwise=NO_FAULT)


def of_kernel_on_rows(kernel: Kernel, rows: Rows, shards: Shards = UNSHARDED) -> Scalar:
    positive = [getattr(part, name) for part in kernel.walk() for name in part.positive]
    is_valid = np.True_
    for value in jax.tree.leaves(positive):
        is_valid &= namespace(value).all((value >= 0) & (value < np.inf))
    for value in jax.tree.leaves(kernel):
        is_valid &= namespace(value).all(value == value)
    return first_that_holds(
        (~is_valid, Status.INVALID_KERNEL),
        (kernel.is_precomputed and _is_asymmetric(rows.entries), Status.ASYMMETRIC),
        otherwise=shards.max(of_rows(kernel, rows)),
    )


def _is_asymmetric(matrix: Array) -> Scalar:
    """Whether it differs from its transpose by more than float32 rounding."""
    xp = namespace(matrix)
    probe = xp.sin(xp.arange(len(matrix), dtype=float) ** 2 + 1)
    left, right = matmul(probe, matrix), matmul(matrix, probe)
    return abs(left - right).max() > 1e-4 * abs(left).max()


def of_data(
    training: Training, scales: Array | None, fault: Scalar, shards: Shards = UNSHARDED
) -> Scalar:
    """An earlier `fault`, or else that of the weights, the kernel's range or the targets."""
    y, weight, k, xp = training.y, training.weight, training.n_classes, namespace(training.y)
    is_target = (
        (y == xp.round(y)) & (y >= 0) & (y < k) if k else training.formulation.is_valid_target(y)
    )
    sums = [~((weight >= 0) & (weight < np.inf)), weight, ~is_target]
    maxima = [] if scales is None else [xp.where(weight > 0, scales, 0)]
    n_bad_weights, total, n_bad_targets, *largest = shards.reduce(sums, maxima)
    # Coefficients are about the inverse of the kernel's values, and would flush to zero.
    is_too_large = bool(largest) and largest[0] > (1e15 if training.is_narrow else 1e150)
    return first_that_holds(
        (fault != NO_FAULT, fault),
        ((n_bad_weights > 0) | (total == 0), Status.INVALID_WEIGHT),
        (is_too_large, Status.OVERFLOW),
        (n_bad_targets > 0, Status.INVALID_Y),
        otherwise=NO_FAULT,
    )


def safe_scales(gram: Gram) -> Array | None:
    return gram.scales and gram.scales[1]


def of_task(
    formulation: Formulation,
    tol: Scalar,
    y: Array,
    weight: Array,
    fault: Scalar,
    shards: Shards = UNSHARDED,
) -> Scalar:
    """An earlier `fault`, or else that of the settings or of one task."""
    return first_that_holds(
        (fault != NO_FAULT, fault),
        (namespace(tol).logical_not(tol > 0), Status.INVALID_TOL),
        *formulation.faults(),
        *formulation.faults_on(y, weight, shards),
        otherwise=NO_FAULT,
    )


def describe_rows(status: Status, kernel: Kernel, rows: Rows, name: str) -> str:
    """The status's message, naming the argument and the column at fault."""
    message = status.message
    if status == Status.NEGATIVE_FEATURE and maps_rows(kernel):
        return f"{message} That holds for what OnColumns or Transformed passes to such a kernel."
    if status not in (Status.INVALID_X, Status.NEGATIVE_FEATURE, *_SCALE_STATUSES):
        return message
    rows = to_numpy(rows)
    values = rows.entries
    columns = (
        rows.columns if rows.is_sparse else np.broadcast_to(np.arange(rows.shape[1]), values.shape)
    )
    if status in _SCALE_STATUSES:
        return message + _largest_column(values, columns, name)
    is_bad = ~np.isfinite(values) if status == Status.INVALID_X else values < 0
    if not is_bad.any():  # they became infinite on their way to the device
        is_bad = np.abs(values) > np.finfo(np.float32).max
        message = "X has values beyond float32's range. Rescale them, or set jax_enable_x64."
    return f"{message} The first is in column {columns[is_bad].min()} of X.".replace("X", name)


def _largest_column(values: np.ndarray, columns: np.ndarray, name: str) -> str:
    place = np.abs(values).argmax()
    if abs(value := values.flat[place]) < 1e3:
        return ""
    return f" Column {columns.flat[place]} of {name} has the largest values, such as {value:.3g}."


def describe(status: Status, training: Training) -> str:
    """The status's message, with the details that the data shows."""
    training = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, training)
    is_visible = all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(training))
    has_no_features = training.kernel.is_precomputed and status in _SCALE_STATUSES
    if is_traced(training) or not is_visible or has_no_features:
        return status.message
    if status != Status.INFEASIBLE_NU:
        return describe_rows(status, training.kernel, training.rows, "X")
    y, weight = to_numpy((training.y, training.weight))
    sums = np.bincount(np.unique(y, return_inverse=True)[1], weight)
    least, most = sums[sums > 0].min(), sums.max()
    # Rounded down, so that the value shown is itself feasible.
    largest = 2 * least / (least + most)
    digit = 10 ** (np.floor(np.log10(largest)) - 5)
    largest = np.floor(largest / digit * (1 + 1e-12)) * digit
    return f"{status.message} The largest feasible nu here is {largest:g}."
