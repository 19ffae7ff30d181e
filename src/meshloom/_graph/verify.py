"""What holds of any program: each value is defined once and before its use, and its type is the one expected."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax

from meshloom._graph.binding import Bound
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.printing import type_text

Types = tuple[tuple[tuple[int, ...], Any], ...]


class Fault(NamedTuple):
    node: Node | None
    """None for the step's results."""
    problem: str


def faults_of(graph: Graph, scope: set[Value] | None = None, owner: Node | None = None) -> Iterator[Fault]:
    """`scope` has the values outside that a body may read."""
    defined = {*(scope or ()), *graph.inputs}
    for node in graph.nodes:
        for position, value in enumerate(node.inputs):
            if value not in defined and value.constant is None:
                yield Fault(node, f"operand {position} is used before its definition")
        if node.bodies:
            for body in node.bodies:
                yield from faults_of(body, defined, node)
            yield from _across_bodies(node)
        elif isinstance(node.run, Bound) and not node.manual and not _has_traced_types(node, node.run):
            problem = _by_evaluation(node.run, _types(node.inputs), _types(node.outputs))
            yield from [Fault(node, problem)] if problem else ()
        if not defined.isdisjoint(node.outputs):
            yield Fault(node, "its result is defined twice")
        defined.update(node.outputs)
    if any(value not in defined and value.constant is None for value in graph.outputs):
        yield Fault(owner, "a result is never defined")


def _across_bodies(node: Node) -> Iterator[Fault]:
    body = node.bodies[-1]
    if len(body.outputs) != len(node.outputs) or (node.name != "cond" and len(body.inputs) != len(node.inputs)):
        yield Fault(node, "it takes or gives another number of values than its body")
        return
    stacks = {piece: stack for stack, piece in (*node.sliced(), *node.stacked())}
    for one, other in node.links():
        inner, outer = sorted((one, other), key=lambda value: len(value.shape))
        shapes = (inner.shape, (node.trips, *inner.shape)) if inner in stacks else (inner.shape,)
        if one.dtype != other.dtype or outer.shape not in shapes:
            yield Fault(node, f"{type_text(one)} crosses the edge of its body as {type_text(other)}")


def _has_traced_types(node: Node, run: Bound) -> bool:
    atoms = (*run.equation.invars, *run.equation.outvars)
    values = (*node.inputs, *node.outputs)
    return any(x.dtype is None for x in values) or _types(values) == _types([atom.aval for atom in atoms])


@lru_cache(maxsize=1024)
def _by_evaluation(run: Bound, operands: Types, expected: Types) -> str | None:
    """For a node that a pass has given other types."""
    try:
        with jax.enable_x64():
            results = jax.eval_shape(lambda *xs: run(*xs), *(jax.ShapeDtypeStruct(*each) for each in operands))
    except (TypeError, ValueError) as error:
        return f"it does not take these operands: {error}"
    return None if _types(results) == expected else f"it gives {', '.join(map(type_text, results))}"


def _types(values: Sequence[Any]) -> Types:
    return tuple([(value.shape, value.dtype) for value in values if getattr(value, "dtype", None) is not None])
