"""Collect a grid search's scores and faults, and lay them out as `cv_results_`."""

import collections
import itertools
import warnings
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning

from jaxsvm._qp.status import Status

_MOST_CAUSES = 5  # that a warning lists

Place = tuple[int, int]  # a candidate's number and a split's


class Ledger:
    """One cell for each candidate and split."""

    def __init__(self, candidates: list[dict[str, Any]], n_splits: int, error_score: Any) -> None:
        self.candidates, self.error_score = candidates, error_score
        shape = len(candidates), n_splits
        self.seconds = {"fit": np.zeros(shape), "score": np.zeros(shape)}
        self.scores: dict[tuple[str, str], np.ndarray] = {}  # by "test" or "train", and metric
        self.errors: dict[Place, str] = {}
        self.unconverged: dict[Place, Status] = {}

    def fail(self, cell: Place, error: Exception) -> None:
        if self.error_score == "raise":
            error.add_note(f"It came from candidate {self.candidates[cell[0]]}, split {cell[1]}.")
            raise error
        self.errors[cell] = f"{type(error).__name__}: {error}"

    def record(self, cell: Place, part: str, scores: dict[str, Any]) -> None:
        """Enter each metric's score or error. A fit that no metric can test has failed."""
        errors = [value for value in scores.values() if isinstance(value, Exception)]
        if errors and (self.error_score == "raise" or (part, len(errors)) == ("test", len(scores))):
            self.fail(cell, errors[0])
        for metric, value in scores.items():
            if (part, metric) not in self.scores:
                filler = np.nan if self.error_score == "raise" else self.error_score
                self.scores[part, metric] = np.full(self.seconds["fit"].shape, filler, float)
            if not isinstance(value, Exception):
                self.scores[part, metric][cell] = value
            elif cell not in self.errors:
                message = f"Scoring failed, so {part}_{metric} is {self.error_score}: {value}"
                warnings.warn(message, stacklevel=5)

    def entries(self, candidates: list[int]) -> list[dict[str, Any]]:
        """All that is known of these candidates, in plain values that `enter` takes."""
        return [
            {
                "cell": cell,
                "seconds": {name: seconds[cell] for name, seconds in self.seconds.items()},
                "scores": [(*key, scores[cell]) for key, scores in self.scores.items()],
                "error": self.errors.get(cell),
                "status": self.unconverged.get(cell),
            }
            for cell in itertools.product(candidates, range(self.seconds["fit"].shape[1]))
        ]

    def enter(self, entry: dict[str, Any]) -> None:
        cell = entry["cell"][0], entry["cell"][1]
        for name, seconds in entry["seconds"].items():
            self.seconds[name][cell] = seconds
        for part, metric, value in entry["scores"]:
            self.record(cell, part, {metric: value})
        if entry["error"]:
            self.errors[cell] = entry["error"]
        if entry["status"]:
            self.unconverged[cell] = Status(entry["status"])

    def results(self) -> dict[str, Any]:
        """The table. Candidates with a fault in any split share the last rank."""
        status, message = verdicts(len(self.candidates), self.errors, self.unconverged)
        require_a_sound_candidate(status, message)
        warn_of(status == "failed", message, "failed", FitFailedWarning)
        warn_of_unconverged(status, message)

        table: dict[str, Any] = {}
        for name, seconds in self.seconds.items():
            table |= {f"mean_{name}_time": seconds.mean(1), f"std_{name}_time": seconds.std(1)}
        table |= _parameter_columns(self.candidates) | {"params": self.candidates}
        for (part, metric), scores in self.scores.items():
            name, mean = f"{part}_{metric}", scores.mean(axis=1)
            table |= {f"split{i}_{name}": column for i, column in enumerate(scores.T)}
            table |= {f"mean_{name}": mean, f"std_{name}": scores.std(axis=1)}
            if part == "test":
                table[f"rank_{name}"] = ranks(mean, status == "converged")
            if not np.isfinite(mean[status != "failed"]).all():
                warnings.warn(f"Some of the {name} values are not finite.", stacklevel=4)
        return table | {"status": status, "message": message}


def verdicts(
    n_candidates: int, errors: dict[Place, str], unconverged: dict[Place, Status]
) -> tuple[np.ndarray, np.ndarray]:
    """The `status` and `message` columns: a candidate's first error, or else its first warning."""
    status, message = np.full(n_candidates, "converged", object), np.full(n_candidates, "", object)
    for (candidate, _), ending in sorted(unconverged.items(), reverse=True):
        status[candidate], message[candidate] = ending.name.lower(), ending.message
    for (candidate, _), error in sorted(errors.items(), reverse=True):
        status[candidate], message[candidate] = "failed", error
    return status, message


def require_a_sound_candidate(status: np.ndarray, message: np.ndarray) -> None:
    if "converged" not in status:
        raise ValueError(
            f"All the {len(status)} candidates failed or did not converge:{_causes(message)}"
        )


def warn_of_unconverged(status: np.ndarray, message: np.ndarray) -> None:
    chosen = (status != "failed") & (status != "converged")
    warn_of(chosen, message, "did not converge", ConvergenceWarning)


def warn_of(chosen: np.ndarray, message: np.ndarray, verb: str, category: type[Warning]) -> None:
    if chosen.any():
        warnings.warn(
            f"{chosen.sum()} of {len(chosen)} candidates {verb}, and rank last. See 'status' and "
            f"'message' in cv_results_.{_causes(message[chosen])}",
            category,
            stacklevel=5,
        )


def _causes(message: np.ndarray) -> str:
    counts = collections.Counter(message).most_common(_MOST_CAUSES)
    return "".join(f"\n{count} × {cause}" for cause, count in counts)


def ranks(mean: np.ndarray, is_sound: np.ndarray) -> np.ndarray:
    """1 for the best. After the sound scores come sound NaNs, and then all the rest."""
    is_ranked = is_sound & ~np.isnan(mean)
    rank = np.where(is_sound, is_ranked.sum() + 1, is_sound.sum() + 1).astype(np.int32)
    rank[is_ranked] = rankdata(-mean[is_ranked], method="min")
    return rank


def _parameter_columns(candidates: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """A masked array for each parameter, of numbers if all its values are numbers."""
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        values = {i: each[name] for i, each in enumerate(candidates) if name in each}
        is_numeric = all(isinstance(value, int | float | np.number) for value in values.values())
        dtype = np.array(list(values.values())).dtype if is_numeric else object
        column: Any = np.ma.masked_all(len(candidates), dtype)
        columns[f"param_{name}"] = column
        for i, value in values.items():
            column.data[i], column.mask[i] = value, False
    return columns
