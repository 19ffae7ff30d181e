"""Which values of a device's program XLA is likely to write to memory, and what it reads to make each."""

import math
from collections import Counter
from dataclasses import dataclass

from meshloom._compiler.embeddings.in_place import replaced_tables
from meshloom._graph.graph import Graph, Node, Value, outer_reads
from meshloom._graph.rules.indexing import SCATTERS, WRITE_ROWS
from meshloom._graph.rules.pointwise import ELEMENTWISE, REDUCTIONS

_SAME_BYTES = frozenset("copy enter_manual leave_manual name reshape sharding_constraint squeeze stop_gradient".split())  # noqa: SIM905
_PARTS = frozenset(["after_reads", "dynamic_slice", "gather", "slice", "split", "window"])
_MOVING = frozenset("accumulate broadcast_in_dim concatenate embed first iota pad rev transpose zeros".split())  # noqa: SIM905
_FUSED = ELEMENTWISE | _PARTS | _MOVING
_IN_PLACE = frozenset([*SCATTERS, "dynamic_update_slice", "write_ring"])
# XLA computes any other again for each reader.
_COSTLY = frozenset("div erf erf_inv erfc exp exp2 expm1 log log1p logistic pow rsqrt sin cos sqrt tanh".split())  # noqa: SIM905


@dataclass(frozen=True)
class Launch:
    """A node that XLA runs by itself, with all that is fused into it."""

    node: Node
    reads: dict[Value, int]
    """The buffers, and the bytes that are taken from each."""
    written: int
    replaces: tuple[Value, ...]
    """The buffers that it may overwrite, if nothing needs them later."""


class Fusion:
    """For the nodes of one graph, and not those of their bodies."""

    def __init__(self, graph: Graph) -> None:
        operands = {node: outer_reads(node) if node.bodies else node.inputs for node in graph.nodes}
        self.needed_whole, readers = set(graph.outputs), Counter(graph.outputs)
        """The values that something reads from memory."""
        for node in reversed(graph.nodes):
            if _is_alias(node):
                for old, new in zip(node.inputs, node.outputs, strict=False):
                    readers[old] += readers[new]
                    if new in self.needed_whole or node.is_barrier:
                        self.needed_whole.add(old)
                continue
            readers.update(set(operands[node]))
            if node.name not in _FUSED and node.name not in REDUCTIONS:
                self.needed_whole.update(operands[node])

        self.launches: list[Launch] = []
        self._sources: dict[Value, dict[Value, int]] = {}
        for node in graph.nodes:
            if _is_alias(node):
                self._sources.update(zip(node.outputs, map(self.sources, node.inputs), strict=False))
                continue
            written = sum(value.nbytes for value in node.outputs)
            reads = {buffer: size for value in operands[node] for buffer, size in self.sources(value).items()}
            if node.name in _PARTS:
                reads = {buffer: min(size, written) for buffer, size in reads.items()}
            is_shared = any(readers[value] > 1 for value in node.outputs)
            is_kept = is_shared and (node.name in _COSTLY or sum(reads.values()) > 1.5 * written)
            if node.name in _FUSED and not is_kept and self.needed_whole.isdisjoint(node.outputs):
                self._sources.update(dict.fromkeys(node.outputs, reads))
                continue
            if node.name in _IN_PLACE:
                written = sum(value.nbytes for value in node.inputs[1:])
                reads = {buffer: min(size, written) for buffer, size in reads.items()}
            elif node.name == WRITE_ROWS:
                share, tables = _share_of_rows(node), node.inputs[: len(node.params["write"].held)]
                reads |= {buffer: int(share * size) for x in tables for buffer, size in self.sources(x).items()}
                written = int(share * written)
            self.launches.append(Launch(node, reads, written, self._replaced(node, reads)))

    def sources(self, value: Value) -> dict[Value, int]:
        """The buffers that a value is, or is computed from on the fly."""
        return self._sources.get(value, {value: value.nbytes} if value.constant is None else {})

    def _replaced(self, node: Node, reads: dict[Value, int]) -> tuple[Value, ...]:
        if node.name in ELEMENTWISE or node.name == "accumulate":
            return tuple(buffer for buffer in reads if buffer.nbytes == node.outputs[0].nbytes)[:1]
        count = node.carries if node.bodies else node.name in _IN_PLACE or node.name == "all_reduce"
        values = replaced_tables(node) if node.name == WRITE_ROWS else node.inputs[:count]
        return tuple(buffer for value in values for buffer in self.sources(value))


def _share_of_rows(write: Node) -> float:
    """A device goes through a row of its tile for every id of the batch, though it keeps only those that it owns."""
    table, ids = write.inputs[0], write.inputs[len(write.params["write"].held)]
    return ids.size / math.prod(table.shape[: len(write.params["write"].lead)])


def _is_alias(node: Node) -> bool:
    return node.name in _SAME_BYTES or node.is_barrier
