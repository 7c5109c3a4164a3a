"""The sizes and loop forms that suit the device being compiled for."""

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

SMALLEST_KERNEL_LOOP = 32
_n_sharing = contextvars.ContextVar("n_sharing", default=1)


class Device(NamedTuple):
    is_cpu: bool
    tile_rows: int
    tile_columns: int
    working_set: int  # variables, in a traced program
    host_working_set: int  # and in a leaf, where larger ones make for fewer calls
    stored_rows: int  # of a stored matrix, that one leaf can work on whole
    exact_rows: int  # up to here, a traced fit stores K in float64 and never uses float32
    slice_steps: int  # that SMO takes in about a second


_CPU = Device(True, 2048, 256, 512, 1024, 6144, exact_rows=1024, slice_steps=4_000_000)
_GPU = Device(False, 16384, 1024, 1024, 1024, 0, exact_rows=128, slice_steps=100_000)


def current_device() -> Device:
    """The profile of the device being compiled for. Either profile is correct on any device."""
    return _CPU if platform() == "cpu" else _GPU


def platform() -> str:
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    chosen = abstract or jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen)


def unsupported_device() -> str | None:
    """The device being compiled for, if it can neither run nor interpret the fused loop."""
    chosen = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        chosen = jax.local_devices(backend=chosen)[0]
    if chosen.platform == "cpu":
        return None
    # A mesh gives only the name of its devices, which may not be in this machine.
    name = chosen.device_kind
    card = next((each for each in jax.local_devices() if each.device_kind == name), chosen)
    if capability := getattr(card, "compute_capability", None):  # "9.0", or AMD's "gfx942"
        return None if re.fullmatch(r"(9|\d\d)\.\d+", capability) else name
    return None if re.match(r"NVIDIA G?[HB]\d", name) else name


def chosen_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def default_megabytes() -> int:
    """The default working-memory budget in MB: a quarter of an accelerator's pool, or 1,000."""
    return 1000 if current_device().is_cpu else _quarter_of_pool(chosen_device())


@functools.cache
def _quarter_of_pool(device: Any) -> int:
    return (device.memory_stats() or {}).get("bytes_limit", 4000 * 2**20) // 2**22


@contextlib.contextmanager
def shared_by(count: int) -> Iterator[None]:
    """A context for one of that many threads or lanes, which divide every budget between them."""
    token = _n_sharing.set(_n_sharing.get() * count)
    try:
        yield
    finally:
        _n_sharing.reset(token)


def own_share(megabytes: float) -> float:
    return megabytes / _n_sharing.get()


def bucket(size: int, step: int = 64) -> int:
    """The one padding rule: similar sizes round up to the same one, and share compiled code.

    That is to a multiple of `step`, or by an eighth or a quarter; by less for a finer step.
    """
    return round_up(
        size, max(step, 2 ** size.bit_length() * step // (512 if size < 4096 else 1024))
    )


def leaf_rows(n: int) -> int:
    """The side of the square whose memory the host's inner loop reads a matrix of `n` rows from."""
    device = current_device()
    return device.host_working_set if n <= device.host_working_set else device.stored_rows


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
