"""The sizes and loop forms that suit the device being compiled for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

SMALLEST_KERNEL_LOOP = 32
_GPU_MEMBERS = 64  # that run side by side; each holds a tile and a block of the kernel


class Device(NamedTuple):
    is_cpu: bool
    tile_rows: int
    tile_columns: int
    working_set: int  # variables, in a traced program
    host_working_set: int  # and in a leaf, where larger ones make for fewer calls


_CPU = Device(is_cpu=True, tile_rows=2048, tile_columns=256, working_set=512, host_working_set=1024)
_GPU = Device(
    is_cpu=False, tile_rows=65536, tile_columns=1024, working_set=1024, host_working_set=1024
)


def current_device() -> Device:
    """The profile of the device being compiled for. Either profile is correct on any device."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    chosen = abstract or jax.default_device.value or jax.default_backend()
    return _CPU if getattr(chosen, "platform", chosen) == "cpu" else _GPU


@functools.cache
def default_megabytes() -> int:
    """The default working-memory budget in MB: a quarter of an accelerator, or 1,000 on a CPU."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] // 2**22 if stats and "bytes_limit" in stats else 1000


def bucket(size: int, step: int = 64) -> int:
    """The one padding rule: similar sizes round up to the same one, and share compiled code.

    That is to a multiple of `step`, or by an eighth or a quarter; by less for a finer step.
    """
    return round_up(
        size, max(step, 2 ** size.bit_length() * step // (512 if size < 4096 else 1024))
    )


def round_up(size: int, step: int) -> int:
    return max(1, -(-size // step)) * step


def as_one_kernel(function: Callable[..., Any], *args: Any) -> Any:
    """Call a loop of small operations as one native function on a CPU.

    XLA otherwise dispatches each operation of each iteration, which costs ten times the arithmetic.
    Every loop in the function must work on at least `SMALLEST_KERNEL_LOOP` values a pass: XLA gives
    smaller loops this treatment itself, and aborts on one inside another. Long reductions, sorts
    and matrix products are library calls, and cannot be inside either. XLA also aborts on an array
    that the function does not use, so pass every array as an argument.
    """
    if not current_device().is_cpu:
        return function(*args)
    # XLA would move a constant argument inside, and then abort on the unused parameter.
    result = jax.jit(function)(*lax.optimization_barrier(args))
    return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")


def map_members(function: Callable[[Any], Any], members: Any, in_turn: bool = False) -> Any:
    """Map over the leading axis: in turn on a CPU, so that loops end early, else side by side."""
    n_members = len(jax.tree.leaves(members)[0])
    if n_members == 1:
        return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], members)))
    if in_turn or current_device().is_cpu:
        return lax.map(function, members)
    return lax.map(function, members, batch_size=min(n_members, _GPU_MEMBERS))
