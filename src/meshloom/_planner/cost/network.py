"""How long a collective takes between the devices of a mesh."""

import math
from functools import cache

import jax
import numpy as np

from meshloom._compiler.backends import backend_of
from meshloom._planner.targets.chips import Rates


class Network:
    def __init__(self, mesh: jax.sharding.Mesh, rates: Rates) -> None:
        self._mesh, self._rates, self._backend = mesh, rates, backend_of(mesh.devices.flat[0])
        self._group = cache(self._describe)

    def seconds(self, kind: str, axes: tuple[str, ...], size: float) -> float:
        """`size` is the bytes of the whole array on one device: a gather's result, or any other's operand."""
        devices, islands, sides = self._group(axes)
        chip, inside = self._rates.chip, max(1, devices // islands)
        link = chip.link_bandwidth * self._rates.shares.get((kind, False), 1), chip.hop_seconds
        is_on_slice = self._backend.is_torus and kind != "exchange"
        near = _on_slice(kind, inside, sides, size, *link) if is_on_slice else _ring(kind, inside, size, *link)
        if islands == 1:
            return near
        rate = (chip.network_bandwidth or chip.link_bandwidth) * self._rates.shares.get((kind, True), 1)
        far = rate, self._rates.network_hop_seconds or chip.hop_seconds
        if kind == "exchange" or self._backend.is_host:
            return _ring(kind, devices, size, *far)
        # Each device of a host takes its part of the array over a network card of its own.
        part = size if kind == "all_to_all" else size / inside
        legs = near, _ring(kind, islands, part, *far)
        return max(legs) if self._backend.overlaps_links else sum(legs)

    def is_far(self, axes: tuple[str, ...]) -> bool:
        return bool(axes) and self._group(axes)[1] > 1

    def _describe(self, axes: tuple[str, ...]) -> tuple[int, int, list[int]]:
        """A group's devices, the most islands that one touches, and its length on each side of a slice."""
        places = [self._mesh.axis_names.index(axis) for axis in axes]
        size = math.prod(self._mesh.shape[axis] for axis in axes)
        groups = np.moveaxis(self._mesh.devices, places, range(-len(places), 0)).reshape(-1, size)
        islands = max(len(set(map(self._backend.island_of, group))) for group in groups)
        columns = np.transpose([d.coords for d in groups[0]]) if self._backend.is_torus else ()
        return size, islands, sorted((n for column in columns if (n := len(set(column))) > 1), reverse=True)


def hops_and_bytes(kind: str, devices: int, size: float) -> tuple[int, float]:
    """What each device sends, in how many messages. An all-reduce goes round twice."""
    if kind == "exchange":
        return 1, size
    hops = (devices - 1) * (2 if kind == "all_reduce" else 1)
    return hops, hops * size / devices


def _on_slice(kind: str, devices: int, sides: list[int], size: float, rate: float, hop_seconds: float) -> float:
    """A ring sends both ways, on all the sides at once. A scatter takes them in turn, and then reorders its tiles."""
    count = max(1, len(sides))
    if kind == "reduce_scatter" and count > 1:
        turns = (_on_slice(kind, n, [n], size / math.prod(sides[:i]), rate, hop_seconds) for i, n in enumerate(sides))
        return sum(turns) + _ring("exchange", devices, size / devices, rate, hop_seconds)
    hop = hop_seconds * count * (devices ** (1 / count) - 1) / devices
    return _ring(kind, devices, size, rate * count * (2 if devices > 2 else 1), hop)


def _ring(kind: str, devices: int, size: float, rate: float, hop_seconds: float) -> float:
    hops, sent = hops_and_bytes(kind, devices, size)
    return hops * hop_seconds + sent / rate
