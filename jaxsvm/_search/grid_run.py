"""Run a grid search's fits, score each as it ends, and refit the best."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from jaxsvm._machines.arguments import failure_message
from jaxsvm._search.grid_plan import Candidate, Cell, Planner
from jaxsvm._search.grid_results import Ledger, Place
from jaxsvm._search.grid_scores import KnownValues, Scoring
from jaxsvm._search.grid_tables import Inputs, Split, take
from jaxsvm._selection.paths import Result
from jaxsvm._selection.pool import Failure, Pool
from jaxsvm._status import Status, is_failure


class Run:
    """One call of the search's `fit`."""

    def __init__(
        self, inputs: Inputs, splits: list[Split], scoring: Scoring, with_train: bool, pool: Pool
    ) -> None:
        self._inputs, self._splits, self._scoring, self._pool = inputs, splits, scoring, pool
        self._with_train = with_train
        self._planner = functools.partial(Planner, inputs, splits, with_train)

    def evaluate(
        self, candidates: list[Candidate], ledger: Ledger, advance: Callable[[], None]
    ) -> None:
        """Fill the ledger, calling `advance` after every fit."""

        def fail(place: Place, error: Exception) -> None:
            ledger.fail(place, error)
            advance()

        for event in self._pool.run(self._planner(fail).batches(candidates, self._splits)):
            try:
                self._score(ledger, event)
            except Exception as error:
                ledger.fail(event.tag.place, error)
            advance()

    def refit(self, candidate: Candidate) -> Any:
        """The candidate fitted to every row, by the programs that the search has compiled."""

        def fail(_: Place, error: Exception) -> None:
            raise error

        batches = self._planner(fail).batches([candidate], [Split(None, np.zeros(0, int))])
        [event] = self._pool.run(batches)
        if (status := _status_of(event)) != Status.CONVERGED:
            warnings.warn(f"In the refit: {status.message}", ConvergenceWarning, stacklevel=4)
        return _model_of(event)

    def _score(self, ledger: Ledger, event: Any) -> None:
        status, cell = _status_of(event), event.tag
        ledger.seconds["fit"][cell.place] = event.seconds + cell.seconds
        if status != Status.CONVERGED:
            ledger.unconverged[cell.place] = status
        split, svm = self._splits[cell.split], cell.candidate.svm
        n_test = len(split.test)
        values = {"test": event.values[:n_test]}
        # A step may transform its own training rows in another way when it is fitted to them.
        if not cell.table.steps:
            values["train"] = event.values[n_test : n_test + len(split.train)]
        make_model = functools.partial(_model_of, event)
        for part in ("test", "train") if self._with_train else ("test",):
            started, rows = time.perf_counter(), getattr(split, part)
            known = KnownValues(svm, cell.fold.attributes, values[part]) if part in values else None
            y, weight = take(self._inputs.y, rows), take(self._inputs.weight, rows)
            make_X = functools.partial(take, self._inputs.X, rows)
            ledger.record(cell.place, part, self._scoring(make_model, make_X, y, weight, known))
            if part == "test":
                ledger.seconds["score"][cell.place] = time.perf_counter() - started


def _status_of(event: Result | Failure) -> Status:
    """How a fit ended. It raises if there is no model."""
    if isinstance(event, Failure):
        raise event.error
    if is_failure(status := Status(event.trained.info.status)):
        training = event.tag.training.replace(weight=event.tag.fold.weight)
        raise ValueError(failure_message(status, training))
    return status


def _model_of(result: Any) -> Any:
    cell: Cell = result.tag
    return cell.table.fitted(cell.candidate.model, cell.fold, cell.kernel, result.trained)
