"""What classifiers, and what regressors, make of targets and of decision values."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from jaxsvm._fit.multiclass import check_class_count
from jaxsvm._sklearn import decisions
from jaxsvm._sklearn.base import BaseSVM
from jaxsvm._sklearn.drafts import Targets
from jaxsvm._sklearn.parameters import wants_probabilities
from jaxsvm._sklearn.probabilities import class_probabilities


def _has_probabilities(svm: BaseSVM) -> bool:
    if not wants_probabilities(svm):
        raise AttributeError(f"predict_proba needs {type(svm).__name__}(probability=True).")
    return True


class BaseClassifier(ClassifierMixin, BaseSVM):
    """One model for two classes, and one for each pair of more."""

    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    probability: bool

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "probability" not in state:  # as version 0.1.0 pickled it
            state["probability"] = False
            if "dual_coef_" in state:
                state["probA_"], state["probB_"] = np.empty((2, 0))
        super().__setstate__(state)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class: the one that wins the most pairs."""
        return self._evaluate(X, self._predictions, only_signs=not self.break_ties)

    def decision_function(self, X: Any) -> np.ndarray:
        """f(x) for two classes, positive for `classes_[1]`.

        For more, one column per class ("ovr") or per pair of classes ("ovo").
        """
        return self._evaluate(X, self._decisions)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`. Near a boundary, the likeliest may lose the vote."""
        check_is_fitted(self)
        if not self.probA_.size:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False. Fit again."
            )
        settings = self.probA_, self.probB_, len(self.classes_)
        return self._evaluate(X, lambda values: class_probabilities(values, *settings))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, which is always finite."""
        return np.log(self.predict_proba(X))

    def _predictions(self, values: np.ndarray) -> np.ndarray:
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
        return self.classes_[decisions.winners(values, len(self.classes_), self.break_ties)]

    def _decisions(self, values: np.ndarray) -> np.ndarray:
        if len(self.classes_) <= 2 or self.decision_function_shape == "ovo":
            return values
        return decisions.one_versus_rest(values, len(self.classes_))

    def _encode(self, X: Any, y: Any, sample_weight: np.ndarray) -> Targets:
        y = self._check_targets(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        check_class_count(len(self.classes_))
        if len(self.classes_) < 2:
            raise ValueError("y has only one class. A classifier needs rows of at least two.")
        self.class_weight_ = self._class_weights(labels, sample_weight)
        weight = sample_weight * self.class_weight_[labels]
        if not weight.any():
            raise ValueError("class_weight times sample_weight is zero for every row.")
        return Targets.of_classes(labels, weight, len(self.classes_))

    def _class_weights(self, labels: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        """One weight per class, for rows whose `labels` are positions in `classes_`."""
        if self.class_weight is None:
            return np.ones(len(self.classes_))
        if isinstance(self.class_weight, str):
            totals = np.bincount(labels, sample_weight, len(self.classes_))
            mean = totals[totals > 0].mean()
            return mean / np.where(totals > 0, totals, mean)
        given = dict(self.class_weight)
        weights = compute_class_weight(given, classes=self.classes_, y=self.classes_)
        if not (np.all((weights >= 0) & (weights < np.inf)) and weights.any()):
            raise ValueError(
                f"class_weight must be finite, not negative, and not all zero; got {given}."
            )
        return weights

    def _group_support(self, support: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, Any]:
        labels = y[support].clip(0).astype(np.intp)
        counts = np.bincount(labels, minlength=len(self.classes_))
        return support[np.argsort(labels, kind="stable")], counts


class BaseRegressor(RegressorMixin, BaseSVM):
    def predict(self, X: Any) -> np.ndarray:
        """f(x) for each row."""
        return self._evaluate(X, self._predictions)

    def _encode(self, X: Any, y: Any, sample_weight: np.ndarray) -> Targets:
        y = self._check_targets(X, y, y_numeric=True)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return Targets(y, sample_weight)
