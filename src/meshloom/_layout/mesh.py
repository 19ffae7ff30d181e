"""Devices arranged along named axes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np

from meshloom._base.axes import axes_text, fill_axes, parse_axes, product_text
from meshloom._base.host import is_host
from meshloom._topology.arrange import arrange

Result = TypeVar("Result")


class Mesh:
    """Devices arranged along named axes.

    Devices that have coordinates or span hosts are ordered so that neighbours are close, and so that model axes stay
    inside a host.

    Args:
        axes: The size of each axis, as text such as "data:4,model:2" or as a dict. One size may be -1, which uses
            all the devices.
        devices: The devices to choose from, by default all of the job's. A NumPy array of them that already has the
            mesh's shape is used as it is.

    Raises:
        ValueError: `axes` cannot be read, or there are too few devices.

    Example:
        ```python
        import meshloom as ml

        mesh = ml.Mesh("data:2,model:2")
        assert mesh.shape == {"data": 2, "model": 2} and mesh.size == 4
        ```
    """

    shape: dict[str, int]
    """The size of each axis, by name."""
    size: int
    """The number of devices."""
    devices: np.ndarray
    """The JAX devices, with a dimension for each axis."""

    def __init__(
        self, axes: str | Mapping[str, int], *, devices: Sequence[jax.Device] | np.ndarray | None = None
    ) -> None:
        sizes = parse_axes(axes)
        pool = _check_devices(jax.devices() if devices is None else devices)
        self.shape = fill_axes(sizes, len(pool))
        self.size = math.prod(self.shape.values())
        if self.size > len(pool):
            raise ValueError(self._shortage(pool, given=devices is not None))
        grid = tuple(self.shape.values())
        if not (isinstance(devices, np.ndarray) and devices.shape == grid):
            pool = arrange(pool, self.shape)
        self.devices = np.fromiter(pool, object).reshape(grid)
        self.devices.flags.writeable = False

    @cached_property
    def jax_mesh(self) -> jax.sharding.Mesh:
        """The same devices and axes as a JAX mesh."""
        return auto_mesh(self.devices, tuple(self.shape))

    @cached_property
    def cross_host_axes(self) -> tuple[str, ...]:
        """The axes along which communication leaves a host."""
        hosts = np.reshape([device.process_index for device in self.devices.flat], self.devices.shape)
        return tuple(name for axis, name in enumerate(self.shape) if np.diff(hosts, axis=axis).any())

    def _shortage(self, pool: list[jax.Device], given: bool) -> str:
        needs = f"The mesh {self} needs {product_text(self.shape.values())} devices, but "
        if given:
            return f"{needs}devices= has {len(pool)}. Pass more devices, or use a smaller mesh."
        platform = pool[0].platform
        remedy = f"Use a smaller mesh, such as 'data:{len(pool)}'"
        if is_host(platform):
            each = -(-self.size // jax.process_count())
            remedy += f", or call meshloom.initialize(cpu_devices={each}) before any other use of JAX"
        return f"{needs}the job has {len(pool)} ({platform}). {remedy}."

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(self.shape.items()), tuple(self.devices.flat)

    def __deepcopy__(self, memo: Any) -> "Mesh":
        return self  # It never changes, and devices cannot be copied.

    def __str__(self) -> str:
        return axes_text(self.shape)

    def __repr__(self) -> str:
        ids = ", ".join(str(device.id) for device in self.devices.flat[:16]) + ", ..." * (self.size > 16)
        crossing = f", cross_host_axes={self.cross_host_axes}" if self.cross_host_axes else ""
        return f"Mesh({str(self)!r}, devices=[{ids}]{crossing})"


def check_optional_mesh(mesh: object) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh= takes a meshloom.Mesh, such as Mesh('data:4'), not {mesh!r}.")


def auto_mesh(devices: np.ndarray, names: tuple[str, ...]) -> jax.sharding.Mesh:
    """A JAX mesh whose axes XLA partitions by itself."""
    return jax.sharding.Mesh(devices, names, axis_types=(jax.sharding.AxisType.Auto,) * len(names))


def _check_devices(devices: Any) -> list[Any]:
    pool = list(devices.flat if isinstance(devices, np.ndarray) else devices) if np.iterable(devices) else None
    if pool is None or not all(hasattr(device, "process_index") for device in pool):
        raise TypeError(f"devices= takes a list of JAX devices, such as jax.devices()[:4], not {devices!r}.")
    if len({id(device) for device in pool}) < len(pool):
        raise ValueError("devices= lists a device twice. A device has one place in a mesh.")
    return pool


tracing_mesh: ContextVar[Mesh | None] = ContextVar("tracing_mesh", default=None)
tracing_rows: ContextVar[tuple[str, ...]] = ContextVar("tracing_rows", default=())


@contextmanager
def tracing_for(mesh: Mesh | None, rows: tuple[str, ...] = ()) -> Iterator[None]:
    """Tell `shard` which mesh the code being traced will run on, for layouts that name none.

    `rows` are the axes that split the batch, if the code sees all of it and not one replica's share.
    """
    mesh_token, rows_token = tracing_mesh.set(mesh), tracing_rows.set(rows)
    try:
        yield
    finally:
        tracing_mesh.reset(mesh_token)
        tracing_rows.reset(rows_token)


def trace_on(mesh: Mesh, trace: Callable[[], Result], rows: tuple[str, ...] = ()) -> Result:
    """A bare `PartitionSpec` or `shard_map` needs `mesh` as JAX's own context, and gets it in a second attempt.

    The first has none, since JAX refuses a mesh of the step's own beside one in the context.
    """
    with tracing_for(mesh, rows):
        try:
            return trace()
        except (ValueError, RuntimeError) as error:
            if "mesh" not in str(error).lower():
                raise
        with compiling_for(mesh.jax_mesh):
            return trace()


@contextmanager
def compiling_for(mesh: jax.sharding.Mesh) -> Iterator[None]:
    # JAX lets one mesh replace another only if they have the same size, or by way of none.
    with on_no_mesh(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield


def on_no_mesh() -> AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
