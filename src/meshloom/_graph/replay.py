"""Run a graph on JAX tracers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._graph.graph import Graph, Node, Value, outer_reads

AS_BITS = "as_bits"
"""The parameter of a loop that holds its bfloat16 arrays as integers."""


def replay(graph: Graph, arguments: Sequence[Any], known: dict[Value, Any] | None = None) -> list[Any]:
    known = {} if known is None else known
    known.update(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        if node.run is not None:
            with jax.named_scope(node.label) if node.label else nullcontext():
                results = node.run(*(known.get(value, value.constant) for value in node.inputs))
        else:
            results = _CONTROL[node.name](node, _arrays(node.inputs, known), known)
        known.update(zip(node.outputs, results, strict=True))
    return _arrays(graph.outputs, known)


def replay_values(makers: Mapping[Value, Node], wanted: Sequence[Value], given: Mapping[Value, Any]) -> list[Any]:
    """Run only what `wanted` needs. `makers` are in the order of their graph, and `given` are its inputs."""
    needed, pending = set(), list(wanted)
    while pending:
        if (node := makers.get(pending.pop())) and node not in needed:
            needed.add(node)
            pending += outer_reads(node)
    nodes = list(dict.fromkeys(node for node in makers.values() if node in needed))
    return replay(Graph(list(given), nodes, list(wanted)), list(given.values()))


def _arrays(values: list[Value], known: dict[Value, Any]) -> list[Any]:
    """The values with strong types, which keeps a loop from being traced a second time."""
    found = [known.get(value, value.constant) for value in values]
    return [
        jnp.asarray(array, value.dtype) if getattr(array, "weak_type", True) and value.dtype is not None else array
        for value, array in zip(values, found, strict=True)
    ]


def as_bits(arrays: Sequence[Any]) -> list[Any]:
    return [lax.bitcast_convert_type(x, jnp.uint16) if getattr(x, "dtype", None) == jnp.bfloat16 else x for x in arrays]


def from_bits(arrays: Sequence[Any], values: Sequence[Value]) -> list[Any]:
    pairs = zip(arrays, values, strict=True)
    return [lax.bitcast_convert_type(x, value.dtype) if value.dtype == jnp.bfloat16 else x for x, value in pairs]


def _passing(node: Node) -> tuple[Callable[..., list[Any]], Callable[..., list[Any]]]:
    """How arrays go into a loop's carries and stacks, and come out."""
    return (as_bits, from_bits) if node.params.get(AS_BITS) else (list, lambda arrays, _: list(arrays))


def _scan(node: Node, inputs: list[Any], known: dict[Value, Any]) -> list[Any]:
    (pack, unpack), graph = _passing(node), node.bodies[0]
    own = graph.own_values()
    read = [x.inputs[0] for x in graph.nodes if x.name == "dynamic_slice" and x.inputs[0] not in own]
    packed = pack(_arrays(read, known))

    def body(carries: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        inner = known | dict(zip(read, unpack(packed, read), strict=True)) if read else known
        results = pack(replay(graph, unpack([*carries, *slices], graph.inputs), inner))
        return results[: node.carries], results[node.carries :]

    inputs, options = pack(inputs), {key: node.params[key] for key in ("length", "reverse", "unroll")}
    carries, stacks = lax.scan(body, inputs[: node.carries], inputs[node.carries :], **options)
    return unpack([*carries, *stacks], node.outputs)


def _while(node: Node, inputs: list[Any], known: dict[Value, Any]) -> list[Any]:
    pack, unpack = _passing(node)

    def run(graph: Graph, carries: list[Any]) -> list[Any]:
        return pack(replay(graph, unpack(carries, graph.inputs), known))

    test, step = (partial(run, body) for body in node.bodies)
    return unpack(lax.while_loop(lambda carries: test(carries)[0], step, pack(inputs)), node.outputs)


def _cond(node: Node, inputs: list[Any], known: dict[Value, Any]) -> list[Any]:
    return lax.switch(inputs[0], [lambda body=body: replay(body, [], known) for body in node.bodies])


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond}
