"""TPUs. Their compiler's options depend on the chip, and one that it refuses fails, so they are left to the user."""

import math
from operator import attrgetter
from typing import Any

import numpy as np
from jax import lax

from meshloom._compiler.backends import Backend
from meshloom._compiler.lower.collectives import Group, widened


class _Group(Group):
    def sums_narrow(self, kind: str) -> bool:
        return self.grid() is not None if kind == "reduce_scatter" else super().sums_narrow(kind)

    def scatter(self, terms: Any, dim: int) -> Any:
        """Over two axes of a slice at once, the compiler turns a reduce-scatter into an all-reduce."""
        if (grid := self.grid()) is None or grid.ndim == 1:
            return super().scatter(terms, dim)
        dtype = terms.dtype
        for axis, length in enumerate(grid.shape):
            # The first side carries nearly all the bytes, so the others can afford float32.
            terms, lines = widened(terms) if axis else terms, np.moveaxis(grid, axis, -1).reshape(-1, length).tolist()
            terms = lax.psum_scatter(terms, self.axes, scatter_dimension=dim, axis_index_groups=lines, tiled=True)
            terms = lax.optimization_barrier(terms)
        # The pieces now lie in the order of the hardware, which need not be that of the mesh.
        pairs, tile = [(holder, piece) for piece, holder in enumerate(grid.ravel().tolist())], terms.astype(dtype)
        return tile if all(holder == piece for holder, piece in pairs) else self.permute(tile, pairs)

    def grid(self) -> np.ndarray | None:
        """The numbers of the devices, as they lie in the hardware, longest side first, if they fill a box."""
        own = [self.mesh.mesh.axis_names.index(axis) for axis in self.axes]
        devices = np.moveaxis(self.mesh.mesh.devices, own, range(-len(own), 0)).reshape(-1, self.parts)[0]
        sites = np.array(list(map(site_of, devices)))
        columns = sorted((column for column in sites.T if len(set(column)) > 1), key=lambda column: -len(set(column)))
        if len(set(sites[:, -1])) > 1:
            # Between slices the links are slow, so those come last.
            columns.sort(key=lambda column: np.array_equal(column, sites[:, -1]))
        shape = [len(set(column)) for column in columns]
        return np.lexsort(columns[::-1]).reshape(shape) if math.prod(shape) == len(sites) else None


def site_of(device: Any) -> tuple[int, ...]:
    return device.core_on_chip, *device.coords, BACKEND.island_of(device)


BACKEND = Backend(
    ("tpu",),
    is_exclusive=True,
    group=_Group,
    reduces_before_widening=True,
    sends_ragged=True,
    attention="splash",
    nests_segments=False,
    skips_groups=True,
    looks_up_by_row=True,
    product_error=2.0**-8,  # bfloat16
    peak_bytes=attrgetter("peak_memory_in_bytes"),
    refuses_too_large=True,
    island_of=lambda device: getattr(device, "slice_index", 0),
    is_torus=True,
    network_hop_seconds=1e-5,
)
