"""An exhaustive, cross-validated search whose fits share their work."""

import itertools
import numbers
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn import get_config, model_selection
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import indexable

from jaxsvm._fit.multiclass import check_class_count
from jaxsvm._runtime import pool
from jaxsvm._runtime.pool import Devices
from jaxsvm._sklearn import grid_fallback
from jaxsvm._sklearn.drafts import check_weights
from jaxsvm._sklearn.grid_hosts import GridHosts
from jaxsvm._sklearn.grid_plan import Candidate, make_candidates
from jaxsvm._sklearn.grid_results import Ledger
from jaxsvm._sklearn.grid_run import cross_validate, refit
from jaxsvm._sklearn.grid_scores import PROBABILITIES, Scoring, methods_read
from jaxsvm._sklearn.grid_sharing import can_share, is_plain_search
from jaxsvm._sklearn.grid_tables import Inputs, Split, last_name, last_step
from jaxsvm._sklearn.kernels import count_items
from jaxsvm._sklearn.parameters import HasDevices, check_parameters, wants_probabilities
from jaxsvm._sklearn.progress import ProgressBar
from jaxsvm._sklearn.targets import BaseClassifier

# scikit-learn's search gives `sample_weight` to the scorers from version 1.7 on.
WEIGHS_SCORES = hasattr(model_selection.GridSearchCV, "_check_scorers_accept_sample_weight")


class GridSearchCV(model_selection.GridSearchCV, HasDevices):
    """Cross-validate every candidate of a grid, and refit the best.

    It gives scikit-learn's scores for any estimator. For this package's, alone or at the end of a
    `Pipeline`, all folds and values of C share a kernel's Gram matrix, and each fit starts from its
    neighbour. Where that could change a
    score, scikit-learn's own search runs instead.

    >>> from sklearn.datasets import load_iris
    >>> from jaxsvm import SVC
    >>> search = GridSearchCV(SVC(), {"C": [0.01, 10]}).fit(*load_iris(return_X_y=True))
    >>> search.best_params_
    {'C': 10}

    Parameters
    ----------
    estimator : estimator
        Where fits share work, its `cache_size` is the budget of the whole search, on each device.
    param_grid : dict or list of dicts
        Lists of values by parameter name. Kernels may be names or objects, of any mix of families.
    scoring : str, callable, list or dict, default=None
        One metric or several, as in scikit-learn. None is the estimator's `score`.
    n_jobs : int, default=None
        The most threads to use. None and -1 are one for each core. Where scikit-learn's own
        search runs, it has scikit-learn's meaning: processes, and none by default.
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

    pre_dispatch = "2*n_jobs"  # scikit-learn's `fit` reads it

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
        steps take parameters as `step__name`. Metadata routing, if enabled, replaces these routes.
        """
        self._check_arguments()
        self._check_classifiers(y)
        metadata = {"groups": groups, "sample_weight": sample_weight}
        metadata = params | {name: value for name, value in metadata.items() if value is not None}
        if type(self) is not GridSearchCV or not is_plain_search(self):
            return self._fit_separately(X, y, self.cv, metadata)
        grid = list(model_selection.ParameterGrid(self.param_grid))
        candidates, errors = make_candidates(self.estimator, grid)
        X, y, groups = indexable(X, y, groups)
        inputs, splits = Inputs(X, y, None, params), self._split(X, y, groups)
        if not can_share([candidate.model for candidate in candidates.values()], inputs, splits):
            # A second call of the splitter could give other splits, or none.
            return self._fit_separately(X, y, splits, metadata)
        if sample_weight is not None:
            inputs = inputs._replace(weight=check_weights(sample_weight, count_items(X)))
        ledger = Ledger(grid, len(splits), self.error_score)
        for place in itertools.product(errors, range(len(splits))):
            ledger.fail(place, errors[place[0]])
        return self._fit_together(candidates, inputs, splits, ledger)

    def _fit_together(
        self, candidates: dict[int, Candidate], inputs: Inputs, splits: list[Split], ledger: Ledger
    ) -> Self:
        scoring = Scoring(self.estimator, self.scoring, WEIGHS_SCORES and inputs.weight is not None)
        metric = self._deciding_metric(list(scoring.scorers)) if scoring.has_names else "score"
        hosts = GridHosts(self.devices or next(iter(candidates.values())).svm.devices)
        share = hosts.candidates_of(list(candidates.values()))
        devices, done = hosts.local_devices, itertools.count(1)
        n_threads = max(pool.count_threads(self.n_jobs), len(devices))
        with ProgressBar("GridSearchCV", len(share) * len(splits), "fit", self.verbose) as bar:
            settings = scoring, self.return_train_score, n_threads, devices
            cross_validate(share, inputs, splits, ledger, lambda: bar.show(next(done)), *settings)
        hosts.exchange(ledger, share, splits)
        fitted: dict[str, Any] = {
            "cv_results_": ledger.results(),
            "multimetric_": scoring.has_names,
            "n_splits_": len(splits),
            "scorer_": scoring.scorers if scoring.has_names else scoring.scorer,
        }
        fitted |= self._choose(fitted["cv_results_"], metric)
        if self.refit:
            started = time.perf_counter()
            best = fitted["best_estimator_"] = refit(
                candidates[fitted["best_index_"]], inputs, devices
            )
            fitted["refit_time_"] = time.perf_counter() - started
            if hasattr(best, "feature_names_in_"):
                fitted["feature_names_in_"] = best.feature_names_in_
        self.__dict__ = self._unfitted() | fitted
        return self

    def _fit_separately(self, X: Any, y: Any, cv: Any, metadata: dict[str, Any]) -> Self:
        """scikit-learn's search, on this very object since the user's callbacks receive it."""
        before = self.__dict__
        self.__dict__ = self._unfitted() | {"cv": cv}
        try:
            super().fit(X, y, **metadata)
            if self.refit:
                _check_choice(self.cv_results_["status"], self.best_index_)
        except BaseException:
            self.__dict__ = before
            raise
        self.cv = before["cv"]
        return self

    def _run_search(self, evaluate: Callable[..., object], *, callback_ctx: object = None) -> None:
        context = {} if callback_ctx is None else {"callback_ctx": callback_ctx}
        with grid_fallback.watching(evaluate) as watched:
            super()._run_search(watched, **context)

    def _get_routed_params_for_fit(self, params: dict[str, Any]) -> Any:
        """Send `sample_weight` to a pipeline's last step, where scikit-learn would refuse it."""
        routed = super()._get_routed_params_for_fit(params)
        fit, is_routing = routed.estimator.fit, get_config()["enable_metadata_routing"]
        # Another kind of pipeline may reorder the rows.
        if type(self.estimator) is Pipeline and "sample_weight" in fit and not is_routing:
            fit.setdefault(last_name(self.estimator, "sample_weight"), fit.pop("sample_weight"))
        return routed

    def _format_results(self, candidates: Any, n_splits: int, out: Any, *more: Any) -> Any:
        results = super()._format_results(candidates, n_splits, out, *more)
        grid_fallback.judge(results, [fit["fit_error"] for fit in out], n_splits)
        return results

    def _unfitted(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("_")}

    def _check_arguments(self) -> None:
        check_parameters(self)
        if not (self.error_score == "raise" or isinstance(self.error_score, numbers.Real)):
            raise ValueError(f"error_score must be a number or 'raise'; got {self.error_score!r}.")
        if not (isinstance(self.refit, bool | np.bool_ | str) or callable(self.refit)):
            raise ValueError(f"refit must be a bool, a metric or a callable; got {self.refit!r}.")

    def _check_classifiers(self, y: Any) -> None:
        """Refuse at once what every candidate would, after its fit or before."""
        model, grid = self.estimator, model_selection.ParameterGrid(self.param_grid)
        name = model.steps[-1][0] if isinstance(model, Pipeline) else None
        svms = [params.get(name, last_step(model)) for params in grid]
        if y is not None and all(isinstance(svm, BaseClassifier) for svm in svms):
            check_class_count(len(set(np.ravel(y).tolist())))
        if not any(each <= PROBABILITIES for each in methods_read(self.scoring)):
            return
        lacking = []
        for params in grid:
            try:
                candidate = clone(model).set_params(**clone(params, safe=False))
            except Exception:  # it fails again in its turn, and is reported there
                continue
            if hasattr(candidate, "predict_proba"):
                return
            parts = candidate, *candidate.get_params().values()
            lacking += [part for part in parts if isinstance(part, BaseClassifier)]
        if svm := next((svm for svm in lacking if not wants_probabilities(svm)), None):
            raise ValueError(
                f"scoring={self.scoring!r} needs probabilities. Give the {type(svm).__name__} "
                "probability=True."
            )

    def _split(self, X: Any, y: Any, groups: Any) -> list[Split]:
        splitter = model_selection.check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        rows = np.arange(count_items(X))  # indexing it turns masks into row numbers
        splits = [Split(rows[train], rows[test]) for train, test in splitter.split(X, y, groups)]
        if not splits:
            raise ValueError(
                "cv must give at least one split. If it is a generator, it may be used up: pass a "
                "list."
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

    def _choose(self, results: dict[str, Any], metric: str | None) -> dict[str, Any]:
        """The `best_*` attributes that need no refit."""
        if callable(self.refit):
            index, best = self.refit(results), {}
            if not (
                isinstance(index, numbers.Integral) and 0 <= int(index) < len(results["params"])
            ):
                raise ValueError(f"refit must return the index of a candidate; got {index!r}.")
            _check_choice(results["status"], index)
        elif metric is None:
            return {}
        else:
            index = results[f"rank_test_{metric}"].argmin()
            best = {"best_score_": results[f"mean_test_{metric}"][index]}
        return best | {"best_index_": index, "best_params_": results["params"][index]}


def _check_choice(status: np.ndarray, index: Any) -> None:
    if status[index] != "converged" and "converged" in status:
        raise ValueError(
            f"refit chose candidate {index}, whose status is {status[index]!r}. Choose one whose "
            "'status' in cv_results_ is 'converged'."
        )
