"""What a save writes: for each leaf, the tiles that this process answers for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import dtypes, finite, grid
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.holders import MutableArray, TreeHolder, held_tree
from meshloom._checkpoint.io import origins
from meshloom._checkpoint.io.leaves import Item, Leaves, is_python_number
from meshloom._checkpoint.io.opaque import REGISTER, hidden_array
from meshloom._checkpoint.io.origins import Origins
from meshloom._layout.formats import Placed, buffer_of, format_of, to_bits
from meshloom._layout.tiles import runs_of

Tiles = Iterator[tuple[grid.Box, np.ndarray]]


@dataclass(frozen=True)
class Source:
    paths: list[str]
    shape: tuple[int, ...]
    """With a key's trailing dimension, and without padding."""
    dtype: str
    stored: np.dtype
    tile_shape: tuple[int, ...]
    tiles: Callable[[], Tiles]
    """Fetches one tile at a time. Across the processes each tile comes up once."""
    python_number: bool = False
    origins: Origins | None = None
    may_alias: bool = False
    """Whether it can change unseen, through memory that it shares with an array of NumPy's or another library's."""

    def narrowed(self) -> "Source":
        return replace(self, stored=np.dtype(jnp.bfloat16)) if self.dtype == "float32" else self

    def entry(self, folder: str) -> Entry:
        chunk = grid.choose_chunk(self.shape, self.tile_shape, self.stored.itemsize)
        stored = self.stored.name
        return Entry(self.paths, folder, self.shape, self.dtype, stored, chunk, self.python_number, worst=finite.FINITE)


def wants_narrowing(dtype: Any) -> bool:
    if dtype is not None and dtype not in ("bfloat16", jnp.bfloat16):
        raise CheckpointError(f'dtype must be None or "bfloat16", not {dtype!r}')
    return dtype is not None


def collect(loop_or_tree: Any, dtype: Any) -> list[Source]:
    narrow = wants_narrowing(dtype)
    is_loop = isinstance(loop_or_tree, TreeHolder)
    leaves = Leaves(held_tree(loop_or_tree) if is_loop else loop_or_tree)
    # A loop has already told its state from its settings. Elsewhere only code is safe to leave out.
    for leaf in [] if is_loop else leaves.others:
        kind = type(leaf.value).__name__
        if isinstance(leaf.value, TreeHolder):
            raise CheckpointError(f"cannot save {leaf.paths[0]!r}, which is a loop. Save it alone, or its `state`.")
        if place := hidden_array(leaf.value):
            raise CheckpointError(
                f"cannot save {leaf.paths[0] or '(the tree)'!r}: a {kind} is not a pytree, so its array "
                f"{kind}{place} would be left out. {REGISTER}"
            )
        if not callable(leaf.value):
            raise _unsavable(leaf, f"a {kind}")
    if not leaves.arrays:
        given = "the loop's state" if is_loop else f"the {type(loop_or_tree).__name__} that was given"
        raise CheckpointError(
            f"there is nothing to save: {given} holds no array or number. Pass a loop or a pytree that has some. "
            "For a function that makes the state, pass its result."
        )
    if mutable := [leaf.value for leaf in leaves.arrays if isinstance(leaf.value, MutableArray)]:
        type(mutable[0]).create(mutable)
    sources = [
        replace(_source(leaf), origins=origins.of(leaf.value), may_alias=not isinstance(leaf.value, MutableArray))
        for leaf in leaves.arrays
    ]
    return [source.narrowed() if narrow else source for source in sources]


def from_host(paths: list[str], shape: tuple[int, ...], dtype: np.dtype, load: Callable[[], Any]) -> Source:
    """A value that every process has, so that the first writes it."""
    stored = dtypes.named(dtype.name)
    if stored is None:
        raise _unsavable(Item(paths, None), f"an array of dtype {dtype}")
    writes = jax.process_index() == 0

    def tiles() -> Tiles:
        if writes:
            yield grid.whole(shape), np.asarray(load())

    return Source(paths, shape, stored.name, stored, shape, tiles)


def _source(leaf: Item) -> Source:
    value = leaf.value
    if isinstance(value, MutableArray):
        try:
            placed = value.read()
        except ValueError as error:
            raise CheckpointError(f"cannot save {leaf.paths[0]!r}: {error}") from error
        source = _source(Item(leaf.paths, placed))
        return source.narrowed() if value.save_as_bf16 else source
    if isinstance(value, Placed):
        return _from_devices(leaf, buffer_of(value), format_of(value).bits.shape, format_of(value).rounds)
    if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise _unsavable(leaf, "a shape with no values")
    if isinstance(value, jax.Array):
        bits = to_bits(value)
        return _from_devices(leaf, bits, bits.shape)
    if isinstance(value, np.ma.MaskedArray):
        raise _unsavable(leaf, "a masked array")
    host = np.asarray(value)
    if is_python_number(value) and host.dtype == object:
        raise _unsavable(leaf, "an integer beyond 64 bits")
    source = from_host(leaf.paths, host.shape, host.dtype, lambda: host)
    return replace(source, python_number=is_python_number(value))


def _from_devices(leaf: Item, buffer: jax.Array, shape: tuple[int, ...], rounds: int = 1) -> Source:
    if buffer.is_deleted():
        raise CheckpointError(f"cannot save {leaf.paths[0]!r}: its buffer was donated or deleted")
    # Where every process has an array of its own, the first one's stands for all.
    writes = not buffer.is_fully_addressable or jax.process_index() == 0
    tiles = partial(_device_tiles, buffer, shape, rounds) if writes else lambda: iter(())
    tile_shape = buffer.sharding.shard_shape(buffer.shape)
    tile_shape = (*(rows // rounds for rows in tile_shape[:1]), *tile_shape[1:])
    return Source(leaf.paths, shape, str(leaf.value.dtype), buffer.dtype, tile_shape, tiles)


def _device_tiles(buffer: jax.Array, shape: tuple[int, ...], rounds: int) -> Tiles:
    for shard in buffer.addressable_shards:
        if shard.replica_id == 0:
            # An array keeps the host copy that is made of it, so ask through a throwaway alias.
            alias = jax.make_array_from_single_device_arrays(shard.data.shape, shard.data.sharding, [shard.data])
            yield from runs_of(shard.index, np.asarray(alias), shape, rounds)


def _unsavable(leaf: Item, what: str) -> CheckpointError:
    return CheckpointError(
        f"cannot save {leaf.paths[0]!r}, which is {what}. A checkpoint holds numeric arrays, PRNG keys and "
        "numbers: convert the leaf, leave it out, or pass it in a CheckpointManager's `extra`."
    )
