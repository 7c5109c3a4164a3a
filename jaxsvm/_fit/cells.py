"""Split rows into cells of about equal size with a tree of planes, and find each query's cell.

X is a NumPy array of any numeric type or a CSR matrix, and is only ever read a part at a time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_SAMPLE, _POWER_STEPS = 1024, 12  # rows and steps that find a node's principal direction
_PART_ELEMENTS = 2**16
_LEAST_SHARE = 0.1  # of a node's rows on each side, below which another direction is tried


class Tree(NamedTuple):
    """A row goes to a node's second child if its product with the direction is above the threshold.

    Node 0 is the root. A child is a later node's number, or −1 − a cell's.
    """

    directions: Any  # (nodes, features); CSR if X was
    thresholds: np.ndarray
    children: np.ndarray  # (nodes, 2)

    def route(self, X: Any) -> Iterator[tuple[int, np.ndarray]]:
        """Each cell that some rows of X fall in, with their numbers."""
        waiting = [(0 if len(self.children) else -1, np.arange(X.shape[0]))]
        while waiting:
            node, rows = waiting.pop()
            if node < 0:
                yield -1 - node, rows
                continue
            direction = self.directions[node : node + 1]
            direction = direction.toarray() if hasattr(direction, "toarray") else direction
            is_above = _project(X, rows, direction[0]) > self.thresholds[node]
            sides = zip(
                self.children[node].tolist(), (rows[~is_above], rows[is_above]), strict=True
            )
            waiting += [side for side in sides if len(side[1])]


def grow(
    X: Any, rows: np.ndarray, cell_size: int, overlap: float, random: np.random.RandomState
) -> tuple[Tree, list[np.ndarray]]:
    """The tree over some rows of X, and the rows that each cell trains on.

    Those are its own, at most `cell_size` unless they are all equal, and `overlap` times as many
    of the nearest others. A row's squared distance is summed over the planes that part it from
    the cell.
    """
    is_sparse, directions, thresholds = hasattr(X, "tocsr"), [], []
    children: list[list[int]] = []
    cells: list[np.ndarray] = []
    waiting = [([0], 0, rows, rows[:0], np.zeros(0))]
    while waiting:
        siblings, side, own, near, distances = waiting.pop()
        n_cells = -(-len(own) // cell_size)
        plane = _plane(X, own, n_cells // 2 / n_cells, random) if n_cells > 1 else None
        if plane is None:
            siblings[side] = -1 - len(cells)
            cells.append(np.sort(np.concatenate([own, near])))
            continue
        direction, threshold, heights = plane
        siblings[side] = len(children)
        directions.append(type(X)(direction[None]) if is_sparse else direction)
        thresholds.append(threshold)
        children.append([0, 0])
        of_near = _project(X, near, direction) - threshold
        for side, sign, is_own in ((1, -1, heights > 0), (0, 1, heights <= 0)):
            others = np.concatenate([near, own[~is_own]])
            beyond = np.maximum(sign * of_near, 0)
            far = np.concatenate([distances + beyond**2, heights[~is_own] ** 2])
            count = min(int(overlap * np.count_nonzero(is_own)), len(far))
            kept = np.sort(np.argpartition(far, count - 1)[:count]) if count else rows[:0]
            waiting.append((children[-1], side, own[is_own], others[kept], far[kept]))
    if is_sparse and directions:
        from scipy.sparse import vstack

        stacked = vstack(directions, "csr")
    else:
        stacked = np.reshape(directions, (-1, X.shape[1]))
    return Tree(stacked, np.array(thresholds), np.array(children, int).reshape(-1, 2)), cells


def _plane(
    X: Any, rows: np.ndarray, share: float, random: np.random.RandomState
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """A direction, a threshold with about `share` of the rows below it, and their heights above."""
    best, most = None, 0.0
    for direction in _directions(X, rows, random):
        heights, rank = _project(X, rows, direction), round(share * len(rows))
        value = np.partition(heights, rank)[rank]
        # The plane stays clear of the rows, so that rounding cannot part equal ones.
        clearance = 1e-12 * abs(heights).max() + 1e-300
        for threshold in (value - clearance, value + clearance):
            below = np.count_nonzero(heights <= threshold)
            if (balance := min(below / share, (len(rows) - below) / (1 - share))) > most:
                best, most = (direction, threshold, heights - threshold), balance
        if most > 2 * _LEAST_SHARE * len(rows):
            break
    return best


def _directions(X: Any, rows: np.ndarray, random: np.random.RandomState) -> Iterator[np.ndarray]:
    """A sample's principal direction; then a random one, which tells any unequal rows apart."""
    chosen = rows if len(rows) <= _SAMPLE else rows[random.randint(len(rows), size=_SAMPLE)]
    sample = X[chosen].astype(np.float64)
    sample = sample / (abs(sample).max() or 1)
    # The rounding of a large constant column, such as a timestamp, would drown the others.
    varies = np.ravel(abs(sample[1:] - sample[:-1]).sum(axis=0)) > 0
    scores = random.normal(size=len(chosen))
    for _ in range(_POWER_STEPS):  # centring the scores centres the rows, which may be sparse
        direction = varies * (sample.T @ (scores - scores.mean()))
        direction /= np.linalg.norm(direction) or 1
        scores = sample @ direction
    yield direction
    direction = random.normal(size=X.shape[1])
    yield direction / np.linalg.norm(direction)


def _project(X: Any, rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
    is_sparse, products = hasattr(X, "tocsr"), np.empty(len(rows))
    step = _PART_ELEMENTS if is_sparse else max(16, _PART_ELEMENTS // X.shape[1])
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        # `take` is the faster, but would first copy a whole array that is not in C's order.
        is_plain = not is_sparse and X.flags.c_contiguous
        products[start : start + step] = (X.take(part, axis=0) if is_plain else X[part]) @ direction
    return products
