"""Find the first operation at which a mesh and one device part."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from meshloom import _cluster
from meshloom._compiler.driver import run_passes
from meshloom._compiler.lower.operations import zeros_node
from meshloom._compiler.module import Port
from meshloom._compiler.step import ShardedStep
from meshloom._graph import jaxprs
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.lines import source_line
from meshloom._layout.formats import Format, to_bits
from meshloom._layout.mesh import compiling_for, on_no_mesh
from meshloom._loop.differences import difference
from meshloom._loop.rounding import Reference
from meshloom._state.program import Invocation

_SAMPLES = 2


def first_divergence(call: Invocation, inputs: Sequence[Any]) -> str:
    """Run both again, with every operation's result among the outputs."""
    program, mesh = call.program, call.program.mesh
    platform = mesh.devices.flat[0].platform
    readers = jaxprs.Reader(mesh.shape, platform), jaxprs.Reader(None, platform)
    with _cluster.compiling(), compiling_for(mesh):
        graphs = [reader.read(program.traced.jaxpr) for reader in readers]
        exposed = [_expose(graph) for graph in graphs]
        shared = [
            (Node(name, [], [], source=source), ours, theirs)
            for (name, source, on_mesh), (_, _, alone) in zip(*(reader.results for reader in readers), strict=True)
            for ours, theirs in zip(on_mesh, alone, strict=True)
            if ours in exposed[0] and theirs in exposed[1] and theirs.dtype is not None
        ]
        for side, graph in enumerate(graphs):
            graph.outputs = graph.outputs + [exposed[side][each[1 + side]] for each in shared]  # type: ignore[index]
        known = [*program.ports[: len(program.cells)], *map(Port, program.results)]
        extra = [Port(Format.whole(v.shape, v.dtype, mesh)) for v in graphs[0].outputs[len(known) :]]
        step = run_passes(ShardedStep(graphs[0], program.step.axes, program.ports, known + extra, program.step.options))
        formats = [port.format for port in program.ports]
        run = jax.jit(lambda *buffers: step(*map(Format.on_devices, formats, buffers))[len(known) :])
        ours = [port.format.get(x) for port, x in zip(extra, run(*call.state, *call.arguments), strict=True)]
    with _cluster.compiling(), on_no_mesh():
        reference = Reference(graphs[1], platform)
        runs = [_on_host(reference.run(*inputs)[len(known) :])]
        runs += [_on_host(sample[len(known) :]) for sample in reference.samples(inputs, _SAMPLES)]

    rows = [(node, value, arrays) for (node, _, value), *arrays in zip(shared, _on_host(ours), *runs, strict=True)]
    for node, value, trip, arrays in _in_order_of_running(rows, [exposed[1][value] for _, _, value in shared]):
        if text := difference(arrays[0], arrays[1], arrays[2:]).text:
            where = f", in pass {trip} of a scan" if trip is not None else ""
            stalls = node.traits.reduces == "sum" and value.is_float and value.dtype.itemsize < 4
            line = f"The first operation to differ is {node.name} at {source_line(node.source)}{where}: {text}."
            return f"{line} {step.backend.caveats.get('narrow sums', '') * stalls}".rstrip()
    return "No single operation differs beyond rounding: the difference builds up, or changes from run to run."


def _on_host(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [np.asarray(to_bits(array)) for array in arrays]


def _in_order_of_running(rows: Sequence[Any], stacks: Sequence[Value]) -> Iterator[tuple[Node, Value, Any, Any]]:
    """The operations of a scan's body are taken a pass at a time."""
    start = 0
    while start < len(rows):
        node, value, arrays = rows[start]
        if stacks[start].shape == value.shape:
            yield node, value, None, arrays
            start += 1
            continue
        length, end = stacks[start].shape[0], start
        while end < len(rows) and stacks[end].shape != rows[end][1].shape and stacks[end].shape[0] == length:
            end += 1
        for trip in range(length):
            yield from ((node, value, trip, [x[trip] for x in arrays]) for node, value, arrays in rows[start:end])
        start = end


def _expose(graph: Graph) -> dict[Value, Value]:
    """For each result of an operation, a value of the graph itself that holds it. A `while` shows only its last."""
    exposed: dict[Value, Value] = {}
    for node in list(graph.nodes):
        if node.manual and node.name != "leave_manual":
            continue
        exposed.update((value, value) for value in node.outputs)
        inside = [(body, _expose(body)) for body in node.bodies if node.name != "while"]
        for body, values in inside:
            exposed.update((v, _lead_out(node, body, held, graph)) for v, held in values.items() if v.dtype is not None)
    return exposed


def _lead_out(node: Node, body: Graph, value: Value, graph: Graph) -> Value:
    """A scan stacks the value in the order of its passes. The other branches of a `cond` give zeros for it."""
    for each in node.bodies:
        if each is not body:
            each.nodes.append(zeros_node(value.like()))
        each.outputs = [*each.outputs, value if each is body else each.nodes[-1].outputs[0]]
    result = Value((node.params["length"], *value.shape), value.dtype) if node.name == "scan" else value.like()
    node.outputs = [*node.outputs, result]
    if not node.params.get("reverse"):
        return result
    graph.nodes.append(Node("rev", [result], [result.like()], lambda x: [x[::-1]], {"dimensions": (0,)}))
    return graph.nodes[-1].outputs[0]
