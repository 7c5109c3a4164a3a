"""Sort a grid's fits into groups that share a Gram matrix, and paths along C or ν."""

import collections
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.base import clone

from jaxsvm._core.device import bucket
from jaxsvm._estimators.kernels import count_items
from jaxsvm._kernels.base import Kernel
from jaxsvm._machines.training import Training
from jaxsvm._search.grid_results import Place
from jaxsvm._search.grid_tables import (
    Fold,
    Inputs,
    Split,
    Table,
    has_earlier_steps,
    last_name,
    last_step,
)
from jaxsvm._selection.paths import Fit
from jaxsvm._selection.pool import Group

Fail = Callable[[Place, Exception], None]


class Candidate(NamedTuple):
    number: int
    params: dict[str, Any]
    model: Any  # unfitted, with the parameters set

    @property
    def svm(self) -> Any:
        return last_step(self.model)

    @property
    def steps_key(self) -> Any:
        """Equal for candidates whose earlier steps are the same; None if there are none."""
        if not has_earlier_steps(self.model):
            return None
        last = self.model.steps[-1][0]
        return self._key(lambda name: name.split("__")[0] != last)

    @property
    def kernel_key(self) -> Any:
        """Equal for candidates that differ only in C, ν or ε."""
        own = [last_name(self.model, name) for name in ("C", "nu", "epsilon")]
        return self._key(lambda name: name not in own)

    def _key(self, counts: Callable[[str], bool]) -> Any:
        """Equal for candidates that surely agree in the parameters whose names count."""
        return frozenset(
            (name, type(value), value if isinstance(value, str | numbers.Number) else id(value))
            for name, value in self.params.items()
            if counts(name)
        )


def make_candidates(
    estimator: Any, grid: list[dict[str, Any]]
) -> tuple[dict[int, Candidate], dict[int, ValueError]]:
    """By number, the candidates whose parameters can be set, and the others' errors."""
    candidates, errors = {}, {}
    for number, params in enumerate(grid):
        try:
            model = clone(estimator).set_params(**clone(params, safe=False))
            candidates[number] = Candidate(number, params, model)
        except ValueError as error:
            errors[number] = error
    if not candidates:
        raise errors[0] if errors else ValueError("Check that param_grid is not empty.")
    return candidates, errors


class Cell(NamedTuple):
    """One fit's tag: all that scoring it needs."""

    candidate: Candidate
    split: int
    table: Table
    fold: Fold
    kernel: Kernel
    training: Training
    seconds: float  # its share of fitting the earlier steps

    @property
    def place(self) -> Place:
        return self.candidate.number, self.split


class Planner:
    """Makes the groups of one table at a time, so that transformed data does not pile up."""

    def __init__(
        self,
        inputs: Inputs,
        splits: list[Split],
        scores_training_rows: bool,
        fail: Fail,
    ) -> None:
        self._inputs, self._fail, self._with_train = inputs, fail, scores_training_rows
        # Every fit takes the same shapes, so that all of them share compiled code.
        self._size = max(sum(map(len, split)) for split in splits)
        self._n_scored = bucket(
            self._size if self._with_train else max(len(s.test) for s in splits)
        )

    def batches(self, candidates: list[Candidate], splits: list[Split]) -> Iterator[list[Group]]:
        inputs, by_steps = self._inputs, collections.defaultdict(list)
        for candidate in candidates:
            by_steps[candidate.steps_key].append(candidate)
        for key, members in by_steps.items():
            model = members[0].model
            if key is None:
                weight = inputs.fit_params(model, None)[1]
                table = Table(
                    inputs.X, inputs.y, weight, dict(enumerate(splits)), count_items(inputs.X)
                )
                yield self._groups(table, members, 0.0)
                continue
            for number, split in enumerate(splits):
                started = time.perf_counter()
                try:
                    table = Table.after_steps(model, inputs, number, split, self._size)
                except Exception as error:
                    for candidate in members:
                        self._fail((candidate.number, number), error)
                    continue
                yield self._groups(table, members, (time.perf_counter() - started) / len(members))

    def _groups(self, table: Table, candidates: list[Candidate], seconds: float) -> list[Group]:
        groups: dict[Any, Group] = {}
        paths: dict[Any, list[Fit]] = {}
        kernels: dict[Any, tuple[Kernel, Any]] = {}
        scored = {number: self._scored_rows(split) for number, split in table.splits.items()}

        def add(candidate: Candidate, number: int) -> None:
            svm = candidate.svm
            fold, formulation = table.fold(svm, number), svm._formulation()
            rest = candidate.kernel_key
            if (rest, number) not in kernels:
                kernel, solver = svm._kernel(fold.data.X, fold.data.sample_weight), svm._solver()
                key = type(svm), _contents((kernel, solver))
                if key not in groups:
                    groups[key] = Group(table.training(svm, kernel, fold.data), solver, [])
                kernels[rest, number] = kernel, key
            kernel, key = kernels[rest, number]
            path = key, id(fold), *list(vars(formulation).values())[1:]
            if path not in paths:
                groups[key].paths.append(paths.setdefault(path, []))
            cell = Cell(candidate, number, table, fold, kernel, groups[key].training, seconds)
            paths[path].append(Fit(formulation, fold.weight, scored[number], cell))

        for candidate in candidates:
            for number in table.splits:
                try:
                    candidate.svm._check_params()
                    add(candidate, number)
                except Exception as error:
                    self._fail((candidate.number, number), error)
        for path in paths.values():
            path.sort(key=lambda fit: jax.tree.leaves(fit.formulation))
        return list(groups.values())

    def _scored_rows(self, split: Split) -> np.ndarray:
        """The test rows, then the training rows if they are scored, repeated to fill the shape."""
        if split.train is None:
            return np.zeros(self._n_scored, np.int32)
        rows = np.concatenate([split.test, split.train]) if self._with_train else split.test
        return np.resize(rows, self._n_scored).astype(np.int32)


def _contents(tree: Any) -> Any:
    """A key that is equal for equal pytrees."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in leaves)
