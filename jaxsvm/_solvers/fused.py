"""The fused inner loop: all the steps on a block as one Mosaic GPU kernel.

One warpgroup holds the block's vectors in registers and loads two rows of the matrix a step. Under
`vmap` each problem is a program of its own. Without a CUDA device the kernel is interpreted.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxsvm._solvers.steps import MASKED, Block, run_steps

_WARPGROUP = 128  # threads; a vector's length must be a multiple of it


def is_card_too_old() -> bool:
    capability = getattr(jax.devices()[0], "compute_capability", "")
    return bool(re.fullmatch(r"[1-8]\.\d", capability))


def solve_fused(matrix: Array, block: Block) -> tuple[Array, Array]:
    if is_card_too_old():
        raise ValueError('inner_loop="fused" needs a Hopper card or newer. Use "portable".')
    size = len(matrix)
    padding = 0, -size % _WARPGROUP  # variables with a box of no width
    block = jax.tree.map(lambda x: jnp.pad(x, padding) if x.ndim else x[None], block)
    leaves, tree = jax.tree.flatten(block)

    def smo_steps(matrix_ref: Any, *refs: Any) -> None:
        *inputs, beta_ref, steps_ref = refs
        values = [ref[0] if ref.shape == (1,) else ref[...] for ref in inputs]
        loaded = jax.tree.unflatten(tree, values)
        beta_ref[...], steps_ref[0] = run_steps(MASKED, lambda i: matrix_ref[i], loaded)

    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (block.beta, block.max_steps))
    options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup)
    beta, steps = lax.platform_dependent(
        jnp.pad(matrix, padding),
        *leaves,
        cuda=plgpu.kernel(smo_steps, out_type=results, compiler_params=options),
        # `plgpu.kernel` cannot be interpreted under `vmap`.
        default=pl.pallas_call(smo_steps, results, interpret=True),
    )
    return beta[:size], steps[0]
