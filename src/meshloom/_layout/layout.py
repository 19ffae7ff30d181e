"""Which device holds which tile of an array."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from meshloom._base.counts import is_integer
from meshloom._layout import dtensor, transfer
from meshloom._layout.formats import Placed, to_spec
from meshloom._layout.mesh import Mesh
from meshloom._layout.shardings import check_rank, read_spec, sharding_of, tiling_with_devices
from meshloom._layout.tiling import MANUAL, ONE_DEVICE, REPLICATED, Tiling
from meshloom._layout.xla_forms import Tiled
from meshloom._topology.picture import draw_tiles

NamedSpec = Sequence[str | Sequence[str] | None] | PartitionSpec | str | None
"""For each dimension, the mesh axis that splits it, several axes, or None."""


class Layout(Tiled):
    """Which device holds which tile of an array.

    The constructor makes a *named* layout, which speaks of the axes of a mesh. The class methods `on_device`, `split`,
    `tile` and the like make *XLA forms*, which number their devices and need no mesh.

    Args:
        mesh: The devices.
        spec: For each dimension, the mesh axis that splits it, a tuple of axes, or None. Dimensions after the last
            entry stay whole, and the axes that are not named hold copies.

    Raises:
        ValueError: `spec` names an axis twice, or one that the mesh lacks.

    Example:
        ```python
        import meshloom as ml

        layout = ml.Layout(ml.Mesh("data:2,model:2"), (None, "model"))
        assert layout.tile_counts == (1, 2)
        ```
    """

    mesh: Mesh | None
    """The mesh of a named layout. None for XLA's forms."""

    _dtensor_name = ""

    def __init__(self, mesh: Mesh, spec: NamedSpec) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"A layout starts with a meshloom.Mesh, as in Layout(mesh, ('data',)): {mesh!r}.")
        self.mesh = mesh
        self._spec = read_spec(spec, mesh)

    @classmethod
    def replicated(cls, mesh: Mesh | None = None) -> "Layout":
        """Every device holds the whole array. In a `Loop`'s `layouts=`, this also keeps a leaf from being sharded.

        Args:
            mesh: The devices. Without it, the layout is for whichever mesh it is used on.

        Returns:
            The layout.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            pieces = ml.Layout.replicated(ml.Mesh("data:2")).unpack(np.arange(3))
            assert [piece.tolist() for piece in pieces] == [[0, 1, 2], [0, 1, 2]]
            ```
        """
        return cls._from_tiling(Tiling(REPLICATED)) if mesh is None else cls(mesh, ())

    @classmethod
    def from_dtensor(cls, text: str, *, mesh: Mesh | None = None) -> "Layout":
        """Read a DTensor layout string.

        Args:
            text: What `dtensor.Layout.to_string()` gives.
            mesh: A mesh with the string's axes. The default is one of the live devices with the string's numbers.

        Returns:
            A named layout.

        Raises:
            ValueError: The text is no layout, or does not fit `mesh` or the live devices.

        Example:
            ```python
            import meshloom as ml

            text = "sharding_specs:x,unsharded, mesh:|x=2|0,1|0,1|/device:CPU:0,/device:CPU:1"
            assert ml.Layout.from_dtensor(text).spec == ("x", None)
            ```
        """
        mesh, spec, name = dtensor.parse_layout(text, mesh)
        layout = cls(mesh, spec)
        layout._dtensor_name = name
        return layout

    def to_dtensor(self, *, ndim: int | None = None, mesh: Mesh | None = None) -> str:
        """Write a DTensor layout string. Its mesh has the name that `from_dtensor` read, or none.

        Args:
            ndim: The array's number of dimensions, since DTensor needs an entry for each. The default is the number of
                entries that this layout has.
            mesh: The devices that the numbers of an XLA form count. The default is `jax.devices()`.

        Returns:
            Text for `dtensor.Layout.from_string`.

        Raises:
            ValueError: A dimension is split over several axes, which DTensor cannot express, or the layout is manual.

        Example:
            ```python
            import meshloom as ml

            layout = ml.Layout(ml.Mesh("data:2"), ("data", None))
            assert layout.to_dtensor().startswith("sharding_specs:data,unsharded, mesh:|data=2|0,1|0,1|")
            ```
        """
        if ndim is not None and (not is_integer(ndim) or ndim < 0):
            raise ValueError(f"ndim is the array's number of dimensions, not {ndim!r}.")
        ndim = len(self.tile_counts) if ndim is None else ndim
        sharding = sharding_of(self, ndim, mesh)
        named = Layout.from_sharding(sharding)
        assert named.mesh is not None
        return dtensor.layout_text(named.mesh, to_spec(sharding.spec, ndim), self._dtensor_name)

    @classmethod
    def from_sharding(cls, sharding: jax.sharding.Sharding) -> "Layout":
        """Read a JAX sharding.

        Args:
            sharding: A `NamedSharding`, or any sharding on one device.

        Returns:
            The layout.

        Raises:
            ValueError: It is of another kind, or its mesh is abstract.

        Example:
            ```python
            import meshloom as ml

            layout = ml.Layout(ml.Mesh("data:2"), ("data", None))
            assert ml.Layout.from_sharding(layout.to_sharding()) == layout
            ```
        """
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
            return cls(Mesh(dict(sharding.mesh.shape), devices=sharding.mesh.devices), sharding.spec)
        if isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices == 1:
            (device,) = sharding.device_set
            if device in jax.devices():
                return cls.on_device(jax.devices().index(device))
            return cls(Mesh("data:1", devices=[device]), ())
        raise ValueError(f"{sharding!r} has no layout. Pass a NamedSharding on a mesh of real devices.")

    def to_sharding(self, *, mesh: Mesh | None = None) -> NamedSharding:
        """Write a JAX sharding.

        Args:
            mesh: The devices that the numbers of an XLA form count. The default is `jax.devices()`.

        Returns:
            The sharding.

        Raises:
            ValueError: The layout is manual, or names a device that is not there.

        Example:
            ```python
            import meshloom as ml

            layout = ml.Layout(ml.Mesh("data:2"), ("data", None))
            assert ml.Layout.from_sharding(layout.to_sharding()) == layout
            ```
        """
        return sharding_of(self, len(self.tile_counts), mesh)

    def place(self, array: ArrayLike, *, mesh: Mesh | None = None) -> jax.Array | Placed:
        """Copy an array to this layout.

        Args:
            array: An array on the host, or in any other layout or mesh.
            mesh: The devices that the numbers of an XLA form count. The default is `jax.devices()`.

        Returns:
            A `jax.Array` if the tiles are equal. If not, a padded array that `np.asarray`, `place` and `unpack` read.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            layout = ml.Layout(ml.Mesh("data:2"), ("data", None))
            assert layout.place(np.ones((4, 3))).addressable_shards[0].data.shape == (2, 3)
            ```
        """
        return transfer.copy_to(array, sharding_of(self, np.ndim(array), mesh))

    def unpack(self, array: ArrayLike) -> list[np.ndarray]:
        """Cut an array into the tiles that the devices would hold in this layout.

        Args:
            array: An array, wherever it is.

        Returns:
            A NumPy array for each device, in the order of `mesh.devices.flat` or of the device numbers.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            layout = ml.Layout(ml.Mesh("data:2"), ("data", None))
            assert [piece.shape for piece in layout.unpack(np.ones((5, 3)))] == [(3, 3), (2, 3)]
            ```
        """
        check_rank(self, np.ndim(array))
        return transfer.unpack(array, tiling_with_devices(self))

    def pack(self, pieces: Sequence[ArrayLike], *, mesh: Mesh | None = None) -> jax.Array | Placed:
        """Build an array in this layout from its tiles. This undoes `unpack`.

        Args:
            pieces: The tile of each device, in the order that `unpack` gives.
            mesh: The devices that the numbers of an XLA form count. The default is `jax.devices()`.

        Returns:
            A `jax.Array` if the tiles are equal. If not, a padded array that `np.asarray`, `place` and `unpack` read.

        Raises:
            ValueError: The pieces are not the tiles of one array, or two copies of a tile differ.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            layout = ml.Layout(ml.Mesh("data:2"), ("data", None))
            assert layout.pack([np.zeros((2, 3)), np.ones((2, 3))]).shape == (4, 3)
            ```
        """
        shape, dtype, read = transfer.join(pieces, tiling_with_devices(self, mesh))
        return transfer.build(shape, dtype, sharding_of(self, len(shape), mesh), read)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> Hashable:
        if self.mesh is None:
            return self._tiling
        return self.mesh, tuple((dim, axes) for dim, axes in enumerate(self._spec) if axes)

    def __repr__(self) -> str:
        if self.mesh is not None:
            return f"Layout(Mesh({str(self.mesh)!r}), {self.spec})"
        tiling = self._tiling
        if tiling.kind in (REPLICATED, MANUAL):
            return "Layout.replicated()" if tiling.kind == REPLICATED else "Layout.manual()"
        if tiling.kind == ONE_DEVICE:
            return f"Layout.on_device({tiling.devices[0]})"
        small = len(tiling.devices) <= 64
        devices = np.reshape(tiling.devices, tiling.grid).tolist() if small else f"<{tiling.grid} devices>"
        if tiling.subgroups:
            modes = ["MANUAL" if mode == MANUAL else "REPLICATED" for mode in tiling.subgroups]
            return f"Layout.subgroup_tile({devices}, {modes})"
        return f"Layout.{'partial_tile' if tiling.partial else 'tile'}({devices})"

    def __str__(self) -> str:
        """The layout, then a picture of the devices that hold each tile."""
        if self.mesh is not None:
            ids = np.array([device.id for device in self.mesh.devices.flat])
            holders = ids[tiling_with_devices(self).holders()]
        else:
            holders = self._tiling.holders() if self._tiling.devices else np.array(["every device"])
        return f"{self!r}\n{draw_tiles(holders)}"
