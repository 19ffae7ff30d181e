"""Which dimension of each leaf of a batch counts its examples."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshloom._feeds.batches import Batch
from meshloom._layout.formats import Format, Placed, is_key, split_dim, to_bits
from meshloom._layout.mesh import Mesh
from meshloom._layout.transfer import is_in, place, to_host


@dataclass(frozen=True)
class Rows:
    count: int
    dims: tuple[int | None, ...]
    """None for a leaf that is not per example."""

    @classmethod
    def of(cls, formats: Sequence[Format], axes: tuple[str, ...], named: Collection[int] = ()) -> "Rows":
        """Rows lie along the dimension that the batch's axes split, or else along the first.

        The `named` leaves have a layout from the user, so they have rows only if it says so.
        """
        split = [split_dim(format.spec, axes) for format in formats]
        leading = [(dim, f.shape[dim]) for f, dim in zip(formats, split, strict=True) if dim is not None]
        unnamed_first = sorted(range(len(formats)), key=lambda index: index in named)
        sizes = leading or [(0, formats[index].shape[0]) for index in unnamed_first if formats[index].shape]
        if not sizes:
            raise ValueError("The batch has no rows: it needs an array with a first dimension of examples.")
        _, count = min(sizes, key=lambda pair: pair[0])

        def row_dim(index: int, format: Format, dim: int | None) -> int | None:
            if dim is not None and format.shape[dim] == count:
                return dim
            replicated_on_request = leading and not any(format.spec) and not is_key(format.dtype)
            return 0 if format.shape[:1] == (count,) and not replicated_on_request and index not in named else None

        return cls(count, tuple(map(row_dim, range(len(formats)), formats, split)))


class BatchFormats:
    """The formats of a stream's batches, worked out once for each run of equal shapes."""

    def __init__(self, mesh: Mesh, axes: tuple[str, ...], layouts: Any) -> None:
        self.mesh, self.axes, self._layouts = mesh, axes, layouts
        self._latest: tuple[Any, list[Format]] = None, []

    def __call__(self, batch: Batch, *, by_example: bool = False) -> list[Format]:
        signature, formats = self._latest
        if signature != batch.signature:
            formats = batch.formats(self.mesh, self.axes, self._layouts, by_example=by_example)
            self._latest = batch.signature, formats
        return formats


def as_placed(batch: Batch, formats: Sequence[Format]) -> Any:
    """The batch's pytree with its arrays on the devices. Python numbers stay, to keep their weak types."""
    return batch.structure.unflatten(
        leaf.item() if abstract.weak_type else Placed(_buffer(leaf, format), format)
        for leaf, abstract, format in zip(batch.leaves, jax.tree.leaves(batch.abstract()), formats, strict=True)
    )


def _buffer(leaf: Any, format: Format) -> jax.Array:
    # By way of the host: the prefetching thread must not start programs among those of the steps.
    return place(leaf, format, copy=False) if is_in(leaf, format) else format.put(to_host(leaf))


def with_rows(format: Format, dim: int | None, count: int) -> Format:
    if dim is None:
        return format
    shape = (*format.shape[:dim], count, *format.shape[dim + 1 :])
    return Format(shape, format.dtype, format.mesh, format.spec)


def host_bits(leaf: Any) -> np.ndarray:
    """A leaf on the host, with PRNG keys as their bits."""
    return np.asarray(to_bits(to_host(leaf)))
