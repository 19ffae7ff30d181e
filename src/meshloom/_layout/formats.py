"""How an array of any shape is stored on devices: in equal tiles, padded at the end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import DTypeLike

from meshloom import _cluster
from meshloom._layout.lazy import Lazy, release
from meshloom._layout.tiles import clip, runs_of

Spec = tuple[tuple[str, ...], ...]
"""For each dimension, the mesh axes that split it, major first."""

_SMALLEST_PIECE = 2**14


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def to_bits(value: Any) -> Any:
    """The data of a PRNG key. Any other array as it is."""
    return jax.random.key_data(value) if is_key(value.dtype) else value


def from_bits(bits: Any, dtype: Any) -> Any:
    """The inverse of `to_bits`, for a value of `dtype`."""
    return jax.random.wrap_key_data(bits, dtype=dtype) if is_key(dtype) else bits


def abstract_bits(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    value = jax.ShapeDtypeStruct(shape, dtype)
    return jax.eval_shape(jax.random.key_data, value) if is_key(dtype) else value


def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`jnp.zeros`, for PRNG keys too."""
    bits = abstract_bits(shape, dtype)
    return from_bits(jnp.zeros(bits.shape, bits.dtype), dtype)


def native(value: Any) -> np.ndarray:
    """`value` on the host in this machine's byte order, the only one that JAX takes."""
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def narrowed(value: Any, *, copy: bool = True) -> np.ndarray:
    """`value` on the host, in the dtype that JAX gives it. An error's text goes on from the leaf's name."""
    array = native(value)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(
            f"is not an array of numbers ({type(value).__name__}, {array.dtype}). Convert it or leave it out."
        )
    result = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=copy)
    if result.dtype != array.dtype and array.dtype.kind in "iu" and not np.array_equal(result, array):
        raise ValueError(f"has values that do not fit {result.dtype}. Set JAX_ENABLE_X64=1 to keep {array.dtype}.")
    return result


def to_spec(partition: Any, ndim: int) -> Spec:
    """A `PartitionSpec`, or a tuple like one, with a tuple of axes for every dimension."""
    entries = [(e,) if isinstance(e, str) else tuple(e) if isinstance(e, tuple) else () for e in partition]
    return (*entries, *[()] * (ndim - len(entries)))


def axes_in(spec: Spec) -> set[str]:
    return {axis for axes in spec for axis in axes}


def split_dim(spec: Sequence[Sequence[Any]], axes: Sequence[str]) -> int | None:
    """The first dimension that any of `axes` splits."""
    return next((dim for dim, names in enumerate(spec) if any(axis in names for axis in axes)), None)


def host_memory(sharding: Any) -> str | None:
    """The kind of memory that a sharding asks for, if that is the host's."""
    kind = getattr(sharding, "memory_kind", None)
    return kind if kind and "host" in kind else None


def to_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


@dataclass(frozen=True)
class Format:
    """A shape, a dtype and a split, and the conversions between a value and its stored buffer.

    A buffer is a plain array that JAX can split evenly: padded with zeros, and with PRNG keys as their bits.
    """

    shape: tuple[int, ...]
    dtype: Any
    mesh: jax.sharding.Mesh
    spec: Spec
    memory: str | None = None
    """The kind of host memory that holds the buffer, or None for the devices' own."""
    rounds: int = 1
    """Over 1, the first dimension is dealt out to the tiles in so many rounds, which divide it evenly."""

    @classmethod
    def whole(cls, shape: tuple[int, ...], dtype: Any, mesh: jax.sharding.Mesh) -> "Format":
        return cls(tuple(shape), dtype, mesh, ((),) * len(shape))

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> "Format":
        spec = to_spec(sharding.spec, len(shape))
        return cls(tuple(shape), dtype, sharding.mesh, spec, host_memory(sharding))  # type: ignore[arg-type]

    @cached_property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, to_partition_spec(self.spec), memory_kind=self.memory)

    @cached_property
    def parts(self) -> tuple[int, ...]:
        """The number of tiles along each dimension."""
        return tuple(math.prod(self.mesh.shape[axis] for axis in axes) for axes in self.spec)

    @cached_property
    def bits(self) -> jax.ShapeDtypeStruct:
        """The value as a plain array with no padding. Only for keys does that differ from the value."""
        return abstract_bits(self.shape, self.dtype)

    @cached_property
    def tile_shape(self) -> tuple[int, ...]:
        tile = tuple(-(-size // parts) for size, parts in zip(self.shape, self.parts, strict=True))
        return tile + self.bits.shape[len(tile) :]

    @cached_property
    def stored(self) -> jax.ShapeDtypeStruct:
        """The buffer's shape, dtype and sharding."""
        padded = tuple(size * parts for size, parts in zip(self.tile_shape, self.parts, strict=False))
        shape = padded + self.bits.shape[len(padded) :]
        return jax.ShapeDtypeStruct(shape, self.bits.dtype, sharding=self.sharding)

    @property
    def is_padded(self) -> bool:
        return self.stored.shape != self.bits.shape

    @property
    def device_bytes(self) -> int:
        return math.prod(self.tile_shape) * self.bits.dtype.itemsize

    @property
    def total_bytes(self) -> int:
        return math.prod(self.bits.shape) * self.bits.dtype.itemsize

    def is_buffer(self, value: Any) -> bool:
        """Whether `value` can serve as its own buffer, with no copy."""
        return (
            isinstance(value, jax.Array)
            and self.rounds == 1
            and (value.shape, value.dtype) == (self.stored.shape, self.stored.dtype)
            and value.sharding.is_equivalent_to(self.sharding, value.ndim)
        )

    def on_devices(self, buffer: jax.Array) -> jax.Array:
        """Traced: a buffer in the devices' own memory, where it can be computed on."""
        return buffer if self.memory is None else jax.device_put(buffer, jax.memory.Space.Device)

    def pack(self, value: Any) -> jax.Array:
        """Traced: a value as its buffer."""
        bits = jax.random.key_data(value) if is_key(self.dtype) else jnp.asarray(value, self.dtype)
        if self.stored.shape != bits.shape:
            gaps = [(0, full - size, 0) for full, size in zip(self.stored.shape, bits.shape, strict=True)]
            bits = lax.pad(self._constrain(bits), np.zeros((), bits.dtype), gaps)
        return _swapped(self._constrain(bits), self.rounds, self.parts[0]) if self.rounds > 1 else bits

    def unpack(self, buffer: jax.Array) -> jax.Array:
        """Traced: a buffer as its value."""
        buffer = self.on_devices(buffer)
        if self.rounds > 1:
            buffer = self._constrain(_swapped(buffer, self.parts[0], self.rounds))
        if buffer.shape != self.bits.shape:
            buffer = self._constrain(lax.slice(buffer, (0,) * buffer.ndim, self.bits.shape))
        return from_bits(buffer, self.dtype)

    def put(self, value: Any) -> jax.Array:
        """A new buffer from a value that every process holds. Each device receives only its tile."""
        if isinstance(value, Lazy):
            return self.from_tiles(value.read)
        if isinstance(value, jax.Array):
            value = to_bits(value)
            if not value.is_fully_addressable and not value.is_fully_replicated:
                value = _gather_across_hosts(value)
        host = np.asarray(value, self.bits.dtype)
        buffer = self.from_tiles(lambda index: host[index])
        release(value)
        return buffer

    def from_tiles(self, read: Any) -> jax.Array:
        """A new buffer from `read(slices)`, which is called once for each distinct local tile."""
        tiles: dict[Any, np.ndarray] = {}

        def tile(index: Any) -> np.ndarray:
            key = tuple((part.start, part.stop) for part in index)
            if key not in tiles:
                tiles[key] = np.zeros(self.tile_shape, self.bits.dtype)
                for box, part in runs_of(index, tiles[key], self.bits.shape, self.rounds):
                    piece = np.asarray(read(box))
                    part[tuple(map(slice, piece.shape))] = piece
            return tiles[key]

        return jax.make_array_from_callback(self.stored.shape, self.sharding, tile, dtype=self.bits.dtype)

    @cached_property
    def local_tiles(self) -> dict[Any, tuple[slice, ...]]:
        """The part of `bits` that each of this process's devices holds."""
        indices = self.sharding.addressable_devices_indices_map(self.stored.shape)
        return {device: clip(index or (), self.bits.shape) for device, index in indices.items()}

    def get(self, buffer: jax.Array) -> Any:
        """A host copy of the value. On several hosts every process must call this."""
        if not buffer.is_fully_addressable and not buffer.is_fully_replicated:
            host = _gather_across_hosts(buffer)[tuple(map(slice, self.bits.shape))]
            return from_bits(_swapped(host, self.parts[0], self.rounds) if self.rounds > 1 else host, self.dtype)
        host = np.empty(self.bits.shape, self.bits.dtype)
        for shard in buffer.addressable_shards:
            if shard.replica_id == 0 or not buffer.is_fully_addressable:
                for box, tile in runs_of(shard.index, np.asarray(shard.data), self.bits.shape, self.rounds):
                    host[box] = tile[tuple(slice(part.stop - part.start) for part in box)]
        return from_bits(host, self.dtype)

    def _constrain(self, bits: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(bits, NamedSharding(self.mesh, self.sharding.spec))


@dataclass(frozen=True, eq=False)
class Placed:
    """An array that is on its devices already, in tiles that may be padded.

    An `Infeed` gives these, and so do `Layout.place` and `Layout.pack` when the tiles are unequal. Pass one to a
    `Loop`, a `Variable` or a function from `replicate`, or copy it to the host with `np.asarray`.

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        placed = ml.Layout(ml.Mesh("data:2"), ("data",)).place(np.arange(5))
        assert placed.shape == (5,) and np.asarray(placed).tolist() == [0, 1, 2, 3, 4]
        ```
    """

    _buffer: jax.Array
    _format: Format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, without padding."""
        return self._format.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self._format.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._format.get(self._buffer), dtype)


def buffer_of(placed: Placed) -> jax.Array:
    return placed._buffer  # noqa: SLF001


def format_of(placed: Placed) -> Format:
    return placed._format  # noqa: SLF001


def spans_hosts(mesh: jax.sharding.Mesh) -> bool:
    return len({device.process_index for device in mesh.devices.flat}) > 1


def _swapped(array: Any, major: int, minor: int) -> Any:
    """With the runs of its first dimension, which are `major` by `minor`, in the other order."""
    return (
        array.reshape(major, minor, len(array) // (major * minor), *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)
    )


def _gather_across_hosts(array: jax.Array) -> np.ndarray:
    """A piece of every tile at a time, so that no device holds more than about one tile extra."""
    _cluster.exchange(_cluster.READ)
    sharding = array.sharding
    assert isinstance(sharding, NamedSharding)
    tile, devices = sharding.shard_shape(array.shape), sharding.mesh.devices.ravel()
    size = math.prod(tile)
    length = min(size, max(-(-size // len(devices)), _SMALLEST_PIECE))
    tiles = np.empty((len(devices), size), array.dtype)
    for offset in range(0, size, length or 1):
        start = min(offset, size - length)
        tiles[:, start : start + length] = _piece_gatherer(sharding, length)(array, start)
    host, indices = np.empty(array.shape, array.dtype), sharding.devices_indices_map(array.shape)
    for device, values in zip(devices, tiles, strict=True):
        host[indices[device]] = values.reshape(tile)
    return host


@lru_cache(maxsize=256)
def _piece_gatherer(sharding: NamedSharding, length: int) -> Any:
    def gather(tile: jax.Array, start: jax.Array) -> jax.Array:
        piece = lax.dynamic_slice_in_dim(tile.ravel(), start, length)
        return lax.all_gather(piece, sharding.mesh.axis_names)

    specs = sharding.spec, PartitionSpec()
    return jax.jit(jax.shard_map(gather, mesh=sharding.mesh, in_specs=specs, out_specs=specs[1], check_vma=False))
