"""A progress bar that stays out of sight, and costs nothing, while work is short."""

import sys
import time
import warnings
from typing import Any, Self

from jaxsvm._fit.pipeline import Progress

_DELAY = 2.0  # seconds


class ProgressBar:
    """A context manager. It shows after two seconds in a terminal or notebook; or, if `verbose`,
    at once and anywhere."""

    def __init__(
        self, title: str, total: int | None = None, unit: str = "fit", verbose: bool | int = False
    ) -> None:
        self._settings = {"desc": title, "total": total, "unit": unit, "leave": bool(verbose)}
        self._verbose, self._start = verbose, time.monotonic()
        self._bar: Any = None
        self._steps = 0  # of the fit that came before its folds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def is_due(self) -> bool:
        if self._verbose:
            return True
        is_late = time.monotonic() - self._start >= _DELAY
        is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        return is_late and (is_notebook or bool(sys.stderr and sys.stderr.isatty()))

    def show(self, done: int, note: str = "") -> None:
        """Report how many units are done in all."""
        if not self.is_due:
            return
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # of a notebook without widgets
                from tqdm.auto import tqdm
            self._bar = tqdm(initial=done, postfix=note, **self._settings)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def show_folds(self, progress: Progress) -> None:
        note = f"{progress.n_done} of {progress.n_tasks} fits for probabilities done"
        self.show(self._steps + progress.steps, note)

    def show_solver(self, progress: Progress) -> None:
        self._steps = progress.steps
        if progress.n_tasks > 1:
            self.show(progress.steps, f"{progress.n_done} of {progress.n_tasks} pairs done")
        elif not progress.n_done:
            self.show(progress.steps, f"gap {progress.gap:.2g}")
