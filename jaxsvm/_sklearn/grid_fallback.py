"""Add the `status` and `message` columns to a search that scikit-learn runs."""

import re
import threading
import warnings
from pathlib import Path
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from jaxsvm._qp.status import Status
from jaxsvm._sklearn import grid_results

_ENDINGS = {status.message: status for status in (Status.MAX_ITER, Status.PRECISION_LIMIT)}


class Watcher:
    """A scikit-learn callback that notes the fits in which an SVM, however wrapped, fell short.

    The notes are files, since a fit may run in another process.
    """

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def on_fit_task_begin(self, estimator: Any, context: Any) -> None:
        if context.task_name != "candidate-split-evaluation":
            return
        show, thread = warnings.showwarning, threading.get_ident()

        def note(message: Any, *details: Any) -> None:
            if str(message) in _ENDINGS and threading.get_ident() == thread:
                (self._folder / str(context.task_id)).write_text(_ENDINGS[str(message)].name)
            else:
                show(message, *details)

        # scikit-learn undoes both changes when the fit has been scored.
        warnings.filterwarnings("always", "|".join(map(re.escape, _ENDINGS)), ConvergenceWarning)
        warnings.showwarning = note  # type: ignore[assignment]

    def _ignore(self, estimator: Any, context: Any) -> None:
        pass

    setup = teardown = on_fit_task_end = _ignore

    def judge(self, results: dict[str, Any], tracebacks: list[str | None], n_splits: int) -> None:
        """Add the columns, and rank the candidates with a fault last."""
        errors = {divmod(i, n_splits): _error_in(text) for i, text in enumerate(tracebacks) if text}
        unconverged = {
            divmod(int(path.name), n_splits): Status[path.read_text()]
            for path in self._folder.iterdir()
        }
        status, message = grid_results.verdicts(len(results["params"]), errors, unconverged)
        results.update(status=status, message=message)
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
