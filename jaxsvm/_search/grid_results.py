"""Collect a grid search's scores and faults, and lay them out as `cv_results_`."""

import collections
import itertools
import warnings
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning

from jaxsvm._status import Status

_MOST_CAUSES = 5  # that a warning lists


class Ledger:
    """One cell for each candidate and split."""

    def __init__(self, candidates: list[dict[str, Any]], n_splits: int, error_score: Any) -> None:
        self.candidates, self.error_score = candidates, error_score
        shape = len(candidates), n_splits
        self.seconds = {"fit": np.zeros(shape), "score": np.zeros(shape)}
        self.scores: dict[tuple[str, str], np.ndarray] = {}  # by "test" or "train", and metric
        self.errors: dict[tuple[int, int], str] = {}
        self.unconverged: dict[tuple[int, int], Status] = {}
        self.is_multimetric = False

    def fail(self, cell: tuple[int, int], error: Exception) -> None:
        if self.error_score == "raise":
            error.add_note(f"It came from candidate {self.candidates[cell[0]]}, split {cell[1]}.")
            raise error
        self.errors[cell] = f"{type(error).__name__}: {error}"

    def record(self, cell: tuple[int, int], part: str, scores: float | dict[str, float]) -> None:
        self.is_multimetric = isinstance(scores, dict)
        for metric, value in (scores if isinstance(scores, dict) else {"score": scores}).items():
            if (part, metric) not in self.scores:
                filler = np.nan if self.error_score == "raise" else self.error_score
                self.scores[part, metric] = np.full(self.seconds["fit"].shape, filler, float)
            self.scores[part, metric][cell] = value

    def entries(self, candidates: list[int]) -> list[dict[str, Any]]:
        """All that is known of these candidates, in plain values that `enter` takes."""
        return [
            {
                "cell": cell,
                "seconds": {name: seconds[cell] for name, seconds in self.seconds.items()},
                "scores": [(*key, scores[cell]) for key, scores in self.scores.items()],
                "is_multimetric": self.is_multimetric,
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
            self.record(cell, part, {metric: value} if entry["is_multimetric"] else value)
        if entry["error"]:
            self.errors[cell] = entry["error"]
        if entry["status"]:
            self.unconverged[cell] = Status(entry["status"])

    def results(self) -> dict[str, Any]:
        """The table. Candidates with a fault in any split share the last rank."""
        status = np.full(len(self.candidates), "converged", object)
        message = np.full(len(self.candidates), "", object)
        for (candidate, _), ending in sorted(self.unconverged.items(), reverse=True):
            status[candidate], message[candidate] = ending.name.lower(), ending.message
        for (candidate, _), error in sorted(self.errors.items(), reverse=True):
            status[candidate], message[candidate] = "failed", error
        self._report(status, message)

        table: dict[str, Any] = {}
        for name, seconds in self.seconds.items():
            table |= {f"mean_{name}_time": seconds.mean(1), f"std_{name}_time": seconds.std(1)}
        table |= _parameter_columns(self.candidates) | {"params": self.candidates}
        for (part, metric), scores in self.scores.items():
            name, mean = f"{part}_{metric}", scores.mean(axis=1)
            table |= {f"split{i}_{name}": column for i, column in enumerate(scores.T)}
            table |= {f"mean_{name}": mean, f"std_{name}": scores.std(axis=1)}
            if part == "test":
                table[f"rank_{name}"] = _ranks(mean, status == "converged")
            if not np.isfinite(mean[status != "failed"]).all():
                warnings.warn(f"Some of the {name} values are not finite.", stacklevel=3)
        return table | {"status": status, "message": message}

    def _report(self, status: np.ndarray, message: np.ndarray) -> None:
        def causes(chosen: np.ndarray) -> str:
            counts = collections.Counter(message[chosen]).most_common(_MOST_CAUSES)
            return "".join(f"\n{count} × {cause}" for cause, count in counts)

        is_failed, is_sound = status == "failed", status == "converged"
        if not is_sound.any():
            raise ValueError(
                f"All the {len(status)} candidates failed or did not converge:{causes(~is_sound)}"
            )
        for chosen, verb, category in (
            (is_failed, "failed", FitFailedWarning),
            (~is_failed & ~is_sound, "did not converge", ConvergenceWarning),
        ):
            if chosen.any():
                warnings.warn(
                    f"{chosen.sum()} of {len(status)} candidates {verb}, and rank last. See "
                    f"'status' and 'message' in cv_results_.{causes(chosen)}",
                    category,
                    stacklevel=4,
                )


def _ranks(mean: np.ndarray, is_sound: np.ndarray) -> np.ndarray:
    """1 for the best. After the sound scores come sound NaNs, and then all the rest."""
    is_ranked = is_sound & ~np.isnan(mean)
    ranks = np.where(is_sound, is_ranked.sum() + 1, is_sound.sum() + 1).astype(np.int32)
    ranks[is_ranked] = rankdata(-mean[is_ranked], method="min")
    return ranks


def _parameter_columns(candidates: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """A masked array for each parameter, of numbers if all its values are numbers."""
    columns = {}
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        values = {i: each[name] for i, each in enumerate(candidates) if name in each}
        is_numeric = all(isinstance(value, int | float | np.number) for value in values.values())
        dtype = np.array(list(values.values())).dtype if is_numeric else object
        column = columns[f"param_{name}"] = np.ma.masked_all(len(candidates), dtype)
        for i, value in values.items():
            column.data[i], column.mask[i] = value, False
    return columns
