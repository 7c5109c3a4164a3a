"""Shared set-up. Being here also puts `reference` and the other helpers on the path."""

import os
import signal
import subprocess
import sys
import tempfile

import jax
import pytest

from jaxsvm._runtime import device


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-profile", action="store_true", help="take a GPU's sizes and routes on the CPU"
    )


def pytest_configure(config):
    # The first process would otherwise take 75% of a card. Subprocesses inherit this.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if config.getoption("--gpu-profile"):
        device._CPU = device._GPU  # unlike JAX's contexts, this holds in every thread
    # A background job starts with SIGINT ignored, and Python then never raises KeyboardInterrupt.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Two workers on two cores: OpenBLAS's spinning threads would starve each other.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Compilation is most of the run, so workers and subprocesses share one cache, new each time.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="jaxsvm-tests-")
        config.add_cleanup(folder.cleanup)
        for name, value in [
            ("jax_compilation_cache_dir", folder.name),
            ("jax_persistent_cache_min_compile_time_secs", 0.1),
        ]:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)


@pytest.fixture
def x64():
    """Turn JAX's 64-bit flag on for one test."""
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that gains the name of each program that JAX lowers during the test."""
    names = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def on_cpu():
    """Skip a test of what only a CPU does."""
    if not device.current_device().is_cpu:
        pytest.skip("Only a CPU takes this route.")


@pytest.fixture
def not_simulated(pytestconfig):
    """Skip, under --gpu-profile alone, a test that takes a CPU minutes by a GPU's routes."""
    if pytestconfig.getoption("--gpu-profile"):
        pytest.skip("A CPU is too slow at a GPU's steps.")


@pytest.fixture
def run_script(tmp_path):
    """Run Python code in a new process, and return what it prints. A hang fails the test."""

    def run(code, *arguments, timeout=300):
        (script := tmp_path / "script.py").write_text(code, "utf-8")
        command = [sys.executable, script, *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        assert ended.returncode == 0, ended.stderr[-3000:]
        return ended.stdout

    return run
