"""The commands' arguments, which are those of LIBSVM's tools and its grid.py."""

import argparse
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from jaxsvm import __version__
from jaxsvm._kernels.builtin import KERNEL_NAMES

_KERNEL_NUMBERS = dict(
    zip("01234", ["linear", "poly", "rbf", "sigmoid", "precomputed"], strict=True)
)
_MOST_GRID_STEPS = 100
_DATA = "lines of `label index:value ...`; may be .gz, .bz2 or .xz"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, add_help=False, allow_abbrev=False)  # -h is LIBSVM's shrinking
        self.add_argument("--help", action="help", help="show this help")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxsvm: {message}. See `{self.prog} --help`.\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="jaxsvm", description="Kernel SVMs on files in LIBSVM's format.")
    parser.add_argument("-h", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"jaxsvm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Callable[..., Any]:
        return commands.add_parser(name, help=summary, description=summary).add_argument

    command("demo", "work through five points, then train on a real data set")

    add = command("scale", "scale each feature to a range and print the rows, like svm-scale")
    add("data", metavar="DATA", help=_DATA)
    add("-l", type=_finite, default=-1.0, metavar="LOWER", help="default -1; 0 keeps rows sparse")
    add("-u", type=_finite, default=1.0, metavar="UPPER", help="default 1")
    add("-y", type=_limits, metavar="LOWER UPPER", help="scale the labels too, for regression")
    add("-s", metavar="RANGES", help="save the ranges to this file")
    add("-r", metavar="RANGES", help="scale by the ranges and limits in this file")

    add = command("train", "train a model, like svm-train")
    _add_training(add)
    add("-v", type=_folds, metavar="N", help="cross-validate in N folds, and write no model")
    summary = "approximate, for large data: one SVM for each cell of at most N rows, such as 4000"
    add("--cell-size", type=_cell_size, metavar="N", help=summary)
    add("model", nargs="?", metavar="MODEL", help="default: DATA's name with .model added")

    add = command("predict", "apply a model, like svm-predict")
    _add_shared(add)
    add("model", metavar="MODEL", help="in LIBSVM's format or jaxsvm's")
    add("output", metavar="OUTPUT", help="gets one prediction a line")
    add(
        "--zero-based", action="store_true", help="for a model from jaxsvm.save: DATA counts from 0"
    )

    add = command("search", "cross-validate a grid of C and gamma in one batch, like grid.py")
    _add_training(add)
    for flag, name, default in (("-log2c", "C", "-5,15,2"), ("-log2g", "gamma", "-15,3,2")):
        summary = f"the powers of 2 to try for {name} (default {default})"
        summary += f", or null to keep {'-c' if name == 'C' else '-g'}"
        add(flag, type=_powers, default=default, metavar="BEGIN,END,STEP", help=summary)
    add("-v", type=_folds, default=5, metavar="N", help="folds (default 5)")
    options = parser.parse_args(list(_joined(arguments)) or ["--help"])
    if mistake := next(_mistakes(options), None):
        commands.choices[options.command].error(mistake)
    return options


def _mistakes(options: argparse.Namespace) -> Iterator[str]:
    """Those that depend on other flags. As in LIBSVM, an unused setting may be anything."""
    if options.command == "scale" and not options.l < options.u:
        yield "-l must be below -u"
    if options.command == "scale" and options.s and options.r:
        yield "-s and -r cannot be used together"
    if options.command not in ("train", "search"):
        return
    if options.b and options.s > 1:
        yield "-b 1 is for -s 0 and -s 1: regression and one-class models have no probabilities"
    if vars(options).get("cell_size") and (options.s == 2 or options.t == "precomputed"):
        yield "--cell-size cannot be used with -s 2 or -t 4"
    fields = {field.name for field in dataclasses.fields(KERNEL_NAMES[options.t])}  # type: ignore[arg-type]
    for flag, is_used, is_valid, wanted in (
        ("c", options.s in (0, 3, 4), options.c > 0, "a number above 0"),
        ("n", options.s in (1, 2, 4), 0 < options.n <= 1, "a number above 0 and at most 1"),
        ("p", options.s == 3, options.p >= 0, "a number, 0 or more"),
        ("g", "gamma" in fields, options.g >= 0, "a number, 0 or more"),
        ("d", "degree" in fields, options.d >= 0, "a whole number, 0 or more"),
    ):
        if is_used and not is_valid:
            yield f"argument -{flag}: expected {wanted}, not {vars(options)[flag]:g}"


def _add_shared(add: Callable[..., Any]) -> None:
    add("data", metavar="DATA", help=_DATA)
    add("-b", type=int, choices=(0, 1), default=0, help="1 for class probabilities (default 0)")
    add("-q", action="store_true", help="quiet")


def _add_training(add: Callable[..., Any]) -> None:
    _add_shared(add)
    types = "0 C-SVC (default), 1 nu-SVC, 2 one-class, 3 epsilon-SVR, 4 nu-SVR"
    kernels = "0 linear, 1 poly, 2 rbf (default), 3 sigmoid, 4 precomputed, "
    kernels += "laplacian, anova, chi2, intersection"
    add("-s", type=int, choices=range(5), default=0, metavar="TYPE", help=types)
    add("-t", type=_kernel, default="rbf", metavar="KERNEL", help=kernels)
    add("-c", type=_cost, default=1.0, metavar="COST", help="C, for types 0, 3, 4 (default 1)")
    add("-g", type=_finite, default=0.0, metavar="GAMMA", help="default 1/features")
    add("-d", type=int, default=3, metavar="DEGREE", help="for poly and anova (default 3)")
    add("-r", type=_finite, default=0.0, metavar="COEF0", help="for poly and sigmoid (default 0)")
    add("-n", type=_finite, default=0.5, metavar="NU", help="for types 1, 2, 4 (default 0.5)")
    add("-p", type=_finite, default=0.1, metavar="EPSILON", help="for type 3 (default 0.1)")
    add("-m", type=_positive, metavar="MB", help="working memory (default: to suit the device)")
    add("-e", type=_tolerance, default=1e-3, metavar="TOL", help="KKT gap (default 0.001)")
    add("-h", type=int, choices=(0, 1), help="has no effect: the solver shrinks where that pays")
    summary = "written -wLABEL WEIGHT, as in -w-1 5: multiplies that class's C"
    add("-w", type=_weight, action="append", default=[], metavar="WEIGHT", help=summary)


def _joined(arguments: Sequence[str]) -> Iterator[str]:
    """Attach the values that argparse would take for flags, as in `-w-1 5` and `-r -1e-3`."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument.startswith("-w"):
            yield f"-w={argument[2:]} {next(remaining, '')}"
        elif argument == "-y":
            yield f"-y={next(remaining, '')} {next(remaining, '')}"
        elif re.fullmatch("-[cgrnplu]|-log2[cg]", argument):
            yield f"{argument}={next(remaining, '')}"
        else:
            yield argument


def _number(kind: type, is_valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return convert


_positive = _number(float, lambda v: v > 0, "a number above 0")
_tolerance = _number(float, lambda v: 0 < v < math.inf, "a finite number above 0")
_not_negative = _number(float, lambda v: 0 <= v < math.inf, "a finite number, 0 or more")
_finite = _number(float, math.isfinite, "a finite number")
_cost = _number(float, lambda v: not math.isnan(v), "a number")
_folds = _number(int, lambda v: v >= 2, "2 or more folds")
_cell_size = _number(int, lambda v: v >= 2, "2 or more rows")
_label = _number(int, lambda _: True, "a whole-number label, as in -w1 5")


def _weight(text: str) -> tuple[int, float]:
    label, _, weight = text.partition(" ")
    return _label(label), _not_negative(weight)


def _kernel(text: str) -> str:
    name = _KERNEL_NUMBERS.get(text, text)
    if name not in KERNEL_NAMES:
        names = ", ".join(KERNEL_NAMES)
        raise argparse.ArgumentTypeError(f"expected 0 to 4 or one of {names}, not {text!r}")
    return name


def _limits(text: str) -> tuple[float, float]:
    lower, upper = map(_finite, text.split(" ", 1) if " " in text else [text, ""])
    if not lower < upper:
        raise argparse.ArgumentTypeError(f"expected a lower limit and a higher one, not {text!r}")
    return lower, upper


def _powers(text: str) -> list[float] | None:
    if text == "null":
        return None
    if text.count(",") != 2:
        raise argparse.ArgumentTypeError(f"expected BEGIN,END,STEP or null, not {text!r}")
    begin, end, step = map(_finite, text.split(","))
    steps = (end - begin) / step if step else -1
    if not 0 <= steps < _MOST_GRID_STEPS or max(abs(begin), abs(end)) > 100:
        raise argparse.ArgumentTypeError(
            f"expected powers within ±100, and a STEP that leads from BEGIN to END in under "
            f"{_MOST_GRID_STEPS} steps, not {text!r}"
        )
    return sorted(2 ** (begin + i * step) for i in range(int(steps + 1e-9) + 1))
