"""What each way of deploying one model costs: its file, a new process's start, and predictions.

    python scripts/deploy_benchmark.py [--data FOLDER]

The model is the benchmark's `spam`. "Start" is the imports, the loading and a first prediction of
one row. The other times are the best of 20 calls.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import joblib
import numpy as np
from benchmark_jobs import JOBS, load
from benchmark_tables import duration, print_table
from skl2onnx import to_onnx

import jaxsvm as js

# Each defines `predict` from the file at `path`.
LOADERS = {
    "save": "import jaxsvm; predict = jaxsvm.load(path).predict",
    "joblib": "import joblib; predict = joblib.load(path).predict",
    "to_sklearn": "import joblib; predict = joblib.load(path).predict",
    "ONNX": "import onnxruntime; session = onnxruntime.InferenceSession(path)\n"
    "predict = lambda X: session.run(None, {'X': X})",
    "jax.export": "import jax; exported = jax.export.deserialize(open(path, 'rb').read())\n"
    "predict = lambda X: np.asarray(exported.call(X))",
}
SERVER = """
import json, sys, time, timeit
path, start = sys.argv[1], time.perf_counter()
import numpy as np
X = np.load("rows.npy")
{loader}
predict(X[:1])
times = [time.perf_counter() - start]
times += [min(timeit.repeat(lambda: predict(Z), number=1, repeat=20)) for Z in (X[:1], X)]
print(json.dumps(times))
"""


def write_files(folder: Path, data: Path | None) -> None:
    job = JOBS["spam"]
    X, y = load(job, data)
    X, y = X.astype(np.float32), np.where(y == y.max(), 1, -1)
    np.save(folder / "rows.npy", X[:2000])
    model = js.SVC(**job.params).fit(X, y)
    js.save(model, folder / "save")
    joblib.dump(model, folder / "joblib")
    joblib.dump(model.to_sklearn(), folder / "to_sklearn")
    graph = to_onnx(model.to_sklearn(), X[:1], options={"zipmap": False})
    (folder / "ONNX").write_bytes(graph.SerializeToString())
    pure = js.fit_svc(model.kernel_, X, y, model.C)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {X.shape[1]}"), np.float32)
    exported = jax.export.export(jax.jit(pure.decision_function))(rows)
    (folder / "jax.export").write_bytes(exported.serialize())


def costs(folder: Path, way: str) -> dict[str, str]:
    command = [sys.executable, "-c", SERVER.format(loader=LOADERS[way]), way]
    times = json.loads(subprocess.check_output(command, cwd=folder))
    timed = zip(["Start", "1 row", "2,000 rows"], map(duration, times), strict=True)
    return {"File": f"{(folder / way).stat().st_size / 1e3:.0f} kB", **dict(timed)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with spambase.npz (default: generated)")
    with tempfile.TemporaryDirectory() as name:
        write_files(folder := Path(name), parser.parse_args().data)
        print_table("Deploying", ((way, costs(folder, way)) for way in LOADERS))
