"""Evaluation: pad short batches, and bring each row's result to the host while the devices go on."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._feeds.batches import Batch
from meshloom._feeds.chunks import Chunks, Pace
from meshloom._feeds.rows import Rows, as_placed, host_bits, with_rows
from meshloom._layout.formats import Format, Placed, from_bits, spans_hosts, to_bits
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import resolve_layouts, rules_for

# How many batches may be left on the devices while the next is prepared.
_IN_FLIGHT = 2


def evaluate(
    run: Callable[[Any, Any], Any], batches: Iterable[Any], mesh: Mesh, batch_axes: tuple[str, ...], batch_layouts: Any
) -> Any:
    """The rows of `run(batch, mask)` for all the batches, as NumPy arrays in input order."""
    if batches is None or isinstance(batches, Mapping | str):
        raise ValueError("evaluate takes an iterable of batches. For one batch, pass [batch].")
    padder, outfeed = _Padder(mesh, batch_axes, batch_layouts), _Outfeed()
    with closing(Chunks(batches, None, Pace(), shared=spans_hosts(mesh.jax_mesh))) as chunks:
        while chunk := chunks.peek(lambda batch: 1):
            batch, mask, count = padder.pad(chunk[0])
            outfeed.put(run(batch, mask), mask.shape[0], count)
            chunks.done(1)
    return outfeed.join()


class _Padder:
    """Places batches, grown to the most rows seen so far."""

    def __init__(self, mesh: Mesh, axes: tuple[str, ...], layouts: Any) -> None:
        self._mesh, self._axes, self._layouts = mesh, axes, layouts
        self._known: dict[Hashable, tuple[list[Format], Rows]] = {}
        self._size = 0
        self._full: list[Format] = []

    def pad(self, batch: Batch) -> tuple[Any, Placed, int]:
        """The batch, its mask and its number of real rows."""
        if batch.signature not in self._known:
            self._known[batch.signature] = self._read(batch)
        formats, rows = self._known[batch.signature]
        if rows.count >= self._size or len(formats) != len(self._full):
            self._size, self._full = rows.count, formats
        size = self._size if self._can_grow(formats, rows) else rows.count
        # Repeating a real row, unlike zeros, cannot make a NaN that a multiplication by the mask would keep.
        taken = np.minimum(np.arange(size), rows.count - 1)
        leaves, formats = list(batch.leaves), list(formats)
        for index, (format, full, dim) in enumerate(zip(formats, self._full, rows.dims, strict=True)):
            if dim is not None and rows.count < size and full.shape[dim : dim + 1] == (size,):
                formats[index] = grown = with_rows(format, dim, size)
                leaves[index] = Placed(grown.put(host_bits(leaves[index]).take(taken, dim)), grown)
        mask = Batch.of(np.arange(size) < rows.count)
        return (
            as_placed(replace(batch, leaves=leaves), formats),
            as_placed(mask, mask.formats(self._mesh, self._axes, None)),
            rows.count,
        )

    def _read(self, batch: Batch) -> tuple[list[Format], Rows]:
        paths = flatten_with_paths(batch.abstract())[0]
        # The layouts are those of training, whose batches may have more leaves.
        layouts = rules_for(self._layouts, paths)
        formats = batch.formats(self._mesh, self._axes, layouts)
        asked = resolve_layouts(paths, [format.shape for format in formats], self._mesh, layouts)
        return formats, Rows.of(formats, self._axes, {i for i, layout in enumerate(asked) if layout is not None})

    def _can_grow(self, formats: list[Format], rows: Rows) -> bool:
        """Not if a leaf with no known rows changes its shape: it may be per example, or a table that must not grow."""
        return all(
            dim is not None or format.shape == full.shape
            for format, full, dim in zip(formats, self._full, rows.dims, strict=True)
        )


class _Outfeed:
    """A short queue of results on their way to the host."""

    def __init__(self) -> None:
        self._flying: deque[tuple[list[jax.Array], int]] = deque()
        self._landed: list[list[np.ndarray]] = []
        self._dtypes: list[Any] = []
        self._first: tuple[Any, dict[str, tuple[int, ...]]] | None = None

    def put(self, results: Any, size: int, count: int) -> None:
        """Of the `size` rows of `results`, the first `count` are real."""
        paths, leaves, structure = flatten_with_paths(results)
        for path, leaf in zip(paths, leaves, strict=True):
            if leaf.shape[:1] != (size,):
                raise ValueError(
                    f"The result {path or '(of fn)'!r} has the shape {leaf.shape}, but evaluate needs a "
                    f"first dimension with the batch's {size} rows. Return a value for each row, and take "
                    "the mean or the sum of what evaluate returns."
                )
            leaf.copy_to_host_async()
        row = {path: leaf.shape[1:] for path, leaf in zip(paths, leaves, strict=True)}
        self._first = self._first or (structure, row)
        if self._first != (structure, row):
            raise ValueError(
                f"A row of results has the shapes {self._first[1]} for the first batch and {row} for a later "
                "one, so they cannot be joined. Pad the batches to one length, or evaluate them separately."
            )
        self._dtypes = [leaf.dtype for leaf in leaves]
        self._flying.append((list(map(to_bits, leaves)), count))
        self._land(leaving=_IN_FLIGHT)

    def join(self) -> Any:
        if self._first is None:
            raise ValueError("evaluate got no batches. A generator or an Infeed can be read only once.")
        self._land(leaving=0)
        columns = map(np.concatenate, zip(*self._landed, strict=True))
        return self._first[0].unflatten(map(from_bits, columns, self._dtypes))

    def _land(self, leaving: int) -> None:
        while len(self._flying) > leaving:
            leaves, count = self._flying.popleft()
            self._landed.append([np.asarray(leaf)[:count] for leaf in leaves])
