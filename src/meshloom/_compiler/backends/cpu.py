"""Processors. Between processes their collectives are Gloo's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._cluster.processor import own_flags
from meshloom._compiler.backends import Backend
from meshloom._compiler.lower.collectives import Group, from_wire, widened

# Up to this size, the round trips of a message cost more than a copy of it.
_SHORT_BYTES = 2**20


class _Group(Group):
    moves_any_dimension = False

    def sums_narrow(self, kind: str) -> bool:
        return kind == "reduce_scatter" and self.mesh.across_hosts

    def to_wire(self, array: Any) -> Any:
        """XLA widens narrow floats unless they are bits."""
        array = super().to_wire(array)
        is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4 and array.dtype != np.float16
        return array.view(f"uint{8 * array.dtype.itemsize}") if is_narrow else array

    def pieces(self, joined: Any, sizes: Sequence[int]) -> Sequence[Any]:
        if len(set(sizes)) == len(sizes):
            return super().pieces(joined, sizes)
        # XLA compiles equal kernels once, but each slice that it fuses into one makes that another. Starts that come
        # out of a three-way branch are operands to it, not constants. The branch reads the array so that it is
        # scheduled beside it; elsewhere it raised the peak memory.
        known = list(np.cumsum([0, *sizes[:-1]], dtype=np.int32))
        starts = lax.switch(joined[(0,) * joined.ndim].astype(bool).astype(np.int32), [lambda: known] * 3)
        pairs = zip(starts, sizes, strict=True)
        return [
            lax.dynamic_slice_in_dim(joined, *pair, joined.ndim - 1, allow_negative_indices=False) for pair in pairs
        ]

    def stacked(self, tile: Any) -> Any:
        if not self.swaps:
            return super().stacked(tile)
        is_own = lax.iota(np.int32, 2) == self.index()
        return jnp.where(is_own.reshape(2, *[1] * tile.ndim), tile[None], self._swap(tile)[None])

    def scatter_stack(self, terms: Any) -> Any:
        if self.swaps:
            own, other = (lax.dynamic_index_in_dim(terms, i, 0, False) for i in (self.index(), 1 - self.index()))
            return own + from_wire(self._swap(self.to_wire(other)), terms.dtype)
        if not self.mesh.across_hosts:
            return super().scatter_stack(terms)
        # Gloo's reduce-scatter is slower than sending each tile to its owner.
        return widened(from_wire(lax.all_to_all(self.to_wire(terms), self.axes, 0, 0), terms.dtype)).sum(0)

    def total(self, terms: Any) -> Any:
        if not self.swaps or terms.nbytes > _SHORT_BYTES:
            return super().total(terms)
        # One round trip, where Gloo's all-reduce takes two. With `_swap`, XLA could fuse the making of a device's own
        # term into the sum, and round the two devices' results differently.
        first, second = lax.all_gather(terms, self.axes)
        return first + second

    @property
    def swaps(self) -> bool:
        return self.mesh.across_hosts and self.parts == 2

    def _swap(self, array: Any) -> Any:
        """Between two devices one exchange takes fewer round trips and copies than Gloo's collectives."""
        return self.permute(array, [(0, 1), (1, 0)])


def _caveats() -> dict[str, str]:
    found = {
        "narrow sums": "One device is likely the one that is wrong: on CPU, XLA keeps the running total in 16 bits, "
        "where the mesh keeps a split one in 32. The gradient of a bias is such a sum. Add the bias in float32."
    }
    if jax.__version_info__ < (0, 11):
        found["barriers"] = (
            "XLA:CPU in JAX 0.10 undoes 'layerwise' for layers that are written out: it drops the order of the "
            "gathers, and so holds all the weights. Use JAX 0.12 or later, or stack the layers for a scan."
        )
    if jax.__version_info__ < (0, 12):
        found["bfloat16 rows"] = (
            "XLA:CPU in JAX 0.10 widens a whole bfloat16 table to write a few rows. Use JAX 0.12 or later, or keep "
            "the table in float32 and cast it in the step."
        )
    return found


BACKEND = Backend(
    ("cpu",),
    is_host=True,
    has_bfloat16=lambda device: "avx512_bf16" in own_flags(),
    group=_Group,
    workarounds=("as-matrices", "separate-reads", "as-bits"),
    caveats=_caveats(),
    search_method="scan",
)
