"""The time and the memory of a step, read from the program that the compiler wrote for each device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshloom._compiler.lower.operations import OnTiles, sends_along
from meshloom._compiler.step import ShardedStep
from meshloom._graph.graph import Graph, Node, Value, reached
from meshloom._graph.placement import parts
from meshloom._planner.cost.fusion import Fusion, Launch
from meshloom._planner.cost.network import Network
from meshloom._planner.targets.chips import Rates

# Assumptions: a kernel's share of the rate of plain products, and the part of an overlapped collective that shows.
_KERNEL_SHARE, _NEVER_HIDDEN = 0.5, 0.1
_LARGEST_KEPT, _CACHE_BYTES = 8, 2**22


@dataclass(frozen=True)
class Cost:
    """For one device and one step. The three times add up to the step's, and the three sizes to its peak."""

    arithmetic: float
    communication: float
    bubble: float
    in_kernels: float
    """The part of the arithmetic and the bubble that is in kernels, for which a TPU's compiler counts no cycles."""
    state_bytes: int
    gathered_bytes: int
    """Weights that are gathered or cast, and gradients."""
    activation_bytes: int
    host_bytes: int
    largest: Sequence[tuple[str, Value]]
    """The largest activations, with the operations that make them."""

    @property
    def seconds(self) -> float:
        return self.arithmetic + self.communication + self.bubble

    @property
    def working_bytes(self) -> int:
        return self.gathered_bytes + self.activation_bytes


def price(step: ShardedStep, rates: Rates) -> Cost:
    ports, pricing = step.inputs, _Pricing(step, rates)
    times, peak = pricing.visit(step.graph, step.graph.outputs)
    work, sent, in_kernels, staged = times.tolist()
    on_host = [port.format.device_bytes for port in ports if port.format.memory]
    if on_host and rates.host_bandwidth:
        # A leaf comes to the device for its update, and goes back.
        sent += 2 * sum(on_host) / rates.host_bandwidth
        peak = peak + np.array([2 * max(on_host), 0])
    batch = sum(port.format.device_bytes for port in ports if port.is_batch)
    state = sum(port.format.device_bytes for port in ports) - batch - sum(on_host)
    bubble = staged * (step.bubble or 0)
    largest = sorted(pricing.buffers.values(), key=lambda pair: -pair[1].nbytes)[:_LARGEST_KEPT]
    return Cost(
        work - bubble, sent, bubble, in_kernels, state, int(peak[0]), int(peak[1]) + batch, sum(on_host), largest
    )


def weighted(prices: Sequence[tuple[Cost, float]]) -> Cost:
    """For programs on one state, with weights that add up to 1."""

    def total(name: str) -> float:
        return max(0, sum(getattr(each, name) * weight for each, weight in prices))

    sums: dict[str, Any] = {name: total(name) for name in ("arithmetic", "communication", "bubble", "in_kernels")}
    sums |= {name: int(total(name)) for name in ("gathered_bytes", "activation_bytes")}
    return replace(prices[-1][0], **sums)


class _Pricing:
    def __init__(self, step: ShardedStep, rates: Rates) -> None:
        self.sizes, self.backend, self.rates = step.axes.sizes, step.backend, rates
        batch = (tile for tile, port in zip(step.graph.inputs, step.inputs, strict=True) if port.is_batch)
        factors = (value for node in step.graph.walk() if node.traits.multiplies for value in node.inputs)
        # Weights do not come from the batch, and gradients go into no product.
        self.activations = reached(step.graph, batch) & reached(step.graph, factors, backwards=True)
        self.network = Network(step.axes.mesh, rates)
        self.buffers: dict[tuple[object, ...], tuple[str, Value]] = {}

    def visit(
        self, graph: Graph, in_place: Sequence[Value], slices: Sequence[Value] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """The seconds of work, of communication, in kernels and between stages; and the peak of the two kinds of bytes.

        The results that are `in_place` overwrite a carry or the state, and take no more memory. Those `slices` that
        are needed whole are copied, out of a scan's stacks or into them.
        """
        fusion = Fusion(graph)
        last_reads = {buffer: launch for launch in fusion.launches for buffer in launch.reads}
        kept = {buffer for value in graph.outputs for buffer in fusion.sources(value)}
        free = {buffer for value in in_place for buffer in fusion.sources(value)}
        times, held, peak = np.zeros(4), np.zeros(2), np.zeros(2)
        alive: dict[Value, int] = {}
        plain, hideable, idle = 0.0, 0.0, self.rates.burst_seconds

        def release(buffers: Sequence[Value], launch: Launch) -> None:
            for buffer in buffers:
                if buffer in alive and buffer not in kept and last_reads.get(buffer, launch) is launch:
                    held[alive.pop(buffer)] -= buffer.nbytes

        for launch in fusion.launches:
            node = launch.node
            release(launch.replaces, launch)
            for value in node.outputs:
                if value not in free or (node.bodies and value not in node.outputs[: node.carries]):
                    alive[value] = int(value in self.activations)
                    held[alive[value]] += value.nbytes
                if value in self.activations:
                    self.buffers[value.shape, value.dtype] = node.name, value
            inner = np.zeros(2)
            if node.bodies:
                more, inner = self.visit_bodies(node)
                times += more
            else:
                work, sent = self.work(launch), self.sending(node)
                idle = min(idle + work, self.rates.burst_seconds)
                if node.moves and self.network.is_far(node.moves[0].axes):
                    saved = min(idle, (1 - _NEVER_HIDDEN) * sent)
                    idle, sent = idle - saved, sent - saved
                is_hidden = self.can_overlap(node)
                times += work, 0 if is_hidden else sent, work * node.traits.kernel, 0
                plain, hideable = plain + work, hideable + sent * is_hidden
            peak = max(peak, held + inner, key=sum)
            release([*launch.reads, *node.outputs], launch)
        times[1] += max(hideable - plain, _NEVER_HIDDEN * hideable)
        times[0] += 2 * sum(x.nbytes for x in slices if x in fusion.needed_whole) / self.rates.chip.memory_bandwidth
        times[0] += sum(self.jumping(node, *node.traits.jumps(node)) for node in graph.nodes if node.traits.jumps)
        return times, peak

    def visit_bodies(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        slices = [piece for _, piece in (*node.sliced(), *node.stacked())]
        found = [self.visit(body, body.outputs[: node.carries], slices) for body in node.bodies]
        times = max((times for times, _ in found), key=lambda times: times[0] + times[1])
        times *= node.params.get("share", 1)
        if node.name == "scan":
            times *= node.trips
            if any(move.shift for x in node.bodies[0].nodes for move in x.moves):
                times[3] = times[0]
        return times, max((peak for _, peak in found), key=sum)

    def work(self, launch: Launch) -> float:
        """An accelerator reads while it multiplies, and a CPU does one after the other."""
        node, rates = launch.node, self.rates
        if node.traits.collective:
            return 0
        traffic = (sum(launch.reads.values()) + launch.written) / rates.chip.memory_bandwidth
        if arithmetic := self.flops(node):
            arithmetic /= rates.flops.get(node.inputs[0].dtype.itemsize, rates.chip.flops)
        return rates.launch_seconds + (traffic + arithmetic if self.backend.is_host else max(traffic, arithmetic))

    def jumping(self, node: Node, count: float, row_bytes: float) -> float:
        near, far, for_a_byte = self.rates.jump_seconds
        for_a_byte = max(0, for_a_byte - 2 / self.rates.chip.memory_bandwidth)  # `work` has counted that much.
        return count * (far + for_a_byte * row_bytes if row_bytes and node.inputs[0].nbytes > _CACHE_BYTES else near)

    def flops(self, node: Node) -> float:
        if node.traits.kernel and isinstance(node.run, OnTiles):
            kernel = node.params["kernel"]
            return kernel.flops(node.run.node) * kernel.share(node.run.tiles) / _KERNEL_SHARE
        groups = node.inputs[2].shape[-1] if node.traits.grouped and self.backend.skips_groups else 1
        return node.traits.flops(node) / groups if node.traits.flops else 0

    def sending(self, node: Node) -> float:
        kind, axes = node.traits.collective, sends_along(node)
        if kind and node.moves:
            sizes = (move.after if kind in ("all_gather", "exchange") else move.before for move in node.moves)
            return self.network.seconds(kind, axes, node.moves[0].wire.itemsize * sum(map(math.prod, sizes)))
        if axes:
            size = sum(value.nbytes for value in node.params["kernel"].circulating(node))
            return (parts(axes, self.sizes) - 1) * self.network.seconds("exchange", axes, size)
        if kind and (axes := tuple(sorted(node.manual & self.sizes.keys()))):
            return self.network.seconds(kind, axes, max(value.nbytes for value in (*node.inputs, *node.outputs)))
        return 0

    def can_overlap(self, node: Node) -> bool:
        """On an accelerator, weights and gradients travel beside the arithmetic, and so do the keys of a ring."""
        is_state = all(move.role in ("weight", "gradient") for move in node.moves)
        return not self.backend.is_host and bool(sends_along(node)) and is_state
