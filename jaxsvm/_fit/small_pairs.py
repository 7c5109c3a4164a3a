"""Sort the pairs of small classes into batches, which read their kernel values from windows.

A window is the Gram matrix of a few thousand rows of whole classes. Each pair among those classes
finds its own matrix there as four rectangles.
"""

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from jaxsvm._fit.training import Tasks, Training
from jaxsvm._gram import leaves
from jaxsvm._gram.gram import Gram
from jaxsvm._gram.matrix import GATHER_COST
from jaxsvm._runtime import pool
from jaxsvm._runtime.resize import zero_blocks

LARGEST_CLASS = 512  # rows
_WINDOW_ROWS = 8192
_BATCH_ENTRIES = 2**22
_SHORTEST_COUNTED = 24  # rows; a smaller problem's vectors outweigh its matrix
_SLICED_PAIR = 48  # rows; from here on four copies of rectangles beat one gather


class Window:
    """Its matrix in each precision is computed when first needed, and goes with the last batch."""

    def __init__(self, gram: Gram, rows: np.ndarray) -> None:
        self._gram, self._rows, self._order = gram, rows, np.argsort(rows)
        self._values: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def values(self, dtype: str) -> np.ndarray:
        with pool.outside_python:  # or a thread that waits here would keep its turn
            self._lock.acquire()
        try:
            if dtype not in self._values:
                self._values[dtype] = self._gram.at(dtype == "float64").take(self._rows).dense()
            return self._values[dtype]
        finally:
            self._lock.release()

    def blocks(self, lists: np.ndarray, dtype: str) -> np.ndarray:
        """The Gram matrix of each list of rows: two classes, and then spare rows."""
        found = np.searchsorted(self._rows, lists, sorter=self._order)
        values, places = self.values(dtype), self._order.take(found, mode="clip")
        count, size = lists.shape
        if size < _SLICED_PAIR:
            blocks = zero_blocks(count, size, dtype)
            blocks[:, :size, :size] = values[places[:, :, None], places[:, None]]
            return blocks
        # The first two runs of adjacent places hold both classes.
        runs = np.cumsum(np.diff(places, prepend=places[:, :1] - 1) != 1, axis=1)
        middles, ends = ((runs <= k).sum(axis=1) for k in (0, 1))
        seconds = places[np.arange(count), middles % size]
        corners = np.stack([middles, ends, places[:, 0], seconds], axis=1).tolist()
        with pool.outside_python:
            blocks = zero_blocks(count, size, dtype)
            for block, (middle, end, first, second) in zip(blocks, corners, strict=True):
                both = (
                    (slice(middle), slice(first, first + middle)),
                    (slice(middle, end), slice(second, second + end - middle)),
                )
                for (i, rows), (j, columns) in itertools.product(both, both):
                    block[i, j] = values[rows, columns]
        return blocks


def _window_rows(megabytes: float) -> float:
    """So that both precisions take a quarter of the budget."""
    return max(2 * LARGEST_CLASS, min(_WINDOW_ROWS, (megabytes * 2**18 / 12) ** 0.5))


def gain_from_matrix(training: Training, n_paths: int, megabytes: float) -> bool:
    """Whether windows overlap, and would be copied from a stored matrix sooner than computed."""
    is_dear = leaves.entry_cost(training.kernel, training.rows) > GATHER_COST
    return is_dear and (n_paths > 1 or len(training.y) > _window_rows(megabytes))


def batches(gram: Gram, tasks: Tasks, megabytes: float) -> Iterator[tuple[np.ndarray, Window]]:
    """The numbers of each batch's tasks. Together they are all the pairs of small classes."""
    counts, sizes = tasks.class_sizes, tasks.sizes()
    small = np.flatnonzero(counts <= LARGEST_CLASS)
    part_of = np.cumsum(counts[small]) // (_window_rows(megabytes) / 2)
    parts = np.split(small, np.flatnonzero(np.diff(part_of)) + 1)
    is_due = np.ones(len(sizes), bool)
    for first, second in itertools.combinations(parts + [small[:0]] * (len(parts) == 1), 2):
        classes = np.concatenate([first, second])
        numbers = tasks.among(classes)
        numbers = numbers[is_due[numbers]]
        is_due[numbers] = False
        window = Window(gram, tasks.rows_of(classes))
        numbers = numbers[np.argsort(-sizes[numbers], kind="stable")]
        while len(numbers):
            longest = sizes[numbers[0]]
            most = min(_BATCH_ENTRIES, megabytes * 2**15) // max(longest, _SHORTEST_COUNTED) ** 2
            is_similar = 2 * sizes[numbers[: 1 + int(most)]] >= longest
            batch, numbers = np.split(numbers, [is_similar.sum()])
            yield batch, window
