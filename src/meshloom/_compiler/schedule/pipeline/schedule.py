"""Rewrite a device's program so that its staged scans run: as a pipeline where a loop allows, or else in turns."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from meshloom._compiler.module import Module, Pipeline
from meshloom._compiler.place.stages import find_obstacle
from meshloom._compiler.schedule.pipeline.line import FLAG, INDEX, Line, run_every_branch
from meshloom._compiler.schedule.pipeline.ticks import Ticks
from meshloom._compiler.schedule.running_sums import fold_sums
from meshloom._graph.graph import Graph, Node, Value, copied, prune, substitute
from meshloom._graph.lines import source_line


def run_stages(module: Module) -> None:
    """Have microbatches flow through the stages of a scan, or else have the stages take turns."""
    if any(node.stages for node in module.graph.walk()):
        remedy = "Compute the gradients with meshloom.accumulate, with more microbatches than stages"
        _Scheduler(module).visit(module.graph, remedy)
        prune(module.graph)


class _Scheduler:
    def __init__(self, module: Module) -> None:
        self.module, self.notes = module, 0

    def visit(self, graph: Graph, remedy: str) -> None:
        nodes: list[Node] = []
        aliases: dict[Value, Value] = {}
        for node in graph.nodes:
            scans = [x for x in node.bodies[0].nodes if x.stages and x.carries] if node.name == "scan" else []
            obstacle = _obstacle(node, scans[0].stages) if scans and not node.stages else None
            if scans and not node.stages and obstacle is None:
                line = self.line(scans[0], nodes)
                aliases.update(zip(node.outputs, self.pipeline(node, line), strict=True))
                continue
            for body in node.bodies:
                self.visit(body, f"Microbatches cannot flow through them because of {obstacle}" if obstacle else remedy)
            if node.stages and node.carries:
                line = self.line(node, nodes)
                aliases.update(zip(node.outputs, _in_turns(node, line), strict=True))
                self.record(1 - 1 / line.count, f"The stages along {'+'.join(node.stages)} take turns", f" {remedy}.")
            elif node.stages:
                run_every_branch(node.bodies[0])
                nodes.append(replace(node, stages=()))
            else:
                nodes.append(node)
        graph.nodes = nodes
        substitute(graph, aliases)

    def line(self, scan: Node, nodes: list[Node]) -> Line:
        return Line(self.module.group(scan.stages), f"the stages of {source_line(scan.source)}", nodes)

    def record(self, bubble: float, what: str, remedy: str = "") -> None:
        self.module.bubble, self.notes = max(bubble, self.module.bubble or 0), self.notes + 1
        self.module.notes.insert(
            self.notes - 1, f"{what}, and each waits for {bubble:.0%} of the time (the bubble).{remedy}"
        )

    def pipeline(self, loop: Node, line: Line) -> list[Value]:
        (body,) = loop.bodies
        # Ticks order the work themselves, and a barrier would make weights wait in rings with the activations.
        barriers = [node for node in body.nodes if node.traits.barrier]
        substitute(body, {new: old for x in barriers for new, old in zip(x.outputs, x.inputs, strict=True)})
        nodes = [node for node in body.nodes if node not in barriers]
        for position, node in enumerate(nodes):
            nodes[position] = node if node.carries else replace(node, stages=())
            for inner in node.bodies:
                self.visit(inner, "They are inside another loop or a branch, so microbatches cannot flow through them")
        body.nodes = nodes
        loop = _with_carries_only(loop, line)
        (body,), is_real, axes = loop.bodies, FLAG.like(), line.group.axes
        run_every_branch(body)
        scans, found = [node for node in body.nodes if node.stages], _updates(loop)
        inside = {top for scan in scans for top in fold_sums(loop, scan, is_real)}
        updates = [None if top in inside else list(update) for top, update in zip(body.inputs, found, strict=False)]
        rest = [node for node in body.nodes if not any(node in update for update in found)]
        results, bubble = Ticks(line, loop, rounds := scans[0].rounds, is_real).write(rest, updates)
        self.module.pipelines += [Pipeline(axes, x.params["whole_length"], rounds, loop.trips) for x in scans]
        how = f" in {rounds} rounds" * (rounds > 1)
        self.record(bubble, f"{loop.trips} microbatches flow through {line.count} stages along {'+'.join(axes)}{how}")
        return results


def _obstacle(loop: Node, axes: tuple[str, ...]) -> str | None:
    """What keeps the rounds of a loop from overlapping."""
    (body,), where = loop.bodies, source_line(loop.source)
    if any(node.stages not in ((), axes) for node in body.nodes):
        return f"scans along different axes in the loop at {where}"
    if len({node.rounds for node in body.nodes if node.stages and node.carries}) > 1:
        return f"stacks that are not interleaved alike in the loop at {where}"
    updates = _updates(loop)
    used = {value for update in updates for node in update for value in node.outputs}
    used.update(top for _, top, _, _ in loop.carried())
    is_tangled = sum(map(len, updates)) > len({node for update in updates for node in update})
    is_tangled |= any(node.stages for update in updates for node in update)
    is_tangled |= any(piece in used for _, piece in loop.stacked())
    for (_, top, end, _), update in zip(loop.carried(), updates, strict=True):
        is_tangled |= end is not top and not any(end in node.outputs for node in update)
    if is_tangled:
        return f"what each round of the loop at {where} takes from the one before"
    return find_obstacle(body, axes)


def _updates(loop: Node) -> list[dict[Node, None]]:
    """For each carry, the nodes that depend on it."""
    sources: dict[Value, set[int]] = defaultdict(set)
    updates: list[dict[Node, None]] = [{} for _ in range(loop.carries)]
    for position, (_, top, _, _) in enumerate(loop.carried()):
        sources[top].add(position)
    for node in loop.bodies[0].nodes:
        positions = set().union(*(sources.get(value, ()) for value in node.reads()))
        sources.update(dict.fromkeys(node.outputs, positions))
        for position in positions:
            updates[position][node] = None
    return updates


def _with_carries_only(loop: Node, line: Line) -> Node:
    """The same loop, which reads and writes its stacks by the number of the round."""
    (body,), number, inner = loop.bodies, INDEX.like(), replace(line, nodes=[])
    take = partial(lax.dynamic_index_in_dim, keepdims=False)
    substitute(
        body, {piece: inner.add("dynamic_slice", take, [stack, number], piece) for stack, piece in loop.sliced()}
    )
    inner.nodes += body.nodes
    firsts, tops, ends = (values[: loop.carries] for values in (loop.inputs, body.inputs, body.outputs))
    for stack, piece in loop.stacked():
        firsts.append(line.zeros(stack))
        tops.append(stack.like())
        put = partial(lax.dynamic_update_index_in_dim, axis=0)
        ends.append(inner.add("dynamic_update_slice", put, [tops[-1], piece, number], stack))
    return replace(loop, inputs=firsts, bodies=[Graph([*tops, number], inner.nodes, ends)], carries=len(tops))


def _in_turns(scan: Node, line: Line) -> list[Value]:
    run_every_branch(scan.bodies[0])
    carries, rounds = scan.inputs[: scan.carries], []
    for number in range(scan.rounds):
        rounds.append(_one_round(scan, line, carries, number))
        carries = rounds[-1][: scan.carries]
    stacks = list(zip(scan.outputs, *rounds, strict=True))[scan.carries :]
    return carries + [line.joined(scan, parts, stack) for stack, *parts in stacks]


def _one_round(scan: Node, line: Line, firsts: list[Value], number: int) -> list[Value]:
    """One turn for each stage, in which it alone has the right carries."""
    inner, turn, places, (own,) = replace(line, nodes=[]), INDEX.like(), line.places(scan), copied([scan], {})
    tops, entrance = [value.like() for value in own.outputs[: scan.carries]], [places.index(0)]
    pairs = zip(firsts, tops, strict=True)
    own.inputs[: scan.carries] = [inner.either(entrance, first, inner.handed_on(scan, top)) for first, top in pairs]
    start = inner.first_slice(scan, lambda _: number, turn)
    starts = dict.fromkeys(range(scan.carries, len(scan.inputs)), start) if scan.rounds > 1 else {}
    results = inner.run_own_slices(own, starts, scan.carries).outputs
    tops += [value.like() for value in results[scan.carries :]]

    def keep(turn: Any, new: Any, old: Any) -> Any:
        return jnp.where(turn == line.own(places), new, old)

    stacks = list(zip(results, tops, strict=True))[scan.carries :]
    ends = results[: scan.carries] + [inner.add("select_n", keep, [turn, new, old], old) for new, old in stacks]
    lasts = line.repeat(Graph([*tops, turn], inner.nodes, ends), list(map(line.zeros, tops)), 0, line.count)
    exit = [places.index(line.count - 1)]
    return [line.total(exit, last) for last in lasts[: scan.carries]] + lasts[scan.carries :]
