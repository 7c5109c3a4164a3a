"""Pictures of kernels, models and searches. They need the `plot` extra.

Each function draws on the axes `ax`, or on new ones, and returns them.
"""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from jaxsvm._fit.faults import needs_non_negative_features
from jaxsvm._fit.full_gram import gram
from jaxsvm._fit.model import Model
from jaxsvm._fit.multiclass import class_pairs
from jaxsvm._fit.shared_rows import unwrapped
from jaxsvm._runtime.float64 import to_numpy
from jaxsvm._sklearn.local import LocalSVM

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap, to_rgba
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("jaxsvm.plot needs matplotlib. Install jaxsvm's `plot` extra.") from error

__all__ = ["decision_boundary", "feature_relevances", "gram_matrix", "score_map", "tuning_history"]

_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # users' text is not markup
_DOT: dict[str, Any] = {"s": 14, "linewidths": 0, "zorder": 3}
_RING: dict[str, Any] = _DOT | {
    "s": 46,
    "linewidths": 0.6,
    "facecolors": "none",
    "edgecolors": "0.15",
}
_MOST_NUMBERED_ROWS = 8
_MOST_LEGEND_ENTRIES = 12
_MOST_TICKS = 20
_MOST_SHUFFLED_ROWS = 500


def decision_boundary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    ax: Axes | None = None,
    resolution: int = 200,
    legend: bool = True,
) -> Axes:
    """Draw a model of two features over the points X, coloured by y or else by the prediction.

    The boundary is solid, the margins are dashed and the support vectors are ringed. With several
    classes, a class's margin is where it wins each of its pairs by 1. `model` is a pure model, an
    estimator, a pipeline that ends in one, or a fitted search.

    >>> import jaxsvm as js
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], [-1, -1, 1, 1]
    >>> ax = decision_boundary(js.fit_svc(js.RBF(2.0), X, y, C=10), X, y)
    """
    points = _dense(X)
    if points.ndim != 2 or points.shape[1] != 2 or not points.size:
        raise ValueError(
            f"X must have two columns, not shape {points.shape}. Fit a model on two features."
        )
    if not np.isfinite(points).all():
        raise ValueError("X contains NaN or infinity. Remove or impute those values.")
    if y is not None and np.shape(y) != (len(points),):
        raise ValueError(f"y must have one label for each of the {len(points)} rows of X.")
    view = _View(model, X, needs_boundary=True)
    low, high = points.min(axis=0), points.max(axis=0)
    padding = 0.1 * np.where(high > low, high - low, 1)
    low = np.maximum(low - padding, view.floor(low))
    first, second = np.linspace(low, high + padding, resolution).T
    grid = np.stack(np.meshgrid(first, second), axis=-1).reshape(-1, 2)
    leads = view.leads(grid).T.reshape(-1, resolution, resolution)
    winners = leads.argmax(axis=0)
    if len(leads) > 2:  # where no class wins all its pairs, the vote decides
        winners = (
            (view.predict(grid)[:, None] == view.classes).argmax(axis=1).reshape(winners.shape)
        )

    ax = _axes(ax)
    labels = view.predict(points) if y is None else np.asarray(y)
    # Labels that the model never saw get colours of their own.
    names = list(dict.fromkeys([*view.classes.tolist(), *labels.tolist()]))
    colours = _colours(len(names))
    shades = ListedColormap([to_rgba(colour, 0.18) for colour in colours])
    ax.pcolormesh(
        first, second, winners, cmap=shades, clim=(-0.5, len(names) - 0.5), rasterized=True
    )
    for position, lead in enumerate(leads):
        if (position or len(leads) > 2) and lead.min() < 0 < lead.max():
            ax.contour(first, second, lead, [0], colors="black", linewidths=1.3)
        if not view.is_one_class and lead.min() < 1 < lead.max():
            colour = [colours[position]]
            ax.contour(first, second, lead, [1], colors=colour, linewidths=1, linestyles="dashed")
    entries = [
        (ax.scatter(*points[labels == name].T, color=colour, **_DOT), name)
        for name, colour in zip(names, colours, strict=True)
    ]
    rings = ax.scatter(*view.support_vectors(points).T, **_RING)
    ax.set(xlim=first[[0, -1]], ylim=second[[0, -1]])
    if view.columns:
        ax.set_xlabel(str(view.columns[0]), **_LITERAL)
        ax.set_ylabel(str(view.columns[1]), **_LITERAL)
    if legend:
        _legend(ax, [*entries, (rings, "support vector")])
    return ax


class _View:
    """A pure model, estimator, pipeline or search, seen as a function of plain columns."""

    def __init__(self, model: Any, X: Any, needs_boundary: bool = False) -> None:
        self.columns, self.table, self.steps = list(getattr(X, "columns", ())), type(X), []
        self.takes_table = bool(self.columns) and hasattr(model, "feature_names_in_")
        while isinstance(model := getattr(model, "best_estimator_", model), Pipeline):
            self.steps += [model[:-1]] if len(model) > 1 else []
            model = model[-1]
        self.is_pure = isinstance(model, Model)
        self.is_regressor = model.formulation.is_regressor if self.is_pure else is_regressor(model)
        if self.is_regressor and needs_boundary:
            raise ValueError("A regressor has no decision boundary. Plot its predictions instead.")
        if isinstance(model, LocalSVM) and needs_boundary:
            raise ValueError("A LocalSVM has a boundary for each cell. Draw one of estimators_.")
        if self.is_pure:
            if model.batch_shape:
                raise ValueError("The model is a batch. Draw one member, such as models[0].")
            self.classes = np.arange(model.n_classes) if model.n_classes else np.array([-1, 1])
            self.is_one_class = not model.formulation.is_classifier
        else:
            check_is_fitted(model)
            self.classes = getattr(model, "classes_", np.array([-1, 1]))
            self.is_one_class = not hasattr(model, "classes_")
            if len(self.classes) > 2:
                model = copy.copy(model).set_params(decision_function_shape="ovo", break_ties=False)
        self.model = model

    def features(self, points: np.ndarray) -> Any:
        rows: Any = points
        if self.takes_table:
            rows = self.table(dict(zip(self.columns, points.T.tolist(), strict=True)))
        for step in self.steps:
            rows = step.transform(rows)
        return rows

    def floor(self, lowest: np.ndarray) -> Any:
        """The least coordinates that the kernel is known to accept."""
        if self.is_pure:
            return 0 if needs_non_negative_features(self.model.kernel) else -np.inf
        if not get_tags(self.model).input_tags.positive_only:
            return -np.inf
        return lowest if self.steps else 0

    def predict(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self.model.predict(self.features(points)))

    def leads(self, points: np.ndarray) -> np.ndarray:
        """Per point and class, the least decision value in favour of that class."""
        values = np.asarray(self.model.decision_function(self.features(points)))
        if values.ndim == 1:
            return np.stack([-values, values], axis=1)
        first, second = class_pairs(len(self.classes))
        sides = (
            np.hstack([values[:, first == c], -values[:, second == c]])
            for c in range(len(self.classes))
        )
        return np.stack([side.min(axis=1) for side in sides], axis=1)

    def support_vectors(self, points: np.ndarray) -> np.ndarray:
        if self.is_pure:
            rows = to_numpy(unwrapped(self.model.rows))
            dense = rows if isinstance(rows, np.ndarray) else rows.scipy.toarray()
            return dense[np.asarray(self.model.support)]
        vectors = _dense(self.model.support_vectors_)
        if not self.steps:
            return vectors
        # A pipeline keeps them transformed, so find the points that they came from.
        rows = _dense(self.features(points))
        return points[np.any([np.isclose(rows, v).all(axis=1) for v in vectors], axis=0)]


def gram_matrix(
    kernel: Any, X: Any, *, labels: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw K(X, X): with its numbers if it is small, and otherwise with a colour bar.

    `labels` names the rows. Sort the rows by class to see the classes as blocks.

    >>> from jaxsvm import RBF
    >>> gram_matrix(RBF(0.1), [[1, 2], [2, 1], [4, 5]], labels="ABC").get_title()
    'RBF(gamma=0.1)'
    """
    values: np.ndarray = np.asarray(gram(kernel, X))
    if labels is not None and len(labels) != len(values):
        raise ValueError(f"labels must name each of the {len(values)} rows; got {len(labels)}.")
    ax = _axes(ax)
    image = ax.imshow(values, cmap="Blues")
    if len(values) <= _MOST_NUMBERED_ROWS:
        for (i, j), value in np.ndenumerate(values):
            text = f"{value:.4f}" if 0 < abs(value) < 10 and value % 1 else f"{value:.5g}"
            colour = "white" if value > values.min() + 0.6 * np.ptp(values) else "black"
            ax.text(j, i, text, ha="center", va="center", color=colour, fontsize="small")
    else:
        ax.figure.colorbar(image, ax=ax)
    for axis in (ax.xaxis, ax.yaxis):
        if labels is None:
            axis.set_major_locator(MaxNLocator("auto", integer=True))
        else:
            _name_ticks(axis, list(labels))
    ax.set_title(getattr(kernel, "__name__", repr(kernel)), fontsize="medium", **_LITERAL)
    return ax


def score_map(
    search: Any,
    *,
    x: str = "gamma",
    y: str = "C",
    score: str = "mean_test_score",
    ax: Axes | None = None,
) -> Axes:
    """Draw a fitted grid search's scores, or its `cv_results_`, over two parameters.

    A pipeline's prefix, as in `svc__C`, may be left off. Each cell shows the best score over any
    other parameters, a cell with no score is grey, and a star marks the best. The lowest quarter of
    the scores share one colour, which leaves the scale to the good ones. A geometric grid's ticks
    are powers.

    >>> grid = [{"C": C, "gamma": 0.1} for C in (1, 10)]
    >>> score_map({"params": grid, "mean_test_score": [0.8, 0.9]}).get_ylabel()
    'C'
    """
    results = _record_of(search, "cv_results_", score)
    x, y = (_full_name(name, results["params"]) for name in (x, y))
    scores = np.asarray(results[score], float)
    drawn = [i for i, params in enumerate(results["params"]) if x in params and y in params]
    if not np.isfinite(scores[drawn]).any():
        raise ValueError(f"No candidate has both {x} and {y}, and a score. Choose other x and y.")
    (columns, column_of), (rows, row_of) = (
        _levels([results["params"][i][name] for i in drawn]) for name in (x, y)
    )
    cells = np.full((len(rows), len(columns)), np.nan)
    np.fmax.at(cells, (row_of, column_of), scores[drawn])

    ax = _axes(ax)
    finite = cells[np.isfinite(cells)]
    colours = plt.get_cmap("viridis").with_extremes(bad="0.85")
    lowest = np.quantile(finite, 0.25) if np.quantile(finite, 0.25) < finite.max() else None
    image = ax.imshow(cells, cmap=colours, vmin=lowest, origin="lower", aspect="auto")
    bar = ax.figure.colorbar(image, ax=ax, extend="min")
    bar.set_label(score.replace("_", " ", 2), **_LITERAL)
    # The search's own ranks also know which candidates did not converge.
    ranks = results.get(score.replace("mean_", "rank_", 1)) if score.startswith("mean_") else None
    best = np.nanargmin((-scores if ranks is None else np.asarray(ranks))[drawn])
    ax.plot(column_of[best], row_of[best], "*", ms=14, mfc="white", mec="black")
    _name_ticks(ax.xaxis, columns, rotation=45, ha="right", rotation_mode="anchor")
    _name_ticks(ax.yaxis, rows)
    ax.set_xlabel(x, **_LITERAL)
    ax.set_ylabel(y, **_LITERAL)
    return ax


def _full_name(name: str, candidates: Sequence[Mapping[str, Any]]) -> str:
    known = sorted({key for params in candidates for key in params})
    matches = [name] if name in known else [key for key in known if key.endswith(f"__{name}")]
    if len(matches) != 1:
        raise ValueError(f"{name!r} must name one parameter of the grid. Set x and y from {known}.")
    return matches[0]


def _levels(values: list[Any]) -> tuple[list[str], list[int]]:
    """The names of the distinct values, numbers first and rising, and each value's place."""
    keys = [(0, float(v)) if isinstance(v, numbers.Real) else (1, str(v)) for v in values]
    levels = sorted(set(keys))
    names = _number_names(np.array([value for is_text, value in levels if not is_text]))
    names += [str(value) for is_text, value in levels if is_text]
    return names, [levels.index(key) for key in keys]


class _Formula(str):
    """A tick's name that is our own mathtext, where any other is shown as it is."""


def _number_names(values: np.ndarray) -> list[str]:
    """Powers, if the values are geometric, of the base that gives the most round exponents."""
    plain = [f"{value:.5g}" for value in values]
    if len(values) < 3 or not 0 < values[0] < values[-1] < np.inf:
        return plain
    steps = np.diff(np.log(values))
    if not np.allclose(steps, steps[0], rtol=1e-6, atol=0):
        return plain
    exponents = {b: np.log(values) / np.log(b) for b in (10, 2, max(2, round(np.exp(steps[0]))))}
    n_round = {b: np.sum(abs(2 * e - np.round(2 * e)) < 1e-6) for b, e in exponents.items()}
    base = max(n_round, key=n_round.__getitem__)
    powers = [_Formula(f"${base}^{{{round(e, 2) + 0:g}}}$") for e in exponents[base]]
    return list(powers) if n_round[base] > 1 and len(set(powers)) == len(powers) else plain


def tuning_history(
    search: Any, names: str | Sequence[str] = "loss", *, ax: Axes | None = None
) -> Axes:
    """Draw the named entries of a fitted `GradientSearchCV`'s `history_`, step by step.

    The step of least loss is marked. An entry with one value per feature gives one line each, and
    positive values that span over a decade get a logarithmic axis. A plain dictionary serves too.

    >>> tuning_history({"loss": [0.9, 0.5, 0.6]}).get_ylabel()
    'loss'
    """
    names = [names] if isinstance(names, str) else list(names)
    history = _record_of(search, "history_", "loss", *names)
    ax, entries = _axes(ax), []
    for name in names:
        series = np.asarray(history[name], float).reshape(len(history[name]), -1)
        lines = ax.plot(series, linewidth=1.5 if series.shape[1] == 1 else 1)
        entries += [
            (line, f"{name}[{i}]" if len(lines) > 1 else name) for i, line in enumerate(lines)
        ]
    least, most = ax.dataLim.intervaly
    if 0 < 10 * least < most:
        ax.set_yscale("log")
    loss = np.asarray(history["loss"], float)
    if np.isfinite(loss).any():
        entries.append((ax.axvline(int(np.nanargmin(loss)), c="0.4", ls=":", lw=1), "least loss"))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set_xlabel("step")
    ax.set_ylabel(", ".join(names), **_LITERAL)
    _legend(ax, entries)
    return ax


def feature_relevances(model: Any, X: Any, *, ax: Axes | None = None) -> Axes:
    """Draw how much a model depends on each column of X, as bars for the 20 that matter most.

    A bar is the root-mean-square change of the decision values when that column is shuffled. Unlike
    γ, it compares across the parts of any kernel, and shows a feature whose effect is a straight
    line. `model` is a pure model, an estimator, a pipeline that ends in one, or a fitted search.

    >>> import jaxsvm as js
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [-1, 1, -1, 1]
    >>> feature_relevances(js.fit_svc(js.Linear(), X, y), X).get_yticklabels()[0].get_text()
    '1'
    """
    view, random = _View(model, X), np.random.default_rng(0)
    # A pipeline may encode columns of text.
    X = X.tocsr() if hasattr(X, "tocsr") else np.asarray(X, None if view.steps else float)
    if X.ndim != 2 or X.shape[0] < 2:
        raise ValueError(f"X must be a table of at least two rows, not shape {X.shape}.")
    points = X[random.permutation(X.shape[0])[:_MOST_SHUFFLED_ROWS]]
    points = _dense(points) if hasattr(points, "toarray") else points
    values = view.predict if view.is_regressor else view.leads
    unchanged, changes = values(points), np.zeros(points.shape[1])
    for column in np.flatnonzero([len(set(own.tolist())) > 1 for own in points.T]):
        shuffled = points.copy()
        shuffled[:, column] = np.roll(points[:, column], 1)
        changes[column] = np.sqrt(np.mean((values(shuffled) - unchanged) ** 2))
    ax, shown = _axes(ax), np.argsort(-changes, kind="stable")[:_MOST_TICKS]
    ax.barh(range(len(shown)), changes[shown])
    _name_ticks(ax.yaxis, [view.columns[k] if view.columns else k for k in shown])
    ax.yaxis.set_inverted(True)
    ax.set(xlabel="change of the decision values when shuffled", ylabel="feature")
    return ax


def _record_of(search: Any, attribute: str, *keys: str) -> Mapping[str, Any]:
    record = getattr(search, attribute, search)
    if not isinstance(record, Mapping):
        raise ValueError(f"{type(search).__name__} has no {attribute}. Pass a fitted search.")
    for key in keys:
        if key not in record:
            raise ValueError(f"{attribute} has no {key!r}. Choose from {list(record)}.")
    return record


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _dense(rows: Any) -> np.ndarray:
    return np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows, float)


def _colours(count: int) -> list[Any]:
    if count <= 10:
        return list(plt.get_cmap("tab10")(np.arange(count)))
    return list(plt.get_cmap("turbo")(np.linspace(0, 1, count)))


def _name_ticks(axis: Any, names: list[Any], **style: Any) -> None:
    shown = range(0, len(names), -(-len(names) // _MOST_TICKS))
    axis.set_ticks(shown, [str(names[i]) for i in shown], **style, **_LITERAL)
    for i, label in zip(shown, axis.get_ticklabels(), strict=False):
        label.set_parse_math(isinstance(names[i], _Formula))


def _legend(ax: Axes, entries: list[tuple[Any, Any]]) -> None:
    if len(entries) <= _MOST_LEGEND_ENTRIES:
        handles, names = zip(*entries, strict=True)
        for text in ax.legend(handles, list(map(str, names)), fontsize="small").get_texts():
            text.set(**_LITERAL)
