"""Run every branch of a `cond`, and select among their results."""

import jax
from jax import lax

from meshloom._graph.graph import Node


def as_selects(cond: Node) -> list[Node]:
    """The nodes of all its branches, and then one for each of its results."""
    nodes = [node for body in cond.bodies for node in body.nodes]
    return nodes + [
        Node("select_n", [*cond.inputs, *options], [result], _select, manual=cond.manual, source=cond.source)
        for result, options in cond.chosen()
    ]


def _select(index: jax.Array, *options: jax.Array) -> list[jax.Array]:
    return [lax.select_n(index, *options)]
