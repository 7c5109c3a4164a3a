"""The fused inner loop: all the steps on a block as one Mosaic GPU kernel.

One warpgroup holds the vectors that change in registers, and loads two rows of the matrix a step.
Its only reductions are the two searches, for i and for j: a single entry is read from memory. Under
`vmap` each problem is a program of its own. A CPU interprets the kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxsvm._runtime.device import unsupported_device
from jaxsvm._solvers.steps import MASKED, Block, Lanes, keyed_argmax, run_steps

_WARPGROUP = 128  # threads; a vector's length must be a multiple of it


def solve_fused(matrix: Array, block: Block) -> tuple[Array, Array]:
    if name := unsupported_device():
        raise ValueError(
            f'inner_loop="fused" needs an NVIDIA card, Hopper or newer, and the device is {name}. '
            'Use "portable".'
        )
    size = len(matrix)
    padding = 0, -size % _WARPGROUP  # variables with a box of no width
    block = jax.tree.map(lambda x: jnp.pad(x, padding) if x.ndim else x[None], block)
    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (block.beta, block.max_steps))
    scratch = [plgpu.SMEM(x.shape, x.dtype) for x in (block.g, block.group, block.beta)]
    options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup)
    # With no default branch, any other platform fails to compile and is never interpreted.
    beta, steps = lax.platform_dependent(
        jnp.pad(matrix, padding),
        *block,
        cuda=plgpu.kernel(
            smo_steps, out_type=results, scratch_types=scratch, compiler_params=options
        ),
        # `plgpu.kernel` cannot be interpreted under `vmap`.
        cpu=pl.pallas_call(smo_steps, results, scratch_shapes=scratch, interpret=True),
    )
    return beta[:size], steps[0]


def smo_steps(matrix_ref: Any, *refs: Any) -> None:
    """The kernel. After the matrix come the fields of a `Block`, the results and the scratch."""
    n_inputs = len(Block._fields)
    block = Block(*(ref[0] if ref.shape == (1,) else ref for ref in refs[:n_inputs]))
    beta_ref, steps_ref, *scratch = refs[n_inputs:]

    def share(*vectors: Array) -> tuple[Array, ...]:
        # Threads cannot race: Mosaic puts a barrier before and after the store of a whole vector.
        # It puts none around the store of one entry, so no step makes one.
        for ref, vector in zip(scratch, vectors, strict=True):
            ref[...] = vector
        return tuple(scratch)

    argmax = functools.partial(keyed_argmax, jnp.max)
    lanes = Lanes(lambda ref, place: ref[place], MASKED.put, argmax, share=share)
    beta_ref[...], steps_ref[0] = run_steps(lanes, lambda i: matrix_ref.at[i], block)
