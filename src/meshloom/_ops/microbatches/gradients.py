"""A custom derivative can return anything. Only what is linear in the loss's cotangent adds up over microbatches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from meshloom._graph.graph import Node, Value, reached
from meshloom._graph.jaxprs import Reader

RECORDS = "_overwrite_with_gradient"
"""Flax's fp8 layers return their scales and largest inputs as the gradients of this collection."""


def check_gradients(pull_back: Callable[[Any], Any], loss: Any, paths: Sequence[str]) -> None:
    graph = Reader(to_run=False).read(jax.make_jaxpr(lambda pull_back, x: pull_back(x))(pull_back, loss))
    of_loss, of_forward_pass = reached(graph, graph.inputs[-1:]), reached(graph, graph.inputs[:-1])
    is_record = [RECORDS in path.split("/") for path in paths]
    bent = [node for node in graph.walk() if _bends(node, of_loss, of_forward_pass)]
    # Layers that keep records round their cotangents to fp8, at a scale that follows the records.
    spoilt = set() if any(is_record) else reached(graph, [value for node in bent for value in node.outputs])
    for path, value, flag in zip(paths, graph.outputs, is_record, strict=False):
        if not flag and value in of_forward_pass and value not in of_loss:
            raise ValueError(
                f"The gradient of {path or '(params)'!r} does not depend on the loss, so a mean over microbatches may "
                f"be wrong. If a custom_vjp returns new state through it, as fp8 layers do, keep it under the key "
                f"{RECORDS!r} to get its maximum. Otherwise use microbatches=1, or independent=True for the mean."
            )
    for path, value in zip(paths, graph.outputs, strict=False):
        if value in spoilt:
            raise ValueError(
                f"The gradient of {path or '(params)'!r} comes through a custom_vjp that is not linear in its "
                f"cotangent, as one that clips it is not: it has {bent[0].name}. So microbatches would change it. Use "
                "microbatches=1, or independent=True if each microbatch is meant to stand alone."
            )


def _bends(node: Node, of_loss: set[Value], of_forward_pass: set[Value]) -> bool:
    used = {i for i, value in enumerate(node.inputs) if value in of_loss}
    traits = node.traits
    # Any other primitive in a backward pass is a transpose, such as a convolution's, or a kernel's gradient.
    if not used or not (traits.elementwise or traits.reduces or traits.bilinear or traits.orders):
        return False
    if traits.bilinear:
        return len(used) > 1
    terms = set(range(len(node.inputs))[traits.linear or slice(0)])
    return not used <= terms or (traits.adds and any(node.inputs[i] in of_forward_pass for i in terms - used))
