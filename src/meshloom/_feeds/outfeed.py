"""Evaluation: pad short batches, and bring each row's result to the host while the devices go on."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._base.signals import ctrl_c_kept
from meshloom._base.text import some_text
from meshloom._compiler.strategy import Strategy
from meshloom._feeds.batches import Batch, PyTree
from meshloom._feeds.chunks import Chunks, Pace, Peers
from meshloom._feeds.rows import Rows, as_placed, host_bits, with_rows
from meshloom._feeds.texts import Texts, check_rows, is_placeholder, with_texts
from meshloom._layout.ambient import outside_other_mesh
from meshloom._layout.formats import Format, Placed, from_bits, is_key, spans_hosts, to_bits
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import resolve_layouts, rules_for
from meshloom._state.examples import Arrangement

# How many batches may be left on the devices while the next is prepared.
_IN_FLIGHT = 2


RowFunction = Callable[[PyTree, PyTree, jax.Array], PyTree]
"""From the state, a batch and its mask, to results with a row an example."""
Valid = str | Callable[[PyTree], jax.Array] | None
"""The path of the leaf that says which rows are real, or a function of the batch that does."""


def evaluate(
    run: Callable[[PyTree, Placed], tuple[PyTree, jax.Array | None]],
    batches: Iterable[PyTree],
    strategy: Strategy,
    *,
    summed: bool = False,
) -> PyTree:
    """The rows of all the batches as NumPy arrays in input order, or their sums. `run` is `on_batch`, compiled."""
    if batches is None or isinstance(batches, Mapping | str):
        raise ValueError("evaluate takes an iterable of batches. For one batch, pass [batch].")
    padder, outfeed = _Padder(strategy.mesh, strategy.batch_axes, strategy.batch_layouts), _Outfeed(summed)
    chunks = Chunks(batches, None, Pace(), Peers(padder.arrangement) if spans_hosts(strategy.mesh.jax_mesh) else None)
    while chunk := chunks.peek(lambda batch: 1):
        with outside_other_mesh(strategy.mesh.jax_mesh), ctrl_c_kept():
            batch, mask, count = padder.pad(chunk[0])
            check_rows(chunk[0].texts, count)
            outfeed.put(*run(batch, mask), count, chunk[0].texts)
        chunks.done(1)
    with outside_other_mesh(strategy.mesh.jax_mesh):
        return outfeed.join()


def on_batch(
    fn: Callable[[PyTree, jax.Array], PyTree], batch: PyTree, mask: jax.Array, valid: Valid, summed: bool
) -> tuple[PyTree, jax.Array | None]:
    """Traced: the results of one batch, and which rows to keep if the host cannot know."""
    if valid is not None:
        mask = mask & _real_rows(valid, batch, len(mask))
    results = fn(batch, mask)
    for path, leaf in zip(*flatten_with_paths(results, is_placeholder)[:2], strict=True):
        name = f"The result {path or '(of fn)'!r}"
        if summed and (is_placeholder(leaf) or is_key(leaf.dtype)):
            raise ValueError(f"{name} holds no numbers, so it cannot be summed. Leave it out, or leave summed out.")
        if not is_placeholder(leaf) and leaf.shape[:1] != mask.shape:
            raise ValueError(
                f"{name} has the shape {leaf.shape}, but evaluate needs a first dimension with the batch's "
                f"{len(mask)} rows. Return a value for each row; summed=True adds them up."
            )
    if summed:
        return jax.tree.map(partial(_sum_of_rows, mask), results), None
    return results, None if valid is None else mask


def _real_rows(valid: Valid, batch: PyTree, rows: int) -> jax.Array:
    leaves = dict(zip(*flatten_with_paths(batch)[:2], strict=True))
    if not callable(valid) and valid not in leaves:
        raise ValueError(f"valid={valid!r} is no leaf of the batch, which has {some_text([*map(repr, leaves)], 10)}.")
    real = jnp.asarray(valid(batch) if callable(valid) else leaves[valid])
    if real.shape != (rows,):
        raise ValueError(
            f"valid gives the shape {real.shape}, but evaluate needs one value for each of the batch's {rows} rows. "
            "For a mask of tokens, pass a function, such as lambda batch: batch['mask'].any(1)."
        )
    return real.astype(bool)


def _sum_of_rows(mask: jax.Array, rows: jax.Array) -> jax.Array:
    """Integers give a row for the sum of each of their bytes, since one batch can overflow 32 bits."""
    if rows.dtype.itemsize < 4:
        rows = rows.astype(jnp.float32 if jnp.issubdtype(rows.dtype, jnp.floating) else jnp.int32)
    rows = jnp.where(jnp.expand_dims(mask, range(1, rows.ndim)), rows, 0)
    if not jnp.issubdtype(rows.dtype, jnp.integer):
        return rows.sum(0, keepdims=True)
    *low, high = (rows >> 8 * place for place in range(rows.dtype.itemsize))
    return jnp.stack([*(part & 255 for part in low), high], 1).astype(jnp.int32).sum(0)


def _total(sums: np.ndarray) -> Any:
    """From `_sum_of_rows`, in 64 bits, which the devices lack, so that a long dataset neither overflows nor rounds."""
    return sum(np.int64(256**place) * part for place, part in enumerate(sums))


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

    def arrangement(self, batch: Batch) -> Arrangement:
        return batch.arrangement(self._read(batch)[0], self._axes)

    def _read(self, batch: Batch) -> tuple[list[Format], Rows]:
        paths = batch.paths
        # The layouts are those of training, whose batches may have more leaves.
        layouts = rules_for(self._layouts, paths)
        formats = batch.formats(self._mesh, self._axes, layouts, by_example=True)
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

    def __init__(self, summed: bool) -> None:
        self._summed = summed
        self._flying: deque[tuple[list[Any], jax.Array | None, int]] = deque()
        self._landed: list[list[np.ndarray]] = []
        self._dtypes: list[Any] = []
        self._first: tuple[Any, dict[str, tuple[int, ...]]] | None = None

    def put(self, results: PyTree, kept: jax.Array | None, count: int, texts: Texts) -> None:
        """The first `count` rows came from the dataset, and of those `kept` marks the real ones."""
        for array in jax.tree.leaves((results, kept)):
            array.copy_to_host_async()
        paths, leaves, structure = flatten_with_paths(with_texts(results, texts))
        row = {path: leaf.shape[1:] for path, leaf in zip(paths, leaves, strict=True)}
        self._first = self._first or (structure, row)
        if self._first != (structure, row):
            raise ValueError(
                f"A row of results has the shapes {self._first[1]} for the first batch and {row} for a later "
                "one, so they cannot be joined. Pad the batches to one length, or evaluate them separately."
            )
        self._dtypes = [leaf.dtype for leaf in leaves]
        self._flying.append((list(map(to_bits, leaves)), kept, count))
        self._land(leaving=_IN_FLIGHT)

    def join(self) -> PyTree:
        if self._first is None:
            raise ValueError("evaluate got no batches. A generator or an Infeed can be read only once.")
        self._land(leaving=0)
        if self._summed:
            return self._first[0].unflatten(self._landed[0])
        columns = map(np.concatenate, zip(*self._landed, strict=True))
        return self._first[0].unflatten(map(from_bits, columns, self._dtypes))

    def _land(self, leaving: int) -> None:
        while len(self._flying) > leaving:
            leaves, kept, count = self._flying.popleft()
            arrays = list(map(np.asarray, leaves))
            if self._summed:
                before = self._landed.pop() if self._landed else [np.int64(0)] * len(arrays)
                self._landed.append([total + _total(array) for total, array in zip(before, arrays, strict=True)])
            else:
                rows = slice(count) if kept is None else np.flatnonzero(np.asarray(kept))
                self._landed.append([array[rows] for array in arrays])
