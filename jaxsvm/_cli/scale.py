"""`jaxsvm scale`, whose output has svm-scale's layout and digits."""

import argparse
import itertools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxsvm._cli import report
from jaxsvm._cli.problem import keep_columns
from jaxsvm._files.data import read_data
from jaxsvm._files.ranges import Interval, Ranges, read_ranges, write_ranges


def run(options: argparse.Namespace) -> None:
    if options.s:
        report.check_target(options.s, options.data)
        if report.first_bytes(options.s).decode("utf-8-sig", "replace")[:1] not in "xy":
            raise ValueError(f"{options.s}: exists and is not a range file. Name another file.")
    rows, labels = read_data(options.data)
    if labels is None and options.y:
        raise ValueError(f"{options.data}: the rows have no labels for -y to scale.")
    ranges = own = Ranges((options.l, options.u), _feature_ranges(rows))
    if options.r:
        ranges = read_ranges(options.r)
        if unknown := sorted(own.features.keys() - ranges.features.keys()):
            warnings.warn(
                f"{options.r} has no range for {len(unknown)} of the features in {options.data}, "
                f"such as {unknown[0]}. They are scaled to 0.",
                stacklevel=1,
            )
    if labels is not None and options.y and not ranges.labels:
        ranges = ranges._replace(label_limits=options.y, labels=(labels.min(), labels.max()))
    if labels is not None and ranges.label_limits and ranges.labels:
        labels = _scaled(labels, ranges.labels[0], ranges.labels[1], ranges.label_limits)
    lines = _lines(rows, labels, ranges)
    if options.s:
        write_ranges(ranges, options.s)
    sys.stdout.writelines(lines)


def _feature_ranges(rows: csr_array) -> dict[int, Interval]:
    """Those of the features that vary. One that a row lacks is 0 there."""
    if not rows.nnz:
        return {}
    indices = np.unique(rows.indices)
    table = keep_columns(rows, indices)
    least, most = (extreme(axis=0).toarray().ravel().tolist() for extreme in (table.min, table.max))
    found = zip(indices.tolist(), least, most, strict=True)
    return {index: (low, high) for index, low, high in found if low < high}


def _scaled(values: np.ndarray, least: Any, most: Any, limits: Interval) -> np.ndarray:
    lower, upper = limits
    with np.errstate(all="ignore"):
        between = lower + (upper - lower) * (values - least) / np.subtract(most, least)
    scaled = np.select([values == least, values == most], [lower, upper], between)
    if not np.isfinite(scaled).all():
        raise ValueError(f"The value {values[~np.isfinite(scaled)][0]:g} has no finite scaled one.")
    return scaled


def _lines(rows: csr_array, labels: np.ndarray | None, ranges: Ranges) -> Iterator[str]:
    """The scaled rows. Only the zeros that become something else cost time."""
    table = sorted((i, low, high) for i, (low, high) in ranges.features.items() if low < high)
    indices, least, most = np.array(table).reshape(-1, 3).T
    indices = indices.astype(int)
    is_kept = np.isin(rows.indices, indices)
    columns, starts = rows.indices[is_kept], np.r_[0, np.cumsum(is_kept)][rows.indptr]
    places = np.searchsorted(indices, columns)
    values = _scaled(rows.data[is_kept], least[places], most[places], ranges.limits)
    zeros = _scaled(0 * least, least, most, ranges.limits)

    def words(indices: np.ndarray, values: np.ndarray) -> dict[int, str]:
        pairs = zip(indices.tolist(), values.tolist(), strict=True)
        return {index: f"{index}:{value:g} " if value else "" for index, value in pairs}

    absent = words(indices[zeros != 0], zeros[zeros != 0])
    if len(absent) * rows.shape[0] > 2 * rows.nnz:
        message = "scaling fills in the zeros of these sparse rows. If none is negative, use -l 0."
        warnings.warn(message, stacklevel=1)

    def line(number: int, start: int, stop: int) -> str:
        row = absent | words(columns[start:stop], values[start:stop])
        text = "".join(row[index] for index in sorted(row))
        return f"{text or '1:0'}\n" if labels is None else f"{labels[number]:.17g} {text}\n"

    return map(line, itertools.count(), starts[:-1], starts[1:])
