"""Divide a grid's candidates among the hosts of a `jax.distributed` run, and pool their scores."""

import collections
import json
import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxsvm._runtime.pool import Devices
from jaxsvm._sklearn.grid_plan import Candidate
from jaxsvm._sklearn.grid_results import Ledger
from jaxsvm._sklearn.grid_tables import Split


class Hosts:
    """The processes that own the given devices. Unless all are this one's, every host must call."""

    def __init__(self, devices: Devices) -> None:
        self._owners = [device.process_index for device in devices or ()]
        self.local_devices = [d for d in devices or () if d.process_index == jax.process_index()]
        self._is_alone = len(self.local_devices) == len(self._owners)
        if not self._is_alone and len(set(self._owners)) < jax.process_count():
            raise ValueError("devices must be this host's own, or include some of every host's.")

    def share_of(self, candidates: list[Candidate]) -> list[Candidate]:
        """This host's candidates, in proportion to its devices. Those of a kernel stay together."""
        if self._is_alone:
            return candidates
        by_kernel = collections.defaultdict(list)
        for candidate in candidates:
            by_kernel[candidate.kernel_key].append(candidate)
        ordered = [candidate for members in by_kernel.values() for candidate in members]
        owner = np.sort(self._owners)[np.arange(len(ordered)) * len(self._owners) // len(ordered)]
        return [ordered[i] for i in np.flatnonzero(owner == jax.process_index())]

    def exchange(self, ledger: Ledger, share: list[Candidate], splits: list[Split]) -> None:
        """Complete the ledger with the other hosts' entries."""
        if self._is_alone:
            return
        digest = [zlib.crc32(np.concatenate(split).tobytes()) for split in splits]
        reports = _gather([digest, ledger.entries([candidate.number for candidate in share])])
        for their_digest, entries in reports:
            if their_digest != digest:
                raise ValueError("The hosts split the rows differently. Give cv a random_state.")
            for entry in entries:
                ledger.enter(entry)


def _gather(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    longest = process_allgather(np.int32(len(text))).max()
    texts = process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(each.tobytes()) for each in texts]
