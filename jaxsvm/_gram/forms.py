"""Get rows ready for a kernel: the one centring rule, the choice of form, and error scales."""

from collections.abc import Callable

import numpy as np

from jaxsvm._gram.tiles import slice_rows
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.direct import Direct, Guarded
from jaxsvm._kernels.rows import Prepared, Rows, map_rows, split_rows
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.executors import Array, Scalar, namespace, on_host, take
from jaxsvm._runtime.members import any_member
from jaxsvm._runtime.shards import UNSHARDED, Shards

_CENTRE_SAMPLE = 31  # rows
_CACHED_ELEMENTS, _PARTS_OF_JOB = 2**16, 8
_DIRECT_TERMS = 2**23  # up to here, a second form would cost more to compile than it saves


def centre_of(rows: Rows, places: Array, count: Scalar, shards: Shards = UNSHARDED) -> Array | None:
    """Each column's median over a sample of the rows at the first `count` places."""
    if not len(places):
        return None
    sample = namespace(places).arange(_CENTRE_SAMPLE) * (count / _CENTRE_SAMPLE)
    return rows.centre(take(places, sample.astype("int32")), shards.gather)


def in_parts(function: Callable[[Rows], Prepared], rows: Rows) -> Prepared:
    """A row-wise function. NumPy gets a few rows at a time, so that its passes hit the cache."""
    size = max(16, _CACHED_ELEMENTS // rows.shape[1])
    if rows.per_row is not rows.entries or not on_host(rows.entries) or len(rows) <= 2 * size:
        return function(rows)

    def blank(part: Array) -> Array:
        return np.empty((len(rows), *part.shape[1:]), part.dtype)

    def write(start: int, part: Prepared) -> None:
        for target, values in zip(whole, split_rows(part)[0], strict=True):
            if target is not rows.per_row:
                target[start : start + size] = values

    def write_parts(starts: range) -> None:
        for start in starts:
            write(start, function(slice_rows(rows, start, size)))

    given = slice_rows(rows, 0, size)
    if (first := function(given)) is None or first is given:
        return first and rows
    arrays, join = split_rows(first)
    # Values that pass through unchanged are not copied.
    whole = [rows.per_row if x is given.per_row else map_rows(blank, x) for x in arrays]
    write(0, first)
    starts = range(size, len(rows), size)
    jobs = [starts[k : k + _PARTS_OF_JOB] for k in range(0, len(starts), _PARTS_OF_JOB)]
    pool.share_out(write_parts, jobs, rows.entries.size)
    return join(whole)


def prepared(kernel: Kernel, rows: Rows, centre: Array | None, dtype: str) -> Prepared:
    return in_parts(lambda part: kernel.prepare(part, centre, dtype), rows)


def is_always_direct(left: Rows, right: Rows) -> bool:
    is_small = len(left) * len(right) * left.shape[1] <= _DIRECT_TERMS
    return is_small and not (left.is_sparse or on_host(left.entries))


def bytes_of_block(n_left: int, right: Rows) -> int:
    """About what a traced float64 tile of K takes with its rows, and with its derivative."""
    n, m, width = min(n_left, current_device().tile_rows), len(right), right.shape[1]
    if right.is_sparse:
        return 2**28 + 32 * n * min(m, current_device().tile_columns)
    terms = min(n * m * width, _DIRECT_TERMS)
    return 32 * (n * min(m, current_device().tile_columns) + (n_left + m) * width) + 8 * terms


def in_safe_form[T](
    kernel: Kernel,
    left: Rows,
    right: Rows,
    centre: Array | None,
    use: Callable[[Kernel, Prepared, Prepared], T],
    ready: Prepared | None = None,
) -> T:
    """`use(kernel, left, right)` in float64, in the fast form unless that would cancel.

    `ready` is `right` prepared, if the caller has that.
    """
    if is_always_direct(left, right):
        return use(Direct(kernel), left, right)
    fast_right = prepared(kernel, right, centre, "float64") if ready is None else ready
    fast_left = fast_right if left is right else prepared(kernel, left, centre, "float64")
    may_cancel = kernel.may_cancel(fast_left, fast_right)
    if not on_host(may_cancel):
        return use(Guarded(kernel, any_member(may_cancel)), (left, fast_left), (right, fast_right))
    return use(Direct(kernel), left, right) if may_cancel else use(kernel, fast_left, fast_right)


def error_scales(
    kernel: Kernel, rows: Rows, centre: Array | None, is_direct: bool = False
) -> tuple[Array, Array] | None:
    """Per row, an s such that an entry's rounding error is about ε·sᵢ·sⱼ; None if unknown.

    The first is for the fast form, and the second for the safe one, which may be `is_direct`.
    """
    limits = np.array([[np.inf], [0 if is_direct else rows.largest_expanded_norm]])

    def scales(part: Rows) -> tuple[Array, Array] | None:
        if (squared := kernel.rounding(part, centre, limits)) is None:
            return None
        both = (squared * (0.5 + part.terms_per_row() ** 0.5 / 16)) ** 0.5
        return (both[0], both[1]) if both.ndim == 2 else (both, both)

    return in_parts(scales, rows)
