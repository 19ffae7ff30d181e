"""Carry out moves on tiles, inside the one `shard_map` that a compiled step is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.lower import halos
from meshloom._compiler.place.reshard import Move, Role
from meshloom._graph.graph import Node, Value
from meshloom._graph.placement import parts
from meshloom._layout.formats import from_bits, is_key, to_bits


@dataclass(frozen=True)
class Group:
    """The devices that differ only along `axes`. A backend overrides the collectives that it has better forms of."""

    mesh: MeshAxes
    axes: tuple[str, ...]
    moves_any_dimension: ClassVar[bool] = True
    """Whether it gathers and scatters as quickly along any dimension as along a new first one."""

    @property
    def parts(self) -> int:
        return parts(self.axes, self.mesh.sizes)

    @property
    def swaps(self) -> bool:
        """Whether it is two devices that gather and scatter by exchanging tiles, and so copy what they keep."""
        return False

    def index(self) -> Any:
        return lax.axis_index(self.axes)

    def sums_narrow(self, kind: str) -> bool:
        """Whether bfloat16 terms travel as they are. Across a model axis, the products of activations do."""
        return kind == "all_reduce" and self.mesh.spread.isdisjoint(self.axes)

    def node(self, move: Move, tile: Value, role: Role, cause: str) -> Node:
        stays = tile.dtype == jnp.bfloat16 and move.combiner == "sum" and self.sums_narrow(move.kind)
        wire = _wide(tile.dtype) if move.kind in ("all_reduce", "reduce_scatter") and not stays else tile.dtype
        moves = (replace(move, role=role, cause=cause, wire=wire),)
        result = Value(move.after, tile.dtype, placement=move.placement or tile.placement)
        return Node(f"move.{move.kind}", [tile], [result], partial(self.send, moves), moves=moves)

    def send(self, moves: Sequence[Move], *arrays: Any) -> list[Any]:
        """Moves of one kind, on arrays of one dtype, share a collective."""
        move, dtype = moves[0], arrays[0].dtype
        if move.kind == "reduce_scatter":
            return self._reduce_scatter(moves, arrays)
        if move.kind == "all_reduce":
            return self._all_reduce(move, arrays)
        if move.kind == "all_gather":
            results = self._all_gather(moves, list(map(self.to_wire, arrays)))
        elif move.kind in ("all_to_all", "exchange"):
            results = [_ONE_ARRAY[move.kind](self, move, self.to_wire(arrays[0]))]
        else:
            return [from_bits(_ONE_ARRAY[move.kind](self, move, to_bits(jnp.asarray(arrays[0]))), dtype)]
        return [from_wire(result, dtype) for result in results]

    def pass_to(self, receivers: Sequence[int], array: Any) -> Any:
        """Each device gives its array to the one that is listed for it."""
        return from_wire(self.permute(self.to_wire(array), list(enumerate(receivers))), array.dtype)

    def pass_round(self, distance: int, array: Any) -> Any:
        return self.pass_to([(i + distance) % self.parts for i in range(self.parts)], array)

    def ragged(self, rows: Any, sent: Any, received: Any) -> Any:
        """An all-to-all of `[devices, room, width]` in which only the first rows of each part travel."""
        flat, starts = lax.collapse(rows, 0, 2), rows.shape[1] * lax.iota(np.int32, self.parts)
        there = jnp.broadcast_to(starts[self.index()], starts.shape)
        arrived = lax.ragged_all_to_all(flat, jnp.zeros_like(flat), starts, sent, there, received, axis_name=self.axes)
        return arrived.reshape(rows.shape)

    def to_wire(self, array: Any) -> Any:
        """XLA corrupts memory on types narrower than a byte."""
        array = to_bits(jnp.asarray(array))
        if _bits(array.dtype) < 8:
            return array.astype(np.int8 if jnp.issubdtype(array.dtype, jnp.integer) else np.float16)
        return array

    def stacked(self, tile: Any) -> Any:
        return lax.all_gather(tile, self.axes)

    def scatter(self, terms: Any, dim: int) -> Any:
        return lax.psum_scatter(terms, self.axes, scatter_dimension=dim, tiled=True)

    def scatter_stack(self, terms: Any) -> Any:
        return self.scatter(terms, 0)[0]

    def total(self, terms: Any) -> Any:
        return lax.psum(terms, self.axes)

    def pieces(self, joined: Any, sizes: Sequence[int]) -> Sequence[Any]:
        return lax.split(joined, sizes, axis=joined.ndim - 1)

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
        senders = [i for i in range(self.parts) if move.wraps or 0 <= i + move.shift < self.parts]
        return self.permute(tile, [(i, (i + move.shift) % self.parts) for i in senders])

    def permute(self, array: Any, pairs: Sequence[tuple[int, int]]) -> Any:
        # `ppermute` numbers the devices in the order of the mesh, whatever the order of its axes.
        ordered = tuple(axis for axis in self.mesh.sizes if axis in self.axes)
        numbers = np.arange(self.parts).reshape([self.mesh.sizes[axis] for axis in ordered])
        place = numbers.transpose([ordered.index(axis) for axis in self.axes]).ravel().tolist()
        return lax.ppermute(array, ordered, [(place[sender], place[receiver]) for sender, receiver in pairs])

    def _all_gather(self, moves: Sequence[Move], tiles: Sequence[Any]) -> list[Any]:
        def join(move: Move, stack: Any) -> Any:
            shape = list(stack.shape[1:])
            shape[move.dim] *= self.parts
            return jnp.moveaxis(stack, 0, move.dim).reshape(shape)

        if tiles[1:]:
            joined = self.stacked(jnp.concatenate([tile.ravel() for tile in tiles]))
            wholes = list(map(join, moves, self._unflatten(joined, [tile.shape for tile in tiles])))
        elif self.moves_any_dimension:
            wholes = [lax.all_gather(tiles[0], self.axes, axis=moves[0].dim, tiled=True)]
        else:
            wholes = [join(moves[0], self.stacked(tiles[0]))]
        return [_resized(whole, move.dim, move.after[move.dim]) for move, whole in zip(moves, wholes, strict=True)]

    def _reduce_scatter(self, moves: Sequence[Move], arrays: Sequence[Any]) -> list[Any]:
        def separate(move: Move, array: Any) -> Any:
            shape = *move.after[: move.dim], self.parts, *move.after[move.dim :]
            return jnp.moveaxis(array.reshape(shape), move.dim, 0)

        arrays = [_resized(x, m.dim, self.parts * m.after[m.dim]) for m, x in zip(moves, arrays, strict=True)]
        wire, dtype = moves[0].wire, arrays[0].dtype
        if arrays[1:]:
            joined = jnp.concatenate([stack.reshape(self.parts, -1) for stack in map(separate, moves, arrays)], axis=1)
            return self._unflatten(self.scatter_stack(joined.astype(wire)).astype(dtype), [x.after for x in moves])
        if self.moves_any_dimension:
            return [self.scatter(arrays[0].astype(wire), moves[0].dim).astype(dtype)]
        return [self.scatter_stack(separate(moves[0], arrays[0]).astype(wire)).astype(dtype)]

    def _all_reduce(self, move: Move, arrays: Sequence[Any]) -> list[Any]:
        dtype, bits = arrays[0].dtype, list(map(to_bits, arrays))
        joined = bits[0] if len(bits) == 1 else jnp.concatenate([array.ravel() for array in bits])
        if move.combiner == "sum":
            total = self.total(joined if is_key(dtype) else joined.astype(move.wire)).astype(joined.dtype)
        else:
            total = self._combined(move.combiner, joined).astype(joined.dtype)
        totals = [total] if len(bits) == 1 else self._unflatten(total, [array.shape for array in bits])
        return [from_bits(each, dtype) for each in totals]

    def _unflatten(self, joined: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        pieces = self.pieces(joined, list(map(math.prod, shapes)))
        return [lax.reshape(piece, (*joined.shape[:-1], *shape)) for piece, shape in zip(pieces, shapes, strict=True)]

    def _combined(self, combiner: str, array: Any) -> Any:
        if array.dtype == np.bool_ and combiner != "xor":
            combiner = "max" if combiner in ("or", "max") else "min"
        array = widened(array)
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


_ONE_ARRAY: dict[str, Callable[[Group, Move, Any], Any]] = {
    "all_to_all": Group.all_to_all,
    "embed": Group.embed,
    "exchange": Group.exchange,
    "realign": Group.exchange,
    "first": lambda group, move, array: lax.select(group.index() == 0, array, jnp.zeros_like(array)),
    "offer": lambda group, move, tile: halos.offer(move, tile, group.index()),
    "reshape": lambda group, move, tile: tile.reshape(*move.after, *tile.shape[len(move.before) :]),
    "slice": Group.own_part,
    "window": lambda group, move, array: halos.local_window(move, array, group.index()),
}


def from_wire(array: Any, dtype: Any) -> Any:
    if is_key(dtype):
        return from_bits(array, dtype)
    return array.astype(dtype) if _bits(dtype) < 8 else array.view(dtype)


def _bits(dtype: Any) -> int:
    return jax.dtypes.itemsize_bits(dtype)


def widened(array: Any) -> Any:
    return array.astype(_wide(array.dtype))


def _wide(dtype: Any) -> Any:
    """One device sums narrow numbers in 32 bits, so the mesh does too."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def _flip_negatives(bits: Any) -> Any:
    return jnp.where(bits < 0, bits ^ np.array(np.iinfo(bits.dtype).max, bits.dtype), bits)


def _resized(array: Any, dim: int, length: int) -> Any:
    """With padding added or cut off."""
    if array.shape[dim] > length:
        return lax.slice_in_dim(array, 0, length, axis=dim)
    return halos.padded(array, dim, 0, length - array.shape[dim])
