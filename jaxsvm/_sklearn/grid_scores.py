"""Score a grid search's fits, from the solver's own decision values where a scorer allows it."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, get_scorer, get_scorer_names

from jaxsvm._sklearn.drafts import KnownValues

_R2 = get_scorer("r2")
METRIC_SCORER = type(_R2)  # these see only what a model predicts
PROBABILITIES = {"predict_proba", "predict_log_proba"}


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

    @property
    def needs_only_labels(self) -> bool:
        """Whether, for a classifier, no metric sees more of a decision value than its sign."""
        return all(given in (None, "accuracy") for given in self._given.values())

    def __call__(self, known: KnownValues, y: Any, weight: Any) -> dict[str, float | Exception]:
        """Each metric's score or error."""
        scores: dict[str, float | Exception] = {}
        for name, scorer in self.scorers.items():
            given = self._given[name]
            weights = {"sample_weight": weight} if name in self._weighted else {}
            try:
                if is_classifier(known.svm) and given in (None, "accuracy"):
                    # scikit-learn's checks of the labels would take as long as a small fit.
                    is_right = known.predict() == np.ravel(y)
                    scores[name] = np.average(is_right, weights=weights.get("sample_weight"))
                else:
                    scorer = _R2 if given is None else scorer
                    scores[name] = float(scorer(known, None, y, **weights))
            except Exception as error:
                scores[name] = error
        return scores


def methods_read(scoring: Any) -> list[set[str]]:
    """For each known metric, the methods of which it may call one on a classifier of ours."""
    given = list(scoring.values()) if isinstance(scoring, dict) else scoring
    found = []
    for each in given if isinstance(given, list | tuple | set) else [given]:
        scorer = get_scorer(each) if each in get_scorer_names() else each
        if type(scorer) is METRIC_SCORER:
            methods = np.atleast_1d(scorer._response_method).tolist()  # in order of preference
            found.append(set(methods if methods[0] in PROBABILITIES else methods[:1]))
    return found


def _takes_weights(scorer: Any) -> bool:
    return "sample_weight" in scorer.get_metadata_routing().score.requests
