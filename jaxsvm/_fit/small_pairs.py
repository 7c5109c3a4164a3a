"""Sort the pairs of small classes into batches, which read their kernel values from windows.

A window is the Gram matrix of a few thousand rows of whole classes. Each pair among those classes
finds its own matrix there as four rectangles.
"""

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from jaxsvm._fit.training import Tasks
from jaxsvm._gram.matrix import Matrix
from jaxsvm._runtime import pool

LARGEST_CLASS = 256  # rows
_WINDOW_ROWS = 3072
_BATCH_ENTRIES = 2**21
_SHORTEST_COUNTED = 24  # rows; a smaller problem's vectors outweigh its matrix
_SLICED_PAIR = 48  # rows; from here on four copies of rectangles beat one gather


class Window:
    """Its matrix is computed by the first batch that needs it, and goes with the last."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows, self._order, self._lock = rows, np.argsort(rows), threading.Lock()
        self._values: np.ndarray | None = None

    def blocks(self, matrix: Matrix, lists: np.ndarray) -> np.ndarray:
        """The Gram matrix of each list of rows: two classes, and then spare rows."""
        with pool.outside_python:  # or a thread that waits here would keep its turn
            self._lock.acquire()
        try:
            if self._values is None:
                self._values = matrix.take(self._rows).dense()
        finally:
            self._lock.release()
        found = np.searchsorted(self._rows, lists, sorter=self._order)
        values, places, size = self._values, self._order.take(found, mode="clip"), lists.shape[1]
        if size < _SLICED_PAIR:
            return values[places[:, :, None], places[:, None]]
        blocks = np.zeros((len(lists), size, size))
        for own, block, jumps in zip(places, blocks, np.diff(places) != 1, strict=True):
            ends = itertools.pairwise([0, *(np.flatnonzero(jumps)[:2] + 1).tolist(), size][:3])
            runs = [(slice(a, b), slice(own[a], own[a] + b - a)) for a, b in ends]
            for (i, rows), (j, columns) in itertools.product(runs, runs):
                block[i, j] = values[rows, columns]
        return blocks


def batches(tasks: Tasks, megabytes: float) -> Iterator[tuple[np.ndarray, Window]]:
    """The numbers of each batch's tasks. Together they are all the pairs of small classes."""
    counts, sizes = tasks.class_sizes, tasks.sizes()
    small = np.flatnonzero(counts <= LARGEST_CLASS)
    half = max(LARGEST_CLASS, min(_WINDOW_ROWS, (megabytes * 2**15) ** 0.5) / 2)
    part_of = np.cumsum(counts[small]) // half
    parts = np.split(small, np.flatnonzero(np.diff(part_of)) + 1)
    is_due = np.ones(len(sizes), bool)
    for first, second in itertools.combinations(parts + [small[:0]] * (len(parts) == 1), 2):
        classes = np.concatenate([first, second])
        numbers = tasks.among(classes)
        numbers = numbers[is_due[numbers]]
        is_due[numbers] = False
        window = Window(tasks.rows_of(classes))
        numbers = numbers[np.argsort(-sizes[numbers], kind="stable")]
        while len(numbers):
            longest = sizes[numbers[0]]
            most = min(_BATCH_ENTRIES, megabytes * 2**15) // max(longest, _SHORTEST_COUNTED) ** 2
            is_similar = 2 * sizes[numbers[: 1 + int(most)]] >= longest
            batch, numbers = np.split(numbers, [is_similar.sum()])
            yield batch, window
