"""Compile fits for a card that this machine need not have, and report what the programs take.

Needs `pip install jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc`, at the version of jax.

By default it counts launches and host waits on an H100, at a9a's shapes. With `--data`, a9a is also
fitted on the CPU at a GPU's sizes, and that fit's rounds and steps multiply the compiled counts.
`--memory` gives the memory of large jobs instead, at the default budget of a T4 and of an H100.
"""

import argparse
import collections
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from benchmark_jobs import JOBS, load
from gpu_cards import H100
from gpu_memory import JOBS as MEMORY_JOBS
from gpu_memory import print_memory

import jaxsvm as js
from jaxsvm._solvers import newton, portable, smo

JOB, SHAPE = JOBS["a9a"], (32_561, 123)
KERNEL = js.RBF(JOB.params["gamma"])
STEPS_PER_PASS = {"plain": 1, "portable": portable.CHUNK * portable.WORTH}  # of the inner loop
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_SCOPE, _NEWTON = "marked_block", "marked_newton"
events: collections.Counter[str] = collections.Counter()


class Marked(js.SMO):
    """SMO whose inner loop can be found in a compiled program."""

    def one_round(self, *args: Any) -> Any:
        with mock.patch.object(smo, "solve_block", jax.named_scope(_SCOPE)(smo.solve_block)):
            return super().one_round(*args)


class Counted(js.SMO):
    """SMO that adds its rounds and the passes of its inner loop to `events`."""

    def one_round(self, *args: Any) -> Any:
        solve, per_pass = smo.solve_block, STEPS_PER_PASS.get(self.inner_loop, np.inf)

        def counted(*args: Any) -> Any:
            beta, steps = solve(*args)
            passes = (steps // per_pass).astype("int32")
            jax.debug.callback(lambda n: events.update(working_set=1, inner=int(n)), passes)
            return beta, steps

        jax.debug.callback(lambda: events.update(active_set=1))
        with mock.patch.object(smo, "solve_block", counted):
            return super().one_round(*args)


class Loop(NamedTuple):
    parts: list[str]  # the names of its condition and its body
    trips: int | None  # if known when compiling; the host then does not wait for the condition
    line: str


class Program:
    """The scheduled HLO of a compiled function. Each instruction that does work is one launch."""

    def __init__(self, text: str) -> None:
        found = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
        self.lines = {name: body.splitlines() for _, name, body in found}
        self.entry = next(name for is_entry, name, _ in found if is_entry)

    def _instructions(self, names: list[str]) -> Iterator[tuple[str, str]]:
        for line in (line for name in names for line in self.lines[name]):
            if match := re.search(r" = .*? ([a-z][\w-]*)\(", line):
                yield match[1], line

    def branches(self, names: list[str]) -> Iterator[list[str]]:
        for operation, line in self._instructions(names):
            if operation == "conditional":
                yield re.findall(r"%([\w.-]+)", line[line.index("_computation") :])

    def loops(self, names: list[str], in_branches: bool = False) -> Iterator[Loop]:
        for operation, line in self._instructions(names):
            if operation == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                parts = re.findall(r"(?:condition|body)=%([\w.-]+)", line)
                yield Loop(parts, trips and int(trips[1]), line)
        for branches in self.branches(names) if in_branches else ():
            yield from self.loops(branches, True)

    def cost(self, names: list[str], *apart: Loop) -> np.ndarray:
        """(launches, host waits), with one pass of open loops, and none of those set `apart`.

        A conditional counts as its cheapest branch, the usual route: the others are for float64
        and for rows whose distances would cancel.
        """
        free = {"while", "conditional", *_FREE}
        total = np.array([sum(op not in free for op, _ in self._instructions(names)), 0])
        for branches in self.branches(names):
            total += min((self.cost([name], *apart) for name in branches), key=tuple) + [0, 1]
        for loop in self.loops(names):
            if loop.trips is not None:
                total += loop.trips * self.cost(loop.parts[1:], *apart)
            else:
                total += self.cost(loop.parts[:1]) + [0, 1]
                total += 0 if loop in apart else self.cost(loop.parts, *apart) + [0, 1]
        return total

    def nesting(self, names: list[str], scope: str) -> list[Loop] | None:
        """The loops around the first instruction in the scope, outermost first."""
        if any(scope in line for _, line in self._instructions(names)):
            return []
        for branches in self.branches(names):
            if (inside := self.nesting(branches, scope)) is not None:
                return inside
        for loop in self.loops(names):
            if (inside := self.nesting(loop.parts, scope)) is not None:
                return [loop, *inside]
        return None

    def rounds(self) -> dict[str, np.ndarray]:
        """The cost of one pass at each level of SMO, without the level below or Newton's method."""
        *_, active_set, working_set = self.nesting([self.entry], _SCOPE)
        finish = self.nesting(active_set.parts, _NEWTON) or []
        # There is one inner loop for each precision.
        open_loops = (loop for loop in self.loops(working_set.parts, True) if not loop.trips)
        inner = [loop for loop in open_loops if _SCOPE in loop.line]
        passes = [self.cost(loop.parts) + [0, 1] for loop in inner]
        return {
            "active_set": self.cost(active_set.parts, working_set, *finish) + [0, 1],
            "working_set": self.cost(working_set.parts, *inner) + [0, 1],
            "inner": np.max([[0, 0], *passes], axis=0),
        }


def compile_for_h100(function: Callable[..., Any], *shapes: Any) -> Program:
    marked = jax.named_scope(_NEWTON)(newton.newton_round)
    with mock.patch.object(newton, "newton_round", marked):
        return Program(H100.compile(function, *shapes).as_text())


def transformations(solver: js.SMO) -> dict[str, Callable[..., Any]]:
    def fit(X: Any, y: Any, C: Any = 1.0) -> js.Model:
        return js.fit_svc(KERNEL, X, y, C, solver=solver)

    def loss(C: Any, X: Any, y: Any) -> Any:
        return fit(X, y, C).decision_function(X[:100]).sum()

    return {
        "fit": fit,
        "grad": lambda X, y: jax.grad(loss)(1.0, X, y),
        "vmap": lambda X, y: jax.vmap(lambda C: fit(X, y, C).coef)(np.logspace(-1, 2, 4)),
    }


def count_rounds(solver: js.SMO, folder: Path) -> collections.Counter[str]:
    X, y = load(JOB, folder)
    events.clear()
    with H100.as_target():
        model = js.fit_svc(KERNEL, X, np.where(y == y.max(), 1, -1), solver=solver)
    jax.effects_barrier()
    assert model.info.converged
    return events.copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder that holds a9a.npz")
    parser.add_argument("--loops", nargs="+", default=["portable", "fused"], help="or plain")
    parser.add_argument("--only", nargs="+", default=["fit", "predict", "grad", "vmap"])
    parser.add_argument("--memory", nargs="*", choices=MEMORY_JOBS, help="these jobs, or all")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if options.memory is not None:
        sys.exit(print_memory(options.memory or list(MEMORY_JOBS)))
    X, y = (jax.ShapeDtypeStruct(shape, "float32") for shape in (SHAPE, SHAPE[:1]))

    print(f"jax {jax.__version__}, compiled for an H100 and not run: [launches, host waits]")
    if "predict" in options.only:
        model = jax.eval_shape(transformations(js.SMO())["fit"], X, y)
        program = compile_for_h100(js.Model.predict, model, X)
        print(f"predict: {program.cost([program.entry])}", flush=True)
    for loop in options.loops:
        # A small budget leaves fewer sizes of linear system to compile, and the same rounds.
        settings = {"inner_loop": loop, "cache_size": 10}
        for name, function in transformations(Marked(**settings)).items():
            if name not in options.only:
                continue
            costs = compile_for_h100(function, X, y).rounds()
            print(f"{name}, {loop}:", *(f" {k} {v}" for k, v in costs.items()), flush=True)
            if name == "fit" and options.data:
                counts = count_rounds(Counted(**settings), options.data)
                total = sum(counts[level] * cost for level, cost in costs.items())
                print(f"  a9a takes {dict(counts)}: {total}", flush=True)


if __name__ == "__main__":
    main()
