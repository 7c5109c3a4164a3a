"""Compile the fused kernel for an H100, with no GPU, and count what one step does in its PTX.

Needs the packages that `gpu_compile.py` names. Fails if a step has more than four reductions, or if
it both writes and reads shared memory between two barriers, where threads could race. Mosaic's
message that `nvdisasm` is missing does no harm.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import jax
from gpu_cards import H100

from jaxsvm._solvers.inner_loop import _inner_loop

MOST_REDUCTIONS = 4


def kernel_ptx(size: int, dtype: str) -> str:
    shapes = jax.ShapeDtypeStruct((size, size), dtype), jax.ShapeDtypeStruct((9, size), "float64")
    with tempfile.TemporaryDirectory() as folder, jax.enable_x64():
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        H100.compile(lambda *arrays: _inner_loop("fused", *arrays), *shapes)
        (path,) = Path(folder).glob("*.ptx")
        return path.read_text("utf-8")


def count_step(ptx: str) -> dict[str, int]:
    """The step is the kernel's one loop: from a label to the branch back to it."""
    ((_, step),) = re.findall(r"^(\$\w+):(.*)bra(?:\.uni)?\s+\1;", ptx, re.MULTILINE | re.DOTALL)
    first, *middle, last = re.split(r"\bbar(?:rier)?\.sync", step)
    stretches = [*middle, last + first]  # between barriers; the end of a step runs into the next
    return {
        "reductions": sum("shfl.sync.bfly" in text or "redux.sync" in text for text in stretches),
        "barriers": len(stretches),
        "possible races": sum("st.shared" in text and "ld.shared" in text for text in stretches),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1024], help="of the working set")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"jax {jax.__version__}, one fused step, compiled for an H100 and not run")
    is_sound = True
    for size in options.sizes:
        for dtype in ("float32", "float64"):
            counts = count_step(kernel_ptx(size, dtype))
            print(f"{size} variables, {dtype}:", ", ".join(f"{n} {k}" for k, n in counts.items()))
            is_sound &= 0 < counts["reductions"] <= MOST_REDUCTIONS and not counts["possible races"]
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
