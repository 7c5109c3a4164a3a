"""Score a grid search's fits, from the solver's own decision values where a scorer allows it."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, get_scorer
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from jaxsvm._estimators.base import BaseSVM

_R2 = get_scorer("r2")
METRIC_SCORER = type(_R2)  # these see only what a model predicts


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

    @available_if(lambda self: hasattr(self.svm, "decision_function"))
    def decision_function(self, X: Any = None) -> np.ndarray:
        return self.svm._decisions(self._values)


class Scoring:
    """The `scoring` parameter: None, a name or a result of `make_scorer`, or several of them."""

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
                stacklevel=4,
            )

    def __call__(
        self,
        make_model: Callable[[], Any],
        make_X: Callable[[], Any],
        y: Any,
        weight: Any,
        known: KnownValues | None,
    ) -> dict[str, float | Exception]:
        """Each metric's score or error. The model and rows are made only if not `known`."""
        scores: dict[str, float | Exception] = {}
        model, X = (known, None) if known else (make_model(), make_X())
        for name, scorer in self.scorers.items():
            given = self._given[name]
            weights = {"sample_weight": weight} if name in self._weighted else {}
            try:
                if known and is_classifier(known.svm) and given in (None, "accuracy"):
                    # scikit-learn's checks of the labels would take as long as a small fit.
                    scores[name] = np.average(known.predict() == np.ravel(y), weights=weight)
                else:
                    scorer = _R2 if known and given is None else scorer
                    scores[name] = float(scorer(model, X, y, **weights))
            except Exception as error:
                scores[name] = error
        return scores


def _takes_weights(scorer: Any) -> bool:
    return "sample_weight" in scorer.get_metadata_routing().score.requests
