"""Take a batch of problems on one source through their phases.

With concrete arguments the host calls one compiled phase at a time, in slices of bounded work. So
only the phases that are needed get compiled, Ctrl-C works, and progress can be shown. Under a
transformation the same phases run inside one `while_loop`.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread, main_thread
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm._core.device import current_device, map_members
from jaxsvm._core.record import is_traced
from jaxsvm._core.stages import stage
from jaxsvm._gram.source import Source
from jaxsvm._solvers.phases import Phase, advance
from jaxsvm._solvers.settings import Solver
from jaxsvm._solvers.state import Problem, State

Progress = Callable[[State], None]
_SLICE = 1e9  # nanoseconds of modelled work
_ROWS_PER_THREAD = 4096  # with fewer, threads cost more than they save
_MOST_THREADS = 8


def drive(
    source: Source, problems: Problem, solver: Solver, states: State, progress: Progress | None
) -> State:
    """Advance every state until it is done. `problems` and `states` have a leading batch axis."""
    if is_traced(states):
        return map_members(lambda member: _finish(source, solver, *member), (problems, states))
    n_threads = min(
        os.cpu_count() or 1, states.f.size // _ROWS_PER_THREAD, len(states.f) // 2, _MOST_THREADS
    )
    # A caller that has threads of its own is already using the cores.
    if n_threads > 1 and current_device().is_cpu and current_thread() is main_thread():
        return _drive_on_threads(source, problems, solver, states, progress, n_threads)
    return follow(
        states, lambda phase, s: advance_slice(phase, source, problems, solver, s), progress
    )


def _drive_on_threads(
    source: Source,
    problems: Problem,
    solver: Solver,
    states: State,
    progress: Progress | None,
    n_threads: int,
) -> State:
    """Deal the members out to threads, since the inner loop of SMO runs on one core."""
    n_members = len(states.phase)
    hands = np.arange(-(-n_members // n_threads) * n_threads).reshape(-1, n_threads).T
    solver = jax.tree.map(float, solver).replace(cache_size=max(solver.memory / n_threads, 1))

    def deal(tree: Any) -> list[Any]:
        return [
            jax.tree.map(lambda x, i=i: np.take(x, i, axis=0, mode="clip"), tree) for i in hands
        ]

    def advance_hand(phase: Phase, problems: Problem, states: State) -> State:
        with jax.enable_x64():
            return jax.tree.map(np.asarray, advance_slice(phase, source, problems, solver, states))

    def advance_all(phase: Phase, states: State) -> State:
        parts = pool.map(functools.partial(advance_hand, phase), dealt, deal(states))
        return jax.tree.map(
            lambda *x: np.stack(x, 1).reshape(-1, *x[0].shape[1:])[:n_members], *parts
        )

    problems, states = jax.tree.map(np.asarray, (problems, states))
    pool, dealt = ThreadPoolExecutor(n_threads), deal(problems)
    try:
        return follow(states, advance_all, progress)
    finally:
        pool.shutdown(wait=False)  # Ctrl-C need not wait for the slice to end


def follow(
    states: State, advance: Callable[[Phase, State], State], progress: Progress | None
) -> State:
    """Call `advance` from the host with the earliest open phase, until none is open."""
    while (phase := Phase(np.asarray(states.phase).min())) != Phase.DONE:
        states = advance(phase, states)
        if progress is not None:
            progress(states)
    return states


def _finish(source: Source, solver: Solver, problem: Problem, state: State) -> State:
    def visit_phases(state: State) -> State:
        for phase in list(Phase)[:-1]:
            state = _advance_if(
                state.phase == phase, phase, source, problem, solver, state, jnp.inf
            )
        return state

    return lax.while_loop(lambda state: state.phase != Phase.DONE, visit_phases, state)


def _advance_if(
    condition: Array,
    phase: Phase,
    source: Source,
    problem: Problem,
    solver: Solver,
    state: State,
    budget: Array | float,
) -> State:
    # A loop of at most one pass: unlike `cond`, it is skipped under `vmap` if no member needs it.
    def once(carry: tuple[Array, State]) -> tuple[Array, State]:
        return jnp.array(False), advance(phase, source, problem, solver, carry[1], budget)

    return lax.while_loop(lambda carry: carry[0], once, (condition, state))[1]


@functools.partial(stage, static_argnums=0)
def advance_slice(
    phase: Phase, source: Source, problems: Problem, solver: Solver, states: State
) -> State:
    device, n_members = current_device(), len(states.phase)
    budget = jnp.asarray(_SLICE * device.speed)

    def member(budget: Array, both: tuple[Problem, State]) -> tuple[Array, State]:
        problem, before = both
        is_due = (before.phase == phase) & (budget > 0)
        after = _advance_if(is_due, phase, source, problem, solver, before, budget)
        return budget - (after.work - before.work), after

    # Side by side, Newton's method would solve every size of system for every member.
    if (device.is_cpu or phase == Phase.NEWTON) and n_members > 1:
        return lax.scan(member, budget, (problems, states))[1]
    return map_members(lambda both: member(budget / n_members, both)[1], (problems, states))
