"""The range file of LIBSVM's svm-scale.

It has the line `x`, a line with the limits to scale to, and a line `index least most` for each
feature that varies. If labels are scaled, `y`, their limits and their range come first.
"""

import math
from typing import NamedTuple

from jaxsvm._files.atomic import AnyPath, replacing

Interval = tuple[float, float]


class Ranges(NamedTuple):
    limits: Interval
    features: dict[int, Interval]  # by index
    label_limits: Interval | None = None
    labels: Interval | None = None


def write_ranges(ranges: Ranges, path: AnyPath) -> None:
    def line(*numbers: float) -> str:
        return " ".join(f"{number:.17g}" for number in numbers)

    lines = ["x", line(*ranges.limits), *(line(i, *each) for i, each in ranges.features.items())]
    if ranges.label_limits and ranges.labels:
        lines = ["y", line(*ranges.label_limits), line(*ranges.labels), *lines]
    with replacing(path) as file:
        file.write("\n".join([*lines, ""]).encode())


def read_ranges(path: AnyPath) -> Ranges:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = [(n, words) for n, line in enumerate(file, 1) if (words := line.split())]

    def interval(place: int, layout: str) -> Interval:
        number, words = lines[place]
        try:
            *index, low, high = words
            if len(words) == len(layout.split()) and all(map(str.isdecimal, index)):
                low_high = float(low), float(high)
                if 0 <= low_high[1] - low_high[0] < math.inf:
                    return low_high
        except ValueError:
            pass
        raise ValueError(
            f"{path}: line {number}: expected `{layout}`, with the smaller number first; found "
            f"{' '.join(words)[:60]!r}."
        )

    x = 3 if lines and lines[0][1] == ["y"] else 0
    if len(lines) < x + 2 or lines[x][1] != ["x"]:
        raise ValueError(
            f"{path}: this is not a range file, which is UTF-8 text with a line `x` and then the "
            "limits. Pass one that `scale -s` or svm-scale wrote."
        )
    features: dict[int, Interval] = {}
    for place in range(x + 2, len(lines)):
        found, (number, (index, *_)) = interval(place, "index least most"), lines[place]
        if features.setdefault(int(index), found) != found:
            raise ValueError(f"{path}: line {number}: feature {index} has another range above.")
    of_labels = (interval(1, "lower upper"), interval(2, "least most")) if x else ()
    return Ranges(interval(x + 1, "lower upper"), features, *of_labels)
