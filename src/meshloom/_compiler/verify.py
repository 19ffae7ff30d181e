"""What holds between the passes: placements and partial sums agree with the rules. `MESHLOOM_VERIFY` turns it on."""

import itertools
from collections.abc import Iterator, Sequence

from meshloom._compiler.lower.operations import OnTiles
from meshloom._compiler.module import Module
from meshloom._compiler.place.partials import linear_group
from meshloom._compiler.place.partition import Split
from meshloom._compiler.place.reshard import EFFECTS
from meshloom._compiler.report.dump import printer_for
from meshloom._graph.graph import Node, Value
from meshloom._graph.lines import source_line
from meshloom._graph.placement import Placement
from meshloom._graph.verify import Fault, faults_of


class VerificationError(RuntimeError):
    """A fault of the compiler, and not of the step."""


def verify(module: Module, after: str) -> None:
    for node, problem in itertools.chain(faults_of(module.graph), _misplaced(module)):
        printer = printer_for(module)
        printer.text(module.graph)  # It then has the numbers of the dump.
        place = f"`{printer.line(node)}`, from {source_line(node.source)}" if node else "the step's results"
        raise VerificationError(f"After the pass {after!r}, in {place}: {problem}.")


def _misplaced(module: Module) -> Iterator[Fault]:
    seen: set[Split] = set()
    problems: Iterator[str]
    for node in module.graph.walk():
        if module.is_placed and not node.bodies:
            splits = {*module.found.instances.get(node, ()), module.found.splits[node]} - seen
            seen |= splits
            problems = (problem for split in splits for problem in _against_rule(module, node, split))
        elif isinstance(node.run, OnTiles) and all(tile.placement for tile in node.outputs):
            problems = _on_tiles(node, node.run)
        else:
            problems = _moved(node) if node.moves else _across_bodies(node) if node.bodies else iter(())
        yield from (Fault(node, problem) for problem in problems)
    wanted = [module.axes.placement(port.format) for port in module.outputs]
    yield from (Fault(None, problem) for problem in _differences("result", module.graph.outputs, wanted))


def _against_rule(module: Module, node: Node, split: Split) -> Iterator[str]:
    if module.found.split(node, split.choice, split.carried, split.absorbed, checked=True) is not split:
        yield "it is split in a way that its rule does not allow"
    for where in (*split.operands, *split.results):
        axes = [*where.axes, *where.partial]
        if len(set(axes)) < len(axes) or not module.axes.sizes.keys() >= set(axes):
            yield f"no array can be placed as {where}"
    for axis in set().union(*split.carried.values()):
        taken = [position for position, axes in sorted(split.carried.items()) if axis in axes]
        if taken != list(linear_group(node, taken[0])) and module.found.inside_experts.isdisjoint(node.inputs):
            yield f"it takes a partial sum over {axis}, and is not linear in just those operands"


def _on_tiles(node: Node, run: OnTiles) -> Iterator[str]:
    yield from _differences("operand", node.inputs, run.split.operands)
    yield from _differences("result", node.outputs, run.split.results)
    for position, tile in enumerate(node.outputs):
        if tile.shape != run.split.shapes[position]:
            yield f"its rule gives tiles of shape {run.split.shapes[position]}"


def _differences(kind: str, tiles: Sequence[Value], wanted: Sequence[Placement]) -> Iterator[str]:
    """A tile that has no placement is one of a schedule's own, such as a ring."""
    for position, (tile, where) in enumerate(zip(tiles, wanted, strict=False)):
        own = tile.placement
        if own is not None and own.partial - where.partial:
            yield f"{kind} {position} is a partial sum over {'+'.join(own.partial - where.partial)}, never reduced"
        elif own is not None and own[:2] != where[:2]:
            yield f"{kind} {position} is {str(own) or 'whole'}, where it must be {str(where) or 'whole'}"


def _moved(node: Node) -> Iterator[str]:
    def state(where: Placement, axis: str) -> str:
        return "partial" if axis in where.partial else "split" if axis in where.axes else "whole"

    for move, old, new in zip(node.moves, node.inputs, node.outputs, strict=True):
        if (old.shape, new.shape, old.dtype) != (move.before, move.after, new.dtype):
            yield f"it moves a tile of shape {move.before} to one of {move.after}"
        if move.placement is None or old.placement is None:
            continue
        for axis in {
            *move.axes,
            *old.placement.axes,
            *old.placement.partial,
            *new.placement.axes,
            *new.placement.partial,
        }:
            before, after = state(old.placement, axis), state(new.placement, axis)
            if (before, after) != (EFFECTS[move.kind] if axis in move.axes else (before, before)):
                yield f"it cannot take a tile that is {before} on {axis} to one that is {after}"


def _across_bodies(node: Node) -> Iterator[str]:
    for one, other in node.links():
        inner, outer = sorted((one, other), key=lambda value: len(value.shape))
        if outer.placement is not None:
            dims = outer.placement.dims[len(outer.shape) - len(inner.shape) :]
            yield from _differences("a body's value", [inner], [Placement(dims, outer.placement.partial)])
