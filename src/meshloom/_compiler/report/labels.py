"""Names by which the compiler's collectives are found in the compiled program."""

from meshloom._compiler.lower.operations import sends_along
from meshloom._compiler.module import Module
from meshloom._graph.lines import source_line


def label_collectives(module: Module) -> None:
    """Name each collective, so that `explain()` can give its cause."""
    for node in module.graph.walk():
        if (axes := sends_along(node)) or node.traits.collective:
            causes = tuple(move.cause for move in node.moves) or (source_line(node.source),)
            node.label = module.label(node.traits.collective or "exchange", axes, *causes)
