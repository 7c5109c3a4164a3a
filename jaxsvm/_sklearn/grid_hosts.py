"""Divide a grid's candidates among the hosts, and pool their scores."""

import collections
import zlib

import numpy as np

from jaxsvm._sklearn.grid_plan import Candidate
from jaxsvm._sklearn.grid_results import Ledger
from jaxsvm._sklearn.grid_tables import Split
from jaxsvm._sklearn.hosts import Hosts


class GridHosts(Hosts):
    def candidates_of(self, candidates: list[Candidate]) -> list[Candidate]:
        """This host's candidates. Those of a kernel stay together."""
        if self.is_alone:
            return candidates
        by_kernel = collections.defaultdict(list)
        for candidate in candidates:
            by_kernel[candidate.kernel_key].append(candidate)
        return self.share_of([each for members in by_kernel.values() for each in members])

    def exchange(self, ledger: Ledger, share: list[Candidate], splits: list[Split]) -> None:
        """Complete the ledger with the other hosts' entries."""
        if self.is_alone:
            return
        if not self.agree([zlib.crc32(np.concatenate(split).tobytes()) for split in splits]):
            raise ValueError("The hosts split the rows differently. Give cv a random_state.")
        for entry in self.pooled(lambda: ledger.entries([each.number for each in share])):
            ledger.enter(entry)
