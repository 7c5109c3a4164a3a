"""Time jaxsvm beside scikit-learn and scikit-learn-intelex, and print Markdown tables.

    python scripts/benchmark.py --data FOLDER                         # everything
    python scripts/benchmark.py --data FOLDER search spam --peers sklearn

Each job runs in a new process for each library. "Cold" is the first call there and "warm" the best
later one; a slow peer runs once. "Gap" is the KKT gap, recomputed in float64 NumPy. "Floor" is the
time of n × n_SV float32 kernel entries at the rate measured here for that kernel and width.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmark_jobs import GROUPS, JOBS, LIBSVM_KERNELS, Job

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
    "gradient": "A held-out loss with its gradient in gamma and C",
    "published": "Published results",
    "memory": "Peak memory with cache_size=500, on generated data",
}
BASELINES = {"jit": "Estimator", "vmap": "Loop", "gradient": "Loss alone"}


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


def peers_of(job: Job, chosen: list[str]) -> list[str]:
    if job.group in (*BASELINES, "published", "memory"):
        return []
    is_accelerated = job.model != "OneClassSVM" and job.settings["kernel"] in LIBSVM_KERNELS
    return [
        peer for peer in chosen if peer == "sklearn" or (is_accelerated and job.group != "gram")
    ]


def run(job: Job, library: str, folder: Path | None) -> dict[str, Any] | None:
    # These two would hold OpenBLAS to older instructions and smaller caches than the machine has.
    limits = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in limits}
    worker = Path(__file__).with_name("benchmark_worker.py")
    command = [sys.executable, str(worker), job.name, library, *([str(folder)] if folder else [])]
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        print(f"{job.name} failed with {library} (exit {process.returncode}).", file=sys.stderr)
        return None
    return json.loads(process.stdout.splitlines()[-1])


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
    for peer in peers:
        theirs = results.get(peer)
        row[f"{peer} (gap)"] = (
            f"{duration(theirs['warm'])} ({theirs['gap']:.0e})" if theirs else "–"
        )
    row["Speed-up"] = ratio(best, ours["warm"])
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


def prediction_row(results: Results) -> Row:
    ours, one = results["jaxsvm"], results.get("sklearn", {}).get("predict_1")
    many = fastest_peer(results, "predict_10000")
    return {
        "Support vectors": ours["support"],
        "1 row": duration(ours["predict_1"]),
        "sklearn": duration(one),
        "1 row ÷ sklearn": ratio(ours["predict_1"], one),
        "10,000 rows": duration(ours["predict_10000"]),
        "Fastest peer": duration(many),
        "Speed-up": ratio(many, ours["predict_10000"]),
    }


def published_row(job: Job, ours: dict[str, Any]) -> Row:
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


def main_row(job: Job, results: Results, peers: list[str]) -> Row:
    ours = results["jaxsvm"]
    if job.published:
        return published_row(job, ours)
    if job.group != "memory":
        return timing_row(job, results, peers)
    row = {"Cold": duration(ours["cold"]), "Gap": f"{ours['gap']:.1e}"}
    return row | {"Support vectors": ours["support"], "Peak MiB": round(ours["peak"])}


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
    # heart takes milliseconds, so it measures the cost of a call and not of the solver.
    label = "Geometric mean, without heart" if seen.pop("heart", None) else "Geometric mean"
    columns = zip(*(row.values() for row in seen.values()), strict=True)
    ratios = [[cell for cell in column if isinstance(cell, Ratio)] for column in columns]
    if len(seen) > 1 and any(ratios):
        print_line(label, *(Ratio(statistics.geometric_mean(r)) if r else "" for r in ratios))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{g}: {' '.join(n for n in JOBS if JOBS[n].group == g)}" for g in GROUPS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    installed = PEERS if importlib.util.find_spec("sklearnex") else PEERS[:1]
    parser.add_argument("names", nargs="*", metavar="NAME", help="groups or jobs (default: all)")
    parser.add_argument("--data", type=Path, help="a folder of NAME.npz files and text/*.dat")
    parser.add_argument(
        "--peers", nargs="*", choices=installed, default=installed,
        help="the libraries to compare with (default: all that are installed); may be empty",
    )  # fmt: skip
    parser.add_argument("--json", type=Path, help="append every figure to this file, a job a line")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*JOBS, *GROUPS}:
        parser.error(f"no group or job is named {', '.join(sorted(unknown))}; --help lists them")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names, folder, peers = set(arguments.names or GROUPS), arguments.data, list(arguments.peers)
    packages = ["jaxsvm", "jax", "scikit-learn"]
    packages += ["scikit-learn-intelex"] if set(peers) - {"sklearn"} else []
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{os.cpu_count()} {platform.machine()} cores; {versions}.")
    if folder is None:
        print("No --data folder: the data is GENERATED, and the published results are left out.")
    done: dict[str, Results] = {}
    failures = []

    def rows(jobs: list[Job]) -> Iterable[tuple[str, Row]]:
        for job in jobs:
            runs = {name: run(job, name, folder) for name in ["jaxsvm", *peers_of(job, peers)]}
            failures.extend(f"{job.name} ({name})" for name in runs if runs[name] is None)
            results = {name: figures for name, figures in runs.items() if figures}
            if arguments.json:
                with arguments.json.open("a") as file:
                    print(json.dumps({"job": job.name, **results}), file=file)
            if "jaxsvm" in results:
                done[job.name] = results
                yield job.name, main_row(job, results, peers)

    for group in GROUPS:
        jobs = [job for job in JOBS.values() if job.group == group and names & {job.name, group}]
        print_table(TITLES[group], rows([job for job in jobs if folder or not job.published]))
    predicted = (name for name in done if "predict_1" in done[name]["jaxsvm"])
    print_table("Prediction", ((name, prediction_row(done[name])) for name in predicted))
    if failures:
        print(f"\nFailed: {', '.join(failures)}.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
