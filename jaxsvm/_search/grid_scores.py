"""Score a grid search's fits, from the solver's own decision values where a scorer allows it."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import check_scoring, get_scorer
from sklearn.utils import Tags, get_tags

from jaxsvm._estimators.base import BaseSVM

Scores = float | dict[str, float]
_R2 = get_scorer("r2")
_METRIC_SCORER = type(_R2)  # these call only `predict` or `decision_function`


class KnownValues:
    """Stands in for a fitted SVM on rows whose decision values are known."""

    def __init__(self, svm: BaseSVM, attributes: dict[str, Any], values: np.ndarray) -> None:
        self.svm, self._values = svm._shallow_copy(), values
        self.svm.__dict__.update(attributes)
        self.classes_ = attributes.get("classes_")

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.svm)

    def predict(self, X: Any = None) -> np.ndarray:
        return self.svm._predictions(self._values)

    def decision_function(self, X: Any = None) -> np.ndarray:
        return self.svm._decisions(self._values)


class Scoring:
    """The `scoring` parameter: None, a name or a callable, or several of them."""

    def __init__(self, estimator: Any, scoring: Any, is_weighted: bool) -> None:
        self.scorer = check_scoring(estimator, scoring)  # this also checks a list or a dict
        self.has_names = isinstance(scoring, list | tuple | set | dict)
        self._given = scoring if isinstance(scoring, dict) else {"score": scoring}
        if self.has_names and not isinstance(scoring, dict):
            self._given = {name: name for name in scoring}
        self.scorers = {name: check_scoring(estimator, each) for name, each in self._given.items()}
        self._weighted = {
            name
            for name, scorer in self.scorers.items()
            if is_weighted and (self._given[name] is None or _takes_weights(scorer))
        }
        for name in self.scorers.keys() - self._weighted if is_weighted else ():
            warnings.warn(
                f"The scorer {self.scorers[name]!r} takes no sample_weight, so its scores are not "
                "weighted.",
                stacklevel=3,
            )

    def __call__(
        self,
        make_model: Callable[[], Any],
        make_X: Callable[[], Any],
        y: Any,
        weight: Any,
        known: KnownValues | None,
    ) -> Scores:
        """The model and its rows are made only for scorers that `known` cannot serve."""
        make_model, make_X = functools.cache(make_model), functools.cache(make_X)
        scores = {}
        for name, scorer in self.scorers.items():
            given, weights = self._given[name], {"sample_weight": weight}
            weights = weights if name in self._weighted else {}
            method = getattr(type(known.svm), "score", None) if known and given is None else None
            if (
                known
                and known.classes_ is not None
                and (given == "accuracy" or method is ClassifierMixin.score)
            ):
                # scikit-learn's checks of the labels would take as long as a small fit.
                scores[name] = np.average(known.predict() == np.ravel(y), weights=weight)
            elif known and (method is RegressorMixin.score or type(scorer) is _METRIC_SCORER):
                scores[name] = (scorer if given else _R2)(known, None, y, **weights)
            else:
                scores[name] = scorer(make_model(), make_X(), y, **weights)
        result = scores if self.has_names else scores["score"]
        if isinstance(result, dict):
            return {name: float(value) for name, value in result.items()}
        return float(result)


def _takes_weights(scorer: Any) -> bool:
    if type(scorer) is _METRIC_SCORER:
        return "sample_weight" in scorer.get_metadata_routing().score.requests
    return "sample_weight" in inspect.signature(scorer).parameters
