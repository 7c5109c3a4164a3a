"""Fit one estimator to each cell, as a stream of problems for the pipeline."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsvm._fit.formulations import Faults, NuSVC
from jaxsvm._fit.pipeline import Failure, Group, Path, solve_groups
from jaxsvm._fit.results import Solved
from jaxsvm._kernels.builtin import Precomputed
from jaxsvm._qp.dual import Dual
from jaxsvm._qp.status import Status
from jaxsvm._runtime import pool
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.executors import Array
from jaxsvm._runtime.shards import Shards
from jaxsvm._sklearn.drafts import Data, Draft, Targets
from jaxsvm._sklearn.parameters import wants_probabilities

_MOST_LANES, _MOST_GROUP_ENTRIES = 32, 2**24  # cells, and entries of X, side by side
_LARGEST_NU = 0.9  # of the largest that is feasible


class Fitted(NamedTuple):
    number: int
    svm: Any
    status: Status


class _CappedNuSVC(NuSVC):
    """A cell may have few rows of a class, so each pair lowers ν to one that it can meet."""

    def dual(self, y: Array, weight: Array, shards: Shards) -> Dual:
        sides = [(weight * is_side).sum(axis=0) for is_side in (y < 0, y > 0)]
        feasible = 2 * np.minimum(*sides) / sum(sides)
        return NuSVC(np.minimum(self.nu, _LARGEST_NU * feasible)).dual(y, weight, shards)

    def faults_on(self, y: Array, weight: Array, shards: Shards) -> Faults:
        return NuSVC(np.float64(0)).faults_on(y, weight, shards)


class Cells:
    """The problems of some rows each of `data`."""

    def __init__(self, draft: Draft, data: Data, rows: list[np.ndarray]) -> None:
        self._draft, self._data, self._rows = draft, data, rows
        self._kernel, self._formulation = draft.kernel_unless_matrix(data), draft.formulation
        if isinstance(draft.formulation, NuSVC):
            self._formulation = _CappedNuSVC(draft.formulation.nu)

    def fit(self, numbers: list[int], devices: pool.Devices) -> Iterator[Fitted]:
        """Those cells' estimators, as they end."""
        by_classes = collections.defaultdict(list)  # how many; a regression has none
        for number in numbers:
            labels = self._data.targets.y[self._rows[number]]
            count = len(np.unique(labels)) if self._formulation.is_classifier else 0
            by_classes[count].append(number)
        for number in by_classes.pop(1, ()):
            yield Fitted(number, self._constant(self._cell(number)), Status.CONVERGED)
        # Only problems of one group run side by side, which an accelerator needs and a CPU not.
        with pool.on_device(pool.first_device(devices)):
            has_lanes = self._kernel is not None and not current_device().is_cpu
        entries = self._data.X.size * max(map(len, self._rows)) // self._data.X.shape[0] + 1
        size = min(_MOST_LANES, _MOST_GROUP_ENTRIES // entries, len(numbers) // len(devices or [0]))
        size = max(1, size) if has_lanes else 1
        groups = (
            self._group(alike[start : start + size], len(numbers) // size)
            for alike in by_classes.values()
            for start in range(0, len(alike), size)
        )
        for result in solve_groups(groups, max(pool.count_threads(), len(devices or ())), devices):
            if isinstance(result, Failure):
                raise result.error
            yield result

    def _cell(self, number: int) -> Data:
        """Its data, with only the classes that it has."""
        data, rows = self._data, self._rows[number]
        attributes = {"n_features_in_": data.X.shape[1]}
        targets = Targets(data.targets.y[rows], data.targets.weight[rows])
        if self._formulation.is_classifier:
            present, labels = np.unique(targets.y.clip(0).astype(int), return_inverse=True)
            attributes |= {k: data.attributes[k][present] for k in ("classes_", "class_weight_")}
            targets = Targets.of_classes(labels, targets.weight, len(present))
        return Data(data.X[rows].astype(float), targets, data.sample_weight[rows], attributes)

    def _group(self, numbers: list[int], n_alike: int) -> Group:
        """The cells' rows end to end, and for each cell a path that weighs its own."""
        cells, X = list(map(self._cell, numbers)), self._data.X
        X = cells[0].X if len(cells) == 1 else X[np.hstack([self._rows[n] for n in numbers])]
        y, weight = np.hstack([cell.targets[:2] for cell in cells])
        joined = cells[0]._replace(
            X=X.astype(float, copy=False), targets=Targets(y, weight, cells[0].targets.n_classes)
        )
        training = self._draft.training(self._kernel, joined)
        paths, start = [], 0
        for number, cell in zip(numbers, cells, strict=True):
            own = np.pad(cell.targets.weight, (start, len(y) - start - len(cell.targets.y)))
            deliver = functools.partial(self._deliver, cell, start)
            paths.append(Path(own, [self._formulation], [number], deliver))
            start += len(cell.targets.y)
        return Group(training, self._draft.solver, paths, n_alike)

    def _deliver(self, cell: Data, start: int, number: int, solved: Solved) -> Fitted:
        trained, (y, weight, _) = solved.finish(), cell.targets
        if (status := Status(trained.info.status)) == Status.NO_MARGIN:
            return Fitted(number, self._constant(cell), status)
        training, columns = solved.training, solved.rows
        if len(y) < len(training.y):  # leave the group's other cells out
            columns = (np.arange(len(training.y)) if columns is None else columns) - start
            is_own = (columns >= 0) & (columns < len(y))
            trained, columns = trained._replace(coef=trained.coef[..., is_own]), columns[is_own]
            rows = training.rows.take(start + np.arange(len(y)))
            training = training.replace(rows=rows, y=y, weight=weight)
        solved = solved._replace(training=training, rows=columns)
        return Fitted(number, *self._draft.conclude(self._kernel, cell, solved, trained))

    def _constant(self, cell: Data) -> Any:
        """A classifier with one class: the cell's heaviest."""
        heaviest = np.bincount(cell.targets.y.clip(0).astype(int), cell.targets.weight).argmax()
        own = {k: cell.attributes[k][[heaviest]] for k in ("classes_", "class_weight_")}
        svm = self._draft.stand_in(cell._replace(attributes=cell.attributes | own))
        arrays: Any = cell.X[:0], np.empty((1, 0)), [0.0], [0], [], cell.X.shape
        svm._set_fitted(self._kernel or Precomputed(), *arrays)
        if wants_probabilities(svm):
            svm.probA_ = svm.probB_ = [0.0]
        return svm
