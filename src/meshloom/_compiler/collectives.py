"""Move values between whole, sharded and one-row-a-replica, on tracers.

Every `shard_map` that communicates is manual over the whole mesh: XLA's CPU backend aborts on a 16-bit reduction
in one that is only partly manual.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from meshloom._compiler.specs import split_dim
from meshloom._layout.formats import Format, Spec, spans_hosts, to_partition_spec


@dataclass(frozen=True)
class Replicas:
    """The batch axis of a mesh. *Rows* are an array whose first dimension has a partial sum for each replica."""

    mesh: jax.sharding.Mesh
    axis: str

    @property
    def count(self) -> int:
        return self.mesh.shape.get(self.axis, 1)

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    def spread(self, array: jax.Array, dim: int) -> jax.Array:
        """Split `dim` over the replicas, and leave the other dimensions to XLA."""
        spec = [self.axis if other == dim else PartitionSpec.UNCONSTRAINED for other in range(array.ndim)]
        return lax.with_sharding_constraint(array, NamedSharding(self.mesh, PartitionSpec(*spec)))

    def constrain(self, array: jax.Array, spec: Spec) -> jax.Array:
        return lax.with_sharding_constraint(array, NamedSharding(self.mesh, to_partition_spec(spec)))

    def cut(self, array: Any, dim: int) -> jax.Array:
        """`dim`, padded with zeros, as two dimensions: the replica and its share."""
        share = -(-array.shape[dim] // self.count)
        if gap := share * self.count - array.shape[dim]:
            array = jnp.pad(array, [(0, gap * (other == dim)) for other in range(array.ndim)])
        return self.spread(jnp.reshape(array, (*array.shape[:dim], self.count, share, *array.shape[dim + 1 :])), dim)

    def zero_rows(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return self.spread(jnp.zeros((self.count, *shape), dtype), 0)

    def rows_of_whole(self, array: jax.Array) -> jax.Array:
        """Rows that sum to `array`: the first replica has it all."""
        zeros = self.zero_rows(array.shape, array.dtype)
        first = lax.broadcasted_iota(np.int32, zeros.shape, 0) == 0
        return self.spread(lax.select(first, lax.broadcast(array, (self.count,)), zeros), 0)

    def rows_of_shards(self, array: jax.Array, spec: Spec) -> jax.Array:
        """Rows that sum to `array`: each replica has its own tile, so nothing is sent."""
        split = self._split(array.shape, array.dtype, spec)

        def place(tile: jax.Array) -> jax.Array:
            start = lax.axis_index(self.axis) * tile.shape[split.dim]
            zeros = jnp.zeros(split.local_shape, tile.dtype)
            return lax.dynamic_update_slice_in_dim(zeros, tile, start, split.dim)[None]

        rows = self._manually(place, (split.sharded,), split.rows)(split.format.pack(array))
        return lax.slice(rows, (0,) * rows.ndim, (self.count, *array.shape))

    def gather(self, arrays: Sequence[jax.Array], specs: Sequence[Spec]) -> list[jax.Array]:
        """Make sharded arrays of one dtype whole on each replica, in one collective."""
        splits = [self._split(array.shape, array.dtype, spec) for array, spec in zip(arrays, specs, strict=True)]

        def gather(*tiles: jax.Array) -> list[jax.Array]:
            if len(tiles) == 1:
                return [splits[0].join(self._all_gather(tiles[0]))]
            joined = self._all_gather(jnp.concatenate([tile.ravel() for tile in tiles]))
            pieces = _unflatten(joined, [tile.shape for tile in tiles])
            return [split.join(piece) for split, piece in zip(splits, pieces, strict=True)]

        run = self._manually(gather, tuple(s.sharded for s in splits), [s.whole for s in splits])
        padded = run(*(split.format.pack(array) for split, array in zip(splits, arrays, strict=True)))
        return [lax.slice(new, (0,) * new.ndim, old.shape) for new, old in zip(padded, arrays, strict=True)]

    def reduce(self, rows: Sequence[jax.Array], specs: Sequence[Spec]) -> list[jax.Array]:
        """Sum rows of one dtype straight into shards, in one collective."""
        splits = [self._split(row.shape[1:], row.dtype, spec) for row, spec in zip(rows, specs, strict=True)]

        def reduce(*local: jax.Array) -> list[jax.Array]:
            tiles = [split.separate(row[0]) for split, row in zip(splits, local, strict=True)]
            if len(tiles) == 1:
                return [self._scatter_sum(tiles[0])]
            joined = jnp.concatenate([tile.reshape(self.count, -1) for tile in tiles], axis=1)
            return _unflatten(self._scatter_sum(joined), [tile.shape[1:] for tile in tiles])

        run = self._manually(reduce, tuple(s.rows for s in splits), [s.sharded for s in splits])
        tiles = run(*(split.pad_rows(row) for split, row in zip(splits, rows, strict=True)))
        return [split.format.unpack(tile) for split, tile in zip(splits, tiles, strict=True)]

    def all_reduce(self, rows: Sequence[jax.Array], specs: Sequence[Spec | None]) -> list[jax.Array]:
        """Sum rows of one dtype onto every replica, in one collective. Several must be on no other axis."""
        if len(rows) == 1:
            total = _widened(rows[0]).sum(0).astype(rows[0].dtype)
            return [total if specs[0] is None else self.constrain(total, specs[0])]

        def reduce(*local: jax.Array) -> list[jax.Array]:
            joined = _widened(jnp.concatenate([row.ravel() for row in local]))
            total = lax.psum(joined, self.axis).astype(local[0].dtype)
            return _unflatten(total, [row.shape[1:] for row in local])

        return self._manually(reduce, PartitionSpec(self.axis), PartitionSpec())(*rows)

    def each(self, fn: Callable[..., Any], dims: Sequence[Any], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Rows of `fn`'s results on each replica's share of `dims`, which `cut` has made."""

        def local(*shares: jax.Array) -> list[jax.Array]:
            return [result[None] for result in fn(*map(jnp.squeeze, shares, dims))]

        specs = tuple(PartitionSpec(*[None] * dim, self.axis) for dim in dims)
        return self._manually(local, specs, PartitionSpec(self.axis), {self.axis})(*arrays)

    @cached_property
    def _over_gloo(self) -> bool:
        return self.platform == "cpu" and spans_hosts(self.mesh)

    def _all_gather(self, tile: jax.Array) -> jax.Array:
        if self.platform == "cpu" and tile.dtype == jnp.bfloat16:
            # XLA's CPU backend would widen it to float32 first.
            return self._all_gather(tile.view(np.uint16)).view(tile.dtype)
        if self._over_gloo and self.count == 2:
            is_own = jnp.arange(2) == lax.axis_index(self.axis)
            return jnp.where(is_own.reshape(2, *[1] * tile.ndim), tile[None], self._swap(tile)[None])
        return lax.all_gather(tile, self.axis)

    def _scatter_sum(self, tiles: jax.Array) -> jax.Array:
        if not self._over_gloo:
            return lax.psum_scatter(_widened(tiles), self.axis).astype(tiles.dtype)
        if self.count == 2:
            own = lax.axis_index(self.axis)
            return lax.dynamic_index_in_dim(tiles, own, 0, False) + self._swap(
                lax.dynamic_index_in_dim(tiles, 1 - own, 0, False)
            )
        # Gloo's reduce-scatter is slower than sending each tile to its owner.
        return _widened(lax.all_to_all(tiles, self.axis, 0, 0)).sum(0).astype(tiles.dtype)

    def _swap(self, array: jax.Array) -> jax.Array:
        """Between two replicas one exchange takes fewer round trips and copies than Gloo's collectives."""
        return lax.ppermute(array, self.axis, [(0, 1), (1, 0)])

    def _manually(
        self, fn: Callable[..., Any], inputs: Any, outputs: Any, axes: Set[str] = frozenset()
    ) -> Callable[..., Any]:
        return jax.shard_map(fn, mesh=self.mesh, in_specs=inputs, out_specs=outputs, axis_names=axes, check_vma=False)

    def _split(self, shape: tuple[int, ...], dtype: Any, spec: Spec) -> "_Split":
        dim = split_dim(spec, self.axis)
        assert dim is not None
        # Tiles are neighbours only if the batch axis is the last on its dimension.
        axes = spec[dim][: spec[dim].index(self.axis) + 1]
        return _Split(Format(shape, dtype, self.mesh, (*spec[:dim], axes, *spec[dim + 1 :])), dim, self)


@dataclass(frozen=True)
class _Split:
    """An array whose dimension `dim` is split over the replicas."""

    format: Format
    dim: int
    replicas: Replicas

    @property
    def sharded(self) -> PartitionSpec:
        return to_partition_spec(self.format.spec)

    @property
    def whole(self) -> PartitionSpec:
        axis = self.replicas.axis
        return to_partition_spec(tuple(tuple(name for name in axes if name != axis) for axes in self.format.spec))

    @property
    def rows(self) -> PartitionSpec:
        return PartitionSpec(self.replicas.axis, *self.whole)

    @property
    def local_shape(self) -> tuple[int, ...]:
        tile = self.format.tile_shape
        return (*tile[: self.dim], tile[self.dim] * self.replicas.count, *tile[self.dim + 1 :])

    def pad_rows(self, rows: jax.Array) -> jax.Array:
        gaps = [(0, full - size) for full, size in zip(self.format.stored.shape, self.format.shape, strict=True)]
        return jnp.pad(rows, [(0, 0), *gaps]) if any(gap for _, gap in gaps) else rows

    def join(self, tiles: jax.Array) -> jax.Array:
        return jnp.moveaxis(tiles, 0, self.dim).reshape(self.local_shape)

    def separate(self, array: jax.Array) -> jax.Array:
        tile = self.format.tile_shape
        return jnp.moveaxis(array.reshape(*tile[: self.dim], self.replicas.count, *tile[self.dim :]), self.dim, 0)


def _unflatten(joined: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    pieces = lax.split(joined, [int(np.prod(shape)) for shape in shapes], axis=joined.ndim - 1)
    return [piece.reshape((*joined.shape[:-1], *shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def _widened(array: jax.Array) -> jax.Array:
    """One device sums 16-bit numbers in 32 bits, so the replicas do too."""
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array
