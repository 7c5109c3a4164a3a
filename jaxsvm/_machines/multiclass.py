"""One-versus-one classification, in LIBSVM's layout.

Pairs run (0, 1), (0, 2) … (k−2, k−1), and a positive value favours a pair's first class. `coef` is
(k − 1, n): a row of class c keeps its coefficient against class j in place j, or j − 1 if j > c.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm._gram.rows import sort_by_group, take
from jaxsvm._machines.formulations import Formulation
from jaxsvm._machines.tasks import Info, Outcome, Task
from jaxsvm._status import Status, is_failure


def class_pairs(n_classes: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(n_classes, 1)


def pair_tasks(
    formulation: Formulation,
    labels: Array,
    weight: Array,
    start: tuple[Formulation, Array] | None,
    n_classes: int,
    size: int,
) -> Task:
    """One task per pair, on that pair's rows alone, padded to `size`."""
    order, counts = sort_by_group(jnp.where(weight > 0, labels, n_classes), n_classes)
    first, second = (classes[:, None] for classes in class_pairs(n_classes))
    place, offsets = jnp.arange(size), jnp.cumsum(counts) - counts
    is_first, count = place < counts[first], counts[first] + counts[second]
    position = jnp.where(is_first, offsets[first], offsets[second] - counts[first]) + place
    index = take(order, jnp.where(place < count, position, 0))
    y = jnp.where(is_first, 1.0, -1.0)

    def per_pair(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, len(first)), tree)

    if start is not None:
        coef = jnp.where(place < count, start[1][_slots(y, n_classes), index], 0)
        start = per_pair(start[0]), coef
    weight = jnp.where(place < count, take(weight, index), 0)
    return Task(per_pair(formulation), y, weight, index, count[:, 0], start=start)


def _slots(y: Array, n_classes: int) -> Array:
    first, second = class_pairs(n_classes)
    return jnp.where(y > 0, second[:, None] - 1, first[:, None])


def join_pairs(
    tasks: Task, outcomes: Outcome, sides: Array, n_classes: int, n_rows: int
) -> tuple[Array, Array, Info]:
    """The coef, intercepts and info of the whole. `sides` is each pair's two class weights."""
    info = outcomes.info
    # A class of no weight loses every pair that it is in.
    is_walkover = (info.status == Status.ONE_CLASS) & jnp.any(sides.min(axis=1) > 0)
    status = jnp.where(is_walkover, Status.CONVERGED, info.status).max().astype(jnp.int32)
    validity = jnp.where(is_failure(status), jnp.nan, 1)
    coef = (
        jnp.zeros((n_classes - 1, n_rows))
        .at[_slots(tasks.y, n_classes), tasks.index]
        .add(jnp.where(is_walkover[:, None], 0, outcomes.coef))
    )
    intercept = jnp.where(is_walkover, jnp.where(sides[:, 1] > 0, 1, -1), outcomes.intercept)
    gap, objective = (jnp.where(is_walkover, 0, x) for x in (info.gap, info.objective))
    return validity * coef, validity * intercept, Info(status, gap.max(), objective, info.n_iter)


def pair_values(per_class: Array) -> Array:
    """(queries, pairs) from each class's expansions, which are (classes, queries, classes − 1)."""
    first, second = class_pairs(len(per_class))
    return (per_class[first, :, second - 1] + per_class[second, :, first]).T


def count_votes(values: Any, n_classes: int) -> Any:
    """(..., classes) votes from (..., pairs) decision values, as NumPy or JAX arrays."""
    first, second = class_pairs(n_classes)
    table = np.zeros((n_classes, n_classes), int)
    table[first, second] = table[second, first] = np.arange(len(first))
    is_other = ~np.eye(n_classes, dtype=bool)
    is_first = np.triu(is_other)
    return (((values > 0)[..., table] == is_first) & is_other).sum(axis=-1)
