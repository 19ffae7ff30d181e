"""The devices that a plan is for, and how fast they are."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from meshloom import _cluster
from meshloom._base.axes import MAX_DEVICES
from meshloom._cluster.environment import memory_bytes
from meshloom._compiler.backends import backend_of
from meshloom._planner.targets.chips import Chip, Rates
from meshloom._planner.targets.gpus import GPUS, MOST_IN_A_HOST, absent_gpus, positive_setting
from meshloom._planner.targets.measure import LAUNCH_SECONDS, TO_HOST, assume, measure, measure_jumps, processes_here
from meshloom._planner.targets.tpus import TPUS, absent_tpus, share_of_chip
from meshloom._topology.topology import Topology


@dataclass(frozen=True)
class Target:
    name: str
    devices: Sequence[jax.Device]
    chip: Chip | None
    """None for the job's own devices, which are measured if all its processes plan."""
    host_bandwidth: float = TO_HOST

    def host_room(self) -> float:
        """The bytes that one device may keep in its host's memory."""
        pinned = backend_of(self.devices[0]).pinned
        room = int(positive_setting(pinned[:1], pinned[1])) << 30 if pinned else math.inf
        if self.name == "local":
            room = min(room, memory_bytes())
        if self.chip is None:
            room = min(_cluster.exchange("the hosts' memory", min(room, memory_bytes() // processes_here())))
        return room / max(Counter(device.process_index for device in self.devices).values())

    def rates(self, *, has_tables: bool) -> Rates:
        if self.chip is None:
            rates = measure(tuple(self.devices))
            return replace(rates, jump_seconds=measure_jumps(tuple(self.devices))) if has_tables else rates
        backend = backend_of(self.devices[0])
        flops, to_host = {4: self.chip.flops * backend.float32_rate}, None if backend.is_host else self.host_bandwidth
        return Rates(self.chip, flops, LAUNCH_SECONDS, {}, 0, backend.network_hop_seconds, to_host)


def find_target(name: str) -> Target:
    """The job's own devices for "local", or else those of a named machine, which can compile but not run."""
    if not isinstance(name, str):
        raise TypeError(f"target= is 'local', GPUs such as 'h100:8' or a TPU slice such as 'v5e:4x4', not {name!r}.")
    name = name.strip().lower()
    if name == "local":
        try:
            _cluster.exchange(_cluster.PLAN)
        except _cluster.HostError:
            return Target(name, jax.devices(), assume(jax.devices()))
        return Target(name, jax.devices(), None)
    count = r"[1-9]\d{0,8}"
    if gpus := re.fullmatch(rf"({'|'.join(GPUS)}):(?:({count})x)?({count})", name):
        gpu, hosts, each = GPUS[gpus[1]], int(gpus[2] or 1), int(gpus[3])
        if each > MOST_IN_A_HOST:
            raise ValueError(f"A host has at most {MOST_IN_A_HOST} GPUs. Give hosts by GPUs, as in '{gpus[1]}:2x8'.")
        _check_size(name, hosts * each)
        return Target(name, absent_gpus(name, gpu, hosts, each), gpu.chip, gpu.pcie)
    if tpus := re.fullmatch(rf"(?:({count})x)?((?:{'|'.join(TPUS)}):[\dx]+)", name):
        slices, one = int(tpus[1] or 1), Topology.named(tpus[2])
        _check_size(name, slices * one.num_tasks * one.devices_per_task)
        devices = absent_tpus(tpus[2], slices)
        return Target(name, devices, share_of_chip(devices))
    raise ValueError(
        f"Cannot plan for {name!r}. A target is 'local'; a GPU ({', '.join(GPUS)}) and how many, as in 'h100:8', or "
        f"'h100:4x8' for four hosts; or a TPU generation ({', '.join(TPUS)}) and the grid of its chips: a v5e-16 is "
        "'v5e:4x4', a v4-32 is 'v4:2x2x4', and two slices are '2xv5e:4x4'."
    )


def _check_size(name: str, devices: int) -> None:
    if devices > MAX_DEVICES:
        raise ValueError(f"{name} has {devices:,} devices, and the limit is {MAX_DEVICES:,}.")
