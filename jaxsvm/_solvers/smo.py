"""Working-set SMO with shrinking.

A round shrinks a large problem to an active set and works on that alone, through passes on working
sets of a few hundred variables. The other rows then catch up from the net change. A small
matrix that the host has stored needs neither set.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._gram.matrix import Matrix, Stored
from jaxsvm._qp.dual import Dual
from jaxsvm._runtime.device import current_device, round_up
from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    choose,
    largest,
    loop,
    namespace,
    on_host,
    only,
    put,
    scattered,
    take,
    unless_idle,
)  # fmt: skip
from jaxsvm._runtime.programs import program
from jaxsvm._runtime.resize import resized
from jaxsvm._solvers.inner_loop import is_plain, solve_block
from jaxsvm._solvers.working_set import (
    Goal,
    Move,
    Part,
    first_working_set,
    improve_part,
    restricted,
    scores_of,
    select,
    with_a_row_each,
)  # fmt: skip

_SMALLEST_SHRUNK = 5120  # variables; below it, an active set saves less than it costs
_SHARDED_ACTIVE_SET = 8192  # fixed, so that the bytes exchanged do not grow with n
_OVERSHOOT = 0.7  # parts aim below the tolerance, so that the whole need not return to them
_ACTIVE_SHARE, _LARGEST_SHARE = 1 / 6, 0.6  # of the variables: at first, and to be worth shrinking
_ROOM_PER_FREE = 1.5  # places in an active set for each free variable
_STORED_ACTIVE_SET = 2048  # variables, where a set costs the square of its size
_TWIN_CUT = 0.3  # of the gap, before each row chooses between its two variables again
_FREE_PER_OPPOSITE = 10  # beyond it, rounds on one variable of each row are too many
_PASS_CUT = 0.05  # of the gap
_DEAR_BLOCK = 1.2  # nanoseconds an entry
_STEP_WORK = 250  # nanoseconds
_DEEPEST_CUT = 1e-4  # of the gap, in one round: selection and the steps are in float32


def first_active_set(dual: Dual) -> Array | None:
    """None if the problem is small enough to work on whole."""
    n = len(dual)
    if dual.shards.axes:
        return first_working_set(n, min(n, _SHARDED_ACTIVE_SET // dual.shards.count // 64 * 64))
    if n <= _SMALLEST_SHRUNK:
        return None
    return first_working_set(n, min(max(1, round(n * _ACTIVE_SHARE / 2048)), 16) * 2048)


def smo_round(inner_loop: str, whole: Part, goal: Goal, active_set: Array | None) -> Move:
    dual, minimum = whole.dual, namespace(whole.beta).minimum
    if _is_in_memory(inner_loop, whole) and not _needs_both_twins(dual, whole.beta):
        return _round_in_place(inner_loop, whole, goal)._replace(carry=active_set)
    if active_set is None or not (size := _active_size(whole, len(active_set))):
        gap = largest(_DEEPEST_CUT * whole.gap, 0.9 * goal.gap)
        move = _solve(inner_loop, whole, Goal(gap, minimum(goal.max_steps, 5 * len(dual) + 4000)))
        return move._replace(beta=dual.without_opposites(move.beta), carry=active_set)
    if size < len(dual):
        active_set = select(dual, whole.beta, scores_of(dual.p, whole.gap), active_set, size)

    def improve(part: Part) -> Move:
        gap = largest(_useful_cut(part) * part.gap, _OVERSHOOT * goal.gap)
        return _solve(inner_loop, part, Goal(gap, minimum(goal.max_steps, 20 * len(part.dual))))

    move = improve_part(whole, active_set, improve)
    return move._replace(beta=dual.without_opposites(move.beta), carry=active_set)


def _active_size(whole: Part, last: int) -> int:
    """On the host a set grows to hold the free variables, and 0 stands for all the variables."""
    if not on_host(whole.beta):
        return last
    least = min(last, _STORED_ACTIVE_SET) if whole.matrix.stores_parts else last
    n_free = np.count_nonzero(whole.dual.is_free(whole.beta))
    size = max(least, round_up(int(_ROOM_PER_FREE * n_free), 1024))
    return 0 if size > _LARGEST_SHARE * len(whole.dual) else size


def _useful_cut(part: Part) -> Scalar:
    """With few violators left on their bounds, a set holds the solution and is worth finishing."""
    _, dual, beta, _ = part
    free = dual.is_free(beta)
    is_pulled_up = dual.p > dual.spread(dual.thresholds(beta, dual.p, free)[0])
    violates = ~free & (beta != namespace(beta).where(is_pulled_up, dual.upper, dual.lower))
    return choose(dual.shards.reduce([violates])[0] < 0.1 * len(dual), 0.01, 0.1)


class _Passes(NamedTuple):
    beta: Array
    g: Array
    travel: Array | None
    working_set: Array
    steps: Scalar
    work: Scalar
    goes_on: Scalar


def _solve(inner_loop: str, active: Part, goal: Goal, keeps_count: bool = False) -> Move:
    matrix, dual, xp = active.matrix, active.dual, namespace(active.beta)
    n, device = len(dual), current_device()
    size = device.host_working_set if xp is np else device.working_set
    if n <= size:
        return _solve_working_set(inner_loop, with_a_row_each(active), goal, _DEEPEST_CUT)
    if dual.copies == 1 and _is_in_memory(inner_loop, active):
        return _solve_in_place(inner_loop, active, goal, _DEEPEST_CUT)
    if xp is np and (padded := matrix.for_compiled_loop()) is not None:
        return _solve_compiled(inner_loop, active._replace(matrix=padded), goal)
    # A smaller set pays where its block is dear, or where a traced pass has few rows to update.
    if device.is_cpu and (matrix.entry_cost > _DEAR_BLOCK if xp is np else n <= 8 * size):
        size //= 2

    def one_pass(last: _Passes) -> _Passes:
        index = select(dual, last.beta, scores_of(last.g, active.gap), last.working_set, size)
        part = restricted(matrix, dual, last.beta, last.g, index)
        is_open = (
            part.gap > goal.gap
        )  # the set holds the worst violators, so its gap is the whole's

        def improved(last: _Passes) -> _Passes:
            # Precision in a part is wasted when the variables outside it are about to move.
            max_steps = choose(is_open, xp.minimum(goal.max_steps - last.steps, 4 * size), 0)
            move = _solve_working_set(inner_loop, part, Goal(goal.gap, max_steps), _PASS_CUT)
            change = matrix.multiply(move.beta - part.beta, index // dual.copies)
            update = xp.minimum(2 * move.steps, size / 2) * len(matrix) * matrix.entry_cost
            steps, travel = last.steps + move.steps, last.travel
            if travel is not None:
                travel = put(travel, index, take(travel, index) + abs(move.beta - part.beta))
            return _Passes(
                beta=put(last.beta, index, move.beta),
                g=last.g - dual.per_variable(change),
                travel=travel,
                working_set=index,
                steps=steps,
                work=last.work + move.work + update + 1e5 + 10 * n,
                goes_on=(move.steps > 0) & (steps < goal.max_steps),
            )

        return unless_idle(is_open, improved, last._replace(goes_on=np.False_))

    # A traced round updates f in one place for all its phases, so only the host wants the count.
    travel = xp.zeros(n) if xp is np or keeps_count else None
    start = _Passes(active.beta, dual.p, travel, first_working_set(n, size), 0.0, 0.0, np.True_)
    end = loop(lambda passes: passes.goes_on, one_pass, start)
    return Move(
        end.beta,
        end.steps,
        end.work,
        update=None if end.travel is None else (end.g - dual.p, end.travel),
    )


def _needs_both_twins(dual: Dual, beta: Array) -> bool:
    """Whether a few rows hold the part of ν-SVR's sums that the others have yet to take.

    Such a row's two variables must shrink together. Taking turns, they would need several rounds
    for each free variable that the row supplies.
    """
    if dual.copies == 1 or dual.group is None:
        return False
    n_opposites = np.count_nonzero((beta[0::2] != 0) & (beta[1::2] != 0))
    return bool(0 < _FREE_PER_OPPOSITE * n_opposites < np.count_nonzero(dual.is_free(beta)))


def _is_in_memory(inner_loop: str, part: Part) -> bool:
    """Whether it is more than a working set, and yet one leaf can work on it whole."""
    is_large = on_host(part.beta) and len(part.dual) > current_device().host_working_set
    return is_large and is_plain(inner_loop) and part.matrix.in_memory() is not None


def _solve_in_place(inner_loop: str, part: Part, goal: Goal, cut: float) -> Move:
    """Steps on one variable a row, each at its row's place in the stored matrix."""
    values, places = part.matrix.in_memory()  # type: ignore[misc]

    def spread(vector: Array) -> Array:
        return scattered(vector, places, len(places), len(values)) if np.ndim(vector) else vector

    stored = Part(Stored(values), jax.tree.map(spread, part.dual), spread(part.beta), part.gap)
    move = _solve_working_set(inner_loop, stored, goal, cut)
    return Move(move.beta[places], move.steps, _STEP_WORK * move.steps * len(values) / 512)


def _round_in_place(inner_loop: str, whole: Part, goal: Goal) -> Move:
    """Where a row has two variables, the one that is pulled harder moves."""
    matrix, dual, beta, _ = whole
    goal = Goal(0.9 * goal.gap, min(goal.max_steps, 5 * len(matrix)))
    if dual.copies == 1:
        return _solve_in_place(inner_loop, whole, goal, _DEEPEST_CUT)
    pull: Array = np.maximum(only(dual.p, beta < dual.upper), only(-dual.p, beta > dual.lower))
    chosen = 2 * np.arange(len(matrix)) + (pull[1::2] > pull[0::2])
    move = improve_part(
        whole, chosen, lambda part: _solve_in_place(inner_loop, part, goal, _TWIN_CUT)
    )
    return move._replace(beta=dual.without_opposites(move.beta))


def _solve_compiled(inner_loop: str, active: Part, goal: Goal) -> Move:
    """`_solve` in one long call, during which another thread can keep its books."""
    matrix, dual, beta, gap = active
    n, size = len(dual), len(matrix) * dual.copies
    vectors = resized([dual.p, dual.lower, dual.upper, dual.group, beta], size)
    scalars = np.array([gap, *goal])
    result = np.asarray(_compiled_passes(inner_loop, dual.copies, matrix, vectors, scalars))
    return Move(result[0, :n], result[3, 0], result[3, 1], update=(result[1, :n], result[2, :n]))


def _passes(
    inner_loop: str, copies: int, matrix: Matrix, vectors: list[Any], scalars: Array
) -> Array:
    p, lower, upper, group, beta = vectors
    dual = Dual(p, lower, upper, [0.0] * (1 if group is None else 2), group, copies=copies)
    move = _solve(
        inner_loop, Part(matrix, dual, beta, scalars[0]), Goal(scalars[1], scalars[2]), True
    )
    return jnp.stack(
        [move.beta, *move.update, jnp.pad(jnp.stack([move.steps, move.work]), (0, len(p) - 2))]  # type: ignore[misc]
    )


_compiled_passes = program(_passes, (0, 1))


def _solve_working_set(inner_loop: str, part: Part, goal: Goal, cut: float) -> Move:
    size, gap = len(part.dual), largest(part.gap, goal.gap)
    tolerance = largest(cut, _OVERSHOOT * goal.gap / gap)
    solve = functools.partial(
        solve_block, inner_loop, part.dual, part.beta, gap, tolerance, goal.max_steps
    )
    beta, steps = part.matrix.with_block(solve)
    return Move(beta, steps, size * size * part.matrix.entry_cost + _STEP_WORK * steps)
