"""Compiled programs, and the two states of a process in which XLA would abort or hang."""

import functools
import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxsvm._runtime import pool
from jaxsvm._runtime.device import current_device

_MAPS, _MAP_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_SPARE_MAPS = 3000  # the largest of our programs takes about 700
# Higher levels take longer, and vectorise the kernels' sums over features far worse.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
# Timing rival kernels on the card takes longer than most fits, and its choices vary between runs.
_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_programs: list[Any] = []
_has_used_xla = _has_lost_xla = False


def program(function: Callable[..., Any], static_argnums: Any = ()) -> Callable[..., Any]:
    """`jax.jit` for a function that the host calls. Other threads may run while it does."""

    @functools.wraps(function)
    def traced(*args: Any) -> Any:
        make_room_to_compile()
        return function(*args)

    for_cpu = jax.jit(traced, static_argnums=static_argnums, compiler_options=_CPU_OPTIONS)
    for_others = jax.jit(traced, static_argnums=static_argnums, compiler_options=_GPU_OPTIONS)
    _programs.extend([for_cpu, for_others])

    @functools.wraps(function)
    def call(*args: Any, wait: bool = True) -> Any:
        require_xla()
        result = (for_cpu if current_device().is_cpu else for_others)(*args)  # this only starts it
        if wait:
            with pool.outside_python:
                jax.block_until_ready(result)
        return result

    return call


def make_room_to_compile() -> None:
    """Each CPU program holds memory maps, and LLVM aborts the process when Linux has no more."""
    if _free_maps() > _SPARE_MAPS:
        return
    for jitted in _programs:
        jitted.clear_cache()
    gc.collect()
    if _free_maps() <= _SPARE_MAPS:
        raise RuntimeError(
            "This process holds so many compiled programs that Linux is about to refuse it more "
            "memory maps. Call jax.clear_caches(), or jit one function and reuse it."
        )


def _free_maps() -> float:
    if not (_MAPS.exists() and _MAP_LIMIT.exists()):
        return float("inf")
    return int(_MAP_LIMIT.read_text()) - _MAPS.read_bytes().count(b"\n")


def has_lost_xla() -> bool:
    """Whether this process was forked from one that had started XLA, whose threads it lacks."""
    return _has_lost_xla


def require_xla() -> None:
    """Call this before any use of XLA."""
    _note_use()
    if _has_lost_xla:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started. Start workers with "
            "the spawn method, as in multiprocessing.get_context('spawn').Pool()."
        )


def _note_use(*_: Any, **__: Any) -> None:
    global _has_used_xla
    _has_used_xla = True


def _after_fork() -> None:
    global _has_lost_xla
    _has_lost_xla = _has_used_xla


jax.monitoring.register_event_duration_secs_listener(_note_use)  # which hears the user compile too
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
