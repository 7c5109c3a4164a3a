"""Run a grid search's fits, score each as it ends, and refit the best."""

import operator
import time
from collections.abc import Callable
from typing import Any

import jax
from sklearn.base import clone

from jaxsvm._fit.pipeline import Failure, solve_groups
from jaxsvm._qp.status import Status
from jaxsvm._runtime import pool
from jaxsvm._sklearn.drafts import KnownValues
from jaxsvm._sklearn.grid_plan import Candidate, Fitted, plan
from jaxsvm._sklearn.grid_results import Ledger, Place
from jaxsvm._sklearn.grid_scores import Scoring
from jaxsvm._sklearn.grid_tables import Inputs, Split, last_name, last_step, take


def cross_validate(
    candidates: list[Candidate],
    inputs: Inputs,
    splits: list[Split],
    ledger: Ledger,
    advance: Callable[[], None],
    scoring: Scoring,
    with_train: bool,
    n_threads: int,
    devices: pool.Devices,
) -> None:
    """Fill the ledger, calling `advance` after every fit. Users' code runs on this thread alone."""

    def fail(place: Place, error: Exception) -> None:
        ledger.fail(place, error)
        advance()

    def score(fitted: Fitted) -> None:
        cell, status, outputs, seconds = fitted
        if isinstance(outputs, Exception):
            return fail(cell.place, outputs)
        ledger.seconds["fit"][cell.place] = seconds + cell.seconds
        if status != Status.CONVERGED:
            ledger.unconverged[cell.place] = status
        train, test = splits[cell.place[1]]
        parts = [("test", test, slice(len(test))), ("train", train, slice(len(test), None))]
        for part, rows, own in parts[: 1 + with_train]:
            started, svm = time.perf_counter(), cell.draft.stand_in(cell.data)
            known = KnownValues(svm, jax.tree.map(operator.itemgetter(own), outputs))
            ledger.record(
                cell.place, part, scoring(known, take(inputs.y, rows), take(inputs.weight, rows))
            )
            if part == "test":
                ledger.seconds["score"][cell.place] = time.perf_counter() - started
        return advance()

    groups = plan(candidates, inputs, splits, with_train, scoring.needs_only_labels, fail)
    for result in solve_groups(groups, n_threads, devices):
        if not isinstance(result, Failure):
            for fitted in result:
                score(fitted)
            continue
        for cell in result.path.tags:
            fail(cell.place, result.error)


def refit(candidate: Candidate, inputs: Inputs, devices: pool.Devices) -> Any:
    """The candidate fitted to every row, on the first of the devices."""
    model = clone(candidate.model)
    params, weight = inputs.fit_params(model, None)
    if weight is not None:
        params[last_name(model, "sample_weight")] = weight
    svm, own_devices = last_step(model), last_step(model).devices
    svm.devices = devices[:1] if devices else None
    model.fit(inputs.X, inputs.y, **params)
    svm.devices = own_devices
    return model
