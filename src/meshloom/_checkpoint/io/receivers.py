"""What a restore reads into: for each leaf, the tiles that this process's devices need."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from meshloom._base.host import is_host
from meshloom._checkpoint.format import dtypes, grid
from meshloom._checkpoint.format.arrays import Destination
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.holders import MutableArray
from meshloom._checkpoint.io.leaves import is_python_number
from meshloom._layout.formats import Format, Placed, abstract_bits, buffer_of, format_of, from_bits, is_key
from meshloom._layout.tiles import runs_of

# A CPU device adopts memory that is aligned so, and copies any other.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Receiver:
    shape: tuple[int, ...]
    """With a key's trailing dimension, and without padding."""
    dtype: np.dtype
    buffer: jax.ShapeDtypeStruct | None = None
    """The padded shape and the sharding on the devices. None for a value on the host."""
    wrap: Callable[[Any], Any] = lambda value: value
    key: str | None = None
    python_number: bool = False
    values: Any = None
    """For a leaf that may be larger than what was saved: its present buffer, whose values stay in the rest."""
    rounds: int = 1

    @property
    def spans_processes(self) -> bool:
        return self.buffer is not None and not self.buffer.sharding.is_fully_addressable

    def mismatch(self, entry: Entry) -> str | None:
        """Why `entry` does not fit, judged without reading it."""
        if entry.shape != self.shape and not (self.values is not None and self.exceeds(entry)):
            remedy = ". To fill its start and keep the rest, pass grow=" * self.exceeds(entry)
            return f"saved with shape {entry.shape}, but the target has shape {self.shape}{remedy}"
        if self.key:
            fits = entry.dtype in (self.key, self.dtype.name)
        elif dtypes.named(self.dtype.name) is None:
            fits = False
        else:
            fits = self.depends_on_value(entry) or dtypes.is_lossless(entry.stored, self.dtype)
        if not fits:
            problem = f"saved as {entry.dtype}, which the target's {self.key or self.dtype} cannot hold exactly"
            if self.buffer is not None and jax.dtypes.canonicalize_dtype(entry.stored) == self.dtype and not self.key:
                problem += (
                    ". To narrow it as JAX does, restore into the NumPy tree and build from that, as in "
                    "ml.Loop(step, ml.restore(path, tree)); to keep it, set JAX_ENABLE_X64=1"
                )
            return problem
        if self.buffer is not None and jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            return f"JAX holds no {self.dtype} unless jax_enable_x64 is set; restore it into a NumPy array"
        return None

    def exceeds(self, entry: Entry) -> bool:
        is_alike = len(entry.shape) == len(self.shape) and entry.shape != self.shape and not self.key
        return is_alike and all(saved <= own for saved, own in zip(entry.shape, self.shape, strict=True))

    def depends_on_value(self, entry: Entry) -> bool:
        """A Python number has no width of its own, so it fits wherever its value does."""
        return self.python_number or entry.python_number

    def allocate(self, saved: tuple[int, ...]) -> tuple[list[Destination], Callable[[], Any]]:
        """The memory to fill from an array of the shape `saved`, and the function that then makes the leaf from it."""
        if self.buffer is None:
            host = np.empty(self.shape, self.dtype) if self.values is None else np.array(self.values)
            return [(grid.whole(saved), host)], lambda: self.wrap(host)
        shape, sharding = self.buffer.shape, self.buffer.sharding
        indices, owners = {}, {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            # Accelerators can copy from one tile. CPU devices keep theirs, and may write to it.
            owners[device] = device if is_host(device) else repr(index)
            indices[owners[device]] = index
        tiles = dict(zip(indices, _zeros(len(indices), sharding.shard_shape(shape), self.dtype), strict=True))
        for shard in () if self.values is None else self.values.addressable_shards:
            tiles[owners[shard.device]][...] = shard.data

        def make() -> Any:
            places = [make_single_device_sharding(device, memory_kind=sharding.memory_kind) for device in owners]
            pieces = jax.device_put([tiles[owner] for owner in owners.values()], places)
            return self.wrap(jax.make_array_from_single_device_arrays(shape, sharding, pieces, dtype=self.dtype))

        runs = (
            run for owner, index in indices.items() for run in runs_of(index, tiles[owner], self.shape, self.rounds)
        )
        return [(grid.overlap(box, grid.whole(saved)), part) for box, part in runs], make


def receiver_like(like: Any) -> Receiver:
    """A mutable array's receiver makes a `Placed`, which the caller commits."""
    if isinstance(like, MutableArray | Placed):
        return _in_format(like.format if isinstance(like, MutableArray) else format_of(like))
    if is_python_number(like):
        kind = next(kind for kind in (bool, int, float, complex) if isinstance(like, kind))
        return Receiver((), np.dtype(kind), wrap=np.ndarray.item, python_number=True)
    if isinstance(like, np.generic):
        return Receiver((), like.dtype, wrap=lambda host: host[()])
    if isinstance(like, np.ndarray):
        return Receiver(like.shape, like.dtype)
    # An array that was never placed stays free to move, so that it mixes with arrays on a mesh.
    unplaced = isinstance(like, jax.Array) and not like.committed
    dtype, sharding = like.dtype, None if unplaced else like.sharding
    bits = abstract_bits(like.shape, dtype)
    buffer = None
    if sharding is not None:
        sharding.shard_shape(bits.shape)  # Raises on a split that does not divide the shape.
        buffer = jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=sharding)

    def wrap(value: Any) -> Any:
        return from_bits(jnp.asarray(value, bits.dtype) if unplaced else value, dtype)

    return Receiver(bits.shape, bits.dtype, buffer, wrap, _key_name(dtype))


def growing(receiver: Receiver, like: Any) -> Receiver:
    if isinstance(like, jax.ShapeDtypeStruct):
        raise ValueError("it is only a shape, so it has no values for the part that grows. Give an array.")
    like = like.read() if isinstance(like, MutableArray) else like
    return replace(receiver, values=buffer_of(like) if isinstance(like, Placed) else like)


def _in_format(format: Format) -> Receiver:
    bits, key = format.bits, _key_name(format.dtype)
    return Receiver(bits.shape, bits.dtype, format.stored, lambda x: Placed(x, format), key, rounds=format.rounds)


def _key_name(dtype: Any) -> str | None:
    return str(dtype) if is_key(dtype) else None


def _zeros(count: int, shape: tuple[int, ...], dtype: np.dtype) -> list[np.ndarray]:
    """Aligned tiles out of one block, which is large enough for huge pages where a tile may not be."""
    size = math.prod(shape) * dtype.itemsize
    stride = -(-size // _ALIGNMENT) * _ALIGNMENT
    block = np.zeros(count * stride + _ALIGNMENT, np.uint8)
    block = block[-block.ctypes.data % _ALIGNMENT :]
    return [block[index * stride :][:size].view(dtype).reshape(shape) for index in range(count)]
