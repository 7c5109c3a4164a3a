"""Descriptions of NVIDIA cards, which are all that XLA needs to compile for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec


class Card(NamedTuple):
    name: str
    gibibytes: int
    capability: str
    cores: int
    rates: str
    threads_per_core: int
    shared_kib: tuple[int, int]  # the most for a block, and for a core

    @property
    def default_megabytes(self) -> int:
        """A quarter of the three quarters that XLA takes."""
        return self.gibibytes * 1024 * 3 // 16

    @property
    def mesh(self) -> Mesh:
        text = f"""
        platform_name: "CUDA" device_description_str: "{self.name}" dnn_version_info {{ major: 9 }}
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32
          threads_per_core_limit: {self.threads_per_core} shared_memory_per_block: {48 << 10}
          shared_memory_per_block_optin: {self.shared_kib[0] << 10}
          shared_memory_per_core: {self.shared_kib[1] << 10}
          core_count: {self.cores} {self.rates} device_memory_size: {self.gibibytes << 30}
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          driver_version: "13.0.0" runtime_version: "13.0.0"
          cuda_compute_capability {{ {self.capability} }}
        }}"""
        topology = topologies.get_topology_desc("", "cuda", target_config=text, topology="1x1x1")
        return Mesh(np.array(topology.devices), ("gpu",))

    def as_target(self) -> Any:
        """A context in which jaxsvm takes this card's route, on the CPU."""
        device = self.mesh.abstract_mesh.abstract_device
        return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))

    def compile(self, function: Callable[..., Any], *shapes: Any) -> Any:
        mesh = self.mesh
        whole = NamedSharding(mesh, PartitionSpec())
        kinds = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x), sharding=whole),
            shapes,
        )
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.jit(function).trace(*kinds).lower(lowering_platforms=("cuda",)).compile()


H100 = Card(
    "NVIDIA H100 80GB HBM3", 79, "major: 9 feature_extension: ACCELERATED_FEATURES", 132,
    f"fpus_per_core: 128 clock_rate_ghz: 1.98 memory_bandwidth: {335 * 10**10} "
    f"l2_cache_size: {50 << 20}", 2048, (227, 228),
)  # fmt: skip
T4 = Card(
    "Tesla T4", 15, "major: 7 minor: 5", 40,
    f"fpus_per_core: 64 clock_rate_ghz: 1.59 memory_bandwidth: {32 * 10**10} "
    f"l2_cache_size: {4 << 20}", 1024, (64, 64),
)  # fmt: skip
