"""A device assignment as the user gets it: one that can become a mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from meshloom._layout.mesh import Mesh
from meshloom._topology.assignment import Assignment, choose_cores
from meshloom._topology.topology import Topology, by_host, live_devices, sites_in, sites_of


class DeviceAssignment(Assignment):
    """What `assign_devices` returns."""

    def mesh(self, *, devices: Sequence[Any] | None = None) -> Mesh:
        """A mesh with a row along `data` for each replica, and its logical cores along `model`.

        The job's devices, or `devices`, are matched by their coordinates. Those that have none stand in
        for the topology's, host after host.
        """
        pool = [device for host in by_host(live_devices(devices)) for device in host]
        live, rows = sites_of(pool), sites_in(self.topology).find(self.core_assignment)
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
    cores = choose_cores(topology, computation_shape, computation_stride, cores_per_replica, num_replicas, order)
    return DeviceAssignment(topology, cores)
