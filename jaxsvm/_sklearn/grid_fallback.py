"""Add the `status` and `message` columns to a search that scikit-learn runs."""

import contextlib
import itertools
import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from jaxsvm._qp.status import Status
from jaxsvm._sklearn import grid_results

Parameters = dict[str, Any]

_ENDINGS = {status.message: status for status in (Status.MAX_ITER, Status.PRECISION_LIMIT)}
# A LocalSVM first says how many cells it means.
_ENDING = re.compile(f".*({'|'.join(map(re.escape, _ENDINGS))})$")


class _Watched(Parameters):
    """A candidate that notes the fits in which an SVM, however wrapped, fell short.

    The note is a file, since a fit may run in another process.
    """

    def __init__(self, parameters: Parameters, note: Path) -> None:
        super().__init__(parameters)
        self.note = note

    def __sklearn_clone__(self) -> Parameters:
        """Each fit starts with this, in its own thread. Only scikit-learn 1.9 has callbacks."""
        noter = warnings.showwarning
        if not (isinstance(noter, _Noter) and noter.folder == self.note.parent):
            noter = warnings.showwarning = _Noter(self.note.parent, noter)
        noter.notes[threading.get_ident()] = self.note
        warnings.filterwarnings("always", _ENDING.pattern, ConvergenceWarning)
        return clone(dict(self), safe=False)


class _Noter:
    """Takes the place of `warnings.showwarning` while the folder of a search's notes exists."""

    def __init__(self, folder: Path, show: Callable[..., None]) -> None:
        # A worker process of scikit-learn 1.6 keeps that of an earlier search.
        is_stale = isinstance(show, _Noter) and not show.folder.exists()
        self.show: Callable[..., None] = vars(show)["show"] if is_stale else show
        self.folder: Path = folder
        self.notes: dict[int, Path] = {}  # by thread

    def __call__(self, message: Warning | str, *details: object, **named: object) -> None:
        note = self.notes.get(threading.get_ident())
        if (ending := _ENDING.match(str(message))) and note and self.folder.exists():
            with note.open("a") as file:
                print(_ENDINGS[ending[1]].name, file=file)
        else:
            self.show(message, *details, **named)


@contextlib.contextmanager
def watching(evaluate: Callable[..., object]) -> Iterator[Callable[..., object]]:
    """scikit-learn's `evaluate_candidates`, with candidates that `judge` can read."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        notes = (Path(folder, str(number)) for number in itertools.count())

        def watched(candidates: Iterable[Parameters], *more: object, **named: object) -> object:
            return evaluate(map(_Watched, candidates, notes), *more, **named)

        yield watched


def judge(results: dict[str, Any], tracebacks: list[str | None], n_splits: int) -> None:
    """Add the columns, and rank the candidates with a fault last."""
    errors = {divmod(i, n_splits): _error_in(text) for i, text in enumerate(tracebacks) if text}
    unconverged = {
        (number, 0): Status[min(candidate.note.read_text().split())]
        for number, candidate in enumerate(results["params"])
        if isinstance(candidate, _Watched) and candidate.note.exists()
    }
    status, message = grid_results.verdicts(len(results["params"]), errors, unconverged)
    results.update(params=list(map(dict, results["params"])), status=status, message=message)
    if unconverged:
        grid_results.require_a_sound_candidate(status, message)
        grid_results.warn_of_unconverged(status, message)
    for name in results if "converged" in status else ():
        if name.startswith("rank_"):
            mean = results[name.replace("rank_", "mean_", 1)]
            results[name] = grid_results.ranks(mean, status == "converged")


def _error_in(traceback: str) -> str:
    """What follows the last frame."""
    return re.split(r'^  File ".*\n(?: .*\n)*', traceback, flags=re.MULTILINE)[-1].strip()
