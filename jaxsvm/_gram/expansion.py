"""Kernel expansions Σⱼ coefⱼ K(z, xⱼ) over support vectors. Traced, they are differentiable."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm._gram import forms, leaves, tiles
from jaxsvm._gram.dense import matmul
from jaxsvm._gram.tiles import Tiling
from jaxsvm._kernels.base import Kernel
from jaxsvm._kernels.direct import Direct
from jaxsvm._kernels.mapped import maps_rows
from jaxsvm._kernels.rows import Prepared, Rows, first_rows
from jaxsvm._runtime.device import current_device
from jaxsvm._runtime.executors import (
    Array,
    Scalar,
    branch,
    compact,
    leading,
    namespace,
    on_host,
    scattered,
    sort_by_group,
    stand_ins,
    take,
)  # fmt: skip
from jaxsvm._runtime.members import any_member

_EPSILON = 2.0**-22  # twice float32's, for the sum's own rounding
_FEW_ROWS, _FEW_GROUPS = 512, 12
_NARROW, _CACHED_TILE = 16, (512, 512)
_TINY = 1e-15  # its square covers what float32 flushes to zero
_FEWEST_ROUGH_ENTRIES = 2**18
_MARGIN = 1.0  # with a larger error, float32 leaves most labels in doubt


def _times(kernel: Kernel, left: Prepared, right: Prepared, coef: Array) -> Array:
    if coef.ndim == 1:
        return kernel.block_times(left, right, coef)
    values = kernel.block(left, right)
    return matmul(values, coef.astype(values.dtype)).astype(float)


class Expansion:
    """The support vectors with their coefficients, ready for any number of queries.

    With `groups`, each row has a line of coefficients, and each group of rows its own sums.
    """

    def __init__(
        self,
        kernel: Kernel,
        rows: Rows,
        coef: Array,
        is_support: Array,
        groups: Array | None = None,
        n_groups: int = 1,
    ) -> None:
        self.kernel, xp = kernel, namespace(coef, is_support)
        if groups is None and xp is jnp and len(rows) <= _FEW_ROWS:
            # So few rows are all used anyway. The others may hold anything, so none is read.
            places, self.count, self.sizes = stand_ins(is_support), None, None
            self.coef, self.centre = (
                jnp.where(is_support, coef, 0),
                forms.centre_of(rows, places, len(rows)),
            )
        elif groups is None:
            places, self.count = compact(is_support)
            self.coef, self.sizes = leading(take(coef, places), self.count), None
            self.centre = forms.centre_of(rows, places, self.count)
        else:
            places, self.sizes = sort_by_group(xp.where(is_support, groups, n_groups), n_groups)
            self.count = self.sizes.sum()
            self.centre = forms.centre_of(
                rows, places[: self.count if xp is np else None], self.count
            )
            if xp is np:
                places = places[: self.count]
                self.coef = take(coef, places)
            else:
                places, self.coef = self._in_whole_tiles(places, coef)
        is_all = xp is np and np.array_equal(places, np.arange(len(rows)))
        self.rows = rows if is_all else rows.take(places)
        self._source = rows, places
        self._ready: dict[str, Prepared] = {}

    def _in_whole_tiles(self, order: Array, coef: Array) -> tuple[Array, Array]:
        """Pad the groups with zeros, so that each traced tile of columns lies in one group."""
        sizes = self.sizes
        assert sizes is not None
        width = self._width = min(len(order), current_device().tile_columns // 2)
        tile = jnp.arange(-(-len(order) // width) + len(sizes) - 1)
        n_tiles = -(-sizes // width)
        group = jnp.sum(tile[:, None] >= jnp.cumsum(n_tiles)[:-1], axis=1)
        rank = (tile - (jnp.cumsum(n_tiles) - n_tiles)[group])[:, None] * width + jnp.arange(width)
        is_used = (rank < sizes[group, None]).ravel()
        places = take(order, ((jnp.cumsum(sizes) - sizes)[group, None] + rank).ravel() * is_used)
        self._groups, self.count = group, n_tiles.sum() * width
        return places, jnp.where(is_used[:, None], take(coef, places), 0)

    def _prepared(self, dtype: str) -> Prepared:
        if dtype not in self._ready:
            self._ready[dtype] = forms.prepared(self.kernel, self.rows, self.centre, dtype)
        return self._ready[dtype]

    def __call__(
        self, queries: Rows, places: Array | None = None, count: Scalar | None = None
    ) -> Array:
        """The sums in float64: (queries,), or (groups, coefficients of a row, queries).

        The queries may be those at some `places`. Traced, those past `count` may be left at 0.
        """
        chosen, is_on_host = queries if places is None else queries.take(places), on_host(self.coef)
        has_dear_rows = self.rows.is_sparse or maps_rows(self.kernel)  # to prepare
        is_simple = self.kernel.is_factored or forms.is_always_direct(chosen, self.rows)
        if is_on_host or has_dear_rows or is_simple:
            use = functools.partial(self._sums, count, "float64")
            ready = self._prepared("float64") if is_on_host else None
            return forms.in_safe_form(self.kernel, chosen, self.rows, self.centre, use, ready)

        # Each tile reads and prepares its own rows. So neither the sums nor their derivatives copy
        # the rows that are not used, which a program of fixed shapes would otherwise have to.
        def of_tile(left: Rows, right: Rows, coef: Array) -> Array:
            fast = [self.kernel.prepare(rows, self.centre, "float64") for rows in (left, right)]
            # Without the checkpoints, each branch would fill the other's intermediates with zeros.
            return branch(
                any_member(self.kernel.may_cancel(*fast)),
                jax.checkpoint(lambda: _times(Direct(self.kernel), left, right, coef)),
                jax.checkpoint(lambda: _times(self.kernel, fast[0], fast[1], coef)),
            )

        rows, support = self._source
        return self._in_tiles(of_tile, queries, rows, count, len(chosen), (places, support))

    def at(self, rows: Rows, wanted: Array) -> Array:
        """The sums at the rows that `wanted` masks, and 0 at the others."""
        places, count = compact(wanted)
        return scattered(self(rows, places, count).T, places, count, len(wanted)).T

    def _sums(
        self, n_queries: Scalar | None, dtype: str, kernel: Kernel, left: Prepared, right: Prepared
    ) -> Array:
        if self.sizes is None:
            return leaves.product(kernel, left, right, self.coef, n_queries, self.count)
        if on_host(self.coef):
            return self._group_sums_on_host(dtype, kernel, left, right)
        of_tile = functools.partial(_times, kernel)
        return self._in_tiles(of_tile, left, right, n_queries, len(first_rows(left)), (None, None))

    def _in_tiles(
        self,
        of_tile: Callable[[Prepared, Prepared, Array], Array],
        left: Prepared,
        right: Prepared,
        n_needed: Scalar | None,
        n_queries: int,
        lists: tuple[Array | None, Array | None],
    ) -> Array:
        if self.sizes is None:
            height, width = tiles.tile_shape(n_queries, len(self.coef), n_needed is not None)
            # A derivative makes several passes over a tile, so it gains from one that stays in the
            # cache. Wide rows gain more from a tall one.
            if current_device().is_cpu and height > 1024 and self.rows.shape[1] <= _NARROW:
                height, width = _CACHED_TILE
        else:
            height, width = current_device().tile_rows // 2, self._width
        rows, columns = Tiling(height, n_needed, lists[0]), Tiling(width, self.count, lists[1])
        groups = None if self.sizes is None else (self._groups, len(self.sizes))
        sums = tiles.sum_tiles(of_tile, left, rows, right, self.coef, columns, groups)
        return sums if groups is None else sums.transpose(1, 2, 0)

    def _group_sums_on_host(
        self, dtype: str, kernel: Kernel, left: Prepared, right: Prepared
    ) -> Array:
        assert self.sizes is not None
        ends: np.ndarray
        coef, ends = self.coef.astype(dtype, copy=False), np.cumsum(self.sizes)
        sums = np.zeros((len(ends), coef.shape[1], len(first_rows(left))))
        bounds = [0, *ends.tolist()]
        if sums.shape[2] == 1 and len(ends) > _FEW_GROUPS:  # a loop over them would take longer
            import scipy.sparse

            values = leaves.block(kernel, left, right, dtype)[0]
            lines = values, np.arange(len(values), dtype=np.int32), np.array(bounds, np.int32)
            return (scipy.sparse.csr_array(lines, (len(ends), len(values))) @ coef)[..., None]

        def add(rows: slice, columns: slice, values: np.ndarray) -> None:
            first, last = np.searchsorted(ends, [columns.start, columns.stop - 1], "right")
            for group in range(first, last + 1):
                a, b = max(bounds[group], columns.start), min(bounds[group + 1], columns.stop)
                part = values[:, a - columns.start : b - columns.start]
                sums[group, :, rows] += coef[a:b].T @ part.T

        leaves.for_each_block(add, kernel, left, right, dtype, in_strips=True)
        return sums

    def roughly(self, queries: Rows) -> tuple[Array, Array, Array] | None:
        """The sums from float32 kernels, if that could pay, with a bound on their errors.

        The bound is a factor for each query times one for each of a query's sums.
        """
        is_few = len(queries) < 64 or len(queries) * len(self.rows) <= _FEWEST_ROUGH_ENTRIES
        if is_few or self.kernel.is_factored or self._error_of_sums is None:
            return None
        of_queries = forms.error_scales(self.kernel, queries, self.centre)[0] + _TINY  # type: ignore[index]
        if on_host(of_queries) and of_queries.min() * np.min(self._error_of_sums) > _MARGIN:
            return None
        left = forms.prepared(self.kernel, queries, self.centre, "float32")
        sums = self._sums(None, "float32", self.kernel, left, self._prepared("float32"))
        return sums, of_queries, self._error_of_sums

    @functools.cached_property
    def _error_of_sums(self) -> Array | None:
        if (scales := forms.error_scales(self.kernel, self.rows, self.centre)) is None:
            return None
        xp = namespace(self.coef)
        sizes = (abs(self.coef).T + _TINY**2) * (scales[0] + _TINY)
        terms = _EPSILON * xp.where(self.coef != 0, sizes.T, 0)
        if self.sizes is None:
            return terms.sum() + _TINY
        if xp is jnp:
            of_tiles = terms.reshape(len(self._groups), self._width, -1).sum(axis=1)
            return jax.ops.segment_sum(of_tiles, self._groups, len(self.sizes)) + _TINY
        parts = np.split(terms, np.cumsum(self.sizes)[:-1])
        return np.array([part.sum(axis=0) for part in parts]) + _TINY
