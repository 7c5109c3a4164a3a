"""A kernel in its direct form, which never cancels: always, or where a traced program needs it."""

from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.rows import Prepared
from jaxsvm._runtime.executors import Array, Scalar, branch


class Direct(Kernel):
    """Another kernel in its direct form, whose prepared rows are the rows as they were received."""

    kernel: Kernel

    def block(self, left: Prepared, right: Prepared) -> Array:
        return self.kernel.direct_block(left, right)

    @property
    def is_factored(self) -> bool:  # type: ignore[override]
        return self.kernel.is_factored

    def runs_in_numpy(self) -> bool:
        return self.kernel.runs_in_numpy()


class Guarded(Kernel):
    """Another kernel, in a form that a traced program chooses as it runs.

    Its rows are pairs: as they were received, and as prepared. The choice is inside the tile, so
    that the loops around it are compiled once.
    """

    kernel: Kernel
    is_direct: Scalar

    def __post_init__(self) -> None:
        """The flag stays a flag."""

    def block(self, left: Prepared, right: Prepared) -> Array:
        return branch(
            self.is_direct,
            lambda: self.kernel.direct_block(left[0], right[0]),
            lambda: self.kernel.block(left[1], right[1]),
        )
