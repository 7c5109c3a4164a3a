"""An exhaustive, cross-validated search whose fits share their work."""

import itertools
import numbers
import time
from typing import Any, Self

import joblib
import numpy as np
from sklearn import model_selection
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import indexable

from jaxsvm._estimators.base import BaseSVM, _check_weights
from jaxsvm._estimators.kernels import count_items
from jaxsvm._estimators.layout import Devices
from jaxsvm._estimators.parameters import HasDevices, check_parameters
from jaxsvm._estimators.progress import ProgressBar
from jaxsvm._search.grid_hosts import Hosts
from jaxsvm._search.grid_plan import make_candidates
from jaxsvm._search.grid_results import Ledger
from jaxsvm._search.grid_run import Run
from jaxsvm._search.grid_scores import Scoring
from jaxsvm._search.grid_tables import Inputs, Split
from jaxsvm._selection.pool import Pool


class GridSearchCV(model_selection.GridSearchCV, HasDevices):
    """Cross-validate every candidate of a grid, and refit the best.

    It is scikit-learn's search, for this package's estimators alone or at the end of a `Pipeline`.
    All folds and values of C share a kernel's Gram matrix, each fit starts from its neighbour, and
    held-out scores come from the solver's own state.

    >>> from sklearn.datasets import load_iris
    >>> from jaxsvm import SVC
    >>> search = GridSearchCV(SVC(), {"C": [0.01, 10]}).fit(*load_iris(return_X_y=True))
    >>> search.best_params_
    {'C': 10}

    Parameters
    ----------
    estimator : estimator or Pipeline
        Its `cache_size` is the memory budget of the whole search, on each device.
    param_grid : dict or list of dicts
        Lists of values by parameter name. Kernels may be names or objects, of any mix of families.
    scoring : str, callable, list or dict, default=None
        One metric or several, as in scikit-learn. None is the estimator's `score`.
    n_jobs : int, default=None
        The most threads to use. None and -1 are one for each core.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate to all the rows. With several metrics, the name of the one
        that decides. A callable takes `cv_results_` and returns the best index.
    cv : int, splitter or iterable of (train, test), default=None
        None is five folds, stratified for a classifier.
    verbose : bool, default=False
        Show the progress bar at once, and also outside a terminal.
    error_score : float or "raise", default=nan
        The score of a fit that failed. Its candidate ranks last whatever this is.
    return_train_score : bool, default=False
        Score the training rows too.
    devices : list of JAX devices, default=None
        Spread the candidates over these. None is the estimator's, or JAX's default device.

    Attributes
    ----------
    cv_results_ : dict of arrays
        scikit-learn's columns, and each candidate's `status` ("converged", "max_iter",
        "precision_limit" or "failed") and `message`. Only a converged candidate can rank first.
    best_index_, best_params_, best_score_, best_estimator_, refit_time_
        The winner, its mean test score, and its fit to all the rows.
    scorer_, multimetric_, n_splits_, classes_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: bool | int = False,
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        devices: Devices = None,
    ) -> None:
        self.__dict__.update({name: v for name, v in locals().items() if name != "self"})

    def fit(
        self, X: Any, y: Any = None, *, groups: Any = None, sample_weight: Any = None, **params: Any
    ) -> Self:
        """Run the search. One that fails or is interrupted leaves this object as it was.

        `groups` goes to the splitter, and `sample_weight` to the SVM and the scorers. A pipeline's
        steps take parameters as `step__name`.
        """
        self._check_arguments(params)
        grid = list(model_selection.ParameterGrid(self.param_grid))
        X, y, groups = indexable(X, y, groups)
        weight = None if sample_weight is None else _check_weights(sample_weight, count_items(X))
        inputs = Inputs(X, y, weight, params)
        splits = self._split(X, y, groups)
        scoring = Scoring(self.estimator, self.scoring, sample_weight is not None)
        if scoring.has_names:
            self._deciding_metric(list(scoring.scorers))

        ledger = Ledger(grid, len(splits), self.error_score)
        candidates = make_candidates(self.estimator, grid, len(splits), ledger.fail)
        svms = [each.svm for each in candidates.values() if isinstance(each.svm, BaseSVM)]
        if not svms:
            raise ValueError(
                "No candidate is a jaxsvm estimator, or a Pipeline that ends in one. Check that "
                "param_grid is not empty, and use scikit-learn's GridSearchCV for other estimators."
            )
        hosts = Hosts(self.devices or svms[0].devices)
        share = hosts.share_of(list(candidates.values()))
        n_cores = joblib.effective_n_jobs(-1 if self.n_jobs is None else self.n_jobs)
        with Pool(hosts.local_devices, n_cores) as pool:
            run, done = (
                Run(inputs, splits, scoring, self.return_train_score, pool),
                itertools.count(1),
            )
            with ProgressBar("GridSearchCV", len(share) * len(splits), "fit", self.verbose) as bar:
                run.evaluate(share, ledger, lambda: bar.show(next(done)))
            hosts.exchange(ledger, share, splits)
            fitted: dict[str, Any] = {
                "cv_results_": ledger.results(),
                "multimetric_": ledger.is_multimetric,
                "n_splits_": len(splits),
                "scorer_": scoring.scorers if scoring.has_names else scoring.scorer,
            }
            fitted |= self._choose(fitted["cv_results_"], ledger)
            if self.refit:
                started = time.perf_counter()
                best = fitted["best_estimator_"] = run.refit(candidates[fitted["best_index_"]])
                fitted["refit_time_"] = time.perf_counter() - started
                if hasattr(best, "feature_names_in_"):
                    fitted["feature_names_in_"] = best.feature_names_in_
        self.__dict__ = {k: v for k, v in vars(self).items() if not k.endswith("_")} | fitted
        return self

    def _check_arguments(self, params: dict[str, Any]) -> None:
        check_parameters(self)
        if not (self.error_score == "raise" or isinstance(self.error_score, numbers.Real)):
            raise ValueError(f"error_score must be a number or 'raise'; got {self.error_score!r}.")
        if not (isinstance(self.refit, bool | np.bool_ | str) or callable(self.refit)):
            raise ValueError(f"refit must be a bool, a metric or a callable; got {self.refit!r}.")
        steps = self.estimator.named_steps if isinstance(self.estimator, Pipeline) else {}
        for name in params:
            if name.partition("__")[0] not in steps:
                raise TypeError(
                    f"fit got the unknown parameter {name!r}. It takes groups, sample_weight, and "
                    "step__name for the steps of a Pipeline."
                )

    def _split(self, X: Any, y: Any, groups: Any) -> list[Split]:
        splitter = model_selection.check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        rows = np.arange(count_items(X))  # indexing it turns masks into row numbers
        splits = [Split(rows[train], rows[test]) for train, test in splitter.split(X, y, groups)]
        if not splits or not all(len(part) for split in splits for part in split):
            raise ValueError(
                "cv must give at least one split, each with training rows and test rows. If it is "
                "a generator, it may be used up: pass a list."
            )
        return splits

    def _deciding_metric(self, metrics: list[str]) -> str | None:
        """Which of several metrics picks the winner, if any does."""
        if not self.refit or callable(self.refit):
            return None
        if self.refit not in metrics:
            raise ValueError(
                f"With several metrics, refit must be one of {metrics}, a callable or False; got "
                f"{self.refit!r}."
            )
        return self.refit

    def _choose(self, results: dict[str, Any], ledger: Ledger) -> dict[str, Any]:
        """The `best_*` attributes that need no refit."""
        metrics = [metric for part, metric in ledger.scores if part == "test"]
        metric = self._deciding_metric(metrics) if ledger.is_multimetric else "score"
        if callable(self.refit):
            index, best = self.refit(results), {}
            if not (
                isinstance(index, numbers.Integral) and 0 <= int(index) < len(results["params"])
            ):
                raise ValueError(f"refit must return the index of a candidate; got {index!r}.")
            if (status := results["status"][index]) != "converged":
                raise ValueError(
                    f"refit chose candidate {index}, whose status is {status!r}. Choose one "
                    "whose 'status' in cv_results_ is 'converged'."
                )
        elif metric is None:
            return {}
        else:
            index = results[f"rank_test_{metric}"].argmin()
            best = {"best_score_": results[f"mean_test_{metric}"][index]}
        return best | {"best_index_": index, "best_params_": results["params"][index]}
