"""Run a grid search's fits, score each as it ends, and refit the best."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import _safe_indexing, get_tags

from jaxsvm._estimators.base import BaseSVM
from jaxsvm._machines.arguments import failure_message
from jaxsvm._search.grid_plan import Candidate, Cell, Place, Planner
from jaxsvm._search.grid_results import Ledger
from jaxsvm._search.grid_scores import KnownValues, Scoring
from jaxsvm._search.grid_tables import Inputs, Split, last_name, last_step, take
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

        def attempt(place: Place, step: Callable[..., None], *args: Any) -> None:
            try:
                step(ledger, *args)
            except Exception as error:
                ledger.fail(place, error)
            advance()

        planner = self._planner(fail)
        for event in self._pool.run(planner.batches(candidates, self._splits)):
            attempt(event.tag.place, self._score_shared, event)
        for candidate, number in planner.alone:
            attempt((candidate.number, number), self._fit_and_score_alone, candidate, number)

    def refit(self, candidate: Candidate) -> Any:
        """The candidate fitted to every row, by the programs that the search has compiled."""

        def fail(_: Place, error: Exception) -> None:
            raise error

        batches = self._planner(fail).batches([candidate], [Split(None, np.zeros(0, int))])
        for event in list(self._pool.run(batches)):
            if (status := _status_of(event)) != Status.CONVERGED:
                warnings.warn(f"In the refit: {status.message}", ConvergenceWarning, stacklevel=3)
            return _model_of(event)
        return self._fit_alone(candidate, None)

    def _score_shared(self, ledger: Ledger, event: Any) -> None:
        status, cell = _status_of(event), event.tag
        ledger.seconds["fit"][cell.place] = event.seconds + cell.seconds
        split, svm = self._splits[cell.split], cell.candidate.svm
        n_test, n_train = len(split.test), len(split.train)
        values = {"test": event.values[:n_test]}
        # A step may transform its own training rows in another way when it is fitted to them.
        if self._with_train and not cell.table.steps:
            values["train"] = event.values[n_test : n_test + n_train]
        known = {part: KnownValues(svm, cell.fold.attributes, values[part]) for part in values}
        make_model = functools.cache(lambda: _model_of(event))
        self._score(ledger, cell.place, status, make_model, known, None)

    def _fit_and_score_alone(self, ledger: Ledger, candidate: Candidate, number: int) -> None:
        place, train, started = (
            (candidate.number, number),
            self._splits[number].train,
            time.perf_counter(),
        )
        with warnings.catch_warnings():
            if is_ours := isinstance(candidate.svm, BaseSVM):  # the search reports it once
                warnings.simplefilter("ignore", ConvergenceWarning)
            model = self._fit_alone(candidate, train)
        ledger.seconds["fit"][place] = time.perf_counter() - started
        status = Status.MAX_ITER if is_ours and last_step(model).fit_status_ else Status.CONVERGED
        self._score(ledger, place, status, lambda: model, {}, _columns(model, train))

    def _fit_alone(self, candidate: Candidate, rows: np.ndarray | None) -> Any:
        model = clone(candidate.model)
        params, weight = self._inputs.fit_params(model, rows)
        if weight is not None:
            params[last_name(model, "sample_weight")] = weight
        return model.fit(self._X(rows, _columns(model, rows)), take(self._inputs.y, rows), **params)

    def _X(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Any:
        X = take(self._inputs.X, rows)
        return X if columns is None else _safe_indexing(X, columns, axis=1)

    def _score(
        self,
        ledger: Ledger,
        place: Place,
        status: Status,
        make_model: Callable[[], Any],
        known: dict[str, KnownValues],
        columns: np.ndarray | None,
    ) -> None:
        if status != Status.CONVERGED:
            ledger.unconverged[place] = status
        for part in ("test", "train") if self._with_train else ("test",):
            started, rows = time.perf_counter(), getattr(self._splits[place[1]], part)
            y, weight = take(self._inputs.y, rows), take(self._inputs.weight, rows)
            make_X = functools.partial(self._X, rows, columns)
            ledger.record(
                place, part, self._scoring(make_model, make_X, y, weight, known.get(part))
            )
            if part == "test":
                ledger.seconds["score"][place] = time.perf_counter() - started


def _columns(model: Any, train: np.ndarray | None) -> np.ndarray | None:
    """The columns of X that a model fitted to these rows takes, if not all."""
    return train if get_tags(model).input_tags.pairwise else None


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
