"""Short scripts of scikit-learn's own tools around a default estimator. Each returns a score."""

from collections.abc import Callable

import numpy as np
from scipy.stats import loguniform
from sklearn import model_selection
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import RFE
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder


def rfe(SVC: type, X: np.ndarray, y: np.ndarray) -> float:
    return RFE(SVC(kernel="linear"), n_features_to_select=X.shape[1] - 20).fit(X, y).score(X, y)


def curve(SVC: type, X: np.ndarray, y: np.ndarray) -> float:
    sizes = np.linspace(0.1, 1, 8)
    return model_selection.learning_curve(SVC(), X, y, train_sizes=sizes, cv=3)[2].mean()


def one_hot(SVC: type, X: np.ndarray, y: np.ndarray) -> float:
    """Each fold sees its own categories, and so has its own width."""
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), SVC())
    return model_selection.cross_val_score(pipeline, np.round(4 * X[:, :8]), y).mean()


def random(SVC: type, X: np.ndarray, y: np.ndarray) -> float:
    ranges = {"C": loguniform(0.1, 100), "gamma": loguniform(0.001, 0.3)}
    search = model_selection.RandomizedSearchCV(SVC(), ranges, n_iter=10, cv=3, random_state=0)
    return search.fit(X, y).best_score_


def halving(SVC: type, X: np.ndarray, y: np.ndarray) -> float:
    grid = {"C": [0.1, 1, 10, 100], "gamma": [0.001, 0.01, 0.1]}
    return model_selection.HalvingGridSearchCV(SVC(), grid, random_state=0).fit(X, y).best_score_


def kernels(SVR: type, X: np.ndarray, y: np.ndarray) -> float:
    models = [SVR(kernel=name).fit(X[:3000], y[:3000]) for name in ("linear", "poly", "rbf")]
    return max(model.score(X[3000:], y[3000:]) for model in models)


SCRIPTS: dict[str, Callable[[type, np.ndarray, np.ndarray], float]] = {
    script.__name__.replace("_", "-"): script
    for script in (rfe, curve, one_hot, random, halving, kernels)
}
