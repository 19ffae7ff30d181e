"""Which physical core runs each logical core of each replica."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from meshloom._base.axes import product_text
from meshloom._base.counts import is_integer
from meshloom._topology import blocks
from meshloom._topology.rings import Sites
from meshloom._topology.topology import Topology, by_host, four_sizes, live_devices, sites_of

if TYPE_CHECKING:
    from meshloom._layout.mesh import Mesh


class DeviceAssignment:
    """What `assign_devices` returns. `core_assignment[replica, logical core]` is `[x, y, z, core]`."""

    def __init__(self, topology: Topology, core_assignment: np.ndarray) -> None:
        self.topology = topology
        self.core_assignment = core_assignment
        self.core_assignment.flags.writeable = False
        self.num_replicas, self.cores_per_replica = core_assignment.shape[:2]
        self._rows = topology._sites.find(core_assignment)
        self._tasks, self._ordinals = np.divmod(self._rows, topology.devices_per_task)

    def task(self, replica: int, core: int) -> int:
        """The task, or host, that has this logical core."""
        self._check(replica, core)
        return int(self._tasks[replica, core])

    def ordinal(self, replica: int, core: int) -> int:
        """The number of this logical core's device within its task."""
        self._check(replica, core)
        return int(self._ordinals[replica, core])

    def lookup_replicas(self, task: int, core: int) -> list[int]:
        """The replicas whose logical core `core` is on `task`. It is an error if there are none."""
        self._check(0, core)
        replicas = np.flatnonzero(self._tasks[:, core] == task).tolist()
        if not replicas:
            tasks = np.unique(self._tasks[:, core]).tolist()
            raise ValueError(f"No replica has logical core {core} on task {task}. It is on the tasks {tasks}.")
        return replicas

    @property
    def hops(self) -> dict[str, int]:
        """Hops round the rings: `between_replicas`, `within_replicas`, `total` and the `longest` step."""
        return blocks.hop_counts(self.topology._sites, self.core_assignment)

    def mesh(self, *, devices: Sequence[Any] | None = None) -> "Mesh":
        """A mesh with a row along `data` for each replica, and its logical cores along `model`.

        The job's devices, or `devices`, are matched by their coordinates. Those that have none stand in
        for the topology's, host after host.
        """
        from meshloom._layout.mesh import Mesh

        pool = [device for host in by_host(live_devices(devices)) for device in host]
        live, rows = sites_of(pool), self._rows
        if live is not None:
            inside = (self.core_assignment < live.shape).all()
            rows = live.find(self.core_assignment) if inside else np.array([-1])
        if rows.min() < 0 or rows.max() >= len(pool):
            raise ValueError(
                f"The assignment is for {self.topology!r}, and uses devices that are not among the "
                f"{len(pool)} here. Assign on Topology.local(), or pass devices=."
            )
        axes = {"data": self.num_replicas, "model": self.cores_per_replica}
        return Mesh(axes, devices=np.fromiter(pool, object)[rows])

    def _check(self, replica: int, core: int) -> None:
        if not (0 <= replica < self.num_replicas and 0 <= core < self.cores_per_replica):
            raise ValueError(
                f"There is no logical core {core} of replica {replica}: the assignment has "
                f"{self.num_replicas} replicas of {self.cores_per_replica} cores, counted from 0."
            )

    def __repr__(self) -> str:
        return f"DeviceAssignment({self.num_replicas} replicas of {self.cores_per_replica} cores)"


def assign_devices(
    topology: Topology,
    *,
    computation_shape: Sequence[int] | None = None,
    computation_stride: Sequence[int] | None = None,
    cores_per_replica: int | None = None,
    num_replicas: int | None = 1,
    order: str = "auto",
) -> DeviceAssignment:
    """Give each replica a block of cores. `num_replicas=None` makes as many replicas as fit.

    The block is `computation_shape`, `[x, y, z, core]` with its cores `computation_stride` apart, or a
    compact one of `cores_per_replica` cores. `order` is "mesh" (row-major), "ring" (neighbours are physically
    close) or "auto" (row-major only where that is as short as the ring).
    """
    if not isinstance(topology, Topology):
        raise TypeError(f"assign_devices takes a Topology, such as Topology.named('v5e:4x4'), not {topology!r}.")
    if str(order).lower() not in ("auto", "ring", "mesh"):
        raise ValueError(f"order must be 'auto', 'ring' or 'mesh', not {order!r}.")
    for name, value in (("num_replicas", num_replicas), ("cores_per_replica", cores_per_replica)):
        if value is not None and (not is_integer(value) or value < 1):
            raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    sites = topology._sites
    if cores_per_replica is None:
        shape = four_sizes(blocks.UNIT if computation_shape is None else computation_shape, "computation_shape")
        stride = blocks.UNIT if computation_stride is None else computation_stride
        ring = _place_shape(sites, shape, four_sizes(stride, "computation_stride"), num_replicas)
    elif computation_shape is None and computation_stride is None:
        ring = blocks.place_cores(sites, cores_per_replica, _count(sites, cores_per_replica, num_replicas))
    else:
        raise ValueError("Give either cores_per_replica, or computation_shape and its stride, not both.")

    chosen, plain = ring, blocks.row_major(ring)
    ring_hops, plain_hops = blocks.hop_counts(sites, ring), blocks.hop_counts(sites, plain)
    as_short = all(plain_hops[key] <= ring_hops[key] for key in ("total", "longest"))
    if order.lower() == "mesh" or (order.lower() == "auto" and as_short):
        chosen = plain
    return DeviceAssignment(topology, chosen)


def _count(sites: Sites, cores: int, replicas: int | None) -> int:
    """The number of replicas, once it is known that there are cores enough."""
    replicas = replicas or max(len(sites.points) // cores, 1)
    if replicas * cores > len(sites.points):
        raise ValueError(
            f"{replicas} replicas of {cores} cores need {product_text((replicas, cores))} devices, but the "
            f"topology has {len(sites.points)}. Ask for fewer or smaller replicas."
        )
    return replicas


def _place_shape(sites: Sites, shape: tuple[int, ...], stride: tuple[int, ...], wanted: int | None) -> np.ndarray:
    cores = math.prod(shape)
    replicas = _count(sites, cores, wanted)
    footprint = [length * step for length, step in zip(shape, stride, strict=True)]
    fits = all(need <= size for need, size in zip(footprint, sites.shape, strict=True))
    origins = blocks.block_origins(sites, shape, stride, replicas) if fits else np.empty((0, 4), int)
    if len(origins) >= (wanted or 1):
        return blocks.place_blocks(sites, origins, shape, stride, wanted or len(origins))
    if len(sites.points) < sites.grid.size:
        return blocks.place_stretches(sites, cores, replicas)
    counts = [size // need * step for size, need, step in zip(sites.shape, footprint, stride, strict=True)]
    raise ValueError(
        f"A block of shape {list(shape)} and stride {list(stride)} spans {footprint}, so the mesh "
        f"{list(sites.shape)} holds {product_text(counts)} of them, not {wanted or 1}. "
        f"Change the shape, or pass cores_per_replica={cores} to have one chosen."
    )
