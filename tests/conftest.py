"""Shared set-up. Being here also puts `reference` on the path of every test folder."""

import gc
import os
import signal
import tempfile
from pathlib import Path

import jax
import pytest


def pytest_configure(config):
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


@pytest.fixture(autouse=True)
def _bound_memory_maps():
    """A compiled fit holds about 800 memory maps, and Linux aborts a process at 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
