"""Several CPU devices, which JAX gives only to a process that asks before its first computation."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import reference

import jaxsvm as js

HERE = Path(__file__).parent
# Devices that share cores would starve each other's BLAS threads.
ON_CPU = {**os.environ, "JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}

SAVE_RESULTS = """
from jax.experimental.multihost_utils import process_allgather

assert len(X.addressable_shards) == 1 and model.coef.addressable_shards[0].data.shape == (500,)
X, y, coef, predicted = process_allgather((X, y, model.exact_coef, predicted), tiled=True)
coef = coef.high.astype(float) + coef.low
np.savez(f"{rank}.npz", X=X, y=y, coef=coef, intercept=model.intercept, predicted=predicted)
"""


def test_four_devices_in_one_process():
    command = [sys.executable, "-m", "pytest", "-q", HERE / "four_devices.py"]
    assert subprocess.run(command, env=ON_CPU | {"JAX_NUM_CPU_DEVICES": "4"}).returncode == 0


def test_the_manuals_example_with_one_device(run_script):
    page = (HERE.parents[1] / "docs" / "devices.md").read_text("utf-8")
    example = re.search(r"## Several devices.*?```python\n(.*?)```", page, re.DOTALL)[1]
    example, n_removed = re.subn(r".*jax_num_cpu_devices.*", "", example)
    assert n_removed == 1
    before = "import jax; jax.config.update('jax_platforms', 'cpu'); import jaxsvm as js\n"
    after = "assert jax.device_count() == 1 and np.mean(np.asarray(model.predict(rows)) == y) > 0.9"
    run_script(before + example + after)


def test_the_manuals_example_in_two_processes(tmp_path):
    page = (HERE.parents[1] / "docs" / "devices.md").read_text("utf-8")
    example = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example + SAVE_RESULTS, "utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = {k: v for k, v in ON_CPU.items() if not k.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen([sys.executable, "train.py", address, "2", rank], cwd=tmp_path, env=direct)
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in "01")
    np.testing.assert_equal(first, second)
    kernel, X, coef = js.RBF(0.5), first["X"], first["coef"]
    reference.assert_optimal("svc", kernel, X, first["y"], coef, C=10.0)
    values = reference.expansion(kernel, X, coef) + first["intercept"]
    np.testing.assert_array_equal(first["predicted"], np.sign(values))
