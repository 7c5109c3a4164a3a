"""Divide work among the hosts of a `jax.distributed` run, and pool their results."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxsvm._runtime.pool import Devices

_MESSAGE_BYTES = 2**26


class Hosts:
    """The processes that own the given devices. Unless all are this one's, every host must call."""

    def __init__(self, devices: Devices) -> None:
        self._owners = [device.process_index for device in devices or ()]
        self.local_devices = [d for d in devices or () if d.process_index == jax.process_index()]
        self.is_alone = len(self.local_devices) == len(self._owners)
        if not self.is_alone and len(set(self._owners)) < jax.process_count():
            raise ValueError("devices must be this host's own, or include some of every host's.")

    def share_of[T](self, items: Sequence[T]) -> list[T]:
        """This host's run of the items, in proportion to its devices."""
        if self.is_alone:
            return list(items)
        owner = np.sort(self._owners)[np.arange(len(items)) * len(self._owners) // len(items)]
        return [items[i] for i in np.flatnonzero(owner == jax.process_index()).tolist()]

    def agree(self, value: object) -> bool:
        """Whether every host has an equal value."""
        return self.is_alone or all(theirs == value for theirs in self.pooled(lambda: [value]))

    def pooled[T](self, compute: Callable[[], list[T]]) -> list[T]:
        """Every host's list, joined. If one host raises, all do, so that none is left waiting."""
        if self.is_alone:
            return compute()
        try:
            message = pickle.dumps(compute())
        except Exception as error:
            _gather(pickle.dumps(f"Host {jax.process_index()} failed: {error}"))
            raise
        parts = _gather(message)
        if failure := next((part for part in parts if isinstance(part, str)), None):
            raise RuntimeError(failure)
        return [item for part in parts for item in part]


def _gather(message: bytes) -> list[Any]:
    """What each host pickled. It crosses the devices a piece at a time."""
    received = [bytearray() for _ in range(jax.process_count())]
    for start in range(0, 2**63, _MESSAGE_BYTES):
        piece = message[start : start + _MESSAGE_BYTES]
        if not (longest := process_allgather(np.int32(len(piece))).max()):
            break
        pieces = process_allgather(np.frombuffer(piece.ljust(longest), np.uint8))
        for whole, theirs in zip(received, pieces, strict=True):
            whole += theirs.tobytes()
    return [pickle.loads(whole) for whole in received]  # which ignores the padding
