"""Carry out moves on tiles, inside the one `shard_map` that a compiled step is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.lower import halos
from meshloom._compiler.place.partition import Roles
from meshloom._compiler.place.reshard import Move
from meshloom._graph.placement import Sizes, parts
from meshloom._layout.formats import from_bits, is_key, spans_hosts, to_bits

# Up to this size, the round trips of a message cost more than a copy of it.
_SHORT_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class Links:
    """What the best form of a collective depends on."""

    sizes: Sizes
    platform: str
    across_hosts: bool
    batch_axes: frozenset[str]
    sites: np.ndarray | None = None
    """On TPUs, for each device of the mesh, where it lies on each axis of the hardware."""

    @classmethod
    def of(cls, mesh: jax.sharding.Mesh, roles: Roles) -> "Links":
        platform, sites = mesh.devices.flat[0].platform, None
        if platform == "tpu":
            places = [(d.core_on_chip, *d.coords, getattr(d, "slice_index", 0)) for d in mesh.devices.flat]
            sites = np.reshape(places, (*roles.sizes.values(), -1))
        return cls(roles.sizes, platform, spans_hosts(mesh), roles.spread, sites)

    def grid(self, axes: tuple[str, ...]) -> np.ndarray | None:
        """The numbers of a group's devices, as they lie in the hardware, longest side first, if they fill a box."""
        if self.sites is None:
            return None
        own = [list(self.sizes).index(axis) for axis in axes]
        sites = np.moveaxis(self.sites, own, range(-1 - len(own), -1))
        sites = sites.reshape(-1, parts(axes, self.sizes), sites.shape[-1])[0]
        columns = sorted((column for column in sites.T if len(set(column)) > 1), key=lambda column: -len(set(column)))
        if len(set(sites[:, -1])) > 1:
            # Between slices the links are slow, so those come last.
            columns.sort(key=lambda column: np.array_equal(column, sites[:, -1]))
        shape = [len(set(column)) for column in columns]
        return np.lexsort(columns[::-1]).reshape(shape) if math.prod(shape) == len(sites) else None

    @property
    def scatters_bfloat16(self) -> bool:
        """Whether a bfloat16 product is summed at its own width, along one axis of the hardware."""
        return self.sites is not None

    @property
    def over_gloo(self) -> bool:
        return self.platform == "cpu" and self.across_hosts

    def sums_narrow(self, kind: str, axes: tuple[str, ...], dtype: Any) -> bool:
        """Whether the terms of an all-reduce or a reduce-scatter travel in 16 bits. Any others are widened to 32."""
        if dtype != jnp.bfloat16:
            return False
        if kind == "reduce_scatter":
            return self.over_gloo or (self.scatters_bfloat16 and self.grid(axes) is not None)
        # Across a model axis, accelerators add the products of activations at their own width.
        return self.platform != "cpu" and self.batch_axes.isdisjoint(axes)


@dataclass(frozen=True)
class Transfer:
    """Moves of one kind, on arrays of one dtype, that share a collective."""

    moves: tuple[Move, ...]
    causes: tuple[str, ...]
    """For each move, a leaf or a source line."""
    links: Links

    def element_bytes(self, dtype: Any) -> int:
        """The size of an element of that dtype on its way."""
        kind, axes, combiner = self.moves[0].kind, self.moves[0].axes, self.moves[0].combiner
        is_narrow = combiner == "sum" and self.links.sums_narrow(kind, axes, dtype)
        return max(dtype.itemsize, 4 * (kind in ("all_reduce", "reduce_scatter") and not is_narrow))

    def __call__(self, *arrays: Any) -> list[Any]:
        move, dtype = self.moves[0], arrays[0].dtype
        group = _Group(move.axes, move.parts, self.links)
        if move.kind == "reduce_scatter":
            return group.reduce_scatter(self.moves, arrays)
        if move.kind == "all_reduce":
            return group.all_reduce(move.combiner, arrays)
        if move.kind == "all_gather":
            results = group.all_gather(self.moves, [group.to_wire(array) for array in arrays])
        elif move.kind in ("all_to_all", "exchange"):
            results = [_ONE_ARRAY[move.kind](group, move, group.to_wire(arrays[0]))]
        else:
            return [from_bits(_ONE_ARRAY[move.kind](group, move, to_bits(jnp.asarray(arrays[0]))), dtype)]
        return [_from_wire(result, dtype) for result in results]


def pass_round(axes: tuple[str, ...], links: Links, distance: int, array: Any) -> Any:
    """The array of the device `distance` before this one along `axes`, which close into a ring."""
    group = _Group(axes, parts(axes, links.sizes), links)
    pairs = [(i, (i + distance) % group.parts) for i in range(group.parts)]
    return _from_wire(group.permute(group.to_wire(array), pairs), array.dtype)


@dataclass(frozen=True)
class _Group:
    """The devices that differ only along `axes`."""

    axes: tuple[str, ...]
    parts: int
    links: Links

    def index(self) -> Any:
        return lax.axis_index(self.axes)

    def all_gather(self, moves: Sequence[Move], tiles: Sequence[Any]) -> list[Any]:
        if len(tiles) == 1 and self.links.platform != "cpu":
            (move,) = moves
            whole = lax.all_gather(tiles[0], self.axes, axis=move.dim, tiled=True)
            return [_resized(whole, move.dim, move.after[move.dim])]
        if len(tiles) == 1:
            stacks = [self._stacked(tiles[0])]
        else:
            stacks = self._unflatten(
                self._stacked(jnp.concatenate([x.ravel() for x in tiles])), [x.shape for x in tiles]
            )

        def join(move: Move, stack: Any) -> Any:
            shape = list(stack.shape[1:])
            shape[move.dim] *= self.parts
            return _resized(jnp.moveaxis(stack, 0, move.dim).reshape(shape), move.dim, move.after[move.dim])

        return list(map(join, moves, stacks))

    def reduce_scatter(self, moves: Sequence[Move], arrays: Sequence[Any]) -> list[Any]:
        def separate(move: Move, array: Any) -> Any:
            shape = *move.after[: move.dim], self.parts, *move.after[move.dim :]
            return jnp.moveaxis(array.reshape(shape), move.dim, 0)

        arrays = [_resized(x, m.dim, self.parts * m.after[m.dim]) for m, x in zip(moves, arrays, strict=True)]
        if len(arrays) == 1 and self.links.platform != "cpu":
            return [self._scatter_by_axis(arrays[0], moves[0].dim)]
        stacks = list(map(separate, moves, arrays))
        if len(stacks) == 1:
            return [self._scatter_sum(stacks[0])]
        joined = jnp.concatenate([stack.reshape(self.parts, -1) for stack in stacks], axis=1)
        return self._unflatten(self._scatter_sum(joined), [move.after for move in moves])

    def all_reduce(self, combiner: str, arrays: Sequence[Any]) -> list[Any]:
        dtype, bits = arrays[0].dtype, list(map(to_bits, arrays))
        joined = bits[0] if len(bits) == 1 else jnp.concatenate([array.ravel() for array in bits])
        total = self._combined(combiner, joined).astype(joined.dtype)
        totals = [total] if len(bits) == 1 else self._unflatten(total, [array.shape for array in bits])
        return [from_bits(each, dtype) for each in totals]

    def all_to_all(self, move: Move, tile: Any) -> Any:
        tile = _resized(tile, move.onto, self.parts * move.after[move.onto])
        return _resized(
            lax.all_to_all(tile, self.axes, move.onto, move.dim, tiled=True), move.dim, move.after[move.dim]
        )

    def own_part(self, move: Move, array: Any) -> Any:
        length = move.after[move.dim]
        return lax.dynamic_slice_in_dim(
            _resized(array, move.dim, self.parts * length), self.index() * length, length, move.dim
        )

    def embed(self, move: Move, tile: Any) -> Any:
        shape = list(tile.shape)
        shape[move.dim] *= self.parts
        start = self.index() * tile.shape[move.dim]
        array = lax.dynamic_update_slice_in_dim(jnp.zeros(shape, tile.dtype), tile, start, move.dim)
        return _resized(array, move.dim, move.after[move.dim])

    def exchange(self, move: Move, tile: Any) -> Any:
        if move.window is not None:
            return halos.exchange(move, tile, self.index(), self.permute)
        return self.permute(tile, [(i, i + move.shift) for i in range(self.parts) if 0 <= i + move.shift < self.parts])

    def permute(self, array: Any, pairs: Sequence[tuple[int, int]]) -> Any:
        # `ppermute` numbers the devices in the order of the mesh, whatever the order of its axes.
        ordered = tuple(axis for axis in self.links.sizes if axis in self.axes)
        numbers = np.arange(self.parts).reshape([self.links.sizes[axis] for axis in ordered])
        place = numbers.transpose([ordered.index(axis) for axis in self.axes]).ravel().tolist()
        return lax.ppermute(array, ordered, [(place[sender], place[receiver]) for sender, receiver in pairs])

    def to_wire(self, array: Any) -> Any:
        """XLA corrupts memory on types narrower than a byte, and on CPU widens narrow floats unless they are bits."""
        array = to_bits(jnp.asarray(array))
        if _bits(array.dtype) < 8:
            return array.astype(np.int8 if jnp.issubdtype(array.dtype, jnp.integer) else np.float16)
        narrow_float = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
        if narrow_float and self.links.platform == "cpu" and array.dtype != np.float16:
            return array.view(f"uint{_bits(array.dtype)}")
        return array

    def _unflatten(self, joined: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        sizes, dim = list(map(math.prod, shapes)), joined.ndim - 1
        if self.links.platform == "cpu" and len(set(sizes)) < len(sizes):
            # XLA's CPU backend compiles equal kernels once, but each slice that it fuses into one makes that another.
            # Starts that come out of a three-way branch are operands to it, not constants. The branch reads the
            # array so that it is scheduled beside it; elsewhere it raised the peak memory.
            known = list(np.cumsum([0, *sizes[:-1]], dtype=np.int32))
            starts = lax.switch(joined[(0,) * joined.ndim].astype(bool).astype(np.int32), [lambda: known] * 3)
            pieces = [
                lax.dynamic_slice_in_dim(joined, start, size, dim, allow_negative_indices=False)
                for start, size in zip(starts, sizes, strict=True)
            ]
        else:
            pieces = list(lax.split(joined, sizes, axis=dim))
        return [lax.reshape(piece, (*joined.shape[:-1], *shape)) for piece, shape in zip(pieces, shapes, strict=True)]

    def _stacked(self, tile: Any) -> Any:
        if self.links.over_gloo and self.parts == 2:
            is_own = lax.iota(np.int32, 2) == self.index()
            return jnp.where(is_own.reshape(2, *[1] * tile.ndim), tile[None], self._swap(tile)[None])
        return lax.all_gather(tile, self.axes)

    def _scatter_sum(self, stack: Any) -> Any:
        if not self.links.over_gloo:
            return self._scatter_by_axis(stack, 0)[0]
        terms = self._summable("reduce_scatter", stack)
        if self.parts == 2:
            own, other = (lax.dynamic_index_in_dim(terms, i, 0, False) for i in (self.index(), 1 - self.index()))
            return (own + _from_wire(self._swap(self.to_wire(other)), terms.dtype)).astype(stack.dtype)
        # Gloo's reduce-scatter is slower than sending each tile to its owner.
        received = _from_wire(lax.all_to_all(self.to_wire(terms), self.axes, 0, 0), terms.dtype)
        return _widened(received).sum(0).astype(stack.dtype)

    def _scatter_by_axis(self, array: Any, dim: int) -> Any:
        """Over two axes of a slice at once, the TPU compiler turns a reduce-scatter into an all-reduce."""
        scatter = partial(lax.psum_scatter, axis_name=self.axes, scatter_dimension=dim, tiled=True)
        dtype, grid = array.dtype, self.links.grid(self.axes)
        array = self._summable("reduce_scatter", array)
        if grid is None or grid.ndim == 1:
            return scatter(array).astype(dtype)
        for axis, length in enumerate(grid.shape):
            # The first stage sends nearly all the bytes, so the others can afford float32.
            array = _widened(array) if axis else array
            lines = np.moveaxis(grid, axis, -1).reshape(-1, length).tolist()
            array = lax.optimization_barrier(scatter(array, axis_index_groups=lines))
        array = array.astype(dtype)
        # The pieces now lie in the order of the hardware, which need not be that of the mesh.
        pairs = [(holder, piece) for piece, holder in enumerate(grid.ravel().tolist())]
        return array if all(holder == piece for holder, piece in pairs) else self.permute(array, pairs)

    def _summable(self, kind: str, array: Any) -> Any:
        return array if self.links.sums_narrow(kind, self.axes, array.dtype) else _widened(array)

    def _swap(self, array: Any) -> Any:
        """Between two devices one exchange takes fewer round trips and copies than Gloo's collectives."""
        return self.permute(array, [(0, 1), (1, 0)])

    def _combined(self, combiner: str, array: Any) -> Any:
        if combiner == "sum" and self.links.over_gloo and self.parts == 2 and array.nbytes <= _SHORT_BYTES:
            # One round trip, where Gloo's all-reduce takes two. With `_swap`, XLA could fuse the making of a device's
            # own term into the sum, and round the two devices' results differently.
            first, second = lax.all_gather(_widened(array), self.axes)
            return first + second
        if combiner == "sum":
            return lax.psum(self._summable("all_reduce", array), self.axes)
        if array.dtype == np.bool_ and combiner != "xor":
            combiner = "max" if combiner in ("or", "max") else "min"
        array = _widened(array)
        if combiner not in ("max", "min"):
            return getattr(lax, f"reduce_{combiner}")(lax.all_gather(array, self.axes), (0,))
        extreme = partial(lax.pmax if combiner == "max" else lax.pmin, axis_name=self.axes)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return extreme(array)
        # XLA's own all-reduce drops NaN, so floats travel as integers of the same order, with NaN at the end that wins.
        integers = np.iinfo(f"int{_bits(array.dtype)}")
        winner = np.array(integers.max if combiner == "max" else integers.min, integers.dtype)
        ordered = jnp.where(jnp.isnan(array), winner, _flip_negatives(array.view(integers.dtype)))
        return _flip_negatives(extreme(ordered)).view(array.dtype)


_ONE_ARRAY: dict[str, Callable[[_Group, Move, Any], Any]] = {
    "all_to_all": _Group.all_to_all,
    "embed": _Group.embed,
    "exchange": _Group.exchange,
    "realign": _Group.exchange,
    "first": lambda group, move, array: lax.select(group.index() == 0, array, jnp.zeros_like(array)),
    "offer": lambda group, move, tile: halos.offer(move, tile, group.index()),
    "reshape": lambda group, move, tile: tile.reshape(*move.after, *tile.shape[len(move.before) :]),
    "slice": _Group.own_part,
    "window": lambda group, move, array: halos.local_window(move, array, group.index()),
}


def _from_wire(array: Any, dtype: Any) -> Any:
    if is_key(dtype):
        return from_bits(array, dtype)
    return array.astype(dtype) if _bits(dtype) < 8 else array.view(dtype)


def _bits(dtype: Any) -> int:
    return jax.dtypes.itemsize_bits(dtype)


def _widened(array: Any) -> Any:
    """One device sums narrow numbers in 32 bits, so the mesh does too."""
    if array.dtype.itemsize >= 4:
        return array
    return array.astype(np.float32 if jnp.issubdtype(array.dtype, jnp.floating) else np.int32)


def _flip_negatives(bits: Any) -> Any:
    return jnp.where(bits < 0, bits ^ np.array(np.iinfo(bits.dtype).max, bits.dtype), bits)


def _resized(array: Any, dim: int, length: int) -> Any:
    """With padding added or cut off."""
    if array.shape[dim] > length:
        return lax.slice_in_dim(array, 0, length, axis=dim)
    return halos.padded(array, dim, 0, length - array.shape[dim])
