"""Time jaxsvm beside scikit-learn and scikit-learn-intelex, and print Markdown tables.

    python scripts/benchmark.py --data FOLDER                              # everything
    python scripts/benchmark.py search spam --data FOLDER --peers sklearn  # a group and a job
    python scripts/benchmark.py sweep --seed 1 --peers                     # jaxsvm alone
    PYTHONPATH=CHECKOUT python scripts/benchmark.py compile                # another jaxsvm

Each job runs in a new process for each library, with no JAX disk cache. "Cold" is the first call
there, beyond imports, and "warm" the best later one; a slow peer runs once. "Gap" is the KKT gap,
recomputed in float64 NumPy. "Floor" is the time of n × n_SV float32 kernel entries at the rate that
plain JAX reaches here for that kernel and width.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmark_jobs import JOBS, LIBSVM_KERNELS, Job
from benchmark_sweep import sweep
from benchmark_tables import (
    BASELINES,
    PEERS,
    ROWS,
    TITLES,
    Results,
    duration,
    prediction_row,
    print_table,
    worst_first,
)


def peers_of(job: Job, chosen: list[str]) -> list[str]:
    if job.group in (*BASELINES, "published", "memory", "compile"):
        return []
    is_accelerated = job.model != "OneClassSVM" and job.settings["kernel"] in LIBSVM_KERNELS
    has_intelex = is_accelerated and job.group not in ("gram", "everyday", "probability")
    return [peer for peer in chosen if peer == "sklearn" or has_intelex]


def run(job: Job, library: str, folder: Path | None, seed: int) -> dict[str, Any] | str:
    """The figures from a new process, or why there are none."""
    # These two would hold OpenBLAS to older instructions and smaller caches than the machine has.
    limits = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in limits}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    worker = Path(__file__).with_name("benchmark_worker.py")
    command = [sys.executable, worker, job.name, library, *([folder] if folder else [])]
    try:
        process = subprocess.run(
            [*command, f"--seed={seed}"],
            env=environment,
            stdout=subprocess.PIPE,
            timeout=job.time_limit,
        )
    except subprocess.TimeoutExpired:
        return f"stopped after {duration(job.time_limit)}"
    if process.returncode:
        return f"exit {process.returncode}"
    return json.loads(process.stdout.splitlines()[-1])


def parse_arguments() -> argparse.Namespace:
    jobs = JOBS | sweep(0)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{g}: {' '.join(n for n in jobs if jobs[n].group == g)}" for g in TITLES),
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
    parser.add_argument("--seed", type=int, default=0, help="chooses the sweep's cases")
    arguments = parser.parse_args()
    if arguments.seed < 0:
        parser.error("--seed must not be negative")
    if unknown := set(arguments.names) - {*jobs, *TITLES}:
        parser.error(f"no group or job is named {', '.join(sorted(unknown))}; --help lists them")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    return arguments


def print_setting(arguments: argparse.Namespace) -> None:
    packages = ["jax", "scikit-learn"]
    packages += ["scikit-learn-intelex"] if set(arguments.peers) - {"sklearn"} else []
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    source = Path(importlib.util.find_spec("jaxsvm").origin).parent  # workers have the same path
    print(f"{os.cpu_count()} {platform.machine()} cores; jaxsvm from {source}; {versions}.")
    if arguments.data is None:
        print("No --data folder: the data is GENERATED, and the published results are left out.")


def main() -> int:
    arguments = parse_arguments()
    print_setting(arguments)
    names, folder, peers = set(arguments.names or TITLES), arguments.data, list(arguments.peers)
    jobs = [job for job in (JOBS | sweep(arguments.seed)).values() if names & {job.name, job.group}]
    predicted: dict[str, Results] = {}
    failures = []

    def measured(group: str) -> Iterable[tuple[Job, Results]]:
        for job in jobs:
            if job.group != group or (job.published and not folder):
                continue
            results = {}
            for library in ["jaxsvm", *peers_of(job, peers)]:
                if isinstance(figures := run(job, library, folder, arguments.seed), str):
                    failures.append(f"{job.name} ({library}: {figures})")
                    print(f"Failed: {failures[-1]}.", file=sys.stderr)
                else:
                    results[library] = figures
            if arguments.json:
                seed = {"seed": arguments.seed} if group == "sweep" else {}
                with arguments.json.open("a") as file:
                    print(json.dumps({"job": job.name, **seed, **results}), file=file)
            if group in ("fit", "kernel", "sparse") and "jaxsvm" in results:
                predicted[job.name] = results
            if "jaxsvm" in results or group == "sweep":  # there a failure is the worst case
                yield job, results

    for group, title in TITLES.items():
        done = measured(group)
        if group == "sweep":
            title += f" (seed {arguments.seed})"
            done = sorted(done, key=lambda pair: worst_first(pair[1]))
        print_table(title, ((job.name, ROWS[group](job, results, peers)) for job, results in done))
    print_table("Prediction", ((name, prediction_row(predicted[name])) for name in predicted))
    if failures:
        print(f"\nFailed: {', '.join(failures)}.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
