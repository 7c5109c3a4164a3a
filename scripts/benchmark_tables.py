"""Turn the workers' figures into Markdown tables."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from benchmark_jobs import Job, load

Results = dict[str, dict[str, Any]]  # each library's figures
Row = dict[str, Any]  # by column
PEERS = ("sklearn", "intelex32", "intelex64")
TITLES = {
    "fit": "Fits",
    "search": "Five-fold grid searches, with the refit",
    "gram": "Gram matrices of 5,000 rows in float64",
    "kernel": "Each kernel in a fit of 10,000 rows (peers precompute those that LIBSVM lacks)",
    "sparse": "Sparse text",
    "jit": "fit_svc under jit",
    "vmap": "fit_svc under jit and vmap, over C from 0.001 to 1000",
    "gradient": "A held-out loss with its gradient in C and one gamma per feature",
    "published": "Published results",
    "memory": "Peak memory with cache_size=500, on generated data",
    "first-call": "First call: a fit, and a prediction of 2,000 rows (peers are cold too)",
    "probability": "Fits with probability=True on four fifths of the rows; log loss on the rest",
    "everyday": "Everyday scripts, each run once (the target is half of sklearn's time plus 1 s)",
    "reuse": "Another fit and prediction after a first one; and 5 rows from a loaded model",
    "compile": "A fit with a held-out loss, and its gradient in gamma and C, by rows fitted",
    "awkward": "Awkward shapes, warm, with predictions of up to 5,000 training rows",
    "sweep": "Generated cases, warm, worst first",
}
BASELINES = {"jit": "Estimator", "vmap": "Loop", "gradient": "Loss alone"}
_LARGEST_GAP = 2e-3  # that the accuracy contract allows
# No mean counts these. heart measures the cost of a call and not of the solver, and on small-nu the
# peers stop at a looser answer.
_NOT_IN_MEANS = ("heart", "heart-first-call", "small-nu")


class Ratio(float):
    """A column of these gets a geometric mean."""

    def __str__(self) -> str:
        return f"{self:.2f}×"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def ratio(slower: float | None, faster: float | None) -> Ratio | str:
    return Ratio(slower / faster) if slower and faster else "–"


def fastest_peer(results: Results, figure: str) -> float | None:
    return min((results[peer][figure] for peer in PEERS if peer in results), default=None)


def contest(results: Results, peers: list[str], figure: str) -> Row:
    """Each peer's time with its gap, and our speed-up over the fastest."""
    row: Row = {}
    for peer in peers:
        theirs = results.get(peer)
        row[f"{peer} (gap)"] = (
            f"{duration(theirs[figure])} ({theirs['gap']:.0e})" if theirs else "–"
        )
    ours = results.get("jaxsvm", {}).get(figure)
    return row | {"Speed-up": ratio(fastest_peer(results, figure), ours)}


def cold_and_warm(ours: dict[str, Any]) -> Row:
    row = {"Cold": duration(ours["cold"]), "Warm": duration(ours["warm"])}
    return row | {"Cold − warm": duration(ours["cold"] - ours["warm"])}


def against_target(seconds: float, target: float | None) -> Row:
    met = "–" if target is None else "yes" if seconds <= target else "NO"
    return {"Target": duration(target), "Met": met}


def timing_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours, best = results["jaxsvm"], fastest_peer(results, "warm")
    row = {"Cold": duration(ours["cold"]), "Warm": duration(ours["warm"])}
    if job.group in BASELINES:
        name = BASELINES[job.group]
        return row | {
            name: duration(ours["baseline"]),
            f"Warm ÷ {name.lower()}": ratio(ours["warm"], ours["baseline"]),
            "Converged": "yes" if ours["is_sound"] else "NO",
        }
    if job.group == "gram":
        row |= {"Float32 result": duration(ours["float32"]), "Error": f"{ours['error']:.0e}"}
        return row | {"sklearn or NumPy": duration(best), "Speed-up": ratio(best, ours["warm"])}
    row |= {"Gap": f"{ours['gap']:.1e}", "Peak MiB": round(ours["peak"])}
    row |= contest(results, peers, "warm")
    if job.group == "search":
        row["Cold speed-up"] = ratio(best, ours["cold"])
        pairs = zip(ours["scores"], results.get("sklearn", {}).get("scores", []), strict=False)
        largest = max((abs(a - b) for a, b in pairs), default=None)
        return row | {"Largest score difference": "–" if largest is None else f"{largest:.4f}"}
    if "floor" in ours:
        row |= {
            "Floor": duration(ours["floor"]),
            "Warm ÷ floor": ratio(ours["warm"], ours["floor"]),
        }
    return row


def prediction_row(results: Results, rows: str = "10,000 rows") -> Row:
    ours, one = results["jaxsvm"], results.get("sklearn", {}).get("predict_one")
    many = fastest_peer(results, "predict_many")
    return {
        "Support vectors": ours["support"],
        "1 row": duration(ours["predict_one"]),
        "sklearn": duration(one),
        "1 row ÷ sklearn": ratio(ours["predict_one"], one),
        rows: duration(ours["predict_many"]),
        "Fastest peer": duration(many),
        "Speed-up": ratio(many, ours["predict_many"]),
    }


def published_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours = results["jaxsvm"]
    # One test row of svmguide1 lies within tol of the boundary.
    allowed = {
        "right": int(job.data == "svmguide1"),
        "objective": 1e-5 * ours["objective"],
        "support": 0,
    }
    agrees = all(abs(ours[name] - value) <= allowed[name] for name, value in job.published.items())
    return {
        "Right": f"{ours['right']}/{ours['tested']}",
        "Objective": f"{ours['objective']:.4f}",
        "Support vectors": ours["support"],
        "Gap": f"{ours['gap']:.1e}",
        "Published": ", ".join(f"{name} {value}" for name, value in job.published.items()),
        "Agrees": "yes" if agrees else "NO",
    }


def memory_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours = results["jaxsvm"]
    row = {"Cold": duration(ours["cold"]), "Gap": f"{ours['gap']:.1e}"}
    return row | {"Support vectors": ours["support"], "Peak MiB": round(ours["peak"])}


def first_call_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours = results["jaxsvm"]
    return cold_and_warm(ours) | {"Gap": f"{ours['gap']:.1e}"} | contest(results, peers, "cold")


def probability_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours, theirs = results["jaxsvm"], results.get("sklearn", {})
    return {
        "Cold": duration(ours["cold"]),
        "Warm": duration(ours["warm"]),
        "sklearn": duration(theirs.get("warm")),
        "Speed-up": ratio(theirs.get("warm"), ours["warm"]),
        "Cold speed-up": ratio(theirs.get("cold"), ours["cold"]),
        "Log loss": f"{ours['loss']:.4f}",
        "sklearn's log loss": f"{theirs['loss']:.4f}" if theirs else "–",
    }


def everyday_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours, theirs = results["jaxsvm"], results.get("sklearn", {})
    return {
        "Cold": duration(ours["cold"]),
        "sklearn": duration(theirs.get("cold")),
        **against_target(ours["cold"], theirs["cold"] / 2 + 1 if theirs else None),
        "Score": f"{ours['score']:.4f}",
        "sklearn's score": f"{theirs['score']:.4f}" if theirs else "–",
    }


def reuse_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours = results["jaxsvm"]
    seconds = ours["cold"] if "loading" in ours else ours["cold"] - ours["warm"]
    return {
        **cold_and_warm(ours),
        **against_target(seconds, job.target),
        "Loading": duration(ours.get("loading")),
        "Fastest peer, cold": duration(fastest_peer(results, "cold")),
    }


def compile_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours, after = results["jaxsvm"], job.after.name if job.after else "–"
    return {"After": after, **cold_and_warm(ours), "Finite": "yes" if ours["is_sound"] else "NO"}


def awkward_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours = results["jaxsvm"]
    row = {"Fit": duration(ours["warm"]), "Gap": f"{ours['gap']:.1e}"}
    predictions = prediction_row(results, "Prediction")
    predictions["Prediction speed-up"] = predictions.pop("Speed-up")
    return row | contest(results, peers, "warm") | predictions


def sweep_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours, (X, y) = results.get("jaxsvm", {}), load(job, None)
    accurate = {
        name: figures for name, figures in results.items() if figures["gap"] <= _LARGEST_GAP
    }
    numbers = [f"{name}={value:.3g}" for name, value in job.params.items() if name != "kernel"]
    return {
        "Shape": f"{len(y):,} × {X.shape[1]:,}",
        "Density": f"{X.size / len(y) / X.shape[1]:.2g}",
        "Classes": len(set(y)) if job.model.endswith("SVC") else "–",
        "Model": ", ".join([job.model, job.params["kernel"], *numbers]),
        "Warm": duration(ours["warm"]) if ours else "FAILED",
        "Gap": f"{ours['gap']:.1e}" if ours else "–",
        **contest(results, peers, "warm"),
        "Over peers within the contract": ratio(fastest_peer(accurate, "warm"), ours.get("warm")),
    }


def worst_first(results: Results) -> tuple[float, float]:
    """A sort key: failures, then by speed-up, and then the slowest of those that have no peer."""
    ours = results.get("jaxsvm", {}).get("warm")
    return ((fastest_peer(results, "warm") or math.inf) / ours, -ours) if ours else (0, 0)


ROWS = dict.fromkeys(TITLES, timing_row) | {
    "published": published_row,
    "memory": memory_row,
    "first-call": first_call_row,
    "probability": probability_row,
    "everyday": everyday_row,
    "reuse": reuse_row,
    "compile": compile_row,
    "awkward": awkward_row,
    "sweep": sweep_row,
}


def print_table(title: str, rows: Iterable[tuple[str, Row]]) -> None:
    """Print each row as it arrives, and then the geometric means."""

    def print_line(*cells: Any) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    seen: dict[str, Row] = {}
    for name, row in rows:
        if not seen:
            print(f"\n### {title}\n")
            print_line("Job", *row)
            print_line(*["---"] * (1 + len(row)))
        print_line(name, *row.values())
        seen[name] = row
    left_out = [name for name in _NOT_IN_MEANS if seen.pop(name, None)]
    label = ", without ".join(["Geometric mean", *left_out])
    columns = zip(*(row.values() for row in seen.values()), strict=True)
    ratios = [[cell for cell in column if isinstance(cell, Ratio)] for column in columns]
    if len(seen) > 1 and any(ratios):
        print_line(label, *(Ratio(statistics.geometric_mean(r)) if r else "" for r in ratios))
