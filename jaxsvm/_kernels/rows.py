"""What a kernel may ask of a set of rows, however they are stored."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax

from jaxsvm._runtime.executors import Array, take
from jaxsvm._runtime.record import Record
from jaxsvm._runtime.resize import resized

Term = Callable[[Array, Array, Array], Array]  # of x, z and γ, feature by feature
Prepared = (
    Any  # what `Kernel.prepare` returns: a pytree of `Rows`, and of arrays with a value a row
)


class Rows(Record):
    """Points, on the host or traced. `weights` below have one value per feature."""

    # Beyond this norm, ‖x‖² − 2x·z + ‖z‖² loses too many of float64's digits.
    largest_expanded_norm: ClassVar[float] = 1e4
    is_sparse: ClassVar[bool] = False
    fits_leaves: ClassVar[bool] = True  # whether compiled code can take them

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        return self.entries.dtype

    @property
    def entries(self) -> Array:
        """The numbers that are stored."""
        raise NotImplementedError

    @property
    def per_row(self) -> Any:
        """The arrays that have a value or a line for each row."""
        raise NotImplementedError

    def with_per_row(self, arrays: Any) -> Self:
        raise NotImplementedError

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, index: Array) -> Self:
        return take_rows(self, index)

    def padded(self, size: int, n_training_rows: int) -> Self:
        """With spare rows. A kernel matrix also gets a column for each spare training row."""
        return self.with_per_row(resized(self.per_row, size))

    def in_own_form(self, queries: "Rows") -> Self:
        """Other rows, stored as these are."""
        return queries  # type: ignore[return-value]

    @property
    def scipy(self) -> Any:
        """These rows of the host as a CSR array."""
        import scipy.sparse  # which `import jaxsvm` does without

        return scipy.sparse.csr_array(self.entries)

    def as_array(self) -> Array:
        return self.entries

    def entry_cost(self) -> float | None:
        """Roughly the nanoseconds of a float32 kernel entry, if the storage is what decides it."""
        return None

    def centre(self, index: Array, gather: Callable[[Array], Array]) -> Array | None:
        """A point among the given rows that no outlier can move; None if rows cannot be shifted."""
        return None

    def shifted(self, centre: Array | None) -> Self:
        return self

    def astype(self, dtype: Any) -> Self:
        raise NotImplementedError

    def mapped(self, function: Callable[[Array], Array]) -> "Rows":
        """The dense rows that a row-wise function makes of these, which it gets as an array."""
        raise NotImplementedError

    def on_columns(self, columns: Array) -> "Rows":
        return self.mapped(lambda values: values.take(columns, axis=1))

    def total(self, function: Callable[[Array], Array], weights: Array) -> Array:
        """Σ weights·function(x) for each row, where function(0) is 0."""
        raise NotImplementedError

    def terms_per_row(self) -> Array | int:
        return self.shape[1]

    def inner_products(self, other: Self, weights: Array) -> Array:
        """Σ weights·x·z for every pair."""
        raise NotImplementedError

    def sum_terms(self, other: Self, term: Term, weights: Array, directly: bool = False) -> Array:
        """Σ term(x, z, weights) for every pair. Unless `directly`, zeros may be skipped."""
        raise NotImplementedError

    def pairwise(self, other: Self, function: Callable[[Array, Array], Array]) -> Array:
        """A JAX function of two dense points, for every pair."""
        raise NotImplementedError

    def values_at(self, columns: Self) -> Array:
        """For rows of a precomputed matrix, their entries in the given columns."""
        raise ValueError("Precomputed() has no formula, so it cannot be called or combined.")

    def largest_values(self) -> Array:
        return abs(self.values_at(self)).max(axis=1)

    def weighted_sum(self, coef: Array) -> Array:
        """Σᵢ coef[i]·row i in float64, as a dense vector."""
        raise NotImplementedError

    def dot(self, vector: Array) -> Array:
        raise NotImplementedError


def _is_rows(node: object) -> bool:
    return isinstance(node, Rows)


def split_rows(prepared: Prepared) -> tuple[Any, Callable[[Any], Prepared]]:
    """The arrays that have an entry per row, and the function that puts others in their place."""
    tree: Any
    nodes, tree = jax.tree.flatten(prepared, is_leaf=_is_rows)

    def join(arrays: Any) -> Prepared:
        pairs = zip(nodes, arrays, strict=True)
        return tree.unflatten([old.with_per_row(x) if _is_rows(old) else x for old, x in pairs])

    return [node.per_row if _is_rows(node) else node for node in nodes], join


def map_rows(function: Callable[[Array], Array], prepared: Prepared) -> Prepared:
    """Select, reorder or pad rows. It is on the path of every round, so it avoids `jax.tree`."""
    if isinstance(prepared, Rows):
        return prepared.with_per_row(map_rows(function, prepared.per_row))
    if isinstance(prepared, tuple | list):
        return type(prepared)([map_rows(function, part) for part in prepared])
    return None if prepared is None else function(prepared)


def take_rows(prepared: Prepared, index: Array) -> Prepared:
    return map_rows(lambda x: take(x, index), prepared)


def first_rows(prepared: Prepared) -> Rows:
    """The `Rows` that every prepared tree starts with."""
    return first_rows(prepared[0]) if isinstance(prepared, tuple | list) else prepared
