"""Layouts as XLA and TensorFlow give them: tiles on numbered devices, with no mesh."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from numpy.typing import ArrayLike

from meshloom._base.counts import is_integer
from meshloom._layout.formats import Spec
from meshloom._layout.mesh import Mesh
from meshloom._layout.tiling import MANUAL, ONE_DEVICE, REPLICATED, Tiling, device_numbers, numbered


class Tiled:
    mesh: Mesh | None
    _spec: Spec = ()
    _serialized: bytes | None = None

    @classmethod
    def _from_tiling(cls, tiling: Tiling, serialized: bytes | None = None) -> Self:
        layout = cls.__new__(cls)
        layout.mesh = None
        layout._tiling, layout._serialized = tiling, serialized  # noqa: SLF001
        return layout

    @classmethod
    def manual(cls) -> Self:
        """XLA's mark for a value whose tiles the program handles itself. It only converts to and from an `OpSharding`.

        Returns:
            The layout.

        Example:
            ```python
            import meshloom as ml

            assert ml.Layout.from_op_sharding(ml.Layout.manual().to_op_sharding()) == ml.Layout.manual()
            ```
        """
        return cls._from_tiling(Tiling(MANUAL))

    @classmethod
    def on_device(cls, core: int) -> Self:
        """One device holds the whole array.

        In a step, a loop's layouts or an infeed, `core` counts the cores of a replica. All of them run one program, so
        they all hold the array, and `explain()` says so.

        Args:
            core: The device's number.

        Returns:
            The layout.

        Example:
            ```python
            import jax
            import numpy as np
            import meshloom as ml

            assert ml.Layout.on_device(1).place(np.ones(3)).devices() == {jax.devices()[1]}
            ```
        """
        return cls._from_tiling(Tiling(ONE_DEVICE, (1,), tuple(device_numbers([core]).ravel().tolist())))

    @classmethod
    def split(cls, shape: Sequence[int | None], split_dimension: int, num_devices: int) -> Self:
        """One dimension is split over the devices 0 to `num_devices - 1`.

        Args:
            shape: The array's shape. Only its length matters.
            split_dimension: The dimension to split.
            num_devices: The number of tiles.

        Returns:
            The layout.

        Example:
            ```python
            import meshloom as ml

            assert ml.Layout.split((8, 6), 1, 2).tile_counts == (1, 2)
            ```
        """
        if not is_integer(split_dimension) or not -len(shape) <= split_dimension < len(shape):
            raise ValueError(f"An array of shape {tuple(shape)} has no dimension {split_dimension!r} to split.")
        if not is_integer(num_devices) or num_devices < 1:
            raise ValueError(f"num_devices must be a positive integer, not {num_devices!r}.")
        counts = [1] * len(shape)
        counts[split_dimension] = num_devices
        return cls.tile(numbered(counts))

    @classmethod
    def tile(cls, tile_assignment: ArrayLike) -> Self:
        """Each tile is on a device of your choice.

        Args:
            tile_assignment: Device numbers, with a dimension for each of the array's. Tile `[i, j]` is on the device
                `tile_assignment[i, j]`.

        Returns:
            The layout.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            pieces = ml.Layout.tile([1, 0]).unpack(np.arange(4))
            assert pieces[0].tolist() == [2, 3]
            ```
        """
        return cls._from_tiling(Tiling.of(tile_assignment))

    @classmethod
    def partial_tile(cls, tile_assignment: ArrayLike) -> Self:
        """As `tile`, with several devices holding each tile.

        Args:
            tile_assignment: As for `tile`, with one more dimension that lists the holders of each tile.

        Returns:
            The layout.

        Example:
            ```python
            import meshloom as ml

            assert ml.Layout.partial_tile([[0, 1], [2, 3]]).tile_counts == (2,)
            ```
        """
        return cls._from_tiling(Tiling.of(tile_assignment, partial=True))

    @classmethod
    def subgroup_tile(cls, tile_assignment: ArrayLike, subgroup_modes: Sequence[str]) -> Self:
        """As `tile`, with groups of devices that hold copies or are left to the program.

        Args:
            tile_assignment: As for `tile`, with one more dimension for each mode.
            subgroup_modes: "REPLICATED" or "MANUAL" for each of those dimensions.

        Returns:
            The layout.

        Example:
            ```python
            import meshloom as ml

            assert ml.Layout.subgroup_tile([[0, 1], [2, 3]], ["REPLICATED"]).tile_counts == (2,)
            ```
        """
        known = {"REPLICATED": REPLICATED, "MANUAL": MANUAL}
        modes = [known.get(str(mode).upper(), -1) for mode in subgroup_modes]
        return cls._from_tiling(Tiling.of(tile_assignment, subgroups=modes))

    @classmethod
    def mesh_split(
        cls,
        device_mesh: ArrayLike,
        tensor_split_dims_mapping: Sequence[int],
        *,
        manual_mesh_dims: Sequence[int] | None = None,
    ) -> Self:
        """Each dimension is split over an axis of an array of device numbers. The unused axes hold copies.

        Args:
            device_mesh: The device numbers.
            tensor_split_dims_mapping: For each dimension, the axis of `device_mesh` that splits it, or -1 for none.
            manual_mesh_dims: The axes that are left to the program, as in `manual`.

        Returns:
            The layout.

        Example:
            ```python
            import meshloom as ml

            assert ml.Layout.mesh_split([[0, 1, 2], [3, 4, 5]], [1, -1]).tile_counts == (3, 1)
            ```
        """
        devices = device_numbers(device_mesh)
        splits = [[] if axis == -1 else [axis] for axis in tensor_split_dims_mapping]
        manual = [] if manual_mesh_dims is None else list(manual_mesh_dims)
        used = [axis for split in splits for axis in split] + manual
        if len(set(used)) < len(used) or not all(is_integer(a) and 0 <= a < devices.ndim for a in used):
            raise ValueError(
                f"The mapping {list(tensor_split_dims_mapping)} and the manual dimensions {manual} may name "
                f"each of the axes 0 to {devices.ndim - 1} of the device mesh once; -1 means none."
            )
        return cls._from_tiling(Tiling.of_axes(devices, splits, manual))

    @classmethod
    def from_op_sharding(cls, data: bytes) -> Self:
        """Read XLA's `OpSharding` message.

        Args:
            data: The serialized message, with its devices listed or in the iota form.

        Returns:
            An XLA form.

        Raises:
            ValueError: The bytes are not the sharding of one array.

        Example:
            ```python
            import meshloom as ml

            layout = ml.Layout.tile([[0, 1], [2, 3]])
            assert ml.Layout.from_op_sharding(layout.to_op_sharding()) == layout
            ```
        """
        return cls._from_tiling(Tiling.decode(data), bytes(data))

    def to_op_sharding(self) -> bytes:
        """Write XLA's `OpSharding` message. A named layout numbers its devices by their place in the mesh.

        Returns:
            The serialized message. One that was read is written back byte for byte.

        Example:
            ```python
            import meshloom as ml

            layout = ml.Layout.tile([[0, 1], [2, 3]])
            assert ml.Layout.from_op_sharding(layout.to_op_sharding()) == layout
            ```
        """
        return self._tiling.encode() if self._serialized is None else self._serialized

    @property
    def spec(self) -> tuple[str | tuple[str, ...] | None, ...] | None:
        """For each dimension of a named layout, its axis, its axes or None. None for XLA's forms."""
        if self.mesh is None:
            return None
        return tuple(axes[0] if len(axes) == 1 else axes or None for axes in self._spec)

    @property
    def tile_counts(self) -> tuple[int, ...]:
        """The number of tiles along each dimension that the layout speaks of."""
        return self._tiling.counts

    @cached_property
    def _tiling(self) -> Tiling:
        assert self.mesh is not None
        names = list(self.mesh.shape)
        splits = [[names.index(axis) for axis in axes] for axes in self._spec]
        return Tiling.of_axes(numbered(self.mesh.devices.shape), splits) if splits else Tiling(REPLICATED)


def tiling_of(layout: Tiled) -> Tiling:
    return layout._tiling  # noqa: SLF001
