"""Sort a grid's fits into groups that share a Gram matrix, and paths along C or ν."""

import collections
import functools
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.base import clone, is_classifier

from jaxsvm._fit import faults
from jaxsvm._fit.pipeline import Group, Path
from jaxsvm._fit.results import Solved
from jaxsvm._fit.training import Trained
from jaxsvm._gram.multiplied import SharedProducts
from jaxsvm._kernels.rows import Rows
from jaxsvm._qp.status import Status, is_failure
from jaxsvm._sklearn.drafts import Data, Draft, Outputs
from jaxsvm._sklearn.grid_results import Place
from jaxsvm._sklearn.grid_tables import (
    Inputs,
    Split,
    Table,
    has_earlier_steps,
    last_name,
    last_step,
)

Fail = Callable[[Place, Exception], None]
_FEWEST_TO_MULTIPLY = 8  # fits; the rows' products cost about as much as two
_FEWEST_TO_STACK = 3  # fits; a stack needs float64, where one fit's labels need only float32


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
    """One fit of the search."""

    place: Place
    draft: Draft
    data: Data
    scored: np.ndarray  # rows of the table
    needs_only_labels: bool
    seconds: float  # its share of fitting the earlier steps


class Fitted(NamedTuple):
    cell: Cell
    status: Status
    outputs: Outputs | ValueError  # on the scored rows, if there is a model
    seconds: float


class _Fit(NamedTuple):
    cell: Cell
    solved: Solved
    trained: Trained


def plan(
    candidates: list[Candidate],
    inputs: Inputs,
    splits: list[Split],
    with_train: bool,
    needs_only_labels: bool,
    fail: Fail,
) -> Iterator[Group]:
    """Make the groups of one table at a time, so that transformed data does not pile up."""
    by_steps = collections.defaultdict(list)
    for candidate in candidates:
        by_steps[candidate.steps_key].append(candidate)
    for key, members in by_steps.items():
        model, groups = (
            members[0].model,
            functools.partial(_groups, members, needs_only_labels, fail),
        )
        if key is None:
            yield from groups(Table.of(model, inputs, splits, with_train), 1, 0.0)
            continue
        for number, split in enumerate(splits):
            started = time.perf_counter()
            try:
                table = Table.after_steps(model, inputs, number, split, with_train)
            except Exception as error:
                for candidate in members:
                    fail((candidate.number, number), error)
                continue
            yield from groups(
                table, len(splits) * len(by_steps), (time.perf_counter() - started) / len(members)
            )


def _groups(
    candidates: list[Candidate],
    needs_only_labels: bool,
    fail: Fail,
    table: Table,
    n_tables: int,
    seconds: float,
) -> list[Group]:
    groups: dict[Any, Group] = {}
    paths: dict[tuple[Any, ...], list[Cell]] = collections.defaultdict(list)
    group_keys: dict[Any, Any] = {}

    def add(draft: Draft, rest: Any, place: Place) -> None:
        svm, data = draft.svm, table.fold(draft, place[1])
        if (rest, place[1]) not in group_keys:
            kernel = draft.kernel(data)
            key = group_keys[rest, place[1]] = type(svm), _contents((kernel, draft.solver))
            if key not in groups:
                groups[key] = Group(table.training(draft, kernel, data), draft.solver, [])
        only_labels = needs_only_labels and is_classifier(svm) and not svm.break_ties
        path = group_keys[rest, place[1]], id(data), *jax.tree.leaves(draft.formulation)[1:]
        paths[path].append(Cell(place, draft, data, table.scored[place[1]], only_labels, seconds))

    for candidate in candidates:
        draft, rest = None, candidate.kernel_key
        for number in table.splits:
            try:
                add(draft := draft or Draft(candidate.svm), rest, (candidate.number, number))
            except Exception as error:
                fail((candidate.number, number), error)
    for (key, *_), cells in paths.items():
        cells.sort(key=lambda cell: jax.tree.leaves(cell.draft.formulation))
        formulations = [cell.draft.formulation for cell in cells]
        deliver = functools.partial(_deliver, cells[-1], [])
        groups[key].paths.append(Path(cells[0].data.targets.weight, formulations, cells, deliver))
    products = (
        SharedProducts() if len(candidates) * len(table.splits) >= _FEWEST_TO_MULTIPLY else None
    )
    return [
        each._replace(n_alike=n_tables * len(groups), products=products) for each in groups.values()
    ]


def _deliver(last: Cell, waiting: list[_Fit], cell: Cell, solved: Solved) -> list[Fitted]:
    """The fits that are ready. Those of one task wait for the path's last, to be scored with it."""
    trained = solved.finish()
    if is_failure(status := Status(trained.info.status)):
        given = cell.draft.training(solved.training.kernel, cell.data)
        error = ValueError(faults.describe(status, given))
        ready = [Fitted(cell, status, error, solved.seconds)]
    else:
        ready = []
        waiting.append(_Fit(cell, solved, trained))
    if cell is last or solved.training.n_classes or solved.training.kernel.is_factored:
        is_shared = len(waiting) >= _FEWEST_TO_STACK
        for fits in [waiting] if is_shared else [[fit] for fit in waiting]:
            ready += _with_outputs(fits)
        waiting.clear()
    return ready


def _with_outputs(fits: list[_Fit]) -> list[Fitted]:
    """Several fits of a path share the kernel's values at the scored rows."""
    cell, solved, trained = fits[0]
    if is_stacked := len(fits) > 1:
        trained = jax.tree.map(lambda *x: np.stack(x), *(fit.trained for fit in fits))
    predictor, svm = solved.predictor(trained), cell.draft.stand_in(cell.data)

    def outputs(rows: Rows) -> list[Outputs]:
        values = (predictor.values_for_labels if cell.needs_only_labels else predictor.values)(rows)
        lines = values.T if is_stacked else [values]
        return [Outputs.of(svm, line, cell.needs_only_labels) for line in lines]

    queries = solved.training.rows.take(cell.scored)
    found = predictor.in_parts(outputs, queries, cell.draft.solver.megabytes)
    return [
        Fitted(fit.cell, Status(fit.trained.info.status), own, fit.solved.seconds)
        for fit, own in zip(fits, found, strict=True)
    ]


def _contents(tree: Any) -> Any:
    """A key that is equal for equal pytrees."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in leaves)
