"""Kernel rows kept for reuse, where an entry costs much more to compute than to read."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm._core.device import current_device
from jaxsvm._core.record import Record
from jaxsvm._gram.matrix import Computed, Matrix, Stored, compact
from jaxsvm._gram.rows import take

_DEAR_ENTRY = 1.2  # nanoseconds; below it, touching fresh memory costs more than it saves
_MOST_ENTRIES = 2**27  # the cache is zeroed before use, so a larger one would slow easy fits
_ROWS_PER_FILL = 64


class RowCache(Record):
    """Rows are added until it is full and never evicted: most are needed to the end."""

    values: Array  # (slots, n)
    slot_of: Array  # per row; −1 if it has none
    used: Array

    @classmethod
    def suited_to(cls, matrix: Matrix, memory: int) -> "RowCache | None":
        """An empty cache within half of `memory` MB, if one would pay."""
        if not (isinstance(matrix, Computed) and current_device().is_cpu) or matrix.shards.axes:
            return None
        n = matrix.size
        slots = min(max(3072, n // 5), n + _ROWS_PER_FILL, min(_MOST_ENTRIES, memory * 2**17) // n)
        if matrix.entry_cost < _DEAR_ENTRY or min(slots, n) <= 512:
            return None
        return cls(jnp.zeros((slots, n), matrix.dtype), jnp.full(n, -1, jnp.int32), jnp.int32(0))

    def for_part(self, part: Matrix) -> "RowCache | None":
        """An empty cache for a part of this one's matrix, and no larger than this one."""
        return self.suited_to(part, self.values.size // 2**17)

    def multiply(
        self, matrix: Computed, columns: Array, weights: Array
    ) -> tuple["RowCache", Array]:
        """The cache with the rows that were missing, and `matrix.multiply(columns, weights)`."""
        is_missing = (weights != 0) & (take(self.slot_of, columns) < 0)
        missing, _, count = compact(columns, is_missing, _ROWS_PER_FILL)

        def has_work(carry: tuple[RowCache, Array]) -> Array:
            cache, done = carry
            return (done < count) & (cache.used + _ROWS_PER_FILL <= len(cache.values))

        def fill(carry: tuple[RowCache, Array]) -> tuple[RowCache, Array]:
            cache, done = carry
            index = lax.dynamic_slice_in_dim(missing, done, _ROWS_PER_FILL)
            places = jnp.arange(_ROWS_PER_FILL, dtype=jnp.int32)
            values = lax.dynamic_update_slice_in_dim(
                cache.values, matrix.rows_at(index), cache.used, 0
            )
            index = jnp.where(done + places < count, index, matrix.size)
            slot_of = cache.slot_of.at[index].set(cache.used + places, mode="drop")
            added = jnp.minimum(count - done, _ROWS_PER_FILL)
            return RowCache(values, slot_of, cache.used + added), done + added

        cache = lax.while_loop(has_work, fill, (self, jnp.int32(0)))[0]
        slots = take(cache.slot_of, columns)
        kept = Stored(cache.values).multiply(slots.clip(0), jnp.where(slots >= 0, weights, 0))
        return cache, kept + matrix.multiply(columns, jnp.where(slots >= 0, 0, weights))
