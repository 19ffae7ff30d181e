"""Which values of a device's program XLA is likely to write to memory, and what it reads to make each."""

import math
from collections import Counter
from dataclasses import dataclass

from meshloom._compiler.embeddings.in_place import replaced_tables
from meshloom._compiler.embeddings.writes import WRITE_ROWS
from meshloom._graph.graph import Graph, Node, Value, outer_reads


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
        operands = {node: outer_reads(node) for node in graph.nodes}
        self.needed_whole, readers = set(graph.outputs), Counter(graph.outputs)
        """The values that something reads from memory."""
        for node in reversed(graph.nodes):
            if _is_alias(node):
                for old, new in zip(node.inputs, node.outputs, strict=False):
                    readers[old] += readers[new]
                    if new in self.needed_whole or node.traits.barrier:
                        self.needed_whole.add(old)
                continue
            readers.update(set(operands[node]))
            if not _fuses(node) and not node.traits.reduces:
                self.needed_whole.update(operands[node])

        self.launches: list[Launch] = []
        self._sources: dict[Value, dict[Value, int]] = {}
        for node in graph.nodes:
            if _is_alias(node):
                self._sources.update(zip(node.outputs, map(self.sources, node.inputs), strict=False))
                continue
            written = sum(value.nbytes for value in node.outputs)
            reads = {buffer: size for value in operands[node] for buffer, size in self.sources(value).items()}
            if node.traits.takes:
                reads = {buffer: min(size, written) for buffer, size in reads.items()}
            is_shared = any(readers[value] > 1 for value in node.outputs)
            is_kept = is_shared and (node.traits.costly or sum(reads.values()) > 1.5 * written)
            if _fuses(node) and not is_kept and self.needed_whole.isdisjoint(node.outputs):
                self._sources.update(dict.fromkeys(node.outputs, reads))
                continue
            if node.traits.writes:
                written = sum(value.nbytes for value in node.inputs[1:])
                reads = {buffer: min(size, written) for buffer, size in reads.items()}
            elif node.name == WRITE_ROWS:
                write = node.params["write"]
                tables, ids = node.inputs[: len(write.held)], node.inputs[len(write.held)]
                share = ids.size / math.prod(tables[0].shape[: len(write.lead)])
                reads |= {buffer: int(share * size) for x in tables for buffer, size in self.sources(x).items()}
                written = int(share * written)
            self.launches.append(Launch(node, reads, written, self._replaced(node, reads)))

    def sources(self, value: Value) -> dict[Value, int]:
        """The buffers that a value is, or is computed from on the fly."""
        return self._sources.get(value, {value: value.nbytes} if value.constant is None else {})

    def _replaced(self, node: Node, reads: dict[Value, int]) -> tuple[Value, ...]:
        if node.traits.elementwise:
            return tuple(buffer for buffer in reads if buffer.nbytes == node.outputs[0].nbytes)[:1]
        count = node.carries if node.bodies else bool(node.traits.writes) or node.traits.collective == "all_reduce"
        values = replaced_tables(node) if node.name == WRITE_ROWS else node.inputs[:count]
        return tuple(buffer for value in values for buffer in self.sources(value))


def _is_alias(node: Node) -> bool:
    return node.traits.identity or node.traits.reshapes or node.traits.edge or node.traits.barrier


def _fuses(node: Node) -> bool:
    traits = node.traits
    return not traits.flops and (traits.elementwise or traits.only_moves or (traits.cheap and not node.inputs))
